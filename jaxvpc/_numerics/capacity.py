"""How much this machine takes at once: its cores, its devices' memory, and so the size of a tile."""

import os

import jax

from jaxvpc._numerics.backend import current_backend

_ASSUMED_MEMORY = 2**33
"""Of a device that does not tell its own."""
_VECTOR_EXCESS = 32
"""How many times its usual number of values a tile may hold, in order to fill the processor's vectors."""


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def device_memory() -> int | None:
    """The bytes that JAX may use on the smallest of this process's devices, if they tell."""
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices()]
    return min(filter(None, limits), default=None)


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
