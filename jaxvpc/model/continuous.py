"""The residual errors of continuous observations. f is the prediction, and ε has mean 0 and variance 1."""

from typing import Literal, get_args

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Key

from jaxvpc.errors import ModelError, require_choice
from jaxvpc.model import student
from jaxvpc.model.residual import PerRecord, PerRecordLike, Symmetric
from jaxvpc.model.scales import Number, check_number, check_scale, root

Addition = Literal["variances", "sds"]

# An SD is checked only where it is concrete, and an optimiser may take a traced one below 0. Hence each ``abs``.


class Additive(Symmetric):
    """An error of constant size: y = f + sd·ε (NONMEM's ``Y = F + EPS(1)``).

    Args:
        sd: The standard deviation in the units of DV: the square root of SIGMA.
        df: Makes ε Student's t with these degrees of freedom, above 2, scaled to variance 1. By default ε is normal.
    """

    sd: Number

    def __init__(self, *, sd: ArrayLike, df: ArrayLike | None = None) -> None:
        self.sd = check_scale("The additive SD", sd)
        self.df = student.check_df(df)

    def scale(self, prediction: PerRecord) -> PerRecord:
        return jnp.abs(self.sd) * jnp.ones_like(prediction, float)


class Proportional(Symmetric):
    """An error with a constant coefficient of variation: y = f·(1 + sd·ε) (NONMEM's ``Y = F*(1 + EPS(1))``).

    Args:
        sd: The coefficient of variation, such as 0.2 for 20%: the square root of SIGMA.
        df: Makes ε Student's t with these degrees of freedom, above 2, scaled to variance 1. By default ε is normal.
    """

    sd: Number

    def __init__(self, *, sd: ArrayLike, df: ArrayLike | None = None) -> None:
        self.sd = check_scale("The proportional SD", sd)
        self.df = student.check_df(df)

    def scale(self, prediction: PerRecord) -> PerRecord:
        return jnp.abs(self.sd * prediction)


class Power(Symmetric):
    """An error that grows as a power of the prediction: y = f + sd·|f|^power·ε.

    Args:
        sd: The standard deviation at a prediction of 1.
        power: The exponent. 0 gives an additive error, and 1 a proportional one.
        df: Makes ε Student's t with these degrees of freedom, above 2, scaled to variance 1. By default ε is normal.
    """

    sd: Number
    power: Number

    def __init__(self, *, sd: ArrayLike, power: ArrayLike, df: ArrayLike | None = None) -> None:
        self.sd = check_scale("The power error's SD", sd)
        self.df = student.check_df(df)
        self.power = check_number("The power", power)

    def scale(self, prediction: PerRecord) -> PerRecord:
        # A base of 0 is kept out of the power, whose derivatives there are not finite.
        zero = prediction == 0
        size = jnp.abs(jnp.where(zero, 1.0, prediction)) ** self.power
        return jnp.abs(self.sd) * jnp.where(zero & (self.power != 0), 0.0, size)


class Combined(Symmetric):
    """An additive and a proportional error together.

    Args:
        additive: The standard deviation at a prediction of 0, in the units of DV.
        proportional: The coefficient of variation that large predictions approach.
        add: With ``"variances"``, SD = √(additive² + (proportional·f)²), as with two ε in NONMEM, or Monolix's
            combined2. With ``"sds"``, SD = additive + proportional·|f|, Monolix's combined1.
        df: Makes ε Student's t with these degrees of freedom, above 2, scaled to variance 1. By default ε is normal.
    """

    additive: Number
    proportional: Number
    add: Addition = eqx.field(static=True)

    def __init__(
        self, *, additive: ArrayLike, proportional: ArrayLike, add: Addition = "variances", df: ArrayLike | None = None
    ) -> None:
        require_choice("add", add, get_args(Addition))
        self.additive = check_scale("The additive SD", additive)
        self.proportional = check_scale("The proportional SD", proportional)
        self.add = add
        self.df = student.check_df(df)

    def scale(self, prediction: PerRecord) -> PerRecord:
        if self.add == "sds":
            return jnp.abs(self.additive) + jnp.abs(self.proportional * prediction)
        return root(self.additive**2 + (self.proportional * prediction) ** 2)


class LogNormal(Symmetric):
    """An exponential error: y = f·exp(sd·ε), with y and f on the natural scale.

    This is how NONMEM simulates ``Y = F*EXP(EPS(1))``, which it estimates as a proportional error.

    Args:
        sd: The standard deviation of log y.
        df: Makes ε Student's t with these degrees of freedom, above 2, scaled to variance 1. y then has no mean or
            variance. By default ε is normal.
    """

    sd: Number

    def __init__(self, *, sd: ArrayLike, df: ArrayLike | None = None) -> None:
        self.sd = check_scale("The log-normal SD", sd)
        self.df = student.check_df(df)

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
        # The density of log y, times the Jacobian 1/y.
        return jnp.where(impossible, -jnp.inf, super().log_density(y, prediction) - jnp.log(y))
