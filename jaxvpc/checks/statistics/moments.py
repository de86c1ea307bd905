"""Means, spreads and quantiles."""

from dataclasses import dataclass

import numpy as np

from jaxvpc._numerics.either import namespace
from jaxvpc._numerics.quantiles import sort_within, sorted_quantiles
from jaxvpc._numerics.segments import sum_within, take_columns
from jaxvpc.checks.statistics.base import Cells, Sides, Statistic, StatisticPlan, UnitValues, count_defined, ratio
from jaxvpc.checks.statistics.forms import LinearForm, StatisticForm
from jaxvpc.simulation.run import Run
from jaxvpc.summaries.units import Units


def _filled(values: UnitValues, units: Units) -> UnitValues:
    """With 0 for NaN, so that a sum leaves those out. Only residuals can be NaN."""
    xp = namespace(values)
    return xp.where(xp.isnan(values), 0.0, values) if units.of == "residual" else values


class Mean(Statistic):
    """The mean. Its arguments are those of every statistic: ``of``, ``where``, ``by``, ``bins`` and so on."""

    def _name(self, noun: str) -> str:
        return f"Mean {noun}"

    def reduce(self, values: UnitValues, side: Sides, units: Units) -> Cells:
        return ratio(sum_within(_filled(values, units), units.bounds), count_defined(values, units))

    def differentiable(self, plan: StatisticPlan, run: Run) -> StatisticForm:
        linear = self.of in ("dv", "trough", "auc") and not run.study.design.has_limits
        return self._form(LinearForm if linear and not self._reduces_with_users_code else StatisticForm, plan, run)


class Variance(Statistic):
    """The sample variance, with n − 1."""

    def _name(self, noun: str) -> str:
        return f"Variance of {noun}"

    def reduce(self, values: UnitValues, side: Sides, units: Units) -> Cells:
        # Measured from one of its own, a group of equal values has a variance of exactly zero.
        origin = _filled(values, units)[:, units.bounds[:-1]]
        shifted = _filled(values - take_columns(origin, units.group), units)
        xp, count = namespace(values), count_defined(values, units)
        total, squares = (sum_within(x, units.bounds) for x in (shifted, shifted**2))
        return ratio(xp.maximum(squares - total**2 / xp.maximum(count, 1.0), 0.0), count - 1)


class SD(Variance):
    """The sample standard deviation, with n − 1."""

    def _name(self, noun: str) -> str:
        return f"SD of {noun}"

    def reduce(self, values: UnitValues, side: Sides, units: Units) -> Cells:
        xp = namespace(values)
        variance = super().reduce(values, side, units)
        # The inner choice keeps the infinite slope of a root at 0 out of the gradient.
        return xp.where(variance > 0, xp.where(variance > 0, variance, 1.0) ** 0.5, variance)


@dataclass(frozen=True, eq=False)
class Quantile(Statistic):
    """A quantile, by linear interpolation.

    Args:
        probability: From 0 to 1.
    """

    probability: float
    _sorts = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.probability <= 1:
            raise ValueError(f"Quantile takes a probability from 0 to 1, not {self.probability!r}.")

    def _name(self, noun: str) -> str:
        return f"Median {noun}" if self.probability == 0.5 else f"{self.probability:g} quantile of {noun}"

    def reduce(self, values: UnitValues, side: Sides, units: Units) -> Cells:
        xp, count = namespace(values), count_defined(values, units)
        ordered = sort_within(xp.where(xp.isnan(values), np.inf, values), units.bounds)
        probabilities = np.array([self.probability], float)
        return sorted_quantiles(ordered, units.bounds[:-1], count.astype(int), probabilities)[..., 0]
