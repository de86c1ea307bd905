"""npd and npde as the npde package defines them, in two passes over all the replicates.

The first finds each profile's mean and covariance. The second counts the replicates that lie below the observed value,
before and after whitening.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxvpc._numerics.either import Either, namespace
from jaxvpc.checks.individuals.estimates import given_or_estimated
from jaxvpc.checks.npde.options import Replacement
from jaxvpc.checks.npde.pool import Pool, by_record
from jaxvpc.checks.npde.profiles import Batch, in_threads, unbatch
from jaxvpc.checks.npde.ranking import ProfilePool
from jaxvpc.checks.npde.records import RecordValues
from jaxvpc.inference.posterior_modes import posterior_modes
from jaxvpc.simulation.dataset import DataSet
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.runtime.tile_functions import TileFunction
from jaxvpc.simulation.sources import Simulated
from jaxvpc.summaries.normality import normal_quantile
from jaxvpc.summaries.whitening import Block, Decorrelation, Matrices, cross_products, rough_basis, whitening_matrices

T = TypeVar("T")


class Discrepancies(NamedTuple):
    """All but ``completed`` are NaN for a record that is left out, and ``npde`` also in a singular profile."""

    completed: Float[Either, " observation"]
    mean: Float[Either, " observation"]
    pd: Float[Either, " observation"]
    npd: Float[Either, " observation"]
    npde: Float[Either, " observation"]


class _Moments(NamedTuple):
    """The replicates' mean, which is NaN for a record that is left out, and their covariance as whitening matrices."""

    mean: Float[Either, " observation"]
    matrices: list[Float[Either, "_profile _record _record"]]
    """For each batch."""
    regular: Bool[Either, " observation"]
    """The records of the profiles that are not singular."""


class _Passes(NamedTuple):
    """Passes over a run's completed replicates, batch by batch."""

    run: Run
    pool: Pool
    batches: list[Batch]
    wanted: Bool[Either, " observation"] | None
    """The records that are not omitted, or None for all."""

    def gaps(
        self, batch: Batch, values: Float[Either, "observation dataset"], origin: Float[Either, " observation"]
    ) -> Block:
        """A batch's values less the origin. They are 0 for a record that is padding, or omitted."""
        block, kept = values[batch.records], batch.kept(self.wanted)
        block -= origin[batch.records][:, :, None]
        return block if kept is None else namespace(block).where(kept[:, :, None], block, 0.0)

    def total(self, function: Callable[[int, Block], T], origin: Float[Either, " observation"]) -> list[T]:
        """For each batch, a sum over all replicates, from its number and its gaps. A gap of 0 must add nothing."""
        numbers = range(len(self.batches))

        def of_batch(number: int, values: Float[Either, "observation dataset"]) -> T:
            return function(number, self.gaps(self.batches[number], values, origin))

        def of_tile(_: None, data: DataSet, places: Int[Either, " dataset"]) -> list[T]:
            xp = namespace(data.values)
            values = self.pool.completion.replicates(xp.asarray(data.values, dtype=float), places)
            if xp is not np:  # Only JAX's tiles are padded.
                values = xp.where(places[:, None] >= 0, values, origin[None])
            values = by_record(values)
            return [of_batch(number, values) for number in numbers]

        if self.pool.size == self.run.count:
            return in_threads(lambda number: of_batch(number, self.pool.completed), numbers, self.pool.completed)
        return self.run.total(TileFunction(of_tile, always_numpy=True), censored=False)


@dataclass(frozen=True, eq=False)
class NPDEReplicates:
    """What ``NPDECheck.gather`` keeps.

    A p-value needs only the pool. What the values need is worked out when it is first asked for, and then serves all
    the data sets that ``power`` sets against these replicates.
    """

    run: Run
    profiles: ProfilePool
    censoring: Replacement
    method: Decorrelation

    @cached_property
    def passes(self) -> _Passes:
        pool = self.profiles.pool if self.censoring == "cdf" else self.profiles.pool.without_imputation()
        return _Passes(self.run, pool, self.profiles.batches, None)

    @cached_property
    def moments(self) -> _Moments:
        """With no record omitted."""
        return _moments(self.passes, self.method)


