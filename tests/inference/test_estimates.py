import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxvpc

from ..helpers import KEY, bolus_design, bolus_model, study_of


def oral(theta, eta, cov):
    return jaxvpc.OneCompartment(**{name: theta[name] * jnp.exp(eta[name]) for name in ("cl", "v", "ka")})


def test_phenobarbital_matches_nonmem(reference, precision):
    study, model = jaxvpc.datasets.phenobarbital(), jaxvpc.datasets.phenobarbital_model()
    expected = pd.read_csv(reference / "pheno" / "etas.csv")
    found = jaxvpc.estimate_effects(model, study)
    assert found.converged
    slack = 1 if precision == "float64" else 10
    np.testing.assert_allclose(found.to_frame()[["cl", "v"]], expected[["ETA1", "ETA2"]], atol=1e-5 * slack)
    triangle = found.covariance[:, [0, 1, 1], [0, 0, 1]]
    np.testing.assert_allclose(triangle, expected[["ETC1_1", "ETC2_1", "ETC2_2"]], rtol=1e-4 * slack)
    shrinkages = [*found.shrinkage.eta.values(), *found.variance_shrinkage.values(), found.shrinkage.epsilon]
    stated = json.loads((reference / "pheno" / "estimates.json").read_text())
    stated = np.hstack([stated[f"{name}_shrinkage_sd_percent"] for name in ("eta", "ebv", "eps")])
    np.testing.assert_allclose(100 * np.array(shrinkages), stated, atol=1e-3 * slack)

    records = jaxvpc.compare_predictions(model, study).to_frame()
    table = pd.read_csv(reference / "pheno" / "predictions.csv").query("EVID == 0")
    np.testing.assert_allclose(records["IWRES"], table["IWRES"], atol=1e-3)
    np.testing.assert_allclose(records["CWRES"], table["CWRES"], atol=2e-4)


def test_theophylline_matches_nlmixr2(reference):
    folder = reference / "datasets"
    model = jaxvpc.Model(
        oral,
        theta=dict(zip(["ka", "cl", "v"], np.exp([0.463874, 1.012203, 3.459738]), strict=True)),
        effects=jaxvpc.Normal(variance={"ka": 0.402374, "cl": 0.0690819, "v": 0.0191524}),
        error=jaxvpc.Additive(sd=0.694478),
    )
    found = jaxvpc.estimate_effects(model, jaxvpc.read_study(folder / "theophylline_sd.csv")).to_frame()
    expected = pd.read_csv(folder / "theophylline_sd_fit_etas.csv")
    np.testing.assert_allclose(found[["ka", "cl", "v"]], expected[["ETA_KA", "ETA_CL", "ETA_V"]], atol=1e-5)


def test_a_model_that_is_linear_in_logs_has_the_textbook_answer():
    """log y = log(AMT/V) − η + ε, and CL is fully correlated with V."""
    study = study_of("ID,TIME,AMT,DV a,0,30,. a,0,0,2 a,0,0,3 b,0,30,. c,0,30,. c,0,0,0.5")
    effects = jaxvpc.Normal(names=["cl", "v"], covariance=[[0.09, 0.06], [0.06, 0.04]])
    model = bolus_model(effects=effects, error=jaxvpc.LogNormal(sd=0.1))
    found = jaxvpc.estimate_effects(model, study)
    variance = 1 / (1 / 0.04 + np.array([2, 0, 1]) / 0.01)
    np.testing.assert_allclose(found.eta["v"], -variance * np.log([6, 1, 0.5]) / 0.01, atol=1e-7)
    np.testing.assert_allclose(found.eta["cl"], 1.5 * found.eta["v"])
    np.testing.assert_allclose(found.covariance[:, 1, 1], variance)
    assert found.converged
    assert found.eta["v"][1] == 0

    cwres = jaxvpc.compare_predictions(model, study, eta=found).records["CWRES"]
    values, vectors = np.linalg.eigh(0.04 + 0.01 * np.eye(2))
    np.testing.assert_allclose(cwres, [*vectors / values**0.5 @ vectors.T @ np.log([2, 3]), np.log(0.5) / 0.05**0.5])
    assert len(found.plot().axes) == 2


