"""Draws from each subject's posterior of the effects."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float, Int, Key

from jaxvpc._numerics.matrices import cholesky, dot, solve_lower, solve_upper, times
from jaxvpc._numerics.random import fold_in, standard_normal
from jaxvpc.inference.mixture import WIDENING, Mixture
from jaxvpc.inference.modes import choose_columns
from jaxvpc.inference.posterior import PerEffect, PerSubject, Posterior

STEPS = 300
"""Its first third is left out of the measures of mixing."""
_TURNS, _THOROUGH_TURNS = (0, 1, 2), (0, 2, 2, 1, 2, 0, 2, 2)
"""The order of the proposals: 0 is the mixture, 1 the prior and 2 the walk."""
_TAIL_DF = 4
_LONGEST_STRIDE, _STRIDE_RANGE = 1.5, 10.0
"""Each Langevin step draws its length, in local posterior SDs, since a ridge's bend is not known."""


class Chains(NamedTuple):
    u: PerEffect
    """Where each chain is. NaN if it found no finite point."""
    accepted: PerSubject
    mode_changes: PerSubject
    sums: Float[Array, "power half effect subject replicate"]
    """Of the distance from the highest mode and of its square, over the second and the last third of the steps."""


class _Point(NamedTuple):
    u: PerEffect
    cost: PerSubject
    impossible: PerSubject
    log_proposal: PerSubject
    """Under the mixture."""
    mode: Int[Array, "subject replicate"]
    newton: PerEffect
    factor: Float[Array, "effect effect subject replicate"]
    """The scoring step from here, and the information's Cholesky factor. Empty unless the chain is thorough."""


