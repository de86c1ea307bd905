"""The steady state of a system that reads the time: what an endless history of doses has left.

No two cycles need be alike, so they are solved one after another, from ever further back, until it no longer matters
where the history began or from what state.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxvpc._numerics.arrays import choose
from jaxvpc.pk.cycle import Cycle
from jaxvpc.pk.stepping.lanewise import lanewise
from jaxvpc.pk.structure import Amounts

if TYPE_CHECKING:
    from jaxvpc.pk.stepping.nonlinear import Trajectory

_FEWEST_CYCLES, MOST_CYCLES = 2, 4096
_DISTURBANCE = 0.1
"""A second history starts this share of the steady state away from the first."""
_REMEMBERED = 0.01
"""The past counts as forgotten once the two differ by less than this share of the steady state."""


class _HistorySearch(NamedTuple):
    """The state of the search for a history that is long enough."""

    cycles: Float[Array, ""]
    """The length of the next history to try."""
    latest: "Trajectory"
    found: Bool[Array, "row replicate"]
    done: Bool[Array, "row replicate"]
    """Found, or given up."""


def endless_history(
    cycle: Cycle,
    start: "Trajectory",
    wanted: Bool[Array, "row replicate"],
    tolerance: Callable[["Trajectory"], Amounts],
) -> tuple["Trajectory", Bool[Array, "row replicate"]]:
    """The state just before ``cycle``, and where it was found."""

    def search(given: tuple[Cycle, "Trajectory", Array]) -> tuple["Trajectory", Array]:
        cycle, start, wanted = given
        first = _HistorySearch(jnp.asarray(float(_FEWEST_CYCLES)), start, jnp.zeros_like(wanted), ~wanted)
        last = lax.while_loop(
            lambda search: ~search.done.all(), functools.partial(_look_further_back, cycle, start, tolerance), first
        )
        return last.latest, last.found.astype(float)

    state, found = lanewise(search, (cycle, start, jnp.broadcast_to(wanted, start.control.status.shape)))
    return state._replace(control=lax.stop_gradient(state.control)), found > 0


def _look_further_back(
    cycle: Cycle, start: "Trajectory", tolerance: Callable[["Trajectory"], Amounts], search: _HistorySearch
) -> _HistorySearch:
    """Solve a history twice as long as the last. It is enough if it agrees, and its first state is forgotten."""
    shorter = search.latest.amounts
    # The solver passes over a lane that holds NaN.
    start = start._replace(amounts=tuple(jnp.where(search.done, np.nan, x) for x in start.amounts))
    disturbed = tuple(x + _DISTURBANCE * lax.stop_gradient(y) for x, y in zip(start.amounts, shorter, strict=True))
    # The two histories are solved side by side, as twice the rows.
    cycles, state = jax.tree.map(
        lambda *x: jnp.concatenate(x), (cycle, start), (cycle, start._replace(amounts=disturbed))
    )
    _, state = lax.while_loop(
        lambda carry: carry[0] > 0,
        lambda carry: (carry[0] - 1, cycles.earlier(carry[0])(carry[1])),
        (search.cycles, state),
    )
    rows = len(search.done)
    longer, disturbed = jax.tree.map(lambda x: x[:rows], state), tuple(x[rows:] for x in state.amounts)

    agrees = forgotten = solved = ~search.done
    for x, before, other, bound in zip(longer.amounts, shorter, disturbed, tolerance(longer), strict=True):
        agrees &= jnp.abs(x - before) <= bound
        forgotten &= jnp.abs(x - other) <= bound + _REMEMBERED * jnp.abs(x)
        solved &= jnp.isfinite(x)
    # What the system conserves is never forgotten, and keeps its initial value.
    last = search.cycles >= MOST_CYCLES
    found = agrees & (search.cycles > _FEWEST_CYCLES) & (forgotten | last)
    return _HistorySearch(
        2 * search.cycles, choose(search.done, search.latest, longer), search.found | found, found | ~solved | last
    )
