"""``check``: run any check on the host, and get its table and its plot."""

from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec, TypeVar, overload

from jaxtyping import Array, ArrayLike

from jaxvpc._numerics.ranks import Alternative
from jaxvpc.checks.base import Check
from jaxvpc.checks.drivers.evidence import CheckLike, as_check, weigh
from jaxvpc.checks.ranges import CheckResult
from jaxvpc.checks.result import Result
from jaxvpc.checks.statistics.base import Statistic
from jaxvpc.simulation.replicates import Replicates, run_of

P = ParamSpec("P")
R = TypeVar("R", bound=Result)


@overload
def check(
    replicates: Replicates,
    statistic: Statistic | Callable[[Array], ArrayLike],
    *,
    level: float | None = None,
    alternative: Alternative | None = None,
) -> CheckResult: ...


@overload
def check(
    replicates: Replicates, statistic: CheckLike, *, level: float | None = None, alternative: Alternative | None = None
) -> Result: ...


def check(
    replicates: Replicates, statistic: CheckLike, *, level: float | None = None, alternative: Alternative | None = None
) -> Result:
    """Set a summary of the observed data against the same summary of each replicate, censored alike.

    Args:
        replicates: With the observed data in their study.
        statistic: A statistic such as ``Mean()``, any other ``Check``, or a pure JAX function of the values.
        level: The share of the replicates in the central range. By default the check's own, which is 0.9 for a
            statistic.
        alternative: The direction in which the observed value counts as extreme. By default the check's own, which is
            ``"two-sided"`` unless it was given another.

    Returns:
        A ``CheckResult``, unless the check has a result of its own, as ``VPCCheck`` has ``VPC``.
    """
    run = run_of(replicates)
    given = {"level": level, "alternative": alternative}
    pinned = as_check(statistic, **{name: value for name, value in given.items() if value is not None})
    if pinned.needs_observations:
        run.study.require_observations()
    evidence = weigh(pinned, run)
    result = pinned.result(evidence, pinned.describe(evidence))
    return replace(result, p_value=None) if run.source.fitted and isinstance(result, CheckResult) else result


def shorthand_for(check_class: type[Check]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a function ``f(replicates, **options)`` as ``check(replicates, check_class(**options))``.

    ``power`` can then take the function, and still summarise each set of replicates only once.
    """

    def mark(function: Callable[P, R]) -> Callable[P, R]:
        function.check_class = check_class  # type: ignore[attr-defined]
        return function

    return mark
