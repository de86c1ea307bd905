"""The fewest steps that take a model through a design.

- A *segment* is a stretch of one subject's records that owes nothing to earlier doses. A reset or SS 1 begins another.
- A *regime* is a run of one subject's records on which the covariates that the model reads are constant.
- A *step* is a moment at which something changes: a dose starts, an infusion ends, or a regime ends.
- A *history* is a run of earlier doses, one interval apart, that a step sums at once.

The schedule is a table of events, which each function below rewrites in turn. When it is done:

- the events are in the order of their segments, and of their nominal times within those;
- each observation is one sample, in the order of the record axis;
- each segment begins with a step and has a sample, and nothing is kept that comes after its last one;
- between two steps, the regime and the infusion rates are constant.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxvpc.engine.requirements import Requirements, endpoint_index, suited_records
from jaxvpc.model.occasions import occasion_key
from jaxvpc.study.endpoints import label_index
from jaxvpc.study.events import MAX_DOSES, next_marked, repeat_index
from jaxvpc.study.records import Records
from jaxvpc.study.study import Design
from jaxvpc.study.table import Table, starts

DEFAULT_OVERLAP = 100
"""Where the model times a steady state's doses, the most earlier ones that are followed one by one."""
_SHORTEST_FOLD = 4
"""Fewer doses in a row are quicker to walk than to sum."""
_HISTORY_COST = 1.5
"""Of summing earlier doses, in steps."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """What happens to each subject, and when. It is made on the host in float64, and serves any backend."""

    events: pd.DataFrame
    """Steps and samples in order. ``_timeline`` describes the columns, to which ``_mark_steps`` adds ``step``."""
    regime: Int[np.ndarray, " record"]
    regime_subject: Int[np.ndarray, " regime"]
    regime_covariates: dict[str, Float[np.ndarray, " regime"]]
    floating: bool
    """The model's parameters move some steps in time, so they are sorted on the device."""
    requirements: Requirements
    endpoint: Int[np.ndarray, " observation"] | None
    """Each observation's place among the model's endpoints; None if it has one for all."""
    sample_covariates: dict[str, Float[np.ndarray, " observation"]]
    """Those that the residual error reads."""
    records: Records
    """The design's, with a number for every dose's compartment."""

    @cached_property
    def longest(self) -> int:
        """The most events in one segment."""
        return int(np.bincount(self.events["segment"]).max())

    @cached_property
    def steps(self) -> int:
        """How many events are steps."""
        return int(self.events["step"].sum())


class _Timing(NamedTuple):
    """When each record's dose enters, as far as that is known without the model's parameters."""

    lagged: Bool[np.ndarray, " record"]
    """The model decides when it starts."""
    moving: Bool[np.ndarray, " record"]
    """The model decides when it starts, or when it ends."""
    duration: Float[np.ndarray, " record"]
    """Of the infusion as it is written; 0 for a bolus, and where the model gives the rate or the duration."""


def make_schedule(design: Design, requirements: Requirements) -> Schedule:
    """Schedule a design for any model that has these requirements. Raises if the design does not meet them."""
    records = suited_records(design, requirements)
    covariates = {name: design.table.complete(name, "by the model") for name in requirements.covariates}
    for column, labels in requirements.occasions:
        covariates[occasion_key(column)] = label_index(design.table, column, labels, "occasions").astype(float)
    new_regime = np.any([starts(values) for values in (records.subject, *covariates.values())], axis=0)
    if any(by_row for name, by_row in requirements.replaced if name in covariates):
        new_regime[:] = True  # The values are not known yet, and may differ on every row.
    regime = np.cumsum(new_regime) - 1
    timing = _timing(records, requirements)
    floating = bool(timing.moving.any())

    events = _until_last_sample(_timeline(design, regime))
    if not requirements.compartments:
        # Nothing is carried from one sample to the next, so each is a segment.
        events = events[events["sample"]].assign(alone=True, segment=lambda table: np.arange(len(table)))
    if requirements.closed and not floating:
        events = _fold_regular_doses(events, records, timing.duration)
    events, unfinished = _with_overlap(events, records, design.table, requirements, timing)
    events = _add_late_starts(events, unfinished, timing.lagged)
    events = _add_infusion_ends(events, records, None if floating else timing.duration)
    return Schedule(
        events=_mark_steps(events, floating, requirements.closed),
        regime=regime,
        regime_subject=records.subject[new_regime],
        regime_covariates={name: values[new_regime] for name, values in covariates.items()},
        floating=floating,
        requirements=requirements,
        endpoint=endpoint_index(design, requirements),
        sample_covariates={
            name: design.observations.complete(name, "by the residual error") for name in requirements.sample_covariates
        },
        records=records,
    )


