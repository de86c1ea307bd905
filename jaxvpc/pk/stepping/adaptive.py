"""Take many lanes through one interval, each with steps of its own.

Steps run in short rounds. All that is not needed at every step happens between them: the tolerances follow the
states' sizes, stiffness is judged, switches change their outcomes, and failures are noticed.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxvpc._numerics.arrays import as_one_kernel, epsilon, materialise
from jaxvpc.pk.solver import Status
from jaxvpc.pk.stepping.control import Control, Progress, with_peaks
from jaxvpc.pk.stepping.field import Field, Lanes, States
from jaxvpc.pk.stepping.one_round import ROUND, take_steps
from jaxvpc.pk.stepping.problem import Carried, Jets, Problem, Seeded, choose_lanes, values_of
from jaxvpc.pk.stepping.tolerances import (
    absolute_tolerances,
    largest_of,
    magnitudes,
)
from jaxvpc.pk.switching import locating
from jaxvpc.pk.switching.crossing import cross
from jaxvpc.pk.switching.sliding import SlidingField

_STEPPERS = {"auto": (False, True), "explicit": (False,), "stiff": (True,)}
"""For each method, whether each of its steppers is the stiff one, in the order of use."""
_STIFF_STEPS, _MOST_EXPLICIT_STEPS = 50, 2000
"""A lane turns stiff if stability alone would ask for more steps than the first, or once it has taken the second."""
_RESTART = 1e-4
"""After a switch on the time, the first step is at most this share of the interval."""


def _fastest_rate(problem: Problem, parameters: Seeded, time: Lanes, y: Jets) -> Lanes:
    """The largest entry of the Jacobian's diagonal, which no choice of units changes."""
    entries = problem.field.jacobian(problem.original(parameters), time, values_of(y))
    return largest_of([jnp.zeros_like(time), *(jnp.abs(x) for (i, j), x in entries.items() if i == j)])


def integrate(problem: Problem, parameters: Seeded, y: Jets, elapsed: Lanes, control: Control) -> tuple[Jets, Control]:
    """The states after ``elapsed``. They are NaN in a lane whose status is not OK."""
    solver, switched = problem.solver, control.mode is not None

    def run(progress: Progress) -> Progress:
        # A lane never goes back from the stiff stepper, so all the explicit rounds come first.
        for stiff in _STEPPERS[str(solver.method)]:
            progress = lax.while_loop(
                lambda progress, stiff=stiff: _pending(progress, elapsed, stiff).any(),  # type: ignore[misc]
                functools.partial(_run_round, problem, parameters, elapsed, stiff),
                progress,
            )
        return progress

    zero = jnp.zeros_like(elapsed)
    # A first step is short against the fastest state, and against the interval if the time may bring surprises.
    opening = jnp.minimum(
        1 / _fastest_rate(problem, parameters, zero, y), elapsed / (100 if problem.field.reads_time else 1)
    )
    control = with_peaks(control, y)._replace(
        step=jnp.where(control.step > 0, control.step, opening / 2),
        stiff=control.stiff + float(solver.method == "stiff"),
    )
    carried = Carried(y, jnp.zeros_like(y[0]) if switched and problem.order else None)
    aim = locating.Aim(ahead=zero + np.inf, boldness=zero + 1) if switched else None
    start = Progress(carried, time=zero, control=control, steps=zero, strained=zero > 0, aim=aim)
    progress = (as_one_kernel(run) if problem.field.formula.plain else run)(start)
    solved = (progress.control.status == 0) & (progress.time >= elapsed)
    y = progress.carried.y
    return choose_lanes(solved, y, tuple(jnp.full_like(x, np.nan) for x in y)), progress.control


def _pending(progress: Progress, elapsed: Lanes, stiff: bool) -> Bool[Array, " lane"]:
    """The lanes that have further to go, have not failed, and use this stepper."""
    control = progress.control
    alive = (control.status == 0) & jnp.isfinite(largest_of(control.peaks))
    return (progress.time < elapsed) & alive & ((control.stiff > 0) == stiff)


