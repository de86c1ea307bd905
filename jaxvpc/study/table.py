"""A table that knows where each row came from, and so can say where a mistake is."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.cells import ColumnTexts, DecimalMark

STANDARD = ("ID", "TIME", "DV", "AMT", "EVID", "MDV", "CMT", "RATE", "II", "ADDL", "SS")
"""NONMEM's event-record columns."""
RESERVED = (*STANDARD, "DVID", "CENS", "LLOQ", "ULOQ")
"""A column under one of these names always has its meaning."""
ANSWERS_KEY = "jaxvpc.columns"
"""Where ``Study.records`` keeps ``Table.answers`` among its ``attrs``, so that it reads back as the same study."""

ColumnNames = Mapping[str, str | None]
"""The source's own name for each standard column, or None for a name that is to have no special meaning."""


def canonical(name: object) -> str:
    """Column names are matched without regard to case or surrounding space."""
    return str(name).strip().upper()


def spelling(label: object) -> str:
    """A label as text. A gap in a column of whole numbers turns 2 into 2.0, which is still "2"."""
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def starts(labels: Shaped[np.ndarray, " record"]) -> Bool[np.ndarray, " record"]:
    """Where a run of equal labels begins."""
    return np.r_[True, labels[1:] != labels[:-1]][: len(labels)]


