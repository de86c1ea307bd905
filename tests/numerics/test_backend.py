"""Which backend a program is built for."""

import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvpc
from jaxvpc._numerics.backend import ACCELERATOR, CPU, current_backend
from jaxvpc.simulation.runtime.devices import backend_for
from jaxvpc.simulation.runtime.tiles import run_tiles

from ..helpers import KEY, bolus_design, bolus_model

STUDY = jaxvpc.read_study(bolus_design(70, (1, 6)))


def neural(theta, eta, cov):
    def derivatives(t, a):
        return (-a[0] * jnp.exp(eta["cl"] + jnp.tanh(theta * a[0]) @ theta),)

    return jaxvpc.ODE(derivatives, initial=(0,), solver="explicit")


def saturable(theta, eta, cov):
    return jaxvpc.ODE(
        lambda t, a: (-theta[0] * jnp.exp(eta["cl"]) * a[0] / (2 + a[0]),), initial=(0,), solver="explicit"
    )


def stepped(individual):
    effects = jaxvpc.Normal(sd={"cl": 0.1})
    return jaxvpc.Model(individual, theta=np.full(2, 0.1), effects=effects, error=jaxvpc.Additive(sd=1))


def exported(function, *arguments, platforms):
    return jax.export.export(jax.jit(function), platforms=platforms)(*arguments).mlir_module()


def test_the_backend_follows_the_device_and_not_the_process(monkeypatch):
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert current_backend() == ACCELERATOR
    assert backend_for(jax.sharding.Mesh([cpu], "replicate")) == CPU
    for device in (cpu, "cpu"):
        with jax.default_device(device):
            assert current_backend() == CPU
    assert current_backend(SimpleNamespace(platform="a plugin's")) == ACCELERATOR


def test_a_choice_reaches_the_threads_and_ends_with_its_block():
    def work(_start):
        return np.array([current_backend().largest_tile])

    before = current_backend()
    with jaxvpc.use_backend(dataclasses.replace(CPU, largest_tile=3)):
        seen = run_tiles(work, count=200, tile=1, devices=[jax.devices()[0]] * 4, progress=False)
    assert set(seen) == {3}
    assert current_backend() == before


def test_a_program_is_not_reused_for_another_backend():
    kernel = jax.jit(lambda key: jaxvpc.simulate(bolus_model(), STUDY, key=key))
    for barriers in (True, False, True):
        with jaxvpc.use_backend(dataclasses.replace(CPU, barriers=barriers)):
            assert ("optimization_barrier" in kernel.lower(KEY).as_text()) == barriers


def test_a_wrong_choice_is_refused():
    with pytest.raises(ValueError, match=r"no platform 'cdua'\. Choose one of cpu, gpu, cuda"):
        jaxvpc.use_backend("cdua")
    with pytest.raises(TypeError, match="a Backend or a platform"):
        jaxvpc.use_backend(jax.devices()[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda model: jaxvpc.predict(model, STUDY),
        lambda model: jax.vmap(lambda key: jaxvpc.simulate(model, STUDY, key=key))(jax.random.split(KEY, 2)),
    ],
    ids=["predict", "simulate"],
)
def test_an_export_gets_its_platform_s_layout(function):
    """An accelerator walks the 70 subjects in one block, and a CPU in several."""

    def in_one_block(platforms):
        return "tensor<1x3x70x1x" in exported(function, stepped(saturable), platforms=platforms)

    assert in_one_block(["cuda", "tpu"])
    assert not in_one_block(["cpu"])
    with jaxvpc.use_backend("cpu"):
        assert not in_one_block(["cuda"])


@pytest.mark.parametrize("individual", [saturable, neural])
def test_the_cpu_s_layout_exports_with_full_precision_and_no_hint_for_a_cpu(individual):
    gradient = jax.grad(lambda model: jaxvpc.simulate(model, STUDY, key=KEY).sum())
    with jaxvpc.use_backend("cpu"):
        text = exported(gradient, stepped(individual), platforms=["cuda", "tpu"])
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert bool(products) == (individual is neural)
    assert all("HIGHEST" in line for line in products)
    assert "xla_cpu" not in text
    assert "inlineable" not in text


def test_keys_that_are_spread_over_devices_stay_so():
    code = """
import jax, numpy as np, jaxvpc
from jax.sharding import Mesh, NamedSharding, PartitionSpec
model, study = jaxvpc.datasets.phenobarbital_model(), jaxvpc.datasets.phenobarbital()
spread = NamedSharding(Mesh(jax.devices(), "replicate"), PartitionSpec("replicate"))
keys = jax.random.split(jax.random.key(0), 600)
many = jax.vmap(lambda key: jaxvpc.simulate(model, study, key=key))
for lowered in jax.jit(many).lower(jax.device_put(keys, spread)), jax.jit(many, in_shardings=spread).lower(keys):
    kernel = lowered.compile()
    assert "all-gather" not in kernel.as_text()
    values = kernel(jax.device_put(keys, spread))
    assert [shard.data.shape for shard in values.addressable_shards] == [(300, 155)] * 2
    np.testing.assert_allclose(values[599], jaxvpc.simulate(model, study, key=keys[599]), rtol=1e-4)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    assert subprocess.run([sys.executable, "-c", code], env=environment, check=False).returncode == 0
