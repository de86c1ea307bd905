"""Each subject's posterior of the effects, for many data sets at once.

The effects are written as η = L·u with L·Lᵀ = Ω, so that u has unit variance and Ω may be singular. A *cost* is a
negative log-density. Subjects are independent, so one pass over the study evaluates a point for each of them. The last
axis, ``replicate``, holds whatever else is evaluated side by side: data sets, starts of a search, chains or samples.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.either import Either
from jaxvpc._numerics.matrices import outer, times
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.planning import for_study, plan_for
from jaxvpc.engine.prediction import predict_columns, slopes_along
from jaxvpc.errors import ModelError
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.study.study import Study

PerEffect = Float[Array, "effect subject replicate"]
PerEffectPair = Float[Array, "effect effect subject replicate"]
ByDataSet = Float[Array, "observation replicate"]
PerSubject = Float[Array, "subject replicate"]


class RecordCosts(NamedTuple):
    """Each record's negative log-likelihood, and the two quantities through which the effects act on it."""

    cost: ByDataSet
    prediction: ByDataSet
    spread: ByDataSet


class RecordWeights(NamedTuple):
    """The expected curvature of each record's cost in its prediction and in its spread."""

    prediction: ByDataSet
    spread: ByDataSet
    impossible: ByDataSet
    """1 on a record that the prediction cannot give, such as a concentration where it is 0 and has no error."""


class LocalCost(NamedTuple):
    """Each subject's cost at a point, with its gradient and its expected curvature in u."""

    cost: PerSubject
    impossible: PerSubject
    """The number of impossible records. They are left out of the cost, so a point with fewer is always better."""
    gradient: PerEffect
    information: PerEffectPair


class RecordFit(NamedTuple):
    """IPRED and IWRES."""

    prediction: ByDataSet
    residual: ByDataSet


