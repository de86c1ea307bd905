"""Scatter parameters around their estimates, each with its standard error and within its range.

Correlated normal scores drive all parameters, and each parameter bends its own score into its range. So a parameter
without a standard error never moves, whatever its neighbours do. A covariance is drawn as a correlation, and
multiplied by the drawn SDs.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.matrices import cholesky, solve_lower
from jaxvpc._numerics.random import fold_in, standard_normal
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.parameters import as_matrix

Numbers = TypeVar("Numbers", np.ndarray, Array)
_WIDEST, _WIDEST_CORRELATION = 20.0, 4.0
"""The SD of a logit. Beyond it nearly all draws lie on the bounds."""
_INSIDE = 0.99
"""The share of the way to a singular matrix that a draw may go."""
_TRIAL_DRAWS, _TRIALS = 2**14, 6
_CLOSE, _TOO_FAR = 1.03, 1.25
"""Ratios between a standard error and the SD of the trial draws: one that is left alone, and one that is refused."""


class _Matrix(NamedTuple):
    """A covariance matrix among the parameters, such as a block of Ω."""

    places: Int[Either, "effect effect"]
    """Where each entry is among the parameters."""
    free: Bool[Either, "effect effect"]
    """The covariances that are drawn."""
    pinned: Bool[Either, ""]
    """A covariance that is fixed, and not 0, adjoins a variance that is drawn."""


class Scatter(eqx.Module):
    """The distribution of the parameters, as ``fit_scatter`` has shaped it."""

    estimates: Float[Either, " parameter"]
    centre: Float[Either, " parameter"]
    """The estimates, with a correlation in the place of each drawn covariance. The next two are of these."""
    limits: Float[Either, "parameter 2"]
    factor: Float[Either, "parameter direction"]
    """From independent normals to the scores."""
    matrices: tuple[_Matrix, ...]
    cutpoints: tuple[Int[Either, " _cutpoint"], ...]
    """The places of each ordinal outcome's cutpoints, which must increase."""

    def draw(self, key: Key[Array, ""]) -> Float[Array, " parameter"]:
        """One valid set of parameters."""
        scores = (self.factor * standard_normal(key, (1, self.factor.shape[1]))).sum(axis=1)
        centre, low, high = jnp.asarray(self.centre), *jnp.asarray(self.limits).T
        values = jnp.clip(centre + _bend(scores, centre - low, high - centre), low, high)
        values = jnp.where((self.factor != 0).any(axis=1), values, centre)
        for matrix in self.matrices:
            values = values.at[matrix.places].set(_valid(matrix, jnp.asarray(self.estimates), values))
        for places in self.cutpoints:
            values = values.at[places].set(jnp.sort(values[places]))
        return values


def _bend(score: Numbers, below: Numbers, above: Numbers) -> Numbers:
    """The change in a value whose logit changes by ``score``, given the room below and above it.

    With no limit on one side the logit becomes a logarithm, and with none on either side the value itself.
    """
    xp = namespace(score)
    bounded = xp.isfinite(below) | xp.isfinite(above)
    logit = xp.clip(score, -60, 60)
    return xp.where(bounded, xp.expm1(logit) / xp.where(bounded, 1 / below + xp.exp(logit) / above, 1.0), score)


def _valid(
    matrix: _Matrix, estimates: Float[Array, " parameter"], values: Float[Array, " parameter"]
) -> Float[Array, "effect effect"]:
    """The drawn matrix. Correlations that cannot all hold at once are drawn in towards ones that can."""
    estimate, drawn = estimates[matrix.places], values[matrix.places]
    scale, old_scale = (jnp.sqrt(jnp.diag(x))[:, None] * jnp.sqrt(jnp.diag(x))[None] for x in (drawn, estimate))
    # This is valid: it has the estimate's correlations, or else its covariances with variances that leave them room.
    safe = jnp.where(matrix.free, jnp.where(matrix.pinned, estimate, estimate / old_scale * scale), drawn)
    change = jnp.where(matrix.free, drawn * scale - safe, 0.0)
    if len(drawn) == 2:
        return safe + change  # One correlation between −1 and 1 is always valid.
    # safe + t·change turns singular at t = −1/λ, for the lowest eigenvalue λ of the change relative to safe.
    root = cholesky(safe / scale)[..., None]
    lowest = jnp.linalg.eigvalsh(solve_lower(root, solve_lower(root, change / scale).T))[0]
    return safe + change * jnp.where(lowest < -_INSIDE, -_INSIDE / lowest, 1.0)


