"""How often checks reject, over many simulated data sets."""

import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TypeVar, cast

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float
from tqdm import tqdm

from jaxvpc._numerics.capacity import cores
from jaxvpc._numerics.random import as_key, safe_to_fold
from jaxvpc._numerics.unstable import chosen_device
from jaxvpc.checks.base import Check, Evidence, summariser
from jaxvpc.checks.drivers.evidence import HasCheck, as_check, judge, prepare
from jaxvpc.checks.drivers.pure import require_test
from jaxvpc.checks.drivers.rates import PowerCurve, RejectionRates, rate_table
from jaxvpc.errors import require_count
from jaxvpc.model.model import Model
from jaxvpc.simulation.dataset import Censoring, DataSet
from jaxvpc.simulation.replicates import Replicates, in_order, require_plain_study, run_of
from jaxvpc.simulation.runtime.tiles import run_tiles
from jaxvpc.study.reading.read import read_study
from jaxvpc.study.study import Study

T = TypeVar("T")
Test = Check | HasCheck | Callable[[Replicates], object]
"""A check, or a function of ``Replicates`` that returns a p-value, a result that has one, or a dict of p-values."""
DataSets = Float[np.ndarray, "dataset observation"]
"""Data sets that are tested against one set of replicates."""


def power(
    true: Model,
    assumed: Model,
    *,
    design: Study,
    checks: Test | Sequence[Test] | Mapping[str, Test],
    key: Array,
    datasets: int = 1000,
    count: int = 1000,
    alpha: float = 0.05,
    subjects: int | None = None,
    refit: Callable[[Model, Study], Model] | None = None,
    progress: bool | None = None,
) -> RejectionRates:
    """Simulate data sets from ``true``, censor them at the design's limits, and check ``assumed`` against each.

    Args:
        true: The model that makes the data.
        assumed: The model that is checked. With ``true`` here too, the rates are the tests' levels.
        design: A study, whose DV is not used.
        checks: One check, a list, or a dict by name. A check is any ``Check``; ``vpc`` or ``npde``, with any options
            bound by ``functools.partial``; or your own function from ``Replicates`` to a p-value, a result that
            has one, or a dict of p-values.
        key: A JAX key.
        datasets: The number of data sets.
        alpha: A test rejects where its p-value is at most this.
        count: The replicates behind each p-value. A twentieth as many data sets share one set of them.
        subjects: Repeat or cut the design's subjects to this number.
        refit: ``refit(assumed, study)`` returns the model to check against that data set, with replicates of its own.
        progress: Whether to show a progress bar. By default, on a terminal after two seconds.

    Returns:
        Every data set's p-values, and each test's rejection rate.
    """
    require_count("datasets", datasets, 10**7)
    require_count("count", count, 10**7)
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} must lie between 0 and 1, as in 0.05.")
    named = {name: _as_test(one) for name, one in _named(checks).items()}
    require_plain_study(design)
    design = design if subjects is None else _resized(design, require_count("subjects", subjects, 10**6))
    data_key, reference_key = jax.random.split(safe_to_fold(as_key(key)))
    simulated = Replicates(true, design, key=data_key, count=datasets, progress=False)
    batch = 1 if refit else max(count // 20, 1)
    parts = []
    disable = None if progress is None else not progress
    with tqdm(total=datasets, unit=" data sets", delay=0 if progress else 2, leave=False, disable=disable) as bar:
        for number, y in enumerate(in_order(run_of(simulated), batch)):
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
    return RejectionRates(rate_table(p_values, alpha, batch, count), p_values, alpha, count, refit is not None)


def power_curve(function: Callable[[T], RejectionRates], values: Sequence[T], *, label: str = "value") -> PowerCurve:
    """``power`` at each value of a parameter, or each number of subjects.

    Args:
        function: Calls ``power`` for one value.
        values: Those to try.
        label: What they are, for the table and the plot.

    Returns:
        The rejection rates at each value.
    """
    values = tuple(values)
    if not values:
        raise ValueError("power_curve needs at least one value.")
    return PowerCurve(label, values, tuple(map(function, values)))


def _named(checks: Test | Sequence[Test] | Mapping[str, Test]) -> dict[str, Test]:
    if isinstance(checks, Mapping):
        named = {str(name): one for name, one in checks.items()}
    else:
        listed = list(checks) if isinstance(checks, Sequence) else [checks]
        named = {getattr(getattr(one, "func", one), "__name__", str(one)): one for one in listed}
        if len(named) < len(listed):
            raise ValueError("Two checks have one name. Pass a dict of them.")
    if not named or not all(
        isinstance(one, Check | HasCheck) or (callable(one) and not isinstance(one, type)) for one in named.values()
    ):
        raise TypeError("checks= takes checks such as Mean() or VPCCheck(), vpc, npde, or functions of Replicates.")
    return named


def _as_test(given: Test) -> Test:
    """A function that is shorthand for a check, as ``vpc`` is, becomes that check with the options bound to it."""
    function, options = given, {}
    if isinstance(given, functools.partial) and not given.args:
        function, options = given.func, given.keywords
    test = function.check_class(**options) if hasattr(function, "check_class") else given
    if isinstance(test, Check | HasCheck):
        test = as_check(test)
        require_test(test)
    return test


def _p_values(test: Test, replicates: Replicates, y: DataSets) -> dict[str, Float[np.ndarray, " dataset"]]:
    """Each of the test's p-values by its name, for each of these uncensored data sets."""

    def of_function(index: int) -> Mapping[str, float | None]:
        assert callable(test)
        return _as_p_values(test(replicates.with_observations(y[index])))

    of_one = _batched(test, replicates, y) if isinstance(test, Check) else of_function

    def work(index: int) -> dict[str, Float[np.ndarray, "1"]]:
        return {name: np.array([np.nan if p is None else p], float) for name, p in of_one(index).items()}

    # Threads pay only where each comparison works on large NumPy arrays, which frees Python's lock.
    threads = cores() if isinstance(test, Check) and test._always_numpy else 1
    return run_tiles(work, count=len(y), tile=1, devices=[chosen_device()] * threads, progress=False)


def _batched(check: Check, replicates: Replicates, y: DataSets) -> Callable[[int], Mapping[str, float]]:
    """From the number of a data set to its p-values. The check is prepared, and the replicates gathered, only once."""
    run = run_of(replicates)
    plan, censoring, data = prepare(check, run), Censoring.of(run.study), DataSet.simulated(y)
    summaries = run.apply(summariser(check, plan), data if censoring is None else censoring(data))
    replicated = check.gather(plan, run)

    def of_one(index: int) -> Mapping[str, float]:
        observed = jax.tree.map(lambda rows: rows[index], summaries)
        verdict = judge(check, plan, observed, replicated)
        return check.tests(Evidence(run.with_observations(y[index]), plan, observed, replicated, verdict))

    return of_one


def _as_p_values(result: object) -> Mapping[str, float | None]:
    """From what a user's function returned."""
    named = result if isinstance(result, Mapping) else {"": getattr(result, "p_value", result)}
    tests = cast(Mapping[str, float | None], named)
    for p in tests.values():
        is_number = isinstance(p, Real | jax.Array) and not isinstance(p, bool) and not np.ndim(p)
        if p is not None and (not is_number or p < 0 or p > 1):
            raise TypeError(
                f"A check returned {type(p).__name__} {p!s:.40}, and not a p-value. Wrap a function of y in Custom."
            )
    return tests


def _resized(design: Study, subjects: int) -> Study:
    """The design's subjects, repeated in order and cut to this number, with their limits and without DV."""
    records, subject = design.records, design.design.records.subject
    for name, limit in zip(("LLOQ", "ULOQ"), design.design.known_limits(), strict=True):
        records[name] = np.nan
        records.loc[design.design.records.observed, name] = np.where(np.isinf(limit), np.nan, limit)
    copies = -(-subjects // len(design.subjects))
    label = (np.arange(copies)[:, None] * len(design.subjects) + subject).ravel() + 1
    records = records.iloc[np.tile(np.arange(len(records)), copies)].assign(ID=label)[label <= subjects]
    return read_study(records.drop(columns=["DV", "CENS", "BLQ"], errors="ignore"))
