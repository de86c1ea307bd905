"""The visual predictive check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc._numerics.quantiles import Method, column_quantiles, quantile_errors
from jaxvpc.checks.result import Result, number
from jaxvpc.checks.vpc.plan import Convention, Correction, VPCPlan, VPCSettings, cells, plan_vpc, simultaneous
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.simulation.replicates import Replicates
from jaxvpc.simulation.runtime.kernels import tile_function
from jaxvpc.summaries.curves import Curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINTWISE = "any cell outside its pointwise band"
_POOLED_VALUES = 2**25
_PRINTED = ("bin", "x", "n", "percentile", "category", "observed", "lower", "median", "upper", "p_value")


@dataclass(frozen=True, repr=False, eq=False)
class VPC(Result):
    settings: VPCSettings
    bins: pd.DataFrame
    """One row for each bin: its stratum, number, edges, median x and count."""
    percentiles: pd.DataFrame
    proportions: pd.DataFrame | None
    """For categories and counts, in place of percentiles."""
    censored: pd.DataFrame | None
    """The fraction below or above the limits in each bin, if the study has limits."""
    points: pd.DataFrame
    """Each observation that was used: its stratum, bin, x, value after correction, and censoring."""
    p_value: float | None
    """For all cells together. None without observed values, and under effects estimated from them."""
    left_out: int
    """How many records prediction correction left out, their PRED being at or below the lower bound."""
    undefined: int
    """How many cells of the replicates had no quantifiable value."""
    endpoint: str | None
    deviations: Float[np.ndarray, " cell"]
    """The replicates' SD in each row of ``to_frame()``, and then of ``censored``."""
    plan: VPCPlan

    @property
    def edge_error(self) -> float:
        """The typical Monte Carlo SE of a pointwise band's edge, as a share of that band's width."""
        table = self.to_frame()
        return float((table[["lower_se", "upper_se"]].mean(axis=1) / (table["upper"] - table["lower"])).median())

    def to_frame(self) -> pd.DataFrame:
        """One row for each bin and percentile or category: the observed value, the bands, and the adjusted p-value."""
        return pd.concat(
            [x for x in (self.percentiles, self.proportions) if x is not None and len(x)], ignore_index=True
        )

    def plot(
        self,
        *,
        ax: Any = None,
        log_y: bool = False,
        log_x: bool = False,
        points: bool = True,
        xlabel: str | None = None,
        ylabel: str | dict[Any, str] | None = None,
    ) -> "Figure":
        """Draw one panel for each stratum, with one for the censored fraction under it.

        ``ax`` takes one matplotlib Axes for each panel. Give units in ``xlabel`` and ``ylabel``, which may be a dict
        by endpoint.
        """
        from jaxvpc.plots.vpc import plot_vpc

        corrected = self.settings.correction is not None
        return plot_vpc(
            self.to_frame(),
            self.censored,
            self.points if points else None,
            strata=self.settings.stratify,
            endpoint=self.endpoint,
            level=self.settings.level,
            title=self._title(),
            ax=ax,
            log_x=log_x,
            log_y=log_y,
            xlabel=self.settings.x if xlabel is None else xlabel,
            ylabel=("Corrected DV" if corrected else "DV") if ylabel is None else ylabel,
        )

    def _title(self) -> list[str]:
        settings, name = self.settings, "VPC"
        if settings.correction is not None:
            name = "Prediction" if settings.reference is None else "Reference"
            name += "- and variability" * settings.variability + "-corrected VPC"
        if self.plan.limits is not None and self.plan.layout.drops:
            name += " of quantifiable data"
        verdict = "" if self.p_value is None else f"; p = {number(self.p_value)}"
        return [f"{name}, {settings.count:,} replicates{verdict}", f"Target: {settings.target}"]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        settings, table = self.settings, self.to_frame()
        outside = sum(int(x["outside"].sum()) for x in (table, self.censored) if x is not None)
        level = f"{100 * settings.level:g}%"
        notes = {
            f"lower to upper: the replicates' central {level}, bin by bin": True,
            f"The Monte Carlo error of those edges is about {self.edge_error:.0%} of the band's width": True,
            f"Cells outside the simultaneous {level} band: {outside}. p_value allows for all cells": self.p_value,
            f"Left out on both sides: {self.left_out:,} records with PRED ≤ {settings.lower_bound:g}": self.left_out,
            f"{self.undefined:,} cells of the replicates had no quantifiable value, and were left out": self.undefined,
        }
        names = [name for name in (*settings.stratify, *_PRINTED) if name in table and table[name].notna().any()]
        lines = [*self._title(), *(note for note, applies in notes.items() if applies)]
        return lines, table[names].rename(columns={"x": f"median {settings.x}"})


