"""What the solver keeps for each lane besides its states."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxvpc.pk.stepping.field import Lanes, Mode
from jaxvpc.pk.stepping.problem import Carried, Jets, values_of
from jaxvpc.pk.switching import locating


class Control(NamedTuple):
    """What a lane remembers from one interval to the next.

    None of it has a derivative. Flags and codes are floats, since it passes through rules of differentiation.
    """

    step: Float[Array, "*lane"]
    """The length of the next step, or 0 where it is to be chosen afresh."""
    stiff: Float[Array, "*lane"]
    """Positive once the lane has gone over to the stiff stepper."""
    peaks: tuple[Float[Array, "*lane"], ...]
    """The largest size that each state has had."""
    status: Float[Array, "*lane"]
    """A ``Status``."""
    mode: Mode | None
    """None where the right-hand side has no switch."""


class Progress(NamedTuple):
    """How far the lanes have come through an interval, between two rounds of steps."""

    carried: Carried
    time: Lanes
    """Since the start of the interval."""
    control: Control
    steps: Lanes
    """How many have been tried, to set against ``max_steps``."""
    strained: Bool[Array, " lane"]
    """The steps have come down to the rounding of the time."""
    aim: locating.Aim | None


def with_peaks(control: Control, y: Jets) -> Control:
    """The control, with its peaks raised to these states."""
    return control._replace(peaks=tuple(map(jnp.maximum, control.peaks, map(jnp.abs, values_of(y)))))
