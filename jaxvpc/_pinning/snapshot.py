"""A value as it was at one moment, together with the user's classes that it reaches.

A class's copy is a subclass with the recorded methods and attributes. Where there can be none, the class itself
serves for as long as it stays as it was.
"""

import functools
import types
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, cast

import jax

from jaxvpc._pinning.ownership import extends_ours, is_users_class, package_of
from jaxvpc._pinning.recorder import record
from jaxvpc._pinning.recording import ComparedByValue, Recording, Reduction, by_reference
from jaxvpc.errors import ModelError, listing

_Definition = tuple[tuple[type, ...], dict[str, object]]


class Snapshot(ComparedByValue):
    """A value as it is now, which can be compared with others and copied later.

    Equal snapshots give copies that behave alike. One that may have missed something is equal to no other.

    Args:
        value: Anything, such as a function or an object with methods.
        own_package: Counts as the user's code even if it is installed. By default, that of ``value``.
    """

    def __init__(self, value: object, own_package: str | None = None) -> None:
        self._package = package_of(value) if own_package is None else own_package
        self.classes: dict[type, Recording] = {}
        """The user's classes, each recorded by itself, to tell which has changed."""
        try:
            self._compared = self._record(value, to_compare=True)
            self._whole = self._record(value, to_compare=False) if self._compared.abridged else self._compared
        except Exception:  # It is nested too deeply, or an object's own code fails when it is looked into.
            self._whole = self._compared = by_reference((value, []))
            self.classes = {}
        self._unique_id = None if self._compared.complete else uuid.uuid4()

    def _record(self, value: object, *, to_compare: bool) -> Recording:
        """Record the pair of the value and the definitions of the classes that it reaches, and fill ``classes``."""
        write = functools.partial(record, own_package=self._package, root=value, to_compare=to_compare)
        alone = write((value, []))
        self.classes = {}
        waiting = list(alone.classes)  # It grows as it is walked, since a class may reach others.
        for cls in waiting:
            if cls not in self.classes:
                self.classes[cls] = write(_definition(cls))
                waiting += self.classes[cls].classes
        # In one recording, so that an object which both a method and the value reach is one object in the copy.
        return write((value, list(map(_definition, self.classes)))) if self.classes else alone

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Snapshot) and self._unique_id == other._unique_id and self.has_same_content(other)
        )

    def __hash__(self) -> int:
        return hash(self._compared.data)

    def has_same_content(self, other: "Snapshot") -> bool:
        """Whether all that the two recorded, and that their code can read, is the same."""
        return self._compared.key == other._compared.key

    def copy(self, *, keeping: Collection[type] = ()) -> Any:
        """The value as it was, out of the user's reach. Equal snapshots give one object, while it is remembered.

        Args:
            keeping: Classes not to copy, since the value will meet instances of the originals.
        """
        changed = {cls for cls, was in self.classes.items() if record(_definition(cls), self._package).key != was.key}
        # A named tuple is plain data, which the caller may get back, and then knows by its class.
        kept = frozenset(cls for cls in self.classes if cls in keeping or issubclass(cls, tuple)) - changed
        restore = _restore_cached if self._unique_id is None else _restore
        value, copies = restore(self, kept)
        if lost := changed - copies.keys():
            raise ModelError(changed_since(f"The class {listing(sorted(cls.__name__ for cls in lost))}"))
        return value


def state_of_copy(instance: object) -> Snapshot:
    """All that a private copy's methods can read or write. A plain snapshot takes a copied class never to change."""
    package = package_of(instance)
    classes = [cls for cls in type(instance).__mro__ if is_users_class(cls, package)]
    return Snapshot((getattr(instance, "__dict__", None), list(map(_definition, classes))), package)


def changed_since(what: str) -> str:
    """The message for code that has changed and cannot be run as it was."""
    return (
        f"{what}, or something that it reads, has changed since the model or statistic was made, and cannot be run "
        "as it was. Make the model or statistic again."
    )


def _definition(cls: type) -> _Definition:
    """A class's bases, methods and attributes, without the bookkeeping that Python and metaclasses keep on it."""

    def matters(name: str, value: object) -> bool:
        if name in ("__repr__", "__annotate_func__", "_abc_impl"):
            return False
        special = name.startswith("_") and name.endswith("_")
        return not special or (name.startswith("__") and isinstance(value, types.FunctionType))

    return cls.__bases__, {name: value for name, value in vars(cls).items() if matters(name, value)}


def _restore(snapshot: Snapshot, kept: frozenset[type]) -> tuple[object, dict[type, type]]:
    """A copy of the value, and of each class that allows one and is not to be ``kept``."""
    copies: dict[type, type] = {}
    # Bases come before their subclasses.
    for cls in sorted(snapshot.classes, key=lambda cls: len(cls.__mro__)):
        # With the copy under that name, super(Name, self) would lead back into the original.
        if cls not in kept and not snapshot.classes[cls].names_class_in_super and (copy := _subclass(cls, copies)):
            copies[cls] = copy
    value, definitions = cast(tuple[object, list[_Definition]], snapshot._whole.copy(copies))
    for cls, (_, attributes) in zip(snapshot.classes, definitions, strict=True):
        if cls in copies:
            if extends_ours(cls):
                attributes["__reduce_ex__"] = functools.partialmethod(_reduce_copy, _InstanceMaker(snapshot, kept, cls))
            for name, attribute in attributes.items():
                type.__setattr__(copies[cls], name, attribute)
    return value, copies


_restore_cached = functools.lru_cache(maxsize=128)(_restore)
"""To ``jit``, and to any cache that goes by identity, a new copy is a new program."""


def _subclass(cls: type, copies: dict[type, type]) -> type | None:
    """The empty copy of a class. None if it takes no subclass, as an enum, or JAX would treat one otherwise."""
    bases = cls, *(copies[base] for base in cls.__bases__ if base in copies)
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__pinned_from__": cls}
    if any("__init_subclass__" in vars(base) and is_users_class(base, "") for base in cls.__mro__):
        return None  # It may keep a register of its subclasses.
    try:
        copy = types.new_class(cls.__name__, bases, exec_body=lambda namespace: namespace.update(body))
    except Exception:  # Whatever its metaclass raises.
        return None
    return copy if jax.tree_util.is_tree_node(copy) == jax.tree_util.is_tree_node(cls) else None


def _reduce_copy(instance: object, maker: Callable[[], object], _protocol: int) -> Reduction:
    """``__reduce_ex__`` for the instances of a class's copy, which has no name by which pickle could find it."""
    return maker, (), vars(instance)


@dataclass(frozen=True)
class _InstanceMaker(ComparedByValue):
    """Makes empty instances of one class's copy."""

    snapshot: Snapshot
    kept: frozenset[type]
    original: type

    def __call__(self) -> object:
        return object.__new__(_restore_cached(self.snapshot, self.kept)[1][self.original])
