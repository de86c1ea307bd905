"""The columns in which rxode2, mrgsolve and Monolix describe a dose, where NONMEM has RATE, CMT and ADDL."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Shaped

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.endpoints import is_sample, label_positions
from jaxvpc.study.table import Table

Routes = Mapping[int, int | str] | Mapping[str, int | str]
"""The compartment, by number or name, that each value of ADM doses."""

_INFUSION_DURATIONS = ("TINF", "INFDUR", "INFUSIONDURATION", "INFUSIONTIME")
_ANY_DURATIONS = ("DUR", "DURATION")
"""rxode2's names, which other data use for the duration of a treatment or a disease."""
_ROUNDING = 0.05
"""How far AMT / RATE may lie from a duration beside it: 5 minutes are written as 0.08 hours."""


def duration_columns(table: Table) -> list[str]:
    """Those that the user has confirmed, or else all that may hold an infusion's duration."""
    names = table.spelled_as(*_INFUSION_DURATIONS, *_ANY_DURATIONS)
    return [name for name in names if table.answers.get(name)] or names


def stated_durations(
    table: Table,
    amount: Float[np.ndarray, " record"],
    rate: Float[np.ndarray, " record"],
    dose: Bool[np.ndarray, " record"],
) -> Float[np.ndarray, " record"]:
    """The duration of each infusion that has no RATE, and otherwise 0.

    RATE governs wherever it is given. So a model can still take a duration from the data, with RATE -2.
    """
    given = dose & (amount > 0) & (rate >= 0)
    names = duration_columns(table)
    if not names:
        return np.zeros(len(amount))
    first, *others = [_durations(table, name, amount, rate, given) for name in names]
    for name, other in zip(names[1:], others, strict=True):
        _refuse_two_durations(table, first != other, names[0], name)
    return np.where(rate == 0, first, 0.0)


def _refuse_two_durations(table: Table, differ: Bool[np.ndarray, " record"], first: str, second: str) -> None:
    table.refuse(
        differ,
        lambda _: (
            f"{first} and {second} differ, and each could be the infusion's duration. "
            f'Set one aside, as in columns={{"{second}": None}}.'
        ),
    )


def _durations(
    table: Table,
    name: str,
    amount: Float[np.ndarray, " record"],
    rate: Float[np.ndarray, " record"],
    given: Bool[np.ndarray, " record"],
) -> Float[np.ndarray, " record"]:
    """One column's durations on the ``given`` rows, checked against AMT and RATE, and 0 elsewhere."""
    otherwise = f'If {name} is no infusion\'s duration, pass columns={{"{name}": None}}.'
    table.refuse(
        given & table.unreadable(name),
        lambda i: f"{name} is {table.frame[name].iloc[i]!r}. Write a plain number, in TIME's unit. {otherwise}",
    )
    written = table.numbers(name, default=0, rows=given)
    duration = np.where(given, written, 0.0)
    table.refuse(
        duration < 0,
        lambda i: f"{name} is {duration[i]:g}. For a modelled rate or duration, set RATE to -1 or -2. {otherwise}",
    )
    table.refuse(
        (duration > 0) & (rate > 0) & (np.abs(duration * rate - amount) > _ROUNDING * amount),
        lambda i: f"{name} is {duration[i]:g}, and AMT / RATE is {amount[i] / rate[i]:g}. Correct one. {otherwise}",
    )
    if name in _ANY_DURATIONS and not table.answers.get(name) and (written[is_sample(table)] > 0).any():
        table.refuse(
            (duration > 0) & (rate == 0),
            lambda i: (
                f"{name} is {duration[i]:g}, and is filled on the observations too, as a covariate would be. "
                f'If it is the infusion\'s duration, pass columns={{"{name}": "{name}"}}. {otherwise}'
            ),
        )
    return duration


