"""Ranks, quantiles and the band on NumPy arrays and under ``jit``, against definitions written out pair by pair."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxvpc._numerics.counting import as_share
from jaxvpc._numerics.either import namespace
from jaxvpc._numerics.quantiles import column_quantiles, quantile_errors, sort_within, sorted_quantiles
from jaxvpc._numerics.ranks import extreme_rank_length, extremeness, global_p_value, row_ranks
from jaxvpc.summaries.envelope import envelope

SEEDS = st.integers(0, 10**6)
SMOOTH = np.array([True, True, True, False, True])
PROBABILITIES = np.array([0.0, 0.05, 0.5, 0.9])
FORMS = pytest.mark.parametrize("form", ["numpy", "float64", "float32"])
compiled = functools.cache(jax.jit)


def run(form, function, *arrays):
    if form == "numpy":
        return function(*arrays)
    with jax.enable_x64(form == "float64"):
        found = compiled(function)(*arrays)
    return jax.tree.map(np.asarray, found)


def assert_same(found, expected):
    """Equal to the last bit, once the exact answer is rounded to the precision of the result."""
    assert_array_equal(found, np.asarray(expected, float).astype(found.dtype))


def awkward(seed, shape):
    """Values that float32 holds exactly, with ties, both zeros, infinities and NaN, each to a degree of its own."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape).round(rng.choice([0, 1, 6])).astype(np.float32).astype(float)
    for special in (np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0):
        values[rng.random(shape) < rng.choice([0, 0, 0.2], shape[1])] = special
    if rng.random() < 0.3:
        values[:, 1] = rng.choice([np.nan, np.inf, np.float32(0.1)])
    return values


def shares_by_pairs(values, alternative="two-sided"):
    def share(value, column):
        less, greater, known = (column <= value).sum(), (column >= value).sum(), (~np.isnan(column)).sum()
        count = {"less": less, "greater": greater, "two-sided": min(2 * less, 2 * greater, known)}[alternative]
        return None if np.isnan(value) else Fraction(int(count), int(known))

    return [[share(value, column) for value, column in zip(row, values.T, strict=True)] for row in values]


def as_extreme_by_pairs(values):
    keys = [sorted(share or 1 for share in row) for row in shares_by_pairs(values)]
    return np.array([sum(other <= key for other in keys) for key in keys])


def ranks(values):
    shares = {side: extremeness(values, side) for side in ("two-sided", "less", "greater")}
    both = shares["two-sided"]
    return shares, extreme_rank_length(both), global_p_value(both)


@FORMS
@given(seed=SEEDS, size=st.sampled_from([2, 30]))
def test_p_values_are_the_exact_shares(form, seed, size):
    values = awkward(seed, (size, 3))
    shares, lengths, p = run(form, ranks, values)
    for side, found in shares.items():
        assert_same(found, shares_by_pairs(values, side))
    expected = as_extreme_by_pairs(values) / size
    assert_same(lengths, expected)
    assert_same(p, np.nan if np.isnan(values[0]).all() else expected[0])


@FORMS
def test_a_share_is_correctly_rounded(form):
    total = np.r_[1:400, 999:1002, 10_001, 1_000_001][None]
    count = np.random.default_rng(0).integers(1, total + 1, (500, total.size))
    assert_same(run(form, as_share, count, total), count / total)
    assert_same(run(form, lambda x: as_share(x, 300), np.arange(301)), np.r_[np.nan, 1:301] / 300)


def band(curves):
    found = envelope(curves, SMOOTH, 1 - 0.9)
    return found, found.p_value


@FORMS
@given(seed=SEEDS)
def test_the_band_follows_its_definition(form, seed):
    curves = awkward(seed, (30, 5))
    known = np.ma.masked_invalid(curves[:, SMOOTH])
    z = (abs(known - known.mean(axis=0)) / np.ma.masked_less(known.std(axis=0), 1e-9)).filled(0).max(axis=1)
    either = np.minimum(as_extreme_by_pairs(curves), 4 * (z >= z[:, None]).sum(axis=1))
    depth = (either <= either[:, None]).sum(axis=1)
    p = [np.nan if np.isnan(x[0]) else min(depth[x <= x[0]].max(), depth[x >= x[0]].max()) / 30 for x in curves.T]

    found, p_value = run(form, band, curves)
    assert_same(found.lower, np.fmin.reduce(curves[depth > 3]))
    assert_same(found.upper, np.fmax.reduce(curves[depth > 3]))
    assert_same(found.p_values, p)
    assert_same(p_value, np.fmin.reduce(p))
    assert_same(found.pointwise, shares_by_pairs(curves)[0])


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_float32_finds_a_gross_error_at_any_scale(scale):
    curves = np.random.default_rng(0).normal(size=(30, 5))
    curves[:, 1:] = np.sort(curves[:, 1:], axis=0)[np.roll(np.arange(30), 15)]
    curves[0, 0] = 50
    curves = (curves * scale).astype(np.float32).astype(float)
    assert_same(run("float32", band, curves)[0].p_values, band(curves)[0].p_values)


