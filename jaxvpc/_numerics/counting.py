"""The steps beneath ranks and quantiles that NumPy and JAX must take differently.

NumPy sorts several times faster on a CPU, and may work in place and on arrays whose size depends on the data. JAX needs
fixed shapes. Each function picks its form by the type of its argument, and both forms give the same values.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real, UInt
from numpy.lib.stride_tricks import sliding_window_view

from jaxvpc._numerics.either import Either, namespace


def sort_rows(values: Real[Either, "row column"], ceiling: float | None = None) -> Float[Either, "row column"]:
    """A copy with each row in rising order, NaN last. A ``ceiling`` replaces NaN and all that lies above it."""
    if isinstance(values, np.ndarray):
        rows = np.array(values, float, order="C") if ceiling is None else np.fmin(values, ceiling, order="C")
        rows.sort()
        return rows
    floats = values.astype(float)
    return jnp.sort(floats if ceiling is None else jnp.fmin(floats, ceiling), stable=False)


def count_each_side(
    values: Real[Either, "dataset cell"],
) -> tuple[Int[Either, "dataset cell"], Int[Either, "dataset cell"]]:
    """How many values in its column are at most each one, and how many at least. NaN are left out, and get 0."""
    if not isinstance(values, np.ndarray):
        return _count_each_side_jax(values)
    at_most, at_least = (np.zeros(values.shape[::-1], np.int32) for _ in range(2))
    for most, least, column in zip(at_most, at_least, np.ascontiguousarray(values.T), strict=True):
        order = np.argsort(column)
        ordered = column[order]
        size = len(order) - np.count_nonzero(np.isnan(ordered))
        # Equal values now lie in runs, and all in one run have the counts of its two ends.
        bounds = np.concatenate([[0], np.flatnonzero(ordered[1:size] != ordered[: max(size - 1, 0)]) + 1, [size]])
        lengths = bounds[1:] - bounds[:-1]
        most[order[:size]] = np.repeat(bounds[1:], lengths)
        least[order[:size]] = size - np.repeat(bounds[:-1], lengths)
    return at_most.T, at_least.T


@jax.jit
def _count_each_side_jax(
    values: Real[Array, "dataset cell"],
) -> tuple[Int[Array, "dataset cell"], Int[Array, "dataset cell"]]:
    def count(column: Real[Array, " dataset"]) -> tuple[Int[Array, " dataset"], Int[Array, " dataset"]]:
        ordered, known = jnp.sort(column, stable=False), ~jnp.isnan(column)
        at_most = jnp.searchsorted(ordered, column, side="right")
        at_least = known.sum(dtype=jnp.int32) - jnp.searchsorted(ordered, column, side="left")
        return jnp.where(known, at_most, 0), jnp.where(known, at_least, 0)

    return jax.vmap(count, in_axes=1, out_axes=1)(values)


def count_at_most(values: Real[Either, " dataset"]) -> Int[Either, " dataset"]:
    """How many of the values are at most each one, itself included. NaN are left out, and get 0."""
    return count_each_side(values[:, None])[0][:, 0]


def count_rows_at_most(rows: Float[Either, "row column"]) -> Int[Either, " row"]:
    """How many rows come no later than each one in dictionary order, itself included. No value may be NaN.

    Both forms go column by column, and stop as soon as no two rows are tied.
    """
    if not isinstance(rows, np.ndarray):
        return _count_rows_at_most_jax(rows)
    size = len(rows)
    order = np.arange(size)  # The row at each position, in the order so far.
    run_start = np.zeros(size, int)  # For each position, where its run of tied rows starts.
    tied = np.arange(size)  # The positions in runs of two or more: only these are sorted again.
    for column in rows.T:
        members = order[tied]
        order[tied] = members = members[np.lexsort((column[members], run_start[tied]))]
        starts_run = np.r_[True, (np.diff(run_start[tied]) != 0) | (np.diff(column[members]) != 0)]
        run_start[tied] = np.maximum.accumulate(np.where(starts_run, tied, 0))
        tied = tied[~(starts_run & np.roll(starts_run, -1))]
        if not tied.size:
            break
    counts = np.empty(size, np.int32)
    counts[order] = run_start + np.bincount(run_start)[run_start]
    return counts


_Progress = tuple[Int[Array, ""], Int[Array, " row"]]


@jax.jit
def _count_rows_at_most_jax(rows: Float[Array, "row column"]) -> Int[Array, " row"]:
    # A loop of sorts by two keys: one sort with a key for each column would take minutes to compile.
    size, width = rows.shape
    if not width:
        return jnp.full(size, size, jnp.int32)
    columns = lax.stop_gradient(rows).T

    def some_are_tied(progress: _Progress) -> Bool[Array, ""]:
        index, runs = progress
        return (index < width) & (runs.max() < size - 1)

    def split_runs(progress: _Progress) -> _Progress:
        index, runs = progress  # Rows that are equal so far share a run. Runs are numbered in order, from 0.
        runs, column, order = lax.sort((runs, columns[index], jnp.arange(size)), num_keys=2, is_stable=False)
        starts_run = (runs[1:] != runs[:-1]) | (column[1:] != column[:-1])
        renumbered = jnp.cumulative_sum(starts_run, dtype=jnp.int32, include_initial=True)
        return index + 1, jnp.zeros_like(runs).at[order].set(renumbered, unique_indices=True)

    _, runs = lax.while_loop(some_are_tied, split_runs, (jnp.int32(0), jnp.zeros(size, jnp.int32)))
    return jnp.cumsum(jnp.bincount(runs, length=size), dtype=jnp.int32)[runs]


def as_share(count: Int[Either, "*shape"], total: Int[Either, "*#shape"] | int) -> Float[Either, "*shape"]:
    """``count / total``, correctly rounded. A value always counts itself, so 0 marks a missing one and gives NaN."""
    if namespace(count, total) is jnp:
        return _as_share_jax(count, total)
    shares = np.asarray(count / total)
    shares[count == 0] = np.nan
    return shares


@jax.jit
def _as_share_jax(count: Int[Array, "*shape"], total: Int[Array, "*#shape"]) -> Float[Array, "*shape"]:
    # XLA multiplies by a reciprocal where it can, and accelerators divide approximately. But a p-value of 15/300 must
    # be at most 0.05, and must tie with 5/100. So the quotient's last bits are put right in integer arithmetic.
    rough = count.astype(float) / total.astype(float)
    layout = jnp.finfo(rough.dtype)
    bits = lax.bitcast_convert_type(rough, np.dtype(f"int{layout.bits}"))
    count, total = count.astype(bits.dtype), total.astype(bits.dtype)
    # rough = mantissa / 2**shift.
    mantissa = (bits & ((1 << layout.nmant) - 1)) | (1 << layout.nmant)
    shift = layout.nmant + layout.maxexp - 1 - (bits >> layout.nmant)
    # Both terms overflow, but their difference is small and so comes out exact.
    remainder = (count << shift) - mantissa * total
    last_places = (2 * remainder + total) // (2 * total)
    return jnp.where(count == 0, jnp.nan, lax.bitcast_convert_type(bits + last_places, rough.dtype))


def rank_by_turns(values: Float[Either, "row column"], start: Int[Either, " row"]) -> UInt[Either, "row column"]:
    """The two forms of :func:`jaxvpc._numerics.ranks.row_ranks`, which gives the rule."""
    if namespace(values, start) is jnp:
        return _rank_by_turns_jax(values, start)
    rows, size = values.shape
    # Each column's turn rides in its value's last bits, since a plain sort is several times faster than argsort.
    mask = _turn_mask(size)
    keyed = np.ascontiguousarray(values, float).view(np.int64) & ~mask
    keyed |= sliding_window_view(np.tile(np.arange(size), 2), size)[start]
    keyed.view(np.float64).sort()
    if not np.isfinite(keyed.view(np.float64)[:, -1]).all():
        # An infinity with a turn in its last bits is a NaN, and the sort does not keep a NaN's bits.
        return rank_by_turns(np.nan_to_num(values, nan=np.finfo(values.dtype).max), start)
    keyed &= mask
    keyed += np.arange(rows)[:, None] * size
    by_turn = np.empty(values.shape, np.min_scalar_type(size))
    by_turn.ravel()[keyed] = np.arange(size, dtype=by_turn.dtype)
    return sliding_window_view(np.tile(by_turn, 2), size, axis=1)[np.arange(rows), start]


@jax.jit
def _rank_by_turns_jax(values: Float[Array, "row column"], start: Int[Array, " row"]) -> UInt[Array, "row column"]:
    size, layout = values.shape[1], jnp.finfo(values.dtype)
    finite = jnp.nan_to_num(lax.stop_gradient(values), nan=layout.max)
    bits = lax.bitcast_convert_type(finite, np.dtype(f"int{layout.bits}"))
    # float32 has no bits to spare, so the turn is a second key. float64 drops the bits that NumPy's form does.
    magnitude = bits & jnp.iinfo(bits.dtype).max & ~(_turn_mask(size) if layout.bits == 64 else 0)
    columns = lax.broadcasted_iota(jnp.int32, values.shape, 1)
    turns = (columns + start.astype(jnp.int32)[:, None]) % size
    # The order of the floats, as integers: among negative values, a greater magnitude or turn comes first.
    keys = [jnp.where(bits < 0, ~key, key) for key in (magnitude, turns)]
    order = lax.sort((*keys, columns), num_keys=2, is_stable=False)[2]
    ranks = jnp.arange(size, dtype=np.min_scalar_type(size))
    return jax.vmap(lambda row: jnp.zeros_like(ranks).at[row].set(ranks, unique_indices=True))(order)


def _turn_mask(size: int) -> int:
    """The fewest low bits that can number ``size`` columns."""
    return (1 << (size - 1).bit_length()) - 1
