"""The population model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import pandas as pd
from jaxtyping import Array, PyTree

from jaxvpc.arrays import as_leaves
from jaxvpc.data.table import canonical
from jaxvpc.errors import ModelError
from jaxvpc.model.effects import Blocks, Effects
from jaxvpc.model.residual import Error
from jaxvpc.pk.structure import Structure


class Covariates:
    """One record's values by column name, in any case: the ``cov`` argument of ``individual``."""

    def __init__(self, values: Mapping[str, Array]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Array:
        return self._values[canonical(name)]

    def __contains__(self, name: str) -> bool:
        return canonical(name) in self._values

    def get(self, name: str, default: Any = None) -> Any:
        return self._values[canonical(name)] if name in self else default


Individual = Callable[[Any, dict[str, Array], Any], Structure]


class Model(eqx.Module):
    """A population model. It is a pytree, and its numbers are leaves that ``grad`` and ``vmap`` reach.

    Args:
        individual: ``individual(theta, eta, cov)`` returns one subject's structural model, in plain JAX.
        theta: The fixed effects: a dict, or any pytree.
        effects: The distribution of ``eta``, a list of independent ones, or None.
        error: The residual error.
    """

    individual: Individual = eqx.field(static=True)
    theta: PyTree
    effects: Effects
    error: Error

    def __init__(
        self,
        individual: Individual,
        *,
        theta: PyTree = None,
        effects: Effects | Sequence[Effects] | None = None,
        error: Error,
    ) -> None:
        if not callable(individual):
            raise ModelError("Model takes a function, individual(theta, eta, cov), as its first argument.")
        if not isinstance(error, Error):
            raise ModelError("error= takes Additive, Proportional, Combined or LogNormal, as in Additive(sd=0.1).")
        self.individual = individual
        self.theta = as_leaves(theta.to_dict() if isinstance(theta, pd.Series) else theta)
        self.effects = effects if isinstance(effects, Effects) else Blocks(tuple(effects or ()))
        self.error = error

    def structure(self, eta: dict[str, Array], covariates: Mapping[str, Array]) -> Structure:
        return self.individual(self.theta, eta, Covariates(covariates))
