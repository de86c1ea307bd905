"""Exponential decay and its convolutions, accurate where rate constants coincide."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxvpc.arrays import polynomial
from jaxvpc.pk.structure import Values

_POWER_OF_TWO = [math.log(2) ** n / math.factorial(n) for n in range(13)]
_RELATIVE_EXPONENTIAL = [1 / math.factorial(n + 1) for n in range(7)]


def _inline_exp(x: Array) -> Array:
    """exp(x) for float64 x ≤ 0, without the division that makes XLA's own twice as slow on a CPU."""
    power = x * math.log2(math.e)
    power = jnp.where(power < -1023, -1023.0, power)
    whole = lax.round(power, lax.RoundingMethod.TO_NEAREST_EVEN)
    exponent = lax.bitcast_convert_type(whole + (2.0**52 + 1023), jnp.int64) << 52
    return polynomial(power - whole, _POWER_OF_TWO) * lax.bitcast_convert_type(exponent, jnp.float64)


@jax.custom_jvp
def _exp(x: Array) -> Array:
    if x.dtype != jnp.float64:
        return jnp.exp(x)
    return lax.platform_dependent(x, cpu=_inline_exp, default=jnp.exp)


_exp.defjvps(lambda tangent, value, _: tangent * value)


@jax.jit
def decay(rate: Values, time: Values) -> Values:
    """exp(−rate·time), for a product that is not negative."""
    return _exp(rate * -time)


@jax.jit
def convolution(
    first: Values, second: Values | float, time: Values, left: Values, right: Values | float
) -> Values:
    """∫ exp(−first·(time − s))·exp(−second·s) ds from 0 to time, given the two decays over that time.

    This is (left − right)/(second − first), and a series where that would cancel.
    """
    gap = first - second
    z = gap * time
    near = jnp.abs(z) < (0.02 if z.dtype == jnp.float64 else 0.4)
    series = time * left * polynomial(jnp.where(near, z, 0.0), _RELATIVE_EXPONENTIAL)
    return jnp.where(near, series, (right - left) / jnp.where(near, 1.0, gap))


def filled(rate: Values, time: Values, decayed: Values) -> Values:
    """(1 − exp(−rate·time))/rate: what a unit input leaves after that time."""
    return convolution(rate, 0.0, time, decayed, 1.0)
