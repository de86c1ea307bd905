"""Which parameter would move a summary, and by about how much."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, PyTree

from jaxvpc._numerics.arrays import as_float
from jaxvpc.checks.base import Check
from jaxvpc.checks.drivers.evidence import CheckLike, as_check, prepare
from jaxvpc.checks.drivers.forms import PreparedForm
from jaxvpc.checks.drivers.slopes import ChosenParameters, MeanSlopes, PerParameter, mean_slopes
from jaxvpc.checks.result import Result
from jaxvpc.engine.planning import plan_for
from jaxvpc.model.parameters import NamedParameters
from jaxvpc.simulation.dataset import DataSet, observed_data
from jaxvpc.simulation.replicates import Replicates, host_driver, run_of
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.simulation.sources import Simulated
from jaxvpc.study.table import canonical
from jaxvpc.summaries.derivatives.singular import singular_parameters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxvpc.plots.style import GivenAxes

MAX_PARAMETERS = 200
_NUMBERS = ["observed", "mean", "sd"]
"""The columns of ``Sensitivity.cells`` that do not name a cell."""
_SINGULAR = "it belongs to a variance of 0 or a singular Ω. Take it at a small positive variance instead"
_NO_STEP = "it is on the edge of its range, or on a jump that no random effect blurs. Move it off that value"
_NOT_FINITE = "the model has no finite slope in it, or fails when it changes a little"


@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(Result):
    """What ``sensitivity`` returns."""

    cells: pd.DataFrame
    """Each value of the summary: what it is, the observed value, and the replicates' mean and SD."""
    derivatives: pd.DataFrame
    """As ``to_frame()`` gives it."""
    closing: pd.DataFrame
    """For each parameter alone: the linearised change that best closes the gap, and the share of it that closes."""
    name: str
    """The check's."""
    count: int
    target: str
    undefined: dict[str, str]
    """The parameters whose derivatives are NaN, each with the reason."""

    def to_frame(self) -> pd.DataFrame:
        """One row for each cell and parameter: the derivative and the elasticity, with their Monte Carlo SEs."""
        return self.derivatives.copy()

    def plot(self, *, ax: "GivenAxes" = None, cell: int | None = None) -> "Figure":
        """A tornado plot of one cell; or, for several, a map of the elasticities by parameter and cell.

        Args:
            ax: A matplotlib Axes. By default, that of a new figure.
            cell: A row of ``cells``, for a tornado plot of that one.

        Returns:
            The figure.
        """
        from jaxvpc.plots.sensitivity import plot_map, plot_tornado

        if cell is None and len(self.cells) > 1:
            return plot_map(self.derivatives, self.cells.drop(columns=_NUMBERS), self._title(), ax)
        cell = cell or 0
        if cell not in self.cells.index:
            raise ValueError(f"cell={cell!r} is not a row of .cells, from 0 to {len(self.cells) - 1}.")
        rows = self.derivatives[self.derivatives["cell"] == cell]
        return plot_tornado(rows, self.cells.iloc[cell], self._title(), ax)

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


def sensitivity(
    replicates: Replicates,
    statistic: CheckLike,
    *,
    parameters: Sequence[str] | None = None,
    columns: Sequence[str] = (),
) -> Sensitivity:
    """The derivatives of a summary's mean over the replicates, and the changes that would bring it to the observed one.

    The check is prepared once, for these replicates. What it takes from the model, such as a VPC's corrections, is then
    held, so that the observed summary stays where it is. ``expected`` lets that move with the parameters instead.

    Args:
        replicates: Of a model, without ``uncertainty``.
        statistic: A statistic, any other ``Check``, a function of the values, or the result of ``vpc``.
        parameters: Names as in ``parameters(model)``. By default, all.
        columns: Also AMT or covariates, each as a factor, now 1, on the whole column.

    Returns:
        Each cell's derivative and elasticity in each parameter, with their Monte Carlo standard errors.
    """
    run = run_of(replicates)
    source = run.simulated("Sensitivities")
    if source.simulator.sampler is not None:
        raise ValueError("Sensitivities are taken at one set of parameters. Leave out uncertainty=.")
    chosen, names, at = _choose(source, parameters, columns)
    check = as_check(statistic)
    plan = prepare(check, run)
    arguments = _as_arguments(check, plan, run)
    found = mean_slopes(PreparedForm.of(check.differentiable(arguments, run)), chosen, at, source, host_driver(run))

    reasons = _reasons(chosen, found)
    has_derivative = np.array([reason is None for reason in reasons])
    slopes = {name: np.where(has_derivative, values, np.nan) for name, values in found.columns.items()}
    summary, observed, sd = check._baseline(arguments, run) if check._planned is None else check._planned.baseline
    labels = check.labels(plan, summary).drop(columns=["n", "left", "right"], errors="ignore")
    cells = labels.assign(observed=observed, mean=found.mean, sd=np.where(np.isnan(sd), found.sd, sd))
    return Sensitivity(
        cells,
        _derivatives(cells, slopes, names, at),
        _closing(cells, slopes["derivative"], names, at),
        str(check),
        run.count,
        source.label,
        {name: reason for name, reason in zip(names, reasons, strict=True) if reason is not None},
    )


