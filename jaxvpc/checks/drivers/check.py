"""The predictive check of one statistic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc._numerics.quantiles import Method, column_quantiles
from jaxvpc._numerics.ranks import Alternative, extremeness, global_p_value
from jaxvpc._pinning.snapshot import Snapshot
from jaxvpc.checks.individuals.estimates import Shrinkage, given_or_estimated
from jaxvpc.checks.result import Result, number, require_level
from jaxvpc.checks.statistics import Count, Custom, Statistic
from jaxvpc.errors import require_choice
from jaxvpc.simulation.replicates import Replicates, require_replicates
from jaxvpc.simulation.runtime.kernels import tile_function
from jaxvpc.simulation.sources import Simulated
from jaxvpc.simulation.targets import Conditional
from jaxvpc.study.study import Study, censor
from jaxvpc.summaries.residuals import residual_rule
from jaxvpc.summaries.units import Units

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RANGE = ("observed", "lower", "median", "upper")


@dataclass(frozen=True)
class CheckSettings:
    statistic: Statistic
    level: float
    alternative: Alternative
    count: int
    target: str


@dataclass(frozen=True, repr=False, eq=False)
class Check(Result):
    """``observed``, ``lower``, ``median`` and ``upper`` are numbers, or arrays for several groups or elements."""

    settings: CheckSettings
    cells: pd.DataFrame
    """The group and element of each value, and its number of records or subjects."""
    table: pd.DataFrame
    values: Float[np.ndarray, "replicate cell"]
    """The statistic of each replicate."""
    p_value: float | None
    """For all values together. None under effects that were estimated from the same data."""
    records: pd.DataFrame | None
    """For a count, the observations behind it."""
    shrinkage: Shrinkage | None
    """Under the conditional target."""
    notes: tuple[str, ...]

    def _column(self, name: str) -> Any:
        values = self.table[name].to_numpy(copy=True)
        return values.item() if len(values) == 1 else values

    observed = property(lambda self: self._column("observed"))
    lower = property(lambda self: self._column("lower"))
    median = property(lambda self: self._column("median"))
    upper = property(lambda self: self._column("upper"))
    outside = property(lambda self: self._column("outside"), doc="Whether the observed value is outside the range.")

    def to_frame(self) -> pd.DataFrame:
        """One row for each group and element."""
        return pd.concat([self.cells, self.table], axis=1)

    def plot(self, *, ax: Any = None, xlabel: str | None = None) -> "Figure":
        """A histogram of the replicates for each value. ``ax`` takes one Axes for each.

        More than nine values are drawn as ranges, in one Axes.
        """
        from jaxvpc.plots.check import plot_checks

        name, settings = str(self.settings.statistic), self.settings
        return plot_checks(
            self.cells,
            {f"Target: {settings.target}": (self.table, self.values)},
            level=settings.level,
            title=[f"{name}; {settings.count:,} replicates"],
            label=name if xlabel is None else xlabel,
            whole=isinstance(settings.statistic, Count),
            ax=ax,
        )

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        settings = self.settings
        lines = [
            f"{settings.statistic}; {settings.count:,} replicates",
            f"Target: {settings.target}",
            f"lower to upper: the replicates' central {100 * settings.level:g}%",
        ]
        if self.p_value is not None:
            lines.append(
                f"p = {number(self.p_value)} ({settings.alternative}{', all rows together' * (len(self.table) > 1)})"
            )
        return [*lines, *self.notes], for_printing(self.to_frame())


def for_printing(table: pd.DataFrame) -> pd.DataFrame:
    """Put each proportion beside its count, and leave out the columns that say nothing."""
    for name in RANGE:
        if f"{name}_proportion" in table:
            shares = table.pop(f"{name}_proportion")
            table[name] = [f"{count:.0f} ({share:.1%})" for count, share in zip(table[name], shares, strict=True)]
    return table.drop(columns=[name for name in ("p_value", "undefined") if not table[name].fillna(0).any()])


class _Outcome(NamedTuple):
    value: Any
    proportion: Any
    unsettled: Any


def check(
    replicates: Replicates,
    statistic: Statistic | Callable[[Any], Any],
    *,
    level: float = 0.9,
    alternative: Alternative = "two-sided",
) -> Check:
    """Set a statistic of the observed data against the same statistic of each replicate, censored alike.

    Args:
        statistic: One of the built-in statistics, or a pure JAX function of a data set.
        level: The share of the replicates in the central range.
        alternative: The direction in which the observed value counts as extreme.
    """
    require_replicates(replicates)
    require_level(level)
    require_choice("alternative", alternative, get_args(Alternative))
    statistic = as_statistic(statistic)
    study, source = replicates.study, replicates.source
    study.require_observations()
    units = statistic.units(replicates.columns)
    observed, simulated, measured = _evaluate(replicates, statistic, units)

    is_count = isinstance(statistic, Count)
    method: Method = "inverted_cdf" if is_count else "linear"
    table = ranges(observed.value, simulated.value, level, method)
    if is_count:
        table = table.astype(int).join(
            ranges(observed.proportion, simulated.proportion, level, method).add_suffix("_proportion")
        )
    shares = extremeness(np.r_[observed.value, simulated.value].astype(float), alternative)
    target = source.target if isinstance(source, Simulated) else None
    conditional, fitted = isinstance(target, Conditional), source.fitted
    table = table.assign(
        outside=(table["observed"] < table["lower"]) | (table["observed"] > table["upper"]),
        p_value=np.nan if fitted else shares[0],
        undefined=np.isnan(simulated.value).sum(axis=0),
    )

    shrinkage = None
    if fitted:
        assert isinstance(target, Conditional)
        model = replicates.simulated("Given effects").model
        shrinkage = given_or_estimated(model, study, target.eta).shrinkage
    unsettled = int(observed.unsettled.sum() + simulated.unsettled.sum())
    residuals = statistic.of == "residual"
    lacking = int(np.isnan(measured[0]).sum())
    rule = "are left out" if residuals else "stand at their limits"
    notes = {
        f"{shrinkage}. No p-value: effects fitted to these data bring the replicates close to them.": fitted,
        "The effects were estimated afresh in the observed data and in each replicate.": residuals and not conditional,
        f"{unsettled:,} of those estimates did not converge, and were used as they stood.": unsettled,
        f"Censored values {rule}, in the observed data and the replicates alike.": study.design.has_limits,
        f"{lacking:,} observed records have no residual: they are censored, or have no residual error.": lacking,
        "undefined: the replicates in which the statistic is NaN. They are left out.": table["undefined"].any(),
    }
    return Check(
        CheckSettings(statistic, level, alternative, replicates.count, source.label),
        statistic.cells(units),
        table,
        simulated.value,
        None if fitted else global_p_value(shares),
        _counted(study, statistic, units, *measured) if isinstance(statistic, Count) else None,
        shrinkage,
        tuple(note for note, applies in notes.items() if applies),
    )


def _counted(study: Study, statistic: Count, units: Units, values: Any, side: Any) -> pd.DataFrame:
    """The observations behind a count, each with the value that was counted."""
    sizes = np.diff(units.members)
    counted = np.repeat(statistic.flags(values, side)[0], sizes)
    name = "IWRES" if statistic.of == "residual" else statistic.of.upper()
    records = study.observations.iloc[units.order[counted]]
    return records.assign(**{name: np.repeat(values[0], sizes)[counted]}).sort_index()


def as_statistic(statistic: Any) -> Statistic:
    """A private copy, as the statistic is now. Those that mean the same give one object, on which a cache can key."""
    if not isinstance(statistic, Statistic):
        if isinstance(statistic, type) or not callable(statistic):
            raise TypeError(
                f"A statistic is one such as Mean() or CountBelow(1.0), or a function of y; not {statistic!r}."
            )
        statistic = Custom(statistic)
    return Snapshot(statistic).copy()


class _Rule:
    """One statistic, as a function of whole tiles."""

    def __init__(self, replicates: Replicates, statistic: Statistic, units: Units) -> None:
        design = replicates.study.design
        self.limits = limits = design.known_limits() if design.has_limits else None
        self.residuals = residual_rule(replicates.simulated("Residuals")) if statistic.of == "residual" else None

        def summarise(y: Any, side: Any) -> tuple[Any, Any]:
            values, side = units.values(y, side)
            value = statistic.reduce(values, side, units)
            return value, statistic.proportion(value, values, units) if isinstance(statistic, Count) else None

        def censored(y: Any) -> tuple[Any, Any]:
            """In the observed data's precision, so that values at a limit tie with theirs."""
            y = y.__array_namespace__().asarray(y, dtype=float)
            return (y, None) if limits is None else censor(y, limits)

        self.censored, self.reduce = tile_function(censored), tile_function(summarise, numpy=statistic.on_host)
        self.pure = lambda y: (summarise(*censored(y)), self.residuals is None)
        """With the model and the target, which decide any residuals, this decides the outcome."""

    def measure(self, y: Any, side: Any) -> tuple[Any, Any, Any]:
        y, unsettled = (y, np.zeros(len(y), int)) if self.residuals is None else self.residuals((y, side))
        return y, side, unsettled

    def outcome(self, y: Any, side: Any, unsettled: Any) -> _Outcome:
        value, proportion = self.reduce(y, side)
        return _Outcome(value, proportion, unsettled)

    def __call__(self, y: Any) -> _Outcome:
        return self.outcome(*self.measure(*self.censored(y)))