def with_compartments(table: Table, routes: Routes | None) -> Table:
    """The table with each dose's compartment in CMT."""
    amount, rate = (table.numbers(name, default=0, rows=False) for name in ("AMT", "RATE"))
    dose = ~is_sample(table) & ((amount != 0) | (rate != 0))
    if "CMT" in table.parsed:
        # rxode2 writes these where no compartment was chosen.
        unchosen = table.text("CMT").isin(["(default)", "(obs)", "0", "NA"]).to_numpy()
        table = _with_cmt(table, unchosen, np.full(len(dose), np.nan))
    names = table.spelled_as("ADM", "ADMID", "ADMINISTRATIONID")
    if routes is not None:
        if not names:
            raise StudyError(f'routes= needs a column ADM, and {table.source} has none. Pass columns={{"ADM": ...}}.')
        table = _routed(table, names[0], routes, dose)
    elif names and dose.any():
        _require_one_route(table, names[0], dose)
    if "CMT" not in table.frame:
        for name in table.spelled_as("STATE", "VAR"):
            _refuse_possible_compartment(table, name, dose)
    return table.as_covariates(*names)


def _refuse_possible_compartment(table: Table, name: str, dose: Bool[np.ndarray, " record"]) -> None:
    """A covariate would be filled on the samples too. A column that is filled on doses alone may be their CMT."""
    filled = table.frame[name].notna().to_numpy()
    if not filled[is_sample(table)].any():
        table.refuse(
            filled & dose,
            lambda i: (
                f"{name} is {table.text(name)[i]}, which rxode2 would take for the dose's compartment. "
                f'Pass columns={{"CMT": "{name}"}} if it is, or columns={{"{name}": None}} if it is not.'
            ),
        )


def _routed(table: Table, name: str, routes: Routes, dose: Bool[np.ndarray, " record"]) -> Table:
    """With each dose's CMT set to the compartment that ``routes`` gives for its value in the column ``name``."""
    place = label_positions(table.frame[name], tuple(routes))
    table.refuse(
        dose & (place < 0), lambda i: f"{name} is {table.frame[name].iloc[i]}, and routes= has {listing(routes)}."
    )
    return _with_cmt(table, dose, np.array([*routes.values(), np.nan], object)[place])


def _require_one_route(table: Table, name: str, dose: Bool[np.ndarray, " record"]) -> None:
    """ADM is a label that a Monolix model ties to a compartment, and need not be that compartment's number."""
    route = table.text(name).replace("", "1")
    compartment = table.text("CMT").replace("0", "") if "CMT" in table.frame else route.str[:0]
    # Doses by several routes that have one CMT, or none, between them.
    shared = route[dose].groupby(compartment[dose]).transform("nunique").reindex(route.index, fill_value=1) > 1
    table.refuse(
        dose & ((route != "1") & (shared | (compartment == ""))).to_numpy(bool),
        lambda i: (
            f"{name} is {route[i]}, and the data do not say which compartment that route enters. "
            'Give each its own, as in routes={1: "depot", 2: "central"}, '
            f'or pass columns={{"{name}": None}} if {name} does not choose one.'
        ),
    )


def _with_cmt(table: Table, rows: Bool[np.ndarray, " record"], compartments: Shaped[np.ndarray, " record"]) -> Table:
    if not rows.any():
        return table
    before = table.frame["CMT"].astype(object) if "CMT" in table.frame else np.nan
    return table.with_cells("CMT", pd.Series(np.where(rows, compartments, before), dtype=object))


def refuse_unread_dosing(table: Table) -> None:
    """Refuse the columns that would change a dose in their own tool, and have no counterpart here."""
    dose = table.numbers("AMT", default=0, rows=False) != 0
    # mrgsolve turns these into ADDL when it builds an event, so beside an ADDL they say nothing new.
    if "ADDL" not in table.frame:
        for name in table.spelled_as("TOTAL", "UNTIL"):
            _refuse_repetition(table, name, dose)
    if table.means("METHOD"):
        method = table.text("METHOD")
        table.refuse(
            dose & method.str.lower().isin(["rep", "replace", "mult", "multiply"]).to_numpy(),
            lambda i: f"METHOD is {method[i]!r}, and a dose can only add to a compartment. Write it as an addition.",
        )


def _refuse_repetition(table: Table, name: str, dose: Bool[np.ndarray, " record"]) -> None:
    repeated = (table.numbers("II", rows=False) > 0) & (table.numbers(name, rows=False) > 1)
    table.refuse(
        dose & repeated,
        lambda _: (
            f"{name} with II repeats the dose in mrgsolve. Give the number of further doses in ADDL, "
            f'or pass columns={{"{name}": None}} if {name} means something else.'
        ),
    )
