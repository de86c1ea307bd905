"""Which parameter would move a summary, and by about how much."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float

from jaxvpc._numerics.arrays import as_float
from jaxvpc.checks.drivers.evidence import as_check, prepare
from jaxvpc.checks.drivers.forms import PreparedForm
from jaxvpc.checks.result import Result
from jaxvpc.engine.planning import plan_for
from jaxvpc.model.parameters import NamedParameters
from jaxvpc.model.refusal import singular_effects
from jaxvpc.simulation.host import FailedTile
from jaxvpc.simulation.replicates import Replicates, host_driver, run_of
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.simulation.simulate import Simulator, numbered
from jaxvpc.simulation.targets import Conditional
from jaxvpc.study.study import Study
from jaxvpc.study.table import canonical
from jaxvpc.summaries.derivatives.differences import central_differences
from jaxvpc.summaries.derivatives.form import Cells
from jaxvpc.summaries.derivatives.indicators import Spread
from jaxvpc.summaries.derivatives.means import terms_of
from jaxvpc.summaries.derivatives.pilot import pilot_spread
from jaxvpc.summaries.derivatives.roughness import Roughness, roughness
from jaxvpc.summaries.derivatives.steps import Vector, choose_steps, shift_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PARAMETERS = 200
Slopes = Float[Array, "parameter replicate cell"]
_SINGULAR = "it belongs to a variance of 0 or a singular Ω. Take it at a small positive variance instead"
_NO_STEP = "it is on the edge of its range, or on a jump that no random effect blurs. Move it off that value"
_NOT_FINITE = "the model has no finite slope in it, or fails when it changes a little"


@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(Result):
    cells: pd.DataFrame
    """Each value of the summary: what it is, the observed value, and the replicates' mean and SD."""
    derivatives: pd.DataFrame
    closing: pd.DataFrame
    """For each parameter alone: the linearised change that best closes the gap, and the share of it that closes."""
    name: str
    count: int
    target: str
    undefined: dict[str, str]
    """The parameters whose derivatives are NaN, each with the reason."""

    def to_frame(self) -> pd.DataFrame:
        """One row for each cell and parameter: the derivative and the elasticity, with their Monte Carlo SEs."""
        return self.derivatives.copy()

    def plot(self, *, ax: Any = None, cell: int | None = None) -> "Figure":
        """A tornado plot of one row of ``cells``; or, for several, a map of parameter against cell."""
        from jaxvpc.plots.sensitivity import plot_map, plot_tornado

        keys = self.cells.drop(columns=["observed", "mean", "sd"])
        if cell is None and len(keys) > 1:
            return plot_map(self.derivatives, keys, self._title(), ax)
        if (cell or 0) not in keys.index:
            raise ValueError(f"cell={cell!r} is not a row of .cells, from 0 to {len(keys) - 1}.")
        rows = self.derivatives[self.derivatives["cell"] == (cell or 0)]
        return plot_tornado(rows, self.cells.iloc[cell or 0], self._title(), ax)

    def _title(self) -> list[str]:
        return [f"Sensitivity: {self.name}; {self.count:,} replicates", f"Target: {self.target}"]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        lines, table = self._title(), self.closing
        if len(self.cells) == 1:
            row = self.cells.iloc[0]
            lines.append(
                f"Observed {row['observed']:.4g}; the replicates' mean is {row['mean']:.4g}, with SD {row['sd']:.3g}"
            )
            slopes = self.derivatives[["parameter", "derivative", "derivative_se", "elasticity", "elasticity_se"]]
            table = table.drop(columns="closed").merge(slopes, on="parameter")
        lines += [f"No derivative in {name}: {reason}." for name, reason in self.undefined.items()]
        lines.append(
            "change: of that parameter alone, to best close the gap. It is linearised, so trust it only if small."
        )
        return lines, table.dropna(axis=1, how="all")


class _Varied(eqx.Module):
    """A run, as a function of the chosen parameters followed by a factor on each chosen column."""

    simulator: Simulator
    study: Study
    places: tuple[int, ...] = eqx.field(static=True)
    columns: tuple[str, ...] = eqx.field(static=True)

    def now(self) -> Vector:
        model = self.simulator.model
        chosen = jnp.asarray(NamedParameters(model).values(model), float)[np.array(self.places, int)]
        return jnp.concatenate([chosen, jnp.ones(len(self.columns))])

    def at(self, numbers: Vector) -> Simulator:
        simulator, split = as_float(self.simulator), len(self.places)
        named = NamedParameters(simulator.model)
        every = jnp.asarray(named.values(simulator.model), float).at[np.array(self.places, int)].set(numbers[:split])
        scaled = {name: self.study.values[name] * x for name, x in zip(self.columns, numbers[split:], strict=True)}
        model = named.build(simulator.model, every)
        return Simulator(model, simulator.plan.with_values(scaled), simulator.target, None)


