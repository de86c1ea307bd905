"""The differentiable form of a check of which nothing is known but its code."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxvpc._numerics.arrays import full_precision
from jaxvpc._numerics.either import Either
from jaxvpc.simulation.dataset import Censoring, DataSet
from jaxvpc.simulation.simulate import Simulator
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
from jaxvpc.summaries.derivatives.indicators import Spread
from jaxvpc.summaries.derivatives.thresholds import Kind, Origin, Threshold, find_thresholds


class DefaultForm(Differentiable):
    """Goes through continuous draws, weights by the likelihood of discrete ones, and reads the summary for jumps."""

    summarise_tile: Callable[[PyTree, DataSet], PyTree] = eqx.field(static=True)
    cells: Callable[[PyTree, PyTree], Float[Either, "replicate cell"]] = eqx.field(static=True)
    plan: PyTree
    censoring: Censoring | None
    plan_is_drawn: bool = False

    def of_data(self, data: DataSet) -> Cells:
        @full_precision
        def cells(data: DataSet) -> Cells:
            return jnp.asarray(self.cells(self.plan, self.summarise_tile(self.plan, data)), float)

        return cells(data)

    def of_replicates(self, drawn: Drawn, spread: Spread | None) -> WeightedCells:
        y, log_likelihoods = hold_draws(drawn.predicted, drawn.y, everywhere=False)
        return weighted_by_all(self.of_data(censored_tile(y, self.censoring)), log_likelihoods)

    @property
    def has_kinks(self) -> bool:
        return self.censoring is not None

    def with_drawn_plan(self) -> Self:
        return replace(self, plan_is_drawn=True)

    @property
    def may_hide_jumps(self) -> bool:
        # The plan may hold counts of the draws, or discrete ones, which no likelihood weights.
        return self.plan_is_drawn

    def thresholds(self, simulator: Simulator, pilot: Drawn | None) -> list[Threshold]:
        origin = origin_of_values(simulator, self.censoring)

        def of_one(y: Float[Array, " observation"]) -> list[Threshold]:
            # Censoring is done before the reading starts: holding a value at its limit is a kink, and no jump.
            data = censored_tile(y[None], self.censoring)
            found = find_thresholds(self.of_data, [data], [origin]).thresholds
            if self.censoring is not None and self._reads_which_are_censored(data):
                found += [
                    Threshold(y - jnp.asarray(limit, float), Kind.AT_ZERO, origin) for limit in self.censoring.limits
                ]
            return found

        return jax.vmap(of_one)(jnp.ones((1, len(simulator.plan.position))) if pilot is None else pilot.y)

    def _reads_which_are_censored(self, data: DataSet) -> bool:
        """Whether the cells depend on ``data.censored`` or ``data.present``, which jump as a value passes its limit."""

        def cells(flags: tuple[Array | None, Array | None]) -> Cells:
            return self.of_data(data._replace(side=flags[0], absent=flags[1]))

        return Origin.DRAWN in find_thresholds(cells, [(data.side, data.absent)], [Origin.DRAWN]).sources
