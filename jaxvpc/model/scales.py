"""Variances and standard deviations."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import as_leaves, is_concrete
from jaxvpc.errors import ModelError


def root(variance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with a gradient of zero at zero."""
    return jnp.where(variance == 0, 0.0, jnp.sqrt(jnp.where(variance == 0, 1.0, variance)))


def check_number(label: str, value: Any, *, least: float = -np.inf) -> Any:
    """One finite number, as a floating-point leaf. A traced value passes unchecked."""
    leaf = as_leaves(value)
    if not eqx.is_array(leaf) or leaf.shape:
        raise ModelError(f"{label} is {value!r}. Give one number.")
    if is_concrete(leaf) and not (np.isfinite(float(leaf)) and float(leaf) >= least):
        raise ModelError(f"{label} is {float(leaf):g}. It must be finite{' and not negative' * (least == 0)}.")
    return leaf if eqx.is_inexact_array(leaf) else leaf.astype(float)


def check_scale(label: str, value: Any) -> Any:
    return check_number(label, value, least=0)
