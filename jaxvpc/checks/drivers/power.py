"""How often checks reject, over many simulated data sets."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxvpc._numerics.random import as_key, safe_to_fold
from jaxvpc._numerics.unstable import chosen_device
from jaxvpc.checks.drivers.check import StatisticTest
from jaxvpc.checks.npde.pool import Rows
from jaxvpc.checks.npde.result import npde, npde_p_values
from jaxvpc.checks.result import Result
from jaxvpc.checks.statistics import Statistic
from jaxvpc.checks.vpc.result import vpc, vpc_p_values
from jaxvpc.errors import require_count
from jaxvpc.model.model import Model
from jaxvpc.simulation.replicates import Replicates, require_plain_study
from jaxvpc.simulation.runtime.devices import cores
from jaxvpc.simulation.runtime.tiles import run_tiles
from jaxvpc.study.reading.read import read_study
from jaxvpc.study.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BATCHED = {vpc: vpc_p_values, npde: npde_p_values}
_Z = 1.959963984540054
_LEAST_BATCHES = 10


@dataclass(frozen=True, repr=False, eq=False)
class RejectionRates(Result):
    table: pd.DataFrame
    p_values: pd.DataFrame
    """One row for each data set, and one column for each test."""
    alpha: float
    count: int
    refitted: bool

    def to_frame(self) -> pd.DataFrame:
        """For each test: the share of data sets with p ≤ alpha, and its 95% Monte Carlo interval."""
        return self.table.copy()

    def plot(self, *, ax: Any = None) -> "Figure":
        """The rejection rates, and the distributions of the p-values. ``ax`` takes two Axes."""
        from jaxvpc.plots.power import plot_power

        return plot_power(self.table, self.p_values, self.alpha, self._summary()[0][:1], ax)

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        title = f"Rejections at {self.alpha:g} in {len(self.p_values):,} data sets, against {self.count:,} replicates"
        table = self.table if self.table["undefined"].any() else self.table.drop(columns="undefined")
        return [title + ", after refitting" * self.refitted, "lower to upper: a 95% Monte Carlo interval"], table


@dataclass(frozen=True, repr=False, eq=False)
class PowerCurve(Result):
    label: str
    values: tuple[Any, ...]
    results: tuple[RejectionRates, ...]

    def to_frame(self) -> pd.DataFrame:
        """The tables of ``results``, with a column ``value``."""
        tables = pd.concat([result.table for result in self.results], keys=self.values, names=["value"])
        return tables.reset_index(0).reset_index(drop=True)

    def plot(self, *, ax: Any = None) -> "Figure":
        from jaxvpc.plots.power import plot_curves

        return plot_curves(self.to_frame(), self.label, self.results[0].alpha, ax)

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        table = self.to_frame().pivot_table("rate", "value", "test", sort=False)
        return [f"Rejection rates by {self.label}"], table.rename_axis(index=self.label, columns=None).reset_index()


def power(
    true: Model,
    assumed: Model,
    *,
    design: Study,
    checks: Any,
    key: Any,
    datasets: int = 1000,
    count: int = 1000,
    alpha: float = 0.05,
    subjects: int | None = None,
    refit: Callable[[Model, Study], Model] | None = None,
    progress: bool | None = None,
) -> RejectionRates:
    """Simulate data sets from ``true``, censor them at the design's limits, and check ``assumed`` against each.

    Args:
        checks: One check, a list, or a dict by name. A check is a statistic; ``vpc`` or ``npde``, with any options
            bound by ``functools.partial``; or your own function from ``Replicates`` to a p-value, a result that
            has one, or a dict of p-values.
        count: The replicates behind each p-value. A twentieth as many data sets share one set of them.
        subjects: Repeat or cut the design's subjects to this number.
        refit: ``refit(assumed, study)`` returns the model to check against that data set, with replicates of its own.
    """
    require_count("datasets", datasets, 10**7)
    require_count("count", count, 10**7)
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} must lie between 0 and 1, as in 0.05.")
    named = {name: StatisticTest(one) if isinstance(one, Statistic) else one for name, one in _named(checks).items()}
    require_plain_study(design)
    design = design if subjects is None else _resized(design, require_count("subjects", subjects, 10**6))
    data_key, reference_key = jax.random.split(safe_to_fold(as_key(key)))
    simulated = Replicates(true, design, key=data_key, count=datasets, progress=False)
    batch = 1 if refit else max(count // 20, 1)
    parts = []
    disable = None if progress is None else not progress
    with tqdm(total=datasets, unit=" data sets", delay=0 if progress else 2, leave=False, disable=disable) as bar:
        for number, y in enumerate(simulated.batches(batch)):
            model = refit(assumed, design.with_observations(y[0])) if refit else assumed
            own = jax.random.fold_in(reference_key, number)
            replicates = Replicates(model, design.with_observations(y[0]), key=own, count=count, progress=False)
            columns: dict[str, np.ndarray] = {}
            for name, one in named.items():
                tests = _p_values(one, replicates, y)
                columns |= {f"{name}: {test}" if test else name: values for test, values in tests.items()}
            parts.append(pd.DataFrame(columns))
            bar.update(len(y))
    p_values = pd.concat(parts, ignore_index=True)
    return RejectionRates(_rates(p_values, alpha, batch, count), p_values, alpha, count, refit is not None)


def power_curve(
    function: Callable[[Any], RejectionRates], values: Sequence[Any], *, label: str = "value"
) -> PowerCurve:
    """``power`` at each value of a parameter, or each number of subjects: ``function(value)`` calls it."""
    values = tuple(values)
    if not values:
        raise ValueError("power_curve needs at least one value.")
    return PowerCurve(label, values, tuple(map(function, values)))


def _named(checks: Any) -> dict[str, Any]:
    if isinstance(checks, Mapping):
        named = {str(name): one for name, one in checks.items()}
    else:
        listed = list(checks) if isinstance(checks, Sequence) else [checks]
        named = {getattr(getattr(one, "func", one), "__name__", str(one)): one for one in listed}
        if len(named) < len(listed):
            raise ValueError("Two checks have one name. Pass a dict of them.")
    if not named or not all(
        isinstance(one, Statistic) or (callable(one) and not isinstance(one, type)) for one in named.values()
    ):
        raise TypeError("checks= takes statistics such as Mean(), vpc, npde, or functions of Replicates.")
    return named


def _p_values(one: Any, replicates: Replicates, y: Rows) -> dict[str, np.ndarray]:
    function, options = (one.func, one.keywords) if isinstance(one, functools.partial) and not one.args else (one, {})
    test: Callable[[int], Mapping[str, Any]]
    if isinstance(one, StatisticTest):
        test, threads = one.p_values(replicates, y), 1
    elif function is vpc or function is npde:
        arguments = inspect.signature(function).bind(replicates, **options)
        arguments.apply_defaults()
        test, threads = _BATCHED[function](y=y, **arguments.arguments), cores() if function is npde else 1
    else:
        test, threads = lambda index: _as_p_values(one(replicates.with_observations(y[index]))), 1

    def work(index: int) -> dict[str, np.ndarray]:
        return {name: np.array([np.nan if p is None else p], float) for name, p in test(index).items()}

    return run_tiles(work, count=len(y), tile=1, devices=[chosen_device()] * threads, progress=False)


def _as_p_values(result: Any) -> Mapping[str, Any]:
    tests = result if isinstance(result, Mapping) else {"": getattr(result, "p_value", result)}
    for p in tests.values():
        is_number = isinstance(p, Real | jax.Array) and not isinstance(p, bool) and not np.ndim(p)  # type: ignore[arg-type]
        if p is not None and (not is_number or p < 0 or p > 1):
            raise TypeError(
                f"A check returned {type(p).__name__} {p!s:.40}, and not a p-value. Wrap a function of y in Custom."
            )
    return tests


def _resized(design: Study, subjects: int) -> Study:
    records, subject = design.records, design.design.records.subject
    for name, limit in zip(("LLOQ", "ULOQ"), design.design.known_limits(), strict=True):
        records[name] = np.nan
        records.loc[design.design.records.observed, name] = np.where(np.isinf(limit), np.nan, limit)
    copies = -(-subjects // len(design.subjects))
    label = (np.arange(copies)[:, None] * len(design.subjects) + subject).ravel() + 1
    records = records.iloc[np.tile(np.arange(len(records)), copies)].assign(ID=label)[label <= subjects]
    return read_study(records.drop(columns=["DV", "CENS", "BLQ"], errors="ignore"))


def _rates(p_values: pd.DataFrame, alpha: float, batch: int, count: int) -> pd.DataFrame:
    """Wilson's interval, widened because data sets that share their replicates tend to agree."""
    rejected, size = p_values <= round(alpha, 12), len(p_values)
    rate = rejected.mean().to_numpy()
    widening = np.full(len(rate), 1 + (batch - 1) / (count + 2))
    if size >= _LEAST_BATCHES * batch > _LEAST_BATCHES:
        residuals = (rejected - rate).groupby(np.arange(size) // batch).sum()
        measured = len(residuals) * residuals.var().to_numpy() / np.maximum(size * rate * (1 - rate), 1e-300)
        widening = np.maximum(widening, measured)
    weight = _Z**2 * widening / size
    centre, reach = rate + weight / 2, np.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    interval = {"lower": np.maximum(centre - reach, 0) / (1 + weight), "upper": (centre + reach) / (1 + weight)}
    return pd.DataFrame(
        {"test": p_values.columns, "rate": rate, **interval, "undefined": p_values.isna().sum().to_numpy()}
    )