def discrepancies(run: Run, replicates: NPDEReplicates, observed: RecordValues) -> Discrepancies:
    """Set each observed value against all the replicates. ``run`` has the study that it was observed in."""
    passes, censoring, has_limits = replicates.passes, replicates.censoring, run.study.design.has_limits
    xp, y = namespace(passes.pool.completed), passes.pool.completion.observed(observed)
    censored = xp.asarray(observed.side) != 0
    if censoring == "omit" and has_limits:
        passes = passes._replace(wanted=~censored)
        mean, matrices, regular = _moments(passes, replicates.method)
    else:
        mean, matrices, regular = replicates.moments
    if censoring == "ppred":
        y = xp.where(censored, mean, y)
    elif censoring == "ipred" and has_limits:
        y = xp.where(censored, _ipred(run, censored), y)

    def count_below(number: int, gaps: Block) -> Int[Either, "profile record 2"]:
        return xp.stack([xp.count_nonzero(block < 0, axis=2) for block in (gaps, matrices[number] @ gaps)], axis=2)

    counts = unbatch(passes.batches, passes.total(count_below, y), len(y), 0)
    # The shares are kept half a replicate from 0 and from 1.
    below, above = (xp.clip(part.astype(float), 0.5, run.count - 0.5) for part in (counts, run.count - counts))
    below = xp.where(xp.isnan(y + mean)[:, None], np.nan, below)
    npd, npde = normal_quantile(below, above).T
    return Discrepancies(y, mean, below[:, 0] / run.count, npd, xp.where(regular, npde, np.nan))


def _moments(passes: _Passes, method: Decorrelation) -> _Moments:
    """The first pass."""
    pool, count = passes.pool.completed, passes.run.count
    # Sums about one of the values keep their digits, and are exactly 0 for a constant record.
    xp, origin = namespace(pool), pool[:, 0]
    bases = [
        rough_basis(passes.gaps(batch, pool, origin)) if pool.dtype == np.float32 else None for batch in passes.batches
    ]

    def sums(number: int, gaps: Block) -> tuple[Float[Either, "profile record"], Matrices]:
        return gaps.sum(axis=2), cross_products(gaps, bases[number])

    means, matrices, regular = [], [], []
    for batch, basis, (total, products) in zip(passes.batches, bases, passes.total(sums, origin), strict=True):
        mean = origin[batch.records] + total / count
        covariance = (products - cross_products(total[:, :, None], basis) / count) / (count - 1)
        whitening, sound = whitening_matrices(covariance, mean, method, basis=basis, kept=batch.kept(passes.wanted))
        means.append(mean)
        matrices.append(whitening)
        regular.append(xp.broadcast_to(sound[:, None], mean.shape))
    mean = unbatch(passes.batches, means, len(pool), np.nan)
    if passes.wanted is not None:
        mean = xp.where(passes.wanted, mean, np.nan)
    return _Moments(mean, matrices, unbatch(passes.batches, regular, len(pool), False))


def _ipred(run: Run, censored: Bool[Either, " observation"]) -> Float[Either, " observation"]:
    """The study's IPRED column, or else the predictions at the estimated effects. Only the censored records' count."""
    source, study = run.source, run.study
    on_host = isinstance(censored, np.ndarray)
    if on_host and not censored.any():
        return np.zeros(len(censored))
    if isinstance(source, Simulated) and "IPRED" not in study.design.columns:
        if on_host:
            return np.asarray(given_or_estimated(source.model, study, None).predicted.value, float)
        ipred = posterior_modes(source.model, study).ipred if source.model.effects.names else run.pred
    else:
        # Under tracing it is not yet known which records are censored, so a gap can only fail the run.
        rows = np.asarray(censored) if on_host else False
        ipred = study.design.observations.complete("IPRED", 'for censoring="ipred"', rows=rows)
    run.refuse_if((censored & ~namespace(ipred).isfinite(ipred)).any(), "A censored record has no finite IPRED.")
    return ipred
