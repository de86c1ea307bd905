"""A design as the dosing walk reads it: dense arrays, cut into blocks that fit the cache.

``schedule.py`` defines segments, regimes, steps and histories. A *lane* holds one or more segments end to end, and the
walk takes all lanes forward by one step at a time. A *block* is a few lanes, with tables of its own for the regimes,
histories and samples that they use, so every index here is local to its block.

In a ``Plan`` every array has a leading block axis, which the shapes below leave out. The last axis has length 1, and
broadcasts over replicates. Padding is made of valid entries that change nothing, so the walk needs no mask.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxvpc._numerics.either import Either


class Doses(NamedTuple):
    """Dose records as written, one for each step or each history."""

    amount: Float[Either, "*dose 1"]
    compartment: Int[Either, "*dose 1"]
    """0 marks no dose."""
    rate: Float[Either, "*dose 1"]
    """As RATE: 0 for a bolus, and negative where the model gives the rate or the duration."""
    interval: Float[Either, "*dose 1"]
    """II. It is positive even where the record has none, so that it can divide."""
    regime: Int[Either, "*dose 1"]
    """That of the dose's own record, on which its lag and other modifiers are read."""
    record: Int[Either, "*dose 1"]
    """Its row in the study."""
    duration: Float[Either, "*dose 1"] | None
    """Positive where an infusion is stated by its duration. None if the study has no such dose."""


class Steps(NamedTuple):
    """At each step a lane advances by ``elapsed``, takes in a history, and starts a dose or ends an infusion."""

    fresh: Bool[Either, "event lane 1"]
    """The first of a segment: the lane forgets its state. Padding is fresh too."""
    elapsed: Float[Either, "event lane 1"]
    """Since the step before, subtracted on the host in float64. 0 where fresh."""
    regime: Int[Either, "event lane 1"]
    """The one that governs the time up to this step."""
    doses: Doses
    end: Bool[Either, "event lane 1"]
    """The step ends the dose's infusion, and does not start it."""
    back: Float[Either, "event lane 1"]
    """For an earlier dose of a steady state, how many intervals before the record it was given. Otherwise 0."""
    overlap: Float[Either, "event lane 1"] | None
    """As in ``Histories``. None unless the model times a steady state's doses."""
    history: Int[Either, "event lane 1"]
    """The entry of ``Histories`` to take in, or -1."""
    time: Float[Either, "event lane 1"] | None
    """TIME, for equations that read it. None for the closed forms."""


class Clock(NamedTuple):
    """The steps' nominal times, for sorting them on the device once the model has delayed some.

    A time is tick × quantum + remainder, which stays exact in float32. Ticks rise along a whole lane, with a gap
    between its segments, so one sort orders the lane and moves no step into another segment.
    """

    tick: Int[Either, "event lane 1"]
    remainder: Float[Either, "event lane 1"]
    last_tick: Int[Either, "event lane 1"]
    """A step moved past this tick comes after the segment's last sample."""
    movable: Bool[Either, "event lane 1"]
    """The model may delay this step."""
    quantum: Float[Either, ""]
    """The length of a tick: a power of two."""
    slack: Float[Either, ""]
    """Times this close are one time."""


class Histories(NamedTuple):
    """Runs of earlier doses, one interval apart, whose remains are summed in one step."""

    doses: Doses
    regime: Int[Either, "history 1"]
    """The one that governs the whole run."""
    repeats: Float[Either, "history 1"]
    """The number of doses. Infinitely many are a steady state."""
    overlap: Float[Either, "history 1"]
    """Where the model times the doses, how many earlier ones have steps of their own; otherwise infinite."""
    limited: Bool[Either, "history 1"]
    """Those steps do not reach the last sample, so a model that needs more has no prediction."""
    replaces: Bool[Either, "history 1"]
    """The sum takes the place of the state (SS 1), and is not added to it."""
    constant: Bool[Either, "history 1"]
    """An infusion with no end."""
    time: Float[Either, "history 1"] | None
    """As in ``Steps``."""


