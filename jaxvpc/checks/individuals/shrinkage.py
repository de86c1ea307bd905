"""How far individual estimates and their residuals fall short of the spread that the model states."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.either import Either
from jaxvpc.model.effects import Effects
from jaxvpc.model.model import Model
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.study.endpoints import label_index
from jaxvpc.study.study import Study


@dataclass(frozen=True)
class Shrinkage:
    """Shrinkage as fractions, on the scale of standard deviations, over the subjects with observations.

    Attributes:
        eta: For each effect, 1 − SD(η)/√ω, with n − 1 in the SD. NaN where ω is 0.
        epsilon: 1 − √mean(IWRES²), over uncensored records.
    """

    eta: dict[str, float]
    epsilon: float

    @property
    def largest(self) -> float:
        """The largest of them all, and at least 0."""
        return float(np.nanmax([0, self.epsilon, *self.eta.values()]))

    def __str__(self) -> str:
        parts = [*((f"η {name}", value) for name, value in self.eta.items()), ("ε", self.epsilon)]
        return "Shrinkage: " + ", ".join(f"{name} {value:.0%}" for name, value in parts if not np.isnan(value))


def shrinkage_of(
    model: Model, study: Study, eta: Mapping[str, Float[Either, " subject"]], iwres: Float[np.ndarray, " observation"]
) -> Shrinkage:
    """The shrinkage of these effects and residuals. A NaN among either is left out."""
    informed = _informed(model, study)
    spread = {name: pd.Series(np.asarray(values)[informed[name]]).std() for name, values in eta.items()}
    return Shrinkage(
        {name: float(1 - spread[name] / sd) if sd else np.nan for name, sd in effect_sds(model).items()},
        float(1 - pd.Series(iwres**2).mean() ** 0.5),
    )


def variance_shrinkage_of(
    model: Model, study: Study, covariance: Float[np.ndarray, "subject effect effect"]
) -> dict[str, float]:
    """For each effect, 1 − √(1 − mean posterior variance/ω)."""
    informed, shrinkage = _informed(model, study), {}
    for i, (name, sd) in enumerate(effect_sds(model).items()):
        variance = pd.Series(covariance[informed[name], i, i]).mean()
        shrinkage[name] = float(1 - max(1 - variance / sd**2, 0) ** 0.5) if sd else np.nan
    return shrinkage


def effect_sds(model: Model) -> dict[str, float]:
    """√ω for each effect."""
    factor = np.asarray(_factor(model.effects)(None), float)
    return dict(zip(model.effects.names, np.linalg.norm(factor, axis=1).tolist(), strict=True))


@compiled
def _factor(_: None, effects: Effects) -> Float[Array, "effect effect"]:
    return as_float(effects).factor


def _informed(model: Model, study: Study) -> dict[str, Int[np.ndarray, " _informed"]]:
    """For each effect, the subjects with observations; on its occasion, if it has one."""
    design = study.design
    subjects = dict.fromkeys(model.effects.names, np.unique(design.subject))
    for level in model.effects.occasions:
        place = label_index(design.observations, level.column, level.labels, "occasions")
        for index, (_, names) in enumerate(level.parts):
            subjects |= dict.fromkeys(names.values(), np.unique(design.subject[place == index]))
    return subjects
