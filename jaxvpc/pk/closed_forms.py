"""One-, two- and three-compartment models."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.exact.eigenvalues import disposition_rates
from jaxvpc.pk.exact.mammillary import Mammillary
from jaxvpc.pk.states import arguments_of
from jaxvpc.pk.structure import Dosing, Parameter, Structure, in_range, scalar


class _ClosedForm(Structure):
    cl: Parameter
    v: Parameter
    _: KW_ONLY
    ka: Parameter | None = None
    dosing: Mapping[int, Dosing] = eqx.field(default_factory=dict)
    output: Callable[..., Any] | None = None
    closed = True
    _peripherals: ClassVar[tuple[tuple[str, str], ...]] = ()

    @property
    def compartments(self) -> int:
        return (self.ka is not None) + 1 + len(self._peripherals)

    def parameters(self) -> dict[str, Array]:
        names = [
            "cl",
            "v",
            *(name for pair in self._peripherals for name in pair),
            *["ka"] * (self.ka is not None),
        ]
        return {name: scalar(name, getattr(self, name)) for name in names}

    def prediction(self, observed: Float[Array, ""], time: Float[Array, ""]) -> Any:
        if self.output is None:
            return observed
        return self.output(time, observed) if arguments_of(self.output) > 1 else self.output(observed)

    def system(self) -> Mammillary:
        p = self.parameters()
        valid = in_range("v", p["v"])
        for name, value in p.items():
            valid &= in_range(name, value)
        per_volume = jnp.where(valid, 1.0, jnp.nan) / p["v"]
        elimination = p["cl"] * per_volume
        # A return flow too slow to show in any digit keeps the rates positive and distinct at Q = 0.
        floor = lax.stop_gradient(epsilon() ** 1.5 * (elimination + epsilon()))
        outward: tuple[Array, ...] = ()
        inward: tuple[Array, ...] = ()
        for i, (q, vp) in enumerate((p[q], p[vp]) for q, vp in self._peripherals):
            least = (i + 1) * floor
            shortfall = lax.stop_gradient(jnp.where(q > 0, jnp.maximum(least * vp - q, 0), 0.0))
            outward += ((q + shortfall) * per_volume,)
            inward += (jnp.where(q < least * vp, least, q / vp),)
        rates, scales = disposition_rates(elimination, outward, inward)
        return Mammillary(p.get("ka"), sum(outward, elimination), outward, inward, rates, scales, per_volume)


class OneCompartment(_ClosedForm):
    """Linear elimination from one compartment (NONMEM's ADVAN1 and ADVAN2). Predicts the concentration.

    Args:
        cl: Clearance.
        v: Central volume.
        ka: First-order absorption rate. With it compartment 1 is the depot and 2 is central;
            without it 1 is central.
        dosing: Dose modifiers by compartment number.
        output: A function of the concentration to predict instead, such as ``jnp.log``. It may return
            a dict by endpoint, and may take the time first: ``output(t, concentration)``.
    """


class TwoCompartment(_ClosedForm):
    """As ``OneCompartment``, with a peripheral volume ``vp`` that exchanges at clearance ``q`` (ADVAN3, 4)."""

    q: Parameter
    vp: Parameter
    _peripherals = (("q", "vp"),)


class ThreeCompartment(_ClosedForm):
    """As ``TwoCompartment``, with a second peripheral volume ``vp2`` at clearance ``q2`` (ADVAN11, 12)."""

    q: Parameter
    vp: Parameter
    q2: Parameter
    vp2: Parameter
    _peripherals = (("q", "vp"), ("q2", "vp2"))
