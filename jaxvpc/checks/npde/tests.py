"""The three tests of npde. Each ranks some statistics of the observed data's normal scores among the replicates'."""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt

from jaxvpc._numerics.counting import as_share
from jaxvpc._numerics.either import Either, EitherScalar, namespace
from jaxvpc._numerics.ranks import extremeness, global_p_value
from jaxvpc._numerics.segments import labels, max_within, sum_within
from jaxvpc.checks.base import Verdict
from jaxvpc.checks.npde.options import NPDEPlan
from jaxvpc.checks.npde.profiles import in_threads
from jaxvpc.checks.npde.ranking import Ranks, is_ranked
from jaxvpc.grouping.binning import Groups
from jaxvpc.summaries.envelope import envelope
from jaxvpc.summaries.normality import blom_scores, scores_of, shape_of_ranks

_PERIODS = 3
_CACHED_VALUES = 2**18
"""NumPy takes this many scores at a time."""
_DECIMALS = 7
"""Data sets whose means or SDs in a bin differ only by rounding must tie."""


class NPDEVerdict(Verdict):
    """``p_value`` is that of the scores' shape. In each array with an axis of data sets, the observed one is first."""

    _: KW_ONLY
    ranks: Ranks
    shape: Float[Either, "dataset shape_cell"]
    """The mean, variance and non-normality of each endpoint's scores."""
    p_values_of_shape: Float[Either, " shape_cell"]
    in_bins: Float[Either, "dataset bin_cell"]
    """The mean and SD of each bin's scores."""
    p_value_by_time: EitherScalar
    p_values_by_time: Float[Either, " bin_cell"]
    p_value_by_covariate: EitherScalar
    """NaN if there is no covariate."""
    p_values_by_covariate: Float[Either, " covariate"]
    p_values_unadjusted: Float[Either, " covariate"]
    """For each covariate, as if it were the only one."""


def judge_ranks(plan: NPDEPlan, ranks: Ranks, level: float) -> NPDEVerdict:
    """Test the scores' shape, their course over the bins, and their leaning with each covariate."""
    xp, size = namespace(ranks), ranks.shape[1]
    endpoints = plan.endpoints.index[plan.chosen]
    shapes = [_shape(ranks[plan.chosen[endpoints == endpoint]]) for endpoint in range(len(plan.endpoints.table))]
    shape = xp.stack(shapes, axis=1)
    # A mean or a variance may be too high or too low, but non-normality only too high.
    of_moments = extremeness(shape[:, :, :2].reshape(size, -1), "two-sided").reshape(size, -1, 2)
    of_shape = xp.concatenate([of_moments, extremeness(shape[:, :, 2], "greater")[:, :, None]], axis=2)
    of_shape = of_shape.reshape(size, -1)

    in_bins, leanings = _in_bins(plan, ranks)
    by_time = envelope(in_bins, np.ones(in_bins.shape[1], bool), 1 - level)

    by_covariate, unadjusted, adjusted = xp.full((), np.nan), xp.zeros(0), xp.zeros(0)
    if plan.contrasts:
        shares = extremeness(_leaning_by_covariate(plan, leanings), "greater")
        by_covariate, unadjusted = global_p_value(shares), shares[0]
        # Adjusted, it is the share of the data sets in which any covariate is as extreme.
        adjusted = as_share((shares.min(axis=1)[:, None] <= shares[:1]).sum(axis=0), size)
    return NPDEVerdict(
        global_p_value(of_shape),
        ranks=ranks,
        shape=shape.reshape(size, -1),
        p_values_of_shape=of_shape[0],
        in_bins=in_bins,
        p_value_by_time=by_time.p_value,
        p_values_by_time=by_time.p_values,
        p_value_by_covariate=by_covariate,
        p_values_by_covariate=adjusted,
        p_values_unadjusted=unadjusted,
    )


