"""The check that variances and standard deviations share."""

from typing import Any

import equinox as eqx
import numpy as np

from jaxvpc.arrays import as_leaves, is_concrete
from jaxvpc.errors import ModelError


def check_scale(label: str, value: Any) -> Any:
    """One number that is not negative, as a floating-point leaf. A traced value passes unchecked."""
    leaf = as_leaves(value)
    if not eqx.is_array(leaf) or leaf.shape:
        raise ModelError(f"{label} is {value!r}. Give one number.")
    if is_concrete(leaf) and not 0 <= float(leaf) < np.inf:
        raise ModelError(f"{label} is {float(leaf):g}. It must be finite and not negative.")
    return leaf if eqx.is_inexact_array(leaf) else leaf.astype(float)
