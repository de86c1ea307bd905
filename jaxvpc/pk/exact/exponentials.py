"""Exponential decay and its convolutions, accurate where rate constants coincide."""

import math

import jax
import jax.numpy as jnp

from jaxvpc._numerics.arrays import materialise
from jaxvpc._numerics.elementary import exp2, polynomial
from jaxvpc.pk.structure import Batched

_RELATIVE_EXPONENTIAL = [1 / math.factorial(n + 1) for n in range(8)]


@jax.jit
def decay(rate: Batched, time: Batched) -> Batched:
    """exp(−rate·time), for a product that is not negative."""
    return exp2(rate * (time * -math.log2(math.e)))


def _series(z: Batched) -> tuple[Batched, Batched]:
    """Where exp(z) − 1 would cancel, and (exp(z) − 1)/z there."""
    reach, terms = (0.005, 5) if z.dtype == jnp.float64 else (0.4, 7)
    near = jnp.abs(z) < reach
    return near, polynomial(jnp.where(near, z, 0.0), _RELATIVE_EXPONENTIAL[:terms])


@jax.custom_jvp
@jax.jit
def convolution(
    first: Batched, second: Batched | float, time: Batched, left: Batched, right: Batched | float
) -> Batched:
    """∫ exp(−first·(time − s))·exp(−second·s) ds from 0 to time, given the two decays over that time.

    This is (left − right)/(second − first), and a series where that would cancel.
    """
    gap = first - second
    near, series = _series(gap * time)
    return jnp.where(near, time * left * series, (right - left) / jnp.where(near, 1.0, gap))


@convolution.defjvp
@jax.jit
def _convolution_jvp(primals: tuple[Batched, ...], tangents: tuple[Batched, ...]) -> tuple[Batched, Batched]:
    """The decays follow from the rates and the time, so their tangents are not needed."""
    first, second, time = primals[:3]
    left, right = materialise(primals[3:])
    value, gap = materialise(convolution(first, second, time, left, right)), first - second
    near, _ = _series(gap * time)
    series = time * time * left * polynomial(jnp.where(near, gap * time, 0.0), _RELATIVE_EXPONENTIAL[1:])
    per_gap = 1 / jnp.where(near, 1.0, gap)
    slopes = (
        jnp.where(near, -series, (time * left - value) * per_gap),
        jnp.where(near, series - time * value, (value - time * right) * per_gap),
        jnp.where(gap > 0, left - second * value, right - first * value),
    )
    changes = [slope * tangent for slope, tangent in zip(slopes, tangents, strict=False)]
    return convolution(*primals), changes[0] + changes[1] + changes[2]


def filled(rate: Batched, time: Batched, decayed: Batched) -> Batched:
    """(1 − exp(−rate·time))/rate: what a unit input leaves after that time."""
    return convolution(rate, 0.0, time, decayed, 1.0)


@jax.jit
def geometric_sum(
    rate: Batched, interval: Batched, count: Batched, once: Batched, whole: Batched
) -> tuple[Batched, Batched]:
    """1 + r + ... + r^(count − 1), and 1 − r, given r = ``once`` and r^count = ``whole``. The count may be infinite."""
    z, endless = rate * interval, jnp.isinf(count)
    count = jnp.where(endless, 1.0, count)
    (near, series), (all_near, all_series) = _series(-z), _series(-z * count)
    loss, all_near = jnp.where(near, z * series, 1 - once), all_near & ~endless
    total = jnp.where(all_near, count * all_series, jnp.where(endless, 1.0, 1 - whole))
    return total / jnp.where(all_near, series, loss), loss
