"""The JAX forms of NumPy's draws and zlib's checksum, bit for bit."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxvpc._numerics.streams import checksum, seeded_uniform


@pytest.mark.parametrize("words", [4, 7])
def test_the_draws_are_numpy_s(precision, words):
    seeds = np.random.default_rng(words).integers(2**32, size=(40, words), dtype=np.uint32)
    seeds[0], seeds[1] = 0, 2**32 - 1
    expected = np.stack([np.random.default_rng(seed.tolist()).random(300) for seed in seeds])
    np.testing.assert_array_equal(seeded_uniform(seeds, 300), expected)
    if precision == "float32":
        expected = np.floor(expected * 2**24) / 2**24
    np.testing.assert_array_equal(seeded_uniform(jnp.asarray(seeds), 300), expected)


@pytest.mark.parametrize("size", [1, 128, 700])
def test_the_checksum_is_zlib_s_of_the_float64_bytes(precision, size):
    rng = np.random.default_rng(size)
    values = (rng.normal(size=size) * 10.0 ** rng.integers(-30, 30, size)).astype(precision)
    values[1::50], values[2::50] = 0.0, -0.0
    expected = zlib.crc32(values.astype("<f8").tobytes())
    assert checksum(values) == expected
    assert int(jax.jit(checksum)(values)) == expected


def test_a_rounded_limit_is_summed_as_it_was_before_rounding(precision):
    values, limits = np.array([0.7, 1.5, 0.1, 2.25]), np.array([0.7, 0.7, 0.1, -np.inf])
    assert int(checksum(jnp.asarray(values), [limits])) == zlib.crc32(values.tobytes())
