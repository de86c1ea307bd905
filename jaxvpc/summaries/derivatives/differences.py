"""Derivatives by central differences with one key, for expectations of something that jumps in the draws.

Differentiating through the draws misses the subjects that a change carries across a jump. Two runs with the same
draws differ by just those, and by the smooth change in all others.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, Key

from jaxvpc._numerics.arrays import as_float, shape_of
from jaxvpc._numerics.either import Either
from jaxvpc.engine.plan import Plan
from jaxvpc.errors import ModelError
from jaxvpc.model.model import Model
from jaxvpc.model.refusal import nan_along
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.simulation.targets import Target
from jaxvpc.study.study import Study
from jaxvpc.summaries.derivatives.form import Differentiable
from jaxvpc.summaries.derivatives.pilot import without_derivatives
from jaxvpc.summaries.derivatives.roughness import Roughness, roughness
from jaxvpc.summaries.derivatives.singular import singular_term
from jaxvpc.summaries.derivatives.steps import Vector, choose_steps, shift_for

T = TypeVar("T")
Form = TypeVar("Form", bound=Differentiable | None)
MOST_NUMBERS = 2000
"""That may be differentiated by differences, each of which takes two runs."""
FormAt = Callable[[Simulator, Study, Key[Array, ""]], Form]
"""Gives a check's form for other parameters. It must be a pytree that holds whatever traced values it uses."""


class _Varied(NamedTuple):
    """What an expectation may be differentiated in."""

    model: Model
    values: dict[str, Either]
    """Those of ``Study.with_values``, as they were given: one dose for all subjects is one number to vary."""
    target: Target


class _Fixed(NamedTuple):
    """What else an expectation is made from."""

    study: Study
    plan: Plan
    key: Key[Array, ""]
    form_at: FormAt

    def simulator(self, inputs: _Varied) -> Simulator:
        return Simulator(inputs.model, self.plan.with_values(self._study(inputs).values_by_row()), inputs.target, None)

    def form(self, inputs: _Varied) -> Differentiable | None:
        return self.form_at(self.simulator(inputs), self._study(inputs), self.key)

    def _study(self, inputs: _Varied) -> Study:
        return eqx.tree_at(lambda study: study.values, self.study, inputs.values)


_Mean = Callable[[_Varied, _Fixed], T]


def central_differences(function: Callable[[Vector], T], at: Vector, steps: Vector) -> T:
    """The slopes of ``function``, with the parameters on a new first axis. They are 0 where a step is NaN."""

    def slope(index: Int[Array, ""]) -> T:
        usable = ~jnp.isnan(steps[index])
        step = jnp.where(usable, steps[index], 0.0) * jax.nn.one_hot(index, len(at), dtype=at.dtype)
        points = jnp.stack([at + step, at - step])
        # The distance between the points as they were rounded, which is not quite twice the step.
        width = jnp.where(usable, lax.stop_gradient(points[0, index] - points[1, index]), jnp.inf)
        return jax.tree.map(lambda x: (x[0] - x[1]) / width, lax.map(function, points))

    return lax.map(slope, jnp.arange(len(at)))


def with_derivatives(
    mean: Callable[[Form, Simulator, Key[Array, ""]], T],
    form: Form,
    form_at: FormAt[Form],
    study: Study,
    simulator: Simulator,
    key: Key[Array, ""],
    count: int,
) -> T:
    """``mean(form, simulator, key)``, differentiated through the draws as far as is right, and by differences beyond.

    ``mean`` averages ``count`` replicates, and closes over no traced value. ``form`` is what ``form_at`` gives for this
    simulator, or None for a smooth function of the predictions.
    """
    simulator = as_float(simulator)
    rough, refusal = roughness(form, simulator, key), singular_term(simulator)
    if rough is Roughness.SMOOTH:
        return jax.tree.map(lambda x: x + refusal, mean(form, simulator, key))

    def plain(inputs: _Varied, fixed: _Fixed) -> T:
        return mean(cast(Form, fixed.form(inputs)), fixed.simulator(inputs), fixed.key)

    inputs = as_float(_Varied(simulator.model, dict(study.values), simulator.target))
    fixed = without_derivatives(_Fixed(study, simulator.plan, key, form_at))
    # Higher derivatives need longer steps than the first, so they are added as a term of their own.
    higher = _differenced(plain, count, order=2)

    def missing(inputs: _Varied, fixed: _Fixed) -> T:
        """The curvature at the kinks. ``values`` has the rest, through the draws."""
        return jax.tree.map(jnp.subtract, higher(inputs, fixed), plain(inputs, fixed))

    if rough is Roughness.JUMPS:
        values = _differenced(plain, count, order=1)(inputs, fixed)
    else:
        values = mean(form, simulator, key)
    curvature = _from_second_order(higher if rough is Roughness.JUMPS else missing, values)(inputs, fixed)
    return jax.tree.map(lambda x, y: x + y + refusal, values, curvature)


