"""Small array helpers that the pure-JAX layers share."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

T = TypeVar("T")


def float_dtype() -> np.dtype:
    """float64 where JAX has it turned on, and float32 otherwise."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def epsilon() -> float:
    return float(np.finfo(float_dtype()).eps)


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_leaves(tree: T) -> T:
    """Make each number a floating-point array, which ``grad`` reaches and ``jit`` does not specialise on.

    Python's numbers are kept in float64, so that it does not matter when JAX's precision is set.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Real) and not isinstance(leaf, bool):
            return np.asarray(leaf, np.float64)
        return leaf

    return jax.tree.map(convert, tree)


def as_float(tree: T) -> T:
    """Bring all floating-point leaves to the working precision."""

    def convert(leaf: Any) -> Any:
        return jnp.asarray(leaf, float_dtype()) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(convert, tree)


def stored(tree: T) -> T:
    """Have XLA compute these values once and store them, where it would recompute them for each use."""
    return jax.lax.optimization_barrier(tree)


def lookup(tables: T, index: Any) -> T:
    """Rows of tables shaped (row, replicate), by an index shaped (..., replicate). Either may have one column."""

    def rows(table: Array) -> Array:
        if index.shape[-1] == 1:
            return table.at[index[..., 0]].get(mode="promise_in_bounds", wrap_negative_indices=False)
        column = jnp.broadcast_to(jnp.arange(table.shape[1], dtype=index.dtype), index.shape)
        return table.at[index, column].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(lambda table: rows(jnp.asarray(table)), tables)


def polynomial(x: Float[Array, "*shape"], coefficients: Sequence[float]) -> Float[Array, "*shape"]:
    """Estrin's scheme, from the constant term up. Its short dependency chains keep a CPU's units busy."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]
