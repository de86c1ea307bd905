"""Likelihoods for estimation code. All are pure, and differentiable in the model."""

import dataclasses
from typing import Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Key

from jaxvpc._numerics.arrays import as_float, is_concrete
from jaxvpc._numerics.capacity import default_tile
from jaxvpc._numerics.either import Either
from jaxvpc._numerics.matrices import cholesky, log_determinant
from jaxvpc._numerics.random import as_key
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.planning import for_study, plan_for
from jaxvpc.engine.prediction import EtaLike, align_effects, evaluate
from jaxvpc.errors import ModelError, require_choice, require_count
from jaxvpc.inference.implicit import curvature, implicit_solution
from jaxvpc.inference.importance import ImportanceSample, weigh_samples
from jaxvpc.inference.mixture import MOST_MODES, distinct_modes, wide_starts
from jaxvpc.inference.modes import search_from, usual_starts
from jaxvpc.inference.posterior import Posterior, posterior_for
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.model.refusal import refuse_singular
from jaxvpc.study.study import Study

Approximation = Literal["foce", "laplace", "importance"]


def log_likelihood(model: Model, study: Study, eta: EtaLike | None = None) -> Float[Array, " observation"]:
    """Each observation's log-density given the effects, or the log-probability of its censoring.

    Args:
        model: The model, whose parameters may be traced.
        study: The observations, which may be traced.
        eta: The effects, given as for ``predict``. By default they are zero.

    Returns:
        A value for each observation. One with no residual error has 0 if it is predicted exactly, and otherwise −∞.
    """
    predicted = evaluate(model, study, eta)
    if is_concrete(study.dv):
        study.require_observations()
    return _log_likelihood(predicted, study.dv, study.censored if study.design.has_limits else None)


@eqx.filter_jit
def _log_likelihood(
    predicted: Predicted, y: Float[Either, " observation"], censored: Int[Either, " observation"] | None
) -> Float[Array, " observation"]:
    """The records with no finite value are set aside first, since they would make the others' gradient NaN."""
    y = jnp.asarray(y, float)
    usable = jnp.isfinite(lax.stop_gradient(predicted).log_likelihood(y, censored))
    safe, safe_y = predicted.restricted_to(usable, y)
    otherwise = jnp.where(jnp.isnan(predicted.value + y), jnp.nan, jnp.where(y == predicted.value, 0.0, -jnp.inf))
    return jnp.where(usable, safe.log_likelihood(safe_y, censored), otherwise)


def effects_log_density(model: Model, study: Study, eta: EtaLike) -> Float[Array, " subject"]:
    """The log-density of each subject's effects under the model.

    Args:
        model: The model, whose parameters may be traced.
        study: The study, for its subjects and occasions.
        eta: The effects, given as for ``predict``.

    Returns:
        log p(η) for each subject, which is 0 in a model with no effects.
    """
    model = for_study(model, study)
    effects = {name: jnp.asarray(x, float) for name, x in align_effects(eta, model, study).items()}
    density = as_float(model.effects).log_density(effects)
    return density + jnp.zeros(len(study.subjects))


def marginal_log_likelihood(
    model: Model, study: Study, *, method: Approximation = "foce", key: Array | None = None, samples: int = 1000
) -> Float[Array, " subject"]:
    """Each subject's log p(y), with the effects integrated out. Derivatives pass through the posterior modes.

    NONMEM's objective is −2 times the sum of these, less log 2π for each uncensored continuous observation.

    Args:
        model: The model, whose parameters may be traced.
        study: The observations, which may be traced.
        method: ``"foce"``, with interaction, uses the expected curvature at the mode, and ``"laplace"`` the exact one.
            ``"importance"`` is ``importance_sample``, which converges on the true value.
        key: For importance sampling.
        samples: For importance sampling, the number for each subject.

    Returns:
        log p(y) for each subject. It is −∞ for a subject with a record that the model cannot give.
    """
    require_choice("method", method, get_args(Approximation))
    model = for_study(model, study)
    if not model.effects.names:
        return jax.ops.segment_sum(log_likelihood(model, study), study.design.subject, len(study.subjects))
    if method == "importance":
        if key is None:
            raise TypeError('method="importance" needs key=, such as jax.random.key(0).')
        return importance_sample(model, study, key=key, samples=samples).log_likelihood
    starts = usual_starts(len(model.effects.names))
    return _marginal(posterior_for(model, study, 1), plan_for(model, study, starts.shape[1]), starts, method)


