"""Join a table of simulations from another tool to a study's observations, by key.

A record's key is its ID and TIME, with the occasion and the endpoint if both sides have them. Several records may share
a key, as a dose and a sample at one time do. A key is numbered by the position of the study's first record that has it.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.reading.pairing import OTHER_KEYS, PRINTED_TIME, name_keys, with_comparable_labels
from jaxvpc.study.study import Design
from jaxvpc.study.table import Table, canonical

_REPLICATE_NAMES = ("REPLICATE", "REP", "IREP", "SIM", "SIM.ID", "SIM_ID", "ITER")


def join_simulations(
    design: Design, table: Table, replicate: str | None
) -> tuple[Float[np.ndarray, "replicate observation"], Float[np.ndarray, " observation"] | None]:
    """The simulated values, and PRED if the table has it. ``replicate`` names the column that numbers them."""
    table = _with_simulated_dv(table)
    table.column("DV", 'for the simulated values; for another, pass columns={"DV": "its name"}')
    own, observed = design.table.frame, design.records.observed
    names = _key_columns(design, table)
    flags = [name for name in ("EVID", "MDV", "AMT") if name in table.frame]
    samples = _unflagged(table, flags)
    table = table if samples.all() else table.take(np.flatnonzero(samples))
    record_key, row_key = _match(own, table, names)
    seen = np.bincount(row_key, minlength=len(own))

    row_replicate, count = None, 0
    if (column := _replicate_column(design, table, replicate)) is not None:
        row_replicate, labels = pd.factorize(table.require_filled(canonical(column), "for the replicates"), sort=True)
        count = len(labels)
    # Records that are no observations may be there or not, unless they share an observation's key.
    relevant = np.bincount(record_key[observed], minlength=len(own)) > 0
    if not (needed := relevant[row_key]).all():
        table, row_key = table.take(np.flatnonzero(needed)), row_key[needed]
        row_replicate = None if row_replicate is None else row_replicate[needed]
    # A replicate holds either the observations alone or, as NONMEM's tables often do, all that its flags let through.
    for records in (observed, _unflagged(design.table, flags)):
        if not records.any():
            continue
        repeats = np.bincount(record_key[records], minlength=len(own)) * relevant
        if column is None:
            count = int(np.median(seen[relevant] // repeats[relevant]))
        if count and (seen * relevant == count * repeats).all():
            in_each = np.flatnonzero(records & relevant[record_key])
            row_replicate, row_record = _locate_rows(design, table, in_each, record_key, row_key, row_replicate, count)
            return _values(design, table, row_replicate, row_record, count)
    repeats = np.bincount(record_key[observed], minlength=len(own))
    amiss = np.flatnonzero(relevant & ((seen != count * repeats) | (seen == 0)))
    others = f", and {len(amiss) - 1:,} more are amiss" if len(amiss) > 1 else ""
    raise StudyError(
        f"{table.source} does not have each observation once in each of {count:,} replicates: "
        f"{name_keys(own.iloc[amiss[:1]][[*names, 'TIME']])} is there {seen[amiss[0]]:,} times{others}."
    )


def _key_columns(design: Design, table: Table) -> list[str]:
    """The columns that make up a key, besides TIME."""
    names = [name for name in ("ID", *OTHER_KEYS) if name in design.table.frame and name in table.frame]
    names = [name for name in names if name != "CMT" or design.endpoint == "CMT"]
    if design.endpoint not in (None, *names):
        raise StudyError(
            f"{table.source} has no {design.endpoint}, which tells the study's endpoints apart. "
            f'If another column does, pass columns={{"{design.endpoint}": "its name"}}.'
        )
    return names


def _unflagged(table: Table, flags: list[str]) -> Bool[np.ndarray, " row"]:
    """The rows on which all of these columns are 0 or empty."""
    rows = np.ones(len(table.frame), bool)
    for name in flags:
        rows &= table.numbers(name, default=0) == 0
    return rows


def _replicate_column(design: Design, table: Table, named: str | None) -> str | None:
    """The column that the user named, or else the one with a usual name that is not one of the study's own."""
    usual = [name for name in _REPLICATE_NAMES if table.means(name) and name not in design.table.frame]
    if named is None and len(usual) > 1:
        raise StudyError(
            f"{table.source} has {listing(usual)}. Name the one that numbers the replicates with replicate=."
        )
    return named or next(iter(usual), None)


def _with_simulated_dv(table: Table) -> Table:
    """rxode2 and nlmixr2 number the replicates in sim.id, and put the simulated values in sim."""
    if not table.means("SIM") or not table.spelled_as("SIMID"):
        return table
    if "DV" in table.frame and not table.frame["DV"].equals(table.frame["SIM"]):
        if table.answers.get("DV") or table.frame["SIM"].equals(table.frame[table.spelled_as("SIMID")[0]]):
            return table.as_covariates("SIM")
        raise StudyError(
            f"{table.source} has DV and SIM, and DV may be a copy of the observed values. "
            'Name the simulated ones with columns={"DV": "sim"} or columns={"DV": "DV"}.'
        )
    return table.assign(DV=table.numbers("SIM")).as_covariates("SIM")


