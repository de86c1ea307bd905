"""Summaries of signed errors, and the patterns that pooling would hide."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxvpc.errors import listing
from jaxvpc.study.records import starts

ERRORS = {"PRED": "pred_error", "IPRED": "ipred_error"}
MEASURES = {
    "cancelling": "mean absolute subject mean",
    "runs": "summed surprise of the longest runs",
    "dominating": "largest share of the absolute error",
}
"""How the strength of each kind of pattern is measured. Uneven numbers of records are the design's, and have none."""
_RARE_RUN = 0.05

Errors = Float[np.ndarray, "dataset observation"]
"""NaN where a record is censored."""
Groups = Int[np.ndarray, " observation"]
"""Each record's subject and endpoint, as one number."""


class Pattern(NamedTuple):
    endpoint: tuple[Hashable, ...]
    prediction: str
    kind: str
    text: str


class _Summaries(NamedTuple):
    n: Int[np.ndarray, "dataset group"]
    mean_error: Float[np.ndarray, "dataset group"]
    mean_absolute_error: Float[np.ndarray, "dataset group"]
    longest_run: Int[np.ndarray, "dataset group"]


def subject_groups(records: pd.DataFrame, endpoint: list[str]) -> tuple[Groups, pd.DataFrame]:
    """Also the endpoint and ID of each group."""
    keys = records[[*endpoint, "ID"]]
    group = keys.groupby(list(keys), sort=False, observed=True, dropna=False).ngroup().to_numpy()
    return group, keys.iloc[np.unique(group, return_index=True)[1]].reset_index(drop=True)


def _summarise(errors: Errors, group: Groups) -> _Summaries:
    """A run goes on across a censored record. The means are 0 where no record is left."""
    order, shape = np.argsort(group, kind="stable"), (len(errors), group.max() + 1)
    present = ~np.isnan(errors[:, order])
    values, cell = errors[:, order][present], (shape[1] * np.arange(len(errors))[:, None] + group[order])[present]
    n, total, size = (np.bincount(cell, x, np.prod(shape)).reshape(shape) for x in (None, values, np.abs(values)))
    first, longest = np.flatnonzero(starts(np.sign(values)) | starts(cell)), np.zeros(n.size, int)
    np.maximum.at(longest, cell[first], np.diff(first, append=len(values)) * (values[first] != 0))
    return _Summaries(n, total / np.maximum(n, 1), size / np.maximum(n, 1), longest.reshape(shape))


def by_subject(records: pd.DataFrame, endpoint: list[str]) -> pd.DataFrame:
    """One row for each endpoint, prediction and subject, from uncensored records in time order."""
    group, keys = subject_groups(records, endpoint)
    summaries = _summarise(records[list(ERRORS.values())].to_numpy(float).T, group)._asdict()
    parts = [
        keys.assign(prediction=prediction, **{name: values[row] for name, values in summaries.items()})
        for row, prediction in enumerate(ERRORS)
    ]
    return pd.concat(parts, ignore_index=True)[[*endpoint, "prediction", "ID", *summaries]]


def strengths(
    errors: Errors, group: Groups, endpoint: Int[np.ndarray, " group"]
) -> Float[np.ndarray, "dataset endpoint measure"]:
    """The ``MEASURES``. One that has no records to go by is NaN."""
    summaries, measures = _summarise(errors, group), []
    for index in range(endpoint.max() + 1):
        n, mean, size, run = (x[:, endpoint == index] for x in summaries)
        with np.errstate(invalid="ignore"):
            bias = np.abs(mean).sum(axis=1) / (n > 0).sum(axis=1)
            share = (n * size).max(axis=1) / (n * size).sum(axis=1)
        measures.append([bias, np.maximum(_surprise(n, run), 0).sum(axis=1), share])
    return np.moveaxis(np.array(measures), -1, 0)


def _surprise(n: np.ndarray, run: np.ndarray) -> np.ndarray:
    """−log of (n − r + 2)/2^r, which bounds the chance of a run of r among n independent signs."""
    return run * np.log(2) - np.log(n - run + 2)


def pool(subjects: pd.DataFrame, endpoint: list[str]) -> tuple[pd.DataFrame, list[Pattern]]:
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
    rare = _surprise(table["n"].to_numpy(), table["longest_run"].to_numpy()) > -np.log(_RARE_RUN)
    if rare.any():
        named = (f"{row.ID} ({row.longest_run} of {row.n})" for row in table[rare].itertuples())
        yield "runs", f"a long run of one sign over time in ID {listing(named)}."


def _dominating(table: pd.DataFrame) -> Iterator[tuple[str, str]]:
    limit = max(1.5 / len(table), min(0.25, 10 / len(table)))
    for kind, what, weight in (
        ("uneven", "records", table["n"]),
        ("dominating", "absolute error", table["n"] * table["mean_absolute_error"]),
    ):
        share = weight / weight.sum()
        named = [f"{label} ({value:.0%})" for label, value in zip(table["ID"], share, strict=True) if value > limit]
        if named:
            yield kind, f"ID {listing(named)} dominates the pool's {what}."