def _choose(
    source: Simulated, parameters: Sequence[str] | None, columns: Sequence[str]
) -> tuple[ChosenParameters, list[str], Float[np.ndarray, " parameter"]]:
    """What is to be varied, with each number's name and its present value."""
    model, study, named = source.model, source.study, NamedParameters(source.model)
    places = list(dict.fromkeys(named.places(named.names if parameters is None else parameters, "parameters=")))
    scaled = tuple(map(canonical, [columns] if isinstance(columns, str) else columns))
    names = [*(named.names[place] for place in places), *(f"factor on {name}" for name in scaled)]
    if not 0 < len(names) <= MAX_PARAMETERS:
        raise ValueError(f"Choose 1 to {MAX_PARAMETERS} parameters with parameters=; there are {len(names):,}.")
    study = study.with_values({name: study.design.table.numbers(name, default=0, rows=False) for name in scaled})
    simulator = Simulator(model, plan_for(model, study, source.size), source.target, None)
    at = np.r_[np.asarray(named.values(model), float)[places], np.ones(len(scaled))]
    return ChosenParameters(simulator, study, tuple(places), scaled), names, at


def _as_arguments(check: Check, plan: PyTree, run: Run) -> PyTree:
    """The plan with JAX arrays for NumPy's real ones, such as PRED, so that other values of them compile nothing.

    It stays as it is if the summary needs their values, to slice or to branch.
    """
    arrays, rest = eqx.partition(plan, eqx.is_inexact_array)
    if check.takes_numpy or all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays)):
        return plan

    def cells(arrays: PyTree, data: DataSet) -> PyTree:
        plan = eqx.combine(arrays, rest)
        return check.cells(plan, check.summarise_tile(plan, data))

    try:
        jax.eval_shape(cells, arrays, observed_data(run.study))
    except Exception:  # If the check is at fault, rather than the tracing, it raises again with the plan as it is.
        return plan
    return as_float(plan)


def _reasons(chosen: ChosenParameters, found: MeanSlopes) -> list[str | None]:
    """For each parameter, why it has no derivative; or None if it has one."""
    singular = np.r_[singular_parameters(chosen.simulator)[list(chosen.places)], np.zeros(len(chosen.columns), bool)]
    reasons = np.select([singular, found.without_step, found.not_finite], [_SINGULAR, _NO_STEP, _NOT_FINITE], "")
    return [reason or None for reason in reasons.tolist()]


def _derivatives(
    cells: pd.DataFrame, slopes: dict[str, PerParameter], names: list[str], at: Float[np.ndarray, " parameter"]
) -> pd.DataFrame:
    """A row for each cell and parameter."""
    cell = np.repeat(cells.index, len(names))
    labels = cells.drop(columns=_NUMBERS).iloc[cell].reset_index(drop=True)
    numbers = {"cell": cell, "parameter": names * len(cells), "value": np.tile(at, len(cells))}
    numbers |= {name: values.ravel() for name, values in slopes.items()}
    return pd.concat([labels.drop(columns=list(numbers), errors="ignore"), pd.DataFrame(numbers)], axis=1)


def _closing(
    cells: pd.DataFrame, slope: PerParameter, names: list[str], at: Float[np.ndarray, " parameter"]
) -> pd.DataFrame:
    """Least squares on the gaps, each in units of its cell's SD."""
    observed, mean, sd = cells[_NUMBERS].to_numpy(float).T
    with np.errstate(divide="ignore", invalid="ignore"):
        gap = (observed - mean) / sd
        used = np.isfinite(gap)
        gap, slope = gap[used], slope[used] / sd[used, None]
        change = gap @ slope / (slope**2).sum(axis=0)
        table = {
            "change": change,
            "relative_change": change / np.abs(at),
            "closed": change * (gap @ slope) / (gap @ gap),
        }
    table = {name: np.where(np.isinf(values), np.nan, values) for name, values in table.items()}
    # The best first; and among those that close as much, as all do for a single cell, the smallest change.
    order = np.lexsort((np.abs(table["relative_change"]), -table["closed"].round(6)))
    return pd.DataFrame({"parameter": names, "value": at, **table}).iloc[order].reset_index(drop=True)
