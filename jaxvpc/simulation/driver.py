"""One pass over a source's replicates: among processes, from a checkpoint, and tile by tile."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, PyTree

from jaxvpc._numerics.arrays import float_dtype
from jaxvpc.errors import require_count
from jaxvpc.files import FilePath
from jaxvpc.simulation.runtime.checkpoint import resume
from jaxvpc.simulation.runtime.devices import across_processes, require_mesh, workers
from jaxvpc.simulation.runtime.kernels import fingerprint
from jaxvpc.simulation.runtime.tiles import Stack, run_tiles
from jaxvpc.simulation.sources import NotFinite, Simulated, Source


class Driver:
    def __init__(
        self,
        mesh: Mesh | None = None,
        threads: int | None = None,
        progress: bool | None = None,
        checkpoint: FilePath | None = None,
    ) -> None:
        require_mesh(mesh)
        self.mesh, self.progress, self.shared = mesh, progress, mesh is not None and jax.process_count() > 1
        self.threads = None if threads is None else require_count("threads", threads, 4096)
        self.checkpoint = None if checkpoint is None else Path(checkpoint).expanduser()

    def run(self, source: Source, work: Callable[[int], Any], places: range, *, add: bool = False) -> Any:
        """In this process. ``work`` takes the place in the source at which a tile starts."""
        try:
            return run_tiles(
                lambda start: work(places.start + start),
                count=len(places),
                tile=source.size,
                devices=workers(self.mesh, self.threads),
                progress=self.progress,
                add=add,
            )
        except NotFinite as failure:
            assert isinstance(source, Simulated)
            raise source.failure(failure.start) from None

    def values(self, source: Source, numbers: range) -> Float[np.ndarray, "replicate observation"]:
        return self.run(source, source.tile, _places(source, numbers))

    def shares(self, source: Source, work: Callable[[range], Any]) -> list[tuple[range, Any]]:
        """Each process's replicates, and its result for them."""
        if self.mesh is None or not self.shared:
            return [(source.numbers, work(source.numbers))]
        return across_processes(self.mesh, work, source.numbers, source.size)

    def total(self, source: Source, work: Callable[[int], Any]) -> Any:
        parts = self.shares(source, lambda own: self.run(source, work, _places(source, own), add=True))
        return functools.reduce(functools.partial(jax.tree.map, np.add), (part for _, part in parts))

    def stack(self, source: Source, function: Callable[[Any], PyTree], pure: Callable[[Any], PyTree] | None) -> PyTree:
        def compute(numbers: range) -> PyTree:
            return self.run(source, lambda start: function(source.tile(start)), _places(source, numbers))

        if self.checkpoint is None or pure is None:
            parts = self.shares(source, compute)
        else:
            source, run = source.identified()
            folder = self.checkpoint / _name(run, pure, len(source.study.dv))
            size = 4 * source.size * len(workers(self.mesh, self.threads))
            parts = self.shares(source, lambda own: resume(folder, own, compute, size))
        if len(parts) == 1:
            return parts[0][1]
        whole = Stack(source.count)
        for numbers, part in parts:
            whole.keep(numbers.start - source.first, len(numbers), part)
        return whole.result


def _places(source: Source, numbers: range) -> range:
    return range(numbers.start - source.first, numbers.stop - source.first)


def _name(run: str | None, pure: Callable[[Any], PyTree], observations: int) -> str:
    """Whatever would change the summaries changes this."""
    one = jax.ShapeDtypeStruct((1, observations), float_dtype())
    names = run, fingerprint(jax.jit(lambda y: pure(y)), one)
    if None in names:
        raise ValueError("checkpoint= cannot tell whether a function that calls back into Python has changed.")
    return hashlib.sha256(repr(names).encode()).hexdigest()[:32]
