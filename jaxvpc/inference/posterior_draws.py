"""Independent draws from each subject's posterior of the effects, as a pure function.

``EffectEstimates.draws`` takes the same steps on the host, with threads in place of the two ``lax.map`` here.
"""

import dataclasses
import operator
from collections.abc import Iterable
from typing import NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PyTree, UInt32

from jaxvpc._numerics.arrays import as_float, is_concrete
from jaxvpc._numerics.capacity import default_tile
from jaxvpc._numerics.either import Either
from jaxvpc._numerics.random import as_key, fold_in
from jaxvpc.engine.plan import Plan
from jaxvpc.engine.planning import for_study, plan_for
from jaxvpc.errors import require_count
from jaxvpc.inference.metropolis import Chains, metropolis
from jaxvpc.inference.mixing import LEAST_CHAINS, Mixing, run_until_mixed
from jaxvpc.inference.mixture import Mixture, distinct_modes, wide_starts
from jaxvpc.inference.modes import Ends, search_from, usual_starts
from jaxvpc.inference.posterior import Posterior, posterior_for
from jaxvpc.inference.status import PosteriorStatus
from jaxvpc.model.model import Model
from jaxvpc.study.study import Study

MOST_DRAWS = 1_000_000_000
_VALUES_PER_RECORD = 8
"""A step of a chain holds about this many times the values that a simulated replicate does."""


@jax.tree_util.register_pytree_with_keys_class
class PosteriorDraw(dict[str, Float[Either, " subject"]]):
    """One draw of each effect from p(η | y), by name. It stays one through ``jit``, ``vmap`` and ``lax.scan``.

    Given it, the observed data are exchangeable with conditional replicates. So ``Conditional`` tells it from a plain
    dict, whose effects may have been fitted.
    """

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.DictKey, Either]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), self[name]) for name in sorted(self)], tuple(sorted(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Either]) -> "PosteriorDraw":
        return cls(zip(names, values, strict=True))


class PosteriorDraws(eqx.Module):
    """The result of ``posterior_draws``, which is a pytree.

    Attributes:
        eta: Each effect's draws by name, shaped (replicate, subject). NaN for a subject that failed.
        status: A ``PosteriorStatus`` for each subject. ``CONVERGED`` means that its chains mixed.
        mixing: The measures behind that status, each with one value for each subject.
    """

    eta: dict[str, Float[Array, "replicate subject"]]
    status: Int[Array, " subject"]
    mixing: Mixing

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """Whether every subject's status is ``CONVERGED``."""
        return (self.status == PosteriorStatus.CONVERGED.value).all(axis=-1)

    def draw(self, index: ArrayLike = 0) -> PosteriorDraw:
        """One of the draws, for ``Conditional``, under which p-values are then valid.

        Args:
            index: Which draw. It may be traced, and then gives NaN if there is no such draw.

        Returns:
            Each effect's value for each subject, by name.
        """
        count = next(iter(self.eta.values())).shape[-2]
        if is_concrete(index) and not -count <= operator.index(index) < count:  # type: ignore[arg-type]
            raise IndexError(f"There is no draw {index} among {count:,}. The first is 0; raise count= for more.")
        return PosteriorDraw({name: jnp.take(x, index, axis=-2, mode="fill") for name, x in self.eta.items()})


def posterior_draws(model: Model, study: Study, *, key: Array, count: int = 1) -> PosteriorDraws:
    """Draw each subject's effects from p(η | y), over all its modes. This is ``EffectEstimates.draws``, but pure.

    It works under ``jit``, ``vmap`` and ``lax.scan``, and has no derivatives. Each draw is the end of a Metropolis
    chain of its own, and a subject's chains are lengthened until they mix.

    Args:
        model: The model, whose parameters may be traced.
        study: The study, whose observations may be traced.
        key: The same key and count give the draws that the host does.
        count: How many independent draws to make. It is a plain number.

    Returns:
        The draws, each subject's status, and the measures of mixing. Nothing is raised for a subject that fails.
    """
    model = for_study(model, study)
    count, key = require_count("count", count, MOST_DRAWS), as_key(key)
    tile = chains_per_tile(study, count)
    posterior, starts = posterior_for(model, study, tile), starts_in_parts(len(model.effects.names))
    return _draws(posterior, plan_for(model, study, starts.shape[-1]), starts, key, count, tile)


