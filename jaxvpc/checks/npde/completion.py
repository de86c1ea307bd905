"""Make each record continuous, by one rule for the observed data and the replicates, so that ranks are fair.

A censored value is replaced by that of a *donor*, a replicate in the pool that is censored there too. That is a draw
from the record's predictive distribution beyond the limit. A discrete value is spread evenly over its unit.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.counting import sort_rows
from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.shortcuts import Subset, only_if, rows_where_all
from jaxvpc._numerics.streams import checksum, seeded_uniform
from jaxvpc.checks.npde.records import RecordValues
from jaxvpc.grouping.binning import Groups
from jaxvpc.study.censoring import Limits
from jaxvpc.study.study import Study, censor

Rows = Float[Either, "dataset observation"]


class Donors(NamedTuple):
    """The pool's values of each record, in rising order, so that those beyond each limit lie at one end."""

    limits: Limits
    ordered: Float[Either, "observation replicate"]
    below: Int[Either, " observation"]
    """How many lie below the lower limit."""
    above: Int[Either, " observation"]

    @classmethod
    def of(cls, pool: Float[Either, "replicate observation"], limits: Limits) -> Self:
        below, above = pool < limits.lower[None], pool > limits.upper[None]
        return cls(limits, sort_rows(pool.T), below.sum(axis=0, dtype=int), above.sum(axis=0, dtype=int))

    def impute(
        self, data: RecordValues, uncensored: Rows, in_pool: Bool[Either, " dataset"], uniform: Rows
    ) -> tuple[Rows, Rows]:
        """Give each censored value that of a donor, which its uniform draw picks. With no donor it stays at the limit.

        Returns:
            The values, and what is left of each draw, which is uniform again. NumPy's are changed in place.
        """
        xp, (records, size) = namespace(uniform), self.ordered.shape
        censored = Subset(data.side != 0)
        low, pooled = censored.take(data.side) < 0, censored.take(in_pool[:, None])
        record, above = censored.take(np.arange(records)[None]), censored.take(self.above[None])
        # A replicate's own value is no donor, as the observed one cannot be.
        donors = xp.where(low, censored.take(self.below[None]), above) - pooled.astype(int)
        choice, left_over = xp.divmod(censored.take(uniform) * xp.maximum(donors, 1).astype(float), 1.0)
        place = choice.astype(int) + xp.where(low, 0, size - above)
        # The bound matters only where there is no donor, and the value is not used.
        picked, following = (self.ordered[record, xp.minimum(place + step, size - 1)] for step in (0, 1))
        # From a replicate's own place on, it takes the next value. XLA may compute its value anew, with other last
        # bits than the pool's copy has, so that place is told by the midpoint and not by equality.
        skips_itself = pooled & (censored.take(uncensored) <= (picked + following) / 2)
        values = xp.where(donors > 0, xp.where(skips_itself, following, picked), censored.take(data.values))
        return censored.put(data.values, values), censored.put(uniform, left_over)


class Completion(NamedTuple):
    """The rule for one pool of replicates. Each data set has a stream of uniform draws, one for each record."""

    seed: UInt32[np.ndarray, " word"]
    discrete: Bool[Either, " observation"]
    """The records of the endpoints that are whole numbers in every replicate of the pool."""
    donors: Donors | None
    """None if censored values are not imputed."""
    originals: tuple[Float[np.ndarray, " observation"], ...]
    """The float64 numbers of which an observed value in float32 may be the rounded form."""

    @classmethod
    def of(
        cls,
        pool: Float[Either, "replicate observation"],
        study: Study,
        endpoints: Groups,
        seed: UInt32[np.ndarray, " word"],
    ) -> Self:
        xp = namespace(pool)
        whole = rows_where_all(lambda values: values == xp.round(values), pool.T)
        members = endpoints.index[None] == np.arange(len(endpoints.table))[:, None]
        discrete = (whole[None] | ~members).all(axis=1)[endpoints.index]
        limits = study.design.known_limits() if study.design.has_limits else None
        originals = [] if limits is None else list(limits)
        if is_concrete(study.dv):
            originals.append(np.asarray(study.dv, float))
        return cls(seed, discrete, None if limits is None else Donors.of(pool, limits), tuple(originals))

    def observed(self, data: RecordValues) -> Float[Either, " observation"]:
        """The observed values, completed."""
        xp = namespace(self.discrete)
        values, side = xp.array(data.values[None], dtype=float), xp.asarray(data.side[None])
        # With one set of draws for all observed data, a test would have the level of that set, and not the stated one.
        stream = xp.stack([xp.zeros((), np.uint32), checksum(values[0], self.originals)])
        return self._complete(RecordValues(values, side), values, xp.zeros(1, bool), stream[None])[0]

    def replicates(self, uncensored: Rows, places: Int[Either, " dataset"]) -> Rows:
        """The replicates at these places in the run, censored as the observed data were and then completed."""
        streams = (places[:, None] + 1).astype(np.uint32)
        if self.donors is None:
            return self._spread(uncensored, streams)
        data = RecordValues(*censor(uncensored, self.donors.limits))
        return self._complete(data, uncensored, places < self.donors.ordered.shape[1], streams)

    def _complete(
        self,
        data: RecordValues,
        uncensored: Rows,
        in_pool: Bool[Either, " dataset"],
        streams: UInt32[Either, "dataset word"],
    ) -> Rows:
        if self.donors is None:
            return self._spread(data.values, streams)
        values, uniform = self.donors.impute(data, uncensored, in_pool, self._uniform(streams))
        return only_if(self.discrete.any(), lambda: values + self._noise(uniform), values)

    def _spread(self, values: Rows, streams: UInt32[Either, "dataset word"]) -> Rows:
        """With nothing to impute, continuous data need no draws."""
        return only_if(self.discrete.any(), lambda: values + self._noise(self._uniform(streams)), values)

    def _noise(self, uniform: Rows) -> Rows:
        return self.discrete[None].astype(float) * (uniform - 0.5)

    def _uniform(self, streams: UInt32[Either, "dataset word"]) -> Rows:
        xp = namespace(self.discrete)
        seeds = xp.concatenate([np.tile(self.seed, (len(streams), 1)), streams], axis=1)
        return seeded_uniform(seeds, len(self.discrete))
