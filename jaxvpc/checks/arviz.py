"""To and from ArviZ 1.x, whose data are an ``xarray.DataTree``."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxvpc.inference.likelihood import log_likelihood
from jaxvpc.model.model import Model
from jaxvpc.model.parameters import NamedParameters
from jaxvpc.simulation.replicates import Replicates, run_of
from jaxvpc.simulation.uncertainty import Draws


def from_arviz(data: Any, build: Callable[[dict[str, Any]], Model] | None = None) -> Draws:
    """The ``posterior`` group as ``Draws``, chain after chain.

    ``build`` makes a ``Model`` from one draw of the variables. Without it they are named as in ``parameters(model)``.
    """
    posterior = data["posterior"]
    variables = {str(name): x.transpose("chain", "draw", ...).to_numpy() for name, x in posterior.data_vars.items()}
    draws = {name: x.reshape(-1, *x.shape[2:]) for name, x in variables.items()}
    return Draws(draws if build is None else eqx.filter_vmap(build)(draws), chains=posterior.sizes["chain"])


def to_arviz(replicates: Replicates, *, eta: Mapping[str, Any] | None = None, name: str = "DV") -> Any:
    """The replicates as ``posterior_predictive``, with ``observed_data`` and the study's columns as ``constant_data``.

    Replicates with one set of ``Draws`` each also get those as ``posterior``, in their chains.

    Args:
        eta: With ``Draws``: each effect, shaped (draw, subject), for a ``log_likelihood`` group.
    """
    import xarray

    study, draws = run_of(replicates).study, getattr(run_of(replicates).source, "uncertainty", None)
    groups: dict[str, Any] = {}
    table = draws.table(run_of(replicates).simulated("Draws").model) if isinstance(draws, Draws) else None
    paired = table is not None and len(table) == replicates.count
    shape = (draws.chains, -1) if paired and draws is not None else (1, -1)

    def per_draw(values: Any) -> tuple[tuple[str, ...], np.ndarray]:
        return ("chain", "draw", "obs")[: np.ndim(values) + 1], np.asarray(values).reshape(
            *shape, *np.shape(values)[1:]
        )

    if table is not None and paired:
        groups["posterior"] = {column: per_draw(table[column]) for column in table}
    if eta is not None:
        if table is None or not paired:
            raise ValueError("eta= needs replicates with uncertainty=Draws(...), and a count equal to the draws.")
        model = run_of(replicates).simulated("Draws").model
        named = NamedParameters(model)

        def pointwise(draw: Any) -> Any:
            return log_likelihood(named.build(model, draw[0]), study, draw[1])

        groups["log_likelihood"] = {
            name: per_draw(jax.lax.map(pointwise, (table.to_numpy(), dict(eta)), batch_size=64))
        }
    observations = study.observations
    groups["posterior_predictive"] = {name: per_draw(replicates.to_array())}
    groups["observed_data"] = {name: ("obs", observations.pop("DV").to_numpy())}
    groups["constant_data"] = {column: ("obs", observations[column].to_numpy()) for column in observations}
    datasets = {group: xarray.Dataset(variables) for group, variables in groups.items()}
    labelled = {
        group: x.assign_coords({dim: np.arange(n) for dim, n in x.sizes.items()}) for group, x in datasets.items()
    }
    return xarray.DataTree.from_dict(labelled)
