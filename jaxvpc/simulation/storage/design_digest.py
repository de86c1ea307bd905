"""Digests of all in a design that decides simulated values, so that a folder is never read against another design.

They are part of the Parquet format: the same design must give the same digests in every release. So they are taken
from the records as numbers, and from nothing that depends on the layout of a file or on how a study is scheduled.
"""

import hashlib
import json
from collections.abc import Collection, Mapping

import numpy as np
from jaxtyping import Bool, Float

from jaxvpc.engine.requirements import Requirements
from jaxvpc.study.study import Design
from jaxvpc.study.table import Table

_BITS = 40
"""Of each number, about 12 digits. A trip through a text file may change the last of the 53."""


def digests_for(design: Design, requirements: Requirements) -> dict[str, str]:
    """Digests, by name, of the doses if the model takes any, and of the columns that it reads."""
    columns = {
        *requirements.covariates,
        *requirements.sample_covariates,
        *(column for column, _ in requirements.occasions),
    }
    return (_of_doses(design) if requirements.compartments else {}) | _of_columns(design, columns)


def differences(design: Design, digests: Mapping[str, str]) -> list[str]:
    """The names of the digests that this design contradicts. A column that it lacks contradicts nothing."""
    own = _of_doses(design) | _of_columns(design, [name.removeprefix("column ") for name in digests])
    return [name for name, digest in digests.items() if own.get(name, digest) != digest]


def _of_doses(design: Design) -> dict[str, str]:
    """Digests of the doses. Their names are part of the format too, and messages show them."""
    records, dose = design.records, design.records.dose
    events = np.stack([records.subject, records.time, records.observed, dose, records.reset], axis=1)
    columns = {
        "AMT": records.amount,
        "RATE": records.rate,
        "DUR": records.duration,
        "II": records.interval,
        "ADDL": records.additional,
        "SS": records.steady,
    }
    digests = {"times of doses and resets": _digest(events[records.observed | dose | records.reset])}
    digests |= {f"doses' {name}": _digest(values[dose]) for name, values in columns.items()}
    digests["doses' CMT"] = _digest(records.compartment[dose], _labels(design.table, "CMT", dose))
    return digests


def _of_columns(design: Design, names: Collection[str]) -> dict[str, str]:
    table, rows = design.table, np.ones(len(design.table.frame), bool)
    return {
        f"column {name}": _digest(table.numbers(name, rows=False), _labels(table, name, rows))
        for name in sorted(names)
        if name in table.frame
    }


def _labels(table: Table, name: str, rows: Bool[np.ndarray, " record"]) -> list[tuple[int, str]]:
    """The cells of these rows that hold text, each with its place among them."""
    places = np.flatnonzero(table.unreadable(name)[rows])
    if not len(places):
        return []
    cells = table.frame[name][rows].iloc[places]
    return list(zip(places.tolist(), map(str, cells), strict=True))


def _digest(numbers: Float[np.ndarray, "..."], labels: Collection[tuple[int, str]] = ()) -> str:
    """SHA-256 of the rounded numbers as little-endian doubles, with infinity for NaN, and then of any text."""
    fraction, exponent = np.frexp(np.where(np.isnan(numbers), np.inf, numbers).astype(float))
    rounded = np.ldexp(np.round(fraction * 2.0**_BITS), exponent - _BITS) + 0.0  # The sum turns -0 into 0.
    return hashlib.sha256(rounded.astype("<f8").tobytes() + json.dumps(list(labels)).encode()).hexdigest()