def _score_sd(error: float, below: float, above: float, widest: float) -> float | None:
    """The SD of the score that gives a value this SD; None if the limits leave too little room."""
    from scipy import optimize

    if np.isinf(below) and np.isinf(above):
        return error
    # The normal score is integrated out on a grid.
    z = np.linspace(-12, 12, 4801)
    weights = np.exp(-(z**2) / 2)

    def excess(sd: float) -> float:
        change = _bend(sd * z, np.array(below), np.array(above))
        return np.average((change - np.average(change, weights=weights)) ** 2, weights=weights) ** 0.5 - error

    return optimize.brentq(excess, 0, widest, xtol=1e-300, rtol=1e-10) if excess(widest) > 0 else None


def fit_scatter(
    names: Sequence[str],
    estimates: Float[np.ndarray, " parameter"],
    factor: Float[np.ndarray, "parameter direction"],
    limits: Float[np.ndarray, "parameter 2"],
    triangles: Sequence[Sequence[int]],
    cutpoints: Sequence[Sequence[int]],
) -> Scatter:
    """Shape draws around estimates whose covariance is F·Fᵀ for the ``factor`` F. Raises if no valid draws have it.

    ``triangles`` holds the places of each covariance matrix's lower triangle, and ``cutpoints`` each ordinal outcome's.
    """
    errors, limits, centre = np.linalg.norm(factor, axis=1), limits.copy(), estimates.copy()
    prepared = (_prepare_matrix(names, as_matrix(places), estimates, errors, limits) for places in triangles)
    matrices = tuple(matrix for matrix in prepared if matrix.free.any())
    for places in cutpoints:
        _prepare_cutpoints(names, np.array(places), estimates, errors, limits)
    # Each drawn covariance, with its two variances.
    pairs = {}
    for matrix in matrices:
        for i, j in np.argwhere(np.tril(matrix.free)):
            pairs[int(matrix.places[i, j])] = np.diag(matrix.places)[[i, j]]
    scores = np.zeros_like(factor)
    for place in set(np.flatnonzero(errors).tolist()) - set(pairs):
        scores[place] = factor[place] * _stretch(names[place], estimates[place], errors[place], *limits[place])
    for place, variances in pairs.items():
        centre[place], limits[place] = estimates[place] / estimates[variances].prod() ** 0.5, (-1, 1)

    def scatter(allowance: Float[np.ndarray, " parameter"]) -> Scatter:
        """The scatter with each covariance's standard error multiplied by its allowance."""
        own = scores.copy()
        for place, variances in pairs.items():
            # The delta method for r = c/√(a·b): dr = dc/√(a·b) − r/2·(da/a + db/b).
            r, relative = centre[place], factor[variances] / estimates[variances, None]
            row = allowance[place] * factor[place] / estimates[variances].prod() ** 0.5 - r / 2 * relative.sum(axis=0)
            if error := float(np.linalg.norm(row)):
                own[place] = row / error * (_score_sd(error, 1 + r, 1 - r, _WIDEST_CORRELATION) or _WIDEST_CORRELATION)
        return Scatter(estimates, centre, limits, own, matrices, tuple(map(np.array, cutpoints)))

    # The SDs of the other parameters are exact. Those of covariances and cutpoints are measured on trial draws.
    allowance = np.ones(len(names))
    coupled = np.array([*pairs, *(place for places in cutpoints for place in places if errors[place])], int)
    if not coupled.size:
        return scatter(allowance)
    for _ in range(_TRIALS):
        result = scatter(allowance)
        ratio = np.asarray(_trial_deviations(result), float)[coupled] / errors[coupled]
        allowance[coupled] *= np.clip(ratio, 1 / _CLOSE, _CLOSE) / ratio
    close = np.abs(np.log(ratio)) < np.log(_TOO_FAR)
    if not close.all():
        index = close.argmin()
        place = coupled[index]
        raise ModelError(
            f"{names[place]} has a standard error of {errors[place]:g}, and draws that keep the model valid give it "
            f"{errors[place] * ratio[index]:.2g}. The covariance matrix does not describe these estimates: use Draws "
            "with a bootstrap, or leave that parameter out to hold it fixed."
        )
    return result


