"""Keys and normal draws, written out so that XLA fuses them on a CPU.

``jax.random`` runs Threefry there as a loop, which takes half a second to compile at each use, and inverts
the normal distribution function, which costs more than a closed-form prediction.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Key, UInt32

from jaxvpc._numerics.arrays import float_dtype, materialise
from jaxvpc._numerics.elementary import log, polynomial

_THREEFRY = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_SINE = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(9)]


def as_key(key: Array) -> Key[Array, ""]:
    """A user's ``key=`` as a typed key, whether it is from ``jax.random.key`` or ``jax.random.PRNGKey``."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key) if dtype == np.uint32 and key.ndim else None  # type: ignore[assignment]
    if dtype is None or key is None or key.shape:
        raise TypeError("key= takes one JAX key, such as jax.random.key(0). Use jax.vmap for several.")
    return key


@jax.jit
def _threefry(words: UInt32[Array, "2"], counter: UInt32[Array, " count"]) -> UInt32[Array, "count 2"]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011) of the blocks (0, counter)."""
    schedule = words[0], words[1], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA)
    a, b = jnp.broadcast_to(schedule[0], counter.shape), counter + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = lax.add(a, b)
            b = lax.bitwise_xor(
                a, lax.shift_left(b, np.uint32(bits)) | lax.shift_right_logical(b, np.uint32(32 - bits))
            )
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + np.uint32(group))
    # A select, unlike a stack, makes XLA produce both words in one pass.
    return materialise(jnp.where(jnp.array([[True, False]]), a[:, None], b[:, None]))


def fold_in(key: Key[Array, ""], indices: UInt32[Array, " count"]) -> Key[Array, " count"]:
    """A key for each index, from which more may be made in the same way.

    These are the keys of ``jax_fold_in``, except for ``unsafe_rbg``. That kind folds by exclusive or, so folding in 0
    and then 1 gives the key of 1 and then 0, and streams that should be apart would repeat one another.
    """
    return jax_fold_in(safe_to_fold(key), indices)


def safe_to_fold(key: Key[Array, ""]) -> Key[Array, ""]:
    """The key itself, unless folding several numbers into its kind can give one key twice."""
    return as_threefry(key) if jax.random.key_impl(key) == "unsafe_rbg" else key


def jax_fold_in(key: Key[Array, ""], indices: UInt32[Array, " count"]) -> Key[Array, " count"]:
    """``jax.random.fold_in(key, i)`` for each index."""
    if jax.random.key_impl(key) != _THREEFRY:
        return lax.map(lambda index: jax.random.fold_in(key, index), indices)
    return jax.random.wrap_key_data(_threefry(jax.random.key_data(key), indices), impl=_THREEFRY)


def standard_normal(key: Key[Array, ""], shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Box–Muller draws from 64 random bits a pair. Both precisions give the same draws, to rounding."""
    size, dtype = math.prod(shape), float_dtype()
    bits = _threefry(jax.random.key_data(as_threefry(key)), jnp.arange((size + 1) // 2, dtype=jnp.uint32))
    radius = materialise(jnp.sqrt(-2 * log((bits[:, 0].astype(dtype) + 0.5) * 2.0**-32)))
    # The angle is a signed fraction of a turn. Its cosine is a sine of at most a quarter turn either way.
    angle = lax.bitcast_convert_type(bits[None, :, 1] + np.array([[0], [2**30]], np.uint32), jnp.int32)
    folded = 0.5 - jnp.abs(angle.astype(dtype) + 0.5) * 2.0**-31
    draws = materialise(_times_sine(radius[None], folded))
    return draws.reshape(-1)[:size].reshape(shape)


def _times_sine(radius: Float[Array, "1 pair"], x: Float[Array, "2 pair"]) -> Float[Array, "2 pair"]:
    """radius·sin(πx) for |x| ≤ ½, by its series. XLA's sine in float64 is a call for each number on a CPU."""
    return radius * x * polynomial(x * x, _SINE)


def as_threefry(key: Key[Array, ""]) -> Key[Array, ""]:
    """A Threefry key made from any key's data, since some other generators change their bits under ``vmap``."""
    if jax.random.key_impl(key) == _THREEFRY:
        return key
    words = jnp.zeros(2, jnp.uint32)
    for word in jax.random.key_data(key):
        words = _threefry(words, word[None])[0]
    return jax.random.wrap_key_data(words, impl=_THREEFRY)
