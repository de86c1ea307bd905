"""Put steps in order when the model's parameters decide their times."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxvpc._numerics.arrays import epsilon, lookup, materialise
from jaxvpc.engine.plan import Clock

T = TypeVar("T")
Keyed = tuple[Array, ...]
_EXCHANGE_ROUNDS = 8


class Order(NamedTuple):
    source: Int[Array, "event lane replicate"]
    """The step that comes at each place, as event × lanes + lane."""
    elapsed: Float[Array, "event lane replicate"]

    def arrange(self, fields: T) -> T:
        return materialise(lookup(materialise(jax.tree.map(flatten, fields)), self.source))

    def places(self) -> Int[Array, "step replicate"]:
        """The inverse of ``source``."""
        source = flatten(self.source)
        place, column = (lax.broadcasted_iota(source.dtype, source.shape, axis) for axis in (0, 1))
        return jnp.zeros_like(source).at[source, column].set(place, unique_indices=True, mode="promise_in_bounds")

    def governing(self, clock: Clock) -> Int[Array, "event lane replicate"]:
        """For each place, the next step that keeps its nominal time: its regime governs the interval."""
        events, lanes, _ = self.source.shape
        place, lane = (lax.broadcasted_iota(jnp.int32, self.source.shape, axis) for axis in (0, 1))
        upcoming = lax.cummin(jnp.where(self.arrange(clock.movable), events - 1, place), reverse=True)
        return lookup(flatten(self.source), upcoming * lanes + lane)


def flatten(array: Array) -> Array:
    """(event, lane, replicate, ...) to (step, replicate, ...)."""
    return array.reshape(-1, *array.shape[2:])


def _descents(keyed: Keyed) -> Array:
    tick, remainder, _ = keyed
    return (tick[:-1] > tick[1:]) | ((tick[:-1] == tick[1:]) & (remainder[:-1] > remainder[1:]))


def _exchange(keyed: Keyed, first: int) -> Keyed:
    """Order each pair of neighbours, from the ``first`` on."""
    stop = first + (len(keyed[0]) - first) // 2 * 2
    if stop == first:
        return keyed
    pairs = jax.tree.map(lambda x: x[first:stop].reshape(-1, 2, *x.shape[1:]), keyed)
    swap = materialise(jax.vmap(_descents)(pairs))
    return jax.tree.map(
        lambda x, pair: x.at[first:stop].set(jnp.where(swap, pair[:, ::-1], pair).reshape(-1, *x.shape[1:])),
        keyed,
        pairs,
    )


def _sort(keyed: Keyed) -> Keyed:
    """A stable sort by the first two arrays. Most steps move a place or two, which exchanges do many times faster."""
    _, keyed = lax.while_loop(
        lambda state: (state[0] < _EXCHANGE_ROUNDS) & _descents(state[1]).any(),
        lambda state: (state[0] + 1, _exchange(materialise(_exchange(state[1], 0)), 1)),
        (0, keyed),
    )
    return lax.cond(_descents(keyed).any(), lambda x: lax.sort(x, dimension=0, num_keys=2), lambda x: x, keyed)


def order_steps(clock: Clock, delay: Float[Array, "event lane replicate"], fresh: Array) -> Order:
    """Sort each lane by time. A delayed step that falls on a record's time, to rounding, comes before it."""
    offset = delay + clock.remainder
    tolerance = 8 * epsilon() * (offset + clock.quantum) + clock.slack
    key = lax.stop_gradient(clock.remainder + jnp.maximum(delay - tolerance, delay / 2))
    carry = jnp.minimum(jnp.floor(key / clock.quantum), (clock.last_tick - clock.tick + 1).astype(key.dtype))
    tick = carry.astype(jnp.int32) + clock.tick
    events, lanes, _ = delay.shape
    step = jnp.broadcast_to(jnp.arange(events * lanes, dtype=jnp.int32).reshape(events, lanes, 1), tick.shape)
    tick, _, source = _sort((tick, key - carry * clock.quantum, step))

    nominal, offset, tolerance = Order(source, offset).arrange((clock.tick, offset, tolerance))
    ticks = (nominal - jnp.roll(nominal, 1, axis=0)).astype(offset.dtype)
    elapsed = ticks * clock.quantum + (offset - jnp.roll(offset, 1, axis=0))
    simultaneous = elapsed < 2 * jnp.maximum(tolerance, jnp.roll(tolerance, 1, axis=0))
    elapsed -= lax.stop_gradient(jnp.where(simultaneous, elapsed, 0.0))
    return Order(source, jnp.where(fresh | (tick > clock.last_tick), 0.0, elapsed))