def _timing(records: Records, requirements: Requirements) -> _Timing:
    given = (records.amount > 0) & (requirements.compartments > 0)
    lagged = given & requirements.modifies("lag", records.compartment)
    # An infusion that keeps its rate lasts longer as its amount grows.
    by_rate = (records.rate > 0) & (records.duration == 0)
    scaled = requirements.modifies("bioavailability", records.compartment) | ("AMT" in dict(requirements.replaced))
    open_ended = given & ((records.rate < 0) | (by_rate & scaled))
    duration = records.duration + records.amount / np.where(by_rate, records.rate, np.inf)
    return _Timing(lagged, lagged | open_ended, duration)


def _timeline(design: Design, regime: Int[np.ndarray, " record"]) -> pd.DataFrame:
    """An event for each record and each ADDL dose."""
    records, (record, time, implied) = design.records, design.events
    regime_ends = np.roll(starts(regime) & ~starts(records.segment), -1)
    return pd.DataFrame(
        {
            # The study's row that the event comes from.
            "record": record,
            "segment": records.segment[record],
            # The nominal time, before any delay that the model gives.
            "time": time,
            # That of the time up to the event. As in NONMEM, the record at the end of an interval governs it.
            "regime": regime[record[next_marked(~implied)]],
            "sample": records.observed[record],
            # A regime ends here, within its segment.
            "boundary": regime_ends[record] & ~implied,
            # The record's dose starts here, or its infusion ends.
            "start": records.amount[record] > 0,
            "end": False,
            # The model may delay it.
            "movable": False,
            # The step owes nothing to the one before.
            "alone": False,
            # The number of earlier doses that it sums. Infinitely many are a steady state.
            "history": np.where((records.steady[record] > 0) & ~implied, np.inf, 0.0),
            # For the doses of a steady state that have yet to run their course: see ``Histories`` and ``Steps``.
            "overlap": np.inf,
            "limited": False,
            "back": 0,
        }
    )


def _until_last_sample(events: pd.DataFrame) -> pd.DataFrame:
    """Drop the events that no sample of their segment follows."""
    sample, segment = events["sample"].to_numpy(), events["segment"].to_numpy()
    upcoming = next_marked(sample)
    return events[sample[upcoming] & (segment[upcoming] == segment)].reset_index(drop=True)


def _fold_regular_doses(events: pd.DataFrame, records: Records, duration: Float[np.ndarray, " record"]) -> pd.DataFrame:
    """For a closed form, replace runs of ADDL doses by histories, in whichever of two ways costs less."""
    walked, direct = _fold_between_samples(events, records, duration), _fold_from_the_start(events, records)
    if direct is None:
        return walked
    cost_of_walking = walked["start"].sum() + _HISTORY_COST * (walked["history"] > 0).sum()
    return direct if _HISTORY_COST * (direct["history"] > 0).sum() <= cost_of_walking else walked


def _fold_between_samples(
    events: pd.DataFrame, records: Records, duration: Float[np.ndarray, " record"]
) -> pd.DataFrame:
    """Replace each run of one record's doses that no sample or new regime interrupts by its last dose and a count."""
    record = events["record"].to_numpy()
    foldable = events["start"] & (events["history"] == 0) & (duration <= records.interval)[record]
    stops = (events["sample"] | events["boundary"]).cumsum()
    runs = events[foldable].groupby([record[foldable], stops[foldable]], sort=False)
    before, after = (runs.cumcount(ascending=up).reindex(events.index, fill_value=0) for up in (True, False))
    folded = before + after + 1 >= _SHORTEST_FOLD
    return events.assign(
        start=events["start"] & ~(folded & (after > 0)),
        history=events["history"].mask(folded & (after == 0), before),
    )


def _fold_from_the_start(events: pd.DataFrame, records: Records) -> pd.DataFrame | None:
    """Let the dose before each sample sum all that came before it, so that no step depends on another.

    None unless each segment has one regime, and one regimen of boluses.
    """
    doses = events[events["start"] | (events["history"] > 0)]
    regimens = doses.drop_duplicates("record")
    if regimens["segment"].duplicated().any() or records.rate[regimens["record"]].any() or events["boundary"].any():
        return None
    needed = events["start"] & np.roll(events["sample"] | ~events["start"], -1)
    earlier = doses.groupby("record").cumcount() + np.where(records.steady[doses["record"]] > 0, np.inf, 0)
    return events.assign(start=needed, history=earlier.reindex(events.index).where(needed, 0.0), alone=True)


