"""The coverage plot of a numerical predictive check."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from jaxvpc.plots.bands import BAND, observed_style
from jaxvpc.plots.style import BLUE, GivenAxes, annotate, describe, facets, rows_of, strata_of


def plot_coverage(
    table: pd.DataFrame, strata: Sequence[str], level: float, title: Sequence[str], ax: GivenAxes
) -> Figure:
    """For each stratum, a panel for each side: the counts and their range as multiples of the expected count."""
    keys = [key | {"side": side} for key in strata_of(table, strata) for side in ("below", "above")]
    figure, panels = facets(len(keys), ax, (3.2,), columns=2)
    for axes, key in zip(panels[:, 0], keys, strict=True):
        rows = rows_of(table, key)
        lower, upper, observed = (rows[name] / rows["expected"] for name in ("lower", "upper", "observed"))
        band = f"Replicates' central {100 * level:g}%"
        axes.fill_between(rows["interval"], lower, upper, color=BLUE, alpha=BAND, linewidth=0, label=band)
        axes.axhline(1, color=BLUE, linewidth=1)
        axes.plot(rows["interval"], observed, label="Observed", **observed_style(True))
        axes.set(xlabel="Prediction interval (%)", ylabel=f"Records {key['side']}\n(observed / expected)")
        axes.set_title(describe({name: key[name] for name in strata}), fontsize="medium")
    annotate(figure, panels[0, 0], title, panels[0, 0].get_legend_handles_labels()[0], own=ax is None)
    return figure
