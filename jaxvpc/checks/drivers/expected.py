"""Summaries as pure functions, for ``jit``, ``vmap``, ``grad``, ``jacfwd`` and ``lax.scan``."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.random import as_key
from jaxvpc.checks.drivers.evidence import CheckLike, as_check
from jaxvpc.checks.drivers.forms import FormSource, call_with_form
from jaxvpc.engine.planning import for_study, plan_for
from jaxvpc.engine.prediction import predict_columns
from jaxvpc.errors import require_count
from jaxvpc.model.model import Model
from jaxvpc.simulation.dataset import DataSet, observed_data
from jaxvpc.simulation.run import MAX_COUNT
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.simulation.targets import Target, resolve
from jaxvpc.simulation.tile_size import tile_for
from jaxvpc.study.study import Study
from jaxvpc.summaries.derivatives.differences import with_derivatives
from jaxvpc.summaries.derivatives.form import Differentiable
from jaxvpc.summaries.derivatives.means import Start, Sums, Tiling, mean_cells, sum_over_tiles
from jaxvpc.summaries.derivatives.pilot import without_derivatives
from jaxvpc.summaries.variances import PerObservation, Variances, moment_sums, require_two_replicates


def expected(
    model: Model, study: Study, *, statistic: CheckLike, key: Array, count: int = 1000, target: Target | None = None
) -> Float[Array, "*cell"]:
    """The mean of a summary over the replicates of ``Replicates(model, study, key=key, count=count)``.

    Its derivatives estimate those of the summary's expectation, also for counts and where the model or the summary
    jumps. They follow what the check's ``prepare`` takes from the model, such as PRED, and are NaN in a variance of 0.

    Args:
        model: Its parameters may be traced.
        study: The doses and covariates of ``with_values`` may be traced.
        statistic: A statistic, any other ``Check``, or a function of the values; or the result of ``vpc``, for its
            curves with its bins and corrections held as they are.
        key: A JAX key, which may be traced.
        count: The number of replicates.
        target: ``Population()``, the default, or ``Conditional(eta)``.

    Returns:
        A value for each of the check's cells, or a scalar if it has one. For a statistic those are the rows of
        ``to_frame()``, and for a VPC those rows followed by the censored fractions. NaN if a replicate failed.
    """
    check = as_check(statistic)
    simulator, tiling = _simulator_and_tiling(model, study, count, target)
    arguments = study, simulator, as_key(key), tiling
    return call_with_form(lambda source: _expected(source, *arguments), check, *arguments)


def expected_variances(model: Model, study: Study, *, key: Array, count: int = 1000) -> Variances:
    """The records of ``variance_components``, as a pure function with derivatives.

    Args:
        model, study, key, count: As for ``expected``.

    Returns:
        Each observation's ``mean``, its ``between`` variance Var(E[DV | η]) and its ``residual`` one, E[Var(DV | η)].
    """
    require_two_replicates(count)
    simulator, tiling = _simulator_and_tiling(model, study, count, None)
    return _expected_variances(study, simulator, as_key(key), tiling)


def summarise(study: Study, statistic: CheckLike) -> Float[Array, "*cell"]:
    """A summary of the study's own values, as a pure function.

    Args:
        study: Its observed values may be traced, through ``with_observations``.
        statistic: As for ``expected``. One that needs a model, for residuals or PRED, is a ``TypeError``.

    Returns:
        The cells, as ``expected`` has them.
    """
    return call_with_form(lambda source: _summarise(source, study), as_check(statistic), study)


def _simulator_and_tiling(model: Model, study: Study, count: int, target: Target | None) -> tuple[Simulator, Tiling]:
    model, count = for_study(model, study), require_count("count", count, MAX_COUNT)
    # A derivative keeps several arrays for each that a simulation does, so its tile is smaller.
    size = min(max(tile_for(model, study) // 4, 16), count)
    return Simulator(model, plan_for(model, study, size), resolve(target, model, study), None), Tiling(count, size)


@eqx.filter_jit
def _expected(
    source: FormSource, study: Study, simulator: Simulator, key: Key[Array, ""], tiling: Tiling
) -> Float[Array, "*cell"]:
    prepared = source.at(as_float(simulator), study, key)
    # A form that holds no array is the same for all parameters, and is not prepared again for each difference.
    again = source if jax.tree.leaves(prepared.arrays) else prepared
    mean, form_at = functools.partial(mean_cells, tiling=tiling), jax.tree_util.Partial(_form_at, again)
    cells = with_derivatives(mean, prepared.form, form_at, study, simulator, key, tiling.replicates)
    return _as_result(cells, prepared.failed)


def _form_at(source: FormSource, simulator: Simulator, study: Study, key: Key[Array, ""]) -> Differentiable:
    return source.at(simulator, study, key).form


@eqx.filter_jit
def _summarise(source: FormSource, study: Study) -> Float[Array, "*cell"]:
    prepared = source.at(None, study, None)
    return _as_result(prepared.form.of_data(observed_data(study))[0], prepared.failed)


def _as_result(cells: Float[Array, " cell"], failed: Array | None) -> Float[Array, "*result"]:
    """A single cell is a scalar. A product, unlike a choice, makes a failure's derivatives NaN too."""
    cells = cells if failed is None else cells * jnp.where(failed, jnp.nan, 1.0)
    return cells[0] if len(cells) == 1 else cells


@eqx.filter_jit
def _expected_variances(study: Study, simulator: Simulator, key: Key[Array, ""], tiling: Tiling) -> Variances:
    """What ``VarianceCheck.gather`` does, in a loop that has derivatives."""

    def sums(simulator: Simulator, fixed: tuple[PerObservation, Key[Array, ""]], start: Start) -> Sums:
        centre, key = fixed
        tile = tiling.tile(simulator, key, start)
        mean, variance = tile.predicted.moments()
        data = DataSet.simulated(mean)._replace(residual_variance=variance)
        return Sums(moment_sums(centre, data, jnp.where(tile.counted, 0, -1)))

    def variances(_form: None, simulator: Simulator, key: Key[Array, ""]) -> Variances:
        # The result does not depend on the centre, so that needs no derivative.
        model, plan = without_derivatives((simulator.model, simulator.plan))
        pred = predict_columns(model, plan, jnp.zeros((len(model.effects.names), plan.subjects, 1))).value[:, 0]
        totals = sum_over_tiles(sums, simulator, (pred, key), tiling).varying
        return Variances.from_sums(pred, totals, tiling.replicates)

    return with_derivatives(variances, None, lambda *_: None, study, simulator, key, tiling.replicates)
