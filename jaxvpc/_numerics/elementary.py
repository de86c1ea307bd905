"""Functions whose usual forms are slow in float64 on a CPU, or lack a derivative.

``benchmarks/ablations.py`` measures what each gains. Another formula would change the last bits of simulated values,
and with them npde's imputations, which are seeded by the data's bits. So a key's results depend on these.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Float, Int64

Broadcast = Float[Array, "*#shape"]

_POWER_OF_TWO = [math.log(2) ** n / math.factorial(n) for n in range(13)]
_TWICE_ARTANH = [2 / (2 * n + 1) for n in range(9)]
_MANTISSA, _BIAS = 52, 1023
"""A float64 has so many bits of fraction, and this added to its exponent."""


def polynomial(x: Float[Array, "*shape"], coefficients: Sequence[float]) -> Float[Array, "*shape"]:
    """Estrin's scheme, from the constant term up. ``jnp.polyval`` would trace a loop."""
    terms: list[float | Array] = list(coefficients)
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return jnp.asarray(terms[0])


def _bits(x: Float[ArrayLike, "*shape"]) -> Int64[Array, "*shape"]:
    return lax.bitcast_convert_type(x, jnp.int64)


def _float(bits: Int64[Array, "*shape"]) -> Float[Array, "*shape"]:
    return lax.bitcast_convert_type(bits, jnp.float64)


def _exp2(power: Array) -> Array:
    """Write the power as a whole number and a rest of at most ½, for which a short series is exact to rounding."""
    power = jnp.where(power < -_BIAS, -float(_BIAS), power)
    whole = lax.round(power, lax.RoundingMethod.TO_NEAREST_EVEN)
    # Adding 2⁵² leaves the biased exponent in the low bits, from where a shift makes 2^whole of it.
    return polynomial(power - whole, _POWER_OF_TWO) * _float(_bits(whole + (2.0**_MANTISSA + _BIAS)) << _MANTISSA)


def _log(x: Array) -> Array:
    """Write x as 2^k·m with m between √½ and √2; log m is 2·artanh((m − 1)/(m + 1))."""
    root_half = _bits(math.sqrt(0.5))
    shifted = _bits(x) + (_bits(1.0) - root_half)
    k = _float(lax.shift_right_logical(shifted, np.int64(_MANTISSA)) | _bits(2.0**_MANTISSA)) - (2.0**_MANTISSA + _BIAS)
    m = _float((shifted & (2**_MANTISSA - 1)) + root_half)
    s = (m - 1) / (m + 1)
    return k * math.log(2) + s * polynomial(s * s, _TWICE_ARTANH)


def _where_faster(own: Callable[[Array], Array], usual: Callable[[Array], Array], x: Array) -> Array:
    """``own`` in float64 on a CPU, and ``usual`` everywhere else."""
    return lax.platform_dependent(x, cpu=own, default=usual) if x.dtype == jnp.float64 else usual(x)


@jax.custom_jvp
def exp2(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """2 to the power x, for x ≤ 0."""
    return _where_faster(_exp2, lambda x: jnp.exp(x * math.log(2)), x)


exp2.defjvps(lambda tangent, value, _: tangent * (value * math.log(2)))


def log(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The natural logarithm of positive, normal x. It must not be differentiated."""
    return _where_faster(_log, jnp.log, x)


@jax.custom_jvp
def incomplete_beta(a: Broadcast, b: Broadcast, x: Broadcast) -> Broadcast:
    """The regularised incomplete beta function. JAX has no derivatives in a and b, so those are differences here."""
    return special.betainc(a, b, x)


def _difference(function: Callable[[Array], Array], shape: Array) -> Array:
    """A central difference, with the step that balances truncation and rounding."""
    step = shape * float(jnp.finfo(jnp.result_type(shape)).eps) ** (1 / 3)
    return (function(shape + step) - function(shape - step)) / (2 * step)


incomplete_beta.defjvps(
    lambda tangent, _, a, b, x: tangent * _difference(lambda a: incomplete_beta(a, b, x), a),
    lambda tangent, _, a, b, x: tangent * _difference(lambda b: incomplete_beta(a, b, x), b),
    lambda tangent, _, a, b, x: (
        tangent * jnp.exp((a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) - special.betaln(a, b))
    ),
)
