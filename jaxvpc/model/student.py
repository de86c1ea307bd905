"""Student's t, scaled to variance 1, so that a model's variances and SDs keep their meaning at any ``df``."""

import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Float, Key

from jaxvpc._numerics.arrays import epsilon, is_concrete
from jaxvpc._numerics.elementary import incomplete_beta
from jaxvpc._numerics.random import standard_normal
from jaxvpc.errors import ModelError
from jaxvpc.model.scales import Number, check_number


def check_df(df: ArrayLike | None) -> Number | None:
    """Validate the degrees of freedom. None stands for the normal distribution, and passes."""
    if df is None:
        return None
    leaf = check_number("df", df)
    if is_concrete(leaf) and not leaf > 2:
        raise ModelError(f"df is {float(leaf):g}. It must exceed 2, for the variance to exist.")
    return leaf


def sample(key: Key[Array, ""], df: Number | float, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Draw by the polar method of Bailey (1994), in which each draw is a smooth function of ``df``."""
    z = standard_normal(key, (2, *shape))
    square = z[0] ** 2 + z[1] ** 2
    return z[0] * jnp.sqrt((df - 2) * jnp.expm1(square / df) / square)


def log_density(square: Float[Array, "..."], df: Number | float, size: Number | float = 1) -> Float[Array, "..."]:
    """The joint log-density of ``size`` uncorrelated values that share their tail, from the sum of their squares."""
    constant = special.gammaln((df + size) / 2) - special.gammaln(df / 2) - size / 2 * jnp.log((df - 2) * jnp.pi)
    return constant - (df + size) / 2 * jnp.log1p(square / (df - 2))


def information(df: Number | float, size: int = 1) -> Number | float:
    """The Fisher information about the centre of each of ``size`` such values. It tends to the normal's 1."""
    return (df + size) / (df + size + 2) * df / (df - 2)


def log_cdf(z: Float[Array, "..."], df: Number | float) -> Float[Array, "..."]:
    """log P(Z ≤ z), with a finite derivative in ``z`` everywhere."""
    # The incomplete beta function has an infinite slope at z = 0, so the centre takes the tangent there instead.
    central = jnp.abs(z) < epsilon() ** (1 / 3)
    away = jnp.where(central, 1.0, z)
    # ``part`` is the probability between ±z where |z| < 1, and elsewhere that beyond them, which keeps a tail's digits.
    inner = jnp.abs(away) < 1
    shapes = jnp.where(inner, 0.5, df / 2), jnp.where(inner, df / 2, 0.5)
    part = incomplete_beta(*shapes, jnp.where(inner, away**2, df - 2) / (df - 2 + away**2))
    tail = jnp.where(inner, 1 - part, part) / 2
    tangent = 0.5 + z * jnp.exp(log_density(jnp.zeros(()), df))
    return jnp.log(jnp.where(central, tangent, jnp.where(away < 0, tail, 1 - tail)))
