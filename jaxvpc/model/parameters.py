"""A model's numbers by name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model
from jaxvpc.model.normal import Normal

Bounds = tuple[float, float]

_FREE, _POSITIVE = (-np.inf, np.inf), (0.0, np.inf)
_BOUNDS = {
    "sd": _POSITIVE,
    "variance": _POSITIVE,
    "additive": _POSITIVE,
    "proportional": _POSITIVE,
    "overdispersion": _POSITIVE,
    "df": (2.0, np.inf),
}
"""The range of a parameter of the effects or the error, by the name of its field."""
_CONSTRAINED = (*_BOUNDS, "covariance", "cutpoints")


class _Leaf(NamedTuple):
    """One floating-point leaf of a model.

    Attributes:
        position: Its index in ``jax.tree.leaves(model)``.
        names: The name of each parameter in it.
        kind: The field that holds it, if that is one of ``_CONSTRAINED``; otherwise "".
    """

    position: int
    names: list[str]
    kind: str


class NamedParameters:
    """The layout of all of a model's numbers in one vector. A parameter's index in it is called its place.

    A covariance matrix gives its lower triangle, row by row.

    Attributes:
        names: The name at each place.
    """

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"This takes a Model, not {type(model).__name__}.")
        self.names: list[str] = []
        self._leaves: list[tuple[_Leaf, range]] = []
        nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, Normal))
        normals = [(path, node) for path, node in nodes if isinstance(node, Normal)]
        for position, (path, array) in enumerate(jax.tree.leaves_with_path(model)):
            if eqx.is_inexact_array(array):
                owner = next((normal for start, normal in normals if path[: len(start)] == start), None)
                leaf = _describe(position, path, array.shape, owner)
                self._leaves.append((leaf, range(len(self.names), len(self.names) + len(leaf.names))))
                self.names += leaf.names

    def places(self, names: Iterable[object], label: str) -> list[int]:
        """The places of a user's names. ``label`` says where they were given, for the message about an unknown one."""
        names = [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if name not in self.names]:
            raise ModelError(
                f"{label} has {listing(map(repr, unknown))}. The parameters are {listing(self.names, 60)}."
            )
        return [self.names.index(str(name)) for name in names]

    @property
    def matrices(self) -> list[list[int]]:
        """The places of each covariance matrix's lower triangle."""
        return [list(places) for leaf, places in self._leaves if leaf.kind == "covariance"]

    @property
    def cutpoints(self) -> list[list[int]]:
        """The places of each set of cutpoints."""
        sets: list[list[int]] = []
        for leaf, places in self._leaves:
            if leaf.kind != "cutpoints":
                continue
            # Each cutpoint is a leaf of its own, and a set begins at "cutpoints.0".
            if leaf.names[0].endswith(".0"):
                sets.append([])
            sets[-1] += places
        return sets

    def limits(
        self, positive: Sequence[str] = (), bounds: Mapping[str, Bounds] | None = None
    ) -> Float[np.ndarray, "parameter 2"]:
        """Each parameter's lower and upper limit: those of its kind, narrowed by the ones that are given."""
        bounds = bounds or {}
        of_kind = [_BOUNDS.get(leaf.kind, _FREE) for leaf, places in self._leaves for _ in places]
        limits = np.array(of_kind).reshape(-1, 2)
        for places in self.matrices:
            limits[np.diag(as_matrix(places))] = _POSITIVE
        given = [(place, _POSITIVE) for place in self.places(positive, "positive=")]
        given += zip(self.places(bounds, "bounds="), bounds.values(), strict=True)
        for place, pair in given:
            if np.shape(pair) != (2,) or None in pair or not pair[0] < pair[1]:
                raise ModelError(
                    f"bounds= has {pair!r} for {self.names[place]}. Give (lower, upper), with inf for an open side."
                )
            limits[place] = max(limits[place, 0], pair[0]), min(limits[place, 1], pair[1])
        return limits

    def values(self, model: Model) -> Float[Array | np.ndarray, " parameter"]:
        """The vector of a model that has this layout. It is NumPy's, unless the model holds JAX arrays."""
        arrays, parts = jax.tree.leaves(model), []
        for leaf, _ in self._leaves:
            array = arrays[leaf.position]
            parts.append(array[np.tril_indices(len(array))] if leaf.kind == "covariance" else array.ravel())
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate([np.zeros(0), *parts])
        return jnp.concatenate([jnp.asarray(part, float) for part in parts])

    def build(self, model: Model, values: Float[Array | np.ndarray, " parameter"]) -> Model:
        """The model with these values in place of its own. They are not validated."""
        arrays, tree = jax.tree.flatten(model)
        for leaf, places in self._leaves:
            part = values[places.start : places.stop]
            if leaf.kind == "covariance":
                arrays[leaf.position] = part[triangle_index(len(part))]
            else:
                arrays[leaf.position] = part.reshape(arrays[leaf.position].shape)
        return jax.tree.unflatten(tree, arrays)


def parameters(model: Model) -> dict[str, float]:
    """List a model's numbers, under the names that sensitivities, uncertainty and ``ParameterMap`` use.

    Args:
        model: The model.

    Returns:
        The values of theta, the effects and the error (NONMEM's THETA, OMEGA and SIGMA), in that order, under names
        such as ``"cl"``, ``"sd[cl]"``, ``"covariance[cl,v]"`` and ``"error.sd"``.
    """
    named = NamedParameters(model)
    return dict(zip(named.names, named.values(model).tolist(), strict=True))


def triangle_index(count: int) -> Int[np.ndarray, "effect effect"]:
    """For each entry of a symmetric matrix, its index among the ``count`` entries of the lower triangle, row by row."""
    size = int((2 * count) ** 0.5)  # 2·count = size·(size + 1), whose root lies between the two.
    index = np.zeros((size, size), int)
    index[np.tril_indices(size)] = np.arange(count)
    return np.maximum(index, index.T)


def as_matrix(triangle: Sequence[int]) -> Int[np.ndarray, "effect effect"]:
    """Arrange the places of a lower triangle as a symmetric matrix."""
    return np.asarray(triangle)[triangle_index(len(triangle))]


def _describe(position: int, path: tuple[object, ...], shape: tuple[int, ...], normal: Normal | None) -> _Leaf:
    """Name the parameters in one leaf, from its path in the model and any ``Normal`` that it belongs to."""
    part, *keys = map(_key, path)
    kind = "" if part == "theta" else next((str(key) for key in keys if key in _CONSTRAINED), "")
    if normal is not None:
        return _Leaf(position, _names_in_normal(normal, kind, keys[-1]), kind)
    # theta["cl"] is plain "cl". Where theta is one array or a list, its own name has to stay.
    if part != "theta" or not keys or isinstance(keys[0], int):
        keys = [part, *keys]
    stem = ".".join(map(str, keys))
    names = [f"{stem}[{','.join(map(str, index))}]" if index else stem for index in np.ndindex(shape)]
    # Only a Normal's covariance is known to be a symmetric matrix.
    return _Leaf(position, names, "" if kind == "covariance" else kind)


def _names_in_normal(normal: Normal, kind: str, last_key: object) -> list[str]:
    effects = normal.names
    if kind == "covariance":
        return [
            f"variance[{effects[i]}]" if i == j else f"covariance[{effects[j]},{effects[i]}]"
            for i, j in zip(*np.tril_indices(len(effects)), strict=True)
        ]
    if kind == "df":
        return [f"df[{','.join(effects)}]"]
    return [f"{kind}[{last_key}]"]


def _key(entry: object) -> object:
    """The dict key, field name or index that one step of a path takes."""
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))
