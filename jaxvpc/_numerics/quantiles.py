"""Quantiles within bins, for NumPy and JAX arrays alike."""

import itertools
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxvpc._numerics.segments import labels

Method = Literal["linear", "weibull", "inverted_cdf", "psn"]
Either = Array | np.ndarray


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
    xp: Any = y.__array_namespace__()
    lower, weight = _positions(counts, probabilities, method)
    index = starts[None, :, None] + lower
    shape = (len(y), *index.shape[1:])

    def at(index: Any) -> Any:
        return xp.take_along_axis(y, xp.broadcast_to(index, shape).reshape(len(y), -1), axis=1).reshape(shape)

    low, high = at(index), at(index + (weight > 0).astype(index.dtype))
    finite, beyond = xp.isfinite(low) & xp.isfinite(high), xp.where(xp.isfinite(low), high, low)
    low, high = xp.where(finite, low, 0.0), xp.where(finite, high, 0.0)
    return xp.where(
        counts[..., None] > 0, xp.where(finite, low + weight.astype(y.dtype) * (high - low), beyond), np.nan
    )


def _positions(counts: Any, probabilities: np.ndarray, method: Method) -> tuple[Any, Any]:
    """The zero-based order statistic at or below each quantile, and the weight of the next one."""
    xp = counts.__array_namespace__()
    n = counts[..., None].astype(float)
    p = probabilities[None, None]
    position = {"weibull": (n + 1) * p - 1, "inverted_cdf": n * p - 1}.get(method, (n - 1) * p)
    if method == "psn":
        position = xp.where(p == 0.5, position, xp.floor(position + 0.5 + 2 * xp.finfo(position.dtype).eps * n))
    position = xp.clip(position, 0, xp.maximum(n - 1, 0))
    nearest = xp.round(position)
    exact = xp.abs(position - nearest) <= 2 * xp.finfo(position.dtype).eps * n
    lower = xp.where(exact, nearest, xp.floor(position))
    if method == "inverted_cdf":
        return (lower + (~exact).astype(lower.dtype)).astype(int), xp.zeros_like(lower)
    return lower.astype(int), xp.where(exact, 0.0, position - lower)


def column_quantiles(
    values: Float[np.ndarray, "replicate *cell"],
    probabilities: Float[np.ndarray, " quantile"],
    method: Method = "linear",
) -> Float[np.ndarray, "quantile *cell"]:
    """Each cell's quantiles over the replicates in which it is not NaN."""
    rows = np.array(values.reshape(len(values), -1).T, float, order="C")
    rows.sort()
    counts = (~np.isnan(rows)).sum(axis=1, keepdims=True)
    quantiles = sorted_quantiles(rows, np.zeros(1, int), counts, probabilities, method)
    return np.asarray(quantiles)[:, 0].T.reshape(len(probabilities), *values.shape[1:])


def quantile_errors(
    values: Float[np.ndarray, "replicate cell"], probabilities: Float[np.ndarray, "quantile #cell"]
) -> Float[np.ndarray, "quantile cell"]:
    """The Monte Carlo SE of each cell's quantiles: half the distance between those one binomial SD to either side."""
    ordered, size = np.sort(values, axis=0), np.maximum((~np.isnan(values)).sum(axis=0), 1)
    ordered[np.isinf(ordered)] = np.nan
    reach = np.sqrt(np.maximum(size * probabilities * (1 - probabilities), 1))
    low, high = (
        np.clip(np.round((size - 1) * probabilities + side * reach), 0, size - 1).astype(int) for side in (-1, 1)
    )
    lower, upper = (np.take_along_axis(ordered, x, axis=0) for x in (low, high))
    return (upper - lower) * reach / np.maximum(high - low, 1)
