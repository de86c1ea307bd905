"""Summaries and tests of values that should be standard normal."""

import warnings

import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.special import ndtri
from jaxtyping import Float, Int, UInt

from jaxvpc._numerics.either import Either, namespace

_DECIMALS = 12
"""Data sets whose summaries differ only by the order of a sum must tie."""


def normal_quantile(part: Float[Either, "*shape"], rest: Float[Either, "*shape"]) -> Float[Either, "*shape"]:
    """Φ⁻¹(part / (part + rest))."""
    if namespace(part, rest) is np:
        return scipy.special.ndtri(part / (part + rest))
    # From the nearer tail, since float32 cannot hold a share that is close to 1.
    return jnp.sign(rest - part) * ndtri(jnp.minimum(part, rest) / (part + rest))


def normal_scores(size: int) -> Float[np.ndarray, " rank"]:
    """Φ⁻¹((rank + ½) / size) for the ranks from 0."""
    return scipy.special.ndtri((np.arange(size) + 0.5) / size)


def scores_of(ranks: Int[Either, "*shape"] | UInt[Either, "*shape"], size: int) -> Float[Either, "*shape"]:
    """The normal scores of ranks among ``size`` data sets. The rank ``size`` marks a record left out, and scores 0."""
    return namespace(ranks).take(np.append(normal_scores(size), 0.0), ranks, mode="clip")


def blom_scores(count: Int[Either, ""] | np.integer, length: int) -> Float[Either, " record"]:
    """Blom's approximation to the means of ``count`` ordered normal values, followed by zeros up to ``length``."""
    xp = namespace(count)
    below = xp.arange(length, dtype=float)
    above = count.astype(float) - 1 - below
    return xp.where(above >= 0, normal_quantile(below + 0.625, xp.maximum(above, 0) + 0.625), 0.0)


def shape_of_ranks(
    ranks: UInt[Either, "dataset record"],
    size: int,
    count: Int[Either, ""] | np.integer,
    expected: Float[Either, " record"],
) -> Float[Either, "dataset 3"]:
    """The mean and variance of each data set's scores, and one less their Shapiro–Francia statistic.

    Args:
        ranks, size: As for ``scores_of``.
        count: The number of records that are not left out.
        expected: Their ``blom_scores``.
    """
    xp = namespace(ranks)
    # NumPy sorts fastest in 32 bits, and with each row in one piece.
    ordered = xp.sort(np.ascontiguousarray(ranks, np.int32) if xp is np else ranks.astype(np.int32), axis=1)
    # The gaps from the expected scores are small, so their sums keep the digits that 1 − r² would cancel.
    gaps = scores_of(ordered, size)
    gaps -= expected[None]
    n, tiny = xp.maximum(count, 1).astype(float), xp.finfo(gaps.dtype).tiny
    mean, along, norm = gaps.sum(axis=1) / n, xp.einsum("ij,j->i", gaps, expected), expected @ expected
    gap_squares = xp.einsum("ij,ij->i", gaps, gaps) - n * mean**2
    varies = ordered[:, 0] < ordered[:, xp.maximum(count - 1, 0)]
    squares = xp.where(varies, gap_squares + 2 * along + norm, 0.0)
    # Any two scores lie on a line. Scores that are all alike are as far from normal as can be.
    unexplained = xp.where(count > 2, gap_squares - along**2 / xp.maximum(norm, tiny), 0.0)
    misfit = xp.where(varies, unexplained / xp.where(varies, squares, 1.0), 1.0)
    shape = xp.stack([mean, squares / xp.maximum(n - 1, 1), xp.where(count > 1, misfit, np.nan)], axis=1)
    return xp.where(count > 0, shape.round(_DECIMALS), np.nan)


def classic_p_values(values: Float[np.ndarray, " record"]) -> dict[str, float]:
    """The npde package's three tests and their least, each multiplied by 3 as there.

    They take the values to be independent.
    """
    from scipy import stats

    freedom = len(values) - 1
    squares = freedom * values.var(ddof=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*N > 5000")
        tests = {
            "p_t": stats.ttest_1samp(values, 0).pvalue,
            "p_variance": 2 * min(stats.chi2.cdf(squares, freedom), stats.chi2.sf(squares, freedom)),
            "p_shapiro": stats.shapiro(values).pvalue,
        }
    tests["p_global"] = min(tests.values())
    return {name: _tripled(p) for name, p in tests.items()}


def classic_tests(values: Float[np.ndarray, " record"]) -> dict[str, float]:
    """All that the npde package reports: the moments, ``classic_p_values`` and Wilcoxon's test."""
    from scipy import stats

    return {
        "n": len(values),
        "mean": values.mean(),
        "variance": values.var(ddof=1),
        "skewness": stats.skew(values),
        "kurtosis": stats.kurtosis(values),
        **classic_p_values(values),
        "p_wilcoxon": _tripled(stats.wilcoxon(values, correction=True, method="approx").pvalue),
    }


def _tripled(p: float) -> float:
    """Bonferroni's adjustment for three tests."""
    return min(3 * float(p), 1.0)
