"""Runs that left out their samples below the limit of quantification (M1), or gave them a stand-in value (M5 to M7).

The replicates are neither truncated nor imputed, so a true model seems wrong. Where the file marks those samples, they
become censored observations, and every check then censors the replicates by the same rule.
"""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.engine.prediction import predict
from jaxvpc.errors import ModelError, StudyError, listing
from jaxvpc.importers.nonmem.cells import as_numbers
from jaxvpc.importers.nonmem.dataset import Dataset
from jaxvpc.importers.nonmem.filters import Filter, Mask
from jaxvpc.importers.nonmem.observation import LowerLimit
from jaxvpc.importers.nonmem.study import build_study
from jaxvpc.importers.nonmem.translation import Translation
from jaxvpc.study.censoring import Limit
from jaxvpc.study.records import starts
from jaxvpc.study.study import Study

Column = Float[np.ndarray, " record"]

_FLAG = re.compile(r"(IS_?)?(BLQ|BQL|BLOQ|BLLOQ|BLLQ|CENS)_?(FL|FLG|FLAG|FN|N)?")
_LIMIT = re.compile(r"LL?OQ|LLQ")
_SPELLED = r"BLQ|BQL|BLOQ|BLLOQ|<.+"
_MOVED = 0.01
"""A record that goes back in lends its covariates to the interval before it. The run's PRED may move by this share."""


class Quantified(NamedTuple):
    """A run with its limit of quantification."""

    translation: Translation
    study: Study
    notes: list[str]


