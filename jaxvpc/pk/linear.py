"""Any system with constant coefficients, solved exactly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import epsilon
from jaxvpc.pk.exact.matrix_exponential import double, propagate
from jaxvpc.pk.states import NamedStates
from jaxvpc.pk.structure import Amounts, Batched, ByCompartment, Dosing, Parameter, Reading, System

_DOUBLINGS = {"float64": 36, "float32": 18}
"""A steady state is the sum of 2^this cycles, if the later half of them adds nothing."""


class Exponential(System):
    matrix: Float[Array, "*batch state state"]
    inflow: Amounts
    starting: Amounts

    def initial(self) -> Amounts:
        return self.starting

    def _batch_last(self, shape: tuple[int, ...]) -> Array:
        return jnp.moveaxis(jnp.broadcast_to(self.matrix, shape + self.matrix.shape[-2:]), (-2, -1), (0, 1))

    def advance(self, state: Amounts, elapsed: Batched, rates: ByCompartment, start: Batched | None) -> Amounts:
        shape = state[0].shape
        inflow = jnp.stack([jnp.broadcast_to(x, shape) for x in self.add(self.inflow, rates)])
        return tuple(_advance(self._batch_last(shape), inflow, jnp.broadcast_to(elapsed, shape), jnp.stack(state)))

    def observe(self, state: Amounts, elapsed: Batched | None, rates: ByCompartment) -> Reading:
        return Reading(state, None)

    def for_history(self, replaces: Array) -> "Exponential":
        """The system's own inflow counts once, and so not with doses that are added to what is there."""
        return eqx.tree_at(lambda system: system.inflow, self, tuple(jnp.where(replaces, x, 0.0) for x in self.inflow))

    def repeat(self, cycle: Callable[[Amounts], Amounts], interval: Batched, count: Batched) -> Amounts:
        """Only steady states come here."""
        shape = self.starting[0].shape
        left = jnp.stack(cycle(tuple(map(jnp.zeros_like, self.starting))))
        once = propagate(self._batch_last(shape), 0 * left, jnp.broadcast_to(interval, shape))._replace(gained=left)
        most = _DOUBLINGS[left.dtype.name]
        many = double(once, jnp.full(shape, most, left.dtype), most)
        total = many.carry(jnp.stack(self.starting) * jnp.isinf(count)[None].astype(left.dtype)) + many.gained
        again = many.carry(total) + many.gained
        settled = (jnp.abs(again - total) <= epsilon() ** 0.5 * jnp.abs(total) + 1e-30).all(axis=0)
        return tuple(jnp.where((settled | ~jnp.isinf(count))[None], total, np.nan))


@jax.checkpoint
def _advance(matrix: Array, inflow: Array, elapsed: Array, x: Array) -> Array:
    propagator = propagate(matrix, inflow, elapsed)
    return propagator.carry(x) + propagator.gained


class Linear(NamedStates):
    """dA/dt = rates·A + inflow, solved exactly, also where rates repeat (NONMEM's ADVAN5 and ADVAN7).

    Args:
        rates: For each state, the coefficients of the states in its equation, as in
            ``{"gut": {"gut": -ka}, "blood": {"gut": ka, "blood": -k}}``; or a square matrix.
            Compartments are numbered from 1 in this order.
        output: ``output(state)`` or ``output(t, state)`` returns the prediction, or a dict of them by endpoint.
        initial: The values at a subject's first record, and after a reset. By default, zero.
        inflow: Constant rates of production.
        dosing: Dose modifiers, by the compartment's name or number.
    """

    rates: Float[Array, "state state"]
    initial: tuple[Array, ...]
    inflow: tuple[Array, ...]

    def __init__(
        self,
        rates: Mapping[str, Mapping[str, Parameter]] | Sequence[Sequence[Parameter]] | Array,
        *,
        output: Callable[..., Any] | None = None,
        initial: Mapping[str, Parameter] | Sequence[Parameter] | None = None,
        inflow: Mapping[str, Parameter] | Sequence[Parameter] | None = None,
        dosing: Mapping[Any, Dosing] | None = None,
    ) -> None:
        self._set_states(rates, "rates", output, dosing)
        rows: Any = rates
        self.rates = jnp.array([self.in_order(rows[name], f"rates[{name!r}]", default=0.0) for name in self.names])
        self.initial = self.in_order({} if initial is None else initial, "initial=", default=0.0)
        self.inflow = self.in_order({} if inflow is None else inflow, "inflow=", default=0.0)

    def system(self) -> Exponential:
        return Exponential(jnp.where(self._valid(), self.rates, np.nan), self.inflow, self.initial)
