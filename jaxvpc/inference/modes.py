"""Find every subject's posterior mode at once: Fisher scoring, sharpened by secant updates."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxvpc._numerics.arrays import epsilon
from jaxvpc._numerics.matrices import cholesky, dot, outer, solve_positive, times
from jaxvpc.inference.posterior import (
    LocalCost,
    PerEffect,
    PerEffectPair,
    PerSubject,
    Posterior,
    RecordCosts,
    RecordFit,
    RecordWeights,
)
from jaxvpc.inference.status import PosteriorStatus
from jaxvpc.model.predicted import Predicted

Tree = TypeVar("Tree")
_ROUGH_STEPS, _MOST_STEPS = 4, 100
_LONGEST_STEP, _OTHER_STARTS = 2.0, 1.5
"""Both are in SDs of the effects."""
_UNCONVERGED_PENALTY = 1e-3
"""Of two searches that end at one mode, this makes the one that converged count as the higher."""


class Modes(NamedTuple):
    """Where each search stopped, with the cost and the fit there."""

    u: PerEffect
    local: LocalCost
    fit: RecordFit
    status: Int[Array, "subject replicate"]
    """A ``PosteriorStatus``."""


class Ends(NamedTuple):
    """Where the searches from several starts stopped, for one data set."""

    u: Float[Array, "effect subject start"]
    information: Float[Array, "effect effect subject start"]
    cost: Float[Array, "subject start"]
    """Infinite where there is no finite prediction, and a little higher where the search did not converge."""
    impossible: Float[Array, "subject start"]

    @property
    def rank(self) -> Float[Array, "subject start"]:
        """The cost, but infinite where another end explains more records."""
        fewest = jnp.where(jnp.isfinite(self.cost), self.impossible, jnp.inf).min(axis=1, keepdims=True)
        return jnp.where(self.impossible == fewest, self.cost, jnp.inf)


class _ModeSearch(NamedTuple):
    """The state of the loop. ``u`` is the best point so far, and ``local``, ``fit`` and ``hessian`` belong to it."""

    iteration: Int[Array, ""]
    u: PerEffect
    local: LocalCost
    fit: RecordFit
    hessian: PerEffectPair
    step: PerEffect
    """The whole Newton step from ``u``."""
    reach: PerSubject
    """How much of that step's length may be taken: it doubles after a success, and falls after a failure."""
    done: Bool[Array, "subject replicate"]


def find_modes(posterior: Posterior, start: PerEffect, rough: Bool[Array, " #replicate"]) -> Modes:
    """Descend from each start to a mode. The columns marked ``rough`` take their first steps on the data's logarithms.

    Each iteration evaluates the model once, for all subjects and columns. One that is done stands still, so
    its result does not depend on the others.
    """
    noise = posterior.plan.features.tolerance
    # On the Newton step, in posterior standard deviations.
    tolerance = max(1e-7, epsilon() ** 0.5, 10 * noise)

    def iterate(search: _ModeSearch) -> _ModeSearch:
        roughly = (rough & (search.iteration < _ROUGH_STEPS))[None]
        # At the start, and where the rough steps end, the old cost is of another function: evaluate without moving.
        restart = (search.iteration == 0) | (rough & (search.iteration == _ROUGH_STEPS))[None]

        def terms(prediction: Predicted) -> tuple[RecordCosts, RecordWeights]:
            return choose_columns(roughly, posterior.rough_terms(prediction), posterior.terms(prediction))

        length = jnp.sqrt(dot(search.step, search.step))
        share = jnp.where(restart | search.done | ~(length > 0), 0.0, jnp.minimum(search.reach / length, 1))
        move = jnp.where(share[None] > 0, share[None] * search.step, 0.0)
        old = search.local
        new, fit = posterior.local(search.u + move, terms)
        accept = restart | (_improves(old, new, move, noise) & ~search.done)

        # Scoring alone converges only linearly. Within one SD of the mode, secant updates add the curvature it lacks.
        hessian = _secant(search.hessian + new.information - old.information, move, new.gradient - old.gradient)
        usable = jnp.isfinite(cholesky(hessian)[-1, -1]) & (_remaining(new) < 1) & ~restart
        hessian = choose_columns(usable, hessian, new.information)
        u, hessian, local = choose_columns(accept, (search.u + move, hessian, new), (search.u, search.hessian, old))
        fit = choose_columns(accept[posterior.subject], fit, search.fit)

        reach = jnp.where(accept, jnp.minimum(2 * search.reach, _LONGEST_STEP), share * length / 4)
        reach = jnp.where(restart, _LONGEST_STEP, reach)
        # The negation makes a NaN end the search too.
        arrived = ~(_remaining(local) > tolerance**2) | (reach < tolerance / 100)
        step = -solve_positive(hessian, local.gradient)
        return _ModeSearch(search.iteration + 1, u, local, fit, hessian, step, reach, arrived & ~roughly)

    def unfinished(search: _ModeSearch) -> Bool[Array, ""]:
        return (search.iteration < _MOST_STEPS) & ~search.done.all()

    found = lax.while_loop(unfinished, iterate, _before_search(start, len(posterior.subject)))
    # A search that can find no lower point has reached the rounding of the predictions, or a kink.
    close = _remaining(found.local) < (30 * tolerance) ** 2
    status = jnp.where(
        found.local.impossible > 0, PosteriorStatus.IMPOSSIBLE_RECORDS_IGNORED.value, PosteriorStatus.CONVERGED.value
    )
    status = jnp.where(close, status, PosteriorStatus.NOT_CONVERGED.value)
    status = jnp.where(jnp.isfinite(found.local.cost), status, PosteriorStatus.NO_FINITE_PREDICTION.value)
    return Modes(found.u, found.local, found.fit, status.astype(int))


