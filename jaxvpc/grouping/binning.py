"""Strata, and bins within them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc.errors import listing
from jaxvpc.grouping.bin_rules import Bins, Rule, as_rule
from jaxvpc.study.table import Table


@dataclass(frozen=True)
class Groups:
    """A division of a study's observations into strata, bins or other groups."""

    table: pd.DataFrame
    """One row for each group that holds a record."""
    index: Int[np.ndarray, " observation"]
    """Each observation's row of the table; -1 if it was left out."""

    @functools.cached_property
    def order(self) -> Int[np.ndarray, " chosen"]:
        """The observations that are used, group by group."""
        return np.argsort(self.index, kind="stable")[(self.index < 0).sum() :]

    @functools.cached_property
    def bounds(self) -> Int[np.ndarray, " bound"]:
        """Group ``i`` holds ``order[bounds[i] : bounds[i + 1]]``."""
        return np.r_[0, np.cumsum(np.bincount(self.index[self.order]))]


def split(table: Table, names: Sequence[str], purpose: str) -> Groups:
    """Group the rows by the combinations of these columns that occur, in sorted order.

    ``purpose`` ends the message for a missing column or cell, as in "for the strata".
    """
    if not names:
        return Groups(pd.DataFrame(index=[0]), np.zeros(len(table.frame), int))
    columns = pd.DataFrame({name: table.require_filled(name, purpose).array for name in names})
    group = columns.groupby(list(columns), observed=True).ngroup().to_numpy()
    return Groups(columns.iloc[np.unique(group, return_index=True)[1]].reset_index(drop=True), group)


def bin_observations(
    table: Table | None,
    x: Float[np.ndarray, " observation"],
    strata: Groups,
    used: Bool[np.ndarray, " observation"],
    bins: Bins,
    *,
    right: bool = False,
) -> Groups:
    """Bin each stratum by itself, into [a, b), or (a, b] with ``right``. The outer edges belong to their bins.

    The table has each bin's stratum, number, edges, median x and count. ``table`` is for ``ByColumn``.
    """
    order, stratum = np.flatnonzero(used), strata.index
    order = order[np.lexsort((x[order], stratum[order]))]
    index, parts, bins_so_far = np.full(len(x), -1), [], 0
    for rows in np.split(order, np.flatnonzero(np.diff(stratum[order])) + 1):
        rule = _rule_for(bins, strata.table, stratum[rows[0]])
        left_edges, place, right_edges = rule.assign(x[rows], functools.partial(_labels, table, rows), right)
        rows = rows[np.argsort(place, kind="stable")]
        # Empty bins are dropped, and the rest are numbered afresh.
        kept, count = np.unique(place, return_counts=True)
        first, values = np.cumsum(count) - count, x[rows]
        index[rows] = bins_so_far + np.repeat(np.arange(len(kept)), count)
        bins_so_far += len(kept)
        parts.append(
            {
                "stratum": np.full(len(kept), stratum[rows[0]]),
                "bin": np.arange(1, len(kept) + 1),
                "left": left_edges[kept],
                "right": right_edges[kept],
                # The median, since x is still in order within each bin.
                "x": (values[first + (count - 1) // 2] + values[first + count // 2]) / 2,
                "n": count,
            }
        )
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    keys = strata.table.iloc[columns.pop("stratum")].reset_index(drop=True)
    return Groups(pd.concat([keys, pd.DataFrame(columns)], axis=1), index)


def _labels(table: Table | None, rows: Int[np.ndarray, " record"], name: str) -> pd.Series:
    assert table is not None, "ByColumn needs the table"
    return table.take(rows).require_filled(name, "for the bins")


def _rule_for(bins: Bins, strata: pd.DataFrame, stratum: int) -> Rule:
    """The rule for one row of the strata's table. A mapping has it under the stratum's value, or tuple of values."""
    if not isinstance(bins, Mapping):
        return as_rule(bins)
    values = tuple(strata[name].tolist()[stratum] for name in strata)
    key = values[0] if len(values) == 1 else values
    if key not in bins:
        raise ValueError(
            f"bins= has nothing for the stratum {key!r} of {listing(strata)}. It has {listing(map(repr, bins))}."
        )
    return as_rule(bins[key])
