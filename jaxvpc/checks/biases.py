"""Summaries of signed errors, and the patterns that pooling would hide."""

import numpy as np
import pandas as pd

from jaxvpc.data.records import starts
from jaxvpc.errors import listing

ERRORS = {"PRED": "pred_error", "IPRED": "ipred_error"}
_RARE_RUN = 0.05


def by_subject(records: pd.DataFrame, endpoint: list[str]) -> pd.DataFrame:
    """One row for each endpoint, prediction and subject, from uncensored records in time order."""
    parts = []
    for prediction, column in ERRORS.items():
        keys = [records[name] for name in (*endpoint, "ID")]
        subject = records.groupby(keys, sort=False, observed=True).ngroup().to_numpy()
        order = np.argsort(subject, kind="stable")
        sign = np.sign(records[column].to_numpy())[order]
        run = np.cumsum(starts(sign) | starts(subject[order])) - 1
        lengths = (np.bincount(run)[run] * (sign != 0))[np.argsort(order)]
        table = pd.DataFrame({"error": records[column], "size": records[column].abs(), "run": lengths})
        summary = table.groupby(keys, sort=False, observed=True).agg(
            n=("error", "size"),
            mean_error=("error", "mean"),
            mean_absolute_error=("size", "mean"),
            longest_run=("run", "max"),
        )
        parts.append(summary.reset_index().assign(prediction=prediction))
    return pd.concat(parts, ignore_index=True)[[*endpoint, "prediction", "ID", *summary.columns]]


def pool(subjects: pd.DataFrame, endpoint: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """One row for each endpoint and prediction, and what stands out behind each."""
    rows, findings = [], []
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
        findings += [f"{name}: {text}" for text in (*_cancelling(table), *_runs(table), *_dominating(table))]
    return pd.DataFrame(rows), findings


def _cancelling(table: pd.DataFrame) -> list[str]:
    """Most of the error is each subject's own bias, and most of that vanishes in the pool."""
    means, size = table["mean_error"], table["mean_error"].abs().mean()
    pooled = np.average(means, weights=table["n"])
    if not abs(pooled) < size / 3 or size < table["mean_absolute_error"].mean() / 2 or means.min() * means.max() >= 0:
        return []
    high, low = (table.iloc[int(index)] for index in (means.argmax(), means.argmin()))
    return [
        f"opposing subject biases cancel. The pooled mean is {pooled:+.3g}, and the subject means run from "
        f"{low['mean_error']:+.3g} (ID {low['ID']}) to {high['mean_error']:+.3g} (ID {high['ID']})."
    ]


def _runs(table: pd.DataFrame) -> list[str]:
    """(n − r + 2)/2^r bounds the chance of a run of r among n independent signs."""
    rare = (table["n"] - table["longest_run"] + 2) * 0.5 ** table["longest_run"] < _RARE_RUN
    named = (f"{row.ID} ({row.longest_run} of {row.n})" for row in table[rare].itertuples())
    return [f"a long run of one sign over time in ID {listing(named)}."] if rare.any() else []


def _dominating(table: pd.DataFrame) -> list[str]:
    limit = max(1.5 / len(table), min(0.25, 10 / len(table)))
    findings = []
    for what, weight in (("records", table["n"]), ("absolute error", table["n"] * table["mean_absolute_error"])):
        share = weight / weight.sum()
        named = [f"{label} ({value:.0%})" for label, value in zip(table["ID"], share, strict=True) if value > limit]
        findings += [f"ID {listing(named)} dominates the pool's {what}."] * bool(named)
    return findings
