"""Each subject's marginal likelihood by importance sampling.

Half of the samples lie around the posterior modes. The rest come from a component that pilot samples fit to the whole
posterior, because the curvature at a mode can say little of where the mass is: a lag just short of a sample's time
gives a narrow peak, beside a shelf that may hold most of it.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Key, PyTree

from jaxvpc._numerics.arrays import epsilon
from jaxvpc._numerics.matrices import cholesky, outer, product, solve_lower
from jaxvpc.inference.mixture import WIDENING, Mixture
from jaxvpc.inference.posterior import PerEffect, PerSubject, Posterior
from jaxvpc.model import student

_PROPOSAL_DF = 5.0
"""Heavy tails keep the weights bounded."""
_PILOT_ROUNDS, _PILOT_SAMPLES = 4, 400
_FIRST_SD = 0.25
"""How far past the highest mode the first pilot looks, in SDs of the effects."""

_SubjectVector = Float[Array, "effect subject 1"]
_SubjectMatrix = Float[Array, "effect effect subject 1"]
_Moments = tuple[_SubjectVector, _SubjectMatrix]


class ImportanceSample(NamedTuple):
    """The result of ``importance_sample``. Each array is in the order of ``study.subjects``.

    Attributes:
        log_likelihood: The estimate of log p(y).
        standard_error: Its Monte Carlo error.
        effective_size: (Σw)²/Σw²: how many draws from the posterior itself the samples are worth.
        modes: The posterior modes that were found.
    """

    log_likelihood: Float[Array, " subject"]
    standard_error: Float[Array, " subject"]
    effective_size: Float[Array, " subject"]
    modes: Int[Array, " subject"]


def weigh_samples(
    posterior: Posterior, modes: Mixture, key: Key[Array, ""], samples: int, tile: int
) -> ImportanceSample:
    """Estimate each subject's p(y), evaluating at most ``tile`` samples at a time.

    The pilots' samples are left out of the estimate, which is therefore unbiased.
    """
    keys = jax.random.split(key, _PILOT_ROUNDS + 1)
    mixture = _with_component(modes, *_fit_posterior(posterior, modes, keys[1:], tile))
    _, log_weights, slot = _sample(posterior, mixture, keys[0], samples, tile)
    total = jax.nn.logsumexp(log_weights, axis=1)
    weights = lax.stop_gradient(jnp.exp(log_weights - total[:, None]))
    squares = (weights**2).sum(axis=1)
    # Each component has a set number of samples, so only the scatter among its own weights is error.
    variance = squares
    for index in range(mixture.share.shape[1]):
        own = slot == index
        variance -= jnp.where(own, weights, 0.0).sum(axis=1) ** 2 / jnp.maximum(own.sum(axis=1), 1).astype(float)
    error = jnp.sqrt(jnp.maximum(variance, 0))
    return ImportanceSample(total - math.log(samples), error, 1 / squares, jnp.asarray(modes.modes))


def _sample(
    posterior: Posterior, mixture: Mixture, key: Key[Array, ""], samples: int, tile: int
) -> tuple[PerEffect, PerSubject, Int[Array, "subject replicate"]]:
    """The samples, their log-weights, and the slot of the mixture that each came from.

    The first slot takes every other sample, and the modes take the rest in turn. Shares that followed their masses
    would make the result jump as those do.
    """
    size, subjects, slots = mixture.centre.shape
    index = jnp.arange(samples)[None]
    slot = jnp.where(index % 2 == 1, 0, 1 + index // 2 % (mixture.modes[:, None] - 1))
    taken = jnp.stack([(slot == one).sum(axis=1) for one in range(slots)], axis=1)
    mixture = mixture._replace(share=taken.astype(float) / samples)
    centre, shaped = mixture.offsets(student.sample(key, _PROPOSAL_DF, (size, subjects, samples)), slot)
    u = centre + WIDENING * shaped
    log_proposal, _ = mixture.log_density(u, lambda z: student.log_density(z**2, _PROPOSAL_DF).sum(axis=0))
    return u, _log_joint(posterior, u, mixture.centre[..., 1:2], tile) - log_proposal, slot


def _cost_in_tiles(posterior: Posterior, u: PerEffect, tile: int) -> tuple[PerSubject, PerSubject]:
    """``posterior.cost``, with only one tile's predictions in memory at a time, in reverse mode too."""
    size, subjects, samples = u.shape
    # Tiles of equal size, as few as will do, waste the least on padding.
    count = math.ceil(samples / tile)
    padded = jnp.pad(u, ((0, 0), (0, 0), (0, -samples % count)), mode="edge")
    tiles = jnp.moveaxis(padded.reshape(size, subjects, count, -1), 2, 0)
    costs = lax.map(jax.checkpoint(lambda u: posterior.cost(u)), tiles)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(subjects, -1)[:, :samples], costs)


