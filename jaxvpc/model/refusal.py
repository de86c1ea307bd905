"""Refuse a derivative that does not exist, such as that of the draws in a variance of 0.

Traced code cannot raise, and automatic differentiation would give a finite, wrong number. So these functions return
zeros to add to a result, whose derivative is NaN in the refused parameters and 0 in all the others.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxvpc.model.effects import Effects
from jaxvpc.model.normal import Normal


def _nan_where(change: Float[Array, "*shape"], refused: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    """NaN where a refused entry changes, and 0 elsewhere, as a linear map that reverse mode can transpose.

    A product with NaN would also reach directions that leave those entries alone. This solves 0·x = change instead.
    """

    def solve(_matvec: object, change: Array) -> Array:
        return jnp.where(change == 0, change, jnp.nan)

    solved = lax.custom_linear_solve(lambda x: 0 * x, jnp.where(refused, change, 0.0), solve, symmetric=True)
    return jnp.where(refused, solved, 0.0)


def nan_along(change: Float[Array, " entry"], refused: Bool[Array, " entry"]) -> Float[Array, ""]:
    """A term to add to a tangent: NaN if a refused entry changes, and 0 otherwise."""
    return _nan_where(change, refused).sum()


@jax.custom_jvp
def no_derivative(values: Float[Array, "*shape"], refused: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Zeros, whose derivative in each refused value is NaN."""
    return jnp.zeros_like(values)


@no_derivative.defjvp
def _no_derivative_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (values, refused), (change, _) = primals, tangents
    return no_derivative(values, refused), _nan_where(change, refused)


def singular_effects(effects: Effects) -> Effects:
    """The effects' pytree, with 1 for each number that is at a variance of 0 or in a singular matrix, and else 0."""

    def flags(part: Normal | Array) -> Normal | Array:
        return part.singular() if isinstance(part, Normal) else jnp.zeros(jnp.shape(part))

    return jax.tree.map(flags, eqx.filter(effects, eqx.is_inexact_array), is_leaf=lambda part: isinstance(part, Normal))


def refuse_singular(effects: Effects) -> Float[Array, ""]:
    """Zero, to add to whatever draws or integrates over the effects. It has no derivative in ``singular_effects``."""
    values, _ = ravel_pytree(eqx.filter(effects, eqx.is_inexact_array))
    flags, _ = ravel_pytree(singular_effects(effects))
    return no_derivative(values.astype(float), flags > 0).sum()
