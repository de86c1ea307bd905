"""Reductions over stretches of columns, for NumPy and JAX arrays alike. No stretch may be empty."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Int


def labels(bounds: Int[np.ndarray, " bound"]) -> Int[np.ndarray, " column"]:
    """The stretch that each column lies in."""
    return np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), np.diff(bounds))


def take_columns(values: Any, order: Int[np.ndarray, " column"]) -> Any:
    """A copy. Indexing would leave NumPy's rows scattered in memory."""
    return values.__array_namespace__().take(values, order, axis=1, mode="clip")


def sum_within(values: Any, bounds: Int[np.ndarray, " bound"]) -> Any:
    if isinstance(values, np.ndarray):
        return np.add.reduceat(values, bounds[:-1], axis=1, dtype=values.dtype)
    return jax.ops.segment_sum(values.T, labels(bounds), len(bounds) - 1, indices_are_sorted=True).T


def max_within(values: Any, bounds: Int[np.ndarray, " bound"]) -> Any:
    if isinstance(values, np.ndarray):
        return np.maximum.reduceat(values, bounds[:-1], axis=1)
    return jax.ops.segment_max(values.T, labels(bounds), len(bounds) - 1, indices_are_sorted=True).T
