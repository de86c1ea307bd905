"""From a run's records to a ``Study``."""

import numpy as np
import pandas as pd

from jaxvpc.importers.nonmem.endpoints import MISREAD
from jaxvpc.importers.nonmem.filters import RecordMask
from jaxvpc.importers.nonmem.formulas import ModelFormulas
from jaxvpc.importers.nonmem.m3 import LowerLimit
from jaxvpc.importers.nonmem.rows import DataRows
from jaxvpc.study.reading.read import study_from
from jaxvpc.study.study import Study
from jaxvpc.study.table import STANDARD, build_table

_REWRITTEN = ("ID", "CMT", "MDV", "EVID")
"""The study has its own form of these."""
_NO_DRUG = 1e-30
"""A study has no infusion at the rate 0. This one changes no digit of a result, and float32 still holds it."""


def study_names(rows: DataRows, read: list[str], *, predpp: bool) -> dict[str, str]:
    """The study's name for each column that the formulas read, and for the data set's other columns.

    A name to which a study would give another meaning, or other values, gets the suffix _DATA.
    """
    changed = [*MISREAD, *_REWRITTEN]
    if not predpp:  # In $PRED, AMT and the like are plain covariates.
        changed += [name for name in STANDARD if name not in ("ID", "TIME", "DV")]
    elif _own_steady_state(rows).any():
        changed.append("RATE")
    names = [*(name for name in read if name in rows.columns), *rows.table.frame.columns.drop("DV")]
    return {
        name: f"{name}_DATA" if name in changed else name for name in names if name in read or name not in _REWRITTEN
    }


def build_study(rows: DataRows, formulas: ModelFormulas, limit: LowerLimit | None) -> Study:
    """The run's records, with the columns that the formulas read, each dose's compartment, and any censoring."""
    columns, observed, compartments = rows.columns, rows.observed, formulas.compartments
    count = pd.Series(rows.first).groupby(np.cumsum(rows.first)).cumcount().to_numpy() + 1
    frame = {"ID": columns["ID"], "TIME": columns.get("TIME", count), "DV": np.where(observed, columns["DV"], np.nan)}
    frame |= {in_study: columns[name] for name, in_study in formulas.columns.items()}
    frame["MDV"] = (~observed).astype(float)
    if compartments is not None:
        given, evid = rows.item("CMT"), columns["EVID"]
        default = np.where(np.isin(evid, (1, 4)), compartments.dosed, compartments.observed)
        frame |= {"EVID": evid, "CMT": np.where(given == 0, default, given)}
        if (undosed := _own_steady_state(rows)).any():
            frame["RATE"] = np.where(undosed, _NO_DRUG, rows.item("RATE"))
            frame.setdefault("AMT", np.zeros(len(observed)))
    if limit is not None:
        frame |= {"CENS": limit.censored.astype(float), "LLOQ": limit.value}
        frame["DV"] = np.where(limit.censored, limit.value, frame["DV"])
    raw = pd.DataFrame(frame, rows.table.frame.index)
    return study_from(build_table(raw, source=rows.table.source, unit="line", columns={}, decimal=None), "separate")


def _own_steady_state(rows: DataRows) -> RecordMask:
    """The records with SS and no amount, rate or interval. They ask for the steady state of what the model produces."""
    nothing = np.all([rows.item(name) == 0 for name in ("AMT", "RATE", "II")], axis=0)
    return nothing & (rows.item("SS") > 0) & np.isin(rows.columns["EVID"], (1, 4))
