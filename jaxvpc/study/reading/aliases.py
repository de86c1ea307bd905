"""Other tools' names for the standard columns, and their words for numeric codes."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.censoring import FLAG_COLUMNS
from jaxvpc.study.endpoints import is_sample
from jaxvpc.study.table import Table

# Monolix's column types, under their present and former names.
_ALIASES = {
    "EVID": ("EVENTID",),
    "MDV": ("IGNOREDOBSERVATION",),
    "AMT": ("AMOUNT",),
    "RATE": ("INFUSIONRATE",),
    "II": ("INTERDOSEINTERVAL",),
    "ADDL": ("ADDITIONALDOSE", "ADDITIONALDOSES"),
    "SS": ("STEADYSTATE",),
    "DV": ("OBSERVATION", "Y"),
    "CENS": ("CENSORED", "CENSORING"),
    "OCC": ("OCCASION",),
    "DVID": ("YTYPE", "OBSERVATIONID"),
}
_KEPT = ("OCC", "DVID", "DV")
"""Models and tables may ask for these under their own names, so they are copied and not renamed."""

_YES_OR_NO = dict.fromkeys(("Y", "YES", "T", "TRUE"), 1) | dict.fromkeys(("N", "NO", "F", "FALSE"), 0)
_BELOW = dict.fromkeys(("BLQ", "BQL", "BLOQ", "<LLOQ", "<LOQ"), 1)
_WORDS = {
    "MDV": _YES_OR_NO,
    "SS": _YES_OR_NO,
    "EVID": {"OBS": 0, "OBSERVATION": 0, "DOSE": 1, "OTHER": 2, "RESET": 3},
    "CENS": _YES_OR_NO | _BELOW | {"NONE": 0, "LEFT": 1, "RIGHT": -1, "ALQ": -1},
    **{name: _YES_OR_NO | {name: 1} | (_BELOW if side < 0 else {}) for name, side in FLAG_COLUMNS.items()},
}
"""For each column of codes, the words that may stand for them."""


def with_standard_names(table: Table, *, measured: bool) -> tuple[Table, dict[str, str]]:
    """The table with each standard column that it has under another name, and those names.

    ``measured`` says that it holds data. In a table of a model's results, Y is that model's and not DV.
    """
    table, used = _with_words_as_numbers(table), {}
    for standard, aliases in _ALIASES.items():
        found = table.spelled_as(*aliases)
        # Whatever is decided here holds when the study's records are read again.
        table = table.as_covariates(*found)
        if standard == "DV" and (not measured or {"PRED", "IPRED"} & set(table.frame)):
            continue
        if standard in table.frame or not found:
            continue
        if standard == "DVID" and not _adds_endpoints(table, found[0]):
            continue
        if len(found) > 1:
            raise StudyError(
                f"{table.source} has {listing(found)}, and each could be {standard}. "
                f'Choose one, as in columns={{"{standard}": "{found[0]}"}}.'
            )
        used[standard] = found[0]
        table = _with_words_as_numbers(_renamed(table, found[0], standard, keep=standard in _KEPT))
        if standard == "CENS" and measured:
            _refuse_censored_subjects(table, found[0])
    if used:
        table = table.with_note("Read " + listing((f"{own} as {standard}" for standard, own in used.items()), 20))
    return _without_ignored_lines(table), used


def _renamed(table: Table, own: str, standard: str, *, keep: bool) -> Table:
    """With the column ``own`` under its standard name, and with ``keep`` under its own too."""
    frame = table.frame.assign(**{standard: table.frame[own]}) if keep else table.frame.rename(columns={own: standard})
    parsed = {**table.parsed, standard: table.parsed[own]} if own in table.parsed else table.parsed
    return replace(table, frame=frame, parsed={name: x for name, x in parsed.items() if name in frame})


def _refuse_censored_subjects(table: Table, own: str) -> None:
    """In survival data these names mark a subject whose event was not seen, and so stand on its doses too."""
    flag = table.numbers("CENS", default=0, rows=False)
    throughout = pd.Series(flag == 1).groupby(table.text("ID")).transform("all").to_numpy(bool)
    table.refuse(
        throughout & (table.numbers("AMT", rows=False) > 0),
        lambda _: (
            f"{own} is 1 on all of this subject's rows, doses too, as a covariate would be. Pass "
            f'columns={{"CENS": "{own}"}} if it marks values below the limit, or columns={{"{own}": None}} if not.'
        ),
    )


def _adds_endpoints(table: Table, name: str) -> bool:
    """Whether the column tells apart any samples that CMT does not."""
    sample, values = is_sample(table), table.numbers(name, rows=False)
    if "CMT" in table.frame:
        samples = table.frame[sample]
        return bool((samples.groupby("CMT", dropna=False, observed=True)[name].nunique() > 1).any())
    if name == "YTYPE" and not table.spelled_as("ADM"):
        table.refuse(
            (table.numbers("AMT", rows=False) > 0) & (values > 1),
            lambda i: (
                f"YTYPE is {values[i]:g} on a dose. rxode2 reads that as its compartment, and Monolix ignores it. "
                'Pass columns={"CMT": "YTYPE"} for the first reading, or columns={"DVID": "YTYPE"} for the second.'
            ),
        )
    return True


def _with_words_as_numbers(table: Table) -> Table:
    """Read words such as YES or DOSE as their codes. The cells keep them, and other text is refused when it is read."""
    parsed = dict(table.parsed)
    for name in _WORDS.keys() & parsed.keys():
        meant = table.text(name).str.upper().map(_WORDS[name]).to_numpy(float)
        parsed[name] = np.where(np.isnan(meant), parsed[name], meant)
    return replace(table, parsed=parsed)


def _without_ignored_lines(table: Table) -> Table:
    """Drop the rows that Monolix's column IGNORED LINE marks."""
    for name in table.spelled_as("IGNOREDLINE"):
        words = table.text(name).str.upper().map(_YES_OR_NO).to_numpy(float)
        ignored = np.where(np.isnan(words), table.numbers(name, default=0, rows=np.isnan(words)), words) != 0
        table = table.with_row_note(ignored, f"Skipped, as {name} asks").take(np.flatnonzero(~ignored))
    return table
