import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxvpc.engine.lanes import fill_lanes
from jaxvpc.grouping.binning import Groups, bin_observations
from jaxvpc.grouping.kmeans import optimal_cuts


def binned(x, bins):
    x = np.array(x, float)
    return bin_observations(
        None, x, Groups(pd.DataFrame(index=[0]), np.zeros(len(x), int)), np.ones(len(x), bool), bins
    )


@pytest.mark.parametrize(
    ("x", "bins", "index"),
    [
        ([0, 0, 0, 0, 1, 2], 4, [0, 0, 0, 0, 1, 2]),
        ([5, 1, 3, 1], 8, [2, 0, 1, 0]),
        ([4, 4], "auto", [0, 0]),
        ([1, 2, 2, 1, 8, 8], "auto", [0, 1, 1, 0, 2, 2]),
        ([0, 1, 2, 3], [0, 1, 3], [0, 1, 1, 1]),  # [a, b), and the last is closed
        ([0, 1, 3, 9], [1, 2, 3], [0, 1, 2, 2]),  # outer bins
        ([0, 9], [0, 1, 2, 10], [0, 1]),  # no empty bins
        ([0, 5, 9], [-np.inf, 5, np.inf], [0, 1, 1]),
    ],
)
def test_every_value_lands_in_a_bin(x, bins, index):
    assert binned(x, bins).index.tolist() == index


def test_automatic_bins_find_the_nominal_times():
    nominal = np.tile([0.5, 1, 2, 4, 8, 12, 24, 168], 100)
    x = nominal + np.random.default_rng(0).uniform(-0.05, 0.05, len(nominal))
    np.testing.assert_array_equal(binned(x, "auto").index, np.tile(np.arange(8), 100))


def test_very_many_distinct_values():
    table = binned(np.random.default_rng(0).uniform(0, 1, 50_000), 5).table
    np.testing.assert_allclose(table["right"], [0.2, 0.4, 0.6, 0.8, 1], atol=0.02)


@given(st.lists(st.integers(0, 60), min_size=1, max_size=12), st.integers(1, 3))
def test_k_means_is_optimal(x, least):
    x = np.sort(np.array(x, float))
    values, counts = np.unique(x, return_counts=True)

    def cost(cuts):
        groups = np.split(x, np.searchsorted(x, values[list(cuts)]))
        return sum(len(g) * g.var() if len(g) >= least else np.inf for g in groups)

    solutions = optimal_cuts(values, counts, 4, least)
    for size in range(4):
        best = min(map(cost, itertools.combinations(range(1, len(values)), size)), default=np.inf)
        assert (cost(solutions[size]) if size < len(solutions) else np.inf) == pytest.approx(best)


@pytest.mark.parametrize("bins", ["jenk", 0, 10**9, 2.5, [3, 1], [], [1, np.nan]])
def test_bad_bins_are_refused(bins):
    with pytest.raises(ValueError, match="bins="):
        binned([1, 2, 3], bins)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60))
def test_lanes_hold_every_segment_with_little_padding(lengths):
    lane, offset = fill_lanes(np.array(lengths))
    taken = np.zeros((lane.max() + 1, max(lengths)), int)
    for row, start, length in zip(lane, offset, lengths, strict=True):
        taken[row, start : start + length] += 1
    assert taken.max() == 1
    assert taken.sum() == sum(lengths)
    assert (taken.mean(axis=1) <= 0.5).sum() <= 1
