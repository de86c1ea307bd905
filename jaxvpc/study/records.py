"""NONMEM's event-record columns: defaults for those that are absent, and checks on the rest."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc.errors import StudyError
from jaxvpc.study.dose_columns import duration_columns, stated_durations
from jaxvpc.study.row_order import restarts
from jaxvpc.study.table import Table, starts

MAX_ADDL = 1_000_000
MODELLED_RATE, MODELLED_DURATION = -1, -2
"""The values of RATE that leave an infusion's rate, or its duration, to the model."""

_UNSUPPORTED_EVENTS = {
    5: "rxode2's event that replaces an amount",
    6: "rxode2's event that multiplies an amount",
    7: "rxode2's dose that enters no compartment",
    8: "mrgsolve's event that replaces an amount",
}

RepeatedIds = Literal["refuse", "separate", "merge"]


@dataclass(frozen=True)
class Records:
    """A study's validated rows as arrays. The dose columns are zero on rows that are not doses."""

    subject: Int[np.ndarray, " record"]
    """Counts the subjects from 0, in order of appearance."""
    time: Float[np.ndarray, " record"]
    evid: Int[np.ndarray, " record"]
    amount: Float[np.ndarray, " record"]
    compartment: Int[np.ndarray, " record"]
    """0 also for a dose whose CMT is a name, until a model gives that name a number."""
    rate: Float[np.ndarray, " record"]
    duration: Float[np.ndarray, " record"]
    """Of an infusion that is stated by its duration, and so keeps it when its amount changes; otherwise 0."""
    interval: Float[np.ndarray, " record"]
    """The time between repeated doses (II)."""
    additional: Int[np.ndarray, " record"]
    """The number of further doses after this one (ADDL)."""
    steady: Int[np.ndarray, " record"]
    """1 for a steady state that replaces what is there, 2 for one that is added to it, and otherwise 0 (SS)."""
    observed: Bool[np.ndarray, " record"]
    """The rows that make up the observation axis."""
    reset: Bool[np.ndarray, " record"]
    """The system is emptied before this row: by EVID 3 or 4, or by an occasion whose TIME starts again."""

    @cached_property
    def dose(self) -> Bool[np.ndarray, " record"]:
        return np.isin(self.evid, (1, 4))

    @cached_property
    def period(self) -> Int[np.ndarray, " record"]:
        """Numbers the stretches of rows that begin with an empty system: at a new subject, or at a reset."""
        return np.cumsum(starts(self.subject) | self.reset) - 1

    @cached_property
    def segment(self) -> Int[np.ndarray, " record"]:
        """Numbers the stretches that owe nothing to earlier doses: periods, cut again at each SS 1."""
        return np.cumsum(starts(self.period) | (self.steady == 1)) - 1


def drop_commented(table: Table) -> Table:
    """Apply a leading column named C, which by convention marks the rows to ignore."""
    if table.frame.columns[0] != "C" or "C" not in table.parsed or not table.means("C"):
        return table
    marks = table.frame["C"].astype(object).fillna("NA").astype(str).str.upper()
    commented = marks.str.startswith(("C", "#")).to_numpy(bool)
    table.refuse(
        ~commented & (marks != "NA").to_numpy() & np.isnan(table.parsed["C"]),
        lambda i: (
            f"the comment column C holds {marks.iloc[i]!r}. Write C there to skip the row, "
            "leave it empty to keep the row, or rename the column."
        ),
    )
    return table.with_row_note(commented, "Rows marked in column C skipped").take(np.flatnonzero(~commented))


