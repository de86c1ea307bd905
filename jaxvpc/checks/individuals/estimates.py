"""Individual (empirical Bayes) estimates of the effects, as tables on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import float_dtype
from jaxvpc._numerics.either import Either
from jaxvpc._numerics.random import as_key
from jaxvpc.checks.individuals.draws import EffectDraws, draw_effects, find_mixture, mode_search
from jaxvpc.checks.individuals.host_only import require_host
from jaxvpc.checks.individuals.shrinkage import Shrinkage, effect_sds, shrinkage_of, variance_shrinkage_of
from jaxvpc.checks.result import Result
from jaxvpc.engine.planning import for_study
from jaxvpc.engine.prediction import Estimates, EtaLike, align_effects, evaluate
from jaxvpc.errors import listing, require_count
from jaxvpc.inference.mixture import Mixture
from jaxvpc.inference.modes import usual_starts
from jaxvpc.inference.posterior import posterior_for
from jaxvpc.inference.posterior_draws import MOST_DRAWS, PosteriorDraw
from jaxvpc.inference.posterior_modes import PosteriorModes
from jaxvpc.inference.status import PosteriorStatus
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.simulation.failures import require_finite
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.study.study import Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PRINTED_SUBJECTS = 10


@dataclass(frozen=True, repr=False, eq=False)
class EffectEstimates(Result, Estimates):
    """The result of ``estimate_effects``. It serves wherever ``eta`` is taken, and is matched by ID.

    Attributes:
        model: The model under which they were estimated, with an effect for each of the study's occasions.
        study: The study that they were estimated from.
        eta: Each effect's posterior modes by name, in the order of ``study.subjects``. NONMEM's ETA.
        covariance: The inverse of each subject's expected information (NONMEM's ETC), in the order of ``eta``.
        status: By ID: "converged", or what went wrong.
        ipred: The predictions at the modes.
        shrinkage: Of the effects and of the residuals.
    """

    model: Model
    study: Study
    eta: dict[str, Float[np.ndarray, " subject"]]
    covariance: Float[np.ndarray, "subject effect effect"]
    status: pd.Series
    ipred: Float[np.ndarray, " observation"]
    shrinkage: Shrinkage
    _mixtures: dict[np.dtype, Mixture] = field(default_factory=dict, init=False)
    """The modes that draws start from, by precision. Their search takes no key, so it is made only once."""

    @property
    def converged(self) -> bool:
        """Whether every subject's status is "converged"."""
        return bool((self.status == PosteriorStatus.CONVERGED.text).all())

    @property
    def variance_shrinkage(self) -> dict[str, float]:
        """For each effect, 1 − √(1 − mean posterior variance/ω): NONMEM's EBV shrinkage."""
        return variance_shrinkage_of(self.model, self.study, self.covariance)

    def by_id(self) -> tuple[pd.Index, dict[str, Float[np.ndarray, " subject"]]]:
        """The subjects' labels, and each effect's values in that order."""
        return self.study.subjects, self.eta

    def to_frame(self) -> pd.DataFrame:
        """The estimates as a table.

        Returns:
            One row for each subject: ID, each effect, its posterior SD, and the status.
        """
        errors = {f"{name}_sd": self.covariance[:, i, i] ** 0.5 for i, name in enumerate(self.eta)}
        return pd.DataFrame({"ID": self.study.subjects, **self.eta, **errors, "status": self.status.to_numpy()})

    def draws(self, key: Array, *, count: int) -> EffectDraws:
        """Independent draws from p(η | y), over all its modes. Each is the end of a Metropolis chain of its own.

        Args:
            key: One JAX key.
            count: How many draws to make.

        Returns:
            A dict of each effect's draws, shaped (replicate, subject). Its ``mixing`` says how well the chains mixed.

        Raises:
            SimulationError: If some subject's longest chains have not mixed.
        """
        require_host("draws", "posterior_draws(model, study, key=key, count=count)", key, count)
        count, key = require_count("count", count, MOST_DRAWS), as_key(key)
        if float_dtype() not in self._mixtures:
            self._mixtures[float_dtype()] = find_mixture(self.model, self.study)
        return draw_effects(self.model, self.study, self._mixtures[float_dtype()], key, count)

    def draw(self, key: Array) -> PosteriorDraw:
        """One draw from p(η | y). Under ``Conditional`` of it, unlike of the modes, p-values are valid.

        Args:
            key: One JAX key.

        Returns:
            A dict of each effect's value for each subject.
        """
        require_host("draw", "posterior_draws(model, study, key=key).draw()", key)
        return PosteriorDraw({name: values[0] for name, values in self.draws(key, count=1).items()})

    def plot(self, *, ax: "Axes | Sequence[Axes] | np.ndarray | None" = None) -> "Figure":
        """A histogram of each effect's estimates, under the model's distribution.

        Args:
            ax: One Axes for each effect. By default a new figure is made.

        Returns:
            The figure.
        """
        from jaxvpc.plots.estimates import plot_estimates

        title = [with_label("Individual estimates", self.model.label), str(self.shrinkage)]
        return plot_estimates(self.eta, effect_sds(self.model), title, ax)

    def problems(self) -> list[str]:
        """What went wrong, in words.

        Returns:
            A line for each status other than "converged", with its subjects.
        """
        return _problems(self.status)

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        table = self.to_frame()
        title = with_label("Individual estimates", self.model.label)
        converged = (self.status == PosteriorStatus.CONVERGED.text).sum()
        lines = [f"{title}: {converged:,} of {len(table):,} subjects converged", *self.problems(), str(self.shrinkage)]
        if len(table) > _PRINTED_SUBJECTS:
            lines.append(f"The first {_PRINTED_SUBJECTS}:")
        return lines, table.head(_PRINTED_SUBJECTS)


