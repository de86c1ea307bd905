"""A hash of all that a design holds, by which two designs are compared."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd


def content_hash(value: object) -> bytes:
    """SHA-256 of dataclasses, tuples, mappings, tables and arrays, down to their types and labels."""
    total = hashlib.sha256()
    for piece in _pieces(value):
        data = piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece
        total.update(len(data).to_bytes(8))  # So that no two sequences of pieces run together alike.
        total.update(data)
    return total.digest()


def _pieces(value: object) -> Iterator[str | bytes]:
    yield type(value).__name__
    if isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}"
        # The bytes of an array of objects are addresses. repr tells 1 from 1.0, True and "1".
        yield repr(value.tolist()) if value.dtype.hasobject else value.tobytes()
    elif (parts := _parts(value)) is None:
        yield repr(value)
    else:
        yield str(len(parts))
        for part in parts:
            yield from _pieces(part)


def _parts(value: object) -> list[object] | None:
    """What a container consists of, or None for a single value."""
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, pd.DataFrame):
        return [value.index, value.columns, *(column for _, column in value.items())]
    if isinstance(value, pd.CategoricalDtype):
        return [value.categories, value.ordered]
    if isinstance(value, pd.Series | pd.Index):
        names = list(value.names) if isinstance(value, pd.Index) else []
        # pandas' own types go as objects: a large whole number beside a gap would otherwise be rounded to a float.
        cells = value.to_numpy() if isinstance(value.dtype, np.dtype) else value.to_numpy(object)
        return [names, value.dtype, cells]
    return None
