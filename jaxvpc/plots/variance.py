"""Variance components over time."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from jaxvpc.plots.style import (
    BLUE,
    GREEN,
    INK,
    ORANGE,
    GivenAxes,
    Style,
    alike,
    annotate,
    describe,
    facets,
    plain,
    rows_of,
    strata_of,
)

_CURVES = {
    "population_sd": ("Population (total)", BLUE, "o"),
    "between_sd": ("Between subjects", ORANGE, "s"),
    "conditional_sd": ("Residual, given the effects", GREEN, "^"),
}


def plot_variance(
    table: pd.DataFrame,
    *,
    x: str,
    strata: Sequence[str],
    endpoint: str | None,
    title: Sequence[str],
    ax: GivenAxes,
    xlabel: str,
    ylabel: str,
) -> Figure:
    """The SDs of ``VarianceComponents.to_frame()`` against its column ``x``, with a panel for each stratum."""
    keys, grouped = strata_of(table, strata), "observed_sd" in table
    figure, panels = facets(len(keys), ax, share=alike(keys, endpoint))
    numeric = pd.api.types.is_numeric_dtype(table[x])
    # Lines would mislead between categories, and between the records of different subjects.
    style: Style = {"linestyle": "-" if grouped and numeric else "", "markersize": 4 if grouped else 2.5}
    for axes, key in zip(panels[:, 0], keys, strict=True):
        rows = rows_of(table, key)
        position = rows[x] if numeric else rows[x].astype(object).map(plain)
        for name, (label, colour, marker) in _CURVES.items():
            axes.plot(position, rows[name], marker=marker, color=colour, label=label, rasterized=not grouped, **style)
        if grouped and table["observed_sd"].notna().any():
            axes.plot(position, rows["observed_sd"], "x", color=INK, label="Observed (compare with population)")
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.set_title(describe(key), fontsize="medium")
    # Only now, since fixing a shared limit stops it from growing with later panels.
    for axes in panels[:, 0]:
        axes.set_ylim(bottom=0)
    annotate(figure, panels[0, 0], title, panels[0, 0].get_legend_handles_labels()[0], own=ax is None)
    return figure
