"""The replicates that a check of ranks holds in memory, and the completion of their censored values."""

import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxvpc._numerics.random import as_key
from jaxvpc.grouping.binning import split
from jaxvpc.simulation.run import Run
from jaxvpc.study.study import censor

T = TypeVar("T")
Rows = Float[np.ndarray, "dataset observation"]
_POOL_VALUES, _LEAST_POOL, _MOST_POOL = 2**25, 199, 1999


def pool_size(replicates: Run, least: int = 0) -> int:
    """Ranks need all their data sets at once, so a test of them uses the first replicates alone."""
    fitting = int(np.clip(_POOL_VALUES // len(replicates.study.dv), _LEAST_POOL, _MOST_POOL))
    return min(max(fitting, least), replicates.count)


def seed_of(key: Any) -> list[int]:
    """A prefix keeps the streams apart from those that the user's own seed of 0 or 1 may have made the data with."""
    return [0x6E706465, *([0, 0] if key is None else np.asarray(jax.random.key_data(as_key(key))).tolist())]


def in_parallel(function: Callable[[Any], T], items: Iterable[Any], threads: int) -> list[T]:
    if threads == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def _whole_numbers(pool: Rows, replicates: Run) -> Bool[np.ndarray, " observation"]:
    """The records of the endpoints that are whole numbers in every replicate."""
    whole = (pool[:4] == np.round(pool[:4])).all(axis=0)
    whole[whole] = (pool[:, whole] == np.round(pool[:, whole])).all(axis=0)
    endpoint = split(replicates.study.design.observations, replicates.columns.apart(()), "for the endpoints").index
    return (np.bincount(endpoint, ~whole) == 0)[endpoint]


class Completion:
    """Makes each record continuous, by one rule for the observed data and the replicates.

    A censored value is replaced by that of another replicate which is censored there too: a draw from the record's
    predictive distribution beyond the limit. A discrete value is spread evenly over its unit.
    """

    def __init__(self, replicates: Run, pool: Rows, seed: list[int]) -> None:
        design = replicates.study.design
        self.seed, self.pooled = seed, len(pool)
        self.limits = design.known_limits() if design.has_limits else None
        self.discrete = _whole_numbers(pool, replicates)
        if self.limits is not None:
            self.sorted = np.sort(pool.T, axis=1)
            self.below, self.above = (pool < self.limits.lower).sum(axis=0), (pool > self.limits.upper).sum(axis=0)

    def __call__(
        self, y: Rows, first: int, side: Int[np.ndarray, "dataset observation"] | None = None, *, impute: bool = True
    ) -> Rows:
        """``first`` is the number of the first replicate; -1 for the observed data, which bring their ``side``."""
        imputes = impute and self.limits is not None
        if not imputes and not self.discrete.any():
            return y
        # With one set of draws for all observed data, a test would have the level of that set, and not the stated one.
        streams = [[0, zlib.crc32(y.tobytes())]] if first < 0 else [[first + 1 + i] for i in range(len(y))]
        uniform = np.stack([np.random.default_rng([*self.seed, *stream]).random(y.shape[1]) for stream in streams])
        if imputes:
            assert self.limits is not None
            own = y
            y, side = censor(y, self.limits) if side is None else (y.copy(), side)
            row, column = np.nonzero(side)
            low, pooled = side[row, column] < 0, (row + first >= 0) & (row + first < self.pooled)
            # A replicate's own value is no donor, as the observed one cannot be.
            others = np.where(low, self.below[column], self.above[column]) - pooled
            row, column, low, pooled, others = (x[others > 0] for x in (row, column, low, pooled, others))
            place, uniform[row, column] = np.divmod(uniform[row, column] * others, 1)
            place = place.astype(int) + np.where(low, 0, self.pooled - self.above[column])
            place += pooled & (self.sorted[column, place] >= own[row, column])
            y[row, column] = self.sorted[column, place]
        return y + self.discrete * (uniform - 0.5) if self.discrete.any() else y
