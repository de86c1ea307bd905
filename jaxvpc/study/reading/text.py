"""Split a delimited text file into a header and rows of cells."""

import csv
import io
import re
from collections.abc import Collection

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.table import STANDARD, canonical

HEADER_SEARCH_LINES = 200
MAX_COLUMNS = 10_000
_DELIMITERS = (",", ";", "\t", "|", " ")
# A spreadsheet's error values start with # too, and must not pass for comments.
_HASH_COMMENT = r'[ \t"]*#(?!N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)'


def read_cells(
    text: str, source: str, *, keys: tuple[str, str], comments: str | None, plain: bool = False
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """The cells under the header that holds ``keys`` (ID and TIME), by line number, and what was skipped.

    With ``plain``, columns of plain numbers may come back as numbers.
    """
    lines = text.split("\n", HEADER_SEARCH_LINES)
    position, delimiter, names = _find_header(lines[:HEADER_SEARCH_LINES], keys, source)
    skipped = [number for number, line in enumerate(lines[:position], 1) if line.strip(" \t,;")]

    # Comments go, and so do the banner and the header that NONMEM repeats for each table in a file.
    marks = [_HASH_COMMENT] if comments is None else [rf'[ \t"]*{re.escape(mark)}' for mark in comments]
    repeated = r"[ \t]*" + r"[ \t]+".join(map(re.escape, lines[position].split())) + r"[ \t]*$"
    pattern = re.compile(rf"^(?:{'|'.join([*marks, 'TABLE NO[.]', repeated])}).*", re.MULTILINE)
    body = "\n".join(lines[position + 1 :])
    number, seen = position + 2, 0
    for match in pattern.finditer(body):
        number += body.count("\n", seen, match.start())
        seen = match.start()
        skipped.append(number)

    # The lines are emptied and not removed, so that the others keep their numbers.
    body = pattern.sub("", body) if skipped and skipped[-1] > position else body
    cells = _as_numbers(body, delimiter, names, keys, position + 2) if plain else None
    if cells is None:
        cells, commented = _as_written(body, delimiter, names, keys, position + 2, comments, source)
        skipped += commented
    cells.columns = pd.Index([name or f"COLUMN_{i}" for i, name in enumerate(names, 1)])
    notes = (f"Titles and comments skipped: line {listing(sorted(skipped))}",) if skipped else ()
    return cells, notes


def _as_numbers(
    body: str, delimiter: str, names: list[str], keys: tuple[str, str], first_line: int
) -> pd.DataFrame | None:
    """The table as pandas reads it, if every line is whole and its keys and its first cell are plain numbers."""
    data = body.encode()
    try:
        cells = pd.read_csv(
            io.BytesIO(data),
            sep=r"\s+" if delimiter == " " else delimiter,
            header=None,
            na_values=[".", "NA"],
            keep_default_na=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError):
        return None
    ends = np.r_[-1, np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")), len(data)]
    lines = np.flatnonzero(np.diff(ends) > 1)
    if cells.shape != (len(lines), len(names)) or (cells[len(names) - 1] == "").any():
        return None
    numeric = all(pd.api.types.is_numeric_dtype(cells[i]) for i in (0, *map(names.index, keys)))
    return cells.set_axis(first_line + lines) if numeric else None


def _as_written(
    body: str,
    delimiter: str,
    names: list[str],
    keys: tuple[str, str],
    first_line: int,
    comments: str | None,
    source: str,
) -> tuple[pd.DataFrame, list[int]]:
    """Each cell as it was written, and the lines that C comments out."""
    cells, widths = _split(body, delimiter, len(names), first_line, source)
    skipped = []
    if comments is None and names[0] != "C":
        commented = _commented_with_c(cells, widths != len(names), names.index(keys[1]), source)
        skipped += list(cells.index[commented])
        cells, widths = cells[~commented], widths[~commented]
    surplus = (cells.iloc[:, len(names) :] != "").any(axis="columns").to_numpy()
    ragged = (widths < len(names)) | surplus
    if ragged.any():
        row = int(ragged.argmax())
        raise StudyError(
            f"{source}, line {cells.index[row]}: it has {widths[row]} cells, and the header has "
            f"{len(names)}. Write '.' in empty cells, quote text that holds the separator, "
            "or start the line with # if it is no record."
        )
    return cells.iloc[:, : len(names)], skipped


def _single_spaced(text: str) -> str:
    return re.sub(r"^ | $", "", re.sub(r"[ \t]+", " ", text), flags=re.MULTILINE)


def has_header(text: str, keys: Collection[str]) -> bool:
    """Whether one of the first lines names all of ``keys``."""
    return _best_header(text.split("\n", HEADER_SEARCH_LINES)[:HEADER_SEARCH_LINES], keys) is not None


def _best_header(lines: list[str], keys: Collection[str]) -> tuple[int, str, list[str]] | None:
    """The line that looks most like the header, its delimiter and its names."""
    candidates = []
    for position, line in enumerate(lines):
        bare = re.sub(r'^(\s*"?)[#@]\s*', r"\1", line[: csv.field_size_limit()])
        for delimiter in _DELIMITERS:
            spaced = _single_spaced(bare) if delimiter == " " else bare
            fields = next(csv.reader([spaced], delimiter=delimiter, skipinitialspace=True), [])
            names = [canonical(field) for field in fields]
            if all(key in names for key in keys):
                while not names[-1]:
                    names.pop()
                known = len({*STANDARD, *keys}.intersection(names))
                # Three standard names beat fewer. Then a line without a comment mark wins, and then the most names.
                candidates.append(((min(known, 3), bare == line, known), (position, delimiter, names)))
                break
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _find_header(lines: list[str], keys: Collection[str], source: str) -> tuple[int, str, list[str]]:
    """As ``_best_header``, but a file without one is refused."""
    header = _best_header(lines, keys)
    if header is None:
        first = next((line for line in lines if line.strip()), None)
        found = "The file is empty." if first is None else f"The file starts with {first[:100]!r}."
        raise StudyError(
            f"{source}: none of the first {HEADER_SEARCH_LINES} lines is a header with the columns "
            f'{" and ".join(keys)}. {found} For other names, pass columns={{"ID": "...", "TIME": "..."}}.'
        )
    return header


def _split(
    body: str, delimiter: str, width: int, first_line: int, source: str
) -> tuple[pd.DataFrame, Int[np.ndarray, " record"]]:
    """The rows that hold anything, and how many cells each was written with."""
    if delimiter == " ":
        body = _single_spaced(body)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
    try:
        # pandas pads a short row without saying so, and keeps no line numbers.
        ends, widths = np.fromiter(((reader.line_num, len(row)) for row in reader), (int, 2)).T
        if not widths.any():
            raise StudyError(f"{source} has a header and no records, or only commented ones.")
        if widths.max() > MAX_COLUMNS:
            raise StudyError(f"{source} has {widths.max():,} columns, and the limit is {MAX_COLUMNS:,}.")
        cells = pd.read_csv(
            io.StringIO(body),
            sep=delimiter,
            names=range(max(width, widths.max())),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise StudyError(f"{source} cannot be split into cells ({error}). Look for an unclosed quote.") from error
    cells.index = pd.Index(first_line + np.r_[0, ends[:-1]])
    blank = np.ones(len(cells), bool)
    for _, column in cells.items():
        blank[blank] = column[blank].str.strip() == ""
    return cells[~blank], widths[~blank]


def _commented_with_c(
    cells: pd.DataFrame, misshapen: Bool[np.ndarray, " record"], time_column: int, source: str
) -> Bool[np.ndarray, " record"]:
    """Rows that a leading C comments out (NONMEM's IGNORE=C), told apart from labels such as C12."""
    first = cells[0]
    marked = first.str.startswith("C").to_numpy(bool)
    if not marked.any():
        return marked
    time = pd.to_numeric(cells[time_column].astype(str).str.replace(",", "."), errors="coerce")
    prose = first.str.match(r"C\b").to_numpy(bool) & (misshapen | time.isna().to_numpy())
    label = pd.to_numeric(first.astype(str).str.removeprefix("C"), errors="coerce")
    if (marked | prose).all() or label[~marked].isna().any():
        return prose
    # Among numbered subjects, C12 is a comment if it fits into the rows of subject 12.
    kept_label, kept_time = label.mask(marked), time.mask(marked)
    follows = (label == kept_label.ffill()) & (time >= kept_time.ffill())
    precedes = (label == kept_label.bfill()) & (time <= kept_time.bfill())
    fits = (follows | precedes).to_numpy()
    run = np.cumsum(np.r_[True, first.to_numpy()[1:] != first.to_numpy()[:-1]])
    doubtful = marked & ~prose & ~pd.Series(fits).groupby(run).transform("all").to_numpy(bool)
    if doubtful.any():
        row = int(doubtful.argmax())
        raise StudyError(
            f"{source}, line {cells.index[row]}: {first.iloc[row]!r} could be a label or a row commented out "
            'with C. Pass comments="#" to keep such rows, or comments="#C" to skip them.'
        )
    return marked
