"""Each replicate's summary, in a form whose mean derivative is that of the summary's expectation.

Three devices do this. A summary that is continuous in the draws is differentiated through them. A count is
replaced by its probability given the effects. Where values jump, as discrete ones do and censored ones that are
left out, the summary is weighted by the likelihood of the values that it was made from.

No replicate's summary depends on the others in its tile. Jumps in a user's own code are left to ``differences``.
"""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxvpc._numerics.segments import sum_within
from jaxvpc.checks.statistics.base import Statistic
from jaxvpc.checks.statistics.counts import Count, CountPast
from jaxvpc.checks.statistics.custom import Custom
from jaxvpc.checks.statistics.moments import Mean, Quantile
from jaxvpc.checks.vpc.plan import VPCPlan
from jaxvpc.engine.prediction import predict_columns
from jaxvpc.inference.implicit import implicit_solution
from jaxvpc.inference.modes import find_modes
from jaxvpc.inference.posterior import Posterior
from jaxvpc.model.predicted import Predicted
from jaxvpc.model.refusal import no_derivative
from jaxvpc.model.residual import Error
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.simulation.targets import Conditional
from jaxvpc.study.censoring import ABOVE, Limits
from jaxvpc.study.study import censor
from jaxvpc.summaries.derivatives.thresholds import Origin, Threshold, find_thresholds
from jaxvpc.summaries.units import Units

Tile = Float[Array, "replicate observation"]
Cells = Float[Array, "replicate cell"]
_WIDTH = 0.05
"""Of a smoothed step, in SDs of what it is a step in."""


class Spread(NamedTuple):
    """How much the values that are counted vary. It is measured once, and serves every replicate."""

    sd: Float[Array, "1 unit"]
    log_sd: Float[Array, "1 unit"]
    """That of their logarithms, or NaN where some are not positive."""
    noisy: Bool[Array, "1 unit"] | None = None
    """For records: the residual error alone blurs a threshold by more than a smoothed step would."""


class Summaries(NamedTuple):
    value: Cells
    log_likelihood: Cells | None = None
    """Of the draws behind each cell that are held fixed in its derivative, if there are any."""


class Smooth(abc.ABC):
    cells: pd.DataFrame

    @property
    @abc.abstractmethod
    def counts(self) -> bool:
        """Whether it counts values past a threshold, and so needs their ``Spread``."""

    def spread(self, simulator: Simulator, predicted: Predicted, y: Tile) -> Spread:
        between, within = (x.var(axis=0, keepdims=True) for x in (predicted.value, y - predicted.value))
        return _spread_of(y)._replace(noisy=within > _WIDTH**2 * between)

    @property
    def has_kinks(self) -> bool:
        """Whether the library's own part of it has slopes that jump in the values, as a percentile's do."""
        return True

    def thresholds(self, simulator: Simulator, replicates: tuple[Predicted, Tile] | None) -> list[Threshold]:
        """Where a user's own statistic jumps in each replicate's values. Without any, the values mean nothing."""
        return []

    @abc.abstractmethod
    def of_values(self, y: Tile, side: Any) -> Cells:
        """Of data sets that are already censored."""

    @abc.abstractmethod
    def of_replicates(self, simulator: Simulator, predicted: Predicted, y: Tile, spread: Spread | None) -> Summaries:
        """``spread`` is None unless it ``counts``."""


def _spread_of(values: Float[Array, "replicate unit"]) -> Spread:
    def sd(x: Array) -> Array:
        """A unit that does not vary, as in a single data set, takes the SD of all units together."""
        own, pooled = jnp.nanstd(x, axis=0, keepdims=True), jnp.nanstd(x)
        return jnp.where(own > 0, own, jnp.where(pooled > 0, pooled, 1.0))

    values = lax.stop_gradient(values)
    positive = (values > 0).all(axis=0, keepdims=True)
    return Spread(sd(values), jnp.where(positive, sd(jnp.log(jnp.where(positive, values, jnp.nan))), jnp.nan))


def _step(values: Float[Array, "replicate unit"], threshold: Any, direction: int, spread: Spread) -> Array:
    """1 past the threshold, with the derivative of a sigmoid. That is on the log scale, where there is one."""
    logs = ~jnp.isnan(spread.log_sd) & (threshold > 0)
    positive = logs & (values > 0)
    ratio = jnp.log(jnp.where(positive, values, 1.0) / jnp.where(positive, threshold, 1.0))
    gap = jnp.where(logs, ratio, jnp.where(jnp.isnan(values), 0.0, values - threshold))
    soft = jax.nn.sigmoid(direction * gap / (_WIDTH * jnp.where(logs, spread.log_sd, spread.sd)))
    return (direction * (values - threshold) > 0).astype(float) + (soft - lax.stop_gradient(soft))


