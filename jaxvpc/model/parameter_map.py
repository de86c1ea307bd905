"""A map between a model's parameters and a vector without constraints, for optimisers and samplers."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Float

from jaxvpc._numerics.matrices import cholesky, product
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model
from jaxvpc.model.parameters import Bounds, NamedParameters, as_matrix, triangle_index


class _Bijection(NamedTuple):
    """The map, in both directions, for the parameters at some places of ``NamedParameters``."""

    places: list[int]
    unconstrain: Callable[[Array], Array]
    constrain: Callable[[Array], Array]


class ParameterMap:
    """A map between a ``Model`` and a vector in which every value is valid. Both directions are pure.

    Variances and SDs are on the log scale, a covariance matrix is its Cholesky factor with a log diagonal, and
    cutpoints are the first and the logs of their gaps. A variance or SD of 0 stays fixed.

    Args:
        model: Gives the form of the models, and the values of what is fixed.
        fixed: The names of parameters to hold (NONMEM's FIX), as in ``parameters(model)``.
        positive: Names in theta to put on the log scale.
        bounds: (lower, upper) by name. Either may be infinite. They narrow a parameter's own range.

    Attributes:
        names: The parameter that each entry of the vector stands for.
    """

    def __init__(
        self,
        model: Model,
        *,
        fixed: Sequence[str] = (),
        positive: Sequence[str] = (),
        bounds: Mapping[str, Bounds] | None = None,
    ) -> None:
        named = NamedParameters(model)
        held = set(named.places(fixed, "fixed="))
        limits = named.limits(positive, bounds)
        bounded = {*named.places(positive, "positive="), *named.places(bounds or {}, "bounds=")}
        values = np.asarray(named.values(model), float)
        self._model, self._named = model, named
        self._bijections = [
            *_for_single_parameters(named, values, limits, held, bounded),
            *_for_groups(named, values, held, bounded),
        ]
        self._free = np.sort([place for one in self._bijections for place in one.places]).astype(int)
        self.names: tuple[str, ...] = tuple(named.names[place] for place in self._free)

    def to_vector(self, model: Model | None = None) -> Float[Array, " parameter"]:
        """Take a model's free parameters to the unconstrained scale.

        Args:
            model: A model of the same form as the map's own, which is the default.

        Returns:
            One value for each of ``names``.
        """
        values = jnp.asarray(self._named.values(self._model if model is None else model), float)
        for bijection in self._bijections:
            values = _apply(bijection.unconstrain, values, bijection.places)
        return values[self._free]

    def to_model(self, vector: ArrayLike) -> Model:
        """Make the model that a vector stands for.

        Args:
            vector: Any finite value for each of ``names``.

        Returns:
            The map's model, with these free parameters and its own fixed ones.
        """
        if jnp.shape(vector) != (len(self.names),):
            raise ModelError(f"The vector has shape {jnp.shape(vector)}, and {len(self.names)} parameters are free.")
        values = jnp.asarray(self._named.values(self._model), float).at[self._free].set(vector)
        for bijection in self._bijections:
            values = _apply(bijection.constrain, values, bijection.places)
        return self._named.build(self._model, values)


def _apply(
    function: Callable[[Array], Array], values: Float[Array, " parameter"], places: list[int]
) -> Float[Array, " parameter"]:
    index = np.array(places)
    return values.at[index].set(function(values[index]))


def _for_single_parameters(
    named: NamedParameters,
    values: Float[np.ndarray, " parameter"],
    limits: Float[np.ndarray, "parameter 2"],
    held: set[int],
    bounded: set[int],
) -> list[_Bijection]:
    """One bijection for all the free parameters that have the same limits. ``bounded`` are those the user limited."""
    by_limits: dict[Bounds, list[int]] = {}
    singles = set(range(len(values))).difference(held, *named.matrices, *named.cutpoints)
    for place in sorted(singles):
        low, high = limits[place].tolist()
        if low < values[place] < high:
            by_limits.setdefault((low, high), []).append(place)
        elif place in bounded or values[place] != 0:  # What is left is a variance or SD of 0, which stays fixed.
            raise ModelError(f"{named.names[place]} is {values[place]:g}, which is outside {low, high}.")
    return [_between(places, low, high) for (low, high), places in by_limits.items()]


def _for_groups(
    named: NamedParameters, values: Float[np.ndarray, " parameter"], held: set[int], bounded: set[int]
) -> list[_Bijection]:
    """One bijection for each free covariance matrix and set of cutpoints, whose entries constrain one another."""
    bijections = []
    for places in named.matrices + named.cutpoints:
        names = listing(named.names[place] for place in places)
        all_held = held.issuperset(places)
        if (held.intersection(places) and not all_held) or bounded.intersection(places):
            raise ModelError(f"{names} go together. Fix all or none of them, and give them no bounds.")
        if all_held:
            continue
        if places not in named.matrices:
            bijections.append(_increasing(places))
        elif np.linalg.eigvalsh(values[as_matrix(places)])[0] <= 0:
            raise ModelError(f"The matrix of {names} is singular. Fix it, or lower its correlations.")
        else:
            bijections.append(_log_cholesky(places))
    return bijections


def _between(places: list[int], low: float, high: float) -> _Bijection:
    """A logit between two limits, the log of the distance from a single one, and the identity without any."""
    if np.isfinite(low) and np.isfinite(high):
        return _Bijection(
            places, lambda x: special.logit((x - low) / (high - low)), lambda z: low + (high - low) * special.expit(z)
        )
    if np.isinf(low) and np.isinf(high):
        return _Bijection(places, lambda x: x, lambda z: z)
    edge, side = (low, 1.0) if np.isfinite(low) else (high, -1.0)
    return _Bijection(places, lambda x: jnp.log(side * (x - edge)), lambda z: edge + side * jnp.exp(z))


def _log_cholesky(places: list[int]) -> _Bijection:
    """Between the lower triangle of a matrix and that of its Cholesky factor, with the diagonal on the log scale."""
    index = triangle_index(len(places))
    lower = np.tril_indices(len(index))
    diagonal = lower[0] == lower[1]

    def unconstrain(x: Array) -> Array:
        factor = cholesky(x[index])[lower]
        return jnp.where(diagonal, jnp.log(jnp.where(diagonal, factor, 1.0)), factor)

    def constrain(z: Array) -> Array:
        factor = jnp.tril(jnp.where(diagonal, jnp.exp(z), z)[index])
        return product(factor, factor.T)[lower]

    return _Bijection(places, unconstrain, constrain)


def _increasing(places: list[int]) -> _Bijection:
    """Between increasing numbers, and the first of them followed by the logs of their gaps."""
    return _Bijection(
        places,
        lambda x: jnp.concatenate([x[:1], jnp.log(jnp.diff(x))]),
        lambda z: jnp.concatenate([z[:1], jnp.exp(z[1:])]).cumsum(),
    )
