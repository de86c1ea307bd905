"""Measurements, and the limits of quantification that censor them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.endpoints import endpoint_name, label_positions
from jaxvpc.study.table import Table, canonical, spelling

BELOW, ABOVE = -1, 1
"""The side that a value is censored on. The column CENS has the opposite signs."""
_WORDS = {BELOW: r"BLQ|BQL|BLOQ|BLLOQ|<\s*L?LOQ", ABOVE: r"ALQ|AQL|ALOQ|>\s*U?LOQ"}
_SIGNS = {BELOW: "<", ABOVE: ">"}
_LIMITS = {BELOW: "LLOQ", ABOVE: "ULOQ"}
FLAG_COLUMNS = dict.fromkeys(("BLQ", "BQL", "BLOQ", "BLLOQ"), BELOW) | dict.fromkeys(("ALQ", "AQL", "ALOQ"), ABOVE)
"""The columns that hold 1 where a value is censored, and the side that each speaks of."""

Limit = float | str | Mapping[int, float] | Mapping[str, float] | None
"""The option ``lloq=`` or ``uloq=``: a number, the name of a column, or a number for each endpoint that has a limit."""


class Limits(NamedTuple):
    """Each observation's limits of quantification: infinite if it has none, NaN if the data do not state them."""

    lower: Float[np.ndarray, " observation"]
    upper: Float[np.ndarray, " observation"]


class CensoringFlags(NamedTuple):
    """What the rows say about censoring, before any value is compared with a limit."""

    side: Int[np.ndarray, " record"]
    """``BELOW`` or ``ABOVE`` where a row is marked as censored, and otherwise 0."""
    limit_in_dv: Bool[np.ndarray, " record"]
    """DV holds the limit, as it does beside CENS and in <0.5."""
    spelled: Bool[np.ndarray, " record"]
    """DV is text, such as <0.5 or BLQ."""
    cleared: dict[int, Bool[np.ndarray, " record"]]
    """For each side, the rows that a flag column declares quantifiable."""


class Measurements(NamedTuple):
    """The observed values, with their censoring."""

    dv: Float[np.ndarray, " observation"]
    """Each censored value is at its limit."""
    side: Int[np.ndarray, " observation"]
    limits: Limits
    inferred: Int[np.ndarray, " observation"]
    """The side of each censored value whose limit was taken to hold for its whole endpoint; otherwise 0."""


def read_flags(table: Table) -> CensoringFlags:
    """Gather the marks of censoring from CENS, from columns such as BLQ, and from text in DV. The later prevail."""
    # Without DV the table is a design, and its flags speak of values that are gone.
    measured = "DV" in table.frame
    cens = table.numbers("CENS") if measured else np.full(len(table.frame), np.nan)
    table.refuse(
        ~np.isin(cens, (-1, 0, 1)) & ~np.isnan(cens),
        lambda i: f"CENS is {cens[i]:g}. Use 0, 1 (below the limit) or -1 (above it).",
    )
    side = np.select([cens == 1, cens == -1], [BELOW, ABOVE])
    cleared = {BELOW: cens == 0, ABOVE: cens == 0}
    for name, direction in FLAG_COLUMNS.items():
        if measured and table.means(name):
            flag = _read_flag(table, name)
            side[flag == 1] = direction
            cleared[direction] = cleared[direction] | (flag == 0)
    limit_in_dv = np.abs(cens) == 1
    spelled = np.zeros(len(side), bool)
    if "DV" in table.parsed:
        text = table.frame["DV"].astype(object).fillna("").astype(str).str.upper()
        for direction, sign in _SIGNS.items():
            bounded = text.str.startswith(sign).to_numpy(bool) & ~np.isnan(table.parsed["DV"])
            marked = bounded | text.str.fullmatch(_WORDS[direction]).to_numpy(bool)
            side[marked] = direction
            limit_in_dv |= bounded
            spelled |= marked
    return CensoringFlags(side, limit_in_dv, spelled, cleared)


def _read_flag(table: Table, name: str) -> Float[np.ndarray, " record"]:
    flag = table.numbers(name, rows=False)
    table.refuse(
        table.unreadable(name) | ~(np.isin(flag, (0, 1)) | np.isnan(flag)),
        lambda i: (
            f"{name} is {table.text(name)[i]}. Use 0 or 1, or N or Y. "
            f'If {name} is no censoring flag, pass columns={{"{name}": None}}.'
        ),
    )
    return flag


