"""Find where a function jumps, by reading its traced program.

Automatic differentiation sees nothing of a comparison or a rounding, although either can move an expectation.
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxvpc._numerics import unstable
from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.programs import (
    CALLS,
    CALLS_WITH_OWN_DERIVATIVE,
    COMPARISONS,
    EQUALITIES,
    Operation,
    TracedProgram,
)

_FLATTENING = {"max", "min", "clamp"}
"""Operations that give many draws exactly the same value."""
_KINKS = {*_FLATTENING, "abs", "sort", "reduce_max", "reduce_min", "cummax", "cummin"}
_POSITIVE = {"exp", "logistic"}
_PARTIAL = {"log", "log1p", "sqrt", "rsqrt", "pow", "asin", "acos", "acosh", "atanh", "erf_inv"}
"""Operations that are not defined for every number."""
_KEEPING_SIGN = {"mul", "div", "neg", "pow", "integer_pow", "sqrt", "convert_element_type"}
_UNFLATTENING = {"add", "sub", "add_any"}
"""Operations that are taken to spread such a value out again."""


class Origin(enum.Flag):
    """What a value is computed from."""

    NOTHING = 0
    DRAWN = enum.auto()
    """Random numbers."""
    PARAMETER = enum.auto()
    """Numbers that may be differentiated."""
    FLAT = enum.auto()
    """Something that often has exactly one value, as a clipped number has, so that testing for equality can jump."""
    CENSORED = enum.auto()
    """Something that is often exactly at a limit, which is not 0."""
    SAMPLE = enum.auto()
    """The state, time or covariates at one observation."""
    FLOWING = enum.auto()
    """The time or the state within an ODE's right-hand side."""
    STATE = enum.auto()
    """The state there."""
    ONE_SIGN = enum.auto()
    """Something random whose sign is not, as an amount or an exponential is. Comparing it with 0 is only a guard."""
    DOSE = enum.auto()
    """The amount of a dose."""
    MAGNITUDE = enum.auto()
    """Directly the absolute value of something of either sign."""
    UNDEFINED = enum.auto()
    """Something that is NaN for some draws, as the logarithm of a value of either sign is."""


_ATOMS = Origin.FLAT | Origin.CENSORED
"""Values whose distribution has a point mass."""


class Kind(enum.Enum):
    """What happens at a threshold."""

    AT_ZERO = enum.auto()
    """A jump where the value is 0."""
    ANYWHERE = enum.auto()
    """Jumps at values that are not known."""
    KINK = enum.auto()
    """Only the slope jumps, which matters from the second derivative on."""


class Threshold(eqx.Module):
    """A quantity at some value of which a function jumps."""

    value: Float[Array, "..."]
    kind: Kind = eqx.field(static=True)
    source: Origin = eqx.field(static=True)


class Inspection(NamedTuple):
    """A function's result, with what reading its program has shown."""

    result: PyTree[Array]
    sources: PyTree[Origin]
    """Of each leaf of the result."""
    thresholds: list[Threshold]


class _Tagged(NamedTuple):
    """A value of the program, with what it is computed from."""

    value: Array
    source: Origin


def find_thresholds(
    function: Callable[..., PyTree[Array]], arguments: Sequence[PyTree[Array]], sources: Sequence[Origin]
) -> Inspection:
    """Call ``function(*arguments)``, and collect the thresholds that depend on both a draw and a parameter.

    Only those make an expectation differ from what differentiating through the draws gives. ``sources`` has one
    entry for each argument, and whatever the function closes over counts as a constant.
    """
    program, closed_over, shapes = unstable.trace(function, *arguments)
    inputs = [_Tagged(x, Origin.NOTHING) for x in closed_over]
    for argument, source in zip(arguments, sources, strict=True):
        inputs += [_Tagged(jnp.asarray(leaf), source) for leaf in jax.tree.leaves(argument)]
    thresholds: list[Threshold] = []
    outputs = _run(program, inputs, thresholds)
    tree = jax.tree.structure(shapes)
    result = jax.tree.unflatten(tree, [x.value for x in outputs])
    return Inspection(result, jax.tree.unflatten(tree, [x.source for x in outputs]), thresholds)


def _run(program: TracedProgram, inputs: list[_Tagged], found: list[Threshold]) -> list[_Tagged]:
    """Evaluate a program, and add its thresholds to ``found``."""

    def apply(operation: Operation, operands: list[_Tagged]) -> list[_Tagged]:
        if operation.body is not None and operation.name in CALLS:
            within = [] if operation.is_continuous_in_jax() else found
            if operation.parameters.get("name") == "searchsorted":
                within.extend(_nearest_edges(operands))
            return _run(operation.body, operands, within)
        found.extend(_thresholds_of(operation, operands))
        values = operation.apply(*(x.value for x in operands))
        return [_Tagged(value, _source_after(operation.name, operands, value)) for value in values]

    return program.without_unused().interpret(inputs, lambda x: _Tagged(x, Origin.NOTHING), apply)


def _joined(operands: Iterable[_Tagged]) -> Origin:
    """All that any of them is computed from."""
    return functools.reduce(operator.or_, (x.source for x in operands), Origin.NOTHING)


def _has_one_sign(operand: _Tagged) -> bool:
    return Origin.ONE_SIGN in operand.source or Origin.DRAWN not in operand.source


def _constants(operands: list[_Tagged]) -> list[np.ndarray]:
    """The real operands whose values are known while tracing."""
    return [np.asarray(x.value) for x in operands if _is_float(x.value) and is_concrete(x.value)]


