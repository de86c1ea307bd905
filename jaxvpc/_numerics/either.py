"""For code that is written once and runs on NumPy arrays on the host, and on JAX arrays under ``jit``."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Either = Array | np.ndarray
"""A JAX array, traced or not, or a NumPy array."""

EitherScalar = Float[Either, ""] | np.floating
"""One number. NumPy gives a scalar where JAX gives an array with no axes."""


def namespace(*arrays: object) -> ModuleType:
    """``jax.numpy`` if any argument is a JAX array or a tracer, and otherwise ``numpy``."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