def _past(predicted: Predicted, y: Tile, threshold: Any, direction: int, spread: Spread | None) -> Tile:
    """Each record's probability of lying past a threshold. With little or no residual error that is itself a step."""
    assert spread is not None
    threshold = jnp.broadcast_to(jnp.asarray(threshold, float), y.shape)
    finite, never = jnp.isfinite(threshold), (direction * threshold < 0).astype(float)
    threshold = jnp.where(finite, threshold, 1.0)
    step = _step(y, threshold, direction, spread)
    if all(type(error).cdf is not Error.cdf for error in predicted.errors):
        wide = predicted.discrete() | jnp.asarray(spread.noisy)
        safe, level = predicted.restricted_to(wide, threshold)
        step = jnp.where(wide, jnp.exp(safe.log_tail(level, jnp.full(y.shape, float(direction)))), step)
    return jnp.where(finite, step, never)


def hold_draws(predicted: Predicted, y: Tile, *, everywhere: bool) -> tuple[Tile, Tile | None]:
    """The values, with discrete ones or all held fixed, and the log-likelihood of each that is held."""
    if not everywhere and not any(error.discrete for error in predicted.errors):
        return y, None
    fixed = lax.stop_gradient(y)
    held = (predicted.discrete() | everywhere) & jnp.isfinite(lax.stop_gradient(predicted).log_likelihood(fixed, None))
    safe, level = predicted.restricted_to(held, fixed)
    if everywhere:
        # A value with no residual error has no likelihood, so nothing accounts for its passing a limit.
        y += no_derivative(y, ~held & (fixed != 0))
    return jnp.where(held, fixed, y), jnp.where(held, safe.log_likelihood(level, None), 0.0)


def _censored(y: Tile, limits: Limits | None) -> tuple[Tile, Any]:
    return (y, None) if limits is None else censor(y, limits)


@dataclass(frozen=True, eq=False)
class OfStatistic(Smooth):
    statistic: Statistic
    units: Units
    limits: Limits | None
    subject: np.ndarray
    cells: pd.DataFrame

    @property
    def counts(self) -> bool:
        return isinstance(self.statistic, Count)

    @property
    def _counts_records(self) -> bool:
        return isinstance(self.statistic, CountPast) and self.statistic.of in ("dv", "trough", "cmax")

    def spread(self, simulator: Simulator, predicted: Predicted, y: Tile) -> Spread:
        if self._counts_records:
            return super().spread(simulator, predicted, y)
        return self._spread_of_units(self._unit_values(simulator, predicted, y)[0])

    def _spread_of_units(self, values: Float[Array, "replicate unit"]) -> Spread:
        spread = _spread_of(values)
        return spread._replace(log_sd=jnp.nan * spread.sd) if self.statistic.of == "residual" else spread

    @property
    def has_kinks(self) -> bool:
        statistic = self.statistic
        bends = isinstance(statistic, Quantile) or statistic.of == "cmax" or self.limits is not None
        return bends and not self._counts_records

    def thresholds(self, simulator: Simulator, replicates: tuple[Predicted, Tile] | None) -> list[Threshold]:
        statistic, limits = self.statistic, self.limits
        if type(statistic).reduce.__module__.startswith("jaxvpc.") and not isinstance(statistic, Custom):
            return []
        if replicates is None:
            values, side = self.units.values(*_censored(jnp.ones((1, len(self.subject))), limits))
        else:
            values, side = self._unit_values(simulator, *replicates)
        source = Origin.DRAWN | Origin.PARAMETER | (Origin.NOTHING if limits is None else Origin.CENSORED)
        # Until a lagged dose arrives, a value may be exactly zero.
        if simulator.plan.blocks.clock is not None or (limits is not None and not np.all(limits)):
            source |= Origin.FLAT

        def of_one(values: Array, side: Array | None) -> list[Threshold]:
            row = values[None], None if side is None else side[None]
            found = find_thresholds(lambda x, side: statistic.reduce(x, side, self.units), row, (source, source))
            return found.thresholds

        return jax.vmap(of_one)(values, side)

    def of_values(self, y: Tile, side: Any) -> Cells:
        values, side = self.units.values(y, side)
        return self._reduce(values, side, self._spread_of_units(values) if self.counts else None)

    def _reduce(self, values: Float[Array, "replicate unit"], side: Any, spread: Spread | None) -> Cells:
        value = self.statistic.reduce(values, side, self.units)
        if not isinstance(self.statistic, Count) or spread is None:
            return jnp.asarray(value)
        soft = sum_within(sum(_step(values, *edge, spread) for edge in self.statistic.edges), self.units.bounds)
        return value + (soft - lax.stop_gradient(soft))

    def of_replicates(self, simulator: Simulator, predicted: Predicted, y: Tile, spread: Spread | None) -> Summaries:
        statistic, units = self.statistic, self.units
        if isinstance(statistic, CountPast) and self._counts_records:
            share = _past(predicted, y, statistic.threshold, statistic.direction, spread)[:, units.order]
            if statistic.of == "cmax":
                # Given the effects, a subject's records are independent.
                under = jnp.maximum(1 - share if statistic.direction == ABOVE else share, 1e-30)
                share = jnp.exp(sum_within(jnp.log(under), units.members))
                share = 1 - share if statistic.direction == ABOVE else share
            return Summaries(sum_within(share, units.bounds))

        linear = type(statistic) is Mean and statistic.of in ("dv", "trough", "auc") and self.limits is None
        if linear and all(error.discrete and type(error).moments is not Error.moments for error in predicted.errors):
            # A mean of discrete outcomes moves as the mean of their expectations does, with far less noise.
            mean = predicted.moments()[0]
            return Summaries(self.of_values(lax.stop_gradient(y) + (mean - lax.stop_gradient(mean)), None))

        residual = statistic.of == "residual"
        y, likelihoods = hold_draws(predicted, y, everywhere=residual and self.limits is not None)
        value = self._reduce(*self._unit_values(simulator, predicted, y), spread)
        if likelihoods is None:
            return Summaries(value)
        if residual:
            # Through the estimated effects, a residual depends on records that were not chosen too.
            return Summaries(value, jnp.broadcast_to(likelihoods.sum(axis=1, keepdims=True), value.shape))
        group = np.cumsum(self.cells["element"].to_numpy() == 0) - 1 if "element" in self.cells else slice(None)
        return Summaries(value, sum_within(likelihoods[:, units.order], units.members[units.bounds])[:, group])

    def _unit_values(self, simulator: Simulator, predicted: Predicted, y: Tile) -> tuple[Array, Array | None]:
        """What the statistic is given, from uncensored replicates, and the side that each value is censored on."""
        y, side = _censored(y, self.limits)
        residual = self.statistic.of == "residual"
        return self.units.values(self.residuals(simulator, predicted, y, side) if residual else y, side)

    def residuals(self, simulator: Simulator, predicted: Predicted, y: Tile, side: Any) -> Tile:
        model, plan = simulator.model, simulator.plan
        if model.effects.names and not isinstance(simulator.target, Conditional):
            posterior = Posterior(model, plan, self.subject, y.T, None if side is None else side.T)
            start = jnp.zeros((len(model.effects.names), plan.subjects, len(y)))
            u = find_modes(posterior.constant(), start, jnp.ones(1, bool)).u
            eta = posterior.effects(implicit_solution(posterior.without_impossible(u), u))
            predicted = predict_columns(model, plan, eta).map(lambda x: x.T)
        usable = jnp.isfinite(lax.stop_gradient(predicted).standardise(lax.stop_gradient(y)))
        usable = usable if side is None else usable & (side == 0)
        safe, level = predicted.restricted_to(usable, y)
        return jnp.where(usable, safe.standardise(level), jnp.nan)


