"""One interval of a regular regimen, from the start of a dose to the start of the next."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxvpc.pk.structure import Batched, ByCompartment, System


class Cycle(eqx.Module):
    """Call it on the state just before a dose, for the state one interval later."""

    system: System
    boluses: ByCompartment
    amount: Batched
    compartment: Int[Array, "..."]
    """The dose as it was written, for a system that reads it."""
    interval: Batched
    rates_before: ByCompartment
    rates_after: ByCompartment
    step_down: Batched
    """Overlapping infusions add up to a rate that steps down once in each cycle, this long after the dose starts."""
    start: Batched | None
    """The time at which the dose starts. The closed forms are not told."""
    wraps: bool = eqx.field(static=True)
    """Whether the clock goes back to 0 within the cycle, as it reaches the interval's length."""

    def __call__(self, state: Any, until: Batched | None = None) -> Any:
        """With ``until``, stop that long after the dose starts."""
        until = self.interval if until is None else until
        state = self.system.add(state, self.boluses)
        state = self.system.record_dose(state, self.amount, self.compartment, self.start)

        def advance(state: Any, piece: tuple[Batched, ByCompartment, Batched | None]) -> tuple[Any, None]:
            return self.system.advance(state, *piece), None

        pieces = self._pieces(until)
        if self.start is None or len(pieces) == 1:
            for piece in pieces:
                state, _ = advance(state, piece)
            return state
        # A loop, so that the solver is compiled once.
        return lax.scan(advance, state, jax.tree.map(lambda *x: jnp.stack(jnp.broadcast_arrays(*x)), *pieces))[0]

    def earlier(self, cycles: Batched) -> "Cycle":
        """The same cycle, that many intervals before."""
        assert self.start is not None
        return eqx.tree_at(lambda cycle: cycle.start, self, self.start - cycles * self.interval)

    def _pieces(self, until: Batched) -> list[tuple[Batched, ByCompartment, Batched | None]]:
        """The length, input rates and starting time of each stretch that the system can take in one go."""
        zero = jnp.zeros_like(self.interval)
        stretches = [(zero, until, self.rates_after)]
        if self.rates_before:
            cut = _least(self.step_down, until)
            stretches = [(zero, cut, self.rates_before), (cut, until, self.rates_after)]
        if self.start is None or not self.wraps:
            return [(b - a, rates, None if self.start is None else self.start + a) for a, b, rates in stretches]
        pieces: list[tuple[Batched, ByCompartment, Batched | None]] = []
        for a, b, rates in stretches:
            wrap = _least(self.interval - self.start, b)
            wrap = jnp.where(wrap < a, a, wrap)
            pieces += [(wrap - a, rates, self.start + a), (b - wrap, rates, self.start + wrap - self.interval)]
        return pieces


def _least(first: Batched, second: Batched) -> Batched:
    """At a tie this has the second's derivative, where ``jnp.minimum`` has half of each."""
    return jnp.where(first < second, first, second)
