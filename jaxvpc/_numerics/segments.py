"""Reductions over stretches of columns, for NumPy and JAX arrays alike.

Stretch ``i`` holds the columns from ``bounds[i]`` up to ``bounds[i + 1]``. No stretch may be empty.
"""

import jax
import numpy as np
from jaxtyping import Int, Shaped

from jaxvpc._numerics.either import Either, namespace


def labels(bounds: Int[np.ndarray, " bound"]) -> Int[np.ndarray, " column"]:
    """The stretch that each column lies in."""
    return np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), np.diff(bounds))


def take_columns(values: Shaped[Either, "row column"], order: Int[np.ndarray, " taken"]) -> Shaped[Either, "row taken"]:
    """A copy of these columns. Indexing would leave NumPy's rows scattered in memory."""
    return namespace(values).take(values, order, axis=1, mode="clip")


def sum_within(
    values: Shaped[Either, "row column"], bounds: Int[np.ndarray, " bound"]
) -> Shaped[Either, "row stretch"]:
    """Each stretch's sum, in the values' own dtype."""
    if isinstance(values, np.ndarray):
        return np.add.reduceat(values, bounds[:-1], axis=1, dtype=values.dtype)
    return jax.ops.segment_sum(values.T, labels(bounds), len(bounds) - 1, indices_are_sorted=True).T


def max_within(
    values: Shaped[Either, "row column"], bounds: Int[np.ndarray, " bound"]
) -> Shaped[Either, "row stretch"]:
    """Each stretch's largest value."""
    if isinstance(values, np.ndarray):
        return np.maximum.reduceat(values, bounds[:-1], axis=1)
    return jax.ops.segment_max(values.T, labels(bounds), len(bounds) - 1, indices_are_sorted=True).T
