"""The numerical predictive check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxvpc._numerics.ranks import row_ranks
from jaxvpc.checks.npde.pool import Completion, pool_size, seed_of
from jaxvpc.checks.ranges import range_table
from jaxvpc.checks.result import Result, require_level
from jaxvpc.grouping.selection import as_names, group, select
from jaxvpc.simulation.replicates import Replicates, run_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OWN_COLUMNS = ("interval", "side", "n", "expected", "observed", "lower", "median", "upper", "outside")


@dataclass(frozen=True, repr=False, eq=False)
class NPC(Result):
    table: pd.DataFrame
    stratify: tuple[str, ...]
    level: float
    count: int
    """The number of replicates that were used."""
    target: str

    def to_frame(self) -> pd.DataFrame:
        """For each interval and side: how many records lie beyond it, how many should, and the replicates' range."""
        return self.table.copy()

    def plot(self, *, ax: Any = None) -> "Figure":
        """Observed over expected counts against the interval. ``ax`` takes a pair of Axes for each stratum."""
        from jaxvpc.plots.npc import plot_coverage

        return plot_coverage(self.table, self.stratify, self.level, self._title(), ax)

    def _title(self) -> list[str]:
        return [f"Numerical predictive check, {self.count:,} replicates", f"Target: {self.target}"]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        note = f"lower to upper: the replicates' central {100 * self.level:g}%, row by row. A description, not a test."
        return [*self._title(), note], self.table


def npc(
    replicates: Replicates,
    *,
    intervals: Sequence[float] = (0, 20, 40, 50, 60, 80, 90, 95),
    stratify: str | Sequence[str] | None = None,
    where: Any = None,
    level: float = 0.95,
    key: Any = None,
) -> NPC:
    """Count the records below and above their own prediction intervals, in the data and in each replicate.

    Args:
        intervals: The central share that each interval holds, from 0 to 100.
        stratify, where: As in ``vpc``.
        level: The share of the replicates in each count's range.
        key: As in ``npde``: censored values are imputed, and ties broken, in all data sets alike.
    """
    run = run_of(replicates)
    columns, study = run.columns, replicates.study
    study.require_observations()
    require_level(level)
    widths = np.unique(np.asarray(intervals, float))
    if not widths.size or not ((widths >= 0) & (widths < 100)).all() or ((widths > 0) & (widths < 1)).any():
        raise ValueError(f"intervals={intervals!r} must be on a scale of 0 to 100, as in (50, 90).")
    names = columns.apart(as_names(stratify, _OWN_COLUMNS))
    groups = group(columns, select(columns, where), names, None)
    pool, seed = np.asarray(run.first(pool_size(run)).values(), float), seed_of(key)
    size = len(pool) + 1
    beyond = np.floor(size * (100 - widths) / 200 + 1e-9).astype(int)
    if not beyond.all():
        least = int(np.ceil(200 / (100 - widths[-1]) - 1e-9)) - 1
        raise ValueError(
            f"An interval of {widths[-1]:g}% needs at least {least:,} replicates, and {size - 1:,} are used."
        )
    complete = Completion(run, pool, seed)
    y = np.r_[complete(np.array(study.dv, float)[None], -1, np.asarray(study.censored)[None]), complete(pool, 0)]
    start = np.random.default_rng([*seed, 0, 1]).integers(size, size=len(groups.order))
    ranks = row_ranks(y[:, groups.order].T, start)
    flags = (side for count in beyond for side in (ranks < count, ranks >= size - count))
    counts = (
        np.stack([np.add.reduceat(x, groups.bounds[:-1], dtype=np.int32) for x in flags], axis=1).reshape(-1, size).T
    )

    strata, cells = len(groups.table), 2 * len(widths)
    n = np.repeat(np.diff(groups.bounds), cells)
    table = groups.table.iloc[np.repeat(np.arange(strata), cells)].reset_index(drop=True)
    table = table.assign(interval=np.tile(np.repeat(widths, 2), strata), side=["below", "above"] * (len(n) // 2), n=n)
    table = table.assign(expected=n * np.tile(np.repeat(beyond, 2), strata) / size)
    table = table.join(range_table(counts[0], counts[1:].astype(float), level, "inverted_cdf").astype(int))
    table["outside"] = ~table["observed"].between(table["lower"], table["upper"])
    return NPC(table, names, level, size - 1, run.source.label)
