"""A lazy source of simulated data sets."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.backend import use_backend
from jaxvpc._pinning.pinned import Pinned, with_own_arrays
from jaxvpc.engine.planning import for_study
from jaxvpc.errors import require_count
from jaxvpc.files import FilePath
from jaxvpc.model.model import Model
from jaxvpc.simulation.dataset import DataSet
from jaxvpc.simulation.host import HostDriver, sound_values
from jaxvpc.simulation.run import MAX_COUNT, Run, model_run
from jaxvpc.simulation.runtime.tile_functions import TileFunction
from jaxvpc.simulation.sources import Stored
from jaxvpc.simulation.targets import Target, resolve
from jaxvpc.simulation.traced import is_tracing
from jaxvpc.simulation.uncertainty import Uncertainty
from jaxvpc.study.cells import DecimalMark
from jaxvpc.study.reading.read import TableSource, read_table
from jaxvpc.study.reading.simulations import join_simulations
from jaxvpc.study.study import Study

_PURE_CALLS = "Under jit, vmap or grad, use p_value, describe or expected, or jax.vmap of simulate."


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
        target = resolve(target, model, study)
        if not is_concrete((model, study, key, target)):
            raise TypeError(f"Replicates runs on the host. {_PURE_CALLS}")
        require_plain_study(study)
        # The replicates are made later, and more than once, so they must not follow a change to the caller's arrays.
        (model, target, key), uncertainty = with_own_arrays((model, target, key)), copy.deepcopy(uncertainty)
        driver = HostDriver(mesh, threads, progress, checkpoint)
        with use_backend(driver.backend):  # The tile and the layout suit the mesh's devices.
            self._run = model_run(
                model, study, driver, key=key, count=count, target=target, uncertainty=uncertainty, tile=tile
            )

    @property
    def study(self) -> Study:
        """The study whose observed values a check sets against the replicates."""
        return self._run.study

    @property
    def count(self) -> int:
        """The number of replicates."""
        return self._run.count

    @property
    def pred(self) -> Float[np.ndarray, " observation"]:
        """PRED: the prediction with every effect at zero."""
        return np.array(self._run.pred)

    @classmethod
    def from_array(cls, study: Study, y: ArrayLike, *, pred: ArrayLike | None = None) -> "Replicates":
        """Simulations from any tool.

        Args:
            study: The study that they were made for.
            y: Uncensored values, shaped (replicate, observation), in the order of ``study.observations``.
            pred: For prediction correction. By default, the study's PRED column.

        Returns:
            Replicates that hold a copy of the values.
        """
        if not is_concrete((study, y, pred)):
            raise TypeError(f"Replicates runs on the host. {_PURE_CALLS}")
        return replicates_of(Run(Stored(study, y, pred), HostDriver()))

    @classmethod
    def from_table(
        cls,
        study: Study,
        table: TableSource,
        *,
        columns: Mapping[str, str] | None = None,
        replicate: str | None = None,
        decimal: DecimalMark | None = None,
        comments: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> "Replicates":
        """Simulations from any tool, as a long table or its file, joined to the study by ID, TIME, OCC and DVID.

        Args:
            study: The study that they were made for.
            table: A DataFrame or a file, with a row for each replicate and observation.
            columns: The table's names for those, and for DV and PRED.
            replicate: The column that numbers the replicates. By default REP, IREP, SIM or the like; without one, the
                replicates must follow one another.
            decimal, comments, encoding, sheet: As for ``read_study``.

        Returns:
            Replicates that hold the values in the study's order.
        """
        if not isinstance(study, Study):
            raise TypeError(f"The first argument is a Study from read_study, not {type(study).__name__}.")
        numbered = pd.api.types.is_numeric_dtype(study.subjects)
        rows = read_table(
            table, columns, numbered=numbered, decimal=decimal, comments=comments, encoding=encoding, sheet=sheet
        )
        y, pred = join_simulations(study.design, rows, replicate)
        return cls.from_array(study, y, pred=pred)

    @classmethod
    def from_parquet(cls, study: Study, folder: FilePath, *, count: int | None = None) -> "Replicates":
        """What ``to_parquet`` wrote.

        Args:
            study: The study that the folder was simulated for.
            folder: The folder.
            count: How many replicates it must hold. By default, up to the last that it has.

        Returns:
            Replicates that are read a tile at a time.
        """
        from jaxvpc.simulation.storage.parquet import ParquetSource

        require_plain_study(study)
        count = None if count is None else require_count("count", count, MAX_COUNT)
        return replicates_of(Run(ParquetSource(study, Path(folder).expanduser(), count), HostDriver()))

    def map(self, function: Callable[[Float[Array, " observation"]], PyTree]) -> PyTree:
        """Apply a function to each data set.

        Args:
            function: A pure JAX function of one replicate's uncensored values.

        Returns:
            Its results as NumPy arrays, with a row for each replicate.
        """
        run = run_of(self)
        return run.driver.stack(run.source, None, TileFunction(_mapped, Pinned(function)))

    def to_array(self) -> Float[np.ndarray, "replicate observation"]:
        """Every simulated value, uncensored."""
        source = run_of(self).source
        return host_driver(self._run).stack_tiles(source, partial(sound_values, source))

    def to_frame(self) -> pd.DataFrame:
        """``study.observations`` once for each replicate, with REPLICATE counted from 0 and the simulated DV."""
        y = self.to_array()
        observations = self.study.observations.drop(columns=["CENS", "BLQ", "REPLICATE"], errors="ignore")
        frame = observations.iloc[np.tile(np.arange(y.shape[1]), self.count)].reset_index(drop=True)
        frame.insert(0, "REPLICATE", np.repeat(self._run.source.first + np.arange(self.count), y.shape[1]))
        frame["DV"] = y.ravel()
        return frame

    def to_parquet(self, folder: FilePath) -> None:
        """Stream every value to Parquet files.

        Args:
            folder: A new folder, or one of this run. What it holds already is made again only if damaged.
        """
        from jaxvpc.simulation.storage import parquet

        (source, name), driver = self._run.simulated("Parquet files").identified(), host_driver(self._run)
        writer = parquet.open_for_writing(Path(folder).expanduser(), source, name)
        driver.shares(source, lambda own: writer.fill(own, lambda piece: driver.values(source.part(piece))))

    def with_target(self, target: Target) -> "Replicates":
        """Change what varies between replicates.

        Args:
            target: ``Population()`` or ``Conditional(eta)``.

        Returns:
            Replicates of the same model, study, key and count under that target.
        """
        if not is_concrete(target):
            raise TypeError(f"Replicates runs on the host. {_PURE_CALLS}")
        source = self._run.simulated("Other targets")
        return replicates_of(self._run.with_target(with_own_arrays(resolve(target, source.model, source.study))))

    def with_observations(self, y: ArrayLike) -> "Replicates":
        """Change what the replicates are set against.

        Args:
            y: Other observed values, one for each observation. They are censored at the study's limits.

        Returns:
            The same replicates, of a study with those values.
        """
        if not is_concrete(y):
            raise TypeError(f"Replicates runs on the host. {_PURE_CALLS}")
        return replicates_of(self._run.with_observations(y))

    def __getitem__(self, part: slice) -> "Replicates":
        """A range of the replicates, which keep their numbers and so their values."""
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError("Replicates take a range, as in replicates[1000:2000].")
        if not (numbers := self._run.source.numbers[part]):
            raise ValueError(f"[{part.start}:{part.stop}] holds none of the {self.count:,} replicates.")
        return replicates_of(self._run.part(numbers))

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"{self.count:,} replicates of {len(self.study.dv):,} observations; target: {self._run.source.label}"


def _mapped(function: Pinned, data: DataSet) -> PyTree:
    return jax.vmap(function)(data.values)


def run_of(replicates: Replicates) -> Run:
    """The run behind a user's ``Replicates``. Every call that takes those starts here."""
    if not isinstance(replicates, Replicates):
        raise TypeError(f"A check takes Replicates(model, study, key=...), not {type(replicates).__name__}.")
    if is_tracing():
        raise TypeError(f"Replicates and the checks that take them run on the host. {_PURE_CALLS}")
    return replicates._run


def replicates_of(run: Run) -> Replicates:
    """The user's view of a run on the host."""
    replicates = Replicates.__new__(Replicates)
    replicates._run = run
    return replicates


def host_driver(run: Run) -> HostDriver:
    assert isinstance(run.driver, HostDriver)
    return run.driver


def in_order(run: Run, size: int) -> Iterator[Float[np.ndarray, "replicate observation"]]:
    """All the uncensored replicates of a run on the host, ``size`` at a time, in float64."""
    step = size * -(-run.source.size // size)
    for start in range(0, run.count, step):
        y = np.asarray(run.part(run.source.numbers[start : start + step]).values(), float)
        yield from np.split(y, range(size, len(y), size))


def require_plain_study(study: Study) -> None:
    """The tables that a check bins and selects by would not show replaced values."""
    if not isinstance(study, Study):
        raise TypeError(f"This takes a Study from read_study, not {type(study).__name__}.")
    if study.values:
        raise TypeError("with_values is for the pure functions. For a check, read the changed study.records.")
