"""The exact solution for a central compartment, up to two peripheral ones, and an optional depot.

With rate matrix M and disposition rates λᵢ, any function F of M is Σ F(λᵢ)·Pᵢ, where the projector Pᵢ is
the adjugate of −M − λᵢ divided by ∏(λⱼ − λᵢ). The state holds amounts, so it carries over unchanged
when the parameters change.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxvpc._numerics.arrays import materialise
from jaxvpc.pk.exact.exponentials import convolution, decay, filled, geometric_sum
from jaxvpc.pk.structure import Amounts, Batched, ByCompartment, Reading, System


class _Response(NamedTuple):
    """What a compartment that empties at one rate holds after some time, for each kind of input.

    Attributes:
        kept: From a unit amount that is there at the start.
        infused: From a constant unit rate. None without infusions.
        absorbed: From a rate that starts at 1 and decays as the depot does. None without a depot, and for the depot.
    """

    kept: Batched
    infused: Batched | None
    absorbed: Batched | None


class Mammillary(System):
    """The closed forms' dynamics. The state is the amounts in any depot, the central and any peripheral compartments.

    Attributes:
        absorption: ka, or None without a depot.
        outflow: k10 + k12 + k13.
        outward: k12 and k13.
        inward: k21 and k31.
        rates: The disposition rates λᵢ, fastest first.
        scales: 1/∏(λⱼ − λᵢ), for each rate but the fastest.
        per_volume: 1/V.
    """

    absorption: Batched | None
    outflow: Batched
    outward: tuple[Batched, ...]
    inward: tuple[Batched, ...]
    rates: tuple[Batched, ...]
    scales: tuple[Batched, ...]
    per_volume: Batched

    @property
    def _central(self) -> int:
        """The index of the central compartment in the state."""
        return int(self.absorption is not None)

    def initial(self) -> tuple[float, ...]:
        return (0.0,) * (self._central + len(self.rates))

    def advance(self, state: Amounts, elapsed: Batched, rates: ByCompartment, start: Batched | None) -> Amounts:
        responses = self._responses(elapsed, infusing=bool(rates))
        # XLA would otherwise work the exponentials out again for each compartment.
        return self._apply(materialise(responses) if len(state) > 1 else responses, state, rates)

    def observe(self, state: Amounts, elapsed: Batched | None, rates: ByCompartment) -> Reading:
        if elapsed is not None:
            state = self._apply(self._responses(elapsed, infusing=bool(rates)), state, rates)
        return Reading(state[self._central] * self.per_volume, None)

    def repeat(self, cycle: Callable[[Amounts], Amounts], interval: Batched, count: Batched) -> Amounts:
        """Σ Eᵏ·x over ``count`` cycles, where x is what one cycle leaves and E is the decay over one interval.

        That sum is a function of the rate matrix as E is, so it is applied as responses too.
        """
        endless = jnp.isinf(count)
        once = materialise(self._responses(interval, infusing=False))
        whole = materialise(self._responses(jnp.where(endless, 1.0, count) * interval, infusing=False))
        rates = self.rates if self.absorption is None else (self.absorption, *self.rates)
        sums = materialise(
            [
                geometric_sum(rate, interval, count, one.kept, many.kept)
                for rate, one, many in zip(rates, once, whole, strict=True)
            ]
        )
        responses = []
        for (total, loss), one, many in zip(sums, once, whole, strict=True):
            absorbed = None
            if one.absorbed is not None and many.absorbed is not None:
                # The sum is symmetric in the two rates; dividing by the larger loss cancels least.
                depot_total, depot_loss = sums[0]
                faster = loss > depot_loss
                larger = jnp.where(faster, loss, depot_loss)
                absorbed = one.absorbed * jnp.where(faster, depot_total, total) - jnp.where(endless, 0.0, many.absorbed)
                absorbed /= jnp.where(larger == 0, 1.0, larger)
            responses.append(_Response(total, None, absorbed))
        empty = tuple(jnp.zeros_like(interval) for _ in self.initial())
        return self._apply(materialise(responses), materialise(cycle(empty)), {})

    def _responses(self, time: Batched, *, infusing: bool) -> list[_Response]:
        """The depot's response, if there is one, and then that of each disposition rate."""

        def response(rate: Batched, depot: _Response | None) -> _Response:
            kept = decay(rate, time)
            return _Response(
                kept,
                filled(rate, time, kept) if infusing else None,
                None if depot is None else convolution(rate, self.absorption, time, kept, depot.kept),
            )

        if self.absorption is None:
            return [response(rate, None) for rate in self.rates]
        depot = response(self.absorption, None)
        return [depot, *(response(rate, depot) for rate in self.rates)]

    def _apply(self, responses: Sequence[_Response], state: Amounts, rates: ByCompartment) -> Amounts:
        """The amounts that these responses make of a state and its infusion ``rates``."""
        central = self._central

        def content(response: _Response, index: int) -> Batched:
            amount = response.kept * state[index]
            if index + 1 not in rates:
                return amount
            assert response.infused is not None
            return amount + response.infused * rates[index + 1]

        # Each mode is what the central and peripheral compartments would hold if all emptied at that one rate.
        modes = []
        for response in responses[central:]:
            amounts = [content(response, index) for index in range(central, len(state))]
            if self.absorption is not None:
                assert response.absorbed is not None
                amounts[0] += response.absorbed * (self.absorption * state[0])
                if 1 in rates:  # An infusion into the depot arrives at its rate times 1 − exp(−ka·t).
                    assert response.infused is not None
                    amounts[0] += (response.infused - response.absorbed) * rates[1]
            modes.append(amounts)
        # The projectors sum to one, so the fastest mode needs none, and no time means no change at all.
        parts = [self._project(i, list(map(operator.sub, modes[i], modes[0]))) for i in range(1, len(modes))]
        depot = [content(responses[0], 0)] if central else []
        return (*depot, *(_total(terms) for terms in zip(modes[0], *parts, strict=True)))

    def _project(self, mode: int, amounts: list[Batched]) -> list[Batched]:
        """Pᵢ·amounts, for the mode i. d0, d1 and d2 are the diagonal of −M − λᵢ."""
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
    """The sum, without the addition of 0 that ``sum`` would trace."""
    return functools.reduce(operator.add, terms)
