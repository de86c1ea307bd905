"""Normal and Student-t effects."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Float, Key

from jaxvpc._numerics.arrays import as_leaves, is_concrete
from jaxvpc._numerics.matrices import Vectors, cholesky, dot, solve_lower
from jaxvpc._numerics.random import as_threefry, standard_normal
from jaxvpc.errors import ModelError, listing
from jaxvpc.model import student
from jaxvpc.model.effects import Effects
from jaxvpc.model.scales import check_scale, root

# Estimates are printed to about six digits, which can take a singular matrix this far below zero.
_ROUNDING = 1e-5


class Normal(Effects):
    """Normal effects with mean zero and covariance Ω. The numbers that you give are the pytree's leaves.

    Give one of:
        variance: Independent effects, as ``{"cl": 0.09, "v": 0.04}``.
        sd: The same, as standard deviations.
        names, covariance: A full matrix. For blocks, give ``Model`` a list of ``Normal``.
    """

    _names: tuple[str, ...] = eqx.field(static=True)
    variance: dict[str, Any] | None
    sd: dict[str, Any] | None
    covariance: Any

    def __init__(
        self,
        *,
        variance: Mapping[str, ArrayLike] | None = None,
        sd: Mapping[str, ArrayLike] | None = None,
        names: Sequence[str] | None = None,
        covariance: ArrayLike | Sequence[Sequence[ArrayLike]] | pd.DataFrame | None = None,
    ) -> None:
        given = sum(value is not None for value in (variance, sd, covariance))
        if given != 1 or (names is None) != (covariance is None):
            raise ModelError("Normal takes one of variance={...}, sd={...}, or names=[...] with covariance=.")
        self.variance, self.sd = _scales("variance", variance), _scales("sd", sd)
        self._names = tuple((self.variance or self.sd or ()) if names is None else names)
        if isinstance(names, str) or not self.names or len(set(self.names)) < len(self.names):
            raise ModelError(f"Normal needs one distinct name for each effect, and has {listing(self.names)}.")
        self.covariance = None if covariance is None else _covariance(self.names, covariance)

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    @property
    def omega(self) -> Float[Array, "effect effect"]:
        """The covariance matrix, in the order of ``names``."""
        if self.covariance is not None:
            matrix = jnp.asarray(self.covariance, float)
            # Only the lower triangle is read, so a gradient has each covariance's whole derivative there.
            return jnp.tril(matrix) + jnp.tril(matrix, -1).T
        return jnp.diag(self._column(self.variance) if self.sd is None else self._column(self.sd) ** 2)

    @property
    def factor(self) -> Float[Array, "effect effect"]:
        return jnp.diag(self._deviations()) if self.covariance is None else _semidefinite_factor(self.omega)

    def singular(self) -> "Normal":
        """This pytree with 1 for each number in which the draws have no derivative, and 0 for the others.

        Those are a variance of 0 with its covariances, and all of a matrix that is singular for another reason.
        The draws there move as the square root of a change.
        """
        flags = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x)), self)
        if self.variance is not None:
            zeros = {name: jnp.asarray(x == 0, float) for name, x in self.variance.items()}
            return eqx.tree_at(lambda normal: normal.variance, flags, zeros)
        if self.covariance is None:
            return flags
        zero = jnp.diag(self.omega) == 0
        dependent = ((jnp.diag(self.factor) == 0) & ~zero).any()
        entries = jnp.tril(zero[:, None] | zero[None] | dependent).astype(float)
        return eqx.tree_at(lambda normal: normal.covariance, flags, entries)

    def sample(self, key: Key[Array, ""], subjects: int) -> dict[str, Float[Array, " subject"]]:
        z = standard_normal(key, (len(self.names), subjects))
        if self.covariance is None:
            return {name: sd * row for name, sd, row in zip(self.names, self._deviations(), z, strict=True)}
        factor = self.factor
        return {name: (factor[i, : i + 1, None] * z[: i + 1]).sum(0) for i, name in enumerate(self.names)}

    def log_density(self, eta: Mapping[str, Float[Array, "*batch"]]) -> Float[Array, "*batch"]:
        """An effect that has no variance of its own adds nothing."""
        values, factor = jnp.stack([jnp.asarray(eta[name], float) for name in self.names]), self.factor
        fixed, spread = jnp.diag(factor) == 0, (..., *[None] * (values.ndim - 1))
        factor += jnp.diag(fixed.astype(float))
        u = jnp.where(fixed[spread], 0.0, solve_lower(factor[spread], values))
        return self._log_standard(dot(u, u), (~fixed).astype(float).sum()) - jnp.log(jnp.abs(jnp.diag(factor))).sum()

    def cost(self, u: Vectors) -> Float[Array, "*batch"]:
        return -self._log_standard(dot(u, u), len(u))

    def _log_standard(self, square: Array, size: Any) -> Array:
        return -(square + size * jnp.log(2 * jnp.pi)) / 2

    def _column(self, values: Any) -> Float[Array, " effect"]:
        return jnp.stack([jnp.asarray(values[name], float) for name in self.names])

    def _deviations(self) -> Float[Array, " effect"]:
        if self.sd is not None:
            return self._column(self.sd)
        return root(self._column(self.variance))


class StudentT(Normal):
    """Effects with heavy tails: a multivariate t with ``df`` above 2. The other arguments are those of ``Normal``,
    and are the effects' true variances. Effects in one ``StudentT`` share their tail, so a subject tends to be
    extreme in all of them.
    """

    df: Any

    def __init__(self, *, df: ArrayLike, **spread: Any) -> None:
        super().__init__(**spread)
        self.df = student.check_df(df)

    def sample(self, key: Key[Array, ""], subjects: int) -> dict[str, Float[Array, " subject"]]:
        first, second = jax.random.split(as_threefry(key))
        stretch = jnp.sqrt((self.df - 2) / (2 * jax.random.gamma(second, self.df / 2, (subjects,))))
        return {name: eta * stretch for name, eta in super().sample(first, subjects).items()}

    @property
    def information(self) -> Float[Array, " effect"]:
        return jnp.full(len(self.names), student.information(self.df, len(self.names)), float)

    def _log_standard(self, square: Array, size: Any) -> Array:
        return student.log_density(square, self.df, size)


def _scales(kind: str, values: Any) -> dict[str, Any] | None:
    if values is None:
        return None
    if not isinstance(values, Mapping | pd.Series):
        raise ModelError(f'{kind}= maps names to numbers, as in {kind}={{"cl": 0.1}}.')
    return {str(name): check_scale(f"The {kind} of {name!r}", value) for name, value in values.items()}


def _covariance(names: tuple[str, ...], given: Any) -> Any:
    if isinstance(given, pd.DataFrame) and set(names) <= set(given.columns):
        given = given.set_axis(given.index if set(names) <= set(given.index) else given.columns)
        given = given.loc[list(names), list(names)]
    try:
        matrix = np.array(given, float) if is_concrete(given) else jnp.asarray(as_leaves(given), float)
    except ValueError as error:
        raise ModelError("covariance= takes a full square matrix of numbers, both triangles.") from error
    if matrix.shape != (len(names),) * 2:
        raise ModelError(f"covariance= has shape {matrix.shape}, and there are {len(names)} names.")
    if isinstance(matrix, np.ndarray):
        _check_semidefinite(names, matrix)
        return matrix
    # The gradient in a user's own matrix is symmetric, as the matrix is.
    return (matrix + matrix.T) / 2


def _check_semidefinite(names: tuple[str, ...], matrix: Float[np.ndarray, "effect effect"]) -> None:
    for name, variance in zip(names, np.diag(matrix), strict=True):
        check_scale(f"The variance of {name!r}", variance)
    bound = np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
    for i, j in np.argwhere(~(np.abs(matrix - matrix.T) <= _ROUNDING * bound))[:1]:
        raise ModelError(
            f"The covariance of {names[i]!r} and {names[j]!r} is {matrix[i, j]:g} in one triangle and "
            f"{matrix[j, i]:g} in the other. Give the full symmetric matrix."
        )
    for i, j in np.argwhere(np.abs(matrix) > bound * (1 + _ROUNDING))[:1]:
        raise ModelError(
            f"Ω is not positive semi-definite: the covariance of {names[i]!r} and {names[j]!r} is "
            f"{matrix[i, j]:g}, and their variances allow at most {bound[i, j]:g}. Give covariances, "
            "not correlations."
        )
    correlation = matrix / np.where(bound > 0, bound, 1)
    for size in range(3, len(names) + 1):
        if np.linalg.eigvalsh(correlation[:size, :size])[0] < -_ROUNDING:
            raise ModelError(
                f"Ω is not positive semi-definite: the correlations among {listing(map(repr, names[:size]))} "
                "cannot all hold at once. Check the covariances."
            )


def _semidefinite_factor(matrix: Float[Array, "effect effect"]) -> Float[Array, "effect effect"]:
    factor, variance = cholesky(matrix, semidefinite=True), jnp.diag(matrix)
    rest = matrix - (factor[:, None] * factor[None]).sum(axis=-1)
    explained = (rest**2 <= 10 * _ROUNDING * jnp.outer(variance, variance)).all() & (variance >= 0).all()
    return factor * jnp.where(explained, 1.0, jnp.nan)
