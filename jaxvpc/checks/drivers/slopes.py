"""The pass behind ``sensitivity``: each replicate's slopes in named parameters, and their means with SEs."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key, UInt32

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.either import Either
from jaxvpc.checks.drivers.forms import PreparedForm
from jaxvpc.model.parameters import NamedParameters
from jaxvpc.simulation.host import FailedTile, HostDriver
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.simulation.simulate import Simulator, numbered
from jaxvpc.simulation.sources import Simulated
from jaxvpc.study.study import Study
from jaxvpc.summaries.derivatives.differences import central_differences
from jaxvpc.summaries.derivatives.form import Cells
from jaxvpc.summaries.derivatives.indicators import Spread
from jaxvpc.summaries.derivatives.means import terms_of
from jaxvpc.summaries.derivatives.pilot import pilot_spread
from jaxvpc.summaries.derivatives.roughness import Roughness, roughness
from jaxvpc.summaries.derivatives.steps import Vector, choose_steps, shift_for

Slopes = Float[Array, "parameter replicate cell"]
PerParameter = Float[np.ndarray, "cell parameter"]
Products = Float[np.ndarray, "4 4 cell parameter"]
"""The sums over replicates of the products of four terms: the weight, the value, and the slope of each."""


class ChosenParameters(eqx.Module):
    """A simulator as a function of one vector: the chosen parameters, followed by a factor on each chosen column."""

    simulator: Simulator
    study: Study
    """Its ``values`` hold the chosen columns."""
    places: tuple[int, ...] = eqx.field(static=True)
    """Among ``parameters(model)``."""
    columns: tuple[str, ...] = eqx.field(static=True)

    def vector(self) -> Vector:
        """Where the derivatives are taken."""
        return jnp.concatenate([self._all_parameters()[np.array(self.places, int)], jnp.ones(len(self.columns))])

    def simulator_at(self, vector: Vector) -> Simulator:
        simulator, chosen, factors = as_float(self.simulator), vector[: len(self.places)], vector[len(self.places) :]
        values = self._all_parameters().at[np.array(self.places, int)].set(chosen)
        model = NamedParameters(simulator.model).build(simulator.model, values)
        scaled = {name: self.study.values[name] * x for name, x in zip(self.columns, factors, strict=True)}
        return Simulator(model, simulator.plan.with_values(scaled), simulator.target, None)

    def _all_parameters(self) -> Float[Array, " every"]:
        model = self.simulator.model
        return jnp.asarray(NamedParameters(model).values(model), float)


class MeanSlopes(NamedTuple):
    """What the pass finds. A derivative means nothing in a parameter that either of the last two fields marks."""

    mean: Float[np.ndarray, " cell"]
    sd: Float[np.ndarray, " cell"]
    """Of the differentiable form, which for a count lacks the residual variance."""
    columns: dict[str, PerParameter]
    """The derivative and the elasticity, each with its standard error."""
    not_finite: Bool[np.ndarray, " parameter"]
    without_step: Bool[np.ndarray, " parameter"]
    """Differences were needed, and no step to both sides would do."""


def mean_slopes(
    form: PreparedForm,
    chosen: ChosenParameters,
    at: Float[np.ndarray, " parameter"],
    source: Simulated,
    driver: HostDriver,
) -> MeanSlopes:
    """Differentiate every replicate of ``source``, tile by tile. ``at`` is ``chosen.vector()``, in float64."""
    # As an array, the count is an argument of the kernels, which then serve any count.
    key, count = source.key, np.asarray(source.count, float)
    spread = _spread(form, as_float(chosen.simulator), key) if form.form.needs_spread else None
    steps = _steps(form, chosen, key, count) if _roughness(form, chosen.simulator, key) is Roughness.JUMPS else None
    kernel = _slopes(form, chosen, spread, steps, key, count, source.size)

    def products(start: int) -> Products:
        (value, weight), (value_slope, weight_slope) = jax.tree.map(
            lambda x: np.asarray(x, float)[..., : source.count - start, :], kernel(np.uint32(source.first + start))
        )
        if not np.isfinite(value).all():
            raise FailedTile(start)
        terms = np.stack(np.broadcast_arrays(weight, value, weight_slope, value_slope))
        with np.errstate(invalid="ignore"):
            return np.einsum("iprc,jprc->ijcp", terms, terms)

    totals = driver.add_tiles(source, products)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean, sd, columns = _estimates(totals, at)
    without_step = np.zeros(len(at), bool) if steps is None else np.isnan(np.asarray(steps))
    return MeanSlopes(mean[:, 0], sd[:, 0], columns, ~np.isfinite(totals[0, 3]).all(axis=0), without_step)


@eqx.filter_jit
def _roughness(form: PreparedForm, simulator: Simulator, key: Key[Array, ""]) -> Roughness:
    """The result is static, so the code is read once for each model and check."""
    return roughness(form.form, simulator, key)


@eqx.filter_jit
def _spread(form: PreparedForm, simulator: Simulator, key: Key[Array, ""]) -> Spread | None:
    return pilot_spread(form.form, simulator, key)


@eqx.filter_jit
def _steps(form: PreparedForm, chosen: ChosenParameters, key: Key[Array, ""], count: Float[Either, ""]) -> Vector:
    shift = shift_for(count * chosen.simulator.plan.subjects, order=1)
    return choose_steps(lambda _: form.form, chosen.simulator_at, chosen.vector(), key, shift)


@compiled
def _slopes(
    start: UInt32[Array, ""],
    form: PreparedForm,
    chosen: ChosenParameters,
    spread: Spread | None,
    steps: Vector | None,
    key: Key[Array, ""],
    count: Float[Array, ""],
    size: int,
) -> tuple[tuple[Cells, Cells], tuple[Slopes, Slopes]]:
    """Each replicate's value and weight, and their slopes: by differences if there are ``steps``."""

    def terms(vector: Vector) -> tuple[Cells, Cells]:
        simulator = chosen.simulator_at(vector)
        found = terms_of(form.form, spread, count, simulator, *simulator.predicted(*numbered(key, start, size)))
        return found.value, found.weight

    at = chosen.vector()
    if steps is not None:
        return terms(at), central_differences(terms, at, steps)
    return jax.vmap(lambda direction: jax.jvp(terms, (at,), (direction,)), out_axes=(None, 0))(jnp.eye(len(at)))


