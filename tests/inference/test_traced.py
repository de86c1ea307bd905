"""Modes and draws under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc import PosteriorStatus

from ..engine.test_accelerators import lowered_for_accelerators
from ..helpers import KEY, study_of

# The second subject has no observations.
LEVELS = study_of("ID,TIME,DV,MDV a,0,2,0 a,1,3,0 b,0,.,1 c,0,0.5,0")
COUNTS = np.array([2, 0, 1])


def level(theta, eta, cov):
    return jaxvpc.Algebraic(theta + eta["a"])


def level_model(mean=1.0, omega=0.25, sd=0.5):
    return jaxvpc.Model(level, theta=mean, effects=jaxvpc.Normal(variance={"a": omega}), error=jaxvpc.Additive(sd=sd))


def textbook(y, mean=1.0, omega=0.25, sd=0.5):
    """The posterior's mean and variance, and IPRED, where a normal level is observed with normal error."""
    variance = 1 / (1 / omega + COUNTS.astype(float) / sd**2)
    eta = variance * jnp.array([y[0] + y[1] - 2 * mean, 0, y[2] - mean]) / sd**2
    return eta, variance, mean + eta[np.array([0, 0, 2])]


def test_modes_and_their_derivatives_are_the_textbook_s():
    def found(y, *parameters):
        modes = jaxvpc.posterior_modes(level_model(*parameters), LEVELS.with_observations(y))
        return modes.eta["a"], modes.covariance[:, 0, 0], modes.ipred

    def with_derivatives(function):
        arguments = jnp.array([2, 3, 0.5]), 1.0, 0.25, 0.5
        return jax.tree.leaves(jax.jit(lambda *x: (function(*x), jax.jacrev(function, range(4))(*x)))(*arguments))

    for ours, theirs in zip(with_derivatives(found), with_derivatives(textbook), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


def test_a_mode_on_a_kink_has_no_derivative_and_spares_the_others():
    def modes(kink):
        model = jaxvpc.Model(
            lambda theta, eta, cov: jaxvpc.Algebraic(jnp.abs(eta["a"] - theta)),
            theta=kink,
            effects=jaxvpc.Normal(sd={"a": 1}),
            error=jaxvpc.Additive(sd=1),
        )
        found = jaxvpc.posterior_modes(model, study_of("ID,TIME,DV 1,0,-2 2,0,2"))
        return found.eta["a"], found.status

    slopes, status = jax.jit(jax.jacrev(modes, has_aux=True))(0.3)
    assert status.tolist() == [PosteriorStatus.NOT_CONVERGED, PosteriorStatus.CONVERGED]
    np.testing.assert_allclose(slopes, [np.nan, 0.5])


def test_censored_modes_with_occasions_are_the_host_s_and_serve_as_eta():
    def individual(theta, eta, cov):
        return jaxvpc.OneCompartment(cl=theta * jnp.exp(eta["cl"]), v=30 * jnp.exp(eta["v"]))

    effects = [jaxvpc.Normal(sd={"v": 0.3}), jaxvpc.Occasions("OCC", jaxvpc.Normal(sd={"cl": 0.4}))]
    model = jaxvpc.Model(individual, theta=4, effects=effects, error=jaxvpc.Proportional(sd=0.2))
    rows = pd.DataFrame({"ID": np.repeat([7, 5], 3), "TIME": [0, 1, 12] * 2, "AMT": [100, 0, 0] * 2})
    rows["OCC"] = [1, 1, 2] * 2
    design, y = jaxvpc.read_study(rows, lloq=0.5), np.array([3.5, 0.2, 2.0, 0.9])
    swapped = jaxvpc.read_study(rows.iloc[[3, 4, 5, 0, 1, 2]])

    @jax.jit
    def traced(model, y):
        modes = jaxvpc.posterior_modes(model, design.with_observations(y))
        return modes, jaxvpc.predict(model, swapped, modes)

    (modes, ipred), host = traced(model, y), jaxvpc.estimate_effects(model, design.with_observations(y))
    assert modes.converged
    assert modes.names == tuple(host.eta) == ("v", "cl[1]", "cl[2]")
    np.testing.assert_allclose([modes.eta[name] for name in host.eta], list(host.eta.values()), atol=1e-9)
    np.testing.assert_allclose(modes.covariance, host.covariance, atol=1e-9)
    np.testing.assert_allclose(ipred, host.ipred[[2, 3, 0, 1]])


@jax.enable_x64(False)
def test_draws_in_a_scan_of_a_vmap_are_the_host_s_and_count_as_drawn():
    keys, model = jax.random.split(KEY, (2, 2)), level_model()
    y = jnp.array([[[2, 3, 0.5], [0, 1, 4]], [[1, -1, 2], [2, 3, np.nan]]])

    def one(key, y):
        study = LEVELS.with_observations(y)
        draws = jaxvpc.posterior_draws(model, study, key=key, count=20)
        return draws, draws.draw(3), jaxvpc.posterior_modes(model, study)

    draws, draw, modes = jax.lax.scan(lambda _, x: (None, jax.vmap(one)(*x)), None, (keys, y))[1]
    for at in [(0, 0), (0, 1), (1, 0)]:
        host = jaxvpc.estimate_effects(model, LEVELS.with_observations(y[at])).draws(keys[at], count=20)
        np.testing.assert_allclose(draws.eta["a"][at], host["a"], atol=1e-5)
        np.testing.assert_allclose(draws.mixing.r_hat[at], host.mixing["r_hat"], rtol=1e-4)
        np.testing.assert_allclose(modes.eta["a"][at], textbook(y[at])[0], atol=1e-5)
    for result in (draws, modes):
        assert result.converged.tolist() == [[True, True], [True, False]]
        assert result.status[1, 1].tolist() == [0, 0, PosteriorStatus.MISSING_OBSERVATION]
        assert np.isnan(result.eta["a"][1, 1][..., 2]).all()
        assert np.isfinite(result.eta["a"][1, 1][..., :2]).all()
    np.testing.assert_array_equal(draw["a"], draws.eta["a"][:, :, 3])
    assert "posterior draw" in jax.jit(jaxvpc.Conditional)(draw).label
    assert "given" in jax.jit(jaxvpc.Conditional)(modes).label
    with pytest.raises(IndexError, match="no draw 20 among 20"):
        draws.draw(20)


def test_traced_chains_are_lengthened_as_the_host_s_are_and_give_nan_if_they_never_mix():
    """The data fix a² + b², so the posterior is a ring, which is thin where SD is small."""
    model = jaxvpc.Model(
        lambda theta, eta, cov: jaxvpc.Algebraic(eta["a"] ** 2 + eta["b"] ** 2),
        effects=jaxvpc.Normal(sd={"a": 1, "b": 0.6}),
        error=lambda theta, eta, cov: jaxvpc.Additive(sd=cov["SD"]),
    )
    study = study_of("ID,TIME,DV,SD 1,0,2,1 2,0,2,0.02")
    traced = jax.jit(lambda sd: jaxvpc.posterior_draws(model, study.with_values({"SD": sd}), key=KEY, count=8))
    draws, host = traced(jnp.array([1, 0.02])), jaxvpc.estimate_effects(model, study).draws(KEY, count=8)
    assert draws.mixing.steps.tolist() == host.mixing["steps"].tolist()
    assert draws.mixing.steps[0] == 300 < draws.mixing.steps[1]
    np.testing.assert_allclose(draws.eta["a"], host["a"], atol=1e-6)

    stuck = traced(jnp.array([1, 1e-7]))
    assert stuck.status.tolist() == [PosteriorStatus.CONVERGED, PosteriorStatus.NOT_CONVERGED]
    np.testing.assert_allclose(stuck.eta["a"], np.c_[host["a"][:, 0], np.full(8, np.nan)], atol=1e-6)


@jax.enable_x64(False)
def test_modes_and_draws_lower_for_accelerators():
    def both(model, y, key):
        study = LEVELS.with_observations(y)
        slopes = jax.grad(lambda model: jaxvpc.posterior_modes(model, study).covariance.sum())(model)
        return jax.tree.leaves((slopes, jaxvpc.posterior_draws(model, study, key=key)))

    with jaxvpc.use_backend("cuda"):
        text = lowered_for_accelerators(lambda y, key: both(level_model(y[0]), y, key), jnp.ones(3), KEY)
    assert "stablehlo.while" in text


def test_draws_have_no_derivative_unless_they_are_held_fixed():
    def total(model, hold):
        draw = jaxvpc.posterior_draws(hold(model), LEVELS, key=KEY).draw()
        return jaxvpc.log_likelihood(model, LEVELS, draw).sum()

    with pytest.raises(TypeError, match=r"posterior_draws has no derivative.*stop_gradient"):
        jax.eval_shape(jax.grad(lambda model: total(model, lambda x: x)), level_model())
    assert jax.eval_shape(jax.grad(lambda model: total(model, jax.lax.stop_gradient)), level_model()).theta.shape == ()


def test_host_calls_name_the_pure_ones():
    model = level_model()
    estimates = jaxvpc.estimate_effects(model, LEVELS)
    replicates = jaxvpc.Replicates(model, LEVELS, key=KEY, count=2)
    for call, pure in [
        (lambda key, y: jaxvpc.estimate_effects(model, LEVELS.with_observations(y)), "posterior_modes"),
        (lambda key, y: jaxvpc.estimate_effects(model, LEVELS), "posterior_modes"),
        (lambda key, y: estimates.draws(key, count=2), "posterior_draws"),
        (lambda key, y: estimates.draw(key), "posterior_draws"),
        (lambda key, y: jaxvpc.compare_predictions(model, LEVELS, key=key), "posterior_modes"),
        (lambda key, y: jaxvpc.compare_predictions(model, LEVELS, eta={"a": y}), "posterior_modes"),
        (lambda key, y: jaxvpc.to_arviz(replicates, eta={"a": y}), "log_likelihood"),
    ]:
        with pytest.raises(TypeError, match=f"runs on the host.*{pure}"):
            jax.eval_shape(call, KEY, jnp.ones(3))
