"""Rejection rates."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jaxvpc.plots.style import GREY, PALETTE, GivenAxes, Style, annotate, facets, plain


def _style(index: int) -> Style:
    """The line for the test with this number. When the colours run out, they start again with other dashes."""
    return {"color": PALETTE[index % len(PALETTE)], "linestyle": ("-", "--", ":")[index // len(PALETTE) % 3]}


def plot_power(
    table: pd.DataFrame, p_values: pd.DataFrame, alpha: float, title: Sequence[str], ax: GivenAxes
) -> Figure:
    """Each test's rejection rate with its interval, beside the distribution of its p-values."""
    figure, panels = facets(2, ax, (max(3.4, 0.4 * len(table)),), share=False)
    rates, spread = panels[:, 0]
    for index, row in enumerate(table.to_dict("records")):
        colour, values = _style(index)["color"], np.sort(p_values[row["test"]].dropna())
        rates.plot([row["lower"], row["upper"]], [-index] * 2, color=colour, linewidth=2)
        rates.plot(row["rate"], -index, "o", color=colour)
        shares = np.r_[np.arange(len(values) + 1), len(values)] / len(p_values)
        spread.step(np.r_[0, values, 1], shares, where="post", label=plain(row["test"]), **_style(index))
    rates.axvline(alpha, color=GREY, linestyle="--", linewidth=1, label="A test at exactly its level")
    rates.set_yticks(
        -np.arange(len(table)), [textwrap.fill(plain(name), 24) for name in table["test"]], fontsize="small"
    )
    rates.set(xlabel="Rejection rate (95% interval)", xlim=(0, None), ylim=(0.5 - len(table), 0.5))
    spread.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    spread.set(xlabel="p-value", ylabel="Cumulative share of data sets")
    annotate(figure, rates, title, rates.get_legend_handles_labels()[0], own=ax is None)
    return figure


def plot_curves(table: pd.DataFrame, label: str, alpha: float, ax: GivenAxes) -> Figure:
    """Each test's rejection rate against the value that was varied, which is called ``label``."""
    figure, panels = facets(1, ax)
    axes = panels[0, 0]
    for index, (name, rows) in enumerate(table.groupby("test", sort=False)):
        axes.fill_between(rows["value"], rows["lower"], rows["upper"], color=_style(index)["color"], alpha=0.15, lw=0)
        axes.plot(rows["value"], rows["rate"], marker="o", markersize=4, label=plain(name), **_style(index))
    axes.axhline(alpha, color=GREY, linestyle="--", linewidth=1, label=f"The level, {alpha:g}")
    axes.set(xlabel=plain(label), ylabel="Rejection rate (95% interval)", ylim=(-0.02, 1.02))
    annotate(figure, axes, ["Power"], axes.get_legend_handles_labels()[0], own=ax is None)
    return figure
