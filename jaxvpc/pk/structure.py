"""What ``individual`` returns, and the small interface that the dosing walk drives."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxvpc.errors import ModelError, require_count

if TYPE_CHECKING:
    from jaxvpc.pk.cycle import Cycle

Parameter = Float[ArrayLike, ""]
Batched = Float[Array, "..."]
"""One value for each lane, sample or history of a block and each replicate, or what broadcasts to that."""
Amounts = tuple[Batched, ...]
ByCompartment = Mapping[int, Batched]
"""Amounts or rates by compartment number. A compartment that the study never doses is absent."""

MODIFIERS = ("bioavailability", "lag", "rate", "duration")
MAX_OVERLAP = 10_000


class Dosing(eqx.Module):
    """How doses enter one compartment. Each value is read on the dose's record, and its ADDL doses keep it.

    Args:
        bioavailability: Multiplies AMT (NONMEM's Fn). An infusion keeps its rate, unless its duration is stated
            in the data or by the model.
        lag: Delays the dose (ALAGn).
        rate: The rate of doses with RATE -1 (Rn).
        duration: The duration of doses with RATE -2 (Dn).
        overlap: For steady-state records, the most earlier doses that are followed while they have yet to enter
            fully. The default, 100, falls short only if lag plus duration and the follow-up both span more intervals.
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


class Reading(NamedTuple):
    observed: Any
    """What the structure's ``prediction`` takes."""
    status: Batched | None


class System(eqx.Module):
    """The dynamics of many individuals at once, elementwise. The state is any pytree; by default, the amounts."""

    @abc.abstractmethod
    def initial(self) -> Any:
        """The state at the first record, and after a reset."""

    @abc.abstractmethod
    def advance(self, state: Any, elapsed: Batched, rates: ByCompartment, start: Batched | None) -> Any:
        """The state after a time under constant input rates. The closed forms are not told when that starts."""

    @abc.abstractmethod
    def observe(self, state: Any, elapsed: Batched | None, rates: ByCompartment) -> Reading:
        """What is measured now. Only the closed forms are asked about a further time."""

    @abc.abstractmethod
    def repeat(self, cycle: "Cycle", interval: Batched, count: Batched) -> Any:
        """The state after the ``count`` cycles that come before this one. An infinite count gives the steady state."""

    def add(self, state: Any, amounts: ByCompartment) -> Any:
        return tuple(x + amounts[number] if number in amounts else x for number, x in enumerate(state, 1))

    @property
    def cyclic_clock(self) -> bool:
        """Whether a steady state is that of one cycle in which the time runs from 0, as in NONMEM."""
        return False

    def record_dose(self, state: Any, amount: Batched, compartment: Array, time: Batched | None) -> Any:
        """Learn of a dose as it was written, and of the time at which it starts."""
        return state

    def for_history(self, replaces: Array) -> "System":
        """The system for earlier doses, whose remains either replace the state or are added to it."""
        return self

    def join(self, state: Any, earlier: Any, replaces: Array) -> Any:
        return tuple(jnp.where(replaces, 0.0, x) + y for x, y in zip(state, earlier, strict=True))

    def mark_failed(self, state: Any, where: Array) -> Any:
        return tuple(jnp.where(where, jnp.nan, x) for x in state)


class Structure(eqx.Module):
    """One individual's structural model."""

    dosing: eqx.AbstractVar[Mapping[int, Dosing]]
    closed: ClassVar[bool] = False
    """It starts empty, sums runs of doses in closed form, and is cheaply read at any later time."""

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

    @abc.abstractmethod
    def prediction(self, observed: Any, time: Float[Array, ""]) -> Any:
        """The prediction of DV, or a dict of them by endpoint, from what the system observes."""

    def state(self, observed: Any) -> Any:
        """What the system observes, as the user's functions receive it."""
        return observed

    @property
    def tolerance(self) -> float:
        """The relative error of a prediction, beyond rounding."""
        return 0.0

    @property
    def additive(self) -> bool:
        """Whether the effects of doses add up."""
        return True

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
