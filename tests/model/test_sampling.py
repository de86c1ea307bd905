import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxvpc
from jaxvpc._numerics import elementary
from jaxvpc._numerics.random import fold_in, standard_normal

from ..helpers import KEY, bolus_model

N = 200_000


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_are_folded_as_jax_folds_them(impl):
    key, indices = jax.random.key(5, impl=impl), [0, 1, 999_999_999]
    expected = [jax.random.key_data(jax.random.fold_in(key, i)) for i in indices]
    keys = fold_in(key, jnp.array(indices, jnp.uint32))
    np.testing.assert_array_equal(jax.random.key_data(keys), expected)
    np.testing.assert_allclose(jax.vmap(lambda k: standard_normal(k, (3,)))(keys)[2], standard_normal(keys[2], (3,)))


def test_draws_are_normal_and_independent(precision):
    z = np.asarray(standard_normal(KEY, (10 * N + 1,)), float)
    assert stats.kstest(z, "norm").pvalue > 0.001
    assert stats.binomtest(int((np.abs(z) > 4).sum()), len(z), 2 * stats.norm.sf(4)).pvalue > 0.001
    for shift in (1, (len(z) + 1) // 2):  # neighbours, and the two halves of a Box-Muller pair
        table, *_ = np.histogram2d(stats.norm.cdf(z[:-shift]), stats.norm.cdf(z[shift:]), 20)
        assert stats.chi2_contingency(table).pvalue > 0.001


def test_both_precisions_give_the_same_draws():
    with jax.enable_x64(False):
        single = np.asarray(standard_normal(KEY, (1000,)))
    np.testing.assert_allclose(single, standard_normal(KEY, (1000,)), atol=1e-5)


def test_exp_and_log_are_accurate():
    x = -np.r_[0, np.logspace(-18, np.log10(700), 5000)]
    assert (np.abs(elementary.exp2(jnp.array(x)) / np.exp2(x) - 1) < 1e-15).all()
    np.testing.assert_array_equal(elementary.exp2(jnp.array([0, -1100, -np.inf, np.nan])), [1, 0, 0, np.nan])
    np.testing.assert_allclose(elementary.log(jnp.exp(x)), np.log(np.asarray(jnp.exp(x))), rtol=2e-15)


FULL = [[0.09, 0.03, -0.02], [0.03, 0.04, 0], [-0.02, 0, 0.16]]
SINGULAR = [[0.09, 0.06, 0], [0.06, 0.04, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("effects", "omega"),
    [
        (jaxvpc.Normal(variance={"v": 0.09, "cl": 0.04, "ka": 0}), np.diag([0.09, 0.04, 0])),
        (jaxvpc.Normal(sd={"v": 0.3, "cl": 0.2, "ka": 0.4}), np.diag([0.09, 0.04, 0.16])),
        (jaxvpc.Normal(names=["v", "cl", "ka"], covariance=FULL), FULL),
        (jaxvpc.Normal(names=["v", "cl", "ka"], covariance=SINGULAR), SINGULAR),
        (
            [
                jaxvpc.Normal(names=["v", "cl"], covariance=[[0.09, 0.03], [0.03, 0.04]]),
                jaxvpc.Normal(sd={"ka": 0.4}),
            ],
            [[0.09, 0.03, 0], [0.03, 0.04, 0], [0, 0, 0.16]],
        ),
    ],
)
def test_effects_have_the_stated_moments(precision, effects, omega):
    eta = jax.jit(lambda e: e.sample(KEY, N))(bolus_model(effects=effects).effects)
    draws, omega = np.array([eta[name] for name in ("v", "cl", "ka")], float), np.array(omega)
    variance = np.diag(omega)
    assert (np.abs(draws.mean(axis=1)) <= 4 * np.sqrt(variance / N)).all()
    assert (np.abs(np.cov(draws) - omega) <= 4 * np.sqrt((np.outer(variance, variance) + omega**2) / N)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variance": {"cl": -0.1}}, "variance of 'cl' is -0.1"),
        ({"sd": {"cl": np.nan}}, "sd of 'cl' is nan"),
        ({"variance": {"cl": 1}, "sd": {"v": 1}}, "one of"),
        (
            {"names": ["a", "b"], "covariance": [[0.09, 0.5], [0.5, 0.04]]},
            "not positive semi-definite.*'a' and 'b'",
        ),
        ({"names": ["a", "b"], "covariance": [[0.09, 0], [0.01, 0.04]]}, "symmetric"),
        ({"names": ["a", "b"], "covariance": [[0.09], [0.01, 0.04]]}, "both triangles"),
        ({"names": ["a", "a"], "covariance": np.eye(2)}, "distinct name"),
        (
            {"names": [*"abc"], "covariance": 1.9 * np.eye(3) - 0.9},
            "not positive semi-definite.*'a', 'b', 'c'",
        ),
    ],
)
def test_a_bad_omega_is_refused_by_name(arguments, message):
    with pytest.raises(jaxvpc.ModelError, match=message):
        jaxvpc.Normal(**arguments)


def test_a_traced_omega_that_is_not_semidefinite_gives_nan():
    draw = jax.jit(lambda c: jaxvpc.Normal(names=["a", "b"], covariance=[[1, c], [c, 1]]).sample(KEY, 1)["b"])
    assert np.isfinite(draw(1.0))
    assert np.isnan(draw(1.01))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (jaxvpc.Additive(sd=3), stats.norm(10, 3)),
        (jaxvpc.Proportional(sd=0.2), stats.norm(10, 2)),
        (jaxvpc.Combined(additive=3, proportional=0.4), stats.norm(10, 5)),
        (jaxvpc.LogNormal(sd=0.3), stats.lognorm(0.3, scale=10)),
    ],
)
def test_residual_errors_match_their_distributions(error, expected):
    assert stats.kstest(error.sample(KEY, jnp.full(N, 10.0)), expected.cdf).pvalue > 0.001
    y = np.array([-1, 0, 4, 10, 25.0])
    np.testing.assert_allclose(error.log_density(y, 10.0), expected.logpdf(y), rtol=1e-12)
    np.testing.assert_allclose(error.cdf(y, 10.0), expected.cdf(y), rtol=1e-10)
