"""Summaries as pure functions, for ``jit``, ``vmap``, ``grad``, ``jacfwd`` and ``lax.scan``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import as_float, float_dtype, is_concrete
from jaxvpc._numerics.cache import Cache
from jaxvpc._numerics.random import as_key
from jaxvpc.checks.drivers.evidence import as_check
from jaxvpc.checks.smooth import Cells, OfStatistic, OfVPC, Smooth, Spread
from jaxvpc.checks.statistics.base import StatisticPlan
from jaxvpc.checks.vpc.result import VPC
from jaxvpc.engine.planning import endpoint_column, for_study, plan_for
from jaxvpc.engine.prediction import predict, predict_columns
from jaxvpc.errors import StudyError, require_count
from jaxvpc.grouping.selection import Columns
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.simulation.run import MAX_COUNT
from jaxvpc.simulation.simulate import Simulator, numbered
from jaxvpc.simulation.targets import Target, resolve
from jaxvpc.simulation.tile_size import tile_for
from jaxvpc.study.study import Design, Study
from jaxvpc.summaries.derivatives.differences import with_derivatives
from jaxvpc.summaries.derivatives.steps import pilot_spread, without_derivatives

_FORMS: Cache[tuple[Design, np.dtype], dict[tuple[object, str | None], Smooth]] = Cache(8)
_REMEMBERED = 64


class Variances(NamedTuple):
    mean: Float[Array, " observation"]
    between: Float[Array, " observation"]
    residual: Float[Array, " observation"]


def expected(
    model: Model, study: Study, *, statistic: Any, key: Array, count: int = 1000, target: Target | None = None
) -> Float[Array, "*cell"]:
    """The mean of a summary over the replicates of ``Replicates(model, study, key=key, count=count)``.

    Its derivatives estimate those of the summary's expectation, also for counts and where the model or the statistic
    jumps. They are NaN in a variance of 0. It has one value for each row of the check's ``to_frame()``, followed by a
    VPC's censored fractions; a single value is a scalar.

    Args:
        statistic: As for ``check``; or the result of ``vpc``, for its curves with its bins and corrections.
    """
    model = for_study(model, study)
    values = _expected(smooth_form(statistic, study, model), study, *_tiles(model, study, key, count, target))
    return values[0] if len(values) == 1 else values


def expected_variances(model: Model, study: Study, *, key: Array, count: int = 1000) -> Variances:
    """The records of ``variance_components``: each one's mean, Var(E[DV | η]) and E[Var(DV | η)]."""
    if count == 1:
        raise ValueError("A variance needs at least 2 replicates.")
    model = for_study(model, study)
    return _variances(study, *_tiles(model, study, key, count, None))


def summarise(study: Study, statistic: Any) -> Float[Array, "*cell"]:
    """A summary of the study's own values, which may be traced through ``with_observations``."""
    form = smooth_form(statistic, study, None)
    if isinstance(form, OfStatistic) and form.statistic.of == "residual":
        raise TypeError("Residuals need a model. Use check, or expected.")
    side = jnp.asarray(study.censored)[None] if study.design.has_limits else None
    values = form.of_values(jnp.asarray(study.dv, float)[None], side)[0]
    return values[0] if len(values) == 1 else values


def smooth_form(statistic: Any, study: Study, model: Model | None) -> Smooth:
    """The latest few are kept, so that a second call compiles nothing."""
    design, asked = study.design, []
    endpoint = design.endpoint if model is None else endpoint_column(model, study)
    statistic = statistic if isinstance(statistic, VPC) else as_check(statistic)
    # JAX converts a NumPy array that a program closes over only once, whatever the precision is later.
    kept = _FORMS.get((design, float_dtype()), dict)
    if (statistic, endpoint) in kept:
        return kept[statistic, endpoint]

    def pred() -> np.ndarray:
        if model is None or not is_concrete((model, study)):
            raise StudyError("PEAK needs a model that is not traced. Choose those records with a Boolean array.")
        asked.append(True)
        with jax.ensure_compile_time_eval():
            return np.asarray(predict(model, study), float)

    form: Smooth
    if isinstance(statistic, VPC):
        if statistic._check.design != design:
            raise StudyError("This VPC is of another study.")
        form = OfVPC(statistic._check.plan, pd.concat([statistic.to_frame(), statistic.censored], ignore_index=True))
    else:
        units = statistic._units(Columns(design, pred, endpoint))
        limits = design.known_limits() if design.has_limits else None
        form = OfStatistic(
            statistic,
            units,
            limits,
            design.subject.astype(np.int32),
            statistic.labels(StatisticPlan(units, None), None),
        )
    if not asked:
        kept[statistic, endpoint] = form
        if len(kept) > _REMEMBERED:
            del kept[next(iter(kept))]
    return form