def _only_guards(name: str, operands: list[_Tagged]) -> bool:
    """Whether this sets a value against 0 that stays on one side of it, so that every draw takes the same branch."""
    against_zero = name == "abs" or any(not np.any(x) for x in _constants(operands))
    guards = name in COMPARISONS or name in ("abs", "max", "min")
    return guards and against_zero and all(map(_has_one_sign, operands)) and Origin.FLAT not in _joined(operands)


def _source_after(name: str, operands: list[_Tagged], result: Array) -> Origin:
    """What the result of the operation with this name is computed from."""
    source = _joined(operands) & ~(Origin.ONE_SIGN | Origin.MAGNITUDE)
    if name in _POSITIVE or (name in _KEEPING_SIGN and all(map(_has_one_sign, operands))):
        source |= Origin.ONE_SIGN
    if name in _PARTIAL and not _has_one_sign(operands[0]):
        source |= Origin.UNDEFINED
    if not _is_float(result):
        # A whole number or a flag does not move with a parameter, except by a jump that has been found already.
        return source & ~(Origin.PARAMETER | Origin.UNDEFINED | _ATOMS)
    if _only_guards(name, operands):
        return source | Origin.ONE_SIGN
    if name == "abs":
        return source | Origin.MAGNITUDE
    if name in _FLATTENING:
        return source | Origin.FLAT
    return source & ~_ATOMS if name in _UNFLATTENING else source


def _is_float(value: object) -> bool:
    return jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.floating)


def _thresholds_of(operation: Operation, operands: list[_Tagged]) -> list[Threshold]:
    """Where this one operation jumps or has a kink, if both a draw and a parameter move it."""
    name, source = operation.name, _joined(operands)
    if Origin.DRAWN | Origin.PARAMETER not in source or _only_guards(name, operands):
        return []
    numbers = [jnp.asarray(x.value) for x in operands if _is_float(x.value)]
    constants = _constants(operands)
    with_zero = any(not np.any(x) for x in constants)
    if name == "convert_element_type" and operation.outputs[0].dtype == bool:
        # This tests for equality with 0.
        return [Threshold(numbers[0], Kind.ANYWHERE, source)] if numbers and Origin.FLAT in source else []
    tests_nan = name == "is_finite" or (name in EQUALITIES and operation.inputs[0] is operation.inputs[1])
    if tests_nan and numbers and Origin.UNDEFINED in source and not operation.is_continuous_in_jax():
        # The value itself races off near the edge of its domain, so it would be a poor measure of a step.
        return [Threshold(jnp.zeros(()), Kind.ANYWHERE, source)]
    if name in EQUALITIES:
        atom = Origin.FLAT in source or (Origin.CENSORED in source and not with_zero)
        # x == x and x == inf are how isnan and isinf are written.
        tests_finite = operation.inputs[0] is operation.inputs[1] or any(np.isinf(x).all() for x in constants)
        jumps = numbers and atom and not tests_finite and not operation.is_continuous_in_jax()
        return [Threshold(numbers[0] - numbers[1], Kind.ANYWHERE, source)] if jumps else []
    if name == "div" and Origin.MAGNITUDE in source and not _has_one_sign(operands[1]):
        # x/|x| and |x|/x are the sign of x.
        return [] if operation.is_continuous_in_jax() else [Threshold(numbers[1], Kind.ANYWHERE, source)]
    if not _has_jump(operation):
        return [Threshold(jnp.zeros(()), Kind.KINK, source)] if _has_kink(operation) else []
    if name in COMPARISONS:
        # The draws nearest a clipped value's jump may be those at the clip, which do not move.
        kinds = (Kind.AT_ZERO, Kind.ANYWHERE) if Origin.FLAT in source else (Kind.AT_ZERO,)
        return [Threshold(numbers[0] - numbers[1], kind, source) for kind in kinds]
    if name == "rem":
        return [Threshold(numbers[0] / numbers[1], Kind.ANYWHERE, source)]
    # For a loop or a branch, whatever goes in stands for the thresholds within.
    kind = Kind.AT_ZERO if name in ("sign", "bitcast_convert_type") else Kind.ANYWHERE
    return [Threshold(x.value, kind, source) for x in operands if Origin.PARAMETER in x.source]


def _nearest_edges(operands: list[_Tagged]) -> list[Threshold]:
    """Of ``searchsorted(edges, values)``: how far each value is from the edge that it would cross first."""
    edges, values, source = jnp.asarray(operands[0].value), jnp.asarray(operands[1].value), _joined(operands)
    if Origin.DRAWN | Origin.PARAMETER not in source or edges.ndim != 1 or not edges.size:
        return []
    above = jnp.minimum(jnp.searchsorted(edges, values), len(edges) - 1)
    up, down = values - edges[above], values - edges[jnp.maximum(above - 1, 0)]
    return [Threshold(jnp.where(jnp.abs(up) < jnp.abs(down), up, down).astype(float), Kind.ANYWHERE, source)]


def _has_jump(operation: Operation) -> bool:
    """Whether this operation jumps, or any within it if it is a loop or a branch."""
    if operation.name in CALLS_WITH_OWN_DERIVATIVE:
        # Whoever wrote a function's derivative by hand has dealt with its branches.
        return False
    if any(_has_jump(inner) for program in operation.programs for inner in program.operations):
        return True
    return operation.jumps and not operation.is_continuous_in_jax()


def _has_kink(operation: Operation) -> bool:
    """Whether the slope of this operation jumps, or that of any within it."""
    within = [inner for program in operation.programs for inner in program.all_operations()]
    return any(x.name in _KINKS and x.inputs[0].is_real and not x.is_continuous_in_jax() for x in (operation, *within))
