"""Run Metropolis chains for each subject until they mix, and keep their ends."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int, Key

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.random import fold_in
from jaxvpc.errors import SimulationError, listing
from jaxvpc.inference.metropolis import STEPS, Chains, metropolis, mixing
from jaxvpc.inference.mixture import Mixture, distinct_modes, wide_starts
from jaxvpc.inference.modes import Ends, usual_starts
from jaxvpc.inference.posterior import Posterior, posterior_for
from jaxvpc.model.model import Model
from jaxvpc.simulation.runtime.devices import default_tile, workers
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.simulation.runtime.tiles import run_tiles
from jaxvpc.study.study import Study

_LEAST_CHAINS = 8
"""Fewer could not show whether they mix."""
_MIXED, _USABLE = 1.2, 1.5
"""The R̂ that is aimed for, and the one that the longest chains must reach. With one time constant, a chain is then
16 and 6 of those long, and its end keeps e⁻¹⁶ or e⁻⁶ of its start."""
_THOROUGH_STEPS = (4 * STEPS, 16 * STEPS, 64 * STEPS)
"""A subject whose chains have not mixed runs thorough ones of these lengths, until they do."""


class PosteriorDraws(dict[str, Float[np.ndarray, "replicate subject"]]):
    """Each effect's draws, by name."""

    mixing: pd.DataFrame
    """One row for each subject: ID, modes, steps, acceptance, mode_changes, r_hat and effective_size."""


def _flatten(draws: dict[str, np.ndarray]) -> tuple[list[np.ndarray], tuple[str, ...]]:
    return list(draws.values()), tuple(draws)


def _unflatten(names: tuple[str, ...], values: list[np.ndarray]) -> dict[str, np.ndarray]:
    return dict(zip(names, values, strict=True))


# To JAX it is the plain dict, so that the draws pass through jit and vmap.
jax.tree_util.register_pytree_node(PosteriorDraws, _flatten, _unflatten)  # type: ignore[arg-type]


def draw_effects(
    model: Model, study: Study, search: Callable[[np.ndarray], Ends], key: Key[Array, ""], count: int
) -> PosteriorDraws:
    """``search`` takes as many starts at a time as ``usual_starts`` has."""
    mixture = _find_mixture(search, len(model.effects.names))
    size = _LEAST_CHAINS if count <= _LEAST_CHAINS else default_tile(8 * len(study.dv))
    posterior = posterior_for(model, study, size)

    def run(steps: Int[np.ndarray, " subject"], *, thorough: bool) -> Chains:
        """With the replicates on the last axis."""
        kernel = _chains(posterior, mixture, key, size, thorough)
        rows = run_tiles(
            lambda start: kernel((np.uint32(start), steps)),
            count=max(count, _LEAST_CHAINS),
            tile=size,
            devices=workers(),
            progress=None,
        )
        return jax.tree.map(lambda x: np.moveaxis(x, 0, -1), rows)

    steps = np.full(len(study.subjects), STEPS, np.int32)
    chains = run(steps, thorough=False)
    for longer in (*_THOROUGH_STEPS, None):
        r_hat, effective = mixing(np.asarray(chains.sums, float), steps)
        unmixed = (r_hat > (_MIXED if longer else _USABLE)) & np.asarray(chains.accepted).any(axis=1)
        if not unmixed.any():
            break
        if longer is None:
            raise SimulationError(
                f"The chains for ID {listing(study.subjects[unmixed])} have not mixed after {steps.max():,} steps, so "
                "their ends are no draws from the posterior. It may be a thin, curved ridge: check that the residual "
                "error is not far too small, and that the data can tell these effects apart."
            )
        steps[unmixed] = longer
        for kept, again in zip(chains, run(steps, thorough=True), strict=True):
            np.copyto(np.asarray(kept), again, where=unmixed[:, None])

    draws = PosteriorDraws(zip(model.effects.names, np.asarray(chains.u).swapaxes(1, 2)[:, :count], strict=True))
    draws.mixing = pd.DataFrame(
        {
            "ID": study.subjects,
            "modes": np.asarray(mixture.modes),
            "steps": steps,
            "acceptance": chains.accepted.mean(axis=1) / steps,
            "mode_changes": chains.mode_changes.mean(axis=1),
            "r_hat": r_hat,
            "effective_size": effective,
        }
    )
    return draws


def _find_mixture(search: Callable[[np.ndarray], Ends], size: int) -> Mixture:
    starts, width = wide_starts(size), usual_starts(size).shape[1]
    starts = np.pad(starts, ((0, 0), (0, -starts.shape[1] % width)))
    parts = [search(part) for part in np.split(starts, starts.shape[1] // width, axis=1)]
    mixture = _distinct_modes()(jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *parts))
    # Slots that no subject uses would cost time in every step. Few sizes keep the compilations few.
    slots = 1 << (int(np.asarray(mixture.modes).max()) - 1).bit_length()
    return jax.tree.map(lambda x: np.asarray(x)[..., :slots], mixture)


_distinct_modes = compiled(distinct_modes)


@compiled
def _chains(
    part: tuple[Array, Int[Array, " subject"]],
    posterior: Posterior,
    mixture: Mixture,
    key: Key[Array, ""],
    size: int,
    thorough: bool,
) -> Chains:
    """With η in the place of u, and the replicates on the first axis."""
    (start, steps), posterior = part, as_float(posterior)
    chains = metropolis(
        posterior, mixture, fold_in(key, start + jnp.arange(size, dtype=jnp.uint32)), steps, thorough=thorough
    )
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), chains._replace(u=posterior.effects(chains.u)))
