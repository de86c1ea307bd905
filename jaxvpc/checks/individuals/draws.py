"""Posterior draws on the host: the steps of ``posterior_draws``, spread over threads and with a progress bar."""

from collections.abc import Callable, Iterable

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Key

from jaxvpc._numerics.either import Either
from jaxvpc.errors import SimulationError, listing
from jaxvpc.inference.metropolis import Chains
from jaxvpc.inference.mixing import LEAST_CHAINS, Attempt, run_until_mixed
from jaxvpc.inference.mixture import Mixture
from jaxvpc.inference.modes import Ends
from jaxvpc.inference.posterior import posterior_for
from jaxvpc.inference.posterior_draws import chains_per_tile, mixture_from_parts, run_tile, starts_in_parts
from jaxvpc.inference.posterior_modes import search_modes
from jaxvpc.inference.status import PosteriorStatus
from jaxvpc.model.model import Model
from jaxvpc.simulation.runtime.devices import workers
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.simulation.runtime.tiles import run_tiles
from jaxvpc.study.study import Study

mode_search = compiled(search_modes)
"""One compiled program serves the estimates, the draws, and the refits of ``compare_predictions``."""
_mixture_from_parts, _run_tile = compiled(mixture_from_parts), compiled(run_tile)


@jax.tree_util.register_pytree_node_class
class EffectDraws(dict[str, Float[np.ndarray, "replicate subject"]]):
    """Each effect's draws, by name. Under ``jit`` or ``vmap`` it becomes the plain dict.

    Attributes:
        mixing: One row for each subject: ID, modes, steps, acceptance, mode_changes, r_hat and effective_size.
    """

    mixing: pd.DataFrame

    def tree_flatten(self) -> tuple[list[np.ndarray], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Either]) -> dict[str, Either]:
        return dict(zip(names, values, strict=True))


def find_mixture(model: Model, study: Study) -> Mixture:
    """Each subject's distinct modes, from the wide starts."""
    starts = starts_in_parts(len(model.effects.names))
    search = mode_search(posterior_for(model, study, starts.shape[-1]))

    def one_part(part: int) -> Ends:
        return jax.tree.map(lambda x: np.asarray(x)[None], search(starts[part]).ends)

    mixture = _mixture_from_parts()(run_tiles(one_part, count=len(starts), tile=1, devices=workers(), progress=False))
    mixture = jax.tree.map(np.asarray, mixture)
    # Slots that no subject uses cost a little in every step. Powers of two keep the compilations few.
    slots = 1 << (int(mixture.modes.max()) - 1).bit_length()
    return jax.tree.map(lambda x: x[..., :slots], mixture)


def draw_effects(model: Model, study: Study, mixture: Mixture, key: Key[Array, ""], count: int) -> EffectDraws:
    """Run chains from ``find_mixture`` until they mix, and keep their ends. Raises for a subject whose do not."""
    tile = chains_per_tile(study, count)
    posterior = posterior_for(model, study, tile)

    def run(steps: Either, thorough: bool) -> Chains:
        kernel = _run_tile(posterior, mixture, key, tile, thorough)
        rows = run_tiles(
            lambda first: kernel((np.uint32(first), steps)),
            count=max(count, LEAST_CHAINS),
            tile=tile,
            devices=workers(),
            progress=None,
        )
        return jax.tree.map(lambda x: np.moveaxis(x, 0, -1), rows)

    ends, status, mixing = run_until_mixed(run, mixture.modes, _while_loop)
    unmixed = np.asarray(status) == PosteriorStatus.NOT_CONVERGED
    if unmixed.any():
        raise SimulationError(
            f"The chains for ID {listing(study.subjects[unmixed])} have not mixed after {mixing.steps.max():,} steps, "
            "so their ends are no draws from the posterior. It may be a thin, curved ridge: check that the residual "
            "error is not far too small, and that the data can tell these effects apart."
        )
    draws = EffectDraws(zip(model.effects.names, np.asarray(ends).swapaxes(1, 2)[:, :count], strict=True))
    draws.mixing = pd.DataFrame({"ID": study.subjects, **mixing._asdict()})
    return draws


def _while_loop(unfinished: Callable[[Attempt], object], step: Callable[[Attempt], Attempt], state: Attempt) -> Attempt:
    """``lax.while_loop``, in Python."""
    while unfinished(state):
        state = step(state)
    return state
