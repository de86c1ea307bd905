"""The curves of a VPC: one definition for the observed data and for each replicate."""

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.quantiles import Method, sort_within, sorted_quantiles
from jaxvpc._numerics.segments import sum_within, take_columns
from jaxvpc.summaries.correction import Affine

Mask = Bool[Either, "#replicate used"] | None
"""The records that count in each data set, in the layout's order. None means all."""


class Curves(NamedTuple):
    percentiles: Float[Either, "replicate bin quantile"]
    """Infinite where one touches a censored value."""
    uncensored: Float[Either, "replicate bin quantile"] | None
    """The percentiles of the values as they were before censoring, where those keep their rank."""
    censored: Float[Either, "replicate bin side"] | None
    """The fractions below and above the limits."""
    proportions: Float[Either, "replicate bin category"] | None


class BinLayout(eqx.Module):
    """Where each bin's records lie, and how each is corrected. Only the correction and ``kept`` can be traced."""

    order: Int[np.ndarray, " used"]
    """The observations that are used, bin by bin. The arrays below follow it."""
    bounds: Int[np.ndarray, " bound"]
    probabilities: Float[np.ndarray, " quantile"]
    method: Method = eqx.field(static=True, default="linear")
    correction: Affine | None = None
    categories: Float[Either, "category 2 used"] | None = None
    """The least and the greatest value in each."""
    truncated: bool = eqx.field(static=True, default=False)
    """The observed data lack their records beyond the limits."""
    kept: Bool[Either, " used"] | None = None
    """Under a traced model, the records whose PRED lets them be corrected. Otherwise ``order`` has only those."""

    @property
    def drops(self) -> bool:
        """Whether values beyond a limit are left out of the percentiles, rather than keeping their rank."""
        return self.truncated or self.correction is not None

    def corrected(self, y: Float[Either, "replicate observation"]) -> Float[Either, "replicate used"]:
        """A new array, in the layout's order."""
        y = take_columns(y, self.order)
        if self.correction is not None:
            scale, shift = self.correction
            y *= scale[None].astype(y.dtype)
            if not isinstance(shift, np.ndarray) or shift.any():
                y += shift[None].astype(y.dtype)
        return y

    def sizes(self, counted: Mask = None) -> Int[Either, "#replicate bin"]:
        """How many records count in each bin."""
        if counted is None:
            return np.diff(self.bounds).astype(np.int32)[None]
        return sum_within(counted.astype(np.int32), self.bounds)

    def fraction(self, flags: Shaped[Either, "replicate used"], present: Mask = None) -> Float[Either, "replicate bin"]:
        """Each bin's mean of some flags or probabilities. It is NaN where no record counts."""
        xp, counted = namespace(flags), self._counted(present)
        shares, sizes = flags.astype(float), self.sizes(counted).astype(float)
        if counted is None:
            return sum_within(shares, self.bounds) / sizes
        total = sum_within(xp.where(counted, shares, 0.0), self.bounds)
        return xp.where(sizes > 0, total / xp.maximum(sizes, 1.0), np.nan)

    def percentiles(
        self, y: Float[Either, "replicate used"], present: Mask = None
    ) -> Float[Either, "replicate bin quantile"]:
        """Of the values that count. A NumPy array may be sorted in place."""
        counted = self._counted(present)
        if counted is not None:
            y = namespace(y, counted).where(counted, y, np.inf)  # The others sort to the end of their bin.
        ordered = sort_within(y, self.bounds)
        return sorted_quantiles(ordered, self.bounds[:-1], self.sizes(counted), self.probabilities, self.method)

    def curves(
        self,
        y: Float[Either, "replicate observation"],
        side: Int[Either, "replicate observation"] | None,
        absent: Bool[Either, "replicate observation"] | None = None,
    ) -> Curves:
        """From uncensored values. ``side`` is -1 or 1 where a value is censored."""
        xp, y, proportions = namespace(y), self.corrected(y), None
        present = None if absent is None else ~take_columns(absent, self.order)
        side = None if side is None else take_columns(side, self.order)
        if self.categories is not None:
            known = y if side is None else _beyond_all(y, side)
            within = [(known >= low) & (known <= high) for low, high in self.categories[:, :, None].astype(y.dtype)]
            proportions = xp.stack([self.fraction(flags, present) for flags in within], axis=-1)
        if side is None:
            return Curves(self.percentiles(y, present), None, None, proportions)
        fractions = xp.stack([self.fraction(side < 0, present), self.fraction(side > 0, present)], axis=-1)
        if self.drops:
            quantifiable = side == 0 if present is None else present & (side == 0)
            return Curves(self.percentiles(y, quantifiable), None, fractions, proportions)
        ranked = self.percentiles(_beyond_all(y, side), present)
        return Curves(ranked, self.percentiles(y, present), fractions, proportions)

    def _counted(self, present: Mask) -> Mask:
        if self.kept is None:
            return present
        return self.kept[None] if present is None else present & self.kept[None]


def _beyond_all(
    y: Float[Either, "replicate used"], side: Int[Either, "replicate used"]
) -> Float[Either, "replicate used"]:
    """With -∞ or ∞ for each censored value, so that nothing but its side can count."""
    xp = namespace(y, side)
    return xp.where(side < 0, -np.inf, xp.where(side > 0, np.inf, y))