_pilot_spread = eqx.filter_jit(lambda form, *rest: pilot_spread(form.form, *rest))


@eqx.filter_jit
def _steps(form: PreparedForm, varied: _Varied, key: Array, count: Array | np.ndarray) -> Vector:
    return choose_steps(
        lambda _: form.form, varied.at, varied.now(), key, shift_for(count * varied.simulator.plan.subjects, 1)
    )


# The result is static, so the code is read once for each model and statistic.
_roughness = eqx.filter_jit(lambda form, *rest: roughness(form.form, *rest))


@compiled
def _slopes(
    start: Array,
    form: PreparedForm,
    varied: _Varied,
    spread: Spread | None,
    steps: Vector | None,
    key: Array,
    count: Array,
    size: int,
) -> tuple[tuple[Cells, Cells], tuple[Slopes, Slopes]]:
    """Each replicate's value and weight, and their slopes."""

    def terms(numbers: Vector) -> tuple[Cells, Cells]:
        simulator = varied.at(numbers)
        return terms_of(form.form, spread, count, simulator, *simulator.predicted(*numbered(key, start, size)))[:2]

    now = varied.now()
    if steps is not None:
        return terms(now), central_differences(terms, now, steps)
    return jax.vmap(lambda direction: jax.jvp(terms, (now,), (direction,)), out_axes=(None, 0))(jnp.eye(len(now)))


def _estimates(
    products: Float[np.ndarray, "4 4 cell parameter"], at: Float[np.ndarray, " parameter"]
) -> dict[str, Float[np.ndarray, "cell parameter"]]:
    """From the sums over replicates of the products of four terms: the weight, the value, and the slope of each.

    The mean is a ratio of two sums. Each standard error is that of an estimate's linearisation in the four terms.
    """
    count = products[0, 0]
    # A weight is 0 or 1, and where it is 0 so is every term. Its products are therefore the plain sums.
    one, mean, weight_slope, value_slope = products[0] / count
    derivative = value_slope - mean * weight_slope

    def variance(coefficients: np.ndarray) -> np.ndarray:
        return np.maximum(np.einsum("i...,ij...,j...->...", coefficients, products, coefficients), 0) / count

    of_mean = np.stack([-mean, one, 0 * one, 0 * one])
    of_derivative = np.stack([-derivative, 0 * one, -mean, one]) - weight_slope * of_mean
    of_ratio = (of_derivative - derivative / mean * of_mean) / mean
    return {
        "mean": mean,
        "sd": np.sqrt(np.maximum(products[1, 1] / count - mean**2, 0)),
        "derivative": derivative,
        "derivative_se": np.sqrt(variance(of_derivative) / (count - 1)),
        "elasticity": at * derivative / mean,
        "elasticity_se": np.abs(at) * np.sqrt(variance(of_ratio) / (count - 1)),
    }


def _undefined(varied: _Varied, steps: Vector | None, failed: Bool[np.ndarray, " parameter"]) -> dict[int, str]:
    """The place of each parameter that has no derivative, with the reason."""
    zeros = jax.tree.map(np.zeros_like, eqx.filter(varied.simulator.model, eqx.is_inexact_array))
    flags = zeros
    if not isinstance(varied.simulator.target, Conditional):
        flags = eqx.tree_at(lambda model: model.effects, zeros, singular_effects(varied.simulator.model.effects))
    singular = np.asarray(NamedParameters(flags).values(flags))[list(varied.places)]
    reasons = dict.fromkeys(np.flatnonzero(failed).tolist(), _NOT_FINITE)
    if steps is not None:
        reasons |= dict.fromkeys(np.flatnonzero(np.isnan(np.asarray(steps))).tolist(), _NO_STEP)
    return reasons | dict.fromkeys(np.flatnonzero(singular).tolist(), _SINGULAR)