def _match(
    own: pd.DataFrame, table: Table, names: list[str]
) -> tuple[Int[np.ndarray, " record"], Int[np.ndarray, " row"]]:
    """The key of each of the study's records, and of each of the table's rows. Times match to printed precision."""
    theirs = table.frame[names].assign(TIME=table.complete("TIME", "to pair the records"))
    # The table repeats its keys in every replicate, so only the distinct ones are matched.
    code = theirs.groupby(list(theirs), sort=False, dropna=False, observed=True).ngroup().to_numpy()
    theirs, ours = theirs.iloc[np.unique(code, return_index=True)[1]], own[[*names, "TIME"]]
    ours, theirs = with_comparable_labels(ours, theirs, names)
    both = pd.concat([ours, theirs], ignore_index=True).astype({"TIME": float})
    both = both.assign(group=both.groupby(names, dropna=False, observed=True).ngroup(), row=both.index)
    ours, theirs = both[: len(own)], both[len(own) :]
    key = ours.groupby(["group", "TIME"])["row"].transform("first").to_numpy()
    candidates = ours.assign(key=key, match=ours["TIME"])[["group", "TIME", "key", "match"]].sort_values("TIME")
    near = pd.merge_asof(
        theirs.sort_values("TIME"), candidates, on="TIME", by="group", direction="nearest"
    ).sort_values("row")
    unknown = ~((near["match"] - near["TIME"]).abs() <= PRINTED_TIME * near["TIME"].abs()).to_numpy()
    # Without a flag, an extra row cannot be told from a mistaken key.
    table.refuse(
        unknown[code], lambda i: f"the study has no record with {name_keys(table.frame.iloc[[i]][[*names, 'TIME']])}."
    )
    return key, near["key"].to_numpy(int)[code]


def _locate_rows(
    design: Design,
    table: Table,
    records: Int[np.ndarray, " kept"],
    record_key: Int[np.ndarray, " record"],
    row_key: Int[np.ndarray, " row"],
    row_replicate: Int[np.ndarray, " row"] | None,
    count: int,
) -> tuple[Int[np.ndarray, " row"], Int[np.ndarray, " row"]]:
    """Each row's replicate, and its record in the study. Each of ``count`` replicates has all of ``records``."""
    by_key = records[np.argsort(record_key[records], kind="stable")]
    repeats = np.bincount(record_key[records], minlength=len(record_key))
    first = np.cumsum(repeats) - repeats
    # Within a replicate, the nth row with a key is the nth record with it.
    if row_replicate is None:
        earlier = pd.Series(row_key).groupby(row_key).cumcount().to_numpy()
        row_replicate, nth = np.divmod(earlier, repeats[row_key])
        subject = design.records.subject[row_key]
        order = np.argsort(subject, kind="stable")
        if ((np.diff(row_replicate[order]) < 0) & (np.diff(subject[order]) == 0)).any():
            raise StudyError(
                f"{table.source} has no replicate column, and its replicates do not follow one another. Add REP."
            )
    else:
        nth = pd.Series(row_key).groupby(row_replicate * len(record_key) + row_key).cumcount().to_numpy()
        table.refuse(
            nth >= repeats[row_key], lambda _: "this key is repeated within its replicate more often than in the study."
        )
    row_record = by_key[first[row_key] + nth]

    # That order matters where a dose or a reset lies between the records, and is then trusted only if all is in order.
    history = np.cumsum((design.records.evid != 0) | design.records.reset)
    separated = history[records] != history[record_key[records]]
    if separated.any():
        order = np.argsort(row_replicate * len(design.subjects) + design.records.subject[row_record], kind="stable")
        if (np.diff(row_record[order].reshape(count, -1)) < 0).any():
            doubtful = design.table.frame.iloc[records[separated]]
            raise StudyError(
                f"{name_keys(doubtful[['ID', 'TIME']])} could be more than one record, and {table.source} is not in "
                "the study's order. Keep each subject's rows in order, or give both tables an OCC column."
            )
    return row_replicate, row_record


def _values(
    design: Design,
    table: Table,
    row_replicate: Int[np.ndarray, " row"],
    row_record: Int[np.ndarray, " row"],
    count: int,
) -> tuple[Float[np.ndarray, "replicate observation"], Float[np.ndarray, " observation"] | None]:
    """DV on the observation axis; and PRED, if it is filled, as its median where the replicates differ in it."""
    used = design.records.observed[row_record]
    observation_of_record = np.cumsum(design.records.observed) - 1
    place = row_replicate[used], observation_of_record[row_record[used]]
    y = np.full((count, len(design.subject)), np.nan)
    y[place] = table.complete("DV", "for the simulations", rows=used)[used]
    _refuse_copies(design, table, y)
    if "PRED" not in table.frame:
        return y, None
    pred = np.empty_like(y)
    pred[place] = table.numbers("PRED", rows=used)[used]
    if np.isnan(pred).any():
        return y, None
    return y, np.median(pred, axis=0) if np.ptp(pred, axis=0).any() else pred[0]


def _refuse_copies(design: Design, table: Table, y: Float[np.ndarray, "replicate observation"]) -> None:
    """mrgsolve and others carry the data's DV into their output. Every check would find that a perfect fit."""
    observed = design.table.numbers("DV", rows=False)[design.records.observed]
    known = ~np.isnan(observed)
    if (
        len(y) > 1
        and known.any()
        and np.allclose(y[0][known], observed[known], rtol=1e-4, atol=0)
        and (y == y[0]).all()
    ):
        raise StudyError(
            f"{table.source}: DV is a copy of the observed values in every replicate. Name the simulated ones, as in "
            f'columns={{"DV": "its name"}}. Its columns are {listing(table.frame.columns, 40)}.'
        )
