"""Any check as a pure function of a model, a study and a key, for ``jit``, ``vmap`` and ``lax.scan``."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc.checks.base import Check, Evidence
from jaxvpc.checks.drivers.evidence import CheckLike, as_check, nan_where, weigh
from jaxvpc.engine.planning import for_study
from jaxvpc.errors import SimulationError, require_count
from jaxvpc.model.model import Model
from jaxvpc.simulation.host import HostDriver
from jaxvpc.simulation.run import MAX_COUNT, model_run
from jaxvpc.simulation.targets import Conditional, Target, resolve
from jaxvpc.simulation.tile_size import even_tile, tile_for
from jaxvpc.simulation.traced import TracedDriver, is_tracing
from jaxvpc.simulation.uncertainty import Uncertainty
from jaxvpc.study.study import Study


def p_value(
    model: Model,
    study: Study,
    *,
    check: CheckLike,
    key: Array,
    count: int = 1000,
    target: Target | None = None,
    uncertainty: Uncertainty | None = None,
) -> Float[Array, ""]:
    """The p-value of ``check(Replicates(model, study, key=key, count=count), check)``, as a pure function.

    Args:
        model: Its parameters may be traced.
        study: Its observed values may be traced, through ``with_observations``.
        check: A statistic, ``VPCCheck()``, ``NPDECheck()``, a ``Check`` of your own, or a function of the values.
        key: A JAX key, which may be traced.
        count: The number of replicates.
        target: ``Population()``, the default, or ``Conditional`` of one posterior draw.
        uncertainty: As for ``Replicates``. It needs a model that is not traced.

    Returns:
        One number. It is NaN if any replicate failed, or any observed value is NaN.
    """
    pinned = as_check(check)
    require_test(pinned)
    if isinstance(target, Conditional) and not target.drawn:
        raise ValueError(
            "Effects that were fitted to the data bring the replicates close to them, so there is no p-value. "
            "Use one posterior draw, or describe for the ranges alone."
        )
    return _run(lambda found: found.verdict.p_value, pinned, model, study, key, count, target, uncertainty)


def describe(
    model: Model,
    study: Study,
    *,
    check: CheckLike,
    key: Array,
    count: int = 1000,
    target: Target | None = None,
    uncertainty: Uncertainty | None = None,
) -> PyTree:
    """The numbers in a check's table, as a pure function: the bands of a VPC, the npde, or a statistic's range.

    Args:
        model, study, check, key, count, uncertainty: As for ``p_value``.
        target: Any target. Under effects that were fitted to the data, the p-values are NaN.

    Returns:
        A named tuple of arrays, in the order of the rows of the check's ``to_frame()``. If any replicate failed, all
        its floating-point numbers are NaN.
    """
    pinned = as_check(check)
    return _run(pinned.describe, pinned, model, study, key, count, target, uncertainty)


def require_test(check: Check) -> None:
    if not check.has_test:
        raise TypeError(f"{type(check).__name__} describes the replicates, and has no p-value. Use describe or check.")


def _run(
    wanted: Callable[[Evidence], PyTree],
    check: Check,
    model: Model,
    study: Study,
    key: Array,
    count: int,
    target: Target | None,
    uncertainty: Uncertainty | None,
) -> PyTree:
    """What is ``wanted`` of the evidence, as JAX arrays."""
    model = for_study(model, study)
    target, count = resolve(target, model, study), require_count("count", count, MAX_COUNT)
    if uncertainty is not None and not is_concrete(model):
        raise TypeError("uncertainty= is worked out around the model's values, so those cannot be traced.")
    if check.needs_observations and is_concrete(study.dv) and np.isnan(np.asarray(study.dv)).all():
        study.require_observations()

    def traced(model: Model) -> PyTree:
        driver, tile = TracedDriver(), even_tile(count, tile_for(model, study))
        run = model_run(model, study, driver, key=key, count=count, target=target, uncertainty=uncertainty, tile=tile)
        found = jax.tree.map(jnp.asarray, wanted(weigh(check, run)))
        return nan_where(driver.failed, found)

    if not is_tracing() and is_concrete((model, study, key, target, vars(check))):
        # Nothing is being recorded, so the host's threads and its kernels serve, which later calls find compiled.
        try:
            host = HostDriver(progress=False)
            run = model_run(model, study, host, key=key, count=count, target=target, uncertainty=uncertainty)
            return jax.tree.map(jnp.asarray, wanted(weigh(check, run)))
        except SimulationError:
            return jax.tree.map(_failed, jax.eval_shape(lambda: traced(model)))
    # Under vmap or grad alone, each operation would be compiled by itself.
    return traced(model) if is_tracing() else jax.jit(lambda: traced(model))()


def _failed(shape: jax.ShapeDtypeStruct) -> Array:
    return jnp.full(shape.shape, jnp.nan if jnp.issubdtype(shape.dtype, jnp.floating) else 0, shape.dtype)
