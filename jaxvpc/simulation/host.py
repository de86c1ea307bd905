"""The host's pass over a source's replicates: among processes, from a checkpoint, and tile by tile."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, PyTree

from jaxvpc._numerics.arrays import float_dtype
from jaxvpc._numerics.backend import Backend
from jaxvpc.errors import require_count
from jaxvpc.files import FilePath
from jaxvpc.simulation.dataset import Censoring, DataSet
from jaxvpc.simulation.driver import Driver
from jaxvpc.simulation.runtime.checkpoint import resume
from jaxvpc.simulation.runtime.devices import across_processes, backend_for, require_mesh, workers
from jaxvpc.simulation.runtime.kernels import fingerprint
from jaxvpc.simulation.runtime.tile_functions import TileFunction, to_numpy
from jaxvpc.simulation.runtime.tiles import Stack, compiling_alongside, run_tiles
from jaxvpc.simulation.sources import Simulated, Source, Stored, padded

T = TypeVar("T")


class FailedTile(Exception):
    """Stops the threads at a tile in which a replicate failed. The calling thread then has the source explain it."""

    def __init__(self, start: int) -> None:
        self.start = start


class HostDriver(Driver):
    """Runs tiles in threads, and gives NumPy arrays. A replicate that fails is a ``SimulationError``.

    The arguments are those of ``Replicates``.
    """

    def __init__(
        self,
        mesh: Mesh | None = None,
        threads: int | None = None,
        progress: bool | None = None,
        checkpoint: FilePath | None = None,
    ) -> None:
        require_mesh(mesh)
        self.mesh, self.progress = mesh, progress
        self.threads = None if threads is None else require_count("threads", threads, 4096)
        self.checkpoint = None if checkpoint is None else Path(checkpoint).expanduser()

    @property
    def backend(self) -> Backend:
        return backend_for(self.mesh)

    @property
    def shared(self) -> bool:
        """Whether other processes take part, so that all must run the same checks in the same order."""
        return self.mesh is not None and jax.process_count() > 1

    def stack(self, source: Source, censoring: Censoring | None, function: TileFunction) -> PyTree:
        if self.checkpoint is None:
            return self.stack_tiles(source, _tile_work(self.backend, source, censoring, function))
        source, run = source.identified()
        folder = self.checkpoint / _checkpoint_name(run, censoring, function, source)
        work, least = (
            _tile_work(self.backend, source, censoring, function),
            4 * source.size * len(workers(self.mesh, self.threads)),
        )

        def resumed(own: range) -> PyTree:
            return resume(folder, own, lambda numbers: self._run(source, work, numbers), least)

        return _joined(source, self.shares(source, resumed))

    def total(self, source: Source, censoring: Censoring | None, function: TileFunction) -> PyTree:
        work = _tile_work(self.backend, source, censoring, function, adds=True)
        return self.add_tiles(source, lambda start: jax.tree.map(_widened, work(start)))

    def apply(self, source: Source, function: TileFunction, data: DataSet) -> PyTree:
        call, size = function.on_host(self.backend), source.size

        def work(start: int) -> PyTree:
            tile = data.rows(slice(start, start + size))
            # A kernel gets a full tile. So one serves these and the replicates, and equal data give equal summaries.
            return call(tile if function.runs_in_numpy(self.backend) else padded(tile, size))

        devices = workers(self.mesh, self.threads)
        return run_tiles(work, count=len(data.values), tile=size, devices=devices, progress=False)

    def values(self, source: Source) -> Float[np.ndarray, "replicate observation"]:
        """In this process alone."""
        if isinstance(source, Stored):
            return source.y[source.first : source.numbers.stop]
        return self._run(source, functools.partial(sound_values, source), source.numbers)

    def pred(self, source: Source) -> Float[np.ndarray, " observation"]:
        if not isinstance(source, Simulated) or source.has_pred:
            return source.pred
        with compiling_alongside(lambda: source.tile(0)):
            return source.pred

    def known_pred(self, source: Source) -> Float[np.ndarray, " observation"]:
        return self.pred(source)

    def stack_tiles(self, source: Source, work: Callable[[int], PyTree]) -> PyTree:
        """Stack a function of the place at which each tile starts, over all processes."""
        return _joined(source, self.shares(source, lambda own: self._run(source, work, own)))

    def add_tiles(self, source: Source, work: Callable[[int], PyTree]) -> PyTree:
        """Add up such a function, in the order of the tiles."""
        parts = self.shares(source, lambda own: self._run(source, work, own, add=True))
        return functools.reduce(functools.partial(jax.tree.map, np.add), (part for _, part in parts))

    def shares(self, source: Source, work: Callable[[range], T]) -> list[tuple[range, T]]:
        """The numbers of each process's replicates, and its result for them."""
        if self.mesh is None or not self.shared:
            return [(source.numbers, work(source.numbers))]
        return across_processes(self.mesh, work, source.numbers, source.size)

    def _run(self, source: Source, work: Callable[[int], PyTree], numbers: range, *, add: bool = False) -> PyTree:
        """These replicates, in this process."""
        try:
            return run_tiles(
                lambda start: work(numbers.start - source.first + start),
                count=len(numbers),
                tile=source.size,
                devices=workers(self.mesh, self.threads),
                progress=self.progress,
                add=add,
            )
        except FailedTile as failure:
            raise source.failure(failure.start) from None


