"""A model with no compartments."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
from jaxtyping import Array

from jaxvpc.pk.structure import Amounts, Batched, ByCompartment, Dosing, Reading, Structure, System


class _Stateless(System):
    def initial(self) -> Amounts:
        return ()

    def advance(self, state: Amounts, elapsed: Batched, rates: ByCompartment, start: Batched | None) -> Amounts:
        return state

    def observe(self, state: Amounts, elapsed: Batched | None, rates: ByCompartment) -> Reading:
        return Reading(state, None)

    def repeat(self, cycle: Callable[[Amounts], Amounts], interval: Batched, count: Batched) -> Amounts:
        return ()


class Algebraic(Structure):
    """A formula for each record by itself (NONMEM's $PRED). Dose records play no part.

    Args:
        output: The prediction, or a dict of them by endpoint; or a function of TIME that returns that.
    """

    output: Any
    dosing: Mapping[int, Dosing] = eqx.field(default_factory=dict, init=False)

    @property
    def compartments(self) -> int:
        return 0

    def parameters(self) -> dict[str, Array]:
        return {}

    def system(self) -> System:
        return _Stateless()

    def prediction(self, observed: Any, time: Array) -> Any:
        return self.output(time) if callable(self.output) else self.output
