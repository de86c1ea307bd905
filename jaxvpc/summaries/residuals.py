"""Standardised residuals of whole tiles, by one rule for the observed data and the replicates."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.either import Either
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.planning import plan_for
from jaxvpc.engine.prediction import evaluate
from jaxvpc.inference.modes import find_modes
from jaxvpc.inference.posterior import Posterior
from jaxvpc.inference.status import PosteriorStatus
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.simulation.sources import Simulated, padded
from jaxvpc.simulation.targets import Conditional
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
        if isinstance(target, Conditional):
            given = evaluate(model, study, target.eta)
        elif not model.effects.names:
            given = evaluate(model, study, None)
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
    posterior = as_float(Posterior(model, plan, subject, y.T, None if side is None else side.T))
    modes = find_modes(posterior, jnp.zeros((len(model.effects.names), plan.subjects, len(y))), jnp.ones(1, bool))
    failed = (modes.status == PosteriorStatus.NOT_CONVERGED.value) | (
        modes.status == PosteriorStatus.NO_FINITE_PREDICTION.value
    )
    return _usable(modes.fit.residual.T, side), failed.sum(axis=0)


_kernel = compiled(_standardise)


def _usable(residuals: Float[Array, "replicate observation"], side: TileSides) -> Tile:
    """NaN where a record is censored, or has no residual error."""
    usable = jnp.isfinite(residuals)
    return jnp.where(usable if side is None else usable & (side == 0), residuals, jnp.nan)
