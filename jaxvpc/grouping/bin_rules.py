"""The ways to cut one stratum into bins. None splits equal values of what it cuts by."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Float, Int

from jaxvpc.errors import require_count
from jaxvpc.grouping.kmeans import optimal_cuts

MAX_BINS = 200
_FEW_VALUES = 20
"""Up to this many distinct values, such as nominal times, "auto" gives each its own bin."""
_MOST_AUTOMATIC = 15
"""The most bins that "auto" makes by k-means."""
_LEAST_COUNT = 10
"""The records that a bin should hold for its percentiles to mean something."""

SortedX = Float[np.ndarray, " record"]
"""What one stratum is binned by, in rising order."""
DistinctX = Float[np.ndarray, " distinct"]
Frequencies = Int[np.ndarray, " distinct"]
"""How many records have each distinct value."""
Cuts = Int[np.ndarray, " cut"]
"""The positions, among the distinct values, at which the second and later bins start."""
ColumnLookup = Callable[[str], pd.Series]
"""From a column's name to its values on one stratum's records, in the order of x."""


class Assignment(NamedTuple):
    """One stratum's bins, some of which may be empty, and the bin that each record goes to."""

    left: Float[np.ndarray, " bin"]
    place: Int[np.ndarray, " record"]
    right: Float[np.ndarray, " bin"]


class Rule(abc.ABC):
    """A way to cut one stratum into bins."""

    @abc.abstractmethod
    def assign(self, x: SortedX, column: ColumnLookup, right: bool) -> Assignment:
        """Put one stratum's records into bins.

        Args:
            x: What the records are binned by, in rising order.
            column: Gives any other column for the same records.
            right: Whether a value on an edge goes to the bin below it.

        Returns:
            The bins' edges, and each record's bin.
        """


StratumBins = Literal["auto"] | int | Sequence[float] | ArrayLike | Rule
"""How to bin one stratum: automatically, into so many bins, at these edges, or by a rule."""
Bins = StratumBins | Mapping[Any, StratumBins]
"""The option ``bins=``: the same for all strata, or a mapping from each stratum's value, of whatever type that is."""


def as_rule(bins: StratumBins) -> Rule:
    """The rule that a value of ``bins=`` stands for."""
    if isinstance(bins, Rule):
        return bins
    if isinstance(bins, str) and bins == "auto":
        return _Automatic()
    if isinstance(bins, Integral):
        return _Balanced(require_count("bins", bins, MAX_BINS))
    return _Edges(_increasing(bins))


def _increasing(values: object) -> Float[np.ndarray, " edge"]:
    """The finite values of a list of edges or centres, which must rise."""
    # A misspelt word, or a rule's class that was not called, gets the same message as an empty list.
    array = np.asarray([] if isinstance(values, str | type) else values, float)
    if array.ndim != 1 or not array.size or not (np.diff(array) > 0).all() or np.isnan(array).any():
        raise ValueError(f'bins={values!r} is not "auto", a number of bins, a rule, or a list of increasing edges.')
    return array[np.isfinite(array)]


def _between(x: SortedX, edges: Float[np.ndarray, " edge"], right: bool) -> Assignment:
    """The bins between these edges. Values beyond either end get an outer bin."""
    if not edges.size or x[0] < edges[0]:
        edges = np.r_[x[0], edges]
    if x[-1] > edges[-1] or len(edges) == 1:
        edges = np.r_[edges, x[-1]]
    return Assignment(edges[:-1], np.searchsorted(edges[1:-1], x, side="left" if right else "right"), edges[1:])


@dataclass(frozen=True, eq=False)
class _Edges(Rule):
    """The rule for a list of edges."""

    edges: Float[np.ndarray, " edge"]

    def assign(self, x: SortedX, column: ColumnLookup, right: bool) -> Assignment:
        return _between(x, self.edges, right)


class _InGaps(Rule):
    """A rule whose edges lie midway between neighbouring values, so that no value is on an edge."""

    @abc.abstractmethod
    def cuts(self, values: DistinctX, counts: Frequencies) -> Cuts:
        """Where to cut, given the distinct values in rising order and how many records have each."""

    def assign(self, x: SortedX, column: ColumnLookup, right: bool) -> Assignment:
        values, counts = np.unique(x, return_counts=True)
        cuts = self.cuts(values, counts)
        edges = np.r_[values[0], (values[cuts - 1] + values[cuts]) / 2, values[-1]]
        return Assignment(edges[:-1], np.searchsorted(values[cuts], x, side="right"), edges[1:])


