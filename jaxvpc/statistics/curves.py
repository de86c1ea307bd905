"""The curves of a VPC: one definition for the observed data and for each replicate."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxvpc.statistics.correction import Affine
from jaxvpc.statistics.quantiles import Either, Method, sort_within, sorted_quantiles
from jaxvpc.statistics.segments import sum_within


class Curves(NamedTuple):
    percentiles: Float[Either, "replicate bin quantile"]
    censored: Float[Either, "replicate bin side"] | None
    """The fractions below and above the limits."""


@dataclass(frozen=True)
class Layout:
    order: Int[np.ndarray, " used"]
    """The observations that are used, bin by bin."""
    bounds: Int[np.ndarray, " bound"]
    probabilities: Float[np.ndarray, " quantile"]
    method: Method
    correction: Affine | None
    """For the observations in ``order``."""

    def curves(
        self,
        y: Float[Either, "replicate observation"],
        side: Int[Either, "replicate observation"] | None,
        *,
        mask: bool,
    ) -> Curves:
        """``side`` is -1 or 1 where a value is censored.

        With correction, censored values are left out. Without it they keep their rank, and ``mask`` makes
        any percentile that touches one NaN.
        """
        xp: Any = y.__array_namespace__()
        y = xp.take(y, self.order, axis=1, mode="clip")
        if self.correction is not None:
            y *= self.correction.scale[None].astype(y.dtype)
        if self.correction is not None and self.correction.shift.any():
            y += self.correction.shift[None].astype(y.dtype)
        counts, fractions = np.diff(self.bounds).astype(np.int32)[None], None
        if side is not None:
            side = xp.take(side, self.order, axis=1, mode="clip")
            below, above = (sum_within(flags.astype(np.int32), self.bounds) for flags in (side < 0, side > 0))
            fractions = xp.stack([below, above], axis=-1).astype(float) / counts[..., None].astype(float)
            if self.correction is not None:
                y, counts = xp.where(side == 0, y, np.inf), counts - below - above
            elif mask:
                y = xp.where(side < 0, -np.inf, xp.where(side > 0, np.inf, y))
        ordered = sort_within(y, self.bounds)
        return Curves(sorted_quantiles(ordered, self.bounds[:-1], counts, self.probabilities, self.method), fractions)
