"""The curves of a VPC: one definition for the observed data and for each replicate."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxvpc._numerics.quantiles import Either, Method, sort_within, sorted_quantiles
from jaxvpc._numerics.segments import sum_within, take_columns
from jaxvpc.summaries.correction import Affine


class Curves(NamedTuple):
    percentiles: Float[Either, "replicate bin quantile"]
    """Infinite where one touches a censored value."""
    uncensored: Float[Either, "replicate bin quantile"] | None
    """The percentiles of the values as they were before censoring, where those keep their rank."""
    censored: Float[Either, "replicate bin side"] | None
    """The fractions below and above the limits."""
    proportions: Float[Either, "replicate bin category"] | None


@dataclass(frozen=True)
class Layout:
    order: Int[np.ndarray, " used"]
    """The observations that are used, bin by bin. The arrays below follow it."""
    bounds: Int[np.ndarray, " bound"]
    probabilities: Float[np.ndarray, " quantile"]
    method: Method = "linear"
    correction: Affine | None = None
    categories: Float[np.ndarray, "category 2 used"] | None = None
    """The least and the greatest value in each."""
    truncated: bool = False
    """The observed data lack their records beyond the limits."""

    @property
    def drops(self) -> bool:
        """Whether values beyond a limit are left out of the percentiles, rather than keeping their rank."""
        return self.truncated or self.correction is not None

    @property
    def sizes(self) -> Int[np.ndarray, "1 bin"]:
        return np.diff(self.bounds).astype(np.int32)[None]

    def corrected(self, y: Float[Either, "replicate observation"]) -> Float[Either, "replicate used"]:
        y = take_columns(y, self.order)
        if self.correction is not None:
            scale, shift = self.correction
            y *= scale[None].astype(y.dtype)
            if not isinstance(shift, np.ndarray) or shift.any():
                y += shift[None].astype(y.dtype)
        return y

    def fraction(self, flags: Any) -> Float[Either, "replicate bin"]:
        return sum_within(flags.astype(float), self.bounds) / self.sizes.astype(float)

    def percentiles(self, y: Any, counts: Any) -> Float[Either, "replicate bin quantile"]:
        """A NumPy array is sorted in place."""
        return sorted_quantiles(sort_within(y, self.bounds), self.bounds[:-1], counts, self.probabilities, self.method)

    def curves(
        self, y: Float[Either, "replicate observation"], side: Int[Either, "replicate observation"] | None
    ) -> Curves:
        """``side`` is -1 or 1 where a value is censored."""
        xp: Any = y.__array_namespace__()
        y, proportions = self.corrected(y), None
        if self.categories is not None:
            limits = self.categories[:, :, None].astype(y.dtype)
            proportions = xp.stack([self.fraction((y >= low) & (y <= high)) for low, high in limits], axis=-1)
        if side is None:
            return Curves(self.percentiles(y, self.sizes), None, None, proportions)
        side = take_columns(side, self.order)
        fractions = xp.stack([self.fraction(side < 0), self.fraction(side > 0)], axis=-1)
        if self.drops:
            counts = sum_within((side == 0).astype(np.int32), self.bounds)
            return Curves(self.percentiles(xp.where(side == 0, y, np.inf), counts), None, fractions, proportions)
        ranked = self.percentiles(xp.where(side < 0, -np.inf, xp.where(side > 0, np.inf, y)), self.sizes)
        return Curves(ranked, self.percentiles(y, self.sizes), fractions, proportions)
