"""exp(M·t) for many small matrices, by scaling and squaring. The batch lies on the last axes.

The diagonal is held both as it is and less one. Near 1 the second keeps a slow rate's digits beside a fast one,
and near 0 the first keeps those of a tail. With flows that are not negative, no other sum cancels.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxvpc._numerics.matrices import Matrices, Vectors, product, times

_REACH = 0.25
_DEGREE = {"float64": 12, "float32": 7}
_MOST_HALVINGS = 40


class Propagator(NamedTuple):
    """x becomes (diag(kept) + across)·x + gained."""

    across: Matrices
    kept: Vectors
    change: Vectors
    """kept − 1."""
    gained: Vectors

    def carry(self, x: Vectors) -> Vectors:
        return self.kept * x + times(self.across, x)

    def doubled(self) -> "Propagator":
        paths, returns = _split(product(self.across, self.across))
        across = self.across * (self.kept[:, None] + self.kept[None]) + paths
        change, kept = self.change * (1 + self.kept) + returns, self.kept**2 + returns
        near = jnp.abs(change) < 0.5
        kept, change = jnp.where(near, 1 + change, kept), jnp.where(near, change, kept - 1)
        return Propagator(across, kept, change, self.gained + self.carry(self.gained))


def _identity(matrix: Matrices) -> Array:
    return jnp.eye(len(matrix), dtype=bool).reshape(*matrix.shape[:2], *[1] * (matrix.ndim - 2))


def _split(matrix: Matrices) -> tuple[Matrices, Vectors]:
    return jnp.where(_identity(matrix), 0.0, matrix), jnp.stack([matrix[i, i] for i in range(len(matrix))])


def double(propagator: Propagator, count: Float[Array, "*batch"], most: int) -> Propagator:
    """Over 2^count times the time. The loop has a fixed length so that it can be run backwards."""

    def once(old: Propagator, index: Array) -> tuple[Propagator, None]:
        def work() -> Propagator:
            pairs = zip(old.doubled(), old, strict=True)
            return Propagator(*(jnp.where(jnp.broadcast_to(index < count, a.shape), a, b) for a, b in pairs))

        return lax.cond((index < count).any(), work, lambda: old), None

    return lax.scan(once, propagator, jnp.arange(most, dtype=count.dtype))[0]


def propagate(matrix: Matrices, inflow: Vectors, time: Float[Array, "*batch"]) -> Propagator:
    """The solution of x′ = matrix·x + inflow. NaN if the fastest rate times the time is past 10¹¹."""
    norm = lax.stop_gradient(jnp.abs(matrix).sum(axis=0).max(axis=0) * time)
    halvings = jnp.maximum(jnp.frexp(norm / _REACH)[1], 0)
    step = time * jnp.where(halvings > _MOST_HALVINGS, np.nan, jnp.ldexp(jnp.ones_like(norm), -halvings))
    scaled, identity = matrix * step[None, None], _identity(matrix).astype(matrix.dtype)

    # (exp(A) − 1)/A by Horner's rule.
    divisors = jnp.arange(_DEGREE[matrix.dtype.name], 1, -1, dtype=matrix.dtype)
    series, _ = lax.scan(
        lambda x, n: (identity + product(scaled, x) * (1 / n), None), jnp.broadcast_to(identity, scaled.shape), divisors
    )
    across, change = _split(product(scaled, series))
    start = Propagator(across, 1 + change, change, times(series, inflow * step[None]))
    return double(start, halvings.astype(time.dtype), _MOST_HALVINGS)
