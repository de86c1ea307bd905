"""Colours, panels and labels that all plots share."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from jaxtyping import Shaped
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

# From Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, "#CC79A7", "#56B4E9", "#000000")
INK, GREY = "#111111", "#777777"
MAX_FACETS = 36

GivenAxes = Axes | Sequence[Axes] | Sequence[Sequence[Axes]] | np.ndarray | None
"""The option ``ax=``: one Axes for each panel, or None for a new figure."""
StratumKey = dict[Hashable, Any]
"""Each stratifying column's value, of whatever type it has, in one stratum."""
Style = dict[str, Any]
"""Keyword arguments for one of matplotlib's artists."""
Panels = Shaped[np.ndarray, "facet tier"]
"""Axes. A facet shows one stratum, in a stack of tiers with one x axis."""


def facets(
    count: int,
    ax: GivenAxes,
    heights: Sequence[float] = (3.6,),
    *,
    columns: int | None = None,
    share: bool | Sequence[object] = True,
) -> tuple[Figure, Panels]:
    """A figure and its panels: new ones, or those that the user gave.

    Args:
        count: The number of facets.
        ax: The user's Axes, with all of the first tier before the second.
        heights: Each tier's height, in inches.
        columns: The facets in a row. By default the grid is about square.
        share: Whether all facets share their y limits; or a label for each, and those with one label do.
    """
    if isinstance(share, bool):
        leaders = [0 if share else facet for facet in range(count)]
    else:
        leaders = [share.index(label) for label in share]
    if ax is None:
        return _new_panels(count, heights, columns, leaders)
    axes, tiers = np.asarray(ax, object).ravel(), len(heights)
    if len(axes) != count * tiers:
        raise ValueError(f"This plot has {count * tiers} panels, and ax= holds {len(axes)}.")
    for row in axes.reshape(tiers, count):
        for other, leader in zip(row, row[leaders], strict=True):
            already_shared = len(other.get_shared_y_axes().get_siblings(other)) > 1
            if other is not leader and not already_shared:
                other.sharey(leader)
    return axes[0].get_figure(root=True), axes.reshape(tiers, count).T


def _new_panels(count: int, heights: Sequence[float], columns: int | None, leaders: list[int]) -> tuple[Figure, Panels]:
    """``leaders`` has, for each facet, the one whose y limits it shares."""
    if count > MAX_FACETS:
        raise ValueError(f"There are {count:,} panels, and one plot holds {MAX_FACETS}. Group the values first.")
    tiers = len(heights)
    columns = columns or (count if count <= 3 else math.ceil(count**0.5))
    rows = math.ceil(count / columns)
    figure, grid = plt.subplots(
        rows * tiers,
        columns,
        figsize=(max(7.0, 3.7 * columns), sum(heights) * rows * (1 if rows == 1 else 0.8) + 1.5),
        height_ratios=list(heights) * rows,
        squeeze=False,
        layout="constrained",
    )
    panels = grid.reshape(rows, tiers, columns).transpose(0, 2, 1).reshape(-1, tiers)
    for spare in panels[count:].ravel():
        spare.remove()
    for stack, leader in zip(panels[:count], leaders, strict=True):
        for tier, panel in enumerate(stack):
            panel.spines[["top", "right"]].set_visible(False)
            if panel is not panels[leader, tier]:
                panel.sharey(panels[leader, tier])
            if tier:
                panel.sharex(stack[0])
    return figure, panels[:count]


def plain(text: object) -> str:
    """Keep matplotlib from reading a user's dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def strata_of(table: pd.DataFrame, names: Sequence[str]) -> list[StratumKey]:
    """The combinations of these columns that occur, in the table's order. With no columns there is one stratum."""
    return table[list(names)].drop_duplicates().to_dict("records") if names else [{}]


def alike(keys: Sequence[StratumKey], endpoint: str | None) -> list[list[object]]:
    """Labels for ``share``, so that the strata of one endpoint share their limits: its value in a list, or []."""
    return [[value for name, value in key.items() if str(name).upper() == endpoint] for key in keys]


def rows_of(table: pd.DataFrame, key: StratumKey) -> pd.DataFrame:
    """One stratum's rows."""
    for name, value in key.items():
        table = table[table[name] == value]
    return table


def describe(key: StratumKey, *, names: bool = True) -> str:
    """A stratum for a title, as in "SEX: F, DOSE: 100"."""
    values = (f"{value:.6g}" if isinstance(value, float) else value for value in key.values())
    return plain(
        ", ".join(f"{name}: {value}" if names else str(value) for name, value in zip(key, values, strict=True))
    )


def log_scale(axes: Axes, which: str) -> None:
    """Make the "x" or the "y" axis logarithmic, labelled with ordinary numbers."""
    axes.set(**{f"{which}scale": "log"})
    axis: Axis = getattr(axes, f"{which}axis")
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))

    def minor(value: float, _: int) -> str:
        # A short range may hold no power of ten, so label all minor ticks; over a few decades, the 2s and 5s.
        low, high = sorted(axis.get_view_interval())
        leading = f"{value:.0e}"[0]
        return f"{value:g}" if high < 5 * low or (high < 300 * low and leading in "25") else ""

    axis.set_minor_formatter(ticker.FuncFormatter(minor))


def annotate(figure: Figure, first: Axes, title: Sequence[str], handles: Sequence[Artist], *, own: bool) -> None:
    """Add the title's lines and the legend: around the figure if it is our ``own``, or else in the ``first`` Axes."""
    text = "\n".join(map(plain, title))
    if own:
        figure.suptitle(text, fontsize="medium", wrap=True)
        if handles:
            figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    else:
        first.set_title("\n".join(filter(None, [text, first.get_title()])), fontsize="small")
        if handles:
            first.legend(handles=handles, frameon=False, fontsize="x-small")
