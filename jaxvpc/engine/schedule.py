"""The fewest steps that take a model through a design.

A *regime* is a run of one subject's records on which the covariates that the model reads are constant.
A *step* is a moment at which something changes: a dose starts, an infusion ends, or a regime ends.
"""

from dataclasses import dataclass
from functools import cached_property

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
_HISTORY_COST = 1.5
"""Of summing earlier doses, in steps."""


@dataclass(frozen=True, eq=False)
class Schedule:
    events: pd.DataFrame
    """Steps and samples in order. The columns are described in ``_timeline``."""
    regime: Int[np.ndarray, " record"]
    regime_subject: Int[np.ndarray, " regime"]
    regime_covariates: dict[str, Float[np.ndarray, " regime"]]
    floating: bool
    """The model's parameters move some steps in time, so their order is settled on the device."""
    requirements: Requirements
    endpoint: Int[np.ndarray, " observation"] | None
    sample_covariates: dict[str, Float[np.ndarray, " observation"]]
    records: Records
    """The design's, with a number for every dose's compartment."""

    @cached_property
    def longest(self) -> int:
        """The most events in one segment."""
        return int(np.bincount(self.events["segment"]).max())

    @cached_property
    def steps(self) -> int:
        return int(self.events["step"].sum())


def make_schedule(design: Design, requirements: Requirements) -> Schedule:
    records = suited_records(design, requirements)
    covariates = {name: design.table.complete(name, "by the model") for name in requirements.covariates}
    for column, labels in requirements.occasions:
        covariates[occasion_key(column)] = label_index(design.table, column, labels, "occasions").astype(float)
    changes = np.any([starts(values) for values in (records.subject, *covariates.values())], axis=0)
    changes |= any(by_row for name, by_row in requirements.replaced if name in covariates)
    regime = np.cumsum(changes) - 1

    timed = (records.amount > 0) & (requirements.compartments > 0)
    lagged = timed & requirements.modifies("lag", records.compartment)
    by_rate = (records.rate > 0) & (records.duration == 0)
    stretched = by_rate & (
        requirements.modifies("bioavailability", records.compartment) | ("AMT" in dict(requirements.replaced))
    )
    moving = lagged | (timed & ((records.rate < 0) | stretched))
    floating = bool(moving.any())
    duration = records.duration + records.amount / np.where(by_rate, records.rate, np.inf)

    events = _until_last_sample(_timeline(design, regime))
    if not requirements.compartments:
        events = events[events["sample"]].assign(alone=True, segment=lambda table: np.arange(len(table)))
    if requirements.closed and not floating:
        events = _fold_regular_doses(events, records, duration)
    events = _add_late_starts(*_with_overlap(events, records, design.table, requirements, duration, moving), lagged)
    events = _add_infusion_ends(events, records, None if floating else duration)
    return Schedule(
        _mark_steps(events, floating, requirements.closed),
        regime,
        records.subject[changes],
        {name: values[changes] for name, values in covariates.items()},
        floating,
        requirements,
        endpoint_index(design, requirements),
        {name: design.observations.complete(name, "by the residual error") for name in requirements.sample_covariates},
        records,
    )


def _timeline(design: Design, regime: Int[np.ndarray, " record"]) -> pd.DataFrame:
    records, (record, time, implied) = design.records, design.events
    regime_ends = np.roll(starts(regime) & ~starts(records.segment), -1)
    return pd.DataFrame(
        {
            "record": record,
            "segment": records.segment[record],
            "time": time,
            # The record at the end of an interval governs it.
            "regime": regime[record[next_marked(~implied)]],
            "sample": records.observed[record],
            "boundary": regime_ends[record] & ~implied,
            "start": records.amount[record] > 0,
            "end": False,
            "movable": False,
            # The step owes nothing to the one before.
            "alone": False,
            # The number of earlier doses, one interval apart, whose remains are added in closed form.
            "history": np.where((records.steady[record] > 0) & ~implied, np.inf, 0.0),
            # These three are described in ``Histories`` and ``Steps``.
            "overlap": np.inf,
            "limited": False,
            "back": 0,
        }
    )


