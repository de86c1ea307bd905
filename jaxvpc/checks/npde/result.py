"""Normalised prediction distribution errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc._numerics.capacity import cores
from jaxvpc._numerics.quantiles import column_quantiles
from jaxvpc.checks.individuals.estimates import given_or_estimated
from jaxvpc.checks.npde.pool import Completion, Rows, pool_size, seed_of
from jaxvpc.checks.npde.tests import PooledTest, Verdict, contrasts
from jaxvpc.checks.npde.values import Passes, discrepancies, make_chunks
from jaxvpc.checks.result import Result, number, require_level
from jaxvpc.errors import listing, require_choice
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.binning import bin_observations, split
from jaxvpc.grouping.selection import as_names, select
from jaxvpc.simulation.replicates import Replicates, run_of
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.sources import Simulated
from jaxvpc.study.study import Study, censor
from jaxvpc.summaries.normality import classic_tests
from jaxvpc.summaries.whitening import Decorrelation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Censoring = Literal["cdf", "omit", "loq", "ipred", "ppred"]
CLASSIC = "classic tests"
_SINGULAR = (
    "singular covariance: a record does not vary between replicates, or follows from the others. "
    "Leave such records out with where="
)


@dataclass(frozen=True)
class NPDESettings:
    """The arguments of ``npde``, and what the replicates were."""

    x: str
    bins: Any
    covariates: tuple[str, ...]
    where: Any
    decorrelation: Decorrelation
    censoring: Censoring
    level: float
    key: Any
    count: int
    target: str


@dataclass(frozen=True, repr=False, eq=False)
class NPDE(Result):
    settings: NPDESettings
    records: pd.DataFrame
    p_value: float | None
    """Of the scores' mean, variance and normality together."""
    tests: pd.DataFrame
    """Those three, each with its replicates' range and its own p-value."""
    p_value_by_time: float | None
    by_time: pd.DataFrame
    """The scores' mean and SD in each bin, with p-values that allow for all bins."""
    p_value_by_covariate: float | None
    by_covariate: pd.DataFrame
    failures: pd.DataFrame
    """The subjects that have no npde, and why."""
    tested: int
    """The number of replicates in the tests and the bands."""
    _pooled: tuple[PooledTest, Verdict]

    def to_frame(self) -> pd.DataFrame:
        """One row for each chosen observation."""
        return self.records.copy()

    def classic(self) -> pd.DataFrame:
        """The npde package's moments and tests, for npde and npd. They reject a true model too often."""
        keys = list(self._pooled[0].endpoints.table)
        rows = [
            dict(zip(keys, label, strict=False)) | {"of": name} | classic_tests(records[name].dropna().to_numpy())
            for label, records in self.records.groupby(keys or [np.zeros(len(self.records))], observed=True)
            for name in ("npde", "npd")
            if records[name].count() > 2
        ]
        return pd.DataFrame(rows)

    def plot(self, *, ax: Any = None, endpoint: Any = None, xlabel: str | None = None) -> "Figure":
        """A Q–Q plot, a histogram, and the npde against x and against the predicted mean, each with simulated bands.

        ``ax`` takes four Axes. With several endpoints, choose one with ``endpoint``.
        """
        from jaxvpc.checks.npde.bands import bands
        from jaxvpc.plots.npde import plot_npde

        test, verdict = self._pooled
        chosen, labels = verdict.used, test.endpoints.table.iloc[:, 0] if len(test.endpoints.table) > 1 else None
        if labels is not None:
            if not (labels == endpoint).any():
                raise ValueError(f"Choose one {labels.name} with endpoint=: {listing(labels)}.")
            chosen = chosen & (labels == endpoint).to_numpy()[test.endpoints.index]
        if not chosen.any():
            raise ValueError("No subject has npde to plot.")
        records = self.records.reindex(range(len(chosen)))
        tables = bands(verdict.ranks, chosen, test.bins, records["mean"].to_numpy(), self.settings.level)
        name = self._title() + ("" if labels is None else f"; {labels.name} {endpoint}")
        title = [name, f"Target: {self.settings.target}"]
        return plot_npde(tables, records[chosen], self.settings.x, self.settings.level, title, ax, xlabel)

    def _title(self) -> str:
        verdict = "" if self.p_value is None else f"; p = {number(self.p_value)}"
        return f"npde, {self.settings.count:,} replicates{verdict}"

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        settings, lines = self.settings, [self._title(), f"Target: {self.settings.target}"]
        for name, p in ((settings.x, self.p_value_by_time), (listing(settings.covariates), self.p_value_by_covariate)):
            lines += [] if p is None else [f"By {name}: p = {number(p)}"]
        if self.tested < settings.count:
            lines.append(f"The tests use the first {self.tested:,} replicates")
        if len(self.failures):
            lines.append(f"No npde for ID {listing(self.failures['ID'].unique())}: {_SINGULAR}.")
        return [*lines, f"lower to upper: the replicates' central {100 * settings.level:g}%"], self.tests


