"""A run of replicates, as a check sees it. It is the same on the host and under tracing."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.random import as_key
from jaxvpc.engine.planning import for_study, schedule_for
from jaxvpc.errors import StudyError, require_count
from jaxvpc.grouping.selection import Columns
from jaxvpc.model.model import Model
from jaxvpc.simulation.dataset import Censoring, DataSet
from jaxvpc.simulation.driver import Driver
from jaxvpc.simulation.runtime.tile_functions import TileFunction
from jaxvpc.simulation.sources import Simulated, Source
from jaxvpc.simulation.targets import Target, resolve
from jaxvpc.simulation.tile_size import tile_for
from jaxvpc.simulation.traced import TracedDriver
from jaxvpc.simulation.uncertainty import Uncertainty
from jaxvpc.study.study import Study

MAX_COUNT = 1_000_000_000
_FOR_DEVIATIONS = range(2**31, 2**31 + 1000)
"""Past those of any run, and the same for every part of one."""


@dataclass(frozen=True, eq=False)
class Run:
    """The replicates that a ``Check`` is prepared for: their study, their model, and passes over them.

    On the host its arrays are NumPy's. Under ``p_value`` they are JAX's wherever they depend on something traced.
    """

    source: Source
    driver: Driver
    hidden: Study | None = None
    """The study with its observed values, while ``study`` lacks them."""

    @property
    def study(self) -> Study:
        """Its design is never traced. In a check's ``prepare``, its observed values are NaN."""
        return self.source.study

    @property
    def dv(self) -> Float[Either, " observation"]:
        """The observed values, also in ``prepare``: for refusing them, or for treating them as one more data set."""
        return (self.hidden or self.study).dv

    @property
    def count(self) -> int:
        """The number of replicates."""
        return self.source.count

    @property
    def model(self) -> Model:
        """The model that makes the replicates. Simulations from another tool have none, and raise ``TypeError``."""
        return self.simulated("Checks that read it").model

    @property
    def pred(self) -> Float[Either, " observation"]:
        """PRED: the prediction with every effect at zero."""
        return self.driver.pred(self.source)

    @property
    def known_pred(self) -> Float[np.ndarray, " observation"] | None:
        """PRED as a NumPy array, for choosing records by it; None where the model is traced."""
        return self.driver.known_pred(self.source)

    @property
    def columns(self) -> Columns:
        """The observations' columns by name, as pandas Series, with TROUGH and PEAK."""

        def pred_for_peaks() -> np.ndarray:
            if (pred := self.known_pred) is None:
                raise StudyError("PEAK needs a model that is not traced. Choose those records with a Boolean array.")
            return pred

        return Columns(self.study.design, pred_for_peaks, self.source.endpoint)

    def stack(self, function: TileFunction) -> PyTree:
        """Apply a function to every tile of replicates, censored as the observed data were.

        Args:
            function: From a plan and a tile, as a ``DataSet``, to arrays with a row for each data set.

        Returns:
            Those arrays, with a row for each replicate. A checkpoint keeps them.
        """
        return self.driver.stack(self.source, Censoring.of(self.study), function)

    def total(self, function: TileFunction, *, censored: bool = True) -> PyTree:
        """Add up a function over the tiles, in memory that does not grow with the count.

        Args:
            function: From a plan, a tile and each row's place in the run to sums over the rows. It must leave out
                the rows whose place is -1, which are padding. NumPy's tiles have none.
            censored: Whether the tiles are censored first.

        Returns:
            The sums over all replicates.
        """
        return self.driver.total(self.source, Censoring.of(self.study) if censored else None, function)

    def apply(self, function: TileFunction, data: DataSet) -> PyTree:
        """Treat other data sets, such as the observed one, as ``stack`` treats the replicates.

        Args:
            function: As for ``stack``.
            data: Any number of data sets, censored already.

        Returns:
            The function's arrays, with a row for each of them.
        """
        return self.driver.apply(self.source, function, data)

    def values(self) -> Float[Either, "replicate observation"]:
        """Every value, uncensored, in an array that is not to be written to. Call ``head`` before, to bound it."""
        return self.driver.values(self.source)

    def head(self, count: int) -> "Run":
        """The run of the first ``count`` replicates, or of all if there are fewer."""
        return self.part(self.source.numbers[:count])

    def part(self, numbers: range) -> "Run":
        """The run of the replicates with these numbers."""
        return replace(self, source=self.source.part(numbers))

    def with_observations(self, y: ArrayLike) -> "Run":
        """The same replicates, to be set against the observed values ``y``."""
        return Run(self.source.of_study(self.study.with_observations(y)), self.driver)

    def without_observations(self) -> "Run":
        """The same replicates, of the study's design alone."""
        size = len(self.study.dv)
        design = replace(self.study, dv=np.full(size, np.nan), censored=np.zeros(size, np.int8))
        return replace(self, source=self.source.of_study(design), hidden=self.hidden or self.study)

    def with_target(self, target: Target) -> "Run":
        """The same model, study, key and count under another target."""
        return self._like(self.simulated("Other targets"), self.study, target)

    def with_study(self, study: Study) -> "Run":
        """The same model, target, key and count in another study."""
        source = self.simulated("Other designs")
        return self._like(source, study, source.target)

    def without_residuals(self) -> "Run":
        """The same effects, with the residual error integrated out: see ``DataSet.residual_variance``."""
        source = self.simulated("Moments given the effects")
        return self._like(source, self.study, source.target, residuals=False)

    def _like(self, source: Simulated, study: Study, target: Target, *, residuals: bool = True) -> "Run":
        model = for_study(source.model, study)
        target, numbers = resolve(target, model, study), source.numbers
        new = Simulated(model, study, target, source.uncertainty, source.key, numbers, source.size, residuals=residuals)
        return replace(self, source=new)

    def refuse_if(self, condition: Bool[Either, ""] | np.bool_ | bool, message: str) -> None:
        """Stop a check that cannot go on.

        Args:
            condition: If it is traced, it joins the run's status, which makes the result NaN.
            message: Otherwise, that of a ``ValueError``.
        """
        if isinstance(self.driver, TracedDriver) and not is_concrete(condition):
            self.driver.fail_if(jnp.asarray(condition))
        elif condition:
            raise ValueError(message)

    def simulated(self, purpose: str) -> Simulated:
        """The source with its model, target and key. ``purpose`` names what needs those, for the error."""
        if not isinstance(self.source, Simulated):
            raise TypeError(f"{purpose} need a model, and these replicates were simulated elsewhere.")
        return self.source

    def deviations(self) -> Float[Either, " observation"]:
        """Each record's SD, estimated so that it fits these replicates no better than it fits the observed data.

        A model gives further replicates for it. Simulations from elsewhere are pooled with the observed data.
        """
        others = self.part(_FOR_DEVIATIONS) if isinstance(self.source, Simulated) else self
        if others.count < 2:
            raise ValueError("An SD needs at least 2 replicates.")
        # Sums about one of the values keep their digits. An observed value that is the centre counts, and adds 0.
        centre, count = others.head(1).values()[0], np.full(len(self.study.dv), float(others.count))
        xp = namespace(centre)
        if others is self:
            pooled = ~np.isnan(np.asarray(self.dv))
            centre, count = np.where(pooled, self.dv, centre), count + pooled
        total, squares = others.total(TileFunction(_sums_about, centre, takes_numpy=True), censored=False)
        return xp.sqrt(xp.maximum(squares - total**2 / count, 0) / (count - 1))


def _sums_about(
    centre: Float[Either, " observation"], data: DataSet, places: Int[Either, " replicate"]
) -> tuple[Float[Either, " observation"], Float[Either, " observation"]]:
    xp = namespace(data.values)
    gaps = xp.where(places[:, None] >= 0, xp.asarray(data.values, dtype=float) - centre[None], 0.0)
    return gaps.sum(axis=0), (gaps * gaps).sum(axis=0)


def model_run(
    model: Model,
    study: Study,
    driver: Driver,
    *,
    key: Array,
    count: int,
    target: Target | None = None,
    uncertainty: Uncertainty | None = None,
    tile: int | None = None,
) -> Run:
    """The run of a model's replicates, after checking the arguments, which are those of ``Replicates``."""
    model = for_study(model, study)
    schedule_for(model, study)
    target = resolve(target, model, study)
    if not isinstance(uncertainty, Uncertainty | None):
        raise TypeError(f"uncertainty= takes Covariance(matrix) or Draws(table), not {type(uncertainty).__name__}.")
    numbers = range(require_count("count", count, MAX_COUNT))
    size = tile_for(model, study) if tile is None else require_count("tile", tile, 2**20)
    return Run(Simulated(model, study, target, uncertainty, as_key(key), numbers, size), driver)
