"""Compile a function that the driver calls once for each tile."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxvpc._numerics import unstable
from jaxvpc._numerics.arrays import on_cpu, shape_of
from jaxvpc._numerics.unstable import chosen_device

_SHARED: dict[str, Callable[..., Any]] = {}
_MOST_SHARED = 32


def compiled(function: Callable[..., Any]) -> Callable[..., Callable[[Any], Any]]:
    """``compiled(f)(*fixed)(x)`` is ``f(x, *fixed)`` under ``jit``, with all but arrays static.

    The fixed arguments are taken apart once, since each call holds Python's lock while it does that. They go
    to each device once.
    """

    def flat(varying: Any, arrays: list[Any], tree: Any, static: tuple[Any, ...]) -> Any:
        leaves = [array if value is None else value for array, value in zip(arrays, static, strict=True)]
        return function(varying, *jax.tree.unflatten(tree, leaves))

    flat.__name__ = function.__name__

    @functools.cache
    def jitted() -> Any:
        return unstable.tuned_jit(flat, static_argnums=(2, 3), for_cpu=on_cpu())

    def bind(*fixed: Any) -> Callable[[Any], Any]:
        leaves, tree = jax.tree.flatten(fixed)
        arrays = [unstable.strongly_typed(leaf) if eqx.is_array(leaf) else None for leaf in leaves]
        static = tuple(leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True))
        kernel, placed = jitted(), functools.cache(lambda device: jax.device_put(arrays, device))
        if on_cpu() and jax.local_device_count() == 1:
            return lambda varying: kernel(varying, arrays, tree, static)
        return lambda varying: kernel(varying, placed(chosen_device()), tree, static)

    return bind


def fingerprint(jitted: Any, *arguments: Any) -> str | None:
    """Of all that a function computes, its constants included. None if it calls back into Python or cannot be read."""
    program = unstable.text_and_constants(jitted, *arguments)
    return None if program is None or "callback" in program[0] else digest(*program)


def digest(text: str, arrays: Iterable[Any]) -> str:
    """Of some text, and of the types, shapes and values of some arrays."""
    total = hashlib.sha256(text.encode())
    for array in arrays:
        is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        values = np.asarray(jax.random.key_data(array) if is_key else array)
        total.update(f"{values.dtype}{values.shape}".encode() + values.tobytes())
    return total.hexdigest()


def tile_function(function: Callable[..., PyTree], *, numpy: bool = True) -> Callable[..., PyTree]:
    """Compile a function of whole tiles, unless one that computes the same has been.

    If it takes NumPy arrays too, a CPU gives it those instead: they sort several times faster, and need no compilation.
    """
    if numpy and on_cpu():
        return lambda *tiles: function(*(None if tile is None else np.asarray(tile) for tile in tiles))

    @functools.cache
    def kernel(*shapes: Any) -> Callable[..., PyTree]:
        own = jax.jit(lambda *tiles: function(*tiles))
        name = fingerprint(own, *shapes)
        if name is None:
            return own
        for oldest in list(_SHARED)[:-_MOST_SHARED]:
            _SHARED.pop(oldest, None)
        # The results' structure is no part of the fingerprint.
        return _SHARED.setdefault(f"{name}{jax.tree.structure(own.eval_shape(*shapes))}", own)

    return lambda *tiles: kernel(*jax.tree.map(shape_of, tiles))(*tiles)
