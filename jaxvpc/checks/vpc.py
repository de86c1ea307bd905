"""The visual predictive check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.checks.result import Result, require_level
from jaxvpc.data.binning import Binned, Bins, bin_observations, split
from jaxvpc.data.selection import as_names
from jaxvpc.data.study import censor
from jaxvpc.errors import StudyError, require_choice
from jaxvpc.simulation.replicates import Replicates, require_replicates, tile_function
from jaxvpc.statistics.correction import Affine, log_prediction_correction, prediction_correction
from jaxvpc.statistics.curves import Curves, Layout
from jaxvpc.statistics.quantiles import Method, column_quantiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Correction = Literal["prediction", "log-prediction"]
_OWN_COLUMNS = ("bin", "left", "right", "x", "y", "n", "percentile", "side", "observed", "lower", "median", "upper")


@dataclass(frozen=True)
class VPCSettings:
    x: str
    bins: Any
    stratify: tuple[str, ...]
    percentiles: tuple[float, ...]
    level: float
    correction: Correction | None
    lower_bound: float
    quantile_method: Method
    count: int
    target: str


@dataclass(frozen=True, repr=False, eq=False)
class VPC(Result):
    settings: VPCSettings
    bins: pd.DataFrame
    """One row for each bin: its stratum, number, edges, median x and count."""
    percentiles: pd.DataFrame
    censored: pd.DataFrame | None
    """The fraction below or above the limits in each bin, if the study has limits."""
    points: pd.DataFrame
    """Each observation that was used: its stratum, bin, x, value after correction, and censoring."""
    left_out: int
    """How many records prediction correction left out, their PRED being at or below the lower bound."""

    def to_frame(self) -> pd.DataFrame:
        """One row for each bin and percentile: the observed value, and the replicates' median and band."""
        return self.percentiles.copy()

    def plot(
        self,
        *,
        ax: Any = None,
        log_y: bool = False,
        log_x: bool = False,
        points: bool = True,
        xlabel: str | None = None,
        ylabel: str | None = None,
    ) -> "Figure":
        """Draw one panel for each stratum, with one for the censored fraction under it.

        ``ax`` takes one matplotlib Axes for each panel. Give units in ``xlabel`` and ``ylabel``.
        """
        from jaxvpc.plots.vpc import plot_vpc

        corrected = self.settings.correction is not None
        return plot_vpc(
            self.percentiles,
            self.censored,
            self.points if points else None,
            strata=self.settings.stratify,
            level=self.settings.level,
            title=self._title(),
            ax=ax,
            log_x=log_x,
            log_y=log_y,
            xlabel=self.settings.x if xlabel is None else xlabel,
            ylabel=("Prediction-corrected DV" if corrected else "DV") if ylabel is None else ylabel,
        )

    def _title(self) -> list[str]:
        settings = self.settings
        name = "VPC" if settings.correction is None else "Prediction-corrected VPC"
        if settings.correction is not None and self.censored is not None:
            name += " of quantifiable data"
        return [f"{name}, {settings.count:,} replicates", f"Target: {settings.target}"]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        settings = self.settings
        lines = [
            *self._title(),
            f"lower to upper: the replicates' central {100 * settings.level:g}%, bin by bin",
        ]
        if self.left_out:
            lines.append(f"Left out on both sides: {self.left_out:,} records with PRED ≤ {settings.lower_bound:g}")
        return lines, self.percentiles.drop(columns=["left", "right"]).rename(columns={"x": f"median {settings.x}"})


