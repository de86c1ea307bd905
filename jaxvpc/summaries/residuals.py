"""Standardised residuals of whole tiles, by one rule for the observed data and the replicates."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxvpc._numerics.arrays import as_float
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.planning import plan_for
from jaxvpc.engine.prediction import evaluate
from jaxvpc.inference.modes import STATUS, find_modes
from jaxvpc.inference.posterior import Posterior
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.simulation.sources import Simulated
from jaxvpc.simulation.targets import Conditional

Tile = Float[Array, "replicate observation"]
Outcome = tuple[Tile, Int[Array, " replicate"]]


@compiled
def _at_given(data: tuple[Tile, Any], predicted: Predicted) -> Outcome:
    y, side = data
    return _usable(predicted.map(lambda x: x[None]).standardise(y), side), jnp.zeros(len(y), int)


@compiled
def _at_modes(data: tuple[Tile, Any], model: Model, plan: Plan, subject: Int[Array, " observation"]) -> Outcome:
    y, side = data
    posterior = as_float(Posterior(model, plan, subject, y.T, None if side is None else side.T))
    modes = find_modes(posterior, jnp.zeros((len(model.effects.names), plan.subjects, len(y))), jnp.ones(1, bool))
    unsettled = (modes.status == STATUS.index("not converged")) | (modes.status == STATUS.index("no finite prediction"))
    return _usable(modes.fit.residual.T, side), unsettled.sum(axis=0)


def _usable(residuals: Tile, side: Any) -> Tile:
    usable = jnp.isfinite(residuals)
    return jnp.where(usable if side is None else usable & (side == 0), residuals, jnp.nan)


def residual_rule(source: Simulated) -> Callable[[tuple[Any, Any]], Outcome]:
    """From censored values to IWRES, and the number of subjects in each data set whose search did not settle.

    The conditional target holds the effects fixed. The population target estimates them afresh in each data set.
    """
    model, study, target = source.model, source.study, source.target
    if isinstance(target, Conditional) or not model.effects.names:
        return _at_given(evaluate(model, study, getattr(target, "eta", None)))
    return _at_modes(model, plan_for(model, study, source.size), study.design.subject.astype(np.int32))
