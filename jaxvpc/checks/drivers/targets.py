"""One statistic under the population and the conditional target."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxvpc._numerics.ranks import extremeness, global_p_value
from jaxvpc.checks.drivers.check import check
from jaxvpc.checks.drivers.evidence import CheckLike
from jaxvpc.checks.individuals.estimates import given_or_estimated
from jaxvpc.checks.individuals.shrinkage import Shrinkage
from jaxvpc.checks.ranges import CheckResult, for_printing
from jaxvpc.checks.result import Result, number
from jaxvpc.engine.prediction import EtaLike
from jaxvpc.inference.posterior_draws import PosteriorDraw
from jaxvpc.simulation.replicates import Replicates, run_of
from jaxvpc.simulation.targets import Conditional, Population

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxvpc.plots.style import GivenAxes

HIGH_SHRINKAGE = 0.3


@dataclass(frozen=True, repr=False, eq=False)
class TargetComparison(Result):
    """What ``compare_targets`` returns."""

    population: CheckResult
    conditional: CheckResult
    shrinkage: Shrinkage
    reading: str
    """In words: where the mismatch, if there is one, is likely to lie."""
    notes: tuple[str, ...]

    @property
    def p_value(self) -> float | None:
        """That of the population target. For a statistic of residuals it re-estimates the effects in each replicate."""
        return self.population.p_value

    def to_frame(self) -> pd.DataFrame:
        """The two checks' tables, with a ``target`` column."""
        tables = {"population": self.population.to_frame(), "conditional": self.conditional.to_frame()}
        return pd.concat(tables, names=["target"]).reset_index(0).sort_index(kind="stable").reset_index(drop=True)

    def plot(self, *, ax: "GivenAxes" = None, xlabel: str | None = None) -> "Figure":
        """The two targets side by side, on shared limits.

        Args:
            ax: A pair of matplotlib Axes for each row of panels. By default, those of a new figure.
            xlabel: By default, the statistic's name.

        Returns:
            The figure.
        """
        from jaxvpc.plots.check import plot_checks

        settings = self.population.settings
        return plot_checks(
            self.population.cells,
            {f"Target: {one.settings.target}": (one.table, one.values) for one in (self.population, self.conditional)},
            level=settings.level,
            title=[f"{settings.statistic}; {settings.count:,} replicates", str(self.shrinkage)],
            label=str(settings.statistic) if xlabel is None else xlabel,
            whole=pd.api.types.is_integer_dtype(self.population.table["observed"]),
            ax=ax,
        )

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        settings = self.population.settings
        calibrated = "Calibrated p" if _of_residuals(self.population) else "Population p"
        lines = [
            f"{settings.statistic}; {settings.count:,} replicates under each target",
            f"lower to upper: the replicates' central {100 * settings.level:g}%",
            f"{calibrated} = {number(self.p_value or np.nan)}. {self.shrinkage}",
        ]
        return [*lines, *self.notes, self.reading], for_printing(self.to_frame())


def compare_targets(
    replicates: Replicates, statistic: CheckLike, *, eta: EtaLike | None = None, level: float | None = None
) -> TargetComparison:
    """Check a statistic under both targets, with the model, study, key and count of ``replicates``.

    Args:
        replicates: Of a model, under either target.
        statistic, level: As for ``check``. The check's result must be the usual table of ranges.
        eta: The conditional target's effects. By default those of conditional replicates, or ``estimate_effects``.

    Returns:
        Both results, and what their difference points toward.
    """
    source = run_of(replicates).simulated("Both targets")
    model, study = source.model, source.study
    if eta is None and isinstance(source.target, Conditional):
        eta = PosteriorDraw(source.target.eta) if source.target.drawn else source.target.eta
    aligned, _, _, shrinkage, problems = given_or_estimated(model, study, eta)
    population = check(replicates.with_target(Population()), statistic, level=level)
    if not isinstance(population, CheckResult):
        raise TypeError(f"compare_targets takes a statistic, or a check with a table of ranges; not {statistic}.")
    conditional = check(replicates.with_target(Conditional(aligned if eta is None else eta)), statistic, level=level)
    assert isinstance(conditional, CheckResult)
    reading = _reading(
        _differs(population),
        _differs(conditional),
        residuals=_of_residuals(population),
        shrunk=shrinkage.largest > HIGH_SHRINKAGE,
    )
    return TargetComparison(population, conditional, shrinkage, reading, (*population.notes, *problems))


def _of_residuals(result: CheckResult) -> bool:
    """Whether the effects are estimated afresh in each data set, under the population target."""
    return getattr(result.settings.statistic, "of", None) == "residual"


def _differs(result: CheckResult) -> bool:
    """For several values, judge them together: some would leave their ranges by chance."""
    if len(result.table) == 1:
        return bool(result.outside)
    shares = extremeness(np.vstack([result.observed, result.values]).astype(float), "two-sided")
    return bool(global_p_value(shares) < 1 - result.settings.level)


def _reading(population: bool, conditional: bool, *, residuals: bool, shrunk: bool) -> str:
    if not population and not conditional:
        return "This statistic shows no mismatch under either target. Another statistic may."
    if not population:
        cause = "Only the conditional target shows a mismatch. Fitted effects alone can cause that, through shrinkage."
    elif not conditional and not residuals:
        cause = (
            "Only the population target shows a mismatch. "
            "That points toward the distribution of the effects, or the covariates."
        )
    else:
        cause = "The mismatch remains with re-estimated effects. " if residuals else "Both targets show a mismatch. "
        cause += (
            "With this much shrinkage the data cannot separate the effects, the trajectories and the residual error."
            if shrunk
            else "That points toward the individual trajectories, or the residual model."
        )
    return f"{cause} This is a lead, not a unique diagnosis."
