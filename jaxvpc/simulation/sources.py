"""Where replicates come from: a model, or an array made elsewhere."""

import abc
import copy
import functools
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxvpc._numerics.backend import current_backend
from jaxvpc.engine.planning import endpoint_column, plan_for, schedule_for
from jaxvpc.engine.prediction import predict
from jaxvpc.errors import SimulationError, StudyError, listing
from jaxvpc.model.model import Model
from jaxvpc.simulation.failures import explain, require_finite
from jaxvpc.simulation.runtime.devices import default_tile
from jaxvpc.simulation.runtime.kernels import compiled, digest, fingerprint
from jaxvpc.simulation.runtime.tiles import meanwhile
from jaxvpc.simulation.simulate import Simulator, numbered
from jaxvpc.simulation.targets import Conditional, Target
from jaxvpc.simulation.tile_size import tile_for
from jaxvpc.simulation.uncertainty import Uncertainty
from jaxvpc.study.study import Study

_EXAMINED = 1000
"""After a failure, this many replicates are run to see how common it is."""


def padded(rows: Float[np.ndarray, "_row observation"], size: int) -> Float[np.ndarray, "replicate observation"]:
    return rows if len(rows) == size else np.pad(rows, ((0, size - len(rows)), (0, 0)), "edge")


class NotFinite(Exception):
    """Raised inside a tile; the source then explains it, on the calling thread."""

    def __init__(self, start: int) -> None:
        self.start = start


class Source(abc.ABC):
    study: Study
    label: str
    size: int
    endpoint: str | None
    """The column that tells the endpoints apart, if there are several."""
    numbers: range
    """Those of its replicates, within the whole run."""
    fitted = False
    """The replicates hold effects that were estimated from the observed data, so they give no p-value."""

    @property
    def first(self) -> int:
        return self.numbers.start

    @property
    def count(self) -> int:
        return len(self.numbers)

    @functools.cached_property
    def pred(self) -> Float[np.ndarray, " observation"]:
        """Kept here, so that a part or a copy of the source has it too."""
        return self._predict()

    def part(self, numbers: range) -> Self:
        other = copy.copy(self)
        other.numbers = numbers
        return other

    def identified(self) -> tuple[Self, str | None]:
        """A hash of all that decides each numbered replicate, if that can be told, and a source that answers to it."""
        return self, None

    def levels(self, observation: int) -> tuple[int, ...] | None:
        """The values that the model lets this record take; none for counts, and None if it is continuous."""
        return None

    @abc.abstractmethod
    def tile(self, start: int) -> Float[Array | np.ndarray, "replicate observation"]:
        """``size`` data sets from ``start`` on. Those past the count are padding."""

    @abc.abstractmethod
    def _predict(self) -> Float[np.ndarray, " observation"]:
        """The population prediction."""


@compiled
def _simulate_from(start: Array, simulator: Simulator, key: Array, size: int, _program: str | None) -> Array:
    return simulator.data(*numbered(key, start, size))


@compiled
def _moments_from(start: Array, simulator: Simulator, key: Array, size: int) -> tuple[Array, Array]:
    return simulator.predicted(*numbered(key, start, size))[0].moments()


@jax.jit
def _finite_rows(y: Array) -> Array:
    return jnp.isfinite(y).all(axis=1)


