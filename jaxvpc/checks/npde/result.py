"""The results of npde: arrays from ``describe``, and tables and plots from ``npde``."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, UInt

from jaxvpc._numerics.either import Either, EitherScalar
from jaxvpc.checks.npde.options import NPDEPlan, NPDESettings
from jaxvpc.checks.npde.records import with_columns
from jaxvpc.checks.result import Result, number
from jaxvpc.errors import listing
from jaxvpc.simulation.run import Run
from jaxvpc.summaries.normality import classic_tests

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxvpc.plots.style import GivenAxes

_SINGULAR = (
    "singular covariance: a record does not vary between replicates, or follows from the others. "
    "Leave such records out with where="
)


class ScoreRanges(NamedTuple):
    """Statistics of the observed data's normal scores, each with the replicates' central range."""

    observed: Float[Either, " statistic"]
    lower: Float[Either, " statistic"]
    upper: Float[Either, " statistic"]
    p_value: Float[Either, " statistic"]


class NPDEValues(NamedTuple):
    """What ``describe`` gives for ``NPDECheck``. The arrays follow the rows of the tables of ``NPDE``."""

    completed: Float[Either, " chosen"]
    """DV, with censored values replaced and discrete ones spread."""
    mean: Float[Either, " chosen"]
    """Of the replicates."""
    pd: Float[Either, " chosen"]
    npd: Float[Either, " chosen"]
    npde: Float[Either, " chosen"]
    """NaN for a subject whose covariance is singular."""
    p_value: EitherScalar | float
    p_value_by_time: EitherScalar
    p_value_by_covariate: EitherScalar
    """NaN if there is no covariate."""
    tests: ScoreRanges
    """The mean, variance and non-normality of each endpoint, each with its own p-value."""
    by_time: ScoreRanges
    """The mean and SD in each bin, with p-values that allow for all bins."""
    by_covariate: Float[Either, " covariate"]
    """Each covariate's p-value, which allows for all covariates."""
    by_covariate_unadjusted: Float[Either, " covariate"]


@dataclass(frozen=True, repr=False, eq=False)
class NPDE(Result):
    """What ``npde`` returns. A p-value is None where there is no test, as under effects fitted to the data."""

    settings: NPDESettings
    records: pd.DataFrame
    """The table of ``to_frame``."""
    p_value: float | None
    """Of the scores' mean, variance and normality together."""
    tests: pd.DataFrame
    """Those three, each with its replicates' range and its own p-value."""
    p_value_by_time: float | None
    by_time: pd.DataFrame
    """The scores' mean and SD in each bin, with p-values that allow for all bins."""
    p_value_by_covariate: float | None
    by_covariate: pd.DataFrame
    """Each covariate's p-value by itself (``unadjusted``), and allowing for the others."""
    failures: pd.DataFrame
    """The subjects that have no npde, and why."""
    tested: int
    """The number of replicates in the tests and the bands."""
    _plan: NPDEPlan
    _ranks: UInt[np.ndarray, "observation dataset"]

    def to_frame(self) -> pd.DataFrame:
        """The values of the chosen observations.

        Returns:
            A row for each, with ``completed``, ``mean``, ``pd``, ``npd`` and ``npde``.
        """
        return self.records.copy()

    def classic(self) -> pd.DataFrame:
        """The npde package's moments and tests. They reject a true model too often.

        Returns:
            For each endpoint, a row for the npde and one for the npd.
        """
        keys = list(self._plan.endpoints.table)
        rows = [
            dict(zip(keys, label, strict=False)) | {"of": name} | classic_tests(records[name].dropna().to_numpy())
            for label, records in self.records.groupby(keys or [np.zeros(len(self.records))], observed=True)
            for name in ("npde", "npd")
            if records[name].count() > 2
        ]
        return pd.DataFrame(rows)

    def plot(self, *, ax: "GivenAxes" = None, endpoint: Hashable = None, xlabel: str | None = None) -> "Figure":
        """A Q–Q plot, a histogram, and the npde against x and against the predicted mean, each with simulated bands.

        Args:
            ax: Four matplotlib Axes. By default, those of a new figure.
            endpoint: The one to draw, if there are several.
            xlabel: By default, the name of the column ``x``.

        Returns:
            The figure.
        """
        from jaxvpc.checks.npde.bands import bands
        from jaxvpc.checks.npde.ranking import is_ranked
        from jaxvpc.plots.npde import plot_npde

        settings, endpoints = self.settings, self._plan.endpoints
        shown, heading = np.asarray(is_ranked(self._ranks)), self._title()
        if len(endpoints.table) > 1:
            labels = endpoints.table.iloc[:, 0]
            if not (labels == endpoint).any():
                raise ValueError(f"Choose one {labels.name} with endpoint=: {listing(labels)}.")
            shown &= (labels == endpoint).to_numpy()[endpoints.index]
            heading += f"; {labels.name} {endpoint}"
        if not shown.any():
            raise ValueError("No subject has npde to plot.")
        records = self.records.reindex(range(len(shown)))
        tables = bands(self._ranks, shown, self._plan.bins, records["mean"].to_numpy(), settings.level)
        title = [heading, f"Target: {settings.target}"]
        return plot_npde(tables, records[shown], settings.x, settings.level, title, ax, xlabel)

    def _title(self) -> str:
        verdict = "" if self.p_value is None else f"; p = {number(self.p_value)}"
        return f"npde, {self.settings.count:,} replicates{verdict}"

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        settings, lines = self.settings, [self._title(), f"Target: {self.settings.target}"]
        if self.p_value_by_time is not None:
            lines.append(f"By {settings.x}: p = {number(self.p_value_by_time)}")
        if self.p_value_by_covariate is not None:
            lines.append(f"By {listing(settings.covariates)}: p = {number(self.p_value_by_covariate)}")
        if self.tested < settings.count:
            lines.append(f"The tests use the first {self.tested:,} replicates")
        if len(self.failures):
            lines.append(f"No npde for ID {listing(self.failures['ID'].unique())}: {_SINGULAR}.")
        return [*lines, f"lower to upper: the replicates' central {100 * settings.level:g}%"], self.tests


