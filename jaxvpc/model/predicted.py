"""Predictions, each with the distribution of its observation."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from jaxvpc._numerics.random import fold_in
from jaxvpc.model.residual import Error, PerRecord, Symmetric


class Predicted(eqx.Module):
    value: PerRecord
    endpoint: Int[Array, "..."] | None
    fixed: tuple[Error, ...] | None
    varying: tuple[Error, ...] | None
    """One of the two holds the error of each endpoint. Every number of a varying one is an array like ``value``."""

    @property
    def errors(self) -> tuple[Error, ...]:
        return self.fixed or self.varying or ()

    def map(self, function: Callable[[Array], Array]) -> "Predicted":
        """Rearrange the records."""
        value, endpoint, varying = jax.tree.map(function, (self.value, self.endpoint, self.varying))
        return Predicted(value, endpoint, self.fixed, varying)

    def with_value(self, value: PerRecord) -> "Predicted":
        return Predicted(value, self.endpoint, self.fixed, self.varying)

    def restricted_to(self, wanted: Any, *data: Any) -> tuple[Any, ...]:
        """These records and their data, with values on the others that every error takes, so that those leave no NaN
        in a gradient.
        """
        varying = jax.tree.map(lambda x: jnp.where(wanted, x, lax.stop_gradient(x)), self.varying)
        safe = Predicted(jnp.where(wanted, self.value, 0.5), self.endpoint, self.fixed, varying)
        return safe, *(jnp.where(wanted, x, 1) for x in data)

    def each(self, function: Callable[..., Any], *data: Any) -> Any:
        """``function(error, prediction, *data)``, with each record's own error."""
        if len(self.errors) == 1:
            return function(self.errors[0], self.value, *data)
        result = None
        for index in range(len(self.errors)):
            own = self.endpoint == index
            safe, *values = self.restricted_to(own, *data)
            part = function(safe.errors[index], safe.value, *values)
            result = part if result is None else jax.tree.map(functools.partial(jnp.where, own), part, result)
        return result

    def sample(self, keys: Key[Array, " replicate"]) -> Float[Array, "replicate observation"]:
        """For records that are shaped (replicate, observation), or have one row for all replicates."""
        records = self.map(lambda x: jnp.broadcast_to(x, (len(keys), self.value.shape[1])))

        def one(key: Key[Array, ""], value: PerRecord, endpoint: Any, varying: Any) -> PerRecord:
            count = len(self.errors)
            own = iter([key] if count == 1 else fold_in(key, jnp.arange(count, dtype=jnp.uint32)))
            row = Predicted(value, endpoint, self.fixed, varying)
            return row.each(lambda error, f: jnp.asarray(error.sample(next(own), f), float))

        return jax.vmap(one)(keys, records.value, records.endpoint, records.varying)

    def discrete(self) -> Bool[Array, "..."]:
        """Which records have a discrete outcome."""
        return self.each(lambda error, f: jnp.full(f.shape, error.discrete))

    def moments(self) -> tuple[PerRecord, PerRecord]:
        return self.each(lambda error, f: error.moments(f))

    def standardise(self, y: Any) -> PerRecord:
        return self.each(lambda error, f, y: error.standardise(y, f), y)

    def log_tail(self, y: Any, side: Any) -> PerRecord:
        return self.each(lambda error, f, y, side: error.log_tail(y, f, side), y, side)

    def log_likelihood(self, y: Any, censored: Any) -> PerRecord:
        """The log-density of each value, or the log-probability of its censoring."""
        if censored is None:
            return self.each(lambda error, f, y: error.log_density(y, f), y)
        (exact, value), (beyond, limit) = self.restricted_to(censored == 0, y), self.restricted_to(censored != 0, y)
        return jnp.where(censored == 0, exact.log_likelihood(value, None), beyond.log_tail(limit, censored))

    def symmetric(self) -> tuple[PerRecord, PerRecord]:
        """The slope of the transform under which an error is symmetric, and the SD there. NaN for other errors."""

        def parts(error: Error, f: PerRecord) -> tuple[PerRecord, PerRecord]:
            if not isinstance(error, Symmetric):
                return f * jnp.nan, f * jnp.nan
            return jax.jvp(error.transform, (f,), (jnp.ones_like(f),))[1], error.scale(f)

        return self.each(parts)