class Simulated(Source):
    def __init__(
        self,
        model: Model,
        study: Study,
        target: Target,
        uncertainty: Uncertainty | None,
        key: Key[Array, ""],
        numbers: range,
        size: int | None,
    ) -> None:
        self.model, self.study, self.target, self.uncertainty, self.key = model, study, target, uncertainty, key
        self.numbers, self.size = numbers, size or tile_for(model, study)
        drawn = None if uncertainty is None else uncertainty.for_model(model, study)
        self.label = f"{target.label}; parameters {'fixed' if drawn is None else drawn.label}"
        if model.label is not None:
            self.label += f" ({model.label})"
        self.fitted, self.endpoint = isinstance(target, Conditional) and not target.drawn, endpoint_column(model, study)
        self.simulator = Simulator(model, plan_for(model, study, self.size), target, drawn)
        self._kernel = _simulate_from(self.simulator, key, self.size, None)

    def levels(self, observation: int) -> tuple[int, ...] | None:
        schedule = schedule_for(self.model, self.study)
        levels = schedule.requirements.levels
        return levels[0] if schedule.endpoint is None or len(levels) == 1 else levels[schedule.endpoint[observation]]

    def identified(self) -> tuple[Self, str | None]:
        # For a tile of one, so that the hash is the same however a run is cut up.
        one = Simulator(self.model, plan_for(self.model, self.study, 1), self.target, self.simulator.drawn)
        arrays, rest = eqx.partition((one, self.key), eqx.is_array)

        def replicate(number: Array, arrays: tuple[Simulator, Array]) -> Array:
            simulator, key = eqx.combine(arrays, rest)
            return simulator.data(*numbered(key, number, 1))

        program = fingerprint(jax.jit(replicate, keep_unused=True), np.uint32(0), arrays)
        if program is None:
            return self, None
        # A kernel from before may have read what no pin holds, such as a file that has changed since. So the hash
        # goes with a kernel that was traced when the program was this one. It is the same for any parameter values.
        source = copy.copy(self)
        source._kernel = _simulate_from(self.simulator, self.key, self.size, program)
        return source, digest(program, jax.tree.leaves(arrays))

    def _draw(self, start: int) -> Float[Array, "replicate observation"]:
        return self._kernel(np.uint32(self.first + start))

    def tile(self, start: int) -> Float[Array, "replicate observation"]:
        return self._finite(self._draw(start), start)

    def moments(
        self, start: int
    ) -> tuple[Float[Array, "replicate observation"], Float[Array, "replicate observation"]]:
        """The mean and variance of each value in a tile, given that replicate's effects."""
        mean, variance = _moments_from(self.simulator, self.key, self.size)(np.uint32(self.first + start))
        return self._finite(mean, start), variance

    def _finite(self, y: Array, start: int) -> Array:
        finite = np.isfinite(np.asarray(y)) if current_backend().numpy_summaries else np.asarray(_finite_rows(y))
        if not finite[: self.count - start].all():
            raise NotFinite(start)
        return y

    def failure(self, start: int) -> SimulationError:
        stop = min(start + _EXAMINED, self.count)
        design = self.study.design
        failed = np.zeros((stop - start, len(design.subjects)), bool)
        for first in range(start, stop, self.size):
            rows, columns = np.nonzero(~np.isfinite(np.asarray(self._draw(first))[: stop - first]))
            failed[first - start + rows, design.subject[columns]] = True
        row, subject = np.argwhere(failed)[0].tolist()
        eta, models = self.simulator.effects(*numbered(self.key, jnp.uint32(self.first + start + row), 1))
        model = self.model if models is None else eqx.combine(jax.tree.map(lambda x: x[0], models), self.model)
        cause = explain(model, self.study, subject, {name: x[subject, 0] for name, x in eta.items()})
        return SimulationError(
            f"The model gave no finite value for ID {listing(design.subjects[failed.any(axis=0)])}, in "
            f"{failed.any(axis=1).sum():,} of the first {stop:,} replicates. {cause}"
        )

    def _predict(self) -> Float[np.ndarray, " observation"]:
        with meanwhile(lambda: self._draw(0)):
            values = np.asarray(predict(self.model, self.study), float)
        require_finite(self.model, self.study, values, {}, "PRED")
        return values


class Stored(Source):
    label = "as simulated elsewhere"

    def __init__(self, study: Study, y: Any, pred: Any) -> None:
        self.study, self.y = study, np.array(y, float, order="C")
        self.endpoint, observations = study.design.endpoint, study.design.observations
        size = len(study.dv)
        if self.y.ndim != 2 or self.y.shape[1] != size or not len(self.y):
            raise StudyError(
                f"The simulations have shape {self.y.shape}. Give one row for each replicate, and one column "
                f"for each of the study's {size:,} observations."
            )
        finite = np.isfinite(self.y)
        observations.refuse(
            ~finite.all(axis=0),
            lambda i: f"the value in replicate {finite[:, i].argmin()} is not finite. Correct the simulation.",
        )
        self._pred = None if pred is None else np.array(pred, float)
        if self._pred is not None:
            if self._pred.shape != (size,):
                raise StudyError(f"pred= has shape {self._pred.shape}, and the study has {size:,} observations.")
            observations.refuse(~np.isfinite(self._pred), lambda _: "pred= is not finite. Correct it.")
        self.numbers, self.size = range(len(self.y)), min(default_tile(size), len(self.y))

    def tile(self, start: int) -> Float[np.ndarray, "replicate observation"]:
        return padded(self.y[self.first + start :][: self.size], self.size)

    def _predict(self) -> Float[np.ndarray, " observation"]:
        if self._pred is not None:
            return self._pred
        return self.study.design.observations.complete("PRED", "for prediction correction unless pred= is given")
