"""The population model."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import equinox as eqx
import jax.numpy as jnp
import pandas as pd
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxvpc._numerics.arrays import as_float, as_leaves
from jaxvpc._pinning.pinned import Pinned, with_own_arrays, with_pinned_code
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.effects import EffectBlocks, Effects
from jaxvpc.model.residual import Error
from jaxvpc.pk.states import arguments_of
from jaxvpc.pk.structure import Label, Outputs, Parameter, Structure, UserState, scalar
from jaxvpc.study.table import canonical

T = TypeVar("T")


class Covariates:
    """One record's values by column name, in upper or lower case: the ``cov`` argument of ``individual``."""

    def __init__(self, values: Mapping[str, Array]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Array:
        return self._values[canonical(name)]

    def __contains__(self, name: str) -> bool:
        return canonical(name) in self._values

    def get(self, name: str, default: T | None = None) -> Array | T | None:
        return self._values[canonical(name)] if name in self else default


Individual = Callable[[PyTree, dict[str, Array], Covariates], Structure]
ErrorByEndpoint = Error | Mapping[Label, Error]
"""One residual error for all observations, or one for each endpoint."""


class ErrorFunction(eqx.Module):
    """Holds the function given as ``error=`` in a static field, which keeps it out of the model's leaves."""

    function: Callable[..., ErrorByEndpoint] = eqx.field(static=True)


class Model(eqx.Module):
    """A population model. It is a pytree, and its numbers are leaves that ``grad`` and ``vmap`` reach.

    Its functions are pinned: they keep the globals, closures and helpers that they have when the model is made.

    Args:
        individual: ``individual(theta, eta, cov)`` returns one subject's structural model, in plain JAX (NONMEM's
            $PK). ``eta`` and ``cov`` give one number for each effect and for each numeric column.
        theta: The fixed effects ($THETA): a dict, or any pytree.
        effects: The distribution of ``eta`` ($OMEGA), a list of independent ones, or None.
        error: The residual error ($ERROR), or a dict of them by endpoint; or a function ``error(theta, eta, cov)``
            that returns either for one observation. A fourth argument receives what ``output`` does, and a
            function of ``theta`` alone serves all observations.
        endpoint: The column that tells the endpoints apart. By default DVID, or failing that CMT.
        label: A few words on where the values came from, such as "initial values, not estimates". The checks
            repeat them in their prints and plots.
    """

    individual: Individual = eqx.field(static=True)
    theta: PyTree
    effects: Effects
    error: ErrorByEndpoint | ErrorFunction
    endpoint: str | None = eqx.field(static=True)
    label: str | None = eqx.field(static=True)

    def __init__(
        self,
        individual: Individual,
        *,
        theta: PyTree = None,
        effects: Effects | Sequence[Effects] | None = None,
        error: ErrorByEndpoint | Callable[..., ErrorByEndpoint] | ErrorFunction,
        endpoint: str | None = None,
        label: str | None = None,
    ) -> None:
        if not callable(individual):
            raise ModelError("Model takes a function, individual(theta, eta, cov), as its first argument.")
        if not isinstance(label, str | None):
            raise ModelError(f"label= takes a few words of text, not {label!r}.")
        if isinstance(error, ErrorFunction):  # Another model's ``error``.
            error = error.function
        if callable(error) and not isinstance(error, type):
            self.error = ErrorFunction(Pinned(error))
        else:
            self.error = _private_copy(as_leaves(_checked_error(error)))
        self.theta = _private_copy(as_leaves(theta.to_dict() if isinstance(theta, pd.Series) else theta))
        self.effects = _private_copy(effects if isinstance(effects, Effects) else EffectBlocks(tuple(effects or ())))
        self.individual = Pinned(individual, beside=(self.theta, self.effects, self.error))
        self.endpoint = None if endpoint is None else canonical(endpoint)
        self.label = label or None

    def structure(self, eta: dict[str, Array], covariates: Mapping[str, Array]) -> Structure:
        """Call ``individual`` for one record.

        Args:
            eta: One number for each of the subject's effects.
            covariates: The record's values, by column name in upper case.

        Returns:
            The structural model that holds on that record.
        """
        return self.individual(self.theta, self.effects.current(eta, covariates), Covariates(covariates))

    @property
    def error_varies(self) -> bool:
        """Whether the residual error is worked out for each observation, as ``error=`` takes more than ``theta``."""
        return isinstance(self.error, ErrorFunction) and arguments_of(self.error.function) != 1

    def error_at(self, eta: dict[str, Array], covariates: Mapping[str, Array], state: UserState) -> ErrorByEndpoint:
        """Work out the residual error of one observation. The arguments are read only if ``error_varies``.

        Args:
            eta: One number for each of the subject's effects.
            covariates: The record's values, by column name in upper case.
            state: What the structure's ``output`` receives there.

        Returns:
            The error, or a dict of them by endpoint.
        """
        if not isinstance(self.error, ErrorFunction):
            return self.error
        function = self.error.function
        arguments = [self.theta]
        if self.error_varies:
            arguments += [self.effects.current(eta, covariates), Covariates(covariates)]
        if arguments_of(function) > 3:
            arguments.append(state)
        return as_float(as_leaves(_checked_error(function(*arguments))))


def _private_copy(part: T) -> T:
    """A copy that later changes to the user's arrays and code do not reach."""
    return with_own_arrays(with_pinned_code(part))


def _checked_error(error: object) -> ErrorByEndpoint:
    if isinstance(error, Error):
        return error
    if isinstance(error, Mapping) and error and all(isinstance(part, Error) for part in error.values()):
        return dict(error)
    raise ModelError("error= takes an error such as Additive(sd=0.1), a dict of them by endpoint, or a function.")


def endpoints_of(prediction: Outputs, error: ErrorByEndpoint) -> tuple[Label, ...]:
    """The sorted labels of a model's endpoints, or () if it has none. One output, or one error, may serve them all."""
    given = [set(part) for part in (prediction, error) if isinstance(part, Mapping)]
    if given and given[0] != given[-1]:
        outputs, errors = (listing(sorted(map(repr, labels))) for labels in given)
        raise ModelError(f"The output has the endpoints {outputs}, and error= has {errors}.")
    return tuple(sorted(given[0], key=str)) if given else ()


def by_endpoint(part: T | Mapping[Label, T], endpoints: tuple[Label, ...]) -> tuple[T, ...]:
    """A dict's outputs or errors in the order of ``endpoints``; or a tuple of one, where that serves them all."""
    return tuple(part[label] for label in endpoints) if isinstance(part, Mapping) else (part,)


def chosen_output(
    prediction: Outputs, endpoints: tuple[Label, ...], index: Int[ArrayLike, ""] | None
) -> Float[Array, ""]:
    """The prediction of one observation, whose endpoint is ``endpoints[index]``."""
    outputs: tuple[Parameter, ...] = by_endpoint(prediction, endpoints)
    values = [scalar("The output", output) for output in outputs]
    return values[0] if len(values) == 1 else jnp.select([index == i for i in range(len(values))], values)
