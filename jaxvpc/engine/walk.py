"""The dosing walk: carry each lane's state from step to step, and read the samples off it.

For each block of the plan:

1. Work out each regime's system and dose modifiers, once.
2. Turn the doses into what each step adds, and sort the steps if the model delays some.
3. Sum each history. None depends on the state, so this is done for all at once.
4. Scan the steps. The state that is kept for a step is the one just *after* its dose.
5. Read each sample off the state of its latest step.

Replicates lie on the last axis of every array, where they fill the processor's vectors and share the design's values.
No lane or replicate reads another's, so the results do not depend on how they are grouped.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxvpc._numerics.arrays import choose, lookup, materialise
from jaxvpc._numerics.either import Either
from jaxvpc.engine.doses import Modifiers, remains, step_changes
from jaxvpc.engine.ordering import flatten, order_steps
from jaxvpc.engine.plan import Features, LaneBlock, Plan, Sample
from jaxvpc.pk.structure import Batched, ByCompartment, Reading, Structure, System, SystemState

E = TypeVar("E")
"""A pytree of whatever varies between subjects and replicates, such as the effects."""
R = TypeVar("R")
"""A pytree of what is wanted at each sample."""
Scalars = dict[str, Float[Array, ""]]


class _Dose(NamedTuple):
    """A dose as it was written, for equations that read it."""

    time: Float[Either, "*step #replicate"]
    amount: Float[Array, "*step #replicate"]
    """0 at a step that starts none."""
    compartment: Int[Either, "*step #replicate"]


class _Step(NamedTuple):
    """What the scan needs at each step. The first three fields and ``history`` are as in ``Steps``."""

    fresh: Bool[Either, "*step 1"]
    elapsed: Float[Either, "*step #replicate"]
    regime: Int[Either, "*step #replicate"]
    boluses: ByCompartment
    rates: ByCompartment
    """The change in each infusion rate: up at a start, and down at an end."""
    history: Int[Either, "*step #replicate"] | None
    dose: _Dose | None
    """None for the closed forms."""


class _Flow(NamedTuple):
    """A compartment's infusion rate, as a running sum and what rounding has dropped from that."""

    total: Batched | float
    error: Batched | float

    def plus(self, change: Batched) -> "_Flow":
        """Knuth's two-sum, so that a fast infusion leaves no trace in a slow one that it overlapped."""
        total = self.total + change
        part = total - self.total
        return _Flow(total, self.error + ((self.total - (total - part)) + (change - part)))


_Carried = tuple[SystemState, dict[int, _Flow]]


def walk(
    build: Callable[[E, Scalars], Structure],
    read: Callable[[E, Scalars, Reading, Sample], R],
    plan: Plan,
    effects: E,
    replicates: int,
) -> R:
    """Read each sample, for each replicate.

    Args:
        build: From one subject's effects and covariates to the structural model.
        read: From those, what the system shows at a sample, and the sample's own row, to single numbers.
        effects: Its leaves are shaped (subject, replicate, ...).

    Returns:
        What ``read`` does, shaped (slot, replicate). ``plan.position`` picks the observations from the slots.
    """

    def read_sample(varying: tuple[E, Reading], shared: tuple[Scalars, Sample]) -> R:
        (own, reading), (covariates, sample) = varying, shared
        return read(own, covariates, reading, sample)

    def read_block(block: LaneBlock) -> R:
        by_regime, samples = lookup(effects, block.subject), block.samples
        reading = _walk_block(build, block, plan.features, by_regime, replicates)
        own, covariates = lookup((by_regime, block.covariates), samples.regime)
        return _each(read_sample, (own, reading), (covariates, samples.own), (len(samples.regime), replicates))

    # In reverse mode, a closed form is quicker to work out again than to keep.
    one = jax.checkpoint(read_block, prevent_cse=False) if plan.features.closed else read_block
    return jax.tree.map(flatten, lax.map(one, plan.blocks))


def _each(function: Callable[..., R], varying: PyTree, shared: PyTree, shape: tuple[int, int]) -> R:
    """Apply a function of scalars to each row and replicate. The ``shared`` values have one column."""
    across = jax.vmap(function, in_axes=(0, None), axis_size=shape[1])
    return jax.vmap(across, axis_size=shape[0])(varying, jax.tree.map(lambda x: x[:, 0], shared))


