"""Choose observations, and put them in groups. Neither may depend on the observed values."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Bool, Float

from jaxvpc.errors import StudyError, listing
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.binning import Groups, bin_observations, split
from jaxvpc.study.censoring import FLAG_COLUMNS
from jaxvpc.study.study import Design
from jaxvpc.study.table import canonical

Selection = str | pd.Series | Sequence[bool] | ArrayLike | None
"""The option ``where=``: an expression over the columns, a truth value for each observation, or None for all."""

_LATE, _EARLY = 0.75, 0.5
"""The shares of a dosing interval from which a sample may be a trough, and before which it may be a peak."""
_STRING_OR_QUOTED_NAME = re.compile(r"""\"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`(?P<name>[^`]+)`""")


class Columns(dict[str, pd.Series]):
    """The observations' columns by name, in any case. TROUGH and PEAK are worked out when they are asked for.

    Args:
        design: The study's design. Its observed values are out of reach on purpose.
        pred: Gives the population predictions, which only PEAK needs.
        endpoint: The column that tells several endpoints apart, if there is one.
    """

    def __init__(
        self, design: Design, pred: Callable[[], Float[np.ndarray, " observation"]], endpoint: str | None
    ) -> None:
        self.design, self.pred, self.endpoint = design, pred, endpoint
        super().__init__(ID=design.observations.frame["ID"].reset_index(drop=True))

    def require_design(self, name: str) -> None:
        """Refuse a column that holds an outcome, such as DV or a flag of censoring."""
        # BQL and its like are no outcome where the user has declared them covariates.
        if canonical(name) in ("DV", "CENS") or (canonical(name) in FLAG_COLUMNS and self.design.table.means(name)):
            raise StudyError(
                f"Records cannot be chosen or grouped by {name}: that would select on the observed values and not on "
                "the simulated ones, and fail a true model. Use the design's columns."
            )

    def __missing__(self, name: str) -> pd.Series:
        frame, name = self.design.observations.frame, canonical(name)
        self.require_design(name)
        if name in frame:
            return frame[name].reset_index(drop=True)
        if name not in ("TROUGH", "PEAK"):
            raise KeyError(name)
        return pd.Series(self.trough if name == "TROUGH" else self.peak)

    def apart(self, names: Sequence[str]) -> tuple[str, ...]:
        """These columns, after the one that tells several endpoints apart."""
        if self.endpoint is None or self.endpoint in map(canonical, names):
            return tuple(names)
        return (self.endpoint, *names)

    @cached_property
    def _intervals(self) -> pd.DataFrame:
        """For each observation: its latest dose, and how far through that dose's interval it lies."""
        records, events = self.design.records, self.design.events
        dose = records.dose[events.record]
        doses = pd.DataFrame({"time": events.time, "period": records.period[events.record]})[dose]
        doses["stated"] = records.interval[events.record[dose]]
        # Doses at one time count as one. The last dose's interval is its II, or the one before.
        distinct = doses.drop_duplicates(["period", "time"], keep="last")
        gaps = distinct.groupby("period")["time"]
        length = (-gaps.diff(-1)).fillna(distinct["stated"].where(distinct["stated"] > 0)).fillna(gaps.diff())
        doses = doses.assign(dose=doses.index, length=length.reindex(doses.index).fillna(np.inf))
        # Carry each dose forward over the events after it, as far as the next reset.
        latest = doses.reindex(range(len(dose))).groupby(records.period[events.record]).ffill()
        latest["through"] = (events.time - latest["time"]) / latest["length"]
        return latest[records.observed[events.record]].reset_index(drop=True)

    @property
    def trough(self) -> Bool[np.ndarray, " observation"]:
        """A dose's last sample, if in the last quarter of its interval or later."""
        table = self._intervals
        # A lone dose has no interval, so any sample after it will do.
        late = (table["through"] >= _LATE) | (np.isinf(table["length"]) & (self._time > table["time"]))
        return self._highest(self._time, late)

    @property
    def peak(self) -> Bool[np.ndarray, " observation"]:
        """A dose's sample with the highest PRED, among those in the first half of its interval."""
        return self._highest(self.pred(), self._intervals["through"] < _EARLY)

    @property
    def _time(self) -> Float[np.ndarray, " observation"]:
        return self.design.records.time[self.design.records.observed]

    def _highest(self, values: Float[np.ndarray, " observation"], among: pd.Series) -> Bool[np.ndarray, " observation"]:
        """For each dose and endpoint, the observations with the highest value of those that ``among`` marks."""
        keys = [self._intervals["dose"], *(self[name] for name in self.apart(()))]
        candidates = pd.Series(values).where(among)
        return (candidates == candidates.groupby(keys).transform("max")).to_numpy()


