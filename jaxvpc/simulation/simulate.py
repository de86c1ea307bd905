"""One replicate as a pure function of its key."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Integer, Key, UInt32

from jaxvpc._numerics.arrays import as_float, full_precision, in_batches, is_concrete, materialise
from jaxvpc._numerics.backend import current_backend
from jaxvpc._numerics.either import Either
from jaxvpc._numerics.random import as_key, fold_in, jax_fold_in
from jaxvpc._numerics.retracing import call_for_keys
from jaxvpc._numerics.unstable import lasting_barriers
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.planning import for_study, plan_for
from jaxvpc.engine.prediction import EtaColumns, ModelValues, Packed, predict_packed, unpack
from jaxvpc.model.model import Model
from jaxvpc.model.parameters import NamedParameters
from jaxvpc.model.predicted import Predicted
from jaxvpc.simulation.targets import Target, resolve
from jaxvpc.simulation.tile_size import even_tile, tile_for
from jaxvpc.simulation.uncertainty import ParameterSampler
from jaxvpc.study.study import Study

Keys = Key[Array, " replicate"]
Indices = UInt32[Array, " replicate"]


def simulate(model: Model, study: Study, *, key: Array, target: Target | None = None) -> Float[Array, " observation"]:
    """Simulate one data set. It is pure, and ``vmap`` over keys works a tile at a time, as ``Replicates`` does.

    Args:
        model: The population model.
        study: The design: its doses, sampling times and covariates.
        key: One JAX key.
        target: ``Population()``, the default, draws new effects, and ``Conditional(eta)`` holds them.

    Returns:
        A value for each row of ``study.observations``, uncensored. It is NaN where a parameter lies outside its range
        or a solve fails.
    """
    model = for_study(model, study)
    key, target = as_key(key), resolve(target, model, study)
    if is_concrete((model, study, key, target)):
        return _simulate_one(Simulator(model, plan_for(model, study, 1), target, None), key)
    return call_for_keys(_simulate_many, key[None], model, study, target)[0]


@eqx.filter_jit
def _simulate_one(simulator: "Simulator", key: Key[Array, ""]) -> Float[Array, " observation"]:
    return simulator.data(key[None], None)[0]


def _simulate_many(keys: Keys, model: Model, study: Study, target: Target) -> Float[Array, "replicate observation"]:
    """Under ``vmap`` this gets all the keys, and lays the study out for that many."""
    size = even_tile(len(keys), tile_for(model, study))
    simulator = Simulator(model, plan_for(model, study, size), target, None)
    # The caller's jit compiles this, without the options that the library's own kernels get.
    with lasting_barriers(size > 1 and current_backend().cpu_compiler_options):
        return _simulate_in_tiles(simulator, keys, size)


@eqx.filter_jit
def _simulate_in_tiles(simulator: "Simulator", keys: Keys, size: int) -> Float[Array, "replicate observation"]:
    """Simulate ``size`` keys at a time, so that only the result grows with their number."""
    count = len(keys)
    if count == size:
        return simulator.data(keys, None)
    if count < size:
        return simulator.data(keys[np.minimum(np.arange(size), count - 1)], None)[:count]

    def fill(tile: Int[Array, ""], values: Float[Array, "replicate observation"]) -> Array:
        # The last tile overlaps the one before, since cutting off a padded one would copy the whole result.
        start = jnp.minimum(tile * size, count - size)
        rows = simulator.data(lax.dynamic_slice_in_dim(keys, start, size), None)
        return lax.dynamic_update_slice_in_dim(values, rows, start, 0)

    return lax.fori_loop(0, math.ceil(count / size), fill, jnp.empty((count, len(simulator.plan.position))))


def numbered(key: Key[Array, ""], start: Integer[ArrayLike, ""], size: int) -> tuple[Keys, Indices]:
    """The keys and numbers of the tile of replicates that begins at number ``start``."""
    indices = jnp.arange(size, dtype=jnp.uint32) + start
    return jax_fold_in(key, indices), indices


class _Streams(NamedTuple):
    """Each replicate's keys, by what they draw. A key's values depend on this order."""

    effects: Keys
    residuals: Keys
    parameters: Keys


def _streams(keys: Keys) -> _Streams:
    streams = jax.vmap(fold_in, in_axes=(0, None))(keys, jnp.arange(3, dtype=jnp.uint32))
    return _Streams(streams[:, 0], streams[:, 1], streams[:, 2])


class Simulator(eqx.Module):
    """Simulates a tile of replicates: it draws their effects, walks the plan, and adds residual errors.

    Each replicate depends on its own key alone and, where the parameters are drawn, on its number in ``indices``.

    Attributes:
        sampler: Gives each replicate its own parameters. None if all share the model's.
    """

    model: Model
    plan: Plan
    target: Target
    sampler: ParameterSampler | None

    @full_precision
    def effects(self, keys: Keys, indices: Indices | None) -> tuple[EtaColumns, ModelValues]:
        """Each replicate's effects and, if they differ, its parameters on a leading axis."""
        model, subjects, streams = as_float(self.model), self.plan.subjects, _streams(keys)
        if self.sampler is None:
            return self.target.effects(model, streams.effects, subjects), None
        sampler, named = as_float(self.sampler), NamedParameters(model)

        def one(own: _Streams, index: UInt32[Array, ""]) -> tuple[dict[str, Float[Either, " subject"]], ModelValues]:
            chosen = named.build(model, sampler.values(own.parameters, index))
            eta = self.target.effects(chosen, own.effects[None], subjects)
            return {name: x[:, 0] for name, x in eta.items()}, eqx.filter(chosen, eqx.is_inexact_array)

        assert indices is not None
        return jax.vmap(one, out_axes=(1, 0))(streams, indices)

    def _packed(self, keys: Keys, indices: Indices | None) -> Packed:
        return predict_packed(self.model, self.plan, *materialise(self.effects(keys, indices)))

    @full_precision
    def data(self, keys: Keys, indices: Indices | None) -> Float[Array, "replicate observation"]:
        """The simulated values, uncensored."""

        def observe(keys: Key[Array, " replicate"], packed: Packed) -> Float[Array, "replicate observation"]:
            return unpack(self.model, self.plan, packed).map(lambda x: materialise(x.T)).sample(keys)

        observations = len(self.plan.position)
        return in_batches(observe, _streams(keys).residuals, self._packed(keys, indices), values=observations)

    def predicted(self, keys: Keys, indices: Indices | None) -> tuple[Predicted, Keys]:
        """The predictions, shaped (replicate, observation), and the keys from which ``data`` would sample them."""
        shape = len(keys), len(self.plan.position)
        predicted = unpack(self.model, self.plan, self._packed(keys, indices))
        return predicted.map(lambda x: jnp.broadcast_to(materialise(x.T), shape)), _streams(keys).residuals
