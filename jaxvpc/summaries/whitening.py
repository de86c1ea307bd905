"""Decorrelate each subject's records."""

from typing import Literal

import numpy as np
from jaxtyping import Float, Int

Decorrelation = Literal["cholesky", "symmetric"]
_LEAST_EIGENVALUE = 1e-12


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


def whitening_matrices(
    covariance: Float[np.ndarray, "subject record record"],
    mean: Float[np.ndarray, "subject record"],
    method: Decorrelation,
) -> Float[np.ndarray, "subject record record"]:
    """W with W·covariance·Wᵀ = I: the inverse Cholesky factor, or the symmetric one. NaN where it is singular."""
    sd = np.sqrt(np.maximum(np.einsum("sii->si", covariance), 0))
    constant = ~(sd > 1e-12 * np.abs(mean))
    sd = np.where(constant, 1, sd)
    correlation = covariance / (sd[:, :, None] * sd[:, None])
    singular = constant.any(axis=1) | (np.linalg.eigvalsh(correlation)[:, 0] < _LEAST_EIGENVALUE)
    correlation[singular] = np.eye(sd.shape[1])
    matrices = np.linalg.inv(np.linalg.cholesky(correlation)) / sd[:, None]
    if method == "symmetric":
        # The polar form of that keeps its digits where the records' scales differ widely.
        left, _, right = np.linalg.svd(matrices)
        matrices = (left @ right).swapaxes(1, 2) @ matrices
    matrices[singular] = np.nan
    return matrices
