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
_FEW_VALUES, _MOST_AUTOMATIC, _LEAST_COUNT = 20, 15, 10

Sorted = Float[np.ndarray, " record"]
Distinct = Float[np.ndarray, " distinct"]
Counts = Int[np.ndarray, " distinct"]
Cuts = Int[np.ndarray, " cut"]


class Assigned(NamedTuple):
    left: Float[np.ndarray, " bin"]
    place: Int[np.ndarray, " record"]
    right: Float[np.ndarray, " bin"]


class Rule(abc.ABC):
    @abc.abstractmethod
    def assign(self, x: Sorted, column: Callable[[str], pd.Series], right: bool) -> Assigned:
        """With ``right``, a value on an edge goes to the bin below it."""


Bins = Literal["auto"] | int | Sequence[float] | ArrayLike | Rule | Mapping[Any, Any]


def as_rule(bins: Any) -> Rule:
    if isinstance(bins, Rule):
        return bins
    if isinstance(bins, str) and bins == "auto":
        return _Automatic()
    return _Balanced(bins) if isinstance(bins, Integral) else _Edges(_increasing(bins))  # type: ignore[arg-type]


def _increasing(values: Any) -> Float[np.ndarray, " edge"]:
    array = np.asarray([] if isinstance(values, str | type) else values, float)
    if array.ndim != 1 or not array.size or not (np.diff(array) > 0).all() or np.isnan(array).any():
        raise ValueError(f'bins={values!r} is not "auto", a number of bins, a rule, or a list of increasing edges.')
    return array[np.isfinite(array)]


def _between(x: Sorted, edges: Float[np.ndarray, " edge"], right: bool) -> Assigned:
    """Values beyond the edges get outer bins."""
    edges = np.r_[x[:1][x[:1] < edges[:1].min(initial=np.inf)], edges]
    if x[-1] > edges[-1] or len(edges) == 1:
        edges = np.r_[edges, x[-1]]
    return Assigned(edges[:-1], np.searchsorted(edges[1:-1], x, side="left" if right else "right"), edges[1:])


@dataclass(frozen=True, eq=False)
class _Edges(Rule):
    edges: Float[np.ndarray, " edge"]

    def assign(self, x: Sorted, column: Callable[[str], pd.Series], right: bool) -> Assigned:
        return _between(x, self.edges, right)


class _InGaps(Rule):
    @abc.abstractmethod
    def cuts(self, values: Distinct, counts: Counts) -> Cuts:
        """The distinct values at which the later bins start."""

    def assign(self, x: Sorted, column: Callable[[str], pd.Series], right: bool) -> Assigned:
        values, counts = np.unique(x, return_counts=True)
        cuts = self.cuts(values, counts)
        edges = np.r_[values[0], (values[cuts - 1] + values[cuts]) / 2, values[-1]]
        return Assigned(edges[:-1], np.searchsorted(values[cuts], x, side="right"), edges[1:])


class _Automatic(_InGaps):
    def cuts(self, values: Distinct, counts: Counts) -> Cuts:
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


@dataclass(frozen=True)
class _Counted:
    count: int

    def __post_init__(self) -> None:
        require_count("bins", self.count, MAX_BINS)


class KMeans(_Counted, _InGaps):
    """``count`` bins with the least sum of squares about their means: Fisher's or Jenks's natural breaks."""

    def least(self, total: int) -> int:
        return 1

    def cuts(self, values: Distinct, counts: Counts) -> Cuts:
        if len(values) <= self.count:
            return np.arange(1, len(values))
        return optimal_cuts(values, counts, self.count, self.least(int(counts.sum())))[-1]


class _Balanced(KMeans):
    def least(self, total: int) -> int:
        return int(np.clip(total // (2 * self.count), 1, _LEAST_COUNT))


class EqualCount(_Counted, _InGaps):
    """``count`` bins with equal numbers of records. Equal values go where their middle one would."""

    def cuts(self, values: Distinct, counts: Counts) -> Cuts:
        place = self.count * (2 * np.cumsum(counts) - counts - 1) // (2 * counts.sum())
        return np.flatnonzero(np.diff(place)) + 1


class EqualWidth(_Counted, Rule):
    """``count`` bins of one width, from the least value to the greatest."""

    def assign(self, x: Sorted, column: Callable[[str], pd.Series], right: bool) -> Assigned:
        return _between(x, np.unique(np.linspace(x[0], x[-1], self.count + 1)), right)


@dataclass(frozen=True, eq=False)
class Centres(Rule):
    """Each record goes to the nearest of these increasing values."""

    values: Sequence[float] | ArrayLike

    def assign(self, x: Sorted, column: Callable[[str], pd.Series], right: bool) -> Assigned:
        centres = _increasing(self.values)
        edges = np.r_[min(x[0], centres[0]), (centres[:-1] + centres[1:]) / 2, max(x[-1], centres[-1])]
        return _between(x, edges, right)


@dataclass(frozen=True)
class ByColumn(Rule):
    """One bin for each value of a column, such as the nominal time. The edges are each bin's least and greatest x."""

    column: str

    def assign(self, x: Sorted, column: Callable[[str], pd.Series], right: bool) -> Assigned:
        label, _ = pd.factorize(column(self.column))
        summary = pd.Series(x).groupby(label).agg(["min", "median", "max"]).sort_values("median", kind="stable")
        return Assigned(
            summary["min"].to_numpy(), np.argsort(summary.index.to_numpy())[label], summary["max"].to_numpy()
        )
