"""Conditional weighted residuals."""

import numpy as np
from jaxtyping import Float, Int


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