class Posterior(eqx.Module):
    """The joint density of the effects and the observations, as a function of u."""

    model: Model
    plan: Plan
    subject: Int[Either, " observation"]
    y: Float[Either, "observation #replicate"]
    censored: Int[Either, "observation #replicate"] | None
    """None leaves the code for censoring out of the program."""
    possible: Bool[Array, "observation #replicate"] | None = None
    """If given, the other records are ignored in a way that reverse mode can follow."""

    def constant(self) -> "Posterior":
        """This posterior with no derivatives, for a search, whose steps are not differentiated."""
        return jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_inexact_array(x) else x, self)

    def without_impossible(self, u: PerEffect) -> "Posterior":
        """This posterior without the records that are impossible at u, whose infinite cost makes a gradient NaN."""
        fixed = self.constant()
        predicted = predict_columns(fixed.model, fixed.plan, fixed.effects(u))
        possible = jnp.isfinite(predicted.log_likelihood(fixed.y, self.censored)) | jnp.isnan(predicted.value)
        return dataclasses.replace(self, possible=possible)

    def effects(self, u: PerEffect) -> PerEffect:
        """η = L·u."""
        return times(self.model.effects.factor[:, :, None, None], u)

    def terms(self, predicted: Predicted) -> tuple[RecordCosts, RecordWeights]:
        """Each record's cost and curvature under the model's own error."""
        predicted, y = (predicted, self.y) if self.possible is None else predicted.restricted_to(self.possible, self.y)
        prediction, ones = predicted.value, jnp.ones_like(predicted.value)
        cost = -predicted.log_likelihood(y, self.censored)
        exact, value = (predicted, y) if self.censored is None else predicted.restricted_to(self.censored == 0, y)
        location, spread, of_spread = exact.each(lambda error, f, y: error.information(y, f), value)
        if self.censored is not None:
            # A censored record has no expected curvature in closed form, so it takes its exact one in the prediction.
            def slope(f: ByDataSet) -> ByDataSet:
                return jax.jvp(lambda f: -predicted.with_value(f).log_likelihood(y, self.censored), (f,), (ones,))[1]

            bend = jnp.maximum(jax.jvp(slope, (prediction,), (ones,))[1], 0)
            location = jnp.where(self.censored == 0, location, bend)
            of_spread = jnp.where(self.censored == 0, of_spread, 0.0)
        usable = jnp.isfinite(cost) & jnp.isfinite(location) & jnp.isfinite(of_spread)
        # A failed prediction stays NaN. A record with no error that is predicted exactly says nothing.
        blank = jnp.where(jnp.isfinite(prediction), 0.0, jnp.nan)
        counts = usable if self.possible is None else usable & self.possible
        cost, location, spread, of_spread = (jnp.where(counts, x, blank) for x in (cost, location, spread, of_spread))
        impossible = jnp.where(usable | (self.y == prediction), 0.0, 1.0)
        return RecordCosts(cost, prediction, spread), RecordWeights(location, of_spread, impossible)

    def rough_terms(self, predicted: Predicted) -> tuple[RecordCosts, RecordWeights]:
        """Least squares on logarithms, which is nearly linear in the effects however far off the start is."""
        prediction = predicted.value
        # The weights take the error's SD at the observed value, so that they stay put while the prediction moves.
        stretch, scale = lax.stop_gradient(predicted.with_value(0 * prediction + self.y).symmetric())
        weight = (self.y * stretch / scale) ** 2
        usable = (self.y > 0) & (prediction > 0) & jnp.isfinite(weight)
        if self.censored is not None:
            usable &= self.censored == 0
        f = jnp.where(usable, prediction, 1.0)
        weight, gap = jnp.where(usable, weight, 0.0), jnp.log(f / jnp.where(usable, self.y, 1.0))
        blank, zero = jnp.where(jnp.isfinite(prediction), 0.0, jnp.nan), jnp.zeros_like(f)
        return RecordCosts(weight * gap**2 / 2 + blank, f, zero), RecordWeights(weight / f**2, zero, zero)

    def total(self, values: Float[Array, "*term observation replicate"]) -> Float[Array, "*term subject replicate"]:
        """The sum over each subject's records."""
        rows = jnp.moveaxis(values, -2, 0)
        sums = jax.ops.segment_sum(rows, self.subject, self.plan.subjects, indices_are_sorted=True)
        return jnp.moveaxis(sums, 0, -2)

    def lacks_observation(self) -> Bool[Array, "subject #replicate"]:
        """Whether any of a subject's values is NaN, as after a failed simulation. Only traced ones get this far."""
        return self.total(jnp.isnan(self.y).astype(float)) > 0

    def cost(self, u: PerEffect) -> tuple[PerSubject, PerSubject]:
        """The negative log of the joint density of u and the data, and the number of impossible records."""
        terms, weights = self.terms(predict_columns(self.model, self.plan, self.effects(u)))
        return self.total(terms.cost) + self.model.effects.cost(u), self.total(weights.impossible)

    def local(
        self, u: PerEffect, terms_at: Callable[[Predicted], tuple[RecordCosts, RecordWeights]]
    ) -> tuple[LocalCost, RecordFit]:
        """The cost around u, and the fit there. ``terms_at`` is ``terms``, ``rough_terms`` or a blend of them."""
        effects = self.model.effects

        def evaluate(eta: PerEffect) -> tuple[RecordCosts, tuple[RecordWeights, RecordFit]]:
            predicted = predict_columns(self.model, self.plan, eta)
            terms, weights = terms_at(predicted)
            return terms, (weights, RecordFit(predicted.value, predicted.standardise(self.y)))

        terms, slopes, others = slopes_along(evaluate, self.effects(u), effects.factor)
        weights, fit = others
        # A record with no finite slope gives no direction. If its prediction failed, the cost is NaN and says so.
        slopes = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0.0), slopes)
        prior, pull = jax.vjp(effects.cost, u)
        information = outer(slopes.prediction * weights.prediction[None], slopes.prediction)
        information += outer(slopes.spread * weights.spread[None], slopes.spread)
        local = LocalCost(
            self.total(terms.cost) + prior,
            self.total(weights.impossible),
            self.total(slopes.cost) + pull(jnp.ones_like(prior))[0],
            self.total(information) + jnp.diag(effects.information)[:, :, None, None],
        )
        return local, fit


def posterior_for(model: Model, study: Study, columns: int) -> Posterior:
    """The posterior given the study's own observations, planned for this many columns of effects."""
    model = for_study(model, study)
    if not model.effects.names:
        raise ModelError("The model has no random effects to estimate.")
    if is_concrete((study.dv, study.censored)):
        study.require_observations()
        censors = bool(np.any(study.censored))
    else:
        censors = study.design.has_limits
    plan, subject = plan_for(model, study, columns), study.design.subject.astype(np.int32)
    return Posterior(model, plan, subject, study.dv[:, None], study.censored[:, None] if censors else None)