def _estimates(
    products: Products, at: Float[np.ndarray, " parameter"]
) -> tuple[PerParameter, PerParameter, dict[str, PerParameter]]:
    """The mean, the SD, and the columns of ``MeanSlopes``.

    The mean is a ratio of two sums. Each standard error is that of an estimate's linearisation in the four terms.
    """
    count = products[0, 0]
    # A weight is 0 or 1, and where it is 0 so is every term. Its products are therefore the plain sums.
    one, mean, weight_slope, value_slope = products[0] / count
    derivative = value_slope - mean * weight_slope

    def standard_error(coefficients: Float[np.ndarray, "4 cell parameter"]) -> PerParameter:
        variance = np.maximum(np.einsum("i...,ij...,j...->...", coefficients, products, coefficients), 0) / count
        return np.sqrt(variance / (count - 1))

    # What one replicate's four terms add to each estimate's error.
    of_mean = np.stack([-mean, one, 0 * one, 0 * one])
    of_derivative = np.stack([-derivative, 0 * one, -mean, one]) - weight_slope * of_mean
    of_ratio = (of_derivative - derivative / mean * of_mean) / mean
    columns = {
        "derivative": derivative,
        "derivative_se": standard_error(of_derivative),
        "elasticity": at * derivative / mean,
        "elasticity_se": np.abs(at) * standard_error(of_ratio),
    }
    return mean, np.sqrt(np.maximum(products[1, 1] / count - mean**2, 0)), columns
