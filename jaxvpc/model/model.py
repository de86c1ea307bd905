"""The population model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import pandas as pd
from jaxtyping import Array, PyTree

from jaxvpc._numerics.arrays import as_float, as_leaves
from jaxvpc._pinning.pinned import Pinned, with_own_arrays, with_pinned_code
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.effects import EffectBlocks, Effects
from jaxvpc.model.residual import Error
from jaxvpc.pk.states import arguments_of
from jaxvpc.pk.structure import Structure, scalar
from jaxvpc.study.table import canonical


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
Errors = Error | Mapping[Any, Error]


class ErrorFunction(eqx.Module):
    """Keeps a function out of the model's leaves."""

    function: Callable[..., Errors] = eqx.field(static=True)


class Model(eqx.Module):
    """A population model. It is a pytree, and its numbers are leaves that ``grad`` and ``vmap`` reach.

    Its functions are pinned: they keep the globals, closures and helpers that they have when the model is made.

    Args:
        individual: ``individual(theta, eta, cov)`` returns one subject's structural model, in plain JAX.
        theta: The fixed effects: a dict, or any pytree.
        effects: The distribution of ``eta``, a list of independent ones, or None.
        error: The residual error, or a dict of them by endpoint; or a function ``error(theta, eta, cov)`` that
            returns either for one observation. A fourth argument receives what ``output`` does, and a
            function of ``theta`` alone serves all observations.
        endpoint: The column that tells the endpoints apart. By default DVID, or failing that CMT.
        label: A few words on where the values came from, such as "initial values, not estimates". The checks
            repeat them in their prints and plots.
    """

    individual: Individual = eqx.field(static=True)
    theta: PyTree
    effects: Effects
    error: Any
    endpoint: str | None = eqx.field(static=True)
    label: str | None = eqx.field(static=True)

    def __init__(
        self,
        individual: Individual,
        *,
        theta: PyTree = None,
        effects: Effects | Sequence[Effects] | None = None,
        error: Errors | Callable[..., Errors] | ErrorFunction,
        endpoint: str | None = None,
        label: str | None = None,
    ) -> None:
        if not callable(individual):
            raise ModelError("Model takes a function, individual(theta, eta, cov), as its first argument.")
        if not isinstance(label, str | None):
            raise ModelError(f"label= takes a few words of text, not {label!r}.")
        error = error.function if isinstance(error, ErrorFunction) else error
        if callable(error) and not isinstance(error, type):
            self.error = ErrorFunction(Pinned(error))
        else:
            self.error = _as_it_is_now(as_leaves(_checked(error)))
        self.theta = _as_it_is_now(as_leaves(theta.to_dict() if isinstance(theta, pd.Series) else theta))
        self.effects = _as_it_is_now(effects if isinstance(effects, Effects) else EffectBlocks(tuple(effects or ())))
        self.individual = Pinned(individual, beside=(self.theta, self.effects, self.error))
        self.endpoint = None if endpoint is None else canonical(endpoint)
        self.label = label or None

    def structure(self, eta: dict[str, Array], covariates: Mapping[str, Array]) -> Structure:
        return self.individual(self.theta, self.effects.current(eta, covariates), Covariates(covariates))

    @property
    def error_varies(self) -> bool:
        return isinstance(self.error, ErrorFunction) and arguments_of(self.error.function) != 1

    def error_at(self, eta: dict[str, Array], covariates: Mapping[str, Array], state: Any) -> Errors:
        """That of one observation."""
        if not isinstance(self.error, ErrorFunction):
            return self.error
        given: tuple[Any, ...] = (self.theta,)
        if self.error_varies:
            given += (self.effects.current(eta, covariates), Covariates(covariates), state)
        return as_float(as_leaves(_checked(self.error.function(*given[: max(arguments_of(self.error.function), 3)]))))


def _as_it_is_now(part: PyTree) -> PyTree:
    return with_own_arrays(with_pinned_code(part))


def _checked(error: Any) -> Errors:
    parts = list(error.values()) if isinstance(error, Mapping) else [error]
    if not parts or not all(isinstance(part, Error) for part in parts):
        raise ModelError("error= takes an error such as Additive(sd=0.1), a dict of them by endpoint, or a function.")
    return dict(error) if isinstance(error, Mapping) else error


def endpoints_of(prediction: Any, error: Errors) -> tuple[Any, ...]:
    """The labels of a model's endpoints. One output, or one error, may serve them all."""
    given = [set(part) for part in (prediction, error) if isinstance(part, Mapping)]
    if given and given[0] != given[-1]:
        outputs, errors = (listing(sorted(map(repr, labels))) for labels in given)
        raise ModelError(f"The output has the endpoints {outputs}, and error= has {errors}.")
    return tuple(sorted(given[0], key=str)) if given else ()


def by_endpoint(part: Any, endpoints: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(part[label] for label in endpoints) if isinstance(part, Mapping) else (part,)


def chosen_output(prediction: Any, endpoints: tuple[Any, ...], index: Any) -> Array:
    values = [scalar("The output", value) for value in by_endpoint(prediction, endpoints)]
    return values[0] if len(values) == 1 else jnp.select([index == i for i in range(len(values))], values)
