"""``Check``: what every driver runs, and what a user subclasses."""

import abc
import copy
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar, final, get_args

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, PyTree

from jaxvpc._numerics.either import Either, EitherScalar, namespace
from jaxvpc._numerics.quantiles import Method, column_quantiles
from jaxvpc._numerics.ranks import Alternative, extremeness, global_p_value
from jaxvpc._pinning.snapshot import Snapshot
from jaxvpc.checks.ranges import CheckResult, CheckSettings, Ranges
from jaxvpc.checks.result import Result, require_level
from jaxvpc.errors import require_choice
from jaxvpc.simulation.dataset import Censoring, DataSet, observed_data
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.runtime.tile_functions import TileFunction
from jaxvpc.study.study import Design
from jaxvpc.summaries.derivatives.default_form import DefaultForm
from jaxvpc.summaries.derivatives.form import Differentiable

Prepared = TypeVar("Prepared")
"""The type of a check's plan: whatever its ``prepare`` returns."""


class Verdict(eqx.Module):
    """What ``Check.compare`` finds. A subclass may add fields, and those named ``p_value…`` count as p-values."""

    p_value: EitherScalar | float
    """For the summary as a whole."""
    p_values: Float[Either, " cell"] | None = None
    """For each number in the summary, if the check has those."""


class Evidence(NamedTuple, Generic[Prepared]):
    """All that a driver has found for one observed data set."""

    run: Run
    plan: Prepared
    observed: PyTree
    """The summary of the observed data."""
    replicated: PyTree
    """What ``Check.gather`` gave: by default the summaries, with a row for each replicate."""
    verdict: Verdict


class Baseline(NamedTuple):
    """What ``sensitivity`` sets the replicates' mean against."""

    summary: PyTree
    """For ``Check.labels``."""
    observed: Float[np.ndarray, " cell"] | float
    sd: Float[np.ndarray, " cell"] | float
    """Of the replicates' cells."""


class Planned(NamedTuple):
    """What a result keeps of its check's run, in order to stand for that check with the same plan."""

    design: Design
    plan: PyTree
    baseline: Baseline


