"""One data set, observed or simulated, as a check sees it."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxvpc._numerics.either import Either, namespace
from jaxvpc.study.censoring import Limits
from jaxvpc.study.study import Study, censor


class DataSet(NamedTuple):
    """The values of one data set, in the order of ``study.observations``, with all else that varies between data sets.

    It is a pytree. A tile of data sets has the same fields, each with one more axis in front. A field that cannot vary
    in a run is None, and costs nothing; ``censored``, ``uncensored`` and ``present`` are arrays in every case.
    """

    values: Float[Either, "*dataset observation"]
    """A censored value stands at its limit. The value of an absent record means nothing."""
    failed: Bool[Either, "*dataset"]
    """The model gave no finite value for a record that is present. The driver reads this; a check need not."""
    side: Int[Either, "*dataset observation"] | None = None
    """``censored``, or None in a study without limits."""
    before_censoring: Float[Either, "*dataset observation"] | None = None
    """``uncensored``, or None in a study without limits."""
    absent: Bool[Either, "*dataset observation"] | None = None
    """The records that this data set lacks, or None if it has all."""
    event_times: Float[Either, "*dataset event"] | None = None
    """The times of the events that this data set decides, or None if the model has none."""
    residual_variance: Float[Either, "*dataset observation"] | None = None
    """Var(DV | η), only in ``Run.without_residuals()``, where ``values`` is E[DV | η]."""

    @classmethod
    def simulated(
        cls, values: Float[Either, "*dataset observation"], absent: Bool[Either, "*dataset observation"] | None = None
    ) -> Self:
        """Uncensored values from a model.

        Args:
            values: One for each record.
            absent: The records that do not exist in this data set, and so cannot fail.

        Returns:
            The data set, with its status.
        """
        sound = namespace(values).isfinite(values)
        return cls(values, ~(sound if absent is None else sound | absent).all(axis=-1), absent=absent)

    @property
    def censored(self) -> Int[Either, "*dataset observation"]:
        """-1 below the lower limit, 1 above the upper, and otherwise 0."""
        return namespace(self.values).zeros(self.values.shape, np.int8) if self.side is None else self.side

    @property
    def uncensored(self) -> Float[Either, "*dataset observation"]:
        """A replicate's values as they were drawn. The observed data have only ``values``, so no test may use these."""
        return self.values if self.before_censoring is None else self.before_censoring

    @property
    def present(self) -> Bool[Either, "*dataset observation"]:
        """Whether this data set has each record."""
        return namespace(self.values).ones(self.values.shape, bool) if self.absent is None else ~self.absent

    def rows(self, index: int | slice | None) -> Self:
        """Index the first axis of every field.

        Args:
            index: A number picks one data set from a tile, a slice several, and None makes a tile of one.

        Returns:
            Those data sets.
        """
        return jax.tree.map(lambda field: field[index], self)


class Censoring(NamedTuple):
    """The rule that censored a study's observed data, for doing the same to its replicates."""

    limits: Limits
    removes: bool
    """The study lacks its records beyond the limits (the M1 method), so a replicate's are absent too."""

    @classmethod
    def of(cls, study: Study) -> Self | None:
        """None for a study without limits."""
        design = study.design
        if design.truncated:
            return cls(design.limits, True)
        return cls(design.known_limits(), False) if design.has_limits else None

    def __call__(self, data: DataSet) -> DataSet:
        # In the observed data's precision, so that values at a limit tie with theirs.
        drawn = namespace(data.values).asarray(data.values, dtype=float)
        values, side = censor(drawn, self.limits)
        absent = data.absent
        if self.removes:
            absent = side != 0 if absent is None else absent | (side != 0)
        return data._replace(values=values, side=side, before_censoring=drawn, absent=absent)


def observed_data(study: Study) -> DataSet:
    """The study's own values as a tile of one, with the same fields as its censored replicates."""
    xp = namespace(study.dv, study.censored)
    values = xp.asarray(study.dv, dtype=float)[None]
    data = DataSet(values, xp.zeros(1, bool))
    if not study.design.has_limits and not study.design.truncated:
        return data
    side = xp.asarray(study.censored, dtype=np.int8)[None]
    return data._replace(side=side, before_censoring=values, absent=side != 0 if study.design.truncated else None)
