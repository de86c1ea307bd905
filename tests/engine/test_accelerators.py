"""The accelerator's program: built here, lowered for CUDA and TPU, and run on the CPU against the CPU's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc._numerics.arrays import as_float
from jaxvpc.inference.metropolis import metropolis
from jaxvpc.inference.mixture import distinct_modes
from jaxvpc.inference.modes import search_from
from jaxvpc.inference.posterior import posterior_for

from ..helpers import KEY, bolus_design, bolus_model, study_of
from ..pk import histories


def lowered_for_accelerators(function, *arguments):
    """The module's text, once it is seen to hold nothing that an accelerator would refuse or round coarsely."""
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    assert "callback" not in text
    assert "xla_cpu" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)
    return text


def assert_same_on_accelerators(function, *arguments, tolerance=None):
    """Lower the accelerator's program, and run it against the CPU's. Returns the module's text."""
    tolerance = tolerance or (1e-10 if jax.config.jax_enable_x64 else 1e-4)
    with jaxvpc.use_backend("cpu"):
        expected = jax.jit(function)(*arguments)
    with jaxvpc.use_backend("cuda"):
        text = lowered_for_accelerators(function, *arguments)
        found = jax.jit(function)(*arguments)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * np.abs(theirs).max())
    return text


def with_gradient(function):
    """A function's values, and the gradient of their sum."""
    return jax.grad(lambda model: (lambda values: (values.sum(), values))(function(model)), has_aux=True)


def test_a_closed_form_and_its_gradient(precision):
    # Enough subjects and keys for the CPU to cut them into blocks and batches.
    study, keys = jaxvpc.read_study(bolus_design(70, doses=(50, 100))), jax.random.split(KEY, 32)

    def simulated(model):
        return jax.vmap(lambda key: jaxvpc.simulate(model, study, key=key))(keys)

    assert "dot_general" not in assert_same_on_accelerators(with_gradient(simulated), bolus_model())


@pytest.mark.parametrize("modified", [False, True], ids=["as written", "lags and modelled rates"])
def test_infusions_and_steady_states(modified):
    shape = {"depot": True, "peripherals": 2 - modified, "modified": modified}
    study = jaxvpc.read_study(histories.history(0, **shape, changing=modified, subjects=6))
    fixed, keys = histories.model(**shape), jax.random.split(KEY, 256)
    effects = jaxvpc.Normal(names=["a", "b"], covariance=np.eye(2))
    model = jaxvpc.Model(fixed.individual, theta=fixed.theta, effects=effects, error=fixed.error)

    def simulated(model):
        return jax.vmap(lambda key: jaxvpc.simulate(model, study, key=key))(keys)

    assert_same_on_accelerators(simulated, model)
    with jaxvpc.use_backend("cuda"), jax.enable_x64(False):
        text = lowered_for_accelerators(with_gradient(simulated), model)
    assert "stablehlo.while" in text
    assert "dot_general" not in text


def neural(theta, eta, cov):
    def derivatives(t, a):
        return (-a[0] * jnp.exp(eta["cl"] - 2 + jnp.tanh(theta["w"] * a[0]) @ theta["w"]),)

    return jaxvpc.ODE(derivatives, initial=(0,), output=lambda a: a[0], solver="explicit")


GENERAL = {
    "ode": lambda theta, eta, cov: jaxvpc.michaelis_menten(theta["cl"] * jnp.exp(eta["cl"]), 2.0, theta["v"]),
    "linear": lambda theta, eta, cov: jaxvpc.Linear(
        [[-theta["cl"], 0.1], [jnp.exp(eta["cl"]), -0.1]], output=lambda a: a[0] / theta["v"]
    ),
    "neural": neural,
}


def general_model(name):
    base = bolus_model()
    theta = base.theta | {"w": np.full(2, 0.3)}
    return jaxvpc.Model(GENERAL[name], theta=theta, effects=base.effects, error=base.error)


@pytest.mark.parametrize("name", GENERAL)
def test_general_systems_and_their_expected_summaries(name):
    statistic = jaxvpc.Custom(lambda y: y @ y) if name == "neural" else jaxvpc.CountBelow(0.3)

    def expected(study):
        return lambda model: jaxvpc.expected(model, study, statistic=statistic, key=KEY, count=40)

    single = jaxvpc.read_study(bolus_design(3, (1, 12), doses=(10, 20)))
    assert_same_on_accelerators(expected(single), general_model(name), tolerance=1e-8)
    # A steady state's gradient takes long to compile, so it is only lowered.
    steady = study_of("ID,TIME,AMT,DV,SS,II 1,0,10,.,1,12 1,1,0,3,0,0 1,12,0,0.5,0,0")
    with jaxvpc.use_backend("cuda"), jax.enable_x64(False):
        text = lowered_for_accelerators(jax.grad(expected(steady)), general_model(name))
    assert ("dot_general" in text) == (name == "neural")


def test_switches_and_an_endless_history():
    def individual(theta, eta, cov):
        def derivatives(t, a):
            return (-jnp.where((t % 24 < theta["hours"]) & (a[0] > 1), 0.2, 0.1) * a[0],)

        return jaxvpc.ODE(derivatives, initial=(0,), solver="explicit")

    study = study_of("ID,TIME,AMT,SS,II 1,0,10,1,12 1,1,0,0,0")
    model = jaxvpc.Model(individual, theta={"hours": 4.0}, error=jaxvpc.Additive(sd=1))
    assert_same_on_accelerators(lambda model: jaxvpc.predict(model, study), model, tolerance=1e-8)
    with jaxvpc.use_backend("cuda"), jax.enable_x64(False):
        text = lowered_for_accelerators(jax.grad(lambda model: jaxvpc.predict(model, study)[0]), model)
    assert "dot_general" not in text


CENSORED = "ID,TIME,AMT,DV 1,0,100,. 1,1,0,3 1,12,0,<0.5 2,0,50,. 2,2,0,1.1 2,6,0,0.8"


def test_the_mode_search_and_the_sampler():
    study = study_of(CENSORED)

    def kernel(keys):
        with jax.ensure_compile_time_eval():
            posterior = as_float(posterior_for(bolus_model(), study, 2))
        modes, ends = search_from(posterior, jnp.eye(2))
        return modes.u, metropolis(posterior, distinct_modes(ends), keys, jnp.array([300]))

    text = assert_same_on_accelerators(kernel, jax.random.split(KEY), tolerance=1e-7)
    assert "dot_general" not in text


def test_the_marginal_likelihood(precision):
    study = study_of(CENSORED)
    text = assert_same_on_accelerators(lambda model: jaxvpc.marginal_log_likelihood(model, study), bolus_model())
    assert "dot_general" not in text


@pytest.mark.parametrize("correction", [None, "prediction"])
def test_the_host_s_vpc(correction):
    study = jaxvpc.read_study(bolus_design(doses=(50, 100)), lloq=0.7)
    study = study.with_observations(jaxvpc.simulate(bolus_model(), study, key=KEY))

    def table(backend):
        with jaxvpc.use_backend(backend):
            replicates = jaxvpc.Replicates(bolus_model(), study, key=KEY, count=50, tile=32)
            result = jaxvpc.vpc(replicates, correction=correction)
        return pd.concat([result.to_frame(), result.censored])

    pd.testing.assert_frame_equal(table("cuda"), table("cpu"), rtol=1e-12)
