"""A pure function of a tile of data sets, and how the host calls it: in NumPy, or as a kernel that is compiled once."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxvpc._numerics.arrays import full_precision
from jaxvpc._numerics.backend import Backend
from jaxvpc._pinning.snapshot import Snapshot
from jaxvpc.simulation.runtime.kernels import compiled


class TileFunction(NamedTuple):
    """``function(plan, *arguments)``, which is pure, and whose arguments have a row for each data set."""

    function: Callable[..., PyTree]
    """Kernels are filed under it, so it is a module's function or a pinned object's method, and no new closure."""
    plan: PyTree = None
    """Its JAX arrays are arguments of the kernel, so they may change without a new compilation. All else, NumPy arrays
    included, is a constant, which the function may use to slice or to branch."""
    takes_numpy: bool = False
    """Whether the function computes the same from NumPy arrays. A CPU then gives it those: NumPy sorts several times
    faster than XLA does there, and needs no compilation."""
    always_numpy: bool = False
    """Whether the host gives it NumPy arrays on any backend, because it needs float64 whatever JAX's precision."""

    def __call__(self, *arguments: PyTree) -> PyTree:
        """Under tracing."""
        return full_precision(self.function)(self.plan, *arguments)

    def runs_in_numpy(self, backend: Backend) -> bool:
        return self.always_numpy or (self.takes_numpy and backend.numpy_summaries)

    def on_host(self, backend: Backend) -> Callable[..., PyTree]:
        """The function to call for each tile."""
        if self.runs_in_numpy(backend):
            return lambda *arguments: self.function(self.plan, *to_numpy(arguments))
        arrays, rest = eqx.partition(self.plan, lambda leaf: isinstance(leaf, jax.Array))
        kernel = _tile_kernel(self.function, arrays, Constants(rest))
        return lambda *arguments: kernel(arguments)


def to_numpy(tree: PyTree) -> PyTree:
    """On a CPU this copies nothing."""
    return jax.tree.map(np.asarray, tree)


class Constants:
    """The part of a plan that is compiled in. It is compared by value, so that an equal plan finds the same kernel."""

    def __init__(self, tree: PyTree) -> None:
        leaves, structure = jax.tree.flatten(tree)
        self.tree, self._key = tree, (structure, Snapshot(leaves) if leaves else None)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Constants) and self._key == other._key)


@compiled
def _tile_kernel(
    arguments: tuple[PyTree, ...], function: Callable[..., PyTree], arrays: PyTree, constants: Constants
) -> PyTree:
    return TileFunction(function, eqx.combine(arrays, constants.tree))(*arguments)
