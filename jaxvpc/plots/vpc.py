"""The plot of a visual predictive check."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxvpc.plots.bands import OUTSIDE, band_patch, draw_curve, draw_points, observed_style, percentile_colour
from jaxvpc.plots.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    GivenAxes,
    alike,
    annotate,
    describe,
    facets,
    log_scale,
    plain,
    rows_of,
    strata_of,
)

_SIDE_COLOURS = {"below": GREEN, "above": ORANGE}
_SIDE_INKS = {"below": "#004D38", "above": "#805800"}


def plot_vpc(
    table: pd.DataFrame,
    censored: pd.DataFrame | None,
    points: pd.DataFrame | None,
    *,
    strata: Sequence[str],
    endpoint: str | None,
    level: float,
    title: Sequence[str],
    ax: GivenAxes,
    log_x: bool,
    log_y: bool,
    xlabel: str,
    ylabel: str | Mapping[Any, str],
) -> Figure:
    """A facet for each stratum, with the fractions censored in a tier beneath.

    Args:
        table: A row for each bin and percentile, or each bin and category.
        censored: A row for each bin and side, if the study has limits.
        points: The observations, if they are to be drawn.
        strata: The columns that name a facet.
        endpoint: The one among them that tells endpoints apart. Only the facets of one endpoint share their limits.
        level: The bands' coverage.
        title: The title's lines.
        ax: The user's Axes, if any.
        log_x: Whether the x axis is logarithmic.
        log_y: Whether the y axis of percentiles is.
        xlabel: The x axis's label.
        ylabel: The y axis's, or one under each endpoint's value.
    """
    table = table.reindex(columns=table.columns.union(["percentile", "category"], sort=False))
    keys = strata_of(table, strata)
    endpoints = alike(keys, endpoint)
    height = max(3.6, 1.1 * max(rows_of(table, key)["category"].nunique() for key in keys))
    figure, panels = facets(len(keys), ax, (height,) if censored is None else (height, 1.3), share=endpoints)
    floors: list[tuple[Axes, float]] = []
    for key, own_endpoint, stack in zip(keys, endpoints, panels, strict=True):
        main, curves = stack[0], rows_of(table, key)
        label = ylabel.get(next(iter(own_endpoint), None), "DV") if isinstance(ylabel, Mapping) else ylabel
        if log_x:
            log_scale(main, "x")
        if curves["category"].notna().any():
            _draw_proportions(main, curves)
            label = "Proportion"
        else:
            floor = None
            if log_y:
                same = {name: value for name, value in key.items() if str(name).upper() == endpoint}
                floor = _log_floor(rows_of(table, same), None if points is None else rows_of(points, same))
                floors.append((main, floor))
            _draw_percentiles(main, curves, None if points is None else rows_of(points, key), floor)
        edges = np.union1d(curves["left"], curves["right"])
        main.vlines(edges, 0.975, 1, transform=main.get_xaxis_transform(), color=INK, linewidth=0.8)
        main.set_title(describe(key), fontsize="medium")
        labelled = ax is not None or bool(own_endpoint) or main.get_subplotspec().is_first_col()
        main.set_ylabel(textwrap.fill(label, 45 if len(keys) <= 3 else 28) if labelled else "")
        if censored is not None:
            for side, curve in rows_of(censored, key).groupby("side"):
                colour = _SIDE_COLOURS[str(side)]
                draw_curve(stack[1], curve, colour, solid=side == "below", ink=_SIDE_INKS[str(side)])
            stack[1].set_ylabel("Fraction\ncensored" if labelled else "")
        stack[-1].set_xlabel(xlabel)
    # Only now, since setting a limit stops the shared axes from growing to fit later facets.
    for axes, least in floors:
        axes.set_ylim(bottom=least)
    annotate(figure, panels[0, 0], title, _legend(table, censored, points, level), own=ax is None)
    return figure


def _draw_percentiles(axes: Axes, curves: pd.DataFrame, points: pd.DataFrame | None, floor: float | None) -> None:
    if floor is not None:
        log_scale(axes, "y")
    if points is not None:
        draw_points(axes, points)
    for percentile, curve in curves.groupby("percentile"):
        draw_curve(axes, curve, percentile_colour(percentile), solid=percentile == 50, floor=floor)


def _draw_proportions(axes: Axes, curves: pd.DataFrame) -> None:
    """A strip for each category, since their bands would hide one another."""
    categories = curves.groupby("category", sort=False)
    height = 1 / len(categories)
    for index, (name, curve) in enumerate(categories):
        strip = axes.inset_axes((0, index * height, 1, 0.82 * height), sharex=axes)
        draw_curve(strip, curve, BLUE, solid=True)
        strip.margins(y=0.12)
        strip.locator_params(axis="y", nbins=3)
        strip.spines[["top", "right"]].set_visible(False)
        strip.tick_params(which="both", bottom=False, labelbottom=False, labelsize="small")
        strip.text(1.01, 0.5, f"DV {plain(name)}", transform=strip.transAxes, rotation=-90, va="center", size="small")
    axes.spines["left"].set_visible(False)
    axes.set_yticks([])
    axes.yaxis.labelpad = 30


def _log_floor(percentiles: pd.DataFrame, points: pd.DataFrame | None) -> float:
    """A little under the lowest positive curve, so that a stray value near zero does not flatten the plot."""
    values = percentiles[["observed", "lower", "median", "upper"]].to_numpy().ravel()
    if not (values > 0).any():
        raise ValueError("No percentile is positive, so a logarithmic axis would show nothing.")
    lowest = values[values > 0].min()
    if points is not None:
        lowest = max(lowest / 10, points["y"].to_numpy()[points["y"] > 0].min(initial=lowest))
    return float(lowest / 1.25)


class _LegendEntry(NamedTuple):
    """One kind of curve, which the legend shows twice: as observed, and as a simulated band."""

    name: str
    colour: str
    solid: bool
    ink: str = INK


def _legend_entries(table: pd.DataFrame, censored: pd.DataFrame | None) -> list[_LegendEntry]:
    percentiles = table["percentile"].dropna().unique()
    entries = []
    if 50 in percentiles:
        entries.append(_LegendEntry("median", percentile_colour(50), solid=True))
    if outer := [f"{value:g}" for value in percentiles if value != 50]:
        name = f"percentiles {', '.join(outer[:-1])} and {outer[-1]}" if len(outer) > 1 else f"percentile {outer[0]}"
        entries.append(_LegendEntry(name, percentile_colour(5), solid=False))
    if table["category"].notna().any():
        entries.append(_LegendEntry("proportions", BLUE, solid=True))
    if censored is not None:
        entries += [
            _LegendEntry(f"fraction {side} the limit", _SIDE_COLOURS[side], side == "below", _SIDE_INKS[side])
            for side in censored["side"].unique()
        ]
    return entries


def _legend(
    table: pd.DataFrame, censored: pd.DataFrame | None, points: pd.DataFrame | None, level: float
) -> list[Artist]:
    """Handles for all that the plot shows, and for nothing else."""
    entries = _legend_entries(table, censored)
    handles: list[Artist] = []
    if table["observed"].notna().any():
        handles += [Line2D([], [], label=f"Observed {x.name}", **observed_style(x.solid, x.ink)) for x in entries]
        if points is not None and table["percentile"].notna().any():
            handles.append(Line2D([], [], ls="", marker="o", ms=3.5, color=GREY, label="Observations"))
            if points["side"].any():
                handles.append(Line2D([], [], ls="", marker="v", ms=3.5, color=GREY, label="Censored, at the limit"))
    if any(part is not None and part["outside"].any() for part in (table, censored)):
        handles.append(Line2D([], [], label="Outside the simultaneous band", **OUTSIDE))
    handles += [band_patch(x.colour, f"Simulated {x.name} ({100 * level:g}% band)") for x in entries]
    return [*handles, Line2D([], [], color=GREY, ls=":", lw=0.9, label=f"Simultaneous {100 * level:g}% band")]
