"""A value and all that it reaches, written down so that it can be compared, and copied as it was."""

import builtins
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Self

from jaxvpc._pinning.ownership import is_foundation
from jaxvpc.errors import ModelError


class ComparedByValue:
    """An object that never changes, so that a record can refer to it, and compare it with ``==``."""

    def __deepcopy__(self, _memo: object) -> Self:
        return self


@dataclass(frozen=True)
class Globals(ComparedByValue):
    """A module's globals. Those that a record does not hold are taken from ``live`` when it is copied."""

    name: str
    live: Mapping[str, object] = field(compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self.name,)


@dataclass(frozen=True, eq=False)
class Record:
    data: bytes
    """A pickle, in which all that is referred to and not copied is a place in ``shared``."""
    shared: tuple[object, ...]
    """Code, classes, JAX arrays, and the modules and functions of libraries."""
    classes: tuple[type, ...]
    """The user's, among those."""
    complete: bool
    """False if the value may depend on something that is not recorded."""
    names_class_in_super: bool
    abridged: bool = False
    """It lacks parts that are never read, and serves only to be compared."""

    @cached_property
    def key(self) -> Hashable:
        """Equal for records of equal values."""
        return self.data, tuple(x if isinstance(x, ComparedByValue | CodeType) else id(x) for x in self.shared)

    def copy(self, classes: Mapping[type, type]) -> Any:
        """The value as it was, in objects of its own, and with these classes in place of the user's."""
        return _Reader(self, classes).load()

    def __reduce__(self) -> tuple[Any, ...]:
        shared = tuple(map(_picklable, self.shared))
        return Record, (self.data, shared, self.classes, self.complete, self.names_class_in_super, self.abridged)


class Call:
    """Is pickled as the result of this call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def by_reference(value: object) -> Record:
    """An incomplete record, whose copy is the value itself."""
    return Record(pickle.dumps(Call(reader, "shared", 0)), (value,), (), complete=False, names_class_in_super=False)


def _picklable(value: object) -> object:
    if isinstance(value, CodeType):
        return Call(_code_from, MAGIC_NUMBER, marshal.dumps(value))
    if isinstance(value, ModuleType):
        return Call(importlib.import_module, value.__name__)
    # By the name that a library has for it: pickle finds no way to some, and would make copies of others.
    for module in (types, sys.modules.get(str(getattr(value, "__module__", None)))):
        if module is not None and is_foundation(vars(module)):
            for name in (name for name, member in list(vars(module).items()) if member is value):
                return Call(getattr, _picklable(module), name)
    return value


def _code_from(version: bytes, data: bytes) -> CodeType:
    if version != MAGIC_NUMBER:
        raise ModelError("This model or statistic was pickled by another version of Python. Make it again.")
    return marshal.loads(data)


def _globals_of(name: str) -> Globals:
    try:
        return Globals(name, vars(importlib.import_module(name)))
    except ImportError:
        return Globals(name, {"__name__": name})


class _Reader(pickle.Unpickler):
    """The pickle calls this reader's methods by name, through ``reader``."""

    def __init__(self, record: Record, classes: Mapping[type, type]) -> None:
        super().__init__(io.BytesIO(record.data))
        self.record, self.classes = record, classes
        self.modules: dict[str, ModuleType] = {}

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        assert name == reader.__name__
        return lambda method, *arguments: getattr(self, method)(*arguments)

    def shared(self, place: int) -> object:
        value = self.record.shared[place]
        return self.classes.get(value, value) if isinstance(value, type) else value

    def original_class_cell(self, place: int) -> CellType:
        return CellType(self.record.shared[place])

    def module(self, place: int) -> ModuleType:
        """A copy, which the functions of that module share as their globals."""
        original = self.record.shared[place]
        assert isinstance(original, Globals)
        module = self.modules[original.name] = ModuleType(original.name)
        vars(module).update(original.live, __builtins__={**vars(builtins), "__import__": self._import})
        return module

    def _import(self, *arguments: Any, **options: Any) -> ModuleType:
        module = builtins.__import__(*arguments, **options)
        return self.modules.get(module.__name__, module)


def reader(method: str, *arguments: object) -> object:
    """The one name in a record's pickle. ``_Reader`` puts a call of its own method in this function's place."""
    raise TypeError("A record's data are read by Record.copy.")


# The steps below rebuild what pickle cannot. Each makes an empty object and fills it in later, which allows for cycles.


def new_function(code: CodeType, module: ModuleType, name: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(module), name, None, closure)


def set_attributes(_owner: object, settings: list[tuple[object, str, object]]) -> None:
    for target, name, value in settings:
        setattr(target, name, value)


def set_state(instance: object, state: Any) -> None:
    """What pickle does by default, without asking for ``__setstate__``: a user's ``__getattr__`` may not cope."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        object.__getattribute__(instance, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)


def new_cell() -> CellType:
    return CellType()
