"""A user's right-hand side, evaluated in many lanes at once."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxvpc._numerics.programs import COMPARISONS
from jaxvpc.pk.stepping.formula import Formula
from jaxvpc.pk.stepping.zeros import zero_results
from jaxvpc.pk.structure import ByCompartment
from jaxvpc.pk.switching.switches import LanePoint, Outcomes, Switches

T = TypeVar("T")
Lanes = Float[Array, " lane"]
"""A number in each lane. A lane is one individual in one replicate, and does not interact with the others."""
States = tuple[Lanes, ...]
"""One entry for each compartment. They are not stacked, so that XLA vectorises over the lanes."""


class LatestDose(NamedTuple):
    """What a right-hand side is told of a dose. All is 0 before the first."""

    amount: Array
    elapsed: Array
    time: Array


def argument_count(size: int) -> int:
    """A formula takes the states, the time, and then the latest dose into any compartment and into each."""
    return size + 1 + len(LatestDose._fields) * (size + 1)


class Parameters(NamedTuple):
    """What is constant in an interval. Lanes lie on the last axis."""

    closed_over: tuple[Array, ...]
    rates: ByCompartment
    """Of the infusions that are running."""
    start: Lanes | None
    """The time at which the interval starts, or None if the formula does not read the time."""
    stretch: Lanes
    """The interval's length over its value: 1, with the derivative that carries those of lags and durations."""
    doses: dict[int, LatestDose]
    """As at the start of the interval, for the compartments that the formula asks about; 0 is any."""
    origin: Lanes | None = None
    """The point of the interval from which ``time`` is counted, if not its start."""


class Mode(NamedTuple):
    """The outcomes at which each lane holds its switches."""

    held: Outcomes
    other: Outcomes
    """While the state slides along an edge, the outcomes on the far side of it."""
    edge: Float[Array, "switch lane"]
    """For a switch that the state slides along, 1 if on its lower edge and −1 if on its upper; otherwise 0."""
    known: Lanes
    """0 until the lane's first step."""


class Gauges(NamedTuple):
    """Where the switches' operands stand, within the edges of the outcomes that are held."""

    below: Float[Array, "switch lane"]
    above: Float[Array, "switch lane"]
    """The room to each edge, which is negative past it."""
    rate: Float[Array, "switch lane"]
    """At which ``below`` grows and ``above`` shrinks."""
    crossed: Bool[Array, "switch lane"]
    flow: States
    """The states' rates."""

    @property
    def outward(self) -> Float[Array, "switch lane"]:
        """The speed out through the nearer edge."""
        return jnp.where(self.above < self.below, self.rate, -self.rate)


