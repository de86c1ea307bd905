"""A tornado plot, and a map of elasticities."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxvpc.plots.style import BLUE, INK, ORANGE, VERMILION, GivenAxes, annotate, describe, facets, plain

_CHANGE = 0.1
"""The share by which the tornado plot moves each parameter."""
_MOST_LABELS = 45
_TITLE_CHARACTERS_PER_INCH = 12
"""Few enough to leave a margin. A title wrapped by matplotlib runs to the figure's very edges."""
_CURVE_NAME_INCHES = 1.1


def plot_tornado(rows: pd.DataFrame, cell: pd.Series, title: Sequence[str], ax: GivenAxes) -> Figure:
    """How far each parameter moves one cell's mean. ``rows`` are that cell's, in ``Sensitivity.to_frame()``."""
    scale = _CHANGE * rows["value"].abs()
    rows = rows.assign(move=rows["derivative"] * scale, error=2 * rows["derivative_se"] * scale)
    rows = rows.sort_values("move", key=np.abs, na_position="first")
    figure, panels = facets(1, ax, (max(2.4, 0.3 * len(rows)),))
    axes, place = panels[0, 0], np.arange(len(rows))
    for side, colour, label in ((1, BLUE, "higher"), (-1, ORANGE, "lower")):
        axes.barh(place, side * rows["move"], 0.7, cell["mean"], color=colour, label=f"Parameter {_CHANGE:.0%} {label}")
    axes.errorbar(
        cell["mean"] + rows["move"], place, None, rows["error"], "none", ecolor=INK, lw=1, label="± 2 Monte Carlo SE"
    )
    axes.axvline(cell["mean"], color=INK, linewidth=0.8)
    if not np.isnan(cell["observed"]):
        axes.axvline(cell["observed"], color=VERMILION, linewidth=2, label="Observed")
    pairs = zip(rows["parameter"], rows["move"], strict=True)
    names = [f"{name} (no derivative)" if np.isnan(move) else name for name, move in pairs]
    axes.set_yticks(place, [plain(name) for name in names])
    axes.set_ylim(-0.6, len(rows) - 0.4)
    axes.set_xlabel("The replicates' mean, linearised")
    axes.use_sticky_edges = False
    annotate(figure, axes, _wrapped(title, figure), axes.get_legend_handles_labels()[0], own=ax is None)
    return figure


def plot_map(table: pd.DataFrame, keys: pd.DataFrame, title: Sequence[str], ax: GivenAxes) -> Figure:
    """The elasticities in ``Sensitivity.to_frame()``, with a row for each parameter and a column for each of ``keys``.

    The cells of one of a VPC's curves stand together, in the order of their bins.
    """
    curve_columns = [name for name in keys if name not in ("bin", "x")] if "bin" in keys else []
    curve = np.zeros(len(keys), int)
    if curve_columns:
        curve = pd.factorize(keys[curve_columns].map(str).agg(" ".join, axis=1))[0]
    order = np.argsort(curve, kind="stable")
    keys, values = keys.iloc[order], table["elasticity"].to_numpy().reshape(len(keys), -1).T[:, order]
    values = np.where(np.isfinite(values), values, np.nan)

    figure, panels = facets(1, ax, (max(3.0, 0.3 * len(values)),))
    if ax is None:
        figure.set_figwidth(max(figure.get_figwidth(), 2.5 + 0.17 * min(len(keys), _MOST_LABELS)))
    axes, limit = panels[0, 0], _colour_limit(values, keys)
    axes.set_facecolor("#BBBBBB")  # It shows where there is no elasticity.
    image = axes.imshow(values, cmap="PuOr", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    figure.colorbar(image, ax=axes, label="Elasticity (% per %)", extend="both")
    axes.set_yticks(range(len(values)), [plain(name) for name in table["parameter"][: len(values)]])
    _name_cells(axes, keys[["x"]] if curve_columns else keys)
    axes.set_xlabel("Bin (median x)" if curve_columns else plain(", ".join(keys.columns)))
    if curve_columns:
        _, first, size = np.unique(curve[order], return_index=True, return_counts=True)
        axes.vlines(first[1:] - 0.5, -0.5, len(values) - 0.5, color=INK, linewidth=1)
        narrowest = size.min() / len(keys) * figure.get_figwidth() * axes.get_position().width
        crowded = narrowest < _CURVE_NAME_INCHES
        names = [_curve_name(keys[curve_columns].iloc[place]) for place in first]
        top = axes.secondary_xaxis("top")
        top.set_ticks(first + (size - 1) / 2, names, fontsize="small", rotation=90 if crowded else 0)
        if crowded and ax is None:
            figure.set_figheight(figure.get_figheight() + 0.8)
    annotate(figure, axes, _wrapped(title, figure), [], own=ax is None)
    return figure


def _colour_limit(values: Float[np.ndarray, "parameter cell"], keys: pd.DataFrame) -> float:
    """The elasticity that gets the deepest colour."""
    # A small fraction has a huge elasticity, which would leave the percentiles blank.
    if "percentile" in keys and keys["percentile"].notna().any():
        values = values[:, keys["percentile"].notna().to_numpy()]
    return float(np.quantile(np.abs(np.nan_to_num(values)), 0.98)) or 1.0


def _name_cells(axes: Axes, keys: pd.DataFrame) -> None:
    """Label the x axis, at evenly spaced cells if there are too many."""
    shown = np.arange(0, len(keys), math.ceil(len(keys) / _MOST_LABELS))
    rows = (row.dropna() for _, row in keys.astype(object).iloc[shown].iterrows())
    names = [", ".join(f"{x:.4g}" if isinstance(x, float) else str(x) for x in row) for row in rows]
    axes.set_xticks(shown, [plain(name) for name in names], rotation=90, fontsize="small")


def _curve_name(key: pd.Series) -> str:
    parts = key.dropna().items()
    return "\n".join(f"{x} the limit" if name == "side" else describe({name: x}) for name, x in parts)


def _wrapped(title: Sequence[str], figure: Figure) -> list[str]:
    width = int(figure.get_figwidth() * _TITLE_CHARACTERS_PER_INCH)
    return [part for line in title for part in textwrap.wrap(line, width)]
