"""Metropolis chains of a given length on each subject's posterior of the effects."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

from jaxvpc._numerics.either import Either
from jaxvpc._numerics.matrices import cholesky, dot, log_determinant, solve_lower, solve_upper, times
from jaxvpc._numerics.random import fold_in, standard_normal
from jaxvpc.inference.mixture import WIDENING, Mixture
from jaxvpc.inference.modes import choose_columns
from jaxvpc.inference.posterior import PerEffect, PerEffectPair, PerSubject, Posterior

_JUMP, _PRIOR, _WALK = range(3)
_TURNS = (_JUMP, _PRIOR, _WALK)
_THOROUGH_TURNS = (_JUMP, _WALK, _WALK, _PRIOR, _WALK, _JUMP, _WALK, _WALK)
_WALK_SCALE = 2.4
"""Over the root of the number of effects, this is the most efficient step of a random walk on a normal posterior."""
_TAIL_DF = 4
_LONGEST_STRIDE, _STRIDE_RANGE = 1.5, 10.0
"""Each Langevin step draws its length, in local posterior SDs, since a ridge's bend is not known."""

Stride = Float[Array, "1 subject replicate"]


class Chains(NamedTuple):
    """The end of each chain, and tallies of its path. All have the subjects and the chains on their last two axes."""

    eta: Float[Either, "effect subject replicate"]
    """NaN if the chain found no finite point."""
    impossible: Float[Either, "subject replicate"]
    """The number of records that are impossible at its end."""
    accepted: Float[Either, "subject replicate"]
    mode_changes: Float[Either, "subject replicate"]
    sums: Float[Either, "power half effect subject replicate"]
    """Of u's distance from the highest mode and of its square, over the second and the last third of the steps."""


class _Slope(NamedTuple):
    """What shapes a Langevin step: the scoring step from a point, and the Cholesky factor of the information there."""

    newton: PerEffect
    factor: PerEffectPair


class _Point(NamedTuple):
    """A point, with all that a step from it or to it needs. So each step evaluates the model once."""

    u: PerEffect
    cost: PerSubject
    impossible: PerSubject
    log_jump: PerSubject
    """Its log-density under the mixture."""
    mode: Int[Array, "subject replicate"]
    slope: _Slope | None
    """None unless the chain is thorough."""


class _Proposals(eqx.Module):
    """One step of all chains: where each would go, and whether it does."""

    posterior: Posterior
    mixture: Mixture
    keys: Key[Array, " replicate"]
    thorough: bool = eqx.field(static=True)

    def propose(self, index: Int[Array, ""], here: _Point) -> tuple[_Point, Bool[Array, "subject replicate"]]:
        """The point that step ``index`` proposes, and whether it is accepted."""
        size = len(here.u)
        noise = self._normals(index.astype(jnp.uint32), size + 2)
        # Half the sum of two squared normals is exponential, as −log of a uniform number is.
        z, exponential = noise[:size], dot(noise[size:], noise[size:]) / 2
        # Counting down from the top keeps these draws apart from the others.
        further = self._normals(~index.astype(jnp.uint32), 2 + _TAIL_DF if self.thorough else 1)
        centre, shaped = self.mixture.offsets(z, self._pick_mode(further[0]))
        stride = _LONGEST_STRIDE * _STRIDE_RANGE ** -special.ndtr(further[1:2])
        if here.slope is None:
            # The walk takes the shape of a mode that is chosen whatever u is, and so is symmetric.
            jump, walk = shaped, here.u + _WALK_SCALE / size**0.5 * shaped
        else:
            jump = shaped * jnp.sqrt(_TAIL_DF / dot(further[2:], further[2:]))[None]
            walk = _drifted(here.u, here.slope, stride) + stride * solve_upper(here.slope.factor, z)
        turns = jnp.array(_THOROUGH_TURNS if self.thorough else _TURNS, jnp.int32)
        kind = turns[index % len(turns)]
        there = self._evaluate(lax.select_n(kind, centre + WIDENING * jump, z, walk))

        # log q(here | there) − log q(there | here), for each kind of proposal.
        of_walk = jnp.zeros_like(exponential)
        if here.slope is not None and there.slope is not None:
            of_walk = _log_walk(there.u, there.slope, here.u, stride) - _log_walk(here.u, here.slope, there.u, stride)
        correction = lax.select_n(kind, here.log_jump - there.log_jump, (dot(z, z) - dot(here.u, here.u)) / 2, of_walk)
        likely = there.cost - here.cost - correction < exponential
        accept = jnp.where(there.impossible == here.impossible, likely, there.impossible < here.impossible)
        return there, accept & jnp.isfinite(there.cost)

    def _normals(self, counter: UInt32[Array, ""], rows: int) -> Float[Array, "row subject replicate"]:
        """Each chain's draws depend on its key and the counter alone, and so not on the tile that it runs in."""
        shape = rows, self.posterior.plan.subjects
        return jax.vmap(lambda key: standard_normal(fold_in(key, counter[None])[0], shape), out_axes=2)(self.keys)

    def _pick_mode(self, normal: PerSubject) -> Int[Array, "subject replicate"]:
        """A mode for each chain, with the probability of its share."""
        if self.mixture.share.shape[1] == 1:
            return jnp.zeros(normal.shape, int)
        passed = special.ndtr(normal)[None] > self.mixture.share.cumsum(axis=1).T[..., None]
        return jnp.minimum(passed.sum(axis=0), self.mixture.modes[:, None] - 1)

    def _evaluate(self, u: PerEffect) -> _Point:
        log_jump, mode = self.mixture.log_density(u, self._log_standard)
        if not self.thorough:
            return _Point(u, *self.posterior.cost(u), log_jump, mode, None)
        local, _ = self.posterior.local(u, self.posterior.terms)
        factor = cholesky(local.information)
        newton = -solve_upper(factor, solve_lower(factor, local.gradient))
        return _Point(u, local.cost, local.impossible, log_jump, mode, _Slope(newton, factor))

    def _log_standard(self, z: PerEffect) -> PerSubject:
        """The log-density of a jump's standard draws, but for a constant: Student's if thorough, and else normal."""
        if self.thorough:
            return -(_TAIL_DF + len(z)) / 2 * jnp.log1p(dot(z, z) / _TAIL_DF)
        return -dot(z, z) / 2


