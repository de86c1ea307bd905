"""Evaluate a traced right-hand side operation by operation, and hand those that jump to a ``Holder``."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvpc._numerics.arrays import float_dtype, is_concrete
from jaxvpc._numerics.programs import CALLS, COMPARISONS, Operation, TracedProgram, Variable
from jaxvpc.errors import ModelError
from jaxvpc.pk.switching.holding import Holder
from jaxvpc.pk.switching.landmarks import CORNERS, mark_landmarks
from jaxvpc.pk.switching.quotients import SIGN_QUOTIENT, with_sign_quotients
from jaxvpc.pk.switching.terms import Term, constant, derived, jointly_mapped

_ARITHMETIC: dict[str, Callable[..., Term]] = {
    name: getattr(operator, "truediv" if name == "div" else name) for name in ("add", "sub", "mul", "div", "neg")
}
_REARRANGEMENTS = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "slice", "squeeze", "transpose")
_CONTINUOUS = ("_interp", "celu", "elu", "hard_tanh", "leaky_relu", "selu", "relu", "softplus")
"""JAX's functions that compare their argument with something, and do not jump."""
MAX_UNROLLED = 256


def interpret(program: TracedProgram, arguments: Sequence[Term], holder: Holder) -> list[Term]:
    """The program's results with its switches held. ``arguments`` start with the values that it closed over."""
    program = with_sign_quotients(program)
    return program.interpret(arguments, Term, lambda operation, terms: _apply(operation, terms, holder))


def _apply(operation: Operation, terms: list[Term], holder: Holder) -> list[Term]:
    """One operation's results. Whatever has no rule here is taken to be smooth."""
    name = operation.name
    if name == "convert_element_type" and is_concrete(terms[0].base) and not terms[0].moves:
        # A constant is kept out of the trace, for the guards in ``landmarks.py``.
        return [Term(np.asarray(terms[0].base, operation.outputs[0].dtype))]  # type: ignore[arg-type]
    if not any(term.moves or term.unheld is not None for term in terms):
        return [Term(x) for x in operation.apply(*(term.base for term in terms))]
    if name in CALLS:
        return _call(operation, terms, holder)
    if name == "cond":
        branches = [interpret(branch, terms[1:], holder) for branch in operation.programs]
        return [_select(terms[0], cases) for cases in zip(*branches, strict=True)]
    if name in ("scan", "while"):
        return _loop(operation, terms, holder)
    if name == "select_n":
        return [_select(terms[0], terms[1:])]
    if name == "sort" and len(terms) > 1:
        return _sort(operation, terms, holder)
    if all(map(_is_real, terms)):
        if name == SIGN_QUOTIENT:
            return [_sign_quotient(operation, terms, holder)]
        if name == "top_k":
            places = operation.apply(holder.ranks(terms[0], operation.parameters.get("axis", -1)))[1]
            return [_unchanged(operation, terms)[0], Term(places)]
        if (result := _linear(operation, terms)) or (result := _jump(operation, terms, holder)):
            return [result]
        mark_landmarks(name, terms, holder)
        if name in ("sin", "cos") and not terms[0].reads_state:
            phase = terms[0] - constant(np.pi / 2 if name == "sin" else 0.0)
            return [replace(_unchanged(operation, terms)[0], phases=(phase,))]
    return _unchanged(operation, terms)


def _is_real(term: Term) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(term.base), jnp.floating))


def _unchanged(operation: Operation, terms: Sequence[Term]) -> list[Term]:
    """The operation as it was written. Flags and indices also keep what they would be with nothing held."""
    results = [derived(x, terms) for x in operation.apply(*(term.array for term in terms))]
    if any(map(_is_real, results)) or all(term.unheld is None for term in terms):
        return results
    unheld = operation.apply(*(term.array if term.unheld is None else term.unheld for term in terms))
    return [replace(result, unheld=x) for result, x in zip(results, unheld, strict=True)]


def _linear(operation: Operation, terms: list[Term]) -> Term | None:
    """The result, if the operation can keep a value that is linear in time in its parts."""
    name = operation.name
    if any(variable.dtype != float_dtype() for variable in (*operation.inputs, *operation.outputs)):
        return None
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*terms)
    if name in _REARRANGEMENTS:
        return terms[0].mapped(lambda x: operation.apply(x)[0])
    return None


def _jump(operation: Operation, terms: list[Term], holder: Holder) -> Term | None:
    """The held result, if the operation is a comparison or a staircase."""
    name, x = operation.name, terms[0]
    dtype = operation.outputs[0].dtype
    if name in COMPARISONS:
        difference = x - terms[1]
        # Only the difference keeps all its digits late in a study.
        sides = (difference.array, 0.0) if difference.linear else (x.array, terms[1].array)
        outcome = getattr(operator, COMPARISONS[name])(*sides)
        return Term(holder.compare(difference, outcome, true_above=name in ("gt", "ge")), unheld=outcome)
    if name in ("argmax", "argmin"):
        place = operation.apply(x.array)[0]
        return Term(holder.largest(x if name == "argmax" else -x, operation.parameters["axes"][0], place))
    if name == "rem":
        return x - terms[1] * holder.truncate(x / terms[1])
    steps: dict[str, Callable[[], Term]] = {
        "floor": lambda: holder.floor(x),
        "ceil": lambda: -holder.floor(-x),
        "round": lambda: holder.floor(x + constant(0.5)),
        "sign": lambda: holder.sign(x),
    }
    if jnp.issubdtype(dtype, jnp.integer):
        steps["convert_element_type"] = lambda: holder.truncate(x)
    return Term(steps[name]().base.astype(dtype)) if name in steps else None