@eqx.filter_jit
def _draws(
    posterior: Posterior,
    for_search: Plan,
    starts: Float[Either, "part effect start"],
    key: Key[Array, ""],
    count: int,
    tile: int,
) -> PosteriorDraws:
    posterior, for_search = _refuse_derivatives(as_float((posterior, for_search)))
    search = dataclasses.replace(posterior, plan=for_search)
    mixture = mixture_from_parts(lax.map(lambda part: search_from(search, part)[1], jnp.asarray(starts, float)))
    chains = max(count, LEAST_CHAINS)

    def run(steps: Either, thorough: bool) -> Chains:
        firsts = jnp.arange(0, chains, tile, dtype=jnp.uint32)
        tiles = lax.map(lambda first: run_tile((first, steps), posterior, mixture, key, tile, thorough), firsts)
        return jax.tree.map(lambda x: jnp.moveaxis(x.reshape(-1, *x.shape[2:])[:chains], 0, -1), tiles)

    ends, status, mixing = run_until_mixed(run, mixture.modes, lax.while_loop)
    missing = posterior.lacks_observation()[:, 0]
    eta = jnp.where(missing[None, None], jnp.nan, ends.swapaxes(1, 2)[:, :count])
    status = jnp.where(missing, PosteriorStatus.MISSING_OBSERVATION.value, status)
    return PosteriorDraws(dict(zip(posterior.model.effects.names, eta, strict=True)), status, mixing)


@eqx.filter_custom_jvp
def _refuse_derivatives(inputs: tuple[Posterior, Plan]) -> tuple[Posterior, Plan]:
    """A derivative that ignored the jumps between accepting and rejecting would be finite, and wrong."""
    return inputs


@_refuse_derivatives.def_jvp
def _refuse_derivatives_jvp(_primals: PyTree, _tangents: PyTree) -> NoReturn:
    raise TypeError(
        "posterior_draws has no derivative, since its chains accept or reject each step. To hold the draws fixed, "
        "give it jax.lax.stop_gradient of the model and the observations. posterior_modes and importance_sample "
        "have derivatives."
    )


def starts_in_parts(size: int) -> Float[np.ndarray, "part effect start"]:
    """The wide starts, in parts as large as the usual starts, which are the first. So one program searches them all."""
    starts, width = wide_starts(size), usual_starts(size).shape[1]
    padded = np.pad(starts, ((0, 0), (0, -starts.shape[1] % width)))
    return padded.reshape(size, -1, width).swapaxes(0, 1)


def mixture_from_parts(parts: Ends) -> Mixture:
    """The distinct modes among the ends of the searches from ``starts_in_parts``, stacked on a leading axis."""
    return distinct_modes(jax.tree.map(lambda x: jnp.concatenate(list(x), axis=-1), parts))


def chains_per_tile(study: Study, count: int) -> int:
    """One of two sizes, so that few programs serve all counts, and a few draws do not pay for a whole tile."""
    return LEAST_CHAINS if count <= 2 * LEAST_CHAINS else default_tile(_VALUES_PER_RECORD * len(study.dv))


def run_tile(
    part: tuple[UInt32[Either, ""], Int[Either, " subject"]],
    posterior: Posterior,
    mixture: Mixture,
    key: Key[Array, ""],
    tile: int,
    thorough: bool,
) -> Chains:
    """One tile of chains, which are put on the first axis. ``part`` is the first one's number, and the steps."""
    first, steps = part
    keys = fold_in(key, jnp.arange(tile, dtype=jnp.uint32) + first)
    chains = metropolis(as_float(posterior), mixture, keys, jnp.asarray(steps), thorough=thorough)
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), chains)
