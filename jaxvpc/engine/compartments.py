"""What a study needs to know of a model's compartments: their names, and whether anything but a dose fills them."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from jaxvpc.pk.linear import Linear
from jaxvpc.pk.ode import ODE
from jaxvpc.pk.states import NamedStates
from jaxvpc.pk.stepping.field import LatestDose
from jaxvpc.pk.stepping.zeros import always_zero
from jaxvpc.pk.structure import Structure


def compartment_names(structure: Structure) -> tuple[tuple[str, int], ...]:
    """Each name with its compartment's number. The closed forms have the names of rxode2's."""
    if isinstance(structure, NamedStates):
        return tuple((name, number) for number, name in enumerate(structure.names, 1) if isinstance(name, str))
    if not structure.closed:
        return ()
    central = 1 + ("ka" in structure.parameters())
    numbers = {"depot": central - 1, "central": central}
    numbers |= {"peripheral": central + 1, "peripheral1": central + 1, "peripheral2": central + 2}
    return tuple((name, number) for name, number in numbers.items() if 1 <= number <= structure.compartments)


def stays_empty(build: Callable[[], Structure]) -> bool:
    """Whether the model's formulas show that, without doses, all its compartments hold 0 for ever.

    The answer holds for any parameters, covariates and time, so a model with a source of its own never gets True.
    """

    def sources(time: Array) -> Sequence[Array]:
        structure = build()
        if isinstance(structure, Linear):
            return (*structure.initial, *structure.inflow)
        if isinstance(structure, ODE):
            zero = jnp.zeros(())
            rates = structure.rates([zero] * structure.compartments, time, LatestDose(zero, time, time))
            return (*structure.initial, *rates)
        return () if structure.closed else (time,)

    return always_zero(sources, jnp.ones(()))
