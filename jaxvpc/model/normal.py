"""Normal and Student-t effects."""

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Float, Key, Real

from jaxvpc._numerics.arrays import as_leaves, is_concrete
from jaxvpc._numerics.matrices import Vectors, cholesky, dot, solve_lower
from jaxvpc._numerics.random import as_threefry, standard_normal
from jaxvpc.errors import ModelError, listing
from jaxvpc.model import student
from jaxvpc.model.effects import Effects
from jaxvpc.model.scales import Number, check_scale, root

# Estimates are printed to about six digits, which can take a singular matrix this far below zero.
_ROUNDING = 1e-5

MatrixLike = ArrayLike | Sequence[Sequence[ArrayLike]] | pd.DataFrame


class Normal(Effects):
    """Normal effects with mean zero and covariance Ω (NONMEM's $OMEGA).

    Give ``variance``, or ``sd``, or ``names`` with ``covariance``. The numbers that you give are the pytree's leaves,
    so gradients are in those. A variance of 0 and a correlation of 1 are allowed.

    Args:
        variance: The variances of independent effects, as ``{"cl": 0.09, "v": 0.04}``.
        sd: The same, as standard deviations.
        names: The effects of ``covariance``, in its order.
        covariance: A full symmetric matrix ($OMEGA BLOCK). A DataFrame that has the names is read by its labels.
            For several blocks, give ``Model`` a list of ``Normal``.

    Raises:
        ModelError: If Ω is not positive semi-definite, with the effects at fault.
    """

    _names: tuple[str, ...] = eqx.field(static=True)
    variance: dict[str, Number] | None
    sd: dict[str, Number] | None
    covariance: Float[Array | np.ndarray, "effect effect"] | None

    def __init__(
        self,
        *,
        variance: Mapping[str, ArrayLike] | None = None,
        sd: Mapping[str, ArrayLike] | None = None,
        names: Sequence[str] | None = None,
        covariance: MatrixLike | None = None,
    ) -> None:
        given = sum(value is not None for value in (variance, sd, covariance))
        if given != 1 or (names is None) != (covariance is None):
            raise ModelError("Normal takes one of variance={...}, sd={...}, or names=[...] with covariance=.")
        self.variance = _checked_scales("variance", variance)
        self.sd = _checked_scales("sd", sd)
        self._names = tuple((self.variance or self.sd or ()) if names is None else names)
        if isinstance(names, str) or not self.names or len(set(self.names)) < len(self.names):
            raise ModelError(f"Normal needs one distinct name for each effect, and has {listing(self.names)}.")
        self.covariance = None if covariance is None else _checked_covariance(self.names, covariance)

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    @property
    def omega(self) -> Float[Array, "effect effect"]:
        """The covariance matrix Ω, in the order of ``names``."""
        if self.covariance is not None:
            matrix = jnp.asarray(self.covariance, float)
            # Only the lower triangle is read, so a gradient has each covariance's whole derivative there.
            return jnp.tril(matrix) + jnp.tril(matrix, -1).T
        return jnp.diag(self._in_order(self.variance) if self.sd is None else self._in_order(self.sd) ** 2)

    @property
    def factor(self) -> Float[Array, "effect effect"]:
        return jnp.diag(self._deviations()) if self.covariance is None else _semidefinite_factor(self.omega)

    def singular(self) -> "Normal":
        """Find the parameters in which the draws have no derivative, as they move with the square root of a change.

        Those are a variance of 0 with its covariances, and all of a matrix that is singular for another reason.
        The draws are smooth in an ``sd`` of 0.

        Returns:
            This pytree, with 1 in place of each such number and 0 in place of the others.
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

    def log_density(self, eta: Mapping[str, Real[ArrayLike, "*batch"]]) -> Float[Array, "*batch"]:
        """The joint log-density of the effects. One that has no variance of its own adds nothing.

        Args:
            eta: An array for each name, all of one shape.

        Returns:
            log p(η), elementwise, with all its constants.
        """
        values = jnp.stack([jnp.asarray(eta[name], float) for name in self.names])
        factor = self.factor
        degenerate = jnp.diag(factor) == 0
        over_batch = (..., *(None,) * (values.ndim - 1))
        # A 1 in place of each 0 on the diagonal lets the solve through, and adds nothing to the log-determinant.
        factor += jnp.diag(degenerate.astype(float))
        u = jnp.where(degenerate[over_batch], 0.0, solve_lower(factor[over_batch], values))
        standard = self._log_standard(dot(u, u), (~degenerate).astype(float).sum())
        return standard - jnp.log(jnp.abs(jnp.diag(factor))).sum()

    def cost(self, u: Vectors) -> Float[Array, "*batch"]:
        return -self._log_standard(dot(u, u), len(u))

    def _log_standard(self, square: Float[Array, "*batch"], size: Float[Array, ""] | int) -> Float[Array, "*batch"]:
        """The log-density of ``size`` standardised effects, from the sum of their squares."""
        return -(square + size * jnp.log(2 * jnp.pi)) / 2

    def _in_order(self, values: dict[str, Number] | None) -> Float[Array, " effect"]:
        """As a vector in the order of ``names``, which a dict loses when JAX sorts its keys."""
        assert values is not None
        return jnp.stack([jnp.asarray(values[name], float) for name in self.names])

    def _deviations(self) -> Float[Array, " effect"]:
        if self.sd is not None:
            return self._in_order(self.sd)
        return root(self._in_order(self.variance))


class _NormalArguments(TypedDict, total=False):
    variance: Mapping[str, ArrayLike] | None
    sd: Mapping[str, ArrayLike] | None
    names: Sequence[str] | None
    covariance: MatrixLike | None


class StudentT(Normal):
    """Effects with heavy tails: a multivariate t.

    Effects in one ``StudentT`` share their tail, so a subject tends to be extreme in all of them. For independent
    tails, give ``Model`` one for each effect.

    Args:
        df: The degrees of freedom, above 2.
        **spread: The arguments of ``Normal``. They give the effects' true covariance, and not the t's scale matrix.
    """

    df: Number

    def __init__(self, *, df: ArrayLike, **spread: Unpack[_NormalArguments]) -> None:
        super().__init__(**spread)
        checked = student.check_df(df)
        if checked is None:
            raise ModelError("StudentT needs df=, a number above 2. For normal effects, use Normal.")
        self.df = checked

    def sample(self, key: Key[Array, ""], subjects: int) -> dict[str, Float[Array, " subject"]]:
        normal_key, tail_key = jax.random.split(as_threefry(key))
        # One χ² for each subject, as twice a gamma. With df − 2 in place of df, the variances stay those of Ω.
        stretch = jnp.sqrt((self.df - 2) / (2 * jax.random.gamma(tail_key, self.df / 2, (subjects,))))
        return {name: eta * stretch for name, eta in super().sample(normal_key, subjects).items()}

    @property
    def information(self) -> Float[Array, " effect"]:
        return jnp.full(len(self.names), student.information(self.df, len(self.names)), float)

    def _log_standard(self, square: Float[Array, "*batch"], size: Float[Array, ""] | int) -> Float[Array, "*batch"]:
        return student.log_density(square, self.df, size)


def _checked_scales(argument: str, values: Mapping[str, ArrayLike] | None) -> dict[str, Number] | None:
    if values is None:
        return None
    if not isinstance(values, Mapping | pd.Series):
        raise ModelError(f'{argument}= maps names to numbers, as in {argument}={{"cl": 0.1}}.')
    return {str(name): check_scale(f"The {argument} of {name!r}", value) for name, value in values.items()}


def _checked_covariance(names: tuple[str, ...], given: MatrixLike) -> Float[Array | np.ndarray, "effect effect"]:
    """The user's matrix as an array. Of a traced one only the shape is checked."""
    if isinstance(given, pd.DataFrame) and set(names) <= set(given.columns):
        # Rows without labels are in the order of the columns.
        given = given.set_axis(given.index if set(names) <= set(given.index) else given.columns)
        given = given.loc[list(names), list(names)]
    try:
        matrix = np.array(given, float) if is_concrete(given) else jnp.asarray(as_leaves(given), float)
    except ValueError as error:
        raise ModelError("covariance= takes a full square matrix of numbers, both triangles.") from error
    if matrix.shape != (len(names), len(names)):
        raise ModelError(f"covariance= has shape {matrix.shape}, and there are {len(names)} names.")
    if isinstance(matrix, np.ndarray):
        _check_semidefinite(names, matrix)
        return matrix
    # The gradient in a user's own matrix is symmetric, as the matrix is.
    return (matrix + matrix.T) / 2