class _Samples:
    """What the file says about each of its records, kept or not."""

    def __init__(self, dataset: Dataset, translation: Translation) -> None:
        self.dataset, text, self._parsed = dataset, dataset.cells.text, dict[str | None, Column]()
        self.kept, self.dv = dataset.passing(dataset.every_filter), self.numbers("DV")
        self.observed = np.asarray(text.index.isin(dataset.table.frame.index[translation.observed]))
        self.dose = np.zeros(len(text), bool)
        if translation.predpp:
            given = [self.numbers(name) != 0 for name in ("AMT", "RATE", "SS")]
            self.dose = np.any(given, axis=0) | ~np.isin(self.numbers("EVID"), (0, 2))
        self.endpoint = self.numbers(translation.endpoint)
        filtered = {one.column for one in dataset.filters}
        # LOQ names a flag in some files and the limit in others.
        self.flags = {
            column
            for name, column in dataset.names.items()
            if _FLAG.fullmatch(name)
            or (_LIMIT.fullmatch(name) and column in filtered and set(self.numbers(column)) == {0, 1})
        }
        flagged = np.zeros(len(text), bool)
        for column in self.flags:
            flagged |= (self.numbers(column) == 1) | text[column].str.upper().isin(["Y", "YES", "TRUE", "BLQ", "BQL"])
        # A flag that has been carried on to the doses may as well stand on other records that are no samples.
        sample = (self.numbers("EVID") == 0) | ~(flagged & self.dose).any()
        spelled = text["DV"].str.upper().str.fullmatch(_SPELLED).to_numpy(bool)
        self.marked: Mask = (np.asarray(flagged) | spelled) & ~self.dose & sample
        self.floor = np.full(len(text), np.nan)
        self.filters = [one for one in dataset.every_filter if self._drops_blq(one)]

    def numbers(self, column: str | None) -> Column:
        text = self.dataset.cells.text
        if column not in self._parsed:
            self._parsed[column] = as_numbers(text[column]) if column in text else np.zeros(len(text))
        return self._parsed[column]

    def _drops_blq(self, one: Filter) -> bool:
        """A filter on the flag, one that cuts DV off at a limit, or one that drops marked samples and nothing else."""
        samples = one.drops & ~self.dose & (self.numbers("MDV") == 0) & (self.numbers("EVID") == 0)
        # Codes for a missing value, such as 0 and -99, are few and not positive.
        if one.column == "DV" and one.floor is not None and (one.floor > 0 or len(set(self.dv[samples])) > 2):
            self.marked, self.floor = self.marked | samples, np.fmax(self.floor, one.floor)
            return True
        if one.column in self.flags:
            return True
        others = [x for x in self.dataset.every_filter if x is not one and x.column not in self.flags]
        alone = one.drops & self.dataset.passing(others)
        return bool(alone.any() and self.marked[alone].all())

    def left_out(self) -> Mask:
        """The samples that the run lacks for being below the limit, and for no other reason."""
        others = [one for one in self.dataset.every_filter if not any(one is own for own in self.filters)]
        found = self.marked & ~self.observed & self.dataset.passing(others)
        found &= np.isin(self.endpoint, self.endpoint[self.observed])
        # A run that fits one analyte of several has no column of endpoints, and the others' samples are not its own.
        for name in ("DVID", "YTYPE", "CMT"):
            labels = self.numbers(self.dataset.names.get(name))
            found &= np.isin(labels, labels[self.observed]) | (labels == 0) | np.isnan(labels)
        if not found.any() or not self.dose.any():
            return found
        # Unless the run has observations before any dose, the model has no drug there, and may take the log of 0.
        period = np.cumsum(starts(self.numbers("ID")) | (self.numbers("EVID") >= 3))
        dose = self.dose & self.kept & (self.numbers("EVID") != 3)
        clock = self.dataset.clock
        moment = np.cumsum(starts(period) | (clock != clock.shift()).any(axis=1).to_numpy())
        first_dose = pd.Series(np.where(dose, moment, np.inf)).groupby(period).transform("min").to_numpy()
        steady = pd.Series(dose & (self.numbers("SS") != 0)).groupby(period).cummax().to_numpy()
        before = (moment <= first_dose) & ~steady
        return found & (~before | np.isin(self.endpoint, self.endpoint[self.observed & before & ~self.marked]))

    def unclear_flags(self) -> list[str]:
        """A note on the samples that are dropped by a flag of 2 or more, which may mean BLQ, missing or too high."""
        notes = []
        for name, column in self.dataset.names.items():
            if column not in self.flags or not any(one.column == column for one in self.filters):
                continue
            if count := ((self.numbers(column) > 1) & ~self.kept & ~self.dose).sum():
                notes.append(
                    f"{count:,} samples whose {name} is above 1 stay out. If they are BLQ, the replicates will lie "
                    f"too low: set their {name} to 1"
                )
        return notes

    def imputed(self, logarithmic: bool) -> Mask:
        """The marked samples that the run kept with a stand-in for their value, such as 0 or half the limit."""
        kept = self.marked & self.observed
        if not kept.any():
            return kept
        limit = self.limits(None, kept, logarithmic)[0]
        # Measured values differ from one another, and a flag that means something else marks high values too.
        groups = pd.Series(self.dv[kept]).groupby([self.endpoint[kept], limit[kept]], dropna=False)
        doubtful = (groups.transform("nunique").to_numpy() > 1) | ~(self.dv <= limit)[kept]
        return kept & ~np.isin(self.endpoint, self.endpoint[kept][doubtful])

    def limits(self, lloq: Limit, concerned: Mask, logarithmic: bool) -> tuple[Column, str]:
        """The limit on each record of the endpoints that have ``concerned`` records, and where it is from."""
        limited = np.isin(self.endpoint, self.endpoint[concerned]) if concerned.any() else True
        if isinstance(lloq, str | Mapping):
            limit = self._stated(lloq) if isinstance(lloq, str) else self._by_endpoint(lloq)
            for line in self.dataset.cells.text.index[concerned & np.isnan(limit)][:1]:
                raise StudyError(
                    f"{self.dataset.path.name}, line {line}: the sample is BLQ, and lloq= has no limit for it."
                )
            return limit, f"the column {lloq}" if isinstance(lloq, str) else "the given limits"
        if lloq is not None:
            return np.where(limited, float(lloq), np.nan) + np.zeros(len(self.dv)), f"{lloq:g}"
        if not np.isnan(self.floor).all():
            return self.floor, f"{self.floor[0]:g}"
        quantified = self.observed & ~self.marked
        for name, column in self.dataset.names.items():
            if _LIMIT.fullmatch(name) and column not in self.flags:
                stated = np.where(limited, self._stated(name), np.nan)
                with np.errstate(all="ignore"):
                    # It may be in another unit than DV, or DV may be its logarithm.
                    for limit in [stated, np.log(stated)] if logarithmic else [stated]:
                        complete = np.isfinite(limit[(quantified | concerned) & limited]).all()
                        if complete and not (self.dv < limit)[quantified].any():
                            return limit, f"the column {name}"
        # No sample lies between the true limit and the least value, so censoring at that value leaves the data as is.
        least = pd.Series(np.where(quantified, self.dv, np.nan)).groupby(self.endpoint).transform("min").to_numpy()
        values = listing(f"{x:g}" for x in np.unique(least[concerned]))
        return np.where(limited, least, np.nan), f"the least quantified value, {values} (lloq= gives the true limit)"

    def _stated(self, name: str) -> Column:
        dataset = self.dataset
        if (column := dataset.names.get(name.strip().upper())) is None:
            raise StudyError(f"lloq= is {name!r}, and $INPUT has {listing(dataset.names, 40)}.")
        values = self.numbers(column)
        for line in dataset.cells.text.index[np.isnan(values) & self.observed][:1]:
            raise StudyError(f"{dataset.path.name}, line {line}: {name} is no number, and is needed for lloq=.")
        return np.where(dataset.cells.empty[column], np.nan, values)

    def _by_endpoint(self, lloq: Mapping[int, float] | Mapping[str, float]) -> Column:
        limits = pd.Series(list(lloq.values()), as_numbers(pd.Series(list(map(str, lloq)), dtype=object)), float)
        known = np.unique(self.endpoint[self.observed])
        if len(known) == 1 or not limits.index.isin(known).all():
            labels = "one endpoint" if len(known) == 1 else f"the endpoints {listing(f'{x:g}' for x in known)}"
            raise StudyError(f"lloq= has limits for {listing(lloq)}, and the run has {labels}.")
        return pd.Series(self.endpoint).map(limits).to_numpy(float)


