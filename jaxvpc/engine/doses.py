"""The dosing rules: what a dose record delivers, when, and what its predecessors have left."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from jaxvpc._numerics.arrays import choose, epsilon, lookup
from jaxvpc._numerics.either import Either
from jaxvpc.engine.plan import Doses, Features, Histories, Steps
from jaxvpc.pk.cycle import Cycle
from jaxvpc.pk.structure import Batched, ByCompartment, System, SystemState, in_range
from jaxvpc.study.records import MODELLED_DURATION, MODELLED_RATE

Modifiers = Mapping[int, Mapping[str, Batched]]
"""The ``Dosing`` values of each regime, by compartment and name."""


class Delivery(NamedTuple):
    """A dose as it enters. A bolus has no rate, an infusion no bolus, and an invalid dose NaN for both."""

    bolus: Batched
    rate: Batched
    duration: Batched
    lag: Batched | None
    """None if the model has none."""


class Changes(NamedTuple):
    """What each step does, and how long after its nominal time."""

    boluses: ByCompartment
    rates: ByCompartment
    """The change in each infusion rate."""
    delay: Batched
    written: Batched
    """The AMT of a dose that starts here."""


def deliver(doses: Doses, modifiers: Modifiers) -> Delivery:
    """Apply the modifiers. Bioavailability changes an infusion's duration, unless that is stated or modelled."""
    amount, rate = jnp.asarray(doses.amount), jnp.asarray(doses.rate)
    given = amount > 0
    applies = {
        "bioavailability": given,
        "lag": given,
        "rate": rate == MODELLED_RATE,
        "duration": rate == MODELLED_DURATION,
    }
    values: dict[str, Batched] = {}
    valid = jnp.ones_like(given)
    for compartment, fields in modifiers.items():
        for name, value in lookup(fields, doses.regime).items():
            used = applies[name] & (doses.compartment == compartment)
            usable = in_range(name, value)
            valid &= usable | ~used
            # A value that is not used, or not usable, gives way to a neutral one, so it leaves no NaN in a gradient.
            values[name] = jnp.where(used & usable, value, values.get(name, 0.0 if name == "lag" else 1.0))

    infusion = rate != 0
    amount *= values.get("bioavailability", 1.0)
    rate = jnp.where(rate > 0, rate, values.get("rate", 1.0))
    duration = amount / rate
    if "duration" in values:
        duration = jnp.where(applies["duration"], values["duration"], duration)
        rate = jnp.where(applies["duration"], amount / values["duration"], rate)
    if doses.duration is not None:
        stated = doses.duration > 0
        duration = jnp.where(stated, doses.duration, duration)
        rate = jnp.where(stated, amount / jnp.where(stated, doses.duration, 1.0), rate)
    nan_if_invalid = jnp.where(valid, 0.0, jnp.nan)
    return Delivery(
        bolus=jnp.where(infusion, 0.0, amount) + nan_if_invalid,
        rate=jnp.where(infusion, rate, 0.0) + nan_if_invalid,
        duration=jnp.where(infusion, duration, 0.0),
        lag=values.get("lag"),
    )


def step_changes(steps: Steps, histories: Histories | None, modifiers: Modifiers, features: Features) -> Changes:
    """Turn each step's dose into what it adds, and its delay.

    An earlier dose of a steady state counts only for the part of it that enters after the record.
    Where more earlier doses have yet to start, or to end, than there are steps for them, those steps go to the
    soonest. The rest come after the last sample, or else ``remains`` refuses them.
    """
    doses = steps.doses
    delivery = bolus, rate, duration, lag = deliver(doses, modifiers)
    back = steps.back
    if steps.overlap is not None:
        unstarted, unended = _without_steps(delivery, doses, steps.overlap)
        back += jnp.where(back > 0, jnp.where(steps.end, unended, unstarted), 0.0)
    delay = jnp.where(steps.end, duration, 0.0) - back * doses.interval
    # The dose starts at or after the record. One that started before is in the history already.
    pending = back <= (0.0 if lag is None else jnp.floor(lag / doses.interval))
    if lag is not None:
        delay += lag
        bolus = jnp.where(pending, bolus, 0.0)
    rates = _into(features.infusions, doses, jnp.where(steps.end, -rate, rate))
    if steps.overlap is not None and histories is not None:
        # The infusions that have no step to end them run on from the record.
        earlier = deliver(histories.doses, modifiers)
        unstarted, unended = _without_steps(earlier, histories.doses, histories.overlap)
        running = _into(features.infusions, histories.doses, earlier.rate * (unended - unstarted))
        running = lookup(running, jnp.maximum(steps.history, 0))
        rates = {number: x + jnp.where(steps.history < 0, 0.0, running[number]) for number, x in rates.items()}
    return Changes(
        _into(features.boluses, doses, bolus),
        rates,
        jnp.where(delay < 0, 0.0, delay),
        jnp.where(pending & ~steps.end, doses.amount, 0.0),
    )


def _without_steps(delivery: Delivery, doses: Doses, overlap: Float[Either, "..."]) -> tuple[Batched, Batched]:
    """Beyond the first ``overlap``, how many earlier doses of a steady state have yet to start, and to end."""
    lag = 0.0 if delivery.lag is None else delivery.lag
    unstarted = jnp.floor(lag / doses.interval)
    # One that ends on the record, to rounding, needs no step.
    unended = jnp.ceil((lag + delivery.duration) / doses.interval * (1 - 8 * epsilon())) - 1
    return jnp.maximum(unstarted - overlap, 0.0), jnp.maximum(unended - overlap, 0.0)


def remains(system: System, histories: Histories, modifiers: Modifiers, features: Features) -> SystemState:
    """What the doses before each record, one interval apart, have left by that record's time."""
    doses, interval = histories.doses, jnp.asarray(histories.doses.interval)
    delivery = bolus, rate, duration, lag = deliver(doses, modifiers)
    # This many infusions run at all times. AMT 0 is a constant one.
    whole = jnp.floor(duration / interval)
    low = rate * jnp.where(histories.constant, 1.0, whole)

    # The cycles run up to the latest start of a dose, which a lag puts before the record.
    phase = 0.0 * interval if lag is None else lag - jnp.floor(lag / interval) * interval
    start = None
    if histories.time is not None and system.cyclic_clock:
        start = phase
    elif histories.time is not None:
        start = jnp.asarray(histories.time) + (phase if lag is None else phase - interval)
    system = system.for_history(jnp.asarray(histories.replaces))
    cycle = Cycle(
        system,
        boluses=_into(features.boluses, doses, bolus),
        amount=jnp.asarray(doses.amount),
        compartment=jnp.asarray(doses.compartment),
        interval=interval,
        rates_before=_into(features.infusions, doses, low + rate),
        rates_after=_into(features.infusions, doses, low),
        step_down=duration - whole * interval,
        start=start,
        wraps=system.cyclic_clock and lag is not None,
    )
    state = system.repeat(cycle, interval, jnp.asarray(histories.repeats))
    if not modifiers and not features.floating:
        return state
    if lag is not None:
        # Only a steady state comes here with a lag.
        state = choose(jnp.isinf(histories.repeats), cycle(state, interval - phase), state)
    unstarted, unended = _without_steps(delivery, doses, histories.overlap)
    return system.mark_failed(state, (unstarted + unended > 0) & histories.limited)


def _into(compartments: tuple[int, ...], doses: Doses, values: Batched) -> ByCompartment:
    """Each dose's value under its own compartment, and 0 under the others."""
    return {number: jnp.where(doses.compartment == number, values, 0.0) for number in compartments}
