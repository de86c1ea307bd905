"""PRED and IPRED: the walk of a plan with a model, and the effects as a user gives them."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar, cast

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
from jaxvpc.engine.walk import Scalars, walk
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model, by_endpoint, chosen_output
from jaxvpc.model.predicted import Predicted
from jaxvpc.model.residual import Error
from jaxvpc.pk.solver import Status
from jaxvpc.pk.structure import Reading, Structure
from jaxvpc.study.study import Study
from jaxvpc.study.table import canonical

T = TypeVar("T")
Aux = TypeVar("Aux")


class Estimates(abc.ABC):
    """Effects that come with their subjects' labels, and so are matched by ID."""

    @abc.abstractmethod
    def by_id(self) -> tuple[pd.Index, Mapping[str, Shaped[Either, " subject"]]]:
        """The subjects' labels, and each effect's values in that order. The values may be traced."""


EtaLike = Mapping[str, ArrayLike | pd.Series] | pd.DataFrame | Estimates
"""The ways in which a user may give each subject's effects."""
EtaColumns = Mapping[str, Float[Either, "subject #replicate"]]
"""Each effect, with a column for each replicate, or one that serves all."""
ModelValues: TypeAlias = Model | None
"""The numbers of a model with None for all else, where each replicate has its own. None where they share a model."""
Packed = tuple[Float[Array, "slot #replicate"], tuple[Error, ...] | None]
"""Predictions in the plan's padded order, with the error of each endpoint if that varies from record to record."""
_AtSamples = tuple[Array, tuple[Error, ...] | None, Array | None]
"""As ``Packed``, and the solver's status."""


def predict(model: Model, study: Study, eta: EtaLike | None = None) -> Float[Array, " observation"]:
    """Predict each observation: PRED with every effect at zero, or IPRED given ``eta``. It is pure.

    Args:
        model: The population model.
        study: The design: its doses, sampling times and covariates.
        eta: Maps each effect's name to one value per subject, in the order of ``study.subjects``. A DataFrame,
            a Series or the result of ``estimate_effects`` is matched by ID instead.

    Returns:
        A value for each row of ``study.observations``. A parameter outside its range, or a solve that fails, gives
        NaN: ``predict_status`` says which.
    """
    return call_for_platform(_value, *_aligned(model, study, eta))


def predict_status(model: Model, study: Study, eta: EtaLike | None = None) -> Int[Array, " observation"]:
    """Tell why each value of ``predict`` is or is not finite. It is pure.

    Args:
        model: The population model.
        study: The design.
        eta: Each subject's effects, as for ``predict``.

    Returns:
        The number of a ``Status`` for each row of ``study.observations``.
    """
    model, study, columns = _aligned(model, study, eta)
    return _status(model, plan_for(model, study, 1), columns)


def evaluate(model: Model, study: Study, eta: EtaLike | None) -> Predicted:
    """As ``predict``, with the distribution of each observation."""
    model, study, columns = _aligned(model, study, eta)
    return _evaluate(model, plan_for(model, study, 1), columns)


def _aligned(model: Model, study: Study, eta: EtaLike | None) -> tuple[Model, Study, EtaColumns]:
    """A user's arguments, checked, with the effects as one replicate."""
    model = for_study(model, study)
    if eta is None:
        eta = {name: np.zeros(len(study.subjects)) for name in model.effects.names}
    return model, study, {name: x[:, None] for name, x in align_effects(eta, model, study).items()}


def _value(model: Model, study: Study, eta: EtaColumns) -> Float[Array, " observation"]:
    return _evaluate(model, plan_for(model, study, 1), eta).value


@eqx.filter_jit
def _evaluate(model: Model, plan: Plan, eta: EtaColumns) -> Predicted:
    return unpack(model, plan, predict_packed(model, plan, eta)).map(lambda x: x[:, 0])


@eqx.filter_jit
def _status(model: Model, plan: Plan, eta: EtaColumns) -> Int[Array, " observation"]:
    value, _, status = lookup(_read_samples(model, plan, eta, None), plan.position[:, None])
    status = jnp.zeros_like(value) if status is None else status
    # A NaN that no solver accounts for comes from a parameter.
    return jnp.where((status == 0) & ~jnp.isfinite(value), int(Status.OUT_OF_RANGE), status.astype(int))[:, 0]


