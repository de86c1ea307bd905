"""Strata, and bins within them."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxvpc.data.kmeans import optimal_cuts
from jaxvpc.data.table import Table
from jaxvpc.errors import require_count

Bins = Literal["auto"] | int | Sequence[float] | ArrayLike
MAX_BINS = 200
_FEW_VALUES, _MOST_AUTOMATIC, _LEAST_COUNT = 20, 15, 10


@dataclass(frozen=True)
class Binned:
    table: pd.DataFrame
    """One row for each bin that holds a record: its stratum, number, edges, median x and count."""
    index: Int[np.ndarray, " observation"]
    """Each observation's row of the table; -1 if it was left out."""


def split(table: Table, names: Sequence[str], purpose: str) -> tuple[pd.DataFrame, Int[np.ndarray, " observation"]]:
    """The sorted combinations of these columns that occur, and each record's."""
    if not names:
        return pd.DataFrame(index=[0]), np.zeros(len(table.frame), int)
    columns = pd.DataFrame({name: table.require_filled(name, purpose).array for name in names})
    group = columns.groupby(list(columns), observed=True).ngroup().to_numpy()
    return columns.iloc[np.unique(group, return_index=True)[1]].reset_index(drop=True), group


def bin_observations(
    x: Float[np.ndarray, " observation"],
    stratum: Int[np.ndarray, " observation"],
    used: Bool[np.ndarray, " observation"],
    bins: Bins,
) -> Binned:
    """Bin each stratum by itself. Bins are [a, b) with the last closed, and empty ones are left out."""
    order = np.flatnonzero(used)
    order = order[np.lexsort((x[order], stratum[order]))]
    index, parts, made = np.full(len(x), -1), [], 0
    for rows in np.split(order, np.flatnonzero(np.diff(stratum[order])) + 1):
        values = x[rows]
        edges, place = _assign(values, bins)
        kept, first, count = np.unique(place, return_index=True, return_counts=True)
        index[rows] = made + np.repeat(np.arange(len(kept)), count)
        made += len(kept)
        parts.append(
            {
                "stratum": np.full(len(kept), stratum[rows[0]]),
                "bin": np.arange(1, len(kept) + 1),
                "left": edges[kept],
                "right": edges[kept + 1],
                "x": (values[first + (count - 1) // 2] + values[first + count // 2]) / 2,
                "n": count,
            }
        )
    return Binned(pd.DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}), index)


def _assign(
    x: Float[np.ndarray, " record"], bins: Bins
) -> tuple[Float[np.ndarray, " edge"], Int[np.ndarray, " record"]]:
    """The edges for these sorted values, and each value's bin."""
    if isinstance(bins, Integral) or (isinstance(bins, str) and bins == "auto"):
        values, counts = np.unique(x, return_counts=True)
        cuts = _automatic(values, counts) if bins == "auto" else _counted(values, counts, bins)
        edges = np.r_[values[0], (values[cuts - 1] + values[cuts]) / 2, values[-1]]
        return edges, np.searchsorted(values[cuts], x, side="right")
    edges = np.asarray([] if isinstance(bins, str) else bins, float)
    if edges.ndim != 1 or not edges.size or not (np.diff(edges) > 0).all() or np.isnan(edges).any():
        raise ValueError(f'bins={bins!r} is not "auto", a number of bins, or a list of increasing edges.')
    edges = edges[np.isfinite(edges)]
    edges = np.r_[x[:1][x[:1] < edges[:1].min(initial=np.inf)], edges]
    if x[-1] > edges[-1] or len(edges) == 1:
        edges = np.r_[edges, x[-1]]
    return edges, np.searchsorted(edges[1:-1], x, side="right")


def _automatic(values: Float[np.ndarray, " distinct"], counts: Int[np.ndarray, " distinct"]) -> Int[np.ndarray, " cut"]:
    total = int(counts.sum())
    if len(values) <= min(_FEW_VALUES, total / 2):
        return np.arange(1, len(values))
    most = int(np.clip(round(total**0.5 / 2), 1, _MOST_AUTOMATIC))
    solutions = optimal_cuts(values, counts, most, min(max(_LEAST_COUNT, total // (8 * most)), total))
    # Where samples cluster around nominal times, further bins would only split a cluster.
    for cuts in reversed(solutions[max(3, len(solutions) // 3) :]):
        widths = values[np.r_[cuts, len(values)] - 1] - values[np.r_[0, cuts]]
        if (values[cuts] - values[cuts - 1] > np.maximum(widths[:-1], widths[1:])).all():
            return cuts
    return solutions[-1]


def _counted(
    values: Float[np.ndarray, " distinct"], counts: Int[np.ndarray, " distinct"], bins: object
) -> Int[np.ndarray, " cut"]:
    most = require_count("bins", bins, MAX_BINS)
    if len(values) <= most:
        return np.arange(1, len(values))
    return optimal_cuts(values, counts, most, int(np.clip(counts.sum() // (2 * most), 1, _LEAST_COUNT)))[-1]