class Check(abc.ABC, Generic[Prepared]):
    """A predictive check: a summary of one data set, and a comparison of the observed summary with the replicates'.

    A subclass must write ``summarise``, and may write ``prepare`` and ``compare``. It then works in ``check``,
    ``p_value``, ``describe``, ``expected``, ``sensitivity``, ``power`` and ``write_report``. The other methods have
    defaults that suit any summary of numbers. Drivers call them in the order in which they stand here.
    """

    level: float = 0.9
    """The share of the replicates in the range that is shown."""
    alternative: Alternative = "two-sided"
    """The direction in which an observed value counts as extreme: ``"two-sided"``, ``"greater"`` or ``"less"``."""
    allows_absent_records: ClassVar[bool] = False
    """Whether ``summarise`` heeds ``DataSet.present``. If not, a study that can lack records is refused."""
    needs_observations: ClassVar[bool] = True
    """If not, a design without DV is taken too, and its observed summary is NaN."""
    has_test: ClassVar[bool] = True
    """If not, the check only describes, and ``p_value`` and ``power`` refuse it."""
    _quantiles: ClassVar[Method] = "linear"
    """The rule for the ends of the range."""
    _always_numpy: ClassVar[bool] = False
    """As in ``TileFunction``."""
    _keeps_state: ClassVar[bool] = False
    """Set on a private copy that its own ``prepare`` has changed, which is refused from then on."""
    _planned: ClassVar[Planned | None] = None
    """Set on the copy that ``_as_planned`` makes. Drivers then use it in place of ``prepare`` and ``_baseline``."""

    def prepare(self, run: Run) -> Prepared:
        """Work out, once, whatever does not depend on the observed values. This may use NumPy and pandas.

        Args:
            run: Its ``study`` and ``columns`` give the design. Its ``model`` and ``pred`` may be traced.

        Returns:
            The plan that the other methods get: any pytree. By default, None. Nothing may be stored on ``self``.
        """
        return None  # type: ignore[return-value]

    @abc.abstractmethod
    def summarise(self, plan: Prepared, data: DataSet) -> PyTree:
        """Summarise one data set, in pure JAX. The observed data and each replicate go through the same code.

        Args:
            plan: From ``prepare``.
            data: Censored at the study's limits.

        Returns:
            A number, an array, or a dict or a tuple of those. NaN means that a number is undefined in this data set.
        """

    def summarise_tile(self, plan: Prepared, data: DataSet) -> PyTree:
        """Summarise several data sets at once.

        Args:
            plan: From ``prepare``.
            data: With a row for each data set.

        Returns:
            The summaries, with a row for each.
        """
        return jax.vmap(lambda one: _as_arrays(self.summarise(plan, one)))(data)

    @property
    def takes_numpy(self) -> bool:
        """Whether ``summarise_tile`` computes the same from NumPy arrays, which a CPU then gives it."""
        return False

    def gather(self, plan: Prepared, run: Run) -> PyTree:
        """Collect from the replicates what ``compare`` needs.

        Args:
            plan: From ``prepare``.
            run: The replicates.

        Returns:
            By default every replicate's summary. A check whose summaries are large may keep the first few, or a sum.
        """
        return run.stack(summariser(self, plan))

    def cells(self, plan: Prepared, summaries: PyTree) -> Float[Either, "dataset cell"]:
        """The numbers of a summary that are ranked, tabulated and differentiated.

        Args:
            plan: From ``prepare``.
            summaries: With a row for each data set.

        Returns:
            By default, all their numbers side by side.
        """
        leaves = jax.tree.leaves(summaries)
        xp = namespace(*leaves)
        return xp.concatenate([xp.asarray(leaf, dtype=float).reshape(len(leaf), -1) for leaf in leaves], axis=1)

    def compare(self, plan: Prepared, observed: PyTree, replicated: PyTree) -> Verdict | EitherScalar | float:
        """Test the observed summary against the replicates', in pure JAX.

        By default each cell is ranked among the replicates', and all together by extreme rank length.

        Args:
            plan: From ``prepare``.
            observed: The summary of the observed data.
            replicated: From ``gather``.

        Returns:
            A p-value, or a ``Verdict`` that holds one.
        """
        own, others = self.cells(plan, as_tile(observed)), self.cells(plan, replicated)
        xp = namespace(own, others)
        shares = extremeness(xp.concatenate([xp.asarray(x, dtype=float) for x in (own, others)]), self.alternative)
        return Verdict(global_p_value(shares), shares[0])

    def tests(self, evidence: Evidence[Prepared]) -> dict[str, float]:
        """The p-values that ``power`` counts. This runs on the host.

        Args:
            evidence: For one data set.

        Returns:
            Each test's p-value by its name. The main one's name is empty.
        """
        return {"": float(evidence.verdict.p_value)}

    def describe(self, evidence: Evidence[Prepared]) -> PyTree:
        """The arrays behind the check's table and plot, in pure JAX. The test does not need them.

        Args:
            evidence: For the observed data.

        Returns:
            By default ``Ranges``: each cell's observed value, the replicates' central range, and the p-values.
        """
        own, others = (self.cells(evidence.plan, x) for x in (as_tile(evidence.observed), evidence.replicated))
        verdict, tail = evidence.verdict, (1 - self.level) / 2
        xp = namespace(own, others, verdict.p_value)
        lower, median, upper = column_quantiles(others, np.array([tail, 0.5, 1 - tail]), self._quantiles)
        p_values = verdict.p_values
        if p_values is None:
            p_values = xp.full(lower.shape, verdict.p_value if len(lower) == 1 else np.nan)
        return Ranges(own[0], lower, median, upper, verdict.p_value, p_values)

    def labels(self, plan: Prepared, summary: PyTree) -> pd.DataFrame:
        """Say what each cell is.

        Args:
            plan: From ``prepare``.
            summary: Of one data set, or just its shapes.

        Returns:
            A row for each cell. By default it has ``name`` for the parts of a dict or a tuple, and ``element`` for the
            places in an array.
        """
        parts = jax.tree.leaves_with_path(summary)
        sizes = [int(np.prod(np.shape(leaf))) for _, leaf in parts]
        table = pd.DataFrame(index=range(sum(sizes)))
        if any(path for path, _ in parts):
            table["name"] = np.repeat(
                [jax.tree_util.keystr(path, simple=True, separator=" ") for path, _ in parts], sizes
            )
        if max(sizes) > 1:
            table["element"] = np.concatenate([np.arange(size) for size in sizes])
        return table

    def result(self, evidence: Evidence[Prepared], description: PyTree) -> Result:
        """Make the object that ``check`` returns. This runs on the host.

        Args:
            evidence: For the observed data.
            description: From ``describe``.

        Returns:
            By default a ``CheckResult``, with a table and a plot.
        """
        run, plan = evidence.run, evidence.plan
        # A comparison of the user's own need not heed the alternative, so none is claimed for it.
        alternative = self.alternative if type(self).compare is Check.compare else None
        settings = CheckSettings(self, self.level, alternative, run.count, run.source.label)
        values = np.asarray(self.cells(plan, evidence.replicated))
        return CheckResult.of(settings, self.labels(plan, evidence.observed), description, values)

    def differentiable(self, plan: Prepared, run: Run) -> Differentiable:
        """The cells, in the form that ``expected``, ``summarise`` and ``sensitivity`` differentiate.

        The default is right for any summary. The library's checks have forms with less noise.

        Args:
            plan: From ``prepare``.
            run: The one that the check was prepared for.

        Returns:
            By default, a form that goes through continuous draws, weights by the likelihood of discrete ones, and has
            differences taken if the summary jumps.
        """
        return DefaultForm(self.summarise_tile, self.cells, plan, Censoring.of(run.study))

    def __init_subclass__(cls) -> None:
        # An inherited form would be that of the parent's summary, and no longer of this one.
        inherits_form = "differentiable" not in vars(cls) and cls.differentiable is not Check.differentiable
        if inherits_form and {"summarise", "summarise_tile", "cells"} & vars(cls).keys():
            cls.differentiable = Check.differentiable  # type: ignore[method-assign]
            cls._baseline = Check._baseline  # type: ignore[method-assign]
        super().__init_subclass__()

    def _baseline(self, plan: Prepared, run: Run) -> Baseline:
        """Its numbers are NaN without observed values, since there is then no gap to close."""
        function, data = summariser(self, plan), observed_data(run.study)
        if np.isnan(np.asarray(data.values)).any():
            return Baseline(jax.eval_shape(lambda data: self.summarise(plan, data.rows(0)), data), np.nan, np.nan)
        observed = run.apply(function, data)
        own, others = (np.asarray(self.cells(plan, x), float) for x in (observed, run.stack(function)))
        return Baseline(jax.tree.map(lambda rows: rows[0], observed), own[0], pd.DataFrame(others).std().to_numpy())

    def __str__(self) -> str:
        return type(self).__name__

    def _as_planned(self, planned: Planned) -> Self:
        other = copy.copy(self)
        object.__setattr__(other, "_planned", planned)
        return other

    def _pinned(self, **settings: object) -> Self:
        """A private copy, as the check is now but for these settings.

        Checks that mean the same give one object, under which kernels can be filed.
        """
        if self._planned is not None and not settings:
            return self  # It is a private copy already.
        changed = copy.copy(self) if settings else self
        for name, value in settings.items():
            object.__setattr__(changed, name, value)
        require_level(changed.level)
        require_choice("alternative", changed.alternative, get_args(Alternative))
        return Snapshot(changed).copy()