@dataclass(frozen=True, eq=False)
class Field:
    """The rates of change in many lanes."""

    formula: Formula
    size: int
    """The number of states."""
    switches: Switches
    mode: Mode | None = None
    """Without one, each switch gives what it gives at the point."""

    @classmethod
    def of(cls, formula: Formula, size: int) -> Self:
        """The field of a formula that takes ``size`` states, and then the other arguments of ``argument_count``."""
        width = len(LatestDose._fields)
        since_doses = range(size + 1 + LatestDose._fields.index("elapsed"), argument_count(size), width)
        return cls(formula, size, Switches(formula, size, [size, *since_doses]))

    def holding(self, mode: Mode | None) -> Self:
        """The same field, with its switches held at these outcomes."""
        return dataclasses.replace(self, mode=mode)

    @property
    def pattern(self) -> set[tuple[int, int]]:
        """The entries of the Jacobian that may not be zero."""
        return {(i, j) for i, reads in enumerate(self.formula.reads) for j in reads if j < self.size}

    @property
    def reads_time(self) -> bool:
        """Whether the formula reads the time, or anything about a dose."""
        return any(j >= self.size for reads in self.formula.reads for j in reads)

    @property
    def doses(self) -> tuple[int, ...]:
        """The compartments whose latest dose the formula reads; 0 is any."""
        read = {j - self.size - 1 for reads in self.formula.reads for j in reads if j > self.size}
        return tuple(sorted({j // len(LatestDose._fields) for j in read}))

    @property
    def reads_date(self) -> bool:
        """Whether it matters when a regimen began: the formula reads the time other than against a dose's."""
        program = self.formula.program
        time, *doses = program.inputs[self.size :]
        dates = {time, *doses[LatestDose._fields.index("time") :: len(LatestDose._fields)]}
        for operation in program.operations:
            between_dates = operation.name in ("sub", *COMPARISONS) and dates.issuperset(operation.inputs)
            if dates.intersection(operation.inputs) and not between_dates:
                return True
        return bool(dates.intersection(program.outputs))

    @property
    def has_timed_source(self) -> bool:
        """Whether empty compartments may fill at some times and not at others."""
        program = self.formula.program
        zero = [False] * len(program.closed_over) + [i < self.size for i in range(len(program.inputs))]
        results = zip(zero_results(program, zero), self.formula.reads, strict=True)
        return any(self.size in reads and not vanishes for vanishes, reads in results)

    def __call__(self, parameters: Parameters, time: Lanes, y: States) -> States:
        """The states' rates of change, infusions included, at a time counted from ``parameters.origin``."""
        return self.rates(parameters, time, y, None if self.mode is None else self.mode.held)

    def rates(self, parameters: Parameters, time: Lanes, y: States, held: Outcomes | None) -> States:
        """The rates of change with the switches held at other outcomes, or with None not held at all."""
        changes = self._in_each_lane(self.switches.rates, parameters, time, y, held)
        inputs = parameters.rates
        return tuple(x + inputs[number] if number in inputs else x for number, x in enumerate(changes, 1))

    def room(self, parameters: Parameters, time: Lanes, y: States) -> list[Outcomes]:
        """How far each operand is above its lower edge and below its upper one, and the outcome that it gives."""
        assert self.mode is not None
        return self._in_each_lane(self.switches.room, parameters, time, y, self.mode.held)

    def outcomes(self, parameters: Parameters, time: Lanes, y: States, keep: Bool[Array, "switch lane"]) -> Outcomes:
        """What each switch gives at this point, if those marked in ``keep`` stay as they are held."""
        assert self.mode is not None
        return self._in_each_lane(self.switches.outcomes, parameters, time, y, self.mode.held, keep)

    def crossed(self, parameters: Parameters, time: Lanes, y: States) -> Bool[Array, "switch lane"]:
        """Which switches would give an outcome other than the one that is held."""
        assert self.mode is not None
        outcomes, held = self.room(parameters, time, y)[2], self.mode.held
        return (outcomes != held) & ~(jnp.isnan(outcomes) & jnp.isnan(held))

    def gauges(self, parameters: Parameters, time: Lanes, y: States) -> Gauges:
        """Where each switch's operand stands at this point, and how fast it moves."""
        flow = self(parameters, time, y)
        (below, above, _), (rate, _, _) = self.along(lambda time, y: self.room(parameters, time, y), flow, time, y)
        return Gauges(below, above, rate, self.crossed(parameters, time, y), flow)

    def noise(self, parameters: Parameters, time: Lanes, y: States, errors: States) -> Float[Array, "switch lane"]:
        """How far errors of this size in the states move each switch's operand."""
        return jnp.abs(finite(jax.jvp(lambda y: self.room(parameters, time, y)[0], (y,), (errors,))[1]))

    @staticmethod
    def along(function: Callable[[Lanes, States], T], flow: States, time: Lanes, y: States) -> tuple[T, T]:
        """A function's value, and its rate of change as the states move at the rates ``flow``."""
        return jax.jvp(function, (time, y), (jnp.ones_like(time), flow))

    def _in_each_lane(
        self, function: Callable[..., T], parameters: Parameters, time: Lanes, y: States, *more: Array | None
    ) -> T:
        """Map a function of one ``LanePoint``, and of ``more``, over the lanes."""

        def one(
            parameters: Parameters, time: Float[Array, ""], y: tuple[Float[Array, ""], ...], *more: Array | None
        ) -> T:
            unused = jnp.zeros(())
            arguments = [*y, unused if parameters.start is None else parameters.start]
            for number in range(self.size + 1):
                arguments += parameters.doses.get(number, LatestDose(unused, unused, unused))
            parts = (time, unused) if parameters.origin is None else (parameters.origin, time)
            return function(LanePoint(parameters.closed_over, arguments, parts), *more)

        return jax.vmap(one, in_axes=-1, out_axes=-1)(parameters, time, y, *more)

    def jacobian(self, parameters: Parameters, time: Lanes, y: States) -> dict[tuple[int, int], Lanes]:
        """The entries in ``pattern``, by row and column. An infinite slope, as of a root at zero, is taken as none."""
        pattern = self.pattern
        entries: dict[tuple[int, int], Lanes] = {}
        for j in range(self.size):

            def along(x: Lanes, j: int = j) -> States:
                return self(parameters, time, (*y[:j], x, *y[j + 1 :]))

            _, column = jax.jvp(along, (y[j],), (jnp.ones_like(y[j]),))
            entries |= {(i, j): finite(x) for i, x in enumerate(column) if (i, j) in pattern}
        return entries


def finite(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x, with 0 in place of an infinity or NaN."""
    return jnp.where(jnp.abs(x) < jnp.inf, x, 0.0)
