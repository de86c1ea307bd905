"""Derivatives of the posterior modes, by the implicit function theorem."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxvpc._numerics.matrices import cholesky, solve_positive
from jaxvpc.engine.prediction import slopes_along
from jaxvpc.inference.posterior import PerEffect, PerEffectPair, Posterior


def _gradient(posterior: Posterior, u: PerEffect) -> PerEffect:
    return slopes_along(posterior.cost, u, jnp.eye(len(u)))[1]


def curvature(posterior: Posterior, u: PerEffect) -> PerEffectPair:
    """The exact Hessian of the negative log-posterior."""
    return slopes_along(lambda u: (_gradient(posterior, u), None), u, jnp.eye(len(u)))[1]


@eqx.filter_custom_jvp
def implicit_solution(posterior: Posterior, u: PerEffect) -> PerEffect:
    """The mode ``u``, with its derivative in the model and the data. Whatever found it is not differentiated.

    The cost's gradient g stays 0 at a mode, so du = −H⁻¹·dg, where H is the cost's Hessian.
    """
    return u


@implicit_solution.def_jvp
def _implicit_solution_jvp(primals: tuple[Posterior, PerEffect], tangents: PyTree) -> tuple[PerEffect, PerEffect]:
    posterior, u = primals[0], implicit_solution(*primals)
    _, push = eqx.filter_jvp(lambda posterior: _gradient(posterior, u), (posterior,), (tangents[0],))
    if push is None:
        return u, jnp.zeros_like(u)
    hessian = curvature(posterior, u)
    # A mode on a kink has no curvature to invert, and is taken to stay there.
    smooth = jnp.isfinite(cholesky(hessian)[-1, -1])
    hessian = jnp.where(smooth[None, None], hessian, jnp.eye(len(u))[..., None, None])
    return u, jnp.where(smooth[None], -solve_positive(hessian, push), 0.0)
