"""Copy a schedule into the padded arrays of a ``Plan``.

All blocks have one shape, so that one loop walks them. The walk computes the padding like anything else and no result
reads it. But a NaN there would reach a gradient, so each fill below is harmless or a copy of a real value.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Shaped

from jaxvpc.engine.lanes import place_steps
from jaxvpc.engine.plan import Clock, Doses, Features, Histories, LaneBlock, Plan, Sample, Samples, Steps
from jaxvpc.engine.schedule import Schedule
from jaxvpc.study.events import TIME_TOLERANCE
from jaxvpc.study.table import starts

_TICKS_PER_LANE = 2**22
"""Few enough that float32 holds any difference of ticks exactly."""
_PADDING_TICK = 2**30
"""Sorts after every step."""
_ANY_INTERVAL = 24.0
"""A constant infusion repeats over any interval, and a solver finds its steady state best over a long one."""


def pack(schedule: Schedule, width: int) -> Plan:
    """Pack into blocks of at most ``width`` lanes."""
    packer = _Packer(schedule, width)
    regimes = packer.regimes.table
    histories, history_entry = packer.pack_histories()
    samples, position = packer.pack_samples()
    blocks = LaneBlock(
        subject=schedule.regime_subject[regimes].astype(np.int32),
        record=np.flatnonzero(starts(schedule.regime))[regimes].astype(np.int32),
        covariates={name: values[regimes] for name, values in schedule.regime_covariates.items()},
        steps=packer.pack_steps(history_entry),
        clock=packer.pack_clock() if schedule.floating else None,
        histories=histories,
        samples=samples,
    )
    return Plan(
        blocks,
        position=position,
        endpoint=None if schedule.endpoint is None else schedule.endpoint.astype(np.int32),
        subjects=int(schedule.records.subject.max()) + 1,
        features=packer.features(),
    )


class _Grid:
    """Scatters one value for each item to its place in a padded array, whose first axis is the block."""

    def __init__(self, shape: tuple[int, ...], *index: Int[np.ndarray, " item"]) -> None:
        self.shape, self.index = shape, index

    @classmethod
    def by_block(cls, block: Int[np.ndarray, " item"], blocks: int) -> "_Grid":
        """A table for each block, which lists that block's items in their order."""
        entry = pd.Series(block).groupby(block).cumcount().to_numpy()
        return cls((blocks, int(entry.max()) + 1), block, entry)

    def __call__(
        self, values: Shaped[np.ndarray, " item"] | pd.Series, fill: float | np.ndarray = 0
    ) -> Shaped[np.ndarray, "block ... 1"]:
        values = np.asarray(values)
        padded = np.full(self.shape, fill, np.int32 if values.dtype.kind == "i" else values.dtype)
        padded[self.index] = values
        return padded[..., None]


class _Regimes:
    """Each block's own ``table`` of the regimes that it uses, padded with its first."""

    def __init__(self, block: Int[np.ndarray, " use"], regime: Int[np.ndarray, " use"], blocks: int) -> None:
        # A pair of block and regime is coded as one number, so that a sorted search finds it.
        self._stride = int(regime.max()) + 1
        self._pairs = np.unique(block * self._stride + regime)
        owner, used = np.divmod(self._pairs, self._stride)
        self._grid = _Grid.by_block(owner, blocks)
        self.table = self._grid(used, fill=used[starts(owner), None])

    def entry(
        self, block: Int[np.ndarray, " item"], regime: Int[np.ndarray, " item"] | pd.Series
    ) -> Int[np.ndarray, " item"]:
        """Where these regimes are in these blocks' tables."""
        return self._grid.index[1][np.searchsorted(self._pairs, block * self._stride + np.asarray(regime))]


