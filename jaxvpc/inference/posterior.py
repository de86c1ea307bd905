"""Each subject's posterior of the effects, for many data sets at once.

The effects are written as η = L·u with L·Lᵀ = Ω, so that u is standard normal and Ω may be singular.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxvpc.data.plan import Plan
from jaxvpc.model.model import Model
from jaxvpc.model.prediction import predict_columns, predict_slopes
from jaxvpc.statistics.matrices import dot, outer, times

Units = Float[Array, "effect subject replicate"]
Columns = Float[Array, "observation replicate"]
Subjects = Float[Array, "subject replicate"]


class Terms(NamedTuple):
    """Each record's negative log-likelihood, its slope in the prediction, and its expected curvature."""

    cost: Columns
    slope: Columns
    curvature: Columns
    impossible: Columns
    """1 on a record that the prediction cannot give, such as a concentration where it is 0 and has no error."""


class Local(NamedTuple):
    """The negative log-posterior around a point."""

    cost: Subjects
    impossible: Subjects
    gradient: Units
    information: Float[Array, "effect effect subject replicate"]
    prediction: Columns


class Posterior(eqx.Module):
    model: Model
    plan: Plan
    subject: Int[Array | np.ndarray, " observation"]
    y: Float[Any, "observation #replicate"]
    censored: Int[Any, "observation #replicate"] | None

    def effects(self, u: Units) -> Units:
        return times(self.model.effects.factor[:, :, None, None], u)

    def terms(self, prediction: Columns) -> Terms:
        error, ones = self.model.error, jnp.ones_like(prediction)
        cost, slope = jax.jvp(lambda f: -error.log_density(self.y, f), (prediction,), (ones,))
        curvature, exact = error.information(prediction), self.y == prediction
        if self.censored is not None:
            side = self.censored

            def tail(f: Columns) -> tuple[Columns, Columns]:
                return jax.jvp(lambda f: -error.log_tail(self.y, f, side), (f,), (ones,))

            (tail_cost, tail_slope), (_, bend) = jax.jvp(tail, (prediction,), (ones,))
            cost, slope = jnp.where(side == 0, cost, tail_cost), jnp.where(side == 0, slope, tail_slope)
            curvature = jnp.where(side == 0, curvature, jnp.maximum(bend, 0))
        usable = jnp.isfinite(cost) & jnp.isfinite(slope) & jnp.isfinite(curvature)
        # A failed prediction stays NaN. A record with no error that is predicted exactly says nothing.
        blank = jnp.where(jnp.isfinite(prediction), 0.0, jnp.nan)
        cost, slope, curvature = (jnp.where(usable, x, blank) for x in (cost, slope, curvature))
        return Terms(cost, slope, curvature, jnp.where(usable | exact, 0.0, 1.0))

    def rough_terms(self, prediction: Columns) -> Terms:
        """Least squares on logarithms, which is nearly linear in the effects however far off the start is."""
        error = self.model.error
        weight = self.y**2 * error.information(self.y)
        usable = (self.y > 0) & (prediction > 0) & jnp.isfinite(weight)
        if self.censored is not None:
            usable &= self.censored == 0
        f = jnp.where(usable, prediction, 1.0)
        weight, gap = jnp.where(usable, weight, 0.0), jnp.where(usable, jnp.log(f / self.y), 0.0)
        blank = jnp.where(jnp.isfinite(prediction), 0.0, jnp.nan)
        return Terms(weight * gap**2 / 2 + blank, weight * gap / f, weight / f**2, jnp.zeros_like(f))

    def total(self, values: Float[Array, "*term observation replicate"]) -> Float[Array, "*term subject replicate"]:
        rows = jnp.moveaxis(values, -2, 0)
        return jnp.moveaxis(jax.ops.segment_sum(rows, self.subject, self.plan.subjects, True), 0, -2)

    def cost(self, u: Units) -> tuple[Subjects, Subjects]:
        """The negative log-posterior, up to a constant, and the number of impossible records."""
        terms = self.terms(predict_columns(self.model, self.plan, self.effects(u)))
        return self.total(terms.cost) + dot(u, u) / 2, self.total(terms.impossible)

    def local(self, u: Units, terms_at: Callable[[Columns], Terms]) -> Local:
        prediction, slopes = predict_slopes(self.model, self.plan, self.effects(u), self.model.effects.factor)
        terms = terms_at(prediction)
        slopes = jnp.where(jnp.isfinite(slopes), slopes, 0.0)
        return Local(
            self.total(terms.cost) + dot(u, u) / 2,
            self.total(terms.impossible),
            self.total(slopes * terms.slope[None]) + u,
            self.total(outer(slopes * terms.curvature[None], slopes)) + jnp.eye(len(u))[:, :, None, None],
            prediction,
        )
