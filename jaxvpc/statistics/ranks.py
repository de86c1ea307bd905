"""Monte Carlo p-values. Row 0 is the observed data set, and counts as one of the data sets."""

from typing import Literal

import numpy as np
from jaxtyping import Float, Int

Alternative = Literal["two-sided", "greater", "less"]


def extremeness(
    values: Float[np.ndarray, "dataset cell"], alternative: Alternative
) -> Float[np.ndarray, "dataset cell"]:
    """Each value's p-value within its column: ties count against it, and NaN are left out and stay NaN."""
    shares = np.full(values.shape, np.nan)
    for share, column in zip(shares.T, values.T, strict=True):
        order = np.argsort(column)[: (~np.isnan(column)).sum()]
        ordered = column[order]
        less = np.searchsorted(ordered, ordered, side="right")
        greater = len(ordered) - np.searchsorted(ordered, ordered, side="left")
        count = {"less": less, "greater": greater, "two-sided": 2 * np.minimum(less, greater)}[alternative]
        share[order] = np.minimum(count / max(len(ordered), 1), 1)
    return shares


def global_p_value(shares: Float[np.ndarray, "dataset cell"]) -> float:
    """One p-value for all cells, by extreme rank length (Myllymäki et al., 2017).

    A data set is more extreme if its smallest share is smaller; the next smallest breaks a tie, and so on.
    """
    if np.isnan(shares[0]).all():
        return np.nan
    if shares.shape[1] == 1:
        return float(shares[0, 0])
    ordered = np.sort(np.nan_to_num(shares, nan=1.0), axis=1)
    difference = ordered - ordered[0]
    first: Int[np.ndarray, " dataset"] = (difference != 0).argmax(axis=1)
    return float((difference[np.arange(len(ordered)), first] <= 0).mean())
