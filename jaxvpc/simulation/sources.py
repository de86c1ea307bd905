"""Where replicates come from: a model, or an array made elsewhere."""

import abc
import copy
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Key, PyTree, UInt32

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.capacity import default_tile
from jaxvpc._numerics.either import namespace
from jaxvpc.engine.planning import endpoint_column, plan_for, schedule_for
from jaxvpc.engine.prediction import predict
from jaxvpc.errors import SimulationError, StudyError, listing
from jaxvpc.model.model import Model
from jaxvpc.simulation.dataset import DataSet
from jaxvpc.simulation.failures import explain, require_finite
from jaxvpc.simulation.runtime.kernels import compiled, digest, fingerprint
from jaxvpc.simulation.simulate import Simulator, numbered
from jaxvpc.simulation.targets import Conditional, Target
from jaxvpc.simulation.uncertainty import Uncertainty
from jaxvpc.study.study import Study

_EXAMINED = 1000
"""After a failure, this many replicates are run to see how common it is."""


def padded(tile: PyTree, size: int) -> PyTree:
    """Repeat the last row of each array until it has ``size``, so that one kernel serves a short tile too."""

    def pad(rows: np.ndarray | Array) -> np.ndarray | Array:
        widths = [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
        return rows if len(rows) == size else namespace(rows).pad(rows, widths, mode="edge")

    return jax.tree.map(pad, tile)


class Source(abc.ABC):
    """A numbered range of replicates, any tile of which can be had at any time, and is the same each time."""

    study: Study
    label: str
    """The target, in words."""
    size: int
    """The replicates in a tile."""
    endpoint: str | None
    """The column that tells the endpoints apart, if there are several."""
    numbers: range
    """Those of its replicates, within the whole run."""
    fitted = False
    """The replicates hold effects that were estimated from the observed data, so they give no p-value."""

    def __init__(self) -> None:
        # A list, so that all parts and copies of the source share it, whichever of them fills it.
        self._kept_pred: list[Float[np.ndarray, " observation"]] = []

    @property
    def first(self) -> int:
        return self.numbers.start

    @property
    def count(self) -> int:
        return len(self.numbers)

    @property
    def pred(self) -> Float[np.ndarray, " observation"]:
        """PRED, which is worked out once. It is not to be written to."""
        if not self.has_pred:
            values = np.array(self._predict())
            values.setflags(write=False)
            self._kept_pred.append(values)
        return self._kept_pred[0]

    @property
    def has_pred(self) -> bool:
        """Whether PRED has been worked out already."""
        return bool(self._kept_pred)

    def part(self, numbers: range) -> Self:
        """The same source, for the replicates with these numbers."""
        other = copy.copy(self)
        other.numbers = numbers
        return other

    def of_study(self, study: Study) -> Self:
        """The same source, for a study that differs only in its observed values."""
        other = copy.copy(self)
        other.study = study
        return other

    def identified(self) -> tuple[Self, str | None]:
        """A hash of all that decides each numbered replicate, if that can be told, and a source that answers to it."""
        return self, None

    def levels(self, observation: int) -> tuple[int, ...] | None:
        """The values that the model lets this record take; none for counts, and None if it is continuous."""
        return None

    def failure(self, start: int) -> SimulationError:
        """The error for the tile at ``start``, in which a replicate failed."""
        return SimulationError(f"A replicate from number {self.first + start:,} on has a value that is not finite.")

    @abc.abstractmethod
    def tile(self, start: int) -> DataSet:
        """``size`` uncensored data sets, from place ``start`` in the range. Those past the count are padding."""

    @abc.abstractmethod
    def _predict(self) -> Float[np.ndarray, " observation"]:
        """The population prediction."""


def simulate_tile(
    number: UInt32[Array, ""], simulator: Simulator, key: Key[Array, ""], size: int, residuals: bool
) -> DataSet:
    """``size`` replicates from this number on. Without ``residuals``, their moments given the effects."""
    keys, numbers = numbered(key, number, size)
    if residuals:
        return DataSet.simulated(simulator.data(keys, numbers))
    mean, variance = simulator.predicted(keys, numbers)[0].moments()
    return DataSet.simulated(mean)._replace(residual_variance=variance)


@compiled
def _simulate_from(
    number: UInt32[Array, ""],
    simulator: Simulator,
    key: Key[Array, ""],
    size: int,
    residuals: bool,
    _program: str | None,
) -> DataSet:
    """``_program`` only files the kernel under a hash: see ``Simulated.identified``."""
    return simulate_tile(number, simulator, key, size, residuals)


class Simulated(Source):
    """Replicates of a model. The model, the study's values, the target and the key may be traced."""

    def __init__(
        self,
        model: Model,
        study: Study,
        target: Target,
        uncertainty: Uncertainty | None,
        key: Key[Array, ""],
        numbers: range,
        size: int,
        *,
        residuals: bool = True,
    ) -> None:
        super().__init__()
        self.model, self.study, self.target, self.uncertainty, self.key = model, study, target, uncertainty, key
        self.numbers, self.size, self.residuals = numbers, size, residuals
        sampler = None
        if uncertainty is not None:
            with jax.ensure_compile_time_eval():  # It looks at the model's values, also where the caller is traced.
                sampler = uncertainty.for_model(model, study)
        self.label = f"{target.label}; parameters {'fixed' if sampler is None else sampler.label}"
        if model.label is not None:
            self.label += f" ({model.label})"
        self.fitted, self.endpoint = isinstance(target, Conditional) and not target.drawn, endpoint_column(model, study)
        self.simulator = Simulator(model, plan_for(model, study, self.size), target, sampler)
        self._kernel = _simulate_from(self.simulator, key, self.size, residuals, None)

    @property
    def knows_pred(self) -> bool:
        """Whether nothing that PRED depends on is traced."""
        return is_concrete((self.model, self.study.values))

    def levels(self, observation: int) -> tuple[int, ...] | None:
        schedule = schedule_for(self.model, self.study)
        levels = schedule.requirements.levels
        return levels[0] if schedule.endpoint is None or len(levels) == 1 else levels[schedule.endpoint[observation]]

    def identified(self) -> tuple[Self, str | None]:
        # For a tile of one, so that the hash is the same however a run is cut up.
        one = Simulator(self.model, plan_for(self.model, self.study, 1), self.target, self.simulator.sampler)
        arrays, rest = eqx.partition((one, self.key), eqx.is_array)

        def replicate(number: UInt32[Array, ""], arrays: tuple[Simulator, Array]) -> DataSet:
            simulator, key = eqx.combine(arrays, rest)
            return simulate_tile(number, simulator, key, 1, self.residuals)

        program = fingerprint(jax.jit(replicate, keep_unused=True), np.uint32(0), arrays)
        if program is None:
            return self, None
        # A kernel from before may have read what no pin holds, such as a file that has changed since. So the hash
        # goes with a kernel that was traced when the program was this one. It is the same for any parameter values.
        source = copy.copy(self)
        source._kernel = _simulate_from(self.simulator, self.key, self.size, self.residuals, program)
        return source, digest(program, jax.tree.leaves(arrays))

    def tile(self, start: int) -> DataSet:
        return self._kernel(np.uint32(self.first + start))

    def failure(self, start: int) -> SimulationError:
        """Names the subjects that fail in the next replicates, and the cause for the first of them."""
        stop = min(start + max(_EXAMINED, self.size), self.count)
        design = self.study.design
        failed = np.zeros((stop - start, len(design.subjects)), bool)
        for first in range(start, stop, self.size):
            rows, columns = np.nonzero(~np.isfinite(np.asarray(self.tile(first).values)[: stop - first]))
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
        values = np.asarray(predict(self.model, self.study), float)
        require_finite(self.model, self.study, values, {}, "PRED")
        return values


class Stored(Source):
    """Replicates in an array, with their PRED if it was given."""

    label = "as simulated elsewhere"

    def __init__(self, study: Study, y: ArrayLike, pred: ArrayLike | None) -> None:
        super().__init__()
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

    def tile(self, start: int) -> DataSet:
        return DataSet(padded(self.y[self.first + start :][: self.size], self.size), np.zeros(self.size, bool))

    def _predict(self) -> Float[np.ndarray, " observation"]:
        if self._pred is not None:
            return self._pred
        return self.study.design.observations.complete("PRED", "for prediction correction unless pred= is given")
