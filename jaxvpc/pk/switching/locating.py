"""End each lane's steps just past the moment at which a switch changes.

A step that goes well past is taken again, shorter. The last stretch is a step by itself, so that no long one looks
beyond the edge.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.stepping.field import Gauges, Lanes
from jaxvpc.pk.stepping.problem import choose_lanes
from jaxvpc.pk.switching.excursions import PerSwitch

_NEAR, _TINY = 4, 8
"""In nudges: a switch so near is crossed by the next step, and a step so short may end anywhere past it."""
_BOLDER = 4.0
"""The nudge grows so many times whenever a tiny step fails to get across."""
_BOLDEST = 30
"""In relative tolerances of the time. A lane that needs a longer nudge runs out of steps, and gives no wrong value."""
_UNLIKE = 8
"""A slope more than this many times the chord's is not trusted."""


class Aim(NamedTuple):
    """What a lane knows of its next switch, from one round of steps to the next."""

    ahead: Lanes
    """How soon a switch is expected to change."""
    boldness: Lanes
    """Multiplies the nudge. It grows where rounding keeps tiny steps from getting across."""


class Watch(NamedTuple):
    """What a lane knows of its switches during a round of steps."""

    gauges: Gauges
    """At the lane's present point."""
    aim: Aim
    steps: Lanes
    """How many the lane has tried in this round."""
    end: Lanes
    """Where the lane stops in this round."""


def _time_to_edge(gauges: Gauges, among: Bool[np.ndarray, "switch 1"] | bool = True) -> Lanes:
    """How soon one of these switches would change, if each operand kept its present rate."""
    soon = jnp.where(gauges.rate > 0, gauges.above, gauges.below) / jnp.abs(gauges.rate)
    return jnp.where(among & (soon < np.inf), jnp.maximum(soon, 0.0), np.inf).min(axis=0)


def start_watch(gauges: Gauges, linear: Bool[np.ndarray, "switch 1"], aim: Aim, end: Lanes) -> Watch:
    """The watch at the start of a round. Only a switch that is ``linear`` in time can be foreseen."""
    ahead = jnp.where(gauges.crossed.any(axis=0), 0.0, jnp.minimum(aim.ahead, _time_to_edge(gauges, linear)))
    return Watch(gauges, aim._replace(ahead=ahead), jnp.zeros_like(end), end)


def nudge(watch: Watch, time: Lanes, wanted: Lanes) -> Lanes:
    """The least time that is sure to make a difference."""
    return watch.aim.boldness * epsilon() * (time + jnp.minimum(wanted, watch.end))


def longest_step(watch: Watch, nudge: Lanes) -> Lanes:
    """A step stops a nudge short of the expected switch, or if that is very near, ends a nudge past it."""
    return watch.aim.ahead + jnp.where(watch.aim.ahead > _NEAR * nudge, -nudge, nudge)


def review(
    watch: Watch,
    after: Gauges,
    *,
    target: Lanes,
    step: Lanes,
    aimed: Bool[Array, " lane"],
    accurate: Bool[Array, " lane"],
    nudge: Lanes,
    doubtful: Bool[Array, "switch lane"],
    noise: PerSwitch,
    linear: Bool[np.ndarray, "switch 1"],
    relative: float,
) -> tuple[Bool[Array, " lane"], Bool[Array, " lane"], Watch]:
    """Whether to accept a step that ended at the gauges ``after``, whether steps must be shorter, and the next watch.

    ``aimed`` says that the watch cut the step short, and ``accurate`` that its error is within the tolerance.
    ``doubtful`` is the result of ``may_have_crossed``.
    ``noise`` is how far rounding and the absolute tolerances can move each operand.
    """
    before = watch.gauges
    # The room at the step's two ends, to the edge that was crossed or else is being approached.
    upward = jnp.where(after.crossed, after.above < after.below, before.rate > 0)
    first, last = (jnp.where(upward, x.above, x.below) for x in (before, after))
    first_slope, last_slope = (jnp.where(upward, -x.rate, x.rate) * step[None] for x in (before, after))

    # Rounding can leave a little room in an outcome that has changed.
    root = _root(first, first_slope, jnp.minimum(last, 0.0), last_slope)
    negligible = (first > 0) & (first <= noise) & (jnp.abs(last) <= noise)
    overshot = after.crossed & ~negligible & (1 - root > (_TINY * nudge / step + relative / 10)[None])
    share = jnp.where(overshot, root, np.inf).min(axis=0)
    # Once a step is to end at a switch, what it passes over is judged when it is taken again.
    too_long = accurate & (share == np.inf) & (doubtful & ~negligible).any(axis=0) & (step > _TINY * nudge)

    accept = accurate & (share == np.inf) & ~too_long
    crossed = accept & after.crossed.any(axis=0)
    # Having aimed and fallen short, go on by Newton's method for as long as that closes in.
    remaining = _time_to_edge(after)
    onward = jnp.where(aimed & (remaining < step / 2 + nudge), remaining, _time_to_edge(after, linear))
    stuck = aimed & (step <= _TINY * nudge) & ~crossed
    bolder = jnp.minimum(_BOLDER * watch.aim.boldness, _BOLDEST * relative / epsilon())
    retry = jnp.where(accurate & ~too_long, share * step, watch.aim.ahead)
    aim = Aim(
        jnp.where(accept, jnp.where(crossed, np.inf, onward), retry),
        jnp.where(accept, jnp.where(stuck, bolder, 1.0), watch.aim.boldness),
    )
    steps = watch.steps + jnp.where(step > 0, 1.0, 0.0)
    end = jnp.where(crossed, target, watch.end)
    return accept, too_long, Watch(choose_lanes(accept, after, before), aim, steps, end)


def _root(first: PerSwitch, first_slope: PerSwitch, last: PerSwitch, last_slope: PerSwitch) -> PerSwitch:
    """The share of the step at which the room ran out, from its values and slopes at the two ends."""
    fall = first - last
    level, slope, last_slope = first / fall, first_slope / fall, last_slope / fall
    # Stiffness can make a slope quite unlike the chord's. Then the chord is the better guide.
    slope = jnp.where(jnp.abs(slope) < _UNLIKE, slope, -1.0)
    # By the parabola level + slope·u − (1 + slope)·u², in the form that does not cancel ...
    spread = jnp.sqrt(slope**2 + 4 * level * (1 + slope))
    early = jnp.where(slope > 0, (slope + spread) / (2 + 2 * slope), 2 * level / jnp.maximum(spread - slope, 1e-30))
    # ... or late in the step, by the last tangent.
    late = 1 - (level - 1) / last_slope
    trusted = (level > 0.5) & (late > 0.5) & (last_slope < 0) & (last_slope > -_UNLIKE)
    root = jnp.where(trusted, late, jnp.minimum(early, 0.9))
    return jnp.where((root >= 0) & (root <= 1), root, 0.5)
