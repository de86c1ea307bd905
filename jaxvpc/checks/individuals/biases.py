"""Summaries of signed errors, and the patterns that pooling would hide."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxvpc.errors import listing
from jaxvpc.study.records import starts

ERROR_COLUMNS = {"PRED": "pred_error", "IPRED": "ipred_error"}
MEASURES = {
    "cancelling": "mean absolute subject mean",
    "runs": "summed surprise of the longest runs",
    "dominating": "largest share of the absolute error",
}
"""How the strength of each kind of pattern is measured. Uneven numbers of records are the design's, and have none."""
_RARE_RUN = 0.05
"""A run is described if independent signs would give one so long with less than this chance."""

SignedErrors = Float[np.ndarray, "dataset observation"]
"""NaN where a record is censored."""
GroupNumbers = Int[np.ndarray, " observation"]
"""Each record's subject and endpoint, as one number."""


class Pattern(NamedTuple):
    """Something that stands out in one endpoint's errors of PRED or IPRED. Most kinds are keys of ``MEASURES``."""

    endpoint: tuple[Hashable, ...]
    prediction: str
    kind: str
    text: str


class _GroupErrors(NamedTuple):
    """The errors of each subject and endpoint. The fields are named as the columns of ``by_subject``."""

    n: Int[np.ndarray, "dataset group"]
    mean_error: Float[np.ndarray, "dataset group"]
    mean_absolute_error: Float[np.ndarray, "dataset group"]
    longest_run: Int[np.ndarray, "dataset group"]


def subject_groups(records: pd.DataFrame, endpoint: list[str]) -> tuple[GroupNumbers, pd.DataFrame]:
    """Number each record's subject and endpoint as one group. The table has each group's endpoint and ID."""
    keys = records[[*endpoint, "ID"]]
    group = keys.groupby(list(keys), sort=False, observed=True, dropna=False).ngroup().to_numpy()
    return group, keys.iloc[np.unique(group, return_index=True)[1]].reset_index(drop=True)


