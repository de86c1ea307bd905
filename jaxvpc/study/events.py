"""The records with their ADDL doses written out, in the order in which they happen."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc.study.records import Records
from jaxvpc.study.table import Table, starts

MAX_DOSES = 20_000_000
TIME_TOLERANCE = 1e-13
"""Times this close, relative to their size, are one time: 3 × 0.1 is 0.3."""


class Events(NamedTuple):
    """One entry for each row and for each dose that its ADDL implies, in each subject's order of time."""

    record: Int[np.ndarray, " event"]
    """The row that the event comes from."""
    time: Float[np.ndarray, " event"]
    implied: Bool[np.ndarray, " event"]
    """An ADDL dose, not the row itself."""


def repeat_index(
    counts: Int[np.ndarray, " item"],
) -> tuple[Int[np.ndarray, " copy"], Int[np.ndarray, " copy"]]:
    """For ``counts[i]`` copies of each item ``i``: each copy's item, and its number from 1."""
    item = np.repeat(np.arange(len(counts)), counts)
    return item, np.arange(len(item)) - (np.cumsum(counts) - counts)[item] + 1


def next_marked(marked: Bool[np.ndarray, " event"]) -> Int[np.ndarray, " event"]:
    """The first marked position at or after each one; the last position where there is none."""
    position = np.where(marked, np.arange(len(marked)), len(marked) - 1)
    return np.minimum.accumulate(position[::-1])[::-1]


def expand_doses(records: Records, table: Table) -> Events:
    """Write out the ADDL doses that are given before their segment ends. They precede rows at their time."""
    time, segment = records.time, records.segment
    if not records.dose.any():
        return Events(np.arange(len(time)), time, np.zeros(len(time), bool))
    # A row's doses run to its segment's last row. If an SS 1 dose ends the segment, they run to just before that dose.
    last = np.flatnonzero(np.roll(starts(segment), -1))[segment]
    following = np.minimum(last + 1, len(time) - 1)
    continues = records.period[following] == records.period
    slack = TIME_TOLERANCE * np.maximum(np.abs(time), np.abs(time[last]))
    horizon = np.maximum(time[last] + slack, np.where(continues, time[following] - slack, -np.inf))
    room = (horizon - time) / np.where(records.additional > 0, records.interval, np.inf)
    counts = np.minimum(records.additional, np.floor(room)).astype(int)
    table.refuse(
        (np.cumsum(counts) > MAX_DOSES) & (counts > 0),
        lambda i: (
            f"ADDL is {records.additional[i]}, which takes the study past {MAX_DOSES:,} doses. "
            "Use SS for long regular dosing, or split the study."
        ),
    )
    source, number = repeat_index(counts)
    record = np.r_[source, np.arange(len(time))]
    implied = np.arange(len(record)) < len(source)
    when = np.r_[time[source] + number * records.interval[source], time]
    # An implied dose is sorted as a little earlier, so that rounding cannot put it after a row at its time.
    order = np.lexsort((when - 2 * implied * slack[record], segment[record]))
    record, when, implied = record[order], when[order], implied[order]
    # It then takes that row's time exactly.
    upcoming = when[next_marked(~implied)]
    return Events(record, np.where(np.abs(upcoming - when) <= 2 * slack[record], upcoming, when), implied)


def dose_history(records: Records, events: Events) -> tuple[Float[np.ndarray, " record"], Int[np.ndarray, " record"]]:
    """Each row's time after dose and dose number, both counted afresh after a reset.

    Before the first dose the number is 0 and the time is negative; with no dose at all the time is NaN.
    """
    dose, period = records.dose[events.record], records.period[events.record]
    dose_times = pd.Series(np.where(dose, events.time, np.nan)).groupby(period)
    reference = dose_times.ffill().fillna(dose_times.bfill()).to_numpy()
    number = pd.Series(dose).groupby(period).cumsum().to_numpy()
    # Without rounding, 24.1 - 24 and 0.1 - 0 would differ, and could fall on both sides of a bin edge.
    digits = int(-np.log10(TIME_TOLERANCE * max(np.abs(events.time).max(), 1e-200)))
    return np.round(events.time - reference, digits)[~events.implied], number[~events.implied]
