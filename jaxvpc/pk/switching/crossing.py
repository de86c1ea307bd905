"""Change the outcomes of the switches that a lane has reached, and carry its derivatives across.

The moment of a switch moves with the parameters. So a lane keeps an ``offset`` between its own time and the model's:
0 in value, with that moment's derivatives. The steps that follow take it back to 0 by the end of the interval. The
switch thus stays at one place among the steps, and its jump is never differentiated.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.stepping.field import Field, Lanes, Mode, Parameters, States, finite
from jaxvpc.pk.stepping.problem import Carried, Problem, Seeded, choose_lanes, values_of, with_value

SwitchFlags = Bool[Array, "switch lane"]
StatesAndTime = tuple[States, Lanes]
_UNDONE = 0.999
"""Of the overshoot past a switch. The rest keeps the state on the far side."""
_SHARP = 100
"""A crossing has a moment, with derivatives, if a step moves the operand this many times more than errors do."""


class Crossing(NamedTuple):
    """The lanes on the far side of their switches."""

    carried: Carried
    mode: Mode
    sudden: Bool[Array, " lane"]
    """What follows may be much faster than what came before."""


def cross(
    problem: Problem,
    field: Field,
    parameters: Seeded,
    carried: Carried,
    *,
    active: Bool[Array, " lane"],
    time: Lanes,
    elapsed: Lanes,
    step: Lanes,
    floors: States,
) -> Crossing:
    """Change the outcomes that are out of date in the ``active`` lanes, and set them in a lane that has none yet.

    ``field`` holds the lanes' present mode, and ``floors`` are the states' absolute tolerances.
    """
    mode, switches, given, y = field.mode, field.switches, problem.original(parameters), values_of(carried.y)
    assert mode is not None
    gauges = field.gauges(given, time, y)
    sliding = (mode.edge != 0).any(axis=0)
    # A dose may have knocked a sliding state off its edge. If not, the first step finds the edge again.
    due = active & (gauges.crossed.any(axis=0) | (mode.known == 0) | (sliding & (time == 0)))

    # ``late`` is how long ago each operand passed its edge, and ``reached`` marks those that did so by moving.
    # At the start of an interval, a dose or a covariate may have carried an operand past its edge all at once.
    late = -jnp.minimum(gauges.below, gauges.above) / gauges.outward
    slack = 2 * problem.solver.relative * elapsed + (0 if given.start is None else 4 * epsilon() * jnp.abs(given.start))
    reached = gauges.crossed & (gauges.outward > 0) & (mode.edge == 0) & (due & (mode.known > 0))[None]
    reached &= (time > 0)[None] | (jnp.abs(late) <= slack[None])

    if carried.offset is not None:
        # An amount that has died away changes sign at no moment in particular.
        faint = tuple(jnp.where(jnp.abs(x) <= 10 * floor, floor, 0.0) for x, floor in zip(y, floors, strict=True))
        sharp = gauges.outward * jnp.minimum(step, elapsed)[None] > _SHARP * field.noise(given, time, y, faint)
        carried = _carry_derivatives(problem, field, parameters, carried, time, reached & sharp)

    # The new outcomes. Where they push the operand back through the edge, the state is to slide along it.
    held = field.outcomes(given, time, y, jnp.zeros_like(reached))
    beyond = problem.field.holding(Mode(held, other=held, edge=jnp.zeros_like(held), known=jnp.ones_like(time)))
    new = beyond.mode
    assert new is not None
    if switches.reads_state.any():
        after = beyond.gauges(given, time, y)
        returning = reached & switches.reads_state & (after.outward > 0) & ~sliding[None]
        edge = jnp.where(returning, jnp.where(after.above < after.below, -1.0, 1.0), 0.0)
        new = new._replace(other=field.outcomes(given, time, y, returning), edge=edge)

    # The last step ended a little past the edge, at the old rates.
    overshoot = _UNDONE * jnp.minimum(jnp.where(reached, late, 0.0).max(axis=0), slack)
    changes = zip(y, beyond(given, time, y), gauges.flow, strict=True)
    undone = tuple(x + finite(overshoot * (now - before)) for x, now, before in changes)
    stays = due & ~beyond.crossed(given, time, undone).any(axis=0)
    y = tuple(with_value(x, jnp.where(stays, a, b)) for x, a, b in zip(carried.y, undone, y, strict=True))
    sudden = due & (mode.known > 0) & (gauges.crossed & switches.sudden).any(axis=0)
    return Crossing(carried._replace(y=y), choose_lanes(due, new, mode), sudden)


def _carry_derivatives(
    problem: Problem, field: Field, parameters: Seeded, carried: Carried, time: Lanes, reached: SwitchFlags
) -> Carried:
    """Give ``carried`` the derivatives of the moments at which the switches were reached.

    It takes one switch at a time, since those that change together at these parameters need not at others.
    """
    given, y = problem.original(parameters), values_of(carried.y)

    def cross_first(loop: tuple[Carried, Mode, SwitchFlags]) -> tuple[Carried, Mode, SwitchFlags]:
        carried, mode, waiting = loop
        present = field.holding(mode)
        below, above, outcomes = present.room(given, time, y)
        places = lax.broadcasted_iota(jnp.int32, waiting.shape, 0)
        first = waiting & (places == jnp.where(waiting, places, len(waiting)).min(axis=0, keepdims=True))

        def room(parameters: Parameters, place: StatesAndTime) -> Lanes:
            lower, upper, _ = present.room(parameters, place[1], place[0])
            return jnp.where(first, jnp.where(above < below, upper, lower), 0.0).sum(axis=0)

        move = functools.partial(_follow_edge, present, room, time, problem.order)
        carried = choose_lanes(first.any(axis=0), problem.carry(move, parameters, carried), carried)
        mode = mode._replace(held=jnp.where(first, outcomes, mode.held), other=jnp.where(first, outcomes, mode.other))
        return carried, mode, waiting & ~first & field.holding(mode).crossed(given, time, y)

    assert field.mode is not None
    return lax.while_loop(lambda loop: loop[2].any(), cross_first, (carried, field.mode, reached))[0]


def _follow_edge(
    field: Field,
    room: Callable[[Parameters, StatesAndTime], Lanes],
    time: Lanes,
    order: int,
    parameters: Parameters,
    carried: Carried,
) -> Carried:
    """Move along the solution to where the room has its present value. That changes derivatives alone.

    With the room as the independent variable, a Taylor series of some order is exact for derivatives of that order.
    """

    def per_room(place: StatesAndTime) -> StatesAndTime:
        flow = field(parameters, place[1], place[0]), jnp.ones_like(time)
        _, rate = jax.jvp(functools.partial(room, parameters), (place,), (flow,))
        return jax.tree.map(lambda x: x / rate, flow)

    def differentiated(function: Callable[[StatesAndTime], StatesAndTime]) -> Callable[[StatesAndTime], StatesAndTime]:
        return lambda place: jax.jvp(function, (place,), (per_room(place),))[1]

    assert carried.offset is not None
    start = carried.y, time * parameters.stretch + carried.offset
    left = room(parameters, start)
    gap = finite(lax.stop_gradient(left) - left)
    derivative: Callable[[StatesAndTime], StatesAndTime] = per_room
    moved, power = (carried.y, carried.offset), gap
    for k in range(1, order + 1):
        # The last term's own derivatives do not count, and may not be finite.
        term = lax.stop_gradient(derivative(start)) if k == order else derivative(start)
        weight = power / math.factorial(k)
        moved = jax.tree.map(lambda x, change, weight=weight: x + weight * finite(change), moved, term)
        derivative, power = differentiated(derivative), power * gap
    return Carried(*moved)
