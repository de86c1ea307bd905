"""PRED and IPRED."""

import abc
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Float

from jaxvpc.arrays import as_float, is_concrete, lookup
from jaxvpc.data.plan import Plan
from jaxvpc.data.study import Study
from jaxvpc.data.table import canonical
from jaxvpc.errors import ModelError, listing
from jaxvpc.model.model import Model
from jaxvpc.model.planning import plan_for
from jaxvpc.pk.walk import walk


class Estimates(abc.ABC):
    """Effects that come with their subjects' labels."""

    @abc.abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """ID and each effect, one row for each subject."""


EtaLike = Mapping[str, ArrayLike | pd.Series] | pd.DataFrame | Estimates


def predict(model: Model, study: Study, eta: EtaLike | None = None) -> Float[Array, " observation"]:
    """The prediction at each observation: PRED with every effect at zero, or IPRED given ``eta``.

    ``eta`` maps each effect's name to one value per subject, in the order of ``study.subjects``.
    A DataFrame, a Series or the result of ``estimate_effects`` is matched by ID instead.
    A parameter outside its range gives NaN.
    """
    plan = plan_for(model, study, 1)
    if eta is None:
        eta = {name: np.zeros(plan.subjects) for name in model.effects.names}
    return _predict(model, plan, align_effects(eta, model, study))


@eqx.filter_jit
def _predict(model: Model, plan: Plan, eta: dict[str, Any]) -> Float[Array, " observation"]:
    return lookup(predict_packed(model, plan, {n: x[:, None] for n, x in eta.items()}), plan.position[:, None])[:, 0]


def predict_packed(
    model: Model, plan: Plan, eta: dict[str, Float[Array, "subject replicate"]]
) -> Float[Array, "slot replicate"]:
    """Predictions for several sets of effects at once, in the plan's padded order."""
    replicates = next((values.shape[1] for values in eta.values()), 1)
    return walk(as_float(model).structure, as_float(plan), as_float(eta), replicates)


def predict_columns(
    model: Model, plan: Plan, eta: Float[Array, "effect subject replicate"]
) -> Float[Array, "observation replicate"]:
    """Predictions for effects that are stacked in the model's order."""
    return lookup(predict_packed(model, plan, dict(zip(model.effects.names, eta, strict=True))), plan.position[:, None])


def predict_slopes(
    model: Model,
    plan: Plan,
    eta: Float[Array, "effect subject replicate"],
    directions: Float[Array, "effect direction"],
) -> tuple[Float[Array, "observation replicate"], Float[Array, "direction observation replicate"]]:
    """The predictions, and their derivatives along each direction in their own subject's effects."""

    def along(direction: Float[Array, " effect"]) -> tuple[Array, Array]:
        tangent = jnp.broadcast_to(direction[:, None, None], eta.shape)
        return jax.jvp(lambda eta: predict_columns(model, plan, eta), (eta,), (tangent,))

    return jax.vmap(along, in_axes=1, out_axes=(None, 0))(directions)


def align_effects(eta: Any, model: Model, study: Study) -> dict[str, Any]:
    """One array for each of the model's effects, in the order of the study's subjects."""
    names, subjects = model.effects.names, study.subjects
    if isinstance(eta, Estimates):
        eta = eta.to_frame()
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
