"""Lengthen each subject's chains until they mix.

The rule is written once, for NumPy and JAX arrays alike. ``posterior_draws`` runs it in ``lax.while_loop``. The host
runs it in a Python loop, and so compiles the thorough chains only if some subject needs them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxvpc._numerics.either import Either, namespace
from jaxvpc.inference.metropolis import Chains
from jaxvpc.inference.status import PosteriorStatus

LEAST_CHAINS = 8
"""Fewer could not show whether they mix."""
_FIRST_STEPS = 300
_THOROUGH_STEPS = (4 * _FIRST_STEPS, 16 * _FIRST_STEPS, 64 * _FIRST_STEPS)
"""A subject whose chains have not mixed runs thorough ones of these lengths, until they do."""
_MIXED, _USABLE = 1.2, 1.5
"""The R̂ that is aimed for, and the one that the longest chains must reach. With one time constant, a chain is then
16 and 6 of those long, and its end keeps e⁻¹⁶ or e⁻⁶ of its start."""


class Mixing(NamedTuple):
    """How well each subject's chains mixed.

    Attributes:
        modes: The modes that the search found.
        steps: The length of a chain.
        acceptance: The share of proposals that were accepted.
        mode_changes: The moves between modes in an average chain.
        r_hat: Split R̂ over the chains' last two thirds, for the worst effect.
        effective_size: The independent draws that those two thirds of one chain are worth.
    """

    modes: Int[Either, " subject"]
    steps: Int[Either, " subject"]
    acceptance: Float[Either, " subject"]
    mode_changes: Float[Either, " subject"]
    r_hat: Float[Either, " subject"]
    effective_size: Float[Either, " subject"]


class Attempt(NamedTuple):
    """Each subject's latest chains and their length."""

    chains: Chains
    steps: Int[Either, " subject"]
    reruns: Int[Either, ""]
    """How many of the ``_THOROUGH_STEPS`` have been tried."""


RunChains = Callable[[Int[Either, " subject"], bool], Chains]
"""From each subject's number of steps, and whether the chains are thorough, to all the chains."""
WhileLoop = Callable[[Callable[[Attempt], Either], Callable[[Attempt], Attempt], Attempt], Attempt]


def run_until_mixed(
    run: RunChains, modes: Int[Either, " subject"], while_loop: WhileLoop
) -> tuple[Float[Either, "effect subject replicate"], Int[Either, " subject"], Mixing]:
    """The chains' ends, each subject's ``PosteriorStatus``, and the measures of mixing.

    ``modes`` is each subject's number of modes. The results are arrays of its kind, NumPy's or JAX's, as those of
    ``run`` must be. The ends of chains that have not mixed are NaN.
    """
    xp = namespace(modes)

    def unfinished(attempt: Attempt) -> Either:
        return (attempt.reruns < len(_THOROUGH_STEPS)) & _unmixed(attempt, _MIXED).any()

    def rerun(attempt: Attempt) -> Attempt:
        """All subjects run, since they share a program. Those that had mixed keep their earlier chains."""
        unmixed = _unmixed(attempt, _MIXED)
        steps = xp.where(unmixed, xp.asarray(_THOROUGH_STEPS, np.int32)[attempt.reruns], attempt.steps)

        def keep(new: Either, old: Either) -> Either:
            return xp.where(xp.broadcast_to(unmixed[:, None], new.shape), new, old)

        chains = jax.tree.map(keep, run(steps, True), attempt.chains)
        return Attempt(chains, steps, xp.asarray(attempt.reruns + 1))

    steps = xp.full(modes.shape, _FIRST_STEPS, np.int32)
    last = while_loop(unfinished, rerun, Attempt(run(steps, False), steps, xp.zeros((), np.int32)))

    chains, unmixed = last.chains, _unmixed(last, _USABLE)
    ignored = chains.impossible.min(axis=1) > 0
    status = xp.where(ignored, PosteriorStatus.IMPOSSIBLE_RECORDS_IGNORED.value, PosteriorStatus.CONVERGED.value)
    status = xp.where((chains.accepted > 0).all(axis=1), status, PosteriorStatus.NO_FINITE_PREDICTION.value)
    status = xp.where(unmixed, PosteriorStatus.NOT_CONVERGED.value, status)
    acceptance = chains.accepted.mean(axis=1) / last.steps.astype(float)
    mixing = Mixing(modes, last.steps, acceptance, chains.mode_changes.mean(axis=1), *_split_r_hat(last))
    return xp.where(unmixed[None, :, None], np.nan, chains.eta), status.astype(int), mixing


def _unmixed(attempt: Attempt, limit: float) -> Bool[Either, " subject"]:
    """Whether R̂ exceeds the limit. Longer chains would not help a subject that has no finite point."""
    return (_split_r_hat(attempt)[0] > limit) & (attempt.chains.accepted > 0).any(axis=1)


def _split_r_hat(attempt: Attempt) -> tuple[Float[Either, " subject"], Float[Either, " subject"]]:
    """Split R̂, and how many independent draws the last two thirds of one chain are worth, for the worst effect.

    Both set the variance of the half-chains' means against that of single steps.
    """
    xp = namespace(attempt.steps)
    length = (attempt.steps // 3).astype(float)
    mean, square = attempt.chains.sums / length[None, None, None, :, None]
    within, between = (square - mean**2).mean(axis=(0, 3)), mean.var(axis=(0, 3), ddof=1)
    total = within + between
    with np.errstate(divide="ignore", invalid="ignore"):
        return xp.sqrt(total / xp.maximum(within, 0)).max(axis=0), 2 * (total / between).min(axis=0)
