"""Refuse to trace a call that builds tables on the host, and name the pure call to use."""

import jax
import numpy as np

from jaxvpc._numerics.arrays import is_concrete


def require_host(name: str, pure: str, *arguments: object) -> None:
    """Raise if ``name`` was given a tracer, or is being called under ``jit``."""
    # Under jit every JAX operation gives a tracer, even on plain values. This one compiles nothing otherwise.
    if not is_concrete((arguments, jax.device_put(np.int32(0)))):
        raise TypeError(f"{name} runs on the host, and cannot be called under jit, vmap, scan or grad. Use {pure}.")
