"""Give each replicate parameters of its own."""

import abc
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Key, PyTree, UInt32

from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model
from jaxvpc.model.parameters import Bounds, NamedParameters, as_matrix
from jaxvpc.simulation.scatter import Scatter, fit_scatter
from jaxvpc.simulation.signs import AtZero, behaviour_at_zero
from jaxvpc.study.study import Study

_REACH = 6.0
"""Standard errors that one normal draw in 10⁹ goes beyond."""
_SIGN_KNOWN = 3.0
"""This many standard errors from zero, the data themselves tell a parameter's sign."""


class ParameterSampler(eqx.Module):
    """An ``Uncertainty`` made ready for one model: a pytree that gives each replicate its parameters under ``jit``."""

    label: str = eqx.field(static=True)
    """Where the parameters come from, as results print it."""

    @abc.abstractmethod
    def values(self, key: Key[Array, ""], index: UInt32[Array, ""]) -> Float[Array, " parameter"]:
        """The parameters of the replicate with this key and number, in the order of ``NamedParameters``."""


class Uncertainty(abc.ABC):
    """What is known of the parameters' uncertainty, as ``uncertainty=`` takes it."""

    @abc.abstractmethod
    def for_model(self, model: Model, study: Study) -> ParameterSampler:
        """Check that it suits this model, and prepare to draw from it.

        Args:
            model: The model whose parameters are to vary.
            study: The study, whose covariates show which θ may change their sign.

        Returns:
            The sampler that the simulator calls for each replicate.
        """


class _Around(ParameterSampler):
    """Random parameters around the estimates."""

    scatter: Scatter

    def values(self, key: Key[Array, ""], index: UInt32[Array, ""]) -> Float[Array, " parameter"]:
        return self.scatter.draw(key)


class Covariance(Uncertainty):
    """Draw from the covariance matrix of the estimates.

    Each parameter's draws have its standard error as their SD, and stay in its range: they are normal, log-normal
    beside one bound, or logit-normal between two, with the estimate as their median. Ω stays valid. A θ that the
    model cannot take through zero, such as an EC50, keeps its sign.

    Args:
        matrix: A DataFrame labelled as in ``parameters(model)``. Parameters that it lacks, or gives a variance of 0,
            stay fixed.
        positive, bounds: As for ``ParameterMap``. The bounds (-inf, inf) let a θ take either sign.
        matrices: Covariance matrices that are held in theta, each as the names of its lower triangle, row by row.
            They stay valid as Ω does.
    """

    def __init__(
        self,
        matrix: pd.DataFrame,
        *,
        positive: Sequence[str] = (),
        bounds: Mapping[str, Bounds] | None = None,
        matrices: Sequence[Sequence[str]] = (),
    ) -> None:
        if (
            not isinstance(matrix, pd.DataFrame)
            or set(matrix.index) != set(matrix.columns)
            or matrix.index.has_duplicates
            or matrix.columns.has_duplicates
        ):
            raise ModelError("Covariance takes a square DataFrame with the parameters' names on both axes.")
        self.matrix, self.positive, self.bounds = matrix[matrix.index].astype(float), positive, bounds
        self.matrices = matrices

    def for_model(self, model: Model, study: Study) -> ParameterSampler:
        named = NamedParameters(model)
        factor = np.zeros((len(named.names), len(self.matrix)))
        factor[named.places(self.matrix.index, "The covariance matrix")] = self._factor()
        estimates, limits = np.asarray(named.values(model), float), named.limits(self.positive, self.bounds)
        triangles = named.matrices + [named.places(names, "matrices=") for names in self.matrices]
        if any(len(places) != len(np.unique(as_matrix(places))) for places in triangles):
            raise ModelError("matrices= takes the names of each lower triangle, row by row, such as three for 2 × 2.")

        # A θ whose range nobody has stated, and whose draws could reach zero, keeps its sign if the model needs that.
        stated = set(named.places(self.bounds or {}, "bounds=")).union(*triangles, *named.cutpoints)
        errors = np.linalg.norm(factor, axis=1)
        near_zero = np.isinf(limits).all(axis=1) & (np.abs(estimates) < _REACH * errors) & (estimates != 0)
        doubtful = [place for place in np.flatnonzero(near_zero).tolist() if place not in stated]
        for place, behaviour in zip(doubtful, behaviour_at_zero(model, study, doubtful), strict=True):
            name, estimate, error = named.names[place], estimates[place], errors[place]
            if behaviour is AtZero.REVERSES and abs(estimate) < _SIGN_KNOWN * error:
                raise ModelError(
                    f"{name} is {estimate:g} with a standard error of {error:g}, so some draws would change its sign, "
                    f"and that of a rate in the model. Bound it at 0, as with positive=[{name!r}]; or, if it may take "
                    f"either sign, give it other bounds, such as bounds={{{name!r}: (-inf, inf)}}."
                )
            if behaviour is not AtZero.HARMLESS:
                limits[place] = (0, np.inf) if estimate > 0 else (-np.inf, 0)
        scatter = fit_scatter(named.names, estimates, factor, limits, triangles, named.cutpoints)
        return _Around("drawn from their covariance", scatter)

    def _factor(self) -> Float[np.ndarray, "given direction"]:
        """F with F·Fᵀ equal to the matrix. It goes by the correlations, since the units differ by far."""
        matrix, names = self.matrix.to_numpy(), self.matrix.index
        if not len(names):
            raise ModelError("The covariance matrix of the estimates is empty. Leave out uncertainty=.")
        invalid = ~np.isfinite(matrix) | np.diag(np.diag(matrix) < 0)
        if invalid.any():
            i, j = np.argwhere(invalid)[0].tolist()
            raise ModelError(
                f"The covariance matrix of the estimates has {matrix[i, j]:g} at ({names[i]}, {names[j]}). "
                "Correct it, or leave that parameter out to hold it fixed."
            )
        sd = np.sqrt(np.diag(matrix))
        scale = np.where(sd > 0, sd, 1)
        correlation = matrix / np.outer(scale, scale)
        values, vectors = np.linalg.eigh(correlation)
        if not np.allclose(correlation, correlation.T, atol=1e-4) or values[0] < -1e-4:
            raise ModelError("The covariance matrix of the estimates is not symmetric and positive semi-definite.")
        return sd[:, None] * vectors * np.sqrt(np.maximum(values, 0))


