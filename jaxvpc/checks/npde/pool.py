"""The replicates that a check of ranks holds in memory."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, UInt32

from jaxvpc._numerics.either import Either, namespace
from jaxvpc.checks.npde.completion import Completion
from jaxvpc.grouping.binning import Groups
from jaxvpc.simulation.run import Run

_POOL_VALUES, _LEAST_POOL, _MOST_POOL = 2**25, 199, 1999


def pool_size(run: Run, least: int = 0) -> int:
    """Ranks need all their data sets at once, so a test uses only this many: ``least`` or more, if there are."""
    fitting = int(np.clip(_POOL_VALUES // len(run.study.dv), _LEAST_POOL, _MOST_POOL))
    return min(max(fitting, least), run.count)


class Pool(NamedTuple):
    """The first replicates of a run."""

    uncensored: Float[Either, "replicate observation"]
    completion: Completion
    completed: Float[Either, "observation replicate"]

    @classmethod
    def of(cls, run: Run, size: int, endpoints: Groups, seed: UInt32[np.ndarray, " word"]) -> Self:
        """Simulate the first ``size`` replicates, and complete them."""
        values = run.head(size).values()
        values = namespace(values).asarray(values, dtype=float)
        return cls._completed(values, Completion.of(values, run.study, endpoints, seed))

    def without_imputation(self) -> Self:
        """The same pool with no censoring at all. Discrete values are still spread."""
        if self.completion.donors is None:
            return self
        return self._completed(self.uncensored, self.completion._replace(donors=None))

    @classmethod
    def _completed(cls, values: Float[Either, "replicate observation"], completion: Completion) -> Self:
        places = namespace(values).arange(len(values))
        return cls(values, completion, by_record(completion.replicates(values, places)))

    @property
    def size(self) -> int:
        return len(self.uncensored)


def by_record(rows: Float[Either, "dataset observation"]) -> Float[Either, "observation dataset"]:
    """The transpose, with each record's values side by side in NumPy's memory."""
    return np.ascontiguousarray(rows.T) if isinstance(rows, np.ndarray) else rows.T
