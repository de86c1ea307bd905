"""Common models beyond the closed forms. Their compartments are named "depot", "central" and "peripheral"."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array

from jaxvpc.errors import ModelError, require_choice, require_count
from jaxvpc.pk.linear import Linear
from jaxvpc.pk.ode import ODE
from jaxvpc.pk.solver import Solver
from jaxvpc.pk.structure import Dosing, Label, Outputs, Parameter

if TYPE_CHECKING:
    from diffrax import AbstractSolver

_MAX_TRANSITS = 50

_Coefficients: TypeAlias = dict[str, dict[str, Parameter]]
"""For each state, the coefficient of each state in its equation, as ``Linear`` takes them."""
_States: TypeAlias = Mapping[str, Array]


def _disposition(
    cl: Parameter, v: Parameter, ka: Parameter | None, q: Parameter | None, vp: Parameter | None
) -> tuple[_Coefficients, dict[str, Parameter]]:
    """The coefficients of the compartments that exist, in their order, and the parameters that were given."""
    if (q is None) != (vp is None):
        raise ModelError("A peripheral compartment needs both q= and vp=.")
    rates: _Coefficients = {}
    given = {"v": v, "cl": cl}
    if ka is not None:
        rates["depot"] = {"depot": -ka}
    rates["central"] = {"central": -(cl + (0.0 if q is None else q)) / v}
    if ka is not None:
        rates["central"]["depot"] = ka
        given["ka"] = ka
    if q is not None and vp is not None:
        rates["central"]["peripheral"] = q / vp
        rates["peripheral"] = {"central": q / v, "peripheral": -q / vp}
        given |= {"q": q, "vp": vp}
    return rates, given


def _linear_flows(rates: _Coefficients, state: _States) -> dict[str, Parameter]:
    return {name: sum(rate * state[source] for source, rate in row.items()) for name, row in rates.items()}


def _of_concentration(v: Parameter, output: Callable[..., Outputs] | None) -> Callable[[_States], Outputs]:
    """Turn a function of the central concentration into one of the states."""

    def measured(state: _States) -> Outputs:
        concentration = state["central"] / v
        return concentration if output is None else output(concentration)

    return measured


def michaelis_menten(
    vmax: Parameter,
    km: Parameter,
    v: Parameter,
    *,
    cl: Parameter = 0.0,
    ka: Parameter | None = None,
    q: Parameter | None = None,
    vp: Parameter | None = None,
    output: Callable[..., Outputs] | None = None,
    dosing: Mapping[Label, Dosing] | None = None,
    solver: "Solver | AbstractSolver | None" = None,
) -> ODE:
    """Saturable elimination, at the rate vmax·C/(km + C) + cl·C (like NONMEM's ADVAN10).

    Args:
        vmax: The highest rate of the saturable path, as an amount per time (VM).
        km: The concentration at which that rate is halved. NONMEM's KM is the amount, km·v.
        v: Central volume.
        cl: The clearance of a linear path beside it.
        ka: First-order absorption rate, which adds a depot as compartment 1.
        q: The clearance to and from a peripheral compartment, which follows the central one.
        vp: That compartment's volume.
        output: A function of the concentration to predict instead.
        dosing: Dose modifiers, by the compartment's name or number.
        solver: A ``Solver``, or a diffrax solver.

    Returns:
        The structure for ``individual`` to return. It predicts the central concentration C.
    """
    rates, ranged = _disposition(cl, v, ka, q, vp)
    amount_at_km = km * v

    def derivatives(t: Array, state: _States) -> dict[str, Parameter]:
        flows, central = _linear_flows(rates, state), state["central"]
        # A solver's trial may dip below 0, and with ``abs`` it meets no pole there.
        return flows | {"central": flows["central"] - vmax * central / (amount_at_km + jnp.abs(central))}

    initial = dict.fromkeys(rates, 0.0)
    ode = ODE(derivatives, initial=initial, output=_of_concentration(v, output), dosing=dosing, solver=solver)
    return ode.with_ranges(vmax=vmax, km=km, **ranged)


def transit_absorption(
    cl: Parameter,
    v: Parameter,
    *,
    ktr: Parameter,
    transits: int,
    ka: Parameter | None = None,
    q: Parameter | None = None,
    vp: Parameter | None = None,
    output: Callable[..., Outputs] | None = None,
    dosing: Mapping[Label, Dosing] | None = None,
) -> Linear:
    """Absorption through a chain of transit compartments and then a depot, solved exactly.

    Compartment 1, "transit1", is the first of the chain; the depot, central and peripheral ones follow it.

    Args:
        cl: Clearance.
        v: Central volume.
        ktr: The rate at which each compartment of the chain empties.
        transits: The number of compartments in the chain, from 1 to 50.
        ka: The rate at which the depot empties. By default ``ktr``.
        q: The clearance to and from a peripheral compartment.
        vp: That compartment's volume.
        output: A function of the concentration to predict instead.
        dosing: Dose modifiers, by the compartment's name or number.

    Returns:
        The structure for ``individual`` to return. It predicts the central concentration.
    """
    disposition, ranged = _disposition(cl, v, ktr if ka is None else ka, q, vp)
    names = [f"transit{number + 1}" for number in range(require_count("transits", transits, _MAX_TRANSITS))]
    rates: _Coefficients = {name: {name: -jnp.asarray(ktr)} for name in names}
    rates |= disposition
    for source, sink in zip(names, [*names[1:], "depot"], strict=True):
        rates[sink][source] = ktr
    return Linear(rates, output=_of_concentration(v, output), dosing=dosing).with_ranges(ktr=ktr, **ranged)


def indirect_response(
    cl: Parameter,
    v: Parameter,
    *,
    baseline: Parameter,
    kout: Parameter,
    emax: Parameter,
    ec50: Parameter,
    acts_on: str,
    hill: Parameter | None = None,
    ka: Parameter | None = None,
    q: Parameter | None = None,
    vp: Parameter | None = None,
    output: Callable[..., Outputs] | None = None,
    dosing: Mapping[Label, Dosing] | None = None,
    solver: "Solver | AbstractSolver | None" = None,
) -> ODE:
    """A turnover model (Dayneka et al., 1993), with one rate multiplied by 1 + emax·C^hill/(ec50^hill + C^hill).

    Args:
        cl: The drug's clearance.
        v: Its central volume.
        baseline: The response without drug, at which it starts. It is produced at the rate kout·baseline.
        kout: The response's first-order rate of loss.
        emax: The largest relative change of the rate: positive for stimulation, and down to -1 for inhibition.
        ec50: The concentration that gives half of that change.
        acts_on: The rate that the drug changes: ``"production"`` or ``"loss"``.
        hill: The Hill coefficient. By default 1.
        ka: First-order absorption rate, which adds a depot as compartment 1.
        q: The clearance to and from a peripheral compartment, which follows the central one.
        vp: That compartment's volume.
        output: ``output(concentration, response)`` returns what to predict instead, or a dict by endpoint.
        dosing: Dose modifiers, by the compartment's name or number.
        solver: A ``Solver``, or a diffrax solver.

    Returns:
        The structure for ``individual`` to return. It predicts its last compartment, "response".
    """
    require_choice("acts_on", acts_on, ("production", "loss"))
    rates, ranged = _disposition(cl, v, ka, q, vp)
    amount_at_ec50 = ec50 * v

    def derivatives(t: Array, state: _States) -> dict[str, Parameter]:
        ratio = state["central"] / amount_at_ec50
        if hill is None:
            factor = 1 + emax * ratio / (1 + jnp.abs(ratio))
        else:
            # The power has no finite derivative at 0, so 0 is kept out of it. A test of equality does that without
            # giving the solver a switch to follow.
            ratio = jnp.maximum(ratio, 0.0)
            ratio = jnp.where(ratio == 0, 0.0, jnp.where(ratio == 0, 1.0, ratio) ** hill)
            factor = 1 + emax * ratio / (1 + ratio)
        production, loss = (factor, 1.0) if acts_on == "production" else (1.0, factor)
        return _linear_flows(rates, state) | {"response": kout * (baseline * production - state["response"] * loss)}

    def measured(state: _States) -> Outputs:
        return state["response"] if output is None else output(state["central"] / v, state["response"])

    initial = dict.fromkeys(rates, 0.0) | {"response": baseline}
    ode = ODE(derivatives, initial=initial, output=measured, dosing=dosing, solver=solver)
    return ode.with_ranges(kout=kout, ec50=ec50, **ranged, **{"1 + emax": 1 + emax})


def target_mediated(
    cl: Parameter,
    v: Parameter,
    *,
    kon: Parameter,
    koff: Parameter,
    kint: Parameter,
    kdeg: Parameter,
    baseline: Parameter,
    ka: Parameter | None = None,
    q: Parameter | None = None,
    vp: Parameter | None = None,
    output: Callable[..., Outputs] | None = None,
    dosing: Mapping[Label, Dosing] | None = None,
    solver: "Solver | AbstractSolver | None" = None,
) -> ODE:
    """Target-mediated drug disposition: the full binding model of Mager and Jusko (2001).

    Its last two compartments, "target" and "complex", hold concentrations.

    Args:
        cl: The linear clearance of free drug.
        v: Central volume.
        kon: The second-order rate of binding, per concentration and time.
        koff: The rate at which the complex dissociates.
        kint: The rate at which the complex is eliminated.
        kdeg: The rate at which free target is degraded.
        baseline: The target's concentration without drug, at which it starts. It is made at the rate kdeg·baseline.
        ka: First-order absorption rate, which adds a depot as compartment 1.
        q: The clearance to and from a peripheral compartment, which follows the central one.
        vp: That compartment's volume.
        output: ``output(free, target, complex)`` returns what to predict instead, or a dict by endpoint.
        dosing: Dose modifiers, by the compartment's name or number.
        solver: A ``Solver``, or a diffrax solver.

    Returns:
        The structure for ``individual`` to return. It predicts the concentration of free drug.
    """
    rates, ranged = _disposition(cl, v, ka, q, vp)
    kon_per_amount = kon / v

    def derivatives(t: Array, state: _States) -> dict[str, Parameter]:
        flows = _linear_flows(rates, state)
        binding = kon_per_amount * state["central"] * state["target"] - koff * state["complex"]
        return flows | {
            "central": flows["central"] - binding * v,
            "target": kdeg * (baseline - state["target"]) - binding,
            "complex": binding - kint * state["complex"],
        }

    def measured(state: _States) -> Outputs:
        free = state["central"] / v
        return free if output is None else output(free, state["target"], state["complex"])

    initial = dict.fromkeys(rates, 0.0) | {"target": baseline, "complex": 0.0}
    ode = ODE(derivatives, initial=initial, output=measured, dosing=dosing, solver=solver)
    return ode.with_ranges(kon=kon, koff=koff, kint=kint, kdeg=kdeg, baseline=baseline, **ranged)
