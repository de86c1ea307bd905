"""How large a step's error may be, and how large it was."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.solver import Solver
from jaxvpc.pk.stepping.field import Lanes, States
from jaxvpc.pk.stepping.problem import Jet, Jets, values_of, with_value

Size = Float[Array, "*lane"]
"""In the solver's flat lanes, or in the dosing walk's rows and replicates."""
_SENSITIVITY_SLACK = 10
"""Derivatives are held to this many times the states' relative tolerance."""


def largest_of(values: Iterable[Size]) -> Size:
    return functools.reduce(jnp.maximum, values)


def magnitudes(peaks: tuple[Size, ...]) -> tuple[Size, ...]:
    """Each state's size. One that has been zero so far borrows the largest."""
    largest = largest_of(peaks)
    return tuple(jnp.where(peak > 0, peak, jnp.where(largest > 0, largest, 1.0)) for peak in peaks)


def absolute_tolerances(solver: Solver, peaks: tuple[Size, ...]) -> tuple[Size, ...]:
    """The user's ``atol``, or else the default, less for a state that has never reached 1, as in small units."""
    if solver.atol is not None:
        return tuple(jnp.full_like(peak, solver.atol) for peak in peaks)
    least = 1e-9 * largest_of(magnitudes(peaks))
    return tuple(solver.absolute * jnp.minimum(jnp.maximum(peak, least), 1) for peak in peaks)


def rate_rounding(jacobian: Mapping[tuple[int, int], Lanes], y: States) -> list[tuple[Lanes, Lanes]]:
    """For each state, how far the states' rounding moves its rate, and how fast it forgets an error."""
    zero = jnp.zeros_like(y[0])
    return [
        (
            sum((epsilon() * jnp.abs(slope * y[j]) for (row, j), slope in jacobian.items() if row == i), zero),
            jnp.abs(jacobian.get((i, i), zero)),
        )
        for i in range(len(y))
    ]


def with_rounding(floors: States, rounding: Sequence[tuple[Lanes, Lanes]], step: Lanes) -> States:
    """No step is more exact than its rates. That tells where a threshold sets a state going from zero."""
    return tuple(x + step * error / (1 + step * decay) for x, (error, decay) in zip(floors, rounding, strict=True))


def error_ratio(y: Jets, new: Jets, error: Jets, relative: float, floors: States, sizes: States) -> Lanes:
    """The largest of a step's errors, each over its tolerance. A step is accurate if this is at most 1.

    ``floors`` are the absolute tolerances, and ``sizes`` the states' ``magnitudes``.
    """
    ratios = []
    for before, after, mistake, floor, size in zip(y, new, error, floors, sizes, strict=True):
        level = jnp.where(jnp.abs(before) > jnp.abs(after), jnp.abs(before), jnp.abs(after))
        own_level, own_mistake = values_of((level, mistake))
        ratio = jnp.abs(own_mistake) / (floor + relative * own_level)
        ratios.append(jnp.where(own_level < np.inf, ratio, np.inf))
        if before.ndim > 1:
            # A state at rest lets the steps grow without bound, and its sensitivities may not be at rest.
            level, mistake = (x.reshape(-1, len(size)) for x in (level, mistake))
            shares = jnp.abs(mistake) / (_SENSITIVITY_SLACK * relative * (level + size[None]))
            ratios.append(jnp.where(shares < np.inf, shares, 0.0).max(axis=0))
    return largest_of(ratios)


def without_undershoot(before: Jet, after: Jet, floor: Lanes) -> Jet:
    """A state that dips below zero by less than its tolerance stays at zero, where powers and roots exist."""
    old, new = values_of((before, after))
    return with_value(after, jnp.where((old >= 0) & (new < 0) & (new > -floor), 0.0, new))
