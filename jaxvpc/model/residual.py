"""Residual error (ε)."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Float, Key

from jaxvpc.model.random import standard_normal
from jaxvpc.model.scales import check_scale

Records = Float[Array, "..."]
RecordsLike = Float[ArrayLike, "..."]


class Error(eqx.Module):
    """The distribution of an observation given its prediction. Subclass it for one of your own."""

    @abc.abstractmethod
    def sample(self, key: Key[Array, ""], prediction: Records) -> Records:
        """Draw one observation for each prediction."""

    @abc.abstractmethod
    def log_density(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        """log p(y | prediction)."""

    @abc.abstractmethod
    def cdf(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        """P(Y ≤ y | prediction)."""


class _Gaussian(Error):
    """Normal around the prediction."""

    @abc.abstractmethod
    def scale(self, prediction: Records) -> Records:
        """The standard deviation at each prediction."""

    def standardise(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        """The residual in standard deviations (IWRES, at individual predictions)."""
        prediction = jnp.asarray(prediction)
        return (y - prediction) / self.scale(prediction)

    def sample(self, key: Key[Array, ""], prediction: Records) -> Records:
        return prediction + self.scale(prediction) * standard_normal(key, prediction.shape)

    def log_density(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        return _log_normal_density(self.standardise(y, prediction)) - jnp.log(self.scale(jnp.asarray(prediction)))

    def cdf(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        prediction = jnp.asarray(prediction)
        scale = self.scale(prediction)
        smooth = special.ndtr((y - prediction) / jnp.where(scale == 0, 1.0, scale))
        return jnp.where(scale == 0, jnp.where(y >= prediction, 1.0, 0.0), smooth)


class Additive(_Gaussian):
    """y = f + sd·ε."""

    sd: Any

    def __init__(self, *, sd: ArrayLike) -> None:
        self.sd = check_scale("The additive SD", sd)

    def scale(self, prediction: Records) -> Records:
        return jnp.abs(self.sd) * jnp.ones_like(prediction, float)


class Proportional(_Gaussian):
    """y = f·(1 + sd·ε)."""

    sd: Any

    def __init__(self, *, sd: ArrayLike) -> None:
        self.sd = check_scale("The proportional SD", sd)

    def scale(self, prediction: Records) -> Records:
        return jnp.abs(self.sd * prediction)


class Combined(_Gaussian):
    """y = f·(1 + proportional·ε₁) + additive·ε₂. Both arguments are standard deviations; the variances add."""

    additive: Any
    proportional: Any

    def __init__(self, *, additive: ArrayLike, proportional: ArrayLike) -> None:
        self.additive = check_scale("The additive SD", additive)
        self.proportional = check_scale("The proportional SD", proportional)

    def scale(self, prediction: Records) -> Records:
        variance = self.additive**2 + (self.proportional * prediction) ** 2
        return jnp.where(variance == 0, 0.0, jnp.sqrt(jnp.where(variance == 0, 1.0, variance)))


class LogNormal(Error):
    """y = f·exp(sd·ε), with y and f on the natural scale."""

    sd: Any

    def __init__(self, *, sd: ArrayLike) -> None:
        self.sd = check_scale("The log-normal SD", sd)

    def standardise(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        """The residual of the logarithms in standard deviations."""
        return (jnp.log(y) - jnp.log(prediction)) / jnp.abs(self.sd)

    def sample(self, key: Key[Array, ""], prediction: Records) -> Records:
        return prediction * jnp.exp(jnp.abs(self.sd) * standard_normal(key, prediction.shape))

    def log_density(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        safe = jnp.where(jnp.asarray(y) <= 0, 1.0, y)
        density = _log_normal_density(self.standardise(safe, prediction)) - jnp.log(jnp.abs(self.sd) * safe)
        return jnp.where(jnp.asarray(y) <= 0, -jnp.inf, density)

    def cdf(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        y, prediction = jnp.asarray(y), jnp.asarray(prediction)
        certain = (y <= 0) | (prediction == 0)
        z = self.standardise(jnp.where(certain, 1.0, y), jnp.where(certain, 1.0, prediction))
        return jnp.where(certain, jnp.where(y >= prediction, 1.0, 0.0), special.ndtr(z))


def _log_normal_density(z: Records) -> Records:
    return -0.5 * (z**2 + jnp.log(2 * jnp.pi))
