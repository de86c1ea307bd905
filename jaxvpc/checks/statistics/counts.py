"""Counts of values past a threshold."""

import abc
import functools
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxvpc._numerics.either import Either
from jaxvpc._numerics.segments import sum_within
from jaxvpc.checks.base import Evidence
from jaxvpc.checks.ranges import RANGE, CheckResult, Ranges, range_table
from jaxvpc.checks.statistics.base import (
    Cells,
    Sides,
    Statistic,
    StatisticPlan,
    UnitValues,
    count_defined,
    ratio,
    unit_values,
)
from jaxvpc.checks.statistics.forms import CountForm, RecordCountForm, StatisticForm
from jaxvpc.errors import require_choice
from jaxvpc.grouping.selection import Columns
from jaxvpc.simulation.dataset import observed_data
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.runtime.tile_functions import TileFunction
from jaxvpc.study.censoring import ABOVE, BELOW
from jaxvpc.summaries.units import Units


class Count(Statistic):
    """How many units lie past a threshold. It is reported as a count and as a proportion."""

    _quantiles = "inverted_cdf"  # So that the range is of whole numbers.

    @abc.abstractmethod
    def flags(self, values: UnitValues, side: Sides) -> Bool[Either, "replicate unit"]:
        """The units that count."""

    @property
    @abc.abstractmethod
    def edges(self) -> list[tuple[float, int]]:
        """Each threshold, and the side of it that counts."""

    def reduce(self, values: UnitValues, side: Sides, units: Units) -> Cells:
        return sum_within(self.flags(values, side).astype(np.int32), units.bounds).astype(values.dtype)

    def _proportion(self, count: Cells, values: UnitValues, units: Units) -> Cells:
        return ratio(count, count_defined(values, units))

    def differentiable(self, plan: StatisticPlan, run: Run) -> StatisticForm:
        kind = RecordCountForm if self.of in ("dv", "trough", "cmax") else CountForm
        return self._form(functools.partial(kind, edges=tuple(self.edges)), plan, run)

    def result(self, evidence: Evidence[StatisticPlan], description: Ranges) -> CheckResult:
        result = super().result(evidence, description)
        observed, replicated = evidence.observed.proportion, evidence.replicated.proportion
        shares = range_table(observed, replicated, self.level, self._quantiles).add_suffix("_proportion")
        counts, rest = result.table[list(RANGE)].astype(int), result.table.drop(columns=list(RANGE))
        return replace(result, table=pd.concat([counts, shares, rest], axis=1), records=self._counted(evidence))

    def _counted(self, evidence: Evidence[StatisticPlan]) -> pd.DataFrame:
        """The observations behind the count, each with the value that was counted."""
        study, plan = evidence.run.study, evidence.plan
        values, side, _ = evidence.run.apply(TileFunction(unit_values, plan, takes_numpy=True), observed_data(study))
        sizes = np.diff(plan.units.members)
        counted = np.repeat(self.flags(values, side)[0], sizes)
        name = "IWRES" if self.of == "residual" else self.of.upper()
        records = study.observations.iloc[plan.units.order[counted]]
        return records.assign(**{name: np.repeat(values[0], sizes)[counted]}).sort_index()


@dataclass(frozen=True, eq=False)
class CountPast(Count):
    """How many values lie on one side of a threshold."""

    threshold: float
    direction: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not np.isfinite(self.threshold):
            raise ValueError(f"The threshold must be a finite number, not {self.threshold!r}.")

    def _name(self, noun: str) -> str:
        return f"Count of {noun} {'below' if self.direction == BELOW else 'above'} {self.threshold:g}"

    @property
    def edges(self) -> list[tuple[float, int]]:
        return [(float(self.threshold), self.direction)]

    def flags(self, values: UnitValues, side: Sides) -> Bool[Either, "replicate unit"]:
        past = values < self.threshold if self.direction == BELOW else values > self.threshold
        return past if side is None else past | (side == self.direction)

    def _units(self, columns: Columns) -> Units:
        units, design = super()._units(columns), columns.design
        if design.has_limits and self.of not in ("residual", "auc"):
            lower, upper = design.known_limits()
            design.observations.refuse(
                np.isin(np.arange(len(lower)), units.order) & ((self.threshold < lower) | (self.threshold > upper)),
                lambda i: (
                    f"the threshold, {self.threshold:g}, is outside the quantifiable range, {lower[i]:g} to "
                    f"{upper[i]:g}, so a censored value could lie on either side. Choose a threshold within it."
                ),
            )
        return units


class CountBelow(CountPast):
    """How many values are below a threshold. Those censored below their limit count.

    Args:
        threshold: A value that equals it does not count.
    """

    direction = BELOW


class CountAbove(CountPast):
    """How many values are above a threshold. Those censored above their limit count.

    Args:
        threshold: A value that equals it does not count.
    """

    direction = ABOVE


@dataclass(frozen=True, eq=False)
class CountResiduals(Count):
    """How many standardised residuals (IWRES) lie beyond ±limit. Censored records have none.

    Args:
        limit: In SDs of the residual error.
    """

    limit: float = 1.96
    _: KW_ONLY
    of: Literal["residual"] = "residual"

    def __post_init__(self) -> None:
        require_choice("of", self.of, ["residual"])
        super().__post_init__()
        if not 0 < self.limit < np.inf:
            raise ValueError(f"The limit must be a positive number, not {self.limit!r}.")

    def _name(self, noun: str) -> str:
        return f"Count of |{noun}| above {self.limit:g}"

    @property
    def edges(self) -> list[tuple[float, int]]:
        return [(float(self.limit), ABOVE), (-float(self.limit), BELOW)]

    def flags(self, values: UnitValues, side: Sides) -> Bool[Either, "replicate unit"]:
        return (values > self.limit) | (values < -self.limit)
