"""Residual error (ε)."""

import abc
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Float, Key

from jaxvpc._numerics.random import standard_normal
from jaxvpc.errors import ModelError, require_choice
from jaxvpc.model import student
from jaxvpc.model.scales import check_number, check_scale, root

PerRecord = Float[Array, "..."]
PerRecordLike = Float[ArrayLike, "..."]
_SURE = 1e8
"""This many SDs inside a tail, the probability is 1, and its derivative could overflow."""
Form = Literal["variances", "sds"]


def log_probability(share: PerRecord) -> PerRecord:
    return jnp.where(share <= 0, -jnp.inf, jnp.log(jnp.where(share <= 0, 1.0, share)))


class Information(NamedTuple):
    """A record's Fisher information about its prediction, and about a spread that may vary apart from it."""

    of_prediction: PerRecord
    spread: PerRecord
    of_spread: PerRecord


class Error(eqx.Module):
    """The distribution of an observation, given its prediction. Every method works elementwise.

    For your own, subclass this with ``sample`` and ``log_density``. Censored data also need ``cdf``, and
    residuals and variance components need ``moments``.
    """

    discrete: ClassVar[bool] = False

    @abc.abstractmethod
    def sample(self, key: Key[Array, ""], prediction: PerRecord) -> PerRecord:
        """Draw one observation for each prediction."""

    @abc.abstractmethod
    def log_density(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        """log p(y | prediction)."""

    def cdf(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        """P(Y ≤ y | prediction)."""
        raise ModelError(f"This needs the distribution function of {type(self).__name__}. Give it cdf(y, prediction).")

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        """The mean and variance of an observation."""
        raise ModelError(f"This needs the mean and variance of {type(self).__name__}. Give it moments(prediction).")

    def log_tail(self, y: PerRecordLike, prediction: PerRecordLike, side: PerRecordLike) -> PerRecord:
        """log P(Y < y) where ``side`` is -1, and log P(Y > y) where it is 1."""
        y, below = jnp.asarray(y, float), jnp.asarray(side) < 0
        share = self.cdf(jnp.where(below, jnp.ceil(y) - 1, y) if self.discrete else y, prediction)
        return log_probability(jnp.where(below, share, 1 - share))

    def standardise(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        """The residual in standard deviations: IWRES, at individual predictions. NaN without ``moments``."""
        prediction = jnp.asarray(prediction, float)
        if type(self).moments is Error.moments:
            return jnp.nan * (prediction - y)
        mean, variance = self.moments(prediction)
        return (y - mean) / jnp.sqrt(variance)

    def information(self, y: PerRecord, prediction: PerRecord) -> Information:
        """By default the observed information, where it is positive."""
        ones = jnp.ones_like(prediction)

        def slope(f: PerRecord) -> PerRecord:
            return jax.jvp(lambda f: self.log_density(y, f), (f,), (ones,))[1]

        return Information(jnp.maximum(-jax.jvp(slope, (prediction,), (ones,))[1], 0), 0 * ones, 0 * ones)


class Symmetric(Error):
    """Once both are transformed, an observation is its prediction plus an SD times ε, which has variance 1.

    With ``df``, which must exceed 2, ε is Student's t scaled to that variance; otherwise it is normal.
    """

    df: Any

    @abc.abstractmethod
    def scale(self, prediction: PerRecord) -> PerRecord:
        """The standard deviation at each prediction, on the transformed scale."""

    def transform(self, y: PerRecordLike) -> PerRecord:
        return jnp.asarray(y, float)

    def _noise(self, key: Key[Array, ""], shape: tuple[int, ...]) -> PerRecord:
        return standard_normal(key, shape) if self.df is None else student.sample(key, self.df, shape)

    def sample(self, key: Key[Array, ""], prediction: PerRecord) -> PerRecord:
        return prediction + self.scale(prediction) * self._noise(key, prediction.shape)

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        return prediction, self.scale(prediction) ** 2

    def standardise(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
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
        certain = (~jnp.isfinite(distance) | (-side * distance > _SURE)) & ~jnp.isnan(y + prediction)
        z = -side * self.standardise(jnp.where(certain, 1.0, y), jnp.where(certain, 1.0, prediction))
        known = jnp.where((y >= prediction) == (side < 0), 0.0, -jnp.inf)
        return jnp.where(certain, known, special.log_ndtr(z) if self.df is None else student.log_cdf(z, self.df))

    def information(self, y: PerRecord, prediction: PerRecord) -> Information:
        _, slope = jax.jvp(self.transform, (prediction,), (jnp.ones_like(prediction),))
        scale, df = self.scale(prediction), self.df
        location, spread = (1.0, 2.0) if df is None else (student.information(df), 2 * df / (df + 3))
        return Information(location * (slope / scale) ** 2, scale, spread / scale**2)


class Additive(Symmetric):
    """y = f + sd·ε."""

    sd: Any

    def __init__(self, *, sd: ArrayLike, df: ArrayLike | None = None) -> None:
        self.sd, self.df = check_scale("The additive SD", sd), student.check_df(df)

    def scale(self, prediction: PerRecord) -> PerRecord:
        return jnp.abs(self.sd) * jnp.ones_like(prediction, float)


class Proportional(Symmetric):
    """y = f·(1 + sd·ε)."""

    sd: Any

    def __init__(self, *, sd: ArrayLike, df: ArrayLike | None = None) -> None:
        self.sd, self.df = check_scale("The proportional SD", sd), student.check_df(df)

    def scale(self, prediction: PerRecord) -> PerRecord:
        return jnp.abs(self.sd * prediction)


class Power(Symmetric):
    """y = f + sd·|f|^power·ε."""

    sd: Any
    power: Any

    def __init__(self, *, sd: ArrayLike, power: ArrayLike, df: ArrayLike | None = None) -> None:
        self.sd, self.df = check_scale("The power error's SD", sd), student.check_df(df)
        self.power = check_number("The power", power)

    def scale(self, prediction: PerRecord) -> PerRecord:
        zero = prediction == 0
        size = jnp.abs(jnp.where(zero, 1.0, prediction)) ** self.power
        return jnp.abs(self.sd) * jnp.where(zero & (self.power != 0), 0.0, size)


class Combined(Symmetric):
    """An additive and a proportional SD together.

    Args:
        add: With ``"variances"``, SD = √(additive² + (proportional·f)²), as with two ε in NONMEM, or Monolix's
            combined2. With ``"sds"``, SD = additive + proportional·|f|, Monolix's combined1.
    """

    additive: Any
    proportional: Any
    add: Form = eqx.field(static=True)

    def __init__(
        self, *, additive: ArrayLike, proportional: ArrayLike, add: Form = "variances", df: ArrayLike | None = None
    ) -> None:
        require_choice("add", add, get_args(Form))
        self.additive = check_scale("The additive SD", additive)
        self.proportional = check_scale("The proportional SD", proportional)
        self.add, self.df = add, student.check_df(df)

    def scale(self, prediction: PerRecord) -> PerRecord:
        if self.add == "sds":
            return jnp.abs(self.additive) + jnp.abs(self.proportional * prediction)
        return root(self.additive**2 + (self.proportional * prediction) ** 2)


class LogNormal(Symmetric):
    """y = f·exp(sd·ε), with y and f on the natural scale."""

    sd: Any

    def __init__(self, *, sd: ArrayLike, df: ArrayLike | None = None) -> None:
        self.sd, self.df = check_scale("The log-normal SD", sd), student.check_df(df)

    def scale(self, prediction: PerRecord) -> PerRecord:
        return jnp.abs(self.sd) * jnp.ones_like(prediction, float)

    def transform(self, y: PerRecordLike) -> PerRecord:
        return jnp.log(jnp.asarray(y, float))

    def sample(self, key: Key[Array, ""], prediction: PerRecord) -> PerRecord:
        return prediction * jnp.exp(jnp.abs(self.sd) * self._noise(key, prediction.shape))

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        if self.df is not None:
            raise ModelError("LogNormal with df= has no mean or variance. Model log DV, with Additive(df=).")
        mean = prediction * jnp.exp(self.sd**2 / 2)
        return mean, mean**2 * jnp.expm1(self.sd**2)

    def log_density(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        impossible = jnp.asarray(y) <= 0
        y = jnp.where(impossible, 1.0, jnp.asarray(y, float))
        return jnp.where(impossible, -jnp.inf, super().log_density(y, prediction) - jnp.log(y))
