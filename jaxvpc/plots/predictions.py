"""Observations against population and individual predictions."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Real
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxvpc.errors import require_count
from jaxvpc.plots.bands import MANY_POINTS
from jaxvpc.plots.style import (
    BLUE,
    GREY,
    INK,
    MAX_FACETS,
    VERMILION,
    GivenAxes,
    Style,
    annotate,
    facets,
    log_scale,
    plain,
)

_PREDICTIONS = {"PRED": ("pred_error", BLUE), "IPRED": ("ipred_error", VERMILION)}
"""Each prediction's column of errors, and its colour."""


def _limits(values: Real[np.ndarray, "record column"], log: bool) -> tuple[float, float]:
    """Limits for an axis that shows these values, with a margin."""
    values = np.log(values[values > 0]) if log else values
    if not values.size:
        raise ValueError("No value is positive, so a logarithmic axis would show nothing.")
    margin = 0.05 * (np.ptp(values) or 1)
    low, high = values.min() - margin, values.max() + margin
    return (np.exp(low), np.exp(high)) if log else (low, high)


def plot_agreement(records: pd.DataFrame, title: Sequence[str], ax: GivenAxes, log: bool, unit: str) -> Figure:
    """A row each for PRED and IPRED: DV against it, then its error against it and against TIME."""
    figure, panels = facets(6, ax, (3.9,), columns=3, share=False)
    unit, title = f" ({plain(unit)})" if unit else "", list(title)
    values = records[["DV", *_PREDICTIONS]].to_numpy()
    positive = (values > 0).all(axis=1) | (not log)
    if not positive.all():
        title.append(f"{(~positive).sum():,} records with a value at or below zero are not shown.")
    records, limits = records[positive], _limits(values[positive], log)
    reach = 1.05 * (records[["pred_error", "ipred_error"]].abs().to_numpy().max() or 1)
    many = len(records) > MANY_POINTS
    dots: Style = {"markersize": 2 if many else 4, "alpha": 0.3 if many else 0.6, "mew": 0, "rasterized": many}
    for (identity, against, over_time), (name, (error, colour)) in zip(
        panels.reshape(2, 3), _PREDICTIONS.items(), strict=True
    ):
        if log:
            for axes, which in ((identity, "x"), (identity, "y"), (against, "x")):
                log_scale(axes, which)
        identity.plot(records[name], records["DV"], "o", color=colour, **dots)
        identity.plot(limits, limits, color=INK, linewidth=1)
        identity.set(xlim=limits, ylim=limits, xlabel=name + unit, ylabel="DV" + unit)
        against.set(xlim=limits, xlabel=name + unit)
        over_time.set(xlabel="TIME")
        for axes, x in ((against, name), (over_time, "TIME")):
            axes.plot(records[x], records[error], "o", color=colour, **dots)
            axes.axhline(0, color=INK, linewidth=1)
            axes.set(ylim=(-reach, reach), ylabel=f"DV − {name}{unit}")
    handles = [Line2D([], [], ls="", marker="o", ms=4, color=c, label=name) for name, (_, c) in _PREDICTIONS.items()]
    annotate(figure, panels[0, 0], title, [*handles, Line2D([], [], color=INK, lw=1, label="No error")], own=ax is None)
    return figure


def plot_traces(
    records: pd.DataFrame, page: int, per_page: int, title: str, caution: str, ax: GivenAxes, log: bool, unit: str
) -> Figure:
    """One page of subjects, each with its DV, PRED and IPRED over TIME. Pages are numbered from 1."""
    subjects, per_page = records["ID"].unique(), require_count("per_page", per_page, MAX_FACETS)
    pages = math.ceil(len(subjects) / per_page)
    first = (require_count("page", page, pages) - 1) * per_page
    shown = subjects[first : first + per_page]
    figure, panels = facets(len(shown), ax, (2.6,))
    limits = _limits(records[["DV", *_PREDICTIONS]].to_numpy(), log)
    for axes, subject in zip(panels[:, 0], shown, strict=True):
        rows = records[records["ID"] == subject]
        if log:
            log_scale(axes, "y")
        # Where TIME starts again, so does the line.
        for _, profile in rows.groupby((rows["TIME"].diff() < 0).cumsum()):
            for name, (_, colour) in _PREDICTIONS.items():
                style = "--" if name == "PRED" else "-"
                axes.plot(profile["TIME"], profile[name], style, marker=".", color=colour, linewidth=1.2, label=name)
        for flag, marker, label in ((0, "o", "DV"), (1, "v", "Below the limit"), (-1, "^", "Above the limit")):
            if len(points := rows[rows["CENS"] == flag]):
                axes.plot(points["TIME"], points["DV"], marker, color=GREY if flag else INK, markersize=4, label=label)
        axes.set(xlabel="TIME", ylabel=f"DV ({plain(unit)})" if unit else "DV", ylim=limits)
        axes.set_title(f"ID {plain(subject)}", fontsize="medium")
    handles = {line.get_label(): line for axes in panels[:, 0] for line in axes.get_legend_handles_labels()[0]}
    annotate(
        figure, panels[0, 0], [f"{title}, page {page} of {pages}", caution], list(handles.values()), own=ax is None
    )
    return figure
