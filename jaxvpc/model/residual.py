"""Residual error (ε): the interface, and what the continuous errors share."""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Float, Key, Real

from jaxvpc._numerics.random import standard_normal
from jaxvpc.errors import ModelError
from jaxvpc.model import student
from jaxvpc.model.scales import Number

PerRecord = Float[Array, "..."]
"""One value for each observation, in any layout. The arguments of one call broadcast against each other."""
PerRecordLike = Real[ArrayLike, "..."]
"""The same, where NumPy's arrays, Python's numbers and integers are taken too."""

_CERTAIN_SDS = 1e8
"""This many SDs inside a tail, the probability is 1, and its derivative could overflow."""


def log_probability(probability: PerRecord) -> PerRecord:
    """The logarithm, which is −inf at or below 0 and leaves no NaN in a gradient there."""
    return jnp.where(probability <= 0, -jnp.inf, jnp.log(jnp.where(probability <= 0, 1.0, probability)))


class Information(NamedTuple):
    """What each record tells about the effects, from which the mode search approximates its Hessian.

    The effects act through the prediction f and through the error's spread s, which may vary apart from f. A record
    adds ``of_prediction``·∇f∇fᵀ + ``of_spread``·∇s∇sᵀ.
    """

    of_prediction: PerRecord
    spread: PerRecord
    """s itself, for the caller to differentiate. It is 0 for an error that has no spread of its own."""
    of_spread: PerRecord


