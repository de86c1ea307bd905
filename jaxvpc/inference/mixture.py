"""A proposal with one component for each of a subject's posterior modes.

An oral model fits equally well with absorption and elimination swapped (flip-flop), and a lag can lie either side of a
sample. A proposal around the highest mode alone would never see the others.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxvpc._numerics.either import Either
from jaxvpc._numerics.matrices import cholesky, dot, log_determinant, solve_upper, times
from jaxvpc.inference.modes import Ends, take_starts, usual_starts
from jaxvpc.inference.posterior import PerEffect, PerSubject

Carry = TypeVar("Carry")
MOST_MODES = 8
WIDENING = 1.3
"""Each component is this much wider than the Laplace approximation, so as to cover a skewed mode."""
_LEAST_MASS = 1e-4
"""A mode with less than this share of the largest one's mass is left out."""
_FURTHER_STARTS, _START_SD = 32, 1.5


class Mixture(NamedTuple):
    """Each subject's components, in a fixed number of slots.

    A subject's modes come first. The rest of its slots repeat the first, with a share of 0. Between kernels the host
    holds the arrays in NumPy.
    """

    centre: Float[Array, "effect subject mode"]
    factor: Float[Array, "effect effect subject mode"]
    """The Cholesky factor of the information there."""
    share: Float[Array, "subject mode"]

    @property
    def modes(self) -> Int[Either, " subject"]:
        """How many slots each subject uses."""
        return (self.share > 0).sum(axis=1)

    def _fold(self, update: Callable[[Carry, Int[Array, ""], "Mixture"], Carry], start: Carry) -> Carry:
        """Apply ``update(carry, slot, component)`` for each slot that any subject uses. A component has one column.

        One slot at a time keeps memory from growing with the modes, in reverse mode too.
        """

        @jax.checkpoint
        def visit(carry: Carry, one: tuple[Array, Mixture]) -> tuple[Carry, None]:
            slot, component = one
            return lax.cond((component.share > 0).any(), lambda: update(carry, slot, component), lambda: carry), None

        components = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0)[..., None], self)
        return lax.scan(visit, start, (jnp.arange(self.share.shape[1]), components))[0]

    def offsets(self, z: PerEffect, mode: Int[Array, "subject replicate"]) -> tuple[PerEffect, PerEffect]:
        """The centre of each chosen mode, and the standard draws ``z`` shaped like its Laplace approximation."""

        def update(chosen: tuple[Array, Array], slot: Array, component: Mixture) -> tuple[Array, Array]:
            own = (mode == slot)[None]
            centre, shaped = chosen
            return jnp.where(own, component.centre, centre), jnp.where(own, solve_upper(component.factor, z), shaped)

        return self._fold(update, (z, z))

    def log_density(
        self, u: PerEffect, log_standard: Callable[[PerEffect], PerSubject]
    ) -> tuple[PerSubject, Int[Array, "subject replicate"]]:
        """The log-density at u of centre + WIDENING·offset, and the mode that adds most to it.

        ``log_standard`` is the log-density of the standard draws.
        """

        def update(so_far: tuple[Array, Array, Array], slot: Array, component: Mixture) -> tuple[Array, Array, Array]:
            total, largest, mode = so_far
            z = times(component.factor.swapaxes(0, 1), u - component.centre) / WIDENING
            volume = log_determinant(component.factor / WIDENING)
            term = log_standard(z) + volume + lax.stop_gradient(jnp.log(component.share))
            return jnp.logaddexp(total, term), jnp.maximum(largest, term), jnp.where(term > largest, slot, mode)

        # Starting from −∞ would make the derivative of logaddexp NaN beside a share of 0.
        nothing = jnp.full(u.shape[1:], jnp.finfo(u.dtype).min, u.dtype)
        total, _, mode = self._fold(update, (nothing, nothing, jnp.zeros(u.shape[1:], int)))
        return total, mode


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
    log_mass = -ends.rank - log_determinant(factor)
    log_mass = jnp.where(jnp.isfinite(log_mass), log_mass, -jnp.inf)
    log_mass -= log_mass.max(axis=1, keepdims=True)

    def highest(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        """Take the highest of the ends that are left, and strike out those at the same mode."""
        column = jnp.where(left, ends.rank, jnp.inf).argmin(axis=1, keepdims=True)
        apart = times(take_starts(factor, column).swapaxes(0, 1), ends.u - take_starts(ends.u, column))
        return left & (dot(apart, apart) > 1), (column[:, 0], left.any(axis=1))

    _, (columns, found) = lax.scan(highest, log_mass > np.log(_LEAST_MASS).item(), length=MOST_MODES)
    columns = jnp.where(found, columns, columns[:1]).T
    mass = jnp.where(found.T, jnp.exp(take_starts(log_mass, columns)), 0.0)
    # A subject with no finite end keeps one component, which gives NaN.
    mass = mass.at[:, 0].set(jnp.where(found[0], mass[:, 0], 1.0))
    return Mixture(take_starts(ends.u, columns), take_starts(factor, columns), mass / mass.sum(axis=1, keepdims=True))
