"""The statistics that ``check`` takes."""

import abc
import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc._numerics.arrays import full_precision
from jaxvpc._numerics.quantiles import Either, sort_within, sorted_quantiles
from jaxvpc._numerics.segments import sum_within, take_columns
from jaxvpc._pinning.pinned import Pinned
from jaxvpc.errors import require_choice
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.selection import Columns, as_names
from jaxvpc.study.censoring import ABOVE, BELOW
from jaxvpc.summaries.units import OWN_COLUMNS, Of, Units, make_units

Values = Float[Either, "replicate unit"]
Cells = Float[Either, "replicate cell"]
_NOUNS = {"dv": "DV", "residual": "IWRES", "cmax": "Cmax", "trough": "trough", "auc": "AUC"}


@dataclass(frozen=True, eq=False)
class Statistic(abc.ABC):
    """A summary of a data set.

    Args:
        of: What is summarised: each record's ``"dv"`` or standardised ``"residual"``, or each subject's
            ``"cmax"``, ``"trough"`` or trapezoidal ``"auc"``.
        where: The records to use: an expression on the columns, such as ``"TROUGH and DOSE_NUMBER >= 4"``,
            or a Boolean for each observation.
        by: Columns to split by.
        bins: Bins for the last column of ``by``, as in ``vpc``.
        pool_endpoints: Several endpoints are summarised apart, unless this is set.
    """

    _: KW_ONLY
    of: Of = "dv"
    where: Any = None
    by: str | Sequence[str] | None = None
    bins: Bins | None = None
    pool_endpoints: bool = False
    on_host: ClassVar[bool] = True
    """Whether ``reduce`` takes NumPy arrays as well as JAX's."""

    def __post_init__(self) -> None:
        require_choice("of", self.of, get_args(Of))
        for name in ("where", "by", "bins"):  # The caller's arrays and lists may go on to change.
            object.__setattr__(self, name, copy.deepcopy(getattr(self, name)))

    @abc.abstractmethod
    def name(self, noun: str) -> str:
        """In words, given the word for what is summarised."""

    @abc.abstractmethod
    def reduce(self, values: Values, side: Any, units: Units) -> Cells:
        """Summarise each group. A value is NaN where it does not exist, as a censored record's residual."""

    def cells(self, units: Units) -> pd.DataFrame:
        """What each column of ``reduce`` stands for."""
        return units.groups.assign(n=np.diff(units.bounds))

    def units(self, columns: Columns) -> Units:
        by = as_names(self.by, OWN_COLUMNS)
        if self.bins is not None and not by:
            raise ValueError('bins= goes with by=, as in by="TIME", bins="auto".')
        return make_units(columns, self.of, self.where, by if self.pool_endpoints else columns.apart(by), self.bins)

    def __str__(self) -> str:
        chosen = f", where {self.where}" if isinstance(self.where, str) else ", on chosen records"
        return self.name(_NOUNS[self.of]) + ("" if self.where is None else chosen)


def _present(values: Values, units: Units) -> tuple[Any, Values, Cells]:
    """The array namespace, the values with zero for NaN, and how many each group has. Only residuals can be NaN."""
    xp: Any = values.__array_namespace__()
    if units.of != "residual":
        return xp, values, xp.broadcast_to(np.diff(units.bounds).astype(values.dtype), (len(values), len(units.groups)))
    missing = xp.isnan(values)
    return xp, xp.where(missing, 0.0, values), sum_within((~missing).astype(values.dtype), units.bounds)


def _ratio(xp: Any, total: Cells, count: Cells) -> Cells:
    return xp.where(count > 0, total / xp.where(count > 0, count, 1.0), np.nan)


class Mean(Statistic):
    """The mean."""

    def name(self, noun: str) -> str:
        return f"Mean {noun}"

    def reduce(self, values: Values, side: Any, units: Units) -> Cells:
        xp, filled, count = _present(values, units)
        return _ratio(xp, sum_within(filled, units.bounds), count)


class Variance(Statistic):
    """The sample variance, with n − 1."""

    def name(self, noun: str) -> str:
        return f"Variance of {noun}"

    def reduce(self, values: Values, side: Any, units: Units) -> Cells:
        # Measured from one of its own, a group of equal values has a variance of exactly zero.
        origin = _present(values, units)[1][:, units.bounds[:-1]]
        xp, shifted, count = _present(values - take_columns(origin, units.group), units)
        total, squares = (sum_within(x, units.bounds) for x in (shifted, shifted**2))
        return _ratio(xp, xp.maximum(squares - total**2 / xp.maximum(count, 1.0), 0.0), count - 1)


class SD(Variance):
    """The sample standard deviation, with n − 1."""

    def name(self, noun: str) -> str:
        return f"SD of {noun}"

    def reduce(self, values: Values, side: Any, units: Units) -> Cells:
        xp: Any = values.__array_namespace__()
        variance = super().reduce(values, side, units)
        return xp.where(variance > 0, xp.where(variance > 0, variance, 1.0) ** 0.5, variance)


