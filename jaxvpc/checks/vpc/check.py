"""The visual predictive check, as a ``Check``, and the function ``vpc`` that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, cast

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Float, PyTree

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.quantiles import Method, column_quantiles, quantile_errors
from jaxvpc.checks.base import Baseline, Evidence, Planned, TileCheck, Verdict, summariser
from jaxvpc.checks.drivers.check import check, shorthand_for
from jaxvpc.checks.vpc.form import VPCForm
from jaxvpc.checks.vpc.options import Convention, Correction, Reference, VPCOptions, VPCSettings
from jaxvpc.checks.vpc.plan import VPCPlan, plan_vpc
from jaxvpc.checks.vpc.result import VPC, VPCBands, tabulate
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.selection import Selection
from jaxvpc.simulation.dataset import DataSet, observed_data
from jaxvpc.simulation.replicates import Replicates
from jaxvpc.simulation.run import Run
from jaxvpc.summaries.derivatives.form import Differentiable
from jaxvpc.summaries.envelope import envelope

POINTWISE = "any cell outside its pointwise band"
_POOLED_VALUES = 2**25


class VPCSummary(NamedTuple):
    tested: Float[Either, "*dataset cell"]
    """What the test ranks. A percentile that touches a censored value is infinite, in all data sets alike."""
    shaded: Float[Either, "*dataset cell"] | None
    """What the shaded bands show, if that differs: the percentiles before censoring."""


class VPCVerdict(Verdict):
    """``p_values`` are adjusted for all cells, and a cell is outside the band exactly where its own is at most α."""

    lower: Float[Either, " cell"] | None = None
    upper: Float[Either, " cell"] | None = None
    pointwise: Float[Either, " cell"] | None = None
    """Each cell's p-value, as if it were the only one."""


@dataclass(frozen=True, kw_only=True, eq=False)
class VPCCheck(VPCOptions, TileCheck[VPCPlan]):
    """The check behind ``vpc``, for ``p_value``, ``describe``, ``expected``, ``sensitivity`` and ``power``.

    Args:
        x, bins, stratify, where, percentiles, level, correction, lower_bound, variability, reference, categories,
            quantile_method, convention, pool_endpoints: As for ``vpc``.
    """

    allows_absent_records = True
    needs_observations = False

    def prepare(self, run: Run) -> VPCPlan:
        if self.alternative != "two-sided":
            raise ValueError("The test of a VPC is two-sided. Leave out alternative=.")
        return plan_vpc(self, run)

    def summarise_tile(self, plan: VPCPlan, data: DataSet) -> VPCSummary:
        curves = plan.layout.curves(data.uncensored, data.side, data.absent)
        others = {"proportions": curves.proportions, "censored": curves.censored}
        tested = plan.cells({"percentiles": curves.percentiles, **others})  # type: ignore[dict-item]
        if curves.uncensored is None:
            return VPCSummary(tested, None)
        return VPCSummary(tested, plan.cells({"percentiles": curves.uncensored, **others}))  # type: ignore[dict-item]

    def cells(self, plan: VPCPlan, summaries: VPCSummary) -> Float[Either, "dataset cell"]:
        return summaries.tested

    def compare(self, plan: VPCPlan, observed: VPCSummary, replicated: VPCSummary) -> VPCVerdict:
        xp, parts = namespace(observed.tested, replicated.tested), [observed.tested[None], replicated.tested]
        if xp is np:  # In the layout that the ranking wants, which spares a copy of a large array.
            curves = np.concatenate(parts, out=np.empty((len(parts[1]) + 1, parts[1].shape[1]), order="F"))
        else:
            curves = xp.concatenate(parts)
        # Fractions take too few values to have z-scores.
        band = envelope(curves, plan.is_percentile, 1 - self.level)
        return VPCVerdict(band.p_value, band.p_values, band.lower, band.upper, band.pointwise)

    def tests(self, evidence: Evidence[VPCPlan]) -> dict[str, float]:
        pointwise = np.asarray(cast(VPCVerdict, evidence.verdict).pointwise)
        return super().tests(evidence) | {POINTWISE: float(np.fmin.reduce(pointwise))}

    def describe(self, evidence: Evidence[VPCPlan]) -> VPCBands:
        verdict, own = cast(VPCVerdict, evidence.verdict), evidence.observed.tested
        tested, shaded = evidence.replicated
        assert verdict.p_values is not None and verdict.lower is not None and verdict.upper is not None  # noqa: PT018
        xp, tail, shaded = namespace(own, tested), (1 - self.level) / 2, tested if shaded is None else shaded
        lower, median, upper = column_quantiles(shaded, np.array([tail, 0.5, 1 - tail]), self.method)
        if self.convention == "psn":
            pooled = _pooled_percentiles(evidence.run, evidence.plan)
            median = xp.concatenate([pooled, median[len(pooled) :]])
        # An edge of the simultaneous band is a quantile too: at the share of the replicates that lie beyond it.
        beyond = [(tested < verdict.lower[None]), (tested <= verdict.upper[None])]
        edge_errors = quantile_errors(tested, xp.stack([flags.mean(axis=0, dtype=float) for flags in beyond]))
        lower_se, upper_se = quantile_errors(shaded, np.array([[tail], [1 - tail]]))
        return VPCBands(
            observed=xp.where(xp.isinf(own), np.nan, own),
            lower=lower,
            median=median,
            upper=upper,
            lower_se=lower_se,
            upper_se=upper_se,
            simultaneous_lower=verdict.lower,
            simultaneous_upper=verdict.upper,
            simultaneous_se=xp.fmax(*edge_errors),
            p_values=verdict.p_values,
            p_value=verdict.p_value,
        )

    def labels(self, plan: VPCPlan, summary: PyTree) -> pd.DataFrame:
        tables = plan.labels(tuple(self.percentiles)).values()
        return pd.concat([table for table in tables if len(table)], ignore_index=True)

    def result(self, evidence: Evidence[VPCPlan], description: VPCBands) -> VPC:
        run, plan, (tested, shaded) = evidence.run, evidence.plan, evidence.replicated
        options = {field.name: getattr(self, field.name) for field in fields(VPCOptions)}
        options["stratify"] = plan.stratify
        settings = VPCSettings(**options, count=run.count, target=run.source.label)
        result = tabulate(settings, run, plan, description, tested, tested if shaded is None else shaded, self)
        baseline = Baseline(None, np.asarray(description.observed), result.deviations)
        return replace(result, _check=self._as_planned(Planned(run.study.design, plan, baseline)))

    def differentiable(self, plan: VPCPlan, run: Run) -> Differentiable:
        if plan.layout.correction is not None:
            # As JAX arrays, the corrections of another model need no new compilation.
            plan = eqx.tree_at(lambda plan: plan.layout.correction, plan, replace_fn=as_float)
        return VPCForm(plan)

    def _baseline(self, plan: VPCPlan, run: Run) -> Baseline:
        function = summariser(self, plan)
        own, (tested, shaded) = run.apply(function, observed_data(run.study)).tested[0], run.stack(function)
        known = np.isfinite(own) & ~np.isnan(np.asarray(run.study.dv)).any()
        return Baseline(
            None, np.where(known, own, np.nan), pd.DataFrame(tested if shaded is None else shaded).std().to_numpy()
        )

    def __str__(self) -> str:
        return "the VPC"


