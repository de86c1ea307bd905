"""The part of a dictionary or an object that some code can read, so that a change to the rest compiles nothing.

Settings often hold the parameters' values too, and an object that fits a model keeps its history. The part is
taken only where the bytecode shows every use: ``settings["dose"]``, ``self.dose``. Anything else takes the whole.
"""

import abc
import dis
import functools
import inspect
from types import CodeType, FunctionType, SimpleNamespace
from typing import Literal, NamedTuple

from jaxvpc._pinning.ownership import is_users_class
from jaxvpc._pinning.reads import instructions_of, is_attribute

_ABSENT = object()


class VariableUse(NamedTuple):
    """One thing that code does with a variable: ``x.name``, ``x["name"]``, or anything else, which may read all."""

    kind: Literal["attribute", "item", "whole"]
    name: str = ""


WHOLE = VariableUse("whole")


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType, variable: str) -> frozenset[VariableUse]:
    """What this code, and the code inside it, does with any variable of that name."""
    if {"super", "locals", "vars"} & set(code.co_names):  # They reach a variable without naming it.
        return frozenset([WHOLE])
    steps, uses = instructions_of(code), set()
    in_cell = variable in code.co_cellvars or variable in code.co_freevars
    for place, step in enumerate(steps):
        is_local = step.opcode in dis.haslocal or step.opcode in dis.hasfree
        if not is_local and step.opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
            continue
        if is_local and in_cell and "DEREF" not in step.opname:
            continue  # It hands the cell to inner code, which is searched below.
        # From Python 3.13, one instruction may load two variables. What follows applies only to the last.
        *others, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if variable in others:
            uses.add(WHOLE)
        if variable == last:
            uses.add(_use(*steps[place + 1 : place + 3]) if "LOAD" in step.opname else WHOLE)
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(uses.union(*(uses_of(own, variable) for own in inner)))


def _use(first: dis.Instruction, second: dis.Instruction | None = None) -> VariableUse:
    """What the next instructions do with a value that was just loaded."""
    if is_attribute(first):
        return VariableUse("attribute", first.argval)
    is_subscript = second is not None and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]")
    if first.opname == "LOAD_CONST" and isinstance(first.argval, str) and is_subscript:
        return VariableUse("item", first.argval)
    return WHOLE


def uses_of_self(method: object) -> frozenset[VariableUse]:
    """What a method does with its first argument."""
    if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
        return frozenset([WHOLE])
    return uses_of(method.__code__, method.__code__.co_varnames[0])


def part_read(value: object, uses: frozenset[VariableUse], own_package: str) -> object:
    """Something that differs whenever these uses of ``value`` would. Often that is the value itself."""
    if type(value) is dict and all(use.kind == "item" for use in uses):
        return {use.name: value.get(use.name, _ABSENT) for use in sorted(uses)}
    if not _is_plain(value, own_package):
        return value
    # A method or a property that is used brings its own uses of the object, so the list grows as it is walked.
    waiting = list(uses)
    for use in waiting:
        if use.kind != "attribute":
            return value
        member = inspect.getattr_static(type(value), use.name, None)
        if hasattr(member, "__get__") and not isinstance(member, staticmethod | classmethod):
            waiting += uses_of_self(member.fget if type(member) is property else member).difference(waiting)
    return type(value), {use.name: vars(value).get(use.name, _ABSENT) for use in sorted(waiting)}


def _is_plain(value: object, own_package: str) -> bool:
    """Whether its attributes are those in its ``__dict__`` and in classes of the user's."""
    bases = [base for base in type(value).__mro__ if base not in (object, abc.ABC, SimpleNamespace)]
    return type(value).__dictoffset__ != 0 and all(
        is_users_class(base, own_package) and not {"__getattr__", "__getattribute__"} & vars(base).keys()
        for base in bases
    )