@eqx.filter_jit
def _trial_deviations(scatter: Scatter) -> Float[Array, " parameter"]:
    """The SDs of a fixed set of draws."""
    keys = fold_in(jax.random.key(0, impl="threefry2x32"), jnp.arange(_TRIAL_DRAWS, dtype=jnp.uint32))
    return jax.lax.map(as_float(scatter).draw, keys, batch_size=512).std(axis=0)


def _stretch(name: str, estimate: float, error: float, low: float, high: float) -> float:
    """The SD of a parameter's score, over its standard error."""
    stated = f"{name} is {estimate:g} with a standard error of {error:g}, and must lie between {low:g} and {high:g}."
    advice = "Leave it out of the covariance matrix to hold it fixed, or use Draws with a bootstrap."
    if not low < estimate < high:
        raise ModelError(f"{stated} No draws around it can stay there. {advice}")
    sd = _score_sd(error, estimate - low, high - estimate, _WIDEST)
    if sd is None:
        raise ModelError(f"{stated} No draws in that range vary so much. {advice}")
    return sd / error


def _require_unbounded(
    names: Sequence[str], places: Int[np.ndarray, " place"], limits: Float[np.ndarray, "parameter 2"]
) -> None:
    if bounded := [names[place] for place in places if np.isfinite(limits[place]).any()]:
        raise ModelError(f"{listing(bounded)} cannot be given bounds: its neighbours set its range.")


def _prepare_matrix(
    names: Sequence[str],
    places: Int[np.ndarray, "effect effect"],
    estimates: Float[np.ndarray, " parameter"],
    errors: Float[np.ndarray, " parameter"],
    limits: Float[np.ndarray, "parameter 2"],
) -> _Matrix:
    """Find which entries are drawn, and raise the variances' ``limits`` to leave room for the fixed covariances."""
    covariances = np.tril_indices(len(places), -1)
    _require_unbounded(names, places[covariances], limits)
    # An effect that is switched off, and stays so, plays no part.
    used = (estimates[np.diag(places)] > 0) | errors[places].any(axis=1)
    places = places[np.ix_(used, used)]
    estimate, uncertain, variances = estimates[places], errors[places] > 0, np.diag(places)
    free = uncertain & ~np.eye(len(places), dtype=bool)
    fixed = ~uncertain & ~np.eye(len(places), dtype=bool) & (estimate != 0)
    pinned = np.asarray((fixed.any(axis=1) & np.diag(uncertain)).any())
    floor = np.zeros(len(places))
    if uncertain.any():
        sd = np.sqrt(np.diag(estimate))
        scale = np.outer(sd, sd)
        if not sd.all() or np.linalg.eigvalsh(estimate / scale).min() < 1e-7:
            raise ModelError(
                f"The matrix of {listing(names[place] for place in np.unique(places))} is singular, so no draws "
                "around it are valid. Leave it out of the covariance matrix to hold it fixed."
            )
    if pinned:
        # The most standard errors by which all variances can fall together before the matrix is singular.
        error = errors[variances]
        scaled = np.linalg.inv(estimate) * np.outer(error, error) ** 0.5
        room = 1 / np.linalg.eigvalsh(scaled).max()
        correlated = np.count_nonzero(estimate, axis=1) > 1
        floor = np.where(correlated, estimates[variances] - room * error, 0)
    limits[variances, 0] = np.maximum(limits[variances, 0], floor)
    return _Matrix(places, free, pinned)


def _prepare_cutpoints(
    names: Sequence[str],
    places: Int[np.ndarray, " cutpoint"],
    estimates: Float[np.ndarray, " parameter"],
    errors: Float[np.ndarray, " parameter"],
    limits: Float[np.ndarray, "parameter 2"],
) -> None:
    """Limit each cutpoint to the gap between the fixed ones. Sorting a draw then leaves those where they are."""
    _require_unbounded(names, places, limits)
    uncertain = errors[places] > 0
    fixed = places[~uncertain]
    edges = np.array([-np.inf, *estimates[fixed], np.inf])
    for place in places[uncertain]:
        above = np.searchsorted(edges, estimates[place])
        limits[place] = edges[above - 1 : above + 1]
