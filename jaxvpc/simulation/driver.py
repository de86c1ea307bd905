"""What takes a function through all the tiles of a source: the host's threads, or a loop inside traced code."""

import abc

import numpy as np
from jaxtyping import Float, PyTree

from jaxvpc._numerics.either import Either
from jaxvpc.simulation.dataset import Censoring, DataSet
from jaxvpc.simulation.runtime.tile_functions import TileFunction
from jaxvpc.simulation.sources import Source


class Driver(abc.ABC):
    """The methods are those of ``Run``, which says what each does. ``censoring`` is applied to each tile first."""

    @abc.abstractmethod
    def stack(self, source: Source, censoring: Censoring | None, function: TileFunction) -> PyTree: ...

    @abc.abstractmethod
    def total(self, source: Source, censoring: Censoring | None, function: TileFunction) -> PyTree: ...

    @abc.abstractmethod
    def apply(self, source: Source, function: TileFunction, data: DataSet) -> PyTree: ...

    @abc.abstractmethod
    def values(self, source: Source) -> Float[Either, "replicate observation"]: ...

    @abc.abstractmethod
    def pred(self, source: Source) -> Float[Either, " observation"]: ...

    @abc.abstractmethod
    def known_pred(self, source: Source) -> Float[np.ndarray, " observation"] | None: ...
