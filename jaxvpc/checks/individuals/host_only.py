"""Refuse to trace a call that builds tables on the host, and name the pure call to use."""

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc.simulation.traced import is_tracing


def require_host(name: str, pure: str, *arguments: object) -> None:
    """Raise if ``name`` was given a tracer, or is being called under ``jit``."""
    if is_tracing() or not is_concrete(arguments):
        raise TypeError(f"{name} runs on the host, and cannot be called under jit, vmap, scan or grad. Use {pure}.")
