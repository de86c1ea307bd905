"""Prediction correction (Bergstrand et al., 2011), as one scale and shift for each record."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

Either = Array | np.ndarray


class Affine(NamedTuple):
    """A corrected value is y·scale + shift."""

    scale: Float[Either, " observation"]
    shift: Float[Either, " observation"]


def prediction_correction(
    pred: Float[Either, " observation"], bin_median: Float[Either, " observation"], lower_bound: float
) -> Affine:
    """b + (y − b)(m − b)/(PRED − b)."""
    scale = (bin_median - lower_bound) / (pred - lower_bound)
    return Affine(scale, lower_bound * (1 - scale))


def log_prediction_correction(pred: Float[Either, " observation"], bin_median: Float[Either, " observation"]) -> Affine:
    """y + m − PRED, for values that are logarithms."""
    return Affine(np.ones(pred.shape), bin_median - pred)
