"""Functions and pytrees that keep the meaning which they had when they were pinned."""

import functools
import inspect
import pickle
from collections.abc import Callable, Collection
from types import FunctionType, MethodType
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxvpc._pinning.ownership import extends_ours, is_users, is_users_class, package_of
from jaxvpc._pinning.recording import ComparedByValue, Reduction, set_state
from jaxvpc._pinning.snapshot import Snapshot, changed_since
from jaxvpc.errors import ModelError

T = TypeVar("T")
UserFunction = Callable[..., Any]
"""Any callable of the user's, whatever it takes and returns."""


class Pinned(ComparedByValue):
    """Calls a private copy of a function, with the globals, closures and helpers that it had when it was pinned.

    It is hashable, and equal to another whose code and values were the same, so that the two share their kernels.

    Args:
        function: Any callable. If it is pinned already, the original is pinned anew.
        beside: Pytrees that are traced with the function. They cannot be copied for it, so if they hold code of the
            user's that changes, a call is refused.
    """

    __wrapped__: UserFunction
    """The original, where ``inspect.signature`` looks for it."""

    def __init__(self, function: UserFunction, *, beside: object = None) -> None:
        self.__wrapped__ = function = function.__wrapped__ if isinstance(function, Pinned) else function
        self.__name__ = getattr(function, "__name__", "<lambda>")
        self._package = package_of(function)
        self._function = _snapshot_of(function)
        self._beside = _code_in(beside, self._package)
        self._beside_snapshot = None if self._beside is None else Snapshot(self._beside, self._package)

    def __call__(self, *arguments: object, **options: object) -> Any:
        """Call the copy. This happens only while JAX traces, so its checks cost a warm call nothing."""
        if self._beside_snapshot is None:
            return self._copy(())(*arguments, **options)
        if not self._beside_snapshot.has_same_content(Snapshot(self._beside, self._package)):
            raise ModelError(changed_since("A function or an object in theta=, effects= or error="))
        return self._copy(self._beside_snapshot.classes)(*arguments, **options)

    def _copy(self, keeping: Collection[type]) -> UserFunction:
        """The function as it was, with its own copies of all classes but those in ``keeping``."""
        try:
            return self._function.copy(keeping=keeping)
        except ModelError:
            raise
        except Exception as error:
            # An object that it reaches can be pickled and not read back. The original serves while it is as it was.
            if self._function.has_same_content(_snapshot_of(self.__wrapped__)):
                return self.__wrapped__
            raise ModelError(changed_since(f"The function {self.__name__}")) from error

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pinned):
            return False
        return self._function == other._function and self._beside_snapshot == other._beside_snapshot

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Reduction:
        """The copy travels, and not the function's name, under which another process may find something else."""
        try:
            pickle.dumps(self._function)
        except (pickle.PicklingError, TypeError, AttributeError):
            # It reaches something, such as a lock or an open file, that only its module can make again.
            if not self._function.has_same_content(_snapshot_of(self.__wrapped__)):
                raise ModelError(changed_since(f"The function {self.__name__}")) from None
            return functools.partial(Pinned, beside=self._beside), (self.__wrapped__,)
        return object.__new__, (Pinned,), {name: value for name, value in vars(self).items() if name != "__wrapped__"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__wrapped__ = self._function.copy()
        if self._beside is not None:  # Its functions came by name, and a change from here on is still noticed.
            self._beside_snapshot = Snapshot(self._beside, self._package)


def _snapshot_of(function: UserFunction) -> Snapshot:
    """A callable object is taken as its method, which shows which of its attributes matter."""
    call = inspect.getattr_static(type(function), "__call__", None)
    is_own_method = isinstance(call, FunctionType) and is_users_class(type(function), package_of(function))
    return Snapshot(MethodType(call, function) if is_own_method else function, package_of(function))


def with_own_arrays(tree: T) -> T:
    """A pytree that shares no container and no NumPy array with this one, which its owner may go on to change."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def with_pinned_code(tree: T) -> T:
    """A pytree in which the user's functions are pinned, and the user's errors and effects have copied classes."""

    def has_own_class(node: object) -> bool:
        return extends_ours(type(node))

    def pin(node: object) -> object:
        if isinstance(node, Pinned) or (isinstance(node, FunctionType) and is_users(node.__globals__, "")):
            return Pinned(node)
        if not has_own_class(node):
            return node
        pinned = object.__new__(Snapshot(getattr(node, "__pinned_from__", type(node))).copy())
        set_state(pinned, with_pinned_code(vars(node)))
        return pinned

    return jax.tree.map(pin, tree, is_leaf=has_own_class)


def _code_in(tree: object, package: str) -> object:
    """A pytree without its arrays, if it has a function or an object of the user's. Otherwise None."""

    def may_hold_code(node: object) -> bool:
        return callable(node) or is_users_class(type(node), package)

    if not any(map(may_hold_code, jax.tree.leaves(tree, is_leaf=may_hold_code))):
        return None
    return eqx.filter(tree, eqx.is_array, inverse=True)
