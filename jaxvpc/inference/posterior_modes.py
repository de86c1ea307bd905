"""Each subject's posterior mode of the effects, as a pure and differentiable function."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import pandas as pd
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.either import Either
from jaxvpc._numerics.matrices import cholesky, product, solve_lower
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.planning import for_study, plan_for
from jaxvpc.engine.prediction import Estimates
from jaxvpc.inference.implicit import implicit_solution
from jaxvpc.inference.modes import Ends, Modes, search_from, usual_starts
from jaxvpc.inference.posterior import Posterior, posterior_for
from jaxvpc.inference.status import PosteriorStatus
from jaxvpc.model.model import Model
from jaxvpc.model.refusal import no_derivative, refuse_singular
from jaxvpc.study.study import Study


class PosteriorModes(eqx.Module, Estimates):
    """The result of ``posterior_modes``: a pytree, which serves wherever ``eta`` is taken and is matched by ID.

    Attributes:
        eta: Each effect's modes by name, in the order of ``subjects``. NONMEM's ETA.
        covariance: The inverse of each subject's expected information (NONMEM's ETC), in the order of ``names``.
        ipred: The predictions at the modes.
        status: A ``PosteriorStatus`` for each subject.
        names: The model's effects. JAX sorts the keys of ``eta``, and these keep their order.
        subjects: The study's ID labels.
    """

    eta: dict[str, Float[Array, " subject"]]
    covariance: Float[Array, "subject effect effect"]
    ipred: Float[Array, " observation"]
    status: Int[Array, " subject"]
    names: tuple[str, ...] = eqx.field(static=True)
    subjects: tuple[Hashable, ...] = eqx.field(static=True, repr=False)

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """Whether every subject's status is ``CONVERGED``."""
        return (self.status == PosteriorStatus.CONVERGED.value).all(axis=-1)

    def by_id(self) -> tuple[pd.Index, dict[str, Array]]:
        """The subjects' labels, and each effect's values in that order."""
        return pd.Index(self.subjects, name="ID"), self.eta


class AtMode(NamedTuple):
    """What is reported of each subject's highest mode, on the scale of η."""

    eta: Float[Array, "effect subject"]
    covariance: Float[Array, "subject effect effect"]
    ipred: Float[Array, " observation"]


class Searched(NamedTuple):
    """All that one search of one data set gives."""

    at_mode: AtMode
    status: Int[Array, " subject"]
    iwres: Float[Array, " observation"]
    u: Float[Array, "effect subject 1"]
    ends: Ends


def posterior_modes(model: Model, study: Study) -> PosteriorModes:
    """Find each subject's posterior mode of the effects. This is ``estimate_effects`` as a pure function.

    It works under ``jit``, ``vmap`` and ``lax.scan``. Derivatives in the parameters, the observations and
    ``study.with_values`` follow from the implicit function theorem. They are NaN for a subject whose search did not
    converge, and in a variance of 0.

    Args:
        model: The model, whose parameters may be traced.
        study: The study, whose observations may be traced. A censored record enters by its probability, and a subject
            with no observations gets zero.

    Returns:
        The modes, their covariances, IPRED, and each subject's status. Nothing is raised for a subject that fails.
    """
    model = for_study(model, study)
    starts = usual_starts(len(model.effects.names))
    found, status = _modes(posterior_for(model, study, starts.shape[1]), plan_for(model, study, 1), starts)
    names = model.effects.names
    eta = dict(zip(names, found.eta, strict=True))
    return PosteriorModes(eta, found.covariance, found.ipred, status, names, tuple(study.subjects.tolist()))


def search_modes(starts: Float[Either, "effect start"], posterior: Posterior) -> Searched:
    """The search behind both ``posterior_modes`` and ``estimate_effects``. It has no derivatives."""
    posterior = as_float(posterior).constant()
    modes, ends = search_from(posterior, jnp.asarray(starts, float))
    status = jnp.where(posterior.lacks_observation(), PosteriorStatus.MISSING_OBSERVATION.value, modes.status)[:, 0]
    return Searched(_at_mode(posterior, modes, status), status, modes.fit.residual[:, 0], modes.u, ends)


def _at_mode(posterior: Posterior, modes: Modes, status: Int[Array, " subject"]) -> AtMode:
    """From u to η, with NaN for the subjects that have no estimate."""
    # With C·Cᵀ the information, the covariance of η = L·u is RᵀR for R = C⁻¹·Lᵀ.
    information = modes.local.information[..., 0]
    transposed = jnp.broadcast_to(posterior.model.effects.factor.T[..., None], information.shape)
    root = solve_lower(cholesky(information)[:, :, None], transposed)
    covariance = jnp.moveaxis(product(root.swapaxes(0, 1), root), -1, 0)
    missing = status == PosteriorStatus.MISSING_OBSERVATION.value
    failed = missing | (status == PosteriorStatus.NO_FINITE_PREDICTION.value)
    return AtMode(
        jnp.where(failed[None], jnp.nan, posterior.effects(modes.u)[..., 0]),
        jnp.where(failed[:, None, None], jnp.nan, covariance),
        jnp.where(missing[posterior.subject], jnp.nan, modes.fit.prediction[:, 0]),
    )


@eqx.filter_jit
def _modes(
    posterior: Posterior, one_column: Plan, starts: Float[Either, "effect start"]
) -> tuple[AtMode, Int[Array, " subject"]]:
    found = search_modes(starts, posterior)
    single = as_float(dataclasses.replace(posterior, plan=one_column))
    return _with_derivatives(single, found.at_mode, found.u, found.status), found.status


@eqx.filter_custom_jvp
def _with_derivatives(
    posterior: Posterior, found: AtMode, u: Float[Array, "effect subject 1"], status: Int[Array, " subject"]
) -> AtMode:
    """``found``, as a function of the posterior. So only a call that is differentiated evaluates the model again."""
    return found


@_with_derivatives.def_jvp
def _with_derivatives_jvp(primals: tuple[Posterior, AtMode, Array, Array], tangents: PyTree) -> tuple[AtMode, AtMode]:
    posterior, _, u, status = primals
    # The theorem holds only where the gradient is 0.
    refused = (status != PosteriorStatus.CONVERGED.value) & (status != PosteriorStatus.IMPOSSIBLE_RECORDS_IGNORED.value)
    masks = AtMode(refused[None], refused[:, None, None], refused[posterior.subject])

    def following_the_mode(posterior: Posterior) -> AtMode:
        posterior = posterior.without_impossible(u)
        mode = implicit_solution(posterior, u)
        local, fit = posterior.local(mode, posterior.terms)
        values = _at_mode(posterior, Modes(mode, local, fit, status[:, None]), status)
        singular = refuse_singular(posterior.model.effects)

        def refusing(x: Array, mask: Array) -> Array:
            return x + singular + no_derivative(x, jnp.broadcast_to(mask, x.shape))

        return jax.tree.map(refusing, values, masks)

    found = _with_derivatives(*primals)
    _, slopes = eqx.filter_jvp(following_the_mode, (posterior,), (tangents[0],))
    return found, jax.tree.map(lambda x, slope: jnp.zeros_like(x) if slope is None else slope, found, slopes)
