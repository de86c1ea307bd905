"""Join tables from other software by subject, time, occasion and endpoint, never by position."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.censoring import Limit, read_flags, read_measurements
from jaxvpc.study.reading.rounding import half_unit
from jaxvpc.study.reading.subjects import refuse_summary_rows
from jaxvpc.study.table import Table

VALUES = ("DV", "PRED", "IPRED", "RES", "IRES", "IWRES", "CWRES")
"""The columns that are carried into the joined table."""
OTHER_KEYS = ("OCC", "DVID", "CMT")
"""What names a record besides ID and TIME, where the tables have it."""
PRINTED_TIME = 5e-5
"""NONMEM prints five significant digits."""


@dataclass(frozen=True)
class Paired:
    """Observations and predictions from several tables, joined into one."""

    records: pd.DataFrame
    """The keys, CENS, and whichever of ``VALUES`` the tables have, sorted by key."""
    unmatched: pd.DataFrame
    """The keys that some table lacks, and which."""
    notes: tuple[str, ...]


def pair(tables: Sequence[Table], *, lloq: Limit, uloq: Limit) -> Paired:
    """Join the tables' observation rows. DV and its censoring come from the first table that has a DV."""
    for name in ("DV", "PRED", "IPRED"):
        if not any(name in table.frame for table in tables):
            raise StudyError(f'No table has a column {name}. If another serves, pass columns={{"{name}": "its name"}}.')
    base, *others = sorted(map(_observation_rows, tables), key=lambda table: "DV" not in table.frame)
    records = _keyed(base, [name for name in VALUES if name != "DV"])
    dv, side, *_ = read_measurements(base, read_flags(base), np.ones(len(records), bool), lloq=lloq, uloq=uloq)
    records = records.assign(DV=dv, CENS=-side.astype(int))
    base = base.with_row_note(np.isnan(dv), "No observation, as DV is empty")
    unmatched = []
    for table in others:
        records, missing = _join(records, _keyed(table, VALUES), base.source, table.source)
        unmatched.append(missing)
    records = records[records["DV"].notna()]
    for name in ("PRED", "IPRED"):
        if (blank := records[name].isna()).any():
            raise StudyError(f"{name} is missing at {name_keys(records[blank])}. Fill it in, or remove those rows.")
    order = [name for name in ("ID", *OTHER_KEYS, "TIME", *VALUES) if name in records]
    return Paired(
        records.sort_values(order).reset_index(drop=True),
        pd.concat(unmatched, ignore_index=True) if unmatched else pd.DataFrame(columns=["ID", "TIME", "absent_from"]),
        tuple(f"{table.source}: {note}" for table in (base, *others) for note in table.notes),
    )


def name_keys(rows: pd.DataFrame) -> str:
    """The first few of these rows for a message, as in "(ID 7, TIME 24)"."""
    keys = rows[[name for name in ("ID", *OTHER_KEYS, "TIME") if name in rows]].drop_duplicates()
    named = (
        ", ".join(
            f"{name} {value:.10g}" if isinstance(value, float) else f"{name} {value}" for name, value in key.items()
        )
        for key in keys.to_dict("records")
    )
    return listing(f"({key})" for key in named)


