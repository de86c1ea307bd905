"""The two kinds of file in a Parquet folder, its index and its parts, and how each shows that it is undamaged.

Checksums and digests are optional in format 1, whose first folders have none. In a folder whose index has a
checksum, every part must have its own.
"""

import contextlib
import functools
import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.errors import StudyError
from jaxvpc.files import replacing
from jaxvpc.simulation.runtime.checkpoint import file_for

try:
    import pyarrow as pa
    from pyarrow import parquet
except ImportError as error:
    raise ImportError('Parquet needs pyarrow: install jaxvpc with the extra "[parquet]".') from error

FORMAT = 1
INDEX, SUFFIX = "_observations.parquet", ".parquet"
"""Readers of a folder pass over names that start with an underscore."""
_GROUP_VALUES = 2**19
"""About how many values go into one row group, which is the least that is read at once."""
_METADATA = b"jaxvpc"


class DamagedError(StudyError):
    """A file is not as it was written."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path} is damaged: {self.cause}. Run to_parquet again, which makes it anew."


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file makes its readers raise into a ``DamagedError``."""
    try:
        yield
    except (StudyError, MemoryError, PermissionError):
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise DamagedError(path, f"it cannot be read ({' '.join(str(error).split()).rstrip('.')})") from error


def _checksum(values: Float[np.ndarray, "..."], start: int = 0) -> int:
    """CRC-32 of the values as little-endian bytes, carried on from ``start``."""
    return zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data, start)


@dataclass(frozen=True)
class FolderMetadata:
    """What the index says of the run. The fields' names are part of the format."""

    format: int
    run: str | None
    """The hash of the program and its values, if one could be taken."""
    target: str
    """How results describe what was simulated."""
    fitted: bool
    """The replicates hold effects that were estimated from the observed data."""
    endpoint: str | None
    """The column that tells several endpoints apart, if there is one."""
    design: dict[str, str] | None = None
    """From ``design_digest``. None in a folder without checksums."""


def key_columns(endpoint: str | None) -> list[str]:
    """The columns that name each observation, each once."""
    return list(dict.fromkeys(["ID", endpoint, "TIME"] if endpoint else ["ID", "TIME"]))


def _index_checksum(metadata: dict[str, object], table: pa.Table) -> int:
    return _checksum(table["PRED"].to_numpy(), zlib.crc32(json.dumps(metadata, sort_keys=True).encode()))


def write_index(folder: Path, observations: pd.DataFrame, metadata: FolderMetadata) -> None:
    """Write the folder's index: a row for each observation, with its keys and PRED."""
    table = pa.Table.from_pandas(observations, preserve_index=False)
    text = json.dumps(asdict(metadata) | {"checksum": _index_checksum(asdict(metadata), table)})
    with replacing(folder / INDEX) as draft:
        parquet.write_table(table.replace_schema_metadata({_METADATA: text}), draft, write_page_checksum=True)


def read_index(folder: Path) -> tuple[pd.DataFrame, FolderMetadata]:
    """The index's table and metadata, checked against its checksum."""
    path = folder / INDEX
    if not path.is_file():
        raise StudyError(f"{folder} has no {INDEX}, so it is not from to_parquet. For other tables use from_table.")
    with _reporting_damage(path), parquet.ParquetFile(path, page_checksum_verification=True) as file:
        table = file.read()
        written = json.loads(table.schema.metadata[_METADATA])
        if (version := written["format"]) > FORMAT:
            raise StudyError(f"{path} has format {version}, and this jaxvpc reads up to {FORMAT}. Upgrade it.")
        checksum = written.pop("checksum", None)
        if (checksum is not None or "design" in written) and checksum != _index_checksum(written, table):
            raise DamagedError(path, "its checksum is wrong")
        # A later release may add entries within one format. They count in the checksum, and are otherwise passed over.
        known = {field.name: written[field.name] for field in fields(FolderMetadata) if field.name in written}
        metadata = FolderMetadata(**known)
        return table.to_pandas()[["PRED", *key_columns(metadata.endpoint)]], metadata


