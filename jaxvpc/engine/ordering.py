"""Put steps in order when the model's parameters decide their times."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxvpc._numerics.arrays import epsilon, lookup, materialise
from jaxvpc._numerics.either import Either
from jaxvpc.engine.plan import Clock

T = TypeVar("T")
_Keyed = tuple[Array, ...]
"""Each step's tick, its remainder and its own number, with the steps of a lane on the first axis."""
_EXCHANGE_ROUNDS = 8
"""After this many, a full sort takes over."""


class Order(NamedTuple):
    """The order in which each lane's steps happen in each replicate."""

    source: Int[Array, "event lane replicate"]
    """The step that comes at each place, as event × lanes + lane."""
    elapsed: Float[Array, "event lane replicate"]
    """The time from the place before."""

    def arrange(self, fields: T) -> T:
        """Arrays with a value for each step, put in this order."""
        return materialise(lookup(materialise(jax.tree.map(flatten, fields)), self.source))

    def places(self) -> Int[Array, "step replicate"]:
        """The place at which each step comes: the inverse of ``source``."""
        source = flatten(self.source)
        place, column = (lax.broadcasted_iota(source.dtype, source.shape, axis) for axis in (0, 1))
        return jnp.zeros_like(source).at[source, column].set(place, unique_indices=True, mode="promise_in_bounds")

    def governing(self, clock: Clock) -> Int[Array, "event lane replicate"]:
        """For each place, the next step that keeps its nominal time: its regime governs the interval."""
        events, lanes, _ = self.source.shape
        place, lane = (lax.broadcasted_iota(jnp.int32, self.source.shape, axis) for axis in (0, 1))
        upcoming = lax.cummin(jnp.where(self.arrange(clock.movable), events - 1, place), reverse=True)
        return lookup(flatten(self.source), upcoming * lanes + lane)


def flatten(array: Shaped[Either, "outer inner *rest"]) -> Shaped[Array, "both *rest"]:
    """Merge the first two axes, as (event, lane) into event × lanes + lane."""
    return jnp.asarray(array).reshape(-1, *array.shape[2:])


def _descents(keyed: _Keyed) -> Bool[Array, "pair ..."]:
    """Where a step is later than the one that follows it."""
    tick, remainder, _ = keyed
    return (tick[:-1] > tick[1:]) | ((tick[:-1] == tick[1:]) & (remainder[:-1] > remainder[1:]))


def _exchange(keyed: _Keyed, first: int) -> _Keyed:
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


def _sort(keyed: _Keyed) -> _Keyed:
    """A stable sort by the first two arrays. Most steps move a place or two, which exchanges do many times faster."""
    _, keyed = lax.while_loop(
        lambda state: (state[0] < _EXCHANGE_ROUNDS) & _descents(state[1]).any(),
        lambda state: (state[0] + 1, _exchange(materialise(_exchange(state[1], 0)), 1)),
        (0, keyed),
    )
    return lax.cond(_descents(keyed).any(), lambda x: lax.sort(x, dimension=0, num_keys=2), lambda x: x, keyed)


def order_steps(clock: Clock, delay: Float[Array, "event lane replicate"], fresh: Bool[Array, "event lane 1"]) -> Order:
    """Sort each lane by time. A delayed step that falls on a record's time, to rounding, comes before it."""
    offset = delay + clock.remainder
    tolerance = 8 * epsilon() * (offset + clock.quantum) + clock.slack
    # The sort sees each delay a little short, but never 0, so a delayed step stays after its own record.
    key = lax.stop_gradient(clock.remainder + jnp.maximum(delay - tolerance, delay / 2))
    # Whole ticks go from the remainder to the tick, but no further than the gap after the segment.
    carry = jnp.minimum(jnp.floor(key / clock.quantum), (clock.last_tick - clock.tick + 1).astype(key.dtype))
    tick = carry.astype(jnp.int32) + clock.tick
    events, lanes, _ = delay.shape
    step = jnp.broadcast_to(jnp.arange(events * lanes, dtype=jnp.int32).reshape(events, lanes, 1), tick.shape)
    tick, _, source = _sort((tick, key - carry * clock.quantum, step))

    # The lengths come from the true delays, with the ticks subtracted as integers.
    nominal, offset, tolerance = Order(source, offset).arrange((clock.tick, offset, tolerance))
    ticks = (nominal - jnp.roll(nominal, 1, axis=0)).astype(offset.dtype)
    elapsed = ticks * clock.quantum + (offset - jnp.roll(offset, 1, axis=0))
    simultaneous = elapsed < 2 * jnp.maximum(tolerance, jnp.roll(tolerance, 1, axis=0))
    # Steps that coincide are 0 apart, and their distance keeps its derivative.
    elapsed -= lax.stop_gradient(jnp.where(simultaneous, elapsed, 0.0))
    return Order(source, jnp.where(fresh | (tick > clock.last_tick), 0.0, elapsed))
