"""Where the code runs, as a value.

A backend decides how the work is laid out and cut up, and so how fast it goes. It never decides a result, beyond
rounding, so a CPU can build and run the accelerator's program.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax

from jaxvpc._numerics import unstable


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The choices that suit a program to one kind of device.

    Get one from ``Backend.for_platform``, and vary it with ``dataclasses.replace``. A *lane* is a row of the dosing
    walk, which holds one subject or several short ones, and a *tile* is the replicates that are simulated at once.

    Args:
        block_values: Steps × lanes × replicates that are walked together in a closed form. None walks all at once.
        stepped_lanes: Lanes × replicates that take an ODE's steps together, and so wait for the slowest. None is all.
        batch_values: About how many random numbers are drawn at once. None draws a whole tile's.
        tile_values: Observations × replicates in a tile.
        largest_tile: The most replicates in a tile.
        vector_tile: This many replicates fill the processor's vectors, and are worth exceeding ``tile_values`` for.
        bytes_per_value: What each value of a tile takes of the device's memory. None sets no limit by memory.
        threads_per_device: Host threads that feed each device. None is a thread for each core.
        barriers: Whether XLA is told to store the values that it would otherwise compute again for each use.
        fused_loops: Whether an ODE's loop is compiled as one kernel, where it runs on a CPU.
        cpu_compiler_options: Whether kernels are compiled with XLA's options for a CPU, where the library can choose.
        numpy_summaries: Whether tiles go to NumPy to be summarised, which sorts faster than XLA does on a CPU.
    """

    block_values: int | None
    stepped_lanes: int | None
    batch_values: int | None
    tile_values: int
    largest_tile: int
    vector_tile: int
    bytes_per_value: int | None
    threads_per_device: int | None
    barriers: bool
    fused_loops: bool
    cpu_compiler_options: bool
    numpy_summaries: bool

    @staticmethod
    def for_platform(platform: str) -> "Backend":
        """The backend that a platform gets unless another is chosen.

        Args:
            platform: ``"cpu"``, ``"gpu"``, ``"cuda"``, ``"rocm"`` or ``"tpu"``.

        Returns:
            The CPU's backend, or the one that all accelerators share.
        """
        if platform not in _PLATFORMS:
            raise ValueError(f"There is no platform {platform!r}. Choose one of {', '.join(_PLATFORMS)}.")
        return backend_of(platform)


_PLATFORMS = ("cpu", "gpu", "cuda", "rocm", "tpu")

CPU = Backend(
    block_values=2**15,  # These three sizes keep the tables in the cache.
    batch_values=2**12,
    tile_values=2**19,
    stepped_lanes=64,
    largest_tile=256,
    vector_tile=16,
    bytes_per_value=None,
    threads_per_device=None,  # XLA does not spread small loops over the cores.
    barriers=True,
    fused_loops=True,
    cpu_compiler_options=True,
    numpy_summaries=True,
)

ACCELERATOR = Backend(
    block_values=None,
    batch_values=None,
    tile_values=2**26,
    stepped_lanes=None,
    largest_tile=4096,
    vector_tile=1,
    bytes_per_value=256,  # 32 temporaries in float64.
    threads_per_device=2,  # One fetches its summaries while the other's tile runs.
    barriers=True,
    fused_loops=False,
    cpu_compiler_options=False,
    numpy_summaries=False,
)

# Both this and the default device are part of jit's cache key, so a program is never reused for another backend.
_CHOICE = unstable.thread_setting()


def backend_of(platform: str) -> Backend:
    """Any platform but the CPU counts as an accelerator, those of JAX's plugins included."""
    return CPU if platform == "cpu" else ACCELERATOR


def chosen_backend() -> Backend | None:
    """That of ``use_backend``, or None."""
    return _CHOICE.value


def current_backend(device: jax.Device | None = None) -> Backend:
    """The backend that was chosen, or else that of ``device``, by default the one on which JAX now places work."""
    if (chosen := chosen_backend()) is not None:
        return chosen
    placed: jax.Device | str = device or unstable.chosen_device() or jax.default_backend()
    return backend_of(placed if isinstance(placed, str) else placed.platform)


def use_backend(backend: Backend | str) -> AbstractContextManager[None]:
    """Build programs for this backend inside a ``with`` block, whichever device is to run them.

    It holds in this thread, and in the threads that the library starts from it.

    Args:
        backend: A ``Backend``, or a platform as for ``Backend.for_platform``.

    Returns:
        A context manager.
    """
    if not isinstance(backend, Backend | str):
        raise TypeError(f'use_backend takes a Backend or a platform, such as "cuda", not {type(backend).__name__}.')
    return _CHOICE(Backend.for_platform(backend) if isinstance(backend, str) else backend)
