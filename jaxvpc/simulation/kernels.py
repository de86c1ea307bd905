"""Compile a function that the driver calls once for each tile."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from jaxvpc.arrays import on_cpu


def compiled(function: Callable[..., Any]) -> Callable[..., Callable[[Any], Any]]:
    """``compiled(f)(*fixed)(x)`` is ``f(x, *fixed)`` under ``jit``, with all but arrays static.

    The fixed arguments are taken apart once, since each call holds Python's lock while it does that.
    """

    def flat(varying: Any, arrays: list[Any], tree: Any, static: tuple[Any, ...]) -> Any:
        leaves = [array if value is None else value for array, value in zip(arrays, static, strict=True)]
        return function(varying, *jax.tree.unflatten(tree, leaves))

    flat.__name__ = function.__name__

    @functools.cache
    def jitted() -> Any:
        return jax.jit(flat, static_argnums=(2, 3), compiler_options=_cpu_options() if on_cpu() else None)

    def bind(*fixed: Any) -> Callable[[Any], Any]:
        leaves, tree = jax.tree.flatten(fixed)
        arrays = [_strongly_typed(leaf) if eqx.is_array(leaf) else None for leaf in leaves]
        static = tuple(leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True))
        kernel = jitted()
        return lambda varying: kernel(varying, arrays, tree, static)

    return bind


def _cpu_options() -> dict[str, Any]:
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if jax.__version_info__ < (0, 11):
        # These versions drop optimisation barriers before they fuse, and so repeat the work behind them.
        # Their emitter for small loops cannot take a barrier.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    return options


def _strongly_typed(leaf: Any) -> Any:
    """A weakly typed scalar would compile the kernel again."""
    return leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf
