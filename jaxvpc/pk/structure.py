"""What ``individual`` returns, and the small interface that the dosing walk drives.

A ``Structure`` describes one individual, in the user's terms. Its ``system()`` gives the dynamics as a ``System``,
which the engine stacks over subjects and replicates, and takes from dose to dose.
"""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, Real

from jaxvpc.errors import ModelError, require_count

if TYPE_CHECKING:
    from jaxvpc.pk.cycle import Cycle

Parameter: TypeAlias = Array | np.ndarray | np.number | float
"""One number of one individual's model. ``scalar`` checks its shape, with a message that names it."""
Label: TypeAlias = Any
"""An endpoint or compartment, as a key in a user's dict: text or a number.

A union would reject both ``dict[str, ...]`` and ``dict[int, ...]``, since a Mapping's key type must match exactly.
"""
Outputs: TypeAlias = Parameter | Mapping[Label, Parameter]
"""The prediction of DV, or one for each endpoint."""
UserState: TypeAlias = PyTree[Array]
"""What ``output`` receives: a closed form's concentration, or the states as a dict or a tuple."""

Batched = Float[Array, "..."]
"""One value for each lane, sample or history of a block and each replicate, or what broadcasts to that."""
Amounts = tuple[Batched, ...]
"""The contents of each compartment, in order."""
ByCompartment = Mapping[int, Batched]
"""Amounts or rates by compartment number, from 1. A compartment that the study never doses is absent."""
SystemState: TypeAlias = PyTree[Batched]
"""What a system carries from one event to the next: its ``Amounts``, and for an ODE the solver's own state too."""

MODIFIERS = ("bioavailability", "lag", "rate", "duration")
MAX_OVERLAP = 10_000
_STRICTLY_POSITIVE = ("v", "vp", "vp2", "rate", "duration")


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

    bioavailability: Parameter | None = None
    lag: Parameter | None = None
    rate: Parameter | None = None
    duration: Parameter | None = None
    overlap: int | None = eqx.field(default=None, static=True)

    def __check_init__(self) -> None:
        if self.overlap is not None:
            require_count("overlap", self.overlap, MAX_OVERLAP)

    def modifiers(self) -> dict[str, Float[Array, ""]]:
        """Collect the values that were given.

        Returns:
            Those of ``bioavailability``, ``lag``, ``rate`` and ``duration`` that are not None, by name.
        """
        values = {name: getattr(self, name) for name in MODIFIERS}
        return {name: scalar(name, value) for name, value in values.items() if value is not None}


class Reading(NamedTuple):
    """What a system shows at a sample.

    Attributes:
        observed: What the structure's ``prediction`` takes: a closed form's concentration, or else the amounts.
        status: The solver's ``Status``, as a float. None for a system that has no solver.
    """

    observed: Batched | Amounts
    status: Batched | None


class System(eqx.Module):
    """The dynamics of many individuals at once. Every method works elementwise.

    The defaults are for a system whose state is its ``Amounts``. A history is a run of regular doses that is summed
    in one step: a steady state, or ADDL doses that no sample interrupts.
    """

    @abc.abstractmethod
    def initial(self) -> SystemState:
        """The state at the first record, and after a reset."""

    @abc.abstractmethod
    def advance(self, state: SystemState, elapsed: Batched, rates: ByCompartment, start: Batched | None) -> SystemState:
        """The state after ``elapsed`` under constant infusion rates. The closed forms are not told the ``start``."""

    @abc.abstractmethod
    def observe(self, state: SystemState, elapsed: Batched | None, rates: ByCompartment) -> Reading:
        """What is measured in this state. A closed form may be asked for it a further time ``elapsed`` later."""

    @abc.abstractmethod
    def repeat(self, cycle: "Cycle", interval: Batched, count: Batched) -> SystemState:
        """The state after the ``count`` cycles that come before this one. An infinite count gives the steady state."""

    def add(self, state: SystemState, amounts: ByCompartment) -> SystemState:
        """The state just after these boluses."""
        return tuple(x + amounts[number] if number in amounts else x for number, x in enumerate(state, 1))

    @property
    def cyclic_clock(self) -> bool:
        """Whether a steady state is that of one cycle in which the time runs from 0, as in NONMEM."""
        return False

    def record_dose(
        self, state: SystemState, amount: Batched, compartment: Int[Array, "..."], time: Batched | None
    ) -> SystemState:
        """Remember a dose as it was written, and when it starts, for equations that read it. This adds no drug."""
        return state

    def for_history(self, replaces: Bool[Array, "..."]) -> "System":
        """The system in which to sum a history, whose result ``replaces`` the state (SS 1) or is added to it."""
        return self

    def join(self, state: SystemState, earlier: SystemState, replaces: Bool[Array, "..."]) -> SystemState:
        """The state with what a history has left, ``earlier``, in its place or added to it."""
        return tuple(jnp.where(replaces, 0.0, x) + y for x, y in zip(state, earlier, strict=True))

    def mark_failed(self, state: SystemState, where: Bool[Array, "..."]) -> SystemState:
        """The state with NaN amounts in these places, so that the predictions that follow from it are NaN."""
        return tuple(jnp.where(where, jnp.nan, x) for x in state)