def vpc(
    replicates: Replicates,
    *,
    x: str = "TIME",
    bins: Bins = "auto",
    stratify: str | Sequence[str] | None = None,
    where: Any = None,
    percentiles: Sequence[float] = (5, 50, 95),
    level: float = 0.95,
    correction: Correction | None = None,
    lower_bound: float = 0.0,
    variability: bool = False,
    reference: Any = None,
    categories: Any = None,
    quantile_method: Method | None = None,
    convention: Convention = "tidyvpc",
    pool_endpoints: bool = False,
) -> VPC:
    """Set percentiles of the observed data, bin by bin, against the same percentiles of each replicate.

    Args:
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
    """
    plan = plan_vpc(**locals())
    settings, study, shown = plan.settings, replicates.study, plan.shown
    observed: Curves = plan.observed(study)
    simulated: Curves = replicates.stack(tile_function(plan.curves), pure=plan.curves)
    own, tested = cells(observed, shown), cells(simulated, shown)
    known = not np.isnan(np.asarray(study.dv)).any()
    own = own if known else np.full(own.shape, np.nan)
    raw = simulated.uncensored
    drawn = tested if raw is None else cells(simulated._replace(percentiles=raw), shown)
    del simulated, raw
    band = simultaneous(own, tested, shown, level)
    p_values = band.p_values if known and not replicates.source.fitted else np.full(own.size, np.nan)

    tail = (1 - level) / 2
    lower, median, upper = column_quantiles(drawn, np.array([tail, 0.5, 1 - tail]), settings.method)
    if convention == "psn":
        median[: shown["percentiles"].sum()] = _pooled(replicates, plan)[shown["percentiles"]]
    beyond = np.array([(tested < band.lower).mean(axis=0), (tested <= band.upper).mean(axis=0)])
    errors, outer_errors = quantile_errors(drawn, np.array([[tail], [1 - tail]])), quantile_errors(tested, beyond)
    table: dict[str, Any] = {
        "observed": np.where(np.isinf(own[0]), np.nan, own[0]),
        "lower": lower,
        "median": median,
        "upper": upper,
        "lower_se": errors[0],
        "upper_se": errors[1],
        "simultaneous_lower": band.lower,
        "simultaneous_upper": band.upper,
        "simultaneous_se": np.fmax.reduce(outer_errors),
        "p_value": p_values,
        "outside": p_values <= round(1 - level, 12),
    }
    tables = _tidy(plan, shown, table)
    order = plan.layout.order
    points = plan.bins.table[[*settings.stratify, "bin"]].iloc[plan.bins.index[order]].set_axis(order)
    y, side = plan.layout.corrected(np.asarray(study.dv)[None])[0], np.asarray(study.censored)[order]
    return VPC(
        settings,
        plan.bins.table,
        tables["percentiles"],
        tables.get("proportions"),
        tables.get("censored"),
        points.assign(x=plan.x[order], y=y, side=side).sort_index(),
        None if np.isnan(p_values).all() else band.p_value,
        plan.left_out,
        int(np.isnan(tested).sum()),
        replicates.source.endpoint,
        pd.DataFrame(drawn).std().to_numpy(),
        plan,
    )


def vpc_p_values(replicates: Replicates, y: Float[np.ndarray, "dataset observation"], **options: Any) -> Any:
    """For ``power``: a function from the number of one of these data sets to its p-values."""
    plan = plan_vpc(replicates, **options)
    shown, summarise = plan.shown, tile_function(plan.curves)
    own, tested = cells(replicates.apply(summarise, y), shown), cells(replicates.stack(summarise), shown)

    def test(index: int) -> dict[str, float]:
        band = simultaneous(own[index : index + 1], tested, shown, plan.settings.level)
        return {"": band.p_value, POINTWISE: np.fmin.reduce(band.pointwise)}

    return test


def _pooled(replicates: Replicates, plan: VPCPlan) -> Float[np.ndarray, "bin quantile"]:
    """The percentiles of all replicates together, or of as many as fit in memory."""
    layout = plan.layout
    y = np.asarray(replicates.head(max(_POOLED_VALUES // len(plan.x), 1)), float)
    flat = layout.corrected(y).T.reshape(1, -1)
    together = replace(
        layout, order=np.arange(flat.size), bounds=layout.bounds * len(y), correction=None, categories=None
    )
    if plan.limits is None or not layout.drops:
        return np.asarray(together.percentiles(flat, together.sizes))[0]
    quantifiable = ((y >= plan.limits.lower) & (y <= plan.limits.upper))[:, layout.order].T.reshape(1, -1)
    counts = np.add.reduceat(quantifiable, together.bounds[:-1], axis=1, dtype=int)
    return np.asarray(together.percentiles(np.where(quantifiable, flat, np.inf), counts))[0]


def _tidy(plan: VPCPlan, shown: dict[str, np.ndarray], columns: dict[str, np.ndarray]) -> dict[str, pd.DataFrame]:
    first = plan.layout.order[plan.layout.bounds[:-1]]
    labels = {
        "percentiles": ("percentile", np.array(plan.settings.percentiles)),
        "censored": ("side", np.array(["below", "above"])),
        "proportions": ("category", plan.categories.labels[first]),
    }
    tables, start = {}, 0
    for kind, mask in shown.items():
        (name, values), stop = labels[kind], start + mask.sum()
        own = {name: np.broadcast_to(values, mask.shape)[mask]} | {key: x[start:stop] for key, x in columns.items()}
        tables[kind] = pd.concat(
            [plan.bins.table.take(np.nonzero(mask)[0]).reset_index(drop=True), pd.DataFrame(own)], axis=1
        )
        start = stop
    return tables