def _run_round(problem: Problem, parameters: Seeded, elapsed: Lanes, stiff: bool, progress: Progress) -> Progress:
    """Set the tolerances, cross any switch that is due, take a round of steps, and judge how it went."""
    solver, field = problem.solver, problem.field
    sizes = magnitudes(progress.control.peaks)
    # No step can pass a singular point to within a tolerance that a zero state has set.
    floors = tuple(
        jnp.where(progress.strained, jnp.maximum(floor, solver.relative * size), floor)
        for floor, size in zip(absolute_tolerances(solver, progress.control.peaks), sizes, strict=True)
    )
    if progress.control.mode is not None:
        field, progress = _change_outcomes(problem, parameters, elapsed, stiff, progress, floors)
    if isinstance(field, SlidingField):
        # A state that is held at zero has no size of its own to set against that rounding.
        rounding = field.rounding(problem.original(parameters), progress.time, values_of(progress.carried.y))
        floors = tuple(jnp.maximum(floor, elapsed * x) for floor, x in zip(floors, rounding, strict=True))
        sizes = tuple(jnp.maximum(size, elapsed * x / solver.relative) for size, x in zip(sizes, rounding, strict=True))
    control, active = progress.control, _pending(progress, elapsed, stiff)
    # A lane that takes no part in this round ends where it is.
    floors, sizes, end = materialise((floors, sizes, jnp.where(active, elapsed, progress.time)))
    _, carried, time, step, watch = take_steps(problem, field, parameters, elapsed, stiff, progress, floors, sizes, end)

    unfinished = active & (time < elapsed)
    steps = progress.steps + jnp.where(active, ROUND if watch is None else jnp.maximum(watch.steps, 1), 0.0)
    # Steps too short to move the time are given one more round, with looser tolerances, before the lane has stalled.
    least = 2 * epsilon() * (time + epsilon() * elapsed)
    strained = jnp.where(active, unfinished & (step < least), progress.strained)
    stalled = active & strained & progress.strained & (time - progress.time < ROUND * least)
    status = jnp.where(unfinished & (steps >= solver.max_steps), float(Status.TOO_MANY_STEPS), control.status)
    control = with_peaks(control, carried.y)._replace(
        step=jnp.where(active & strained, least, step), status=jnp.where(stalled, float(Status.STALLED), status)
    )
    if solver.method == "auto" and not stiff:
        unstable = step * _fastest_rate(problem, parameters, time, carried.y) > 1
        slow = (unstable & (elapsed - time > _STIFF_STEPS * step)) | (steps > _MOST_EXPLICIT_STEPS) | strained
        control = control._replace(stiff=jnp.where(unfinished & slow, 1.0, control.stiff))
    return Progress(carried, time, control, steps, strained, None if watch is None else watch.aim)


def _change_outcomes(
    problem: Problem, parameters: Seeded, elapsed: Lanes, stiff: bool, progress: Progress, floors: States
) -> tuple[Field, Progress]:
    """The field for the round, and the progress after crossing the switches that are due.

    Sliding costs more, so where there are two steppers only the stiff one has it, and a lane that slides goes over.
    """
    field, control = problem.field, progress.control
    slides = stiff or problem.solver.method == "explicit"
    if slides and field.switches.reads_state.any():
        field = SlidingField(field.formula, field.size, field.switches)
    carried, mode, sudden = cross(
        problem,
        field.holding(control.mode),
        parameters,
        progress.carried,
        active=_pending(progress, elapsed, stiff),
        time=progress.time,
        elapsed=elapsed,
        step=control.step,
        floors=floors,
    )
    control = control._replace(
        mode=mode,
        step=jnp.where(sudden, jnp.minimum(control.step, _RESTART * elapsed), control.step),
        stiff=control.stiff if slides else jnp.where((mode.edge != 0).any(axis=0), 1.0, control.stiff),
    )
    return field.holding(materialise(mode)), progress._replace(carried=carried, control=control)