def _evaluate(expression: str, columns: Columns) -> object:
    """As ``DataFrame.eval``, which cannot be used itself because the columns are looked up on demand."""
    quoted: dict[str, pd.Series] = {}

    def stand_in(match: re.Match[str]) -> str:
        if match["name"] is None:
            return match[0]
        name = f"quoted_column_{len(quoted)}"
        quoted[name] = columns[match["name"]]
        return name

    # A name in backticks gives way to a plain one. Backticks within a string are left alone.
    expression = _STRING_OR_QUOTED_NAME.sub(stand_in, expression)
    return pd.eval(expression, engine="python", resolvers=[quoted, columns], local_dict={}, global_dict={})


def select(columns: Columns, where: Selection) -> Bool[np.ndarray, " observation"]:
    """The observations that ``where=`` chooses, of which there must be at least one."""
    size = len(columns["ID"])
    chosen: object = np.ones(size, bool) if where is None else where
    if isinstance(where, str):
        try:
            chosen = _evaluate(where, columns)
        except StudyError:
            raise
        except Exception as error:
            raise StudyError(
                f"where={where!r} cannot be evaluated: {error}. The columns are "
                f"{listing(columns.design.columns, 40)}, TROUGH and PEAK."
            ) from error
    if isinstance(chosen, pd.Series) and not chosen.index.equals(pd.RangeIndex(size)):
        raise StudyError("where= is a Series that is not indexed as study.observations. Make it from that table.")
    mask = np.asarray(chosen)
    if mask.dtype != bool or mask.shape != (size,):
        raise StudyError(f'where= must give True or False for each of the {size:,} observations, as "TAD > 10" does.')
    if not mask.any():
        raise StudyError(f"No observation meets where={where if isinstance(where, str) else '...'!r}.")
    return mask


def as_names(names: str | Sequence[str] | None, taken: Sequence[str]) -> tuple[str, ...]:
    """Column names, each once and as the user spelled them, but in capitals where a result has ``taken`` the name."""
    listed = (names,) if isinstance(names, str) else tuple(() if names is None else names)
    return tuple(dict.fromkeys(name.upper() if name in taken else name for name in listed))


def group(columns: Columns, chosen: Bool[np.ndarray, " observation"], by: Sequence[str], bins: Bins | None) -> Groups:
    """Group the chosen observations by these columns. With ``bins``, the last one is binned within the others."""
    if bins is not None and not by:
        raise ValueError('bins= goes with by=, as in by="TIME", bins="auto".')
    table = columns.design.observations
    # These go through ``columns``, which works out the first two and refuses the outcomes.
    special = {canonical(name) for name in by} & {"TROUGH", "PEAK", "DV", "CENS", *FLAG_COLUMNS}
    special -= set(FLAG_COLUMNS) - set(table.frame)
    table = table.assign(**{name: columns[name].to_numpy() for name in special}).take(np.flatnonzero(chosen))
    groups = split(table, by if bins is None else by[:-1], "for the groups")
    keys = groups.table
    if bins is not None:
        x = table.complete(by[-1], "for the bins")
        groups = bin_observations(table, x, groups, np.ones(len(x), bool), bins)
        keys = groups.table[[*by[:-1], "x", "left", "right"]].set_axis([*by, "left", "right"], axis=1)
    index = np.full(len(chosen), -1)
    index[chosen] = groups.index
    return Groups(keys, index)
