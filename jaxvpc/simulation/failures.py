"""Turn NaN from traced code into a cause that the user can act on."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxvpc._numerics.arrays import as_float
from jaxvpc.engine.planning import for_study, schedule_for
from jaxvpc.engine.prediction import predict_status
from jaxvpc.errors import SimulationError, listing
from jaxvpc.model.model import Model
from jaxvpc.pk.solver import Status
from jaxvpc.pk.structure import in_range
from jaxvpc.study.study import Study

_REMEDIES = {
    Status.TOO_MANY_STEPS: (
        "the solver ran out of steps between two events. Check that no state grows without bound, and that no two "
        "switches keep flipping back and forth. Then raise Solver(max_steps=) or loosen its tolerances."
    ),
    Status.STALLED: (
        "the solver's steps shrank to nothing: a state grows without bound, or a derivative is not finite. "
        "Check for a division by zero, or a power or logarithm of a negative number."
    ),
    Status.NO_STEADY_STATE: (
        "there is no steady state, or none that this precision can find. The input may exceed the capacity to "
        "eliminate it, or a state may only accumulate. Equations that read the time must also hold, and settle, "
        "over the history before the record. Lower the dose, bound the effects, or use ADDL."
    ),
    Status.NOT_ADDITIVE: (
        "SS 2 would count the model's own production twice. Write the doses out with ADDL, or use Linear(inflow=)."
    ),
}


def require_finite(model: Model, study: Study, values: ArrayLike, eta: Mapping[str, ArrayLike], name: str) -> None:
    """Raise for the subjects whose predictions, called ``name``, are not finite. Effects that ``eta`` lacks are 0."""
    failed = np.unique(study.design.subject[~np.isfinite(np.asarray(values))])
    if failed.size:
        model = for_study(model, study)
        zeros = np.zeros(len(study.subjects))
        own = {effect: np.asarray(eta.get(effect, zeros))[failed[0]] for effect in model.effects.names}
        cause = explain(model, study, failed[0], own)
        raise SimulationError(f"{name} is not finite for ID {listing(study.subjects[failed])}. {cause}")


def explain(model: Model, study: Study, subject: int, eta: Mapping[str, ArrayLike]) -> str:
    """Why this subject, with these effects, has no finite value: the first cause that fits, from surest to least."""
    schedule = schedule_for(model, study)
    records, label = schedule.records, study.subjects[subject]
    for name, value in eta.items():
        if not np.isfinite(np.asarray(value)):
            return f"For ID {label}, eta[{name!r}] is {value}. Check that Ω is positive semi-definite."
    for regime in np.flatnonzero(schedule.regime_subject == subject):
        covariates = {name: jnp.asarray(values[regime]) for name, values in schedule.regime_covariates.items()}
        structure = as_float(model).structure(as_float({name: jnp.asarray(x) for name, x in eta.items()}), covariates)
        rows = schedule.regime == regime
        values = structure.parameters()
        for number, dosing in structure.dosing.items():
            if (records.compartment[rows] == number).any():
                values |= dosing.modifiers()
        for name, value in values.items():
            if not in_range(name, value):
                return (
                    f"At {study.design.table.place(int(rows.argmax()))}, {name} is {float(value):g}, which is out "
                    "of range. Check the covariates there, and let effects enter through exp()."
                )
        if records.steady[rows].any() and values.get("cl") == 0:
            return f"For ID {label}, cl is 0, so there is no steady state."
    if schedule.requirements.tolerance:
        everyone = {name: np.full(len(study.subjects), value) for name, value in eta.items()}
        statuses = np.asarray(predict_status(model, study, everyone))[study.design.subject == subject]
        if (known := statuses[np.isin(statuses, list(_REMEDIES))]).size:
            return f"For ID {label}, {_REMEDIES[known[0]]}"
    elif not schedule.requirements.closed and records.steady[records.subject == subject].any():
        return (
            f"ID {label} may have no steady state: every compartment that fills needs a way out. If the model sets a "
            "lag or a duration, it may span more intervals than Dosing(overlap=) allows."
        )
    if schedule.floating and records.steady[records.subject == subject].any():
        return (
            f"For ID {label}, lag plus duration may span more dosing intervals than its steady state allows for. "
            "Raise Dosing(overlap=)."
        )
    return (
        f"For ID {label}, check the parameters, the output function, and that the residual error takes its predictions."
    )
