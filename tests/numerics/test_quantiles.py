import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxvpc._numerics.quantiles import column_quantiles, sort_within, sorted_quantiles
from jaxvpc.summaries.curves import BinLayout


@given(
    st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=25), min_size=1, max_size=4),
    st.lists(st.floats(0, 1), min_size=1, max_size=3),
    st.sampled_from(["linear", "weibull"]),
)
def test_binned_quantiles_are_numpy_s(groups, probabilities, method):
    bounds = np.cumsum([0, *map(len, groups)])
    y = sort_within(np.concatenate(groups)[None], bounds)
    found = sorted_quantiles(y, bounds[:-1], np.diff(bounds)[None], np.array(probabilities), method)
    np.testing.assert_allclose(found[0], [np.quantile(g, probabilities, method=method) for g in groups], atol=1e-7)


def test_missing_replicates_are_left_out_of_a_band():
    values = np.array([[1, np.nan], [np.nan, np.nan], [3, np.nan]])
    np.testing.assert_array_equal(column_quantiles(values, np.array([0.5])), [[2, np.nan]])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_curves_lower_for_accelerators(precision, platform):
    layout = BinLayout(np.arange(6), np.array([0, 2, 6]), np.array([0.05, 0.5]), "linear", None)
    kernel = jax.jit(lambda y: layout.curves(y, jnp.sign(y).astype(int)))
    assert "stablehlo.sort" in jax.export.export(kernel, platforms=[platform])(jnp.ones((3, 6))).mlir_module()
