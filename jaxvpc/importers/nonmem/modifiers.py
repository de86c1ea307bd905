"""Refuse an Fn, Rn or Dn that NONMEM would read, with another value, on a later record than the dose's own."""

import itertools
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxvpc.importers.nonmem.formulas import DosingFormulas
from jaxvpc.importers.nonmem.graph import Graph, Node, leaf_names
from jaxvpc.importers.nonmem.rows import USUAL_TRIAL, DataRows
from jaxvpc.study.records import MODELLED_DURATION, MODELLED_RATE
from jaxvpc.study.study import Study

PREFIXES = {"bioavailability": "F", "lag": "ALAG", "rate": "R", "duration": "D"}
"""NONMEM's name for each argument of ``Dosing``, to which it adds the compartment's number."""
ASKED_BY = {"rate": MODELLED_RATE, "duration": MODELLED_DURATION}
"""The value of RATE with which a dose asks for each of these."""
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")
"""A dose that enters at a record's time could take that record or the next."""
_LAG_TRIALS = (-3.0, 0.0, 3.0)
"""These give effects of 0 and of about ±0.5."""
_RARE = 5.0
"""Effects beyond this many SDs are too rare to move a check."""


def refuse_changing_modifiers(study: Study, dosing: DosingFormulas, rows: DataRows) -> None:
    """Refuse a lagged or ADDL dose whose modifiers differ on the next record after it enters.

    NONMEM reads them on that record, and jaxvpc on the dose's own.
    """
    records, events = study.design.records, study.design.events
    # One increasing clock for all subjects and resets.
    span = 2 * (np.ptp(events.time) + 1)
    clock = records.time + span * records.period
    for number, fields in dosing.items():
        own = records.compartment[events.record] == number
        # For each dose, those of ADDL included: the index of its record, its time, and whether ADDL implies it.
        dose, time, implied = events.record[own], events.time[own], events.implied[own]
        lags = [0 * clock]
        if "lag" in fields:
            trials = [rows.evaluate([fields["lag"]], trial)[0] for trial in _LAG_TRIALS]
            lags = [np.clip(np.nan_to_num(lag), 0, span / 2) for lag in trials]
        for field, formula in fields.items():
            if field == "lag":
                continue
            (values,) = rows.evaluate([formula], USUAL_TRIAL)
            used = records.rate[dose] == ASKED_BY[field] if field in ASKED_BY else True
            differs = np.zeros(len(clock), bool)
            for lag, side in itertools.product(lags, _SIDES):
                after = np.searchsorted(clock, time + lag[dose] + span * records.period[dose], side)
                after = np.clip(after, dose + 1, len(clock)) % len(clock)  # 0 if no record follows.
                has_next = (after > dose) & (records.period[after] == records.period[dose])
                enters_later = implied | (lag[dose] > 0)
                differs[dose[has_next & enters_later & used & ~_equal(values[after], values[dose])]] = True
            name = f"{PREFIXES[field]}{number}"
            rows.refuse(
                differs,
                f"{name} differs between this dose's record and the next one after a lagged or ADDL dose of it "
                f"enters. NONMEM then uses the later {name}, which is not supported. Make the two agree.",
            )


def refuse_changing_rates(
    study: Study, dosing: DosingFormulas, graph: Graph, rows: DataRows, eta_sd: dict[str, float]
) -> None:
    """Refuse an infusion whose modelled rate changes on a record that it may run into.

    NONMEM reads Rn again on each record while the infusion runs, and jaxvpc on the dose's alone.
    """
    records, events = study.design.records, study.design.events
    for number, fields in dosing.items():
        if "rate" not in fields:
            continue
        rate, unset = rows.evaluate([fields["rate"], graph.unset(fields["rate"])], USUAL_TRIAL)
        # Where no statement sets it, it keeps its value.
        rate = pd.Series(rate).mask(unset).ffill().to_numpy()
        changes = np.flatnonzero(~_equal(rate[1:], rate[:-1]) & (np.diff(records.period) == 0)) + 1
        if not changes.size:
            continue
        own = ((records.compartment == number) & (records.rate == MODELLED_RATE))[events.record]
        dose, time = events.record[own], events.time[own]
        # The first record after each dose's at which the rate changes; or the last such record, if none is later.
        change = changes[np.minimum(np.searchsorted(changes, dose, "right"), len(changes) - 1)]
        # A record's rate holds from the record before it on.
        runs_into = time + _longest(fields, graph, rows, records.amount, eta_sd)[dose] > records.time[change - 1]
        differs = np.zeros(len(rate), bool)
        differs[dose[runs_into & (change > dose) & (records.period[change] == records.period[dose])]] = True
        rows.refuse(
            differs,
            f"R{number} has another value on a later record that this infusion may run into. NONMEM then changes its "
            f"rate, which is not supported. Keep what R{number} depends on the same until the infusion has ended.",
        )


def _equal(first: Float[np.ndarray, " n"], second: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    return np.isclose(first, second, rtol=1e-12, atol=0, equal_nan=True)


def _longest(
    fields: dict[str, Node],
    graph: Graph,
    rows: DataRows,
    amount: Float[np.ndarray, " record"],
    eta_sd: dict[str, float],
) -> Float[np.ndarray, " record"]:
    """The time from each record to the end of its infusion, under the effects that prolong it most."""
    roots = [fields["rate"], fields.get("bioavailability", graph.one), fields.get("lag", graph.zero)]
    typical = dict.fromkeys(leaf_names(roots, "eta"), 0.0)

    def lasts(eta: dict[str, float]) -> Float[np.ndarray, " record"]:
        rate, share, lag = rows.evaluate(roots, eta=eta)
        with np.errstate(all="ignore"):
            return np.where(amount > 0, lag + np.where(rate > 0, amount * share / rate, np.inf), -np.inf)

    trials = [typical | {name: sign * _RARE * eta_sd[name]} for name in typical for sign in (-1, 1)]
    return np.fmax.reduce([lasts(eta) for eta in (typical, *trials)])
