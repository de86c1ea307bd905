"""What ``individual`` returns, and the small interface that the dosing walk drives."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxvpc.errors import ModelError, require_count

Parameter = Float[ArrayLike, ""]
Values = Float[Array, "..."]
"""One value for each lane, sample or history of a block and each replicate, or what broadcasts to that."""
State = tuple[Values, ...]
Inputs = Mapping[int, Values]
"""Amounts or rates by compartment number. A compartment that the study never doses is absent."""

MODIFIERS = ("bioavailability", "lag", "rate", "duration")
MAX_OVERLAP = 10_000


class Dosing(eqx.Module):
    """How doses enter one compartment. Each value is read on the dose's record, and its ADDL doses keep it.

    Args:
        bioavailability: Multiplies AMT (NONMEM's Fn). An infusion keeps its rate, unless RATE is -2.
        lag: Delays the dose (ALAGn).
        rate: The rate of doses with RATE -1 (Rn).
        duration: The duration of doses with RATE -2 (Dn).
        overlap: For steady-state records, the number of earlier doses that may not have fully entered yet.
            The default allows lag plus duration to reach three dosing intervals.
    """

    bioavailability: Any = None
    lag: Any = None
    rate: Any = None
    duration: Any = None
    overlap: int | None = eqx.field(default=None, static=True)

    def __check_init__(self) -> None:
        if self.overlap is not None:
            require_count("overlap", self.overlap, MAX_OVERLAP)

    def modifiers(self) -> dict[str, Array]:
        values = {name: getattr(self, name) for name in MODIFIERS}
        return {name: scalar(name, value) for name, value in values.items() if value is not None}


class System(eqx.Module):
    """The dynamics of many individuals at once, elementwise."""

    @abc.abstractmethod
    def empty(self) -> tuple[float, ...]:
        """The state after a reset."""

    @abc.abstractmethod
    def advance(self, state: State, elapsed: Values, rates: Inputs) -> State:
        """The state after a time under constant input rates."""

    @abc.abstractmethod
    def observe(self, state: State, elapsed: Values | None, rates: Inputs) -> Values:
        """What is measured after a further time, or now."""

    @abc.abstractmethod
    def repeat(self, cycle: Callable[[State], State], interval: Values, count: Values) -> State:
        """The state after ``count`` dosing cycles from empty. An infinite count gives the steady state."""

    def add(self, state: State, amounts: Inputs) -> State:
        return tuple(x + amounts[number] if number in amounts else x for number, x in enumerate(state, 1))


class Structure(eqx.Module):
    """One individual's structural model."""

    dosing: eqx.AbstractVar[Mapping[int, Dosing]]

    @property
    @abc.abstractmethod
    def compartments(self) -> int:
        """How many compartments can be dosed."""

    @abc.abstractmethod
    def system(self) -> System:
        """The dynamics, with everything that does not depend on time worked out."""

    @abc.abstractmethod
    def parameters(self) -> dict[str, Array]:
        """The parameters that have a range, by name."""

    def prediction(self, observed: Float[Array, ""]) -> Float[Array, ""]:
        """The prediction of DV from what the system observes."""
        return observed

    def __check_init__(self) -> None:
        if not isinstance(self.dosing, Mapping) or not all(isinstance(d, Dosing) for d in self.dosing.values()):
            raise ModelError("dosing= maps compartment numbers to Dosing, as in dosing={1: Dosing(lag=0.5)}.")
        for number in self.dosing:
            if number not in range(1, self.compartments + 1):
                raise ModelError(f"dosing= names compartment {number!r}, and the model has 1 to {self.compartments}.")


def scalar(name: str, value: Any) -> Float[Array, ""]:
    if value is None or jnp.shape(value):
        found = "None" if value is None else f"an array of shape {jnp.shape(value)}"
        raise ModelError(f"{name} is {found}. Write the model for one subject, with one number for each parameter.")
    return jnp.asarray(value, float)


def in_range(name: str, value: Float[ArrayLike, "..."]) -> Bool[Array, "..."]:
    """Volumes, rates and durations must be positive; any other parameter may also be zero."""
    value = jnp.asarray(value)
    positive = name in ("v", "vp", "vp2", "rate", "duration")
    return jnp.isfinite(value) & (value > 0 if positive else value >= 0)
