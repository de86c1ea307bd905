"""A function of the user's own, as a statistic."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxvpc._numerics.arrays import full_precision
from jaxvpc._pinning.pinned import Pinned
from jaxvpc.checks.statistics.base import Cells, Sides, Statistic, StatisticPlan, UnitValues
from jaxvpc.summaries.units import Units


@dataclass(frozen=True, eq=False)
class Custom(Statistic):
    """A pure JAX function of the values, which returns a number or a vector.

    A censored DV is at its limit, and a censored record's residual is NaN. The function keeps the globals, closures
    and helpers that it has when the statistic is made.

    Args:
        function: It gets the values of one group of one data set.
    """

    function: Callable[[Float[Array, " unit"]], ArrayLike]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise TypeError(f"Custom takes a function of the values, not {self.function!r}.")
        object.__setattr__(self, "function", Pinned(self.function))

    @property
    def takes_numpy(self) -> bool:
        return False

    @property
    def _reduces_with_users_code(self) -> bool:
        return True

    def _name(self, noun: str) -> str:
        own = getattr(self.function, "__name__", "<lambda>")
        return f"{'A function' if own == '<lambda>' else own} of {noun}"

    @full_precision
    def _apply(self, values: Float[Array, " unit"]) -> Float[Array, " element"]:
        result = self.function(values)
        if not isinstance(result, jax.Array | np.ndarray | np.number | float | int | list | tuple):
            raise TypeError(f"A statistic returns a number or a vector, not {type(result).__name__}.")
        return jnp.asarray(result, float).ravel()

    def reduce(self, values: UnitValues, side: Sides, units: Units) -> Cells:
        groups = jnp.split(values, units.bounds[1:-1].tolist(), axis=1)
        return jnp.concatenate([jax.vmap(self._apply)(part) for part in groups], axis=1)

    def labels(self, plan: StatisticPlan, summary: PyTree) -> pd.DataFrame:
        table = super().labels(plan, summary)
        sizes = [jax.eval_shape(self._apply, jnp.zeros(n)).size for n in table["n"]]
        table = table.iloc[np.repeat(np.arange(len(table)), sizes)].reset_index(drop=True)
        return table.assign(element=np.concatenate(list(map(np.arange, sizes)))) if max(sizes) > 1 else table
