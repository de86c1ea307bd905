"""Tests of npde that hold their level: the observed data are whitened and ranked as one of the data sets."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, UInt

from jaxvpc._numerics.ranks import extremeness, global_p_value, row_ranks
from jaxvpc.checks.npde.pool import in_parallel
from jaxvpc.checks.npde.values import Chunk
from jaxvpc.grouping.binning import Groups
from jaxvpc.summaries.envelope import Envelope, envelope
from jaxvpc.summaries.normality import normal_scores, shape_of_ranks
from jaxvpc.summaries.whitening import Decorrelation, whitening_matrices

Ranks = UInt[np.ndarray, "observation dataset"]
_MOST_LEVELS, _PERIODS, _ROWS_VALUES = 20, 3, 2**18


class Verdict(NamedTuple):
    ranks: Ranks
    used: Bool[np.ndarray, " observation"]
    shape: Float[np.ndarray, "dataset endpoint 3"]
    shape_shares: Float[np.ndarray, "dataset cell"]
    in_bins: Float[np.ndarray, "dataset bin 2"]
    by_time: Envelope
    covariate_shares: Float[np.ndarray, "dataset covariate"]

    @property
    def p_values(self) -> dict[str, float]:
        tests = {"": global_p_value(self.shape_shares), "by time": self.by_time.p_value}
        return tests | ({"by covariate": global_p_value(self.covariate_shares)} if self.covariate_shares.size else {})


def contrasts(column: pd.Series) -> Float[np.ndarray, "contrast observation"]:
    """A number's ranks, or an indicator for each label."""
    if pd.api.types.is_numeric_dtype(column):
        return column.rank().to_numpy(float)[None]
    codes, labels = pd.factorize(column)
    if len(labels) > _MOST_LEVELS:
        raise ValueError(f"The covariate {column.name} has {len(labels):,} labels, and a test takes {_MOST_LEVELS}.")
    return (codes == np.arange(len(labels))[:, None]).astype(float)


@dataclass(frozen=True)
class PooledTest:
    chunks: list[Chunk]
    method: Decorrelation
    endpoints: Groups
    bins: Groups
    covariates: list[Float[np.ndarray, "_contrast observation"]]
    seed: list[int]
    level: float

    def __call__(
        self, y: Float[np.ndarray, " observation"], pool: Float[np.ndarray, "observation replicate"], threads: int
    ) -> Verdict:
        size = pool.shape[1] + 1
        ranks, used = np.zeros((len(y), size), np.min_scalar_type(size)), np.zeros(len(y), bool)

        def rank(index: int) -> None:
            chunk = self.chunks[index]
            block = np.concatenate([y[chunk, None], pool[chunk]], axis=2)
            mean = block.mean(axis=2)
            # A record that is constant in the replicates is not rescued by an observed value that differs.
            varies = (block[..., 1] != block[..., -1]) | (block[..., 1] != block[..., size // 2])
            varies[~varies] = np.ptp(block[~varies][:, 1:], axis=1) > 0
            block -= mean[..., None]
            matrices = whitening_matrices(block @ block.swapaxes(1, 2) / size, mean, self.method)
            regular = ~np.isnan(matrices[:, 0, 0]) & varies.all(axis=1)
            white = (np.nan_to_num(matrices) @ block).reshape(-1, size)
            start = np.random.default_rng([*self.seed, 0, index + 1]).integers(size, size=len(white))
            ranks[chunk.ravel()] = row_ranks(white, start)
            used[chunk[regular]] = True

        in_parallel(rank, range(len(self.chunks)), threads)
        scores = normal_scores(size)
        shape = np.full((size, len(self.endpoints.table), 3), np.nan)
        for endpoint in np.unique(self.endpoints.index[used]):
            own = ranks[used & (self.endpoints.index == endpoint)]
            step = max(_ROWS_VALUES // len(own), 1)

            def summarise(start: int, own: Ranks = own, step: int = step) -> np.ndarray:
                return shape_of_ranks(np.ascontiguousarray(own[:, start : start + step].T), scores)

            shape[:, endpoint] = np.concatenate(in_parallel(summarise, range(0, size, step), threads))
        shares = np.c_[
            extremeness(shape[..., :2].reshape(size, -1), "two-sided"), extremeness(shape[..., 2], "greater")
        ]

        in_bins, leaning = self._in_bins(ranks, used, scores, threads)
        by_time = envelope(in_bins.reshape(size, -1), np.ones(in_bins[0].size, bool), 1 - self.level)
        return Verdict(ranks, used, shape, shares, in_bins, by_time, extremeness(leaning, "greater"))

    def _in_bins(
        self, ranks: Ranks, used: np.ndarray, scores: np.ndarray, threads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each bin's mean score and its SD, and for each covariate how far the scores lean with it.

        A covariate may raise early values and lower late ones, so the leaning is taken in a few periods, and squared.
        """
        size, bins = len(scores), self.bins
        weights = np.concatenate([np.ones((1, len(used))), *self.covariates])

        def sums(index: int) -> tuple[np.ndarray, np.ndarray]:
            rows = bins.order[bins.bounds[index] : bins.bounds[index + 1]]
            rows = rows[used[rows]]
            if not rows.size:
                return np.full((size, 2), np.nan), np.zeros((len(weights) - 1, size))
            own = weights[:, rows]
            own[1:] -= own[1:].mean(axis=1, keepdims=True)
            total, squares, step = np.zeros((len(weights), size)), np.zeros(size), max(_ROWS_VALUES // size, 1)
            for start in range(0, len(rows), step):
                z = scores.take(ranks[rows[start : start + step]])
                total, squares = total + own[:, start : start + step] @ z, squares + np.einsum("ij,ij->j", z, z)
            mean = total[0] / len(rows)
            return np.c_[mean, np.sqrt(np.maximum(squares / len(rows) - mean**2, 0))].round(7), total[1:]

        moments, leanings = (np.stack(x) for x in zip(*in_parallel(sums, range(len(bins.table)), threads), strict=True))
        first: np.ndarray = bins.order[bins.bounds[:-1]]
        endpoint: np.ndarray = self.endpoints.index[first]
        place: np.ndarray = bins.table["bin"].to_numpy() - 1
        bin_counts: np.ndarray = np.bincount(endpoint)[endpoint]
        period = endpoint * _PERIODS + _PERIODS * place // bin_counts
        in_periods = np.add.reduceat(leanings, np.unique(period, return_index=True)[1])
        squares = (in_periods**2 / np.maximum((in_periods**2).mean(axis=2, keepdims=True), 1e-300)).sum(axis=0)
        starts = np.cumsum([0, *map(len, self.covariates)])[:-1]
        return moments.swapaxes(0, 1), np.add.reduceat(squares, starts).T if len(starts) else np.zeros((size, 0))
