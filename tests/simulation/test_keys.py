"""Every kind of key gives independent draws, and every thread draws as the caller would."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc.simulation.runtime.tiles import run_tiles

from ..helpers import KEY, bolus_design, bolus_model


def one_effect_at_each_time(theta, eta, cov):
    return jaxvpc.Algebraic(jnp.where(cov["TIME"] > 0, eta["b"], eta["a"]))


def test_no_two_streams_of_an_unsafe_rbg_key_are_the_same():
    effects = [jaxvpc.Normal(sd={"a": 1.0}), jaxvpc.Normal(sd={"b": 1.0})]
    model = jaxvpc.Model(one_effect_at_each_time, effects=effects, error=jaxvpc.Additive(sd=1e-6))
    study = jaxvpc.read_study(pd.DataFrame({"ID": np.repeat(range(2000), 2), "TIME": [0, 1] * 2000}))
    key = jax.random.key(0, impl="unsafe_rbg")
    y = jaxvpc.Replicates(model, study, key=key, count=6, tile=4).to_array()
    assert np.abs(np.corrcoef(np.concatenate([y[:, ::2], y[:, 1::2]])) - np.eye(12)).max() < 0.1
    np.testing.assert_allclose(y[5], jaxvpc.simulate(model, study, key=jax.random.fold_in(key, 5)), atol=1e-12)


def test_power_gives_each_batch_replicates_of_its_own_with_an_unsafe_rbg_key():
    seen = []

    def remember(replicates):
        seen.extend(replicates.to_array()[:, 0])
        return 0.5

    design, key = jaxvpc.read_study(bolus_design(2)), jax.random.key(0, impl="unsafe_rbg")
    jaxvpc.power(bolus_model(), bolus_model(), design=design, checks=remember, key=key, datasets=4, count=4)
    assert len(set(seen)) == 16


@pytest.mark.parametrize(
    ("setting", "read", "value"),
    [
        (jax.threefry_partitionable, lambda: jax.config.jax_threefry_partitionable, False),
        (jax.default_matmul_precision, lambda: jax.config.jax_default_matmul_precision, "highest"),
        (jax.numpy_dtype_promotion, lambda: jax.config.jax_numpy_dtype_promotion, "standard"),
        (jax.default_prng_impl, lambda: jax.config.jax_default_prng_impl, "rbg"),
        (jax.enable_x64, lambda: jax.config.jax_enable_x64, False),
        (jax.disable_jit, lambda: jax.config.jax_disable_jit, True),
        (lambda value: np.errstate(divide=value), lambda: np.geterr()["divide"], "ignore"),
    ],
)
def test_each_thread_has_the_callers_settings(setting, read, value):
    together = threading.Barrier(3, timeout=60)

    def work(start):
        together.wait()  # So that no thread takes two tiles.
        return np.array([read() == value])

    assert read() != value
    with setting(value):
        assert run_tiles(work, count=3, tile=1, devices=[None] * 3, progress=False).all()


def test_the_number_of_threads_changes_no_draw_under_another_random_setting():
    model = bolus_model(effects=jaxvpc.StudentT(df=5.0, sd={"cl": 0.3, "v": 0.2}))
    study = jaxvpc.read_study(bolus_design(5, (1,)))
    with jax.threefry_partitionable(False):
        one, two = (jaxvpc.Replicates(model, study, key=KEY, count=2048, tile=8, threads=n).to_array() for n in (1, 2))
    np.testing.assert_array_equal(one, two)
