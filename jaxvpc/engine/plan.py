"""A design as the dosing walk reads it: dense arrays, cut into blocks that fit the cache.

A *lane* holds one or more segments end to end. A *block* is a few lanes, with tables of its own for
regimes, histories and samples. Every array has a leading block axis, which the shapes below leave out,
and a trailing axis of length one that broadcasts over replicates.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Data = Array | np.ndarray


class Doses(NamedTuple):
    """Dose records as written. Compartment 0 marks no dose."""

    amount: Float[Data, "..."]
    compartment: Int[Data, "..."]
    rate: Float[Data, "..."]
    interval: Float[Data, "..."]
    regime: Int[Data, "..."]
    record: Int[Data, "..."]
    duration: Float[Data, "..."] | None
    """Positive where an infusion is stated by its duration. None if the study has no such dose."""


class Steps(NamedTuple):
    """Shaped (event, lane)."""

    fresh: Bool[Data, "..."]
    elapsed: Float[Data, "..."]
    regime: Int[Data, "..."]
    doses: Doses
    end: Bool[Data, "..."]
    back: Float[Data, "..."]
    """For an earlier dose of a steady state, how many intervals before the record it was given."""
    overlap: Float[Data, "..."] | None
    """As in ``Histories``. None unless the model times a steady state's doses."""
    history: Int[Data, "..."]
    """The entry of ``Histories`` to add, or -1."""
    time: Float[Data, "..."] | None


class Clock(NamedTuple):
    """Step times as tick × quantum + remainder, which stays exact in float32. Shaped (event, lane)."""

    tick: Int[Data, "..."]
    remainder: Float[Data, "..."]
    last_tick: Int[Data, "..."]
    """A step moved past this tick comes after the segment's last sample."""
    movable: Bool[Data, "..."]
    quantum: Float[Data, "..."]
    slack: Float[Data, "..."]


class Histories(NamedTuple):
    """Runs of earlier doses to add in closed form; infinitely many repeats are a steady state."""

    doses: Doses
    regime: Int[Data, "..."]
    repeats: Float[Data, "..."]
    overlap: Float[Data, "..."]
    """Where the model times the doses, how many earlier ones have steps of their own; otherwise infinite."""
    limited: Bool[Data, "..."]
    """Those steps do not reach the last sample, so a model that needs more has no prediction."""
    replaces: Bool[Data, "..."]
    """SS 1."""
    constant: Bool[Data, "..."]
    """An infusion with no end."""
    time: Float[Data, "..."] | None


class Sample(NamedTuple):
    """What an observation's own row says."""

    record: Int[Data, "..."]
    time: Float[Data, "..."]
    endpoint: Int[Data, "..."] | None
    covariates: dict[str, Float[Data, "..."]]
    """Those that the residual error reads."""


class Samples(NamedTuple):
    step: Int[Data, "..."]
    """The latest step, as event × lanes + lane."""
    regime: Int[Data, "..."]
    elapsed: Float[Data, "..."] | None
    """The time since that step; None where every sample is a step."""
    own: Sample


class LaneBlock(NamedTuple):
    subject: Int[Data, "..."]
    record: Int[Data, "..."]
    """Each regime's first."""
    covariates: dict[str, Float[Data, "..."]]
    steps: Steps
    clock: Clock | None
    histories: Histories | None
    samples: Samples


class Features(NamedTuple):
    """What the design has, so that code for the rest is left out."""

    boluses: tuple[int, ...]
    infusions: tuple[int, ...]
    """The compartments that receive each."""
    changing: bool
    """Some segment has more than one regime."""
    chained: bool
    """Some step depends on the one before."""
    floating: bool
    """The model's parameters move some steps in time."""
    closed: bool
    tolerance: float
    endpoints: tuple[Any, ...]


class Plan(eqx.Module):
    blocks: LaneBlock
    position: Int[Data, " observation"]
    """Where each observation lies among the samples of all blocks."""
    endpoint: Int[Data, " observation"] | None
    subjects: int = eqx.field(static=True)
    features: Features = eqx.field(static=True)

    def with_values(self, values: Mapping[str, Float[Data, " record"]]) -> "Plan":
        """With other doses or covariates, which may be traced."""

        def pick(columns: dict[str, Any], record: Any) -> dict[str, Any]:
            return {
                name: jnp.asarray(values[name], float)[record] if name in values else x for name, x in columns.items()
            }

        def dosed(part: Any) -> Any:
            if part is None or "AMT" not in values:
                return part
            amount = jnp.asarray(values["AMT"], float)[part.doses.record]
            amount = jnp.where(part.doses.amount > 0, amount * jnp.where(amount < 0, np.nan, 1.0), 0.0)
            return part._replace(doses=part.doses._replace(amount=amount))

        blocks, own = self.blocks, self.blocks.samples.own
        blocks = blocks._replace(
            covariates=pick(blocks.covariates, blocks.record),
            steps=dosed(blocks.steps),
            histories=dosed(blocks.histories),
            samples=blocks.samples._replace(own=own._replace(covariates=pick(own.covariates, own.record))),
        )
        return Plan(blocks, self.position, self.endpoint, self.subjects, self.features) if values else self