class _Plan:
    def __init__(self, replicates: Run, **options: Any) -> None:
        columns, design = replicates.columns, replicates.study.design
        options["covariates"] = as_names(options["covariates"], ())
        self.settings = settings = NPDESettings(**options, count=replicates.count, target=replicates.source.label)
        require_choice("decorrelation", settings.decorrelation, get_args(Decorrelation))
        require_choice("censoring", settings.censoring, get_args(Censoring))
        require_level(settings.level)
        table = design.observations
        self.chosen = select(columns, settings.where)
        endpoints = split(table, columns.apart(()), "for the endpoints")
        self.profile: Int[np.ndarray, " observation"] = design.subject * len(endpoints.table) + endpoints.index
        longest = int(np.bincount(self.profile[self.chosen]).max())
        if replicates.count <= longest:
            raise ValueError(
                f"A subject has {longest} samples, and their covariance needs at least {longest + 1} replicates. "
                f"There are {replicates.count}; about 1,000 are usual."
            )
        self.x = table.complete(settings.x, "for the bins", rows=self.chosen)
        for name in settings.covariates:
            columns.require_design(name)
        covariates = [contrasts(table.require_filled(name, "for its test")) for name in settings.covariates]
        self.raw = np.asarray(replicates.first(pool_size(replicates, 2 * longest)).values(), float)
        seed = seed_of(settings.key)
        self.complete = Completion(replicates, self.raw, seed)
        self.pool = np.ascontiguousarray(self.complete(self.raw, 0).T)
        bins = bin_observations(table, self.x, endpoints, self.chosen, settings.bins)
        chunks = make_chunks(self.profile, self.chosen, len(self.raw))
        self.test = PooledTest(chunks, settings.decorrelation, endpoints, bins, covariates, seed, settings.level)
        self.replicates = replicates

    def completed(self, study: Study, *, impute: bool = True) -> Float[np.ndarray, " observation"]:
        return self.complete(np.array(study.dv, float)[None], -1, np.asarray(study.censored)[None], impute=impute)[0]

    def values(self, study: Study, threads: int) -> pd.DataFrame:
        method, censored = self.settings.censoring, np.asarray(study.censored) != 0
        impute, chunks, pool = method == "cdf", self.test.chunks, self.pool
        y = self.completed(study, impute=impute)
        if not impute and self.complete.limits is not None:
            pool = np.ascontiguousarray(self.complete(self.raw, 0, impute=False).T)
        if method == "omit":
            chunks = make_chunks(self.profile, self.chosen & ~censored, len(self.raw))
        elif method in ("ipred", "ppred") and censored.any():
            y = np.where(censored, np.nan if method == "ppred" else self._ipred(study, censored), y)
        passes = Passes(self.replicates, pool, lambda y, first: self.complete(y, first, impute=impute), threads)
        return discrepancies(passes, chunks, y, self.settings.decorrelation)

    def _ipred(self, study: Study, censored: Bool[np.ndarray, " observation"]) -> np.ndarray:
        source = self.replicates.source
        if isinstance(source, Simulated) and "IPRED" not in study.design.columns:
            return np.asarray(given_or_estimated(source.model, study, None).predicted.value, float)
        return study.design.observations.complete("IPRED", 'for censoring="ipred"', rows=censored)


