"""What a statistic summarises: single records, or one value for each subject's profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxvpc._numerics.segments import labels, max_within, sum_within, take_columns
from jaxvpc.errors import StudyError
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.selection import Columns, group, select
from jaxvpc.study.records import starts

Of = Literal["dv", "residual", "cmax", "trough", "auc"]
_KEYS = ("n", "left", "right", "element", "target", "x", "bin")
OWN_COLUMNS = (*_KEYS, "observed", "lower", "median", "upper", "p_value", "undefined")


@dataclass(frozen=True)
class Units:
    of: Of
    groups: pd.DataFrame
    order: Int[np.ndarray, " chosen"]
    """The observations that are used, unit by unit."""
    members: Int[np.ndarray, " _bound"]
    """Each unit's stretch of ``order``."""
    bounds: Int[np.ndarray, " _bound"]
    """Each group's stretch of units."""
    weights: Float[np.ndarray, " chosen"]
    """Of the trapezoidal rule."""

    @property
    def group(self) -> Int[np.ndarray, " unit"]:
        return labels(self.bounds)

    def values(self, y: Any, side: Any) -> tuple[Any, Any]:
        """Each unit's value, and the side that it is censored on, from those of the records."""
        y = take_columns(y, self.order)
        side = None if side is None or self.of in ("residual", "auc") else take_columns(side, self.order)
        if self.of == "auc":
            return sum_within(y * self.weights[None].astype(y.dtype), self.members), None
        if self.of == "cmax":
            return max_within(y, self.members), None if side is None else max_within(side, self.members)
        return y, side


def make_units(columns: Columns, of: Of, where: Any, by: Sequence[str], bins: Bins | None) -> Units:
    """A profile is one subject's chosen records within a group, from one reset to the next."""
    chosen = select(columns, where)
    if of == "trough":
        chosen = chosen & select(columns, "TROUGH != 0")
    groups = group(columns, chosen, by, bins) if chosen.any() else None
    if groups is None:
        raise StudyError("None of the chosen records is a trough.")
    records = columns.design.records
    if of in ("cmax", "trough", "auc"):
        columns.design.require_order()
    order = groups.order
    time, period = records.time[records.observed][order], records.period[records.observed][order]
    first = starts(groups.index[order]) | starts(period)
    profile = np.cumsum(first) - 1
    gaps = np.where(first, 0.0, time - np.roll(time, 1))
    weights = np.zeros(len(order))
    keep = np.ones(len(order), bool)
    if of == "auc":
        # Repeated samples at one time share its weight.
        moment = np.cumsum(first | (gaps > 0)) - 1
        weights = (np.bincount(moment, (gaps + np.roll(gaps, -1)) / 2) / np.bincount(moment))[moment]
        keep = np.bincount(profile, weights)[profile] > 0
        if not keep.any():
            raise StudyError("An AUC needs a subject with chosen records at two times, and there is none.")
    elif of == "trough":
        keep = np.roll(first, -1)
    order, weights, profile = order[keep], weights[keep], profile[keep]
    heads = np.flatnonzero(starts(profile)) if of in ("cmax", "auc") else np.arange(len(order))
    leading = order[heads]
    used, sizes = np.unique(groups.index[leading], return_counts=True)
    table = groups.table.iloc[used].reset_index(drop=True)
    return Units(of, table, order, np.r_[heads, len(order)], np.r_[0, np.cumsum(sizes)], weights)
