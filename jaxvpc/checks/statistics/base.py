"""What all statistics share: their choice of records and groups, and the notes on their results."""

import abc
import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, NamedTuple, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, PyTree

from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.ranks import Alternative
from jaxvpc._numerics.segments import sum_within
from jaxvpc._pinning.ownership import package_of
from jaxvpc.checks.base import Evidence, TileCheck
from jaxvpc.checks.individuals.estimates import given_or_estimated
from jaxvpc.checks.ranges import CheckResult, Ranges
from jaxvpc.checks.statistics.forms import StatisticForm
from jaxvpc.errors import require_choice
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.selection import Columns, Selection, as_names
from jaxvpc.simulation.dataset import Censoring, DataSet
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.sources import Simulated
from jaxvpc.simulation.targets import Conditional
from jaxvpc.summaries.residuals import Residuals
from jaxvpc.summaries.units import OWN_COLUMNS, Of, Units, make_units

UnitValues = Float[Either, "replicate unit"]
"""A unit is a record, or a subject's profile. Its value is NaN where it has none, as a censored record's residual."""
Sides = Int[Either, "replicate unit"] | None
"""The side on which each unit is censored; None if none can be."""
Cells = Float[Either, "replicate cell"]
_NOUNS = {"dv": "DV", "residual": "IWRES", "cmax": "Cmax", "trough": "trough", "auc": "AUC"}


class StatisticPlan(NamedTuple):
    units: Units
    residuals: Residuals | None
    """For ``of="residual"``."""


class StatisticSummary(NamedTuple):
    """Only ``value`` is tested. The rest goes into the result's table and notes."""

    value: Float[Either, "*dataset cell"]
    proportion: Float[Either, "*dataset cell"] | None
    """For a count."""
    unconverged: Int[Either, "*dataset"] | None
    """For residuals: the subjects whose effects were estimated without converging."""
    undefined: Int[Either, "*dataset"] | None
    """For residuals: the chosen records that have none."""


