"""Compile a function that the driver calls once for each tile."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, ArrayLike, PyTree

from jaxvpc._numerics import unstable
from jaxvpc._numerics.backend import current_backend

T = TypeVar("T")


def compiled(function: Callable[..., T]) -> Callable[..., Callable[[PyTree], T]]:
    """``compiled(f)(*fixed)(x)`` is ``f(x, *fixed)`` under ``jit``, with all but arrays static.

    The fixed arguments are taken apart once, since each call holds Python's lock while it does that. They go
    to each device once.
    """

    def flat(varying: PyTree, arrays: list[Array | None], tree: PyTreeDef, static: tuple[Hashable, ...]) -> T:
        leaves = [array if value is None else value for array, value in zip(arrays, static, strict=True)]
        return function(varying, *jax.tree.unflatten(tree, leaves))

    flat.__name__ = function.__name__

    @functools.cache
    def jitted(for_cpu: bool) -> Callable[..., T]:
        return unstable.tuned_jit(flat, static_argnums=(2, 3), for_cpu=for_cpu)

    def bind(*fixed: PyTree) -> Callable[[PyTree], T]:
        leaves, tree = jax.tree.flatten(fixed)
        arrays = [unstable.strongly_typed(leaf) if eqx.is_array(leaf) else None for leaf in leaves]
        static = tuple(leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True))
        placed = functools.cache(lambda device: jax.device_put(arrays, device))
        # A lone CPU reads the host's arrays where they are.
        in_place = [device.platform for device in jax.local_devices()] == ["cpu"]

        def call(varying: PyTree) -> T:
            # The thread that calls has the device, and so the backend.
            kernel = jitted(current_backend().cpu_compiler_options)
            return kernel(varying, arrays if in_place else placed(unstable.chosen_device()), tree, static)

        return call

    return bind


def fingerprint(jitted: Callable[..., object], *arguments: PyTree) -> str | None:
    """A hash of all that a jitted function computes, its constants included.

    None if it calls back into Python, or cannot be read.
    """
    program = unstable.text_and_constants(jitted, *arguments)
    return None if program is None or "callback" in program[0] else digest(*program)


def digest(text: str, arrays: Iterable[ArrayLike]) -> str:
    """A hash of some text, and of the types, shapes and values of some arrays."""
    total = hashlib.sha256(text.encode())
    for array in arrays:
        is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        values = np.asarray(jax.random.key_data(array) if is_key else array)
        total.update(f"{values.dtype}{values.shape}".encode() + values.tobytes())
    return total.hexdigest()
