"""Runs that left out their samples below the limit of quantification (M1), or gave them a stand-in value (M5 to M7).

The replicates are neither truncated nor imputed, so a true model seems wrong. Where the file marks those samples, they
become censored observations, and every check then censors the replicates by the same rule.
"""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxvpc.engine.prediction import predict
from jaxvpc.errors import ModelError, StudyError
from jaxvpc.importers.nonmem.blq_marks import BLQMarks, FileColumn
from jaxvpc.importers.nonmem.dataset import InputData
from jaxvpc.importers.nonmem.filters import RecordMask
from jaxvpc.importers.nonmem.m3 import LowerLimit
from jaxvpc.importers.nonmem.study import build_study
from jaxvpc.importers.nonmem.translation import Translation
from jaxvpc.study.censoring import Limit
from jaxvpc.study.study import Study

_MOVED = 0.01
"""A record that goes back in lends its covariates to the interval before it. The run's PRED may move by this share."""


class LimitedRun(NamedTuple):
    """A run whose study has its limit of quantification, with notes on what was done to it."""

    translation: Translation
    study: Study
    notes: list[str]


def with_limit(dataset: InputData, translation: Translation, lloq: Limit, *, restore: bool) -> LimitedRun:
    """Make the study such that the checks treat its data and the replicates alike.

    ``lloq`` and ``restore`` are the ``lloq=`` and ``restore_blq=`` of ``read_nonmem``.
    """
    if not isinstance(lloq, str | None):
        values = lloq.values() if isinstance(lloq, Mapping) else [lloq]
        if not all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values):
            raise StudyError(f"lloq= is {lloq!r}. Give a number, the name of a data item, or numbers by endpoint.")
    marks = BLQMarks(dataset, translation)
    limited = _with_censoring(marks, translation, lloq, restore=restore)
    return limited._replace(notes=[*limited.notes, *marks.unclear_flags()])


def _with_censoring(marks: BLQMarks, translation: Translation, lloq: Limit, *, restore: bool) -> LimitedRun:
    """Keep the run as it is, censor its own samples, put the missing ones back or, failing that, truncate."""
    dataset = marks.dataset
    left_out = marks.left_out()
    # M3 code censors its own samples.
    imputed = marks.imputed(translation.logarithmic) & (translation.limit is None)
    if lloq is None and not (restore and (left_out | imputed).any()):
        return LimitedRun(translation, translation.study, _warnings(left_out, imputed))

    # Once there is a limit for another reason, every marked observation is censored, imputed or not.
    all_marked = lloq is not None or left_out.any()
    below = left_out | (marks.marked & marks.observed) if all_marked else imputed
    limit, origin = marks.limits(lloq, below, translation.logarithmic)
    if translation.limit is not None:
        limit = _with_limit_of_code(marks, translation.limit, limit, given=lloq is not None)
        below = below | dataset.cells.text.index.isin(dataset.table.frame.index[translation.limit.censored])
    below = (below | (marks.observed & (marks.dv < limit))) & ~np.isnan(limit)
    left_out, imputed = left_out & below, imputed & below & restore

    def study_of(translation: Translation) -> Study:
        rows = translation.rows
        places = dataset.cells.text.index.get_indexer(rows.table.frame.index)
        return build_study(rows, translation.formulas, LowerLimit(below[places] & rows.observed, limit[places]))

    if below.any() and not left_out.any():
        if imputed.any():
            # The code may widen the error where the flag is set, and a replicate's sample need not be BLQ there.
            try:
                translation = _restored(translation, marks, imputed, limit)
            except (ModelError, StudyError) as error:
                raise StudyError(
                    f"{dataset.path.name}: the BLQ samples cannot be simulated as ordinary ones ({error}). "
                    "Pass restore_blq=False to keep them as the run had them."
                ) from error
        note = f"{below.sum():,} observations are censored at {origin}, and the replicates alike"
        return LimitedRun(translation, study_of(translation), [note])

    reason = "No sample in the data is below the limit"
    if left_out.any():
        reason = f"{left_out.sum():,} BLQ samples stay out"
    if left_out.any() and restore:
        try:
            restored = _restored(translation, marks, left_out | imputed, limit)
            note = (
                f"{left_out.sum():,} BLQ samples that the run left out (M1) are back in, censored at {origin}, "
                "and the replicates are censored alike"
            )
            return LimitedRun(restored, study_of(restored), [note])
        except (ModelError, StudyError) as error:
            reason += f", since they cannot go back in ({error})"
    # Without the samples that are missing, all that can be done is to drop the replicates' too.
    study = study_of(translation)
    study = replace(study, design=replace(study.design, truncated=True))
    return LimitedRun(translation, study, [f"{reason}. So the VPC drops the replicates' values below {origin} too"])