class TileCheck(Check[Prepared]):
    """A check that is written for a whole tile, with code that takes NumPy and JAX arrays alike. The library's are."""

    def __init_subclass__(cls) -> None:
        if "summarise" in vars(cls):
            raise TypeError(
                f"Drivers would not call {cls.__name__}.summarise. Subclass Check, or write summarise_tile."
            )
        super().__init_subclass__()

    @abc.abstractmethod
    def summarise_tile(self, plan: Prepared, data: DataSet) -> PyTree: ...

    @final
    def summarise(self, plan: Prepared, data: DataSet) -> PyTree:
        return jax.tree.map(lambda rows: rows[0], self.summarise_tile(plan, data.rows(None)))

    @property
    def takes_numpy(self) -> bool:
        return True


def summariser(check: Check[Prepared], plan: Prepared) -> TileFunction:
    """The check's summary, in the form that a ``Run`` takes."""
    return TileFunction(check.summarise_tile, plan, check.takes_numpy, check._always_numpy)


def as_tile(summary: PyTree) -> PyTree:
    """One data set's summary, with an axis of length 1 in front."""
    return jax.tree.map(lambda x: x[None], summary)


def _as_arrays(summary: object) -> PyTree:
    leaves = jax.tree.leaves(summary)
    wrong = [leaf for leaf in leaves if not eqx.is_array_like(leaf)]
    if wrong or not leaves:
        found = type(wrong[0] if wrong else summary).__name__
        raise TypeError(f"summarise returns a number, an array, or a dict or a tuple of those, not {found}.")
    return jax.tree.map(jax.numpy.asarray, summary)
