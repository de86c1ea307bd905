"""Measurements, and the limits of quantification that censor them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc.data.table import Table, canonical
from jaxvpc.errors import StudyError

BELOW, ABOVE = -1, 1
_WORDS = {BELOW: r"BLQ|BQL|BLOQ|BLLOQ|<\s*L?LOQ", ABOVE: r"ALQ|AQL|ALOQ|>\s*U?LOQ"}
_SIGNS = {BELOW: "<", ABOVE: ">"}
_LIMITS = {BELOW: "LLOQ", ABOVE: "ULOQ"}


class Limits(NamedTuple):
    """Infinite where a record has no limit, and NaN where it has one that the data do not state."""

    lower: Float[np.ndarray, " observation"]
    upper: Float[np.ndarray, " observation"]


class Flags(NamedTuple):
    """What the rows say about censoring, before any value is compared with a limit."""

    side: Int[np.ndarray, " record"]
    limit_in_dv: Bool[np.ndarray, " record"]
    spelled: Bool[np.ndarray, " record"]
    """DV is text, such as <0.5 or BLQ."""
    cleared: dict[int, np.ndarray]
    """For each side, the rows that a flag column declares quantifiable."""


def read_flags(table: Table) -> Flags:
    cens, blq = table.numbers("CENS"), table.numbers("BLQ")
    table.refuse(
        ~np.isin(cens, (-1, 0, 1)) & ~np.isnan(cens),
        lambda i: f"CENS is {cens[i]:g}. Use 0, 1 (below the limit) or -1 (above it).",
    )
    table.refuse(~np.isin(blq, (0, 1)) & ~np.isnan(blq), lambda i: f"BLQ is {blq[i]:g}. Use 0 or 1.")
    side = np.select([(cens == 1) | (blq == 1), cens == -1], [BELOW, ABOVE])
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
    return Flags(side, limit_in_dv, spelled, {BELOW: (cens == 0) | (blq == 0), ABOVE: cens == 0})


def has_value(table: Table, flags: Flags) -> Bool[np.ndarray, " record"]:
    """Rows whose DV says something. Unreadable text counts, so that it is refused and not skipped."""
    present = ~np.isnan(table.numbers("DV", rows=False)) | (flags.side != 0)
    return present | table.unreadable("DV")


def read_measurements(
    table: Table,
    flags: Flags,
    observed: Bool[np.ndarray, " record"],
    *,
    lloq: float | str | None,
    uloq: float | str | None,
) -> tuple[Float[np.ndarray, " observation"], Int[np.ndarray, " observation"], Limits]:
    """DV with each censored value at its limit, the side that it is censored on, and all the limits."""
    dv = table.numbers("DV", rows=observed & ~flags.spelled)
    side = np.where(observed, flags.side, 0)
    limits = {}
    for direction, given in ((BELOW, lloq), (ABOVE, uloq)):
        limit = _limit(table, flags, observed, dv, direction, given)
        side[(side == 0) & ~flags.cleared[direction] & (direction * (dv - limit) > 0)] = direction
        limits[direction] = limit
    lower, upper = limits[BELOW], limits[ABOVE]
    table.refuse(
        observed & (lower >= upper),
        lambda i: f"the lower limit, {lower[i]:g}, is not below the upper limit, {upper[i]:g}. Correct one.",
    )
    dv = np.select([side == BELOW, side == ABOVE], [lower, upper], dv)
    return dv[observed], side[observed].astype(np.int8), Limits(lower[observed], upper[observed])


def _limit(
    table: Table,
    flags: Flags,
    observed: Bool[np.ndarray, " record"],
    dv: Float[np.ndarray, " record"],
    direction: int,
    given: float | str | None,
) -> Float[np.ndarray, " record"]:
    name = _LIMITS[direction]
    if isinstance(given, str):
        table.column(given, f"for {name.lower()}=")
        limit = table.numbers(canonical(given), rows=observed)
    elif given is None:
        limit = table.numbers(name, rows=observed)
    elif pd.isna(given):
        raise StudyError(f"{name.lower()}= is NaN. Give a number or the name of a column.")
    else:
        limit = np.full(len(dv), float(given))

    flagged = observed & (flags.side == direction)
    stated = np.where(flagged & flags.limit_in_dv, dv, np.nan)
    table.refuse(
        flags.spelled & (np.abs(stated - limit) > 1e-6 * np.abs(limit)),
        lambda i: f"DV is {table.frame['DV'].iloc[i]}, and {name} is {limit[i]:g}. Make the two agree.",
    )
    if not np.isnan(limit[observed]).all():
        limit = np.where(np.isnan(limit), stated, limit)
        limit = np.where(np.isnan(limit) & ~flagged, direction * np.inf, limit)
    else:
        # One limit, stated on the censored rows and contradicted by no other, holds for every row.
        distinct = np.unique(stated[~np.isnan(stated)])
        if len(distinct) == 1 and not (observed & ~flagged & (direction * (dv - distinct[0]) > 0)).any():
            limit = np.full(len(dv), distinct[0])
        else:
            limit = stated if flagged.any() else np.full(len(dv), direction * np.inf)
    table.refuse(
        flagged & ~np.isfinite(limit),
        lambda _: (
            f"the value is censored, and no limit is given. Pass {name.lower()}=, add an {name} column, "
            f"or write DV as {_SIGNS[direction]}limit."
        ),
    )
    return limit