class _InTurn(ParameterSampler):
    """The rows of a table, one after another."""

    table: Float[np.ndarray, "draw parameter"]

    def values(self, key: Key[Array, ""], index: UInt32[Array, ""]) -> Float[Array, " parameter"]:
        return jnp.asarray(self.table, float)[index % np.uint32(len(self.table))]


class Draws(Uncertainty):
    """Given sets of parameters: replicate ``i`` takes set ``i``, and starts again after the last.

    Args:
        draws: A bootstrap table with a column for each parameter that varies, named as in ``parameters(model)``;
            a dict of arrays under those names; or a ``Model`` whose leaves have a leading axis, as ``jax.vmap`` gives.
        chains: How many chains the draws hold, one after another.
    """

    def __init__(self, draws: pd.DataFrame | Mapping[str, PyTree] | Model, *, chains: int = 1) -> None:
        if not isinstance(draws, pd.DataFrame | Mapping | Model):
            raise TypeError("Draws takes a DataFrame, a dict of arrays, or a Model with a leading axis.")
        self.draws, self.chains = draws, chains

    def table(self, model: Model) -> pd.DataFrame:
        """The draws as a table.

        Args:
            model: It gives the parameters that the draws leave out.

        Returns:
            A row for each draw, and a column for each of ``parameters(model)``.
        """
        named, draws = NamedParameters(model), self.draws
        if isinstance(draws, Model):
            first = jax.tree.map(lambda x: x[0] if eqx.is_array(x) and x.ndim else x, draws)
            names = NamedParameters(first).names
            if names != named.names:
                raise ModelError(f"The draws have {listing(names, 40)}, and the model {listing(named.names, 40)}.")
            return pd.DataFrame(np.asarray(eqx.filter_vmap(named.values)(draws), float), columns=named.names)
        columns = _flat_columns({str(name): values for name, values in draws.items()})
        named.places(columns, "The table of draws")
        if len({np.shape(values) for values in columns.values()}) != 1 or not np.ndim(next(iter(columns.values()))):
            raise ModelError("Each parameter needs the same number of draws, on its leading axis.")
        return pd.DataFrame(dict(zip(named.names, np.asarray(named.values(model), float), strict=True)) | columns)

    def for_model(self, model: Model, study: Study) -> ParameterSampler:
        table = self.table(model)
        if table.empty:
            raise ModelError("There are no draws.")
        missing = ~np.isfinite(table.to_numpy())
        if missing.any():
            row, column = np.argwhere(missing)[0].tolist()
            raise ModelError(f"Draw {row} has no finite {table.columns[column]}. Remove the runs that failed.")
        _require_valid(table.to_numpy(), model, study)
        return _InTurn(f"from {len(table):,} given draws", table.to_numpy())


def _flat_columns(draws: dict[str, PyTree]) -> dict[str, np.ndarray]:
    """A column for each number in nested dicts of arrays, under a name such as ``"rates.k[0,1]"``."""
    columns = {}
    for path, leaf in jax.tree.leaves_with_path(draws, is_leaf=lambda x: isinstance(x, list)):
        values, stem = np.asarray(leaf, float), jax.tree_util.keystr(path, simple=True, separator=".")
        for index in np.ndindex(values.shape[1:]):
            name = f"{stem}[{','.join(map(str, index))}]" if index else stem
            columns[name] = values[(..., *index)]
    return columns


def _require_valid(draws: Float[np.ndarray, "draw parameter"], model: Model, study: Study) -> None:
    """Refuse the sets that are no model. A negative SD or EC50 would give finite values, and so go unnoticed."""
    named = NamedParameters(model)
    low, high = named.limits().T
    # A limit of 0 may be met, as by a variance that is switched off.
    outside = (draws < low) | (draws > high) | ((draws == low) & (low != 0))
    flipped = draws * np.asarray(named.values(model), float) < 0
    doubtful = np.flatnonzero(flipped.any(axis=0) & np.isinf(low)).tolist()
    for place, behaviour in zip(doubtful, behaviour_at_zero(model, study, doubtful), strict=True):
        outside[:, place] = flipped[:, place] & (behaviour is AtZero.BREAKS)
    if outside.any():
        row, place = np.argwhere(outside)[0].tolist()
        raise ModelError(
            f"Draw {row} has {named.names[place]} at {draws[row, place]:g}, which the model cannot take; so do "
            f"{outside[:, place].sum():,} of the {len(draws):,}. Remove them, or draw it within its range."
        )
    for places in named.cutpoints:
        disordered = (np.diff(draws[:, places]) <= 0).any(axis=1)
        if disordered.any():
            row = int(disordered.argmax())
            raise ModelError(f"Draw {row} has the cutpoints {draws[row, places].tolist()}. They must increase.")
