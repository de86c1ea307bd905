"""$INPUT and $DATA: the data set as NM-TRAN reads it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.errors import StudyError
from jaxvpc.importers.nonmem.cells import DataCells, as_numbers, read_cells
from jaxvpc.importers.nonmem.filters import Filter, RecordMask, read_filters
from jaxvpc.importers.nonmem.stream import Option, Stream
from jaxvpc.study.reading.clock import elapsed_hours
from jaxvpc.study.records import starts
from jaxvpc.study.table import STANDARD, Table, whole_if_possible

_DATES = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
"""The reserved names of a date, each with its order of month, day and year."""
_UNSUPPORTED = {
    "CONT": (0, "continues an event on the next record"),
    "REPL_": (1, "repeats a subject"),
    "RPT_": (0, "repeats records"),
    "XVID1": (-1, "runs a record under other EVIDs"),
}
"""Reserved data items, each with the value at which it does nothing, and what it does otherwise."""
_RESERVED = (*STANDARD, *_DATES, *_UNSUPPORTED, "L1", "L2", "PCMT", "CALL")
_CLOCK_DIGITS = 2
"""NM-TRAN writes translated times with two decimals, so 0:10 is 0.17."""


@dataclass(frozen=True, eq=False)
class InputData:
    """A run's data file, with what its control stream says about it.

    Attributes:
        stream: The control stream.
        path: The file.
        cells: All of its records, as text.
        names: The column of every name in $INPUT, dropped or not. A dropped column is called "dropped 3" or so.
        filters: Those of $DATA.
        ignored: The filter of PRED_IGNORE_DATA. It is kept apart as it acts later, once NM-TRAN has translated times.
    """

    stream: Stream
    path: Path
    cells: DataCells
    names: dict[str, str]
    filters: list[Filter]
    ignored: Filter | None = None

    @property
    def synonyms(self) -> dict[str, str]:
        """The column of every name that the code may use."""
        return {name: x for name, x in self.names.items() if not _is_dropped(x) and x not in _DATES}

    @property
    def every_filter(self) -> list[Filter]:
        return self.filters if self.ignored is None else [*self.filters, self.ignored]

    @property
    def clock(self) -> pd.DataFrame:
        """The cells of TIME and of any date."""
        return self.cells.text.filter(["TIME", *_DATES])

    def passing(self, filters: list[Filter]) -> RecordMask:
        """Which of the file's records none of these filters drops."""
        return ~np.any([np.zeros(len(self.cells.text), bool), *(one.drops for one in filters)], axis=0)

    @cached_property
    def table(self) -> Table:
        """The records that are kept, as numbers under their reserved names, indexed by line."""
        if not self.passing(self.every_filter).any():
            self.stream.refuse(f"{self.path.name} has no records left.")
        passing = self.passing(self.filters)
        text = self.cells.text[passing].drop(columns=[x for x in self.cells.text.columns if _is_dropped(x)])
        table = Table(text if "ID" in text else text.assign(ID="1"), {}, self.path.name, "line")
        table = _as_numbers(table, self.stream)
        if self.ignored is not None:
            table = table.take(np.flatnonzero(~self.ignored.drops[passing]))
        _refuse_unsupported(table, self.stream)
        return table

    def with_records(self, restored: RecordMask, values: dict[str, Float[np.ndarray, " record"]]) -> "InputData":
        """The same data with some records back in, whatever the filters say, and with ``values`` in their cells."""
        text = self.cells.text.copy()
        for name, column in values.items():
            text.loc[restored, name] = [repr(value) for value in column[restored].tolist()]
        filters = [one._replace(drops=one.drops & ~restored) for one in self.every_filter]
        ignored = None if self.ignored is None else filters.pop()
        return replace(self, cells=self.cells._replace(text=text), filters=filters, ignored=ignored)


def read_dataset(stream: Stream, folders: list[Path], data: Path | None) -> InputData:
    """Read the file of $DATA from the first of ``folders`` that has it, unless ``data`` gives another."""
    inputs, options = stream.options("INPUT"), stream.options("DATA")
    if not inputs or not options:
        stream.refuse("it needs $INPUT and $DATA.")
    columns, names = _read_input(inputs)
    if "DV" not in columns:
        stream.refuse("$INPUT has no DV.")
    try:
        path = data or _find(options[0].name.replace("\\", "/"), folders)
        path.open("rb").close()
    except (OSError, ValueError):
        where = data or folders[0] / options[0].name
        options[0].line.refuse(f"the data file {where} cannot be opened. Give its place with data=.")
    cells = read_cells(path, columns, options[1:])
    return InputData(stream, path, cells, names, read_filters(cells, options[1:], names))


def _find(name: str, folders: list[Path]) -> Path:
    # Resolved, since the folder of a run that bbr has not started yet is not there to go up from.
    paths = [(folder / name).resolve() if not folder.is_dir() else folder / name for folder in folders]
    return next((path for path in paths if path.is_file()), paths[0])


