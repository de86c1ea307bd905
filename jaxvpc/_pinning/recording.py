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

Reduction = tuple[Any, ...]
"""As from ``__reduce__``: a function and its arguments; then a state, two iterators, and what sets the state."""
InstanceState = Mapping[str, object] | tuple[Mapping[str, object] | None, Mapping[str, object]]
"""An object's ``__dict__``; or that and its slots."""


class ComparedByValue:
    """An object that never changes, so that a recording can refer to it, and compare it with ``==``."""

    def __deepcopy__(self, _memo: object) -> Self:
        return self


@dataclass(frozen=True)
class ModuleGlobals(ComparedByValue):
    """A module's globals. Those that a recording does not hold are taken from ``live`` when it is copied."""

    name: str
    live: Mapping[str, object] = field(compare=False, repr=False)

    def __reduce__(self) -> Reduction:
        return _globals_of, (self.name,)


@dataclass(frozen=True, eq=False)
class Recording:
    """One value as ``recorder.record`` wrote it down."""

    data: bytes
    """A pickle, in which all that is referred to and not copied is a place in ``shared``."""
    shared: tuple[object, ...]
    """Code, classes, JAX arrays, and the modules and functions of libraries."""
    classes: tuple[type, ...]
    """The user's, among those."""
    complete: bool
    """False if the value may depend on something that is not recorded."""
    names_class_in_super: bool
    """Some function in it calls ``super(Name, self)``, which a copied class would lead astray."""
    abridged: bool = False
    """It lacks parts that are never read, and serves only to be compared."""

    @cached_property
    def key(self) -> Hashable:
        """Equal for recordings of equal values."""
        return self.data, tuple(x if isinstance(x, ComparedByValue | CodeType) else id(x) for x in self.shared)

    def copy(self, classes: Mapping[type, type]) -> object:
        """The value as it was, in objects of its own, and with these classes in place of the user's."""
        return _Reader(self, classes).load()

    def __reduce__(self) -> Reduction:
        shared = tuple(map(_picklable, self.shared))
        return Recording, (self.data, shared, self.classes, self.complete, self.names_class_in_super, self.abridged)


class PickledCall:
    """Stands in a pickle for the result of a call, which is made when the pickle is read."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> Reduction:
        return self.function, self.arguments


def by_reference(value: object) -> Recording:
    """An incomplete recording, whose copy is the value itself."""
    return Recording(
        pickle.dumps(PickledCall(reader, "shared", 0)), (value,), (), complete=False, names_class_in_super=False
    )


def _picklable(value: object) -> object:
    """A shared object in a form that can travel to another process."""
    if isinstance(value, CodeType):
        return PickledCall(_code_from, MAGIC_NUMBER, marshal.dumps(value))
    if isinstance(value, ModuleType):
        return PickledCall(importlib.import_module, value.__name__)
    # By the name that a library has for it: pickle finds no way to some, and would make copies of others.
    for module in (types, sys.modules.get(str(getattr(value, "__module__", None)))):
        if module is not None and is_foundation(vars(module)):
            for name, member in list(vars(module).items()):
                if member is value:
                    return PickledCall(getattr, _picklable(module), name)
    return value


def _code_from(version: bytes, data: bytes) -> CodeType:
    if version != MAGIC_NUMBER:
        raise ModelError("This model or statistic was pickled by another version of Python. Make it again.")
    return marshal.loads(data)


def _globals_of(name: str) -> ModuleGlobals:
    """This process's globals of that module, or none if it has no such module."""
    try:
        return ModuleGlobals(name, vars(importlib.import_module(name)))
    except ImportError:
        return ModuleGlobals(name, {"__name__": name})


class _Reader(pickle.Unpickler):
    """Makes one copy from a recording. The pickle calls its methods by name, through ``reader``."""

    def __init__(self, recording: Recording, classes: Mapping[type, type]) -> None:
        super().__init__(io.BytesIO(recording.data))
        self.recording, self.classes = recording, classes
        self.modules: dict[str, ModuleType] = {}

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        assert name == reader.__name__
        return lambda method, *arguments: getattr(self, method)(*arguments)

    def shared(self, place: int) -> object:
        """An object that was referred to and not copied; or, for a class of the user's, its copy."""
        value = self.recording.shared[place]
        return self.classes.get(value, value) if isinstance(value, type) else value

    def original_class_cell(self, place: int) -> CellType:
        return CellType(self.recording.shared[place])

    def module(self, place: int) -> ModuleType:
        """A copy, which the functions of that module share as their globals."""
        original = self.recording.shared[place]
        assert isinstance(original, ModuleGlobals)
        module = self.modules[original.name] = ModuleType(original.name)
        vars(module).update(original.live, __builtins__={**vars(builtins), "__import__": self._import})
        return module

    def _import(self, *arguments: Any, **options: Any) -> ModuleType:
        """``import`` within a copied function, which finds the copies of the user's modules."""
        module = builtins.__import__(*arguments, **options)
        return self.modules.get(module.__name__, module)


def reader(method: str, *arguments: object) -> object:
    """The one name in a recording's pickle. ``_Reader`` puts a call of its own method in this function's place."""
    raise TypeError("A recording's data are read by Recording.copy.")


# The steps below rebuild what pickle cannot. Each makes an empty object and fills it in later, which allows for cycles.


def new_function(code: CodeType, module: ModuleType, name: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(module), name, None, closure)


def set_attributes(_owner: object, settings: list[tuple[object, str, object]]) -> None:
    for target, name, value in settings:
        setattr(target, name, value)


def set_state(instance: object, state: InstanceState) -> None:
    """What pickle does by default, without asking for ``__setstate__``: a user's ``__getattr__`` may not cope."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        object.__getattribute__(instance, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)


def new_cell() -> CellType:
    return CellType()
