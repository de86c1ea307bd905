"""Find out what a model asks of a study, and pack the study to suit."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxvpc.arrays import as_float, float_dtype, on_cpu
from jaxvpc.data.packing import pack
from jaxvpc.data.plan import Plan
from jaxvpc.data.schedule import Needs, Schedule, make_schedule
from jaxvpc.data.study import Study
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model
from jaxvpc.pk.structure import Structure

_BLOCK_VALUES = 2**15
"""Events × lanes × replicates in one block on a CPU: tables of that size stay in the cache."""
_LEAST_VECTOR, _MOST_VECTOR = 256, 2048


class _Reads(dict[str, jax.Array]):
    """Stands in for a record, and keeps the names that are asked for."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns = columns

    def __missing__(self, name: str) -> jax.Array:
        # A traced value, so that a Python branch on it fails here, with advice.
        return self.setdefault(name, jax.lax.optimization_barrier(jnp.ones(())))

    def __contains__(self, name: object) -> bool:
        return name in self.columns and self[name] is not None  # type: ignore[index]


def schedule_for(model: Model, study: Study) -> Schedule:
    """The steps that take this model through this study. Raises if the two do not suit each other."""
    if not isinstance(model, Model) or not isinstance(study, Study):
        raise TypeError(
            "The first two arguments are a Model and a Study from read_study, "
            f"not {type(model).__name__} and {type(study).__name__}."
        )
    design = study.design
    leaves, structure = jax.tree.flatten(model)
    shapes = tuple(_shape(leaf) if eqx.is_array(leaf) else leaf for leaf in leaves)
    needs = _needs(structure, shapes, design.columns, float_dtype())
    if needs not in design.prepared:
        design.prepared[needs] = make_schedule(design, needs)
    return design.prepared[needs]


def plan_for(model: Model, study: Study, replicates: int) -> Plan:
    """The schedule, packed for walking this many replicates at once."""
    schedule, design = schedule_for(model, study), study.design
    vector = min(max(_BLOCK_VALUES // schedule.longest, _LEAST_VECTOR), _MOST_VECTOR)
    width = max(vector // replicates, 1) if on_cpu() else len(design.subject)
    key = schedule, width, float_dtype()
    if key not in design.prepared:
        with jax.ensure_compile_time_eval():
            design.prepared[key] = jax.device_put(pack(schedule, design.records, width))
    return design.prepared[key]


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))


@functools.lru_cache(maxsize=128)
def _needs(tree: Any, shapes: tuple[Any, ...], columns: tuple[str, ...], _precision: Any) -> Needs:
    found = []

    def probe(model: Model) -> None:
        reads = _Reads(columns)
        eta = {name: jax.lax.optimization_barrier(jnp.zeros(())) for name in model.effects.names}
        structure = as_float(model).structure(eta, reads)
        if not isinstance(structure, Structure):
            raise ModelError(
                f"individual returned {type(structure).__name__}. Return a structural model, "
                "such as OneCompartment(cl=..., v=...)."
            )
        structure.parameters()
        structure.prediction(jnp.ones(()))
        dosing = structure.dosing.items()
        found.append(
            Needs(
                covariates=tuple(sorted(reads)),
                compartments=structure.compartments,
                modifiers=frozenset((name, number) for number, d in dosing for name in d.modifiers()),
                overlap=tuple((number, d.overlap) for number, d in dosing if d.overlap is not None),
            )
        )

    model = jax.tree.unflatten(tree, shapes)
    try:
        eqx.filter_eval_shape(probe, model)
    except KeyError as error:
        theta = listing(model.theta, 40) if isinstance(model.theta, dict) else "no names"
        raise ModelError(
            f"individual asks for {error}. theta has {theta}; eta has {listing(model.effects.names, 40)}."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise ModelError(
            "individual uses a parameter or covariate where Python needs a plain value. Write "
            "jnp.where(condition, a, b) for if, and jnp.exp for math.exp or np.exp."
        ) from error
    return found[0]