def _summarise(errors: SignedErrors, group: GroupNumbers) -> _GroupErrors:
    """Summarise each group in each data set. A run goes on across a censored record, and an empty mean is 0."""
    datasets, groups = len(errors), group.max() + 1
    order = np.argsort(group, kind="stable")
    present = ~np.isnan(errors[:, order])
    # The uncensored errors in one row: cell after cell, where a cell is a group in a data set, and each in time order.
    values = errors[:, order][present]
    cell = (groups * np.arange(datasets)[:, None] + group[order])[present]

    def per_cell(weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(cell, weights, datasets * groups).reshape(datasets, groups)

    run_starts = np.flatnonzero(starts(np.sign(values)) | starts(cell))
    lengths = np.where(values[run_starts] != 0, np.diff(run_starts, append=len(values)), 0)
    longest = np.zeros(datasets * groups, int)
    np.maximum.at(longest, cell[run_starts], lengths)
    n = per_cell(None)
    mean, size = per_cell(values) / np.maximum(n, 1), per_cell(np.abs(values)) / np.maximum(n, 1)
    return _GroupErrors(n, mean, size, longest.reshape(datasets, groups))


def by_subject(records: pd.DataFrame, endpoint: list[str]) -> pd.DataFrame:
    """One row for each endpoint, prediction and subject, from uncensored records in time order."""
    group, keys = subject_groups(records, endpoint)
    summaries = _summarise(records[list(ERROR_COLUMNS.values())].to_numpy(float).T, group)._asdict()
    parts = [
        keys.assign(prediction=prediction, **{name: values[row] for name, values in summaries.items()})
        for row, prediction in enumerate(ERROR_COLUMNS)
    ]
    return pd.concat(parts, ignore_index=True)[[*endpoint, "prediction", "ID", *summaries]]


def strengths(
    errors: SignedErrors, group: GroupNumbers, endpoint: Int[np.ndarray, " group"]
) -> Float[np.ndarray, "dataset endpoint measure"]:
    """Each of the ``MEASURES``, given each group's endpoint. One that has no records to go by is NaN."""
    summaries, measures = _summarise(errors, group), []
    for index in range(endpoint.max() + 1):
        n, mean, size, run = (x[:, endpoint == index] for x in summaries)
        with np.errstate(invalid="ignore"):
            bias = np.abs(mean).sum(axis=1) / (n > 0).sum(axis=1)
            share = (n * size).max(axis=1) / (n * size).sum(axis=1)
        measures.append([bias, np.maximum(_surprise(n, run), 0).sum(axis=1), share])
    return np.moveaxis(np.array(measures), -1, 0)


def _surprise(n: Int[np.ndarray, "*group"], run: Int[np.ndarray, "*group"]) -> Float[np.ndarray, "*group"]:
    """−log of (n − r + 2)/2^r, which bounds the chance of a run of r among n independent signs."""
    return run * np.log(2) - np.log(n - run + 2)


def pool_subjects(subjects: pd.DataFrame, endpoint: list[str]) -> tuple[pd.DataFrame, list[Pattern]]:
    """One row for each endpoint and prediction, and what stands out behind each."""
    rows, patterns = [], []
    for key, table in subjects.groupby([*endpoint, "prediction"], sort=False, observed=True):
        labels = dict(zip([*endpoint, "prediction"], key, strict=True))
        row = {
            "subjects": len(table),
            "n": table["n"].sum(),
            "mean_error": np.average(table["mean_error"], weights=table["n"]),
            "mean_of_subject_means": table["mean_error"].mean(),
            "mean_absolute_error": np.average(table["mean_absolute_error"], weights=table["n"]),
        }
        rows.append(labels | row)
        name = f"DV − {key[-1]}" + "".join(f", {column} {labels[column]}" for column in endpoint)
        found = (*_cancelling(table), *_runs(table), *_dominating(table))
        patterns += [Pattern(key[:-1], str(key[-1]), kind, f"{name}: {text}") for kind, text in found]
    return pd.DataFrame(rows), patterns


def _cancelling(table: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Most of the error is each subject's own bias, and most of that vanishes in the pool."""
    means, size = table["mean_error"], table["mean_error"].abs().mean()
    pooled = np.average(means, weights=table["n"])
    if abs(pooled) < size / 3 and size >= table["mean_absolute_error"].mean() / 2 and means.min() * means.max() < 0:
        high, low = (table.iloc[int(index)] for index in (means.argmax(), means.argmin()))
        text = (
            f"opposing subject biases cancel. The pooled mean is {pooled:+.3g}, and the subject means run from "
            f"{low['mean_error']:+.3g} (ID {low['ID']}) to {high['mean_error']:+.3g} (ID {high['ID']})."
        )
        yield "cancelling", text


def _runs(table: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Some subjects' errors keep one sign for longer than chance would have them."""
    rare = _surprise(table["n"].to_numpy(), table["longest_run"].to_numpy()) > -np.log(_RARE_RUN)
    if rare.any():
        named = (f"{row.ID} ({row.longest_run} of {row.n})" for row in table[rare].itertuples())
        yield "runs", f"a long run of one sign over time in ID {listing(named)}."


def _dominating(table: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """A few subjects hold much of the pool's records, or of its absolute error."""
    # A share must exceed 1.5 equal shares, and also a quarter or ten equal shares, whichever is less.
    limit = max(1.5 / len(table), min(0.25, 10 / len(table)))
    for kind, what, weight in (
        ("uneven", "records", table["n"]),
        ("dominating", "absolute error", table["n"] * table["mean_absolute_error"]),
    ):
        share = weight / weight.sum()
        named = [f"{label} ({value:.0%})" for label, value in zip(table["ID"], share, strict=True) if value > limit]
        if named:
            yield kind, f"ID {listing(named)} dominates the pool's {what}."
