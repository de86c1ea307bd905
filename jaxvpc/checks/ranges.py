"""The usual result of a check: each observed number, within the range of the replicates'."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc._numerics.either import Either, EitherScalar
from jaxvpc._numerics.quantiles import Method, column_quantiles
from jaxvpc._numerics.ranks import Alternative
from jaxvpc.checks.individuals.shrinkage import Shrinkage
from jaxvpc.checks.result import Result, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxvpc.checks.base import Check
    from jaxvpc.plots.style import GivenAxes

RANGE = ("observed", "lower", "median", "upper")


class Ranges(NamedTuple):
    """What ``describe`` gives for a statistic, or for a check of your own: arrays with a number for each cell."""

    observed: Float[Either, " cell"]
    lower: Float[Either, " cell"]
    median: Float[Either, " cell"]
    upper: Float[Either, " cell"]
    p_value: EitherScalar | float
    """For all cells together."""
    p_values: Float[Either, " cell"]
    """For each cell by itself."""


@dataclass(frozen=True)
class CheckSettings:
    """The arguments of ``check``, and what the replicates were."""

    statistic: "Check"
    level: float
    alternative: Alternative | None
    """None for a check with a ``compare`` of its own."""
    count: int
    target: str


@dataclass(frozen=True, repr=False, eq=False)
class CheckResult(Result):
    """What ``check`` returns for a statistic, or for a check of your own.

    ``observed``, ``lower``, ``median`` and ``upper`` are numbers, or arrays for several groups or elements.
    """

    settings: CheckSettings
    cells: pd.DataFrame
    """The group and element of each value, and its number of records or subjects."""
    table: pd.DataFrame
    values: Float[np.ndarray, "replicate cell"]
    """The statistic of each replicate."""
    p_value: float | None
    """For all values together. None under effects that were estimated from the same data."""
    records: pd.DataFrame | None = None
    """For a count, the observations behind it."""
    shrinkage: Shrinkage | None = None
    """Under the conditional target."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, settings: CheckSettings, cells: pd.DataFrame, ranges: Ranges, values: Float[np.ndarray, "replicate cell"]
    ) -> Self:
        """Tabulate a check's ranges.

        Args:
            settings: Of the check.
            cells: A row that names each cell.
            ranges: From ``Check.describe``.
            values: The cells of each replicate.

        Returns:
            The result, with no records and no shrinkage.
        """
        table = pd.DataFrame({name: np.asarray(getattr(ranges, name), float) for name in RANGE})
        table = table.assign(
            outside=(table["observed"] < table["lower"]) | (table["observed"] > table["upper"]),
            p_value=np.asarray(ranges.p_values, float),
            undefined=np.isnan(values).sum(axis=0),
        )
        notes = []
        if table["undefined"].any():
            notes.append("undefined: the replicates in which the statistic is NaN. They are left out.")
        return cls(settings, cells, table, values, float(ranges.p_value), notes=tuple(notes))

    def _column(self, name: str) -> np.ndarray | float:
        values = self.table[name].to_numpy(copy=True)
        return values.item() if len(values) == 1 else values

    observed = property(lambda self: self._column("observed"), doc="The statistic of the observed data.")
    lower = property(lambda self: self._column("lower"), doc="The lower end of the replicates' central range.")
    median = property(lambda self: self._column("median"), doc="The replicates' median.")
    upper = property(lambda self: self._column("upper"), doc="The upper end of the replicates' central range.")
    outside = property(lambda self: self._column("outside"), doc="Whether the observed value is outside the range.")

    def to_frame(self) -> pd.DataFrame:
        """One row for each group and element."""
        return pd.concat([self.cells, self.table], axis=1)

    def plot(self, *, ax: "GivenAxes" = None, xlabel: str | None = None) -> "Figure":
        """A histogram of the replicates for each value. More than nine values are drawn as ranges, in one Axes.

        Args:
            ax: A matplotlib Axes for each panel. By default, those of a new figure.
            xlabel: By default, the statistic's name.

        Returns:
            The figure.
        """
        from jaxvpc.plots.check import plot_checks

        name, settings = str(self.settings.statistic), self.settings
        return plot_checks(
            self.cells,
            {f"Target: {settings.target}": (self.table, self.values)},
            level=settings.level,
            title=[f"{name}; {settings.count:,} replicates"],
            label=name if xlabel is None else xlabel,
            whole=pd.api.types.is_integer_dtype(self.table["observed"]),
            ax=ax,
        )

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        settings = self.settings
        lines = [
            f"{settings.statistic}; {settings.count:,} replicates",
            f"Target: {settings.target}",
            f"lower to upper: the replicates' central {100 * settings.level:g}%",
        ]
        if self.p_value is not None:
            together = ", all rows together" if len(self.table) > 1 else ""
            lines.append(f"p = {number(self.p_value)} ({settings.alternative or 'by its own comparison'}{together})")
        return [*lines, *self.notes], for_printing(self.to_frame())


def for_printing(table: pd.DataFrame) -> pd.DataFrame:
    """Put each proportion beside its count, and leave out the columns that say nothing."""
    for name in RANGE:
        if f"{name}_proportion" in table:
            shares = table.pop(f"{name}_proportion")
            table[name] = [f"{count:.0f} ({share:.1%})" for count, share in zip(table[name], shares, strict=True)]
    return table.drop(columns=[name for name in ("p_value", "undefined") if not table[name].fillna(0).any()])


def range_table(
    observed: Float[np.ndarray, " cell"], simulated: Float[np.ndarray, "replicate cell"], level: float, method: Method
) -> pd.DataFrame:
    """A row for each cell, with the observed value and the replicates' median and central range."""
    tail = (1 - level) / 2
    rows = np.vstack([observed, column_quantiles(simulated, np.array([tail, 0.5, 1 - tail]), method)])
    return pd.DataFrame(rows.T, columns=list(RANGE))