@dataclass(frozen=True, eq=False)
class OfVPC(Smooth):
    """The bins and the corrections stay as they were made."""

    plan: VPCPlan
    cells: pd.DataFrame

    def _flat(self, curves: dict[str, Any]) -> Cells:
        shown = self.plan.shown
        return jnp.concatenate([curves[kind][:, *np.nonzero(shown[kind])] for kind in curves if kind in shown], axis=1)

    def of_values(self, y: Tile, side: Any) -> Cells:
        curves = self.plan.layout.curves(y, side)
        percentiles = jnp.where(jnp.isinf(curves.percentiles), jnp.nan, curves.percentiles)
        return self._flat({"percentiles": percentiles, "proportions": curves.proportions, "censored": curves.censored})

    @property
    def counts(self) -> bool:
        return self.plan.limits is not None or self.plan.layout.categories is not None

    def of_replicates(self, simulator: Simulator, predicted: Predicted, y: Tile, spread: Spread | None) -> Summaries:
        layout, limits = self.plan.layout, self.plan.limits
        drops = limits is not None and layout.drops

        def fraction(threshold: Any, direction: int) -> Array:
            shares = _past(predicted, y, threshold[None], direction, spread)
            return jnp.asarray(layout.fraction(shares[:, layout.order]))

        held, likelihoods = hold_draws(predicted, y, everywhere=drops)
        percentiles = jnp.asarray(layout.curves(held, _censored(held, limits if drops else None)[1]).percentiles)
        curves = {"percentiles": percentiles}
        if layout.categories is not None:
            ranges = self.plan.categories.limits.transpose(1, 2, 0)
            curves["proportions"] = jnp.stack(
                [1 - fraction(low, -1) - fraction(high, 1) for low, high in ranges], axis=-1
            )
        if limits is not None:
            curves["censored"] = jnp.stack([fraction(limits.lower, -1), fraction(limits.upper, 1)], axis=-1)
        if likelihoods is None:
            return Summaries(self._flat(curves))
        # The fractions are probabilities already, so only the percentiles are weighted.
        weights = {kind: jnp.zeros_like(values) for kind, values in curves.items()}
        weights["percentiles"] += sum_within(likelihoods[:, layout.order], layout.bounds)[..., None]
        return Summaries(self._flat(curves), self._flat(weights))
