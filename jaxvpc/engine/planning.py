"""From a model and a study to the plan that the walk reads: probe the model, schedule the design, and pack it."""

import dataclasses

import equinox as eqx
import jax
import numpy as np

from jaxvpc._numerics.arrays import float_dtype
from jaxvpc._numerics.backend import Backend, current_backend
from jaxvpc._numerics.cache import Cache
from jaxvpc.engine.packing import pack
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.probing import requirements_of
from jaxvpc.engine.requirements import Requirements
from jaxvpc.engine.schedule import Schedule, make_schedule
from jaxvpc.model.model import Model
from jaxvpc.study.study import Study

_LEAST_VECTOR, _MOST_VECTOR = 256, 2048
"""Lanes × replicates in a block of a closed form: enough to pay for each operation's dispatch, and no more."""

_SCHEDULES: Cache[Requirements, Schedule] = Cache(16)
"""For each design."""
_PLANS: Cache[tuple[int, np.dtype], Plan] = Cache(16)
"""For each schedule, by the lanes in a block and the precision."""


def for_study(model: Model, study: Study) -> Model:
    """The model with an effect for each of the study's occasions."""
    if not isinstance(model, Model) or not isinstance(study, Study):
        raise TypeError(
            "The first two arguments are a Model and a Study from read_study, "
            f"not {type(model).__name__} and {type(study).__name__}."
        )
    if not model.effects.occasions:
        return model
    return eqx.tree_at(lambda model: model.effects, model, model.effects.for_design(study.design))


def endpoint_column(model: Model, study: Study) -> str | None:
    """The column that tells the endpoints apart, if the study has several."""
    if model.endpoint is None:
        return study.design.endpoint
    labels = study.design.observations.column(model.endpoint, "for the endpoints")
    return model.endpoint if labels.nunique() > 1 else None


def schedule_for(model: Model, study: Study) -> Schedule:
    """The steps that take this model through this study. Raises if the two do not suit each other."""
    model, design = for_study(model, study), study.design
    requirements = requirements_of(model, design)
    if study.values:
        replaced = tuple((name, x.shape == design.records.time.shape) for name, x in sorted(study.values.items()))
        requirements = dataclasses.replace(requirements, replaced=replaced)
    return _SCHEDULES.get(requirements, lambda: make_schedule(design, requirements), owner=design)


def plan_for(model: Model, study: Study, replicates: int) -> Plan:
    """The schedule, packed for walking this many replicates at once on the current backend."""
    schedule = schedule_for(model, study)
    vector = _vector_length(schedule, current_backend())
    # There are no more lanes than observations, so that many make one block.
    lanes = len(study.design.subject) if vector is None else max(vector // replicates, 1)

    def packed() -> Plan:
        with jax.ensure_compile_time_eval():  # The cache must not keep a tracer.
            return jax.device_put(pack(schedule, lanes))

    return _PLANS.get((lanes, float_dtype()), packed, owner=schedule).with_values(study.values_by_row())


def _vector_length(schedule: Schedule, backend: Backend) -> int | None:
    """How many lanes × replicates are walked together, or None for all."""
    if schedule.requirements.stepped:
        return backend.stepped_lanes
    if backend.block_values is None:
        return None
    return min(max(backend.block_values // schedule.longest, _LEAST_VECTOR), _MOST_VECTOR)
