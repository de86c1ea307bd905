"""Trace a model once, on stand-in values, to learn what it asks of a study."""

import functools
from collections.abc import Hashable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import as_float, float_dtype, shape_of
from jaxvpc.engine.compartments import compartment_names, stays_empty
from jaxvpc.engine.requirements import Requirements
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model, by_endpoint, chosen_output, endpoints_of
from jaxvpc.model.residual import Error
from jaxvpc.pk.structure import Structure
from jaxvpc.study.study import Design
from jaxvpc.study.table import canonical


def requirements_of(model: Model, design: Design) -> Requirements:
    """What the model asks of this design. It depends on the model's code and shapes, and not on its values."""
    leaves, structure = jax.tree.flatten(model)
    shapes = tuple(shape_of(leaf) if eqx.is_array(leaf) else leaf for leaf in leaves)
    return _traced_requirements(structure, shapes, design.columns, design.superposes, design.dosed, float_dtype())


@functools.lru_cache(maxsize=128)
def _traced_requirements(
    structure: PyTreeDef,
    shapes: tuple[Hashable, ...],
    columns: tuple[str, ...],
    superposes: bool,
    dosed: bool,
    _precision: np.dtype,
) -> Requirements:
    """The arguments are all that the answer depends on, so that the cache holds no model's values and no design."""
    model = jax.tree.unflatten(structure, shapes)
    try:
        return eqx.filter_eval_shape(lambda model: _probe(as_float(model), columns, superposes, dosed), model)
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


def _probe(model: Model, columns: tuple[str, ...], superposes: bool, dosed: bool) -> Requirements:
    """Take one subject from its effects to one observation's error, so that a mistake on the way shows here."""
    eta = {name: _unknown() for name in model.effects.names}
    by_individual, by_error = _WatchedRecord(columns), _WatchedRecord(columns)
    structure = model.structure(eta, by_individual)
    if not isinstance(structure, Structure):
        raise ModelError(
            f"individual returned {type(structure).__name__}. Return a structural model, "
            "such as OneCompartment(cl=..., v=...)."
        )
    system = structure.system()
    observed = system.observe(jax.tree.map(jnp.asarray, system.initial()), None, {}).observed
    prediction = structure.prediction(observed, _unknown())
    error = model.error_at(eta, by_error, structure.state(observed))
    endpoints = endpoints_of(prediction, error)
    chosen_output(prediction, endpoints, jnp.zeros((), int))  # Refuses an output that is not one number.
    dosing = structure.dosing.items()
    return Requirements(
        covariates=by_individual.columns_read(),
        compartments=structure.compartments,
        compartment_names=compartment_names(structure),
        needs_doses=not dosed and stays_empty(lambda: model.structure(eta, _WatchedRecord(columns))),
        modifiers=frozenset((name, number) for number, own in dosing for name in own.modifiers()),
        overlap=tuple((number, own.overlap) for number, own in dosing if own.overlap is not None),
        closed=structure.closed,
        additive=not superposes or structure.additive,
        tolerance=structure.tolerance,
        system_size=sum(jnp.size(leaf) for leaf in jax.tree.leaves(system)),
        occasions=tuple((level.column, level.labels) for level in model.effects.occasions),
        sample_covariates=by_error.columns_read(),
        endpoints=endpoints,
        endpoint_column=model.endpoint,
        levels=tuple(map(_levels, by_endpoint(error, endpoints))),
    )


def _levels(error: Error) -> tuple[int, ...] | None:
    return tuple(getattr(error, "levels", ())) if error.discrete else None


def _unknown() -> Float[Array, ""]:
    """A traced value, so that a Python branch on it fails at once, with advice."""
    return jnp.exp(jnp.zeros(()))


class _WatchedRecord(dict[str, Array]):
    """Stands in for a record's covariates, and keeps the names that are asked for."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self._columns = columns

    def __missing__(self, name: str) -> Array:
        return self.setdefault(name, _unknown())

    def __contains__(self, name: object) -> bool:
        """To find a column is to read it: the model must find it in the walk too."""
        if not isinstance(name, str) or name not in self._columns:
            return False
        self.setdefault(name, _unknown())
        return True

    def columns_read(self) -> tuple[str, ...]:
        """Without the occasions' keys, which are no columns."""
        return tuple(sorted(name for name in self if name == canonical(name)))
