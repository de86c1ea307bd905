"""The four plots of npde."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxvpc.plots.bands import BAND, band_patch, draw_curve, draw_points, observed_style, percentile_colour
from jaxvpc.plots.style import BLUE, INK, VERMILION, GivenAxes, annotate, facets, plain


class NPDEBands(NamedTuple):
    """A table for each plot, with the columns observed, lower, median and upper."""

    quantiles: pd.DataFrame
    """With the standard normal quantile, x."""
    histogram: pd.DataFrame
    """With each bar's edges, left and right."""
    over_x: pd.DataFrame
    """A row for each bin and percentile."""
    over_mean: pd.DataFrame


def plot_npde(
    bands: NPDEBands,
    records: pd.DataFrame,
    x: str,
    level: float,
    title: Sequence[str],
    ax: GivenAxes,
    xlabel: str | None,
) -> Figure:
    """A Q–Q plot, a histogram, and the records' npde against the column ``x`` and against their predicted mean."""
    figure, panels = facets(4, ax, (3.8,), columns=2, share=["quantiles", "counts", "npde", "npde"])
    quantiles, histogram, over_x, over_mean = panels[:, 0]
    table = bands.quantiles
    quantiles.fill_between(table["x"], table["lower"], table["upper"], color=BLUE, alpha=BAND, linewidth=0)
    quantiles.plot(table["x"], table["median"], color=BLUE, linewidth=1)
    quantiles.plot(table["x"], table["observed"], "o", color=INK, markersize=2.2)
    quantiles.set(xlabel="Standard normal quantile", ylabel="npde")

    table = bands.histogram
    edges = np.r_[table["left"], table["right"].iloc[-1]]
    histogram.stairs(table["upper"], edges, baseline=table["lower"], fill=True, color=BLUE, alpha=BAND)
    histogram.stairs(table["observed"], edges, color=INK, linewidth=1.4)
    histogram.set(xlabel="npde", ylabel="Records")

    side = -records["CENS"] if "CENS" in records else 0  # CENS is 1 below the limit, where a side is -1.
    for axes, column, curves, label in (
        (over_x, x, bands.over_x, xlabel or plain(x)),
        (over_mean, "mean", bands.over_mean, "Predicted mean"),
    ):
        draw_points(axes, pd.DataFrame({"x": records[column], "y": records["npde"], "side": side}))
        for percentile, curve in curves.groupby("percentile"):
            draw_curve(axes, curve, percentile_colour(percentile), solid=percentile == 50)
        axes.set(xlabel=label, ylabel="npde")
    handles = [
        Line2D([], [], label="Observed, and its median", **observed_style(True)),
        Line2D([], [], label="Observed percentiles 5 and 95", **observed_style(False)),
        band_patch(VERMILION, f"Simulated median ({100 * level:g}% band)"),
        band_patch(BLUE, f"Other simulated {100 * level:g}% bands"),
    ]
    annotate(figure, quantiles, title, handles, own=ax is None)
    return figure
