"""Residual error (ε)."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Float, Key

from jaxvpc.model.random import standard_normal
from jaxvpc.model.scales import check_scale, root

Records = Float[Array, "..."]
RecordsLike = Float[ArrayLike, "..."]


class Error(eqx.Module):
    """An observation is normal around its prediction, once both are transformed."""

    @abc.abstractmethod
    def scale(self, prediction: Records) -> Records:
        """The standard deviation at each prediction, on the transformed scale."""

    def transform(self, y: RecordsLike) -> Records:
        return jnp.asarray(y, float)

    def sample(self, key: Key[Array, ""], prediction: Records) -> Records:
        """Draw one observation for each prediction."""
        return prediction + self.scale(prediction) * standard_normal(key, prediction.shape)

    def moments(self, prediction: Records) -> tuple[Records, Records]:
        """The mean and variance of an observation."""
        return prediction, self.scale(prediction) ** 2

    def standardise(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        """The residual in standard deviations: IWRES, at individual predictions."""
        return (self.transform(y) - self.transform(prediction)) / self.scale(jnp.asarray(prediction, float))

    def log_density(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        """log p(y | prediction)."""
        scale = self.scale(jnp.asarray(prediction, float))
        return -0.5 * (self.standardise(y, prediction) ** 2 + jnp.log(2 * jnp.pi)) - jnp.log(scale)

    def cdf(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        """P(Y ≤ y | prediction)."""
        return jnp.exp(self.log_tail(y, prediction, -1.0))

    def log_tail(self, y: RecordsLike, prediction: RecordsLike, side: RecordsLike) -> Records:
        """log P(Y ≤ y) where ``side`` is -1, and log P(Y > y) where it is 1."""
        y, prediction, side = (jnp.asarray(x, float) for x in (y, prediction, side))
        certain = ~jnp.isfinite(self.standardise(y, prediction)) & ~jnp.isnan(y + prediction)
        z = self.standardise(jnp.where(certain, 1.0, y), jnp.where(certain, 1.0, prediction))
        known = jnp.where((y >= prediction) == (side < 0), 0.0, -jnp.inf)
        return jnp.where(certain, known, special.log_ndtr(-side * z))

    def information(self, prediction: Records) -> Records:
        """The Fisher information that an observation holds about its prediction."""
        (_, scale), (slope, widening) = jax.jvp(
            lambda f: (self.transform(f), self.scale(f)), (prediction,), (jnp.ones_like(prediction),)
        )
        return (slope**2 + 2 * widening**2) / scale**2


class Additive(Error):
    """y = f + sd·ε."""

    sd: Any

    def __init__(self, *, sd: ArrayLike) -> None:
        self.sd = check_scale("The additive SD", sd)

    def scale(self, prediction: Records) -> Records:
        return jnp.abs(self.sd) * jnp.ones_like(prediction, float)


class Proportional(Error):
    """y = f·(1 + sd·ε)."""

    sd: Any

    def __init__(self, *, sd: ArrayLike) -> None:
        self.sd = check_scale("The proportional SD", sd)

    def scale(self, prediction: Records) -> Records:
        return jnp.abs(self.sd * prediction)


class Combined(Error):
    """y = f·(1 + proportional·ε₁) + additive·ε₂. Both arguments are standard deviations; the variances add."""

    additive: Any
    proportional: Any

    def __init__(self, *, additive: ArrayLike, proportional: ArrayLike) -> None:
        self.additive = check_scale("The additive SD", additive)
        self.proportional = check_scale("The proportional SD", proportional)

    def scale(self, prediction: Records) -> Records:
        return root(self.additive**2 + (self.proportional * prediction) ** 2)


class LogNormal(Error):
    """y = f·exp(sd·ε), with y and f on the natural scale."""

    sd: Any

    def __init__(self, *, sd: ArrayLike) -> None:
        self.sd = check_scale("The log-normal SD", sd)

    def scale(self, prediction: Records) -> Records:
        return jnp.abs(self.sd) * jnp.ones_like(prediction, float)

    def transform(self, y: RecordsLike) -> Records:
        return jnp.log(jnp.asarray(y, float))

    def sample(self, key: Key[Array, ""], prediction: Records) -> Records:
        return prediction * jnp.exp(jnp.abs(self.sd) * standard_normal(key, prediction.shape))

    def moments(self, prediction: Records) -> tuple[Records, Records]:
        mean = prediction * jnp.exp(self.sd**2 / 2)
        return mean, mean**2 * jnp.expm1(self.sd**2)

    def log_density(self, y: RecordsLike, prediction: RecordsLike) -> Records:
        impossible = jnp.asarray(y) <= 0
        y = jnp.where(impossible, 1.0, jnp.asarray(y, float))
        return jnp.where(impossible, -jnp.inf, super().log_density(y, prediction) - jnp.log(y))
