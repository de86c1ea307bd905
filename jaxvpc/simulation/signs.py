"""Find out what a model does when one of its θ passes through zero.

Nothing in a θ's name or value tells an EC50, which must stay positive, from a covariate's coefficient, which need not.
The model's formulas do. They are evaluated just either side of zero, for a typical subject with the study's
covariates, at states from empty to 1.
"""

import enum
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.either import Either
from jaxvpc.engine.planning import schedule_for
from jaxvpc.model.model import Model
from jaxvpc.model.parameters import NamedParameters
from jaxvpc.pk.linear import Linear
from jaxvpc.pk.ode import ODE
from jaxvpc.pk.stepping.field import LatestDose
from jaxvpc.pk.structure import Structure, in_range
from jaxvpc.study.study import Study

_SHARES = np.array([-1e-4, 1e-4, 1e-3, 1e-2])
"""The values that a θ is given, as multiples of its own."""
_SIZES = np.array([0, 1e-15, 1e-12, 1e-9, 1e-6, 1e-3, 1])
"""The values that every state is given."""
_MOST_ROWS = 64
"""For each covariate."""


class AtZero(enum.Enum):
    """What becomes of a model when one θ passes through zero."""

    HARMLESS = enum.auto()
    """As for a logarithm, an exponent, or the θ of 1 + θ·x."""
    REVERSES = enum.auto()
    """A rate changes its sign. That is wrong for an elimination, and may be right for a trend."""
    BREAKS = enum.auto()
    """A value has a pole there, as c/(c + θ) does, or leaves its range, or is no longer finite."""


def behaviour_at_zero(model: Model, study: Study, places: Sequence[int]) -> list[AtZero]:
    """What zero does to the θ at each of these places in ``NamedParameters``. None of them is 0 itself."""
    if not places:
        return []
    chosen = np.eye(len(NamedParameters(model).names))[list(places)]
    values, slopes, rates = (np.asarray(x, float) for x in _probe(model, _covariates(model, study), chosen))
    # Each is now shaped (share, parameter, value).
    with np.errstate(all="ignore"):
        lost = np.isfinite(values[1]) & ~np.isfinite(values[0])
        # Near a pole the slope falls a hundredfold for each tenfold step away. Rounding would not do so twice.
        steepening = slopes[1:3] / slopes[2:]
        pole = (np.isfinite(steepening) & (steepening > 30)).all(axis=0)
        # A rate that stays in proportion to θ, on both sides of zero, changes its sign with it.
        proportional = (np.abs(rates / rates[-1] * (_SHARES[-1] / _SHARES)[:, None, None] - 1) < 0.5).all(axis=0)
    behaviours = []
    for breaks, reverses in zip((lost | pole).any(axis=1), proportional.any(axis=1), strict=True):
        if breaks:
            behaviours.append(AtZero.BREAKS)
        else:
            behaviours.append(AtZero.REVERSES if reverses else AtZero.HARMLESS)
    return behaviours


class _Ones(dict[str, Array]):
    """Covariates, with 1 for any that only the residual error reads."""

    def __missing__(self, name: str) -> Array:
        return jnp.ones(())


def _covariates(model: Model, study: Study) -> dict[str, Float[np.ndarray, " row"]]:
    """A few of the study's own combinations. They include each level of a covariate that has few."""
    columns = schedule_for(model, study).regime_covariates
    rows = [0]
    for values in columns.values():
        first = np.unique(values, return_index=True)[1]
        rows += first[np.linspace(0, len(first) - 1, min(len(first), _MOST_ROWS)).astype(int)].tolist()
    return {name: np.asarray(values, float)[np.unique(rows)] for name, values in columns.items()}


@eqx.filter_jit
def _probe(
    model: Model, covariates: Mapping[str, Float[Either, " row"]], chosen: Float[Either, "probed parameter"]
) -> list[Float[Array, "share probed _value"]]:
    """All that the model computes, its slope in the probed θ, and its rates."""
    model, named = as_float(model), NamedParameters(model)
    estimates = jnp.asarray(named.values(model), float)

    def at(share: Array, direction: Array, row: dict[str, Array]) -> tuple[Array, Array, Array]:
        def evaluate(share: Array) -> tuple[Array, Array]:
            varied = named.build(model, jnp.where(direction > 0, share * estimates, estimates))
            values = jax.vmap(lambda size: _values(varied, row, size))(jnp.asarray(_SIZES, float))
            return values, _flows(varied.structure(_typical(varied), _Ones(row)))

        return jax.jvp(evaluate, (share,), (jnp.ones(()),), has_aux=True)

    def in_rows(share: Array, direction: Array) -> list[Array]:
        rows = max(map(len, covariates.values()), default=1)
        return [x.ravel() for x in jax.vmap(lambda row: at(share, direction, row), axis_size=rows)(dict(covariates))]

    return jax.vmap(jax.vmap(in_rows, (None, 0)), (0, None))(jnp.asarray(_SHARES, float), jnp.asarray(chosen))


def _typical(model: Model) -> dict[str, Array]:
    return {name: jnp.zeros(()) for name in model.effects.names}


def _values(model: Model, row: dict[str, Array], size: Float[Array, ""]) -> Float[Array, " value"]:
    """All that the model computes, with every state at this size. A parameter that is out of its range is NaN."""
    eta, covariates, time = _typical(model), _Ones(row), jnp.where(size > 0, size, 1.0)
    structure = model.structure(eta, covariates)
    if not structure.compartments:
        # Here the concentration or the dose is a covariate.
        covariates = _Ones({name: x * time for name, x in row.items()})
        structure = model.structure(eta, covariates)
    system = structure.system()
    initial = system.observe(jax.tree.map(jnp.asarray, system.initial()), None, {}).observed
    observed = jax.tree.map(lambda x: jnp.full_like(x, size, float), initial)
    modifiers = (pair for dosing in structure.dosing.values() for pair in dosing.modifiers().items())
    values: list[PyTree] = [
        [jnp.where(in_range(name, x), 0.0, jnp.nan) for name, x in (*structure.parameters().items(), *modifiers)],
        structure.prediction(observed, time),
        model.error_at(eta, covariates, structure.state(observed)),
    ]
    if isinstance(structure, ODE | Linear):
        values += [structure.initial, _rates(structure, jnp.full(structure.compartments, size), time)]
    return jnp.concatenate([jnp.ravel(jnp.asarray(x, float)) for x in jax.tree.leaves(values)])


def _rates(structure: ODE | Linear, state: Float[Array, " state"], time: Array) -> Float[Array, " state"]:
    """The derivative of each state in time."""
    if isinstance(structure, Linear):
        return (structure.rates * state[None]).sum(axis=1) + jnp.stack(structure.inflow)
    # The latest dose, in any compartment and in each, had the amount 1 and came 1 ago.
    return jnp.stack(structure.rates(list(state), time, LatestDose(*jnp.ones(3))))


def _flows(structure: Structure) -> Float[Array, " flow"]:
    """The rates when one compartment holds a unit, and the loss from all that start empty, which is elimination."""
    if not isinstance(structure, ODE | Linear):
        return jnp.zeros(1)
    rates = jax.vmap(lambda state: _rates(structure, state, jnp.ones(())))(jnp.eye(structure.compartments))
    empty: Bool[Array, " state"] = jnp.stack(structure.initial) == 0
    return jnp.concatenate([rates.ravel(), jnp.where(empty[None], rates, 0.0).sum(axis=1)])
