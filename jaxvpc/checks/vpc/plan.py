"""From a VPC's options to its bins, corrections and categories, all of which treat every data set alike."""

from collections.abc import Mapping
from typing import Literal

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxvpc._numerics.either import Either, namespace
from jaxvpc.checks.vpc.categories import Categories, find_categories
from jaxvpc.checks.vpc.corrections import correctable, reference_run, with_correction
from jaxvpc.checks.vpc.options import VPCOptions
from jaxvpc.errors import StudyError
from jaxvpc.grouping.binning import Groups, bin_observations, split
from jaxvpc.grouping.selection import as_names, select
from jaxvpc.simulation.dataset import Censoring
from jaxvpc.simulation.run import Run
from jaxvpc.study.censoring import Limits
from jaxvpc.study.study import Study
from jaxvpc.summaries.curves import BinLayout

CurveKind = Literal["percentiles", "proportions", "censored"]
Shown = dict[CurveKind, Bool[np.ndarray, "bin _curve"]]
_OWN_COLUMNS = ("bin", "left", "right", "x", "y", "n", "percentile", "side", "category")
_RESULT_COLUMNS = ("observed", "lower", "median", "upper", "outside", "p_value")
_KINDS: tuple[CurveKind, ...] = ("percentiles", "proportions", "censored")


class VPCPlan(eqx.Module):
    """A VPC's *cells* are its curves' values in each bin: percentiles, then proportions, then censored fractions."""

    stratify: tuple[str, ...] = eqx.field(static=True)
    x: Float[np.ndarray, " observation"]
    bins: Groups
    layout: BinLayout
    limits: Limits | None
    categories: Categories
    masks: Shown
    left_out: int
    """The records that prediction correction cannot take."""

    @property
    def shown(self) -> Shown:
        """For each kind of curve that there is, in the cells' order, the bins and curves that mean something."""
        return {kind: self.masks[kind] for kind in _KINDS if kind in self.masks}

    @property
    def is_percentile(self) -> Bool[np.ndarray, " cell"]:
        return np.arange(sum(mask.sum() for mask in self.masks.values())) < self.masks["percentiles"].sum()

    def cells(
        self, curves: Mapping[CurveKind, Float[Either, "dataset bin _curve"] | None]
    ) -> Float[Either, "dataset cell"]:
        """The curves that are shown, side by side."""
        parts = [curves[kind][:, *np.nonzero(mask)] for kind, mask in self.shown.items()]  # type: ignore[index]
        xp = namespace(*parts)
        return xp.concatenate(parts, axis=1)

    def labels(self, percentiles: tuple[float, ...]) -> dict[CurveKind, pd.DataFrame]:
        """For each kind of curve, a row for each cell: its bin, and its percentile, category or side."""
        first_in_bin: np.ndarray = self.layout.order[self.layout.bounds[:-1]]
        names = {
            "percentiles": ("percentile", np.array(percentiles)),
            "proportions": ("category", self.categories.labels[first_in_bin]),
            "censored": ("side", np.array(["below", "above"])),
        }
        tables = {}
        for kind, mask in self.shown.items():
            column, values = names[kind]
            bins = self.bins.table.take(np.nonzero(mask)[0]).reset_index(drop=True)
            tables[kind] = bins.assign(**{column: np.broadcast_to(values, mask.shape)[mask]})
        return tables


def plan_vpc(options: VPCOptions, run: Run) -> VPCPlan:
    columns, design = run.columns, run.study.design
    stratify = as_names(options.stratify, (*_OWN_COLUMNS, *_RESULT_COLUMNS))
    stratify = stratify if options.pool_endpoints else columns.apart(stratify)
    for name in (options.x, *stratify):
        columns.require_design(name)
    chosen = select(columns, options.where)
    reference = None if options.reference is None else reference_run(run, options.reference)
    # A reference may move the samples in time. One that sets a covariate would leave nothing to plot against it.
    axis = options.reference.design if isinstance(options.reference, Study) else design
    x = axis.observations.complete(options.x, "for the x axis", rows=chosen)
    categories = find_categories(run, options.categories, pooled=options.pool_endpoints)
    continuous, used = categories.labels[:, 0] == "", chosen.copy()
    if options.correction is not None and not continuous[chosen].any():
        raise ValueError("Categories and counts take no correction.")
    if options.correction == "prediction":
        for one in filter(None, (run, reference)):
            used &= correctable(one, options.lower_bound, chosen & continuous) | ~continuous
    if not used.any():
        raise StudyError(
            f"No record has a PRED above the lower bound, {options.lower_bound:g}. "
            'For logarithms use correction="log-prediction".'
        )
    strata = split(design.observations, stratify, "for the strata")
    bins = bin_observations(design.observations, x, strata, used, options.bins, right=options.convention == "psn")
    censoring = Censoring.of(run.study)
    limits = None if censoring is None else censoring.limits
    if limits is not None and not continuous.all():
        categories = categories.censored_at(limits)
    layout = BinLayout(
        bins.order,
        bins.bounds,
        np.array(options.percentiles) / 100,
        options.method,
        categories=categories.ranges(bins.order),
        truncated=design.truncated,
    )
    if options.correction is not None:
        layout = with_correction(layout, options, run, reference, continuous[bins.order])
    masks = _shown(layout, bins.table[list(stratify)], categories, limits)
    return VPCPlan(stratify, x, bins, layout, limits, categories, masks, int((chosen & ~used).sum()))


def _shown(layout: BinLayout, strata: pd.DataFrame, categories: Categories, limits: Limits | None) -> Shown:
    first_in_bin: np.ndarray = layout.order[layout.bounds[:-1]]
    categorical = categories.labels[first_in_bin] != ""
    masks: Shown = {"percentiles": np.repeat(~categorical[:, :1], len(layout.probabilities), axis=1)}
    if categorical.any():
        masks["proportions"] = categorical
    if limits is not None and not layout.truncated:
        # A stratum shows the fraction beyond a limit in all its bins, if any of its records has that limit.
        limited = np.isfinite(np.stack(limits, axis=1))[layout.order]
        in_bin = pd.DataFrame(np.logical_or.reduceat(limited, layout.bounds[:-1]))
        keys = [strata[name] for name in strata] or np.zeros(len(strata))
        masks["censored"] = in_bin.groupby(keys, observed=True).transform("any").to_numpy()
    return masks
