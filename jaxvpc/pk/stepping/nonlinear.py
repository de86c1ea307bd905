"""The dosing walk's interface, for a system that is solved step by step."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxvpc._numerics.arrays import choose
from jaxvpc.pk.cycle import Cycle
from jaxvpc.pk.solver import Solver, Status
from jaxvpc.pk.stepping import sensitivities
from jaxvpc.pk.stepping.control import Control
from jaxvpc.pk.stepping.endless import endless_history
from jaxvpc.pk.stepping.field import Field, LatestDose, Mode, Parameters, argument_count, finite
from jaxvpc.pk.stepping.problem import Problem
from jaxvpc.pk.stepping.steady import steady_state
from jaxvpc.pk.stepping.tolerances import absolute_tolerances
from jaxvpc.pk.structure import Amounts, Batched, ByCompartment, Reading, System

_STEADY_TIGHTENING = 10
"""A cycle's error adds up over the cycles that a steady state remembers."""


class Trajectory(NamedTuple):
    """The state that the dosing walk carries for an ODE."""

    amounts: Amounts
    doses: dict[int, LatestDose]
    """The latest into each compartment that the formula asks about; 0 is any."""
    control: Control


class Nonlinear(System):
    """An ``ODE`` for many individuals at once. Its methods are described in ``System``."""

    closed_over: tuple[Array, ...]
    """Each individual's values of what the formula closed over."""
    starting: Amounts
    status: Batched
    """What is known before any step: a ``Status`` other than OK if the individual cannot be solved."""
    field: Field = eqx.field(static=True)
    solver: Solver = eqx.field(static=True)
    repeats_one_cycle: bool = eqx.field(static=True)
    """The ODE has ``steady_state="cycle"``."""

    @property
    def cyclic_clock(self) -> bool:
        return self.repeats_one_cycle and self.field.reads_date

    def initial(self) -> Trajectory:
        zero = jnp.zeros_like(self.status)
        amounts = tuple(jnp.where(self.status == 0, x, np.nan) for x in self.starting)
        outcomes = jnp.zeros((*zero.shape, self.field.switches.count))
        mode = Mode(outcomes, outcomes, outcomes, zero) if self.field.switches.count else None
        control = Control(step=zero, stiff=zero, peaks=(zero,) * len(amounts), status=self.status, mode=mode)
        return Trajectory(amounts, dict.fromkeys(self.field.doses, LatestDose(zero, zero, zero)), control)

    def add(self, state: Trajectory, amounts: ByCompartment) -> Trajectory:
        # After a dose, the length of the last step says nothing about the next.
        dosed = sum((jnp.abs(x) for x in amounts.values()), jnp.zeros(())) > 0
        control = state.control._replace(step=jnp.where(dosed, 0.0, state.control.step))
        return Trajectory(super().add(state.amounts, amounts), state.doses, control)

    def record_dose(self, state: Trajectory, amount: Batched, compartment: Array, time: Batched | None) -> Trajectory:
        doses, step = {}, state.control.step
        for number, latest in state.doses.items():
            assert time is not None
            given = (amount > 0) & ((compartment == number) | (number == 0))
            doses[number] = choose(given, LatestDose(amount, jnp.zeros(()), time), latest)
            step = jnp.where(given, 0.0, step)
        return Trajectory(state.amounts, doses, state.control._replace(step=step))

    def advance(self, state: Trajectory, elapsed: Batched, rates: ByCompartment, start: Batched | None) -> Trajectory:
        shape = state.control.status.shape
        elapsed = jnp.broadcast_to(elapsed, shape)
        # The steps are taken over a fixed length. A derivative in the interval's length enters as a stretch of time.
        length = lax.stop_gradient(jnp.where(elapsed > 0, elapsed, 1.0))
        stretch = 1 + jnp.where(elapsed > 0, elapsed - length, 0.0) / length
        doses = state.doses
        if self.cyclic_clock and start is not None:
            # The clock may have been set back since the dose.
            doses = {number: dose._replace(time=start - dose.elapsed) for number, dose in doses.items()}
        parameters = Parameters(self.closed_over, rates, start if self.field.reads_time else None, stretch, doses)

        def in_lanes(x: Array) -> Array:
            """Flatten the walk's leading axes into one, and put it last."""
            own = x.shape[len(shape) :]
            return jnp.moveaxis(jnp.broadcast_to(x, shape + own).reshape(-1, *own), 0, -1)

        parameters, y, span, control = jax.tree.map(in_lanes, (parameters, state.amounts, elapsed, state.control))
        # The first failure is the one to report.
        valid = (in_lanes(self.status) == 0) | (control.status != 0)
        control = control._replace(status=jnp.where(valid, control.status, in_lanes(self.status)))
        if self.solver.is_built_in:
            solve = sensitivities.solve
        else:
            from jaxvpc.pk.stepping.with_diffrax import solve  # type: ignore[assignment]
        y, control = solve(Problem(self.field, self.solver), parameters, y, span, control)
        # An interval of no length changes nothing, and still has a derivative in its length.
        slopes = self.field(*lax.stop_gradient((parameters, 0 * span, y)))
        y = tuple(x + jnp.where(span > 0, 0.0, span) * finite(slope) for x, slope in zip(y, slopes, strict=True))
        y, control = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0).reshape(shape + x.shape[:-1]), (y, control))
        doses = {number: dose._replace(elapsed=dose.elapsed + elapsed) for number, dose in state.doses.items()}
        return Trajectory(y, doses, control)

    def observe(self, state: Trajectory, elapsed: Batched | None, rates: ByCompartment) -> Reading:
        return Reading(state.amounts, state.control.status)

    def for_history(self, replaces: Array) -> "Nonlinear":
        """Doses that are added to what is there start from nothing, and need a system with no input of its own."""
        zero = jnp.zeros_like(self.status)
        lanes = jax.tree.map(lambda x: x.reshape(-1, *x.shape[zero.ndim :]), (self.closed_over, zero))
        count = argument_count(self.field.size)
        rest = jax.vmap(lambda values, zero: self.field.formula(values, *[zero] * count))(*lanes)
        driven = (sum(map(jnp.abs, rest)).reshape(zero.shape) > 0) | self.field.has_timed_source  # type: ignore[union-attr]
        solver = dataclasses.replace(self.solver, rtol=self.solver.relative / _STEADY_TIGHTENING)
        return Nonlinear(
            self.closed_over,
            tuple(jnp.where(replaces, x, 0.0) for x in self.starting),
            lax.stop_gradient(jnp.where(driven & ~replaces, float(Status.NOT_ADDITIVE), self.status)),
            self.field,
            solver,
            self.repeats_one_cycle,
        )

    def repeat(self, cycle: Cycle, interval: Batched, count: Batched) -> Trajectory:
        """Only steady states come here. A finite count marks padding."""
        wanted, start = jnp.isinf(count), self.initial()
        start = start._replace(amounts=tuple(jnp.where(wanted, x, 0.0) for x in start.amounts))
        if self.field.reads_date and not self.repeats_one_cycle:
            state, found = endless_history(cycle, start, wanted, lambda state: _steady_tolerance(self.solver, state))
        else:

            def once(amounts: Amounts) -> tuple[Amounts, Trajectory]:
                after = cycle(start._replace(amounts=amounts))
                return after.amounts, after

            def tolerance(after: Trajectory) -> Amounts:
                return tuple(jnp.where(wanted, x, np.inf) for x in _steady_tolerance(self.solver, after))

            state, found = steady_state(once, start.amounts, tolerance)
        failed = ~found & wanted & (self.status == 0)
        control = state.control._replace(status=jnp.where(failed, float(Status.NO_STEADY_STATE), state.control.status))
        return self.mark_failed(state._replace(control=control), failed)

    def join(self, state: Trajectory, earlier: Trajectory, replaces: Array) -> Trajectory:
        amounts = super().join(state.amounts, earlier.amounts, replaces)
        status = jnp.where(state.control.status == 0, earlier.control.status, state.control.status)
        return Trajectory(amounts, earlier.doses, earlier.control._replace(status=status))

    def mark_failed(self, state: Trajectory, where: Array) -> Trajectory:
        return state._replace(amounts=super().mark_failed(state.amounts, where))


def _steady_tolerance(solver: Solver, state: Trajectory) -> Amounts:
    """How close each amount must be to the steady state's."""
    peaks = state.control.peaks
    return tuple(
        floor + 100 * solver.relative * (jnp.abs(x) + peak / 1000)
        for x, peak, floor in zip(state.amounts, peaks, absolute_tolerances(solver, peaks), strict=True)
    )
