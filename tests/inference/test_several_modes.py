import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxvpc
from jaxvpc.inference.likelihood import importance_sample

from ..helpers import KEY, bolus_design, study_of
from .test_estimates import oral

TIMES = np.array([0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24, 36])
SD = {"cl": 0.5, "v": 0.7, "ka": 0.9}
ORAL = jaxvpc.Model(
    oral, theta={"cl": 4.5, "v": 30, "ka": 0.8}, effects=jaxvpc.Normal(sd=SD), error=jaxvpc.LogNormal(sd=0.1)
)


def bateman(cl, k, ka):
    return 100 * ka * k / cl / (ka - k) * (np.exp(-k * TIMES) - np.exp(-ka * TIMES))


def quadrature(y):
    """log p(y) and P(ka < k), on a grid of log k and log ka. Given those, the rest is normal in η of CL."""
    axis = np.linspace(-4, 3, 500)
    k, ka = np.meshgrid(axis, axis + 0.007)
    residual = np.log(y) - np.log(bateman(4.5, np.exp(k)[..., None], np.exp(ka)[..., None]))
    # The residuals are −η_cl + ε, and log(k/0.15) is η_cl − η_v.
    loading = np.r_[-np.ones(len(y)), 1]
    covariance = SD["cl"] ** 2 * np.outer(loading, loading) + np.diag([0.01] * len(y) + [SD["v"] ** 2])
    height = stats.multivariate_normal(cov=covariance).logpdf(np.dstack([residual, k - np.log(0.15)]))
    height += stats.norm.logpdf(ka, np.log(0.8), SD["ka"]) - np.log(y).sum()
    total = special.logsumexp(height)
    return total + 2 * np.log(axis[1] - axis[0]), np.exp(special.logsumexp(height[ka < k]) - total)


@pytest.fixture(scope="module")
def flip_flop():
    rng = np.random.default_rng(1)
    cl, v, ka = (np.exp(rng.normal(0, sd, (12, 1))) for sd in SD.values())
    y = bateman(4.5 * cl, 0.15 * cl / v, 0.8 * ka) * rng.lognormal(0, 0.1, (12, len(TIMES)))
    study = jaxvpc.read_study(bolus_design(12, TIMES)).with_observations(y.ravel())
    return study, *np.transpose([quadrature(row) for row in y])


def test_draws_share_themselves_between_flip_flop_modes_as_quadrature_does(flip_flop, precision):
    study, _, expected = flip_flop
    assert (expected > 0.05).sum() >= 3
    eta = jaxvpc.estimate_effects(ORAL, study).draws(KEY, count=600)
    swapped = (0.8 * np.exp(eta["ka"]) < 0.15 * np.exp(eta["cl"] - eta["v"])).mean(axis=0)
    assert (np.abs(swapped - expected) < 4 * np.sqrt(expected * (1 - expected) / 600) + 0.002).all()
    assert (eta.mixing["r_hat"] < 1.1).all()
    assert (eta.mixing["effective_size"] > 10).all()
    assert (eta.mixing["mode_changes"][(expected > 0.05) & (eta.mixing["modes"] > 1)] > 2).all()


def test_importance_sampling_adds_up_the_modes_and_knows_its_error(flip_flop):
    study, expected, _ = flip_flop
    results = [importance_sample(ORAL, study, key=key, samples=2000) for key in jax.random.split(KEY, 20)]
    values = np.array([result.log_likelihood for result in results])
    np.testing.assert_allclose(values.mean(axis=0), expected, atol=0.025)
    stated = np.mean([result.standard_error for result in results], axis=0)
    assert (values.std(axis=0, ddof=1) / stated).mean() == pytest.approx(1, abs=0.3)
    assert (results[0].effective_size > 200).all()


def squares(theta, eta, cov):
    return jaxvpc.Algebraic(jnp.where(cov["TIME"] == 0, eta["a"] - theta["shift"], eta["b"] - 0.2) ** 2)


def test_four_modes_and_the_derivative_across_them():
    def model(shift):
        effects = jaxvpc.Normal(sd={"a": 1, "b": 1})
        return jaxvpc.Model(squares, theta={"shift": shift}, effects=effects, error=jaxvpc.Additive(sd=0.02))

    def exact(shift, y):
        eta = np.linspace(-4, 4, 80_001)
        density = stats.norm.pdf(y, (eta - shift) ** 2, 0.02) * stats.norm.pdf(eta)
        return np.log(density.sum() * 1e-4), density[eta > shift].sum() / density.sum()

    study = study_of("ID,TIME,DV 1,0,1 1,1,2")
    value, slope = jax.value_and_grad(
        lambda shift: jaxvpc.marginal_log_likelihood(model(shift), study, method="importance", key=KEY, samples=9999)[0]
    )(0.5)
    assert value == pytest.approx(exact(0.5, 1)[0] + exact(0.2, 2)[0], abs=0.015)
    assert slope == pytest.approx((exact(0.501, 1)[0] - exact(0.499, 1)[0]) / 0.002, abs=0.02)

    estimates = jaxvpc.estimate_effects(model(0.5), study)
    eta = estimates.draws(KEY, count=3000)
    shares = [(eta["a"] > 0.5).mean(), (eta["b"] > 0.2).mean()]
    assert shares == pytest.approx([exact(0.5, 1)[1], exact(0.2, 2)[1]], abs=0.03)
    assert eta.mixing["modes"].tolist() == [4]
    assert estimates.draw(KEY)["a"] == pytest.approx(eta["a"][0])
    np.testing.assert_array_equal(jax.vmap(lambda one: one["a"])(eta), eta["a"])


