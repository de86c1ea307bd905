"""Whether a value lies past a threshold, in two forms that have a derivative."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxvpc.model.predicted import Predicted
from jaxvpc.model.residual import Error

Tile = Float[Array, "replicate observation"]
PerUnit = Float[Array, "replicate unit"]
_WIDTH = 0.05
"""Of a smoothed step, in SDs of what it is a step in."""


class Spread(NamedTuple):
    """How much the values that are counted vary. It is measured once, and serves every replicate."""

    sd: Float[Array, "1 unit"]
    log_sd: Float[Array, "1 unit"]
    """That of their logarithms, or NaN where some are not positive."""
    noisy: Bool[Array, "1 unit"] | None = None
    """For records: the residual error alone blurs a threshold by more than a smoothed step would."""

    @classmethod
    def of(cls, values: PerUnit) -> Self:
        """From the values of a few data sets. It has no derivative."""

        def sd(x: PerUnit) -> Float[Array, "1 unit"]:
            # A unit that does not vary, as in a single data set, takes the SD of all units together.
            own, pooled = jnp.nanstd(x, axis=0, keepdims=True), jnp.nanstd(x)
            return jnp.where(own > 0, own, jnp.where(pooled > 0, pooled, 1.0))

        values = lax.stop_gradient(values)
        positive = (values > 0).all(axis=0, keepdims=True)
        return cls(sd(values), jnp.where(positive, sd(jnp.log(jnp.where(positive, values, jnp.nan))), jnp.nan))

    @classmethod
    def of_records(cls, predicted: Predicted, y: Tile) -> Self:
        """From a few replicates and their predictions, which tell the residual error from the effects."""
        between, within = (x.var(axis=0, keepdims=True) for x in (predicted.value, y - predicted.value))
        return cls.of(y)._replace(noisy=within > _WIDTH**2 * between)


def with_slope_of(value: Float[Array, "*shape"], other: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """``value``, which has no derivative of its own, with that of ``other``."""
    return value + (other - lax.stop_gradient(other))


def smoothed_step(values: PerUnit, threshold: PerUnit | float, direction: int, spread: Spread) -> PerUnit:
    """1 past the threshold, with the derivative of a sigmoid. That is on the log scale, where there is one."""
    logs = ~jnp.isnan(spread.log_sd) & (threshold > 0)
    positive = logs & (values > 0)
    ratio = jnp.log(jnp.where(positive, values, 1.0) / jnp.where(positive, threshold, 1.0))
    gap = jnp.where(logs, ratio, jnp.where(jnp.isnan(values), 0.0, values - threshold))
    sigmoid = jax.nn.sigmoid(direction * gap / (_WIDTH * jnp.where(logs, spread.log_sd, spread.sd)))
    return with_slope_of((direction * (values - threshold) > 0).astype(float), sigmoid)


def probability_past(
    predicted: Predicted, y: Tile, threshold: ArrayLike, direction: int, spread: Spread | None
) -> Tile:
    """Each record's probability, given the effects, of lying above a threshold (``direction`` 1) or below it (-1).

    With little residual error that is itself a step, and ``smoothed_step`` stands in, as for an error without ``cdf``.
    """
    assert spread is not None
    threshold = jnp.broadcast_to(jnp.asarray(threshold, float), y.shape)
    # All values are past an infinite threshold, or none is.
    finite, at_infinity = jnp.isfinite(threshold), (direction * threshold < 0).astype(float)
    threshold = jnp.where(finite, threshold, 1.0)
    past = smoothed_step(y, threshold, direction, spread)
    if all(type(error).cdf is not Error.cdf for error in predicted.errors):
        blurred = predicted.discrete() | jnp.asarray(spread.noisy)
        safe, level = predicted.restricted_to(blurred, threshold)
        past = jnp.where(blurred, jnp.exp(safe.log_tail(level, jnp.full(y.shape, float(direction)))), past)
    return jnp.where(finite, past, at_infinity)
