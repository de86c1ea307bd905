"""The steady state of a nonlinear system: the state that one dosing cycle leaves unchanged.

Each iteration is a step of implicit Euler through many cycles at once. Such steps follow the system's own approach,
keep what it conserves, and become Newton's method as they lengthen.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxvpc._numerics.arrays import epsilon
from jaxvpc._numerics.matrices import product
from jaxvpc.pk.stepping.steppers import Sparse, factorise, substitute
from jaxvpc.pk.structure import Amounts, Batched

State = TypeVar("State")

Jacobian = Float[Array, "state state *batch"]
"""Of the amounts after one cycle in those before it."""

_MOST_ITERATIONS = 50
_GROWTH = 30.0
"""Each iteration goes through this many times more cycles than the last."""
_SQUARINGS = 8
_EXACT_ORDERS = 3
"""Of the steady state's derivatives."""


class _Iterate(NamedTuple):
    """The state of the search."""

    iteration: Int[Array, ""]
    x: Amounts
    cycles: Batched
    """How many the next step goes through."""
    jacobian: Jacobian
    found: Bool[Array, "*batch"]
    done: Bool[Array, "*batch"]
    """Found, or given up."""


def _longest() -> float:
    """The most cycles in a step. An amount that grows for ever must not get so large that rounding hides that."""
    return min(1e7, 0.01 / (_MOST_ITERATIONS * epsilon()))


def _factors(jacobian: Jacobian, cycles: Batched | float) -> Sparse:
    """Of the matrix of an implicit Euler step through this many cycles."""
    size = range(len(jacobian))
    return factorise({(i, j): (1 + 1 / cycles) * float(i == j) - jacobian[i, j] for i in size for j in size}, len(size))


def _every(flags: Iterable[Bool[Array, "..."]]) -> Bool[Array, "..."]:
    return functools.reduce(jnp.logical_and, flags)


def _attracts(jacobian: Jacobian) -> Bool[Array, "*batch"]:
    """Whether a state draws its neighbours in: with no eigenvalue above 1 in size, no power has a large trace."""
    power, _ = lax.scan(lambda x, _: (product(x, x), None), jacobian, length=_SQUARINGS)
    return jnp.abs(jnp.trace(power)) < len(jacobian) + 1


def steady_state(
    cycle: Callable[[Amounts], tuple[Amounts, State]], start: Amounts, tolerance: Callable[[State], Amounts]
) -> tuple[State, Bool[Array, "..."]]:
    """The state, and where it was found. ``cycle`` takes amounts, and gives the next ones and their whole state."""
    # The search has no derivatives. They come from ``polish``, once it is over.
    traced, closed_over = jax.closure_convert(cycle, start)
    fixed = lax.stop_gradient(closed_over)
    size, zero = len(start), jnp.zeros_like(start[0])
    units = tuple(jnp.stack([zero + float(i == j) for j in range(size)]) for i in range(size))

    def iterate(search: _Iterate) -> _Iterate:
        def along(unit: Amounts) -> tuple[Amounts, Amounts, State]:
            return jax.jvp(lambda x: traced(x, *fixed), (search.x,), (unit,), has_aux=True)

        after, slopes, state = jax.vmap(along, out_axes=(None, 0, None))(units)
        jacobian = jnp.where(jnp.isfinite(jnp.stack(slopes)), jnp.stack(slopes), 0.0)
        gap = [b - a for a, b in zip(search.x, after, strict=True)]
        # Newton's step is the distance to the steady state, which the gap understates where the approach is slow.
        remaining = substitute(_factors(jacobian, _longest()), gap)
        close = _every(jnp.abs(x) <= bound for x, bound in zip(remaining, tolerance(state), strict=True))

        # A step longer than a growing mode's own time would land on the state that it grows away from.
        factors = _factors(jacobian, search.cycles)
        trusted = _every(factors[i, i] > 0 for i in range(size))
        moved = []
        for before, plain, change in zip(search.x, after, substitute(factors, gap), strict=True):
            # An amount that the cycle keeps positive is not stepped below zero.
            x = jnp.where((before >= 0) & (plain >= 0) & (before + change < 0), plain / 10, before + change)
            moved.append(jnp.where(search.done | close, before, jnp.where(trusted, x, plain)))
        return _Iterate(
            search.iteration + 1,
            tuple(moved),
            jnp.where(trusted, jnp.minimum(search.cycles * _GROWTH, _longest()), search.cycles / _GROWTH**1.5),
            jnp.where(search.done[None, None], search.jacobian, jacobian),
            search.found | close,
            search.done | close | ~_every(map(jnp.isfinite, after)),
        )

    search = lax.while_loop(
        lambda search: (search.iteration < _MOST_ITERATIONS) & ~search.done.all(),
        iterate,
        _Iterate(jnp.zeros((), int), lax.stop_gradient(start), zero + _GROWTH, jnp.stack(units), zero > 0, zero > 0),
    )
    factors = _factors(search.jacobian, _longest())

    # Each Newton step from the solution makes one more order of derivatives exact.
    def polish(x: Amounts, _: None) -> tuple[Amounts, State]:
        after, state = cycle(x)
        change = substitute(factors, [b - a for a, b in zip(x, after, strict=True)])
        return tuple(a + jnp.where(search.found, d, 0.0) for a, d in zip(x, change, strict=True)), state

    # The solution's value with the start's derivatives, on which whatever the system conserves depends.
    origin = tuple(x + (x0 - lax.stop_gradient(x0)) for x, x0 in zip(search.x, start, strict=True))
    _, visited = lax.scan(polish, origin, length=_EXACT_ORDERS + 1)
    stable = _every(factors[i, i] > 0 for i in range(size)) & _attracts(search.jacobian)
    return jax.tree.map(lambda x: x[-1], visited), search.found & stable