def npde(
    replicates: Replicates,
    *,
    x: str = "TIME",
    bins: Bins = "auto",
    covariates: str | Sequence[str] | None = None,
    where: Any = None,
    decorrelation: Decorrelation = "cholesky",
    censoring: Censoring = "cdf",
    level: float = 0.95,
    key: Any = None,
) -> NPDE:
    """npd and npde (Comets et al., 2008), with tests that are calibrated on the replicates.

    Args:
        x, bins: For the test by time and the plot, as in ``vpc``.
        covariates: Columns to test the npde against.
        where: The records to use, as for a statistic.
        decorrelation: By the ``"cholesky"`` factor or the ``"symmetric"`` root.
        censoring: What stands for a censored value: a draw from its predictive distribution (``"cdf"``), nothing
            (``"omit"``), the limit (``"loq"``), IPRED (``"ipred"``) or the simulated mean (``"ppred"``).
            The calibrated tests always draw.
        level: That of the bands.
        key: A JAX key for those draws, and for breaking ties. The default is fixed.
    """
    plan = _Plan(**locals() | {"replicates": run_of(replicates)})
    study, test, valid = replicates.study, plan.test, not run_of(replicates).source.fitted
    study.require_observations()
    verdict = test(plan.completed(study), plan.pool, cores())
    p_values = {name: p for name, p in verdict.p_values.items() if valid and not np.isnan(p)}

    observations = study.observations
    names = dict.fromkeys(["ID", *test.endpoints.table, "TIME", "DV", *observations.columns.intersection(["CENS"])])
    records = observations[list(names)].assign(**{x: plan.x}).join(plan.values(study, cores()))[plan.chosen]
    failed = records.loc[records["npde"].isna() & records["npd"].notna(), ["ID", *test.endpoints.table]]

    def table(keys: pd.DataFrame, names: Sequence[str], values: np.ndarray, p: np.ndarray) -> pd.DataFrame:
        values, tail = values.reshape(len(values), -1), (1 - level) / 2
        lower, upper = column_quantiles(values[1:], np.array([tail, 1 - tail]))
        rows = keys.iloc[np.repeat(np.arange(len(keys)), len(names))].reset_index(drop=True)
        columns = {"observed": values[0], "lower": lower, "upper": upper, "p_value": p if valid else np.nan}
        return rows.assign(statistic=list(names) * len(keys), **columns)

    own, count = verdict.shape_shares[0], len(test.endpoints.table)
    shares = np.c_[own[: 2 * count].reshape(-1, 2), own[2 * count :]].ravel()
    alone, smallest = verdict.covariate_shares[0], verdict.covariate_shares.min(axis=1, initial=1)
    by_covariate = {
        "covariate": plan.settings.covariates,
        "unadjusted": alone,
        "p_value": (smallest[:, None] <= alone).mean(axis=0),
    }
    return NPDE(
        plan.settings,
        records,
        p_values.get(""),
        table(test.endpoints.table, ("mean", "variance", "non-normality"), verdict.shape, shares),
        p_values.get("by time"),
        table(test.bins.table, ("mean", "sd"), verdict.in_bins, verdict.by_time.p_values),
        p_values.get("by covariate"),
        pd.DataFrame(by_covariate).head(None if valid else 0),  # type: ignore[arg-type]
        failed.drop_duplicates().reset_index(drop=True).assign(reason=_SINGULAR),
        len(plan.raw),
        (test, verdict),
    )


def npde_p_values(replicates: Replicates, y: Rows, **options: Any) -> Any:
    """For ``power``: a function from the number of one of these data sets to its p-values."""
    plan, design = _Plan(run_of(replicates), **options), replicates.study.design
    endpoint = plan.test.endpoints.index

    def test(index: int) -> dict[str, float]:
        study = Study(design, *censor(y[index], design.known_limits()))
        values = plan.values(study, 1)["npde"].dropna()
        classic = [classic_tests(part.to_numpy())["p_global"] for _, part in values.groupby(endpoint[values.index])]
        return plan.test(plan.completed(study), plan.pool, 1).p_values | {CLASSIC: min(classic, default=np.nan)}

    return test
