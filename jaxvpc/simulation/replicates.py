"""A lazy source of simulated data sets."""

import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxvpc._numerics.arrays import full_precision, is_concrete
from jaxvpc._numerics.backend import use_backend
from jaxvpc._numerics.random import as_key
from jaxvpc._pinning.pinned import Pinned, with_own_arrays
from jaxvpc.engine.planning import for_study, schedule_for
from jaxvpc.errors import require_count
from jaxvpc.files import FilePath
from jaxvpc.grouping.selection import Columns
from jaxvpc.model.model import Model
from jaxvpc.simulation.driver import Driver
from jaxvpc.simulation.runtime.devices import backend_for
from jaxvpc.simulation.runtime.kernels import tile_function
from jaxvpc.simulation.sources import Simulated, Source, Stored, padded
from jaxvpc.simulation.targets import Target, resolve
from jaxvpc.simulation.uncertainty import Uncertainty
from jaxvpc.study.reading.read import TableSource, read_table
from jaxvpc.study.reading.simulations import join_simulations
from jaxvpc.study.study import Study

MAX_COUNT = 1_000_000_000
_FOR_DEVIATIONS = range(2**31, 2**31 + 1000)
"""Past those of any run, and the same for every part of one."""


class Replicates:
    """``count`` data sets, made a tile at a time whenever they are asked for, and never all kept.

    Replicate ``i`` is ``simulate(model, study, key=jax.random.fold_in(key, i))``, whatever the count,
    tile size or number of threads.

    Args:
        key: A JAX key, such as ``jax.random.key(0)``.
        count: The number of replicates.
        target: ``Population()``, the default, or ``Conditional(eta)``.
        uncertainty: ``Covariance(matrix)`` or ``Draws(table)``, to give each replicate parameters of its own.
        mesh: The devices to run on, which may be on several hosts. By default, all of this host's.
        checkpoint: A folder in which ``vpc``, ``check`` and ``map`` keep their summaries, and find those that an
            earlier run, or a run of ``replicates[start:stop]``, has left.
        tile: Replicates in each call of the compiled kernel. By default it suits the study and the device.
        threads: Host threads that run tiles. By default, one for each core, or two for each accelerator.
        progress: Whether to show a progress bar. By default, on a terminal after two seconds.
    """

    def __init__(
        self,
        model: Model,
        study: Study,
        *,
        key: Array,
        count: int = 1000,
        target: Target | None = None,
        uncertainty: Uncertainty | None = None,
        mesh: Mesh | None = None,
        checkpoint: FilePath | None = None,
        tile: int | None = None,
        threads: int | None = None,
        progress: bool | None = None,
    ) -> None:
        model = for_study(model, study)
        schedule_for(model, study)
        target = resolve(target, model, study)
        if not is_concrete((model, study, key, target)):
            raise TypeError(
                "Replicates runs on the host. Under jit, vmap or grad, use expected, or jax.vmap of simulate."
            )
        require_plain_study(study)
        if not isinstance(uncertainty, Uncertainty | None):
            raise TypeError(f"uncertainty= takes Covariance(matrix) or Draws(table), not {type(uncertainty).__name__}.")
        numbers = range(require_count("count", count, MAX_COUNT))
        size = None if tile is None else require_count("tile", tile, 2**20)
        # The replicates are made later, and more than once, so they must not follow a change to the caller's arrays.
        (model, target, key), uncertainty = with_own_arrays((model, target, key)), copy.deepcopy(uncertainty)
        self._driver = Driver(mesh, threads, progress, checkpoint)
        with use_backend(backend_for(mesh)):  # The tile and the layout suit the mesh's devices.
            self.source: Source = Simulated(model, study, target, uncertainty, as_key(key), numbers, size)

    @classmethod
    def _of(cls, source: Source, driver: Driver) -> "Replicates":
        replicates = cls.__new__(cls)
        replicates.source, replicates._driver = source, driver
        return replicates

    @property
    def study(self) -> Study:
        return self.source.study

    @property
    def count(self) -> int:
        return self.source.count

    @property
    def shared(self) -> bool:
        """Whether other processes take part, so that all must run the same checks in the same order."""
        return self._driver.shared

    @classmethod
    def from_array(
        cls,
        study: Study,
        y: Float[ArrayLike, "replicate observation"],
        *,
        pred: Float[ArrayLike, " observation"] | None = None,
    ) -> "Replicates":
        """Simulations from any tool, in the order of ``study.observations``.

        Prediction correction uses ``pred``, or else the study's PRED column.
        """
        return cls._of(Stored(study, y, pred), Driver())

    @classmethod
    def from_table(
        cls,
        study: Study,
        table: TableSource,
        *,
        columns: Mapping[str, str] | None = None,
        replicate: str | None = None,
        **reading: Any,
    ) -> "Replicates":
        """Simulations from any tool, as a long table or its file, joined to the study by ID, TIME, OCC and DVID.

        Args:
            columns: The table's names for those, and for DV and PRED.
            replicate: The column that numbers the replicates. By default REP, IREP, SIM or the like; without one, the
                replicates must follow one another.
            reading: ``decimal``, ``comments`` and ``encoding``, as for ``read_study``.
        """
        if not isinstance(study, Study):
            raise TypeError(f"The first argument is a Study from read_study, not {type(study).__name__}.")
        numbered = pd.api.types.is_numeric_dtype(study.subjects)
        y, pred = join_simulations(study.design, read_table(table, columns, numbered=numbered, **reading), replicate)
        return cls.from_array(study, y, pred=pred)

    @classmethod
    def from_parquet(cls, study: Study, folder: FilePath, *, count: int | None = None) -> "Replicates":
        """What ``to_parquet`` wrote, read a tile at a time. With ``count``, it must hold that many."""
        from jaxvpc.simulation.storage.parquet import Streamed

        require_plain_study(study)
        count = None if count is None else require_count("count", count, MAX_COUNT)
        return cls._of(Streamed(study, Path(folder).expanduser(), count), Driver())

    @property
    def pred(self) -> Float[np.ndarray, " observation"]:
        """PRED: the prediction with every effect at zero."""
        return self.source.pred.copy()

    @property
    def columns(self) -> Columns:
        return Columns(self.study.design, lambda: self.pred, self.source.endpoint)

    def map(self, function: Callable[[Float[Array, " observation"]], PyTree]) -> PyTree:
        """Apply a pure JAX function to each data set. Returns its results as NumPy arrays, stacked."""
        batched = full_precision(jax.vmap(Pinned(function)))
        return self.stack(tile_function(batched, numpy=False), pure=batched)

    def to_array(self) -> Float[np.ndarray, "replicate observation"]:
        """Every simulated value, uncensored."""
        return self.stack(lambda y: y)

    def to_frame(self) -> pd.DataFrame:
        """``study.observations`` once for each replicate, with REPLICATE counted from 0 and the simulated DV."""
        y = self.to_array()
        observations = self.study.observations.drop(columns=["CENS", "BLQ", "REPLICATE"], errors="ignore")
        frame = observations.iloc[np.tile(np.arange(y.shape[1]), self.count)].reset_index(drop=True)
        frame.insert(0, "REPLICATE", np.repeat(self.source.first + np.arange(self.count), y.shape[1]))
        frame["DV"] = y.ravel()
        return frame

    def to_parquet(self, folder: FilePath) -> None:
        """Stream every value to a folder of Parquet files. What it holds already is made again only if damaged."""
        from jaxvpc.simulation.storage import parquet

        (source, run), driver = self.simulated("Parquet files").identified(), self._driver
        written = parquet.open_for_writing(Path(folder).expanduser(), source, run)
        driver.shares(source, lambda own: written.fill(own, lambda piece: driver.values(source.part(piece), piece)))

    def with_target(self, target: Target) -> "Replicates":
        """The same model, study, key and count under another target."""
        return self._like(self.simulated("Other targets"), self.study, target)

    def with_study(self, study: Study, purpose: str) -> "Replicates":
        source = self.simulated(purpose)
        return self._like(source, study, source.target)

    def _like(self, source: Simulated, study: Study, target: Target) -> "Replicates":
        new = Replicates(
            source.model, study, key=source.key, target=target, uncertainty=source.uncertainty, tile=source.size
        )
        return self._from(new.source.part(source.numbers))

    def _from(self, source: Source) -> "Replicates":
        return self._of(source, self._driver)

    def __getitem__(self, part: slice) -> "Replicates":
        """A range of the replicates, which keep their numbers and so their values."""
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError("Replicates take a range, as in replicates[1000:2000].")
        if not (numbers := self.source.numbers[part]):
            raise ValueError(f"[{part.start}:{part.stop}] holds none of the {self.count:,} replicates.")
        return self._from(self.source.part(numbers))

    def with_observations(self, y: Float[ArrayLike, " observation"]) -> "Replicates":
        """The same replicates, to be set against other observed values."""
        source = copy.copy(self.source)
        source.study = self.study.with_observations(y)
        return self._from(source)

    def simulated(self, purpose: str) -> Simulated:
        if not isinstance(self.source, Simulated):
            raise TypeError(f"{purpose} need a model, and these replicates were simulated elsewhere.")
        return self.source

    def stack(self, function: Callable[[Any], PyTree], *, pure: Callable[[Any], PyTree] | None = None) -> PyTree:
        """Stack a function of each tile of data sets. ``pure``, its JAX form, names the results in a checkpoint."""
        return self._driver.stack(self.source, function, pure)

    def total(self, work: Callable[[int], Any]) -> Any:
        """Add up a function of the index at which each tile starts."""
        return self._driver.total(self.source, work)

    def apply(self, function: Callable[[Any], PyTree], y: Float[np.ndarray, "dataset observation"]) -> PyTree:
        """Stack such a function of other data sets, in tiles of the same size."""
        size = self.source.size
        return self._driver.run(self.source, lambda start: function(padded(y[start:][:size], size)), range(len(y)))

    def head(self, count: int) -> Float[np.ndarray, "replicate observation"]:
        """The first replicates, as many as there are. They are not to be written to."""
        if isinstance(self.source, Stored):
            return self.source.y[self.source.first :][: min(count, self.count)]
        return self._driver.values(self.source, self.source.numbers[:count])

    def rows(self, start: int) -> Float[np.ndarray, "replicate observation"]:
        """A tile on the host, in float64, without its padding."""
        return np.asarray(self.source.tile(start), float)[: self.count - start]

    def batches(self, size: int) -> Iterator[Float[np.ndarray, "replicate observation"]]:
        """All replicates in order, ``size`` at a time."""
        step = size * -(-self.source.size // size)
        for start in range(0, self.count, step):
            y = np.asarray(self[start:].head(step), float)
            yield from np.split(y, range(size, len(y), size))

    def deviations(self) -> Float[np.ndarray, " observation"]:
        """Each record's SD, estimated so that it fits these replicates no better than it fits the observed data.

        A model gives further replicates for it. Simulations from elsewhere are pooled with the observed data.
        """
        simulated = isinstance(self.source, Simulated)
        others = self._from(self.source.part(_FOR_DEVIATIONS)) if simulated else self
        pooled = ~np.isnan(np.asarray(self.study.dv)) & (not simulated)
        if others.count < 2:
            raise ValueError("An SD needs at least 2 replicates.")
        centre = np.where(pooled, self.study.dv, others.head(1)[0])

        def sums(start: int) -> np.ndarray:
            y = others.rows(start) - centre
            return np.stack([y.sum(axis=0), np.einsum("ij,ij->j", y, y)])

        (total, squares), count = others.total(sums), others.count + pooled
        return np.sqrt(np.maximum(squares - total**2 / count, 0) / (count - 1))

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"{self.count:,} replicates of {len(self.study.dv):,} observations; target: {self.source.label}"


def require_plain_study(study: Study) -> None:
    """The tables that a check bins and selects by would not show replaced values."""
    if not isinstance(study, Study):
        raise TypeError(f"This takes a Study from read_study, not {type(study).__name__}.")
    if study.values:
        raise TypeError("with_values is for the pure functions. For a check, read the changed study.records.")


def require_replicates(replicates: Any) -> Replicates:
    if not isinstance(replicates, Replicates):
        raise TypeError(f"A check takes Replicates(model, study, key=...), not {type(replicates).__name__}.")
    return replicates
