"""npd and npde as the npde package defines them, in two passes over the replicates."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Bool, Float, Int

from jaxvpc.checks.npde.pool import Rows, in_parallel
from jaxvpc.simulation.host import sound_values
from jaxvpc.simulation.replicates import host_driver
from jaxvpc.simulation.run import Run
from jaxvpc.summaries.whitening import Decorrelation, whitening_matrices

Chunk = Int[np.ndarray, "profile record"]
Block = Float[np.ndarray, "profile record dataset"]
_CHUNK_VALUES = 2**17


def make_chunks(
    profile: Int[np.ndarray, " observation"], used: Bool[np.ndarray, " observation"], datasets: int
) -> list[Chunk]:
    """The records of profiles that are equally long, a cacheful at a time."""
    records = np.flatnonzero(used)
    records = records[np.argsort(profile[records], kind="stable")]
    sizes = np.bincount(profile[records])[profile[records]]
    chunks = []
    for size in np.unique(sizes).tolist():
        rows, step = records[sizes == size].reshape(-1, size), max(_CHUNK_VALUES // (size * datasets), 1)
        chunks += [rows[start : start + step] for start in range(0, len(rows), step)]
    return chunks


class Passes:
    """Adds up a function of each chunk's values over all replicates, from memory if the pool holds them all."""

    def __init__(
        self,
        replicates: Run,
        pool: Float[np.ndarray, "observation replicate"],
        complete: Callable[[Rows, int], Rows],
        threads: int,
    ) -> None:
        self.replicates, self.pool, self.complete, self.threads = replicates, pool, complete, threads

    def __call__(self, function: Callable[[int, Block], Any], chunks: list[Chunk]) -> list[Any]:
        replicates = self.replicates
        if self.pool.shape[1] == replicates.count:
            return in_parallel(lambda i: function(i, self.pool[chunks[i]]), range(len(chunks)), self.threads)

        def work(start: int) -> list[Any]:
            y = np.ascontiguousarray(
                self.complete(
                    np.asarray(sound_values(replicates.source, start), float)[: replicates.count - start], start
                ).T
            )
            return [function(i, y[chunk]) for i, chunk in enumerate(chunks)]

        return host_driver(replicates).add_tiles(replicates.source, work)


def discrepancies(
    passes: Passes, chunks: list[Chunk], y: Float[np.ndarray, " observation"], method: Decorrelation
) -> pd.DataFrame:
    """A NaN in ``y`` is replaced by the replicates' mean."""
    count, centre = passes.replicates.count, passes.pool[:, 0]

    def moments(index: int, block: Block) -> tuple[np.ndarray, np.ndarray]:
        block -= centre[chunks[index], None]
        return block.sum(axis=2), block @ block.swapaxes(1, 2)

    y, mean, matrices = y.copy(), np.full(len(y), np.nan), []
    for chunk, (total, squares) in zip(chunks, passes(moments, chunks), strict=True):
        mean[chunk] = centre[chunk] + total / count
        covariance = (squares - total[:, :, None] * total[:, None] / count) / (count - 1)
        matrices.append(whitening_matrices(covariance, mean[chunk], method))
    y = np.where(np.isnan(y), mean, y)

    def below(index: int, block: Block) -> np.ndarray:
        block -= y[chunks[index], None]
        return np.stack([np.count_nonzero(x < 0, axis=2) for x in (block, matrices[index] @ block)])

    shares = np.full((2, len(y)), np.nan)
    for chunk, matrix, counted in zip(chunks, matrices, passes(below, chunks), strict=True):
        shares[:, chunk] = np.clip(counted, 0.5, count - 0.5) / count
        shares[1, chunk[np.isnan(matrix[:, 0, 0])]] = np.nan
    return pd.DataFrame(
        {
            "completed": y,
            "mean": mean,
            "pd": shares[0],
            "npd": scipy.special.ndtri(shares[0]),
            "npde": scipy.special.ndtri(shares[1]),
        }
    )
