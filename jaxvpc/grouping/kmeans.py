"""Optimal k-means in one dimension (Fisher, 1958), by dynamic programming."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int, Num

from jaxvpc.study.events import repeat_index

MAX_CUTS = 4096
"""The most places that are tried for a cut. Up to this many distinct values, the solution is exact."""

_Places = Int[np.ndarray, " _trial"]
_Cost = Callable[[_Places, _Places], Float[np.ndarray, " _trial"]]
"""The sum of squares of the group between each start and stop; infinite if it has too few records."""


def optimal_cuts(
    values: Float[np.ndarray, " distinct"], counts: Int[np.ndarray, " distinct"], most: int, least_count: int
) -> list[Int[np.ndarray, " _cut"]]:
    """The best cuts into 1, 2, ... up to ``most`` groups of at least ``least_count`` records, as far as there are any.

    ``values`` rise, and ``counts`` records have each. A solution holds the positions in ``values`` at which the second
    and later groups start, and has the least sum of squares about the groups' means.
    """
    # Running totals give any group's sum of squares by two subtractions. Centring keeps those accurate.
    centred = values - np.average(values, weights=counts)
    n, total, squares = (np.r_[0, np.cumsum(counts * centred**power)] for power in range(3))
    places = _candidates(values, n)
    n, total, squares = n[places], total[places], squares[places]

    def cost(start: _Places, stop: _Places) -> Float[np.ndarray, " _trial"]:
        size = n[stop] - n[start]
        within = squares[stop] - squares[start] - (total[stop] - total[start]) ** 2 / np.maximum(size, 1)
        return np.where(size >= least_count, np.maximum(within, 0), np.inf)

    stops = np.arange(len(places))
    # best[i] is the least cost of all before place i. choices[k][i] is where the last of k + 2 groups then starts.
    best, choices = cost(np.zeros_like(stops), stops), []
    solutions = [np.zeros(0, int)]
    while len(solutions) < most:
        best, choice = _add_group(best, cost)
        if np.isinf(best[-1]):
            break
        choices.append(choice)
        cuts = [stops[-1]]
        for choice in reversed(choices):
            cuts.append(choice[cuts[-1]])
        solutions.append(places[cuts[:0:-1]])
    return solutions


def _candidates(
    values: Float[np.ndarray, " distinct"], cumulative: Num[np.ndarray, " bound"]
) -> Int[np.ndarray, " place"]:
    """The places to try: both ends and every gap; or, past ``MAX_CUTS``, the widest gaps and even quantiles."""
    if len(values) <= MAX_CUTS:
        return np.arange(len(values) + 1)
    widest = np.argpartition(np.diff(values), -MAX_CUTS // 2)[-MAX_CUTS // 2 :] + 1
    return np.union1d(widest, np.searchsorted(cumulative, np.linspace(0, cumulative[-1], MAX_CUTS // 2)))


def _add_group(
    best: Float[np.ndarray, " place"], cost: _Cost
) -> tuple[Float[np.ndarray, " place"], Int[np.ndarray, " place"]]:
    """With one more group: the least cost up to each place, and where the last group then starts.

    That start never moves left as the stop moves right. So the stops are solved by bisection, a level at a time, and
    each tries only the starts between those of its two solved neighbours.
    """
    size = len(best)
    improved, choice = np.full(size, np.inf), np.zeros(size, int)
    stride = 1 << size.bit_length()
    while stride := stride // 2:
        stop = np.arange(stride, size, 2 * stride)
        if not stop.size:
            continue
        low = choice[stop - stride]
        high = np.where(stop + stride < size, choice[np.minimum(stop + stride, size - 1)], size)
        widths = np.maximum(np.minimum(high, stop - 1) - low, 0) + 1
        # All trials of this level in one flat array, with the stop that each belongs to.
        owner, number = repeat_index(widths)
        start = low[owner] + number - 1
        trial = best[start] + cost(start, stop[owner])
        improved[stop] = np.minimum.reduceat(trial, np.cumsum(widths) - widths)
        winners = np.flatnonzero(trial == improved[stop][owner])
        choice[stop] = start[winners[np.searchsorted(owner[winners], np.arange(len(stop)))]]
    return improved, choice