class _Automatic(_InGaps):
    """The rule for "auto": a bin for each value if they are few and repeated, and otherwise k-means."""

    def cuts(self, values: DistinctX, counts: Frequencies) -> Cuts:
        total = int(counts.sum())
        if len(values) <= min(_FEW_VALUES, total / 2):
            return np.arange(1, len(values))
        most = int(np.clip(round(total**0.5 / 2), 1, _MOST_AUTOMATIC))
        least_count = min(max(_LEAST_COUNT, total // (8 * most)), total)
        solutions = optimal_cuts(values, counts, most, least_count)
        # Where samples cluster around nominal times, further bins would only split a cluster. So take the finest
        # solution, if it is not very coarse, in which every gap is wider than the bins on both sides of it.
        for cuts in reversed(solutions[max(3, len(solutions) // 3) :]):
            widths = values[np.r_[cuts, len(values)] - 1] - values[np.r_[0, cuts]]
            if (values[cuts] - values[cuts - 1] > np.maximum(widths[:-1], widths[1:])).all():
                return cuts
        return solutions[-1]


@dataclass(frozen=True)
class _Counted:
    """What the rules that take a number of bins share."""

    count: int

    def __post_init__(self) -> None:
        require_count("bins", self.count, MAX_BINS)


class KMeans(_Counted, _InGaps):
    """Bins with the least sum of squares about their means: Fisher's or Jenks's natural breaks.

    Args:
        count: The number of bins in each stratum. There are fewer if it has fewer distinct values.
    """

    def _least_count(self, total: int) -> int:
        return 1

    def cuts(self, values: DistinctX, counts: Frequencies) -> Cuts:
        if len(values) <= self.count:
            return np.arange(1, len(values))
        return optimal_cuts(values, counts, self.count, self._least_count(int(counts.sum())))[-1]


class _Balanced(KMeans):
    """The rule for a plain number of bins: k-means, but with no bin of only a few outlying records."""

    def _least_count(self, total: int) -> int:
        return int(np.clip(total // (2 * self.count), 1, _LEAST_COUNT))


class EqualCount(_Counted, _InGaps):
    """Bins with equal numbers of records. Equal values all go where their middle one would.

    Args:
        count: The number of bins in each stratum. Ties may leave fewer.
    """

    def cuts(self, values: DistinctX, counts: Frequencies) -> Cuts:
        # Each value's mid-rank as a share of the records, times the bins, in whole numbers so that nothing rounds.
        place = self.count * (2 * np.cumsum(counts) - counts - 1) // (2 * counts.sum())
        return np.flatnonzero(np.diff(place)) + 1


class EqualWidth(_Counted, Rule):
    """Bins of one width, from the least value to the greatest.

    Args:
        count: The number of bins in each stratum. Empty ones are dropped.
    """

    def assign(self, x: SortedX, column: ColumnLookup, right: bool) -> Assignment:
        return _between(x, np.unique(np.linspace(x[0], x[-1], self.count + 1)), right)


@dataclass(frozen=True, eq=False)
class Centres(Rule):
    """Each record goes to the nearest of some given values, such as the nominal times.

    Args:
        values: The centres, in increasing order.
    """

    values: Sequence[float] | ArrayLike

    def assign(self, x: SortedX, column: ColumnLookup, right: bool) -> Assignment:
        centres = _increasing(self.values)
        edges = np.r_[min(x[0], centres[0]), (centres[:-1] + centres[1:]) / 2, max(x[-1], centres[-1])]
        return _between(x, edges, right)


@dataclass(frozen=True)
class ByColumn(Rule):
    """One bin for each value of a column. The edges are each bin's least and greatest x.

    Args:
        column: The name of a column with no empty cell, such as the nominal time.
    """

    column: str

    def assign(self, x: SortedX, column: ColumnLookup, right: bool) -> Assignment:
        label, _ = pd.factorize(column(self.column))
        summary = pd.Series(x).groupby(label).agg(["min", "median", "max"]).sort_values("median", kind="stable")
        place_of_label = np.argsort(summary.index.to_numpy())
        return Assignment(summary["min"].to_numpy(), place_of_label[label], summary["max"].to_numpy())
