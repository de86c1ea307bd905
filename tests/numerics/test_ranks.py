"""Against the definitions, written out pair by pair."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxvpc._numerics.ranks import row_ranks
from jaxvpc.summaries.envelope import envelope


def by_definition(curves, alpha):
    ranks = np.minimum((curves[None] <= curves[:, None]).sum(axis=1), (curves[None] >= curves[:, None]).sum(axis=1))
    keys = [tuple(np.minimum(np.sort(row), len(curves) / 2)) for row in ranks]
    extreme = np.array([np.mean([other <= key for other in keys]) for key in keys])
    z = np.nan_to_num(
        np.abs(curves - curves.mean(axis=0)) / np.where(np.ptp(curves, axis=0), curves.std(axis=0), np.inf)
    ).max(axis=1)
    u = np.minimum(extreme, 4 * (z[None] >= z[:, None]).mean(axis=1))
    q = (u[None] <= u[:, None]).mean(axis=1)
    p = [min(q[cell <= cell[0]].max(), q[cell >= cell[0]].max()) for cell in curves.T]
    return curves[q > alpha].min(axis=0), curves[q > alpha].max(axis=0), p


@given(st.integers(0, 10**6), st.integers(2, 40), st.integers(1, 6), st.integers(0, 3))
def test_the_envelope_follows_its_definition(seed, size, cells, digits):
    curves = np.asfortranarray(np.random.default_rng(seed).normal(size=(size, cells)).round(digits))
    found = envelope(curves, np.ones(cells, bool), 0.2)
    np.testing.assert_allclose(found[:3], by_definition(curves, 0.2))
    np.testing.assert_array_equal((curves[0] < found.lower) | (curves[0] > found.upper), found.p_values <= 0.2)


@given(st.integers(0, 10**6))
def test_at_most_alpha_of_the_curves_would_be_rejected_whatever_they_hold(seed):
    rng = np.random.default_rng(seed)
    curves = rng.normal(size=(20, 4)).round(1)
    curves = np.select([curves < -1, curves > 1.5], [-np.inf, np.nan], curves)
    p = [envelope(np.roll(curves, shift, axis=0), np.ones(4, bool), 0.1).p_value for shift in range(20)]
    assert (np.array(p) <= 0.1).sum() <= 2


def test_a_gross_error_in_one_of_many_cells_is_found():
    curves = np.random.default_rng(0).normal(size=(200, 150))
    curves[0, 7] = 30
    assert np.flatnonzero(envelope(curves, np.ones(150, bool), 0.05).p_values <= 0.05).tolist() == [7]


def test_row_ranks_favour_no_column_among_ties():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(50, 300))
    np.testing.assert_array_equal(row_ranks(values, rng.integers(300, size=50)), values.argsort().argsort())
    for size in (5, 8):
        first = row_ranks(np.ones((40_000, size)), rng.integers(size, size=40_000))[:, 0]
        np.testing.assert_allclose(np.bincount(first) / 40_000, 1 / size, atol=0.01)
