"""The parameters in which a mean over replicates has no derivative: those of a variance of 0, or of a singular Ω."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxvpc._numerics.arrays import as_float
from jaxvpc.model.parameters import NamedParameters
from jaxvpc.model.refusal import refuse_singular, singular_effects
from jaxvpc.simulation.simulate import Simulator
from jaxvpc.simulation.targets import Conditional


def draws_effects(simulator: Simulator) -> bool:
    """Whether the effects are random. If they are held, their distribution plays no part."""
    return not isinstance(simulator.target, Conditional)


def singular_term(simulator: Simulator) -> Float[Array, ""]:
    """Zero, to add to a mean. Its derivative is NaN in the singular parameters, and 0 in the others."""
    return refuse_singular(as_float(simulator.model.effects)) if draws_effects(simulator) else jnp.zeros(())


def singular_parameters(simulator: Simulator) -> Bool[np.ndarray, " parameter"]:
    """Which they are, in the order of ``parameters(model)``."""
    # The flags are laid out as a model, so that they can be read off as its parameters are.
    flags = jax.tree.map(np.zeros_like, eqx.filter(simulator.model, eqx.is_inexact_array))
    if draws_effects(simulator):
        flags = eqx.tree_at(lambda model: model.effects, flags, singular_effects(simulator.model.effects))
    return np.asarray(NamedParameters(flags).values(flags)) != 0
