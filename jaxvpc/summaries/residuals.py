"""Standardised residuals of whole tiles, by one rule for the observed data and the replicates."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.either import Either
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.planning import plan_for
from jaxvpc.engine.prediction import evaluate, predict_columns
from jaxvpc.inference.implicit import implicit_solution
from jaxvpc.inference.modes import Modes, find_modes
from jaxvpc.inference.posterior import Posterior
from jaxvpc.inference.status import PosteriorStatus
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.simulation.sources import Simulated, padded
from jaxvpc.simulation.targets import Conditional, Target
from jaxvpc.study.study import Study

Tile = Float[Either, "replicate observation"]
TileSides = Int[Either, "replicate observation"] | None
Standardised = tuple[Tile, Int[Either, " replicate"]]
"""IWRES, and the number of subjects in each data set whose search did not converge."""


class Residuals(eqx.Module):
    """The conditional target holds the effects fixed. The population target estimates them afresh in each data set."""

    model: Model
    design: Study
    """Without its observed values, so that one kernel serves all data sets of the design."""
    given: Predicted | None
    """The predictions at the effects that are held, if they are."""
    tile: int = eqx.field(static=True)

    @classmethod
    def of(cls, source: Simulated) -> Self:
        model, study, target, given = source.model, source.study, source.target, None
        if not _estimates_effects(model, target):
            given = evaluate(model, study, target.eta if isinstance(target, Conditional) else None)
        size = len(study.dv)
        design = Study(study.design, np.zeros(size), np.zeros(size, np.int8), study.values)
        return cls(as_float(model), design, given, source.size)

    def __call__(self, y: Tile, side: TileSides) -> Standardised:
        """From censored values. NumPy's fill a tile first, so that one kernel serves all calls."""
        if not isinstance(y, np.ndarray):
            return _standardise((y, side), *self._arguments(len(y)))
        residuals, unconverged = _kernel(*self._arguments(self.tile))(padded((y, side), self.tile))
        return np.asarray(residuals)[: len(y)], np.asarray(unconverged)[: len(y)]

    def _arguments(self, rows: int) -> tuple[Predicted | None, Model, Plan, Int[np.ndarray, " observation"]]:
        subject = self.design.design.subject.astype(np.int32)
        return self.given, self.model, plan_for(self.model, self.design, rows), subject


def _standardise(
    data: tuple[Tile, TileSides],
    given: Predicted | None,
    model: Model,
    plan: Plan,
    subject: Int[Either, " observation"],
) -> Standardised:
    y, side = data
    if given is not None:
        return _usable(given.map(lambda x: x[None]).standardise(y), side), jnp.zeros(len(y), int)
    modes = _search(as_float(_posterior(model, plan, subject, y, side)), len(y))
    failed = modes.status == PosteriorStatus.NOT_CONVERGED.value
    failed |= modes.status == PosteriorStatus.NO_FINITE_PREDICTION.value
    return _usable(modes.fit.residual.T, side), failed.sum(axis=0)


_kernel = compiled(_standardise)


def differentiable_residuals(
    simulator: Simulator, predicted: Predicted, subject: Int[np.ndarray, " observation"], y: Tile, side: TileSides
) -> Tile:
    """What ``Residuals`` gives for replicates drawn from ``predicted``, with derivatives through the modes."""
    model, plan = simulator.model, simulator.plan
    if _estimates_effects(model, simulator.target):
        posterior = _posterior(model, plan, subject, y, side)
        u = _search(posterior.constant(), len(y)).u
        eta = posterior.effects(implicit_solution(posterior.without_impossible(u), u))
        predicted = predict_columns(model, plan, eta).map(lambda x: x.T)
    # The other records get harmless values first, or their NaN would reach every derivative.
    usable = _has_residual(lax.stop_gradient(predicted).standardise(lax.stop_gradient(y)), side)
    safe, level = predicted.restricted_to(usable, y)
    return jnp.where(usable, safe.standardise(level), jnp.nan)


def _estimates_effects(model: Model, target: Target) -> bool:
    """Whether residuals are taken at each data set's own posterior modes, rather than at effects that are known."""
    return bool(model.effects.names) and not isinstance(target, Conditional)


def _posterior(model: Model, plan: Plan, subject: Int[Either, " observation"], y: Tile, side: TileSides) -> Posterior:
    return Posterior(model, plan, subject, y.T, None if side is None else side.T)


def _search(posterior: Posterior, datasets: int) -> Modes:
    """Every search starts from effects of zero, so that a replicate's true effects give it no advantage."""
    start = jnp.zeros((len(posterior.model.effects.names), posterior.plan.subjects, datasets))
    return find_modes(posterior, start, jnp.ones(1, bool))


def _has_residual(residuals: Tile, side: TileSides) -> Bool[Array, "replicate observation"]:
    """A record has none if it is censored, or has no residual error."""
    finite = jnp.isfinite(residuals)
    return finite if side is None else finite & (side == 0)


def _usable(residuals: Tile, side: TileSides) -> Tile:
    return jnp.where(_has_residual(residuals, side), residuals, jnp.nan)
