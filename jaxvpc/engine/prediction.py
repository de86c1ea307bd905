"""PRED and IPRED."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxvpc._numerics.arrays import as_float, full_precision, is_concrete, lookup, materialise
from jaxvpc._numerics.either import Either
from jaxvpc._numerics.retracing import call_for_platform
from jaxvpc.engine.plan import Plan, Sample
from jaxvpc.engine.planning import for_study, plan_for
from jaxvpc.engine.walk import walk
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model, by_endpoint, chosen_output
from jaxvpc.model.predicted import Predicted
from jaxvpc.model.residual import Error
from jaxvpc.pk.solver import Status
from jaxvpc.pk.structure import Reading
from jaxvpc.study.study import Study
from jaxvpc.study.table import canonical


class Estimates(abc.ABC):
    """Effects that come with their subjects' labels, and so are matched by ID."""

    @abc.abstractmethod
    def by_id(self) -> tuple[pd.Index, Mapping[str, Shaped[Either, " subject"]]]:
        """The subjects' labels, and each effect's values in that order. The values may be traced."""


EtaLike = Mapping[str, ArrayLike | pd.Series] | pd.DataFrame | Estimates
Packed = tuple[Float[Array, "slot replicate"], tuple[Error, ...] | None]
"""Predictions in the plan's padded order, with their errors if those vary."""


def predict(model: Model, study: Study, eta: EtaLike | None = None) -> Float[Array, " observation"]:
    """The prediction at each observation: PRED with every effect at zero, or IPRED given ``eta``.

    ``eta`` maps each effect's name to one value per subject, in the order of ``study.subjects``.
    A DataFrame, a Series or the result of ``estimate_effects`` is matched by ID instead.
    A parameter outside its range, or a solve that fails, gives NaN: ``predict_status`` says which.
    """
    return call_for_platform(_value, *_aligned(model, study, eta))


def _value(model: Model, study: Study, eta: dict[str, Float[Either, "subject 1"]]) -> Float[Array, " observation"]:
    return _evaluate(model, plan_for(model, study, 1), eta).value


def predict_status(model: Model, study: Study, eta: EtaLike | None = None) -> Int[Array, " observation"]:
    """The ``Status`` of each value of ``predict``. It is pure, as that is."""
    return _status(*_prepared(model, study, eta))


def evaluate(model: Model, study: Study, eta: EtaLike | None) -> Predicted:
    return _evaluate(*_prepared(model, study, eta))


def _prepared(model: Model, study: Study, eta: EtaLike | None) -> tuple[Model, Plan, dict[str, Any]]:
    model, study, eta = _aligned(model, study, eta)
    return model, plan_for(model, study, 1), eta


def _aligned(model: Model, study: Study, eta: EtaLike | None) -> tuple[Model, Study, dict[str, Any]]:
    model = for_study(model, study)
    if eta is None:
        eta = {name: np.zeros(len(study.subjects)) for name in model.effects.names}
    return model, study, {name: x[:, None] for name, x in align_effects(eta, model, study).items()}


@eqx.filter_jit
def _evaluate(model: Model, plan: Plan, eta: dict[str, Any]) -> Predicted:
    return unpack(model, plan, predict_packed(model, plan, eta)).map(lambda x: x[:, 0])


@eqx.filter_jit
def _status(model: Model, plan: Plan, eta: dict[str, Any]) -> Int[Array, " observation"]:
    value, _, status = lookup(_read_samples(model, plan, eta), plan.position[:, None])
    status = jnp.zeros_like(value) if status is None else status
    return jnp.where((status == 0) & ~jnp.isfinite(value), int(Status.OUT_OF_RANGE), status.astype(int))[:, 0]


@full_precision
def _read_samples(
    model: Model, plan: Plan, eta: dict[str, Float[Array, "subject replicate"]], models: Any = None
) -> Any:
    model, endpoints = as_float(model), plan.features.endpoints

    def own(numbers: Any) -> Model:
        return model if numbers is None else eqx.combine(numbers, model)

    def read(effects: Any, covariates: dict[str, Any], reading: Reading, sample: Sample) -> Any:
        (eta, numbers), errors = effects, None
        structure = own(numbers).structure(eta, covariates)
        if model.error_varies or numbers is not None:
            reading = materialise(reading)
            at_sample: Any = sample.covariates
            error = own(numbers).error_at(eta, {**covariates, **at_sample}, structure.state(reading.observed))
            errors = by_endpoint(error, endpoints)
        prediction = structure.prediction(reading.observed, jnp.asarray(sample.time))
        return chosen_output(prediction, endpoints, sample.endpoint), errors, reading.status

    effects = as_float(eta), jax.tree.map(lambda x: jnp.broadcast_to(x, (plan.subjects, *x.shape)), models)
    replicates = next((values.shape[1] for values in jax.tree.leaves(effects)), 1)
    return walk(lambda x, covariates: own(x[1]).structure(x[0], covariates), read, as_float(plan), effects, replicates)


