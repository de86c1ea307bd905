"""Lowering for CUDA and TPU, and the accelerator's code path run on a CPU. Neither needs the hardware."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc import arrays
from jaxvpc.checks.estimates import observed_posterior
from jaxvpc.inference.metropolis import metropolis
from jaxvpc.inference.modes import best_mode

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
        modes = best_mode(posterior, jnp.eye(2))
        return metropolis(posterior, modes.u, modes.local.information, keys)

    posterior = arrays.as_float(observed_posterior(bolus_model(), study, 2))
    text = jax.export.export(jax.jit(kernel), platforms=["cuda", "tpu"])(posterior, jax.random.split(KEY)).mlir_module()
    assert "stablehlo.while" in text
    assert "dot_general" not in text
