"""Exponential decay and its convolutions, accurate where rate constants coincide."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxvpc._numerics.arrays import materialise
from jaxvpc._numerics.elementary import exp2, polynomial
from jaxvpc.pk.structure import Batched

_RELATIVE_EXPONENTIAL = [1 / math.factorial(n + 1) for n in range(8)]
"""The Taylor coefficients of (exp(z) − 1)/z."""


@jax.jit
def decay(rate: Batched, time: Batched) -> Batched:
    """exp(−rate·time), for a product that is not negative."""
    return exp2(rate * (time * -math.log2(math.e)))


def _series(z: Batched) -> tuple[Bool[Array, "..."], Batched]:
    """Where exp(z) − 1 would cancel, and (exp(z) − 1)/z there."""
    reach, terms = (0.005, 5) if z.dtype == jnp.float64 else (0.4, 7)
    near = jnp.abs(z) < reach
    return near, polynomial(jnp.where(near, z, 0.0), _RELATIVE_EXPONENTIAL[:terms])


@jax.custom_jvp
@jax.jit
def convolution(
    first: Batched, second: Batched | float, time: Batched, left: Batched, right: Batched | float
) -> Batched:
    """∫ exp(−first·(time − s))·exp(−second·s) ds from 0 to time.

    ``left`` and ``right`` are exp(−first·time) and exp(−second·time), which the caller has already. The result is
    (left − right)/(second − first), and a series where that would cancel.
    """
    gap = first - second
    near, series = _series(gap * time)
    return jnp.where(near, time * left * series, (right - left) / jnp.where(near, 1.0, gap))


@convolution.defjvp
@jax.jit
def _convolution_jvp(primals: tuple[Batched, ...], tangents: tuple[Batched, ...]) -> tuple[Batched, Batched]:
    """Whole derivatives in the two rates and the time. The decays follow from those, so their tangents are not used."""
    first, second, time = primals[:3]
    left, right = materialise(primals[3:])
    value, gap = materialise(convolution(first, second, time, left, right)), first - second
    near, _ = _series(gap * time)
    series = time * time * left * polynomial(jnp.where(near, gap * time, 0.0), _RELATIVE_EXPONENTIAL[1:])
    per_gap = 1 / jnp.where(near, 1.0, gap)
    slopes = (  # In first, second and time. Each has two equal forms, and takes the one that does not cancel.
        jnp.where(near, -series, (time * left - value) * per_gap),
        jnp.where(near, series - time * value, (value - time * right) * per_gap),
        jnp.where(gap > 0, left - second * value, right - first * value),
    )
    changes = [slope * tangent for slope, tangent in zip(slopes, tangents, strict=False)]
    return convolution(*primals), changes[0] + changes[1] + changes[2]


def filled(rate: Batched, time: Batched, decayed: Batched) -> Batched:
    """(1 − exp(−rate·time))/rate: what a unit infusion leaves after that time. ``decayed`` is the exponential."""
    return convolution(rate, 0.0, time, decayed, 1.0)


@jax.jit
def geometric_sum(
    rate: Batched, interval: Batched, count: Batched, once: Batched, whole: Batched
) -> tuple[Batched, Batched]:
    """1 + r + ... + r^(count − 1), and 1 − r, for r = exp(−rate·interval). The count may be infinite.

    ``once`` is r and ``whole`` is r^count. The sum is (1 − whole)/(1 − once), with series where those would cancel.
    """
    z, endless = rate * interval, jnp.isinf(count)
    count = jnp.where(endless, 1.0, count)
    near, series = _series(-z)
    whole_near, whole_series = _series(-z * count)
    loss = jnp.where(near, z * series, 1 - once)
    whole_near &= ~endless
    # Where both parts are series, their common factor z is left out, so that a rate of 0 gives the count.
    numerator = jnp.where(whole_near, count * whole_series, jnp.where(endless, 1.0, 1 - whole))
    return numerator / jnp.where(whole_near, series, loss), loss
