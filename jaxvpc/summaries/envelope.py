"""A band that holds in all cells at once, and its test. Row 0 is the observed curve."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxvpc._numerics.ranks import extreme_rank_length, extremeness, share_at_most

_DISTANCE_HANDICAP = 4
"""Ranks alone cannot tell a gross error in one cell from a slight one, so the largest z-score may overrule them."""


class Envelope(NamedTuple):
    lower: Float[np.ndarray, " cell"]
    upper: Float[np.ndarray, " cell"]
    p_values: Float[np.ndarray, " cell"]
    """Adjusted for all cells. A cell is outside the band exactly where this is at most α."""
    pointwise: Float[np.ndarray, " cell"]

    @property
    def p_value(self) -> float:
        return float(np.fmin.reduce(self.p_values))


def envelope(curves: Float[np.ndarray, "dataset cell"], smooth: Bool[np.ndarray, " cell"], alpha: float) -> Envelope:
    """``smooth`` marks the cells that have z-scores. An infinite value has a rank alone, and NaN is never extreme."""
    curves = np.asfortranarray(curves, float)
    shares = extremeness(curves, "two-sided")
    distance = np.zeros(len(curves))
    for column in curves.T[smooth]:
        finite = np.isfinite(column)
        known = column[finite]
        if known.size and (spread := known.std()) > 1e-12 * np.abs(known).max():
            distance[finite] = np.maximum(distance[finite], np.abs(known - known.mean()) / spread)
    depth = share_at_most(np.minimum(extreme_rank_length(shares), _DISTANCE_HANDICAP * share_at_most(-distance)))

    pointwise, inside = shares[0].copy(), (depth > round(alpha, 12))[:, None]
    del shares
    sides = (np.where(beyond, depth[:, None], 0).max(axis=0) for beyond in (curves <= curves[0], curves >= curves[0]))
    p_values = np.where(np.isnan(curves[0]), np.nan, np.minimum(*sides))
    lower, upper = (edge.reduce(curves, where=inside, initial=np.nan) for edge in (np.fmin, np.fmax))
    return Envelope(lower, upper, p_values, pointwise)
