"""Profiles in rectangular batches, for whitening many at once. A *profile* is one subject's records of one endpoint."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxvpc._numerics.capacity import cores
from jaxvpc._numerics.either import Either, namespace

Item = TypeVar("Item")
T = TypeVar("T")
_CACHED_VALUES = 2**17
_LEAST_FOR_THREADS = 2**18
_THREADS_IN_USE = threading.Lock()


class Batch(NamedTuple):
    """Profiles of one length."""

    records: Int[np.ndarray, "profile record"]
    """Their places among the observations."""
    real: Bool[np.ndarray, "profile record"] | None = None
    """False for padding, or None if there is none."""

    def kept(self, wanted: Bool[Either, " observation"] | None = None) -> Bool[Either, "profile record"] | None:
        """The records that are real and wanted, or None for all."""
        if wanted is None:
            return self.real
        return wanted[self.records] if self.real is None else wanted[self.records] & self.real


def cache_batches(
    profile: Int[np.ndarray, " observation"], chosen: Int[np.ndarray, " chosen"], datasets: int
) -> list[Batch]:
    """For NumPy: profiles that are equally long, as many at a time as the processor's cache holds."""
    batches = []
    for rows in _by_length(profile, chosen):
        step = max(_CACHED_VALUES // (rows.shape[1] * datasets), 1)
        batches += [Batch(rows[start : start + step]) for start in range(0, len(rows), step)]
    return batches


def padded_batches(profile: Int[np.ndarray, " observation"], chosen: Int[np.ndarray, " chosen"]) -> list[Batch]:
    """For JAX, which compiles each batch: one for all lengths between two powers of two, padded to the longest."""
    classes: dict[int, list[np.ndarray]] = {}
    for rows in _by_length(profile, chosen):
        classes.setdefault((rows.shape[1] - 1).bit_length(), []).append(rows)
    batches = []
    for members in classes.values():
        longest = members[-1].shape[1]
        padded = [np.pad(rows, [(0, 0), (0, longest - rows.shape[1])], constant_values=-1) for rows in members]
        records = np.concatenate(padded)
        batches.append(Batch(np.maximum(records, 0), records >= 0 if len(members) > 1 else None))
    return batches


def _by_length(
    profile: Int[np.ndarray, " observation"], chosen: Int[np.ndarray, " chosen"]
) -> list[Int[np.ndarray, "_profile _record"]]:
    """For each length that occurs, from the shortest, the chosen records with a row for each profile."""
    records = chosen[np.argsort(profile[chosen], kind="stable")]
    lengths = np.bincount(profile[records])[profile[records]]
    return [records[lengths == length].reshape(-1, length) for length in np.unique(lengths)]


def unbatch(
    batches: Sequence[Batch], parts: Sequence[Shaped[Either, "..."]], observations: int, fill: float
) -> Shaped[Either, "observation ..."]:
    """Put the batches' results, shaped (profile, record, ...), in the observations' order. The rest is ``fill``."""
    trailing = parts[0].shape[2:]
    if namespace(*parts) is np:
        whole = np.full((observations, *trailing), fill, parts[0].dtype)
        for batch, part in zip(batches, parts, strict=True):
            whole[batch.records] = part
        return whole
    # Padding is sent to one place past the end. Records in no batch read one row past the parts.
    places = [batch.records if batch.real is None else np.where(batch.real, batch.records, -1) for batch in batches]
    target = np.concatenate(places, axis=None)
    source = np.full(observations + 1, len(target))
    source[target] = np.arange(len(target))
    rows = [part.reshape(-1, *trailing) for part in parts]
    return jnp.concatenate([*rows, jnp.full((1, *trailing), fill, parts[0].dtype)])[source[:-1]]


def in_threads(function: Callable[[Item], T], items: Sequence[Item], whole: Shaped[Either, "..."]) -> list[T]:
    """Map a function whose calls share the work on one array: on all cores if that is NumPy's, and large enough."""
    worthwhile = isinstance(whole, np.ndarray) and whole.size >= _LEAST_FOR_THREADS and min(len(items), cores()) > 1
    # Only one caller at a time gets threads, so callers that run side by side already, as in ``power``, add few.
    if not worthwhile or not _THREADS_IN_USE.acquire(blocking=False):
        return [function(item) for item in items]
    try:
        with ThreadPoolExecutor(cores()) as threads:
            return list(threads.map(function, items))
    finally:
        _THREADS_IN_USE.release()
