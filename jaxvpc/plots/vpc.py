"""The plot of a visual predictive check."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxvpc.plots.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    VERMILION,
    annotate,
    describe,
    facets,
    log_scale,
    rows_of,
    strata_of,
)

_BAND = 0.22
_SIDE_COLOURS = {"below": GREEN, "above": ORANGE}
_MANY_POINTS = 2000


def plot_vpc(
    percentiles: pd.DataFrame,
    censored: pd.DataFrame | None,
    points: pd.DataFrame | None,
    *,
    strata: Sequence[str],
    level: float,
    title: Sequence[str],
    ax: Any,
    log_x: bool,
    log_y: bool,
    xlabel: str,
    ylabel: str,
) -> Figure:
    keys = strata_of(percentiles, strata)
    figure, panels = facets(len(keys), ax, (3.6,) if censored is None else (3.6, 1.3))
    floor = _log_floor(percentiles, points) if log_y else None
    for key, stack in zip(keys, panels, strict=True):
        main, curves = stack[0], rows_of(percentiles, key)
        if log_y:
            log_scale(main, "y")
        if log_x:
            log_scale(main, "x")
        if points is not None:
            _draw_points(main, rows_of(points, key))
        for percentile, curve in curves.groupby("percentile"):
            _draw_curve(main, curve, VERMILION if percentile == 50 else BLUE, solid=percentile == 50, floor=floor)
        edges = np.union1d(curves["left"], curves["right"])
        main.vlines(edges, 0.975, 1, transform=main.get_xaxis_transform(), color=INK, linewidth=0.8)
        main.set_title(describe(key), fontsize="medium")
        labelled = ax is not None or main.get_subplotspec().is_first_col()
        main.set_ylabel(textwrap.fill(ylabel, 45 if len(keys) <= 3 else 28) if labelled else "")
        if censored is not None:
            for side, curve in rows_of(censored, key).groupby("side"):
                _draw_curve(stack[1], curve, _SIDE_COLOURS[str(side)], solid=side == "below", floor=None)
            stack[1].set_ylabel("Fraction censored" if labelled else "")
        stack[-1].set_xlabel(xlabel)
    if floor is not None:
        panels[0, 0].set_ylim(bottom=floor)
    annotate(figure, panels[0, 0], title, _legend(percentiles, censored, points, level), own=ax is None)
    return figure


def _log_floor(percentiles: pd.DataFrame, points: pd.DataFrame | None) -> float:
    """A little under the lowest positive curve, so that a stray value near zero does not flatten the plot."""
    values = percentiles[["observed", "lower", "median", "upper"]].to_numpy().ravel()
    if not (values > 0).any():
        raise ValueError("No percentile is positive, so a logarithmic axis would show nothing.")
    lowest = values[values > 0].min()
    if points is not None:
        lowest = max(lowest / 10, points["y"].to_numpy()[points["y"] > 0].min(initial=lowest))
    return float(lowest / 1.25)


def _draw_points(axes: Axes, points: pd.DataFrame) -> None:
    many = len(points) > _MANY_POINTS
    for side, marker in ((0, "o"), (-1, "v"), (1, "^")):
        chosen = points[points["side"] == side]
        axes.plot(
            chosen["x"],
            chosen["y"],
            marker,
            markersize=1.8 if many else 3.2,
            markeredgewidth=0,
            color=GREY,
            alpha=0.25 if many else 0.55,
            rasterized=many,
            zorder=1,
        )


def _draw_curve(axes: Axes, curve: pd.DataFrame, colour: str, *, solid: bool, floor: float | None) -> None:
    """Bands run through the bins' median x, and level out to the outer edges."""
    left, right = curve["left"].iloc[0], curve["right"].iloc[-1]
    if left == right:
        left, right = left + np.array([-1, 1]) * (0.05 * abs(left) or 0.5)
    x = np.r_[left, curve["x"], right]
    lower, median, upper = (np.pad(curve[name].to_numpy(), 1, "edge") for name in ("lower", "median", "upper"))
    if floor is not None:
        lower, upper = np.maximum(lower, floor), np.maximum(upper, floor)
    axes.fill_between(x, lower, upper, color=colour, alpha=_BAND, linewidth=0, zorder=2)
    axes.plot(x, median, color=colour, linewidth=1, zorder=3)
    axes.plot(curve["x"], curve["observed"], **_observed_style(solid), zorder=4)


def _observed_style(solid: bool) -> dict[str, Any]:
    return {
        "color": INK,
        "linestyle": "-" if solid else "--",
        "linewidth": 1.4,
        "marker": "o",
        "markersize": 3,
    }


def _legend(
    percentiles: pd.DataFrame, censored: pd.DataFrame | None, points: pd.DataFrame | None, level: float
) -> list[Any]:
    values = percentiles["percentile"].unique()
    outer = [f"{value:g}" for value in values if value != 50]
    names = f"percentiles {', '.join(outer[:-1])} and {outer[-1]}" if outer[1:] else f"percentile {''.join(outer)}"
    curves = [("median", VERMILION, True)] * (50 in values) + [(names, BLUE, False)] * bool(outer)
    sides = [] if censored is None else censored["side"].unique()
    fractions = [(f"fraction {side} the limit", _SIDE_COLOURS[side], side == "below") for side in sides]
    handles: list[Any] = []
    if percentiles["observed"].notna().any():
        handles += [Line2D([], [], label=f"Observed {name}", **_observed_style(solid)) for name, _, solid in curves]
        if points is not None:
            marks = {"Observations": "o"} | ({"Censored, at the limit": "v"} if points["side"].any() else {})
            handles += [Line2D([], [], ls="", marker=m, ms=3.5, color=GREY, label=text) for text, m in marks.items()]
    return handles + [
        Patch(facecolor=(colour, _BAND), edgecolor=colour, label=f"Simulated {name} ({100 * level:g}% band)")
        for name, colour, _ in curves + fractions
    ]