def _with_overlap(
    events: pd.DataFrame, records: Records, table: Table, requirements: Requirements, timing: _Timing
) -> tuple[pd.DataFrame, Int[np.ndarray, " event"]]:
    """Count each steady state's earlier doses that need steps, because they may not have run their course.

    Whatever lag and duration the model gives, one earlier dose starts and one ends in each interval at most. So it is
    enough to have steps for as many as there are intervals until the segment's last sample.

    Returns:
        The events with ``overlap`` and ``limited`` filled in, and that count for each.
    """
    record = events["record"].to_numpy()
    periodic = np.isinf(events["history"].to_numpy()) & (records.amount > 0)[record]
    if not periodic.any():
        return events, np.zeros(len(events), int)
    interval, moves = np.where(periodic, records.interval[record], np.inf), periodic & timing.moving[record]
    cycles = timing.duration[record] / interval
    horizon = (events.groupby("segment")["time"].transform("max") - events["time"]).to_numpy()
    enough = np.floor(horizon / interval + 1e-3) + 1  # The margin is for a sample that ends an interval, to rounding.
    most = np.floor(2 * cycles) + DEFAULT_OVERLAP
    for compartment, given in requirements.overlap:
        most[records.compartment[record] == compartment] = given
    counts = np.where(moves, np.minimum(enough, most), np.maximum(np.ceil(cycles) - 1, 0))
    by_record = np.bincount(record, counts, len(records.time))
    table.refuse(
        (np.cumsum(by_record) > MAX_DOSES) & (by_record > 0),
        lambda i: (
            f"{by_record[i]:,.0f} infusions overlap at this steady state, which takes the study past "
            f"{MAX_DOSES:,} doses. Check AMT, RATE and II."
        ),
    )
    return events.assign(overlap=np.where(moves, counts, np.inf), limited=moves & (most < enough)), counts.astype(int)


def _satellites(parents: pd.DataFrame, **columns: object) -> pd.DataFrame:
    """Rows that belong to the same dose as their parents, and do nothing else."""
    blank = {"sample": False, "boundary": False, "start": False, "history": 0.0, "movable": True}
    return parents.assign(**(blank | columns))  # type: ignore[arg-type]


def _add_late_starts(
    events: pd.DataFrame, counts: Int[np.ndarray, " event"], lagged: Bool[np.ndarray, " record"]
) -> pd.DataFrame:
    """Give lagged doses, and the unfinished doses of a steady state, rows of their own."""
    record = events["record"].to_numpy()
    late = events["start"] & lagged[record]
    parent, back = repeat_index(counts)
    parts = [
        events.assign(start=events["start"] & ~late),
        _satellites(events.iloc[parent], start=True, back=back),
        _satellites(events[late], start=True),
    ]
    return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)


def _add_infusion_ends(
    events: pd.DataFrame, records: Records, duration: Float[np.ndarray, " record"] | None
) -> pd.DataFrame:
    """Give the end of each infusion a row. Without ``duration`` it stays at its dose's time, for the device to move."""
    ends = _satellites(events[events["start"] & (records.rate != 0)[events["record"]]], end=True)
    if duration is not None:
        record = ends["record"].to_numpy()
        ends["time"] += np.maximum(duration[record] - ends["back"] * records.interval[record], 0)
    events = pd.concat([events, ends])
    events = events.iloc[np.lexsort((events["time"], events["segment"]))]
    if duration is None:
        return events.reset_index(drop=True)
    # An end has moved away from its dose, into the regime of the next event that is no end.
    regime = events["regime"].to_numpy()[next_marked(~events["end"].to_numpy())]
    return _until_last_sample(events.assign(regime=regime))


def _mark_steps(events: pd.DataFrame, floating: bool, closed: bool) -> pd.DataFrame:
    """Add the column ``step``, and drop the events that are neither a step nor a sample."""
    step = events["start"] | events["end"] | events["boundary"] | (events["history"] > 0)
    # A closed form's samples can be read off the latest step. That costs each of them another advance, so it does not
    # pay if most are steps anyway. A solver cannot do it, and where steps move, the latest is not known here.
    mostly_steps = (events["sample"] & ~step).sum() < events["sample"].sum() / 2
    if floating or not closed or (mostly_steps and not events["alone"].any()):
        step |= events["sample"]
    if not closed:  # Its state may change before any dose, so it must start at the segment's first record.
        step |= starts(events["segment"].to_numpy())
    events = events.assign(step=step)[step | events["sample"]]
    return events.assign(step=events["step"] | starts(events["segment"].to_numpy())).reset_index(drop=True)