def _tiles(
    model: Model, study: Study, key: Array, count: int, target: Target | None
) -> tuple[Simulator, Array, int, int]:
    size = min(max(tile_for(model, study) // 4, 16), require_count("count", count, MAX_COUNT))
    return Simulator(model, plan_for(model, study, size), resolve(target, model, study), None), as_key(key), count, size


def _total(
    function: Callable[[Any, Simulator, Predicted, Array], tuple[Any, Any]],
    constants: Any,
    simulator: Simulator,
    key: Array,
    count: int,
    size: int,
) -> tuple[Any, Any]:
    """Add up each replicate's values, and others that have no derivative. Reverse mode keeps only one tile."""

    def tile(simulator: Simulator, fixed: tuple[Any, Array], start: Array) -> Any:
        keys, indices = numbered(fixed[1], start, size)
        values = function(fixed[0], simulator, *simulator.predicted(keys, indices))
        return jax.tree.map(lambda x: jnp.where((indices < count)[:, None], x, 0.0).sum(axis=0), values)

    def over_tiles(part: Callable[[Array], Any]) -> Any:
        def add(total: Any, start: Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, part(start)), None

        starts, part = jnp.arange(0, count, size, dtype=jnp.uint32), jax.jit(part)
        return lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(part, starts[0])), starts)[0]

    @eqx.filter_custom_jvp
    def total(simulator: Simulator, fixed: Any) -> Any:
        return over_tiles(lambda start: tile(simulator, fixed, start))

    @total.def_jvp
    def total_jvp(primals: Any, tangents: Any) -> Any:
        (simulator, fixed), (changes, _) = primals, tangents
        varied, held = eqx.partition(simulator, jax.tree.map(lambda _, x: x is not None, simulator, changes))

        def own(varied: Any, start: Array) -> Any:
            values = tile(eqx.combine(varied, held), fixed, start)
            return values[0], values

        values = total(simulator, fixed)
        if max(x.size for x in jax.tree.leaves(values[0])) > 1:
            again = jax.checkpoint(lambda varied, start: own(varied, start)[0])
            slopes = over_tiles(lambda start: jax.jvp(lambda x: again(x, start), (varied,), (changes,))[1])
        else:
            # One number's gradient is no larger than the parameters, so each tile can give it at once.
            gradient, values = over_tiles(lambda start: jax.jacrev(own, has_aux=True)(varied, start))

            def along(_: Array, gradient: Simulator) -> Array:
                terms = jax.tree.map(lambda slope, change: (slope[0] * change).sum(), gradient, changes)
                return sum(jax.tree.leaves(terms), jnp.zeros(1))

            slopes = jax.tree.map(along, values[0], gradient)
        return values, (slopes, jax.tree.map(jnp.zeros_like, values[1]))

    return total(as_float(simulator), (constants, key))


class Terms(NamedTuple):
    """Each replicate's share of a mean, which is the sum of the values over the sum of the weights."""

    value: Cells
    """The summary times its weight. It is NaN if the replicate failed."""
    weight: Cells
    """1, or 0 where the summary is undefined."""
    weight_varies: bool
    """The weight is a likelihood ratio, and so has a derivative."""


def terms_of(
    form: Smooth, spread: Spread | None, count: Array, simulator: Simulator, predicted: Predicted, keys: Array
) -> Terms:
    """For a tile of the ``count`` replicates."""
    y = predicted.sample(keys)
    values, log_likelihood = form.of_replicates(simulator, predicted, y, spread)
    blank = jnp.where(jnp.isfinite(y).all(axis=1, keepdims=True), 0.0, jnp.nan)
    value, weight = jnp.where(jnp.isnan(values), 0.0, values) * (1 + blank), (~jnp.isnan(values)).astype(float)
    if log_likelihood is None:
        return Terms(value, weight, False)
    # The ratio of the likelihood to its present value is 1, and has the right derivatives of every order. Dividing by
    # the weights' sum measures each replicate from the mean, for less noise; n/(n − 1) undoes its own part in that.
    ratio = jnp.exp((log_likelihood - lax.stop_gradient(log_likelihood)) * (count / jnp.maximum(count - 1, 1)))
    return Terms(value * ratio, weight * jnp.where(count > 1, ratio, 1.0), True)


@eqx.filter_jit
def _expected(form: Smooth, study: Study, simulator: Simulator, key: Array, count: int, size: int) -> Array:
    def sums(spread: Spread | None, simulator: Simulator, predicted: Predicted, keys: Array) -> tuple[Any, Any]:
        value, weight, varies = terms_of(form, spread, jnp.asarray(count, float), simulator, predicted, keys)
        return ((value, weight), ()) if varies else ((value,), (weight,))

    def mean(simulator: Simulator, key: Array) -> Array:
        total, weight = jax.tree.leaves(_total(sums, pilot_spread(form, simulator, key), simulator, key, count, size))
        return jnp.where(weight > 0, total / jnp.where(weight > 0, weight, 1.0), jnp.nan)

    return with_derivatives(mean, form, study, simulator, key, count)


@eqx.filter_jit
def _variances(study: Study, simulator: Simulator, key: Array, count: int, size: int) -> Variances:
    def moments(centre: Array, _: Simulator, predicted: Predicted, _keys: Array) -> tuple[Any, None]:
        mean, variance = predicted.moments()
        return (mean - centre[None], (mean - centre[None]) ** 2, variance), None

    def components(simulator: Simulator, key: Array) -> Variances:
        # Squares are taken about PRED, so that they keep their digits.
        model, plan = without_derivatives((simulator.model, simulator.plan))
        centre = predict_columns(model, plan, jnp.zeros((len(model.effects.names), plan.subjects, 1))).value[:, 0]
        shift, square, residual = (x / count for x in _total(moments, centre, simulator, key, count, size)[0])
        return Variances(centre + shift, (square - shift**2) * (count / (count - 1)), residual)

    return with_derivatives(components, None, study, simulator, key, count)
