"""From a file or a DataFrame to a ``Study``.

The stages are: bytes to cells (``formats``), cells to a ``Table`` of numbers and text (``build_table``), other tools'
conventions to NONMEM's (``aliases``, ``clock``, ``compound_evid``, ``dose_columns``), and validation (``records``,
``censoring``).
"""

import os
import re
from pathlib import Path
from typing import get_args

import pandas as pd

from jaxvpc.errors import StudyError, require_choice
from jaxvpc.files import FilePath
from jaxvpc.study.cells import DecimalMark
from jaxvpc.study.censoring import Limit, check_intervals, has_value, read_flags, read_measurements, refuse_placeholders
from jaxvpc.study.dose_columns import Routes, refuse_unread_dosing, with_compartments
from jaxvpc.study.events import dose_history, expand_doses
from jaxvpc.study.reading.aliases import with_standard_names
from jaxvpc.study.reading.clock import DateOrder, with_elapsed_time
from jaxvpc.study.reading.compound_evid import with_plain_evid
from jaxvpc.study.reading.formats import RawTable, in_double_precision, read_file, with_index_as_columns
from jaxvpc.study.reading.subjects import group_subjects, refuse_rounded_ids
from jaxvpc.study.records import RepeatedIds, drop_commented, read_records
from jaxvpc.study.row_order import Ties, in_time_order
from jaxvpc.study.study import Design, Study
from jaxvpc.study.table import RESERVED, ColumnNames, Table, build_table, canonical

TableSource = FilePath | pd.DataFrame