@dataclass(frozen=True)
class Table:
    """A study's rows, with what is needed to name a row in a message. Its methods return changed copies.

    Where a method takes a ``purpose``, that ends the message about something missing, as in "for the bins".
    """

    frame: pd.DataFrame
    """Numeric and text columns under canonical names, indexed by line number or by the user's own index."""
    parsed: Mapping[str, Float[np.ndarray, " record"]]
    """For each text column, the numbers among its cells."""
    source: str
    """What messages call the table, such as the file's name."""
    unit: str
    """What the index counts: "line" or "row"."""
    notes: tuple[str, ...] = ()
    """What the user should know of how it was read."""
    answers: Mapping[str, bool] = field(default_factory=dict)
    """For names whose meaning could be in doubt: True if the user has confirmed it, False for a plain covariate."""

    def means(self, name: str) -> bool:
        """Whether the column is there, and may have the meaning that its name suggests."""
        return canonical(name) in self.frame and self.answers.get(canonical(name), True)

    def spelled_as(self, *names: str) -> list[str]:
        """The columns that may have the meaning of these names. INFUSION_RATE is INFUSIONRATE."""
        return [name for name in self.frame.columns if re.sub(r"[\s._-]", "", name) in names and self.means(name)]

    def as_covariates(self, *names: str) -> "Table":
        """With these columns stripped of any meaning that their names suggest."""
        return replace(self, answers={**self.answers, **dict.fromkeys(names, False)})

    def text(self, name: str) -> pd.Series:
        """Each cell as it is shown, or "" where it is empty, indexed by position."""
        codes, distinct = pd.factorize(self.frame[name])
        return pd.Series(np.array([*(spelling(cell).strip() for cell in distinct), ""], object)[codes], dtype=object)

    def place(self, row: int) -> str:
        """A row as a message names it, given its position: "study.csv, line 41 (ID 7)"."""
        label = self.frame["ID"].iloc[row]
        subject = "" if pd.isna(label) else f" (ID {label})"
        return f"{self.source}, {self.unit} {self.frame.index[row]}{subject}"

    def refuse(self, bad: Bool[np.ndarray, " record"], message: Callable[[int], str]) -> None:
        """Raise a ``StudyError`` for the first bad row, if there is one. ``message`` is given that row's position."""
        if bad.any():
            row, others = int(bad.argmax()), int(bad.sum()) - 1
            units = f"{self.unit}s" if others > 1 else self.unit
            more = f" The same goes for {others:,} more {units}." if others else ""
            raise StudyError(f"{self.place(row)}: {message(row)}{more}")

    def with_row_note(self, rows: Bool[np.ndarray, " record"], what: str) -> "Table":
        """With a note that says ``what`` was done on these rows and lists them, if there are any."""
        if not rows.any():
            return self
        return replace(self, notes=(*self.notes, f"{what}: {self.unit} {listing(self.frame.index[rows])}"))

    def with_note(self, text: str) -> "Table":
        """With a note on how the table as a whole was read."""
        return replace(self, notes=(*self.notes, text))

    def take(self, rows: Int[np.ndarray, " kept"]) -> "Table":
        """The rows at these positions, which keep their line numbers."""
        parsed = {name: values[rows] for name, values in self.parsed.items()}
        return replace(self, frame=self.frame.iloc[rows], parsed=parsed)

    def assign(self, **columns: Shaped[np.ndarray, " record"]) -> "Table":
        """With these columns added or replaced, as they are."""
        parsed = {name: values for name, values in self.parsed.items() if name not in columns}
        return replace(self, frame=self.frame.assign(**columns), parsed=parsed)

    def with_cells(self, name: str, column: pd.Series) -> "Table":
        """With a column that may mix numbers and names. It is numeric if they are all numbers."""
        cells = ColumnTexts(column.map(spelling, na_action="ignore").astype(object))
        values = cells.numbers({"."})
        if cells.is_numeric():
            return self.assign(**{name: whole_if_possible(pd.Series(values)).to_numpy()})
        return replace(self.assign(**{name: cells.labels()}), parsed={**self.parsed, name: values})

    def column(self, name: str, purpose: str) -> pd.Series:
        """A column that must be there."""
        if canonical(name) not in self.frame:
            raise StudyError(
                f"{self.source} has no column {name!r}, which is needed {purpose}. "
                f"Its columns are {listing(self.frame.columns, 40)}."
            )
        return self.frame[canonical(name)]

    def require_filled(self, name: str, purpose: str) -> pd.Series:
        """A column of labels or numbers with no empty cell."""
        column = self.column(name, purpose)
        self.refuse(column.isna().to_numpy(), lambda _: f"{name} is missing, and is needed {purpose}. Fill it in.")
        return column

    def numbers(
        self, name: str, *, default: float = np.nan, rows: Bool[np.ndarray, " record"] | bool = True
    ) -> Float[np.ndarray, " record"]:
        """A column as numbers, with ``default`` in empty cells, and throughout if there is no such column.

        Text or an infinity is refused on ``rows``. So ``rows=False`` looks at a column without validating it.
        """
        if name not in self.frame:
            return np.full(len(self.frame), default, float)
        column = self.frame[name]
        values = self.parsed[name] if name in self.parsed else column.to_numpy(float, na_value=np.nan)
        if np.any(rows):
            bad = np.isinf(values) | self.unreadable(name)
            self.refuse(bad & rows, lambda i: _not_a_number(name, str(column.iloc[i])))
        return np.where(np.isnan(values), default, values)

    def unreadable(self, name: str) -> Bool[np.ndarray, " record"]:
        """The cells that are neither empty nor a plain number."""
        if name not in self.parsed:
            return np.zeros(len(self.frame), bool)
        cells = ColumnTexts(self.frame[name])
        return (np.isnan(self.parsed[name]) & ~cells.missing[cells.codes]) | cells.bounded[cells.codes]

    def complete(
        self, name: str, purpose: str, *, rows: Bool[np.ndarray, " record"] | bool = True
    ) -> Float[np.ndarray, " record"]:
        """A column that must hold a number on each of ``rows``."""
        self.column(name, purpose)
        values = self.numbers(canonical(name), rows=rows)
        self.refuse(
            np.isnan(values) & rows,
            lambda _: f"{name} is missing, and is needed {purpose}. Fill it in: no value is assumed or carried.",
        )
        return values


def _not_a_number(name: str, cell: str) -> str:
    if re.fullmatch(r"[+-]?[\d.,]+", cell):
        remedy = 'The comma or point could mark decimals or thousands: pass decimal="," or decimal=".".'
    elif name == "TIME":
        remedy = "Give the elapsed time as a plain number, in the model's unit."
    else:
        remedy = "Write a plain number, or code categories as numbers."
    return f"{name} is {cell!r}, which is not a finite number. {remedy}"


