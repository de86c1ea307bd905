"""The results of ``power``: rejection rates, with their Monte Carlo intervals."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxvpc.checks.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxvpc.plots.style import GivenAxes

_Z = 1.959963984540054
_LEAST_BATCHES = 10
"""With this many batches, how much their data sets agree can be measured."""


@dataclass(frozen=True, repr=False, eq=False)
class RejectionRates(Result):
    """What ``power`` returns."""

    table: pd.DataFrame
    p_values: pd.DataFrame
    """One row for each data set, and one column for each test."""
    alpha: float
    count: int
    refitted: bool

    def to_frame(self) -> pd.DataFrame:
        """For each test: the share of data sets with p ≤ alpha, and its 95% Monte Carlo interval."""
        return self.table.copy()

    def plot(self, *, ax: "GivenAxes" = None) -> "Figure":
        """The rejection rates, and the distributions of the p-values.

        Args:
            ax: Two matplotlib Axes. By default, those of a new figure.

        Returns:
            The figure.
        """
        from jaxvpc.plots.power import plot_power

        return plot_power(self.table, self.p_values, self.alpha, self._summary()[0][:1], ax)

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        title = f"Rejections at {self.alpha:g} in {len(self.p_values):,} data sets, against {self.count:,} replicates"
        table = self.table if self.table["undefined"].any() else self.table.drop(columns="undefined")
        title += ", after refitting" if self.refitted else ""
        return [title, "lower to upper: a 95% Monte Carlo interval"], table


@dataclass(frozen=True, repr=False, eq=False)
class PowerCurve(Result):
    """What ``power_curve`` returns: the rejection rates at each value."""

    label: str
    values: tuple[object, ...]
    results: tuple[RejectionRates, ...]

    def to_frame(self) -> pd.DataFrame:
        """The tables of ``results``, with a column ``value``."""
        tables = pd.concat([result.table for result in self.results], keys=self.values, names=["value"])
        return tables.reset_index(0).reset_index(drop=True)

    def plot(self, *, ax: "GivenAxes" = None) -> "Figure":
        """Each test's rejection rate against the value.

        Args:
            ax: A matplotlib Axes. By default, that of a new figure.

        Returns:
            The figure.
        """
        from jaxvpc.plots.power import plot_curves

        return plot_curves(self.to_frame(), self.label, self.results[0].alpha, ax)

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        table = self.to_frame().pivot_table("rate", "value", "test", sort=False)
        return [f"Rejection rates by {self.label}"], table.rename_axis(index=self.label, columns=None).reset_index()


def rate_table(p_values: pd.DataFrame, alpha: float, batch: int, count: int) -> pd.DataFrame:
    """Wilson's interval, widened because data sets that share their replicates tend to agree."""
    rejected, size = p_values <= round(alpha, 12), len(p_values)
    rate = rejected.mean().to_numpy()
    widening = np.full(len(rate), 1 + (batch - 1) / (count + 2))
    if size >= _LEAST_BATCHES * batch > _LEAST_BATCHES:
        residuals = (rejected - rate).groupby(np.arange(size) // batch).sum()
        measured = len(residuals) * residuals.var().to_numpy() / np.maximum(size * rate * (1 - rate), 1e-300)
        widening = np.maximum(widening, measured)
    weight = _Z**2 * widening / size
    centre, reach = rate + weight / 2, np.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    interval = {"lower": np.maximum(centre - reach, 0) / (1 + weight), "upper": (centre + reach) / (1 + weight)}
    return pd.DataFrame(
        {"test": p_values.columns, "rate": rate, **interval, "undefined": p_values.isna().sum().to_numpy()}
    )
