"""Binary, ordered categorical and count outcomes. Each takes the place of a residual error."""

import abc
import itertools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Key

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.elementary import incomplete_beta
from jaxvpc._numerics.random import as_threefry, standard_normal
from jaxvpc.errors import ModelError
from jaxvpc.model.residual import Error, Information, PerRecord, PerRecordLike, log_probability
from jaxvpc.model.scales import Number, check_number, check_scale

_MEAN_COUNT_LIMIT = 1e8
"""A mean count of this or more simulates NaN, well before JAX's sampler could overflow its 32-bit integers."""


class Categorical(Error):
    """An outcome with a few whole-number levels, each of whose probabilities follows from the prediction."""

    discrete = True

    @property
    @abc.abstractmethod
    def levels(self) -> range:
        """The values that DV can take."""

    @abc.abstractmethod
    def probabilities(self, prediction: PerRecord) -> list[PerRecord]:
        """The probability of each level.

        Args:
            prediction: The individual predictions.

        Returns:
            One array like ``prediction`` for each of ``levels``.
        """

    def _expectation(self, function: Callable[[int], PerRecord | float], prediction: PerRecordLike) -> PerRecord:
        """The mean of ``function(level)``."""
        shares = self.probabilities(jnp.asarray(prediction, float))
        return sum((function(level) * share for level, share in zip(self.levels, shares, strict=True)), jnp.zeros(()))

    def sample(self, key: Key[Array, ""], prediction: PerRecord) -> PerRecord:
        uniform = special.ndtr(standard_normal(key, prediction.shape))
        shares = jnp.stack(self.probabilities(prediction))
        levels_passed = (uniform[None] > shares.cumsum(axis=0)[:-1]).astype(float).sum(axis=0)
        # The test also fails where a probability is NaN, which would otherwise give the lowest level.
        return jnp.where((shares >= 0).all(axis=0), self.levels[0] + levels_passed, jnp.nan)

    def log_density(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        return log_probability(self._expectation(lambda level: (jnp.asarray(y) == level).astype(float), prediction))

    def cdf(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        return self._expectation(lambda level: (jnp.asarray(y) >= level).astype(float), prediction)

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        mean = self._expectation(float, prediction)
        return mean, self._expectation(lambda level: (level - mean) ** 2, prediction)

    def information(self, y: PerRecord, prediction: PerRecord) -> Information:
        shares, slopes = jax.jvp(self.probabilities, (prediction,), (jnp.ones_like(prediction),))
        # Σ p′²/p, to which a level that cannot occur adds nothing.
        total = sum(
            slope**2 / jnp.where(share > 0, share, jnp.inf) for share, slope in zip(shares, slopes, strict=True)
        )
        return Information(jnp.asarray(total), 0 * prediction, 0 * prediction)


class Binary(Categorical):
    """DV is 0 or 1, and the prediction is the probability of 1. A prediction outside 0 to 1 simulates NaN."""

    @property
    def levels(self) -> range:
        return range(2)

    def probabilities(self, prediction: PerRecord) -> list[PerRecord]:
        prediction = prediction * jnp.where((prediction >= 0) & (prediction <= 1), 1.0, jnp.nan)
        return [1 - prediction, prediction]


class Ordinal(Categorical):
    """Ordered categories with proportional odds: logit P(DV > lowest + k) = prediction − cutpoints[k].

    Args:
        cutpoints: Increasing numbers, one fewer than the levels.
        lowest: The first level. The others follow by ones.
    """

    cutpoints: tuple[Number, ...]
    lowest: int = eqx.field(static=True)

    def __init__(self, *, cutpoints: Sequence[ArrayLike], lowest: int = 0) -> None:
        self.cutpoints = tuple(check_number("A cutpoint", x) for x in cutpoints)
        self.lowest = int(lowest)
        if not self.cutpoints or (is_concrete(self.cutpoints) and (np.diff(self.cutpoints) <= 0).any()):
            raise ModelError(f"cutpoints={list(map(float, self.cutpoints))} must be one or more increasing numbers.")

    @property
    def levels(self) -> range:
        return range(self.lowest, self.lowest + len(self.cutpoints) + 1)

    def probabilities(self, prediction: PerRecord) -> list[PerRecord]:
        # σ(f − low) − σ(f − high) cancels in the tails. It equals σ(f − low)·σ(high − f)·(1 − exp(low − high)).
        cuts = self.cutpoints
        above: list[Array | float] = [1.0, *(jax.nn.sigmoid(prediction - cut) for cut in cuts)]
        below: list[Array | float] = [*(jax.nn.sigmoid(cut - prediction) for cut in cuts), 1.0]
        gaps: list[Array | float] = [1.0, *(-jnp.expm1(low - high) for low, high in itertools.pairwise(cuts)), 1.0]
        return [jnp.asarray(a * b * gap) for a, b, gap in zip(above, below, gaps, strict=True)]


class Counts(Error):
    """A count whose mean is the prediction: a Poisson draw, at a rate that may itself be random."""

    discrete = True

    @abc.abstractmethod
    def _log_mass(self, count: PerRecord, mean: PerRecord) -> PerRecord:
        """log P(Y = count), for a mean above 0."""

    @abc.abstractmethod
    def _at_most(self, count: PerRecord, mean: PerRecord) -> PerRecord:
        """P(Y ≤ count), for a mean above 0."""

    def _draw_rate(self, key: Key[Array, ""], mean: PerRecord) -> PerRecord:
        return mean

    def sample(self, key: Key[Array, ""], prediction: PerRecord) -> PerRecord:
        rate_key, count_key = jax.random.split(as_threefry(key))
        valid = (prediction >= 0) & (prediction < _MEAN_COUNT_LIMIT)
        rate = lax.stop_gradient(self._draw_rate(rate_key, jnp.where(valid, prediction, 0.0)))
        return jnp.where(valid, jax.random.poisson(count_key, rate).astype(float), jnp.nan)

    def log_density(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        y, mean = jnp.asarray(y, float), jnp.asarray(prediction, float)
        possible = (y >= 0) & (y == jnp.round(y)) & ((mean != 0) | (y == 0))
        mass = self._log_mass(jnp.where(possible, y, 0.0), jnp.where(mean == 0, 1.0, mean))
        # At a mean of 0, −mean is the log-probability of no event, and has its slope too.
        return jnp.where(possible, jnp.where(mean == 0, -mean, mass), -jnp.inf)

    def cdf(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        y, mean = jnp.floor(jnp.asarray(y, float)), jnp.asarray(prediction, float)
        at_most = self._at_most(jnp.maximum(y, 0), jnp.where(mean == 0, 1.0, mean))
        return jnp.where(y < 0, 0.0, jnp.where(mean == 0, 1.0, at_most))

    def information(self, y: PerRecord, prediction: PerRecord) -> Information:
        _, variance = self.moments(prediction)
        return Information(1 / variance, 0 * prediction, 0 * prediction)


class Poisson(Counts):
    """DV is a Poisson count, and the prediction is its mean. A mean that is negative or reaches 10⁸ simulates NaN."""

    def _log_mass(self, count: PerRecord, mean: PerRecord) -> PerRecord:
        return count * jnp.log(mean) - mean - special.gammaln(count + 1)

    def _at_most(self, count: PerRecord, mean: PerRecord) -> PerRecord:
        return special.gammaincc(count + 1, mean)

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        return prediction, prediction


class NegativeBinomial(Counts):
    """DV is a count that varies more than a Poisson one, and the prediction f is its mean.

    Args:
        overdispersion: A positive number. The variance is f + overdispersion·f².
    """

    overdispersion: Number

    def __init__(self, *, overdispersion: ArrayLike) -> None:
        self.overdispersion = check_scale("The overdispersion", overdispersion)
        if is_concrete(self.overdispersion) and self.overdispersion == 0:
            raise ModelError("The overdispersion is 0. Use Poisson().")

    def _draw_rate(self, key: Key[Array, ""], mean: PerRecord) -> PerRecord:
        return mean * self.overdispersion * jax.random.gamma(key, 1 / self.overdispersion, mean.shape)

    def _log_mass(self, count: PerRecord, mean: PerRecord) -> PerRecord:
        size, odds = 1 / self.overdispersion, self.overdispersion * mean
        log_binomial = special.gammaln(count + size) - special.gammaln(size) - special.gammaln(count + 1)
        return log_binomial + count * jnp.log(odds) - (count + size) * jnp.log1p(odds)

    def _at_most(self, count: PerRecord, mean: PerRecord) -> PerRecord:
        odds = self.overdispersion * mean
        return incomplete_beta(*jnp.broadcast_arrays(1 / self.overdispersion, count + 1, 1 / (1 + odds)))

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        return prediction, prediction + self.overdispersion * prediction**2
