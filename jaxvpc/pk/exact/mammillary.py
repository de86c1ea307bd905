"""The exact solution for a central compartment, up to two peripheral ones, and an optional depot.

With rate matrix M and disposition rates λᵢ, any function F of M is Σ F(λᵢ)·Pᵢ, where the projector Pᵢ is
the adjugate of −M − λᵢ divided by ∏(λⱼ − λᵢ). The state holds amounts, so it carries over unchanged
when the parameters change.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxvpc._numerics.arrays import materialise
from jaxvpc.pk.exact.exponentials import convolution, decay, filled, geometric_sum
from jaxvpc.pk.structure import Amounts, Batched, ByCompartment, Reading, System


class _Response(NamedTuple):
    """How one first-order process answers each kind of input."""

    kept: Batched
    """To an amount that is there at the start."""
    infused: Batched | None
    """To a constant unit rate."""
    absorbed: Batched | None
    """To a unit rate that decays as the depot does."""


class Mammillary(System):
    absorption: Batched | None
    outflow: Batched
    """k10 + k12 + k13."""
    outward: tuple[Batched, ...]
    inward: tuple[Batched, ...]
    rates: tuple[Batched, ...]
    scales: tuple[Batched, ...]
    per_volume: Batched

    @property
    def _central(self) -> int:
        return int(self.absorption is not None)

    def initial(self) -> tuple[float, ...]:
        return (0.0,) * (self._central + len(self.rates))

    def advance(self, state: Amounts, elapsed: Batched, rates: ByCompartment, start: Batched | None) -> Amounts:
        responses = self._responses(elapsed, infusing=bool(rates))
        return self._apply(materialise(responses) if len(state) > 1 else responses, state, rates)

    def observe(self, state: Amounts, elapsed: Batched | None, rates: ByCompartment) -> Reading:
        if elapsed is not None:
            state = self._apply(self._responses(elapsed, infusing=bool(rates)), state, rates)
        return Reading(state[self._central] * self.per_volume, None)

    def repeat(self, cycle: Callable[[Amounts], Amounts], interval: Batched, count: Batched) -> Amounts:
        """Sum the geometric series of one cycle's remains."""
        endless = jnp.isinf(count)
        once = materialise(self._responses(interval, infusing=False))
        whole = materialise(self._responses(jnp.where(endless, 1.0, count) * interval, infusing=False))
        rates = (*([] if self.absorption is None else [self.absorption]), *self.rates)
        sums = materialise(
            [
                geometric_sum(rate, interval, count, a.kept, b.kept)
                for rate, a, b in zip(rates, once, whole, strict=True)
            ]
        )
        responses = []
        for (total, loss), one, many in zip(sums, once, whole, strict=True):
            absorbed = None
            if one.absorbed is not None and many.absorbed is not None:
                # The sum is symmetric in the two rates; dividing by the larger loss cancels least.
                faster = loss > sums[0][1]
                larger = jnp.where(faster, loss, sums[0][1])
                absorbed = one.absorbed * jnp.where(faster, sums[0][0], total) - jnp.where(endless, 0.0, many.absorbed)
                absorbed /= jnp.where(larger == 0, 1.0, larger)
            responses.append(_Response(total, None, absorbed))
        start = tuple(jnp.zeros_like(interval) for _ in self.initial())
        return self._apply(materialise(responses), materialise(cycle(start)), {})

    def _responses(self, time: Batched, *, infusing: bool) -> list[_Response]:
        """The depot's response, if there is one, and then that of each disposition rate."""

        def response(rate: Batched, depot: _Response | None) -> _Response:
            kept = decay(rate, time)
            return _Response(
                kept,
                filled(rate, time, kept) if infusing else None,
                None if depot is None else convolution(rate, self.absorption, time, kept, depot.kept),
            )

        depot = None if self.absorption is None else response(self.absorption, None)
        return [*([] if depot is None else [depot]), *(response(rate, depot) for rate in self.rates)]

    def _apply(self, responses: Sequence[Any], state: Amounts, rates: ByCompartment) -> Amounts:
        central = self._central

        def content(response: Any, index: int) -> Batched:
            amount = response.kept * state[index]
            return amount + response.infused * rates[index + 1] if index + 1 in rates else amount

        modes = []
        for response in responses[central:]:
            amounts = [content(response, index) for index in range(central, len(state))]
            if self.absorption is not None:
                amounts[0] += response.absorbed * (self.absorption * state[0])
                if 1 in rates:
                    amounts[0] += (response.infused - response.absorbed) * rates[1]
            modes.append(amounts)
        # The projectors sum to one, so the fastest mode needs none, and no time means no change at all.
        parts = [self._project(i, list(map(operator.sub, modes[i], modes[0]))) for i in range(1, len(modes))]
        depot = [content(responses[0], 0)] if central else []
        return (*depot, *(_total(terms) for terms in zip(modes[0], *parts, strict=True)))

    def _project(self, mode: int, amounts: list[Batched]) -> list[Batched]:
        d0, *rest = (outflow - self.rates[mode] for outflow in (self.outflow, *self.inward))
        if len(rest) == 1:
            adjugate = [[rest[0], self.inward[0]], [self.outward[0], d0]]
        else:
            (d1, d2), (k12, k13), (k21, k31) = rest, self.outward, self.inward
            adjugate = [
                [d1 * d2, k21 * d2, k31 * d1],
                [k12 * d2, d0 * d2 - k13 * k31, k12 * k31],
                [k13 * d1, k13 * k21, d0 * d1 - k12 * k21],
            ]
        return [self.scales[mode - 1] * _total(map(operator.mul, row, amounts)) for row in adjugate]


def _total(terms: Iterable[Batched]) -> Batched:
    return functools.reduce(operator.add, terms)
