"""The statistics' differentiable forms. Each is less noisy than the default one, or needs no differences."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxvpc._numerics.either import Either
from jaxvpc._numerics.segments import sum_within
from jaxvpc.model.residual import Error
from jaxvpc.simulation.dataset import Censoring, DataSet
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.study.censoring import ABOVE
from jaxvpc.summaries.derivatives.form import (
    Cells,
    Differentiable,
    Drawn,
    WeightedCells,
    censored_tile,
    hold_draws,
    origin_of_values,
    weighted_by_all,
)
from jaxvpc.summaries.derivatives.indicators import PerUnit, Spread, probability_past, smoothed_step, with_slope_of
from jaxvpc.summaries.derivatives.thresholds import Threshold, find_thresholds
from jaxvpc.summaries.residuals import differentiable_residuals
from jaxvpc.summaries.units import Units

UnitSides = Int[Array, "replicate unit"] | None


class StatisticForm(Differentiable):
    """Any statistic. A cell is weighted by the likelihood of its own group's discrete values alone."""

    reduce: Callable[[PerUnit, UnitSides, Units], Cells] = eqx.field(static=True)
    group_of_cells: Callable[[Units], Int[np.ndarray, " cell"]] = eqx.field(static=True)
    """This and ``reduce`` are the statistic's methods."""
    units: Units
    censoring: Censoring | None
    subject: Int[np.ndarray, " observation"]
    sorts: bool
    """Whether ``reduce`` is the library's, and has kinks."""
    is_users: bool
    """Whether ``reduce`` runs the user's code, which is read for jumps."""

    def of_data(self, data: DataSet) -> Cells:
        values, side = self._of_units(data.values, data.side)
        return self._cells(values, side, self._spread_of_units(values) if self.needs_spread else None)

    def of_replicates(self, drawn: Drawn, spread: Spread | None) -> WeightedCells:
        units, of_residuals = self.units, self.units.of == "residual"
        # A censored record has no residual, so a statistic of residuals jumps as a value passes its limit.
        y, log_likelihoods = hold_draws(
            drawn.predicted, drawn.y, everywhere=of_residuals and self.censoring is not None
        )
        value = self._cells(*self._unit_values(drawn._replace(y=y)), spread)
        # Through the estimated effects, a residual depends on records that were not chosen too.
        if log_likelihoods is None or of_residuals:
            return weighted_by_all(value, log_likelihoods)
        of_groups = jnp.asarray(sum_within(log_likelihoods[:, units.order], units.members[units.bounds]))
        return WeightedCells(value, of_groups[:, self.group_of_cells(units)])

    def spread(self, pilot: Drawn) -> Spread:
        return self._spread_of_units(self._unit_values(pilot)[0])

    @property
    def has_kinks(self) -> bool:
        return self.sorts or self.units.of == "cmax" or self.censoring is not None

    def thresholds(self, simulator: Simulator, pilot: Drawn | None) -> list[Threshold]:
        if not self.is_users:
            return []
        if pilot is None:
            data = censored_tile(jnp.ones((1, len(self.subject))), self.censoring)
            values, side = self._of_units(data.values, data.side)
        else:
            values, side = self._unit_values(pilot)
        origin = origin_of_values(simulator, self.censoring)

        def of_one(values: Float[Array, " unit"], side: Int[Array, " unit"] | None) -> list[Threshold]:
            row = values[None], None if side is None else side[None]
            return find_thresholds(lambda x, side: self.reduce(x, side, self.units), row, (origin, origin)).thresholds

        return jax.vmap(of_one)(values, side)

    def _cells(self, values: PerUnit, side: UnitSides, spread: Spread | None) -> Cells:
        return jnp.asarray(self.reduce(values, side, self.units))

    def _unit_values(self, drawn: Drawn) -> tuple[PerUnit, UnitSides]:
        """What ``reduce`` is given: each unit's value, and the side that it is censored on."""
        data = censored_tile(drawn.y, self.censoring)
        if self.units.of != "residual":
            return self._of_units(data.values, data.side)
        residuals = differentiable_residuals(drawn.simulator, drawn.predicted, self.subject, data.values, data.side)
        return self._of_units(residuals, data.side)

    def _of_units(
        self, y: Float[Either, "replicate observation"], side: Int[Either, "replicate observation"] | None
    ) -> tuple[PerUnit, UnitSides]:
        return jax.tree.map(jnp.asarray, self.units.values(y, side))

    def _spread_of_units(self, values: PerUnit) -> Spread:
        spread = Spread.of(values)
        # Residuals that all happen to be positive still have no log scale.
        return spread._replace(log_sd=jnp.nan * spread.sd) if self.units.of == "residual" else spread


class LinearForm(StatisticForm):
    """A statistic that is linear in the values, as a mean is where none is censored."""

    def of_replicates(self, drawn: Drawn, spread: Spread | None) -> WeightedCells:
        if not all(error.discrete and type(error).moments is not Error.moments for error in drawn.predicted.errors):
            return super().of_replicates(drawn, spread)
        # Of discrete outcomes, it moves as that of their expectations does, with far less noise than by the likelihood.
        y = with_slope_of(lax.stop_gradient(drawn.y), drawn.predicted.moments()[0])
        return WeightedCells(self.of_data(DataSet.simulated(y)))


class CountForm(StatisticForm):
    """A count, with the derivative of smoothed steps."""

    edges: tuple[tuple[float, int], ...]
    """Each threshold, and the side of it that counts."""

    @property
    def needs_spread(self) -> bool:
        return True

    def _cells(self, values: PerUnit, side: UnitSides, spread: Spread | None) -> Cells:
        assert spread is not None
        steps = functools.reduce(jnp.add, (smoothed_step(values, *edge, spread) for edge in self.edges))
        return with_slope_of(super()._cells(values, side, spread), jnp.asarray(sum_within(steps, self.units.bounds)))


class RecordCountForm(CountForm):
    """A count of records, or of their maxima, past one threshold. Each is replaced by its probability."""

    def of_replicates(self, drawn: Drawn, spread: Spread | None) -> WeightedCells:
        units, (threshold, direction) = self.units, self.edges[0]
        share = probability_past(drawn.predicted, drawn.y, threshold, direction, spread)[:, units.order]
        if units.of == "cmax":
            # Given the effects, a subject's records are independent, and their maximum is below if all are.
            below = jnp.maximum(1 - share if direction == ABOVE else share, 1e-30)
            all_below = jnp.exp(sum_within(jnp.log(below), units.members))
            share = 1 - all_below if direction == ABOVE else all_below
        return WeightedCells(jnp.asarray(sum_within(share, units.bounds)))

    def spread(self, pilot: Drawn) -> Spread:
        return Spread.of_records(pilot.predicted, pilot.y)

    @property
    def has_kinks(self) -> bool:
        return False
