"""What a data file says of its samples below the limit of quantification (BLQ), and of that limit."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.errors import StudyError, listing
from jaxvpc.importers.nonmem.cells import as_numbers
from jaxvpc.importers.nonmem.dataset import InputData
from jaxvpc.importers.nonmem.filters import Filter, RecordMask
from jaxvpc.importers.nonmem.translation import Translation
from jaxvpc.study.censoring import Limit
from jaxvpc.study.records import starts

FileColumn = Float[np.ndarray, " record"]

_FLAG = re.compile(r"(IS_?)?(BLQ|BQL|BLOQ|BLLOQ|BLLQ|CENS)_?(FL|FLG|FLAG|FN|N)?")
_LIMIT = re.compile(r"LL?OQ|LLQ")
_SPELLED = r"BLQ|BQL|BLOQ|BLLOQ|<.+"
"""What a cell of DV may hold in place of a number."""


class BLQMarks:
    """Which records of a data file are marked as BLQ. Every array has all of the file's records, kept or not.

    Attributes:
        dataset: The file.
        kept: Which records pass the run's filters.
        observed: Which are the run's observations.
        dose: Which are doses or resets.
        dv: DV, or NaN where it is text.
        endpoint: The value of the column that tells the endpoints apart, or 0.
        flags: The columns that are BLQ flags.
        marked: The samples that a flag, their DV or a filter on DV shows to be BLQ.
        filters: The run's filters that drop records for being BLQ.
        floor: The limit at which one of them cuts DV off, or NaN.
    """

    def __init__(self, dataset: InputData, translation: Translation) -> None:
        text = dataset.cells.text
        self.dataset = dataset
        self._parsed: dict[str | None, FileColumn] = {}
        self.kept = dataset.passing(dataset.every_filter)
        self.observed = np.asarray(text.index.isin(dataset.table.frame.index[translation.rows.observed]))
        self.dose = np.zeros(len(text), bool)
        if dataset.stream.uses_predpp:
            given = [self.numbers(name) != 0 for name in ("AMT", "RATE", "SS")]
            self.dose = np.any(given, axis=0) | ~np.isin(self.numbers("EVID"), (0, 2))
        self.dv = self.numbers("DV")
        self.endpoint = self.numbers(translation.endpoint)
        self.flags = {column for name, column in dataset.names.items() if self._is_flag(name, column)}
        self.marked = self._marked_in_cells()
        self.floor = np.nan
        self.filters = [one for one in dataset.every_filter if self._take_if_blq(one)]

    def numbers(self, column: str | None) -> FileColumn:
        """A column as numbers, with NaN for text. One that the file lacks is 0."""
        text = self.dataset.cells.text
        if column not in self._parsed:
            self._parsed[column] = as_numbers(text[column]) if column in text else np.zeros(len(text))
        return self._parsed[column]

    def _is_flag(self, name: str, column: str) -> bool:
        if _FLAG.fullmatch(name):
            return True
        # LOQ names a flag in some files and the limit in others.
        filtered = any(one.column == column for one in self.dataset.filters)
        return bool(_LIMIT.fullmatch(name)) and filtered and set(self.numbers(column)) == {0, 1}

    def _marked_in_cells(self) -> RecordMask:
        """The samples whose flag is set, or whose DV says that they are BLQ."""
        text = self.dataset.cells.text
        flagged = np.zeros(len(text), bool)
        for column in self.flags:
            in_words = text[column].str.upper().isin(["Y", "YES", "TRUE", "BLQ", "BQL"]).to_numpy()
            flagged |= (self.numbers(column) == 1) | in_words
        # A flag that has been carried on to the doses may as well stand on other records that are no samples.
        sample = (self.numbers("EVID") == 0) | ~(flagged & self.dose).any()
        spelled = text["DV"].str.upper().str.fullmatch(_SPELLED).to_numpy(bool)
        return (flagged | spelled) & ~self.dose & sample

    def _take_if_blq(self, one: Filter) -> bool:
        """Whether a filter drops records for being BLQ.

        That is one on a flag, one that drops marked samples and nothing else, or one that cuts DV off at a limit. The
        last kind is also taken into ``marked`` and ``floor``.
        """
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

    def left_out(self) -> RecordMask:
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
        before = self._before_any_dose()
        return found & (~before | np.isin(self.endpoint, self.endpoint[self.observed & before & ~self.marked]))

    def _before_any_dose(self) -> RecordMask:
        """The records up to the time of the first dose since the subject's start or a reset, but for a steady state."""
        period = np.cumsum(starts(self.numbers("ID")) | (self.numbers("EVID") >= 3))
        dose = self.dose & self.kept & (self.numbers("EVID") != 3)
        # The times are still text, and so are only counted: ``moment`` goes up wherever the clock's cells change.
        clock = self.dataset.clock
        moment = np.cumsum(starts(period) | (clock != clock.shift()).any(axis=1).to_numpy())
        first_dose = pd.Series(np.where(dose, moment, np.inf)).groupby(period).transform("min").to_numpy()
        steady = pd.Series(dose & (self.numbers("SS") != 0)).groupby(period).cummax().to_numpy()
        return (moment <= first_dose) & ~steady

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

    def imputed(self, logarithmic: bool) -> RecordMask:
        """The marked samples that the run kept with a stand-in for their value, such as 0 or half the limit."""
        kept = self.marked & self.observed
        if not kept.any():
            return kept
        limit = self.limits(None, kept, logarithmic)[0]
        # Measured values differ from one another, and a flag that means something else marks high values too.
        groups = pd.Series(self.dv[kept]).groupby([self.endpoint[kept], limit[kept]], dropna=False)
        doubtful = (groups.transform("nunique").to_numpy() > 1) | ~(self.dv <= limit)[kept]
        return kept & ~np.isin(self.endpoint, self.endpoint[kept][doubtful])

    def limits(self, lloq: Limit, concerned: RecordMask, logarithmic: bool) -> tuple[FileColumn, str]:
        """The limit on each record of the endpoints that have ``concerned`` records, and words on where it is from.

        It is the first there is of: the user's ``lloq``, a filter's, a column that agrees with the data, and the least
        quantified value. ``logarithmic`` is whether DV may be a logarithm.
        """
        limited = np.isin(self.endpoint, self.endpoint[concerned]) if concerned.any() else True
        if isinstance(lloq, str | Mapping):
            limit = self._stated(lloq) if isinstance(lloq, str) else self._by_endpoint(lloq)
            if (lacking := concerned & np.isnan(limit)).any():
                line = self.dataset.cells.text.index[lacking][0]
                raise StudyError(
                    f"{self.dataset.path.name}, line {line}: the sample is BLQ, and lloq= has no limit for it."
                )
            return limit, f"the column {lloq}" if isinstance(lloq, str) else "the given limits"
        if lloq is not None:
            return np.where(limited, float(lloq), np.nan) + np.zeros(len(self.dv)), f"{lloq:g}"
        if not np.isnan(self.floor):
            return np.full(len(self.dv), self.floor), f"{self.floor:g}"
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

    def _stated(self, name: str) -> FileColumn:
        """The limits in a data item, with NaN for an empty cell."""
        dataset = self.dataset
        if (column := dataset.names.get(name.strip().upper())) is None:
            raise StudyError(f"lloq= is {name!r}, and $INPUT has {listing(dataset.names, 40)}.")
        values = self.numbers(column)
        if (is_text := np.isnan(values) & self.observed).any():
            line = dataset.cells.text.index[is_text][0]
            raise StudyError(f"{dataset.path.name}, line {line}: {name} is no number, and is needed for lloq=.")
        return np.where(dataset.cells.empty[column], np.nan, values)

    def _by_endpoint(self, lloq: Mapping[int, float] | Mapping[str, float]) -> FileColumn:
        """Each record's limit from the user's dict, with NaN for an endpoint that it leaves out."""
        limits = pd.Series(list(lloq.values()), as_numbers(pd.Series(list(map(str, lloq)), dtype=object)), float)
        known = np.unique(self.endpoint[self.observed])
        if len(known) == 1 or not limits.index.isin(known).all():
            labels = "one endpoint" if len(known) == 1 else f"the endpoints {listing(f'{x:g}' for x in known)}"
            raise StudyError(f"lloq= has limits for {listing(lloq)}, and the run has {labels}.")
        return pd.Series(self.endpoint).map(limits).to_numpy(float)
