"""Sums and means over replicates, in a loop over tiles whose derivative needs the memory of one tile."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Key, PyTree, UInt32

from jaxvpc._numerics.arrays import as_float
from jaxvpc.model.predicted import Predicted
from jaxvpc.simulation.simulate import Keys, Simulator, numbered
from jaxvpc.summaries.derivatives.form import Cells, Differentiable, Drawn
from jaxvpc.summaries.derivatives.indicators import Spread
from jaxvpc.summaries.derivatives.pilot import pilot_spread

T = TypeVar("T")
Start = UInt32[Array, ""]
"""The number of a tile's first replicate."""


class Terms(NamedTuple):
    """Each replicate's share of a mean, which is the sum of the values over the sum of the weights."""

    value: Cells
    """The summary times its weight. It is NaN if the replicate failed."""
    weight: Cells
    """1, or 0 where the summary is undefined."""
    weight_varies: bool
    """The weight is a likelihood ratio, and so has a derivative."""


def terms_of(
    form: Differentiable,
    spread: Spread | None,
    count: Float[Array, ""],
    simulator: Simulator,
    predicted: Predicted,
    keys: Keys,
) -> Terms:
    """For one tile of a run of ``count`` replicates."""
    y = predicted.sample(keys)
    cells, log_likelihood = form.of_replicates(Drawn(simulator, predicted, y), spread)
    nan_if_failed = jnp.where(jnp.isfinite(y).all(axis=1, keepdims=True), 1.0, jnp.nan)
    value, weight = jnp.where(jnp.isnan(cells), 0.0, cells) * nan_if_failed, (~jnp.isnan(cells)).astype(float)
    if log_likelihood is None:
        return Terms(value, weight, False)
    # The ratio of the likelihood to its present value is 1, and has the right derivatives of every order. Dividing by
    # the weights' sum measures each replicate from the mean, for less noise; n/(n − 1) undoes its own part in that.
    ratio = jnp.exp((log_likelihood - lax.stop_gradient(log_likelihood)) * (count / jnp.maximum(count - 1, 1)))
    return Terms(value * ratio, weight * jnp.where(count > 1, ratio, 1.0), True)


class Sums(NamedTuple):
    """Two pytrees of vectors. Only the first has derivatives."""

    varying: PyTree[Float[Array, " _entry"]]
    constant: PyTree[Float[Array, " _entry"]] = ()


class Tiling(NamedTuple):
    """How many replicates there are, and how many of them are simulated at once."""

    replicates: int
    size: int

    def tile(self, simulator: Simulator, key: Key[Array, ""], start: Start) -> "PredictedTile":
        keys, numbers = numbered(key, start, self.size)
        return PredictedTile(*simulator.predicted(keys, numbers), numbers < self.replicates)

    def add(self, part: Callable[[Start], T]) -> T:
        """The sum of a function over the tiles."""
        part = jax.jit(part)  # So that finding its shapes does not trace it a second time.

        def add(total: T, start: Start) -> tuple[T, None]:
            return jax.tree.map(jnp.add, total, part(start)), None

        starts = jnp.arange(0, self.replicates, self.size, dtype=jnp.uint32)
        return lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(part, starts[0])), starts)[0]


class PredictedTile(NamedTuple):
    """A tile of replicates, short of their residual errors."""

    predicted: Predicted
    keys: Keys
    """From which those are drawn."""
    counted: Bool[Array, " replicate"]
    """False for the padding of the last tile."""


def mean_cells(
    form: Differentiable, simulator: Simulator, key: Key[Array, ""], tiling: Tiling
) -> Float[Array, " cell"]:
    """The mean of each cell, over the replicates in which it is defined."""
    arrays, rest = eqx.partition(form, lambda leaf: isinstance(leaf, jax.Array))

    def sums(
        varied: tuple[Simulator, Differentiable], fixed: tuple[Spread | None, Key[Array, ""]], start: Start
    ) -> Sums:
        (simulator, arrays), (spread, key) = varied, fixed
        predicted, keys, counted = tiling.tile(simulator, key, start)
        count = jnp.asarray(tiling.replicates, float)
        terms = terms_of(eqx.combine(arrays, rest), spread, count, simulator, predicted, keys)
        value, weight = (jnp.where(counted[:, None], x, 0.0).sum(axis=0) for x in (terms.value, terms.weight))
        return Sums((value, weight)) if terms.weight_varies else Sums(value, weight)

    fixed = pilot_spread(form, simulator, key), key
    total, weight = jax.tree.leaves(sum_over_tiles(sums, (simulator, arrays), fixed, tiling))
    return jnp.where(weight > 0, total / jnp.where(weight > 0, weight, 1.0), jnp.nan)


def sum_over_tiles(
    sums: Callable[[PyTree, PyTree, Start], Sums], varied: PyTree, fixed: PyTree, tiling: Tiling
) -> Sums:
    """Add up ``sums(varied, fixed, start)``, with derivatives in ``varied``. Reverse mode keeps only one tile.

    ``sums`` may close over no traced value.
    """

    @eqx.filter_custom_jvp
    def total(varied: PyTree, fixed: PyTree) -> Sums:
        return tiling.add(lambda start: sums(varied, fixed, start))

    @total.def_jvp
    def total_jvp(primals: tuple[PyTree, PyTree], tangents: tuple[PyTree, PyTree]) -> tuple[Sums, Sums]:
        (varied, fixed), (changes, _) = primals, tangents
        moving, still = eqx.partition(varied, jax.tree.map(lambda _, change: change is not None, varied, changes))

        def of_tile(moving: PyTree, start: Start) -> tuple[PyTree, Sums]:
            found = sums(eqx.combine(moving, still), fixed, start)
            return found.varying, found

        totals = total(varied, fixed)
        if max(x.size for x in jax.tree.leaves(totals.varying)) > 1:
            # The backward pass simulates each tile again, rather than keep them all.
            again = jax.checkpoint(lambda moving, start: of_tile(moving, start)[0])
            slopes = tiling.add(lambda start: jax.jvp(lambda x: again(x, start), (moving,), (changes,))[1])
        else:
            # One number's gradient is no larger than the parameters, so each tile can give it at once.
            gradients, totals = tiling.add(lambda start: jax.jacrev(of_tile, has_aux=True)(moving, start))

            def along_changes(_: Array, gradient: PyTree) -> Float[Array, "1"]:
                terms = jax.tree.map(lambda slope, change: (slope[0] * change).sum(), gradient, changes)
                return sum(jax.tree.leaves(terms), jnp.zeros(1))

            slopes = jax.tree.map(along_changes, totals.varying, gradients)
        return totals, Sums(slopes, jax.tree.map(jnp.zeros_like, totals.constant))

    return total(as_float(varied), fixed)