def with_limit(dataset: Dataset, translation: Translation, lloq: Limit, *, restore: bool) -> Quantified:
    """Make the study such that the checks treat its data and the replicates alike."""
    for value in lloq.values() if isinstance(lloq, Mapping) else [lloq] if not isinstance(lloq, str | None) else []:
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise StudyError(f"lloq= is {lloq!r}. Give a number, the name of a data item, or numbers by endpoint.")
    samples = _Samples(dataset, translation)
    limited = _with_censoring(samples, translation, lloq, restore=restore)
    return limited._replace(notes=[*limited.notes, *samples.unclear_flags()])


def _with_censoring(samples: _Samples, translation: Translation, lloq: Limit, *, restore: bool) -> Quantified:
    dataset = samples.dataset
    left_out = samples.left_out()
    # M3 code censors its own samples.
    imputed = samples.imputed(translation.logarithmic) & (translation.limit is None)
    if lloq is None and not (restore and (left_out | imputed).any()):
        notes = []
        if left_out.any():
            notes.append(
                f"{left_out.sum():,} BLQ samples are left out, as in the run, so the replicates will lie too low"
            )
        if imputed.any():
            notes.append(f"{imputed.sum():,} BLQ samples keep the run's stand-in value, which no replicate is given")
        return Quantified(translation, translation.study, notes)

    below = left_out | (samples.marked & samples.observed if lloq is not None or left_out.any() else imputed)
    limit, origin = samples.limits(lloq, below, translation.logarithmic)
    if (own := translation.limit) is not None:
        stated = pd.Series(own.value, dataset.table.frame.index).reindex(dataset.cells.text.index).to_numpy()
        if lloq is not None and not np.allclose(limit[~np.isnan(stated)], stated[~np.isnan(stated)], rtol=1e-4):
            dataset.stream.refuse("its code has a limit of its own (the M3 method), which lloq= contradicts.")
        # The code's limit holds for the records that go back in, if it is the same on all of an endpoint's.
        by_endpoint = pd.Series(stated).groupby(samples.endpoint)
        common = by_endpoint.transform("min").where(by_endpoint.transform("nunique") == 1).to_numpy()
        limit = np.where(np.isnan(stated), np.where(np.isnan(common), limit, common), stated)
        below |= dataset.cells.text.index.isin(dataset.table.frame.index[own.censored])
    below = (below | (samples.observed & (samples.dv < limit))) & ~np.isnan(limit)
    left_out = left_out & below

    def study_of(translation: Translation) -> Study:
        rows, places = translation.rows, dataset.cells.text.index.get_indexer(translation.rows.table.frame.index)
        chosen = LowerLimit(below[places] & rows.observed, limit[places])
        return build_study(rows, translation.functions.columns, translation.parts, chosen)

    imputed = imputed & below & restore
    if not left_out.any() and below.any():
        if imputed.any():
            # The code may widen the error where the flag is set, and a replicate's sample need not be BLQ there.
            try:
                translation = _restored(dataset, translation, samples, imputed, limit)
            except (ModelError, StudyError) as error:
                raise StudyError(
                    f"{dataset.path.name}: the BLQ samples cannot be simulated as ordinary ones ({error}). "
                    "Pass restore_blq=False to keep them as the run had them."
                ) from error
        note = f"{below.sum():,} observations are censored at {origin}, and the replicates alike"
        return Quantified(translation, study_of(translation), [note])
    reason = "No sample in the data is below the limit"
    if left_out.any():
        reason = f"{left_out.sum():,} BLQ samples stay out"
        try:
            if restore:
                restored = _restored(dataset, translation, samples, left_out | imputed, limit)
                note = (
                    f"{left_out.sum():,} BLQ samples that the run left out (M1) are back in, censored at {origin}, "
                    "and the replicates are censored alike"
                )
                return Quantified(restored, study_of(restored), [note])
        except (ModelError, StudyError) as error:
            reason += f", since they cannot go back in ({error})"
    # Without the samples that are missing, all that can be done is to drop the replicates' too.
    study = study_of(translation)
    study = replace(study, design=replace(study.design, truncated=True))
    return Quantified(translation, study, [f"{reason}. So the VPC drops the replicates' values below {origin} too"])


