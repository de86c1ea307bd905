"""Write a ``Recording``. Pickle does the walking, and is told how to take functions and modules by value."""

import builtins
import copyreg
import functools
import io
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from numbers import Number
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, NotImplementedType
from typing import Any

import jax
import numpy as np

from jaxvpc._numerics import unstable
from jaxvpc._pinning.ownership import is_foundation, is_users, is_users_class, package_of
from jaxvpc._pinning.parts import VariableUse, part_read, uses_of, uses_of_self
from jaxvpc._pinning.reads import reads_of
from jaxvpc._pinning.recording import (
    ComparedByValue,
    ModuleGlobals,
    PickledCall,
    Recording,
    Reduction,
    new_cell,
    new_function,
    reader,
    set_attributes,
    set_state,
)

Setting = tuple[object, str, object]
"""An object, the name of an attribute, and its value."""

_JITTED, _CACHED = type(jax.jit(abs)), type(functools.cache(abs))
_LOCKS = type(threading.Lock()), type(threading.RLock())
_NEVER_COPIED = (CodeType, ComparedByValue, jax.Array, unstable.Tracer, io.IOBase, *_LOCKS)
_SETTINGS = (Number, str, np.ndarray, jax.Array, dict, list, tuple, ModuleType)
"""What is recorded when the user's code reads it from an installed package."""


def record(value: object, own_package: str, *, root: object = None, to_compare: bool = False) -> Recording:
    """Write down a value and all that it reaches.

    Args:
        value: Anything. What pickle refuses is referred to, and leaves the recording incomplete.
        own_package: Counts as the user's code even if it is installed.
        root: An object that is copied whatever it is.
        to_compare: Leave out the parts of dictionaries and objects that are never read. If there are any, the recording
            is ``abridged``, and gives no copy.
    """
    file = io.BytesIO()
    recorder = _Recorder(file, root, own_package, to_compare)
    recorder.dump(value)
    return Recording(
        file.getvalue(),
        tuple(recorder.shared),
        tuple(recorder.classes),
        recorder.complete,
        recorder.class_in_super,
        recorder.abridged,
    )


def is_class_copy(cls: type) -> bool:
    """Whether a snapshot made this class, as its copy of one of the user's."""
    return "__pinned_from__" in vars(cls)


