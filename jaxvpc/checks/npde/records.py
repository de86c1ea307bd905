"""What npde and the NPC share: both set each record against that record's own replicates."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int, PyTree, UInt32

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.either import Either
from jaxvpc._numerics.random import as_key
from jaxvpc._numerics.segments import take_columns
from jaxvpc.checks.base import TileCheck
from jaxvpc.grouping.binning import Groups, split
from jaxvpc.grouping.selection import Columns
from jaxvpc.simulation.dataset import DataSet

_SEED_PREFIX = int.from_bytes(b"npde")
"""Keeps the streams apart from those that the user's own seed of 0 or 1 may have made the data with."""


class RecordValues(NamedTuple):
    """The summary of a data set, which is all of it: the ranks need every record's value."""

    values: Float[Either, "*dataset observation"]
    """A censored value stands at its limit."""
    side: Int[Either, "*dataset observation"]
    """-1 below the lower limit, 1 above the upper, and otherwise 0."""


class RecordPlan(eqx.Module):
    """The records that a check uses."""

    chosen: Int[np.ndarray, " chosen"]
    """Their places among the observations, in rising order."""
    identifiers: tuple[pd.Series, ...]
    """Every observation's ID, endpoint and TIME."""
    endpoints: Groups


Plan = TypeVar("Plan", bound=RecordPlan)


class RecordCheck(TileCheck[Plan]):
    """A check whose cells are the chosen records' values."""

    # Whitening and ranks need all their data sets at once, so the host does them in float64, wherever it simulates.
    _always_numpy = True

    def summarise_tile(self, plan: Plan, data: DataSet) -> RecordValues:
        return RecordValues(data.values, data.censored)

    def cells(self, plan: Plan, summaries: RecordValues) -> Float[Either, "dataset cell"]:
        return take_columns(summaries.values, plan.chosen)

    def labels(self, plan: Plan, summary: PyTree) -> pd.DataFrame:
        return pd.concat(plan.identifiers, axis=1).iloc[plan.chosen].reset_index(drop=True)


def endpoints_of(columns: Columns) -> Groups:
    """The observations by endpoint, or all in one group."""
    return split(columns.design.observations, columns.apart(()), "for the endpoints")


def identifiers_of(columns: Columns) -> tuple[pd.Series, ...]:
    """The columns that name an observation."""
    return tuple(columns[name] for name in dict.fromkeys(["ID", *columns.apart(()), "TIME"]))


def with_columns(table: pd.DataFrame, rows: Int[np.ndarray, " row"], columns: Mapping[str, object]) -> pd.DataFrame:
    """These rows of a table, followed by new columns. It is made at once, since pandas is slow to add a column."""
    taken: dict[str, object] = {name: table[name].array[rows] for name in table.columns}
    return pd.DataFrame({**taken, **columns})


def seed_of(key: Array | None) -> UInt32[np.ndarray, " word"]:
    """The words that begin the seed of every stream of draws, from a check's option ``key=``."""
    if not is_concrete(key):
        raise TypeError(
            "The check's own key= cannot be traced. Make it outside jit, or leave it out: its draws change with the "
            "observed values anyway. The key= of p_value and describe may be traced."
        )
    with jax.ensure_compile_time_eval():
        words = [0, 0] if key is None else np.asarray(jax.random.key_data(as_key(key))).tolist()
    return np.array([_SEED_PREFIX, *words], np.uint32)


def first_turns(seed: UInt32[np.ndarray, " word"], stream: int, records: int, size: int) -> Int[np.ndarray, " record"]:
    """The ``start`` of ``row_ranks`` among ``size`` data sets, which breaks each record's ties in no one's favour."""
    return np.random.default_rng([*seed.tolist(), 0, stream + 1]).integers(size, size=records)