def _pooled_percentiles(run: Run, plan: VPCPlan) -> Float[Either, " percentile"]:
    """PsN's centre line: the percentiles of all replicates together, or of as many as fit in memory."""
    layout, y = plan.layout, run.head(max(_POOLED_VALUES // len(plan.x), 1)).values()
    xp = namespace(y)
    y = xp.asarray(y, dtype=float)
    counted = None if layout.kept is None else xp.broadcast_to(layout.kept[None], (len(y), len(layout.order)))
    if plan.limits is not None and layout.drops:
        quantifiable = ((y >= plan.limits.lower[None]) & (y <= plan.limits.upper[None]))[:, layout.order]
        counted = quantifiable if counted is None else counted & quantifiable
    # As one long data set, in which each bin holds its records of every replicate.
    together = replace(layout, bounds=layout.bounds * len(y), kept=None)
    flat = layout.corrected(y).T.reshape(1, -1)
    percentiles = together.percentiles(flat, None if counted is None else counted.T.reshape(1, -1))
    return percentiles[0][np.nonzero(plan.shown["percentiles"])]


@shorthand_for(VPCCheck)
def vpc(
    replicates: Replicates,
    *,
    x: str = "TIME",
    bins: Bins = "auto",
    stratify: str | Sequence[str] | None = None,
    where: Selection = None,
    percentiles: Sequence[float] = (5, 50, 95),
    level: float = 0.95,
    correction: Correction | None = None,
    lower_bound: float = 0.0,
    variability: bool = False,
    reference: Reference | None = None,
    categories: object = None,
    quantile_method: Method | None = None,
    convention: Convention = "tidyvpc",
    pool_endpoints: bool = False,
) -> VPC:
    """Set percentiles of the observed data, bin by bin, against the same percentiles of each replicate.

    Args:
        replicates: With the observed data in their study. A design without DV gives the bands alone.
        x: The column to bin by, such as TIME, TAD or a covariate.
        bins: ``"auto"``, a number of bins, their edges, or a rule such as ``EqualCount(8)``; or a dict of those
            by stratum. Values outside the edges get outer bins.
        stratify: Columns whose combinations are binned and drawn apart.
        where: The records to use, as for a statistic.
        percentiles: From 0 to 100.
        level: That of the pointwise bands, and of the simultaneous one.
        correction: ``"prediction"`` scales each value by its bin's median PRED over its own PRED.
            ``"log-prediction"`` is the same for DV and predictions that are logarithms.
        lower_bound: The least value that a prediction can take, for ``"prediction"``.
        variability: Also even out the records' SDs within each bin.
        reference: Correct to other values, such as ``{"WT": 70, "AMT": 100}``, or to a ``Study`` with another design.
        categories: Values, or (least, greatest) pairs, whose proportions replace the percentiles; or a dict of those
            by endpoint. By default a model's discrete outcomes have them. True finds them, and False turns them off.
        quantile_method: ``"linear"`` (R's type 7), ``"weibull"`` (type 6) or ``"psn"``.
        convention: ``"psn"`` uses PsN's bins (a, b], its percentiles, and its centre line from all replicates pooled.
        pool_endpoints: Several endpoints are strata, unless this is set.

    Returns:
        The bins, the observed curves with their bands, and the p-value.
    """
    options = VPCCheck(
        x=x,
        bins=bins,
        stratify=stratify,
        where=where,
        percentiles=percentiles,
        level=level,
        correction=correction,
        lower_bound=lower_bound,
        variability=variability,
        reference=reference,
        categories=categories,
        quantile_method=quantile_method,
        convention=convention,
        pool_endpoints=pool_endpoints,
    )
    return cast(VPC, check(replicates, options))
