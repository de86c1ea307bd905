"""The cells of a file in any supported format."""

import datetime
import io
import unicodedata
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.reading.decoding import decode, unpack
from jaxvpc.study.reading.text import HEADER_SEARCH_LINES, has_header, read_cells

T = TypeVar("T")


class RawTable(NamedTuple):
    """A source's cells under its own column names, before any is given a meaning."""

    cells: pd.DataFrame
    source: str
    unit: str
    """What the index counts: "line" or "row"."""
    notes: tuple[str, ...] = ()


def _read_sas(file: io.BytesIO, suffix: str, encoding: str | None) -> pd.DataFrame:
    # pandas' own reader turns a transport file's zeros into 5e-79, which would make every row a dose.
    import pyreadstat

    read = pyreadstat.read_xport if suffix == ".xpt" else pyreadstat.read_sas7bdat
    # A transport file does not state its encoding.
    frame, _ = read(file, encoding=encoding or ("latin1" if suffix == ".xpt" else None))
    return pd.DataFrame(frame)


_WORKBOOKS = (".xlsx", ".xlsm", ".xls")
_BINARY_READERS: dict[str, Callable[[io.BytesIO, str, str | None], pd.DataFrame]] = {
    ".parquet": lambda file, *_: pd.read_parquet(file, engine="pyarrow"),
    ".pq": lambda file, *_: pd.read_parquet(file, engine="pyarrow"),
    ".feather": lambda file, *_: pd.read_feather(file),
    ".dta": lambda file, *_: pd.read_stata(file, convert_categoricals=False),
    ".xpt": _read_sas,
    ".sas7bdat": _read_sas,
}


def read_file(
    path: Path, *, keys: tuple[str, str], encoding: str | None, comments: str | None, sheet: str | None, plain: bool
) -> RawTable:
    """The table in a file, whose suffix tells the format. ``keys`` and ``plain`` are as for ``read_cells``."""
    data, suffix = unpack(path)
    # NONMEM's text files are often named .dta, and some exports name theirs .xls. Every binary format has zero bytes.
    if b"\0" not in data[:4096]:
        suffix = ".txt"
    if suffix in _WORKBOOKS:
        return _read_workbook(data, path.name, keys, comments, sheet)
    if sheet is not None:
        raise StudyError(f"sheet= goes with an Excel workbook, and {path.name} is none.")
    if suffix in _BINARY_READERS:
        frame = with_index_as_columns(
            _refusing_damage(lambda: _BINARY_READERS[suffix](io.BytesIO(data), suffix, encoding), path.name)
        )
        return RawTable(in_double_precision(frame).set_axis(pd.RangeIndex(1, len(frame) + 1)), path.name, "row")
    text = decode(data, path.name, encoding)
    if "\0" in text[:4096]:
        raise StudyError(
            f"{path.name} is not text, and is not named as one of {listing([*_WORKBOOKS, *_BINARY_READERS], 20)}. "
            'For UTF-16 with no byte-order mark, pass encoding="utf-16-le".'
        )
    cells, notes = read_cells(_with_composed_accents(text), path.name, keys=keys, comments=comments, plain=plain)
    return RawTable(cells, path.name, "line", notes)


def _with_composed_accents(text: str) -> str:
    """macOS may store an accent apart from its letter, and a typed label would then not match."""
    return unicodedata.normalize("NFC", text)


def with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """With the named levels of the index, which may be ID and TIME, among the columns."""
    named = [level for level in frame.index.names if level is not None and level not in frame.columns]
    return frame.reset_index(named) if named else frame


def in_double_precision(frame: pd.DataFrame) -> pd.DataFrame:
    """With float32 columns as the float64 of their shortest spelling.

    A plain cast would turn 0.7 into 0.69999999, which lies below a limit of 0.7.
    """
    frame = frame.copy(deep=False)
    for place, dtype in enumerate(frame.dtypes):
        if getattr(dtype, "numpy_dtype", dtype) == np.float32:
            single = frame.iloc[:, place].to_numpy(np.float32, na_value=np.nan)
            frame.isetitem(place, single.astype(str).astype(float))
    return frame


