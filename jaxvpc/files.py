"""Write files whole or not at all, and tables whose text stays text."""

import contextlib
import os
import platform
import sys
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import pandas as pd

FilePath = str | os.PathLike[str]

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
"""Stands for this machine in a draft's name."""
_DRAFTS = f".{'[0-9a-f]' * 32}*.part"
"""The glob of a draft's name. It is narrow, so that no file of the user's is taken for one."""
_IDLE_SECONDS = 3600
"""Locks may not reach across hosts, so another host's draft is abandoned only after this long without a write."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write to, the draft, which takes the place of ``path`` if the block ends without an error.

    The draft is locked while it is written. A killed process leaves it behind unlocked, for the next writer to clear.
    """
    clear_drafts(path.parent, _DRAFTS)
    draft, held = _new_draft(path.parent)
    try:
        with held:
            yield draft
            if sys.platform == "win32":
                held.close()  # Windows renames no open file.
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _new_draft(folder: Path) -> tuple[Path, BinaryIO]:
    """An empty file, and the handle that holds its lock."""
    while True:
        draft = folder / f".{uuid.uuid4().hex}.at-{_HOST}.part"
        held = draft.open("xb")
        # Until it is locked, another job may take it for abandoned.
        with contextlib.suppress(BlockingIOError):
            _lock(held)
            if draft.exists():
                return draft, held
        held.close()


def clear_drafts(folder: Path, pattern: str = ".*.part") -> None:
    """Delete the drafts that nobody is writing."""
    for draft in folder.glob(pattern):
        # One that is being written, has just been finished or is another user's raises an OSError.
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            host = draft.stem.partition(".at-")[2]
            surely_free = _lock(file) and host in ("", _HOST)
            if surely_free or time.time() - draft.stat().st_mtime > _IDLE_SECONDS:
                if sys.platform == "win32":
                    file.close()
                draft.unlink()


def _lock(file: BinaryIO) -> bool:
    """Lock a file until it is closed. False if its file system has no locks; BlockingIOError if it is locked."""
    if sys.platform == "win32":
        return True  # There, being open is what keeps a file from being deleted.
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _as_text(cell: object) -> object:
    """Put a quote before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def as_csv(table: pd.DataFrame, newline: str = "\n") -> str:
    """The table as CSV, without its index. No cell or column name of it opens as a formula."""
    labels = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: labels[name].astype(object).map(_as_text) for name in labels.columns})
    return safe.rename(columns=_as_text).to_csv(index=False, lineterminator=newline)


def write_text(parts: Iterable[str], path: Path) -> None:
    """Write these pieces as one UTF-8 file, whole or not at all. Newlines are kept as given."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.writelines(parts)
