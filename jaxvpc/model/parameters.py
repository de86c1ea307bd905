"""A model's numbers by name, and a map from them to a vector without constraints."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Float, Int

from jaxvpc._numerics.matrices import cholesky, product
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model
from jaxvpc.model.normal import Normal

Vector = Float[Array, " parameter"]
Bounds = tuple[float, float]
_FREE, _POSITIVE = (-np.inf, np.inf), (0.0, np.inf)
_BOUNDS = dict.fromkeys(("sd", "variance", "additive", "proportional", "overdispersion"), _POSITIVE) | {
    "df": (2.0, np.inf)
}


class _Leaf(NamedTuple):
    place: int
    names: list[str]
    kind: str
    """The field that holds it, outside theta."""


def _key(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


def _describe(model: Model) -> list[_Leaf]:
    leaves = []
    for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(model)):
        if not eqx.is_inexact_array(leaf):
            continue
        (part, *keys), owner = map(_key, path), model
        for entry in path[:-1]:
            inner = getattr(owner, entry.name) if hasattr(entry, "name") else owner[_key(entry)]  # type: ignore[index]
            owner = owner if isinstance(owner, Normal) else inner
        kind = (
            "" if part == "theta" else next((key for key in keys if key in (*_BOUNDS, "covariance", "cutpoints")), "")
        )
        if isinstance(owner, Normal) and kind == "covariance":
            pairs = ((owner.names[j], owner.names[i]) for i, j in zip(*np.tril_indices(len(owner.names)), strict=True))
            names = [f"variance[{a}]" if a == b else f"covariance[{a},{b}]" for a, b in pairs]
        elif isinstance(owner, Normal):
            names = [f"{kind}[{','.join(owner.names) if kind == 'df' else keys[-1]}]"]
        else:
            stem = ".".join(map(str, [part] * (part != "theta" or not keys or isinstance(keys[0], int)) + keys))
            names = [stem + (f"[{','.join(map(str, index))}]" if index else "") for index in np.ndindex(leaf.shape)]
            kind = "" if kind == "covariance" else kind
        leaves.append(_Leaf(place, names, kind))
    return leaves


class NamedParameters:
    """All of a model's numbers in one vector. A covariance matrix gives its lower triangle, row by row."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"This takes a Model, not {type(model).__name__}.")
        self.leaves = _describe(model)
        self.names = [name for leaf in self.leaves for name in leaf.names]
        self.stops = np.cumsum([len(leaf.names) for leaf in self.leaves], dtype=int).tolist()

    def places(self, names: Iterable[Any], label: str) -> list[int]:
        names = [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if name not in self.names]:
            raise ModelError(
                f"{label} has {listing(map(repr, unknown))}. The parameters are {listing(self.names, 60)}."
            )
        return [self.names.index(name) for name in names]

    def _of_kind(self, kind: str) -> list[tuple[_Leaf, list[int]]]:
        return [
            (leaf, list(range(stop - len(leaf.names), stop)))
            for leaf, stop in zip(self.leaves, self.stops, strict=True)
            if leaf.kind == kind
        ]

    @property
    def matrices(self) -> list[list[int]]:
        """The places of each covariance matrix's lower triangle."""
        return [places for _, places in self._of_kind("covariance")]

    @property
    def cutpoints(self) -> list[list[int]]:
        """The places of each set of cutpoints."""
        sets: list[list[int]] = []
        for leaf, places in self._of_kind("cutpoints"):
            if leaf.names[0].endswith(".0"):
                sets.append([])
            sets[-1] += places
        return sets

    def limits(
        self, positive: Sequence[str] = (), bounds: Mapping[str, Bounds] | None = None
    ) -> Float[np.ndarray, "parameter 2"]:
        """Each parameter's lower and upper limit: those of its kind, narrowed by the ones that are given."""
        limits = np.array([_BOUNDS.get(leaf.kind, _FREE) for leaf in self.leaves for _ in leaf.names]).reshape(-1, 2)
        for places in self.matrices:
            limits[np.diag(as_matrix(places))] = _POSITIVE
        given = [(place, _POSITIVE) for place in self.places(positive, "positive=")]
        given += zip(self.places(bounds or {}, "bounds="), (bounds or {}).values(), strict=True)
        for place, pair in given:
            if np.shape(pair) != (2,) or None in pair or not pair[0] < pair[1]:
                raise ModelError(
                    f"bounds= has {pair!r} for {self.names[place]}. Give (lower, upper), with inf for an open side."
                )
            limits[place] = max(limits[place, 0], pair[0]), min(limits[place, 1], pair[1])
        return limits

    def values(self, model: Model) -> Any:
        """In NumPy, unless the model holds JAX arrays."""
        leaves = jax.tree.leaves(model)
        parts = [
            x[np.tril_indices(len(x))] if leaf.kind == "covariance" else x.ravel()
            for leaf, x in ((leaf, leaves[leaf.place]) for leaf in self.leaves)
        ]
        if all(isinstance(x, np.ndarray) for x in parts):
            return np.concatenate([np.zeros(0), *parts])
        return jnp.concatenate([jnp.asarray(x, float) for x in parts])

    def build(self, model: Model, values: Vector) -> Model:
        leaves, tree = jax.tree.flatten(model)
        for leaf, stop in zip(self.leaves, self.stops, strict=True):
            part = values[stop - len(leaf.names) : stop]
            leaves[leaf.place] = (
                part[_triangle_index(len(part))]
                if leaf.kind == "covariance"
                else part.reshape(leaves[leaf.place].shape)
            )
        return jax.tree.unflatten(tree, leaves)


