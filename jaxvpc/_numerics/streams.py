"""NumPy's seeded uniform draws and zlib's checksum, which the host calls, and the same bits in pure JAX.

The JAX forms use only 32-bit words, so they work without float64. A 128-bit number is a list of eight 16-bit *limbs*,
the lowest first, each held in a ``uint32`` so that the product of two fits.
"""

import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from jaxvpc._numerics.arrays import float_dtype, materialise
from jaxvpc._numerics.either import Either

_Word = UInt32[Either, "..."] | np.uint32
_Limbs = Sequence[UInt32[Either, "..."] | np.uint32]
_LOW = np.uint32(0xFFFF)
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_BLOCK = 256
"""The words that one table of the checksum covers."""


def seeded_uniform(seeds: UInt32[Either, "stream word"], size: int) -> Float[Either, "stream draw"]:
    """``np.random.default_rng(seed).random(size)`` for each row of at least four words. float32 rounds them down."""
    if isinstance(seeds, np.ndarray):
        return np.stack([np.random.default_rng(seed).random(size) for seed in seeds])
    return _seeded_uniform_jax(seeds, size)


@functools.partial(jax.jit, static_argnums=1)
def _seeded_uniform_jax(seeds: UInt32[Array, "stream word"], size: int) -> Float[Array, "stream draw"]:
    # PCG64 (O'Neill, 2014) steps its state by s → A·s + c, modulo 2¹²⁸. So n steps lead to
    # s + (1 + A + … + Aⁿ⁻¹)·((A − 1)·s + c), and all draws are made at once.
    words = materialise(_seed_sequence([seeds[:, i, None] for i in range(seeds.shape[1])]))
    seed, stream = _as_limbs([words[i] for i in (2, 3, 0, 1)]), _as_limbs([words[i] for i in (6, 7, 4, 5)])
    increment = _multiply_add(stream, _constant(2), _constant(1))
    start = _multiply_add(increment, _constant(1), seed)
    start, first_step = materialise((start, _multiply_add(start, _constant(_PCG_MULTIPLIER - 1), increment)))
    state = _multiply_add(first_step, list(_geometric_sums(size)[:, None]), start)

    # The output is the two halves' exclusive or, rotated right by the top six bits.
    low, high = ((state[i] ^ state[i + 4]) | (state[i + 1] ^ state[i + 5]) << 16 for i in (0, 2))
    swapped, by = state[7] >> 15 == 1, state[7] >> 10 & 31
    low, high = jnp.where(swapped, high, low), jnp.where(swapped, low, high)
    low, high = low >> by | high << 1 << 31 - by, high >> by | low << 1 << 31 - by
    if float_dtype() == np.float32:
        return (high >> 8).astype(float) * 2.0**-24
    return high.astype(float) * 2.0**-32 + (low >> 11).astype(float) * 2.0**-53


def _seed_sequence(entropy: Sequence[_Word]) -> list[_Word]:
    """The eight words of ``np.random.SeedSequence(entropy).generate_state(8)``."""

    def salts(salt: int, factor: int) -> Iterator[tuple[np.uint32, np.uint32]]:
        return itertools.pairwise(np.uint32(salt * pow(factor, n, 2**32) % 2**32) for n in itertools.count())

    def hashed(word: _Word, salt: tuple[np.uint32, np.uint32]) -> _Word:
        word = (word ^ salt[0]) * salt[1]
        return word ^ word >> 16

    def mixed(word: _Word, other: _Word) -> _Word:
        word = word * np.uint32(0xCA01F9DD) - other * np.uint32(0x4973F715)
        return word ^ word >> 16

    going_in, going_out = salts(0x43B0D7E5, 0x931E8875), salts(0x8B51F9DD, 0x58F38DED)
    pool = [hashed(entropy[i], next(going_in)) for i in range(4)]
    for source, target in itertools.permutations(range(4), 2):
        pool[target] = mixed(pool[target], hashed(pool[source], next(going_in)))
    for word in entropy[4:]:
        pool = [mixed(kept, hashed(word, next(going_in))) for kept in pool]
    return [hashed(word, next(going_out)) for word in pool * 2]


def _as_limbs(words: Sequence[_Word]) -> _Limbs:
    return [half for word in words for half in (word & _LOW, word >> 16)]


def _constant(number: int) -> _Limbs:
    return [np.uint32(number >> 16 * place & 0xFFFF) for place in range(8)]


