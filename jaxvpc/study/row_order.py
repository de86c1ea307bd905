"""The two layouts in which a subject's TIME goes back without a reset: by occasion, and by endpoint."""

from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc.study.endpoints import endpoint_numbers
from jaxvpc.study.table import Table, starts

Ties = Literal["sample-first", "dose-first"]


def _occasions(table: Table, subject: Int[np.ndarray, " record"]) -> Int[np.ndarray, " record"]:
    """Numbers each subject's occasions in the order in which they appear. Without a full OCC, a subject has one."""
    if not table.means("OCC"):
        return subject
    label = pd.factorize(table.frame["OCC"])[0]
    label = np.where(np.isin(subject, subject[label < 0]), 0, label)
    return pd.factorize(subject * (label.max() + 1) + label)[0]


def restarts(
    table: Table,
    subject: Int[np.ndarray, " record"],
    time: Float[np.ndarray, " record"],
    evid: Int[np.ndarray, " record"],
) -> Bool[np.ndarray, " record"]:
    """The first rows of the occasions whose TIME starts again. As in Monolix, each follows a washout.

    An occasion that merely overlaps the end of the one before is more likely out of order, and is no restart.
    """
    occasion = _occasions(table, subject)
    # The candidates: a later occasion whose TIME does not advance, with no EVID that resets it anyway.
    begins = starts(occasion) & ~starts(subject) & (evid < 3) & (time <= np.roll(time, 1))
    if not begins.any():
        return begins
    begins &= ~pd.Series(occasion).duplicated().to_numpy()
    dose = np.isin(evid, (1, 4))
    first_dose = pd.Series(np.where(dose, time, np.nan)).groupby(occasion).transform("min").to_numpy()
    previous, previous_dose = np.roll(time, 1), np.roll(first_dose, 1)
    table.refuse(
        begins & (time == previous) & (time == first_dose) & (time == previous_dose),
        lambda i: (
            f"OCC changes between two doses at TIME {time[i]:.12g}. Set EVID to 4 if a washout lies between them, "
            'or pass columns={"OCC": None} if both are given together.'
        ),
    )
    # An occasion without a dose, such as a run-in, starts with its first row.
    start = np.where(np.isnan(first_dose), pd.Series(time).groupby(occasion).transform("min"), first_dose)
    undosed = ~np.isin(subject, subject[dose])
    restarted = begins & (time < previous) & (undosed | ((time <= np.roll(start, 1)) & ~np.isnan(first_dose)))
    # An occasion whose rows lie on both sides of a restart has strayed. That is harmless only without doses.
    washouts = pd.Series(np.cumsum(restarted))
    strayed = (washouts != washouts.groupby(occasion).transform("first")).to_numpy()
    table.refuse(
        strayed & ~undosed,
        lambda i: f"OCC {table.text('OCC')[i]} returns after another has started TIME again. Keep its rows together.",
    )
    return restarted & ~np.isin(subject, subject[strayed])


def in_time_order(table: Table, ties: Ties | None) -> Table:
    """Merge by TIME the rows of each subject that lists one endpoint after another. Other disorder is left as it is."""
    time, subject = table.numbers("TIME", rows=False), pd.factorize(table.frame["ID"])[0]
    disordered = np.isin(subject, subject[(time < np.roll(time, 1)) & ~starts(subject)])
    if not disordered.any() or np.isnan(time).any():
        return table
    endpoint = endpoint_numbers(table)
    dose = (endpoint < 0) & (table.numbers("AMT", rows=False) > 0)
    # Without doses any order serves, and arrays from other tools follow the file's.
    if not dose.any() or len(np.unique(endpoint[endpoint >= 0])) < 2:
        return table

    # Within an occasion, TIME may go back only where an endpoint begins, and a reset must come first.
    occasion = _occasions(table, subject)
    rows = pd.DataFrame({"occasion": occasion, "endpoint": endpoint, "time": time})
    back = (rows.groupby("occasion")["time"].diff() < 0).to_numpy()
    reset = np.isin(table.numbers("EVID", rows=False), (3, 4)) & rows.duplicated("occasion").to_numpy()
    falls = (rows.groupby(["occasion", "endpoint"])["time"].diff() < 0).to_numpy()
    out_of_order = falls | reset | (back & rows.duplicated(["occasion", "endpoint"]).to_numpy())
    returns = starts(occasion) & rows.duplicated("occasion").to_numpy() & disordered
    sortable = np.isin(subject, subject[back | returns]) & ~np.isin(subject, subject[out_of_order])

    position = _tie_breakers(table, rows.assign(subject=subject), dose, sortable, ties)
    # Time and occasion are 0 for a subject that is not sortable, whose rows so keep their order.
    order = np.lexsort((position, time * sortable, occasion * sortable, subject))
    return table.with_row_note(sortable & (back | returns), "Endpoints merged by TIME, from").take(order)


def _tie_breakers(
    table: Table,
    rows: pd.DataFrame,
    dose: Bool[np.ndarray, " record"],
    sortable: Bool[np.ndarray, " record"],
    ties: Ties | None,
) -> Float[np.ndarray, " record"]:
    """What orders the rows of one time: their place in the file, unless ``ties`` moves a sample past a dose."""
    subject, occasion, endpoint, time = (rows[name].to_numpy() for name in ("subject", "occasion", "endpoint", "time"))
    # The file's order settles a tie between neighbours. It says nothing of rows in different lists.
    rows["list"] = np.cumsum(starts(occasion) | (time < np.roll(time, 1)))
    doses = rows[dose].drop_duplicates(["occasion", "time"]).drop(columns="endpoint")
    # Only an occasion that restarts TIME, or has a reset, begins with no drug aboard.
    first = ~doses.duplicated("occasion").to_numpy()
    own, when = subject[doses.index], doses["time"].to_numpy()
    starts_empty = starts(own) | (when <= np.roll(when, 1)) | (table.numbers("EVID", rows=False)[doses.index] == 4)
    steady = table.numbers("SS", rows=False)[doses.index] > 0
    doses = doses.assign(row=doses.index, later=~(first & starts_empty) | steady)
    tied = rows.merge(doses, "left", ["occasion", "time"], suffixes=("", "_dose"))
    doubtful = sortable & (endpoint >= 0) & (tied["list_dose"].notna() & (tied["list"] != tied["list_dose"])).to_numpy()
    if ties is None:
        table.refuse(
            doubtful & tied["later"].eq(True).to_numpy(),
            lambda i: (
                f"the rows are sorted by endpoint, so they do not show whether this sample at TIME {time[i]:.12g} was "
                'taken before the dose at that time. Pass ties="sample-first" or ties="dose-first".'
            ),
        )
    position = np.arange(len(time), dtype=float)
    if ties == "sample-first":
        position[doubtful] = tied["row"].to_numpy()[doubtful] - 0.5  # Just before the dose's row.
    elif ties == "dose-first":
        position[doubtful] = len(time)  # After every row.
    return position
