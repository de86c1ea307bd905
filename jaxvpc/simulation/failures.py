"""Turn NaN from traced code into a cause that the user can act on."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxvpc.arrays import as_float
from jaxvpc.data.study import Study
from jaxvpc.model.model import Model
from jaxvpc.model.planning import schedule_for
from jaxvpc.pk.structure import in_range


def explain(model: Model, study: Study, subject: int, eta: dict[str, Any]) -> str:
    """Why this subject, with these effects, has no finite value."""
    schedule, records = schedule_for(model, study), study.design.records
    label = study.subjects[subject]
    for name, value in eta.items():
        if not np.isfinite(value):
            return f"For ID {label}, eta[{name!r}] is {value}. Check that Ω is positive semi-definite."
    for regime in np.flatnonzero(schedule.regime_subject == subject):
        covariates = {name: jnp.asarray(values[regime]) for name, values in schedule.regime_covariates.items()}
        structure = as_float(model).structure(as_float(eta), covariates)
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
    if schedule.floating and records.steady[records.subject == subject].any():
        return (
            f"For ID {label}, lag plus duration may span more dosing intervals than its steady state allows for. "
            "Raise Dosing(overlap=)."
        )
    return f"The parameters of ID {label} are in range, so check the output function and the residual error."
