"""Threads, progress and interruption for work that comes in tiles of replicates."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree
from tqdm import tqdm

from jaxvpc._numerics.unstable import chosen_device, thread_pool, with_jax_settings

T = TypeVar("T")
_COMPILING_SECONDS = 0.02


def with_own_settings(function: Callable[..., T], device: jax.Device | None) -> Callable[..., T]:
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
        self.result: PyTree = None

    def keep(self, start: int, rows: int, part: PyTree) -> None:
        with self.lock:
            if self.result is None:
                self.result = jax.tree.map(lambda x: np.empty((self.count, *x.shape[1:]), x.dtype), part)
        for whole, piece in zip(jax.tree.leaves(self.result), jax.tree.leaves(part), strict=True):
            whole[start : start + rows] = np.asarray(piece)[:rows]


class Total:
    """Adds the tiles' results in order, so that the sum does not depend on the threads."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.done = 0  # Where the next tile to be added starts. Those that come early wait their turn.
        self.waiting: dict[int, tuple[int, PyTree]] = {}
        self.result: PyTree = None

    def keep(self, start: int, rows: int, part: PyTree) -> None:
        with self.lock:
            self.waiting[start] = rows, part
            while self.done in self.waiting:
                rows, part = self.waiting.pop(self.done)
                self.result = part if self.result is None else jax.tree.map(np.add, self.result, part)
                self.done += rows


def run_tiles(
    work: Callable[[int], PyTree],
    *,
    count: int,
    tile: int,
    devices: Sequence[jax.Device | None],
    progress: bool | None,
    add: bool = False,
) -> PyTree:
    """Stack ``work(start)`` over the tiles, or add it up, with a thread for each of ``devices``.

    Any exception, Ctrl-C included, stops all threads after their current tile. That of the earliest tile is raised.
    """
    pending = iter(range(0, count, tile))
    lock, stop = threading.Lock(), threading.Event()
    failures: dict[int, BaseException] = {}
    collector = Total() if add else Stack(count)

    def keep(start: int, part: PyTree) -> None:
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

    # This thread works too, so that Ctrl-C reaches one that can stop the others.
    own, *helpers = devices[: math.ceil(count / tile)]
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
