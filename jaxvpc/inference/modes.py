"""Find every subject's posterior mode at once: Fisher scoring, sharpened by secant updates."""

from typing import Any, NamedTuple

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
    PerSubject,
    Posterior,
    RecordCosts,
    RecordFit,
    RecordWeights,
)
from jaxvpc.model.predicted import Predicted

STATUS = ("converged", "not converged", "no finite prediction", "impossible records ignored")
_ROUGH_STEPS, _MOST_STEPS = 4, 100
_LONGEST_STEP, _OTHER_STARTS = 2.0, 1.5


class Modes(NamedTuple):
    u: PerEffect
    local: LocalCost
    fit: RecordFit
    status: Int[Array, "subject replicate"]
    """An index into ``STATUS``."""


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
    iteration: Int[Array, ""]
    u: PerEffect
    local: LocalCost
    fit: RecordFit
    hessian: Float[Array, "effect effect subject replicate"]
    step: PerEffect
    reach: PerSubject
    done: Bool[Array, "subject replicate"]


def find_modes(posterior: Posterior, start: PerEffect, rough: Bool[Array, " #replicate"]) -> Modes:
    """The columns marked ``rough`` take their first steps on the logarithms of the data."""
    noise = posterior.plan.features.tolerance
    # On the Newton step, in posterior standard deviations.
    tolerance = max(1e-7, epsilon() ** 0.5, 10 * noise)

    def iterate(search: _ModeSearch) -> _ModeSearch:
        roughly = (rough & (search.iteration < _ROUGH_STEPS))[None]
        restart = (search.iteration == 0) | (rough & (search.iteration == _ROUGH_STEPS))[None]

        def terms(prediction: Predicted) -> tuple[RecordCosts, RecordWeights]:
            return choose_columns(roughly, posterior.rough_terms(prediction), posterior.terms(prediction))

        length = jnp.sqrt(dot(search.step, search.step))
        share = jnp.where(restart | search.done | ~(length > 0), 0.0, jnp.minimum(search.reach / length, 1))
        move = jnp.where(share[None] > 0, share[None] * search.step, 0.0)
        old, (new, fit) = search.local, posterior.local(search.u + move, terms)

        # Near the mode the cost changes by less than its rounding, and the slope along the move decides.
        level = jnp.abs(new.cost - old.cost) <= max(200 * epsilon(), 10 * noise) * (1 + jnp.abs(old.cost))
        lower = jnp.where(level, dot(new.gradient + old.gradient, move) <= 0, new.cost < old.cost)
        better = jnp.where(new.impossible == old.impossible, lower, new.impossible < old.impossible)
        accept = restart | (better & jnp.isfinite(new.cost) & ~search.done)

        hessian = _secant(search.hessian + new.information - old.information, move, new.gradient - old.gradient)
        usable = jnp.isfinite(cholesky(hessian)[-1, -1]) & (_remaining(new) < 1) & ~restart
        hessian = choose_columns(usable, hessian, new.information)
        u, hessian, local = choose_columns(accept, (search.u + move, hessian, new), (search.u, search.hessian, old))
        fit = choose_columns(accept[posterior.subject], fit, search.fit)

        reach = jnp.where(accept, jnp.minimum(2 * search.reach, _LONGEST_STEP), share * length / 4)
        reach = jnp.where(restart, _LONGEST_STEP, reach)
        arrived = ~(_remaining(local) > tolerance**2) | (reach < tolerance / 100)
        step = -solve_positive(hessian, local.gradient)
        return _ModeSearch(search.iteration + 1, u, local, fit, hessian, step, reach, arrived & ~roughly)

    size, *batch = start.shape
    zero, matrices = jnp.zeros(batch), jnp.zeros((size, *start.shape))
    blank = LocalCost(zero, zero, 0 * start, matrices), RecordFit(*[jnp.zeros((len(posterior.subject), batch[1]))] * 2)
    found = lax.while_loop(
        lambda search: (search.iteration < _MOST_STEPS) & ~search.done.all(),
        iterate,
        _ModeSearch(jnp.zeros((), int), start, *blank, matrices, 0 * start, zero, zero > 0),
    )
    local = found.local
    # A search that can find no lower point has reached the rounding of the predictions, or a kink.
    close = _remaining(local) < (30 * tolerance) ** 2
    status = jnp.select([~jnp.isfinite(local.cost), ~close, local.impossible > 0], [2, 1, 3], 0)
    return Modes(found.u, local, found.fit, status)


def usual_starts(size: int) -> Float[np.ndarray, "effect start"]:
    """Zero, with and without rough steps, and some way out on both sides of each effect."""
    return np.c_[np.zeros((size, 2)), _OTHER_STARTS * np.eye(size), -_OTHER_STARTS * np.eye(size)]


def search_from(posterior: Posterior, starts: Float[Array, "effect start"]) -> tuple[Modes, Ends]:
    """For one data set: each subject's highest mode, and the end of the search from each start."""
    size, count = starts.shape
    start = jnp.broadcast_to(starts[:, None], (size, posterior.plan.subjects, count))
    modes = find_modes(posterior, start, jnp.arange(count) > 0)
    local = modes.local
    cost = jnp.where(jnp.isfinite(local.cost), local.cost + jnp.where(modes.status == 1, 1e-3, 0.0), jnp.inf)
    ends = Ends(modes.u, local.information, cost, local.impossible)
    column = ends.rank.argmin(axis=1, keepdims=True)
    fit = jax.tree.map(lambda x: jnp.take_along_axis(x, column[posterior.subject], axis=1), modes.fit)
    u, local, status = jax.tree.map(lambda x: take_starts(x, column), (modes.u, local, modes.status))
    return Modes(u, local, fit, status), ends


def take_starts(x: Shaped[Array, "*term subject start"], columns: Int[Array, "subject chosen"]) -> Array:
    return jnp.take_along_axis(x, columns.reshape(*[1] * (x.ndim - 2), *columns.shape), axis=-1)


def _remaining(local: LocalCost) -> PerSubject:
    """The squared length of the scoring step, in posterior standard deviations."""
    return dot(local.gradient, solve_positive(local.information, local.gradient))


def choose_columns(condition: Any, first: Any, second: Any) -> Any:
    def where(a: Array, b: Array) -> Array:
        return jnp.where(condition.reshape(*[1] * (a.ndim - 2), *condition.shape), a, b)

    return jax.tree.map(where, first, second)


def _secant(hessian: Array, move: PerEffect, change: PerEffect) -> Array:
    """The BFGS update."""
    pushed = times(hessian, move)
    return hessian + outer(change, change / dot(change, move)[None]) - outer(pushed, pushed / dot(pushed, move)[None])
