"""Which rows are whose."""

from decimal import Decimal

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxvpc.errors import StudyError
from jaxvpc.study.endpoints import endpoint_numbers
from jaxvpc.study.records import RepeatedIds
from jaxvpc.study.table import Table, starts

# Spreadsheets label their subtotals "A-01 Total", and pivot tables "Sum of DV".
_SUMMARY_LABEL = r"(?:.*\s)?(?:(?:sub-?)?totals?|sum|mean|average|median|overall)(?: of .*)?\s*[:=]?"
# R writes a whole 100000 as 1e+05: in lower case, and with no more digits than it needs.
_FIXED_DIGITS = r"\d[.,](?:\d+[ED]|\d*0e|\d{4,}e)\+?\d{1,3}"


def refuse_summary_rows(table: Table) -> None:
    """Refuse a row whose ID is a word such as "Total", which would otherwise pass for a subject."""
    labels = table.frame["ID"]
    if not pd.api.types.is_numeric_dtype(labels):
        distinct = pd.Series(labels.dropna().unique(), dtype=object)
        table.refuse(
            labels.isin(distinct[distinct.astype(str).str.fullmatch(_SUMMARY_LABEL, case=False)]).to_numpy(),
            lambda _: "this looks like a spreadsheet's summary row. Delete it, or give the subject another label.",
        )


def refuse_rounded_ids(table: Table, written: pd.Series) -> None:
    """IDs that were printed with too few digits, as 1.0100E+05, may stand for several subjects each."""
    if pd.api.types.is_numeric_dtype(written):
        return
    distinct = pd.Series(written.unique(), dtype=object)
    scientific = distinct[distinct.astype(str).str.strip().str.fullmatch(_FIXED_DIGITS)]
    rounded = [text for text in scientific if _lacks_last_digits(str(text))]
    table.refuse(
        written.isin(rounded).to_numpy(),
        lambda i: (
            f"ID is written as {written.iloc[i]}, without its last digits, so several subjects may have become one. "
            "Write the IDs in full (in NONMEM's $TABLE, with FORMAT=s1PE17.10). If they are exact as they stand, "
            'pass columns={"ID": "ID"}.'
        ),
    )


def _lacks_last_digits(scientific: str) -> bool:
    """Whether the last digit that is printed stands for tens or more."""
    return int(Decimal(scientific.translate(str.maketrans(",D", ".E"))).as_tuple().exponent) > 0


def group_subjects(table: Table, repeated_ids: RepeatedIds) -> Table:
    """Make each subject one run of rows under a label of its own."""
    if table.frame.empty:
        raise StudyError(f"{table.source} has no records.")
    labels = table.frame["ID"]
    table.refuse(labels.isna().to_numpy(), lambda _: "ID is missing. Give every row its subject's label.")
    refuse_summary_rows(table)
    codes, _ = pd.factorize(labels)
    if (np.diff(codes) >= 0).all():
        return table
    if repeated_ids == "merge":
        return table.take(np.argsort(codes, kind="stable"))
    # Which run of its ID's rows each row is in, from 1.
    visit = pd.Series(starts(codes)).groupby(codes).cumsum().to_numpy()
    if repeated_ids == "separate":
        suffix = np.where(visit > 1, " (" + visit.astype(str).astype(object) + ")", "")
        return group_subjects(table.assign(ID=labels.astype(str).to_numpy(object) + suffix), "refuse")
    table.refuse(
        starts(codes) & (visit > 1) & (not _stacked_by_endpoint(table, codes, visit)),
        lambda _: (
            'this ID appeared earlier, before other subjects. Pass repeated_ids="separate" if it is a new '
            'subject, as NONMEM would read it, or repeated_ids="merge" if it is the same one.'
        ),
    )
    table = table.with_row_note(
        starts(codes) & (visit > 1), "Another endpoint of a subject that appeared earlier, from"
    )
    return group_subjects(table, "merge")


def _stacked_by_endpoint(table: Table, subject: Int[np.ndarray, " record"], visit: Int[np.ndarray, " record"]) -> bool:
    """Whether the whole table has one endpoint after another, so that an ID returns only with what it lacked."""
    endpoint = endpoint_numbers(table)
    of_samples = endpoint[endpoint >= 0]
    visits = pd.Series(visit).groupby([subject, endpoint]).nunique()
    return bool(1 < starts(of_samples).sum() == len(np.unique(of_samples)) and (visits == 1).all())
