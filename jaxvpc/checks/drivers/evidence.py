"""The steps of a check, in their order. The host and traced code both take them, and ``power`` for many data sets."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.either import Either, namespace
from jaxvpc._pinning.ownership import package_of
from jaxvpc._pinning.snapshot import state_of_copy
from jaxvpc.checks.base import Check, Evidence, Prepared, Verdict, summariser
from jaxvpc.checks.statistics.custom import Custom
from jaxvpc.errors import StudyError
from jaxvpc.simulation.dataset import observed_data
from jaxvpc.simulation.run import Run


@runtime_checkable
class HasCheck(Protocol):
    """Something that stands for a check, as the result of ``vpc`` does for a VPC with its own bins."""

    def _as_check(self) -> Check: ...


CheckLike = Check | HasCheck | Callable[[Float[Array, " observation"]], ArrayLike]


def as_check(given: CheckLike, **settings: object) -> Check:
    """A private copy of the check, with these of its settings changed. A bare function of the values is ``Custom``."""
    if isinstance(given, type):
        raise TypeError(f"A check is an instance, such as {given.__name__}(), and not the class.")
    if isinstance(given, HasCheck):
        given = given._as_check()
    elif hasattr(given, "check_class"):
        raise TypeError(f"This function takes Replicates. Pass {given.check_class.__name__}() with its options.")
    elif not isinstance(given, Check):
        if not callable(given):
            raise TypeError(
                f"A check is a statistic such as Mean() or CountBelow(1.0), a Check, or a function of y; not {given!r}."
            )
        given = Custom(given)
    return given._pinned(**settings)


def prepare(check: Check[Prepared], run: Run) -> Prepared:
    """The check's plan, if the study suits it.

    ``run.study`` hides the observed values from it. A plan that followed them would favour them over the replicates.
    """
    design = run.study.design
    if check._planned is not None:
        if check._planned.design != design:
            raise StudyError(f"The result of {check} is of another study.")
        return check._planned.plan
    if design.truncated and not check.allows_absent_records:
        design.known_limits()  # Raises, with the way out.
    if package_of(type(check).prepare) == "jaxvpc":
        return check.prepare(run.without_observations())
    # One private copy serves all equal checks, and kernels are filed under it. What it kept from one run would be
    # compiled in, and then serve the next.
    before = state_of_copy(check)
    try:
        plan = check.prepare(run.without_observations())
    finally:
        if not before.has_same_content(state_of_copy(check)):
            object.__setattr__(check, "_keeps_state", True)
    if check._keeps_state:
        raise TypeError(
            f"{type(check).__name__}.prepare changes the check, its class or a global. Return what it works out "
            "instead: summarise and compare get that as their plan."
        )
    return plan


def weigh(check: Check[Prepared], run: Run) -> Evidence[Prepared]:
    """Prepare, summarise the observed data, gather the replicates, and compare."""
    plan, data = prepare(check, run), observed_data(run.study)
    observed = jax.tree.map(lambda rows: rows[0], run.apply(summariser(check, plan), data))
    unobserved = namespace(data.values).isnan(data.values).any()
    observed = nan_where(unobserved, observed)
    replicated = check.gather(plan, run)
    verdict = judge(check, plan, observed, replicated)
    return Evidence(run, plan, observed, replicated, _without_test(verdict, unobserved | run.source.fitted))


def judge(check: Check[Prepared], plan: Prepared, observed: PyTree, replicated: PyTree) -> Verdict:
    """``check.compare``, with a bare p-value made a ``Verdict``."""
    found = check.compare(plan, observed, replicated)
    if isinstance(found, Verdict):
        return found
    if not _is_floating(found) or np.ndim(found):
        raise TypeError(f"{type(check).__name__}.compare must return one p-value, or a Verdict; not {found!s:.60}.")
    if is_concrete(found) and (found < 0 or found > 1):
        raise ValueError(f"{type(check).__name__}.compare returned {float(found):g}, and a p-value lies from 0 to 1.")
    return Verdict(nan_where((found < 0) | (found > 1), found))


def nan_where(condition: Bool[Either, ""] | np.bool_ | bool, tree: PyTree) -> PyTree:
    """The tree, with NaN for all its floating-point numbers if the condition holds."""
    if not isinstance(condition, jax.Array) and not condition:
        return tree

    def blank(leaf: object) -> object:
        return namespace(condition, leaf).where(condition, np.nan, leaf) if _is_floating(leaf) else leaf

    return jax.tree.map(blank, tree)


def _is_floating(value: object) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.number):
        return jax.dtypes.issubdtype(value.dtype, np.floating)
    return isinstance(value, float)


def _without_test(verdict: Verdict, condition: Bool[Either, ""] | np.bool_) -> Verdict:
    """Without observed values, or against effects that were fitted to them, the ranks make no p-value."""
    names = [field.name for field in dataclasses.fields(verdict) if field.name.startswith("p_value")]
    return dataclasses.replace(verdict, **{name: nan_where(condition, getattr(verdict, name)) for name in names})
