"""``simulate`` under JAX's transformations, against one plain call for each key."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvpc
from jaxvpc._numerics import unstable

from ..helpers import KEY, bolus_design, bolus_model, compilations

STUDY = jaxvpc.read_study(bolus_design(5, (1, 6), doses=(50, 100)))
MODEL = bolus_model()
KEYS = jax.random.split(KEY, 21)
SMALL_TILES = dataclasses.replace(jaxvpc.Backend.for_platform("cpu"), largest_tile=8)


def simulate(model, key):
    return jaxvpc.simulate(model, STUDY, key=key)


over_keys = jax.vmap(simulate, (None, 0))


def with_clearance(cl):
    return bolus_model(theta={"cl": cl, "v": 30.0})


def one_by_one(model=MODEL, keys=KEYS):
    return np.array([simulate(model, key) for key in keys])


def slopes():
    """Of each value in the clearance, by central differences."""
    return (one_by_one(with_clearance(4 + 1e-5)) - one_by_one(with_clearance(4 - 1e-5))) / 2e-5


@pytest.fixture(autouse=True)
def _small_tiles():
    with jaxvpc.use_backend(SMALL_TILES):
        yield


@pytest.mark.parametrize(
    "many",
    [
        over_keys,
        jax.jit(over_keys),
        jax.vmap(jax.jit(simulate), (None, 0)),
        lambda model, keys: jax.vmap(over_keys, (None, 1), 1)(model, keys.reshape(3, 7)).reshape(21, -1),
        lambda model, keys: jax.lax.map(lambda row: over_keys(model, row), keys.reshape(7, 3)).reshape(21, -1),
        lambda model, keys: over_keys(model, jax.random.key_data(keys)),
    ],
    ids=["eager", "jit of vmap", "vmap of jit", "nested", "in a scan", "raw keys"],
)
def test_each_key_gives_its_own_data_set(many):
    np.testing.assert_allclose(many(MODEL, KEYS), one_by_one(), rtol=1e-12)


def test_a_count_below_a_tile_and_no_keys_at_all():
    with jaxvpc.use_backend("cpu"):
        np.testing.assert_allclose(over_keys(MODEL, KEYS), one_by_one(), rtol=1e-12)
    assert jax.eval_shape(over_keys, MODEL, KEYS[:0]).shape == (0, 10)


def test_models_are_mapped_inside_outside_and_along_with_keys():
    values, keys = jnp.array([3.0, 4.0, 5.0]), KEYS[:3]
    expected = np.array([one_by_one(with_clearance(float(cl)), keys) for cl in values])

    def of(cl, key):
        return simulate(with_clearance(cl), key)

    outside = jax.vmap(jax.vmap(of, (None, 0)), (0, None))(values, keys)
    inside = jax.vmap(jax.vmap(of, (0, None)), (None, 0), 1)(values, keys)
    np.testing.assert_allclose(outside, expected, rtol=1e-12)
    np.testing.assert_allclose(inside, expected, rtol=1e-12)
    paired = jax.vmap(jax.vmap(of), (None, 0))(values, jnp.stack([keys, keys[::-1]]))
    np.testing.assert_allclose(paired, expected[[0, 1, 2], [[0, 1, 2], [2, 1, 0]]], rtol=1e-12)


def test_derivatives_in_either_order_and_mode():
    def total(cl, key):
        return simulate(with_clearance(cl), key).sum()

    expected, weights = slopes(), jnp.arange(21.0)
    forward = jax.jacfwd(lambda cl: over_keys(with_clearance(cl), KEYS))(4.0)
    np.testing.assert_allclose(forward, expected, rtol=1e-7)
    np.testing.assert_allclose(jax.vmap(jax.grad(total), (None, 0))(4.0, KEYS), expected.sum(1), rtol=1e-7)
    # The rows that two tiles share must count once.
    weighted = jax.jit(jax.grad(lambda cl: weights @ jax.vmap(total, (None, 0))(cl, KEYS)))(4.0)
    np.testing.assert_allclose(weighted, weights @ expected.sum(1), rtol=1e-7)


def test_a_model_may_close_over_a_tracer():
    def of(cl, key):
        def individual(theta, eta, cov):
            return jaxvpc.OneCompartment(cl=cl * jnp.exp(eta["cl"]), v=30 * jnp.exp(eta["v"]))

        return simulate(jaxvpc.Model(individual, effects=MODEL.effects, error=MODEL.error), key)

    found = jax.jit(jax.grad(lambda cl: jax.vmap(of, (None, 0))(cl, KEYS).sum()))(4.0)
    np.testing.assert_allclose(found, slopes().sum(), rtol=1e-7)
    np.testing.assert_allclose(jax.vmap(of)(jnp.full(21, 4.0), KEYS), one_by_one(), rtol=1e-12)


def test_traced_doses_and_held_effects():
    eta = {"cl": jnp.linspace(-0.2, 0.2, 5), "v": jnp.zeros(5)}

    def of(dose, eta, key):
        return jaxvpc.simulate(MODEL, STUDY.with_values({"AMT": dose}), key=key, target=jaxvpc.Conditional(eta))

    with jax.check_tracer_leaks():
        found = jax.jit(jax.vmap(of, (None, None, 0)))(70.0, eta, KEYS)
    np.testing.assert_allclose(found, [of(70.0, eta, key) for key in KEYS], rtol=1e-12)


def test_a_later_vmap_keeps_the_precision_of_the_call():
    @jax.jit
    def single(key):
        with jax.enable_x64(False):
            return simulate(MODEL, key)

    found = jax.vmap(single)(KEYS)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, one_by_one(), rtol=1e-4)


def test_an_export_may_leave_the_number_of_keys_open():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("count"), KEYS.dtype)
    exported = jax.export.export(jax.jit(lambda keys: over_keys(MODEL, keys)))(shape)
    np.testing.assert_allclose(exported.call(KEYS), one_by_one(), rtol=1e-12)


def test_only_the_result_grows_with_the_number_of_keys():
    def temporaries(count):
        keys = jax.ShapeDtypeStruct((count,), KEYS.dtype)
        return jax.jit(over_keys).lower(MODEL, keys).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(10_001) < 2 * temporaries(17)


def test_a_second_eager_vmap_compiles_nothing():
    over_keys(MODEL, KEYS)
    other = with_clearance(5.0)
    with compilations() as names:
        over_keys(other, KEYS)
    assert not names


def test_a_jax_without_the_operation_gives_the_same_values(monkeypatch):
    monkeypatch.setattr(unstable, "_call_operation", lambda: None)
    np.testing.assert_allclose(over_keys(MODEL, KEYS), one_by_one(), rtol=1e-12)
