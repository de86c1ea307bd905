"""Where tiles run: on which devices, in how many threads, and in which process."""

import math
import pickle
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxvpc._numerics.backend import Backend, current_backend
from jaxvpc._numerics.capacity import cores
from jaxvpc._numerics.unstable import chosen_device, from_all_processes

T = TypeVar("T")
_GATHERED_UNIT = 1024


def backend_for(mesh: Mesh | None) -> Backend:
    """The backend of the work that is placed on this mesh, or without one on JAX's default device."""
    return current_backend(None if mesh is None else mesh.local_devices[0])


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
