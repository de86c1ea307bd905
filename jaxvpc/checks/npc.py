"""The numerical predictive check, as a ``Check``, and the function ``npc`` that runs it."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int

from jaxvpc._numerics.either import Either, EitherScalar, namespace
from jaxvpc._numerics.quantiles import column_quantiles
from jaxvpc._numerics.ranks import extremeness, global_p_value, row_ranks
from jaxvpc._numerics.segments import labels
from jaxvpc.checks.base import Evidence, Verdict
from jaxvpc.checks.drivers.check import check, shorthand_for
from jaxvpc.checks.npde.pool import Pool, pool_size
from jaxvpc.checks.npde.records import (
    RecordCheck,
    RecordPlan,
    RecordValues,
    endpoints_of,
    first_turns,
    identifiers_of,
    seed_of,
    with_columns,
)
from jaxvpc.checks.ranges import RANGE
from jaxvpc.checks.result import Result, require_level
from jaxvpc.grouping.binning import Groups
from jaxvpc.grouping.selection import Selection, as_names, group, select
from jaxvpc.simulation.replicates import Replicates
from jaxvpc.simulation.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxvpc.plots.style import GivenAxes

_OWN_COLUMNS = ("interval", "side", "n", "expected", "observed", "lower", "median", "upper", "outside")
_INTERVALS = (0, 20, 40, 50, 60, 80, 90, 95)
_ROUNDING = 1e-9
"""A product that misses a whole number by less than this is that number."""


@dataclass(frozen=True, repr=False, eq=False)
class NPC(Result):
    """What ``npc`` returns. It describes, and has no p-value."""

    table: pd.DataFrame
    """That of ``to_frame``."""
    stratify: tuple[str, ...]
    level: float
    count: int
    """The number of replicates that were used."""
    target: str

    def to_frame(self) -> pd.DataFrame:
        """How many records lie beyond each interval, how many should, and the replicates' range.

        Returns:
            A row for each stratum, interval and side.
        """
        return self.table.copy()

    def plot(self, *, ax: "GivenAxes" = None) -> "Figure":
        """Observed over expected counts against the interval.

        Args:
            ax: A pair of matplotlib Axes for each stratum. By default, those of a new figure.

        Returns:
            The figure.
        """
        from jaxvpc.plots.npc import plot_coverage

        return plot_coverage(self.table, self.stratify, self.level, self._title(), ax)

    def _title(self) -> list[str]:
        return [f"Numerical predictive check, {self.count:,} replicates", f"Target: {self.target}"]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        key = f"lower to upper: the replicates' central {100 * self.level:g}%, row by row. A description, not a test."
        return [*self._title(), key], self.table


class NPCCounts(NamedTuple):
    """What ``describe`` gives for ``NPCCheck``: the records beyond an interval, for each row of the table."""

    expected: Float[Either, " row"]
    observed: Float[Either, " row"]
    lower: Float[Either, " row"]
    median: Float[Either, " row"]
    upper: Float[Either, " row"]
    p_value: EitherScalar | float
    """For all rows together."""


class NPCPlan(RecordPlan):
    """The chosen records in their strata."""

    strata: Groups
    stratify: tuple[str, ...] = eqx.field(static=True)
    """With the column of the endpoints in front."""


class NPCVerdict(Verdict):
    """``p_value`` is for all the counts together."""

    _: KW_ONLY
    counts: Float[Either, "dataset row"]
    """For each stratum, interval and side. The observed data are first."""


@dataclass(frozen=True, kw_only=True, eq=False)
class NPCCheck(RecordCheck[NPCPlan]):
    """The check behind ``npc``, for ``p_value``, ``describe`` and ``power``.

    Its p-value ranks all the observed counts together among the replicates', by extreme rank length. Its cells, which
    ``expected`` and ``sensitivity`` take, are the chosen records' values.

    Args:
        intervals, stratify, where, level: As for ``npc``.
        key: As for ``npc``. It cannot be traced.
    """

    intervals: Sequence[float] = _INTERVALS
    stratify: str | Sequence[str] | None = None
    where: Selection = None
    level: float = 0.95
    key: Array | None = None

    def __post_init__(self) -> None:
        require_level(self.level)
        widths = np.unique(np.asarray(self.intervals, float))
        if not widths.size or not ((widths == 0) | ((widths >= 1) & (widths < 100))).all():
            raise ValueError(f"intervals={self.intervals!r} must be on a scale of 0 to 100, as in (50, 90).")
        seed_of(self.key)  # Refuses a wrong one now.
        object.__setattr__(self, "intervals", tuple(widths.tolist()))
        object.__setattr__(self, "stratify", as_names(self.stratify, _OWN_COLUMNS))
        object.__setattr__(self, "where", copy.deepcopy(self.where))  # The caller's array may go on to change.

    def prepare(self, run: Run) -> NPCPlan:
        columns = run.columns
        names, used = columns.apart(as_names(self.stratify, _OWN_COLUMNS)), select(columns, self.where)
        return NPCPlan(
            chosen=np.flatnonzero(used),
            identifiers=identifiers_of(columns),
            endpoints=endpoints_of(columns),
            strata=group(columns, used, names, None),
            stratify=names,
        )

    def gather(self, plan: NPCPlan, run: Run) -> Pool:
        size = pool_size(run)
        if not self._ranks_beyond(size + 1).all():
            widest = self.intervals[-1]
            least = int(np.ceil(200 / (100 - widest) - _ROUNDING)) - 1
            raise ValueError(f"An interval of {widest:g}% needs at least {least:,} replicates, and {size:,} are used.")
        return Pool.of(run, size, plan.endpoints, seed_of(self.key))

    def compare(self, plan: NPCPlan, observed: RecordValues, replicated: Pool) -> NPCVerdict:
        # A record's prediction interval is the middle ranks among all data sets, the observed one included.
        xp, order, size = namespace(replicated.completed), plan.strata.order, replicated.size + 1
        values = xp.concatenate([replicated.completion.observed(observed)[:, None], replicated.completed], axis=1)
        ranks = row_ranks(values[order], first_turns(replicated.completion.seed, 0, len(order), size))
        beyond = self._ranks_beyond(size).tolist()
        sides = (flags for count in beyond for flags in (ranks < count, ranks >= size - count))
        counts = xp.stack([_count_in_strata(flags, plan.strata) for flags in sides], axis=1)
        counts = counts.reshape(-1, size).T.astype(float)
        return NPCVerdict(global_p_value(extremeness(counts, self.alternative)), counts=counts)

    def describe(self, evidence: Evidence[NPCPlan]) -> NPCCounts:
        counts, tail = cast(NPCVerdict, evidence.verdict).counts, (1 - self.level) / 2
        lower, median, upper = column_quantiles(counts[1:], np.array([tail, 0.5, 1 - tail]), "inverted_cdf")
        records, beyond = np.diff(evidence.plan.strata.bounds), np.repeat(self._ranks_beyond(len(counts)), 2)
        expected = np.outer(records, beyond).ravel() / len(counts)
        # A NaN has a rank, but not one to count.
        xp = namespace(counts)
        observed = xp.where(xp.isnan(evidence.observed.values).any(), np.nan, counts[0])
        return NPCCounts(expected, observed, lower, median, upper, evidence.verdict.p_value)

    def result(self, evidence: Evidence[NPCPlan], description: NPCCounts) -> NPC:
        run, strata, intervals = evidence.run, evidence.plan.strata, np.repeat(self.intervals, 2)
        stratum = np.repeat(np.arange(len(strata.table)), len(intervals))
        counts = {name: getattr(description, name).astype(int) for name in RANGE}
        columns = {
            "interval": np.tile(intervals, len(strata.table)),
            "side": ["below", "above"] * (len(stratum) // 2),
            "n": np.diff(strata.bounds)[stratum],
            "expected": description.expected,
            **counts,
            "outside": (counts["observed"] < counts["lower"]) | (counts["observed"] > counts["upper"]),
        }
        table = with_columns(strata.table, stratum, columns)
        return NPC(table, evidence.plan.stratify, self.level, evidence.replicated.size, run.source.label)

    def __str__(self) -> str:
        return "the NPC"

    def _ranks_beyond(self, size: int) -> Int[np.ndarray, " interval"]:
        """How many of ``size`` ranks lie on each side of each interval."""
        return np.floor(size * (100 - np.array(self.intervals)) / 200 + _ROUNDING).astype(int)


def _count_in_strata(flags: Bool[Either, "chosen dataset"], strata: Groups) -> Int[Either, "stratum dataset"]:
    """The rows are in the strata's order."""
    if isinstance(flags, np.ndarray):
        return np.add.reduceat(flags, strata.bounds[:-1], dtype=np.int32)
    stratum = labels(strata.bounds)
    return jax.ops.segment_sum(flags.astype(np.int32), stratum, len(strata.table), indices_are_sorted=True)


@shorthand_for(NPCCheck)
def npc(
    replicates: Replicates,
    *,
    intervals: Sequence[float] = _INTERVALS,
    stratify: str | Sequence[str] | None = None,
    where: Selection = None,
    level: float = 0.95,
    key: Array | None = None,
) -> NPC:
    """Count the records below and above their own prediction intervals, in the data and in each replicate.

    Args:
        replicates: With the observed data in their study.
        intervals: The central share that each interval holds, from 0 to 100.
        stratify, where: As in ``vpc``.
        level: The share of the replicates in each count's range.
        key: As in ``npde``: censored values are imputed, and ties broken, in all data sets alike.

    Returns:
        The counts, each with the replicates' range.
    """
    options = NPCCheck(intervals=intervals, stratify=stratify, where=where, level=level, key=key)
    return cast(NPC, check(replicates, options))
