"""The operations that jump, each computed with its outcome held, and with the room that is left before it changes."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxvpc.pk.switching.terms import Term, constant

SwitchOutcome = Float[Array, "..."]
"""A truth value, a count or an index, as a float so that all kinds fit in one array."""
Choose = Callable[[slice, Float[Array, " part"]], Float[Array, " part"]]
"""From some switches' places among all of them, and their outcomes at this point, to the outcomes to use."""
_STOPS_PER_WAVE = 8
"""Between so many, the values and slopes at a step's ends tell what a sum of waves did within it."""


class Switch(NamedTuple):
    """An operation whose outcome is constant while its operand stays between two edges. Its arrays are flat."""

    outcome: SwitchOutcome
    """What it gives at this point, if the switches before it are held."""
    used: SwitchOutcome
    """What the rest of the formula is given in its place."""
    below: Float[Array, " part"]
    above: Float[Array, " part"]
    """How far the operand is inside each edge of the outcome that is used."""
    reads_state: bool
    linear: bool
    """The operand is linear in time, so the moment of the next change is known."""
    sudden: bool
    """What follows a change may be much faster than what came before."""


class Holder:
    """Collects the switches of one evaluation, in the order in which they are met."""

    def __init__(self, choose: Choose) -> None:
        self.switches: list[Switch] = []
        self._choose, self._count = choose, 0
        self._marked: set[Term] = set()
        self._stops: dict[Term, int] = {}

    def compare(self, difference: Term, outcome: Array, true_above: bool = True) -> Array:
        """The held form of the truth value ``outcome``, which depends on the side of 0 that ``difference`` is on."""

        def room(used: SwitchOutcome) -> tuple[Array, Array]:
            return jnp.where((used > 0) == true_above, difference.array, -difference.array), jnp.asarray(np.inf)

        return self._hold(difference, outcome, room) > 0

    def sign(self, x: Term) -> Term:
        """The held sign of x: −1, 0 or 1."""
        zero = x.array * 0  # NaN has no sign.
        up, down = self.compare(x, x.array > 0), self.compare(x, x.array < 0, true_above=False)
        return constant(up.astype(float) - down.astype(float) + lax.stop_gradient(zero))

    def floor(self, x: Term, width: Term | None = None, sudden: bool = True) -> Term:
        """The held number of whole widths in x."""
        width = width or constant(1.0)
        if width.moves:
            x, width = x / width, constant(1.0)

        def beyond(count: Array) -> Array:
            return ((x - constant(count * width.base)) / width).array

        whole = jnp.floor(x.base / width.base)
        if x.drift is not None:
            # The widths in the drift are counted apart, so that its digits are not lost against a large base.
            whole += jnp.floor(beyond(whole))
        return constant(self._hold(x, whole, lambda used: (beyond(used), -beyond(used + 1)), sudden))

    def truncate(self, x: Term) -> Term:
        """x rounded towards zero, and held."""
        side = constant(jnp.where(self.compare(x, x.array >= 0), 1.0, -1.0))
        return side * self.floor(side * x)

    def search(self, table: Array, x: Term, place: Array) -> Array:
        """The held form of ``place``, which is where x would go in the sorted table."""
        edges = jnp.concatenate([jnp.array([-np.inf]), jnp.asarray(table, float), jnp.array([np.inf])])

        def room(used: SwitchOutcome) -> tuple[Array, Array]:
            index = used.astype(int)
            return (x - constant(edges[index])).array, (constant(edges[index + 1]) - x).array

        return self._hold(x, place, room).astype(place.dtype)

    def search_moving(self, table: Term, x: Term, place: Array) -> Array:
        """As ``search``, in a table that moves too: the number of its entries that x has passed."""
        shape = (*place.shape, len(table.array))
        entries = table.mapped(lambda values: jnp.broadcast_to(values, shape))
        sought = x.mapped(lambda values: jnp.broadcast_to(jnp.asarray(values, float)[..., None], shape))
        passed = lax.broadcasted_iota(place.dtype, shape, place.ndim) < place[..., None]
        return self.compare(sought - entries, passed).sum(axis=-1, dtype=place.dtype)

    def ranks(self, x: Term, axis: int) -> Array:
        """Numbers in the held order of x along the axis, ties included: the pairs won, less those lost."""
        last = x.mapped(lambda values: jnp.moveaxis(values, axis, -1))
        first, second = np.triu_indices(last.array.shape[-1], 1)
        a, b = last.mapped(lambda values: values[..., first]), last.mapped(lambda values: values[..., second])
        wins, losses = self.compare(a - b, a.array > b.array), self.compare(a - b, a.array < b.array, true_above=False)
        score = wins.astype(float) - losses.astype(float)
        ranks = jnp.zeros(last.array.shape).at[..., first].add(score).at[..., second].add(-score)
        return jnp.moveaxis(ranks, -1, axis).astype(x.array.dtype)

    def largest(self, x: Term, axis: int, place: Array) -> Array:
        """The held form of ``place``, which is that of the largest value along the axis."""

        def room(used: SwitchOutcome) -> tuple[Array, Array]:
            chosen = lax.broadcasted_iota(used.dtype, x.array.shape, axis) == jnp.expand_dims(used, axis)
            lead = jnp.where(chosen, x.array, 0.0).sum(axis) - jnp.where(chosen, -np.inf, x.array).max(axis)
            return lead, jnp.asarray(np.inf)

        return self._hold(x, place, room).astype(place.dtype)

    def mark_zero(self, x: Term) -> None:
        """Stop where x passes through 0, though nothing jumps there: at a corner, or the middle of a smooth pulse."""
        if x not in self._marked:
            self._marked.add(x)
            self.compare(x, x.array >= 0)

    def mark_waves(self, x: Term, stops: int) -> None:
        """Stop this often in each period of the waves that x reads, and so at their peaks and troughs."""
        for phase in x.phases:
            if self._stops.get(phase, 0) < stops:
                self._stops[phase] = stops
                self.floor(phase, constant(2 * np.pi / stops), sudden=False)

    def _hold(
        self, operand: Term, outcome: Array, room: Callable[[SwitchOutcome], tuple[Array, Array]], sudden: bool = True
    ) -> SwitchOutcome:
        """Record a switch, and return the outcome to use.

        ``room`` gives, for an outcome, how far the operand is above its lower edge and below its upper one.
        """
        self.mark_waves(operand, _STOPS_PER_WAVE)
        outcome = lax.stop_gradient(outcome.astype(float))
        places = slice(self._count, self._count + outcome.size)
        self._count += outcome.size
        used = self._choose(places, outcome.ravel())
        shaped = used.reshape(outcome.shape)
        below, above = (jnp.broadcast_to(x, outcome.shape).astype(float).ravel() for x in room(shaped))
        sudden = sudden and operand.reads_time
        self.switches.append(Switch(outcome.ravel(), used, below, above, operand.reads_state, operand.linear, sudden))
        return shaped
