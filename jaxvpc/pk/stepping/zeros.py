"""Which results of a traced function are certain to be 0, whatever the inputs that are not known to be."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxvpc._numerics import unstable
from jaxvpc._numerics.programs import CALLS, CALLS_WITH_OWN_DERIVATIVE, Operation, TracedProgram

_ZERO_IF_ALL_ARE = frozenset(
    "abs add add_any broadcast_in_dim concatenate convert_element_type copy expm1 log1p max min neg reduce_sum "  # noqa: SIM905
    "reshape sign sin slice sqrt square squeeze stack stop_gradient sub tanh transpose unstack".split()
)
_ZERO_IF_ANY_IS = frozenset(("mul", "dot_general"))
_ZERO_IF_FIRST_IS = frozenset(("div", "pow", "dynamic_slice"))


def always_zero(function: Callable[[Array], Sequence[Array]], example: Array) -> bool:
    """Whether all of a function's results are certain to be 0, for any argument like the example."""
    try:
        program, closed_over, _ = unstable.trace(function, example)
    except unstable.UnreadableProgram:
        # Then it is certain only if there are no results.
        return not jax.eval_shape(function, example)
    return all(zero_results(program, [False] * (len(closed_over) + 1)))


def zero_results(program: TracedProgram, zero_arguments: Sequence[bool]) -> list[bool]:
    """Which results are certain to be 0, given which of the closed-over values and the inputs are."""
    return program.interpret(zero_arguments, _is_zero, _zero_outputs)


def _is_zero(constant: ArrayLike) -> bool:
    is_key = isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
    return not is_key and not np.any(np.asarray(constant))


def _zero_outputs(operation: Operation, zero: list[bool]) -> list[bool]:
    name = operation.name
    if operation.body is not None and name in CALLS | CALLS_WITH_OWN_DERIVATIVE:
        return zero_results(operation.body, zero)
    vanishes = (
        (name in _ZERO_IF_ALL_ARE and all(zero))
        or (name in _ZERO_IF_ANY_IS and any(zero))
        or (name in _ZERO_IF_FIRST_IS and zero[0])
        or (name == "integer_pow" and zero[0] and operation.parameters["y"] > 0)
        or (name == "select_n" and all(zero[1:]))
    )
    return [vanishes] * len(operation.outputs)
