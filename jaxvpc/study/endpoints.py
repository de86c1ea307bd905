"""Which endpoint each row measures."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxvpc.errors import listing
from jaxvpc.study.table import Table, spelling


def endpoint_name(observations: pd.DataFrame) -> str | None:
    """DVID, or failing that CMT, if it tells several endpoints apart. CMT 0 names none."""
    name = "DVID" if "DVID" in observations else "CMT"
    if name not in observations:
        return None
    labels = observations[name]
    if name == "CMT":
        labels = labels[labels != 0]
    return name if labels.nunique() > 1 else None


def is_sample(table: Table) -> Bool[np.ndarray, " record"]:
    """The rows that are neither doses nor other events, as far as a table shows before it is validated."""
    evid, amount, steady = (table.numbers(name, rows=False) for name in ("EVID", "AMT", "SS"))
    constant_infusion = (steady > 0) & (table.numbers("RATE", rows=False) > 0)
    return np.where(np.isnan(evid), ~(amount > 0) & ~constant_infusion, evid == 0)


def endpoint_numbers(table: Table) -> Int[np.ndarray, " record"]:
    """A number from 0 for each endpoint's samples, and -1 for the doses and other events."""
    sample = is_sample(table)
    name = endpoint_name(table.frame[sample])
    endpoint = 0 if name is None else pd.factorize(table.frame[name], use_na_sentinel=False)[0]
    return np.where(sample, endpoint, -1)


def label_positions(values: pd.Series, labels: tuple[object, ...]) -> Int[np.ndarray, " record"]:
    """Each value's place among the labels, or -1. A column that mixes names and numbers holds 2 as "2"."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    places = {spelling(label): place for place, label in enumerate(labels)}
    places_as_given = {label: place for place, label in enumerate(labels)}
    return np.array([places_as_given.get(x, places.get(spelling(x), -1)) for x in distinct], int)[codes]


def label_index(table: Table, column: str, labels: tuple[object, ...], kind: str) -> Int[np.ndarray, " record"]:
    """Each row's place among a model's labels, all of one ``kind``, such as "endpoints". Any other is refused."""
    values = table.require_filled(column, f"for the model's {kind}")
    index = label_positions(values, labels)
    table.refuse(
        index < 0, lambda i: f"{column} is {values.iloc[i]}, and the model's {kind} are {listing(map(repr, labels))}."
    )
    return index
