"""What a statistic summarises: single records, or one value for each subject's profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc._numerics.either import Either
from jaxvpc._numerics.segments import labels, max_within, sum_within, take_columns
from jaxvpc.errors import StudyError
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.selection import Columns, Selection, group, select
from jaxvpc.study.records import starts

Of = Literal["dv", "residual", "cmax", "trough", "auc"]
_KEYS = ("n", "left", "right", "element", "target", "x", "bin")
OWN_COLUMNS = (*_KEYS, "observed", "lower", "median", "upper", "p_value", "undefined")


@dataclass(frozen=True)
class Units:
    """A statistic's records, ordered so that each unit's lie together, and so do each group's units.

    A *unit* gives one value: it is a record, or for Cmax and AUC a *profile*, which is one subject's chosen records
    within a group, from one reset to the next. No unit and no group is empty.
    """

    of: Of
    groups: pd.DataFrame
    """A row for each group, with its labels."""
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
        """The group that each unit is in."""
        return labels(self.bounds)

    def values(
        self, y: Float[Either, "replicate observation"], side: Int[Either, "replicate observation"] | None
    ) -> tuple[Float[Either, "replicate unit"], Int[Either, "replicate unit"] | None]:
        """Each unit's value, and the side that it is censored on, from those of the records."""
        y = take_columns(y, self.order)
        side = None if side is None or self.of in ("residual", "auc") else take_columns(side, self.order)
        if self.of == "auc":
            return sum_within(y * self.weights[None].astype(y.dtype), self.members), None
        if self.of == "cmax":
            return max_within(y, self.members), None if side is None else max_within(side, self.members)
        return y, side


def make_units(columns: Columns, of: Of, where: Selection, by: Sequence[str], bins: Bins | None) -> Units:
    """From a statistic's arguments. A group that is left with no unit is dropped."""
    chosen = select(columns, where)
    if of == "trough":
        chosen = chosen & select(columns, "TROUGH != 0")
        if not chosen.any():
            raise StudyError("None of the chosen records is a trough.")
    groups, records = group(columns, chosen, by, bins), columns.design.records
    if of in ("cmax", "trough", "auc"):
        columns.design.require_order()
    order = groups.order
    time, period = records.time[records.observed][order], records.period[records.observed][order]
    opens_profile = starts(groups.index[order]) | starts(period)
    profile = np.cumsum(opens_profile) - 1

    weights, keep = np.zeros(len(order)), np.ones(len(order), bool)
    if of == "auc":
        weights = _trapezoid_weights(time, opens_profile)
        keep = np.bincount(profile, weights)[profile] > 0
        if not keep.any():
            raise StudyError("An AUC needs a subject with chosen records at two times, and there is none.")
    elif of == "trough":
        keep = np.roll(opens_profile, -1)  # Each profile's last.
    order, weights, profile = order[keep], weights[keep], profile[keep]

    unit_starts = np.flatnonzero(starts(profile)) if of in ("cmax", "auc") else np.arange(len(order))
    first_records = order[unit_starts]
    used, sizes = np.unique(groups.index[first_records], return_counts=True)
    table = groups.table.iloc[used].reset_index(drop=True)
    return Units(of, table, order, np.r_[unit_starts, len(order)], np.r_[0, np.cumsum(sizes)], weights)


def _trapezoid_weights(
    time: Float[np.ndarray, " chosen"], opens_profile: Bool[np.ndarray, " chosen"]
) -> Float[np.ndarray, " chosen"]:
    """Half the time from the sample before to the one after. Repeated samples at one time share its weight."""
    gaps = np.where(opens_profile, 0.0, time - np.roll(time, 1))
    moment = np.cumsum(opens_profile | (gaps > 0)) - 1
    return (np.bincount(moment, (gaps + np.roll(gaps, -1)) / 2) / np.bincount(moment))[moment]
