"""A call that is traced again once JAX knows more: how many keys ``vmap`` has, or which platform it is lowered for.

The best layout depends on both, and a function that is being traced can see neither. So the call goes into the
caller's program as one operation, which holds the function beside its trace. ``vmap`` and lowering ask the function for
a better trace. Differentiation opens the operation, and works on the trace that it has.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key, PyTree, Shaped

from jaxvpc._numerics import unstable
from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.backend import backend_of, chosen_backend, current_backend, use_backend

T = TypeVar("T")


def call_for_platform(function: Callable[..., Array], *arguments: PyTree) -> Shaped[Array, "..."]:
    """``function(*arguments)``, on the backend of the platform that the caller's program is lowered for."""
    if is_concrete(arguments):
        return function(*arguments)
    tracers, rebuild = _take_tracers(arguments)
    return _Call(lambda *tracers: function(*rebuild(tracers)), by_key=False).bind(tracers)


def call_for_keys(
    function: Callable[..., Array], keys: Key[Array, " replicate"], *arguments: PyTree
) -> Shaped[Array, "replicate ..."]:
    """As ``call_for_platform``, for ``function(keys, *arguments)``. Under ``vmap`` it gets all the keys in one call.

    It must take any number of keys, and each row of its result must depend on that row's key alone.
    """
    tracers, rebuild = _take_tracers(arguments)
    return _Call(lambda keys, *tracers: function(keys, *rebuild(tracers)), by_key=True).bind([keys, *tracers])


def _take_tracers(tree: T) -> tuple[list[Array], Callable[[Sequence[Array]], T]]:
    """A pytree's traced leaves, and a function that puts others in their places. It keeps no tracer itself."""
    leaves, structure = jax.tree.flatten(tree)
    # Copies, since the caller may change an array before a later trace, and since JAX fixes an array's precision when
    # a trace first closes over it.
    leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    known = [leaf if is_concrete(leaf) else None for leaf in leaves]

    def rebuild(tracers: Sequence[Array]) -> T:
        given = iter(tracers)
        return jax.tree.unflatten(structure, [next(given) if leaf is None else leaf for leaf in known])

    return [leaf for leaf, value in zip(leaves, known, strict=True) if value is None], rebuild


class _Call:
    """A function of arrays, with the settings under which it was called: its rules may run long after.

    Args:
        by_key: The first argument holds keys, whose first axis is the result's and may have any length.
    """

    def __init__(self, function: Callable[..., Array], *, by_key: bool) -> None:
        self._function, self._by_key = function, by_key
        self._backend, self._chosen = current_backend(), chosen_backend() is not None
        self._as_called = unstable.with_jax_settings(lambda step: step(), unstable.chosen_device())

    def __repr__(self) -> str:
        return "keys" if self._by_key else "platform"

    def bind(self, arrays: Sequence[Array]) -> Array:
        """Call the function, as one operation."""
        return unstable.call_with_rules(self._function, arrays, self)

    def batched(self, arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
        """The result under ``vmap``, and its mapped axis."""
        return self._as_called(functools.partial(self._batched, arrays, axes))

    def _batched(self, arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
        if self._by_key and axes[0] is not None and all(axis is None for axis in axes[1:]):
            keys = jnp.moveaxis(arrays[0], axes[0], 0)
            rows = self.bind([keys.reshape(-1, *keys.shape[2:]), *arrays[1:]])
            return rows.reshape(*keys.shape[:2], *rows.shape[1:]), 0
        if not self._by_key:
            return _Call(jax.vmap(self._function, tuple(axes)), by_key=False).bind(arrays), 0
        # The keys' own axis stays first, so that an outer vmap over keys can still lengthen it.
        if axes[0] is not None:
            arrays, axes = [jnp.moveaxis(arrays[0], axes[0], 1), *arrays[1:]], [1, *axes[1:]]
        return _Call(jax.vmap(self._function, tuple(axes), out_axes=1), by_key=True).bind(arrays), 1

    def lowered(self, platforms: Sequence[str], devices: int) -> Callable[..., Array] | None:
        """The function to lower in place of the trace, or None if the trace suits these platforms and devices."""
        backends = {backend_of(platform) for platform in platforms}
        backend = backends.pop() if len(backends) == 1 and not self._chosen else self._backend
        # The compiler can share out a plain vmap among devices, and would repeat a loop over tiles on each.
        spread = self._by_key and devices > 1
        if backend == self._backend and not spread:
            return None

        def on_backend(*arrays: Array) -> Array:
            with use_backend(backend):
                if spread:
                    return jax.vmap(lambda key: self._function(key[None], *arrays[1:])[0])(arrays[0])
                return self._function(*arrays)

        return lambda *arrays: self._as_called(functools.partial(on_backend, *arrays))
