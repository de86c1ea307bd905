"""Lay a schedule out as a ``Plan``, so that one long subject does not pad the rest."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxvpc.engine.plan import Clock, Doses, Features, Histories, LaneBlock, Plan, Sample, Samples, Steps
from jaxvpc.engine.schedule import Schedule
from jaxvpc.study.events import TIME_TOLERANCE
from jaxvpc.study.table import starts

_TICKS_PER_LANE = 2**22
_PADDING_TICK = 2**30
_ANY_INTERVAL = 24.0
"""A constant infusion repeats over any interval, and a solver finds its steady state best over a long one."""


class _Grid:
    """Scatters flat values to fixed places in a padded array."""

    def __init__(self, shape: tuple[int, ...], *index: np.ndarray) -> None:
        self.shape, self.index = shape, index

    @classmethod
    def by_block(cls, block: Int[np.ndarray, " item"], blocks: int) -> "_Grid":
        slot = pd.Series(block).groupby(block).cumcount().to_numpy()
        return cls((blocks, int(slot.max()) + 1), block, slot)

    def __call__(self, values: Any, fill: Any = 0) -> np.ndarray:
        values = np.asarray(values)
        padded = np.full(self.shape, fill, np.int32 if values.dtype.kind == "i" else values.dtype)
        padded[self.index] = values
        return padded[..., None]


class _Regimes:
    """Each block's own table of the regimes that it uses."""

    def __init__(self, block: np.ndarray, regime: np.ndarray, blocks: int) -> None:
        self.stride = int(regime.max()) + 1
        self.keys = np.unique(block * self.stride + regime)
        owner, used = np.divmod(self.keys, self.stride)
        self.grid = _Grid.by_block(owner, blocks)
        self.table = self.grid(used, fill=used[starts(owner), None])

    def local(self, block: np.ndarray, regime: Any) -> Int[np.ndarray, " item"]:
        return self.grid.index[1][np.searchsorted(self.keys, block * self.stride + np.asarray(regime))]