def check_intervals(table: Table, flags: CensoringFlags, observed: Bool[np.ndarray, " record"]) -> Table:
    """In Monolix and nlmixr2, LIMIT is the far end of a censored value's interval. Only an open end can be honoured."""
    if not table.means("LIMIT") or "DV" not in table.frame:
        return table
    limit, side = table.numbers("LIMIT", rows=False), np.where(observed, flags.side, 0)
    closed = np.isfinite(limit) & ((limit != 0) | (side == ABOVE))
    table.refuse(
        closed & (side != 0),
        lambda i: (
            f"LIMIT is {limit[i]:g}, which bounds the censored value on both sides, and such intervals are not "
            'supported. Pass columns={"LIMIT": None} to censor it on one side alone, '
            'or lloq="LIMIT" if that is the limit of quantification.'
        ),
    )
    table.refuse(
        closed & observed & (side == 0).all(),
        lambda i: (
            f'LIMIT is {limit[i]:g}, and no value is marked as censored. Pass lloq="LIMIT" if it is the limit of '
            'quantification, or columns={"LIMIT": None} if it is not.'
        ),
    )
    return table.with_row_note(
        (limit == 0) & (side == BELOW), "LIMIT 0 not used, so any value below the limit is censored"
    )


def refuse_placeholders(table: Table, flags: CensoringFlags, observed: Bool[np.ndarray, " record"]) -> None:
    """Beside CENS, DV is the limit. NONMEM's users write 0 or -99 there, and no replicate would be censored."""
    dv = table.numbers("DV", rows=False)
    doubtful = observed & (flags.side == BELOW) & flags.limit_in_dv & ~flags.spelled & ((dv == 0) | (dv <= -99))
    doubtful &= np.isnan(table.numbers("LLOQ", rows=False))
    endpoint = _endpoints(table, observed)[1]
    # An endpoint with a negative value is on a scale where these can be limits.
    signed = endpoint[observed & (flags.side == 0) & (dv < 0)]
    table.refuse(
        doubtful & ~np.isin(endpoint, signed),
        lambda i: (
            f"CENS is 1 and DV is {dv[i]:g}, which would be the limit of quantification and may only stand for no "
            f"value. Give the limit with lloq= or an LLOQ column, also if it is {dv[i]:g}."
        ),
    )


def _endpoints(table: Table, observed: Bool[np.ndarray, " record"]) -> tuple[str | None, Int[np.ndarray, " record"]]:
    """The column that tells the endpoints apart, and a number for each row's."""
    name = endpoint_name(table.frame.filter(["DVID", "CMT"])[observed])
    if name is None:
        return None, np.zeros(len(observed), int)
    return name, pd.factorize(table.frame[name], use_na_sentinel=False)[0]


def has_value(table: Table, flags: CensoringFlags) -> Bool[np.ndarray, " record"]:
    """Rows whose DV says something. Unreadable text counts, so that it is refused and not skipped."""
    present = ~np.isnan(table.numbers("DV", rows=False)) | (flags.side != 0)
    return present | table.unreadable("DV")


def read_measurements(
    table: Table,
    flags: CensoringFlags,
    observed: Bool[np.ndarray, " record"],
    *,
    lloq: Limit,
    uloq: Limit,
) -> Measurements:
    """DV, the side that each value is censored on, and all the limits. No endpoint takes another's limit."""
    dv = table.numbers("DV", rows=observed & ~flags.spelled)
    side, inferred = np.where(observed, flags.side, 0), np.zeros(len(dv), np.int8)
    name, endpoint = _endpoints(table, observed)
    limits = {}
    for direction, given in ((BELOW, lloq), (ABOVE, uloq)):
        limit = _given_limit(table, observed, direction, given)
        flagged = observed & (flags.side == direction)
        if name is not None and not isinstance(given, str | Mapping | None) and flagged.any():
            stray = observed & (direction * (dv - limit) > 0) & ~np.isin(endpoint, endpoint[flagged])
            _refuse_shared_limit(table, name, direction, stray, table.frame[name][flagged].iloc[0])
        limit, inherited = _completed_limit(table, flags, observed, endpoint, dv, direction, limit)
        # An unmarked value beyond its limit is censored too, unless a flag declares it quantifiable.
        side[(side == 0) & ~flags.cleared[direction] & (direction * (dv - limit) > 0)] = direction
        limits[direction], inferred[inherited & flagged] = limit, direction
    lower, upper = limits[BELOW], limits[ABOVE]
    table.refuse(
        observed & (lower >= upper),
        lambda i: f"the lower limit, {lower[i]:g}, is not below the upper limit, {upper[i]:g}. Correct one.",
    )
    dv = np.select([side == BELOW, side == ABOVE], [lower, upper], dv)
    return Measurements(
        dv[observed], side[observed].astype(np.int8), Limits(lower[observed], upper[observed]), inferred[observed]
    )


