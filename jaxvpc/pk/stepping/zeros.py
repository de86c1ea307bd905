"""Which results of a traced function are certain to be 0, whatever the inputs that are not known to be."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array

from jaxvpc._numerics.arrays import is_concrete

_ZERO_IF_ALL_ARE = frozenset(
    "abs add add_any broadcast_in_dim concatenate convert_element_type copy expm1 log1p max min neg reduce_sum "  # noqa: SIM905
    "reshape sign sin slice sqrt square squeeze stack stop_gradient sub tanh transpose unstack".split()
)
_ZERO_IF_ANY_IS = frozenset(("mul", "dot_general"))
_ZERO_IF_FIRST_IS = frozenset(("div", "pow", "dynamic_slice"))
_CALLS = frozenset(("jit", "pjit", "custom_jvp_call"))


def always_zero(function: Callable[[Array], Sequence[Array]], example: Array) -> bool:
    """Whether all of a function's results are certain to be 0, for any argument like the example."""
    traced = jax.make_jaxpr(function)(example)
    constants = [is_concrete(value) and not np.any(value) for value in traced.consts]
    return all(zero_results(traced.jaxpr, [*constants, False]))


def zero_results(jaxpr: Jaxpr, zero_inputs: Sequence[bool]) -> list[bool]:
    """Which results are certain to be 0, given which constants and arguments are."""
    zero = dict(zip([*jaxpr.constvars, *jaxpr.invars], zero_inputs, strict=True))

    def is_zero(atom: object) -> bool:
        return not np.any(atom.val) if isinstance(atom, Literal) else zero[atom]  # type: ignore[index]

    for equation in jaxpr.eqns:
        zero.update(zip(equation.outvars, _zero_outputs(equation, [is_zero(x) for x in equation.invars]), strict=True))
    return [is_zero(x) for x in jaxpr.outvars]


def _zero_outputs(equation: JaxprEqn, zero: list[bool]) -> list[bool]:
    name = equation.primitive.name
    if name in _CALLS:
        inner = next(iter(jaxprs_in_params(equation.params)))
        return zero_results(inner, [False] * len(inner.constvars) + zero)
    vanishes = (
        (name in _ZERO_IF_ALL_ARE and all(zero))
        or (name in _ZERO_IF_ANY_IS and any(zero))
        or (name in _ZERO_IF_FIRST_IS and zero[0])
        or (name == "integer_pow" and zero[0] and equation.params["y"] > 0)
        or (name == "select_n" and all(zero[1:]))
    )
    return [vanishes] * len(equation.outvars)
