"""Student's t, scaled to variance 1."""

from typing import Any

import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, Float, Key

from jaxvpc._numerics.arrays import epsilon, is_concrete
from jaxvpc._numerics.elementary import incomplete_beta
from jaxvpc._numerics.random import standard_normal
from jaxvpc.errors import ModelError
from jaxvpc.model.scales import check_number


def check_df(df: Any) -> Any:
    if df is None:
        return None
    df = check_number("df", df)
    if is_concrete(df) and not df > 2:
        raise ModelError(f"df is {float(df):g}. It must exceed 2, for the variance to exist.")
    return df


def sample(key: Key[Array, ""], df: Any, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """The polar method of Bailey (1994), which is smooth in ``df``."""
    z = standard_normal(key, (2, *shape))
    square = z[0] ** 2 + z[1] ** 2
    return z[0] * jnp.sqrt((df - 2) * jnp.expm1(square / df) / square)


def log_density(square: Float[Array, "..."], df: Any, size: Any = 1) -> Float[Array, "..."]:
    """Of ``size`` uncorrelated values that share their tail, from the sum of their squares."""
    constant = special.gammaln((df + size) / 2) - special.gammaln(df / 2) - size / 2 * jnp.log((df - 2) * jnp.pi)
    return constant - (df + size) / 2 * jnp.log1p(square / (df - 2))


def information(df: Any, size: int = 1) -> Any:
    """Fisher's, about the centre."""
    return (df + size) / (df + size + 2) * df / (df - 2)


def log_cdf(z: Float[Array, "..."], df: Any) -> Float[Array, "..."]:
    central = jnp.abs(z) < epsilon() ** (1 / 3)
    away = jnp.where(central, 1.0, z)
    inner = jnp.abs(away) < 1
    shapes = jnp.where(inner, 0.5, df / 2), jnp.where(inner, df / 2, 0.5)
    part = incomplete_beta(*shapes, jnp.where(inner, away**2, df - 2) / (df - 2 + away**2))
    tail = jnp.where(inner, 1 - part, part) / 2
    near = 0.5 + z * jnp.exp(log_density(jnp.zeros(()), df))
    return jnp.log(jnp.where(central, near, jnp.where(away < 0, tail, 1 - tail)))