class Error(eqx.Module):
    """The distribution of an observation, given its prediction (NONMEM's $ERROR and $SIGMA).

    For your own, subclass this with ``sample`` and ``log_density``. Censored data also need ``cdf``, and
    residuals and variance components need ``moments``. Every method works elementwise, and numeric fields are
    parameters.

    Attributes:
        discrete: Set it to True in a subclass whose observations are whole numbers.
    """

    discrete: ClassVar[bool] = False

    @abc.abstractmethod
    def sample(self, key: Key[Array, ""], prediction: PerRecord) -> PerRecord:
        """Draw one observation for each prediction.

        Args:
            key: One JAX key for all the draws.
            prediction: The individual predictions (IPRED).

        Returns:
            Independent draws, shaped like ``prediction``.
        """

    @abc.abstractmethod
    def log_density(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        """The log-density of each observation, or for a discrete outcome its log-probability.

        Args:
            y: The observations (DV).
            prediction: Their individual predictions.

        Returns:
            log p(y | prediction), with all its constants; −inf for a value that cannot occur.
        """

    def cdf(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        """The distribution function.

        Args:
            y: Values on the scale of DV.
            prediction: The individual predictions.

        Returns:
            P(Y ≤ y | prediction).
        """
        raise ModelError(f"This needs the distribution function of {type(self).__name__}. Give it cdf(y, prediction).")

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        """The first two moments of an observation.

        Args:
            prediction: The individual predictions.

        Returns:
            The mean and the variance, on the scale of DV.
        """
        raise ModelError(f"This needs the mean and variance of {type(self).__name__}. Give it moments(prediction).")

    def log_tail(self, y: PerRecordLike, prediction: PerRecordLike, side: PerRecordLike) -> PerRecord:
        """The log-probability of lying beyond a limit: a censored record's likelihood (the M3 method).

        Args:
            y: The limits.
            prediction: The individual predictions.
            side: -1 for below the limit, and 1 for above it.

        Returns:
            log P(Y < y) where ``side`` is -1, and log P(Y > y) where it is 1.
        """
        y, below = jnp.asarray(y, float), jnp.asarray(side) < 0
        # A whole number is below y if it is at most ceil(y) − 1.
        at_most = self.cdf(jnp.where(below, jnp.ceil(y) - 1, y) if self.discrete else y, prediction)
        return log_probability(jnp.where(below, at_most, 1 - at_most))

    def standardise(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        """The residual in standard deviations, which at individual predictions is IWRES.

        Args:
            y: The observations.
            prediction: Their predictions.

        Returns:
            (y − mean)/SD; NaN for an error that has no ``moments``.
        """
        prediction = jnp.asarray(prediction, float)
        if type(self).moments is Error.moments:
            return jnp.nan * (prediction - y)
        mean, variance = self.moments(prediction)
        return (y - mean) / jnp.sqrt(variance)

    def information(self, y: PerRecord, prediction: PerRecord) -> Information:
        """The weights of each record in the search for the effects' modes. A subclass need not define them.

        Args:
            y: The observations.
            prediction: Their individual predictions.

        Returns:
            The Fisher information, for the built-in errors. By default, the curvature of −``log_density`` in the
            prediction, where that is positive.
        """
        ones = jnp.ones_like(prediction)

        def slope(f: PerRecord) -> PerRecord:
            return jax.jvp(lambda f: self.log_density(y, f), (f,), (ones,))[1]

        _, curvature = jax.jvp(slope, (prediction,), (ones,))
        return Information(jnp.maximum(-curvature, 0), 0 * ones, 0 * ones)


class Symmetric(Error):
    """An error of the form transform(y) = transform(f) + scale(f)·ε, where ε has mean 0 and variance 1.

    With ``df``, which must exceed 2, ε is Student's t scaled to that variance; otherwise it is normal. A subclass
    with a ``transform`` of its own also defines ``sample``, ``moments``, and the Jacobian in ``log_density``.
    """

    df: Number | None

    @abc.abstractmethod
    def scale(self, prediction: PerRecord) -> PerRecord:
        """The size of the error (W, in most control streams).

        Args:
            prediction: The individual predictions.

        Returns:
            The standard deviation at each, on the scale of ``transform``.
        """

    def transform(self, y: PerRecordLike) -> PerRecord:
        """Take values to the scale on which the error is additive.

        Args:
            y: Observations or predictions.

        Returns:
            Their logarithms for a log-normal error, and otherwise the values themselves.
        """
        return jnp.asarray(y, float)

    def _noise(self, key: Key[Array, ""], shape: tuple[int, ...]) -> PerRecord:
        return standard_normal(key, shape) if self.df is None else student.sample(key, self.df, shape)

    def sample(self, key: Key[Array, ""], prediction: PerRecord) -> PerRecord:
        return prediction + self.scale(prediction) * self._noise(key, prediction.shape)

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        return prediction, self.scale(prediction) ** 2

    def standardise(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        """The residual in standard deviations, which at individual predictions is IWRES.

        Args:
            y: The observations.
            prediction: Their predictions.

        Returns:
            ε, which is measured on the scale of ``transform``.
        """
        return (self.transform(y) - self.transform(prediction)) / self.scale(jnp.asarray(prediction, float))

    def log_density(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        square = self.standardise(y, prediction) ** 2
        standard = -(square + jnp.log(2 * jnp.pi)) / 2 if self.df is None else student.log_density(square, self.df)
        return standard - jnp.log(self.scale(jnp.asarray(prediction, float)))

    def cdf(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        return jnp.exp(self.log_tail(y, prediction, -1.0))

    def log_tail(self, y: PerRecordLike, prediction: PerRecordLike, side: PerRecordLike) -> PerRecord:
        y, prediction, side = (jnp.asarray(x, float) for x in (y, prediction, side))
        distance = self.standardise(y, prediction)
        # With an SD of 0, an infinite limit or the log of 0, the probability is 0 or 1. Those records are standardised
        # again at harmless values, so that they leave no NaN in a gradient.
        certain = (~jnp.isfinite(distance) | (-side * distance > _CERTAIN_SDS)) & ~jnp.isnan(y + prediction)
        z = -side * self.standardise(jnp.where(certain, 1.0, y), jnp.where(certain, 1.0, prediction))
        known = jnp.where((y >= prediction) == (side < 0), 0.0, -jnp.inf)
        return jnp.where(certain, known, special.log_ndtr(z) if self.df is None else student.log_cdf(z, self.df))

    def information(self, y: PerRecord, prediction: PerRecord) -> Information:
        _, slope = jax.jvp(self.transform, (prediction,), (jnp.ones_like(prediction),))
        scale, df = self.scale(prediction), self.df
        # The information that one ε holds about its own centre, and about its own SD.
        of_centre, of_sd = (1.0, 2.0) if df is None else (student.information(df), 2 * df / (df + 3))
        return Information(of_centre * (slope / scale) ** 2, scale, of_sd / scale**2)
