"""The law of total variance, record by record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxvpc.checks.result import Result
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.selection import as_names, group, select
from jaxvpc.simulation.host import sound_values
from jaxvpc.simulation.replicates import Replicates, host_driver, run_of
from jaxvpc.simulation.targets import Population

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OWN_COLUMNS = ("n", "x", "bin", "left", "right", "mean", "between", "residual", "total")


@dataclass(frozen=True, repr=False, eq=False)
class VarianceComponents(Result):
    records: pd.DataFrame
    """One row for each chosen observation."""
    groups: pd.DataFrame | None
    by: tuple[str, ...]
    count: int
    target: str
    endpoint: str | None

    def to_frame(self) -> pd.DataFrame:
        """The groups if there are any, and otherwise the records."""
        return (self.records if self.groups is None else self.groups).copy()

    def plot(self, *, ax: Any = None, xlabel: str | None = None, ylabel: str = "SD of DV") -> "Figure":
        """The SDs over time, or over the last column of ``by``, with a panel for each combination of the others."""
        from jaxvpc.plots.variance import plot_variance

        x = self.by[-1]
        return plot_variance(self.to_frame(), x, self.by[:-1], self._title(), ax, xlabel or x, ylabel, self.endpoint)

    def _title(self) -> list[str]:
        return [f"Variance components, {self.count:,} replicates", f"Target: {self.target}"]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        lines = [*self._title(), "between: Var(E[DV | η]); residual: E[Var(DV | η)]"]
        if self.groups is None:
            return [*lines, *["The first 10 records:"] * (len(self.records) > 10)], self.records.head(10)
        note = "Set observed_sd against population_sd. conditional_sd leaves out the differences between subjects."
        return [*lines, note], self.groups


def variance_components(
    replicates: Replicates, *, where: Any = None, by: str | Sequence[str] | None = None, bins: Bins | None = None
) -> VarianceComponents:
    """Split each record's variance into Var(E[DV | η]) and E[Var(DV | η)].

    The effects are those of the population replicates, whatever the target, and the residual error is integrated
    exactly. ``where``, ``by`` and ``bins`` are as for a statistic. A group's variances are the means of its records'.
    """
    run = run_of(replicates).with_target(Population()).without_residuals()
    if replicates.count < 2:
        raise ValueError("A variance needs at least 2 replicates.")
    study, source, names = replicates.study, run.simulated("Variance components"), as_names(by, _OWN_COLUMNS)
    columns = run.columns
    names = columns.apart(names) if names else names
    groups = group(columns, select(columns, where), names, bins)

    # Sums about PRED keep their digits when the variance is small beside the mean.
    centre = replicates.pred

    def sums(start: int) -> np.ndarray:
        sound_values(source, start)
        data = source.tile(start)
        mean, variance = (
            np.asarray(x, float)[: replicates.count - start] for x in (data.values, data.residual_variance)
        )
        mean = mean - centre
        return np.stack([mean.sum(axis=0), np.einsum("ij,ij->j", mean, mean), variance.sum(axis=0)])

    shift, square, residual = host_driver(run).add_tiles(source, sums) / replicates.count
    between = np.maximum(square - shift**2, 0) * replicates.count / (replicates.count - 1)
    parts = pd.DataFrame({"mean": centre + shift, "between": between, "residual": residual})[groups.index >= 0]
    records = _with_totals(study.observations[["ID", *columns.apart(()), "TIME"]].join(parts, how="right"))
    if not names:
        return VarianceComponents(
            records, None, (*columns.apart(()), "TIME"), replicates.count, source.label, source.endpoint
        )

    # Deviations from each record's own mean keep differences in dose or time out of the observed SD.
    label = groups.index[parts.index]
    deviations = (pd.Series(np.where(study.censored, np.nan, study.dv))[parts.index] - parts["mean"]).groupby(label)
    table = _with_totals(groups.table.assign(n=deviations.size()).join(parts.groupby(label).mean()))
    observed = deviations.std().where(deviations.count() == deviations.size())
    return VarianceComponents(
        records, table.assign(observed_sd=observed), names, replicates.count, source.label, source.endpoint
    )


def _with_totals(table: pd.DataFrame) -> pd.DataFrame:
    total = table["between"] + table["residual"]
    return table.assign(
        total=total,
        between_sd=table["between"] ** 0.5,
        conditional_sd=table["residual"] ** 0.5,
        population_sd=total**0.5,
    )
