"""Lowering for CUDA and TPU, and the accelerator's code path run on a CPU. Neither needs the hardware."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc._numerics import arrays
from jaxvpc.checks.individuals.estimates import observed_posterior
from jaxvpc.inference.metropolis import metropolis
from jaxvpc.inference.mixture import distinct_modes
from jaxvpc.inference.modes import search_from

from ..helpers import KEY, bolus_design, bolus_model, study_of
from ..pk import histories


@pytest.fixture
def as_accelerator(monkeypatch):
    return lambda: monkeypatch.setattr(arrays, "CPU_BACKENDS", ())


@pytest.mark.parametrize("modified", [False, True])
def test_simulation_and_its_gradient_lower_for_cuda_and_tpu(precision, modified):
    shape = {"depot": True, "peripherals": 2 - modified, "modified": modified}
    study = jaxvpc.read_study(histories.history(0, **shape, changing=modified, subjects=6))
    effects = jaxvpc.Normal(names=["a", "b"], covariance=np.eye(2))
    fixed = histories.model(**shape)
    model = jaxvpc.Model(fixed.individual, theta=fixed.theta, effects=effects, error=fixed.error)
    kernel = jax.jit(jax.value_and_grad(lambda model, key: jaxvpc.simulate(model, study, key=key).sum()))
    text = jax.export.export(kernel, platforms=["cuda", "tpu"])(model, KEY).mlir_module()
    assert "stablehlo.while" in text
    assert "callback" not in text
    assert "dot_general" not in text  # Accelerators round matrix products coarsely.


@pytest.mark.parametrize("correction", [None, "prediction"])
def test_the_device_path_gives_the_host_s_vpc(as_accelerator, correction):
    def table():
        study = jaxvpc.read_study(bolus_design(doses=(50, 100)), lloq=0.7)
        study = study.with_observations(jaxvpc.simulate(bolus_model(), study, key=KEY))
        result = jaxvpc.vpc(jaxvpc.Replicates(bolus_model(), study, key=KEY, count=50, tile=32), correction=correction)
        return pd.concat([result.to_frame(), result.censored])

    expected = table()
    as_accelerator()
    pd.testing.assert_frame_equal(table(), expected, rtol=1e-12)


def test_the_mode_search_and_the_sampler_lower_for_cuda_and_tpu(precision):
    study = study_of("ID,TIME,AMT,DV 1,0,100,. 1,1,0,3 1,12,0,<0.5")

    def kernel(posterior, keys):
        _, ends = search_from(posterior, jnp.eye(2))
        return metropolis(posterior, distinct_modes(ends), keys, jnp.array([300]))

    posterior = arrays.as_float(observed_posterior(bolus_model(), study, 2))
    text = jax.export.export(jax.jit(kernel), platforms=["cuda", "tpu"])(posterior, jax.random.split(KEY)).mlir_module()
    assert "stablehlo.while" in text
    assert "dot_general" not in text


def neural(theta, eta, cov):
    def derivatives(t, a):
        return (-a[0] * jnp.exp(eta["cl"] + jnp.tanh(theta["w"] * a[0]) @ theta["w"]),)

    return jaxvpc.ODE(derivatives, initial=(0,), output=lambda a: a[0])


GENERAL = {
    "ode": lambda theta, eta, cov: jaxvpc.michaelis_menten(theta["cl"] * jnp.exp(eta["cl"]), 2.0, theta["v"]),
    "linear": lambda theta, eta, cov: jaxvpc.Linear(
        [[-theta["cl"], 0.1], [jnp.exp(eta["cl"]), -0.1]], output=lambda a: a[0] / theta["v"]
    ),
    "neural": neural,
}


@pytest.mark.parametrize("name", GENERAL)
def test_general_systems_and_their_summaries_lower_with_full_precision(as_accelerator, name):
    as_accelerator()
    study, base = study_of("ID,TIME,AMT,DV,SS,II 1,0,10,.,1,12 1,1,0,3,0,0 1,12,0,0.5,0,0"), bolus_model()
    theta = base.theta | {"w": np.ones(2)}
    model = jaxvpc.Model(GENERAL[name], theta=theta, effects=base.effects, error=base.error)
    statistic = jaxvpc.Custom(lambda y: y @ y) if name == "neural" else jaxvpc.CountBelow(1.0)
    kernel = jax.jit(jax.grad(lambda model: jaxvpc.expected(model, study, statistic=statistic, key=KEY)))
    with jax.enable_x64(False):
        text = jax.export.export(kernel, platforms=["cuda", "tpu"])(model).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert bool(products) == (name == "neural")
    assert all("HIGHEST" in line for line in products)
    assert "callback" not in text


def test_switches_and_an_endless_history_lower_for_cuda_and_tpu(as_accelerator):
    as_accelerator()

    def individual(theta, eta, cov):
        def derivatives(t, a):
            return (-jnp.where((t % 24 < theta["hours"]) & (a[0] > 1), 0.2, 0.1) * a[0],)

        return jaxvpc.ODE(derivatives, initial=(0,), solver="explicit")

    study = study_of("ID,TIME,AMT,SS,II 1,0,10,1,12 1,1,0,0,0")
    model = jaxvpc.Model(individual, theta={"hours": 4.0}, error=jaxvpc.Additive(sd=1))
    with jax.enable_x64(False):
        kernel = jax.jit(jax.grad(lambda model: jaxvpc.predict(model, study)[0]))
        text = jax.export.export(kernel, platforms=["cuda", "tpu"])(model).mlir_module()
    assert "dot_general" not in text
    assert "callback" not in text


def test_the_marginal_likelihood_lowers_for_cuda_and_tpu():
    study = study_of("ID,TIME,AMT,DV 1,0,100,. 1,1,0,3 1,12,0,<0.5")
    kernel = jax.jit(lambda model: jaxvpc.marginal_log_likelihood(model, study))
    text = jax.export.export(kernel, platforms=["cuda", "tpu"])(bolus_model()).mlir_module()
    assert "stablehlo.while" in text
    assert "dot_general" not in text
