"""Whether a summary of a model's replicates can be differentiated through the draws."""

import enum

import jax
from jaxtyping import Array, Key

from jaxvpc._numerics.arrays import as_float
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.summaries.derivatives.form import Differentiable
from jaxvpc.summaries.derivatives.jumps import all_thresholds, effect_thresholds, is_discrete
from jaxvpc.summaries.derivatives.singular import draws_effects
from jaxvpc.summaries.derivatives.thresholds import Kind, Threshold


class Roughness(enum.Enum):
    """Of a summary as a function of the draws."""

    SMOOTH = enum.auto()
    KINKS = enum.auto()
    """Differentiating through the draws is right once, but not twice."""
    JUMPS = enum.auto()


def roughness(form: Differentiable | None, simulator: Simulator, key: Key[Array, ""]) -> Roughness:
    """That of the model and the summary together. Only their code is read: nothing is solved."""
    if form is not None and form.may_hide_jumps:
        return Roughness.JUMPS
    simulator = as_float(simulator)
    model, plan, drawn = simulator.model, simulator.plan, draws_effects(simulator)
    # Weighting by the likelihood is right for any function of discrete outcomes.
    form = None if is_discrete(model, plan) else form

    def thresholds() -> list[Threshold]:
        found = all_thresholds(model, plan, drawn)
        if drawn:
            found += effect_thresholds(model.effects, key)
        if form is not None:
            found += form.thresholds(simulator, None)
        return found

    kinds = {threshold.kind for threshold in jax.eval_shape(thresholds)}
    if kinds - {Kind.KINK}:
        return Roughness.JUMPS
    # A prediction bends where a dose that the model moves in time passes its sample.
    bends = kinds or plan.blocks.clock is not None or (form is not None and form.has_kinks)
    return Roughness.KINKS if bends else Roughness.SMOOTH
