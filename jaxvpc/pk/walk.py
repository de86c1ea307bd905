"""The dosing walk: carry each lane's state from step to step, and read the samples off it.

Replicates lie on the last axis of every array, where they fill the processor's vectors and share
the design's values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxvpc.arrays import lookup, stored
from jaxvpc.data.plan import Block, Features, Plan
from jaxvpc.pk.doses import remains, step_changes
from jaxvpc.pk.ordering import flatten, order_steps
from jaxvpc.pk.structure import Inputs, State, Structure, System, Values

Build = Callable[[Any, dict[str, Array]], Structure]
"""From one subject's effects and covariates to the structural model."""


class _Step(NamedTuple):
    fresh: Any
    elapsed: Any
    regime: Any
    boluses: Inputs
    rates: Inputs
    history: Any


def walk(
    build: Build, plan: Plan, effects: PyTree[Float[Array, "subject replicate"]], replicates: int
) -> Float[Array, "slot replicate"]:
    """Predict for each column of effects. ``plan.position`` picks the observations from the rows."""

    def block_predictions(block: Block) -> Float[Array, "sample replicate"]:
        return _walk_block(build, block, plan.features, lookup(effects, block.subject), replicates)

    return flatten(lax.map(block_predictions, plan.blocks))


def _walk_block(build: Build, block: Block, features: Features, effects: Any, replicates: int) -> Array:
    def each(function: Callable[..., Any], effects: Any, covariates: Any, rows: int, *values: Array) -> Any:
        """Apply a function to the structural model of each row and replicate."""

        def one(effects: Any, covariates: Any, values: Any) -> Any:
            return function(build(effects, {name: x[0] for name, x in covariates.items()}), *values)

        across = jax.vmap(one, in_axes=(0, None, 0), axis_size=replicates)
        return jax.vmap(across, axis_size=rows)(effects, covariates, values)

    def constants(structure: Structure) -> Any:
        return structure.system(), {number: dosing.modifiers() for number, dosing in structure.dosing.items()}

    systems, modifiers = stored(each(constants, effects, block.covariates, len(block.subject)))
    changes = step_changes(block.steps, modifiers, features)
    steps = _Step(
        block.steps.fresh,
        block.steps.elapsed,
        block.steps.regime,
        changes.boluses,
        changes.rates,
        None if block.histories is None else block.steps.history,
    )
    samples = block.samples
    anchor = samples.step
    if block.clock is not None:
        order = order_steps(block.clock, changes.delay, jnp.asarray(steps.fresh))
        boluses, rates, history = order.arrange((steps.boluses, steps.rates, steps.history))
        regime = steps.regime
        if features.changing:
            regime = lookup(flatten(regime), order.governing(block.clock))
        steps = _Step(steps.fresh, order.elapsed, regime, boluses, rates, history)
        anchor = lookup(order.places(), anchor)

    earlier = None
    if block.histories is not None:
        earlier = stored(remains(lookup(systems, block.histories.regime), block.histories, modifiers, features))

    def give(system: System, state: State, boluses: Inputs, history: Any) -> State:
        state = system.add(state, boluses)
        if earlier is None:
            return state
        added = lookup(earlier, jnp.maximum(history, 0))
        return tuple(x + jnp.where(history < 0, 0.0, y) for x, y in zip(state, added, strict=True))

    def take_step(carry: tuple[State, Any], step: _Step) -> tuple[Any, Any]:
        system = lookup(systems, step.regime)
        state, flows = jax.tree.map(lambda x: jnp.where(step.fresh, 0.0, x), carry)
        state = give(system, system.advance(state, step.elapsed, _rates(flows)), step.boluses, step.history)
        flows = {number: _add_exactly(flow, step.rates[number]) for number, flow in flows.items()}
        return (state, flows), (state, _rates(flows))

    def empty(rows: int) -> State:
        return tuple(jnp.full((rows, replicates), amount, float) for amount in systems.empty())

    if features.chained:
        flows = {number: (jnp.zeros_like(rate[0]),) * 2 for number, rate in steps.rates.items()}
        _, visited = lax.scan(take_step, (empty(steps.fresh.shape[1]), flows), steps)
        state, rates = lookup(jax.tree.map(flatten, visited), anchor)
    else:
        given = stored(lookup(jax.tree.map(flatten, (steps.boluses, steps.history)), anchor))
        state, rates = give(systems, empty(len(anchor)), *given), {}
    observed = lookup(systems, samples.regime).observe(state, samples.elapsed, rates)
    inputs = lookup((effects, block.covariates), samples.regime)
    return each(lambda structure, x: structure.prediction(x), *inputs, len(observed), observed)


def _add_exactly(flow: tuple[Values, Values], change: Values) -> tuple[Values, Values]:
    """Knuth's two-sum, so that a fast infusion leaves no trace in a slow one that it overlapped."""
    total, error = flow
    result = total + change
    part = result - total
    return result, error + ((total - (result - part)) + (change - part))


def _rates(flows: dict[int, tuple[Values, Values]]) -> Inputs:
    return {number: total + error for number, (total, error) in flows.items()}
