"""Predictions, each with the distribution of its observation."""

import functools
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from jaxvpc._numerics.random import fold_in
from jaxvpc.model.residual import Error, PerRecord, PerRecordLike, Symmetric

T = TypeVar("T")

# A prediction and an observation at which every error is finite, a binary one included.
_HARMLESS_PREDICTION, _HARMLESS_OBSERVATION = 0.5, 1


class Predicted(eqx.Module):
    """The predictions of some records, with the methods of ``Error``, which use each record's own error.

    Exactly one of ``fixed`` and ``varying`` is set. It holds one error for each endpoint, or one for them all.

    Attributes:
        value: The predictions, in any layout.
        endpoint: Each record's index among the errors, shaped to broadcast with ``value``. None with one endpoint.
        fixed: Errors whose numbers are the same on every record.
        varying: Errors in which each number is an array like ``value``.
    """

    value: PerRecord
    endpoint: Int[Array, "..."] | None
    fixed: tuple[Error, ...] | None
    varying: tuple[Error, ...] | None

    @property
    def errors(self) -> tuple[Error, ...]:
        return self.fixed or self.varying or ()

    def map(self, function: Callable[[Array], Array]) -> "Predicted":
        """Rearrange the records: apply a transposition, slice or broadcast to every array that follows them."""
        value, endpoint, varying = jax.tree.map(function, (self.value, self.endpoint, self.varying))
        return Predicted(value, endpoint, self.fixed, varying)

    def with_value(self, value: PerRecord) -> "Predicted":
        """The same records and errors, at other predictions."""
        return Predicted(value, self.endpoint, self.fixed, self.varying)

    def restricted_to(self, wanted: Bool[ArrayLike, "..."], y: PerRecordLike) -> "tuple[Predicted, Array]":
        """These predictions and their observations, with harmless values on the records that are not ``wanted``.

        Masking a result is not enough, since a NaN in a record that is masked out still reaches the gradient.
        """
        return self._harmless_except(wanted), jnp.where(wanted, y, _HARMLESS_OBSERVATION)

    def _harmless_except(self, wanted: Bool[ArrayLike, "..."]) -> "Predicted":
        varying = jax.tree.map(lambda x: jnp.where(wanted, x, lax.stop_gradient(x)), self.varying)
        return Predicted(jnp.where(wanted, self.value, _HARMLESS_PREDICTION), self.endpoint, self.fixed, varying)

    def each(self, function: Callable[..., T], *data: PerRecordLike) -> T:
        """Evaluate ``function(error, prediction, *data)`` with each record's own error.

        It is called once for each error, in order, on all the records, and must work elementwise.
        """
        if len(self.errors) == 1:
            return function(self.errors[0], self.value, *data)
        assert self.endpoint is not None

        def with_error(index: int, own: Bool[Array, "..."]) -> T:
            safe = self._harmless_except(own)
            safe_data = [jnp.where(own, x, _HARMLESS_OBSERVATION) for x in data]
            return function(safe.errors[index], safe.value, *safe_data)

        result = with_error(0, self.endpoint == 0)
        for index in range(1, len(self.errors)):
            own = self.endpoint == index
            result = jax.tree.map(functools.partial(jnp.where, own), with_error(index, own), result)
        return result

    def sample(self, keys: Key[Array, " replicate"]) -> Float[Array, "replicate observation"]:
        """Draw one data set for each key. The records are shaped (replicate, observation) or (1, observation)."""
        records = self.map(lambda x: jnp.broadcast_to(x, (len(keys), self.value.shape[1])))

        def one_replicate(
            key: Key[Array, ""], value: PerRecord, endpoint: Int[Array, "..."] | None, varying: tuple[Error, ...] | None
        ) -> PerRecord:
            count = len(self.errors)
            error_keys = iter([key] if count == 1 else fold_in(key, jnp.arange(count, dtype=jnp.uint32)))
            row = Predicted(value, endpoint, self.fixed, varying)
            return row.each(lambda error, f: jnp.asarray(error.sample(next(error_keys), f), float))

        return jax.vmap(one_replicate)(keys, records.value, records.endpoint, records.varying)

    def discrete(self) -> Bool[Array, "..."]:
        """Which records have a discrete outcome."""
        return self.each(lambda error, f: jnp.full(f.shape, error.discrete))

    def moments(self) -> tuple[PerRecord, PerRecord]:
        """The mean and variance of each observation."""
        return self.each(lambda error, f: error.moments(f))

    def standardise(self, y: PerRecordLike) -> PerRecord:
        """The residuals in standard deviations."""
        return self.each(lambda error, f, y: error.standardise(y, f), y)

    def log_tail(self, y: PerRecordLike, side: PerRecordLike) -> PerRecord:
        """log P(Y < y) where ``side`` is -1, and log P(Y > y) where it is 1."""
        return self.each(lambda error, f, y, side: error.log_tail(y, f, side), y, side)

    def log_likelihood(self, y: PerRecordLike, censored: PerRecordLike | None) -> PerRecord:
        """The log-density of each value or, where ``censored`` is -1 or 1, the log-probability of that side of it."""
        if censored is None:
            return self.each(lambda error, f, y: error.log_density(y, f), y)
        exact, value = self.restricted_to(censored == 0, y)
        beyond, limit = self.restricted_to(censored != 0, y)
        return jnp.where(censored == 0, exact.log_likelihood(value, None), beyond.log_tail(limit, censored))

    def symmetric(self) -> tuple[PerRecord, PerRecord]:
        """The slope of ``Symmetric.transform`` at each prediction, and the SD on that scale. NaN for other errors."""

        def slope_and_scale(error: Error, f: PerRecord) -> tuple[PerRecord, PerRecord]:
            if not isinstance(error, Symmetric):
                return f * jnp.nan, f * jnp.nan
            _, slope = jax.jvp(error.transform, (f,), (jnp.ones_like(f),))
            return slope, error.scale(f)

        return self.each(slope_and_scale)
