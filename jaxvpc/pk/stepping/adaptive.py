"""Take many lanes through one interval, each with steps of its own.

Steps run in short rounds. All that is not needed at every step happens between them: the tolerances follow the
states' sizes, stiffness is judged, switches change their outcomes, and failures are noticed.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxvpc._numerics.arrays import as_one_kernel, epsilon, materialise
from jaxvpc.pk.solver import Status
from jaxvpc.pk.stepping.field import Field, Lanes, Mode, Parameters, States
from jaxvpc.pk.stepping.problem import Carried, Problem, Seeded, choose_lanes, values_of
from jaxvpc.pk.stepping.steppers import rodas, verner
from jaxvpc.pk.stepping.tolerances import (
    absolute_tolerances,
    error_ratio,
    largest_of,
    magnitudes,
    rate_rounding,
    with_rounding,
    without_undershoot,
)
from jaxvpc.pk.switching import locating
from jaxvpc.pk.switching.crossing import cross
from jaxvpc.pk.switching.excursions import may_have_crossed
from jaxvpc.pk.switching.sliding import SlidingField

_ROUND = 24
_SAFETY, _MOST_GROWTH, _MOST_SHRINKAGE = 0.87, 6.0, 0.1
_STIFF_STEPS, _MOST_EXPLICIT_STEPS = 50, 2000
_TIMED_STEPS = 4
"""A right-hand side that reads the time is looked at this often in an interval, however quiet it seems."""
_RESTART = 1e-4
"""After a switch on the time, the first step is at most this share of the interval."""
_ONE = np.float32(1).view(np.int32)


class Control(NamedTuple):
    """What a lane remembers from one interval to the next. None of it has a derivative."""

    step: Lanes
    """0 where it is to be chosen afresh."""
    stiff: Lanes
    peaks: States
    status: Lanes
    mode: Mode | None
    """None where the right-hand side has no switch."""


class _Progress(NamedTuple):
    carried: Carried
    time: Lanes
    control: Control
    steps: Lanes
    strained: Array
    """The steps have come down to the rounding of the time."""
    aim: locating.Aim | None


class _Stepping(NamedTuple):
    attempts: Int[Array, ""]
    carried: Carried
    time: Lanes
    wanted: Lanes
    """The length of the next step, if nothing cuts it short."""
    watch: locating.Watch | None


def with_peaks(control: Control, y: States) -> Control:
    return control._replace(peaks=tuple(map(jnp.maximum, control.peaks, map(jnp.abs, values_of(y)))))


def _fastest_rate(problem: Problem, parameters: Seeded, time: Lanes, y: States) -> Lanes:
    """The largest entry of the Jacobian's diagonal, which no choice of units changes."""
    entries = problem.field.jacobian(problem.original(parameters), time, values_of(y))
    return largest_of([jnp.zeros_like(time), *(jnp.abs(x) for (i, j), x in entries.items() if i == j)])


