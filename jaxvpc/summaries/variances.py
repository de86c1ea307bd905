"""The law of total variance for each record, from sums over the replicates."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxvpc._numerics.either import Either, namespace
from jaxvpc.simulation.dataset import DataSet

PerObservation = Float[Either, " observation"]


class MomentSums(NamedTuple):
    """Sums about a centre, such as PRED, so that a variance that is small beside its mean keeps its digits."""

    gaps: PerObservation
    """Of E[DV | η] from the centre."""
    squared_gaps: PerObservation
    residual_variances: PerObservation


def moment_sums(centre: PerObservation, data: DataSet, places: Int[Either, " replicate"]) -> MomentSums:
    """Over a tile of ``Run.without_residuals()``, leaving out the rows whose place is -1."""
    xp = namespace(data.values)
    gaps = xp.asarray(data.values, dtype=float) - centre[None]
    variances = xp.asarray(data.residual_variance, dtype=float)
    if xp is np:  # NumPy's tiles have no padding, and its einsum makes no array of the squares.
        return MomentSums(gaps.sum(axis=0), xp.einsum("ij,ij->j", gaps, gaps), variances.sum(axis=0))
    return MomentSums(*(xp.where(places[:, None] >= 0, x, 0.0).sum(axis=0) for x in (gaps, gaps**2, variances)))


class Variances(NamedTuple):
    """What ``expected_variances`` returns, with a number for each observation."""

    mean: PerObservation
    """E[DV]."""
    between: PerObservation
    """Var(E[DV | η]): what the differences between subjects add."""
    residual: PerObservation
    """E[Var(DV | η)]: what the residual error adds."""

    @classmethod
    def from_sums(cls, centre: PerObservation, sums: MomentSums, count: int) -> Self:
        """From the sums about ``centre`` over ``count`` replicates."""
        shift, square, residual = (total / count for total in sums)
        between = (square - shift**2) * (count / (count - 1))
        return cls(centre + shift, namespace(between).where(between < 0, 0.0, between), residual)


def require_two_replicates(count: int) -> None:
    if count == 1:
        raise ValueError("A variance needs at least 2 replicates.")
