"""Small array helpers that the pure-JAX layers share."""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree, Shaped

from jaxvpc._numerics import unstable
from jaxvpc._numerics.backend import current_backend
from jaxvpc._numerics.either import Either

T = TypeVar("T")
P = ParamSpec("P")
_CACHE_LINE = 8
"""In float64 values."""


def float_dtype() -> np.dtype:
    """float64 where JAX has it turned on, and float32 otherwise."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def epsilon() -> float:
    """The relative spacing of numbers in the working precision."""
    return float(np.finfo(float_dtype()).eps)


def shape_of(array: Either | np.generic) -> jax.ShapeDtypeStruct:
    """The shape and type that an array has once JAX takes it."""
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))


def is_concrete(tree: PyTree) -> bool:
    """Whether no leaf is being traced by ``jit``, ``grad`` or ``vmap``."""
    return not any(isinstance(leaf, unstable.Tracer) for leaf in jax.tree.leaves(tree))


def as_leaves(tree: T) -> T:
    """Make each number a floating-point array, which ``grad`` reaches and ``jit`` does not specialise on.

    Python's numbers are kept in float64, so that it does not matter when JAX's precision is set.
    """

    def convert(leaf: object) -> object:
        if isinstance(leaf, Real) and not isinstance(leaf, bool):
            return np.asarray(leaf, np.float64)
        return leaf

    return jax.tree.map(convert, tree)


def as_float(tree: T) -> T:
    """Bring all floating-point leaves to the working precision."""

    def convert(leaf: object) -> object:
        return jnp.asarray(leaf, float_dtype()) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(convert, tree)


def materialise(tree: T) -> T:
    """Have XLA compute these values once and store them, where it would compute them again for each use."""
    return unstable.barrier(tree) if current_backend().barriers else tree


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """For whatever runs the user's code: accelerators round its matrix products coarsely unless asked not to.

    No backend leaves this out, since any program may be exported for an accelerator. It costs a CPU nothing.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **keywords)

    return call


def as_one_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Have a CPU run a loop of plain arithmetic as one piece of machine code, as XLA does by itself for tiny ones.

    Otherwise each operation is dispatched by itself, which takes as long as its work on 64 lanes.
    """
    if not current_backend().fused_loops:
        return function
    # The hint is for the CPU's compiler alone, so the platform chooses. Through jit, both branches share one trace.
    shared = jax.jit(function)
    hinted = unstable.as_one_cpu_kernel(shared)
    return function if hinted is shared else functools.partial(lax.platform_dependent, cpu=hinted, default=shared)


def in_batches(function: Callable[..., T], *arguments: PyTree[Shaped[Array, "..."]], values: int) -> T:
    """Call a function that takes replicates on its arguments' last axis and returns them on the first.

    It makes about ``values`` numbers for each, and gets as many at a time as the backend's ``batch_values`` allow.
    The first argument is an array with all the replicates. In the others, an axis of length 1 is shared by them.
    """
    count, room = arguments[0].shape[-1], current_backend().batch_values
    # A power of two that divides the count, so that nothing is padded.
    batch = count if room is None else math.gcd(count, max(1 << (room // values).bit_length(), _CACHE_LINE))
    if batch == count:
        return function(*arguments)

    def part(start: Array) -> T:
        def cut(x: Array) -> Array:
            return x if x.shape[-1] == 1 else lax.dynamic_slice_in_dim(x, start, batch, -1)

        return function(*jax.tree.map(cut, arguments))

    parts = lax.map(part, jnp.arange(0, count, batch))
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), parts)


def choose(condition: Bool[ArrayLike, "..."], first: T, second: T) -> T:
    """``jnp.where`` on each pair of leaves. The condition lines up with their leading axes."""

    def one(a: ArrayLike, b: ArrayLike) -> Array:
        extra = max(jnp.ndim(a), jnp.ndim(b)) - jnp.ndim(condition)
        return jnp.where(jnp.reshape(condition, jnp.shape(condition) + (1,) * extra), a, b)

    return jax.tree.map(one, first, second)


def lookup(tables: T, index: Int[Either, "... replicate"]) -> T:
    """Rows of tables shaped (row, replicate), by an index shaped (..., replicate). Either may have one column.

    The index must be in range: nothing checks it. With one column it takes whole rows, which is many times faster.
    """

    def rows(table: Array) -> Array:
        if index.shape[-1] == 1:
            return table.at[index[..., 0]].get(mode="promise_in_bounds", wrap_negative_indices=False)
        column = jnp.broadcast_to(jnp.arange(table.shape[1], dtype=index.dtype), index.shape)
        return table.at[index, column].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(lambda table: rows(jnp.asarray(table)), tables)