class _Flat(NamedTuple):
    """The inputs that have tangents, as one vector."""

    at: Vector
    change: Vector
    """The tangents."""
    inputs: Callable[[Vector], _Varied]
    """Puts a vector back among the other inputs."""


def _flatten(inputs: _Varied, changes: _Varied) -> _Flat:
    varied, held = eqx.partition(inputs, jax.tree.map(lambda _, x: x is not None, inputs, changes))
    at, unravel = ravel_pytree(varied)
    return _Flat(at, ravel_pytree(changes)[0], lambda x: eqx.combine(unravel(x), held))


def _differenced(function: _Mean[T], count: int, *, order: int) -> _Mean[T]:
    """The same function, with differences for derivatives. With the steps for the first order, it has no others."""

    @eqx.filter_custom_jvp
    def value(inputs: _Varied, fixed: _Fixed) -> T:
        return function(inputs, fixed)

    @value.def_jvp
    def value_jvp(primals: tuple[_Varied, _Fixed], tangents: tuple[_Varied, _Fixed]) -> tuple[T, T]:
        (inputs, fixed), changes = primals, tangents[0]
        flat, constant = _flatten(inputs, changes), _flatten(without_derivatives(inputs), changes)
        if len(flat.at) > MOST_NUMBERS:
            raise ModelError(
                f"The model or the statistic jumps, so each number that is differentiated takes two runs, and there "
                f"are {len(flat.at):,}. Take at most {MOST_NUMBERS:,}, such as one factor on a whole column."
            )

        def simulator_at(x: Vector) -> Simulator:
            return fixed.simulator(constant.inputs(x))

        shift = shift_for(jnp.asarray(float(count * fixed.plan.subjects)), order)
        steps = choose_steps(lambda x: fixed.form(constant.inputs(x)), simulator_at, constant.at, fixed.key, shift)
        # Only the longer steps may be differentiated again, so the first order's start from a constant.
        around = constant if order == 1 else flat
        result = value(inputs, fixed)
        slopes = central_differences(lambda x: value(around.inputs(x), fixed), around.at, steps)

        def along(slopes: Float[Array, "parameter *cell"], cells: Float[Array, "*cell"]) -> Float[Array, "*cell"]:
            # A cell with no value, or a run that failed, makes NaN of only the derivatives that it belongs to.
            slopes = slopes.reshape(len(steps), -1)
            refused = jnp.isnan(steps)[:, None] | ~jnp.isfinite(slopes)
            total = (jnp.where(refused, 0.0, slopes) * flat.change[:, None]).sum(axis=0)
            return (total + jax.vmap(nan_along, in_axes=(None, 1))(flat.change, refused)).reshape(cells.shape)

        return result, jax.tree.map(along, slopes, result)

    return value


def _from_second_order(function: _Mean[T], like: T) -> _Mean[T]:
    """Zeros with a slope of zero, whose higher derivatives are those of ``function``.

    Two custom rules are nested, so that a value or a gradient never calls ``function``, nor pays for tracing it.
    """
    shapes = jax.tree.map(shape_of, like)

    @eqx.filter_custom_jvp
    def zeros(inputs: _Varied, fixed: _Fixed) -> T:
        return jax.tree.map(jnp.zeros_like, shapes)

    @zeros.def_jvp
    def zeros_jvp(primals: tuple[_Varied, _Fixed], tangents: tuple[_Varied, _Fixed]) -> tuple[T, T]:
        # The inner rule may not close over the tangents, so it keeps only which inputs have one.
        change, tangent_shapes = _flatten(primals[0], tangents[0]).change, jax.tree.map(shape_of, tangents[0])

        def true_slopes(inputs: _Varied, fixed: _Fixed) -> T:
            flat = _flatten(inputs, jax.tree.map(jnp.zeros_like, tangent_shapes))
            slopes = jax.jacfwd(lambda x: function(flat.inputs(x), fixed))(flat.at)
            return jax.tree.map(lambda x: jnp.where(jnp.isnan(x), 0.0, x), slopes)

        @eqx.filter_custom_jvp
        def slopes(inputs: _Varied, fixed: _Fixed) -> T:
            return jax.tree.map(lambda x: jnp.zeros((*x.shape, len(change))), shapes)

        @slopes.def_jvp
        def slopes_jvp(primals: tuple[_Varied, _Fixed], tangents: tuple[_Varied, _Fixed]) -> tuple[T, T]:
            flat = _flatten(primals[0], tangents[0])
            curvature = jax.jvp(lambda x: true_slopes(flat.inputs(x), primals[1]), (flat.at,), (flat.change,))[1]
            return slopes(*primals), curvature

        return zeros(*primals), jax.tree.map(lambda x: (x * change[None]).sum(axis=1), slopes(*primals))

    return zeros
