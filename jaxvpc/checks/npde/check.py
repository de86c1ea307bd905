"""Normalised prediction distribution errors, as a ``Check``, and the function ``npde`` that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import cast

import numpy as np
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import full_precision
from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.quantiles import column_quantiles
from jaxvpc.checks.base import Evidence
from jaxvpc.checks.drivers.check import check, shorthand_for
from jaxvpc.checks.npde.options import NPDEOptions, NPDEPlan, NPDESettings, Replacement, plan_npde
from jaxvpc.checks.npde.ranking import ProfilePool
from jaxvpc.checks.npde.records import RecordCheck, RecordValues, seed_of
from jaxvpc.checks.npde.result import NPDE, NPDEValues, ScoreRanges, tabulate
from jaxvpc.checks.npde.tests import NPDEVerdict, judge_ranks
from jaxvpc.checks.npde.values import Discrepancies, NPDEReplicates, discrepancies
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.selection import Selection
from jaxvpc.simulation.replicates import Replicates
from jaxvpc.simulation.run import Run
from jaxvpc.summaries.normality import classic_p_values
from jaxvpc.summaries.whitening import Decorrelation


@dataclass(frozen=True, kw_only=True, eq=False)
class NPDECheck(NPDEOptions, RecordCheck[NPDEPlan]):
    """The check behind ``npde``, for ``p_value``, ``describe`` and ``power``.

    Its cells, which ``expected`` and ``sensitivity`` take, are the chosen records' values.

    Args:
        x, bins, covariates, where, decorrelation, censoring, level: As for ``npde``.
        key: As for ``npde``. It cannot be traced.
    """

    def prepare(self, run: Run) -> NPDEPlan:
        if self.alternative != "two-sided":
            raise ValueError("The tests of npde are two-sided. Leave out alternative=.")
        return plan_npde(self, run)

    def gather(self, plan: NPDEPlan, run: Run) -> NPDEReplicates:
        # It would leave its subject without a covariance, and so out of the tests.
        infinite = namespace(run.dv).isinf(run.dv[plan.chosen]).any()
        run.refuse_if(infinite, "An observed value is infinite. Correct it, or leave its record out with where=.")
        return NPDEReplicates(run, ProfilePool.of(plan, run, seed_of(self.key)), self.censoring, self.decorrelation)

    @full_precision
    def compare(self, plan: NPDEPlan, observed: RecordValues, replicated: NPDEReplicates) -> NPDEVerdict:
        completed = replicated.profiles.pool.completion.observed(observed)
        return judge_ranks(plan, replicated.profiles.ranks_with(completed, self.decorrelation), self.level)

    def tests(self, evidence: Evidence[NPDEPlan]) -> dict[str, float]:
        plan, verdict = evidence.plan, cast(NPDEVerdict, evidence.verdict)
        tests = super().tests(evidence) | {"by time": float(verdict.p_value_by_time)}
        if plan.contrasts:
            tests["by covariate"] = float(verdict.p_value_by_covariate)
        values = np.asarray(self._discrepancies(evidence).npde)
        endpoint = np.where(np.isnan(values), -1, plan.endpoints.index)
        classic = [classic_p_values(values[endpoint == one])["p_global"] for one in np.unique(endpoint[endpoint >= 0])]
        return tests | {"classic tests": min(classic, default=np.nan)}

    def describe(self, evidence: Evidence[NPDEPlan]) -> NPDEValues:
        verdict, found = cast(NPDEVerdict, evidence.verdict), self._discrepancies(evidence)
        return NPDEValues(
            **{name: values[evidence.plan.chosen] for name, values in found._asdict().items()},
            p_value=verdict.p_value,
            p_value_by_time=verdict.p_value_by_time,
            p_value_by_covariate=verdict.p_value_by_covariate,
            tests=self._ranges(verdict.shape, verdict.p_values_of_shape),
            by_time=self._ranges(verdict.in_bins, verdict.p_values_by_time),
            by_covariate=verdict.p_values_by_covariate,
            by_covariate_unadjusted=verdict.p_values_unadjusted,
        )

    def result(self, evidence: Evidence[NPDEPlan], description: NPDEValues) -> NPDE:
        run, options = evidence.run, {field.name: getattr(self, field.name) for field in fields(NPDEOptions)}
        settings = NPDESettings(**options, count=run.count, target=run.source.label)
        ranks = np.asarray(cast(NPDEVerdict, evidence.verdict).ranks)
        return tabulate(settings, run, evidence.plan, description, ranks)

    def __str__(self) -> str:
        return "npde"

    @full_precision
    def _discrepancies(self, evidence: Evidence[NPDEPlan]) -> Discrepancies:
        return discrepancies(evidence.run, evidence.replicated, evidence.observed)

    def _ranges(self, values: Float[Either, "dataset cell"], p_values: Float[Either, " cell"]) -> ScoreRanges:
        tail = (1 - self.level) / 2
        lower, upper = column_quantiles(values[1:], np.array([tail, 1 - tail]))
        return ScoreRanges(values[0], lower, upper, p_values)


@shorthand_for(NPDECheck)
def npde(
    replicates: Replicates,
    *,
    x: str = "TIME",
    bins: Bins = "auto",
    covariates: str | Sequence[str] | None = None,
    where: Selection = None,
    decorrelation: Decorrelation = "cholesky",
    censoring: Replacement = "cdf",
    level: float = 0.95,
    key: Array | None = None,
) -> NPDE:
    """npd and npde (Comets et al., 2008), with tests that are calibrated on the replicates.

    Args:
        replicates: With the observed data in their study.
        x, bins: For the test by time and the plot, as in ``vpc``.
        covariates: Columns to test the npde against.
        where: The records to use, as for a statistic.
        decorrelation: By the ``"cholesky"`` factor or the ``"symmetric"`` root.
        censoring: What stands for a censored value: a draw from its predictive distribution (``"cdf"``), nothing
            (``"omit"``), the limit (``"loq"``), IPRED (``"ipred"``) or the simulated mean (``"ppred"``).
            The calibrated tests always draw.
        level: That of the bands.
        key: A JAX key for those draws, and for breaking ties. The default is fixed.

    Returns:
        Each record's values, and the three tests.
    """
    options = NPDECheck(
        x=x,
        bins=bins,
        covariates=covariates,
        where=where,
        decorrelation=decorrelation,
        censoring=censoring,
        level=level,
        key=key,
    )
    return cast(NPDE, check(replicates, options))
