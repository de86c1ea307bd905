"""A bounded cache that threads can share. Each layer keeps its own."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Keeps the ``limit`` values that were used last: that many for each owner, and that many that have none."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._by_owner: weakref.WeakKeyDictionary[Hashable, OrderedDict[K, V]] = weakref.WeakKeyDictionary()

    def get(self, key: K, make: Callable[[], V], *, owner: Hashable | None = None) -> V:
        """The value under ``key``, from ``make()`` if there is none yet.

        The values of an ``owner``, such as a design, serve any owner that equals it, and go when it is collected.
        So neither they nor their keys may refer to it. Without an owner, they stay until newer ones push them out.
        """
        with self._lock:
            values = self._by_owner.setdefault(self if owner is None else owner, OrderedDict())
            if key in values:
                values.move_to_end(key)
                return values[key]
        # Outside the lock, since this may be slow or use the cache. Threads that race all get the first one's value.
        value = make()
        with self._lock:
            value = values.setdefault(key, value)
            if len(values) > self._limit:
                values.popitem(last=False)
        return value