def _before_search(start: PerEffect, observations: int) -> _ModeSearch:
    """All but ``u`` is a placeholder, which the first iteration replaces. So the model is compiled only once."""
    zero, vectors, matrices = jnp.zeros(start.shape[1:]), jnp.zeros_like(start), jnp.zeros((len(start), *start.shape))
    records = jnp.zeros((observations, start.shape[-1]))
    local, fit = LocalCost(zero, zero, vectors, matrices), RecordFit(records, records)
    return _ModeSearch(jnp.zeros((), int), start, local, fit, matrices, vectors, zero, zero > 0)


def _improves(old: LocalCost, new: LocalCost, move: PerEffect, noise: float) -> Bool[Array, "subject replicate"]:
    """Whether a move led to a better point. ``noise`` is the relative error of the predictions."""
    # Near the mode the cost changes by less than its rounding, and the slope along the move decides.
    level = jnp.abs(new.cost - old.cost) <= max(200 * epsilon(), 10 * noise) * (1 + jnp.abs(old.cost))
    lower = jnp.where(level, dot(new.gradient + old.gradient, move) <= 0, new.cost < old.cost)
    better = jnp.where(new.impossible == old.impossible, lower, new.impossible < old.impossible)
    return better & jnp.isfinite(new.cost)


def _remaining(local: LocalCost) -> PerSubject:
    """The squared length of the scoring step, in posterior standard deviations."""
    return dot(local.gradient, solve_positive(local.information, local.gradient))


def _secant(hessian: PerEffectPair, move: PerEffect, change: PerEffect) -> PerEffectPair:
    """The BFGS update, for a move over which the gradient changed by ``change``."""
    pushed = times(hessian, move)
    return hessian + outer(change, change / dot(change, move)[None]) - outer(pushed, pushed / dot(pushed, move)[None])


def usual_starts(size: int) -> Float[np.ndarray, "effect start"]:
    """Zero, with and without rough steps, and some way out on both sides of each of ``size`` effects."""
    return np.c_[np.zeros((size, 2)), _OTHER_STARTS * np.eye(size), -_OTHER_STARTS * np.eye(size)]


def search_from(posterior: Posterior, starts: Float[Array, "effect start"]) -> tuple[Modes, Ends]:
    """For one data set: each subject's highest mode, and the end of the search from each start.

    All starts but the first take rough steps.
    """
    size, count = starts.shape
    start = jnp.broadcast_to(starts[:, None], (size, posterior.plan.subjects, count))
    modes = find_modes(posterior, start, jnp.arange(count) > 0)
    local = modes.local
    penalty = jnp.where(modes.status == PosteriorStatus.NOT_CONVERGED.value, _UNCONVERGED_PENALTY, 0.0)
    cost = jnp.where(jnp.isfinite(local.cost), local.cost + penalty, jnp.inf)
    ends = Ends(modes.u, local.information, cost, local.impossible)
    best = ends.rank.argmin(axis=1, keepdims=True)
    fit = jax.tree.map(lambda x: jnp.take_along_axis(x, best[posterior.subject], axis=1), modes.fit)
    u, local, status = jax.tree.map(lambda x: take_starts(x, best), (modes.u, local, modes.status))
    return Modes(u, local, fit, status), ends


def take_starts(
    x: Shaped[Array, "*term subject start"], starts: Int[Array, "subject chosen"]
) -> Shaped[Array, "*term subject chosen"]:
    """The values at each subject's own choice of starts."""
    return jnp.take_along_axis(x, jnp.expand_dims(starts, range(x.ndim - 2)), axis=-1)


def choose_columns(condition: Bool[Array, "#row #replicate"], first: Tree, second: Tree) -> Tree:
    """``jnp.where`` on each pair of leaves. The condition lines up with their last two axes."""

    def where(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(a.ndim - 2)), a, b)

    return jax.tree.map(where, first, second)
