"""To and from ArviZ 1.x, whose data are an ``xarray.DataTree``."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Float

from jaxvpc.checks.individuals.host_only import require_host
from jaxvpc.inference.likelihood import log_likelihood
from jaxvpc.model.model import Model
from jaxvpc.model.parameters import NamedParameters
from jaxvpc.simulation.replicates import Replicates, run_of
from jaxvpc.simulation.sources import Simulated
from jaxvpc.simulation.uncertainty import Draws
from jaxvpc.study.study import Study

if TYPE_CHECKING:
    import xarray

_Variable = tuple[tuple[str, ...], np.ndarray]
"""The names of its axes, and its values."""
_DRAWS_AT_ONCE = 64


def from_arviz(data: "xarray.DataTree", build: Callable[[dict[str, Array]], Model] | None = None) -> Draws:
    """Take a Bayesian fit's draws of the parameters.

    Args:
        data: ArviZ's data, with a ``posterior`` group.
        build: Makes a ``Model`` from one draw of the variables. Without it they are named as in ``parameters(model)``.

    Returns:
        The draws, chain after chain, for ``uncertainty=``.
    """
    posterior = data["posterior"]
    variables = {str(name): x.transpose("chain", "draw", ...).to_numpy() for name, x in posterior.data_vars.items()}
    draws = {name: x.reshape(-1, *x.shape[2:]) for name, x in variables.items()}
    return Draws(draws if build is None else eqx.filter_vmap(build)(draws), chains=posterior.sizes["chain"])


def to_arviz(
    replicates: Replicates, *, eta: Mapping[str, ArrayLike] | None = None, name: str = "DV"
) -> "xarray.DataTree":
    """Hand replicates to ArviZ.

    Args:
        replicates: Those with one set of ``Draws`` each also get the sets as ``posterior``, in their chains.
        eta: With ``Draws``: each effect, shaped (draw, subject), for a ``log_likelihood`` group.
        name: What the observed variable is called.

    Returns:
        The replicates as ``posterior_predictive``, with ``observed_data`` and the study's columns as ``constant_data``.
    """
    require_host("to_arviz", "jax.vmap of simulate and of log_likelihood", eta)
    import xarray

    run = run_of(replicates)
    parameters, chains = None, 1
    if isinstance(run.source, Simulated) and isinstance(draws := run.source.uncertainty, Draws):
        table = draws.table(run.model)
        if len(table) == replicates.count:
            parameters, chains = table, draws.chains

    def per_draw(values: np.ndarray) -> _Variable:
        return ("chain", "draw", "obs")[: values.ndim + 1], values.reshape(chains, -1, *values.shape[1:])

    groups: dict[str, dict[str, _Variable]] = {}
    if parameters is not None:
        groups["posterior"] = {column: per_draw(parameters[column].to_numpy()) for column in parameters.columns}
    if eta is not None:
        if parameters is None:
            raise ValueError("eta= needs replicates with uncertainty=Draws(...), and a count equal to the draws.")
        groups["log_likelihood"] = {name: per_draw(_log_likelihoods(run.model, run.study, parameters, eta))}
    observations = run.study.observations
    groups["posterior_predictive"] = {name: per_draw(replicates.to_array())}
    groups["observed_data"] = {name: (("obs",), observations.pop("DV").to_numpy())}
    groups["constant_data"] = {column: (("obs",), observations[column].to_numpy()) for column in observations.columns}

    def numbered(dataset: xarray.Dataset) -> xarray.Dataset:
        return dataset.assign_coords({axis: np.arange(size) for axis, size in dataset.sizes.items()})

    return xarray.DataTree.from_dict({group: numbered(xarray.Dataset(parts)) for group, parts in groups.items()})


def _log_likelihoods(
    model: Model, study: Study, parameters: pd.DataFrame, eta: Mapping[str, ArrayLike]
) -> Float[np.ndarray, "draw observation"]:
    """Each observation's log-likelihood under each draw of the parameters and the effects."""
    named = NamedParameters(model)

    def one(draw: tuple[Array, dict[str, Array]]) -> Float[Array, " observation"]:
        values, effects = draw
        return log_likelihood(named.build(model, values), study, effects)

    return np.asarray(jax.lax.map(one, (parameters.to_numpy(), dict(eta)), batch_size=_DRAWS_AT_ONCE))
