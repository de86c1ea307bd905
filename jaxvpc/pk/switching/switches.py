"""A right-hand side as a smooth function of its switches' outcomes, and those outcomes as a function of the state.

A switch is a comparison, or a step such as ``floor``, whose operand moves with the time or the state.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxvpc._numerics.arrays import float_dtype
from jaxvpc.pk.stepping.formula import Formula
from jaxvpc.pk.switching.holding import Choose, Holder, Switch
from jaxvpc.pk.switching.interpreter import interpret
from jaxvpc.pk.switching.terms import Term

Outcomes = Float[Array, "switch *lane"]
"""A number for each switch, in one lane or in many."""


class LanePoint(NamedTuple):
    """Where one lane's right-hand side is evaluated."""

    closed_over: Sequence[Array]
    arguments: Sequence[Array]
    """The formula's, with its clocks as at the start of the interval."""
    time: tuple[Array, Array]
    """Since then, in the two parts of ``Term.drift``."""


class Switches:
    """The switches of a formula, for one lane. Each function of them is interpreted once, and kept as a formula.

    The first ``size`` of the formula's arguments are the states. ``clocks`` lists those that run with the time.
    """

    def __init__(self, formula: Formula, size: int, clocks: Sequence[int]) -> None:
        self._formula, self._size, self._clocks = formula, size, clocks
        scalar = jax.ShapeDtypeStruct((), float_dtype())
        self._example = LanePoint(formula.closed_over_types, [scalar] * len(formula.program.inputs), (scalar, scalar))  # type: ignore[arg-type, list-item]
        found: list[Switch] = []

        def unheld(point: LanePoint) -> list[Array]:
            rates, found[:] = self._evaluate(point, lambda _, outcome: outcome)
            return rates

        self._unheld = self._trace(unheld)
        sizes = np.array([switch.outcome.size for switch in found], int)
        self.count = int(sizes.sum())
        # Each field of ``Switch`` by these names, shaped (switch, 1) so as to broadcast over the lanes.
        self.reads_state = np.repeat(np.array([x.reads_state for x in found], bool), sizes)[:, None]
        self.linear = np.repeat(np.array([x.linear for x in found], bool), sizes)[:, None]
        self.sudden = np.repeat(np.array([x.sudden for x in found], bool), sizes)[:, None]

    def rates(self, point: LanePoint, held: Outcomes | None) -> list[Array]:
        """The states' rates with the switches held at these outcomes, or with None not held at all."""
        return _call(self._unheld, point) if held is None else _call(self._held, point, held)

    def room(self, point: LanePoint, held: Outcomes) -> list[Outcomes]:
        """How far each operand is above its lower edge and below its upper one, and the outcome that it gives."""
        return _call(self._room, point, held)

    def outcomes(self, point: LanePoint, held: Outcomes, keep: Bool[Array, " switch"]) -> Outcomes:
        """What each switch gives at this point, if some keep the outcomes that they have."""
        return _call(self._outcomes, point, held, keep)[0]

    @property
    def affected(self) -> list[int]:
        """The states whose rates depend on an outcome."""
        last = len(self._held.program.inputs) - 1
        return [state for state, reads in enumerate(self._held.reads) if last in reads]

    @functools.cached_property
    def _held(self) -> Formula:
        return self._trace(lambda point, held: self._evaluate(point, lambda places, _: held[places])[0], float_dtype())

    @functools.cached_property
    def _room(self) -> Formula:
        def room(point: LanePoint, held: Outcomes) -> list[Array]:
            _, found = self._evaluate(point, lambda places, _: held[places])
            return [jnp.concatenate([getattr(x, name) for x in found]) for name in ("below", "above", "outcome")]

        return self._trace(room, float_dtype())

    @functools.cached_property
    def _outcomes(self) -> Formula:
        def outcomes(point: LanePoint, held: Outcomes, keep: Array) -> list[Array]:
            _, found = self._evaluate(point, lambda places, outcome: jnp.where(keep[places], held[places], outcome))
            return [jnp.concatenate([switch.used for switch in found])]

        return self._trace(outcomes, float_dtype(), np.dtype(bool))

    def _trace(self, function: Callable[..., list[Array]], *per_switch: np.dtype) -> Formula:
        """The formula of a function that takes a point, and then an array over the switches of each of these types."""
        leaves, tree = jax.tree.flatten([self._example, *(jax.ShapeDtypeStruct((self.count,), x) for x in per_switch)])
        return Formula(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)), leaves)

    def _evaluate(self, point: LanePoint, choose: Choose) -> tuple[list[Array], list[Switch]]:
        """The rates and the switches at a point, where ``choose`` says which outcomes are used."""
        arguments = [
            Term(x, reads_state=i < self._size, scaled_state=i < self._size) for i, x in enumerate(point.arguments)
        ]
        for i in self._clocks:
            arguments[i] = Term(point.arguments[i], point.time, reads_time=True)
        holder, closed_over = Holder(choose), [Term(x) for x in point.closed_over]
        rates = interpret(self._formula.program, [*closed_over, *arguments], holder)
        return [term.array for term in rates], holder.switches


def _call(formula: Formula, *arguments: LanePoint | Array) -> list[Array]:
    return formula((), *jax.tree.leaves(arguments))
