"""The pass over a model's replicates inside traced code: one loop over the tiles, with failure as a status."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.backend import current_backend
from jaxvpc._numerics.either import Either
from jaxvpc._numerics.unstable import lasting_barriers
from jaxvpc.engine.prediction import predict
from jaxvpc.errors import SimulationError
from jaxvpc.simulation.dataset import Censoring, DataSet
from jaxvpc.simulation.driver import Driver
from jaxvpc.simulation.runtime.tile_functions import TileFunction
from jaxvpc.simulation.sources import Simulated, Source, padded, simulate_tile


class TracedDriver(Driver):
    """Works under ``jit``, ``vmap``, ``grad`` and ``lax.scan``, and gives JAX arrays.

    It collects the status of every pass that it makes, so it serves one call, which reads ``failed`` at its end.
    """

    def __init__(self) -> None:
        self._failures: list[Bool[Array, ""]] = []

    @property
    def failed(self) -> Bool[Array, ""]:
        """Whether any replicate or prediction so far was not finite."""
        return functools.reduce(operator.or_, self._failures, jnp.zeros((), bool))

    def fail_if(self, condition: Bool[Array, ""]) -> None:
        self._failures.append(condition)

    def stack(self, source: Source, censoring: Censoring | None, function: TileFunction) -> PyTree:
        def summarise(start: Int[Array, ""]) -> tuple[PyTree, Bool[Array, ""]]:
            data, _, failed = _tile(source, censoring, start)
            return function(data), failed

        tiles, failed = lax.map(summarise, _starts(source))
        self.fail_if(failed.any())
        rows = len(failed) * source.size
        return jax.tree.map(lambda x: x.reshape(rows, *x.shape[2:])[: source.count], tiles)

    def total(self, source: Source, censoring: Censoring | None, function: TileFunction) -> PyTree:
        @jax.jit  # So that finding its shapes does not trace it a second time.
        def part(start: Int[Array, ""]) -> tuple[PyTree, Bool[Array, ""]]:
            data, places, failed = _tile(source, censoring, start)
            return function(data, places), failed

        def add(total: PyTree, start: Int[Array, ""]) -> tuple[PyTree, Bool[Array, ""]]:
            sums, failed = part(start)
            return jax.tree.map(jnp.add, total, sums), failed

        starts = _starts(source)
        total, failed = lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(part, starts[0])[0]), starts)
        self.fail_if(failed.any())
        return total

    def apply(self, source: Source, function: TileFunction, data: DataSet) -> PyTree:
        data, rows = jax.tree.map(jnp.asarray, data), len(data.values)
        # XLA may add in another order for another shape, which would break ties between the observed data and the
        # replicates. The library's own sums within groups do not depend on the shape.
        tile = data if function.takes_numpy else padded(data, max(source.size, rows))
        return jax.tree.map(lambda x: x[:rows], function(tile))

    def values(self, source: Source) -> Float[Array, "replicate observation"]:
        return self.stack(source, None, TileFunction(lambda _, data: data.values))

    def pred(self, source: Source) -> Float[Either, " observation"]:
        if (known := self.known_pred(source)) is not None:
            return known
        assert isinstance(source, Simulated)
        pred = predict(source.model, source.study)
        self.fail_if(~jnp.isfinite(pred).all())
        return pred

    def known_pred(self, source: Source) -> Float[np.ndarray, " observation"] | None:
        assert isinstance(source, Simulated)
        try:
            return at_trace_time(lambda: source.pred) if source.knows_pred else None
        except SimulationError:
            self.fail_if(jnp.ones((), bool))
            return None


def is_tracing() -> bool:
    """Whether operations are being recorded, as under ``jit`` or ``lax.scan``, even those on constants."""
    return not is_concrete(jax.device_put(np.zeros(1)))


def at_trace_time(compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Run code that reads no traced value now, although the caller is being traced."""
    with jax.ensure_compile_time_eval():
        return compute()


def _starts(source: Source) -> Int[Array, " tile"]:
    return jnp.arange(0, source.count, source.size, dtype=jnp.int32)


def _tile(
    source: Source, censoring: Censoring | None, start: Int[Array, ""]
) -> tuple[DataSet, Int[Array, " replicate"], Bool[Array, ""]]:
    """The data sets, each one's place in the run or -1 for padding, and whether any that is not padding failed."""
    assert isinstance(source, Simulated)
    number = start.astype(jnp.uint32) + np.uint32(source.first)
    # The caller's jit compiles this, without the options that the library's own kernels get.
    with lasting_barriers(source.size > 1 and current_backend().cpu_compiler_options):
        data = simulate_tile(number, source.simulator, source.key, source.size, source.residuals)
    places = start + jnp.arange(source.size, dtype=jnp.int32)
    counted = places < source.count
    failed = jnp.any(data.failed & counted)
    return data if censoring is None else censoring(data), jnp.where(counted, places, -1), failed
