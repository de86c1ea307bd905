"""The ranks behind the tests of npde.

The observed data and the pool are whitened together, by their joint mean and covariance. So nothing sets the observed
data apart under a true model, and any test of the ranks holds its level.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, UInt, UInt32

from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.ranks import row_ranks
from jaxvpc._numerics.shortcuts import rows_where_all
from jaxvpc.checks.npde.options import NPDEPlan
from jaxvpc.checks.npde.pool import Pool, pool_size
from jaxvpc.checks.npde.profiles import Batch, cache_batches, in_threads, padded_batches, unbatch
from jaxvpc.checks.npde.records import first_turns
from jaxvpc.simulation.run import Run
from jaxvpc.summaries.whitening import Decorrelation, cross_products, rough_basis, whitening_matrices

Ranks = UInt[Either, "observation dataset"]
"""From 0, with the observed data first. A record that is not chosen, or whose profile is singular, has the number of
data sets in every column."""


class ProfilePool(NamedTuple):
    """The pool, and what serves every data set that is ranked within it."""

    pool: Pool
    batches: list[Batch]
    constant: Bool[Either, " observation"]
    """The records that have one value throughout the pool."""
    turns: Int[np.ndarray, " observation"]
    """For breaking each record's ties."""

    @classmethod
    def of(cls, plan: NPDEPlan, run: Run, seed: UInt32[np.ndarray, " word"]) -> Self:
        """Simulate the pool, if the run has enough replicates for every profile's covariance."""
        longest = int(np.bincount(plan.profile[plan.chosen]).max())
        if run.count <= longest:
            raise ValueError(
                f"A subject has {longest} samples, and their covariance needs at least {longest + 1} replicates. "
                f"There are {run.count}; about 1,000 are usual."
            )
        pool = Pool.of(run, pool_size(run, 2 * longest), plan.endpoints, seed)
        batches, turns = cache_batches(plan.profile, plan.chosen, pool.size), np.zeros(len(plan.profile), int)
        # The turns are drawn for NumPy's batches under JAX too, so that both break ties alike.
        for stream, (records, _) in enumerate(batches):
            turns[records.ravel()] = first_turns(seed, stream, records.size, pool.size + 1)
        if namespace(pool.completed) is not np:
            batches = padded_batches(plan.profile, plan.chosen)
        return cls(pool, batches, rows_where_all(lambda values: values == values[:, :1], pool.completed), turns)

    def ranks_with(self, observed: Float[Either, " observation"], method: Decorrelation) -> Ranks:
        """Whiten the completed observed values together with the pool, and rank each record among the data sets."""
        xp, size = namespace(observed), self.pool.size + 1

        def rank(batch: Batch) -> UInt[Either, "profile record dataset"]:
            records, real = batch
            block = xp.concatenate([observed[records][:, :, None], self.pool.completed[records]], axis=2)
            mean, constant = block.mean(axis=2), self.constant[records]
            block -= mean[:, :, None]
            if real is not None:
                block, constant = xp.where(real[:, :, None], block, 0.0), constant & real
            basis = rough_basis(block)
            covariance = cross_products(block, basis) / size
            matrices, regular = whitening_matrices(covariance, mean, method, basis=basis, kept=real)
            ranks = row_ranks((matrices @ block).reshape(-1, size), self.turns[records.ravel()]).reshape(block.shape)
            # A record that is constant in the replicates is not rescued by an observed value that differs.
            regular &= ~constant.any(axis=1)
            return xp.where(regular[:, None, None], ranks, ranks.dtype.type(size))

        return unbatch(self.batches, in_threads(rank, self.batches, self.pool.completed), len(observed), size)


def is_ranked(ranks: Ranks) -> Bool[Either, " observation"]:
    """The records that are chosen, and whose profiles are regular."""
    return ranks[:, 0] < ranks.shape[1]
