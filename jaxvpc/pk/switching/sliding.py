"""Motion along a switch that both sides push towards, as when zero-order elimination outruns what comes in.

The state stays on the edge, under the blend of the two sides' rates that keeps it there (Filippov, 1988).
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.stepping.field import Field, Gauges, Lanes, Parameters, States, finite
from jaxvpc.pk.switching.excursions import PerSwitch

_STRAYING = 1e-3
"""A switch has left its edge if the blend moves its operand by this share of the two sides' difference."""


@dataclass(frozen=True, eq=False)
class SlidingField(Field):
    """A field that keeps sliding states on their edges. In a lane whose mode has no edge, it is the plain field."""

    @property
    def pattern(self) -> set[tuple[int, int]]:
        return super().pattern | {(i, j) for i in self.switches.affected for j in range(self.size)}

    def __call__(self, parameters: Parameters, time: Lanes, y: States) -> States:
        own, other, share, _ = self._blend(parameters, time, y)
        affected = self.switches.affected
        return tuple(
            jnp.where(share == 0, x, x + share * (other[i] - x)) if i in affected else x for i, x in enumerate(own)
        )

    def gauges(self, parameters: Parameters, time: Lanes, y: States) -> Gauges:
        """The gauge of the edge follows the other side's share of the blend, which must stay between 0 and 1."""
        assert self.mode is not None
        gauges, on_edge = super().gauges(parameters, time, y), self.mode.edge != 0
        (share, contrast), (speed, _) = self.along(
            lambda time, y: self._blend(parameters, time, y)[2:], gauges.flow, time, y
        )
        # Switches that met their edges together may be one written twice. If not, one blend cannot hold them all.
        straying = jnp.abs(gauges.rate) > _STRAYING * jnp.abs(contrast)
        return gauges._replace(
            below=jnp.where(on_edge, jnp.where(straying, np.nan, share[None]), gauges.below),
            above=jnp.where(on_edge, 1 - share[None], gauges.above),
            rate=jnp.where(on_edge, speed[None], gauges.rate),
            crossed=jnp.where(on_edge, straying | ~((share >= 0) & (share <= 1))[None], gauges.crossed),
        )

    def rounding(self, parameters: Parameters, time: Lanes, y: States) -> States:
        """Of each blended rate, in which the two sides cancel."""
        own, other, _, _ = self._blend(parameters, time, y)
        return tuple(epsilon() * finite(jnp.abs(a - b)) for a, b in zip(own, other, strict=True))

    def _blend(self, parameters: Parameters, time: Lanes, y: States) -> tuple[States, States, Lanes, PerSwitch]:
        """The two sides' rates, the other side's share, and how differently the sides move each switch's operand."""
        assert self.mode is not None
        edge = self.mode.edge
        own, other = (self.rates(parameters, time, y, held) for held in (self.mode.held, self.mode.other))
        first, second = (
            self.along(lambda time, y: self.room(parameters, time, y)[0], flow, time, y)[1] for flow in (own, other)
        )
        outward, inward = (jnp.where(edge != 0, edge * speed, 0.0).sum(axis=0) for speed in (first, second))
        share = outward / jnp.where(outward == inward, 1.0, outward - inward)
        return own, other, share, first - second