def _refusing_damage(parse: Callable[[], T], source: str) -> T:
    """What a library makes of a file. Each has errors of its own for damage, and they share no base class."""
    try:
        return parse()
    except ImportError as error:
        if "pyarrow" not in str(error):
            raise
        raise StudyError(f'{source} needs pyarrow. Install it with pip install "jaxvpc[parquet]".') from error
    except Exception as error:
        raise StudyError(f"{source} is damaged, or is not what its name says ({error}).") from error


def _read_workbook(
    data: bytes, source: str, keys: tuple[str, str], comments: str | None, sheet: str | None
) -> RawTable:
    """The table on the named sheet, or else on the only sheet that has a header with ``keys``."""
    with warnings.catch_warnings():
        # These are about styles and drop-down lists.
        warnings.filterwarnings("ignore", module="openpyxl")
        book = _refusing_damage(lambda: pd.ExcelFile(io.BytesIO(data)), source)

        def grid(name: str, rows: int | None = None) -> pd.DataFrame:
            cells = _refusing_damage(
                lambda: pd.read_excel(book, name, header=None, dtype=object, na_filter=False, nrows=rows), source
            )
            # An empty cell is "" here, and only an error such as #DIV/0! is NaN.
            return cells.astype(object).mask(cells.isna(), "#VALUE!").map(_as_shown).astype(object)

        names = [str(name) for name in book.sheet_names]
        if sheet is None:
            tables = [name for name in names if has_header(_as_lines(grid(name, HEADER_SEARCH_LINES)), keys)]
            if len(tables) > 1:
                raise StudyError(f"{source} has a table on the sheets {listing(tables)}. Choose one with sheet=.")
            sheet = (tables or names)[0]
        elif sheet not in names:
            raise StudyError(f"{source} has no sheet {sheet!r}. Its sheets are {listing(names, 40)}.")
        typed, place = grid(sheet), f"{source}, sheet {sheet}" if len(names) > 1 else source
        if zipfile.is_zipfile(io.BytesIO(data)):  # The older format always holds its values.
            _require_saved_values(data, place, sheet, typed)

    # Titles, comments and the header are found as in a text file. The cells are then taken from the sheet itself, where
    # a number is in no doubt about its decimal mark.
    cells, notes = read_cells(_as_lines(typed), place, keys=keys, comments=comments)
    typed = typed.iloc[cells.index - 1, : cells.shape[1]].set_axis(cells.index).set_axis(cells.columns, axis="columns")
    return RawTable(typed, place, "row", notes)


def _require_saved_values(data: bytes, source: str, sheet: str, saved: pd.DataFrame) -> None:
    """A program that writes formulas need not work them out, and their cells would then pass for empty."""
    formulas = {"data_only": False}
    written = _refusing_damage(
        lambda: pd.read_excel(io.BytesIO(data), sheet, header=None, dtype=object, engine_kwargs=formulas), source
    )
    formula = written.map(lambda cell: isinstance(cell, str) and cell.startswith("=")).to_numpy(bool)
    if formula.any() and (saved.reindex_like(written).fillna("").to_numpy()[formula] == "").all():
        raise StudyError(
            f"{source}, row {formula.any(axis=1).argmax() + 1}: none of the sheet's formulas has a saved value. "
            "Open the workbook in a spreadsheet and save it, or replace the formulas by their values."
        )


def _as_shown(cell: object) -> object:
    """A time past 24 hours as the sheet shows it: 30:00:00. TRUE and FALSE are 1 and 0."""
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(cell, str):
        return _with_composed_accents(cell)
    return int(cell) if isinstance(cell, bool) else cell


def _as_lines(grid: pd.DataFrame) -> str:
    """One line for each row."""
    return grid.map(lambda cell: " ".join(str(cell).split())).to_csv(header=False, index=False, lineterminator="\n")
