"""Keep a run's summaries on disk, range by range, so that no replicate is computed twice."""

import io
import logging
import re
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from jaxvpc.files import clear_drafts, replacing
from jaxvpc.simulation.runtime.tiles import Stack

_LOG = logging.getLogger("jaxvpc")
_SECONDS = 10
"""Ranges double in length until one takes this long."""


def file_for(folder: Path, numbers: range, suffix: str) -> Path:
    """The file for a range of replicates. Names of one length sort as their ranges do."""
    return folder / f"{numbers.start:010}-{numbers.stop:010}{suffix}"


def kept_in(folder: Path, suffix: str) -> list[range]:
    """The ranges that the folder has files for, in order."""
    matches = (re.fullmatch(r"(\d{10})-(\d{10})", path.stem) for path in sorted(folder.glob(f"*{suffix}")))
    return [range(int(match[1]), int(match[2])) for match in matches if match]


def cover(numbers: range, kept: list[range]) -> Iterator[tuple[range, range | None]]:
    """Cut ``numbers`` into stretches, each with the one of these sorted ranges that holds it, or None."""
    start = numbers.start
    for holder in kept:
        if start < (stop := min(holder.start, numbers.stop)):
            yield range(start, stop), None
            start = stop
        if start < (stop := min(holder.stop, numbers.stop)):
            yield range(start, stop), holder
            start = stop
    if start < numbers.stop:
        yield range(start, numbers.stop), None


def resume(folder: Path, numbers: range, compute: Callable[[range], PyTree], size: int) -> PyTree:
    """``compute(numbers)``, from the folder where it has them undamaged, and otherwise ``size`` or more at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    clear_drafts(folder)
    # One replicate shows the summaries' structure, which the files do not hold.
    (example, tree), whole = jax.tree.flatten(compute(numbers[:1])), Stack(len(numbers))
    for stretch, holder in cover(numbers, kept_in(folder, ".npz")):
        if holder is not None and (leaves := _read(file_for(folder, holder, ".npz"), len(holder), example)):
            part = jax.tree.unflatten(tree, [x[stretch.start - holder.start :] for x in leaves])
            whole.keep(stretch.start - numbers.start, len(stretch), part)
            continue
        while stretch:
            piece, stretch, began = stretch[:size], stretch[size:], time.monotonic()
            part = compute(piece)
            with replacing(file_for(folder, piece, ".npz")) as draft, draft.open("wb") as file:
                np.savez(file, *jax.tree.leaves(part))
            whole.keep(piece.start - numbers.start, len(piece), part)
            if time.monotonic() - began < _SECONDS:
                size *= 2
    return whole.result


def _read(path: Path, rows: int, example: list[np.ndarray]) -> list[np.ndarray] | None:
    """The arrays of a file. If they fail their checksums, or are unlike ``example``, the file is deleted instead."""
    try:
        with zipfile.ZipFile(path) as archive:
            # Each is read to its end, since only then is its checksum compared.
            leaves = [np.load(io.BytesIO(archive.read(f"arr_{i}.npy"))) for i in range(len(example))]
        if all(x.shape == (rows, *one.shape[1:]) for x, one in zip(leaves, example, strict=True)):
            return leaves
    except MemoryError:
        raise
    except Exception:  # Damage to an archive's directory comes as errors of many kinds.
        pass
    _LOG.warning("%s is damaged, so its replicates are computed again.", path)
    path.unlink(missing_ok=True)
    return None
