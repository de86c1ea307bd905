"""Individual (empirical Bayes) estimates of the effects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from jaxvpc._numerics.arrays import as_float, is_concrete
from jaxvpc._numerics.random import as_key
from jaxvpc.checks.individuals.posterior_draws import PosteriorDraws, draw_effects
from jaxvpc.checks.result import Result
from jaxvpc.engine.planning import for_study
from jaxvpc.engine.prediction import Estimates, align_effects, evaluate
from jaxvpc.errors import ModelError, listing, require_count
from jaxvpc.inference.modes import STATUS, Ends, Modes, search_from, usual_starts
from jaxvpc.inference.posterior import Posterior, posterior_for
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.simulation.failures import require_finite
from jaxvpc.simulation.run import MAX_COUNT
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.simulation.targets import PosteriorDraw
from jaxvpc.study.endpoints import label_index
from jaxvpc.study.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Shrinkage:
    """Fractions, on the scale of standard deviations, over the subjects with observations."""

    eta: dict[str, float]
    """1 − SD(η)/√ω, with n − 1 in the SD."""
    epsilon: float
    """1 − √mean(IWRES²), over uncensored records."""

    @property
    def largest(self) -> float:
        return float(np.nanmax([0, self.epsilon, *self.eta.values()]))

    def __str__(self) -> str:
        parts = [*((f"η {name}", value) for name, value in self.eta.items()), ("ε", self.epsilon)]
        return "Shrinkage: " + ", ".join(f"{name} {value:.0%}" for name, value in parts if not np.isnan(value))


def labelled(title: str, label: str | None) -> str:
    """With the model's words on where its values came from."""
    return title if label is None else f"{title} ({label})"


def shrinkage_of(model: Model, study: Study, eta: Any, iwres: Float[np.ndarray, " observation"]) -> Shrinkage:
    informed = _informed(model, study)
    spread = {name: pd.Series(np.asarray(values)[informed[name]]).std() for name, values in eta.items()}
    return Shrinkage(
        {name: float(1 - spread[name] / sd) if sd else np.nan for name, sd in _deviations(model).items()},
        float(1 - pd.Series(iwres**2).mean() ** 0.5),
    )


def _informed(model: Model, study: Study) -> dict[str, Int[np.ndarray, " informed"]]:
    """For each effect, the subjects with observations; on its occasion, if it has one."""
    design = study.design
    subjects = dict.fromkeys(model.effects.names, np.unique(design.subject))
    for level in model.effects.occasions:
        place = label_index(design.observations, level.column, level.labels, "occasions")
        for index, (_, names) in enumerate(level.parts):
            subjects |= dict.fromkeys(names.values(), np.unique(design.subject[place == index]))
    return subjects


def _deviations(model: Model) -> dict[str, float]:
    factor = np.asarray(_factor(model.effects)(None), float)
    return dict(zip(model.effects.names, np.linalg.norm(factor, axis=1).tolist(), strict=True))


@compiled
def _factor(_: None, effects: Any) -> Array:
    return as_float(effects).factor


@compiled
def _standardise(y: Array, predicted: Predicted) -> Array:
    return predicted.standardise(y)


def _usable(study: Study, residuals: Any) -> Float[np.ndarray, " observation"]:
    """IWRES is NaN where a record is censored or has no residual error."""
    residuals = np.asarray(residuals, float)
    return np.where((np.asarray(study.censored) == 0) & np.isfinite(residuals), residuals, np.nan)


class GivenEffects(NamedTuple):
    """The effects to condition on, what follows from them, and any problems in estimating them."""

    eta: dict[str, Any]
    predicted: Predicted
    iwres: Float[np.ndarray, " observation"]
    shrinkage: Shrinkage
    problems: list[str]


