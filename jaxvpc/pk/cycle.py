"""One interval of a regular regimen, from the start of a dose to the start of the next."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxvpc.pk.structure import Batched, ByCompartment, System, SystemState


class _Stretch(NamedTuple):
    """A time under constant infusion rates, which the system takes in one ``advance``."""

    elapsed: Batched
    rates: ByCompartment
    start: Batched | None


class Cycle(eqx.Module):
    """One dosing interval as a function: call it on the state just before a dose, for the state one interval later.

    Infusions that outlast the interval overlap. Their total rate then steps down once in each cycle, as one ends.

    Attributes:
        system: The dynamics.
        boluses: What enters at once, at the start.
        amount: AMT as it was written, for a system that reads its doses.
        compartment: CMT, likewise.
        interval: The cycle's length (II).
        rates_before: The infusion rates up to the step down. Empty if the study has no infusions.
        rates_after: The infusion rates after it.
        step_down: The time from the start of the dose to the step down.
        start: The time at which the dose starts. The closed forms are not told.
        wraps: Whether the clock goes back to 0 within the cycle, as it reaches the interval's length.
    """

    system: System
    boluses: ByCompartment
    amount: Batched
    compartment: Int[Array, "..."]
    interval: Batched
    rates_before: ByCompartment
    rates_after: ByCompartment
    step_down: Batched
    start: Batched | None
    wraps: bool = eqx.field(static=True)

    def __call__(self, state: SystemState, until: Batched | None = None) -> SystemState:
        """Give the dose and advance to the next one, or stop at the time ``until`` after the dose starts."""
        until = self.interval if until is None else until
        state = self.system.add(state, self.boluses)
        state = self.system.record_dose(state, self.amount, self.compartment, self.start)

        def advance(state: SystemState, stretch: _Stretch) -> tuple[SystemState, None]:
            return self.system.advance(state, stretch.elapsed, stretch.rates, stretch.start), None

        stretches = self._stretches(until)
        if self.start is None or len(stretches) == 1:
            for stretch in stretches:
                state, _ = advance(state, stretch)
            return state
        # A loop, so that the solver is compiled once.
        stacked = jax.tree.map(lambda *x: jnp.stack(jnp.broadcast_arrays(*x)), *stretches)
        return lax.scan(advance, state, stacked)[0]

    def earlier(self, cycles: Batched) -> "Cycle":
        """The same cycle, that many intervals before."""
        assert self.start is not None
        return eqx.tree_at(lambda cycle: cycle.start, self, self.start - cycles * self.interval)

    def _stretches(self, until: Batched) -> list[_Stretch]:
        """Cut the cycle at the step down, and where the clock wraps. A stretch may have no length."""
        zero = jnp.zeros_like(self.interval)
        spans = [(zero, until, self.rates_after)]
        if self.rates_before:
            cut = _least(self.step_down, until)
            spans = [(zero, cut, self.rates_before), (cut, until, self.rates_after)]
        stretches = []
        for begin, end, rates in spans:
            if self.start is None:
                stretches.append(_Stretch(end - begin, rates, None))
            elif not self.wraps:
                stretches.append(_Stretch(end - begin, rates, self.start + begin))
            else:
                wrap = _least(self.interval - self.start, end)
                wrap = jnp.where(wrap < begin, begin, wrap)
                stretches.append(_Stretch(wrap - begin, rates, self.start + begin))
                stretches.append(_Stretch(end - wrap, rates, self.start + wrap - self.interval))
        return stretches


def _least(first: Batched, second: Batched) -> Batched:
    """The minimum. At a tie this has the second's derivative, where ``jnp.minimum`` has half of each."""
    return jnp.where(first < second, first, second)
