"""Find where a function jumps, by reading its traced program.

Automatic differentiation sees nothing of a comparison or a rounding, although either can move an expectation.
"""

import enum
import functools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jaxtyping import Array, Float, PyTree

from jaxvpc._numerics.arrays import is_concrete

_COMPARISONS = {"lt", "le", "gt", "ge", "lt_to", "le_to"}
_EQUALITIES = {"eq", "ne"}
_STAIRCASES = {"floor", "ceil", "round", "rem", "sign"}
_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
_OWN_DERIVATIVE = {"custom_jvp_call", "custom_vjp_call"}
"""Whoever wrote a function's derivative by hand has dealt with its branches."""
_CONTINUOUS_IN_JAX = re.compile(r"jax._src.(scipy.special\.py:|numpy.\w+\.py:_?sinc$)")
_FLATTENING = {"max", "min", "clamp"}
_KINKS = {*_FLATTENING, "abs", "sort", "reduce_max", "reduce_min", "cummax", "cummin"}
_POSITIVE = {"exp", "logistic"}
_KEEPING_SIGN = {"mul", "div", "neg", "pow", "integer_pow", "sqrt", "convert_element_type"}
_UNFLATTENING = {"add", "sub", "add_any"}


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


_ATOMS = Origin.FLAT | Origin.CENSORED


class Kind(enum.Enum):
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
    result: PyTree[Array]
    sources: PyTree[Origin]
    """Of each leaf of the result."""
    thresholds: list[Threshold]


class _Traced(NamedTuple):
    value: Array
    source: Origin


def find_thresholds(
    function: Callable[..., PyTree[Array]], arguments: Sequence[PyTree[Array]], sources: Sequence[Origin]
) -> Inspection:
    """Call ``function(*arguments)``, and collect the thresholds that depend on both a draw and a parameter.

    Only those make an expectation differ from what differentiating through the draws gives. ``sources`` has one
    entry for each argument, and whatever the function closes over counts as a constant.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    inputs = [
        _Traced(jnp.asarray(leaf), source)
        for argument, source in zip(arguments, sources, strict=True)
        for leaf in jax.tree.leaves(argument)
    ]
    thresholds: list[Threshold] = []
    outputs = _run(traced.jaxpr, traced.consts, inputs, thresholds)
    tree = jax.tree.structure(shapes)
    result = jax.tree.unflatten(tree, [x.value for x in outputs])
    return Inspection(result, jax.tree.unflatten(tree, [x.source for x in outputs]), thresholds)


def _run(jaxpr: Jaxpr, constants: Sequence[Array], inputs: list[_Traced], found: list[Threshold]) -> list[_Traced]:
    """Evaluate a program, and add its thresholds to ``found``."""
    known = {name: _Traced(x, Origin.NOTHING) for name, x in zip(jaxpr.constvars, constants, strict=True)}
    known |= zip(jaxpr.invars, inputs, strict=True)

    def read(atom: Var | Literal) -> _Traced:
        return _Traced(atom.val, Origin.NOTHING) if isinstance(atom, Literal) else known[atom]

    for equation in _needed(jaxpr):
        name, operands = equation.primitive.name, [read(atom) for atom in equation.invars]
        if name in _CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            within = [] if _is_continuous_in_jax(equation) else found
            if equation.params.get("name") == "searchsorted":
                within += _nearest_edges(operands)
            results = _run(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), operands, within)
        else:
            found += _thresholds_of(equation, operands)
            values = equation.primitive.bind(
                *(x.value for x in operands), **equation.primitive.get_bind_params(equation.params)
            )
            values = values if equation.primitive.multiple_results else [values]
            results = [_Traced(value, _source_after(name, operands, value)) for value in values]
        known |= zip(equation.outvars, results, strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations on which the results depend."""
    wanted, equations = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or wanted.intersection(equation.outvars):
            wanted.update(atom for atom in equation.invars if isinstance(atom, Var))
            equations.append(equation)
    return equations[::-1]


def _joined(operands: Iterable[_Traced]) -> Origin:
    return functools.reduce(operator.or_, (x.source for x in operands), Origin.NOTHING)


def _has_one_sign(operand: _Traced) -> bool:
    return Origin.ONE_SIGN in operand.source or Origin.DRAWN not in operand.source


def _constants(operands: list[_Traced]) -> list[np.ndarray]:
    return [np.asarray(x.value) for x in operands if _is_float(x.value) and is_concrete(x.value)]


def _only_guards(name: str, operands: list[_Traced]) -> bool:
    """Whether this sets a value against 0 that stays on one side of it, so that every draw takes the same branch."""
    against_zero = name == "abs" or any(not np.any(x) for x in _constants(operands))
    guards = name in _COMPARISONS or name in ("abs", "max", "min")
    return guards and against_zero and all(map(_has_one_sign, operands)) and Origin.FLAT not in _joined(operands)


