"""The law of total variance, record by record: ``VarianceCheck``, and ``variance_components``, which runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, NoReturn, cast

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.segments import labels, sum_within
from jaxvpc.checks.base import Evidence, TileCheck
from jaxvpc.checks.drivers.check import check, shorthand_for
from jaxvpc.checks.result import Result
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.binning import Groups
from jaxvpc.grouping.selection import Selection, as_names, group, select
from jaxvpc.simulation.dataset import DataSet
from jaxvpc.simulation.replicates import Replicates
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.runtime.tile_functions import TileFunction
from jaxvpc.simulation.targets import Population
from jaxvpc.summaries.variances import PerObservation, Variances, moment_sums, require_two_replicates

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxvpc.plots.style import GivenAxes

_OWN_COLUMNS = ("n", "x", "bin", "left", "right", "mean", "between", "residual", "total")
_PRINTED_RECORDS = 10
Column = Float[Either, " row"]


class VarianceColumns(NamedTuple):
    """What ``describe`` gives for ``VarianceCheck``: the numbers of ``VarianceComponents.to_frame()``."""

    mean: Column
    between: Column
    residual: Column
    total: Column
    between_sd: Column
    conditional_sd: Column
    population_sd: Column
    observed_sd: Column | None
    """For groups."""

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: np.asarray(column) for name, column in self._asdict().items() if column is not None})


@dataclass(frozen=True, repr=False, eq=False)
class VarianceComponents(Result):
    """What ``variance_components`` returns."""

    records: pd.DataFrame
    """One row for each chosen observation."""
    groups: pd.DataFrame | None
    """One row for each group, if there was a ``by``."""
    by: tuple[str, ...]
    """The columns that name a row of ``to_frame()``. The plot has the last on its x axis."""
    count: int
    target: str
    endpoint: str | None

    def to_frame(self) -> pd.DataFrame:
        """The groups if there are any, and otherwise the records."""
        return (self.records if self.groups is None else self.groups).copy()

    def plot(self, *, ax: "GivenAxes" = None, xlabel: str | None = None, ylabel: str = "SD of DV") -> "Figure":
        """The SDs over time, or over the last column of ``by``, with a panel for each combination of the others.

        Args:
            ax: A matplotlib Axes for each panel. By default, those of a new figure.
            xlabel, ylabel: Give units here.

        Returns:
            The figure.
        """
        from jaxvpc.plots.variance import plot_variance

        *strata, x = self.by
        return plot_variance(
            self.to_frame(),
            x=x,
            strata=strata,
            endpoint=self.endpoint,
            title=self._title(),
            ax=ax,
            xlabel=xlabel or x,
            ylabel=ylabel,
        )

    def _title(self) -> list[str]:
        return [f"Variance components, {self.count:,} replicates", f"Target: {self.target}"]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        lines = [*self._title(), "between: Var(E[DV | η]); residual: E[Var(DV | η)]"]
        if self.groups is not None:
            note = "Set observed_sd against population_sd. conditional_sd leaves out the differences between subjects."
            return [*lines, note], self.groups
        if len(self.records) > _PRINTED_RECORDS:
            lines.append(f"The first {_PRINTED_RECORDS} records:")
        return lines, self.records.head(_PRINTED_RECORDS)


class VariancePlan(NamedTuple):
    """Without names to group by, all chosen records are one group, which is not shown."""

    by: tuple[str, ...]
    groups: Groups


@dataclass(frozen=True, kw_only=True, eq=False)
class VarianceCheck(TileCheck[VariancePlan]):
    """The check behind ``variance_components``, for ``describe``. It has no p-value.

    Args:
        where, by, bins: As for ``variance_components``.
    """

    where: Selection = None
    by: str | Sequence[str] | None = None
    bins: Bins | None = None

    has_test = False
    needs_observations = False
    allows_absent_records = True
    _always_numpy = True

    def prepare(self, run: Run) -> VariancePlan:
        run.simulated("Variance components")
        require_two_replicates(run.count)
        columns, names = run.columns, as_names(self.by, _OWN_COLUMNS)
        names = columns.apart(names) if names else names
        return VariancePlan(names, group(columns, select(columns, self.where), names, self.bins))

    def summarise_tile(self, plan: VariancePlan, data: DataSet) -> Float[Either, "dataset observation"]:
        """Only the observed data come here, for ``observed_sd``. A censored value leaves its group without one."""
        return namespace(data.values).where(data.censored == 0, data.values, np.nan)

    def gather(self, plan: VariancePlan, run: Run) -> Variances:
        moments = run.with_target(Population()).without_residuals()
        centre = moments.pred
        sums = moments.total(TileFunction(moment_sums, centre, always_numpy=True), censored=False)
        return Variances.from_sums(centre, sums, run.count)

    def compare(self, plan: VariancePlan, observed: PerObservation, replicated: Variances) -> float:
        return np.nan

    def describe(self, evidence: Evidence[VariancePlan]) -> VarianceColumns:
        plan, variances = evidence.plan, evidence.replicated
        if not plan.by:
            return _of_records(variances, plan.groups)
        order, bounds = plan.groups.order, plan.groups.bounds
        xp, sizes = namespace(evidence.observed, *variances), np.diff(bounds).astype(float)

        def sums(values: Float[Either, " chosen"]) -> Column:
            return sum_within(xp.asarray(values)[None], bounds)[0]

        # Deviations from each record's own mean keep differences in dose or time out of the observed SD.
        deviations = (evidence.observed - variances.mean)[order]
        squares = sums((deviations - (sums(deviations) / sizes)[labels(bounds)]) ** 2)
        observed_sd = xp.sqrt(squares / np.where(sizes > 1, sizes - 1, np.nan))
        mean, between, residual = (sums(values[order]) / sizes for values in variances)
        return _with_totals(mean, between, residual, observed_sd)

    def result(self, evidence: Evidence[VariancePlan], description: VarianceColumns) -> VarianceComponents:
        run, (by, groups) = evidence.run, evidence.plan
        keys = run.columns.apart(["TIME"])
        named = run.study.observations[["ID", *keys]][groups.index >= 0]
        records = named.join(_of_records(evidence.replicated, groups).to_frame().set_axis(named.index))
        table = groups.table.assign(n=np.diff(groups.bounds)).join(description.to_frame()) if by else None
        target = run.with_target(Population()).source.label
        return VarianceComponents(records, table, by or keys, run.count, target, run.source.endpoint)

    def differentiable(self, plan: VariancePlan, run: Run) -> NoReturn:
        raise TypeError(
            "Variance components belong to all replicates together, so one data set has no summary to take the mean "
            "of. Use expected_variances, which has derivatives."
        )

    def __str__(self) -> str:
        return "the variance components"


def _of_records(variances: Variances, groups: Groups) -> VarianceColumns:
    """The chosen records, in the study's order."""
    mean, between, residual = (values[np.flatnonzero(groups.index >= 0)] for values in variances)
    return _with_totals(mean, between, residual, None)


def _with_totals(mean: Column, between: Column, residual: Column, observed_sd: Column | None) -> VarianceColumns:
    total = between + residual
    return VarianceColumns(mean, between, residual, total, between**0.5, residual**0.5, total**0.5, observed_sd)


@shorthand_for(VarianceCheck)
def variance_components(
    replicates: Replicates, *, where: Selection = None, by: str | Sequence[str] | None = None, bins: Bins | None = None
) -> VarianceComponents:
    """Split each record's variance into Var(E[DV | η]) and E[Var(DV | η)].

    Args:
        replicates: Of a model. The effects are drawn from the population whatever their target is, and the residual
            error is integrated exactly.
        where: The records to use, as for a statistic.
        by: Columns to group by. A group's variances are the means of its records'.
        bins: Bins for the last column of ``by``, as in ``vpc``.

    Returns:
        The two variances, their total and the three SDs, for each record and each group.
    """
    return cast(VarianceComponents, check(replicates, VarianceCheck(where=where, by=by, bins=bins)))