def _evaluate(replicates: Replicates, statistic: Statistic, units: Units) -> tuple[_Outcome, _Outcome, Any]:
    """The statistic of the observed data and of the replicates, and the observed units' values."""
    study, rule = replicates.study, _Rule(replicates, statistic, units)
    # Where a kernel is compiled, the observed data fill a tile, so that one kernel serves both.
    rows = 1 if rule.residuals is None and statistic.on_host else replicates.source.size
    dv, flags = (np.tile(np.asarray(x), (rows, 1)) for x in (study.dv, study.censored))
    y, side, unsettled = rule.measure(dv, None if rule.limits is None else flags)
    observed = _Outcome(*(None if x is None else np.asarray(x)[:1] for x in rule.outcome(y, side, unsettled)))
    return (
        observed,
        replicates.stack(rule, pure=rule.pure),
        units.values(np.asarray(y)[:1], None if side is None else side[:1]),
    )


class StatisticTest:
    """For ``power``: the two-sided test of one statistic, on batch after batch of data sets of one design."""

    def __init__(self, statistic: Statistic) -> None:
        self.statistic = statistic = as_statistic(statistic)
        self._reads_model = statistic.of == "residual" or "PEAK" in f"{statistic.where} {statistic.by}".upper()
        self._rule: _Rule | None = None

    def p_values(
        self, replicates: Replicates, y: Float[np.ndarray, "dataset observation"]
    ) -> Callable[[int], dict[str, float]]:
        """A function from the number of one of these data sets to its p-value."""
        # Unless it reads the model, one rule serves all batches, and so is compiled once.
        if self._rule is None or self._reads_model:
            self._rule = _Rule(replicates, self.statistic, self.statistic.units(replicates.columns))
        own, simulated = replicates.apply(self._rule, y).value, replicates.stack(self._rule).value
        return lambda index: {
            "": global_p_value(extremeness(np.r_[own[[index]], simulated].astype(float), "two-sided"))
        }


def ranges(observed: Any, simulated: Any, level: float, method: Method) -> pd.DataFrame:
    tail = (1 - level) / 2
    rows = np.r_[observed, column_quantiles(simulated, np.array([tail, 0.5, 1 - tail]), method)]
    return pd.DataFrame(rows.T, columns=list(RANGE))
