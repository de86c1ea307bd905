"""Both modes of differentiation, to any order, for a loop of unknown length over lanes that do not interact."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

Given = TypeVar("Given")
Found = TypeVar("Found")
_LANE_AXES = 2


def lanewise(function: Callable[[Given], Found], given: Given) -> Found:
    """``function(given)``, where each leaf of both has the axes (row, replicate) first. The results must be floats.

    A lane has few inputs, so its whole Jacobian is found in forward mode, and contracting that is linear.
    """
    leaves, tree = jax.tree.flatten(given)

    def flat(leaves: list[Array]) -> Found:
        return function(jax.tree.unflatten(tree, leaves))

    def derivative(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[Found, Found]:
        changes = {i: change for i, change in enumerate(tangents[0]) if not isinstance(change, SymbolicZero)}
        # Each number that a lane has in a varied leaf is a direction. All lanes are seeded at once.
        counts = [math.prod(change.shape[_LANE_AXES:]) for change in changes.values()]
        units = np.split(np.eye(sum(counts)), np.cumsum(counts)[:-1], axis=1)

        def with_jacobian(leaves: list[Array]) -> tuple[Found, Found]:
            def of_varied(*varied: Array) -> Found:
                chosen = dict(zip(changes, varied, strict=True))
                return flat([chosen.get(i, leaf) for i, leaf in enumerate(leaves)])

            def along(*direction: Array) -> tuple[Found, Found]:
                varied = [leaves[i] for i in changes]
                seeds = [
                    jnp.broadcast_to(unit.reshape(x.shape[_LANE_AXES:]), x.shape).astype(x.dtype)
                    for unit, x in zip(direction, varied, strict=True)
                ]
                return jax.jvp(of_varied, varied, seeds)

            return jax.vmap(along, out_axes=(None, -1))(*map(jnp.asarray, units))

        # By recursion, the Jacobian can be differentiated in its turn.
        result, jacobian = lanewise(with_jacobian, primals[0])

        def contract(slopes: Array) -> Array:
            own_axes = (1,) * (slopes.ndim - _LANE_AXES - 1)
            parts = jnp.split(slopes, np.cumsum(counts)[:-1], axis=-1)
            terms = (
                (part * change.reshape(*change.shape[:_LANE_AXES], *own_axes, -1)).sum(axis=-1)
                for part, change in zip(parts, changes.values(), strict=True)
            )
            return sum(terms, jnp.zeros(()))

        return result, jax.tree.map(contract, jacobian)

    wrapped = jax.custom_jvp(flat)
    wrapped.defjvp(derivative, symbolic_zeros=True)
    return wrapped(leaves)