@dataclass(frozen=True, eq=False)
class Quantile(Statistic):
    """The quantile at a probability from 0 to 1, by linear interpolation."""

    probability: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.probability <= 1:
            raise ValueError(f"Quantile takes a probability from 0 to 1, not {self.probability!r}.")

    def name(self, noun: str) -> str:
        return f"Median {noun}" if self.probability == 0.5 else f"{self.probability:g} quantile of {noun}"

    def reduce(self, values: Values, side: Any, units: Units) -> Cells:
        xp, _, count = _present(values, units)
        ordered = sort_within(xp.where(xp.isnan(values), np.inf, values), units.bounds)
        return sorted_quantiles(ordered, units.bounds[:-1], count.astype(int), np.array([self.probability], float))[
            ..., 0
        ]


class Count(Statistic):
    """Reported as a count and as a proportion."""

    @abc.abstractmethod
    def flags(self, values: Values, side: Any) -> Any:
        """The units that count."""

    @property
    @abc.abstractmethod
    def edges(self) -> list[tuple[float, int]]:
        """Each threshold, and the side of it that counts."""

    def reduce(self, values: Values, side: Any, units: Units) -> Cells:
        return sum_within(self.flags(values, side).astype(np.int32), units.bounds).astype(values.dtype)

    def proportion(self, count: Cells, values: Values, units: Units) -> Cells:
        xp, _, present = _present(values, units)
        return _ratio(xp, count, present)


@dataclass(frozen=True, eq=False)
class CountPast(Count):
    threshold: float
    direction: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not np.isfinite(self.threshold):
            raise ValueError(f"The threshold must be a finite number, not {self.threshold!r}.")

    def name(self, noun: str) -> str:
        return f"Count of {noun} {'below' if self.direction == BELOW else 'above'} {self.threshold:g}"

    @property
    def edges(self) -> list[tuple[float, int]]:
        return [(float(self.threshold), self.direction)]

    def flags(self, values: Values, side: Any) -> Any:
        past = values < self.threshold if self.direction == BELOW else values > self.threshold
        return past if side is None else past | (side == self.direction)

    def units(self, columns: Columns) -> Units:
        units, design = super().units(columns), columns.design
        if design.has_limits and self.of not in ("residual", "auc"):
            lower, upper = design.known_limits()
            design.observations.refuse(
                np.isin(np.arange(len(lower)), units.order) & ((self.threshold < lower) | (self.threshold > upper)),
                lambda i: (
                    f"the threshold, {self.threshold:g}, is outside the quantifiable range, {lower[i]:g} to "
                    f"{upper[i]:g}, so a censored value could lie on either side. Choose a threshold within it."
                ),
            )
        return units


class CountBelow(CountPast):
    """How many values are below a threshold. Those censored below their limit count."""

    direction = BELOW


class CountAbove(CountPast):
    """How many values are above a threshold. Those censored above their limit count."""

    direction = ABOVE


@dataclass(frozen=True, eq=False)
class CountResiduals(Count):
    """How many standardised residuals (IWRES) lie beyond ±limit. Censored records have none."""

    limit: float = 1.96
    _: KW_ONLY
    of: Literal["residual"] = "residual"

    def __post_init__(self) -> None:
        require_choice("of", self.of, ["residual"])
        super().__post_init__()
        if not 0 < self.limit < np.inf:
            raise ValueError(f"The limit must be a positive number, not {self.limit!r}.")

    def name(self, noun: str) -> str:
        return f"Count of |{noun}| above {self.limit:g}"

    @property
    def edges(self) -> list[tuple[float, int]]:
        return [(float(self.limit), ABOVE), (-float(self.limit), BELOW)]

    def flags(self, values: Values, side: Any) -> Any:
        return (values > self.limit) | (values < -self.limit)


@dataclass(frozen=True, eq=False)
class Custom(Statistic):
    """A pure JAX function of the values, which returns a number or a vector.

    A censored DV is at its limit, and a censored record's residual is NaN. The function keeps the globals, closures
    and helpers that it has when the statistic is made.
    """

    function: Callable[[Any], Any]
    on_host = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise TypeError(f"Custom takes a function of the values, not {self.function!r}.")
        object.__setattr__(self, "function", Pinned(self.function))

    def name(self, noun: str) -> str:
        own = getattr(self.function, "__name__", "<lambda>")
        return f"{'A function' if own == '<lambda>' else own} of {noun}"

    @full_precision
    def _apply(self, values: Any) -> Any:
        result = self.function(values)
        if not isinstance(result, jax.Array | np.ndarray | np.number | float | int | list | tuple):
            raise TypeError(f"A statistic returns a number or a vector, not {type(result).__name__}.")
        return jnp.asarray(result, float).ravel()

    def reduce(self, values: Values, side: Any, units: Units) -> Cells:
        groups = jnp.split(values, units.bounds[1:-1].tolist(), axis=1)
        return jnp.concatenate([jax.vmap(self._apply)(part) for part in groups], axis=1)

    def cells(self, units: Units) -> pd.DataFrame:
        table = super().cells(units)
        sizes = [jax.eval_shape(self._apply, jnp.zeros(n)).size for n in table["n"]]
        table = table.iloc[np.repeat(np.arange(len(table)), sizes)].reset_index(drop=True)
        return table.assign(element=np.concatenate(list(map(np.arange, sizes)))) if max(sizes) > 1 else table