@dataclass(frozen=True, eq=False)
class Statistic(TileCheck[StatisticPlan]):
    """A summary of a data set.

    Args:
        of: What is summarised: each record's ``"dv"`` or standardised ``"residual"``, or each subject's
            ``"cmax"``, ``"trough"`` or trapezoidal ``"auc"``.
        where: The records to use: an expression on the columns, such as ``"TROUGH and DOSE_NUMBER >= 4"``,
            or a Boolean for each observation.
        by: Columns to split by.
        bins: Bins for the last column of ``by``, as in ``vpc``.
        pool_endpoints: Several endpoints are summarised apart, unless this is set.
        level: The share of the replicates in the central range.
        alternative: The direction in which the observed value counts as extreme.
    """

    _: KW_ONLY
    of: Of = "dv"
    where: Selection = None
    by: str | Sequence[str] | None = None
    bins: Bins | None = None
    pool_endpoints: bool = False
    level: float = 0.9
    alternative: Alternative = "two-sided"
    _sorts: ClassVar[bool] = False
    """Whether ``reduce`` orders the values, so that its slope jumps."""

    def __post_init__(self) -> None:
        require_choice("of", self.of, get_args(Of))
        for name in ("where", "by", "bins"):  # The caller's arrays and lists may go on to change.
            object.__setattr__(self, name, copy.deepcopy(getattr(self, name)))

    @abc.abstractmethod
    def _name(self, noun: str) -> str:
        """In words, given the word for what is summarised."""

    @abc.abstractmethod
    def reduce(self, values: UnitValues, side: Sides, units: Units) -> Cells:
        """Summarise each group.

        Args:
            values: Those of the units, group by group.
            side: Where they are censored.
            units: The groups' bounds.

        Returns:
            A column for each group, or for each element of each group.
        """

    def _proportion(self, count: Cells, values: UnitValues, units: Units) -> Cells | None:
        return None

    def _units(self, columns: Columns) -> Units:
        by = as_names(self.by, OWN_COLUMNS)
        if self.bins is not None and not by:
            raise ValueError('bins= goes with by=, as in by="TIME", bins="auto".')
        return make_units(columns, self.of, self.where, by if self.pool_endpoints else columns.apart(by), self.bins)

    def prepare(self, run: Run) -> StatisticPlan:
        units = self._units(run.columns)
        return StatisticPlan(units, Residuals.of(run.simulated("Residuals")) if self.of == "residual" else None)

    def summarise_tile(self, plan: StatisticPlan, data: DataSet) -> StatisticSummary:
        values, side, unconverged = unit_values(plan, data)
        value = self.reduce(values, side, plan.units)
        undefined = None if plan.residuals is None else namespace(values).isnan(values).sum(axis=1)
        return StatisticSummary(value, self._proportion(value, values, plan.units), unconverged, undefined)

    def cells(self, plan: StatisticPlan, summaries: StatisticSummary) -> Cells:
        return summaries.value

    def differentiable(self, plan: StatisticPlan, run: Run) -> StatisticForm:
        return self._form(StatisticForm, plan, run)

    def _form(self, kind: Callable[..., StatisticForm], plan: StatisticPlan, run: Run) -> StatisticForm:
        return kind(
            reduce=self.reduce,
            group_of_cells=self._group_of_cells,
            units=plan.units,
            censoring=Censoring.of(run.study),
            subject=run.study.design.subject.astype(np.int32),
            sorts=self._sorts,
            is_users=self._reduces_with_users_code,
        )

    @property
    def _reduces_with_users_code(self) -> bool:
        return package_of(type(self).reduce) != "jaxvpc"

    def _group_of_cells(self, units: Units) -> Int[np.ndarray, " cell"]:
        """The row of ``units.groups`` that each cell is of."""
        table = self.labels(StatisticPlan(units, None), None)
        return np.cumsum(table["element"].to_numpy() == 0) - 1 if "element" in table else np.arange(len(table))

    def labels(self, plan: StatisticPlan, summary: PyTree) -> pd.DataFrame:
        return plan.units.groups.assign(n=np.diff(plan.units.bounds))

    def result(self, evidence: Evidence[StatisticPlan], description: Ranges) -> CheckResult:
        result = super().result(evidence, description)
        assert isinstance(result, CheckResult)
        source, study, notes, shrinkage = evidence.run.source, evidence.run.study, [], None
        target = source.target if isinstance(source, Simulated) else None
        if source.fitted and isinstance(target, Conditional):
            shrinkage = given_or_estimated(evidence.run.model, study, target.eta).shrinkage
            notes.append(f"{shrinkage}. No p-value: effects fitted to these data bring the replicates close to them.")
        if self.of == "residual" and not isinstance(target, Conditional):
            notes.append("The effects were estimated afresh in the observed data and in each replicate.")
            if unconverged := int(evidence.observed.unconverged + evidence.replicated.unconverged.sum()):
                notes.append(f"{unconverged:,} of those estimates did not converge, and were used as they stood.")
        if study.design.has_limits:
            rule = "are left out" if self.of == "residual" else "stand at their limits"
            notes.append(f"Censored values {rule}, in the observed data and the replicates alike.")
        if lacking := evidence.observed.undefined:
            notes.append(
                f"{lacking:,} observed records have no residual: they are censored, or have no residual error."
            )
        return replace(result, shrinkage=shrinkage, notes=(*notes, *result.notes))

    def __str__(self) -> str:
        chosen = f", where {self.where}" if isinstance(self.where, str) else ", on chosen records"
        return self._name(_NOUNS[self.of]) + ("" if self.where is None else chosen)


def unit_values(plan: StatisticPlan, data: DataSet) -> tuple[UnitValues, Sides, Int[Either, " replicate"] | None]:
    """What a statistic reduces, from a tile; and for residuals, how many subjects' estimates did not converge."""
    y, unconverged = namespace(data.values).asarray(data.values, dtype=float), None
    if plan.residuals is not None:
        y, unconverged = plan.residuals(y, data.side)
    return *plan.units.values(y, data.side), unconverged


def count_defined(values: UnitValues, units: Units) -> Cells:
    """How many of each group's values are not NaN. Only residuals can be NaN."""
    xp = namespace(values)
    if units.of != "residual":
        return xp.broadcast_to(np.diff(units.bounds).astype(values.dtype), (len(values), len(units.groups)))
    return sum_within((~xp.isnan(values)).astype(values.dtype), units.bounds)


def ratio(total: Cells, count: Cells) -> Cells:
    """NaN where the count is not positive, with no NaN in the other cells' gradients."""
    xp = namespace(total)
    return xp.where(count > 0, total / xp.where(count > 0, count, 1.0), np.nan)