@dataclass(frozen=True, repr=False, eq=False)
class EffectEstimates(Result, Estimates):
    model: Model
    study: Study
    eta: dict[str, Float[np.ndarray, " subject"]]
    """The posterior modes, in the order of ``study.subjects``."""
    covariance: Float[np.ndarray, "subject effect effect"]
    """The inverse of each subject's expected information (NONMEM's ETC), in the order of ``eta``."""
    status: pd.Series
    """By ID: "converged", or what went wrong."""
    ipred: Float[np.ndarray, " observation"]
    shrinkage: Shrinkage

    @property
    def converged(self) -> bool:
        return bool((self.status == STATUS[0]).all())

    @property
    def variance_shrinkage(self) -> dict[str, float]:
        """1 − √(1 − mean posterior variance/ω): NONMEM's EBV shrinkage."""
        informed = _informed(self.model, self.study).values()
        variances = [pd.Series(self.covariance[subjects, i, i]).mean() for i, subjects in enumerate(informed)]
        return {
            name: float(1 - max(1 - variance / sd**2, 0) ** 0.5) if sd else np.nan
            for (name, sd), variance in zip(_deviations(self.model).items(), variances, strict=True)
        }

    def by_id(self) -> tuple[pd.Index, dict[str, Float[np.ndarray, " subject"]]]:
        """The subjects' labels, and each effect's values in that order."""
        return self.study.subjects, self.eta

    def to_frame(self) -> pd.DataFrame:
        """One row for each subject: ID, each effect, its posterior SD, and the status."""
        errors = {f"{name}_sd": self.covariance[:, i, i] ** 0.5 for i, name in enumerate(self.eta)}
        return pd.DataFrame({"ID": self.study.subjects, **self.eta, **errors, "status": self.status.to_numpy()})

    def draws(self, key: Array, *, count: int) -> PosteriorDraws:
        """Independent draws from p(η | y), over all its modes: a dict of arrays shaped (replicate, subject).

        Each is the end of a Metropolis chain of its own. The result's ``mixing`` says how well those mixed.
        """
        count, key = require_count("count", count, MAX_COUNT), as_key(key)
        kernel = _search(self.model, self.study)
        return draw_effects(self.model, self.study, lambda starts: kernel(starts)[1], key, count)

    def draw(self, key: Array) -> PosteriorDraw:
        """One draw from p(η | y). Under ``Conditional`` of it, unlike of the modes, p-values are valid."""
        return PosteriorDraw({name: values[0] for name, values in self.draws(key, count=1).items()})

    def plot(self, *, ax: Any = None) -> "Figure":
        """A histogram of each effect's estimates, under the model's distribution. ``ax`` takes one Axes for each."""
        from jaxvpc.plots.estimates import plot_estimates

        return plot_estimates(
            self.eta,
            _deviations(self.model),
            [labelled("Individual estimates", self.model.label), str(self.shrinkage)],
            ax,
        )

    def problems(self) -> list[str]:
        """A line for each status other than converged, with its subjects."""
        statuses = (status for status in STATUS[1:] if (self.status == status).any())
        return [
            f"Individual estimates, {status}: ID {listing(self.status.index[self.status == status])}"
            for status in statuses
        ]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        table = self.to_frame()
        title = labelled("Individual estimates", self.model.label)
        lines = [f"{title}: {(self.status == STATUS[0]).sum():,} of {len(table):,} subjects converged"]
        lines += [*self.problems(), str(self.shrinkage), *["The first 10:"] * (len(table) > 10)]
        return lines, table.head(10)


def observed_posterior(model: Model, study: Study, columns: int) -> Posterior:
    model = for_study(model, study)
    if not is_concrete((model, study)):
        raise TypeError("Individual estimates are made on the host, and cannot be called under jit, vmap or grad.")
    if not model.effects.names:
        raise ModelError("The model has no random effects to estimate.")
    return posterior_for(model, study, columns)


@compiled
def mode_search(starts: Array, posterior: Posterior) -> tuple[Modes, Ends]:
    return search_from(as_float(posterior), starts)


def _search(model: Model, study: Study) -> Callable[[np.ndarray], tuple[Modes, Ends]]:
    """From as many starts as ``usual_starts`` has. One compiled program serves the estimates and the draws."""
    return mode_search(observed_posterior(model, study, usual_starts(len(model.effects.names)).shape[1]))


def estimate_effects(model: Model, study: Study) -> EffectEstimates:
    """Find each subject's posterior mode of the effects, given the model's parameters.

    A censored record enters by its probability, and a subject with no observations gets zero. The search runs from
    several starts, and keeps the highest mode.
    """
    model = for_study(model, study)
    size = len(model.effects.names)
    modes, _ = _search(model, study)(usual_starts(size))
    u, information, ipred, iwres = (
        np.asarray(x, float)[..., 0] for x in (modes.u, modes.local.information, *modes.fit)
    )
    status = np.asarray(modes.status)[:, 0]
    factor = np.asarray(_factor(model.effects)(None), float)
    failed = status == STATUS.index("no finite prediction")
    eta = dict(zip(model.effects.names, np.where(failed, np.nan, factor @ u), strict=True))
    inverse = np.linalg.inv(np.where(failed[:, None, None], np.eye(size), np.moveaxis(information, -1, 0)))
    return EffectEstimates(
        model,
        study,
        eta,
        np.where(failed[:, None, None], np.nan, factor @ inverse @ factor.T),
        pd.Series(np.array(STATUS)[status], study.subjects, name="status"),
        ipred,
        shrinkage_of(model, study, eta, _usable(study, iwres)),
    )


def given_or_estimated(model: Model, study: Study, eta: Any) -> GivenEffects:
    model = for_study(model, study)
    if eta is None and model.effects.names:
        eta = estimate_effects(model, study)
    problems = eta.problems() if isinstance(eta, EffectEstimates) else []
    aligned = align_effects({} if eta is None else eta, model, study)
    predicted = evaluate(model, study, aligned)
    require_finite(model, study, predicted.value, aligned, "IPRED")
    iwres = _usable(study, _standardise(predicted)(study.dv))
    return GivenEffects(aligned, predicted, iwres, shrinkage_of(model, study, aligned, iwres), problems)
