"""The dosing walk: carry each lane's state from step to step, and read the samples off it.

Replicates lie on the last axis of every array, where they fill the processor's vectors and share
the design's values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree, Shaped

from jaxvpc._numerics.arrays import choose, lookup, materialise
from jaxvpc.engine.doses import remains, step_changes
from jaxvpc.engine.ordering import flatten, order_steps
from jaxvpc.engine.plan import Features, LaneBlock, Plan, Sample
from jaxvpc.pk.structure import Batched, ByCompartment, Reading, Structure, System

Build = Callable[[Any, dict[str, Array]], Structure]
"""From one subject's effects and covariates to the structural model."""
Read = Callable[[Any, dict[str, Array], Reading, Sample], Any]
"""From those, the system's reading and the sample's own columns to what is wanted of that sample."""


class _Step(NamedTuple):
    fresh: Any
    elapsed: Any
    regime: Any
    boluses: ByCompartment
    rates: ByCompartment
    history: Any
    clocked: Any
    """Beyond the closed forms: the time, and the amount and compartment of a dose as written."""


def walk(
    build: Build, read: Read, plan: Plan, effects: PyTree[Float[Array, "subject replicate"]], replicates: int
) -> PyTree[Shaped[Array, "slot replicate"]]:
    """Read each sample, for each column of effects. ``plan.position`` picks the observations from the rows."""

    def read_block(block: LaneBlock) -> Any:
        own = lookup(effects, block.subject)
        reading = _walk_block(build, block, plan.features, own, replicates)
        samples = block.samples
        values, covariates = lookup((own, block.covariates), samples.regime)
        return _each(
            lambda varying, shared: read(varying[0], shared[0], varying[1], shared[1]),
            (values, reading),
            (covariates, samples.own),
            (len(samples.regime), replicates),
        )

    # In reverse mode, a closed form is quicker to work out again than to keep.
    one = jax.checkpoint(read_block, prevent_cse=False) if plan.features.closed else read_block
    return jax.tree.map(flatten, lax.map(one, plan.blocks))


def _each(function: Callable[[Any, Any], Any], varying: Any, shared: Any, shape: tuple[int, int]) -> Any:
    """Apply a function of scalars to each row and replicate. The ``shared`` values have one column."""
    across = jax.vmap(function, in_axes=(0, None), axis_size=shape[1])
    return jax.vmap(across, axis_size=shape[0])(varying, jax.tree.map(lambda x: x[:, 0], shared))


def _walk_block(build: Build, block: LaneBlock, features: Features, effects: Any, replicates: int) -> Reading:
    def constants(effects: Any, covariates: Any) -> Any:
        structure = build(effects, covariates)
        return structure.system(), {number: dosing.modifiers() for number, dosing in structure.dosing.items()}

    systems, modifiers = materialise(_each(constants, effects, block.covariates, (len(block.subject), replicates)))
    changes, given = step_changes(block.steps, block.histories, modifiers, features), block.steps
    steps = _Step(
        given.fresh,
        given.elapsed,
        given.regime,
        changes.boluses,
        changes.rates,
        None if block.histories is None else given.history,
        None if given.time is None else (given.time, changes.written, given.doses.compartment),
    )
    samples = block.samples
    anchor = samples.step
    if block.clock is not None:
        order = order_steps(block.clock, changes.delay, jnp.asarray(steps.fresh))
        clocked = None if steps.clocked is None else (steps.clocked[0] + changes.delay, *steps.clocked[1:])
        moved = order.arrange((steps.boluses, steps.rates, steps.history, clocked))
        regime = steps.regime
        if features.changing:
            regime = lookup(flatten(regime), order.governing(block.clock))
        steps = _Step(steps.fresh, order.elapsed, regime, *moved)
        anchor = lookup(order.places(), anchor)

    earlier = None
    if block.histories is not None:
        earlier = materialise(remains(lookup(systems, block.histories.regime), block.histories, modifiers, features))

    def give(system: System, state: Any, boluses: ByCompartment, history: Any) -> Any:
        if block.histories is not None:
            entry = jnp.maximum(history, 0)
            # A closed form is empty wherever a steady state replaces its amounts.
            replaces: Any = jnp.zeros((), bool) if features.closed else lookup(block.histories.replaces, entry)
            joined = system.join(state, lookup(earlier, entry), replaces)
            state = choose(history < 0, state, joined)
        return system.add(state, boluses)

    def take_step(carry: tuple[Any, Any], step: _Step) -> tuple[Any, Any]:
        system = lookup(systems, step.regime)
        start = system.initial(), jax.tree.map(lambda _: 0.0, carry[1])
        state, flows = choose(step.fresh, start, carry)
        since = None if step.clocked is None else step.clocked[0] - step.elapsed
        state = give(system, system.advance(state, step.elapsed, _rates(flows), since), step.boluses, step.history)
        if step.clocked is not None:
            state = system.record_dose(state, *step.clocked[1:], step.clocked[0])
        flows = {number: _add_exactly(flow, step.rates[number]) for number, flow in flows.items()}
        return (state, flows), (state, _rates(flows))

    def empty(rows: int) -> Any:
        return jax.tree.map(lambda x: jnp.zeros((rows, replicates, *jnp.shape(x)[2:])), systems.initial())

    if features.chained:
        flows = {number: (jnp.zeros_like(rate[0]),) * 2 for number, rate in steps.rates.items()}
        _, visited = lax.scan(take_step, (empty(steps.fresh.shape[1]), flows), steps)
        state, rates = lookup(jax.tree.map(flatten, visited), anchor)
    else:
        doses = materialise(lookup(jax.tree.map(flatten, (steps.boluses, steps.history)), anchor))
        state, rates = give(systems, empty(len(anchor)), *doses), {}
    return lookup(systems, samples.regime).observe(state, samples.elapsed, rates)


def _add_exactly(flow: tuple[Batched, Batched], change: Batched) -> tuple[Batched, Batched]:
    """Knuth's two-sum, so that a fast infusion leaves no trace in a slow one that it overlapped."""
    total, error = flow
    result = total + change
    part = result - total
    return result, error + ((total - (result - part)) + (change - part))


def _rates(flows: dict[int, tuple[Batched, Batched]]) -> ByCompartment:
    return {number: total + error for number, (total, error) in flows.items()}