def _warnings(left_out: RecordMask, imputed: RecordMask) -> list[str]:
    """The notes for a run that keeps its own handling of BLQ samples."""
    notes = []
    if left_out.any():
        notes.append(f"{left_out.sum():,} BLQ samples are left out, as in the run, so the replicates will lie too low")
    if imputed.any():
        notes.append(f"{imputed.sum():,} BLQ samples keep the run's stand-in value, which no replicate is given")
    return notes


def _with_limit_of_code(marks: BLQMarks, of_code: LowerLimit, limit: FileColumn, *, given: bool) -> FileColumn:
    """The limits, with those of the M3 code in place wherever it has one. Any that were ``given`` must agree."""
    dataset = marks.dataset
    stated = pd.Series(of_code.value, dataset.table.frame.index).reindex(dataset.cells.text.index).to_numpy()
    if given and not np.allclose(limit[~np.isnan(stated)], stated[~np.isnan(stated)], rtol=1e-4):
        dataset.stream.refuse("its code has a limit of its own (the M3 method), which lloq= contradicts.")
    # The code's limit holds for the records that go back in, if it is the same on all of an endpoint's.
    by_endpoint = pd.Series(stated).groupby(marks.endpoint)
    common = by_endpoint.transform("min").where(by_endpoint.transform("nunique") == 1).to_numpy()
    return np.where(np.isnan(stated), np.where(np.isnan(common), limit, common), stated)


def _restored(run: Translation, marks: BLQMarks, chosen: RecordMask, limit: FileColumn) -> Translation:
    """The run with these samples as ordinary observations, which is how the code must see them to simulate them.

    It is a ``StudyError`` if they have no finite PRED, or move that of the run's own observations.
    """
    dataset = marks.dataset
    cleared = [name for name in ("MDV", "EVID", *marks.flags) if name in dataset.cells.text]
    # The comment column may hold the mark by which they were dropped.
    filtered = [one.column for one in marks.filters if one.column and one.column not in dataset.clock]
    if (dropped := chosen & ~marks.observed).any():
        cleared += [name for name in filtered if np.isnan(marks.numbers(name)[dropped]).all()]
    values = dict.fromkeys(cleared, np.zeros(len(limit))) | {"DV": limit}
    restored = Translation(dataset.with_records(chosen, values), run.parameters, run.solver, run.label)
    before, after = (
        pd.Series(np.asarray(predict(one.model(), one.study), float), one.rows.table.frame.index[one.rows.observed])
        for one in (run, restored)
    )
    before = before.drop(dataset.cells.text.index[chosen], errors="ignore")
    moved = (after[before.index] - before).abs() > _MOVED * (before.abs() + before.abs().mean() / 20)
    if not np.isfinite(after).all():
        line = after.index[~np.isfinite(after)][0]
        raise StudyError(f"PRED on line {line} would be {after[line]}")
    if moved.any():
        line = before.index[moved][0]
        raise StudyError(
            f"their covariates would move PRED on line {line} from {before[line]:.4g} to {after[line]:.4g}"
        )
    return restored