def _restored(dataset: Dataset, run: Translation, samples: _Samples, chosen: Mask, limit: Column) -> Translation:
    """The run with these samples as ordinary observations, which is how the code must see them to simulate them."""
    cleared = [name for name in ("MDV", "EVID", *samples.flags) if name in dataset.cells.text]
    # The comment column may hold the mark by which they were dropped.
    filtered = [one.column for one in samples.filters if one.column and one.column not in dataset.clock]
    if (dropped := chosen & ~samples.observed).any():
        cleared += [name for name in filtered if np.isnan(samples.numbers(name)[dropped]).all()]
    values = dict.fromkeys(cleared, np.zeros(len(limit))) | {"DV": limit}
    restored = Translation(dataset.with_records(chosen, values), run.population, run.solver, run.label)
    before, after = (
        pd.Series(np.asarray(predict(one.model(), one.study), float), one.rows.table.frame.index[one.observed])
        for one in (run, restored)
    )
    before = before.drop(dataset.cells.text.index[chosen], errors="ignore")
    moved = (after[before.index] - before).abs() > _MOVED * (before.abs() + before.abs().mean() / 20)
    for line in after.index[~np.isfinite(after)][:1]:
        raise StudyError(f"PRED on line {line} would be {after[line]}")
    for line in before.index[moved][:1]:
        raise StudyError(
            f"their covariates would move PRED on line {line} from {before[line]:.4g} to {after[line]:.4g}"
        )
    return restored
