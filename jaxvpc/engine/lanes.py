"""Give each step of a schedule its block, lane and row, so that one long subject does not pad the rest."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int


class Placement(NamedTuple):
    """Where the steps go. A segment is never cut: its steps fill consecutive rows of one lane."""

    shape: tuple[int, int, int]
    """The numbers of blocks, of rows in a lane, and of lanes in a block."""
    block: Int[np.ndarray, " step"]
    row: Int[np.ndarray, " step"]
    column: Int[np.ndarray, " step"]
    """Its lane, among those of its block."""
    segment: Int[np.ndarray, " step"]
    """Counts the segments that have steps."""
    lane: Int[np.ndarray, " segment"]
    """Among the lanes of all blocks."""
    offset: Int[np.ndarray, " segment"]
    """The row of its first step."""


def place_steps(fresh: Bool[np.ndarray, " step"], sampled: Int[np.ndarray, " observation"], width: int) -> Placement:
    """Lay the steps out in blocks of at most ``width`` lanes.

    Args:
        fresh: Marks the first step of each segment.
        sampled: The step that each observation is read off.
    """
    segment = np.cumsum(fresh) - 1
    lengths = np.bincount(segment)
    lane, offset = fill_lanes(lengths)
    row = (offset - np.flatnonzero(fresh))[segment] + np.arange(len(fresh))

    # Every block's table of samples is as long as the longest. Dealing out the lanes by their number of samples, as
    # one deals cards, evens them out, and leaves no block without a lane.
    lanes = int(lane.max()) + 1
    blocks = -(-lanes // width)
    load = np.bincount(lane[segment[sampled]], minlength=lanes)
    rank = np.argsort(np.argsort(load, kind="stable"))
    column, block = np.divmod(rank[lane[segment]], blocks)
    shape = blocks, int(lengths.max()), int(column.max()) + 1
    return Placement(shape, block, row, column, segment, lane, offset)


def fill_lanes(
    lengths: Int[np.ndarray, " segment"],
) -> tuple[Int[np.ndarray, " segment"], Int[np.ndarray, " segment"]]:
    """Each segment's lane and offset, by first fit in decreasing order into lanes as long as the longest.

    Segments of one length are alike, so the loop is over patterns of lengths, and not over segments.
    """
    order = np.argsort(lengths, kind="stable")
    # For each distinct length: where its next unplaced segment is in ``order``, and how many are left.
    sizes, cursor, left = np.unique(lengths[order], return_index=True, return_counts=True)
    lane, offset = np.empty_like(lengths), np.empty_like(lengths)
    used = 0
    while left.any():
        # Fill one lane, then make as many like it as the remaining segments allow.
        room, pattern = sizes[-1], np.zeros_like(left)
        while (fitting := np.flatnonzero((sizes <= room) & (left > 0) & (pattern == 0))).size:
            kind = int(fitting[-1])
            pattern[kind] = min(left[kind], room // sizes[kind])
            room -= pattern[kind] * sizes[kind]
        kinds = np.flatnonzero(pattern)
        copies, filled = int((left[kinds] // pattern[kinds]).min()), 0
        for kind in kinds.tolist():
            taken = np.arange(copies * pattern[kind])
            segments = order[cursor[kind] + taken]
            lane[segments] = used + taken // pattern[kind]
            offset[segments] = filled + taken % pattern[kind] * sizes[kind]
            filled += pattern[kind] * sizes[kind]
        cursor, left, used = cursor + copies * pattern, left - copies * pattern, used + copies
    return lane, offset