def tabulate(
    settings: NPDESettings, run: Run, plan: NPDEPlan, values: NPDEValues, ranks: UInt[np.ndarray, "observation dataset"]
) -> NPDE:
    """Label the arrays."""
    observations, endpoints = run.study.observations, plan.endpoints.table
    names = dict.fromkeys(["ID", *endpoints, "TIME", "DV", *observations.columns.intersection(["CENS"])])
    own = {name: getattr(values, name) for name in ("completed", "mean", "pd", "npd", "npde")}
    records = with_columns(observations[list(names)], plan.chosen, {settings.x: plan.x[plan.chosen], **own})
    records.index = observations.index[plan.chosen]
    singular = records.loc[records["npde"].isna() & records["npd"].notna(), ["ID", *endpoints]]
    by_covariate = pd.DataFrame(
        {"covariate": settings.covariates, "unadjusted": values.by_covariate_unadjusted, "p_value": values.by_covariate}
    )
    return NPDE(
        settings=settings,
        records=records,
        p_value=_number_or_none(values.p_value),
        tests=_range_table(endpoints, ("mean", "variance", "non-normality"), values.tests),
        p_value_by_time=_number_or_none(values.p_value_by_time),
        by_time=_range_table(plan.bins.table, ("mean", "sd"), values.by_time),
        p_value_by_covariate=_number_or_none(values.p_value_by_covariate),
        by_covariate=by_covariate.head(0) if run.source.fitted else by_covariate,
        failures=singular.drop_duplicates().reset_index(drop=True).assign(reason=_SINGULAR),
        tested=ranks.shape[1] - 1,
        _plan=plan,
        _ranks=ranks,
    )


def _number_or_none(p_value: EitherScalar | float) -> float | None:
    return None if np.isnan(float(p_value)) else float(p_value)


def _range_table(groups: pd.DataFrame, statistics: Sequence[str], ranges: ScoreRanges) -> pd.DataFrame:
    """A row for each statistic of each group."""
    rows = np.repeat(np.arange(len(groups)), len(statistics))
    return with_columns(groups, rows, {"statistic": list(statistics) * len(groups), **ranges._asdict()})
