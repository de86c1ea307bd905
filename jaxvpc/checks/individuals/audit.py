"""Audit the error columns and summaries that came with outside tables."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.errors import listing
from jaxvpc.study.reading.pairing import name_keys
from jaxvpc.study.reading.rounding import half_unit

_PREDICTION_OF = {"RES": "PRED", "IRES": "IPRED"}
_SUSPECT_RATIO = 5
"""DV that is typically this many times a prediction, or this many times less, suggests a unit error."""


class _Claim(NamedTuple):
    """Values that a table states, those that its other columns imply, and how much rounding may hide in each."""

    stated: Float[np.ndarray, " record"]
    expected: Float[np.ndarray, " record"]
    stated_rounding: Float[np.ndarray, " record"]
    expected_rounding: Float[np.ndarray, " record"]

    def holds_with(self, factor: float) -> bool:
        """Whether every stated value is this multiple of the expected one, to within their rounding."""
        slack = self.stated_rounding + abs(factor) * self.expected_rounding
        return bool((np.abs(self.stated - factor * self.expected) <= slack).all())


def audit_records(records: pd.DataFrame) -> tuple[pd.DataFrame | None, list[str]]:
    """The uncensored records whose RES (DV − PRED) or IRES (DV − IPRED) is wrong, and what that suggests.

    The table is None if there is neither column.
    """
    records = records[records["CENS"] == 0]
    findings, claims = _unit_mismatch(records), _claims(records)
    if not claims:
        return None, findings
    keys = records.drop(columns=records.columns.difference(["ID", "OCC", "DVID", "CMT", "TIME"]))
    failures = []
    for identity, claim in claims.items():
        wrong = np.abs(claim.stated - claim.expected) > claim.stated_rounding + claim.expected_rounding
        failures.append(keys.assign(identity=identity, stated=claim.stated, expected=claim.expected)[wrong])
        if wrong.any():
            known = ~np.isnan(claim.stated)
            cause, where = _likely_cause(_Claim(*(x[known] for x in claim))), name_keys(records[wrong])
            findings.append(f"Audit: {identity} fails on {wrong.sum():,} of {known.sum():,} records: {where}.{cause}")
    failed = pd.concat(failures)
    if failed.empty:
        findings.append("Audit: the given errors agree with DV, PRED and IPRED to the printed precision.")
    return failed, findings


def _claims(records: pd.DataFrame) -> dict[str, _Claim]:
    """What the given error columns assert, by the identity in words."""
    given = [name for name in _PREDICTION_OF if name in records]
    value = {name: records[name].to_numpy(float) for name in ("DV", "PRED", "IPRED", *given)}
    # The errors share one printed format, and DV shares the predictions'.
    rounding = {name: half_unit(value[name], *(value[error] for error in given)) for name in given}
    rounding |= {name: half_unit(value[name], value["PRED"], value["IPRED"]) for name in ("DV", "PRED", "IPRED")}
    claims = {}
    if len(given) == 2:
        claims["RES − IRES = IPRED − PRED"] = _Claim(
            value["RES"] - value["IRES"],
            value["IPRED"] - value["PRED"],
            rounding["RES"] + rounding["IRES"],
            rounding["PRED"] + rounding["IPRED"],
        )
    for name in given:
        prediction = _PREDICTION_OF[name]
        claims[f"{name} = DV − {prediction}"] = _Claim(
            value[name], value["DV"] - value[prediction], rounding[name], rounding["DV"] + rounding[prediction]
        )
    return claims


def audit_summary(summary: Mapping[str, float], pooled: pd.DataFrame, records: pd.DataFrame) -> list[str]:
    """Check reported values against ``pooled``. ``summary`` has them under names such as ``"PRED mean_error"``."""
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
        is_count, rounding = measure in ("n", "subjects"), half_unit(stated)
        slack = rounding[0]
        if not is_count:
            # The rounding of single predictions averages out.
            slack += min(2 * half_unit(records[prediction]).mean() / len(records) ** 0.5, 0.01 * abs(expected))
        if abs(stated - expected) <= slack:
            continue
        if is_count:
            cause = ""
        elif measure == "mean_error" and abs(stated - table["mean_of_subject_means"][prediction]) <= rounding[0]:
            cause = " It matches the mean of the subject means."
        else:
            cause = _likely_cause(_Claim(np.array([stated], float), np.array([expected]), rounding, np.zeros(1)))
        findings.append(f"Audit: {name} is given as {stated:g}, and the records give {expected:.4g}.{cause}")
    return findings or ["Audit: the given summaries agree with the records."]


def _likely_cause(claim: _Claim) -> str:
    """A sentence on a reversed sign or a constant factor, if one would explain every value; and else nothing."""
    if not claim.expected.any():
        return ""
    fitted = claim.stated @ claim.expected / (claim.expected @ claim.expected)
    factors = [-1, np.sign(fitted) * 10.0 ** np.round(np.log10(abs(fitted) or 1))]
    # Some factor always fits one value, so one that is no power of ten needs three that stand clear of their rounding.
    if (np.abs(claim.expected) > 3 * claim.expected_rounding).sum() >= 3:
        factors.append(fitted)
    for factor in factors:
        if factor and claim.holds_with(factor):
            cause = " The sign is reversed." if factor < 0 else ""
            if abs(factor) != 1:
                cause += f" A constant factor of {abs(factor):.4g} explains it, which suggests a unit error."
            return cause
    return ""


def _unit_mismatch(records: pd.DataFrame) -> list[str]:
    """A finding for each prediction that is on another scale than DV."""
    findings = []
    for name in _PREDICTION_OF.values():
        ratios = (records["DV"] / records[name])[(records["DV"] > 0) & (records[name] > 0)]
        if len(ratios) and not 1 / _SUSPECT_RATIO < ratios.median() < _SUSPECT_RATIO:
            findings.append(f"DV is typically {ratios.median():.3g} times {name}, which suggests a unit error.")
    return findings