def read_records(table: Table, has_value: Bool[np.ndarray, " record"]) -> tuple[Records, Table]:
    """Validate the rows. ``has_value`` marks those with a measurement, censored or not.

    The table comes back with TIME, EVID and MDV as they were understood, and with notes on what was not used.
    """
    subject, _ = pd.factorize(table.frame["ID"])
    time = table.complete("TIME", "on every row")
    amount, rate, interval = (table.numbers(name, default=0) for name in ("AMT", "RATE", "II"))
    steady = _whole_numbers(table, "SS", 2, "Use 0, 1 (steady state) or 2 (added to what is there).", default=0)
    additional = _whole_numbers(
        table, "ADDL", MAX_ADDL, f"Use a whole number from 0 to {MAX_ADDL:,}, or SS.", default=0
    )
    named = names_a_compartment(table)
    compartment = _whole_numbers(table, "CMT", 10_000, "Number compartments from 1.", default=0, rows=~named)
    stated_evid = _event_codes(table)
    mdv = _whole_numbers(table, "MDV", 1, "Use 0 (observed) or 1 (no observation).")

    table.refuse(amount < 0, lambda i: f"AMT is {amount[i]:g}. A dose cannot be negative.")
    constant_infusion = (steady > 0) & (amount == 0) & (interval == 0) & ((rate > 0) | (rate == MODELLED_RATE))
    evid = np.where(stated_evid >= 0, stated_evid, (amount > 0) | constant_infusion)
    dose = np.isin(evid, (1, 4))
    table.refuse(
        ~dose & (amount > 0),
        lambda i: f"AMT is {amount[i]:g} on a row with EVID {evid[i]}. Give the dose a row with EVID 1.",
    )
    table.refuse(
        dose & ~constant_infusion & np.isnan(table.numbers("AMT")),
        lambda i: f"EVID is {evid[i]}, a dose, and AMT is missing. Give the amount, or 0 for placebo.",
    )
    observed, table = _observed(table, evid, mdv, has_value, evid_inferred=stated_evid < 0)
    table = table.with_row_note(
        ~dose & ((rate != 0) | (additional > 0) | (steady > 0)),
        "RATE, ADDL or SS not used, as there is no dose",
    )
    duration = stated_durations(table, amount, rate, dose)
    if names := duration_columns(table):
        table = table.with_row_note(duration > 0, f"Read {names[0]} as the duration of an infusion")
    records = Records(
        subject=subject,
        time=time,
        evid=evid,
        amount=amount,
        compartment=np.where(dose & ~named, np.maximum(compartment, 1), 0),
        rate=dose * np.divide(amount, duration, out=rate.copy(), where=duration > 0),
        duration=duration,
        interval=dose * interval,
        additional=dose * additional,
        steady=dose * steady,
        observed=observed,
        reset=(evid >= 3) | restarts(table, subject, time, evid),
    )
    if dose.any():
        require_order(table, records)
    _check_doses(table, records, constant_infusion)
    return records, table.assign(TIME=time, EVID=evid, MDV=(~observed).astype(int))


def require_order(table: Table, records: Records) -> None:
    """Observations alone may come in any order, until something needs a subject's course over time."""
    time, previous = records.time, np.roll(records.time, 1)
    table.refuse(
        (time < previous) & ~starts(records.period),
        lambda i: (
            f"TIME goes back from {previous[i]:.12g} to {time[i]:.12g}. "
            "Sort this subject's rows, or mark a washout with EVID 3 or 4. An occasion (OCC) that has a dose and "
            "starts its TIME again needs no mark."
        ),
    )


def names_a_compartment(table: Table) -> Bool[np.ndarray, " record"]:
    """The rows whose CMT is a name, and not a number."""
    if "CMT" not in table.parsed:
        return np.zeros(len(table.frame), bool)
    text = table.text("CMT")
    table.refuse(
        text.str.match(r"-[^\W\d]").to_numpy(bool),
        lambda i: f"CMT is {text[i]!r}, which turns a compartment off. That is not supported; EVID 3 empties them all.",
    )
    return table.unreadable("CMT") & text.str.match(r"[^\W\d]").to_numpy(bool)


