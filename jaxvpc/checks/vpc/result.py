"""The result of a visual predictive check: its arrays, its tables and its plot."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc._numerics.either import Either, EitherScalar
from jaxvpc.checks.base import Check
from jaxvpc.checks.result import Result, number
from jaxvpc.checks.vpc.options import VPCSettings
from jaxvpc.checks.vpc.plan import VPCPlan
from jaxvpc.simulation.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxvpc.plots.style import GivenAxes

_PRINTED = ("bin", "x", "n", "percentile", "category", "observed", "lower", "median", "upper", "p_value")


class VPCBands(NamedTuple):
    """What ``describe`` gives for a VPC: the columns of ``VPC.to_frame()``, followed by those of ``VPC.censored``."""

    observed: Float[Either, " cell"]
    lower: Float[Either, " cell"]
    median: Float[Either, " cell"]
    upper: Float[Either, " cell"]
    lower_se: Float[Either, " cell"]
    upper_se: Float[Either, " cell"]
    simultaneous_lower: Float[Either, " cell"]
    simultaneous_upper: Float[Either, " cell"]
    simultaneous_se: Float[Either, " cell"]
    p_values: Float[Either, " cell"]
    """The tables' ``p_value``, adjusted for all cells."""
    p_value: EitherScalar | float
    """For all cells together."""


@dataclass(frozen=True, repr=False, eq=False)
class VPC(Result):
    """What ``vpc`` returns. It also stands for its own check, with these bins and corrections, in ``expected``."""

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
    quantifiable_only: bool
    """Whether the percentiles leave out the values beyond a limit."""
    deviations: Float[np.ndarray, " cell"]
    """The replicates' SD in each row of ``to_frame()``, and then of ``censored``."""
    _check: Check

    def _as_check(self) -> Check:
        return self._check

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
        ax: "GivenAxes" = None,
        log_y: bool = False,
        log_x: bool = False,
        points: bool = True,
        xlabel: str | None = None,
        ylabel: str | Mapping[Hashable, str] | None = None,
    ) -> "Figure":
        """Draw one panel for each stratum, with one for the censored fraction under it.

        Args:
            ax: A matplotlib Axes for each panel. By default, those of a new figure.
            log_y, log_x: Whether that axis is logarithmic.
            points: Whether to draw the observations.
            xlabel, ylabel: Give units here. ``ylabel`` may be a dict by endpoint.

        Returns:
            The figure.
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
            name += "- and variability-corrected VPC" if settings.variability else "-corrected VPC"
        if self.quantifiable_only:
            name += " of quantifiable data"
        verdict = "" if self.p_value is None else f"; p = {number(self.p_value)}"
        return [f"{name}, {settings.count:,} replicates{verdict}", f"Target: {settings.target}"]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        settings, table = self.settings, self.to_frame()
        outside = sum(int(x["outside"].sum()) for x in (table, self.censored) if x is not None)
        level = f"{100 * settings.level:g}%"
        lines = [
            *self._title(),
            f"lower to upper: the replicates' central {level}, bin by bin",
            f"The Monte Carlo error of those edges is about {self.edge_error:.0%} of the band's width",
        ]
        if self.p_value is not None:
            lines.append(f"Cells outside the simultaneous {level} band: {outside}. p_value allows for all cells")
        if self.left_out:
            lines.append(f"Left out on both sides: {self.left_out:,} records with PRED ≤ {settings.lower_bound:g}")
        if self.undefined:
            lines.append(f"{self.undefined:,} cells of the replicates had no quantifiable value, and were left out")
        names = [name for name in (*settings.stratify, *_PRINTED) if name in table and table[name].notna().any()]
        return lines, table[names].rename(columns={"x": f"median {settings.x}"})


def tabulate(
    settings: VPCSettings,
    run: Run,
    plan: VPCPlan,
    bands: VPCBands,
    tested: Float[np.ndarray, "replicate cell"],
    shaded: Float[np.ndarray, "replicate cell"],
    check: Check,
) -> VPC:
    """Give each cell's numbers their bin and their curve."""
    columns = {name: np.asarray(values) for name, values in bands._asdict().items()}
    columns["p_value"] = columns.pop("p_values")
    numbers = pd.DataFrame(columns).assign(outside=columns["p_value"] <= round(1 - settings.level, 12))
    tables, start = {}, 0
    for kind, labels in plan.labels(tuple(settings.percentiles)).items():
        own = numbers[start : start + len(labels)].reset_index(drop=True)
        tables[kind], start = pd.concat([labels, own], axis=1), start + len(labels)

    study, order = run.study, plan.layout.order
    points = plan.bins.table[[*settings.stratify, "bin"]].iloc[plan.bins.index[order]].set_axis(order)
    y, side = plan.layout.corrected(np.asarray(study.dv)[None])[0], np.asarray(study.censored)[order]
    return VPC(
        settings,
        plan.bins.table,
        tables["percentiles"],
        tables.get("proportions"),
        tables.get("censored"),
        points.assign(x=plan.x[order], y=y, side=side).sort_index(),
        None if np.isnan(float(bands.p_value)) else float(bands.p_value),
        plan.left_out,
        int(np.isnan(tested).sum()),
        run.source.endpoint,
        plan.limits is not None and plan.layout.drops,
        pd.DataFrame(shaded).std().to_numpy(),
        check,
    )