def _source_after(name: str, operands: list[_Traced], result: Array) -> Origin:
    source = _joined(operands) & ~(Origin.ONE_SIGN | Origin.MAGNITUDE)
    if name in _POSITIVE or (name in _KEEPING_SIGN and all(map(_has_one_sign, operands))):
        source |= Origin.ONE_SIGN
    if not _is_float(result):
        # A whole number or a flag does not move with a parameter, except by a jump that has been found already.
        return source & ~(Origin.PARAMETER | _ATOMS)
    if _only_guards(name, operands):
        return source | Origin.ONE_SIGN
    if name == "abs":
        return source | Origin.MAGNITUDE
    if name in _FLATTENING:
        return source | Origin.FLAT
    return source & ~_ATOMS if name in _UNFLATTENING else source


def _is_float(value: object) -> bool:
    return jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.floating)


def _thresholds_of(equation: JaxprEqn, operands: list[_Traced]) -> list[Threshold]:
    name, source = equation.primitive.name, _joined(operands)
    if Origin.DRAWN | Origin.PARAMETER not in source or _only_guards(name, operands):
        return []
    numbers = [jnp.asarray(x.value) for x in operands if _is_float(x.value)]
    constants = _constants(operands)
    with_zero = any(not np.any(x) for x in constants)
    if name in _EQUALITIES:
        atom = Origin.FLAT in source or (Origin.CENSORED in source and not with_zero)
        tests_finite = equation.invars[0] is equation.invars[1] or any(np.isinf(x).all() for x in constants)
        jumps = numbers and atom and not tests_finite and not _is_continuous_in_jax(equation)
        return [Threshold(numbers[0] - numbers[1], Kind.ANYWHERE, source)] if jumps else []
    if name == "div" and Origin.MAGNITUDE in source and not _has_one_sign(operands[1]):
        # x/|x| and |x|/x are the sign of x.
        return [] if _is_continuous_in_jax(equation) else [Threshold(numbers[1], Kind.ANYWHERE, source)]
    if not _contains(equation, _is_jump):
        return [Threshold(jnp.zeros(()), Kind.KINK, source)] if _contains(equation, _is_kink) else []
    if name in _COMPARISONS:
        # The draws nearest a clipped value's jump may be those at the clip, which do not move.
        kinds = (Kind.AT_ZERO, Kind.ANYWHERE) if Origin.FLAT in source else (Kind.AT_ZERO,)
        return [Threshold(numbers[0] - numbers[1], kind, source) for kind in kinds]
    if name == "rem":
        return [Threshold(numbers[0] / numbers[1], Kind.ANYWHERE, source)]
    # For a loop or a branch, whatever goes in stands for the thresholds within.
    kind = Kind.AT_ZERO if name in ("sign", "bitcast_convert_type") else Kind.ANYWHERE
    return [Threshold(x.value, kind, source) for x in operands if Origin.PARAMETER in x.source]


def _nearest_edges(operands: list[_Traced]) -> list[Threshold]:
    """Of ``searchsorted(edges, values)``: how far each value is from the edge that it would cross first."""
    edges, values, source = jnp.asarray(operands[0].value), jnp.asarray(operands[1].value), _joined(operands)
    if Origin.DRAWN | Origin.PARAMETER not in source or edges.ndim != 1 or not edges.size:
        return []
    above = jnp.minimum(jnp.searchsorted(edges, values), len(edges) - 1)
    up, down = values - edges[above], values - edges[jnp.maximum(above - 1, 0)]
    return [Threshold(jnp.where(jnp.abs(up) < jnp.abs(down), up, down).astype(float), Kind.ANYWHERE, source)]


def _contains(equation: JaxprEqn, test: Callable[[JaxprEqn], bool]) -> bool:
    """Whether this operation on real numbers passes the test, or any within it if it is a loop or a branch."""
    if test is _is_jump and equation.primitive.name in _OWN_DERIVATIVE:
        return False
    if any(_contains(inner, test) for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns):
        return True
    real = bool(equation.invars) and _is_float(equation.invars[0].aval)
    return real and test(equation) and not _is_continuous_in_jax(equation)


def _is_kink(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _KINKS


def _is_jump(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        return jnp.issubdtype(equation.params["new_dtype"], jnp.integer)
    if name == "sort":
        # Sorted values are continuous. Whatever is put in their order is not.
        return len(equation.invars) > 1
    if name in _EQUALITIES or name == "is_finite" or list(jaxprs_in_params(equation.params)):
        return False
    # Whatever makes whole numbers or flags of real ones must jump: a comparison, argmax, searchsorted or signbit.
    return name in _STAIRCASES or not all(_is_float(result.aval) for result in equation.outvars)


def _is_continuous_in_jax(equation: JaxprEqn) -> bool:
    """Whether one of JAX's own functions wrote this, to choose among formulas for something continuous."""
    traceback = equation.source_info.traceback
    if traceback is None:
        return False
    for frame in traceback.frames:
        # The trace of a compiled function is shared by all its callers, so only the frames within it count.
        if frame.function_name.startswith("trace_to_jaxpr"):
            break
        if _CONTINUOUS_IN_JAX.search(f"{frame.file_name}:{frame.function_name}"):
            return True
    return False