def build_table(
    raw: pd.DataFrame,
    *,
    source: str,
    unit: str,
    columns: ColumnNames,
    decimal: DecimalMark | None,
    notes: tuple[str, ...] = (),
) -> Table:
    """Give the columns their canonical and standard names, and tell numbers from text.

    Without ``decimal``, a column is read with the decimal mark that it proves itself, or else that the others prove.
    """
    # A column that serves as another has no second meaning under its own name.
    answers = raw.attrs.get(ANSWERS_KEY, {}) | {own: False for own in columns.values() if own is not None}
    answers |= {name: own is not None for name, own in columns.items()}
    raw = _rename(raw, columns, source)
    raw.attrs = {}
    answers = {name: answer for name, answer in answers.items() if name in raw and (answer or name not in RESERVED)}
    cells = {name: ColumnTexts(raw[name]) for name in raw.columns if not pd.api.types.is_numeric_dtype(raw[name])}
    proofs = {name: column.marks() for name, column in cells.items()}
    everywhere = set().union(*(marks for name, marks in proofs.items() if name != "ID"))
    frame, parsed = raw.copy(), {}
    for name, column in cells.items():
        values = column.numbers({decimal} if decimal else proofs[name] or everywhere)
        if name == "ID":
            frame[name] = _identifiers(column, values)
        elif column.is_numeric() and (np.isnan(values) == column.missing[column.codes]).all():
            frame[name] = values
        else:
            parsed[name] = values
            if unit == "line" or not isinstance(raw[name].dtype, pd.CategoricalDtype):
                frame[name] = column.labels()
    for name in frame.columns:
        frame[name] = whole_if_possible(frame[name])
    return Table(frame, parsed, source, unit, notes, answers)


def _identifiers(cells: ColumnTexts, values: Float[np.ndarray, " record"]) -> Shaped[np.ndarray, " record"]:
    """The IDs as numbers where that loses nothing; 007, and 1.1 beside 1.10, stay text."""
    faithful = (
        cells.is_numeric()
        and not cells.text.str.match(r"0\d|\d{16}|.*,|.*\d[+-]").any()
        and len(np.unique(values)) == cells.text.nunique()
    )
    return values if faithful else cells.labels()


def whole_if_possible(column: pd.Series) -> pd.Series:
    """A column of floats as integers, if all are whole and exact. Any other is returned as it is."""
    if not pd.api.types.is_float_dtype(column):
        return column
    values = column.to_numpy(float, na_value=np.nan)
    whole = ((values == np.round(values)) & (np.abs(values) < 2**53)).all()
    return pd.Series(values.astype(np.int64) if whole else values, column.index)


def _rename(raw: pd.DataFrame, columns: ColumnNames, source: str) -> pd.DataFrame:
    """Apply ``columns=``, under canonical names, and require ID and TIME.

    A column whose standard name goes to another, or is declined, is kept as NAME_ORIGINAL.
    """
    names = pd.Index([canonical(name) for name in raw.columns])
    # NONMEM prints a column twice if it is both asked for and appended.
    contents = [
        (name, pd.util.hash_array(raw.iloc[:, i].to_numpy()).tobytes()) if twice else i
        for i, (name, twice) in enumerate(zip(names, names.duplicated(keep=False), strict=True))
    ]
    kept = ~pd.Series(contents, dtype=object).duplicated().to_numpy()
    raw, names = raw.loc[:, kept], names[kept]
    if names.has_duplicates:
        twice = listing(names[names.duplicated()].unique())
        raise StudyError(f"{source} has more than one column named {twice} (case is ignored). Rename one.")
    raw = raw.set_axis(names, axis="columns")
    for standard, own in columns.items():
        if (own or standard) not in names:
            purpose = f" to use as {standard}" if own else ""
            raise StudyError(
                f"{source} has no column {own or standard!r}{purpose}. Its columns are {listing(names, 40)}."
            )
    mapped = {standard: raw[own] for standard, own in columns.items() if own not in (standard, None)}
    declined = [name for name, own in columns.items() if own is None and name in RESERVED]
    displaced = {name: f"{name}_ORIGINAL" for name in (*mapped, *declined) if name in names}
    raw = raw.rename(columns=displaced).assign(**mapped)
    for name in ("ID", "TIME"):
        if name not in raw:
            raise StudyError(
                f"{source} has no {name} column. Its columns are {listing(names, 40)}. "
                f'If one of them serves, pass columns={{"{name}": "its name"}}.'
            )
    return raw
