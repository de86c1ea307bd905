"""How a check's differentiable form reaches compiled code, so that a second call compiles nothing.

There is no cache here but ``jit``'s own. It finds a pinned check by identity, and a prepared form by value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, Self, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Key, PyTree

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc.checks.base import Check
from jaxvpc.checks.drivers.evidence import prepare
from jaxvpc.simulation.dataset import Censoring
from jaxvpc.simulation.run import Run, model_run
from jaxvpc.simulation.runtime.tile_functions import Constants, TileFunction
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.simulation.sources import Source
from jaxvpc.simulation.traced import TracedDriver
from jaxvpc.study.study import Study
from jaxvpc.summaries.derivatives.form import Differentiable
from jaxvpc.summaries.derivatives.means import Tiling

T = TypeVar("T")


class _NotTraceable(TypeError):
    """A check's ``prepare`` failed inside ``jit``. It may do better with the values themselves."""


class PreparedForm(eqx.Module):
    """A form as an argument of ``jit``: its JAX arrays are traced, and the rest is compared by value."""

    arrays: Differentiable
    """With None for all else."""
    constants: Constants = eqx.field(static=True)
    failed: Bool[Array, ""] | None
    """Whether a prediction or a replicate that the plan was made from is not finite."""

    @classmethod
    def of(cls, form: Differentiable, failed: Bool[Array, ""] | None = None) -> Self:
        arrays, rest = eqx.partition(form, lambda leaf: isinstance(leaf, jax.Array))
        return cls(arrays, Constants(rest), failed)

    @property
    def form(self) -> Differentiable:
        return eqx.combine(self.arrays, self.constants.tree)

    def at(self, simulator: Simulator | None, study: Study, key: Key[Array, ""] | None) -> Self:
        """It is the same for all parameters."""
        return self


@dataclass(frozen=True, eq=False)
class UnpreparedForm:
    """A pinned check as a static argument of ``jit``, to be prepared inside. Its plan then moves with the model."""

    check: Check
    tiling: Tiling | None

    def __eq__(self, other: object) -> bool:
        # Pinned checks that mean the same are one object. A user's class may have an == of its own, and no hash.
        return isinstance(other, UnpreparedForm) and self.check is other.check and self.tiling == other.tiling

    def __hash__(self) -> int:
        return id(self.check)

    def at(self, simulator: Simulator | None, study: Study, key: Key[Array, ""] | None) -> PreparedForm:
        """Prepare the check for these parameters, or for a study alone."""
        try:
            return _prepared(self.check, simulator, study, key, self.tiling)
        except Exception as error:  # NumPy, pandas and PEAK each have their own ways to refuse a traced value.
            raise _NotTraceable(f"{self.check} cannot be prepared from traced values: {error}") from error


FormSource = PreparedForm | UnpreparedForm


def call_with_form(
    jitted: Callable[[FormSource], T],
    check: Check,
    study: Study,
    simulator: Simulator | None = None,
    key: Key[Array, ""] | None = None,
    tiling: Tiling | None = None,
) -> T:
    """Call a function that prepares the check under ``jit``; or, if the check cannot be, prepare it here first.

    The first way costs a second call nothing, whatever the parameters are. The other arguments are the function's own.
    """
    if not is_concrete(vars(check)):
        raise TypeError(
            f"A setting of {check} is traced. Derivatives are in the model, the target's effects and with_values, so "
            "give the check plain values."
        )
    try:
        return jitted(UnpreparedForm(check, tiling))
    except _NotTraceable as error:
        refusal = error
    # If the check is at fault, rather than the tracing, this raises its own error.
    prepared = _prepared(check, simulator, study, key, tiling)
    # Differences could not move a plan that follows some traced parameters and needs the values of others.
    if not is_concrete(prepared.arrays) and not is_concrete((simulator, study.values)):
        raise refusal
    return jitted(prepared)


def _prepared(
    check: Check, simulator: Simulator | None, study: Study, key: Key[Array, ""] | None, tiling: Tiling | None
) -> PreparedForm:
    driver = _WatchedDriver()
    if simulator is None or key is None or tiling is None:
        run: Run = _RunWithoutModel(_NoReplicates(study), driver)
    else:
        count, size = tiling
        run = model_run(simulator.model, study, driver, key=key, count=count, target=simulator.target, tile=size)
    form = check.differentiable(prepare(check, run), run)
    return PreparedForm.of(form.with_drawn_plan() if driver.made_replicates else form, driver.failed)


class _WatchedDriver(TracedDriver):
    """Remembers whether it has been through any replicates."""

    made_replicates = False

    def stack(self, source: Source, censoring: Censoring | None, function: TileFunction) -> PyTree:
        self.made_replicates = True
        return super().stack(source, censoring, function)

    def total(self, source: Source, censoring: Censoring | None, function: TileFunction) -> PyTree:
        self.made_replicates = True
        return super().total(source, censoring, function)


class _NoReplicates(Source):
    """A study by itself."""

    label, size, numbers = "no replicates", 1, range(0)

    def __init__(self, study: Study) -> None:
        super().__init__()
        self.study, self.endpoint = study, study.design.endpoint

    def tile(self, start: int) -> NoReturn:
        _refuse("Replicates")

    def _predict(self) -> NoReturn:
        _refuse("Checks that use PRED")


class _RunWithoutModel(Run):
    """What ``summarise`` prepares a check for. Whatever would need a model is a ``TypeError``."""

    @property
    def pred(self) -> NoReturn:
        _refuse("Checks that use PRED")

    @property
    def known_pred(self) -> None:
        return None

    def simulated(self, purpose: str) -> NoReturn:
        _refuse(purpose)

    def _refuse_replicates(self, *_arguments: object, **_options: object) -> NoReturn:
        _refuse("Checks that are prepared from replicates")

    stack = total = values = deviations = _refuse_replicates


def _refuse(what: str) -> NoReturn:
    raise TypeError(f"{what} need a model, and summarise has none. Use describe, check or expected.")