def sound_values(source: Source, start: int) -> Float[np.ndarray, "replicate observation"]:
    """A tile's values on the host."""
    data = to_numpy(source.tile(start))
    _require_sound(source, start, data)
    return data.values


def _require_sound(source: Source, start: int, data: DataSet) -> None:
    if np.asarray(data.failed)[: source.count - start].any():
        raise FailedTile(start)


def _tile_work(
    backend: Backend, source: Source, censoring: Censoring | None, function: TileFunction, *, adds: bool = False
) -> Callable[[int], PyTree]:
    """From the place at which a tile starts to the function's result. If it ``adds``, it is told each row's place."""
    call, in_numpy = function.on_host(backend), function.runs_in_numpy(backend)
    censor = (
        None if censoring is None else TileFunction(Censoring.__call__, censoring, takes_numpy=True).on_host(backend)
    )

    def work(start: int) -> PyTree:
        data = source.tile(start)
        places = np.arange(start, start + source.size, dtype=np.int32)
        if in_numpy:
            # The tile is on the host already, and NumPy would warn of a failed replicate's values.
            data = to_numpy(data)
            _require_sound(source, start, data)
            if source.count - start < source.size:
                data, places = data.rows(slice(source.count - start)), places[: source.count - start]
        data = data if censor is None else censor(data)
        result = call(data, np.where(places < source.count, places, -1)) if adds else call(data)
        if not in_numpy:
            # The status comes back with the summaries, so no kernel waits for it.
            result = to_numpy(result)
            _require_sound(source, start, data)
        return result

    return work


def _widened(part: np.ndarray) -> np.ndarray:
    """Sums over many tiles keep their digits, and counts do not overflow."""
    return np.asarray(part, np.float64 if np.asarray(part).dtype.kind == "f" else np.int64)


def _joined(source: Source, parts: list[tuple[range, PyTree]]) -> PyTree:
    if len(parts) == 1:
        return parts[0][1]
    whole = Stack(source.count)
    for numbers, part in parts:
        whole.keep(numbers.start - source.first, len(numbers), part)
    return whole.result


def _checkpoint_name(run: str | None, censoring: Censoring | None, function: TileFunction, source: Source) -> str:
    """Whatever would change the summaries changes this. It is for a tile of one, so the tile's size does not."""
    values = jax.ShapeDtypeStruct((1, len(source.study.dv)), float_dtype())
    moments = values if isinstance(source, Simulated) and not source.residuals else None
    one = DataSet(values, jax.ShapeDtypeStruct((1,), bool), residual_variance=moments)  # type: ignore[arg-type]
    names = run, fingerprint(jax.jit(lambda data: function(data if censoring is None else censoring(data))), one)
    if None in names:
        raise ValueError(
            "checkpoint= cannot tell whether this run has changed: a function calls back into Python, or this version "
            "of JAX is too new to be read."
        )
    return hashlib.sha256(repr(names).encode()).hexdigest()[:32]
