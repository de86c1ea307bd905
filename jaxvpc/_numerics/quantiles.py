"""Quantiles within bins, for NumPy and JAX arrays alike."""

import itertools
import math
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float, Int, Real

from jaxvpc._numerics.counting import sort_rows
from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.segments import labels

Method = Literal["linear", "weibull", "inverted_cdf", "psn"]


def sort_within(
    y: Float[Either, "replicate observation"], bounds: Int[np.ndarray, " bound"]
) -> Float[Either, "replicate observation"]:
    """Sort each stretch of columns between two bounds. A NumPy array is sorted in place."""
    if isinstance(y, np.ndarray):
        for start, stop in itertools.pairwise(bounds.tolist()):
            y[:, start:stop].sort()
        return y
    return jax.lax.sort((jax.numpy.broadcast_to(labels(bounds), y.shape), y), num_keys=2, is_stable=False)[1]


def sorted_quantiles(
    y: Float[Either, "replicate observation"],
    starts: Int[np.ndarray, " bin"],
    counts: Int[Either, "#replicate bin"],
    probabilities: Float[np.ndarray, " quantile"],
    method: Method = "linear",
) -> Float[Either, "replicate bin quantile"]:
    """Quantiles of ``counts`` sorted values from each start: R's type 7 (linear), 6 (Weibull) or 1 (inverted CDF).

    PsN takes the nearest value, but the ordinary median. A quantile of no values is NaN, and one that touches an
    infinite value is that value.
    """
    xp = namespace(y, counts)
    lower, weight = _positions(counts, probabilities, method)
    index = starts.astype(lower.dtype)[None, :, None] + lower
    low, high = _take(y, index), _take(y, index + (weight > 0).astype(index.dtype))
    finite = xp.isfinite(low) & xp.isfinite(high)
    infinite_one = xp.where(xp.isfinite(low), high, low)
    # Infinities are kept out of the arithmetic, where they would make NaN of values and of gradients.
    low, high = xp.where(finite, low, 0.0), xp.where(finite, high, 0.0)
    quantiles = xp.where(finite, low + weight.astype(y.dtype) * (high - low), infinite_one)
    return xp.where(counts[..., None] > 0, quantiles, np.nan)


def _take(
    y: Float[Either, "replicate observation"], index: Int[Either, "#replicate bin quantile"]
) -> Float[Either, "replicate bin quantile"]:
    xp, shape = namespace(y, index), (len(y), *index.shape[1:])
    columns = xp.broadcast_to(index, shape).reshape(len(y), math.prod(shape[1:]))
    return xp.take_along_axis(y, columns, axis=1).reshape(shape)


def _positions(
    counts: Int[Either, "replicate bin"], probabilities: Float[np.ndarray, " quantile"], method: Method
) -> tuple[Int[Either, "replicate bin quantile"], Float[Either, "replicate bin quantile"]]:
    """The zero-based order statistic at or below each quantile, and the weight of the next one."""
    xp = namespace(counts)
    n = counts[..., None].astype(float)
    p = probabilities[None, None]
    if method == "weibull":
        position = (n + 1) * p - 1
    elif method == "inverted_cdf":
        position = n * p - 1
    else:
        position = (n - 1) * p
    # A position that misses a whole number by no more than rounding, as 100 * 0.07 does, is that number.
    rounding = 2 * xp.finfo(position.dtype).eps * n
    if method == "psn":
        position = xp.where(p == 0.5, position, xp.floor(position + 0.5 + rounding))
    position = xp.clip(position, 0, xp.maximum(n - 1, 0))
    nearest = xp.round(position)
    whole = xp.abs(position - nearest) <= rounding
    lower = xp.where(whole, nearest, xp.floor(position))
    if method == "inverted_cdf":
        return xp.where(whole, lower, lower + 1).astype(int), xp.zeros_like(lower)
    return lower.astype(int), xp.where(whole, 0.0, position - lower)


def column_quantiles(
    values: Real[Either, "replicate *cell"],
    probabilities: Float[np.ndarray, " quantile"],
    method: Method = "linear",
) -> Float[Either, "quantile *cell"]:
    """Each cell's quantiles over the replicates in which it is not NaN."""
    xp = namespace(values)
    cells = sort_rows(values.reshape(len(values), -1).T)
    counts = (~xp.isnan(cells)).sum(axis=1, keepdims=True)
    quantiles = sorted_quantiles(cells, np.zeros(1, int), counts, probabilities, method)
    return quantiles[:, 0].T.reshape(len(probabilities), *values.shape[1:])


def quantile_errors(
    values: Float[Either, "replicate cell"], probabilities: Float[Either, "quantile #cell"]
) -> Float[Either, "quantile cell"]:
    """The Monte Carlo SE of each cell's quantiles: half the distance between those one binomial SD to either side.

    It is NaN where either of those is infinite.
    """
    xp = namespace(values, probabilities)
    ordered, p = xp.sort(values, axis=0), probabilities.astype(float)
    size = xp.maximum((~xp.isnan(values)).sum(axis=0, keepdims=True), 1).astype(float)
    # The number of replicates below a quantile is binomial. This is its SD, and at least one place.
    reach = xp.sqrt(xp.maximum(size * p * (1 - p), 1))
    low, high = (xp.clip(xp.round((size - 1) * p + side * reach), 0, size - 1) for side in (-1, 1))
    lower, upper = (xp.take_along_axis(ordered, place.astype(int), axis=0) for place in (low, high))
    distance = xp.where(xp.isinf(upper), np.nan, upper) - xp.where(xp.isinf(lower), np.nan, lower)
    # The places are rounded and clipped, so the slope between them is scaled back to one SD.
    return distance.astype(float) * reach / xp.maximum(high - low, 1)
