"""The data file as text, cut into the items of $INPUT."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.errors import StudyError
from jaxvpc.importers.nonmem.stream import Option
from jaxvpc.study.reading.decoding import decode, unpack
from jaxvpc.study.reading.formats import read_file

# Options of $DATA: those that change no value, and those that other files act on.
_HARMLESS = ("NOWIDE", "WIDE", "CHECKOUT", "CHECKDATA", "REWIND", "NOREWIND", "LRECL", "NOFDATACSV")
_READ_ELSEWHERE = ("TRANSLATE", "BLANKOK", "PRED_IGNORE_DATA")
_SNIFFED = 4096
"""A file with a NUL among this many first characters is no text."""


class DataCells(NamedTuple):
    """Every record of the data file, before any filter.

    Attributes:
        text: The cells, indexed by line, with NULL's value in the empty ones.
        empty: Which cells were empty.
        absent: The data items that no line is long enough to have.
        source: The file's name.
    """

    text: pd.DataFrame
    empty: pd.DataFrame
    absent: list[str]
    source: str


def is_filter(option: Option) -> bool:
    """Whether this is IGNORE or ACCEPT with a list of conditions, and not IGNORE with a comment character."""
    return (option.abbreviates("IGNORE") or option.abbreviates("ACCEPT")) and option.value.startswith("(")


def as_numbers(column: pd.Series) -> Float[np.ndarray, " record"]:
    """Read cells as Fortran reads numbers, with NaN for any other text. A sign alone is 0, and 2-1 is 0.2."""
    codes, texts = pd.factorize(column)
    plain = pd.Series(texts, dtype=object).str.upper().str.replace("D", "E").replace({"+": "0", "-": "0"})
    values = pd.to_numeric(plain.str.replace(r"(?<=[0-9.])(?=[+-])", "E", regex=True), errors="coerce").to_numpy(float)
    return np.where(np.isinf(values), np.nan, values)[codes]


def read_cells(path: Path, names: list[str], options: list[Option]) -> DataCells:
    """Read the data file. ``names`` are the columns of $INPUT, in order, and ``options`` those of $DATA."""
    comment_mark, null, most_records = "#", "0", None
    for option in options:
        counts = option.abbreviates("RECORDS") or option.name.upper() in ("RECS", "NRECS", "NRECORDS")
        if option.abbreviates("IGNORE") and len(option.value) == 1:
            comment_mark = option.value
        elif option.abbreviates("NULL"):
            null = option.value.strip() or "0"
        elif counts and option.value.isdecimal():
            most_records = int(option.value)
        elif not any(map(option.abbreviates, (*_HARMLESS, *_READ_ELSEWHERE))) and not is_filter(option):
            option.line.refuse(f"the $DATA option {option.name or option.value} is not supported.")
    # IGNORE=@ drops each line that starts with a letter, such as a header.
    comment = re.compile(r"\s*[A-Za-z@#]" if comment_mark == "@" else re.escape(comment_mark))
    text = decode(unpack(path)[0], path.name)
    # The suffix alone cannot tell: NONMEM's users call their text files .dta, which is also Stata's.
    if "\0" in text[:_SNIFFED]:
        header, rows = _rows_of_table(path)
        rows = {number: row for number, row in rows.items() if not comment.match(row[0])}
    else:
        for option in options:
            if option.abbreviates("BLANKOK") and re.search(r"\S[ \t]*\n[ \t]*\n\s*\S", text):
                option.line.refuse(f"with BLANKOK, a blank line of {path.name} is a record of zeros. Delete those.")
        rows = _rows_of_text(text, comment, len(names), unquote=comment_mark != '"')
        first = text.partition("\n")[0].replace('"', "").lstrip("#@ ")
        # With spaces between its names, a header's words need not be one to a column.
        header = re.split("[,;\t]", first) if re.search("[,;\t]", first) else []
    _refuse_shifted(header, names, path.name)
    blank = [""] * len(names)
    cells = pd.DataFrame([(row + blank)[: len(names)] for row in rows.values()], pd.Index(list(rows)), names, object)
    cells = cells[:most_records]
    empty = cells.isin(["", "."])
    longest = max(map(len, rows.values()), default=0)
    return DataCells(cells.mask(empty, null), empty, names[longest:], path.name)


def _refuse_shifted(header: list[str], names: list[str], source: str) -> None:
    """R and pandas put their row numbers in front, and every item would then be read from the column before its own."""
    header = [name.strip().upper() for name in header]
    shared = [name for name in names if name in header]
    shifts = {header.index(name) - names.index(name) for name in shared}
    if {"ID", "TIME"} < set(shared) and len(shifts) == 1 and shifts != {0}:
        raise StudyError(
            f"{source} has ID in column {header.index('ID') + 1}, and $INPUT in column {names.index('ID') + 1}; the "
            "other items are as far off. $INPUT names the columns by position: remove the extra ones, or DROP them."
        )


def _rows_of_text(text: str, comment: re.Pattern[str], width: int, *, unquote: bool) -> dict[int, list[str]]:
    """The cells of each line that is neither blank nor a comment, by its number. $INPUT has ``width`` items."""
    text = re.sub(r'"([^",;\s]*)"', r"\1", text.replace("\x1a", "")) if unquote else text
    skipped = re.compile(r"[\s,;.-]*$|" + comment.pattern)
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if not skipped.match(line)}
    separator = re.compile(r" *[,\t] *| +")
    # A spreadsheet that writes decimal commas puts semicolons or tabs between all its cells.
    for delimiter in ";\t":
        least = max(width - 1, 1)
        if not all(line.count(delimiter) >= least and f",{delimiter}" not in line for line in lines.values()):
            continue
        separator = re.compile(f" *{delimiter} *")
        if not any(re.search(r"\d\.\d", line) for line in lines.values()):
            lines = {number: re.sub(r"(?<=\d),(?=\d)", ".", line) for number, line in lines.items()}
    return {number: separator.split(line.strip(" ")) for number, line in lines.items()}


def _rows_of_table(path: Path) -> tuple[list[str], dict[int, list[str]]]:
    """The header and rows of a workbook, or of a Parquet, SAS or Stata file, as they would be written for NONMEM."""

    def written(cell: object) -> str:
        # .EQ. compares text, so 1 must not become 1.0.
        return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell).strip()

    cells = read_file(path, keys=("ID", "TIME"), encoding=None, comments=None, sheet=None, plain=False).cells
    text = cells.astype(object).mask(cells.isna(), "").map(written)
    return list(map(str, cells.columns)), dict(zip(text.index, text.to_numpy().tolist(), strict=True))