def _multiply_add(a: _Limbs, b: _Limbs, c: _Limbs) -> _Limbs:
    """a·b + c modulo 2¹²⁸, by long multiplication. A product and two limbs add up to at most 2³² − 1."""
    total = list(c)
    for shift, factor in enumerate(b):
        if isinstance(factor, np.uint32) and not factor:
            continue
        carry: _Word = np.uint32(0)
        for place in range(shift, 8):
            column = a[place - shift] * factor + total[place] + carry
            total[place], carry = column & _LOW, column >> 16
    return total


def _geometric_sums(size: int) -> UInt32[np.ndarray, "8 draw"]:
    """1 + A + … + Aⁿ⁻¹ for each draw. Seeding takes one step and each draw another, so n starts at 2."""
    total, packed = 1, bytearray()
    for _ in range(size):
        total = (total * _PCG_MULTIPLIER + 1) % 2**128
        packed += total.to_bytes(16, "little")
    return np.frombuffer(packed, "<u2").reshape(size, 8).T.astype(np.uint32, order="C")


def checksum(
    values: Float[Either, " value"], originals: Sequence[Float[np.ndarray, " value"]] = ()
) -> UInt32[Either, ""]:
    """The CRC-32 of the values' bytes in float64.

    JAX's float32 has lost some of those. So a value that is the rounded form of its place in one of the ``originals``
    is taken to be that original.
    """
    if isinstance(values, np.ndarray):
        return np.asarray(zlib.crc32(np.asarray(values, "<f8").tobytes()), np.uint32)
    values = lax.stop_gradient(values)
    if values.dtype == np.float64:
        return _crc_of_words(lax.bitcast_convert_type(values, np.uint32).ravel())
    words = _float64_words(values)
    for original in originals:
        exact = np.ascontiguousarray(original, "<f8").view("<u4").reshape(-1, 2)
        words = jnp.where((values == original.astype(np.float32))[:, None], exact, words)
    return _crc_of_words(words.ravel())


def _float64_words(values: Float[Array, " value"]) -> UInt32[Array, "value 2"]:
    """The low and the high word of each finite float32 as a float64. Subnormal numbers are 0, as they are to XLA."""
    bits = lax.bitcast_convert_type(values, np.uint32)
    sign, magnitude = bits >> 31 << 31, bits << 1 >> 1
    # The exponent is three bits wider, and its bias greater.
    words = jnp.stack([magnitude << 29, (magnitude >> 3) + ((1023 - 127) << 20)], axis=1)
    return jnp.where(magnitude[:, None] >> 23 == 0, 0, words) | jnp.stack([jnp.zeros_like(sign), sign], axis=1)


@jax.jit
def _crc_of_words(words: UInt32[Array, " word"]) -> UInt32[Array, ""]:
    # A CRC is that of as many zeros, changed by each set bit in a way that depends only on its distance from the end.
    # Each word is carried to the end of its block, and then each block to the end of all, so both tables are small.
    blocks = jnp.pad(words, (-len(words) % _BLOCK, 0)).reshape(-1, _BLOCK)
    of_blocks = _combine(blocks, _carry_table(4, _BLOCK + 1)[:-1])
    whole = _combine(of_blocks[None], _carry_table(4 * _BLOCK, len(blocks)))[0]
    return whole ^ np.uint32(zlib.crc32(bytes(4 * len(words))))


def _combine(words: UInt32[Array, "row word"], table: UInt32[np.ndarray, "word 32"]) -> UInt32[Array, " row"]:
    """For each row, the exclusive or of the table's entries for its set bits."""
    bits = words[:, :, None] >> np.arange(32, dtype=np.uint32)[None, None] & 1
    return lax.reduce(bits * table[None], np.uint32(0), lax.bitwise_xor, (1, 2))


def _carry_table(stride: int, count: int) -> UInt32[np.ndarray, "place 32"]:
    """What each bit of the CRC's register becomes after ``count - 1``, …, 1 and 0 runs of ``stride`` zero bytes."""
    zeros, rows = bytes(stride), [[1 << bit for bit in range(32)]]
    offset = zlib.crc32(zeros)
    while len(rows) < count:
        rows.append([zlib.crc32(zeros, register) ^ offset for register in rows[-1]])
    return np.array(rows[::-1], np.uint32)
