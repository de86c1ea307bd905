"""Where tiles run: on which devices, in how many threads, and in which process."""

import math
import os
import pickle
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxvpc._numerics.backend import Backend, current_backend
from jaxvpc._numerics.unstable import chosen_device, from_all_processes

T = TypeVar("T")
_ASSUMED_MEMORY = 2**33
"""Of a device that does not tell its own."""
_VECTOR_EXCESS = 32
"""How many times its usual number of values a tile may hold, in order to fill the processor's vectors."""
_GATHERED_UNIT = 1024


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def device_memory() -> int | None:
    """The bytes that JAX may use on the smallest of this process's devices, if they tell."""
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices()]
    return min(filter(None, limits), default=None)


def backend_for(mesh: Mesh | None) -> Backend:
    """The backend of the work that is placed on this mesh, or without one on JAX's default device."""
    return current_backend(None if mesh is None else mesh.local_devices[0])


def default_tile(values: int) -> int:
    """Replicates per tile, for this many values each: a power of two.

    It ignores the count, so that one kernel serves all counts.
    """
    backend = current_backend()
    room = backend.tile_values
    if backend.bytes_per_value is not None:
        tiles_at_once = backend.threads_per_device or cores()
        room = min(room, (device_memory() or _ASSUMED_MEMORY) // (tiles_at_once * backend.bytes_per_value))
    filling_vectors = min(backend.vector_tile, _VECTOR_EXCESS * room // values)
    fitting = min(max(room // values, filling_vectors, 1), backend.largest_tile)
    return 1 << (fitting.bit_length() - 1)


def workers(mesh: Mesh | None = None, threads: int | None = None) -> list[jax.Device | None]:
    """The device of each host thread. None is JAX's default, which a lone device keeps so as to share kernels."""
    devices: list[jax.Device | None] = [*(jax.local_devices() if mesh is None else mesh.local_devices)]
    if mesh is None and (chosen_device() is not None or len(devices) == 1):
        devices = [chosen_device()]
    if threads is None:
        per_device = backend_for(mesh).threads_per_device
        threads = max(cores(), len(devices)) if per_device is None else per_device * len(devices)
    return [devices[i % len(devices)] for i in range(threads)]


def require_mesh(mesh: object) -> None:
    """Refuse what is neither None nor a mesh that all processes take part in."""
    if not isinstance(mesh, Mesh | None):
        raise TypeError('mesh= takes a jax.sharding.Mesh, such as Mesh(jax.devices(), "replicate").')
    if mesh is not None and len({device.process_index for device in mesh.devices.flat}) != jax.process_count():
        raise ValueError(f"The mesh must have a device of each of the {jax.process_count()} processes.")


def across_processes(mesh: Mesh, work: Callable[[range], T], numbers: range, tile: int) -> list[tuple[range, T]]:
    """Give each process whole tiles in proportion to its devices, and all of them every result.

    A failure in one is raised in all, so that none waits for ever.
    """
    devices_so_far = np.cumsum(np.bincount([device.process_index for device in mesh.devices.flat]))
    tiles = len(numbers[::tile])
    stops = (tiles * devices_so_far // devices_so_far[-1] * tile).tolist()
    shares = [numbers[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
    own = shares[jax.process_index()]
    outcome: T | Exception | None
    try:
        outcome = work(own) if own else None
    except Exception as error:
        outcome = error
    results = []
    for share, gathered in zip(shares, _gathered(outcome), strict=True):
        if isinstance(gathered, Exception):
            raise gathered
        if share:
            results.append((share, cast(T, gathered)))
    return results


def _gathered(value: T) -> list[T]:
    """Each process's value. They go as bytes, since they differ in size and float64 must survive JAX's float32."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    # The length is counted in larger units, so that it fits an int32. A pickle ignores the padding after it.
    units = np.array([math.ceil(len(data) / _GATHERED_UNIT)], np.int32)
    longest = int(np.max(from_all_processes(units))) * _GATHERED_UNIT
    return [pickle.loads(row) for row in from_all_processes(np.pad(data, (0, longest - len(data))))]