def _event_codes(table: Table) -> Int[np.ndarray, " record"]:
    """EVID, or -1 where it is not given."""
    remedy = "Use 0 (observation), 1 (dose), 2 (other), 3 (reset) or 4 (reset and dose)."
    evid = table.numbers("EVID")
    table.refuse(
        np.isin(evid, list(_UNSUPPORTED_EVENTS)),
        lambda i: f"EVID is {evid[i]:g}, {_UNSUPPORTED_EVENTS[int(evid[i])]}, which is not supported. {remedy}",
    )
    return _whole_numbers(table, "EVID", 4, remedy)


def _whole_numbers(
    table: Table,
    name: str,
    highest: int,
    remedy: str,
    *,
    default: int = -1,
    rows: Bool[np.ndarray, " record"] | bool = True,
) -> Int[np.ndarray, " record"]:
    """A column of whole numbers from 0 to ``highest``. Outside ``rows`` it may hold text."""
    values = table.numbers(name, rows=rows)
    empty = np.isnan(values)
    bad = ~empty & ((values < 0) | (values > highest) | (values != np.round(values)))
    table.refuse(bad, lambda i: f"{name} is {values[i]:.15g}. {remedy}")
    return np.where(empty, default, values).astype(int)


def _observed(
    table: Table,
    evid: Int[np.ndarray, " record"],
    mdv: Int[np.ndarray, " record"],
    has_value: Bool[np.ndarray, " record"],
    *,
    evid_inferred: Bool[np.ndarray, " record"],
) -> tuple[Bool[np.ndarray, " record"], Table]:
    """The rows that are observations, and the table with notes on the values that are not.

    If no sample has a value, the table is a design, and every sample counts.
    """
    dv = table.numbers("DV", default=0, rows=False)
    stray = (evid != 0) & (mdv != 1) & (dv != 0)
    table.refuse(
        stray & (evid_inferred | (mdv == 0)),
        lambda i: (
            f"DV is {dv[i]:g} on a row that is a dose or another event. Give the observation a row of its own, "
            "above the dose if it was taken first, or set MDV to 1."
        ),
    )
    table = table.with_row_note(stray, "DV not used, as EVID is not 0")
    observed = (evid == 0) & (mdv != 1)
    if (observed & has_value).any():
        table.refuse(
            observed & ~has_value & (mdv == 0),
            lambda _: "DV is missing, and MDV is 0. Give the value, or set MDV to 1.",
        )
        table = table.with_row_note(observed & ~has_value, "No observation, as DV is empty")
        observed &= has_value
    if not observed.any():
        raise StudyError(
            f"{table.source} has no observation rows. Give each sampling time a row with EVID 0 and MDV 0; "
            "DV may be empty on all of them."
        )
    return observed, table


def _check_doses(table: Table, records: Records, constant_infusion: Bool[np.ndarray, " record"]) -> None:
    """Refuse the combinations of RATE, II, ADDL and SS that describe no dose."""
    rate, interval, additional = records.rate, records.interval, records.additional
    table.refuse(
        (rate < 0) & ~np.isin(rate, (MODELLED_RATE, MODELLED_DURATION)),
        lambda i: f"RATE is {rate[i]:g}. Use 0 (bolus), a positive rate, -1 (modelled rate) or -2 (modelled duration).",
    )
    table.refuse(interval < 0, lambda i: f"II is {interval[i]:g}. A dosing interval cannot be negative.")
    table.refuse(
        (additional > 0) & (interval == 0),
        lambda i: f"ADDL is {additional[i]} and II is missing or 0. Give the dosing interval in II.",
    )
    table.refuse(
        (records.steady > 0) & (interval == 0) & ~constant_infusion,
        lambda i: (
            f"SS is {records.steady[i]} and II is missing or 0. Give the dosing interval in II, "
            "or AMT 0 and a RATE for a constant infusion."
        ),
    )
    table.refuse(
        (rate > 0) & (records.amount == 0) & ~constant_infusion,
        lambda i: (
            f"RATE is {rate[i]:g} and AMT is 0. Give the amount infused, "
            "or SS 1 and II 0 for a constant infusion at steady state."
        ),
    )