@eqx.filter_custom_jvp
def _log_joint(posterior: Posterior, u: PerEffect, peak: _SubjectVector, tile: int) -> PerSubject:
    """log p(u, y). ``peak`` is a point with a finite one, which only the derivative needs."""
    cost, impossible = _cost_in_tiles(posterior, u, tile)
    return jnp.where(impossible > 0, -jnp.inf, -cost)


@_log_joint.def_jvp
def _log_joint_jvp(primals: tuple[Posterior, Array, Array, int], tangents: PyTree) -> tuple[PerSubject, PerSubject]:
    """A sample with no weight is moved to the peak, since a failed prediction would make the whole gradient NaN."""
    value, (_, _, peak, tile) = _log_joint(*primals), primals
    counts = jnp.isfinite(value)

    def cost(posterior: Posterior, u: PerEffect) -> PerSubject:
        return _cost_in_tiles(posterior, jnp.where(counts[None], u, peak), tile)[0]

    _, slope = eqx.filter_jvp(cost, primals[:2], tangents[:2])
    return value, jnp.zeros_like(value) if slope is None else jnp.where(counts, -slope, 0.0)


def _fit_posterior(posterior: Posterior, modes: Mixture, keys: Key[Array, " round"], tile: int) -> _Moments:
    """The posterior's mean and covariance, each round sampling from the last one's. Smooth in the parameters."""
    peak, size = modes.centre[..., :1], len(modes.centre)
    inverse = _inverse(modes.factor[..., :1])
    laplace = product(inverse.swapaxes(0, 1), inverse)

    @jax.checkpoint
    def refit(last: _Moments, key: Key[Array, ""]) -> tuple[_Moments, None]:
        u, log_weights, _ = _sample(posterior, _with_component(modes, *last), key, _PILOT_SAMPLES, tile)
        weights = jax.nn.softmax(jnp.where(jnp.isfinite(log_weights), log_weights, -1e30), axis=1)
        # The Laplace approximation counts as a few samples more, so that one heavy weight cannot collapse the fit.
        trust = 1 / (1 + size * (weights**2).sum(axis=1, keepdims=True))
        weights, rest = (trust * weights)[None], (1 - trust)[None]
        mean = (weights * u).sum(axis=-1, keepdims=True) + rest * peak
        scatter = outer(weights * (u - mean), u - mean).sum(axis=-1, keepdims=True)
        return (mean, scatter + rest[None] * (laplace + outer(peak - mean, peak - mean))), None

    return lax.scan(refit, (peak, laplace + _FIRST_SD**2 * jnp.eye(size)[..., None, None]), keys)[0]


def _with_component(modes: Mixture, mean: _SubjectVector, covariance: _SubjectMatrix) -> Mixture:
    """The modes, after a first slot with these moments."""
    # Rounding must not make a thin posterior's covariance indefinite.
    covariance *= 1 + 32 * len(mean) * epsilon() * jnp.eye(len(mean))[..., None, None]
    # In reverse order the Cholesky factor is upper triangular, so its inverse, transposed, is the information's.
    factor = _inverse(cholesky(covariance[::-1, ::-1])[::-1, ::-1].swapaxes(0, 1))
    first = Mixture(mean, factor, jnp.ones_like(modes.share[:, :1]))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-1), first, modes)


def _inverse(lower: _SubjectMatrix) -> _SubjectMatrix:
    """The inverse of each subject's lower triangular matrix."""
    return solve_lower(lower[:, :, None], jnp.broadcast_to(jnp.eye(len(lower))[..., None, None], lower.shape))