def vpc(
    replicates: Replicates,
    *,
    x: str = "TIME",
    bins: Bins = "auto",
    stratify: str | Sequence[str] | None = None,
    percentiles: Sequence[float] = (5, 50, 95),
    level: float = 0.95,
    correction: Correction | None = None,
    lower_bound: float = 0.0,
    quantile_method: Method = "linear",
) -> VPC:
    """Set percentiles of the observed data, bin by bin, against the same percentiles of each replicate.

    Args:
        x: The column to bin by, such as TIME, TAD or a covariate.
        bins: ``"auto"``, a number of bins, or their edges. Values outside the edges get outer bins.
        stratify: Columns whose combinations are binned and drawn apart.
        percentiles: From 0 to 100.
        level: The share of the replicates that each band covers.
        correction: ``"prediction"`` scales each value by its bin's median PRED over its own PRED.
            ``"log-prediction"`` is the same for DV and predictions that are logarithms.
        lower_bound: The least value that a prediction can take, for ``"prediction"``.
        quantile_method: ``"linear"`` (R's type 7) or ``"weibull"`` (type 6).
    """
    require_replicates(replicates)
    settings = VPCSettings(
        x=x,
        bins=bins if isinstance(bins, str) else np.array(bins).tolist(),
        stratify=as_names(stratify, _OWN_COLUMNS),
        percentiles=tuple(np.unique(np.asarray(percentiles, float)).tolist()),
        level=level,
        correction=correction,
        lower_bound=float(lower_bound),
        quantile_method=quantile_method,
        count=replicates.count,
        target=replicates.source.label,
    )
    _validate(settings)
    study, design = replicates.study, replicates.study.design
    xs = design.observations.complete(x, "for the x axis")
    strata, stratum = split(design.observations, settings.stratify, "for the strata")
    used = replicates.pred > lower_bound if correction == "prediction" else np.ones(len(xs), bool)
    if not used.any():
        raise StudyError(
            f"No record has a PRED above the lower bound, {lower_bound:g}. "
            'For logarithms use correction="log-prediction".'
        )
    binned = bin_observations(xs, stratum, used, bins)
    layout = _layout(replicates, binned, settings)

    limits = design.known_limits() if design.has_limits else None
    dv, side = np.asarray(study.dv), np.asarray(study.censored)
    observed = layout.curves(dv[None], None if limits is None else side[None], mask=True)
    simulated: Curves = replicates.stack(
        tile_function(lambda y: layout.curves(y, None if limits is None else censor(y, limits)[1], mask=False))
    )

    table = pd.concat(
        [strata.iloc[binned.table["stratum"]].reset_index(drop=True), binned.table.drop(columns="stratum")],
        axis=1,
    )
    censored = None
    if limits is not None:
        censored = _tidy(table, "side", ("below", "above"), observed.censored, simulated.censored, settings)
        limited = np.tile(np.isfinite(np.stack(limits)).any(axis=1), len(table))
        censored = censored[limited].reset_index(drop=True)
    order = layout.order
    y = dv[order] if layout.correction is None else dv[order] * layout.correction.scale + layout.correction.shift
    points = table[[*settings.stratify, "bin"]].iloc[binned.index[order]].set_axis(order)
    return VPC(
        settings,
        table,
        _tidy(table, "percentile", settings.percentiles, observed.percentiles, simulated.percentiles, settings),
        censored,
        points.assign(x=xs[order], y=y, side=side[order]).sort_index(),
        left_out=int((~used).sum()),
    )


def _validate(settings: VPCSettings) -> None:
    require_choice("correction", settings.correction, (None, *get_args(Correction)))
    require_choice("quantile_method", settings.quantile_method, ("linear", "weibull"))
    percentiles = np.array(settings.percentiles)
    if not percentiles.size or not ((percentiles >= 0) & (percentiles <= 100)).all() or percentiles.max() < 1:
        raise ValueError(f"percentiles={settings.percentiles} must be on a scale of 0 to 100, as in (5, 50, 95).")
    require_level(settings.level)
    if settings.lower_bound != 0 and (settings.correction != "prediction" or not np.isfinite(settings.lower_bound)):
        raise ValueError('lower_bound= takes a finite number, and goes with correction="prediction".')


def _layout(replicates: Replicates, binned: Binned, settings: VPCSettings) -> Layout:
    order = np.argsort(binned.index, kind="stable")[(binned.index < 0).sum() :]
    affine: Affine | None = None
    if settings.correction is not None:
        pred = replicates.pred[order]
        median = pd.Series(pred).groupby(binned.index[order]).transform("median").to_numpy()
        if settings.correction == "prediction":
            affine = prediction_correction(pred, median, settings.lower_bound)
        else:
            affine = log_prediction_correction(pred, median)
    bounds = np.r_[0, np.cumsum(binned.table["n"])]
    return Layout(order, bounds, np.array(settings.percentiles) / 100, settings.quantile_method, affine)


def _tidy(
    bins: pd.DataFrame,
    name: str,
    labels: Sequence[Any],
    observed: Any,
    simulated: Float[Any, "replicate bin curve"],
    settings: VPCSettings,
) -> pd.DataFrame:
    tail = (1 - settings.level) / 2
    lower, median, upper = column_quantiles(simulated, np.array([tail, 0.5, 1 - tail]), settings.quantile_method)
    values = {"observed": observed, "lower": lower, "median": median, "upper": upper}
    cells = pd.DataFrame({name: np.tile(labels, len(bins)), **{key: x.ravel() for key, x in values.items()}})
    return pd.concat([bins.iloc[np.repeat(bins.index, len(labels))].reset_index(drop=True), cells], axis=1)