class Structure(eqx.Module):
    """One individual's structural model. The library calls its methods, and users need only construct it.

    Attributes:
        dosing: Dose modifiers by compartment number.
        closed: Whether it is a closed form: it starts empty, sums runs of doses exactly, and is cheaply read at any
            later time.
    """

    dosing: eqx.AbstractVar[Mapping[int, Dosing]]
    closed: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def compartments(self) -> int:
        """How many compartments can be dosed. CMT numbers them from 1."""

    @abc.abstractmethod
    def system(self) -> System:
        """Work out everything that does not depend on time.

        Returns:
            The dynamics. They give NaN if one of ``parameters()`` is out of its range.
        """

    @abc.abstractmethod
    def parameters(self) -> dict[str, Float[Array, ""]]:
        """Collect the parameters that have a range, so that a failure can name the one at fault.

        Returns:
            Their values, by name.
        """

    @abc.abstractmethod
    def prediction(self, observed: Batched | Amounts, time: Float[Array, ""]) -> Outputs:
        """Apply ``output`` at one sample.

        Args:
            observed: What the system shows there: a closed form's concentration, or else the amounts.
            time: The sample's TIME.

        Returns:
            The prediction of DV, or a dict of them by endpoint.
        """

    def state(self, observed: Batched | Amounts) -> UserState:
        """Put what the system shows in the form that the user's functions receive.

        Args:
            observed: A closed form's concentration, or else the amounts.

        Returns:
            The same, as a dict where the states have names.
        """
        return observed

    @property
    def tolerance(self) -> float:
        """The relative error of a prediction, beyond rounding."""
        return 0.0

    @property
    def additive(self) -> bool:
        """Whether the effects of doses add up, which SS 2 relies on."""
        return True

    def __check_init__(self) -> None:
        if not isinstance(self.dosing, Mapping) or not all(isinstance(d, Dosing) for d in self.dosing.values()):
            raise ModelError("dosing= maps compartment numbers to Dosing, as in dosing={1: Dosing(lag=0.5)}.")
        for number in self.dosing:
            if number not in range(1, self.compartments + 1):
                raise ModelError(f"dosing= names compartment {number!r}, and the model has 1 to {self.compartments}.")


def scalar(name: str, value: Parameter | None) -> Float[Array, ""]:
    """Require one number, and return it as a float in the working precision."""
    if value is None or jnp.shape(value):
        found = "None" if value is None else f"an array of shape {jnp.shape(value)}"
        raise ModelError(f"{name} is {found}. Write the model for one subject, with one number for each parameter.")
    return jnp.asarray(value, float)


def in_range(name: str, value: Real[ArrayLike, "..."]) -> Bool[Array, "..."]:
    """Whether a parameter is valid: finite, and positive for a volume, rate or duration, or else not negative."""
    value = jnp.asarray(value)
    return jnp.isfinite(value) & (value > 0 if name in _STRICTLY_POSITIVE else value >= 0)