def predict_packed(
    model: Model, plan: Plan, eta: dict[str, Float[Array, "subject replicate"]], models: Any = None
) -> Packed:
    """For several sets of effects at once. ``models`` gives each its own parameters, on a leading axis."""
    return _read_samples(model, plan, eta, models)[:2]


def unpack(model: Model, plan: Plan, packed: Packed) -> Predicted:
    """Shaped (observation, replicate)."""
    value, varying = lookup(packed, plan.position[:, None])
    fixed = by_endpoint(as_float(model).error_at({}, {}, None), plan.features.endpoints) if varying is None else None
    return Predicted(value, None if plan.endpoint is None else jnp.asarray(plan.endpoint)[:, None], fixed, varying)


def predict_columns(model: Model, plan: Plan, eta: Float[Array, "effect subject replicate"]) -> Predicted:
    """For effects that are stacked in the model's order."""
    return unpack(model, plan, predict_packed(model, plan, dict(zip(model.effects.names, eta, strict=True))))


def slopes_along(
    function: Callable[[Array], Any],
    eta: Float[Array, "effect subject replicate"],
    directions: Float[Array, "effect direction"],
) -> tuple[Any, Any, Any]:
    """For a function that returns values and others: the values, their derivatives along each direction in their own
    subject's effects, and the others.
    """

    def along(direction: Float[Array, " effect"]) -> Any:
        return jax.jvp(function, (eta,), (jnp.broadcast_to(direction[:, None, None], eta.shape),), has_aux=True)

    return jax.vmap(along, in_axes=1, out_axes=(None, 0, None))(directions)


def align_effects(eta: Any, model: Model, study: Study) -> dict[str, Any]:
    """One array for each of the model's effects, in the order of the study's subjects."""
    names, subjects = model.effects.names, study.subjects
    if isinstance(eta, Estimates):
        labels, effects = eta.by_id()
        rows = pd.Series(np.arange(len(labels)), labels)
        eta = {name: effects[name][_by_subject(name, rows, subjects).to_numpy()] for name in names if name in effects}
    if isinstance(eta, pd.DataFrame):
        keys = [name for name in eta.columns if canonical(name) == "ID"]
        eta = eta.set_index(keys[0]) if keys else eta
    elif not isinstance(eta, Mapping):
        raise ModelError(f"eta maps each effect ({listing(names)}) to one value per subject.")
    elif unknown := set(eta) - set(names):
        raise ModelError(f"eta has {listing(sorted(unknown))}, and the model's effects are {listing(names)}.")
    if absent := [name for name in names if name not in eta]:
        raise ModelError(f"eta lacks {listing(absent)}. It has {listing(eta)}.")

    aligned = {}
    for name in names:
        values = _by_subject(name, eta[name], subjects) if isinstance(eta[name], pd.Series) else eta[name]
        values = np.asarray(values, float) if is_concrete(values) else jnp.asarray(values, float)
        if values.shape != (len(subjects),):
            raise ModelError(f"eta[{name!r}] has shape {values.shape}, and the study has {len(subjects)} subjects.")
        if isinstance(values, np.ndarray) and not np.isfinite(values).all():
            raise ModelError(f"eta[{name!r}] is not finite for ID {listing(subjects[~np.isfinite(values)])}.")
        aligned[name] = values
    return aligned


def _by_subject(name: str, values: pd.Series, subjects: pd.Index) -> pd.Series:
    labels = values.index
    if isinstance(labels, pd.RangeIndex) and labels.name is None and labels.start == 0:
        raise ModelError(f"eta[{name!r}] does not say which subject is which. Add an ID column, or index it by ID.")
    if labels.has_duplicates:
        raise ModelError(f"eta[{name!r}] has ID {listing(labels[labels.duplicated()].unique())} more than once.")
    if pd.api.types.is_numeric_dtype(labels) != pd.api.types.is_numeric_dtype(subjects):
        labels, subjects = labels.astype(str), subjects.astype(str)
    if len(absent := subjects.difference(labels, sort=False)):
        raise ModelError(f"eta[{name!r}] has no value for ID {listing(absent)}.")
    return values.set_axis(labels).loc[subjects]
