"""Clock times and dates, as hours since each subject's first record."""

from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.errors import StudyError
from jaxvpc.study.table import Table, starts

DateOrder = Literal["dmy", "mdy", "ymd"]
_ORDERED_DATES = {"DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
"""In NONMEM and Monolix, the name of the column tells the order."""
# A date's fields are a, b and c as written, since which of them is the day is decided later.
_DATE = r"(?P<a>\d{1,5})(?:[-/. ](?P<b>\d{1,2}|[A-Z]{3})(?:[-/. ](?P<c>\d{1,4}))?)?"
_CLOCK = r"(?P<hour>\d{1,5}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))? ?(?P<half>[AP]M)?"
_ZONE = r" ?(?:Z|UTC|(?P<zone_hour>[+-]\d\d):?(?P<zone_minute>\d\d))?"
_MONTH_NAMES = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_MONTHS = {name: str(number) for number, name in enumerate(_MONTH_NAMES, 1)}


def with_elapsed_time(table: Table, order: DateOrder | None) -> Table:
    """The table, with TIME converted if it holds clock times or dates."""
    date = next((name for name in ("DATE", *_ORDERED_DATES, "DAY") if table.means(name)), None)
    clocked = "TIME" in table.parsed and _upper_text(table, "TIME").str.match(r"\d+:\d|\d+[-/.]\w+[-/.]\d").any()
    if not clocked and not _holds_hours_of_the_day(table, date):
        return table
    hours = elapsed_hours(table, date, order or _ORDERED_DATES.get(date or ""), mixed=not clocked)
    # TIME has now taken in the date, and must not do so again when the study's records are read.
    table = table.as_covariates(date) if date else table
    table = table.assign(TIME=hours, CLOCK=table.frame["TIME"].to_numpy())
    return table.with_row_note(
        np.arange(len(hours)) == 0, "TIME is in hours since each subject's first record, and CLOCK is as written, from"
    )


def _holds_hours_of_the_day(table: Table, date: str | None) -> bool:
    """NONMEM and Monolix add a plain TIME to the date. In most tables, though, it is the elapsed time already."""
    if date is None or date == "DAY":
        return False
    time = table.numbers("TIME", rows=False)
    if not ((time > 0) & (time < 24)).all():
        return False
    if not table.answers.get(date):
        table.refuse(
            starts(table.text(date).to_numpy()) & ~starts(table.frame["ID"].to_numpy()),
            lambda i: (
                f"{date} changes, and TIME, {time[i]:g}, could be the hour of that day. Pass "
                f'columns={{"{date}": "{date}"}} if it is, or columns={{"{date}": None}} if it is the elapsed time.'
            ),
        )
    return bool(table.answers.get(date))


def _upper_text(table: Table, name: str) -> pd.Series:
    return table.frame[name].astype(object).fillna("").astype(str).str.strip().str.upper().reset_index(drop=True)


def elapsed_hours(
    table: Table, date: str | None, order: str | None, *, mixed: bool = False
) -> Float[np.ndarray, " record"]:
    """Hours since each subject's first record, from TIME and the column ``date``, whose fields are in ``order``.

    With ``mixed``, a plain number among clock times is hours, as in NONMEM. Otherwise it is refused: 1.30 may be 1:30.
    """
    text = _upper_text(table, "TIME")
    parts = text.str.extract(rf"^(?:(?=\d+[-/.]\w+[-/.]){_DATE}[T ]*)?(?:{_CLOCK}{_ZONE})?$")
    dated, clocked = parts["a"].notna().to_numpy(), parts["hour"].notna().to_numpy()
    plain = pd.to_numeric(text, errors="coerce").to_numpy(float) if mixed else np.full(len(text), np.nan)
    table.refuse(
        (dated != dated[0]) | (~dated & ~clocked & np.isnan(plain)),
        lambda i: f"TIME is {text[i]!r}, among clock times. Write all as 08:30, or all as 2024-01-31 08:30.",
    )
    hour, minute, second, zone_hour, zone_minute = (
        parts[name].astype(float).fillna(0) for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    hour = hour.mask(parts["half"].notna(), hour % 12 + 12 * (parts["half"] == "PM"))
    offset = zone_hour + zone_minute / 60 * np.where(
        parts["zone_hour"].fillna("").astype(str).str.startswith("-"), -1, 1
    )
    hours = np.where(dated | clocked, hour + minute / 60 + second / 3600 - offset, plain)
    first = starts(table.frame["ID"].to_numpy())
    days = np.zeros(len(hours))
    if dated[0]:
        days = _days(table, text, parts, order)
    elif date is not None:
        written = _upper_text(table, date).str.replace(r"[ T]00:00(:00)?$", "", regex=True)
        days = _days(table, written, written.str.extract(f"^{_DATE}$"), order)
    else:
        table.refuse(
            (hours < np.roll(hours, 1)) & ~first & (table.numbers("EVID", default=0, rows=False) < 3),
            lambda i: f"TIME goes back to {text[i]}, which could be another day. Add a DATE column.",
        )
    origin = np.flatnonzero(first)[np.cumsum(first) - 1]
    return np.round(24 * (days - days[origin]) + hours - hours[origin], 10)


def _days(table: Table, text: pd.Series, parts: pd.DataFrame, order: str | None) -> Float[np.ndarray, " record"]:
    """Each date as a number of days. Several orders may fit, if all give the same spans within every subject."""
    fields = parts[["a", "b", "c"]].replace(_MONTHS).apply(pd.to_numeric, errors="coerce").astype(float)
    if parts["b"].isna().all():
        readings = {"days": fields["a"].to_numpy()}
    else:
        orders = [order] if order else _possible_orders(fields, months_named=bool(parts["b"].isin(_MONTHS).any()))
        readings = {one: _day_numbers(fields, one) for one in orders}
    whole = {one: days for one, days in readings.items() if not np.isnan(days).any()}
    if not whole:
        best = min(readings.values(), key=lambda days: np.isnan(days).sum())
        table.refuse(
            np.isnan(best), lambda i: f"the date {text[i]!r} cannot be read as the others are. Write it as 2024-01-31."
        )
    found = list(whole.values())
    same = ~starts(table.frame["ID"].to_numpy())[1:]
    if any((np.diff(days - found[0])[same] != 0).any() for days in found):
        choices = " or ".join(f'"{one}"' for one in whole)
        raise StudyError(
            f"{table.place(0)}: in dates such as {text[0]!r} the day and the month could be either way round. "
            f"Pass dates={choices}."
        )
    return found[0]


def _possible_orders(fields: pd.DataFrame, *, months_named: bool) -> list[str]:
    """The orders that the dates leave open. A field above 31 is the year, and a month's name stands in the middle."""
    if (fields["a"] > 31).any():
        return ["ymd"]
    year_last = ["dmy"] if months_named else ["dmy", "mdy"]
    return year_last if (fields["c"] > 31).any() else [*year_last, "ymd"]


def _day_numbers(fields: pd.DataFrame, order: str) -> Float[np.ndarray, " record"]:
    """Days since 1970, or NaN where the fields are no date in this order. Dates without a year are in a common year."""
    if fields["c"].isna().all():
        fields, order = fields.assign(c=2001.0), order.replace("y", "") + "y"
    year, month, day = (fields.iloc[:, order.index(letter)] for letter in "ymd")
    year = year.where(year > 99, year + np.where(year > 50, 1900, 2000))
    valid = (year < 10_000) & (month <= 12) & (day <= 31)
    dates = pd.to_datetime(
        (year * 10_000 + month * 100 + day).where(valid).astype("Int64").astype(str), format="%Y%m%d", errors="coerce"
    )
    return (dates - pd.Timestamp(0)).dt.days.to_numpy(float)
