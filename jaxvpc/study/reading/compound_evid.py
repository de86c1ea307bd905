"""rxode2's older event codes, which pack a dose's compartment and kind into EVID.

Their digits are: the compartment's hundreds, the kind, two for the compartment, and two for the steady state.
So 101 is a bolus into compartment 1, and 10201 an infusion into compartment 2.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc.study.records import MODELLED_DURATION, MODELLED_RATE
from jaxvpc.study.table import Table

# The digit for the kind. With the last two sets, the model gives the rate or the duration.
_BOLUS, _BY_RATE, _BY_DURATION = 0, 1, 2
_MODELLED = {9: MODELLED_RATE, 8: MODELLED_DURATION}
_MODELLED_ENDS = (6, 7)
# The last two digits: an ordinary dose, or a steady state with its value of SS.
_PLAIN, _STEADY = 1, {10: 1, 20: 2}
_REMEDY = "Write the dose with EVID 1, and its CMT, RATE and SS."


def with_plain_evid(table: Table) -> Table:
    """The same events with EVID 1, CMT, RATE or TINF, and SS. A row that ends an infusion gets EVID 2."""
    evid = table.numbers("EVID", default=0, rows=False)
    compound = (evid > 100) & (evid < 1e7) & (evid == np.round(evid))
    if not compound.any():
        return table
    code = np.where(compound, evid, 0).astype(int)
    compartment, kind, last = code // 100_000 * 100 + code // 100 % 100, code // 10_000 % 10, code % 100
    infusion = np.isin(kind, (_BY_RATE, _BY_DURATION))
    known = np.isin(kind, (_BOLUS, *_MODELLED, *_MODELLED_ENDS)) & np.isin(last, (_PLAIN, *_STEADY))
    table.refuse(
        compound & ~((known | (infusion & (last == _PLAIN))) & (compartment > 0)),
        lambda i: f"EVID is {code[i]}, which is none of the codes of rxode2 that are read here. {_REMEDY}",
    )
    amount = table.complete("AMT", "for a dose", rows=compound)
    steady = np.select([last == digits for digits in _STEADY], list(_STEADY.values()))
    modelled = np.select([kind == digit for digit in _MODELLED], list(_MODELLED.values()))
    for name, meant in (("CMT", compartment), ("SS", steady), ("RATE", modelled)):
        _require_agreement(table, name, meant, code)

    length = _infusion_lengths(table, infusion, code, amount)
    ends = np.isin(kind, _MODELLED_ENDS) | (infusion & (amount < 0))
    dose = compound & ~ends
    # For each column, the rows that change and their new values. On an infusion's rows, AMT holds the rate.
    changes = {
        "EVID": (compound, np.where(ends, 2, 1)),
        "AMT": (compound, np.where(ends, 0, np.where(infusion, amount * length, amount))),
        "CMT": (dose, compartment),
        "SS": (steady > 0, steady * dose),
        "RATE": ((kind == _BY_RATE) | (modelled != 0), np.where(infusion, amount, modelled) * dose),
        "TINF": (kind == _BY_DURATION, length),
        "ADDL": (ends & ("ADDL" in table.frame), np.zeros(len(code))),
    }
    for name, (rows, values) in changes.items():
        if rows.any():
            before = table.frame[name].astype(object) if name in table.frame else np.nan
            table = table.with_cells(name, pd.Series(np.where(rows, values.astype(object), before), dtype=object))
    return table.with_row_note(compound, "EVID read as one of rxode2's compound codes")


def _require_agreement(
    table: Table, name: str, meant: Int[np.ndarray, " record"], code: Int[np.ndarray, " record"]
) -> None:
    """Refuse a column that is filled beside a compound code, and says otherwise."""
    written = table.numbers(name, default=0, rows=code > 0)
    table.refuse(
        (code > 0) & (written != 0) & (written != meant),
        lambda i: f"EVID is {code[i]}, and {name} is {written[i]:g}, which that code does not say. {_REMEDY}",
    )


def _infusion_lengths(
    table: Table,
    infusion: Bool[np.ndarray, " record"],
    code: Int[np.ndarray, " record"],
    rate: Float[np.ndarray, " record"],
) -> Float[np.ndarray, " record"]:
    """On each row that starts an infusion, the time until the row that takes its rate away again."""
    length = np.zeros(len(code))
    if not infusion.any():
        return length
    rows = pd.DataFrame(
        {
            "subject": pd.factorize(table.frame["ID"])[0],
            "period": np.cumsum(np.isin(table.numbers("EVID"), (3, 4))),
            "code": code,
            "size": np.abs(rate),
            "interval": table.numbers("II", default=0) * (table.numbers("ADDL", default=0) > 0),
            "additional": table.numbers("ADDL", default=0),
        }
    )
    # Among rows that are otherwise alike, the nth that starts an infusion pairs with the nth that ends one.
    rows["number"] = rows.groupby([*rows.columns, rate > 0], dropna=False).cumcount()
    keys = list(rows.columns)
    rows["row"] = np.arange(len(code))
    pairs = rows[infusion & (rate > 0)].merge(rows[infusion & (rate < 0)], on=keys)
    first, last = pairs["row_x"].to_numpy(), pairs["row_y"].to_numpy()
    time = table.complete("TIME", "on every row")
    length[first] = time[last] - time[first]
    paired = np.isin(rows["row"], np.r_[first[length[first] > 0], last[length[first] > 0]])
    table.refuse(
        infusion & (rate != 0) & ~paired,
        lambda i: (
            f"EVID is {code[i]}, so AMT {rate[i]:g} is a rate that is switched {'on' if rate[i] > 0 else 'off'}, and "
            f"no {'later' if rate[i] > 0 else 'earlier'} row of the same kind has AMT {-rate[i]:g}. {_REMEDY}"
        ),
    )
    return length
