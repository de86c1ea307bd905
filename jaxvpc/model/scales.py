"""The single numbers of a distribution, such as variances and standard deviations, and their validation."""

from typing import cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxvpc._numerics.arrays import as_leaves, is_concrete
from jaxvpc.errors import ModelError

Number = Float[Array | np.ndarray, "..."]
"""One parameter of a distribution. It starts as a NumPy scalar, and becomes a JAX array under a transformation.

It gains axes under ``vmap``, and in an error that varies from record to record.
"""


def root(variance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with a gradient of zero at zero."""
    # The inner ``where`` keeps the infinite slope at 0 out of the gradient, where it would give 0·inf.
    return jnp.where(variance == 0, 0.0, jnp.sqrt(jnp.where(variance == 0, 1.0, variance)))


def check_number(label: str, value: ArrayLike, *, least: float = -np.inf) -> Number:
    """Require one finite number, and return it as a floating-point leaf. Of a traced one only the shape is checked."""
    leaf = cast(Number, as_leaves(value))
    if not eqx.is_array(leaf) or leaf.shape:
        raise ModelError(f"{label} is {value!r}. Give one number.")
    if is_concrete(leaf) and not (np.isfinite(float(leaf)) and float(leaf) >= least):
        requirement = "finite and not negative" if least == 0 else "finite"
        raise ModelError(f"{label} is {float(leaf):g}. It must be {requirement}.")
    return leaf if eqx.is_inexact_array(leaf) else leaf.astype(float)


def check_scale(label: str, value: ArrayLike) -> Number:
    """As ``check_number``, for a variance or SD, which may be 0 but not negative."""
    return check_number(label, value, least=0)
