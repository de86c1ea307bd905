"""Find out what a model asks of a study, and pack the study to suit."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxvpc._numerics.arrays import as_float, float_dtype, shape_of
from jaxvpc._numerics.backend import Backend, current_backend
from jaxvpc._numerics.cache import Cache
from jaxvpc.engine.compartments import compartment_names, stays_empty
from jaxvpc.engine.packing import pack
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.requirements import Requirements
from jaxvpc.engine.schedule import Schedule, make_schedule
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model, by_endpoint, chosen_output, endpoints_of
from jaxvpc.pk.structure import Structure
from jaxvpc.study.study import Study
from jaxvpc.study.table import canonical

_LEAST_VECTOR, _MOST_VECTOR = 256, 2048
"""Lanes × replicates in a block of a closed form: enough to pay for each operation's dispatch, and no more."""

_SCHEDULES: Cache[Requirements, Schedule] = Cache(16)
"""For each design."""
_PLANS: Cache[tuple[int, np.dtype], Plan] = Cache(16)
"""For each schedule, by the lanes in a block and the precision."""


def _unknown() -> jax.Array:
    """A traced value, so that a Python branch on it fails at once, with advice."""
    return jnp.exp(jnp.zeros(()))


class _Reads(dict[str, jax.Array]):
    """Stands in for a record, and keeps the names that are asked for."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns = columns

    def __missing__(self, name: str) -> jax.Array:
        return self.setdefault(name, _unknown())

    def __contains__(self, name: object) -> bool:
        return name in self.columns and self[name] is not None  # type: ignore[index]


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


def endpoint_column(model: Model, study: Any) -> str | None:
    """The column that tells the endpoints apart, if the study has several."""
    if model.endpoint is None:
        return study.design.endpoint
    return (
        model.endpoint if study.design.observations.column(model.endpoint, "for the endpoints").nunique() > 1 else None
    )


def schedule_for(model: Model, study: Study) -> Schedule:
    """The steps that take this model through this study. Raises if the two do not suit each other."""
    model = for_study(model, study)
    design = study.design
    leaves, structure = jax.tree.flatten(model)
    shapes = tuple(shape_of(leaf) if eqx.is_array(leaf) else leaf for leaf in leaves)
    requirements = _requirements(structure, shapes, design.columns, design.superposes, design.dosed, float_dtype())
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


@functools.lru_cache(maxsize=128)
def _requirements(
    tree: Any, shapes: tuple[Any, ...], columns: tuple[str, ...], superposed: bool, dosed: bool, _precision: Any
) -> Requirements:
    found = []

    def probe(model: Model) -> None:
        reads = _Reads(columns)
        eta = {name: _unknown() for name in model.effects.names}
        model = as_float(model)
        structure = model.structure(eta, reads)
        if not isinstance(structure, Structure):
            raise ModelError(
                f"individual returned {type(structure).__name__}. Return a structural model, "
                "such as OneCompartment(cl=..., v=...)."
            )
        system = structure.system()
        observed = system.observe(jax.tree.map(jnp.asarray, system.initial()), None, {}).observed
        prediction = structure.prediction(observed, _unknown())
        at_samples = _Reads(columns)
        error = model.error_at(eta, at_samples, structure.state(observed))
        endpoints = endpoints_of(prediction, error)
        chosen_output(prediction, endpoints, jnp.zeros((), int))
        dosing = structure.dosing.items()
        found.append(
            Requirements(
                covariates=tuple(sorted(name for name in reads if name == canonical(name))),
                compartments=structure.compartments,
                compartment_names=compartment_names(structure),
                needs_doses=not dosed and stays_empty(lambda: model.structure(eta, _Reads(columns))),
                modifiers=frozenset((name, number) for number, d in dosing for name in d.modifiers()),
                overlap=tuple((number, d.overlap) for number, d in dosing if d.overlap is not None),
                closed=structure.closed,
                additive=not superposed or structure.additive,
                tolerance=structure.tolerance,
                system_size=sum(jnp.size(leaf) for leaf in jax.tree.leaves(system)),
                occasions=tuple((level.column, level.labels) for level in model.effects.occasions),
                sample_covariates=tuple(sorted(name for name in at_samples if name == canonical(name))),
                endpoints=endpoints,
                endpoint_column=model.endpoint,
                replaced=(),
                levels=tuple(
                    tuple(getattr(one, "levels", ())) if one.discrete else None for one in by_endpoint(error, endpoints)
                ),
            )
        )

    model = jax.tree.unflatten(tree, shapes)
    try:
        eqx.filter_eval_shape(probe, model)
    except KeyError as error:
        theta = listing(model.theta, 40) if isinstance(model.theta, dict) else "no names"
        raise ModelError(
            f"The model asks for {error}. theta has {theta}; eta has {listing(model.effects.names, 40)}."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise ModelError(
            "The model uses a parameter, state or covariate where Python needs a plain value. Write "
            "jnp.where(condition, a, b) for if, and jnp.exp for math.exp or np.exp."
        ) from error
    return found[0]
