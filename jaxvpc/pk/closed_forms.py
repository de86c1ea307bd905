"""One-, two- and three-compartment models."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.exact.eigenvalues import disposition_rates
from jaxvpc.pk.exact.mammillary import Mammillary
from jaxvpc.pk.states import arguments_of
from jaxvpc.pk.structure import Amounts, Batched, Dosing, Outputs, Parameter, Structure, in_range, scalar


class _ClosedForm(Structure):
    """A central compartment with an optional depot, and the peripheral ones that a subclass lists."""

    cl: Parameter
    v: Parameter
    _: KW_ONLY
    ka: Parameter | None = None
    dosing: Mapping[int, Dosing] = eqx.field(default_factory=dict)
    output: Callable[..., Outputs] | None = None
    closed = True
    _peripherals: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The fields that hold each peripheral compartment's clearance and volume."""

    @property
    def compartments(self) -> int:
        depots = 0 if self.ka is None else 1
        return depots + 1 + len(self._peripherals)

    def parameters(self) -> dict[str, Float[Array, ""]]:
        names = ["cl", "v", *(name for pair in self._peripherals for name in pair)]
        if self.ka is not None:
            names.append("ka")
        return {name: scalar(name, getattr(self, name)) for name in names}

    def prediction(self, observed: Batched | Amounts, time: Float[Array, ""]) -> Outputs:
        assert not isinstance(observed, tuple), "A closed form shows its concentration alone."
        if self.output is None:
            return observed
        return self.output(time, observed) if arguments_of(self.output) > 1 else self.output(observed)

    def system(self) -> Mammillary:
        values = self.parameters()
        valid = in_range("v", values["v"])
        for name, value in values.items():
            valid &= in_range(name, value)
        # Every prediction is multiplied by this, so it carries the NaN of any parameter that is out of range.
        per_volume = jnp.where(valid, 1.0, jnp.nan) / values["v"]
        elimination = values["cl"] * per_volume
        # A return flow too slow to show in any digit keeps the rates positive and distinct at Q = 0.
        floor = lax.stop_gradient(epsilon() ** 1.5 * (elimination + epsilon()))
        outward, inward = [], []
        for number, (clearance, volume) in enumerate(self._peripherals, 1):
            q, vp, least = values[clearance], values[volume], number * floor
            # A Q that is positive and below the floor is raised in both directions, which keeps the ratio of volumes.
            shortfall = lax.stop_gradient(jnp.where(q > 0, jnp.maximum(least * vp - q, 0), 0.0))
            outward.append((q + shortfall) * per_volume)
            inward.append(jnp.where(q < least * vp, least, q / vp))
        rates, scales = disposition_rates(elimination, tuple(outward), tuple(inward))
        return Mammillary(
            absorption=values.get("ka"),
            outflow=sum(outward, elimination),
            outward=tuple(outward),
            inward=tuple(inward),
            rates=rates,
            scales=scales,
            per_volume=per_volume,
        )


class OneCompartment(_ClosedForm):
    """Linear elimination from one compartment (NONMEM's ADVAN1 and ADVAN2, TRANS2). Predicts the concentration.

    A volume that is not positive, or another parameter that is negative, makes the predictions NaN.

    Args:
        cl: Clearance (CL).
        v: Central volume (V).
        ka: First-order absorption rate (KA). With it compartment 1 is the depot and 2 is central;
            without it 1 is central.
        dosing: Dose modifiers by compartment number.
        output: A function of the concentration to predict instead, such as ``jnp.log``. It may return
            a dict by endpoint, and may take the time first: ``output(t, concentration)``.
    """


class TwoCompartment(_ClosedForm):
    """A central and a peripheral compartment (NONMEM's ADVAN3 and ADVAN4, TRANS4). Predicts the concentration.

    Args:
        cl: Clearance (CL).
        v: Central volume (V1; with a depot, V2).
        q: The clearance between the two compartments (Q). It may be 0.
        vp: Peripheral volume (V2; with a depot, V3).
        ka: First-order absorption rate (KA). With it the compartments are depot, central and peripheral, from 1;
            without it 1 is central.
        dosing: Dose modifiers by compartment number.
        output: A function of the central concentration to predict instead, as in ``OneCompartment``.
    """

    q: Parameter
    vp: Parameter
    _peripherals = (("q", "vp"),)


class ThreeCompartment(_ClosedForm):
    """A central and two peripheral compartments (NONMEM's ADVAN11 and ADVAN12, TRANS4). Predicts the concentration.

    Args:
        cl: Clearance (CL).
        v: Central volume (V1; with a depot, V2).
        q: The clearance to and from the first peripheral compartment (Q2; with a depot, Q3).
        vp: Its volume (V2; with a depot, V3).
        q2: The clearance to and from the second peripheral compartment (Q3; with a depot, Q4).
        vp2: Its volume (V3; with a depot, V4).
        ka: First-order absorption rate (KA). With it compartment 1 is the depot and 2 is central; without it 1 is
            central. The peripheral ones follow.
        dosing: Dose modifiers by compartment number.
        output: A function of the central concentration to predict instead, as in ``OneCompartment``.
    """

    q: Parameter
    vp: Parameter
    q2: Parameter
    vp2: Parameter
    _peripherals = (("q", "vp"), ("q2", "vp2"))