def with_comparable_labels(
    first: pd.DataFrame, second: pd.DataFrame, names: Sequence[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Both tables, with each of these columns as text unless it is numeric in both."""
    for name in names:
        if not all(pd.api.types.is_numeric_dtype(table[name]) for table in (first, second)):
            first, second = first.astype({name: str}), second.astype({name: str})
    return first, second


def _observation_rows(table: Table) -> Table:
    """Without doses and other events, which NONMEM's tables may show by nothing but zeros."""
    refuse_summary_rows(table)
    other = np.any([table.numbers(name, default=0) != 0 for name in ("EVID", "MDV", "AMT")], axis=0)
    if table.frame.filter(["EVID", "MDV", "AMT"]).isna().all(axis=None):
        zero = table.numbers("DV", rows=False) == 0
        if "RES" in table.frame:
            other = zero & (table.numbers("RES") == 0)
            table = table.with_row_note(other, "Taken for doses and other events, as DV and RES are both 0")
        elif "PRED" in table.frame or "IPRED" in table.frame:
            table.refuse(
                zero,
                lambda _: "DV is 0, which could mark a dose row. Add MDV: 1 on dose rows, and 0 on observations.",
            )
    if other.all():
        raise StudyError(f"{table.source} has no observation rows.")
    return table.take(np.flatnonzero(~other))


def _keyed(table: Table, values: Sequence[str]) -> pd.DataFrame:
    """The key columns, which must be filled, and whichever of ``values`` the table has, as numbers."""
    frame = table.frame
    keys = [name for name in ("ID", *OTHER_KEYS) if name in frame and not (name == "CMT" and "DVID" in frame)]
    for name in keys:
        table.require_filled(name, "to pair the records")
    numbers = {name: table.numbers(name, rows=name != "DV") for name in values if name in frame}
    return frame[keys].reset_index(drop=True).assign(TIME=table.complete("TIME", "to pair the records"), **numbers)


def _join(records: pd.DataFrame, other: pd.DataFrame, own: str, source: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The records that both tables have, with the columns of both; and the keys that only one has.

    ``own`` and ``source`` are the two tables' names. A value that both have must agree to its printed precision.
    """
    labels = [name for name in ("ID", *OTHER_KEYS) if name in records and name in other]
    records, other = with_comparable_labels(records, other, labels)
    other = other.assign(TIME=_nearest_times(other, records, labels))
    keys, values = [*labels, "TIME"], [name for name in VALUES if name in other]

    # Repeated samples share their predictions. Where they differ, DV may tell the rows apart.
    other = other.drop_duplicates([*keys, *values])
    if other.duplicated(keys).any() and "DV" in other:
        keys.append("DV")
    unseen = [name for name in OTHER_KEYS if name in records and name not in other]
    for table, doubtful in ((other, other.duplicated(keys)), (records, _shared_key(records, keys, unseen))):
        if doubtful.any():
            raise StudyError(
                f"{source} cannot be paired with {own}: {name_keys(table[doubtful])} could be more than one record. "
                "Give both tables the occasion (OCC) or endpoint (DVID), or DV for repeated samples."
            )
    extra = [name for name in OTHER_KEYS if name in other and name not in records]
    joined = records.merge(
        other[[*dict.fromkeys([*keys, *extra, *values])]], "outer", keys, suffixes=("", "_2"), indicator=True
    )
    found = joined.pop("_merge").astype(str)
    lone = (found == "right_only") | ((found == "left_only") & joined["DV"].notna())
    missing = joined.loc[lone, [*labels, "TIME"]].assign(
        absent_from=found[lone].map({"left_only": source, "right_only": own})
    )
    joined = joined[found == "both"].astype({name: records[name].dtype for name in ["CENS", *unseen]})
    for name in values:
        if f"{name}_2" in joined:
            first, second = joined[name], joined.pop(f"{name}_2")
            differs = ((first - second).abs() > np.maximum(half_unit(first), half_unit(second))) & (joined["CENS"] == 0)
            if differs.any():
                raise StudyError(f"{name} differs between {source} and another table at {name_keys(joined[differs])}.")
    return joined, missing


def _shared_key(records: pd.DataFrame, keys: list[str], unseen: list[str]) -> Bool[np.ndarray, " record"]:
    """Records that differ only in a key column that the other table lacks."""
    return (records.duplicated(keys) & ~records.duplicated([*keys, *unseen])).to_numpy()


def _nearest_times(other: pd.DataFrame, records: pd.DataFrame, labels: list[str]) -> pd.Series:
    """Each time as the first table has it, where the two agree to printed precision."""
    group = pd.concat([other[labels], records[labels]]).groupby(labels, observed=True).ngroup().to_numpy()
    theirs = pd.DataFrame({"group": group[: len(other)], "TIME": other["TIME"].to_numpy()}).sort_values("TIME")
    time = records["TIME"].to_numpy()
    ours = pd.DataFrame({"group": group[len(other) :], "TIME": time, "match": time}).sort_values("TIME")
    match = pd.merge_asof(theirs, ours, on="TIME", by="group", direction="nearest").set_axis(theirs.index)
    close = (match["match"] - match["TIME"]).abs() <= PRINTED_TIME * match["TIME"].abs()
    return match["match"].where(close, match["TIME"]).sort_index().set_axis(other.index)
