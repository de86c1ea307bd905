"""Each replicate's summary, in a form whose mean derivative is that of the summary's expectation.

Three devices do this. A summary that is continuous in the draws is differentiated through them. A count is
replaced by its probability given the effects. Where values jump, as discrete ones do and censored ones that are
left out, the summary is weighted by the likelihood of the values that it was made from.

Any other jump is reported by ``thresholds``, and left to ``differences``.
"""

import abc
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxvpc.model.predicted import Predicted
from jaxvpc.model.refusal import no_derivative
from jaxvpc.simulation.dataset import Censoring, DataSet
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.summaries.derivatives.indicators import Spread, Tile
from jaxvpc.summaries.derivatives.thresholds import Origin, Threshold

Cells = Float[Array, "replicate cell"]


class Drawn(NamedTuple):
    """A tile of replicates, with all that it was drawn from."""

    simulator: Simulator
    predicted: Predicted
    y: Tile
    """Uncensored."""


class WeightedCells(NamedTuple):
    """Each replicate's cells, and what weights them in a derivative."""

    value: Cells
    log_likelihood: Cells | None = None
    """Of the draws behind each cell that are held fixed in its derivative, if there are any."""


class Differentiable(eqx.Module):
    """What ``Check.differentiable`` returns: the check's cells, for ``expected``, ``summarise`` and ``sensitivity``.

    It is a pytree. As in a plan, its JAX arrays may be traced and have derivatives, and all else is compiled in.
    No replicate's cells may depend on the others in its tile.
    """

    @abc.abstractmethod
    def of_data(self, data: DataSet) -> Cells:
        """The cells of data sets that are given, and censored already."""

    @abc.abstractmethod
    def of_replicates(self, drawn: Drawn, spread: Spread | None) -> WeightedCells:
        """The cells of simulated data sets. ``spread`` is None unless ``needs_spread``."""

    @property
    def needs_spread(self) -> bool:
        """Whether it counts values past a threshold, and so needs to know how much they vary."""
        return False

    def spread(self, pilot: Drawn) -> Spread:
        """That of what is counted, from a few replicates. By default the records are."""
        return Spread.of_records(pilot.predicted, pilot.y)

    @property
    def has_kinks(self) -> bool:
        """Whether its slope jumps, as a percentile's does, other than at what ``thresholds`` finds."""
        return True

    def thresholds(self, simulator: Simulator, pilot: Drawn | None) -> list[Threshold]:
        """Where the user's code jumps in each replicate's values. Without a pilot, only their kinds mean anything."""
        return []

    def with_drawn_plan(self) -> Self:
        """The form to use if the check's ``prepare`` has read replicates, and so has run code that is not read."""
        return self

    @property
    def may_hide_jumps(self) -> bool:
        """Whether it must be taken to jump, whatever ``thresholds`` finds."""
        return False


def censored_tile(y: Tile, censoring: Censoring | None) -> DataSet:
    """Simulated values as the data sets that a check sees."""
    data = DataSet.simulated(y)
    return data if censoring is None else censoring(data)


def origin_of_values(simulator: Simulator, censoring: Censoring | None) -> Origin:
    """What a replicate's censored values are computed from, for ``find_thresholds``."""
    origin = Origin.DRAWN | Origin.PARAMETER
    if censoring is not None:
        origin |= Origin.CENSORED
    # A value may be exactly zero until a lagged dose arrives, or at a limit of zero.
    if simulator.plan.blocks.clock is not None or (censoring is not None and not np.all(censoring.limits)):
        origin |= Origin.FLAT
    return origin


def hold_draws(predicted: Predicted, y: Tile, *, everywhere: bool) -> tuple[Tile, Tile | None]:
    """The values, with discrete ones or all held fixed, and the log-likelihood of each that is held."""
    if not everywhere and not any(error.discrete for error in predicted.errors):
        return y, None
    fixed = lax.stop_gradient(y)
    held = (predicted.discrete() | everywhere) & jnp.isfinite(lax.stop_gradient(predicted).log_likelihood(fixed, None))
    safe, level = predicted.restricted_to(held, fixed)
    if everywhere:
        # A value with no residual error has no likelihood, so nothing accounts for its passing a limit.
        y += no_derivative(y, ~held & (fixed != 0))
    return jnp.where(held, fixed, y), jnp.where(held, safe.log_likelihood(level, None), 0.0)


def weighted_by_all(value: Cells, log_likelihoods: Tile | None) -> WeightedCells:
    """For cells that may depend on any record."""
    if log_likelihoods is None:
        return WeightedCells(value)
    return WeightedCells(value, jnp.broadcast_to(log_likelihoods.sum(axis=1, keepdims=True), value.shape))
