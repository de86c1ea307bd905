"""Many small square matrices at once. The batch lies on the last axes, where it vectorises.

The loops over rows and columns are written out. An accelerator would round a matrix product coarsely, and a library's
factorisation would take the matrices one at a time.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import epsilon

Matrices = Float[Array, "effect effect *batch"]
Vectors = Float[Array, "effect *batch"]


def outer(a: Vectors, b: Vectors) -> Matrices:
    """a·bᵀ."""
    return a[:, None] * b[None]


def times(matrix: Float[Array, "row effect *#batch"], vector: Vectors) -> Float[Array, "row *batch"]:
    """A matrix times a vector."""
    return sum((matrix[:, j] * vector[j][None] for j in range(1, len(vector))), matrix[:, 0] * vector[0][None])


def product(a: Matrices, b: Matrices) -> Matrices:
    """A matrix times a matrix."""
    return sum((outer(a[:, j], b[j]) for j in range(1, len(b))), outer(a[:, 0], b[0]))


def dot(a: Vectors, b: Vectors) -> Float[Array, "*batch"]:
    """aᵀ·b."""
    return times(a[None], b)[0]


def cholesky(matrix: Matrices, *, semidefinite: bool = False) -> Matrices:
    """A lower triangular L with L·Lᵀ = matrix, or NaN. If ``semidefinite``, a zero pivot gives a zero column."""
    size, rest, columns = len(matrix), matrix, []
    row = jnp.arange(size).reshape(-1, *[1] * (matrix.ndim - 2))
    for i in range(size):
        singular = (rest[i, i] <= 4 * size * epsilon() * matrix[i, i]) & semidefinite
        column = rest[:, i] / jnp.sqrt(jnp.where(singular, 1.0, rest[i, i]))[None]
        columns.append(jnp.where(singular[None] | (row < i), 0.0, column))
        rest -= outer(columns[-1], columns[-1])
    return jnp.stack(columns, axis=1)


def solve_lower(factor: Float[Array, "effect effect *#batch"], b: Vectors) -> Vectors:
    """L⁻¹·b for a lower triangular L."""
    solved = []
    for i in range(len(b)):
        solved.append(b[i] / factor[i, i])
        b -= factor[:, i] * solved[-1][None]
    return jnp.stack(solved)


def solve_upper(factor: Float[Array, "effect effect *#batch"], b: Vectors) -> Vectors:
    """L⁻ᵀ·b for a lower triangular L."""
    return solve_lower(factor.swapaxes(0, 1)[::-1, ::-1], b[::-1])[::-1]


def solve_positive(matrix: Matrices, b: Vectors) -> Vectors:
    """A⁻¹·b for a positive definite A, and NaN for any other."""
    factor = cholesky(matrix)
    return solve_upper(factor, solve_lower(factor, b))


def log_determinant(factor: Matrices) -> Float[Array, "*batch"]:
    """The log-determinant of a triangular matrix, which for a Cholesky factor is half of that of its matrix."""
    return sum((jnp.log(factor[i, i]) for i in range(1, len(factor))), jnp.log(factor[0, 0]))