CENSORED = study_of("ID,TIME,AMT,DV 1,0,100,. 1,1,0,>3 1,6,0,0.9 1,12,0,<0.5 2,0,100,. 2,20,0,<0.5")
WIDE = bolus_model(effects=jaxvpc.Normal(sd={"cl": 0.6, "v": 0.5}), error=jaxvpc.Proportional(sd=0.3))


def log_posterior(subject, cl, v):
    def y(t):
        f = 100 / (30 * np.exp(v)) * np.exp(-4 / 30 * np.exp(cl - v) * t) + 1e-100
        return stats.norm(f, 0.3 * f)

    data = y(20).logcdf(0.5) if subject else y(1).logsf(3) + y(6).logpdf(0.9) + y(12).logcdf(0.5)
    return data + stats.norm.logpdf(cl, 0, 0.6) + stats.norm.logpdf(v, 0, 0.5)


def test_censored_records_enter_by_their_probability():
    found = jaxvpc.estimate_effects(WIDE, CENSORED)
    for subject in (0, 1):
        best = optimize.minimize(lambda x, s=subject: -log_posterior(s, *x), [0, 0], method="Nelder-Mead", tol=1e-10)
        np.testing.assert_allclose([found.eta[name][subject] for name in ("cl", "v")], best.x, atol=1e-6)


def test_draws_follow_the_exact_posterior():
    draws = jaxvpc.estimate_effects(WIDE, CENSORED).draws(KEY, count=8000)
    axis = np.linspace(-3, 3, 601)
    for subject in (0, 1):
        density = np.exp(log_posterior(subject, *np.meshgrid(axis, axis, indexing="ij")))
        for name, other in (("cl", 1), ("v", 0)):
            cumulative = density.sum(axis=other).cumsum() / density.sum()
            uniform = np.interp(draws[name][:, subject], axis + 0.005, cumulative)
            assert stats.kstest(uniform, "uniform").pvalue > 0.001


def test_the_highest_mode_is_found_at_high_variability(precision):
    """No subject's mode may be lower than the posterior at the effects that made its data."""
    times, sd = np.array([0.25, 1, 3, 6]), {"cl": 0.8, "v": 0.7, "ka": 1.0}
    model = jaxvpc.Model(
        oral, theta={"cl": 4, "v": 30, "ka": 1.2}, effects=jaxvpc.Normal(sd=sd), error=jaxvpc.Proportional(sd=0.15)
    )
    rng = np.random.default_rng(0)
    true = {name: rng.normal(0, value, 1000) for name, value in sd.items()}
    study = jaxvpc.read_study(bolus_design(1000, times))
    y = np.asarray(jaxvpc.predict(model, study, true), float) * rng.normal(1, 0.15, 4000)
    found = jaxvpc.estimate_effects(model, study.with_observations(y))

    def height(eta):
        f = np.asarray(jaxvpc.predict(model, study, eta), float)
        data = stats.norm.logpdf(y, f, 0.15 * f).reshape(-1, 4).sum(axis=1)
        return data + sum(stats.norm.logpdf(eta[name], 0, value) for name, value in sd.items())

    assert (height(found.eta) >= height(true)).all()
    assert found.converged


def test_trouble_is_reported_for_its_own_subject():
    def individual(theta, eta, cov):
        return jaxvpc.OneCompartment(cl=1, v=cov["V"] * jnp.exp(eta["v"]))

    model = jaxvpc.Model(individual, effects=jaxvpc.Normal(sd={"v": 0.3}), error=jaxvpc.Proportional(sd=0.1))
    rows = [
        f"{i},0,0,{before},{v} {i},0,10,.,{v} {i},1,0,1.2,{v}" for i, before, v in [(1, 0, 9), (2, 5, 9), (3, 0, -9)]
    ]
    found = jaxvpc.estimate_effects(model, study_of("ID,TIME,AMT,DV,V " + " ".join(rows)))
    assert found.status.tolist() == ["converged", "impossible records ignored", "no finite prediction"]
    np.testing.assert_allclose(found.eta["v"], [found.eta["v"][0]] * 2 + [np.nan])
    assert "no finite prediction: ID 3" in repr(found)


def test_a_design_cannot_be_estimated():
    with pytest.raises(jaxvpc.StudyError, match="has no DV"):
        jaxvpc.estimate_effects(bolus_model(), jaxvpc.read_study(bolus_design()))