def estimate_effects(model: Model, study: Study) -> EffectEstimates:
    """Find each subject's posterior mode of the effects, given the model's parameters.

    The search runs from several starts, and keeps the highest mode. ``posterior_modes`` is the pure form.

    Args:
        model: A model with random effects.
        study: The observations. A censored record enters by its probability, and a subject with none gets zero.

    Returns:
        The modes, with their covariances, statuses, IPRED and shrinkage.
    """
    model = for_study(model, study)
    require_host("estimate_effects", "posterior_modes(model, study)", model, study)
    starts = usual_starts(len(model.effects.names))
    found = mode_search(posterior_for(model, study, starts.shape[1]))(starts)
    modes, covariance, ipred = (np.array(x, float) for x in found.at_mode)
    eta = dict(zip(model.effects.names, modes, strict=True))
    shrinkage = shrinkage_of(model, study, eta, _usable(study, found.iwres))
    return EffectEstimates(model, study, eta, covariance, _in_words(found.status, study.subjects), ipred, shrinkage)


class GivenEffects(NamedTuple):
    """The effects to condition on, what follows from them, and any problems in estimating them."""

    eta: dict[str, Float[Either, " subject"]]
    predicted: Predicted
    iwres: Float[np.ndarray, " observation"]
    shrinkage: Shrinkage
    problems: list[str]


def given_or_estimated(model: Model, study: Study, eta: EtaLike | None) -> GivenEffects:
    """The fit at ``eta``, or at the modes if that is None. Raises where IPRED is not finite."""
    model = for_study(model, study)
    if eta is None and model.effects.names:
        eta = estimate_effects(model, study)
    problems = []
    if isinstance(eta, EffectEstimates):
        problems = eta.problems()
    elif isinstance(eta, PosteriorModes):
        problems = _problems(_in_words(eta.status, pd.Index(eta.subjects)))
    aligned = align_effects({} if eta is None else eta, model, study)
    predicted = evaluate(model, study, aligned)
    require_finite(model, study, predicted.value, aligned, "IPRED")
    iwres = _usable(study, _standardise(predicted)(study.dv))
    return GivenEffects(aligned, predicted, iwres, shrinkage_of(model, study, aligned, iwres), problems)


def with_label(title: str, label: str | None) -> str:
    """The title, followed by the model's words on where its values came from."""
    return title if label is None else f"{title} ({label})"


def _in_words(status: Array, subjects: pd.Index) -> pd.Series:
    words = np.array([one.text for one in PosteriorStatus])
    return pd.Series(words[np.asarray(status)], subjects, name="status")


def _problems(status: pd.Series) -> list[str]:
    lines = []
    for one in PosteriorStatus:
        subjects = status.index[status == one.text]
        if one is not PosteriorStatus.CONVERGED and len(subjects):
            lines.append(f"Individual estimates, {one.text}: ID {listing(subjects)}")
    return lines


@compiled
def _standardise(y: Float[Array, " observation"], predicted: Predicted) -> Float[Array, " observation"]:
    return predicted.standardise(y)


def _usable(study: Study, residuals: Float[Array, " observation"]) -> Float[np.ndarray, " observation"]:
    """IWRES, which is NaN where a record is censored or has no residual error."""
    values = np.asarray(residuals, float)
    return np.where((np.asarray(study.censored) == 0) & np.isfinite(values), values, np.nan)
