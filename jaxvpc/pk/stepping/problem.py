"""What the solver is given, and how a lane's derivatives ride along with its values.

Each order of derivatives adds a leading axis to every state: first its value, and then its slope in each direction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxvpc.pk.solver import Solver
from jaxvpc.pk.stepping.field import Field, Lanes, Parameters, States

T = TypeVar("T")
Jet = Float[Array, "*direction lane"]
"""A state with its derivatives, if there are any."""
Jets = tuple[Jet, ...]
Seeded: TypeAlias = PyTree[Array]
"""``Parameters``, paired with the directions of each order of derivatives."""


class Carried(NamedTuple):
    """What a lane takes from step to step together with its derivatives."""

    y: Jets
    offset: Jet | None
    """The model's time less the lane's: see ``crossing.py``. None unless there are both switches and derivatives."""


@dataclass(frozen=True, eq=False)
class Problem:
    """A system and how to solve it. ``sensitivities`` wraps it once for each order of derivatives."""

    field: Field
    solver: Solver

    @property
    def order(self) -> int:
        """Of the derivatives that ride along."""
        return 0

    def carry(self, function: Callable[[Parameters, Carried], T], parameters: Seeded, carried: Carried) -> T:
        """Apply a function of values to the values and to their derivatives."""
        return function(parameters, carried)

    def original(self, parameters: Seeded) -> Parameters:
        """The parameters without their directions."""
        return parameters


def values_of(y: Jets) -> States:
    """The states without their derivatives."""
    return tuple(x[(0,) * (x.ndim - 1)] for x in y)


def with_value(state: Jet, value: Lanes) -> Jet:
    """The state with another value, and the same derivatives."""
    if state.ndim == 1:
        return value
    first = np.arange(state.size // len(value)).reshape(*state.shape[:-1], 1) == 0
    return jnp.where(jnp.broadcast_to(first, state.shape), jnp.broadcast_to(value, state.shape), state)


def choose_lanes(condition: Bool[Array, " lane"], first: T, second: T) -> T:
    """``jnp.where`` on each pair of leaves, whose last axis is the lanes'."""
    return jax.tree.map(lambda a, b: jnp.where(jnp.broadcast_to(condition, a.shape), a, b), first, second)