class _Recorder(pickle.Pickler):
    """A pickler that takes the user's functions and modules by value, and refers to what belongs to libraries."""

    def __init__(self, file: io.BytesIO, root: object, own_package: str, to_compare: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.root, self.own_package, self.to_compare = root, own_package, to_compare
        self.shared: list[object] = []
        self.classes: list[type] = []
        self.modules: dict[int, PickledCall] = {}
        self.complete, self.class_in_super, self.abridged = True, False, False

    def reducer_override(self, value: object) -> Reduction | NotImplementedType:
        """Called once for each object that is not a number, a string or a built-in container."""
        if value is reader or type(value) is PickledCall:
            return NotImplemented
        if isinstance(value, type):
            if is_users_class(value, self.own_package) and not is_class_copy(value):
                self.classes.append(value)
            return self._share(value)
        if isinstance(value, ModuleType):
            return self._whole_module(value) if is_users(vars(value), self.own_package) else self._share(value)
        if self._stays_as_it_is(value):
            return self._share(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        return self._wrapper(value) or self._object(value)

    def _place(self, value: object) -> int:
        """Add an object to ``shared``, and give its position there."""
        self.shared.append(value)
        return len(self.shared) - 1

    def _share(self, value: object) -> Reduction:
        """Have the copy refer to this very object."""
        return reader, ("shared", self._place(value))

    def _stays_as_it_is(self, value: object) -> bool:
        """Whether an object is taken never to change, so that it needs no copy."""
        kind = type(value)
        if kind is object or issubclass(kind, _NEVER_COPIED) or isinstance(value, jax.Array):
            return True
        if type(value) is weakref.ref:
            return callable(value())  # Decorators keep these to the functions that they made.
        if package_of(kind) == "jaxvpc" and kind.__eq__ is object.__eq__:
            # Such as a study's design, or the formulas of a control stream. They are large, and never change.
            return value is not self.root
        if isinstance(value, FunctionType) and _is_our_method(value):
            return True
        if kind is np.ndarray or is_users_class(kind, self.own_package):
            return False
        # What a library defines, such as jnp.exp or a sentinel, as against what it makes, such as jax.vmap(f).
        home = sys.modules.get(str(getattr(value, "__module__", None)))
        if home is None or is_users(vars(home), self.own_package):
            return False
        members = vars(home)
        return members.get(getattr(value, "__name__", "")) is value or any(x is value for x in list(members.values()))

    def _part(self, value: object, uses: frozenset[VariableUse]) -> object:
        """The value; or, in a recording that is only to be compared, as much of it as these uses read."""
        part = part_read(value, uses, self.own_package) if self.to_compare else value
        self.abridged |= part is not value
        return part

    def _module_copy(self, namespace: dict[str, Any]) -> PickledCall:
        """What stands in the pickle for the one copy of these globals."""
        if id(namespace) not in self.modules:
            original = ModuleGlobals(str(namespace.get("__name__")), namespace)
            self.modules[id(namespace)] = PickledCall(reader, "module", self._place(original))
        return self.modules[id(namespace)]

    def _whole_module(self, module: ModuleType) -> Reduction:
        """For a module that is passed around, so that any attribute may be read."""
        copy = self._module_copy(vars(module))
        settings = [(copy, name, value) for name, value in vars(module).items() if not name.startswith("__")]
        return _same, (copy,), settings, None, None, set_attributes

    def _function(self, function: FunctionType) -> Reduction:
        """A function by value: its code, defaults and closure, and the globals that it reads if they are the user's."""
        code, namespace = function.__code__, function.__globals__
        names = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__")
        settings: list[Setting] = [(function, name, getattr(function, name)) for name in names]
        home: object = sys.modules.get(str(namespace.get("__name__")))
        if is_users(namespace, self.own_package) or getattr(home, "__dict__", None) is not namespace:
            home = self._module_copy(namespace)
            settings += self._globals_read(code, namespace)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = tuple(self._cell(cell, code, name) for name, cell in cells)
        return new_function, (code, home, function.__name__, closure or None), settings, None, None, set_attributes

    def _cell(self, cell: CellType, code: CodeType, name: str) -> object:
        """What stands in the pickle for the closure's variable ``name``."""
        try:
            value = cell.cell_contents
        except ValueError:  # It will be filled later.
            self.complete = False
            return PickledCall(reader, "shared", self._place(cell))
        if name == "__class__":  # A class's copy is its subclass, so super() must go on from the original.
            return PickledCall(reader, "original_class_cell", self._place(value))
        part = self._part(value, uses_of(code, name))
        return cell if part is value else part

    def _globals_read(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[Setting]:
        """The assignments that give the module's copy all that this code reads, as it is now."""
        reads = reads_of(code)
        self.complete &= not reads.may_read_more
        self.class_in_super |= reads.names_class_in_super
        for name, *attributes in reads.chains:
            if isinstance(namespace.get(name), ModuleType):
                yield from self._chain(namespace, name, attributes)
            elif name in namespace:
                yield self._module_copy(namespace), name, self._part(namespace[name], uses_of(code, name))
            elif not hasattr(builtins, name):
                self.complete = False  # It may be defined later.
        for package in reads.imports:
            package = package or str(namespace.get("__package__")).partition(".")[0]
            # No code reads this name. It draws the package into the recording, if that is the user's.
            yield self._module_copy(namespace), f"__imported_{package}__", sys.modules.get(package)

    def _chain(self, namespace: dict[str, Any], name: str, attributes: list[str]) -> Iterator[Setting]:
        """One global. Of a module, only the attribute that is read, so that a change to the rest compiles nothing."""
        value, owner = namespace[name], self._module_copy(namespace)
        if not isinstance(value, ModuleType) or not attributes or is_foundation(vars(value)):
            yield owner, name, value
            return
        inner = vars(value)
        found = inner.get(attributes[0])
        if attributes[0] in inner and (is_users(inner, self.own_package) or isinstance(found, _SETTINGS)):
            yield owner, name, self._module_copy(inner)
            yield from self._chain(inner, attributes[0], attributes[1:])
        elif is_users(inner, self.own_package):
            yield owner, name, value
        else:
            yield owner, name, self._module_copy(inner)

    def _wrapper(self, value: Any) -> Reduction | None:
        """Python's and JAX's holders of functions, which pickle refuses, or would take by name."""
        kind = type(value)
        if kind is CellType:
            return new_cell, (), [(value, "cell_contents", value.cell_contents)], None, None, set_attributes
        if kind is MethodType:
            return MethodType, (value.__func__, self._part(value.__self__, uses_of_self(value.__func__)))
        if kind in (staticmethod, classmethod):
            return kind, (value.__func__,)
        if kind is property:
            return property, (value.fget, value.fset, value.fdel)
        if kind is MappingProxyType:
            return MappingProxyType, (dict(value),)
        # The two that remember results start afresh in the copy: what they remember may be of other globals.
        if kind is _CACHED:
            return _cached, (value.__wrapped__,)
        if kind is _JITTED and (static := unstable.static_arguments(value)):
            return _jitted, (value.__wrapped__, *static)
        return None

    def _object(self, value: object) -> Reduction:
        """Any other object, by its own way of being pickled. One that has none is shared."""
        kind = type(value)
        if hasattr(kind, "__del__"):  # It holds a file, a process or the like, which a copy would close as it goes.
            self.complete = False
            return self._share(value)
        try:
            reduction = _reduction(value)
        except Exception:  # Whatever its class raises to say that it cannot be pickled.
            self.complete = False
            return self._share(value)
        if isinstance(reduction, str):  # A constant that is known by its name.
            self.complete &= not is_users_class(kind, self.own_package)
            return self._share(value)
        if len(reduction) in (3, 4, 5) and not hasattr(kind, "__setstate__"):
            absent_iterators = (None,) * (5 - len(reduction))
            return *reduction, *absent_iterators, set_state
        return reduction


def _is_our_method(function: FunctionType) -> bool:
    """Whether this very function belongs to one of this library's classes, and so never changes."""
    owner, _, name = function.__qualname__.rpartition(".")
    if package_of(function) != "jaxvpc" or not owner:
        return False
    cls = getattr(sys.modules.get(function.__module__), owner, None)
    return isinstance(cls, type) and vars(cls).get(name) is function


def _reduction(value: object) -> Reduction | str:
    own = copyreg.dispatch_table.get(type(value))  # type: ignore[attr-defined]
    return own(value) if own else type(value).__reduce_ex__(value, pickle.HIGHEST_PROTOCOL)


def _same(value: object) -> object:
    return value


def _cached(function: Callable[..., object]) -> object:
    """A cached function with an empty cache. It is first called while JAX traces, and must not remember a tracer."""
    return functools.cache(jax.ensure_compile_time_eval()(function))


def _jitted(function: Callable[..., object], numbers: tuple[int, ...], names: tuple[str, ...]) -> object:
    return jax.jit(function, static_argnums=numbers, static_argnames=names)