def parameters(model: Model) -> dict[str, float]:
    """A model's numbers, under the names that sensitivities, uncertainty and ``ParameterMap`` use."""
    named = NamedParameters(model)
    return dict(zip(named.names, named.values(model).tolist(), strict=True))


def _triangle_index(count: int) -> np.ndarray:
    size = int((2 * count) ** 0.5)
    index = np.zeros((size, size), int)
    index[np.tril_indices(size)] = np.arange(count)
    return np.maximum(index, index.T)


def as_matrix(triangle: Sequence[int]) -> Int[np.ndarray, "effect effect"]:
    """The symmetric matrix of a lower triangle's places."""
    return np.asarray(triangle)[_triangle_index(len(triangle))]


class _Piece(NamedTuple):
    places: Any
    free: Callable[[Array], Array]
    natural: Callable[[Array], Array]


def _bounded(places: list[int], low: Any, high: Any) -> _Piece:
    if np.isfinite(low).all() and np.isfinite(high).all():
        return _Piece(
            places, lambda x: special.logit((x - low) / (high - low)), lambda z: low + (high - low) * special.expit(z)
        )
    if np.isinf(low).all() and np.isinf(high).all():
        return _Piece(places, lambda x: x, lambda z: z)
    edge, side = (low, 1.0) if np.isfinite(low).all() else (high, -1.0)
    return _Piece(places, lambda x: jnp.log(side * (x - edge)), lambda z: edge + side * jnp.exp(z))


def _log_cholesky(places: list[int]) -> _Piece:
    index = _triangle_index(len(places))
    lower = np.tril_indices(len(index))
    diagonal = lower[0] == lower[1]

    def free(x: Array) -> Array:
        factor = cholesky(x[index])[lower]
        return jnp.where(diagonal, jnp.log(jnp.where(diagonal, factor, 1.0)), factor)

    def natural(z: Array) -> Array:
        factor = jnp.tril(jnp.where(diagonal, jnp.exp(z), z)[index])
        return product(factor, factor.T)[lower]

    return _Piece(places, free, natural)


def _increasing(places: list[int]) -> _Piece:
    return _Piece(
        places,
        lambda x: jnp.concatenate([x[:1], jnp.log(jnp.diff(x))]),
        lambda z: jnp.concatenate([z[:1], jnp.exp(z[1:])]).cumsum(),
    )


class ParameterMap:
    """Between a ``Model`` and a vector in which every value is valid. Both directions are pure.

    Variances and SDs are on the log scale, a covariance matrix is its Cholesky factor with a log diagonal, and
    cutpoints are the first and the logs of their gaps. A variance or SD of 0 stays fixed.

    Args:
        fixed: The names of parameters to hold, as in ``parameters(model)``.
        positive: Names in theta to put on the log scale.
        bounds: (lower, upper) by name. Either may be infinite. They narrow a parameter's own range.
    """

    def __init__(
        self,
        model: Model,
        *,
        fixed: Sequence[str] = (),
        positive: Sequence[str] = (),
        bounds: Mapping[str, Bounds] | None = None,
    ) -> None:
        self._model, self._named = model, (named := NamedParameters(model))
        values, held = np.asarray(named.values(model), float), set(named.places(fixed, "fixed="))
        limits = named.limits(positive, bounds)
        given = {*named.places(positive, "positive="), *named.places(bounds or {}, "bounds=")}
        groups = named.matrices + named.cutpoints
        single: dict[Bounds, list[int]] = {}
        for place in sorted(set(range(len(values))).difference(held, *groups)):
            low, high = limits[place].tolist()
            if low < values[place] < high:
                single.setdefault((low, high), []).append(place)
            elif place in given or values[place] != 0:
                raise ModelError(f"{named.names[place]} is {values[place]:g}, which is outside {low, high}.")
        self._pieces = [_bounded(places, *pair) for pair, places in single.items()]
        for places in groups:
            names = listing(named.names[place] for place in places)
            if held.intersection(places) not in (set(), set(places)) or given.intersection(places):
                raise ModelError(f"{names} go together. Fix all or none of them, and give them no bounds.")
            if places[0] not in held:
                is_matrix = places in named.matrices
                if is_matrix and np.linalg.eigvalsh(values[as_matrix(places)])[0] <= 0:
                    raise ModelError(f"The matrix of {names} is singular. Fix it, or lower its correlations.")
                self._pieces.append((_log_cholesky if is_matrix else _increasing)(places))
        self._free = np.sort([place for piece in self._pieces for place in piece.places]).astype(int)
        self.names: tuple[str, ...] = tuple(named.names[place] for place in self._free)
        """What each entry of the vector stands for."""

    def _convert(self, values: Array, direction: str) -> Array:
        for piece in self._pieces:
            places = np.array(piece.places)
            values = values.at[places].set(getattr(piece, direction)(values[places]))
        return values

    def to_vector(self, model: Model | None = None) -> Vector:
        """Of this model, or of another of its form."""
        values = jnp.asarray(self._named.values(self._model if model is None else model), float)
        return self._convert(values, "free")[self._free]

    def to_model(self, vector: Float[ArrayLike, " parameter"]) -> Model:
        if jnp.shape(vector) != (len(self.names),):
            raise ModelError(f"The vector has shape {jnp.shape(vector)}, and {len(self.names)} parameters are free.")
        values = jnp.asarray(self._named.values(self._model), float).at[self._free].set(vector)
        return self._named.build(self._model, self._convert(values, "natural"))