def _is_dropped(column: str) -> bool:
    return column.startswith("dropped ")


def _read_input(inputs: list[Option]) -> tuple[list[str], dict[str, str]]:
    """The columns in the file's order, and the column of each name."""
    columns, names = list[str](), dict[str, str]()
    for place, option in enumerate(inputs):
        words = [word for word in (option.name.upper(), option.value.upper()) if word]
        kept = [word for word in words if word not in ("DROP", "SKIP")]
        # Of two synonyms, as in CONC=DV, the reserved one names the column.
        kept.sort(key=lambda word: word not in _RESERVED)
        name = {"L1": "ID"}.get(kept[0], kept[0]) if kept else ""
        # DATE=DROP hides the date from the code, and NM-TRAN still reads it for the times.
        if len(kept) < len(words) and name not in _DATES:
            name = f"dropped {place}"
            names = dict.fromkeys(kept, name) | names
        else:
            if name in columns or not all(re.fullmatch(r"[A-Z]\w*", word) for word in kept):
                option.line.refuse(f"the data item {option.name!r} is not a name, or is there twice.")
            names |= dict.fromkeys([name, *kept], name)
        columns.append(name)
    return columns, names


def _as_numbers(table: Table, stream: Stream) -> Table:
    """Turn the cells into numbers, and dates and clock times into hours, as NM-TRAN does."""
    cells = table.frame
    numbers = {name: as_numbers(cells[name]) for name in cells.columns if name not in _DATES}
    date = next((name for name in _DATES if name in cells), None)
    clocked = []
    if "TIME" in cells and (date or cells["TIME"].str.contains(":").any()):
        evid = numbers.get("EVID", np.zeros(len(cells)))
        hours = elapsed_hours(table.assign(EVID=evid), date, _DATES.get(date or ""), mixed=True)
        # The clock starts again with each subject and, under PREDPP, at each reset.
        first = starts(numbers["ID"]) | (np.isin(evid, (3, 4)) & stream.uses_predpp)
        numbers["TIME"] = hours - hours[first][np.cumsum(first) - 1]
        clocked.append("TIME")
    if "II" in cells and cells["II"].str.contains(":").any():
        clock = cells["II"].str.extract(r"^([0-9]*):([0-9]+)(?::([0-9]+))?$").replace("", "0").astype(float)
        hours = (clock[0] + clock[1] / 60 + clock[2].fillna(0) / 3600).to_numpy()
        numbers["II"] = np.where(np.isnan(hours), numbers["II"], hours)
        clocked.append("II")
    for name, values in numbers.items():
        if (text := np.isnan(values)).any():
            row = int(text.argmax())
            raise StudyError(
                f"{table.source}, line {cells.index[row]}: {name} is {cells[name].iloc[row]!r:.40}, which is no "
                "number. NONMEM takes commas or spaces between cells, decimal points, and IGNORE=@ for a header."
            )
    scales = dict.fromkeys(clocked, (1.0, _CLOCK_DIGITS)) | _translations(stream.options("DATA")[1:], list(numbers))
    for name, (divisor, digits) in scales.items():
        numbers[name] = np.round(numbers[name] / divisor, digits)
    frame = pd.DataFrame(numbers, cells.index)
    return Table(frame.assign(ID=whole_if_possible(frame["ID"])), {}, table.source, "line")


def _translations(options: list[Option], columns: list[str]) -> dict[str, tuple[float, int]]:
    """For TIME and II, what TRANSLATE divides by, and the decimals that it keeps."""
    found = {}
    for option in (option for option in options if option.abbreviates("TRANSLATE")):
        for written in option.value.strip("()").upper().split(","):
            # TIME/24, TIME/24.000 and TIME/24/3: the last two keep three decimals.
            match = re.fullmatch(r"\s*(TIME|II)\s*/\s*([1-9][0-9]*)(?:\.([0-9]*))?\s*(?:/\s*([0-9]{1,2}))?\s*", written)
            if match is None or match[1] not in columns:
                option.line.refuse(f"TRANSLATE={option.value} cannot be read.")
            digits = int(match[4] or len(match[3] or ""))
            found[match[1]] = float(f"{match[2]}.{match[3] or 0}"), digits or _CLOCK_DIGITS
    return found


def _refuse_unsupported(table: Table, stream: Stream) -> None:
    def refuse_item(name: str, idle: int, effect: str) -> None:
        message = f"{name} {effect}, which is not supported. If it means something else, rename it in $INPUT."
        table.refuse(table.numbers(name, default=idle) != idle, lambda _: message)

    for name, (idle, effect) in _UNSUPPORTED.items():
        refuse_item(name, idle, effect)
    if stream.uses_predpp:
        evid = table.numbers("EVID", default=0)
        table.refuse(~np.isin(evid, range(5)), lambda i: f"EVID is {evid[i]:g}, and NONMEM takes 0 to 4.")
