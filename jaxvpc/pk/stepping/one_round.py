"""One round of steps: try a step in each lane, accept or reject it, and choose the length of the next."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxvpc._numerics.arrays import epsilon, materialise
from jaxvpc.pk.stepping.control import Progress
from jaxvpc.pk.stepping.field import Field, Lanes, Parameters, States
from jaxvpc.pk.stepping.problem import Carried, Problem, Seeded, choose_lanes, values_of
from jaxvpc.pk.stepping.steppers import rodas, verner
from jaxvpc.pk.stepping.tolerances import (
    error_ratio,
    rate_rounding,
    with_rounding,
    without_undershoot,
)
from jaxvpc.pk.switching import locating
from jaxvpc.pk.switching.excursions import may_have_crossed

ROUND = 24
"""The most steps that are tried in a round."""
_SAFETY, _MOST_GROWTH, _MOST_SHRINKAGE = 0.87, 6.0, 0.1
"""The next step is this share of what the error suggests, and within these multiples of the last."""
_TIMED_STEPS = 4
"""A right-hand side that reads the time is looked at this often in an interval, however quiet it seems."""
_ONE = np.float32(1).view(np.int32)


class Stepping(NamedTuple):
    """The state of the loop within a round."""

    attempts: Int[Array, ""]
    carried: Carried
    time: Lanes
    wanted: Lanes
    """The length of the next step, if nothing cuts it short."""
    watch: locating.Watch | None


def _inverse_root(x: Lanes, order: int) -> Lanes:
    """x^(−1/order) to a few percent, from the bits of x, which are nearly its logarithm."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) - _ONE
    scaled = (bits.astype(jnp.float32) * np.float32(-1 / order)).astype(jnp.int32)
    return lax.bitcast_convert_type(scaled + _ONE, jnp.float32).astype(x.dtype)


def take_steps(
    problem: Problem,
    field: Field,
    parameters: Seeded,
    elapsed: Lanes,
    stiff: bool,
    progress: Progress,
    floors: States,
    sizes: States,
    end: Lanes,
) -> Stepping:
    """One round of steps towards ``end``. A lane that crosses a switch stops there.

    ``floors`` are the states' absolute tolerances, and ``sizes`` their magnitudes. Both stay fixed during the round.
    """
    solver, given = problem.solver, problem.original(parameters)
    stepper, order = (rodas, 5) if stiff else (verner, 7)
    longest = jnp.minimum(elapsed / _TIMED_STEPS if field.reads_time else np.inf, solver.max_step or np.inf)
    watch = None
    if progress.aim is not None:
        y = values_of(progress.carried.y)
        errors = tuple(floor + 4 * epsilon() * jnp.abs(x) for floor, x in zip(floors, y, strict=True))
        noise = materialise(field.noise(given, progress.time, y, errors))
        rounding = materialise(rate_rounding(problem.field.holding(field.mode).jacobian(given, progress.time, y), y))
        gauges = field.gauges(given, progress.time, y)
        watch = locating.start_watch(gauges, field.switches.linear, progress.aim, end)

    def end_of(stepping: Stepping) -> Lanes:
        return end if stepping.watch is None else stepping.watch.end

    def take_step(stepping: Stepping) -> Stepping:
        attempts, carried, time, wanted, watch = stepping
        stop, length = end_of(stepping), jnp.where(wanted < longest, wanted, longest)
        if watch is not None:
            nudge = locating.nudge(watch, time, length)
            aimed = locating.longest_step(watch, nudge) < length
            length = jnp.where(aimed, locating.longest_step(watch, nudge), length)
        # The step is what the time really moves by, after rounding.
        target = materialise(jnp.where(time + length < stop, time + length, stop))
        step, cut_short = materialise(target - time), target == stop

        def attempt(parameters: Parameters, carried: Carried) -> tuple[Carried, States]:
            # A rate may be infinite at the very moment of a dose, as in Weibull absorption with a shape below 1.
            start = (time + epsilon() ** 2 * elapsed) * parameters.stretch
            span, offset = step * parameters.stretch, carried.offset
            if offset is not None:
                # Each step takes back its share of the offset: see ``crossing.py``.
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
        # An error that is NaN counts as huge.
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
        return Stepping(attempts + 1, carried, time, jnp.where(keep, wanted, proposed), watch)

    return lax.while_loop(
        lambda stepping: (stepping.attempts < ROUND) & (stepping.time < end_of(stepping)).any(),
        take_step,
        Stepping(jnp.zeros((), jnp.int32), progress.carried, progress.time, progress.control.step, watch),
    )