def fill_lanes(
    lengths: Int[np.ndarray, " segment"],
) -> tuple[Int[np.ndarray, " segment"], Int[np.ndarray, " segment"]]:
    """Each segment's lane and offset, by first fit in decreasing order into lanes as long as the longest."""
    order = np.argsort(lengths, kind="stable")
    sizes, cursor, left = np.unique(lengths[order], return_index=True, return_counts=True)
    lane, offset = np.empty_like(lengths), np.empty_like(lengths)
    used = 0
    while left.any():
        # Fill one lane, then make as many like it as the remaining segments allow.
        room, pattern = sizes[-1], np.zeros_like(left)
        while (fitting := np.flatnonzero((sizes <= room) & (left > 0) & (pattern == 0))).size:
            size = int(fitting[-1])
            pattern[size] = min(left[size], room // sizes[size])
            room -= pattern[size] * sizes[size]
        kinds = np.flatnonzero(pattern)
        copies, filled = int((left[kinds] // pattern[kinds]).min()), 0
        for size in kinds.tolist():
            taken = np.arange(copies * pattern[size])
            segments = order[cursor[size] + taken]
            lane[segments] = used + taken // pattern[size]
            offset[segments] = filled + taken % pattern[size] * sizes[size]
            filled += pattern[size] * sizes[size]
        cursor, left, used = cursor + copies * pattern, left - copies * pattern, used + copies
    return lane, offset


def pack(schedule: Schedule, width: int) -> Plan:
    """Pack into blocks of at most ``width`` lanes."""
    events, requirements, records = schedule.events, schedule.requirements, schedule.records
    is_step, is_sample = events["step"].to_numpy(), events["sample"].to_numpy()
    steps, samples = events[is_step], events[is_sample]
    fresh = starts(steps["segment"].to_numpy())
    segment = np.cumsum(fresh) - 1
    lengths = np.bincount(segment)
    lane, offset = fill_lanes(lengths)
    row = (offset - np.flatnonzero(fresh))[segment] + np.arange(len(steps))
    latest_step = np.cumsum(is_step) - 1

    # Dealing the lanes out by their number of samples evens out the blocks' tables.
    lanes = int(lane.max()) + 1
    blocks = -(-lanes // width)
    load = np.bincount(lane[segment[latest_step[is_sample]]], minlength=lanes)
    column, block = np.divmod(np.argsort(np.argsort(load, kind="stable"))[lane[segment]], blocks)
    grid = _Grid((blocks, int(lengths.max()), int(column.max()) + 1), block, row, column)

    event_block = block[latest_step]
    used = np.r_[events["regime"], schedule.regime[events["record"]]]
    regimes = _Regimes(np.tile(event_block, 2), used, blocks)

    def doses(grid: _Grid, rows: pd.DataFrame, active: Any) -> Doses:
        record = rows["record"].to_numpy()
        return Doses(
            grid(records.amount[record] * active),
            grid(records.compartment[record] * active),
            grid(records.rate[record] * active),
            grid(np.where(records.interval[record] > 0, records.interval[record], _ANY_INTERVAL), fill=1.0),
            grid(regimes.local(grid.index[0], schedule.regime[record])),
            grid(record),
            grid(records.duration[record] * active) if records.duration.any() else None,
        )

    histories, history_slot = None, np.full(len(steps), -1)
    if (carried := steps["history"].to_numpy() > 0).any():
        table, rows = _Grid.by_block(block[carried], blocks), steps[carried]
        history_slot[carried] = table.index[1]
        histories = Histories(
            doses(table, rows, True),
            table(regimes.local(block[carried], rows["regime"])),
            table(rows["history"], fill=1.0),
            table(rows["overlap"], fill=np.inf),
            table(rows["limited"]),
            table(records.steady[rows["record"]] == 1, fill=True),
            table(records.amount[rows["record"]] == 0),
            None if requirements.closed else table(rows["time"]),
        )

    time, regime = steps["time"].to_numpy(), steps["regime"].to_numpy()
    anchor = latest_step[is_sample]
    readings = _Grid.by_block(block[anchor], blocks)
    first = np.unique(block[anchor], return_index=True)[1]

    def padded(values: np.ndarray) -> np.ndarray:
        """With each block's first sample, whose prediction is no less finite than the rest."""
        return readings(values, fill=values[first, None])

    dosed = records.compartment[events["record"]] * (events["start"] | (events["history"] > 0)).to_numpy()
    infused = records.rate[events["record"]] != 0
    return Plan(
        LaneBlock(
            subject=schedule.regime_subject[regimes.table].astype(np.int32),
            record=np.flatnonzero(starts(schedule.regime))[regimes.table].astype(np.int32),
            covariates={name: values[regimes.table] for name, values in schedule.regime_covariates.items()},
            steps=Steps(
                fresh=grid(fresh, fill=True),
                elapsed=grid(np.where(fresh, 0.0, time - np.roll(time, 1))),
                regime=grid(regimes.local(block, regime)),
                doses=doses(grid, steps, (steps["start"] | steps["end"]).to_numpy()),
                end=grid(steps["end"]),
                back=grid(steps["back"].astype(float)),
                overlap=grid(steps["overlap"], fill=np.inf) if np.isfinite(steps["overlap"]).any() else None,
                history=grid(history_slot, fill=-1),
                time=None if requirements.closed else grid(time),
            ),
            clock=_clock(grid, steps, segment, lane, offset) if schedule.floating else None,
            histories=histories,
            samples=Samples(
                padded((row * grid.shape[2] + column)[anchor]),
                padded(regimes.local(block[anchor], samples["regime"])),
                None if is_step[is_sample].all() else padded(samples["time"].to_numpy() - time[anchor]),
                Sample(
                    padded(samples["record"].to_numpy()),
                    padded(samples["time"].to_numpy()),
                    None if schedule.endpoint is None else padded(schedule.endpoint),
                    {name: padded(values) for name, values in schedule.sample_covariates.items()},
                ),
            ),
        ),
        position=np.ravel_multi_index(readings.index, readings.shape).astype(np.int32),
        endpoint=None if schedule.endpoint is None else schedule.endpoint.astype(np.int32),
        subjects=int(records.subject.max()) + 1,
        features=Features(
            boluses=tuple(np.unique(dosed[(dosed > 0) & ~infused]).tolist()),
            infusions=tuple(np.unique(dosed[(dosed > 0) & infused]).tolist()),
            changing=bool((starts(regime) & ~fresh).any()),
            chained=not steps["alone"].all(),
            floating=schedule.floating,
            closed=requirements.closed,
            tolerance=requirements.tolerance,
            endpoints=requirements.endpoints,
        ),
    )


def _clock(grid: _Grid, steps: pd.DataFrame, segment: np.ndarray, lane: np.ndarray, offset: np.ndarray) -> Clock:
    """Give each lane one rising time axis, with a gap of two ticks between its segments."""
    time = steps["time"].to_numpy()
    first = starts(segment)
    since = time - time[first][segment]
    span = since[np.roll(first, -1)]
    quantum = 2.0 ** np.ceil(np.log2(max(np.bincount(lane, span).max(), 1e-12) / _TICKS_PER_LANE))
    tick, remainder = np.divmod(since, quantum)
    length = pd.Series(span // quantum + 1).astype(int)  # A remainder may round up to a whole tick.
    last = (length + 2).iloc[np.argsort(offset, kind="stable")].groupby(pd.Series(lane)).cumsum().sort_index()
    return Clock(
        tick=grid(tick.astype(int) + (last - length).to_numpy()[segment], fill=_PADDING_TICK),
        remainder=grid(remainder),
        last_tick=grid(last.to_numpy()[segment], fill=_PADDING_TICK),
        movable=grid(steps["movable"]),
        quantum=np.full(grid.shape[0], quantum),
        slack=np.full(grid.shape[0], TIME_TOLERANCE * np.abs(time).max()),
    )
