"""A model with no compartments."""

from collections.abc import Callable, Mapping

import equinox as eqx
from jaxtyping import Array, Float

from jaxvpc.pk.structure import Amounts, Batched, ByCompartment, Dosing, Outputs, Reading, Structure, System


class _Stateless(System):
    """A system without compartments, through which the walk passes unchanged."""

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

    output: Outputs | Callable[..., Outputs]
    dosing: Mapping[int, Dosing] = eqx.field(default_factory=dict, init=False)

    @property
    def compartments(self) -> int:
        return 0

    def parameters(self) -> dict[str, Float[Array, ""]]:
        return {}

    def system(self) -> System:
        return _Stateless()

    def prediction(self, observed: Batched | Amounts, time: Float[Array, ""]) -> Outputs:
        return self.output(time) if callable(self.output) else self.output