def metropolis(
    posterior: Posterior,
    mixture: Mixture,
    keys: Key[Array, " replicate"],
    steps: Int[Array, " subject"],
    *,
    thorough: bool = False,
) -> Chains:
    """Run one chain for each subject and key, of that subject's number of ``steps``.

    Three proposals take turns: a draw from the mixture, which jumps between modes; a normal like the prior, which
    reaches what the search missed; and a random walk, which follows skewed tails.

    A ``thorough`` chain costs a derivative for each effect. Its mixture has heavy tails, which free a chain from a
    remote trap. Its walk is a Langevin step shaped by the information where it stands, which follows a curved ridge.
    """
    # Half of the weight is shared equally, since the Laplace approximation can misjudge a mode's mass.
    equal = (mixture.share > 0).astype(float) / mixture.modes[:, None].astype(float)
    proposals = _Proposals(posterior, mixture._replace(share=(mixture.share + equal) / 2), keys, thorough)
    highest, length = mixture.centre[..., :1], steps[:, None].astype(jnp.int32)

    def step(index: Array, state: tuple[_Point, Array, Array, Array]) -> tuple[_Point, Array, Array, Array]:
        here, accepted, mode_changes, sums = state
        there, accept = proposals.propose(index, here)
        accept &= index < length
        changed = accept & (there.mode != here.mode) & (index > 0)
        here = choose_columns(accept, there, here)
        third, distance = 3 * index // length, here.u - highest
        counted = jnp.stack([third == 1, third == 2])[None, :, None]
        sums += jnp.where(counted, jnp.stack([distance, distance**2])[:, None], 0.0)
        return here, accepted + accept.astype(float), mode_changes + changed.astype(float), sums

    # With infinitely many impossible records, the start gives way to the first finite proposal: one from the mixture.
    u = jnp.broadcast_to(highest, (*highest.shape[:2], len(keys)))
    zero = jnp.zeros(u.shape[1:])
    slope = _Slope(jnp.zeros_like(u), jnp.zeros((len(u), *u.shape))) if thorough else None
    start = _Point(u, zero, zero + jnp.inf, zero, zero.astype(int), slope)
    end, accepted, mode_changes, sums = lax.fori_loop(
        np.int32(0), length.max(), step, (start, zero, zero, jnp.zeros((2, 2, *u.shape)))
    )
    eta = posterior.effects(jnp.where(accepted[None] > 0, end.u, jnp.nan))
    return Chains(eta, end.impossible, accepted, mode_changes, sums)


def _drifted(u: PerEffect, slope: _Slope, stride: Stride) -> PerEffect:
    """The mean of a Langevin step from u."""
    return u + stride**2 / 2 * slope.newton


def _log_walk(start: PerEffect, slope: _Slope, end: PerEffect, stride: Stride) -> PerSubject:
    """The log-density of a Langevin step, but for a constant. ``slope`` is that at ``start``."""
    z = times(slope.factor.swapaxes(0, 1), end - _drifted(start, slope, stride)) / stride
    return log_determinant(slope.factor) - dot(z, z) / 2
