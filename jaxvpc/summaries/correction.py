"""The corrections of a VPC (Bergstrand et al., 2011), as one scale and shift for each record."""

from typing import NamedTuple

from jaxtyping import Float

from jaxvpc._numerics.either import Either

PerObservation = Float[Either, " observation"]


class Affine(NamedTuple):
    """A corrected value is y·scale + shift."""

    scale: PerObservation
    shift: PerObservation


def prediction_correction(pred: PerObservation, centre: PerObservation, lower_bound: float) -> Affine:
    """b + (y − b)(m − b)/(PRED − b), where m is the bin's median PRED, or the reference's PRED."""
    scale = (centre - lower_bound) / (pred - lower_bound)
    return Affine(scale, lower_bound * (1 - scale))


def log_prediction_correction(pred: PerObservation, centre: PerObservation) -> Affine:
    """y + m − PRED, for values that are logarithms."""
    return Affine(0 * pred + 1, centre - pred)


def variability_correction(first: Affine, centre: PerObservation, ratio: PerObservation) -> Affine:
    """m + (corrected − m)·ratio."""
    return Affine(first.scale * ratio, centre + (first.shift - centre) * ratio)