@FORMS
@given(seed=SEEDS, size=st.sampled_from([2, 9]))
def test_row_ranks_break_ties_by_turns(form, seed, size):
    values = awkward(seed, (6, size))
    start = np.random.default_rng(seed).integers(size, size=6)
    for found, row, first in zip(run(form, row_ranks, values, start), values, start, strict=True):
        row = np.where(np.isnan(row), np.inf, row)
        sign = np.copysign(1, row)
        keys = list(zip(row, sign, sign * ((np.arange(size) + first) % size), strict=True))
        assert found.tolist() == [sum(other < key for other in keys) for key in keys]


def test_row_ranks_tell_neighbours_apart_in_float32_and_tie_them_in_float64():
    steps, start = np.arange(8)[None, ::-1], np.array([3])
    single = np.float32(1) + steps.astype(np.float32) * np.finfo(np.float32).eps
    for form in ("numpy", "float32"):
        assert_array_equal(run(form, row_ranks, single, start), steps)
    for form in ("numpy", "float64"):
        assert_array_equal(run(form, row_ranks, 1 + steps * np.finfo(float).eps, start), [[3, 4, 5, 6, 7, 0, 1, 2]])


def quantiles(values):
    found = {method: column_quantiles(values, PROBABILITIES, method) for method in ("linear", "inverted_cdf")}
    return found, quantile_errors(values, np.array([[0.1], [0.7]]))


@FORMS
@given(seed=SEEDS, size=st.sampled_from([1, 20]))
def test_quantiles_leave_out_nan(form, seed, size):
    values = awkward(seed, (size, 4))
    found, errors = run(form, quantiles, values)
    for cell, column in enumerate(values.T):
        known = np.sort(column[~np.isnan(column)])
        if not known.size:
            assert np.isnan([*found["linear"][:, cell], *errors[:, cell]]).all()
        elif np.isfinite(known).all():
            for method, each in found.items():
                assert_allclose(each[:, cell], np.quantile(known, PROBABILITIES, method=method), atol=1e-5)
    assert_allclose(found["linear"], quantiles(values)[0]["linear"], atol=1e-5)
    assert_allclose(errors, quantiles(values)[1], atol=1e-5)


@FORMS
def test_the_error_of_a_uniform_quantile_is_the_binomial_one(form):
    errors = run(form, quantiles, np.linspace(0, 1, 401)[:, None])[1]
    assert_allclose(errors[:, 0], np.sqrt(np.array([0.1 * 0.9, 0.7 * 0.3]) / 401), rtol=0.005)


def test_the_counts_in_bins_may_be_traced(precision):
    y, bounds = np.array([[3, np.inf, 1, 7, 5, 6]]), np.array([0, 3, 6])
    medians = jax.jit(lambda y, n: sorted_quantiles(sort_within(y, bounds), bounds[:-1], n, np.array([0.5])))
    assert_array_equal(medians(y, np.array([[2, 3]], np.int32))[0, :, 0], [2, 6])


def everything(values):
    shares = extremeness(values, "two-sided")
    start = namespace(values).arange(len(values)) % values.shape[1]
    smooth = np.ones(values.shape[1], bool)
    return global_p_value(shares), envelope(values, smooth, 0.1).p_value, row_ranks(values, start), quantiles(values)


def test_all_of_it_runs_in_a_scan_of_batches():
    values = np.random.default_rng(0).normal(size=(2, 3, 12, 4)).astype(np.float32)
    found = jax.lax.map(jax.vmap(everything), jnp.asarray(values))
    for index in np.ndindex(2, 3):
        for each, expected in zip(*map(jax.tree.leaves, (found, everything(values[index]))), strict=True):
            assert_allclose(np.asarray(each)[index], expected, rtol=1e-12)


def test_the_program_lowers_for_accelerators_and_does_not_grow_with_the_cells(precision):
    def program(cells):
        values = jax.ShapeDtypeStruct((1001, cells), precision)
        return jax.export.export(jax.jit(everything), platforms=["cuda", "tpu"])(values).mlir_module()

    few, many = program(7), program(700)
    assert few.count("stablehlo.") == many.count("stablehlo.")
    assert "1001x1001" not in many


def test_z_scores_that_are_equal_but_for_rounding_are_tied_in_both_forms(precision):
    # Each of these cells is 1 in one data set alone, so each of those data sets is as extreme as the others.
    for seed in range(5):
        curves = np.zeros((200, 12))
        curves[np.r_[0, np.random.default_rng(seed).choice(np.arange(1, 200), 11, replace=False)], np.arange(12)] = 1
        for values in (curves, jnp.asarray(curves)):
            assert envelope(values, np.ones(12, bool), 0.05).p_value == pytest.approx(12 / 200)
