"""Where tiles run: on which devices, in how many threads, and in which process."""

import os
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxvpc._numerics.arrays import on_cpu
from jaxvpc._numerics.unstable import chosen_device, from_all_processes

_CPU_VALUES, _CPU_TILE = 2**19, 256
_ACCELERATOR_VALUES, _ACCELERATOR_TILE = 2**26, 4096
_ACCELERATOR_THREADS = 2
"""One fetches its summaries while the other's tile runs."""
_BYTES_PER_VALUE = 256
"""Allows for 32 temporaries in float64."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def device_memory() -> int | None:
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices()]
    return min(filter(None, limits), default=None)


def default_tile(values: int) -> int:
    """Replicates per tile, for this many values each. It ignores the count, so one kernel serves all counts."""
    if on_cpu():
        # Up to 16 replicates are worth leaving the cache for: they fill the processor's vectors.
        fitting = min(max(_CPU_VALUES // values, min(16, 32 * _CPU_VALUES // values)), _CPU_TILE)
    else:
        room = (device_memory() or 2**33) // (_ACCELERATOR_THREADS * _BYTES_PER_VALUE)
        fitting = min(min(room, _ACCELERATOR_VALUES) // values, _ACCELERATOR_TILE)
    return 1 << (max(fitting, 1).bit_length() - 1)


def workers(mesh: Mesh | None = None, threads: int | None = None) -> list[Any]:
    """The device of each host thread. None is JAX's default, which a lone device keeps so as to share kernels.

    XLA does not spread small loops over a CPU's cores, so there each core gets a thread.
    """
    devices: list[Any] = jax.local_devices() if mesh is None else mesh.local_devices
    if mesh is None and (chosen_device() is not None or len(devices) == 1):
        devices = [chosen_device()]
    usual = max(cores(), len(devices)) if on_cpu() else _ACCELERATOR_THREADS * len(devices)
    return [devices[i % len(devices)] for i in range(threads or usual)]


def require_mesh(mesh: Any) -> None:
    if not isinstance(mesh, Mesh | None):
        raise TypeError('mesh= takes a jax.sharding.Mesh, such as Mesh(jax.devices(), "replicate").')
    if mesh is not None and len({device.process_index for device in mesh.devices.flat}) != jax.process_count():
        raise ValueError(f"The mesh must have a device of each of the {jax.process_count()} processes.")


def across_processes(mesh: Mesh, work: Callable[[range], Any], numbers: range, tile: int) -> list[tuple[range, Any]]:
    """Give each process whole tiles in proportion to its devices, and all of them every result.

    A failure in one is raised in all, so that none waits for ever.
    """
    owners = np.cumsum(np.bincount([device.process_index for device in mesh.devices.flat]))
    stops = (len(numbers[::tile]) * owners // owners[-1] * tile).tolist()
    shares = [numbers[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
    own = shares[jax.process_index()]
    try:
        outcome = work(own) if own else None
    except Exception as error:
        outcome = error
    outcomes = _gathered(outcome)
    for failure in (x for x in outcomes if isinstance(x, Exception)):
        raise failure
    return [(share, x) for share, x in zip(shares, outcomes, strict=True) if share]


def _gathered(value: Any) -> list[Any]:
    """As bytes, since the shares differ in size and float64 sums must survive JAX's float32."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(np.max(from_all_processes(np.array([-(-len(data) // 1024)], np.int32)))) * 1024
    return [pickle.loads(row) for row in from_all_processes(np.pad(data, (0, longest - len(data))))]
