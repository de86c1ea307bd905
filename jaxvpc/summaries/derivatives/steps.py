"""Choose the steps of central differences, from a few pilot replicates.

A step should move what it moves by a set fraction of its SD. A shorter one catches too few jumps, and a longer one
is biased by the curvature of the expectation. So the step is measured on the thresholds and on the observations,
and never on the parameter's own size, which says nothing of a logit near 0 or a probability near 1.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float, Int, Key

from jaxvpc._numerics.arrays import epsilon
from jaxvpc._numerics.either import Either
from jaxvpc.engine.plan import Plan
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.summaries.derivatives.form import Differentiable, Drawn, hold_draws
from jaxvpc.summaries.derivatives.indicators import Tile
from jaxvpc.summaries.derivatives.jumps import MOST_REGIMES, effect_thresholds, sample_thresholds, subject_thresholds
from jaxvpc.summaries.derivatives.pilot import draw_pilot, pilot_keys
from jaxvpc.summaries.derivatives.singular import draws_effects
from jaxvpc.summaries.derivatives.thresholds import Kind, Threshold

Vector = Float[Array, " parameter"]
PilotValues = Float[Array, "replicate column"]
"""One threshold's values, or their slopes."""

_PILOT_VALUES = 2**17
"""About how many values the pilot holds, which sets its number of replicates."""
_MOST_COLUMNS = 2048
"""Of one threshold's values in each replicate. More are thinned out."""
_STRETCH = 2.0
"""Effects that are this many times as large reach thresholds that few subjects pass."""
_LONGEST_SHIFT = 0.2
"""In SDs."""
_LEAST_CV = 0.3
"""Observations that hardly vary are still smooth over this fraction of their size."""
_MOST_HALVINGS = 24


class _Pilot(NamedTuple):
    """All that a step moves. Its slopes come in a second one."""

    signal: Tile
    """Each observation; or its prediction, if it is discrete."""
    log_likelihood: Tile | None
    """Of the discrete ones."""
    thresholds: list[Threshold]
    tails: list[Threshold]
    """Thresholds under stretched effects."""


def _model_thresholds(
    simulator: Simulator, key: Key[Array, ""], of_subjects: int, of_samples: int
) -> tuple[list[Threshold], list[Threshold]]:
    """The thresholds, and the tails, with this many replicates for those of subjects and for those of samples."""
    model, plan, drawn = simulator.model, simulator.plan, draws_effects(simulator)
    keys, indices = pilot_keys(key, of_subjects)
    eta = {name: jnp.broadcast_to(x, (len(x), of_subjects)) for name, x in simulator.effects(keys, indices)[0].items()}
    found = subject_thresholds(model, plan, eta, of_subjects, drawn)
    stretched = {name: _STRETCH * x for name, x in eta.items()}
    tails = subject_thresholds(model, plan, stretched, of_subjects, drawn) if found and drawn else []
    found += sample_thresholds(model, plan, {name: x[:, :of_samples] for name, x in eta.items()}, of_samples, drawn)
    if drawn:
        found += jax.vmap(lambda key: effect_thresholds(model.effects, key))(keys)
    return found, [x for x in tails if x.kind is Kind.AT_ZERO]


def shift_for(draws: Float[Either, ""], order: int) -> Float[Array, ""]:
    """How many SDs a step should move things, for a first or a higher derivative of a mean over this many subjects.

    A difference's bias falls as shift², and the noise of a first one as (draws × shift)^(-1/2). With these powers the
    bias stays well below the noise, however many draws there are.
    """
    return jnp.minimum(draws ** (-1 / 4 if order == 1 else -1 / 6), _LONGEST_SHIFT)


def choose_steps(
    form_at: Callable[[Vector], Differentiable | None],
    simulator_at: Callable[[Vector], Simulator],
    at: Vector,
    key: Key[Array, ""],
    shift: Float[Array, ""],
) -> Vector:
    """Each parameter's step to either side of ``at``, which moves things by about ``shift`` SDs.

    It is NaN where there is no derivative: on the edge of the parameter's range, or on a jump that is not random.
    """
    plan = simulator_at(at).plan
    size, of_subjects = _pilot_sizes(plan)
    # The relative error of a prediction, from rounding and from the solver.
    noise = 16 * epsilon() + plan.features.tolerance

    def pilot(x: Vector) -> _Pilot:
        simulator, form = simulator_at(x), form_at(x)
        drawn = draw_pilot(simulator, key, size)
        thresholds, tails = _model_thresholds(simulator, key, of_subjects, size)
        if form is not None:
            thresholds += form.thresholds(simulator, drawn)
        thresholds = [x for x in thresholds if x.kind is not Kind.KINK]
        log_likelihood = hold_draws(drawn.predicted, drawn.y, everywhere=False)[1]
        return _Pilot(_signal(drawn), log_likelihood, *jax.tree.map(_as_columns, (thresholds, tails)))

    centre, slopes_along = jax.linearize(pilot, at)
    scale = jnp.maximum(jnp.nanstd(centre.signal, axis=0), _LEAST_CV * jnp.nanmean(jnp.abs(centre.signal), axis=0))
    gauges = [_gauge(x, 1.0) for x in centre.thresholds] + [_gauge(x, _STRETCH) for x in centre.tails]

    def step_of(index: Int[Array, ""]) -> Float[Array, ""]:
        direction, value = jax.nn.one_hot(index, len(at), dtype=at.dtype), at[index]
        slopes = slopes_along(direction)
        # Each rate is in SDs for a unit of the parameter.
        rates = [jnp.sqrt(jnp.nanmean(slopes.signal**2, axis=0)) / scale]
        rates += [gauge(x.value) for gauge, x in zip(gauges, slopes.thresholds + slopes.tails, strict=True)]
        if slopes.log_likelihood is not None:
            rates.append(jnp.sqrt(jnp.nanmean(slopes.log_likelihood**2, axis=0)))
        rate = jnp.concatenate(rates)
        rate = jnp.where(jnp.isfinite(rate), rate, 0.0).max()
        # Only a parameter that the pilot never saw act falls back on its own size.
        first = shift * jnp.where(rate > 0, 1 / rate, jnp.where(value == 0, 1.0, jnp.abs(value)))

        def too_long(step: Float[Array, ""]) -> Bool[Array, ""]:
            def at_side(side: Float[Array, ""]) -> Tile:
                return _signal(draw_pilot(simulator_at(at + side * step * direction), key, size))

            upper, lower = lax.map(at_side, jnp.array([1.0, -1.0]))
            return _departs(centre.signal, step * slopes.signal, (upper - lower) / 2, scale, shift, noise)

        # Halve it until the observations move in a straight line. One that rounding would swallow is no step.
        least = jnp.maximum(first * 0.5**_MOST_HALVINGS, 128 * epsilon() * jnp.abs(value))
        step = lax.while_loop(lambda step: (step > least) & too_long(step), lambda step: step / 2, first)
        pairs = zip(centre.tails, slopes.tails, strict=True)
        certain = jnp.array([_is_certain(x.value, slope.value) for x, slope in pairs], bool).any()
        probability_at_its_end = certain & ((value == 0) | (value == 1))
        return jnp.where((step > least) & ~probability_at_its_end, step, jnp.nan)

    return lax.map(step_of, jnp.arange(len(at)))