def _shape(ranks: UInt[Either, "record dataset"]) -> Float[Either, "dataset 3"]:
    """The mean, variance and non-normality of these records' scores in each data set."""
    xp, (records, size) = namespace(ranks), ranks.shape
    if not records:
        return xp.full((size, 3), np.nan)
    count = is_ranked(ranks).sum()
    expected, step = blom_scores(count, records), max(_CACHED_VALUES // records, 1) if xp is np else size

    def from_start(start: int) -> Float[Either, "_dataset 3"]:
        return shape_of_ranks(ranks[:, start : start + step].T, size, count, expected)

    return xp.concatenate(in_threads(from_start, range(0, size, step), ranks))


def _in_bins(
    plan: NPDEPlan, ranks: Ranks
) -> tuple[Float[Either, "dataset bin_cell"], Float[Either, "bin contrast dataset"]]:
    """Each bin's mean score and SD, and the sum of its scores times each contrast, centred within the bin."""
    xp, bins, size = namespace(ranks), plan.bins, ranks.shape[1]
    ranked, bin_of = is_ranked(ranks)[bins.order][None], labels(bins.bounds)
    counts = sum_within(ranked.astype(float), bins.bounds)
    divisor = xp.maximum(counts, 1)
    weights = ranked.astype(float)
    if plan.contrasts:
        contrasts = xp.where(ranked, np.concatenate(plan.contrasts)[:, bins.order], 0.0)
        # Measured from one of its own values, a contrast that is constant in a bin is exactly 0 there.
        contrasts = xp.where(ranked, contrasts - max_within(contrasts, bins.bounds)[:, bin_of], 0.0)
        contrasts -= (sum_within(contrasts, bins.bounds) / divisor)[:, bin_of]
        weights = xp.concatenate([weights, contrasts])
    totals: Either
    squares: Either
    if isinstance(ranks, np.ndarray):
        totals, squares = _sums_in_bins_numpy(ranks, np.asarray(weights), bins)
    else:
        totals, squares = _sums_in_bins_jax(ranks, jnp.asarray(weights), bins)
    moments = xp.stack([totals[:, 0] / divisor.T, xp.sqrt(squares / divisor.T)], axis=1).round(_DECIMALS)
    return xp.where(counts.T[:, :, None] > 0, moments, np.nan).reshape(-1, size).T, totals[:, 1:]


def _sums_in_bins_numpy(
    ranks: UInt[np.ndarray, "observation dataset"], weights: Float[np.ndarray, "weight chosen"], bins: Groups
) -> tuple[Float[np.ndarray, "bin weight dataset"], Float[np.ndarray, "bin dataset"]]:
    """Each bin's weighted sums of the scores, and their squared deviations. The first weight marks those that count."""
    size = ranks.shape[1]
    step = max(_CACHED_VALUES // size, 1)

    def sums(index: int) -> tuple[np.ndarray, np.ndarray]:
        members = slice(bins.bounds[index], bins.bounds[index + 1])
        records, own = bins.order[members], weights[:, members]
        totals, squares = np.zeros((len(weights), size)), np.zeros(size)
        for start in range(0, len(records), step):
            scores = scores_of(ranks[records[start : start + step]], size)
            totals += own[:, start : start + step] @ scores
            squares += np.einsum("ij,ij->j", scores, scores)
        return totals, np.maximum(squares - totals[0] ** 2 / max(own[0].sum(), 1), 0)

    totals, squares = zip(*in_threads(sums, range(len(bins.table)), ranks), strict=True)
    return np.stack(totals), np.stack(squares)


def _sums_in_bins_jax(
    ranks: UInt[Array, "observation dataset"], weights: Float[Array, "weight chosen"], bins: Groups
) -> tuple[Float[Array, "bin weight dataset"], Float[Array, "bin dataset"]]:
    """The same in one piece, and with the deviations taken before they are squared, as float32 needs."""
    scores, bin_of = scores_of(ranks[bins.order], ranks.shape[1]), labels(bins.bounds)

    def in_each_bin(values: Float[Array, "chosen _column"]) -> Float[Array, "bin _column"]:
        return jax.ops.segment_sum(values, bin_of, len(bins.table), indices_are_sorted=True)

    totals = jax.lax.map(lambda weight: in_each_bin(weight[:, None] * scores), weights)
    counted = weights[0][:, None]
    mean = totals[0] / jnp.maximum(in_each_bin(counted), 1)
    return totals.swapaxes(0, 1), in_each_bin(counted * (scores - mean[bin_of]) ** 2)


def _leaning_by_covariate(
    plan: NPDEPlan, leanings: Float[Either, "bin contrast dataset"]
) -> Float[Either, "dataset covariate"]:
    """How far each data set's scores lean with each covariate.

    A covariate may raise early values and lower late ones, so the leaning is added up in a few periods of each
    endpoint, standardised over the data sets, and squared.
    """
    xp, bins = namespace(leanings), plan.bins
    first: np.ndarray = bins.order[bins.bounds[:-1]]
    endpoint: np.ndarray = plan.endpoints.index[first]
    place: np.ndarray = bins.table["bin"].to_numpy() - 1
    bin_counts: np.ndarray = np.bincount(endpoint)[endpoint]
    period = endpoint * _PERIODS + _PERIODS * place // bin_counts
    bounds = np.append(np.unique(period, return_index=True)[1], len(period))
    in_periods = sum_within(leanings.reshape(len(period), -1).T, bounds).T.reshape(-1, *leanings.shape[1:])
    squares = in_periods**2
    by_contrast = (squares / xp.maximum(squares.mean(axis=2, keepdims=True), xp.finfo(squares.dtype).tiny)).sum(axis=0)
    return sum_within(by_contrast.T, np.cumsum([0, *map(len, plan.contrasts)]))
