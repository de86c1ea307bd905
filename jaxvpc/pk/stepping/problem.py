"""What the solver is given, and how a lane's derivatives ride along with its values.

Each order of derivatives adds a leading axis to every state: first its value, and then its slope in each direction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jaxvpc.pk.solver import Solver
from jaxvpc.pk.stepping.field import Field, Lanes, Parameters, States

T = TypeVar("T")
Seeded: TypeAlias = PyTree[Array]
"""``Parameters``, paired with the directions of each order of derivatives."""


class Carried(NamedTuple):
    """What has derivatives."""

    y: States
    offset: Lanes | None
    """The model's time less the lane's: see ``crossing.py``. None unless there are both switches and derivatives."""


@dataclass(frozen=True, eq=False)
class Problem:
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
        return parameters


def values_of(y: States) -> States:
    """The states without their derivatives."""
    return tuple(x[(0,) * (x.ndim - 1)] for x in y)


def with_value(state: Lanes, value: Lanes) -> Lanes:
    """The state with another value, and the same derivatives."""
    if state.ndim == 1:
        return value
    first = np.arange(state.size // len(value)).reshape(*state.shape[:-1], 1) == 0
    return jnp.where(jnp.broadcast_to(first, state.shape), jnp.broadcast_to(value, state.shape), state)


def choose_lanes(condition: Bool[Array, " lane"], first: T, second: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(jnp.broadcast_to(condition, a.shape), a, b), first, second)