@dataclass(frozen=True, eq=False)
class PartFile:
    """The file that holds one range of replicates."""

    folder: Path
    numbers: range
    metadata: FolderMetadata
    width: int
    """The observations in each replicate."""

    @property
    def path(self) -> Path:
        return file_for(self.folder, self.numbers, SUFFIX)

    def write(self, keys: pd.DataFrame, y: Float[np.ndarray, "replicate observation"]) -> None:
        """Write the file, whole or not at all. ``keys`` has the columns that name each observation."""
        count, per_group = len(self.numbers), max(_GROUP_VALUES // self.width, 1)
        names = pa.Table.from_pandas(keys, preserve_index=False)
        labels = {
            "REPLICATE": np.repeat(np.array(self.numbers, np.int32), self.width),
            "OBSERVATION": pa.chunked_array([np.arange(self.width, dtype=np.int32)] * count),
            **{name: pa.chunked_array(names[name].chunks * count) for name in names.column_names},
        }
        checksums = [_checksum(y[start : start + per_group]) for start in range(0, count, per_group)]
        own = {"run": self.metadata.run, "first": self.numbers.start, "checksums": checksums}
        with replacing(self.path) as draft:
            parquet.write_table(
                pa.table(labels | {"DV": y.ravel()}, metadata={_METADATA: json.dumps(own)}),
                draft,
                row_group_size=per_group * self.width,
                use_dictionary=list(labels),
                write_statistics=["REPLICATE"],
                write_page_checksum=True,
            )

    def read(self, wanted: range) -> Float[np.ndarray, "replicate observation"]:
        """Some of its replicates, from only the row groups that hold them."""
        per_group, first = self._per_group, wanted.start - self.numbers.start
        pieces = []
        for group in range(first // per_group, (first + len(wanted) - 1) // per_group + 1):
            start = first - group * per_group
            pieces.append(_recent_group(self, group)[max(start, 0) : start + len(wanted)])
        return np.concatenate(pieces)

    @functools.cached_property
    def _per_group(self) -> int:
        """The replicates in each row group but the last."""
        with self._open() as file:
            return file.metadata.row_group(0).num_rows // self.width

    def damage(self) -> DamagedError | None:
        """What is wrong with it, after reading every column, as other programs may."""
        try:
            with self._open() as file:
                for group in range(file.num_row_groups):
                    self._values(file, group, ["REPLICATE", "OBSERVATION", *file.schema_arrow.names[2:-1], "DV"])
        except DamagedError as error:
            return error
        return None

    @contextlib.contextmanager
    def _open(self) -> Iterator[parquet.ParquetFile]:
        """The file, once its row groups are known to hold whole replicates, and all that its name says."""
        with _reporting_damage(self.path), parquet.ParquetFile(self.path, page_checksum_verification=True) as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            if any(not size or size % self.width for size in sizes):
                raise DamagedError(self.path, "a row group does not hold whole replicates")
            if (rows := sum(sizes)) != len(self.numbers) * self.width:
                raise DamagedError(self.path, f"it has {rows:,} rows, and not {len(self.numbers) * self.width:,}")
            yield file

    def _values(
        self, file: parquet.ParquetFile, group: int, columns: list[str]
    ) -> Float[np.ndarray, "row observation"]:
        """One row group's DV, checked. Reading other ``columns`` too has their page checksums verified."""
        values = file.read_row_group(group, columns, use_threads=False)["DV"].to_numpy()
        if self.metadata.design is not None:
            own = json.loads((file.metadata.metadata or {}).get(_METADATA, "{}"))
            if (own.get("run"), own.get("first")) != (self.metadata.run, self.numbers.start):
                raise DamagedError(self.path, "it holds other replicates than its name and the folder's index say")
            if own["checksums"][group] != _checksum(values):
                raise DamagedError(self.path, "a checksum is wrong")
        if not np.isfinite(values).all():
            raise DamagedError(self.path, "it holds a value that is not finite")
        return values.reshape(-1, self.width)


@functools.lru_cache(maxsize=8)
def _recent_group(part: PartFile, group: int) -> Float[np.ndarray, "row observation"]:
    """Several tiles in a row come from one group, which so is read and checked once."""
    with part._open() as file:
        return part._values(file, group, ["DV"])
