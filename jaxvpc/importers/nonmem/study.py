"""From a run's records to a ``Study``."""

import numpy as np
import pandas as pd

from jaxvpc.importers.nonmem.advans import Compartments
from jaxvpc.importers.nonmem.endpoints import MISREAD
from jaxvpc.importers.nonmem.observation import LowerLimit
from jaxvpc.importers.nonmem.rows import Rows
from jaxvpc.study.reading.read import study_from
from jaxvpc.study.study import Study
from jaxvpc.study.table import STANDARD, build_table

_REWRITTEN = ("ID", "CMT", "MDV", "EVID")
"""The study has its own form of these."""
_NO_DRUG = 1e-30
"""A study has no infusion at the rate 0. This one changes no digit of a result, and float32 still holds it."""


def study_names(rows: Rows, read: list[str], *, predpp: bool) -> dict[str, str]:
    """The study's name for each column that the formulas read, and for the data set's other columns.

    A name to which a study would give another meaning, or other values, gets the suffix _DATA.
    """
    changed = [*MISREAD, *_REWRITTEN, *([] if predpp else STANDARD[3:])]
    if predpp and _own_steady_state(rows).any():
        changed.append("RATE")
    names = [*(name for name in read if name in rows.columns), *rows.table.frame.columns.drop("DV")]
    return {
        name: f"{name}_DATA" if name in changed else name for name in names if name in read or name not in _REWRITTEN
    }


def build_study(rows: Rows, names: dict[str, str], parts: Compartments | None, limit: LowerLimit | None) -> Study:
    """``names`` are those of ``study_names``."""
    columns, observed = rows.columns, rows.observed
    count = pd.Series(rows.first).groupby(np.cumsum(rows.first)).cumcount().to_numpy() + 1
    frame = {"ID": columns["ID"], "TIME": columns.get("TIME", count), "DV": np.where(observed, columns["DV"], np.nan)}
    frame |= {own: columns[name] for name, own in names.items()} | {"MDV": (~observed) * 1.0}
    if parts is not None:
        given, evid = columns.get("CMT", np.zeros(len(observed))), columns["EVID"]
        default = np.where(np.isin(evid, (1, 4)), parts.dosed, parts.observed)
        frame |= {"EVID": evid, "CMT": np.where(given == 0, default, given)}
        if (undosed := _own_steady_state(rows)).any():
            frame["RATE"] = np.where(undosed, _NO_DRUG, columns.get("RATE", 0))
            frame.setdefault("AMT", np.zeros(len(observed)))
    if limit is not None:
        frame |= {"CENS": limit.censored * 1.0, "LLOQ": limit.value}
        frame["DV"] = np.where(limit.censored, limit.value, frame["DV"])
    raw = pd.DataFrame(frame, rows.table.frame.index)
    return study_from(build_table(raw, source=rows.table.source, unit="line", columns={}, decimal=None), "separate")


def _own_steady_state(rows: Rows) -> np.ndarray:
    """SS with no amount, rate or interval asks for the steady state of what the model itself produces."""
    columns = rows.columns
    nothing = np.all([columns.get(name, 0 * columns["DV"]) == 0 for name in ("AMT", "RATE", "II")], axis=0)
    return nothing & (columns.get("SS", 0) > 0) & np.isin(columns["EVID"], (1, 4))
