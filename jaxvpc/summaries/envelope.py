"""A band that holds in all cells at once, and its test, for NumPy and JAX arrays alike.

The observed curve, in row 0, is pooled with the replicates' (see ``_numerics/ranks.py``). Whole curves are put in order
from the most extreme to the most typical. A curve's *depth* is its place in that order: the number of curves that are
at least as extreme. The band is the range of the curves that remain once the most extreme share α is set aside.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from jaxvpc._numerics.counting import as_share, count_at_most
from jaxvpc._numerics.either import Either, EitherScalar, namespace
from jaxvpc._numerics.ranks import count_as_extreme, extremeness

_DISTANCE_HANDICAP = 4
"""Ranks alone cannot tell a gross error in one cell from a slight one, so the largest z-score may overrule them.

It does so where it puts a curve more than this many times nearer to the extreme end than the ranks do.
"""

_SAME_DISTANCE = {np.dtype(np.float32): 4e-6, np.dtype(np.float64): 1e-12}
"""z-scores this close are tied. Two cells with the same few values have equal ones, which rounding must not split."""

_LEAST_SPREAD = 1e-12
"""A cell whose SD is at most this share of its largest value is constant but for rounding, and has no z-scores."""


class Envelope(NamedTuple):
    """The simultaneous band, and the observed curve's p-values."""

    lower: Float[Either, " cell"]
    upper: Float[Either, " cell"]
    p_values: Float[Either, " cell"]
    """Adjusted for all cells. A cell is outside the band exactly where this is at most α."""
    pointwise: Float[Either, " cell"]
    """Each cell's two-sided p-value, as if it were the only cell."""

    @property
    def p_value(self) -> EitherScalar:
        """The p-value of the whole curve: the smallest of ``p_values``, or NaN if all are."""
        xp = namespace(self.p_values)
        # Sorting puts NaN last. NumPy's nanmin would warn where all are NaN.
        return xp.take(xp.sort(self.p_values), 0, axis=-1)


def envelope(curves: Real[Either, "dataset cell"], smooth: Bool[Either, " cell"], alpha: float) -> Envelope:
    """The band that the observed curve leaves, anywhere, with probability at most ``alpha`` if the model is right.

    ``smooth`` marks the cells that have z-scores. An infinite value has a rank alone, and NaN is never extreme.
    ``alpha`` is a Python number, also under ``jit``.
    """
    xp = namespace(curves, smooth)
    # NumPy works down the columns, so each is laid out in one piece.
    curves = np.asfortranarray(curves, float) if xp is np else jnp.asarray(curves, float)
    size = len(curves)
    depth, pointwise = _depth_and_pointwise(curves, smooth)

    # A cell stays in the band for as long as some curve at or below it does, and some curve at or above it.
    deepest_below = xp.where(curves <= curves[:1], depth[:, None], 0).max(axis=0)
    deepest_above = xp.where(curves >= curves[:1], depth[:, None], 0).max(axis=0)
    p_values = as_share(xp.minimum(deepest_below, deepest_above), size)

    # Depths are compared as integers, so that precision cannot move the band. 1 - 0.9 is just short of 0.1: round it.
    set_aside = int(np.count_nonzero(np.arange(1, size + 1) / size <= round(alpha, 12)))
    inside = ~xp.isnan(curves)
    inside &= depth[:, None] > set_aside
    lower = xp.min(curves, axis=0, where=inside, initial=xp.inf)
    upper = xp.max(curves, axis=0, where=inside, initial=-xp.inf)
    empty = lower > upper
    return Envelope(xp.where(empty, xp.nan, lower), xp.where(empty, xp.nan, upper), p_values, pointwise)


def _depth_and_pointwise(
    curves: Float[Either, "dataset cell"], smooth: Bool[Either, " cell"]
) -> tuple[Int[Either, " dataset"], Float[Either, " cell"]]:
    """Each curve's depth, and the observed curve's p-value in each cell."""
    xp = namespace(curves)
    shares = extremeness(curves, "two-sided")
    by_rank = count_as_extreme(shares)
    distance = _largest_z_scores(curves, smooth)
    nearer = xp.searchsorted(xp.sort(distance), distance * (1 - _SAME_DISTANCE[distance.dtype]))
    by_distance = (len(curves) - nearer).astype(np.int32)
    # The smaller of two counts is no longer a count, so the curves are counted again by it.
    return count_at_most(xp.minimum(by_rank, _DISTANCE_HANDICAP * by_distance)), shares[0].copy()


def _largest_z_scores(
    curves: Float[Either, "dataset cell"], smooth: Bool[Either, " cell"]
) -> Float[Either, " dataset"]:
    """How many SDs each curve lies from the mean, in the smooth cell where that is most. Only finite values count."""
    if not isinstance(curves, np.ndarray):
        z_scores = jax.vmap(_z_scores_jax)(curves.T)
        return jnp.max(z_scores, axis=0, where=smooth[:, None], initial=0.0)
    largest = np.zeros(len(curves))
    for cell in np.flatnonzero(smooth):
        column = curves[:, cell]
        finite = np.isfinite(column)
        known = column[finite]
        if known.size and (spread := known.std()) > _LEAST_SPREAD * np.abs(known).max():
            largest[finite] = np.maximum(largest[finite], np.abs(known - known.mean()) / spread)
    return largest


def _z_scores_jax(column: Float[Array, " dataset"]) -> Float[Array, " dataset"]:
    """One cell's absolute z-scores, or 0 where there is none, with the care that float32 needs."""
    finite = jnp.isfinite(column)
    # Measured from one of its own values, a constant column is exactly 0, however its mean would round.
    shifted = column - column[jnp.argmax(finite)]
    deviations = jnp.where(finite, jnp.abs(shifted - jnp.mean(shifted, where=finite)), 0.0)
    # Scaled, the squares neither overflow nor vanish.
    scale = deviations.max()
    spread = scale * jnp.sqrt(jnp.mean((deviations / scale) ** 2, where=finite))
    varies = spread > _LEAST_SPREAD * jnp.max(jnp.abs(column), where=finite, initial=0.0)
    return jnp.where(varies, deviations / spread, 0.0)