class _Packer:
    """Decides where everything goes, and then makes each part of a ``LaneBlock``."""

    def __init__(self, schedule: Schedule, width: int) -> None:
        events = schedule.events
        is_step, is_sample = events["step"].to_numpy(), events["sample"].to_numpy()
        self.schedule, self.records, self.closed = schedule, schedule.records, schedule.requirements.closed
        self.steps, self.samples = events[is_step], events[is_sample]
        self.fresh = starts(self.steps["segment"].to_numpy())
        # Each segment starts with a step, so an event's latest step is in its own segment, and so in its block.
        latest = np.cumsum(is_step) - 1
        self.sampled = latest[is_sample]
        self.placed = placed = place_steps(self.fresh, self.sampled, width)
        self.blocks = placed.shape[0]
        self.grid = _Grid(placed.shape, placed.block, placed.row, placed.column)
        # An event uses the regime that governs the time up to it, and that of its own record for a dose's modifiers.
        used = np.r_[events["regime"], schedule.regime[events["record"]]]
        self.regimes = _Regimes(np.tile(placed.block[latest], 2), used, self.blocks)

    def _doses(self, grid: _Grid, record: Int[np.ndarray, " item"], active: Bool[np.ndarray, " item"]) -> Doses:
        """The doses of these records, and no dose where not ``active``."""
        records, interval = self.records, self.records.interval[record]

        def of_active(column: Shaped[np.ndarray, " record"]) -> Shaped[np.ndarray, "block ... 1"]:
            return grid(np.where(active, column[record], 0))

        return Doses(
            amount=of_active(records.amount),
            compartment=of_active(records.compartment),
            rate=of_active(records.rate),
            interval=grid(np.where(interval > 0, interval, _ANY_INTERVAL), fill=1.0),
            regime=grid(self.regimes.entry(grid.index[0], self.schedule.regime[record])),
            record=grid(record),
            duration=of_active(records.duration) if records.duration.any() else None,
        )

    def pack_steps(self, history_entry: Int[np.ndarray, " step"]) -> Steps:
        """The rows of each lane. Those after its last segment are fresh, take no time and give no dose."""
        steps, grid = self.steps, self.grid
        time = steps["time"].to_numpy()
        return Steps(
            fresh=grid(self.fresh, fill=True),
            elapsed=grid(np.where(self.fresh, 0.0, time - np.roll(time, 1))),
            regime=grid(self.regimes.entry(self.placed.block, steps["regime"])),
            doses=self._doses(grid, steps["record"].to_numpy(), (steps["start"] | steps["end"]).to_numpy()),
            end=grid(steps["end"]),
            back=grid(steps["back"].astype(float)),
            overlap=grid(steps["overlap"], fill=np.inf) if np.isfinite(steps["overlap"]).any() else None,
            history=grid(history_entry, fill=-1),
            time=None if self.closed else grid(time),
        )

    def pack_histories(self) -> tuple[Histories | None, Int[np.ndarray, " step"]]:
        """Each block's table of histories, if the study has any, and each step's entry there or -1."""
        has_history, entry = self.steps["history"].to_numpy() > 0, np.full(len(self.steps), -1)
        if not has_history.any():
            return None, entry
        block, rows = self.placed.block[has_history], self.steps[has_history]
        table, record = _Grid.by_block(block, self.blocks), rows["record"].to_numpy()
        entry[has_history] = table.index[1]
        histories = Histories(
            doses=self._doses(table, record, np.ones(len(record), bool)),
            regime=table(self.regimes.entry(block, rows["regime"])),
            repeats=table(rows["history"], fill=1.0),
            overlap=table(rows["overlap"], fill=np.inf),
            limited=table(rows["limited"]),
            replaces=table(self.records.steady[record] == 1, fill=True),
            constant=table(self.records.amount[record] == 0),
            time=None if self.closed else table(rows["time"]),
        )
        return histories, entry

    def pack_samples(self) -> tuple[Samples, Int[np.ndarray, " observation"]]:
        """Each block's table of samples, and each observation's slot among all of them."""
        schedule, samples, placed = self.schedule, self.samples, self.placed
        block, time = placed.block[self.sampled], samples["time"].to_numpy()
        table = _Grid.by_block(block, self.blocks)
        first = np.unique(block, return_index=True)[1]  # Every segment has a sample, so every block has.

        def padded(values: Shaped[np.ndarray, " observation"]) -> Shaped[np.ndarray, "block sample 1"]:
            """With each block's first sample, whose prediction is no less finite than the rest."""
            return table(values, fill=values[first, None])

        own = Sample(
            record=padded(samples["record"].to_numpy()),
            time=padded(time),
            endpoint=None if schedule.endpoint is None else padded(schedule.endpoint),
            covariates={name: padded(values) for name, values in schedule.sample_covariates.items()},
        )
        packed = Samples(
            step=padded((placed.row * placed.shape[2] + placed.column)[self.sampled]),
            regime=padded(self.regimes.entry(block, samples["regime"])),
            elapsed=None if samples["step"].all() else padded(time - self.steps["time"].to_numpy()[self.sampled]),
            own=own,
        )
        return packed, np.ravel_multi_index(table.index, table.shape).astype(np.int32)

    def pack_clock(self) -> Clock:
        """Give each lane one rising time axis, with a gap of two ticks between its segments."""
        segment, lane, time = self.placed.segment, self.placed.lane, self.steps["time"].to_numpy()
        since = time - time[self.fresh][segment]
        span = since[np.roll(self.fresh, -1)]
        longest_lane = max(np.bincount(lane, span).max(), 1e-12)
        quantum = 2.0 ** np.ceil(np.log2(longest_lane / _TICKS_PER_LANE))
        tick, remainder = np.divmod(since, quantum)
        length = (span // quantum + 1).astype(int)  # A remainder may round up to a whole tick.
        in_lane_order = pd.Series(length + 2).iloc[np.argsort(self.placed.offset, kind="stable")]
        last = in_lane_order.groupby(pd.Series(lane)).cumsum().sort_index().to_numpy()
        return Clock(
            tick=self.grid(tick.astype(int) + (last - length)[segment], fill=_PADDING_TICK),
            remainder=self.grid(remainder),
            last_tick=self.grid(last[segment], fill=_PADDING_TICK),
            movable=self.grid(self.steps["movable"]),
            quantum=np.full(self.blocks, quantum),
            slack=np.full(self.blocks, TIME_TOLERANCE * np.abs(time).max()),
        )

    def features(self) -> Features:
        """What the kernel must provide for. It is the same for any width."""
        events, requirements = self.schedule.events, self.schedule.requirements
        record = events["record"][events["start"] | (events["history"] > 0)].to_numpy()
        compartment, infused = self.records.compartment[record], self.records.rate[record] != 0
        return Features(
            boluses=tuple(np.unique(compartment[(compartment > 0) & ~infused]).tolist()),
            infusions=tuple(np.unique(compartment[(compartment > 0) & infused]).tolist()),
            changing=bool((starts(self.steps["regime"].to_numpy()) & ~self.fresh).any()),
            chained=not self.steps["alone"].all(),
            floating=self.schedule.floating,
            closed=requirements.closed,
            tolerance=requirements.tolerance,
            endpoints=requirements.endpoints,
        )
