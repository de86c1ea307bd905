"""Notice that a switch may have changed and changed back within one step.

The states' error control does not see this: a state at rest allows any step, whatever an operand does meanwhile.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.stepping.field import Field, Gauges, Lanes, Parameters, States

PerSwitch = Float[Array, "switch lane"]
_PROBES = (0.382, 0.707)
"""The shares of a step at which the operands are looked at. No short period divides both."""
_GRID = (0.15, 0.38, 0.62, 0.85)
"""The shares of a step at which the cubic is looked at, besides its own trough."""
_CAUTION = 3
"""The cubic may be wrong by this many times what the probes show."""
_MISFIT = 0.01
"""A step is too long if its cubic misses an operand by more than this share of the operand's movement."""
_FINEST, _BRIEFEST = 1e-4, 1e-5
"""The shares of the interval below which a misfit, and then an excursion too, may be rounding, and is let pass."""


def may_have_crossed(
    field: Field,
    parameters: Parameters,
    *,
    time: Lanes,
    step: Lanes,
    elapsed: Lanes,
    states: tuple[States, States],
    gauges: tuple[Gauges, Gauges],
    noise: PerSwitch,
) -> Bool[Array, "switch lane"]:
    """The switches whose operands the step has not followed closely enough to rule an excursion out.

    A cubic is fitted to each operand's room at the step's two ends, where ``states`` and ``gauges`` are, and is tested
    at two points between. ``noise`` is how far errors can move each operand.
    """
    before, after = gauges
    if field.switches.linear.all():
        return jnp.zeros_like(after.crossed)
    assert field.mode is not None
    ends = list(zip(states[0], before.flow, states[1], after.flow, strict=True))
    probes = [
        field.room(parameters, time + u * step, tuple(_cubic(u, a, step * f, b, step * g) for a, f, b, g in ends))
        for u in _PROBES
    ]
    doubtful = jnp.zeros_like(after.crossed)
    for side, (first, last, sign) in enumerate([(before.below, after.below, 1), (before.above, after.above, -1)]):
        curve = first, sign * step[None] * before.rate, last, sign * step[None] * after.rate
        misses = [jnp.abs(room[side] - _cubic(u, *curve)) / _bump(u) for u, room in zip(_PROBES, probes, strict=True)]
        # The gauge of an edge that the state slides along is not its operand.
        miss = jnp.where((field.mode.edge == 0) & jnp.isfinite(sum(misses)), jnp.maximum(*misses), 0.0)
        movement = jnp.abs(last - first) + jnp.abs(curve[1]) + jnp.abs(curve[3])
        allowed = _MISFIT * movement + noise + 64 * epsilon() * (jnp.abs(first) + jnp.abs(last))
        doubtful |= (miss > allowed) & (step > _FINEST * elapsed)[None]
        doubtful |= (_lowest(curve, miss) < -noise) & (step > _BRIEFEST * elapsed)[None]
    return doubtful & ~field.switches.linear


def _cubic(u: float | Array, first: Array, first_slope: Array, last: Array, last_slope: Array) -> Array:
    """Hermite's cubic, at the share u of the step. The slopes are for the whole step."""
    rise = last - first
    return first + u * rise + u * (1 - u) * ((1 - u) * (first_slope - rise) - u * (last_slope - rise))


def _bump(u: float | Array) -> float | Array:
    """The shape of that cubic's error."""
    return 16 * (u * (1 - u)) ** 2


def _lowest(curve: Sequence[PerSwitch], miss: PerSwitch) -> PerSwitch:
    """How low the room may have been inside the step, if the cubic is wrong by about ``miss`` in the middle."""
    first, first_slope, last, last_slope = curve
    # The cubic's slope is a·u² + b·u + c, scaled so that no square underflows.
    scale = jnp.abs(last - first) + jnp.abs(first_slope) + jnp.abs(last_slope)
    rise, c, end = (last - first) / scale, first_slope / scale, last_slope / scale
    a, b = 3 * (c + end) - 6 * rise, 6 * rise - 4 * c - 2 * end
    spread = jnp.sqrt(b**2 - 4 * a * c)
    trough = jnp.where(b > 0, -2 * c / (b + spread), (spread - b) / (2 * a))
    trough = jnp.where((trough > 0) & (trough < 1), trough, 0.5)
    bounds = [_cubic(u, *curve) - _CAUTION * miss * _bump(u) for u in (*_GRID, trough)]

    # The probes take the states from cubics too, so miss their error. But a convex curve lies above its tangents.
    meeting = jnp.clip((rise - end) / (c - end), 0, 1)
    bounds.append(jnp.where((c < 0) & (end > 0), first + first_slope * meeting, np.inf))
    return functools.reduce(jnp.minimum, bounds)