def test_chains_run_longer_on_a_ridge_and_are_refused_where_that_is_not_enough(monkeypatch):
    """The data fix a² + b², so the posterior is a thin ring, weighted by the prior."""
    model = jaxvpc.Model(
        lambda theta, eta, cov: jaxvpc.Algebraic(eta["a"] ** 2 + eta["b"] ** 2),
        effects=jaxvpc.Normal(sd={"a": 1, "b": 0.6}),
        error=lambda theta, eta, cov: jaxvpc.Additive(sd=cov["SD"]),
    )

    def draws(sd):
        study = jaxvpc.read_study(pd.DataFrame({"ID": [1, 2], "TIME": 0, "DV": 2, "SD": [1, sd]}))
        return jaxvpc.estimate_effects(model, study).draws(KEY, count=500)

    eta = draws(0.01)
    assert eta.mixing["steps"][0] == 300 < eta.mixing["steps"][1]
    a, b, angle = eta["a"][:, 1], eta["b"][:, 1], np.linspace(-np.pi, np.pi, 4001)
    cumulative = np.exp(-(np.cos(angle) ** 2) - (np.sin(angle) / 0.6) ** 2).cumsum()
    assert stats.kstest(np.interp(np.arctan2(b, a), angle, cumulative / cumulative[-1]), "uniform").pvalue > 0.001
    assert stats.kstest((a**2 + b**2 - 2) / 0.01, "norm").pvalue > 0.001
    monkeypatch.setattr("jaxvpc.inference.mixing._THOROUGH_STEPS", (600,))
    with pytest.raises(jaxvpc.SimulationError, match="ID 2 have not mixed"):
        draws(1e-7)


def test_importance_sampling_finds_the_shelf_beside_a_lags_narrow_peak(precision):
    """The first sample may be noise before the lag ends, or the very start of absorption."""
    times, y = np.array([1, 1.5, 2, 3, 4, 8]), np.array([0.1, 1.9, 2.6, 2.7, 2.5, 1.7])

    def individual(theta, eta, cov):
        dosing = {1: jaxvpc.Dosing(lag=0.8 * jnp.exp(eta["lag"]))}
        return jaxvpc.OneCompartment(3.0, 30.0, ka=1.5 * jnp.exp(eta["ka"]), dosing=dosing)

    effects, error = jaxvpc.Normal(sd={"ka": 0.7, "lag": 0.6}), jaxvpc.Combined(additive=0.05, proportional=0.1)
    model = jaxvpc.Model(individual, effects=effects, error=error)
    a, b = np.meshgrid(np.linspace(-2, 4, 301), np.linspace(-1, 1, 2001))
    ka, since = 1.5 * np.exp(a)[..., None], np.maximum(times - 0.8 * np.exp(b)[..., None], 0)
    f = 100 / 30 * ka / (ka - 0.1) * (np.exp(-0.1 * since) - np.exp(-ka * since))
    height = stats.norm.logpdf(y, f, np.hypot(0.05, 0.1 * f)).sum(axis=-1)
    exact = special.logsumexp(height + stats.norm.logpdf(a, 0, 0.7) + stats.norm.logpdf(b, 0, 0.6)) + np.log(2e-5)

    study = jaxvpc.read_study(bolus_design(30, times)).with_observations(np.tile(y, 30))
    result = importance_sample(model, study, key=KEY)
    np.testing.assert_allclose(result.log_likelihood, exact, atol=0.15)
    assert np.std(result.log_likelihood) / np.mean(result.standard_error) == pytest.approx(1, abs=0.4)


def test_samples_without_a_prediction_leave_the_gradient_finite():
    """The root fails 2.5 SDs below zero, where there is next to no posterior mass."""

    def sampled(shift):
        model = jaxvpc.Model(
            lambda theta, eta, cov: jaxvpc.Algebraic(jnp.sqrt(theta + eta["a"])),
            theta=shift,
            effects=jaxvpc.Normal(sd={"a": 0.4}),
            error=jaxvpc.Additive(sd=0.1),
        )
        return importance_sample(model, study_of("ID,TIME,DV 1,0,0.6"), key=KEY).log_likelihood[0]

    square = np.linspace(0, 3, 30_001)
    density = stats.norm.pdf(0.6, np.sqrt(square), 0.1) * stats.norm.pdf(square, 1, 0.4)
    assert jax.grad(sampled)(1.0) == pytest.approx(np.average(square - 1, weights=density) / 0.16, rel=0.02)