@full_precision
def _read_samples(model: Model, plan: Plan, eta: EtaColumns, models: ModelValues) -> _AtSamples:
    """Walk the plan with this model. Each leaf of the result is shaped (slot, replicate)."""
    model, endpoints = as_float(model), plan.features.endpoints

    def own(numbers: ModelValues) -> Model:
        return model if numbers is None else eqx.combine(numbers, model)

    def build(varying: tuple[Scalars, ModelValues], covariates: Scalars) -> Structure:
        eta, numbers = varying
        return own(numbers).structure(eta, covariates)

    def read(varying: tuple[Scalars, ModelValues], covariates: Scalars, reading: Reading, sample: Sample) -> _AtSamples:
        eta, numbers = varying
        structure, errors = build(varying, covariates), None
        if model.error_varies or numbers is not None:
            reading = materialise(reading)
            at_sample = covariates | {name: jnp.asarray(x) for name, x in sample.covariates.items()}
            errors = by_endpoint(own(numbers).error_at(eta, at_sample, structure.state(reading.observed)), endpoints)
        prediction = structure.prediction(reading.observed, jnp.asarray(sample.time))
        endpoint = None if sample.endpoint is None else jnp.asarray(sample.endpoint)
        return chosen_output(prediction, endpoints, endpoint), errors, reading.status

    # To the walk, a replicate's own parameters are more effects, which all its subjects happen to share.
    varying = as_float(dict(eta)), jax.tree.map(lambda x: jnp.broadcast_to(x, (plan.subjects, *x.shape)), models)
    replicates = next((values.shape[1] for values in jax.tree.leaves(varying)), 1)
    return walk(build, read, as_float(plan), cast(tuple[Scalars, ModelValues], varying), replicates)


def predict_packed(model: Model, plan: Plan, eta: EtaColumns, models: ModelValues = None) -> Packed:
    """Predict for several sets of effects at once. ``models`` gives each its own parameters, on a leading axis."""
    return _read_samples(model, plan, eta, models)[:2]


@full_precision
def unpack(model: Model, plan: Plan, packed: Packed) -> Predicted:
    """Drop the padding and restore the study's order. The records are shaped (observation, replicate)."""
    value, varying = lookup(packed, plan.position[:, None])
    fixed = by_endpoint(as_float(model).error_at({}, {}, None), plan.features.endpoints) if varying is None else None
    return Predicted(value, None if plan.endpoint is None else jnp.asarray(plan.endpoint)[:, None], fixed, varying)


def predict_columns(model: Model, plan: Plan, eta: Float[Array, "effect subject replicate"]) -> Predicted:
    """Predict and unpack, for effects that are stacked in the model's order."""
    return unpack(model, plan, predict_packed(model, plan, dict(zip(model.effects.names, eta, strict=True))))


def slopes_along(
    function: Callable[[Array], tuple[T, Aux]],
    eta: Float[Array, "effect subject replicate"],
    directions: Float[Array, "effect direction"],
) -> tuple[T, T, Aux]:
    """Differentiate values that each depend on one subject's effects, for all subjects in one pass a direction.

    Args:
        function: From ``eta`` to the values, and to others that are not differentiated.

    Returns:
        The values, their derivatives with a leading axis of directions, and the others.
    """

    def along(direction: Float[Array, " effect"]) -> tuple[T, T, Aux]:
        tangent = jnp.broadcast_to(direction[:, None, None], eta.shape)
        values, slopes, others = jax.jvp(function, (eta,), (tangent,), has_aux=True)
        return values, slopes, others

    return jax.vmap(along, in_axes=1, out_axes=(None, 0, None))(directions)


def align_effects(eta: EtaLike, model: Model, study: Study) -> dict[str, Float[Either, " subject"]]:
    """One array for each of the model's effects, in the order of the study's subjects."""
    subjects, aligned = study.subjects, {}
    for name, given in _by_name(eta, model.effects.names, subjects).items():
        ordered = _by_subject(name, given, subjects) if isinstance(given, pd.Series) else given
        values = np.asarray(ordered, float) if is_concrete(ordered) else jnp.asarray(ordered, float)
        if values.shape != (len(subjects),):
            raise ModelError(f"eta[{name!r}] has shape {values.shape}, and the study has {len(subjects)} subjects.")
        if isinstance(values, np.ndarray) and not np.isfinite(values).all():
            raise ModelError(f"eta[{name!r}] is not finite for ID {listing(subjects[~np.isfinite(values)])}.")
        aligned[name] = values
    return aligned


def _by_name(eta: EtaLike, names: Sequence[str], subjects: pd.Index) -> dict[str, ArrayLike | pd.Series]:
    """Each of these effects. A table or a set of estimates may hold more, and a mapping may not."""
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
    return {name: eta[name] for name in names}


def _by_subject(name: str, values: pd.Series, subjects: pd.Index) -> pd.Series:
    """Values that are indexed by ID, in the order of ``subjects``. IDs as text match IDs as numbers."""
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
