"""A few replicates of their own, on which the width of a smoothed step and the length of a difference are measured."""

from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Key

from jaxvpc.simulation.simulate import Indices, Keys, Simulator, numbered
from jaxvpc.summaries.derivatives.form import Differentiable, Drawn
from jaxvpc.summaries.derivatives.indicators import Spread

T = TypeVar("T")
_FIRST_PILOT = np.uint32(3 * 2**30)
"""The pilot's replicates are numbered past those of any run, so they are independent of the ones that are averaged."""
_SPREAD_REPLICATES = 32


def without_derivatives(tree: T) -> T:
    """``lax.stop_gradient`` for a tree that holds more than arrays."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_inexact_array(x) else x, tree)


def pilot_keys(key: Key[Array, ""], size: int) -> tuple[Keys, Indices]:
    """The keys and numbers of the pilot's first replicates."""
    return numbered(key, jnp.asarray(_FIRST_PILOT), size)


def draw_pilot(simulator: Simulator, key: Key[Array, ""], size: int) -> Drawn:
    """The pilot's first replicates."""
    predicted, keys = simulator.predicted(*pilot_keys(key, size))
    return Drawn(simulator, predicted, predicted.sample(keys))


def pilot_spread(form: Differentiable, simulator: Simulator, key: Key[Array, ""]) -> Spread | None:
    """What a count needs to know of all replicates. It has no derivative."""
    if not form.needs_spread:
        return None
    return form.spread(draw_pilot(without_derivatives(simulator), key, _SPREAD_REPLICATES))
