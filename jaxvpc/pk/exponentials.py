"""Exponential decay and its convolutions, accurate where rate constants coincide."""

import math

import jax
import jax.numpy as jnp

from jaxvpc.elementary import exp, polynomial
from jaxvpc.pk.structure import Values

_RELATIVE_EXPONENTIAL = [1 / math.factorial(n + 1) for n in range(7)]


@jax.jit
def decay(rate: Values, time: Values) -> Values:
    """exp(−rate·time), for a product that is not negative."""
    return exp(rate * -time)


@jax.jit
def convolution(first: Values, second: Values | float, time: Values, left: Values, right: Values | float) -> Values:
    """∫ exp(−first·(time − s))·exp(−second·s) ds from 0 to time, given the two decays over that time.

    This is (left − right)/(second − first), and a series where that would cancel.
    """
    gap = first - second
    z = gap * time
    reach, terms = (0.005, 5) if z.dtype == jnp.float64 else (0.4, 7)
    near = jnp.abs(z) < reach
    series = time * left * polynomial(jnp.where(near, z, 0.0), _RELATIVE_EXPONENTIAL[:terms])
    return jnp.where(near, series, (right - left) / jnp.where(near, 1.0, gap))


def filled(rate: Values, time: Values, decayed: Values) -> Values:
    """(1 − exp(−rate·time))/rate: what a unit input leaves after that time."""
    return convolution(rate, 0.0, time, decayed, 1.0)