def _until_last_sample(events: pd.DataFrame) -> pd.DataFrame:
    sample, segment = events["sample"].to_numpy(), events["segment"].to_numpy()
    upcoming = next_marked(sample)
    return events[sample[upcoming] & (segment[upcoming] == segment)].reset_index(drop=True)


def _fold_regular_doses(events: pd.DataFrame, records: Records, duration: Float[np.ndarray, " record"]) -> pd.DataFrame:
    """Replace each run of ADDL doses that no sample interrupts by its last dose and a count."""
    record = events["record"].to_numpy()
    foldable = events["start"] & (events["history"] == 0) & (duration <= records.interval)[record]
    stops = (events["sample"] | events["boundary"]).cumsum()
    runs = events[foldable].groupby([record[foldable], stops[foldable]], sort=False)
    before, after = (runs.cumcount(ascending=up).reindex(events.index, fill_value=0) for up in (True, False))
    folded = before + after + 1 >= _SHORTEST_FOLD
    walked = events.assign(
        start=events["start"] & ~(folded & (after > 0)),
        history=events["history"].mask(folded & (after == 0), before),
    )
    doses = events[events["start"] | (events["history"] > 0)]
    regimens = doses.drop_duplicates("record")
    if regimens["segment"].duplicated().any() or records.rate[regimens["record"]].any() or events["boundary"].any():
        return walked

    # With one regimen of boluses to a segment, any dose can sum all before it, and no step depends on another.
    needed = events["start"] & np.roll(events["sample"] | ~events["start"], -1)
    earlier = doses.groupby("record").cumcount() + np.where(records.steady[doses["record"]] > 0, np.inf, 0)
    direct = events.assign(start=needed, history=earlier.reindex(events.index).where(needed, 0.0), alone=True)
    walking = walked["start"].sum() + _HISTORY_COST * (walked["history"] > 0).sum()
    return direct if _HISTORY_COST * (direct["history"] > 0).sum() <= walking else walked


def _with_overlap(
    events: pd.DataFrame,
    records: Records,
    table: Table,
    requirements: Requirements,
    duration: Float[np.ndarray, " record"],
    moving: Bool[np.ndarray, " record"],
) -> tuple[pd.DataFrame, Int[np.ndarray, " event"]]:
    """Also, for each steady state, how many of its earlier doses need steps because they may not have run their course.

    Whatever lag and duration the model gives, one earlier dose starts and one ends in each interval at most. So it is
    enough to have steps for as many as there are intervals until the segment's last sample.
    """
    record = events["record"].to_numpy()
    periodic = np.isinf(events["history"].to_numpy()) & (records.amount > 0)[record]
    if not periodic.any():
        return events, np.zeros(len(events), int)
    interval, moves = np.where(periodic, records.interval[record], np.inf), periodic & moving[record]
    cycles = duration[record] / interval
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
    """Without ``duration`` the ends stay at their doses' times, for the device to move."""
    ends = _satellites(events[events["start"] & (records.rate != 0)[events["record"]]], end=True)
    if duration is not None:
        record = ends["record"].to_numpy()
        ends["time"] += np.maximum(duration[record] - ends["back"] * records.interval[record], 0)
    events = pd.concat([events, ends])
    events = events.iloc[np.lexsort((events["time"], events["segment"]))]
    if duration is None:
        return events.reset_index(drop=True)
    regime = events["regime"].to_numpy()[next_marked(~events["end"].to_numpy())]
    return _until_last_sample(events.assign(regime=regime))


def _mark_steps(events: pd.DataFrame, floating: bool, closed: bool) -> pd.DataFrame:
    """Samples are read off the latest step, unless stopping at each is needed or costs less."""
    step = events["start"] | events["end"] | events["boundary"] | (events["history"] > 0)
    between = (events["sample"] & ~step).sum()
    if not closed:
        step |= starts(events["segment"].to_numpy())
    if floating or not closed or (between < events["sample"].sum() / 2 and not events["alone"].any()):
        step |= events["sample"]
    events = events.assign(step=step)[step | events["sample"]]
    return events.assign(step=events["step"] | starts(events["segment"].to_numpy())).reset_index(drop=True)
