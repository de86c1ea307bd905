"""Join a table of simulations from another tool to a study's observations, by key."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.reading.pairing import OTHER_KEYS, PRINTED_TIME, name_keys
from jaxvpc.study.study import Design
from jaxvpc.study.table import Table, canonical

_REPLICATE_NAMES = ("REPLICATE", "REP", "IREP", "SIM", "SIM.ID", "SIM_ID", "ITER")


def join_simulations(
    design: Design, table: Table, replicate: str | None
) -> tuple[Float[np.ndarray, "replicate observation"], Float[np.ndarray, " observation"] | None]:
    """The simulated values, and PRED if the table has it."""
    table = _with_simulated_dv(table)
    table.column("DV", 'for the simulated values; for another, pass columns={"DV": "its name"}')
    own = design.table.frame
    names = [name for name in ("ID", *OTHER_KEYS) if name in own and name in table.frame]
    names = [name for name in names if name != "CMT" or design.endpoint == "CMT"]
    if design.endpoint not in (None, *names):
        raise StudyError(
            f"{table.source} has no {design.endpoint}, which tells the study's endpoints apart. "
            f'If another column does, pass columns={{"{design.endpoint}": "its name"}}.'
        )
    flags = [name for name in ("EVID", "MDV", "AMT") if name in table.frame]
    # NONMEM's tables often have every record and no flag, and so they are matched against every record.
    observed, kept = design.records.observed, np.ones(len(table.frame), bool)
    for name in flags:
        kept &= table.numbers(name, default=0) == 0
    table = table if kept.all() else table.take(np.flatnonzero(kept))
    key, found = _match(own, table, names)
    unflagged = np.all([design.table.numbers(name, default=0) == 0 for name in flags] or [observed | True], axis=0)
    choices = [rows for rows in (observed, unflagged) if rows.any()]
    seen = np.bincount(found, minlength=len(key))

    given = [name for name in _REPLICATE_NAMES if table.means(name) and name not in own]
    if replicate is None and len(given) > 1:
        raise StudyError(
            f"{table.source} has {listing(given)}. Name the one that numbers the replicates with replicate=."
        )
    column = replicate or next(iter(given), None)
    number = None
    if column is not None:
        number, labels = pd.factorize(table.require_filled(canonical(column), "for the replicates"), sort=True)
    # Records that are no observations may be there or not, unless they share an observation's key.
    relevant = np.bincount(key[observed], minlength=len(key)) > 0
    if not relevant[found].all():
        table, number = table.take(np.flatnonzero(relevant[found])), None if number is None else number[relevant[found]]
        found = found[relevant[found]]
    for rows in choices:
        repeats = np.bincount(key[rows], minlength=len(key)) * relevant
        count = len(labels) if column else int(np.median(seen[relevant] // repeats[relevant]))
        if count and (seen * relevant == count * repeats).all():
            return _arrange(design, table, np.flatnonzero(rows & relevant[key]), key, found, number, count)
    repeats = np.bincount(key[observed], minlength=len(key))
    odd = np.flatnonzero(relevant & ((seen != count * repeats) | (seen == 0)))
    raise StudyError(
        f"{table.source} does not have each observation once in each of {count:,} replicates: "
        f"{name_keys(own.iloc[odd[:1]][[*names, 'TIME']])} is there {seen[odd[0]]:,} times"
        f"{f', and {len(odd) - 1:,} more are amiss' * (len(odd) > 1)}."
    )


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


def _match(own: pd.DataFrame, table: Table, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """For each of the study's records and each of the table's rows, the first record with the same key."""
    theirs = table.frame[names].assign(TIME=table.complete("TIME", "to pair the records"))
    code = theirs.groupby(list(theirs), sort=False, dropna=False, observed=True).ngroup().to_numpy()
    theirs, ours = theirs.iloc[np.unique(code, return_index=True)[1]], own[[*names, "TIME"]]
    for name in names:
        if not all(pd.api.types.is_numeric_dtype(frame[name]) for frame in (ours, theirs)):
            ours, theirs = (frame.astype({name: str}) for frame in (ours, theirs))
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


def _arrange(
    design: Design,
    table: Table,
    records: Int[np.ndarray, " record"],
    key: np.ndarray,
    found: np.ndarray,
    number: Any,
    count: int,
) -> tuple[np.ndarray, Any]:
    """``records`` are those that each replicate has."""
    by_key = records[np.argsort(key[records], kind="stable")]
    repeats = np.bincount(key[records], minlength=len(key))
    first = np.cumsum(repeats) - repeats
    if number is None:
        number, copy = np.divmod(pd.Series(found).groupby(found).cumcount().to_numpy(), repeats[found])
        subject = design.records.subject[found]
        order = np.argsort(subject, kind="stable")
        if ((np.diff(number[order]) < 0) & (np.diff(subject[order]) == 0)).any():
            raise StudyError(
                f"{table.source} has no replicate column, and its replicates do not follow one another. Add REP."
            )
    else:
        copy = pd.Series(found).groupby(number * len(key) + found).cumcount().to_numpy()
        table.refuse(
            copy >= repeats[found], lambda _: "this key is repeated within its replicate more often than in the study."
        )
    record = by_key[first[found] + copy]

    # Records with one key are told apart by their order, which matters where a dose or a reset lies between them.
    history = np.cumsum((design.records.evid != 0) | design.records.reset)
    separated = history[records] != history[key[records]]
    if separated.any():
        order = np.argsort(number * len(design.subjects) + design.records.subject[record], kind="stable")
        if (np.diff(record[order].reshape(count, -1)) < 0).any():
            doubtful = design.table.frame.iloc[records[separated]]
            raise StudyError(
                f"{name_keys(doubtful[['ID', 'TIME']])} could be more than one record, and {table.source} is not in "
                "the study's order. Keep each subject's rows in order, or give both tables an OCC column."
            )
    used = design.records.observed[record]
    place = number[used], (np.cumsum(design.records.observed) - 1)[record[used]]
    y = np.full((count, len(design.subject)), np.nan)
    y[place] = table.complete("DV", "for the simulations", rows=used)[used]
    _refuse_copies(design, table, y)
    if "PRED" not in table.frame:
        return y, None
    pred = np.empty_like(y)
    pred[place] = table.numbers("PRED", rows=used)[used]
    return y, None if np.isnan(pred).any() else np.median(pred, axis=0) if np.ptp(pred, axis=0).any() else pred[0]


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
