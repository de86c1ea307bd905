"""Any system with constant coefficients, solved exactly."""

from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.exact.matrix_exponential import StateMatrix, StateVector, double, propagate
from jaxvpc.pk.states import NamedStates, PerState
from jaxvpc.pk.structure import Amounts, Batched, ByCompartment, Dosing, Label, Outputs, Reading, System

_DOUBLINGS = {"float64": 36, "float32": 18}
"""A steady state is the sum of 2^this cycles, if as many again add nothing."""


class MatrixSystem(System):
    """dA/dt = matrix·A + inflow, advanced by the matrix exponential. ``starting`` holds the initial amounts."""

    matrix: Float[Array, "*batch state state"]
    inflow: Amounts
    starting: Amounts

    def initial(self) -> Amounts:
        return self.starting

    def _batch_last(self, shape: tuple[int, ...]) -> StateMatrix:
        """The matrix, broadcast to a batch of this shape, in the layout that ``propagate`` takes."""
        return jnp.moveaxis(jnp.broadcast_to(self.matrix, shape + self.matrix.shape[-2:]), (-2, -1), (0, 1))

    def advance(self, state: Amounts, elapsed: Batched, rates: ByCompartment, start: Batched | None) -> Amounts:
        shape = state[0].shape
        inflow = jnp.stack([jnp.broadcast_to(x, shape) for x in self.add(self.inflow, rates)])
        return tuple(_advance(self._batch_last(shape), inflow, jnp.broadcast_to(elapsed, shape), jnp.stack(state)))

    def observe(self, state: Amounts, elapsed: Batched | None, rates: ByCompartment) -> Reading:
        return Reading(state, None)

    def for_history(self, replaces: Bool[Array, "..."]) -> "MatrixSystem":
        """The system's own inflow must count once, so a history that is added to the state is summed without it."""
        return eqx.tree_at(lambda system: system.inflow, self, tuple(jnp.where(replaces, x, 0.0) for x in self.inflow))

    def repeat(self, cycle: Callable[[Amounts], Amounts], interval: Batched, count: Batched) -> Amounts:
        """The steady state, or NaN where the amounts grow without end. A finite ``count`` only marks padding."""
        shape = self.starting[0].shape
        # One cycle is an affine map: the free decay over the interval, plus what the cycle leaves in an empty system.
        left = jnp.stack(cycle(tuple(map(jnp.zeros_like, self.starting))))
        once = propagate(self._batch_last(shape), 0 * left, jnp.broadcast_to(interval, shape))._replace(gained=left)
        doublings = _DOUBLINGS[left.dtype.name]
        many = double(once, jnp.full(shape, doublings, left.dtype), doublings)
        # The initial amounts matter where a compartment never empties.
        total = many.carry(jnp.stack(self.starting) * jnp.isinf(count)[None].astype(left.dtype)) + many.gained
        again = many.carry(total) + many.gained
        converged = (jnp.abs(again - total) <= epsilon() ** 0.5 * jnp.abs(total) + 1e-30).all(axis=0)
        return tuple(jnp.where((converged | ~jnp.isinf(count))[None], total, np.nan))


@jax.checkpoint  # A gradient works the squarings out again, which saves keeping each of them for every step.
def _advance(matrix: StateMatrix, inflow: StateVector, elapsed: Float[Array, "*batch"], x: StateVector) -> StateVector:
    propagator = propagate(matrix, inflow, elapsed)
    return propagator.carry(x) + propagator.gained


class Linear(NamedStates):
    """dA/dt = rates·A + inflow, solved exactly, also where rates repeat (NONMEM's ADVAN5 and ADVAN7).

    Args:
        rates: For each state, the coefficients of the states in its equation, as in
            ``{"gut": {"gut": -ka}, "blood": {"gut": ka, "blood": -k}}``; or a square matrix.
            Compartments are numbered from 1 in this order.
        output: ``output(state)`` or ``output(t, state)`` returns the prediction, or a dict of them by endpoint.
        initial: The values at a subject's first record, and after a reset (A_0). By default, zero.
        inflow: Constant rates of production, by state. By default, zero.
        dosing: Dose modifiers, by the compartment's name or number.
    """

    rates: Float[Array, "state state"]
    initial: tuple[Float[Array, ""], ...]
    inflow: tuple[Float[Array, ""], ...]

    def __init__(
        self,
        rates: Mapping[Label, PerState] | Sequence[PerState] | Array | np.ndarray,
        *,
        output: Callable[..., Outputs] | None = None,
        initial: PerState | None = None,
        inflow: PerState | None = None,
        dosing: Mapping[Label, Dosing] | None = None,
    ) -> None:
        self._set_states(rates, "rates", output, dosing)
        self.rates = jnp.array([self.in_order(rates[name], f"rates[{name!r}]", default=0.0) for name in self.names])
        self.initial = self.in_order({} if initial is None else initial, "initial=", default=0.0)
        self.inflow = self.in_order({} if inflow is None else inflow, "inflow=", default=0.0)

    def system(self) -> MatrixSystem:
        return MatrixSystem(jnp.where(self._valid(), self.rates, np.nan), self.inflow, self.initial)
