"""Audit the error columns and summaries that came with outside tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxvpc.errors import listing
from jaxvpc.study.reading.pairing import name_keys
from jaxvpc.study.reading.rounding import half_unit

_COLUMNS = {"RES": "PRED", "IRES": "IPRED"}
_SUSPECT_RATIO = 5


def audit_records(records: pd.DataFrame) -> tuple[pd.DataFrame | None, list[str]]:
    """The uncensored records whose RES (DV − PRED) or IRES (DV − IPRED) is wrong, and what that suggests."""
    records = records[records["CENS"] == 0]
    findings = _unit_mismatch(records)
    given = [name for name in _COLUMNS if name in records]
    if not given:
        return None, findings
    formats = {"prediction": [records[name] for name in _COLUMNS.values()], "error": [records[name] for name in given]}
    slack = {name: half_unit(records[name], *formats["error"]) for name in given}
    slack |= {name: half_unit(records[name], *formats["prediction"]) for name in ("DV", "PRED", "IPRED")}

    claims = {
        f"{name} = DV − {pred}": (records[name], records["DV"] - records[pred], slack[name], slack["DV"] + slack[pred])
        for name, pred in _COLUMNS.items()
        if name in given
    }
    if len(given) == 2:
        stated, expected = records["RES"] - records["IRES"], records["IPRED"] - records["PRED"]
        identity = stated, expected, slack["RES"] + slack["IRES"], slack["PRED"] + slack["IPRED"]
        claims = {"RES − IRES = IPRED − PRED": identity, **claims}
    failures = []
    for claim, (stated, expected, own, theirs) in claims.items():
        wrong = (stated - expected).abs() > own + theirs
        keys = records.drop(columns=records.columns.difference(["ID", "OCC", "DVID", "CMT", "TIME"]))
        failures.append(keys.assign(identity=claim, stated=stated, expected=expected)[wrong])
        if wrong.any():
            known = stated.notna().to_numpy()
            pattern = _pattern(*(np.asarray(x)[known] for x in (stated, expected, own, theirs)))
            where = name_keys(records[wrong])
            findings.append(f"Audit: {claim} fails on {wrong.sum():,} of {known.sum():,} records: {where}.{pattern}")
    failed = pd.concat(failures)
    return failed, findings + [
        "Audit: the given errors agree with DV, PRED and IPRED to the printed precision."
    ] * failed.empty


def audit_summary(summary: Mapping[str, float], pooled: pd.DataFrame, records: pd.DataFrame) -> list[str]:
    """``summary`` maps names such as ``"PRED mean_error"`` to the values that were reported."""
    if len(pooled) != 2:
        raise ValueError("summary= needs tables with one endpoint.")
    table = pooled.set_index("prediction")
    findings = []
    for name, stated in summary.items():
        prediction, _, measure = name.partition(" ")
        if prediction not in table.index or measure not in table.columns:
            raise ValueError(
                f"summary= has {name!r}. Write PRED or IPRED, a space, and one of {listing(table.columns)}."
            )
        expected = float(table[measure][prediction])
        exact = measure in ("n", "subjects")
        # The rounding of single predictions averages out.
        theirs = 0.0 if exact else 2 * half_unit(records[prediction]).mean() / len(records) ** 0.5
        own = half_unit(stated)
        if not abs(stated - expected) <= (own[0] if exact else own[0] + min(theirs, 0.01 * abs(expected))):
            pattern = "" if exact else _pattern(np.array([stated]), np.array([expected]), own, 0.0)
            other = table["mean_of_subject_means"][prediction]
            if measure == "mean_error" and abs(stated - other) <= own[0]:
                pattern = " It matches the mean of the subject means."
            findings.append(f"Audit: {name} is given as {stated:g}, and the records give {expected:.4g}.{pattern}")
    return findings or ["Audit: the given summaries agree with the records."]


def _pattern(stated: np.ndarray, expected: np.ndarray, own: Any, theirs: Any) -> str:
    """A reversed sign or a constant factor that would explain every value."""
    if not expected.any():
        return ""
    fitted = stated @ expected / (expected @ expected)
    decade = np.sign(fitted) * 10.0 ** np.round(np.log10(abs(fitted) or 1))
    for factor in (-1, decade, *[fitted] * int((np.abs(expected) > 3 * theirs).sum() >= 3)):
        if factor and (np.abs(stated - factor * expected) <= own + abs(factor) * theirs).all():
            sign = " The sign is reversed." * bool(factor < 0)
            return sign + f" A constant factor of {abs(factor):.4g} explains it, which suggests a unit error." * bool(
                abs(factor) != 1
            )
    return ""


def _unit_mismatch(records: pd.DataFrame) -> list[str]:
    findings = []
    for name in _COLUMNS.values():
        ratios = (records["DV"] / records[name])[(records["DV"] > 0) & (records[name] > 0)]
        if len(ratios) and not 1 / _SUSPECT_RATIO < ratios.median() < _SUSPECT_RATIO:
            findings.append(f"DV is typically {ratios.median():.3g} times {name}, which suggests a unit error.")
    return findings