def _refuse_shared_limit(
    table: Table, column: str, direction: int, stray: Bool[np.ndarray, " record"], example: object
) -> None:
    """One number for all endpoints must not censor an endpoint that has no marked values: it is likely another's."""
    option = _LIMITS[direction].lower()
    table.refuse(
        stray,
        lambda i: (
            f"the value lies beyond {option}=, and only other endpoints than {column} {table.text(column)[i]} have "
            f"values marked as censored. Give each its own limit, as in {option}={{{spelling(example)!r}: ...}}."
        ),
    )


def _given_limit(
    table: Table, observed: Bool[np.ndarray, " record"], direction: int, given: Limit
) -> Float[np.ndarray, " record"]:
    """What the option, or else the column LLOQ or ULOQ, says of each row; NaN where it says nothing."""
    name = _LIMITS[direction]
    if isinstance(given, str):
        table.column(given, f"for {name.lower()}=")
        return table.numbers(canonical(given), rows=observed)
    if given is None:
        return table.numbers(name, rows=observed)
    written = pd.Series(list(given.values()) if isinstance(given, Mapping) else [given], dtype=object)
    values = pd.to_numeric(written, errors="coerce").to_numpy(float)
    if np.isnan(values).any():
        raise StudyError(f"{name.lower()}= is {given}. Give a number, a dict of them by endpoint, or a column's name.")
    if not isinstance(given, Mapping):
        return np.full(len(observed), values[0])
    column = "CMT" if "CMT" in table.frame and "DVID" not in table.frame else "DVID"
    labels = table.column(column, f"for {name.lower()}= by endpoint")
    place = label_positions(labels, tuple(given))
    if unknown := [label for i, label in enumerate(given) if i not in place[observed]]:
        raise StudyError(
            f"{name.lower()}= has the endpoint {listing(map(repr, unknown))}, and the observations have {column} "
            f"{listing(table.text(column)[observed].unique())}."
        )
    return np.where(place < 0, table.numbers(name, rows=observed), np.r_[values, np.nan][place])


def _completed_limit(
    table: Table,
    flags: CensoringFlags,
    observed: Bool[np.ndarray, " record"],
    endpoint: Int[np.ndarray, " record"],
    dv: Float[np.ndarray, " record"],
    direction: int,
    given: Float[np.ndarray, " record"],
) -> tuple[Float[np.ndarray, " record"], Bool[np.ndarray, " record"]]:
    """Every row's limit on one side, and the rows of the endpoints that inherit theirs from their censored rows."""
    name = _LIMITS[direction]
    flagged = observed & (flags.side == direction)
    in_dv = np.where(flagged & flags.limit_in_dv, dv, np.nan)
    table.refuse(
        flags.spelled & (np.abs(in_dv - given) > 1e-6 * np.abs(given)),
        lambda i: f"DV is {table.frame['DV'].iloc[i]}, and {name} is {given[i]:g}. Make the two agree.",
    )
    stated = np.where(np.isnan(given), in_dv, given)
    table.refuse(
        flagged & ~np.isfinite(stated),
        lambda _: (
            f"the value is censored, and no limit is given. Pass {name.lower()}=, add an {name} column, "
            f"or write DV as {_SIGNS[direction]}limit."
        ),
    )
    limit, inherited = np.where(np.isnan(stated), direction * np.inf, stated), np.zeros(len(dv), bool)
    for code in np.unique(endpoint[flagged]):
        own = observed & (endpoint == code)
        others = own & ~flagged
        if not np.isnan(given[others]).all() or not others.any():
            continue
        # Only the censored rows state a limit. If it is one, and no other row contradicts it, it holds for them all.
        distinct = np.unique(stated[own & flagged])
        holds = len(distinct) == 1 and not (direction * (dv[others] - distinct[0]) > 0).any()
        limit[others] = distinct[0] if holds else np.nan
        inherited |= own & holds
    return limit, inherited