def _inverse_root(x: Lanes, order: int) -> Lanes:
    """x^(−1/order) to a few percent, from the bits of x, which are nearly its logarithm."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) - _ONE
    scaled = (bits.astype(jnp.float32) * np.float32(-1 / order)).astype(jnp.int32)
    return lax.bitcast_convert_type(scaled + _ONE, jnp.float32).astype(x.dtype)


def integrate(
    problem: Problem, parameters: Seeded, y: States, elapsed: Lanes, control: Control
) -> tuple[States, Control]:
    """The states after ``elapsed``. They are NaN in a lane whose status is not OK."""
    solver, switched = problem.solver, control.mode is not None

    def run(progress: _Progress) -> _Progress:
        for stiff in {"auto": (False, True), "explicit": (False,), "stiff": (True,)}[solver.method]:
            progress = lax.while_loop(
                lambda progress, stiff=stiff: _pending(progress, elapsed, stiff).any(),  # type: ignore[misc]
                functools.partial(_run_round, problem, parameters, elapsed, stiff),
                progress,
            )
        return progress

    zero = jnp.zeros_like(elapsed)
    opening = jnp.minimum(
        1 / _fastest_rate(problem, parameters, zero, y), elapsed / (100 if problem.field.timed else 1)
    )
    control = with_peaks(control, y)._replace(
        step=jnp.where(control.step > 0, control.step, opening / 2),
        stiff=control.stiff + float(solver.method == "stiff"),
    )
    carried = Carried(y, jnp.zeros_like(y[0]) if switched and problem.order else None)
    start = _Progress(
        carried, zero, control, zero, zero > 0, locating.Aim(zero + np.inf, zero + 1) if switched else None
    )
    progress = (as_one_kernel(run) if problem.field.formula.plain else run)(start)
    solved = (progress.control.status == 0) & (progress.time >= elapsed)
    y = progress.carried.y
    return choose_lanes(solved, y, tuple(jnp.full_like(x, np.nan) for x in y)), progress.control


def _pending(progress: _Progress, elapsed: Lanes, stiff: bool) -> Array:
    control = progress.control
    alive = (control.status == 0) & jnp.isfinite(largest_of(control.peaks))
    return (progress.time < elapsed) & alive & ((control.stiff > 0) == stiff)


def _run_round(problem: Problem, parameters: Seeded, elapsed: Lanes, stiff: bool, progress: _Progress) -> _Progress:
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
    floors, sizes, end = materialise((floors, sizes, jnp.where(active, elapsed, progress.time)))
    _, carried, time, step, watch = _take_steps(
        problem, field, parameters, elapsed, stiff, progress, floors, sizes, end
    )

    unfinished = active & (time < elapsed)
    steps = progress.steps + jnp.where(active, _ROUND if watch is None else jnp.maximum(watch.steps, 1), 0.0)
    least = 2 * epsilon() * (time + epsilon() * elapsed)
    strained = jnp.where(active, unfinished & (step < least), progress.strained)
    stalled = active & strained & progress.strained & (time - progress.time < _ROUND * least)
    status = jnp.where(unfinished & (steps >= solver.max_steps), float(Status.TOO_MANY_STEPS), control.status)
    control = with_peaks(control, carried.y)._replace(
        step=jnp.where(active & strained, least, step), status=jnp.where(stalled, float(Status.STALLED), status)
    )
    if solver.method == "auto" and not stiff:
        unstable = step * _fastest_rate(problem, parameters, time, carried.y) > 1
        slow = (unstable & (elapsed - time > _STIFF_STEPS * step)) | (steps > _MOST_EXPLICIT_STEPS) | strained
        control = control._replace(stiff=jnp.where(unfinished & slow, 1.0, control.stiff))
    return _Progress(carried, time, control, steps, strained, None if watch is None else watch.aim)


def _change_outcomes(
    problem: Problem, parameters: Seeded, elapsed: Lanes, stiff: bool, progress: _Progress, floors: States
) -> tuple[Field, _Progress]:
    """Also returns the field for the round. Sliding costs more, so where there are two steppers only one has it."""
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


def _take_steps(
    problem: Problem,
    field: Field,
    parameters: Seeded,
    elapsed: Lanes,
    stiff: bool,
    progress: _Progress,
    floors: States,
    sizes: States,
    end: Lanes,
) -> _Stepping:
    """One round of steps towards ``end``. A lane that crosses a switch stops there."""
    solver, given = problem.solver, problem.original(parameters)
    stepper, order = (rodas, 5) if stiff else (verner, 7)
    longest = jnp.minimum(elapsed / _TIMED_STEPS if field.timed else np.inf, solver.max_step or np.inf)
    watch = None
    if progress.aim is not None:
        y = values_of(progress.carried.y)
        errors = tuple(floor + 4 * epsilon() * jnp.abs(x) for floor, x in zip(floors, y, strict=True))
        noise = materialise(field.noise(given, progress.time, y, errors))
        rounding = materialise(rate_rounding(problem.field.holding(field.mode).jacobian(given, progress.time, y), y))
        gauges = field.gauges(given, progress.time, y)
        watch = locating.start_watch(gauges, field.switches.linear, progress.aim, end)

    def end_of(stepping: _Stepping) -> Lanes:
        return end if stepping.watch is None else stepping.watch.end

    def take_step(stepping: _Stepping) -> _Stepping:
        attempts, carried, time, wanted, watch = stepping
        stop, length = end_of(stepping), jnp.where(wanted < longest, wanted, longest)
        if watch is not None:
            nudge = locating.nudge(watch, time, length)
            aimed = locating.longest_step(watch, nudge) < length
            length = jnp.where(aimed, locating.longest_step(watch, nudge), length)
        target = materialise(jnp.where(time + length < stop, time + length, stop))
        step, cut_short = materialise(target - time), target == stop

        def attempt(parameters: Parameters, carried: Carried) -> tuple[Carried, States]:
            # A rate may be infinite at the very moment of a dose, as in Weibull absorption with a shape below 1.
            start = (time + epsilon() ** 2 * elapsed) * parameters.stretch
            span, offset = step * parameters.stretch, carried.offset
            if offset is not None:
                share = step / (elapsed - time)
                start, span, offset = start + offset, span - share * offset, (1 - share) * offset
            # Counted from the step's start, the stages' times are not rounded to the interval's last digit.
            new, error = stepper(field, parameters._replace(origin=start), jnp.zeros_like(time), carried.y, span)
            return Carried(new, offset), error

        new, error = problem.carry(attempt, parameters, carried)
        new = new._replace(y=materialise(tuple(map(without_undershoot, carried.y, new.y, floors))))
        allowed = floors if watch is None else with_rounding(floors, rounding, step)
        ratio = materialise(error_ratio(carried.y, new.y, error, solver.relative, allowed, sizes))
        accept = (ratio <= 1) & (time < stop)
        factor = _SAFETY * _inverse_root(jnp.where(ratio < 1e12, ratio, 1e12), order)
        if watch is not None:
            states = values_of(carried.y), values_of(new.y)
            gauges = watch.gauges, materialise(field.gauges(given, target, states[1]))
            doubtful = may_have_crossed(
                field, given, time=time, step=step, elapsed=elapsed, states=states, gauges=gauges, noise=noise
            )
            accept, too_long, watch = locating.review(
                watch,
                gauges[1],
                target=target,
                step=step,
                aimed=aimed,
                accurate=accept,
                nudge=nudge,
                doubtful=materialise(doubtful),
                noise=noise,
                linear=field.switches.linear,
                relative=solver.relative,
            )
            cut_short, factor = cut_short | aimed, jnp.where(too_long, 0.4, factor)
        proposed = step * jnp.clip(factor, _MOST_SHRINKAGE, _MOST_GROWTH)
        # A step that was cut short says little against a longer one.
        keep = (time >= stop) | (cut_short & (factor > 1) & (proposed < wanted))
        carried, time = choose_lanes(accept, (new, target), (carried, time))
        return _Stepping(attempts + 1, carried, time, jnp.where(keep, wanted, proposed), watch)

    return lax.while_loop(
        lambda stepping: (stepping.attempts < _ROUND) & (stepping.time < end_of(stepping)).any(),
        take_step,
        _Stepping(jnp.zeros((), jnp.int32), progress.carried, progress.time, progress.control.step, watch),
    )
