"""exp(M·t) for many small matrices, by scaling and squaring. The batch lies on the last axes.

The diagonal is held both as it is and less one. Near 1 the second keeps a slow rate's digits beside a fast one,
and near 0 the first keeps those of a tail. With flows that are not negative, no other sum cancels.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxvpc._numerics.matrices import product, times

StateMatrix = Float[Array, "state state *batch"]
StateVector = Float[Array, "state *batch"]

_REACH = 0.25
"""The time is halved until the norm of M·t is below this, where a Taylor series of ``_DEGREE`` is exact to rounding."""
_DEGREE = {"float64": 12, "float32": 7}
_MOST_HALVINGS = 40


class Propagator(NamedTuple):
    """The affine map that takes the amounts x across a time: x becomes (diag(kept) + across)·x + gained.

    Attributes:
        across: exp(M·t) off the diagonal, with zeros on it.
        kept: The diagonal of exp(M·t).
        change: ``kept`` − 1, to its own full precision.
        gained: What the inflow adds.
    """

    across: StateMatrix
    kept: StateVector
    change: StateVector
    gained: StateVector

    def carry(self, x: StateVector) -> StateVector:
        """exp(M·t)·x, which leaves out what is gained."""
        return self.kept * x + times(self.across, x)

    def doubled(self) -> "Propagator":
        """The map applied twice."""
        # Two moves lead on to a third compartment, or back to the first.
        paths, returns = _split(product(self.across, self.across))
        across = self.across * (self.kept[:, None] + self.kept[None]) + paths
        change, kept = self.change * (1 + self.kept) + returns, self.kept**2 + returns
        # Each form of the diagonal is renewed from the other, where that one has the more digits.
        near = jnp.abs(change) < 0.5
        kept, change = jnp.where(near, 1 + change, kept), jnp.where(near, change, kept - 1)
        return Propagator(across, kept, change, self.gained + self.carry(self.gained))


def _identity(matrix: StateMatrix) -> Bool[Array, "state state ..."]:
    return jnp.eye(len(matrix), dtype=bool).reshape(*matrix.shape[:2], *[1] * (matrix.ndim - 2))


def _split(matrix: StateMatrix) -> tuple[StateMatrix, StateVector]:
    """The matrix with zeros on its diagonal, and the diagonal."""
    return jnp.where(_identity(matrix), 0.0, matrix), jnp.stack([matrix[i, i] for i in range(len(matrix))])


def double(propagator: Propagator, count: Float[Array, "*batch"], most: int) -> Propagator:
    """The propagator over 2^count times the time, for counts of up to ``most``.

    The loop has a fixed length so that it can be run backwards, and skips the rounds that no matrix needs.
    """

    def once(old: Propagator, index: Array) -> tuple[Propagator, None]:
        def work() -> Propagator:
            pairs = zip(old.doubled(), old, strict=True)
            return Propagator(*(jnp.where(jnp.broadcast_to(index < count, a.shape), a, b) for a, b in pairs))

        return lax.cond((index < count).any(), work, lambda: old), None

    return lax.scan(once, propagator, jnp.arange(most, dtype=count.dtype))[0]


def propagate(matrix: StateMatrix, inflow: StateVector, time: Float[Array, "*batch"]) -> Propagator:
    """Solve x′ = matrix·x + inflow across a time. NaN if the fastest rate times the time is past 10¹¹."""
    norm = lax.stop_gradient(jnp.abs(matrix).sum(axis=0).max(axis=0) * time)
    halvings = jnp.maximum(jnp.frexp(norm / _REACH)[1], 0)
    step = time * jnp.where(halvings > _MOST_HALVINGS, np.nan, jnp.ldexp(jnp.ones_like(norm), -halvings))
    scaled, identity = matrix * step[None, None], _identity(matrix).astype(matrix.dtype)

    # (exp(A) − 1)/A by Horner's rule. Times A it is exp(A) − 1, and it also integrates the inflow.
    divisors = jnp.arange(_DEGREE[matrix.dtype.name], 1, -1, dtype=matrix.dtype)
    series, _ = lax.scan(
        lambda x, n: (identity + product(scaled, x) * (1 / n), None), jnp.broadcast_to(identity, scaled.shape), divisors
    )
    across, change = _split(product(scaled, series))
    start = Propagator(across, 1 + change, change, times(series, inflow * step[None]))
    return double(start, halvings.astype(time.dtype), _MOST_HALVINGS)