def _walk_block(
    build: Callable[[E, Scalars], Structure], block: LaneBlock, features: Features, effects: E, replicates: int
) -> Reading:
    """What the system shows at each of the block's samples. ``effects`` has a row for each regime."""

    def constants(effects: E, covariates: Scalars) -> tuple[System, Modifiers]:
        structure = build(effects, covariates)
        return structure.system(), {number: dosing.modifiers() for number, dosing in structure.dosing.items()}

    systems, modifiers = materialise(_each(constants, effects, block.covariates, (len(block.subject), replicates)))
    steps, latest = _steps_in_order(block, modifiers, features)
    histories, earlier = block.histories, None
    if histories is not None:
        earlier = materialise(remains(lookup(systems, histories.regime), histories, modifiers, features))

    def give(system: System, state: SystemState, boluses: ByCompartment, history: Either | None) -> SystemState:
        """The history comes first, since SS 1 replaces the state and the step's own dose must outlast that."""
        if histories is not None and history is not None:
            entry = jnp.maximum(history, 0)
            # A closed form is empty wherever a steady state replaces its amounts.
            replaces = jnp.zeros((), bool) if features.closed else lookup(jnp.asarray(histories.replaces), entry)
            state = choose(history < 0, state, system.join(state, lookup(earlier, entry), replaces))
        return system.add(state, boluses)

    def take_step(carried: _Carried, step: _Step) -> tuple[_Carried, tuple[SystemState, ByCompartment]]:
        system = lookup(systems, step.regime)
        start = system.initial(), dict.fromkeys(carried[1], _Flow(0.0, 0.0))
        state, flows = choose(step.fresh, start, carried)
        since = None if step.dose is None else jnp.asarray(step.dose.time - step.elapsed)
        state = system.advance(state, jnp.asarray(step.elapsed), _rates(flows), since)
        state = give(system, state, step.boluses, step.history)
        if step.dose is not None:
            time, amount, compartment = map(jnp.asarray, step.dose)
            state = system.record_dose(state, amount, compartment, time)
        flows = {number: flow.plus(step.rates[number]) for number, flow in flows.items()}
        return (state, flows), (state, _rates(flows))

    def empty(rows: int) -> SystemState:
        return jax.tree.map(lambda x: jnp.zeros((rows, replicates, *jnp.shape(x)[2:])), systems.initial())

    if features.chained:
        # Each lane's first step is fresh, so only the shapes of what is carried into it matter.
        zeros = {number: jnp.zeros_like(rate[0]) for number, rate in steps.rates.items()}
        flows = {number: _Flow(zero, zero) for number, zero in zeros.items()}
        _, visited = lax.scan(take_step, (empty(steps.fresh.shape[1]), flows), steps)
        state, rates = lookup(jax.tree.map(flatten, visited), latest)
    else:
        # Each step's history holds all that came before it, so each sample needs its own step and no scan.
        boluses, history = materialise(lookup(jax.tree.map(flatten, (steps.boluses, steps.history)), latest))
        state, rates = give(systems, empty(len(latest)), boluses, history), {}
    elapsed = None if block.samples.elapsed is None else jnp.asarray(block.samples.elapsed)
    return lookup(systems, block.samples.regime).observe(state, elapsed, rates)


def _steps_in_order(
    block: LaneBlock, modifiers: Modifiers, features: Features
) -> tuple[_Step, Int[Either, "sample #replicate"]]:
    """The steps as they happen in each replicate, and each sample's latest among them."""
    nominal = block.steps
    changes = step_changes(nominal, block.histories, modifiers, features)
    history = None if block.histories is None else nominal.history
    dose = None if nominal.time is None else _Dose(nominal.time, changes.written, nominal.doses.compartment)
    if block.clock is None:
        steps = _Step(nominal.fresh, nominal.elapsed, nominal.regime, changes.boluses, changes.rates, history, dose)
        return steps, block.samples.step

    order = order_steps(block.clock, changes.delay, jnp.asarray(nominal.fresh))
    dose = None if dose is None else dose._replace(time=dose.time + changes.delay)
    moved = order.arrange((changes.boluses, changes.rates, history, dose))
    # Steps move within their segment, so ``fresh`` stays in its place, and so does a regime that fills the segment.
    regime = lookup(flatten(nominal.regime), order.governing(block.clock)) if features.changing else nominal.regime
    return _Step(nominal.fresh, order.elapsed, regime, *moved), lookup(order.places(), block.samples.step)


def _rates(flows: Mapping[int, _Flow]) -> ByCompartment:
    return {number: jnp.asarray(flow.total + flow.error) for number, flow in flows.items()}