def read_study(
    source: TableSource,
    *,
    columns: ColumnNames | None = None,
    lloq: Limit = None,
    uloq: Limit = None,
    routes: Routes | None = None,
    repeated_ids: RepeatedIds = "refuse",
    ties: Ties | None = None,
    dates: DateOrder | None = None,
    decimal: DecimalMark | None = None,
    comments: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Study:
    """Read and validate event records, as NONMEM, nlmixr2, rxode2, mrgsolve or Monolix lay them out.

    Args:
        source: A DataFrame, or a file: delimited text, Excel, Parquet, SAS or Stata, compressed or not.
        columns: The source's names for standard columns, as in ``{"ID": "Subject", "DV": "conc"}``.
            ``{"DUR": None}`` says that a column is a covariate, whatever its name means to other tools.
        lloq: The lower limit of quantification, a dict of them by endpoint, or the column that holds it.
            By default, the column LLOQ.
        uloq: Likewise for the upper limit.
        routes: The compartment that each value of Monolix's ADM doses, as in ``{1: "depot", 2: "central"}``.
        repeated_ids: What an ID that returns after other subjects means: a new subject (``"separate"``)
            or the same one (``"merge"``).
        ties: For rows sorted by endpoint: whether a sample at a dose's time comes before that dose or after it.
        dates: The order of day, month and year, for dates that leave it in doubt.
        decimal: The decimal mark, for data that leave it in doubt.
        comments: The characters that comment out a line, for a file that leaves it in doubt.
        encoding: The encoding of text that is neither Unicode nor Western Windows text.
        sheet: The sheet's name, for a workbook that holds several tables.

    Returns:
        The study. Its ``notes`` say what the source held that was not used.

    Raises:
        StudyError: For any row that cannot be used as written, with its line, ID, value and remedy.
    """
    require_choice("repeated_ids", repeated_ids, get_args(RepeatedIds))
    require_choice("dates", dates, (None, *get_args(DateOrder)))
    require_choice("ties", ties, (None, *get_args(Ties)))
    if isinstance(source, pd.DataFrame):
        source = in_double_precision(source)
    table = _table_from(source, columns, decimal=decimal, comments=comments, encoding=encoding, sheet=sheet)
    table = table.as_covariates(*(canonical(name) for name in (lloq, uloq) if isinstance(name, str)))
    table, aliases = with_standard_names(drop_commented(table), measured=True)
    try:
        table = with_elapsed_time(group_subjects(table, repeated_ids), dates)
        refuse_unread_dosing(table)
        table = in_time_order(with_compartments(with_plain_evid(table), routes), ties)
        return _validated(table, lloq, uloq)
    except StudyError as error:
        # The message names standard columns, which the user may know by other names.
        hints = [
            f' {standard} is the column {own}. If that means something else, pass columns={{"{own}": None}}.'
            for standard, own in aliases.items()
            if re.search(rf"\b{standard}\b", str(error)) or (standard == "AMT" and "dose" in str(error))
        ]
        error.args = ("".join([str(error), *hints]),)
        raise


def study_from(table: Table, repeated_ids: RepeatedIds, *, lloq: Limit = None, uloq: Limit = None) -> Study:
    """From a table in which only the reserved names have a meaning, as an importer makes it."""
    table = table.as_covariates(*(name for name in table.frame.columns if name not in RESERVED))
    return _validated(group_subjects(table, repeated_ids), lloq, uloq)


def _validated(table: Table, lloq: Limit, uloq: Limit) -> Study:
    """The last stage, which all sources share: from a table in standard columns and in order, to a study."""
    flags = read_flags(table)
    records, table = read_records(table, has_value(table, flags))
    table = check_intervals(table, flags, records.observed)
    table = table.with_row_note(records.reset & (records.evid < 3), "A washout, as TIME starts again with the occasion")
    if lloq is None:
        refuse_placeholders(table, flags, records.observed)
    dv, censored, limits, inferred = read_measurements(table, flags, records.observed, lloq=lloq, uloq=uloq)
    table = table.with_row_note(
        (flags.side != 0) & (records.evid == 0) & ~records.observed, "Censored, and left out by MDV 1"
    )
    table = table.with_row_note((flags.side != 0) & (records.evid == 2), "Censored, and left out by EVID 2")
    events = expand_doses(records, table)
    time_after_dose, dose_number = dose_history(records, events)
    derived = {"TAD": time_after_dose, "DOSE_NUMBER": dose_number}
    table = table.assign(**{name: values for name, values in derived.items() if name not in table.frame})
    return Study(Design(table, records, events, limits, inferred), dv, censored)


def read_table(
    source: TableSource,
    columns: ColumnNames | None,
    *,
    name: str = "the DataFrame",
    partial: bool = False,
    numbered: bool = False,
    decimal: DecimalMark | None = None,
    comments: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """A table of another tool's predictions or simulations, under the standard names.

    The arguments that are not listed are those of ``read_study``.

    Args:
        name: What messages call a DataFrame.
        partial: It is one of several tables that share ``columns``, and may lack some of them.
        numbered: The IDs are known to be plain numbers, which lets a large table be read faster.
    """
    table = _table_from(
        source,
        columns,
        name=name,
        partial=partial,
        numbered=numbered,
        decimal=decimal,
        comments=comments,
        encoding=encoding,
        sheet=sheet,
    )
    return with_standard_names(drop_commented(table), measured=False)[0]


def _table_from(
    source: TableSource,
    given: ColumnNames | None,
    *,
    name: str = "the DataFrame",
    partial: bool = False,
    numbered: bool = False,
    decimal: DecimalMark | None,
    comments: str | None,
    encoding: str | None,
    sheet: str | None,
) -> Table:
    """A source's cells as numbers and text, under the names that ``given`` maps. The options are ``read_table``'s."""
    require_choice("decimal", decimal, (None, *get_args(DecimalMark)))
    columns = {canonical(standard): None if own is None else canonical(own) for standard, own in (given or {}).items()}
    keys = columns.get("ID") or "ID", columns.get("TIME") or "TIME"
    if isinstance(source, pd.DataFrame):
        raw = RawTable(with_index_as_columns(source), name, "row")
    elif isinstance(source, str | os.PathLike):
        path, plain = Path(source).expanduser(), numbered and decimal != ","
        raw = read_file(path, keys=keys, encoding=encoding, comments=comments, sheet=sheet, plain=plain)
    else:
        raise TypeError(f"A table is a path or a DataFrame, not {type(source).__name__}.")
    names = [canonical(name) for name in raw.cells.columns]
    if partial:
        columns = {standard: own for standard, own in columns.items() if (own or standard) in names}
    table = build_table(raw.cells, source=raw.source, unit=raw.unit, columns=columns, decimal=decimal, notes=raw.notes)
    # columns={"ID": "ID"} is how the user says that the IDs are exact as written.
    if columns.get("ID") != "ID":
        refuse_rounded_ids(table, raw.cells.iloc[:, names.index(keys[0])])
    return table
