"""Fn, Rn and Dn that NONMEM would read on a later record than the dose's own."""

import itertools
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.importers.nonmem.graph import Graph, Node, leaves
from jaxvpc.importers.nonmem.rows import Rows
from jaxvpc.study.records import MODELLED_DURATION, MODELLED_RATE
from jaxvpc.study.study import Study

NAMES = {"bioavailability": "F", "lag": "ALAG", "rate": "R", "duration": "D"}
ASKED_BY = {"rate": MODELLED_RATE, "duration": MODELLED_DURATION}
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")
"""A dose that enters at a record's time could take that record or the next."""
_RARE = 5.0
"""Effects beyond this many SDs are too rare to move a check."""


def refuse_changing_modifiers(study: Study, dosing: dict[int, dict[str, Node]], rows: Rows) -> None:
    """For a lagged or an ADDL dose, NONMEM reads them on the next record and jaxvpc on the dose's own."""
    records, events = study.design.records, study.design.events
    # One increasing clock for all subjects and resets.
    span = 2 * (np.ptp(events.time) + 1)
    clock = records.time + span * records.period
    for number, fields in dosing.items():
        own = records.compartment[events.record] == number
        dose, time, implied = events.record[own], events.time[own], events.implied[own]
        lags = [0 * clock]
        if "lag" in fields:
            lags = [np.clip(np.nan_to_num(rows([fields["lag"]], trial)[0]), 0, span / 2) for trial in (-3.0, 0.0, 3.0)]
        for field in (field for field in fields if field != "lag"):
            values, differs = rows([fields[field]], 0.7)[0], np.zeros(len(clock), bool)
            used = records.rate[dose] == ASKED_BY[field] if field in ASKED_BY else True
            for lag, side in itertools.product(lags, _SIDES):
                after = np.searchsorted(clock, time + lag[dose] + span * records.period[dose], side)
                after = np.clip(after, dose + 1, len(clock)) % len(clock)
                between = (implied | (lag[dose] > 0)) & (after > dose) & (records.period[after] == records.period[dose])
                differs[dose[between & used & ~np.isclose(values[after], values[dose], 1e-12, 0, True)]] = True
            rows.table.refuse(
                differs,
                lambda _, name=f"{NAMES[field]}{number}": (  # type: ignore[misc]
                    f"{name} differs between this dose's record and the next one after a lagged or ADDL dose of it "
                    f"enters. NONMEM then uses the later {name}, which is not supported. Make the two agree."
                ),
            )


def refuse_changing_rates(
    study: Study, dosing: dict[int, dict[str, Node]], graph: Graph, rows: Rows, eta_sd: dict[str, float]
) -> None:
    """NONMEM reads a modelled rate again on each record while the infusion runs, and jaxvpc on the dose's alone."""
    records, events = study.design.records, study.design.events
    for number, fields in dosing.items():
        if "rate" not in fields:
            continue
        rate, unset = rows([fields["rate"], graph.unset(fields["rate"])], 0.7)
        # Where no statement sets it, it keeps its value.
        rate = pd.Series(rate).mask(unset).ffill().to_numpy()
        changes = np.flatnonzero(~np.isclose(rate[1:], rate[:-1], 1e-12, 0, True) & (np.diff(records.period) == 0)) + 1
        if not changes.size:
            continue
        own = ((records.compartment == number) & (records.rate == MODELLED_RATE))[events.record]
        dose, time = events.record[own], events.time[own]
        change = changes[np.minimum(np.searchsorted(changes, dose, "right"), len(changes) - 1)]
        # A record's rate holds from the record before it on.
        runs_into = time + _longest(fields, graph, rows, records.amount, eta_sd)[dose] > records.time[change - 1]
        differs = np.zeros(len(rate), bool)
        differs[dose[runs_into & (change > dose) & (records.period[change] == records.period[dose])]] = True
        rows.table.refuse(
            differs,
            lambda _, name=f"R{number}": (  # type: ignore[misc]
                f"{name} has another value on a later record that this infusion may run into. NONMEM then changes its "
                f"rate, which is not supported. Keep what {name} depends on the same until the infusion has ended."
            ),
        )


def _longest(
    fields: dict[str, Node], graph: Graph, rows: Rows, amount: Float[np.ndarray, " record"], eta_sd: dict[str, float]
) -> Float[np.ndarray, " record"]:
    """The time from each record to the end of its infusion, under the effects that prolong it most."""
    roots = [fields["rate"], fields.get("bioavailability", graph.one), fields.get("lag", graph.zero)]
    typical = dict.fromkeys(leaves(roots, "eta"), 0.0)

    def lasts(eta: dict[str, float]) -> Float[np.ndarray, " record"]:
        rate, share, lag = rows(roots, eta=eta)
        with np.errstate(all="ignore"):
            return np.where(amount > 0, lag + np.where(rate > 0, amount * share / rate, np.inf), -np.inf)

    trials = [typical | {name: sign * _RARE * eta_sd[name]} for name in typical for sign in (-1, 1)]
    return np.fmax.reduce([lasts(eta) for eta in (typical, *trials)])
