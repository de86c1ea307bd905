"""Summaries and tests of values that should be standard normal."""

import warnings
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, UInt


def normal_scores(size: int) -> Float[np.ndarray, " rank"]:
    return scipy.special.ndtri((np.arange(size) + 0.5) / size)


def shape_of_ranks(
    ranks: UInt[np.ndarray, "dataset record"], scores: Float[np.ndarray, " rank"]
) -> Float[np.ndarray, "dataset 3"]:
    """The mean and variance of each data set's scores, and one less their Shapiro–Francia statistic."""
    size = ranks.shape[1]
    expected = scipy.special.ndtri((np.arange(size) + 0.625) / (size + 0.25))
    ordered = scores.take(np.sort(ranks.astype(np.int32), axis=1))
    mean = ordered.sum(axis=1) / size
    squares = np.maximum(np.einsum("ij,ij->i", ordered, ordered) - size * mean**2, 1e-300)
    fit = np.einsum("ij,j->i", ordered, expected) ** 2 / (squares * max(expected @ expected, 1e-300))
    return np.stack([mean, squares / max(size - 1, 1), 1 - fit], axis=1).round(12)


def classic_tests(values: Float[np.ndarray, " record"]) -> dict[str, Any]:
    """The npde package's, with each p-value multiplied by 3 as there. They take the values to be independent."""
    from scipy import stats

    size, variance = len(values), values.var(ddof=1)
    tail = stats.chi2.cdf((size - 1) * variance, size - 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*N > 5000")
        tests = {
            "p_t": stats.ttest_1samp(values, 0).pvalue,
            "p_variance": 2 * min(tail, stats.chi2.sf((size - 1) * variance, size - 1)),
            "p_shapiro": stats.shapiro(values).pvalue,
        }
    wilcoxon = stats.wilcoxon(values, correction=True, method="approx").pvalue
    tests |= {"p_global": min(tests.values()), "p_wilcoxon": wilcoxon}
    moments = {"n": size, "mean": values.mean(), "variance": variance}
    shape = {"skewness": stats.skew(values), "kurtosis": stats.kurtosis(values)}
    return moments | shape | {name: min(3 * float(p), 1.0) for name, p in tests.items()}
