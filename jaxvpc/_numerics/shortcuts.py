"""Work that NumPy can skip once it has seen the values, and that JAX, with its fixed shapes, does under a mask."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Shaped

from jaxvpc._numerics.either import Either, namespace

_FIRST_COLUMNS = 4


class Subset:
    """The places where a mask is true. NumPy computes on those alone; JAX computes on all, and discards the others."""

    def __init__(self, mask: Bool[Either, "row column"]) -> None:
        self._mask = mask
        self._places = np.nonzero(mask) if isinstance(mask, np.ndarray) else None

    def take(self, values: Shaped[Either, "#row #column"]) -> Shaped[Either, "..."]:
        """The values at those places, in one shape whatever is taken."""
        whole = namespace(self._mask).broadcast_to(values, self._mask.shape)
        return whole if self._places is None else whole[self._places]

    def put(self, values: Shaped[Either, "row column"], new: Shaped[Either, "..."]) -> Shaped[Either, "row column"]:
        """The values, with ``new`` at those places. A NumPy array is changed in place."""
        if self._places is None:
            return jnp.where(self._mask, new, values)
        values[self._places] = new
        return values


def only_if(
    condition: Bool[Either, ""] | np.bool_,
    compute: Callable[[], Float[Either, "*shape"]],
    otherwise: Float[Either, "*shape"],
) -> Float[Either, "*shape"]:
    """``compute()`` if the condition holds, which is not run if it does not."""
    if namespace(condition) is np:
        return compute() if condition else otherwise
    return lax.cond(condition, compute, lambda: otherwise)


def rows_where_all(
    test: Callable[[Float[Either, "_row _column"]], Bool[Either, "_row _column"]], values: Float[Either, "row column"]
) -> Bool[Either, " row"]:
    """The rows in which every value passes a test that few rows pass. NumPy drops most after their first values."""
    if not isinstance(values, np.ndarray):
        return test(values).all(axis=1)
    passed = test(values[:, :_FIRST_COLUMNS]).all(axis=1)
    passed[passed] = test(values[passed]).all(axis=1)
    return passed