def _check_semidefinite(names: tuple[str, ...], matrix: Float[np.ndarray, "effect effect"]) -> None:
    """Refuse a matrix that is no covariance, looking at single effects, then pairs, then more, to name few of them."""
    for name, variance in zip(names, np.diag(matrix), strict=True):
        check_scale(f"The variance of {name!r}", variance)
    bound = np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
    asymmetric = ~(np.abs(matrix - matrix.T) <= _ROUNDING * bound)  # Written so that NaN counts too.
    if asymmetric.any():
        i, j = np.argwhere(asymmetric)[0]
        raise ModelError(
            f"The covariance of {names[i]!r} and {names[j]!r} is {matrix[i, j]:g} in one triangle and "
            f"{matrix[j, i]:g} in the other. Give the full symmetric matrix."
        )
    too_large = np.abs(matrix) > bound * (1 + _ROUNDING)
    if too_large.any():
        i, j = np.argwhere(too_large)[0]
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
    """A Cholesky factor that allows a singular matrix. It is all NaN for an invalid one, which tracing let through."""
    factor, variance = cholesky(matrix, semidefinite=True), jnp.diag(matrix)
    rest = matrix - (factor[:, None] * factor[None]).sum(axis=-1)
    explained = (rest**2 <= 10 * _ROUNDING * jnp.outer(variance, variance)).all() & (variance >= 0).all()
    return factor * jnp.where(explained, 1.0, jnp.nan)
