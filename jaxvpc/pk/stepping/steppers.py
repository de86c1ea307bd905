"""One trial step in each lane, with its error estimate. The state is a tuple, so each part is a vector of lanes."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import materialise
from jaxvpc.pk import tableaus
from jaxvpc.pk.stepping.field import Field, Lanes, Parameters, States, finite

Entry = Float[Array, "*#batch"]
Sparse = dict[tuple[int, int], Entry]
"""Many matrices with one pattern: the entries that may not be zero, by row and column."""


def _combine(weights: Sequence[float], stages: Sequence[States]) -> States:
    """The weighted sum of the stages, state by state."""
    return tuple(
        functools.reduce(operator.add, (weight * x for weight, x in zip(weights, part, strict=True) if weight))
        for part in zip(*stages, strict=True)
    )


def verner(field: Field, parameters: Parameters, time: Lanes, y: States, step: Lanes) -> tuple[States, States]:
    """The states after an explicit Runge–Kutta step of order 7, and their errors."""
    stages = [materialise(field(parameters, time, y))]

    def moved(weights: Sequence[float]) -> States:
        return tuple(x + step * change for x, change in zip(y, _combine(weights, stages), strict=True))

    for share, weights in zip(tableaus.VERNER_TIMES, tableaus.VERNER_STAGES, strict=True):
        stages.append(materialise(field(parameters, time + share * step, moved(weights))))
    return moved(tableaus.VERNER_WEIGHTS), tuple(step * x for x in _combine(tableaus.VERNER_ERROR, stages))


def rodas(field: Field, parameters: Parameters, time: Lanes, y: States, step: Lanes) -> tuple[States, States]:
    """The states after a Rosenbrock step, which is L-stable and of order 5, and their errors.

    Each stage solves a linear system with the matrix 1/(γ·step) − Jacobian, so one factorisation serves them all.
    """
    per_step = materialise(1 / step)
    matrix = {place: -x for place, x in field.jacobian(parameters, time, y).items()}
    for i in range(len(y)):
        matrix[i, i] = per_step * (1 / tableaus.RODAS_GAMMA) + matrix.get((i, i), 0.0)
    factors = materialise(factorise(matrix, len(y)))
    drift = None
    if field.reads_time:
        _, slopes = jax.jvp(lambda time: field(parameters, time, y), (time,), (step,))
        drift = materialise(tuple(map(finite, slopes)))

    def stage(slopes: States, weight: float) -> States:
        if drift is not None and weight:
            slopes = tuple(x + weight * change for x, change in zip(slopes, drift, strict=True))
        return materialise(substitute(factors, slopes))

    stages, point = [stage(field(parameters, time, y), tableaus.RODAS_GAMMA)], y
    for share, weight, weights, coupling in zip(
        tableaus.RODAS_TIMES, tableaus.RODAS_DRIFT, tableaus.RODAS_STAGES, tableaus.RODAS_COUPLING, strict=True
    ):
        point = tuple(map(operator.add, y, _combine(weights, stages)))
        slopes = zip(field(parameters, time + share * step, point), _combine(coupling, stages), strict=True)
        stages.append(stage(tuple(x + per_step * earlier for x, earlier in slopes), weight))
    return tuple(map(operator.add, point, stages[-1])), stages[-1]


def factorise(matrix: Sparse, size: int) -> Sparse:
    """LU without pivoting, in one table, with the pivots' reciprocals on the diagonal."""
    factors = dict(matrix)
    for k in range(size):
        factors[k, k] = 1 / factors[k, k]
        for i in (i for i in range(k + 1, size) if (i, k) in factors):
            factors[i, k] *= factors[k, k]
            for j in (j for j in range(k + 1, size) if (k, j) in factors):
                factors[i, j] = factors.get((i, j), jnp.zeros(())) - factors[i, k] * factors[k, j]
    return factors


def substitute(factors: Sparse, right: Sequence[Entry]) -> tuple[Entry, ...]:
    """Solve matrix·x = right, given the result of ``factorise``."""
    x, size = list(right), len(right)
    for i in range(size):
        x[i] = functools.reduce(operator.sub, (factors[i, k] * x[k] for k in range(i) if (i, k) in factors), x[i])
    for i in reversed(range(size)):
        later = (factors[i, k] * x[k] for k in range(i + 1, size) if (i, k) in factors)
        x[i] = functools.reduce(operator.sub, later, x[i]) * factors[i, i]
    return tuple(x)
