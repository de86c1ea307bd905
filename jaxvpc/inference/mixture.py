"""A proposal with one component for each of a subject's posterior modes.

An oral model fits equally well with absorption and elimination swapped (flip-flop), and a lag can lie either side of a
sample. A proposal around the highest mode alone would never see the others.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxvpc._numerics.matrices import cholesky, dot, solve_upper, times
from jaxvpc.inference.modes import Ends, take_starts, usual_starts
from jaxvpc.inference.posterior import PerEffect, PerSubject

MOST_MODES = 8
WIDENING = 1.3
"""Each component is this much wider than the Laplace approximation, so as to cover a skewed mode."""
_LEAST_MASS = 1e-4
_FURTHER_STARTS, _START_SD = 32, 1.5


class Mixture(NamedTuple):
    """A subject's modes come first. The rest of its slots repeat the first, with a share of 0."""

    centre: Float[Array, "effect subject mode"]
    factor: Float[Array, "effect effect subject mode"]
    """The Cholesky factor of the information there."""
    share: Float[Array, "subject mode"]

    @property
    def modes(self) -> Int[Array, " subject"]:
        return (self.share > 0).sum(axis=1)

    def _in_turn(self) -> "Mixture":
        """For ``lax.scan``, which keeps memory from growing with the modes. Each has one column."""
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0)[..., None], self)

    def offsets(self, z: PerEffect, mode: Int[Array, "subject replicate"]) -> tuple[PerEffect, PerEffect]:
        """The centre of each chosen mode, and standard draws shaped like its Laplace approximation."""

        @jax.checkpoint
        def choose(
            chosen: tuple[PerEffect, PerEffect], one: tuple[Array, Mixture]
        ) -> tuple[tuple[PerEffect, PerEffect], None]:
            index, part = one
            own = part.centre, solve_upper(part.factor, z)
            return jax.tree.map(lambda new, old: jnp.where((mode == index)[None], new, old), own, chosen), None

        return lax.scan(choose, (z, z), (jnp.arange(self.share.shape[1], dtype=mode.dtype), self._in_turn()))[0]

    def log_density(
        self, u: PerEffect, log_standard: Callable[[PerEffect], PerSubject]
    ) -> tuple[PerSubject, Int[Array, "..."]]:
        """Of centre + WIDENING·offset, where z has this log-density. Also the mode that adds most to it."""

        @jax.checkpoint
        def of_one(part: Mixture) -> PerSubject:
            z = times(part.factor.swapaxes(0, 1), u - part.centre) / WIDENING
            volume = sum(jnp.log(part.factor[i, i] / WIDENING) for i in range(len(u)))
            return log_standard(z) + volume + lax.stop_gradient(jnp.log(part.share))

        terms = lax.map(of_one, self._in_turn())
        return jax.nn.logsumexp(terms, axis=0), terms.argmax(axis=0)


def wide_starts(size: int) -> Float[np.ndarray, "effect start"]:
    """The usual starts, and more that move all effects at once, as a flip-flop does. Those come in opposite pairs."""
    from scipy import special
    from scipy.stats import qmc

    # The sequence's second half holds neither 0 nor ½.
    points = qmc.Sobol(size, scramble=False).random(_FURTHER_STARTS)[_FURTHER_STARTS // 2 :]
    further = _START_SD * special.ndtri(points).T
    return np.c_[usual_starts(size), further, -further]


def distinct_modes(ends: Ends) -> Mixture:
    """The highest modes among the ends of the searches, each with its share of the Laplace approximations' mass.

    Ends within one posterior SD of a higher one are the same mode.
    """
    factor = cholesky(ends.information)
    log_mass = -ends.rank - sum(jnp.log(factor[i, i]) for i in range(len(factor)))
    log_mass = jnp.where(jnp.isfinite(log_mass), log_mass, -jnp.inf)
    log_mass -= log_mass.max(axis=1, keepdims=True)

    def highest(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        column = jnp.where(left, ends.rank, jnp.inf).argmin(axis=1, keepdims=True)
        apart = times(take_starts(factor, column).swapaxes(0, 1), ends.u - take_starts(ends.u, column))
        return left & (dot(apart, apart) > 1), (column[:, 0], left.any(axis=1))

    _, (columns, found) = lax.scan(highest, log_mass > np.log(_LEAST_MASS).item(), length=MOST_MODES)
    columns = jnp.where(found, columns, columns[:1]).T
    mass = jnp.where(found.T, jnp.exp(take_starts(log_mass, columns)), 0.0)
    # A subject with no finite end keeps one component, which gives NaN.
    mass = mass.at[:, 0].set(jnp.where(found[0], mass[:, 0], 1.0))
    return Mixture(take_starts(ends.u, columns), take_starts(factor, columns), mass / mass.sum(axis=1, keepdims=True))
