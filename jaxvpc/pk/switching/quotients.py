"""Find the sign of x where it is written as x/|x|, |x|/x or x/√x², with any other factors.

No one operation of such a formula jumps, so it has to be known by its form.
"""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxvpc._numerics.programs import Operation, TracedProgram, Variable

SIGN_QUOTIENT = "sign_quotient"
"""The name given to such a division. Its inputs are the numerator, the denominator, and each such x."""


class _Product(NamedTuple):
    """What is known of a value as a product. Of variables with the same formula, the first stands for all."""

    factors: frozenset[Variable] = frozenset()
    magnitudes: frozenset[Variable] = frozenset()
    """Those whose absolute values are factors."""
    square_of: Variable | None = None


def with_sign_quotients(program: TracedProgram) -> TracedProgram:
    """The same program, with each division that takes a sign renamed ``SIGN_QUOTIENT``."""
    if not any(operation.name in ("abs", "sqrt") for operation in program.operations):
        return program
    first = _first_alike(program)
    products: dict[Variable, _Product] = {}
    operations = []
    for operation in program.operations:
        inputs = [first.get(variable, variable) for variable in operation.inputs]
        parts = [products.get(variable, _Product(frozenset([variable]))) for variable in inputs]
        if (product := _product(operation, inputs, parts)) is not None:
            (output,) = operation.outputs
            products[output] = product._replace(factors=product.factors | {output})
        signed: frozenset[Variable] = frozenset()
        if operation.name == "div":
            above, below = parts
            signed = (above.factors & below.magnitudes) | (above.magnitudes & below.factors)
        # In the program's order, so that the switches are numbered alike in every run.
        in_order = [x for x in (*program.inputs, *first) if x in signed] if signed else []
        operations.append(_as_sign_quotient(operation, in_order) if in_order else operation)
    return dataclasses.replace(program, operations=tuple(operations))


def _first_alike(program: TracedProgram) -> dict[Variable, Variable]:
    """For each computed variable, the first that has the same formula. ``t - end`` may well be written twice."""
    first: dict[Variable, Variable] = {}
    by_formula: dict[Hashable, tuple[Variable, ...]] = {}

    def identity(variable: Variable) -> Hashable:
        if variable.is_real and variable.constant is not None and not variable.shape:
            return np.asarray(variable.constant).item()
        return first.get(variable, variable)

    for operation in program.operations:
        outputs = operation.outputs
        if not operation.programs and not operation.has_side_effects:
            formula = operation.name, repr(operation.parameters), *map(identity, operation.inputs)
            outputs = by_formula.setdefault(formula, outputs)
        first.update(zip(operation.outputs, outputs, strict=True))
    return first


def _product(operation: Operation, inputs: list[Variable], parts: list[_Product]) -> _Product | None:
    """The operation's result as a product, if it is one."""
    name = operation.name
    if name == "mul":
        left, right = parts
        square_of = inputs[0] if inputs[0] is inputs[1] else None
        return _Product(left.factors | right.factors, left.magnitudes | right.magnitudes, square_of)
    if name in ("div", "neg", "convert_element_type"):
        return _Product(parts[0].factors, parts[0].magnitudes)
    if name == "abs":
        return _Product(magnitudes=frozenset(inputs))
    if name == "sqrt" and parts[0].square_of is not None:
        return _Product(magnitudes=frozenset([parts[0].square_of]))
    power = inputs[1].constant if name == "pow" else operation.parameters.get("y")
    if name == "square" or (name in ("pow", "integer_pow") and np.array_equal(np.asarray(power), 2)):
        return _Product(square_of=inputs[0])
    return None


def _as_sign_quotient(division: Operation, signed: list[Variable]) -> Operation:
    return division._replace(
        name=SIGN_QUOTIENT,
        inputs=(*division.inputs, *signed),
        apply=lambda numerator, denominator, *_: division.apply(numerator, denominator),
    )
