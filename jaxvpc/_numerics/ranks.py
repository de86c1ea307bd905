"""Monte Carlo p-values. Row 0 is the observed data set, and counts as one of the data sets."""

from typing import Literal

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt

Alternative = Literal["two-sided", "greater", "less"]


def counts(
    values: Float[np.ndarray, "dataset cell"],
) -> tuple[Int[np.ndarray, "dataset cell"], Int[np.ndarray, "dataset cell"]]:
    """How many values in its column are at most each one, and how many at least. NaN are left out, and get 0."""
    at_most, at_least = (np.zeros(values.shape[::-1], np.int32) for _ in range(2))
    for most, least, column in zip(at_most, at_least, np.ascontiguousarray(values.T), strict=True):
        order = np.argsort(column)
        ordered = column[order]
        size = len(order) - np.count_nonzero(np.isnan(ordered))
        bounds = np.concatenate([[0], np.flatnonzero(ordered[1:size] != ordered[: max(size - 1, 0)]) + 1, [size]])
        tied = bounds[1:] - bounds[:-1]
        most[order[:size]], least[order[:size]] = np.repeat(bounds[1:], tied), size - np.repeat(bounds[:-1], tied)
    return at_most.T, at_least.T


def extremeness(
    values: Float[np.ndarray, "dataset cell"], alternative: Alternative
) -> Float[np.ndarray, "dataset cell"]:
    """Each value's p-value within its column: ties count against it, and NaN are left out and stay NaN."""
    less, greater = counts(values)
    count = 2 * np.minimum(less, greater) if alternative == "two-sided" else less if alternative == "less" else greater
    shares = count / np.maximum(less.max(axis=0), 1)
    shares[count == 0] = np.nan
    return np.minimum(shares, 1, out=shares)


def share_at_most(values: Shaped[np.ndarray, " dataset"]) -> Float[np.ndarray, " dataset"]:
    return counts(values.astype(float)[:, None])[0][:, 0] / len(values)


def extreme_rank_length(shares: Float[np.ndarray, "dataset cell"]) -> Float[np.ndarray, " dataset"]:
    """The share of the data sets that are at least as extreme as each one (Myllymäki et al., 2017).

    A data set is more extreme if its smallest share is smaller; the next smallest breaks a tie, and so on.
    """
    ordered = np.fmin(shares, 1, order="C")
    ordered.sort()
    size = len(ordered)
    order, tied, place = np.arange(size), np.arange(size), np.zeros(size, int)
    # Only the data sets that are still tied are sorted by each further column.
    for column in ordered.T:
        rows = order[tied]
        order[tied] = rows = rows[np.lexsort((column[rows], place[tied]))]
        first = np.r_[True, (np.diff(place[tied]) != 0) | (np.diff(column[rows]) != 0)]
        place[tied] = np.maximum.accumulate(np.where(first, tied, 0))
        tied = tied[~(first & np.roll(first, -1))]
        if not tied.size:
            break
    result = np.empty(size)
    result[order] = (place + np.bincount(place)[place]) / size
    return result


def global_p_value(shares: Float[np.ndarray, "dataset cell"]) -> float:
    """One p-value for all cells, by extreme rank length."""
    if np.isnan(shares[0]).all():
        return np.nan
    return float(shares[0, 0] if shares.shape[1] == 1 else extreme_rank_length(shares)[0])


def row_ranks(
    values: Float[np.ndarray, "record dataset"], rng: np.random.Generator
) -> UInt[np.ndarray, "record dataset"]:
    """Each value's rank in its row, from 0. Ties go in turn from a random start, so that no column is favoured.

    The column's number rides in each value's last bits, since a plain sort is several times faster than argsort.
    """
    rows, size = values.shape
    mask = (1 << (size - 1).bit_length()) - 1
    start = rng.integers(size, size=rows)
    keyed = values.view(np.int64) & ~mask
    turns = np.tile(np.arange(size), 2)
    keyed |= np.lib.stride_tricks.sliding_window_view(turns, size)[start]
    keyed.view(np.float64).sort()
    keyed &= mask
    keyed += np.arange(rows)[:, None] * size
    ranks = np.empty(values.shape, np.min_scalar_type(size))
    ranks.ravel()[keyed] = np.arange(size, dtype=ranks.dtype)
    return np.lib.stride_tricks.sliding_window_view(np.tile(ranks, 2), size, axis=1)[np.arange(rows), start]
