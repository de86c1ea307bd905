"""The replicates' distribution of a statistic, with the observed value."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxvpc.plots.style import BLUE, INK, VERMILION, annotate, describe, facets, plain

_MOST_HISTOGRAMS = 9
_BARS = 40


def plot_checks(
    cells: pd.DataFrame,
    targets: Mapping[str, tuple[pd.DataFrame, np.ndarray]],
    *,
    level: float,
    title: Sequence[str],
    label: str,
    whole: bool,
    ax: Any,
) -> Figure:
    keys = cells.drop(columns=["n", "left", "right"], errors="ignore")
    compact, paired = len(cells) * len(targets) > _MOST_HISTOGRAMS, len(targets) > 1
    rows = 1 if compact else len(cells)
    figure, panels = facets(rows * len(targets), ax, (3.0,), columns=len(targets) if paired else None, share=compact)
    label, band = textwrap.fill(plain(label), 45), f"Replicates' central {100 * level:g}%"
    for row, pair in enumerate(panels.reshape(rows, len(targets))):
        pooled = np.concatenate([np.r_[values[:, row], table["observed"][row]] for table, values in targets.values()])
        for axes, (target, (table, values)) in zip(pair, targets.items(), strict=True):
            heading = [textwrap.fill(target, 40)] * (paired and row == 0)
            if compact:
                _draw_ranges(axes, keys, table, band)
                axes.set_ylabel(label)
            else:
                _draw_histogram(axes, values[:, row], table.iloc[row], _edges(pooled, whole), band, whole)
                axes.set(xlabel=label, ylabel="Replicates")
                heading += [describe(keys.iloc[[row]].to_dict("records")[0])] if len(keys.columns) else []
            axes.set_title("\n".join(heading), fontsize="medium")
    handles = panels[0, 0].get_legend_handles_labels()[0]
    annotate(figure, panels[0, 0], [*title, *([] if paired else targets)], handles, own=ax is None)
    return figure


def _edges(values: np.ndarray, whole: bool) -> np.ndarray:
    values = values[np.isfinite(values)]
    if not whole or not values.size:
        return np.histogram_bin_edges(values, _BARS)
    width = np.ceil((np.ptp(values) + 1) / _BARS)
    return np.arange(values.min() - 0.5, values.max() + width, width)


def _draw_histogram(axes: Axes, values: np.ndarray, row: pd.Series, edges: np.ndarray, band: str, whole: bool) -> None:
    pad = 0.5 * whole
    axes.axvspan(row["lower"] - pad, row["upper"] + pad, color=BLUE, alpha=0.12, linewidth=0, label=band)
    axes.hist(values[np.isfinite(values)], edges.tolist(), color=BLUE, alpha=0.6, rwidth=0.92, label="Replicates")
    axes.axvline(row["median"], color=INK, linestyle="--", linewidth=1, label="Replicates' median")
    axes.axvline(row["observed"], color=VERMILION, linewidth=2, label="Observed")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=whole, steps=[1, 2, 5, 10]))


def _draw_ranges(axes: Axes, keys: pd.DataFrame, table: pd.DataFrame, band: str) -> None:
    numeric = keys.shape[1] == 1 and pd.api.types.is_numeric_dtype(keys.iloc[:, 0])
    x = keys.iloc[:, 0].to_numpy(float) if numeric else np.arange(len(keys))
    axes.vlines(x, table["lower"], table["upper"], color=BLUE, alpha=0.45, linewidth=5, label=band)
    axes.plot(x, table["median"], "_", color=INK, label="Replicates' median")
    axes.plot(x, table["observed"], "o", color=VERMILION, markersize=4, label="Observed")
    if not numeric:
        shown = x[:: -(-len(x) // 30)]
        axes.set_xticks(shown, [describe(key, names=False) for key in keys.iloc[shown].to_dict("records")], rotation=90)
    axes.set_xlabel(plain(", ".join(keys.columns)))
