"""The host driver: threads, progress and interruption for work that comes in tiles of replicates."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxvpc._numerics.unstable import chosen_device, thread_pool, with_jax_settings

_COMPILING_SECONDS = 0.02


def with_own_settings(function: Callable[..., Any], device: Any) -> Callable[..., Any]:
    """``function``, to be run on ``device`` by any thread as this one would run it.

    What JAX's context managers set is local to a thread, and so are context variables, such as NumPy's ``errstate``.
    """
    context, with_settings = contextvars.copy_context(), with_jax_settings(function, device)
    return lambda *arguments: context.copy().run(with_settings, *arguments)


@contextlib.contextmanager
def compiling_alongside(function: Callable[[], object]) -> Iterator[None]:
    """If the block takes long enough to be compiling, let another core compile ``function`` too.

    A failure is left for the call that needs the result to raise.
    """

    def attempt() -> None:
        with contextlib.suppress(Exception):
            function()

    timer = threading.Timer(_COMPILING_SECONDS, with_own_settings(attempt, chosen_device()))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Stack:
    """Collects the tiles' rows, cut to the count."""

    def __init__(self, count: int) -> None:
        self.count, self.lock = count, threading.Lock()
        self.result: Any = None

    def keep(self, start: int, rows: int, part: Any) -> None:
        with self.lock:
            if self.result is None:
                self.result = jax.tree.map(lambda x: np.empty((self.count, *x.shape[1:]), x.dtype), part)
        for whole, piece in zip(jax.tree.leaves(self.result), jax.tree.leaves(part), strict=True):
            whole[start : start + rows] = np.asarray(piece)[:rows]


class Total:
    """Adds the tiles' results in order, so that the sum does not depend on the threads."""

    def __init__(self) -> None:
        self.lock, self.done = threading.Lock(), 0
        self.waiting: dict[int, tuple[int, Any]] = {}
        self.result: Any = None

    def keep(self, start: int, rows: int, part: Any) -> None:
        with self.lock:
            self.waiting[start] = rows, part
            while self.done in self.waiting:
                rows, part = self.waiting.pop(self.done)
                self.result = part if self.result is None else jax.tree.map(np.add, self.result, part)
                self.done += rows


def run_tiles(
    work: Callable[[int], Any],
    *,
    count: int,
    tile: int,
    devices: Sequence[Any],
    progress: bool | None,
    add: bool = False,
) -> Any:
    """Stack ``work(start)`` over the tiles, or add it up, with a thread for each of ``devices``.

    Any exception, Ctrl-C included, stops all threads after their current tile. That of the earliest tile is raised.
    """
    pending = iter(range(0, count, tile))
    lock, stop = threading.Lock(), threading.Event()
    failures: dict[int, BaseException] = {}
    collector = Total() if add else Stack(count)

    def keep(start: int, part: Any) -> None:
        rows = min(tile, count - start)
        collector.keep(start, rows, part)
        with lock:
            bar.update(rows)

    def serve() -> None:
        while not stop.is_set():
            with lock:
                start = next(pending, None)
            if start is None:
                return
            try:
                keep(start, work(start))
            except Exception as error:
                failures[start] = error
                stop.set()

    own, *helpers = devices[: -(-count // tile)]
    disable = None if progress is None else not progress
    with (
        tqdm(total=count, unit=" replicates", delay=0 if progress else 2, leave=False, disable=disable) as bar,
        thread_pool(max(len(helpers), 1)) as pool,
    ):
        try:
            for device in helpers:
                pool.submit(with_own_settings(serve, device))
            with_own_settings(serve, own)()
        finally:
            stop.set()
    if failures:
        raise failures[min(failures)]
    return collector.result
