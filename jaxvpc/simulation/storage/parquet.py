"""Raw replicates as a folder of Parquet files, each of which holds a range of them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc._numerics.capacity import default_tile
from jaxvpc.engine.planning import schedule_for
from jaxvpc.errors import StudyError, listing
from jaxvpc.files import clear_drafts
from jaxvpc.simulation.dataset import DataSet
from jaxvpc.simulation.runtime.checkpoint import cover, kept_in
from jaxvpc.simulation.sources import Simulated, Source, padded
from jaxvpc.simulation.storage.design_digest import differences, digests_for
from jaxvpc.simulation.storage.parquet_files import (
    FORMAT,
    INDEX,
    SUFFIX,
    DamagedError,
    FolderMetadata,
    PartFile,
    key_columns,
    read_index,
    write_index,
)
from jaxvpc.study.study import Study

_LOG = logging.getLogger("jaxvpc")
_FILE_VALUES = 2**24
"""About how many values go into one file."""


def _same_observations(keys: pd.DataFrame, index: pd.DataFrame) -> bool:
    return np.array_equal(keys.to_numpy(object), index[keys.columns].to_numpy(object))


@dataclass(frozen=True)
class FolderWriter:
    """Writes the parts of one run's folder."""

    folder: Path
    metadata: FolderMetadata
    keys: pd.DataFrame
    """The columns that name each observation."""
    tile: int
    """The replicates that are simulated at once. A file holds whole tiles where it can."""

    def part(self, numbers: range) -> PartFile:
        return PartFile(self.folder, numbers, self.metadata, len(self.keys))

    def fill(self, numbers: range, compute: Callable[[range], Float[np.ndarray, "replicate observation"]]) -> None:
        """Write those of ``numbers`` that the folder lacks. A damaged part that has any of them is written again."""
        for holder in kept_in(self.folder, SUFFIX):
            overlaps = holder.start < numbers.stop and numbers.start < holder.stop
            if overlaps and (damage := self.part(holder).damage()):
                _LOG.warning("%s is damaged, and is made again: %s.", damage.path, damage.cause)
                self.part(holder).write(self.keys, compute(holder))
        per_file = max(_FILE_VALUES // (len(self.keys) * self.tile), 1) * self.tile
        missing = [stretch for stretch, holder in cover(numbers, kept_in(self.folder, SUFFIX)) if holder is None]
        for stretch in missing:
            for start in stretch[::per_file]:
                piece = range(start, min(start + per_file, stretch.stop))
                self.part(piece).write(self.keys, compute(piece))


def open_for_writing(folder: Path, source: Simulated, run: str | None) -> FolderWriter:
    """Start the folder, or make sure that it holds this run, whose hash is ``run``."""
    design = digests_for(source.study.design, schedule_for(source.model, source.study).requirements)
    metadata = FolderMetadata(FORMAT, run, source.label, source.fitted, source.endpoint, design)
    writer = FolderWriter(folder, metadata, source.study.observations[key_columns(source.endpoint)], source.size)
    # Listed before the index is looked for, which another job of this run writes before any part.
    others = [path for path in folder.glob("[!.]*") if path.name != INDEX]
    found = _undamaged_index(folder)
    if found is None:
        # A lost or damaged index is written again only if an undamaged part shows that the folder is this run's.
        parts = map(writer.part, kept_in(folder, SUFFIX))
        if others and (run is None or all(part.damage() for part in parts)):
            raise ValueError(f"{folder} is not empty, and holds no part of this run. Use a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        write_index(folder, writer.keys.assign(PRED=source.pred), metadata)
    else:
        index, recorded = found
        same_run = run is not None and recorded.run == run and recorded.design == design
        if not same_run or not _same_observations(writer.keys, index):
            raise ValueError(
                f"{folder} holds another run: its model, study, key or software differs. Use a new folder."
            )
    clear_drafts(folder)
    return writer


def _undamaged_index(folder: Path) -> tuple[pd.DataFrame, FolderMetadata] | None:
    """The folder's index; or None if it has none, or a damaged one, which is logged."""
    try:
        return read_index(folder) if (folder / INDEX).exists() else None
    except DamagedError as damage:
        _LOG.warning("%s is damaged: %s.", damage.path, damage.cause)
        return None


class ParquetSource(Source):
    """Reads a folder a tile at a time, and checks each row group that it reads.

    The folder must have been simulated for this study's design, and must hold its first ``count`` replicates without a
    gap. With no ``count``, that is all up to its last.
    """

    def __init__(self, study: Study, folder: Path, count: int | None) -> None:
        super().__init__()
        self.index, self.metadata = read_index(folder)
        self.study, self.folder, self.kept = study, folder, kept_in(folder, SUFFIX)
        self.label, self.fitted, self.endpoint = self.metadata.target, self.metadata.fitted, self.metadata.endpoint
        named = self.endpoint is None or self.endpoint in study.design.columns
        if not named or not _same_observations(study.observations[key_columns(self.endpoint)], self.index):
            raise StudyError(f"{folder} was simulated for other observations than this study's, or in another order.")
        if differing := differences(study.design, self.metadata.design or {}):
            raise StudyError(
                f"{folder} was simulated for another design, which differs from this study in its "
                f"{listing(differing)}. Pass the study that it was simulated for, or simulate this one."
            )
        self.numbers = range(count or max((piece.stop for piece in self.kept), default=1))
        for stretch, holder in cover(self.numbers, self.kept):
            if holder is None:
                raise StudyError(
                    f"{folder} lacks the replicates {stretch.start:,} to {stretch.stop - 1:,}. Run to_parquet again."
                )
        self.parts = {holder: PartFile(folder, holder, self.metadata, len(self.index)) for holder in self.kept}
        self.size = min(default_tile(len(self.index) // 4 + 1), self.count)

    def tile(self, start: int) -> DataSet:
        parts = []
        for stretch, holder in cover(self.numbers[start : start + self.size], self.kept):
            assert holder is not None
            parts.append(self.parts[holder].read(stretch))
        return DataSet(padded(np.concatenate(parts, dtype=float), self.size), np.zeros(self.size, bool))

    def _predict(self) -> Float[np.ndarray, " observation"]:
        return self.index["PRED"].to_numpy(float)
