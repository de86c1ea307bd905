"""Tell the user's code, which may change during a session, from libraries, which are taken not to."""

import functools
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

_FOUNDATIONS = frozenset({"equinox", "jax", "jaxlib", "jaxvpc", "numpy", "pandas", "scipy"})
"""These are libraries wherever they lie, and even if one of their functions is what is pinned."""

_DEFAULT_MODULES = ("builtins", "types", "abc")
"""What Python gives as the module of a class that was made by ``exec``, ``make_dataclass`` or the like."""
_IMMUTABLE_TYPE = 1 << 8
"""The flag of the types that are written in C."""

Namespace = Mapping[str, object]
"""A module's globals."""


def package_of(value: object) -> str:
    """The top-level package in which a function or an object's class was written."""
    while isinstance(value, functools.partial):
        value = value.func
    return str(getattr(value, "__module__", "")).partition(".")[0]


def is_foundation(namespace: Namespace) -> bool:
    """Whether a module is Python's own, or one that this library is built on."""
    return _origin(str(namespace.get("__name__")), str(namespace.get("__file__", ""))) == "foundation"


def is_users(namespace: Namespace, own_package: str) -> bool:
    """Whether a module is a script, a notebook, a file outside ``site-packages``, or part of ``own_package``."""
    name = str(namespace.get("__name__"))
    origin = _origin(name, str(namespace.get("__file__", "")))
    return origin == "user" or (origin == "installed" and name.partition(".")[0] == own_package)


def is_users_class(cls: type, own_package: str) -> bool:
    """Whether a class was written in a module of the user's, or was made at run time outside any module."""
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return False
    module = sys.modules.get(cls.__module__)
    if cls.__module__ in _DEFAULT_MODULES:
        return getattr(module, cls.__name__, None) is not cls
    return is_users({"__name__": cls.__module__} if module is None else vars(module), own_package)


def extends_ours(cls: type) -> bool:
    """Whether this is the user's subclass of one of this library's classes, such as ``Error`` or ``Effects``."""
    return package_of(cls) != "jaxvpc" and any(package_of(base) == "jaxvpc" for base in cls.__mro__)


@functools.lru_cache(maxsize=4096)
def _origin(name: str, file: str) -> Literal["foundation", "installed", "user"]:
    """Where the module with this name and file comes from."""
    package, path = name.partition(".")[0], Path(file)
    if package in _FOUNDATIONS:
        return "foundation"
    if name == "__main__":
        return "user"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "installed"
    # A user's own file may have the name of a standard module, such as statistics.py.
    if package in sys.stdlib_module_names and (not file or path.is_relative_to(sysconfig.get_path("stdlib"))):
        return "foundation"
    return "user"
