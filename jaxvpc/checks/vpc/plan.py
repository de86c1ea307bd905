"""From a VPC's settings to its bins, corrections and categories, none of which depends on the observed values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxvpc._numerics.quantiles import Method
from jaxvpc.checks.result import require_level
from jaxvpc.checks.vpc.categories import Categories, find_categories
from jaxvpc.errors import StudyError, require_choice
from jaxvpc.grouping.binning import Groups, bin_observations, split
from jaxvpc.grouping.selection import as_names, select
from jaxvpc.simulation.replicates import Replicates, require_replicates
from jaxvpc.study.censoring import Limits
from jaxvpc.study.reading.read import read_study
from jaxvpc.study.study import Design, Study, censor
from jaxvpc.study.table import STANDARD, canonical
from jaxvpc.summaries.correction import (
    Affine,
    log_prediction_correction,
    prediction_correction,
    variability_correction,
)
from jaxvpc.summaries.curves import Curves, Layout
from jaxvpc.summaries.envelope import Envelope, envelope

Correction = Literal["prediction", "log-prediction"]
Convention = Literal["tidyvpc", "psn"]
_OWN_COLUMNS = ("bin", "left", "right", "x", "y", "n", "percentile", "side", "category")
_RESULT_COLUMNS = ("observed", "lower", "median", "upper", "outside", "p_value")


@dataclass(frozen=True)
class VPCSettings:
    """The arguments of ``vpc``, and what the replicates were."""

    x: str
    bins: Any
    stratify: Any
    where: Any
    percentiles: Any
    level: float
    correction: Correction | None
    lower_bound: float
    variability: bool
    reference: Any
    categories: Any
    quantile_method: Method | None
    convention: Convention
    pool_endpoints: bool
    count: int
    target: str

    def __post_init__(self) -> None:
        require_choice("correction", self.correction, (None, *get_args(Correction)))
        require_choice("quantile_method", self.quantile_method, (None, "linear", "weibull", "psn"))
        require_choice("convention", self.convention, get_args(Convention))
        percentiles = np.array(self.percentiles)
        if not percentiles.size or not ((percentiles >= 0) & (percentiles <= 100)).all() or percentiles.max() < 1:
            raise ValueError(f"percentiles={self.percentiles} must be on a scale of 0 to 100, as in (5, 50, 95).")
        require_level(self.level)
        if self.lower_bound != 0 and (self.correction != "prediction" or not np.isfinite(self.lower_bound)):
            raise ValueError('lower_bound= takes a finite number, and goes with correction="prediction".')

    @property
    def method(self) -> Method:
        return self.quantile_method or ("psn" if self.convention == "psn" else "linear")


@dataclass(frozen=True)
class VPCPlan:
    settings: VPCSettings
    design: Design
    x: Float[np.ndarray, " observation"]
    bins: Groups
    layout: Layout
    limits: Limits | None
    categories: Categories
    left_out: int

    def curves(self, y: Any) -> Curves:
        """Of simulated values."""
        return self.layout.curves(y, None if self.limits is None else censor(y, self.limits)[1])

    def observed(self, study: Study) -> Curves:
        return self.layout.curves(
            np.asarray(study.dv)[None], None if self.limits is None else np.asarray(study.censored)[None]
        )

    @property
    def shown(self) -> dict[str, Bool[np.ndarray, "bin curve"]]:
        """The cells of each kind of curve that mean something."""
        first_in_bin: np.ndarray = self.layout.order[self.layout.bounds[:-1]]
        categorical = self.categories.labels[first_in_bin] != ""
        cells = {"percentiles": np.repeat(~categorical[:, :1], len(self.settings.percentiles), axis=1)}
        if categorical.any():
            cells["proportions"] = categorical
        if self.limits is not None and not self.layout.truncated:
            limited = np.isfinite(np.stack(self.limits, axis=1))[self.layout.order]
            strata = [self.bins.table[name] for name in self.settings.stratify] or np.zeros(len(self.bins.table))
            in_bin = pd.DataFrame(np.logical_or.reduceat(limited, self.layout.bounds[:-1]))
            cells["censored"] = in_bin.groupby(strata, observed=True).transform("any").to_numpy()
        return cells


def cells(curves: Curves, shown: dict[str, np.ndarray]) -> Float[np.ndarray, "dataset cell"]:
    return np.concatenate([np.asarray(getattr(curves, kind))[:, mask] for kind, mask in shown.items()], axis=1)


def simultaneous(observed: np.ndarray, simulated: np.ndarray, shown: dict[str, np.ndarray], level: float) -> Envelope:
    """Fractions take too few values to have z-scores."""
    curves = np.concatenate([observed, simulated], out=np.empty((len(simulated) + 1, observed.shape[1]), order="F"))
    return envelope(curves, np.arange(observed.shape[1]) < shown["percentiles"].sum(), 1 - level)


def plan_vpc(replicates: Replicates, **options: Any) -> VPCPlan:
    columns, design = require_replicates(replicates).columns, replicates.study.design
    stratify = as_names(options["stratify"], (*_OWN_COLUMNS, *_RESULT_COLUMNS))
    corrects = options["variability"] or options["reference"] is not None
    options |= {
        "stratify": stratify if options["pool_endpoints"] else columns.apart(stratify),
        "percentiles": tuple(np.unique(np.asarray(options["percentiles"], float)).tolist()),
        "lower_bound": float(options["lower_bound"]),
        "correction": options["correction"] or ("prediction" if corrects else None),
    }
    settings = VPCSettings(**options, count=replicates.count, target=replicates.source.label)
    for name in (settings.x, *settings.stratify):
        columns.require_design(name)
    chosen = select(columns, settings.where)
    reference = None if settings.reference is None else _reference(replicates, settings.reference)
    # A reference may move the samples in time. One that sets a covariate would leave nothing to plot against it.
    axis = reference.study.design if isinstance(settings.reference, Study) and reference else design
    x = axis.observations.complete(settings.x, "for the x axis", rows=chosen)
    categories = find_categories(replicates, settings.categories, pooled=settings.pool_endpoints)
    continuous, used = categories.labels[:, 0] == "", chosen.copy()
    if settings.correction is not None and not continuous[chosen].any():
        raise ValueError("Categories and counts take no correction.")
    if settings.correction == "prediction":
        for source in filter(None, (replicates, reference)):
            used &= (source.pred > settings.lower_bound) | ~continuous
    if not used.any():
        raise StudyError(
            f"No record has a PRED above the lower bound, {settings.lower_bound:g}. "
            'For logarithms use correction="log-prediction".'
        )
    strata = split(design.observations, settings.stratify, "for the strata")
    bins = bin_observations(design.observations, x, strata, used, settings.bins, right=settings.convention == "psn")
    order, corrected = bins.order, continuous[bins.order]
    affine = None if settings.correction is None else _correction(replicates, reference, bins, corrected, settings)
    layout = Layout(
        order,
        bins.bounds,
        np.array(settings.percentiles) / 100,
        settings.method,
        affine,
        categories.ranges(order),
        truncated=design.truncated,
    )
    limits = design.limits if design.truncated else design.known_limits() if design.has_limits else None
    return VPCPlan(settings, design, x, bins, layout, limits, categories, int((chosen & ~used).sum()))


def _towards(pred: Any, centre: Any, corrected: Bool[np.ndarray, " used"], settings: VPCSettings) -> Affine:
    """The correction from ``pred`` to ``centre``."""
    pred, centre = (np.where(corrected, x, settings.lower_bound + 1) for x in (pred, centre))
    if settings.correction == "prediction":
        return prediction_correction(pred, centre, settings.lower_bound)
    return log_prediction_correction(pred, centre)


def _correction(
    replicates: Replicates, reference: Replicates | None, bins: Groups, corrected: np.ndarray, settings: VPCSettings
) -> Affine:
    order = bins.order

    def median(values: Any) -> np.ndarray:
        return pd.Series(values).groupby(bins.index[order]).transform("median").to_numpy()

    pred = replicates.pred[order]
    centre = median(pred) if reference is None else reference.pred[order]
    affine = _towards(pred, centre, corrected, settings)
    if not settings.variability:
        return affine
    spread = replicates.deviations()[order] * affine.scale
    wanted = median(spread) if reference is None else reference.deviations()[order]
    varies = corrected & (spread > 0)
    return variability_correction(affine, centre, np.where(varies, wanted / np.where(varies, spread, 1), 1))


def _reference(replicates: Replicates, reference: Any) -> Replicates:
    study = replicates.study
    if isinstance(reference, Mapping):
        records, doses = study.records, study.design.records.amount > 0
        for name, value in reference.items():
            study.design.table.column(name, "for reference=")
            if canonical(name) in STANDARD and canonical(name) != "AMT":
                raise ValueError(f"reference= sets covariates and AMT. To change {name}, pass a Study.")
            records[canonical(name)] = np.where(doses, value, 0) if canonical(name) == "AMT" else value
        # An infusion keeps its duration. One that is stated by its duration does so with no RATE.
        rate = np.where(study.design.records.duration > 0, 0, study.design.records.rate)
        if rate.any():
            ratio = np.where(
                doses, pd.to_numeric(records["AMT"]).fillna(0) / np.where(doses, study.design.records.amount, 1), 1
            )
            records["RATE"] = np.where(rate > 0, rate * ratio, rate)
        reference = read_study(records.drop(columns=["DV", "CENS", "BLQ"], errors="ignore"))
    if not isinstance(reference, Study):
        raise TypeError('reference= takes values such as {"WT": 70, "AMT": 100}, or a Study.')
    if not np.array_equal(study.observations["ID"], reference.observations["ID"]):
        raise StudyError("The reference must have the study's subjects in their order, each with as many observations.")
    return replicates.with_study(reference, "Reference corrections")