def metropolis(
    posterior: Posterior,
    mixture: Mixture,
    keys: Key[Array, " replicate"],
    steps: Int[Array, " subject"],
    *,
    thorough: bool = False,
) -> Chains:
    """One chain for each subject and key.

    Three proposals take turns: a draw from the mixture, which jumps between modes; a normal like the prior, which
    reaches what the search missed; and a random walk, which follows skewed tails.

    A ``thorough`` chain costs a derivative for each effect. Its mixture has heavy tails, which free a chain from a
    remote trap. Its walk is a Langevin step shaped by the information where it stands, which follows a curved ridge.
    """
    size, subjects, slots = mixture.centre.shape
    # Half of the weight is shared equally, since the Laplace approximation can misjudge a mode's mass.
    equal = (mixture.share > 0).astype(float) / mixture.modes[:, None].astype(float)
    mixture = mixture._replace(share=(mixture.share + equal) / 2)
    last, length = mixture.modes[:, None] - 1, steps[:, None].astype(jnp.int32)
    turns = jnp.array(_THOROUGH_TURNS if thorough else _TURNS, jnp.int32)
    unused = [jnp.zeros((0, subjects, len(keys)))] * 2

    def normals(index: Array, rows: int) -> PerEffect:
        return jax.vmap(lambda key: standard_normal(fold_in(key, index[None])[0], (rows, subjects)), out_axes=2)(keys)

    def log_standard(z: PerEffect) -> PerSubject:
        return -(_TAIL_DF + size) / 2 * jnp.log1p(dot(z, z) / _TAIL_DF) if thorough else -dot(z, z) / 2

    def evaluate(u: PerEffect) -> _Point:
        if not thorough:
            return _Point(u, *posterior.cost(u), *mixture.log_density(u, log_standard), *unused)
        local, _ = posterior.local(u, posterior.terms)
        factor = cholesky(local.information)
        newton = -solve_upper(factor, solve_lower(factor, local.gradient))
        return _Point(u, local.cost, local.impossible, *mixture.log_density(u, log_standard), newton, factor)

    def propose(index: Array, here: _Point) -> tuple[_Point, Bool[Array, "subject replicate"]]:
        noise = normals(index.astype(jnp.uint32), size + 2)
        z, exponential = noise[:size], dot(noise[size:], noise[size:]) / 2
        # Counting down from the top keeps these draws apart from the others.
        further = normals(~index.astype(jnp.uint32), 2 + _TAIL_DF if thorough else 1)
        mode = jnp.zeros_like(here.mode)
        if slots > 1:
            mode = jnp.minimum(
                (special.ndtr(further[:1]) > mixture.share.cumsum(axis=1).T[..., None]).sum(axis=0), last
            )
        centre, shaped = mixture.offsets(z, mode)
        if thorough:
            stride = _LONGEST_STRIDE * _STRIDE_RANGE ** -special.ndtr(further[1:2])
            jump = shaped * jnp.sqrt(_TAIL_DF / dot(further[2:], further[2:]))[None]
            walk = _drifted(here, stride) + stride * solve_upper(here.factor, z)
        else:
            # The walk takes the shape of a mode that is chosen whatever u is, and so is symmetric.
            jump, walk = shaped, here.u + 2.4 / size**0.5 * shaped
        kind = turns[index % len(turns)]
        there = evaluate(lax.select_n(kind, centre + WIDENING * jump, z, walk))
        # log q(here | there) − log q(there | here)
        correction = lax.select_n(
            kind,
            here.log_proposal - there.log_proposal,
            (dot(z, z) - dot(here.u, here.u)) / 2,
            _log_walk(there, here, stride) - _log_walk(here, there, stride)
            if thorough
            else jnp.zeros_like(exponential),
        )
        likely = there.cost - here.cost - correction < exponential
        accept = jnp.where(there.impossible == here.impossible, likely, there.impossible < here.impossible)
        return there, accept & jnp.isfinite(there.cost) & (index < length)

    def step(index: Array, state: tuple[_Point, Chains]) -> tuple[_Point, Chains]:
        here, chains = state
        there, accept = propose(index, here)
        changed = accept & (there.mode != here.mode) & (index > 0)
        here = choose_columns(accept, there, here)
        third, distance = 3 * index // length, here.u - mixture.centre[..., :1]
        counted = jnp.stack([third == 1, third == 2])[None, :, None]
        sums = chains.sums + jnp.where(counted, jnp.stack([distance, distance**2])[:, None], 0.0)
        return here, Chains(
            here.u, chains.accepted + accept.astype(float), chains.mode_changes + changed.astype(float), sums
        )

    # The first finite proposal is accepted, so the chain starts from the mixture.
    u = jnp.broadcast_to(mixture.centre[..., :1], (size, subjects, len(keys)))
    zero = jnp.zeros(u.shape[1:])
    slopes = (jnp.zeros_like(u), jnp.zeros((size, *u.shape))) if thorough else unused
    start = _Point(u, zero, zero + jnp.inf, zero, zero.astype(int), *slopes)
    end, chains = lax.fori_loop(
        np.int32(0), length.max(), step, (start, Chains(u, zero, zero, jnp.zeros((2, 2, *u.shape))))
    )
    return chains._replace(u=jnp.where(chains.accepted[None] > 0, end.u, jnp.nan))


def _drifted(point: _Point, stride: Float[Array, "1 subject replicate"]) -> PerEffect:
    return point.u + stride**2 / 2 * point.newton


def _log_walk(start: _Point, end: _Point, stride: Float[Array, "1 subject replicate"]) -> PerSubject:
    """The log-density of a Langevin step, but for a constant."""
    z = times(start.factor.swapaxes(0, 1), end.u - _drifted(start, stride)) / stride
    return sum(jnp.log(start.factor[i, i]) for i in range(len(z))) - dot(z, z) / 2


def mixing(
    sums: Float[np.ndarray, "power half effect subject replicate"], steps: Int[np.ndarray, " subject"]
) -> tuple[Float[np.ndarray, " subject"], Float[np.ndarray, " subject"]]:
    """Split R̂, and how many independent draws the last two thirds of one chain are worth, for the worst effect.

    Both set the variance of the half-chains' means against that of single steps.
    """
    length = (steps // 3)[:, None]
    mean, square = sums / length
    within, between = (square - mean**2).mean(axis=(0, 3)), mean.var(axis=(0, 3), ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        total = within + between
        return np.sqrt(total / np.maximum(within, 0)).max(axis=0), 2 * (total / between).min(axis=0)
