"""The replicates' distribution of a statistic, with the observed value."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Real
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxvpc.plots.style import BLUE, INK, VERMILION, GivenAxes, annotate, describe, facets, plain

_MOST_HISTOGRAMS = 9
_BARS = 40
_MOST_TICKS = 30


def plot_checks(
    cells: pd.DataFrame,
    targets: Mapping[str, tuple[pd.DataFrame, Real[np.ndarray, "_replicate cell"]]],
    *,
    level: float,
    title: Sequence[str],
    label: str,
    whole: bool,
    ax: GivenAxes,
) -> Figure:
    """A histogram for each cell or, for many cells, one panel of their ranges. Several targets go side by side.

    Args:
        cells: A row that names each value of the statistic.
        targets: Under each target's name, its table of ranges and its replicates' values.
        level: The share of the replicates within a range.
        title: The title's lines.
        label: What the statistic's axis is called.
        whole: The statistic is a count.
        ax: The user's Axes, if any.
    """
    keys = cells.drop(columns=["n", "left", "right"], errors="ignore")
    compact, paired = len(cells) * len(targets) > _MOST_HISTOGRAMS, len(targets) > 1
    rows = 1 if compact else len(cells)
    figure, panels = facets(rows * len(targets), ax, (3.0,), columns=len(targets) if paired else None, share=compact)
    label, band = textwrap.fill(plain(label), 45), f"Replicates' central {100 * level:g}%"
    for row, pair in enumerate(panels.reshape(rows, len(targets))):
        # Histograms that are compared have the same bars.
        pooled = np.concatenate([np.r_[values[:, row], table["observed"][row]] for table, values in targets.values()])
        for axes, (target, (table, values)) in zip(pair, targets.items(), strict=True):
            heading = [textwrap.fill(target, 40)] if paired and row == 0 else []
            if compact:
                _draw_ranges(axes, keys, table, band)
                axes.set_ylabel(label)
            else:
                _draw_histogram(axes, values[:, row], table.iloc[row], _edges(pooled, whole), band, whole)
                axes.set(xlabel=label, ylabel="Replicates")
                if len(keys.columns):
                    heading.append(describe(keys.iloc[[row]].to_dict("records")[0]))
            axes.set_title("\n".join(heading), fontsize="medium")
    handles = panels[0, 0].get_legend_handles_labels()[0]
    annotate(figure, panels[0, 0], title if paired else [*title, *targets], handles, own=ax is None)
    return figure


def _edges(values: Real[np.ndarray, " value"], whole: bool) -> Float[np.ndarray, " edge"]:
    """The bars' edges. For whole numbers they lie between them, and each bar holds equally many."""
    values = values[np.isfinite(values)]
    if not whole or not values.size:
        return np.histogram_bin_edges(values, _BARS)
    width = np.ceil((np.ptp(values) + 1) / _BARS)
    return np.arange(values.min() - 0.5, values.max() + width, width)


def _draw_histogram(
    axes: Axes,
    values: Real[np.ndarray, " replicate"],
    row: pd.Series,
    edges: Float[np.ndarray, " edge"],
    band: str,
    whole: bool,
) -> None:
    pad = 0.5 if whole else 0.0  # A range of counts covers its outer bars whole.
    axes.axvspan(row["lower"] - pad, row["upper"] + pad, color=BLUE, alpha=0.12, linewidth=0, label=band)
    axes.hist(values[np.isfinite(values)], edges.tolist(), color=BLUE, alpha=0.6, rwidth=0.92, label="Replicates")
    axes.axvline(row["median"], color=INK, linestyle="--", linewidth=1, label="Replicates' median")
    axes.axvline(row["observed"], color=VERMILION, linewidth=2, label="Observed")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=whole, steps=[1, 2, 5, 10]))


def _draw_ranges(axes: Axes, keys: pd.DataFrame, table: pd.DataFrame, band: str) -> None:
    """Each cell's range and observed value: along its key if that is one number, and otherwise in order."""
    numeric = keys.shape[1] == 1 and pd.api.types.is_numeric_dtype(keys.iloc[:, 0])
    x = keys.iloc[:, 0].to_numpy(float) if numeric else np.arange(len(keys))
    axes.vlines(x, table["lower"], table["upper"], color=BLUE, alpha=0.45, linewidth=5, label=band)
    axes.plot(x, table["median"], "_", color=INK, label="Replicates' median")
    axes.plot(x, table["observed"], "o", color=VERMILION, markersize=4, label="Observed")
    if not numeric:
        shown = x[:: math.ceil(len(x) / _MOST_TICKS)]
        axes.set_xticks(shown, [describe(key, names=False) for key in keys.iloc[shown].to_dict("records")], rotation=90)
    axes.set_xlabel(plain(", ".join(keys.columns)))
