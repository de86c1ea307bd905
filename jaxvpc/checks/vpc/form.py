"""The VPC's differentiable form: percentiles through the draws, and fractions as probabilities given the effects."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.segments import sum_within
from jaxvpc.checks.vpc.plan import CurveKind, VPCPlan
from jaxvpc.simulation.dataset import DataSet
from jaxvpc.study.censoring import ABOVE, BELOW
from jaxvpc.study.study import censor
from jaxvpc.summaries.derivatives.form import Cells, Differentiable, Drawn, WeightedCells, hold_draws
from jaxvpc.summaries.derivatives.indicators import Spread, probability_past


class VPCForm(Differentiable):
    """Its replicates' percentiles are those that the shaded bands show: before censoring, unless that drops values."""

    plan: VPCPlan

    def of_data(self, data: DataSet) -> Cells:
        curves = self.plan.layout.curves(data.values, data.side, data.absent)
        # A percentile that touches a censored value is not known.
        percentiles = jnp.where(jnp.isinf(curves.percentiles), jnp.nan, curves.percentiles)
        return self._cells({"percentiles": percentiles, "proportions": curves.proportions, "censored": curves.censored})

    @property
    def needs_spread(self) -> bool:
        return self.plan.limits is not None or self.plan.layout.categories is not None

    def of_replicates(self, drawn: Drawn, spread: Spread | None) -> WeightedCells:
        plan, layout, limits = self.plan, self.plan.layout, self.plan.limits
        # A percentile jumps where a value leaves it by passing a limit, so then all the draws are held.
        drops = limits is not None and layout.drops
        held, log_likelihoods = hold_draws(drawn.predicted, drawn.y, everywhere=drops)
        side = censor(held, limits)[1] if limits is not None and drops else None

        def fraction(threshold: Float[Either, " observation"], direction: int) -> Float[Array, "replicate bin"]:
            shares = probability_past(drawn.predicted, drawn.y, threshold[None], direction, spread)
            return jnp.asarray(layout.fraction(shares[:, layout.order]))

        curves: dict[CurveKind, Array] = {"percentiles": jnp.asarray(layout.curves(held, side).percentiles)}
        if layout.categories is not None:
            # A spare category has NaN for its ends. From infinity on, it holds no value.
            ends = plan.categories.limits.transpose(1, 2, 0)
            ends = namespace(ends).nan_to_num(ends, nan=np.inf, posinf=np.inf, neginf=-np.inf)
            within = [1 - fraction(least, BELOW) - fraction(greatest, ABOVE) for least, greatest in ends]
            curves["proportions"] = jnp.stack(within, axis=-1)
        if limits is not None:
            curves["censored"] = jnp.stack([fraction(limits.lower, BELOW), fraction(limits.upper, ABOVE)], axis=-1)
        if log_likelihoods is None:
            return WeightedCells(self._cells(curves))
        # The fractions are probabilities already, so only the percentiles are weighted.
        weights = {kind: jnp.zeros_like(values) for kind, values in curves.items()}
        weights["percentiles"] += sum_within(log_likelihoods[:, layout.order], layout.bounds)[..., None]
        return WeightedCells(self._cells(curves), self._cells(weights))

    def _cells(self, curves: Mapping[CurveKind, Float[Either, "replicate bin _curve"] | None]) -> Cells:
        return jnp.asarray(self.plan.cells(curves))
