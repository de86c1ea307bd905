"""Monte Carlo p-values from pooled ranks, for NumPy and JAX arrays alike.

The observed data set, in row 0, is pooled with the replicates, and every row is treated in the same way. If the model
is right, nothing sets row 0 apart, so it is among the k most extreme of M rows with probability at most k/M. The share
of rows that are at least as extreme is therefore a valid p-value, for any M and any way of ordering the rows.

A *cell* is one number that is computed from each data set, such as the median in one bin.
"""

from typing import Literal

from jaxtyping import Float, Int, Real, UInt

from jaxvpc._numerics.counting import (
    as_share,
    count_each_side,
    count_rows_at_most,
    rank_by_turns,
    sort_rows,
)
from jaxvpc._numerics.either import Either, EitherScalar, namespace

Alternative = Literal["two-sided", "greater", "less"]


def extremeness(values: Real[Either, "dataset cell"], alternative: Alternative) -> Float[Either, "dataset cell"]:
    """The p-value that each value would have in its cell, were it the observed one.

    This is the share of the column that lies at least as far out, itself and its ties included. A two-sided share is
    twice that of the nearer tail, and at most 1. NaN are left out, and stay NaN.
    """
    xp = namespace(values)
    at_most, at_least = count_each_side(values)
    known = xp.maximum(at_most.max(axis=0, keepdims=True), 1)
    if alternative == "two-sided":
        return as_share(xp.minimum(2 * xp.minimum(at_most, at_least), known), known)
    return as_share(at_most if alternative == "less" else at_least, known)


def count_as_extreme(shares: Float[Either, "dataset cell"]) -> Int[Either, " dataset"]:
    """How many data sets are at least as extreme as each one, by :func:`extreme_rank_length`."""
    return count_rows_at_most(sort_rows(shares, ceiling=1.0))


def extreme_rank_length(shares: Float[Either, "dataset cell"]) -> Float[Either, " dataset"]:
    """The share of the data sets that are at least as extreme as each one, over all cells (Myllymäki et al., 2017).

    ``shares`` come from :func:`extremeness`. A data set is the more extreme if its smallest share is smaller. That
    alone leaves many ties, since every cell has a highest and a lowest data set. So the next smallest share breaks a
    tie, and so on: shares of (0.01, 0.01, 0.9) are more extreme than (0.01, 0.02, 0.02). A NaN counts as 1.
    """
    return as_share(count_as_extreme(shares), len(shares))


def global_p_value(shares: Float[Either, "dataset cell"]) -> EitherScalar:
    """One p-value for all cells of the observed data set, by extreme rank length. NaN if all its shares are."""
    xp = namespace(shares)
    if shares.shape[1] == 1:
        return shares[0, 0]
    return xp.where(xp.isnan(shares[0]).all(), xp.nan, extreme_rank_length(shares)[0])[()]


def row_ranks(values: Float[Either, "record dataset"], start: Int[Either, " record"]) -> UInt[Either, "record dataset"]:
    """Each value's rank in its row, from 0, with no two alike. NaN rank as the highest values.

    Ties go by turns, and a column's turn is ``(column + start) % datasets``. With each row's ``start`` drawn uniformly
    from 0 to ``datasets - 1``, no column is favoured. Among negative values, the turns run backwards. In float64,
    values are also tied if they differ only in their last ``log2(datasets)`` bits.
    """
    return rank_by_turns(values, start)