def _pilot_sizes(plan: Plan) -> tuple[int, int]:
    """The replicates that are simulated in full, and those for the subjects' thresholds, which need no solving."""
    size = int(np.clip(_PILOT_VALUES // len(plan.position), 32, 256))
    if plan.subjects > MOST_REGIMES:
        return size, size
    return size, int(np.clip(_PILOT_VALUES // min(plan.blocks.subject.size, MOST_REGIMES), size, 1024))


def _signal(drawn: Drawn) -> Tile:
    """Each observation; or its prediction, if it is discrete and so has no slope."""
    return jnp.where(drawn.predicted.discrete() & jnp.isfinite(drawn.y), drawn.predicted.value, drawn.y)


def _as_columns(values: Float[Array, "replicate ..."]) -> PilotValues:
    columns = values.reshape(len(values), -1)
    return columns[:, :: math.ceil(columns.shape[1] / _MOST_COLUMNS)]


def _gauge(threshold: Threshold, stretch: float) -> Callable[[PilotValues], Float[Array, " column"]]:
    """A function from a threshold's slopes to the rate at which it moves, in SDs."""
    values = jnp.where(jnp.isfinite(threshold.value), threshold.value, jnp.nan)
    near, size, sd = ~jnp.isnan(values), jnp.nanmean(jnp.abs(values), axis=0), jnp.nanstd(values, axis=0)
    # A threshold that is not random has no SD, and is measured against its own size.
    scale = jnp.where(sd > 128 * epsilon() * size, sd / stretch, size)
    if threshold.kind is Kind.AT_ZERO:
        # Only the draws near the jump matter: those within half an SD of it, on the scale of their normal scores.
        count, half = near.sum(axis=0).astype(float), 0.5 / stretch
        # The window stays among the draws, even if the jump lies beyond them all.
        reach = jnp.maximum(special.ndtri(1 - 1.5 / count) - half, 0)
        score = jnp.clip(special.ndtri((values < 0).sum(axis=0).astype(float) / count), -reach, reach)
        ranks = special.ndtr(jnp.stack([score - half, score + half])) * (count[None] - 1)
        low, high = jnp.take_along_axis(jnp.sort(values, axis=0), jnp.round(ranks).astype(int), axis=0)
        near = (values >= low[None]) & (values <= high[None])
        # A jump that is far from every draw allows a long step.
        scale = jnp.maximum(jnp.where(high > low, high - low, scale), jnp.nanmin(jnp.abs(values), axis=0))
    return functools.partial(_rate, near, scale)


def _rate(
    near: Bool[Array, "replicate column"], scale: Float[Array, " column"], slopes: PilotValues
) -> Float[Array, " column"]:
    return jnp.nanmean(jnp.where(near, jnp.abs(slopes), jnp.nan), axis=0) / scale


def _is_certain(gaps: PilotValues, slopes: PilotValues) -> Bool[Array, ""]:
    """Whether no draw passes a threshold although the least change would make some, as at a probability of 0."""
    one_sided = (gaps >= 0).all(axis=0) | (gaps <= 0).all(axis=0)
    return (one_sided & (jnp.abs(gaps) < 1e-4 * jnp.abs(slopes)).any(axis=0)).any()


def _departs(
    centre: Tile, linear: Tile, actual: Tile, scale: Float[Array, " observation"], shift: Float[Array, ""], noise: float
) -> Bool[Array, ""]:
    """Whether a step's ``actual`` changes differ from the ``linear`` ones by more than a few random jumps explain."""
    error, moving = jnp.abs(actual - linear) - noise * jnp.abs(centre), jnp.abs(linear) > 0
    out_of_range = (jnp.isfinite(centre) & ~jnp.isfinite(actual)).any()
    curved = 2 * (moving & (error > shift**2 / 8 * jnp.abs(linear))).sum() > moving.sum()
    # Where most replicates of one record depart, the step has passed a jump or a kink that is not random.
    shared = (2 * (error > shift / 50 * scale[None]).sum(axis=0) > len(error)).any()
    # The two sides of an SD of 0 are alike, and there a difference of 0 is right.
    return out_of_range | ((curved | shared) & (jnp.abs(actual) > 0).any())