def _sign_quotient(operation: Operation, terms: list[Term], holder: Holder) -> Term:
    """x/|x|, turned back wherever x has left the side of 0 that is held."""
    (quotient,) = _unchanged(operation, terms)
    value = quotient.array
    for x in terms[2:]:
        if x.moves:
            positive = x.array >= 0
            turned = holder.compare(x, positive) != positive
            value = jnp.where(jnp.broadcast_to(turned, value.shape), -value, value)
    return derived(value, terms)


def _sort(operation: Operation, terms: list[Term], holder: Holder) -> list[Term]:
    """Arrays in the order of some keys, as in ``argsort``. They are sorted by the keys' held ranks instead."""
    axis, keys = operation.parameters["dimension"], terms[: operation.parameters["num_keys"]]
    ranks = [holder.ranks(key, axis) if key.moves and _is_real(key) else key.array for key in keys]
    results = operation.apply(*ranks, *(term.array for term in terms))[len(keys) :]
    return [derived(result, [term]) for result, term in zip(results, terms, strict=True)]


def _select(which: Term, cases: Sequence[Term]) -> Term:
    """The case that the held flag or index ``which`` picks."""
    if not which.moves and all(_is_real(case) and case.linear for case in cases):
        return jointly_mapped(lambda *x: lax.select_n(which.base, *x), cases)
    arrays = [case.array for case in cases]
    result, sources = lax.select_n(which.array, *arrays), [which, *cases]
    if which.unheld is None:
        return derived(result, sources)
    unheld = lax.select_n(which.unheld, *arrays)
    if not _is_real(cases[0]):
        return derived(result, sources, unheld)
    # A branch may have no value just past its edge, as where(x > 0, sqrt(x), 0) has none.
    return derived(jnp.where(jnp.isfinite(result), result, unheld), sources)


def _call(operation: Operation, terms: list[Term], holder: Holder) -> list[Term]:
    """Some of JAX's own functions are better known by name than by their parts."""
    name, x = operation.parameters.get("name"), terms[0]
    if name in ("remainder", "floor_divide") and len(terms) == 2 and _is_real(x) and jnp.ndim(terms[1].base) == 0:
        width = terms[1] if _is_real(terms[1]) else constant(terms[1].base)
        count = holder.floor(x, width)
        return [count if name == "floor_divide" else x - count * width]
    if name == "searchsorted" and len(terms) == 2 and not x.moves and jnp.ndim(x.base) == 1:
        return [Term(holder.search(x.base, terms[1], operation.apply(x.base, terms[1].array)[0]))]
    if name == "searchsorted" and len(terms) == 2 and _is_real(x) and jnp.ndim(x.base) == 1:
        return [Term(holder.search_moving(x, terms[1], operation.apply(x.array, terms[1].array)[0]))]
    if name == "signbit" and _is_real(x):
        # Its parts work on the number's bits. ``copysign`` calls it.
        (negative,) = operation.apply(x.array)
        return [Term(holder.compare(x, negative, true_above=False), unheld=negative)]
    if name in _CONTINUOUS and x.reads_state:
        return _unchanged(operation, terms)
    if name in CORNERS and len(terms) == 1 and _is_real(x):
        mark_landmarks(name, terms, holder)
        return _unchanged(operation, terms)
    assert operation.body is not None
    return interpret(operation.body, terms, holder)


def _loop(operation: Operation, terms: list[Term], holder: Holder) -> list[Term]:
    """A loop that holds a jump is written out, so that each turn has switches of its own."""
    body, length, unbounded = operation.body, operation.parameters.get("length", np.inf), operation.name == "while"
    assert body is not None
    # The pivots of ``lu`` jump, and the solution that is made of them does not.
    jumps = any(inner.jumps and inner.name != "lu" for inner in body.all_operations())
    # A loop of unknown length that is not given the time is taken for an iteration that converges.
    if not jumps or not length or (unbounded and all(term.drift is None for term in terms)):
        return _unchanged(operation, terms)
    if length > MAX_UNROLLED:
        raise ModelError(
            "derivatives has a switch in a loop, and the solver can follow only a fixed number of turns, up to "
            f"{MAX_UNROLLED}. Compare with a whole array at once, as in jnp.where(t > times, rates, 0).sum()."
        )

    # What is scanned over, and what is collected, has one axis more outside the loop than inside.
    def count_alike(outside: Sequence[Variable], inside: Sequence[Variable]) -> int:
        return sum(a.shape == b.shape for a, b in zip(outside, inside, strict=True))

    whole, carried = count_alike(operation.inputs, body.inputs), count_alike(operation.outputs, body.outputs)
    fixed, carry, collected = terms[: whole - carried], terms[whole - carried : whole], {}
    for turn in range(length)[:: -1 if operation.parameters["reverse"] else 1]:
        rows = [term.mapped(operator.itemgetter(turn)) for term in terms[whole:]]
        results = interpret(body, [*fixed, *carry, *rows], holder)
        carry, collected[turn] = results[:carried], results[carried:]
    columns = zip(*(collected[turn] for turn in range(length)), strict=True)
    return [*carry, *(jointly_mapped(lambda *x: jnp.stack(x), column) for column in columns)]