@eqx.filter_jit
def _marginal(
    posterior: Posterior, for_search: Plan, starts: Float[Either, "effect start"], method: Approximation
) -> Float[Array, " subject"]:
    """The integral of the normal density that matches the posterior's height and curvature at the highest mode."""
    posterior = as_float(posterior)
    search = dataclasses.replace(posterior, plan=for_search)
    modes, _ = search_from(search.constant(), jnp.asarray(starts, float))
    posterior = posterior.without_impossible(modes.u)
    u = implicit_solution(posterior, modes.u)
    if method == "laplace":
        cost, information = posterior.cost(u)[0], curvature(posterior, u)
    else:
        local, _ = posterior.local(u, posterior.terms)
        cost, information = local.cost, local.information
    value = -log_determinant(cholesky(information)) - cost + len(u) / 2 * jnp.log(2 * jnp.pi)
    return jnp.where(modes.local.impossible > 0, -jnp.inf, value)[:, 0] + refuse_singular(posterior.model.effects)


def importance_sample(model: Model, study: Study, *, key: Array, samples: int = 1000) -> ImportanceSample:
    """Each subject's log p(y) by importance sampling, with its Monte Carlo error and effective sample size.

    The samples come from t distributions: one around each of the subject's modes, and one fitted to its posterior.

    Args:
        model: A model with random effects, whose parameters may be traced.
        study: The observations, which may be traced.
        key: One JAX key. With the same key, the estimate is smooth in the parameters.
        samples: The number for each subject.

    Returns:
        Each subject's ``log_likelihood``, ``standard_error``, ``effective_size`` and number of ``modes``.
    """
    model = for_study(model, study)
    if not model.effects.names:
        raise ModelError("The model has no random effects to integrate out. Use log_likelihood.")
    starts = wide_starts(len(model.effects.names))
    samples, tile = require_count("samples", samples, 10**6), default_tile(len(study.dv))
    plans = plan_for(model, study, starts.shape[1]), plan_for(model, study, tile)
    return _importance(posterior_for(model, study, MOST_MODES), plans, starts, as_key(key), samples, tile)


@eqx.filter_jit
def _importance(
    posterior: Posterior,
    plans: tuple[Plan, Plan],
    starts: Float[Either, "effect start"],
    key: Key[Array, ""],
    samples: int,
    tile: int,
) -> ImportanceSample:
    """``posterior`` is planned for the modes, and ``plans`` are for the starts and for a tile of samples."""
    posterior, (for_search, for_samples) = as_float((posterior, plans))
    best, ends = search_from(dataclasses.replace(posterior, plan=for_search).constant(), jnp.asarray(starts, float))
    mixture, posterior = distinct_modes(ends), posterior.without_impossible(best.u)
    # The proposal follows the parameters, which keeps the derivative's Monte Carlo error small.
    centre = implicit_solution(posterior, mixture.centre)
    factor = cholesky(posterior.local(centre, posterior.terms)[0].information)
    mixture = mixture._replace(centre=centre, factor=factor)
    result = weigh_samples(dataclasses.replace(posterior, plan=for_samples), mixture, key, samples, tile)
    value = jnp.where(best.local.impossible[:, 0] > 0, -jnp.inf, result.log_likelihood)
    return result._replace(log_likelihood=value + refuse_singular(posterior.model.effects))
