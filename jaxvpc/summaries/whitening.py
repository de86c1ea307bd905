"""Decorrelate each subject's records."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxvpc._numerics.either import Either, namespace

Decorrelation = Literal["cholesky", "symmetric"]
Block = Float[Either, "profile record dataset"]
"""The values of several profiles that are equally long. A *profile* is one subject's records of one endpoint."""
Matrices = Float[Either, "profile record record"]

_LEAST_EIGENVALUE = 1e-12
"""A correlation matrix with a smaller one is singular."""
_LEAST_SPREAD, _LEAST_SPREAD_IN_FLOAT32 = 1e-12, 2.0**-25
"""A record whose SD is at most this share of its mean is constant but for rounding."""
_RIDGE = 1e-6
"""For each record: enough to keep a correlation matrix positive definite under float32's rounding."""


def conditional_weighted_residuals(
    residual: Float[np.ndarray, " observation"],
    variance: Float[np.ndarray, " observation"],
    slopes: Float[np.ndarray, "observation effect"],
    eta: Float[np.ndarray, "subject effect"],
    factor: Float[np.ndarray, "effect effect"],
    subject: Int[np.ndarray, " observation"],
) -> Float[np.ndarray, " observation"]:
    """(G·Ω·Gᵀ + diag(variance))^(−1/2)·(residual + G·η) for each subject, with NONMEM's symmetric root.

    G holds the slopes, and Ω is factor·factorᵀ. A record whose residual is NaN is left out.
    """
    result = np.full(len(residual), np.nan)
    used = np.flatnonzero(~np.isnan(residual))
    centred = residual + (slopes * eta[subject]).sum(axis=1)
    slopes = slopes @ factor
    sizes = np.bincount(subject[used], minlength=len(eta))[subject[used]]
    for size in np.unique(sizes):
        rows = used[sizes == size].reshape(-1, size)
        covariance = slopes[rows] @ slopes[rows].swapaxes(1, 2) + variance[rows][:, None] * np.eye(size)
        values, vectors = np.linalg.eigh(covariance)
        # No eigenvalue is below the least variance, whatever rounding says.
        values = np.maximum(values, variance[rows].min(axis=1, keepdims=True))
        result[rows] = np.einsum("sik,sk->si", vectors, np.einsum("sjk,sj->sk", vectors, centred[rows]) / values**0.5)
    return result


def rough_basis(centred: Block) -> Matrices | None:
    """For float32, lower triangular matrices that nearly decorrelate these values. float64 needs none.

    Forming a covariance squares the condition number, which leaves float32 no digits for closely correlated records.
    The covariance in this basis is well conditioned, so whitening it loses no more than the values' own rounding. This
    is the shifted Cholesky QR method, applied twice.
    """
    if centred.dtype != np.float32:
        return None
    # Scaled first, the squares neither overflow nor vanish.
    largest = jnp.abs(centred).max(axis=2)
    scale = jnp.where(largest > 0, largest, 1.0)
    products = cross_products(centred / scale[:, :, None])
    norm = jnp.sqrt(jnp.where(largest > 0, _diagonal(products), 1.0))
    length = norm.shape[1]
    correlation = products / (norm[:, :, None] * norm[:, None]) + _RIDGE * length * jnp.eye(length)[None]
    return _inverse_of_lower(jnp.linalg.cholesky(correlation)) / (scale * norm)[:, None]


def cross_products(block: Block, basis: Matrices | None = None) -> Matrices:
    """The sum over the data sets of each pair of records' product, after any change of basis."""
    block = block if basis is None else basis @ block
    return block @ block.swapaxes(1, 2)


def whitening_matrices(
    covariance: Matrices,
    mean: Float[Either, "profile record"],
    method: Decorrelation,
    *,
    basis: Matrices | None = None,
    kept: Bool[Either, "profile record"] | None = None,
) -> tuple[Matrices, Bool[Either, " profile"]]:
    """W with W·Σ·Wᵀ = I: the inverse of Σ's Cholesky factor, or of its symmetric root.

    Args:
        covariance: Σ, or with a ``basis`` B from ``rough_basis``, B·Σ·Bᵀ.
        mean: Only for telling a constant record.
        kept: The records that count, if not all. The others' values must have been set to 0, and they affect no other.

    Returns:
        The matrices, and whether each profile is regular. The matrix of a singular one means nothing.
    """
    xp = namespace(covariance)
    identity = xp.eye(covariance.shape[1])[None]
    if kept is not None:
        # A variance like the profile's others keeps the symmetric root as accurate as it is without that record.
        largest = _diagonal(covariance).max(axis=1)[:, None, None]
        covariance = xp.where(kept[:, None], covariance, identity * xp.where(largest > 0, largest, 1.0))
        mean = xp.where(kept, mean, 0.0)
    sd = xp.sqrt(xp.maximum(_diagonal(covariance), 0))
    regular = (sd > (_LEAST_SPREAD * xp.abs(mean) if basis is None else 0)).all(axis=1)
    sd = xp.where(regular[:, None], sd, 1.0)
    correlation = xp.where(regular[:, None, None], covariance / (sd[:, :, None] * sd[:, None]), identity)
    regular &= xp.linalg.eigvalsh(correlation)[:, 0] >= _LEAST_EIGENVALUE
    correlation = xp.where(regular[:, None, None], correlation, identity)
    matrices = _inverse_of_lower(xp.linalg.cholesky(correlation)) / sd[:, None]
    if basis is not None:
        matrices, still_regular = _in_own_basis(matrices @ basis, mean, kept)
        regular &= still_regular
    if method == "symmetric":
        # The polar form of that keeps its digits where the records' scales differ widely.
        left, _, right = xp.linalg.svd(matrices)
        matrices = (left @ right).swapaxes(1, 2) @ matrices
    return matrices, regular


def _in_own_basis(
    matrices: Float[Array, "profile record record"],
    mean: Float[Either, "profile record"],
    kept: Bool[Either, "profile record"] | None,
) -> tuple[Float[Array, "profile record record"], Bool[Array, " profile"]]:
    """Judge inverse Cholesky factors by the records' own correlations, which a change of basis has hidden."""
    identity = jnp.eye(matrices.shape[1])[None]
    if kept is not None:
        largest = jnp.max(_diagonal(matrices), axis=1, where=kept, initial=0.0)[:, None, None]
        matrices = jnp.where(kept[:, None], matrices, identity * jnp.where(largest > 0, largest, 1.0))
    factor = _inverse_of_lower(matrices)
    scale = jnp.abs(factor).max(axis=2)
    sd = scale * jnp.linalg.norm(factor / scale[:, :, None], axis=2)
    # The correlations' least eigenvalue is 1 over the greatest of their inverse, which rounding leaves accurate.
    inverse = cross_products(matrices * sd[:, None])
    finite = jnp.isfinite(inverse).all(axis=(1, 2))
    greatest = jnp.linalg.eigvalsh(jnp.where(finite[:, None, None], inverse, identity))[:, -1]
    regular = finite & (greatest <= 1 / _LEAST_EIGENVALUE)
    regular &= (sd > _LEAST_SPREAD_IN_FLOAT32 * jnp.abs(mean)).all(axis=1)
    return jnp.where(regular[:, None, None], matrices, identity), regular


def _diagonal(matrices: Matrices) -> Float[Either, "profile record"]:
    return matrices.diagonal(axis1=1, axis2=2)


def _inverse_of_lower(lower: Matrices) -> Matrices:
    if isinstance(lower, np.ndarray):
        return np.linalg.inv(lower)
    identity = jnp.broadcast_to(jnp.eye(lower.shape[1]), lower.shape)
    return jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