def sensitivity(
    replicates: Replicates, statistic: Any, *, parameters: Sequence[str] | None = None, columns: Sequence[str] = ()
) -> Sensitivity:
    """The derivatives of a summary's mean over the replicates.

    Args:
        statistic: As for ``check``; or the result of ``vpc``.
        parameters: Names as in ``parameters(model)``. By default, all.
        columns: Also AMT or covariates, each as a factor, now 1, on the whole column.
    """
    source = run_of(replicates).simulated("Sensitivities")
    if source.simulator.drawn is not None:
        raise ValueError("Sensitivities are taken at one set of parameters. Leave out uncertainty=.")
    model, study, named = source.model, replicates.study, NamedParameters(source.model)
    places = list(dict.fromkeys(named.places(named.names if parameters is None else parameters, "parameters=")))
    scaled = tuple(map(canonical, [columns] if isinstance(columns, str) else columns))
    names = [*(named.names[place] for place in places), *(f"factor on {name}" for name in scaled)]
    if not 0 < len(names) <= MAX_PARAMETERS:
        raise ValueError(f"Choose 1 to {MAX_PARAMETERS} parameters with parameters=; there are {len(names):,}.")
    check, run = as_check(statistic), run_of(replicates)
    plan = prepare(check, run)
    form = PreparedForm.of(check.differentiable(plan, run))
    table = study.design.table
    given = study.with_values({name: table.numbers(name, default=0, rows=False) for name in scaled})
    simulator = Simulator(model, plan_for(model, given, source.size), source.target, None)
    varied, count = _Varied(simulator, given, tuple(places), scaled), np.asarray(replicates.count, float)
    spread = _pilot_spread(form, as_float(simulator), source.key) if form.form.needs_spread else None
    jumps = _roughness(form, simulator, source.key) is Roughness.JUMPS
    steps = _steps(form, varied, source.key, count) if jumps else None
    kernel = _slopes(form, varied, spread, steps, source.key, count, source.size)

    def products(start: int) -> Float[np.ndarray, "4 4 cell parameter"]:
        (value, weight), (value_slope, weight_slope) = jax.tree.map(
            lambda x: np.asarray(x, float)[..., : replicates.count - start, :], kernel(np.uint32(source.first + start))
        )
        if not np.isfinite(value).all():
            raise FailedTile(start)
        terms = np.stack(np.broadcast_arrays(weight, value, weight_slope, value_slope))
        with np.errstate(invalid="ignore"):
            return np.einsum("iprc,jprc->ijcp", terms, terms)

    totals = host_driver(run_of(replicates)).add_tiles(source, products)
    at = np.r_[np.asarray(named.values(model), float)[places], np.ones(len(scaled))]
    undefined = _undefined(varied, steps, ~np.isfinite(totals[0, 3]).all(axis=0))
    with np.errstate(divide="ignore", invalid="ignore"):
        results = _estimates(totals, at)
    mean, sd = results.pop("mean")[:, 0], results.pop("sd")[:, 0]
    for values in results.values():
        values[:, list(undefined)] = np.nan
    cells = check._gap(plan, run).drop(columns=["n", "left", "right"], errors="ignore").assign(mean=mean)
    cells["sd"] = cells.pop("sd").fillna(pd.Series(sd))
    cell = np.repeat(cells.index, len(names))
    derivatives = cells.drop(columns=["observed", "mean", "sd"]).iloc[cell].reset_index(drop=True)
    derivatives = derivatives.assign(cell=cell, parameter=names * len(cells), value=np.tile(at, len(cells)))
    derivatives = derivatives.assign(**{name: x.ravel() for name, x in results.items()})
    name = str(check)
    closing = _closing(cells, results["derivative"], names, at)
    reasons = {names[place]: undefined[place] for place in sorted(undefined)}
    return Sensitivity(cells, derivatives, closing, name, replicates.count, source.label, reasons)


def _closing(
    cells: pd.DataFrame, slope: Float[np.ndarray, "cell parameter"], names: list[str], at: np.ndarray
) -> pd.DataFrame:
    """Least squares on the gaps, each in units of its cell's SD."""
    gap = ((cells["observed"] - cells["mean"]) / cells["sd"]).to_numpy()
    used = np.isfinite(gap)
    gap, slope = gap[used], slope[used] / cells["sd"].to_numpy()[used, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        change = gap @ slope / (slope**2).sum(axis=0)
        table = {
            "change": change,
            "relative_change": change / np.abs(at),
            "closed": change * (gap @ slope) / (gap @ gap),
        }
    frame = pd.DataFrame({"parameter": names, "value": at, **table}).replace([np.inf, -np.inf], np.nan)
    order = np.lexsort((frame["relative_change"].abs(), -frame["closed"].round(6)))
    return frame.iloc[order].reset_index(drop=True)