class Sample(NamedTuple):
    """What an observation's own row says. The walk's ``read`` gets these as single numbers."""

    record: Int[Either, "*sample"]
    time: Float[Either, "*sample"]
    endpoint: Int[Either, "*sample"] | None
    """Its place among the model's endpoints; None if the model has one for all."""
    covariates: dict[str, Float[Either, "*sample"]]
    """Those that the residual error reads."""


class Samples(NamedTuple):
    """Where each observation is read off the walk."""

    step: Int[Either, "sample 1"]
    """The latest step, as event × lanes + lane."""
    regime: Int[Either, "sample 1"]
    elapsed: Float[Either, "sample 1"] | None
    """The time since that step; None where every sample is a step."""
    own: Sample


class LaneBlock(NamedTuple):
    """All that is needed to walk some lanes. The first three fields are its table of regimes."""

    subject: Int[Either, "regime 1"]
    record: Int[Either, "regime 1"]
    """Each regime's first row in the study."""
    covariates: dict[str, Float[Either, "regime 1"]]
    steps: Steps
    clock: Clock | None
    """None if the host has settled the order of the steps."""
    histories: Histories | None
    samples: Samples


class Features(NamedTuple):
    """What the design and the model have, so that code for the rest is left out of the kernel."""

    boluses: tuple[int, ...]
    """The compartments that receive a bolus."""
    infusions: tuple[int, ...]
    """The compartments that receive an infusion."""
    changing: bool
    """Some segment has more than one regime."""
    chained: bool
    """Some step depends on the one before, so the steps must be taken in turn."""
    floating: bool
    """The model's parameters move some steps in time."""
    closed: bool
    """The model is a closed form."""
    tolerance: float
    """The relative error of a prediction, beyond rounding."""
    endpoints: tuple[Hashable, ...]
    """The labels of the model's endpoints; none if it has one for all observations."""


_Dosed = TypeVar("_Dosed", Steps, Histories)
_ByRecord = Mapping[str, Float[Either, " record"]]


class Plan(eqx.Module):
    """A packed schedule. Its arrays are a kernel's arguments, so studies of one shape share their kernels."""

    blocks: LaneBlock
    position: Int[Either, " observation"]
    """Each observation's *slot*: its place among the samples of all blocks, padding included."""
    endpoint: Int[Either, " observation"] | None
    """As in ``Sample``."""
    subjects: int = eqx.field(static=True)
    features: Features = eqx.field(static=True)

    def with_values(self, values: _ByRecord) -> "Plan":
        """With other doses (AMT) or covariates for the study's rows, which may be traced."""
        if not values:
            return self
        blocks, own = self.blocks, self.blocks.samples.own
        own = own._replace(covariates=_with_covariates(own.covariates, own.record, values))
        blocks = blocks._replace(
            covariates=_with_covariates(blocks.covariates, blocks.record, values),
            steps=_with_amounts(blocks.steps, values),
            histories=None if blocks.histories is None else _with_amounts(blocks.histories, values),
            samples=blocks.samples._replace(own=own),
        )
        return Plan(blocks, self.position, self.endpoint, self.subjects, self.features)


def _with_covariates(
    covariates: dict[str, Float[Either, "*row"]], record: Int[Either, "*row"], values: _ByRecord
) -> dict[str, Float[Either, "*row"]]:
    return {name: jnp.asarray(values[name], float)[record] if name in values else x for name, x in covariates.items()}


def _with_amounts(part: _Dosed, values: _ByRecord) -> _Dosed:
    """Only what was a dose takes an amount, and a negative one gives NaN."""
    if "AMT" not in values:
        return part
    amount = jnp.asarray(values["AMT"], float)[part.doses.record]
    amount = jnp.where(part.doses.amount > 0, amount * jnp.where(amount < 0, np.nan, 1.0), 0.0)
    return part._replace(doses=part.doses._replace(amount=amount))
