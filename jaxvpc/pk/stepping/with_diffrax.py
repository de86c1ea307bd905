"""One interval by a diffrax solver."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxvpc.pk.solver import Status
from jaxvpc.pk.stepping.control import Control, with_peaks
from jaxvpc.pk.stepping.field import Lanes, Parameters, States
from jaxvpc.pk.stepping.problem import Problem
from jaxvpc.pk.stepping.tolerances import absolute_tolerances

Scalar = Float[Array, ""]
Stacked = Float[Array, " state"]
"""One lane's states, as diffrax has them."""


def solve(
    problem: Problem, parameters: Parameters, y: States, elapsed: Lanes, control: Control
) -> tuple[States, Control]:
    """The states after ``elapsed``, or NaN. diffrax solves one lane, and ``vmap`` does the rest."""
    solver = problem.solver
    control = lax.stop_gradient(with_peaks(control, y))
    elapsed = lax.stop_gradient(elapsed)
    idle = ~(elapsed > 0) | ~jnp.isfinite(sum(y))

    def rates(time: Scalar, y: Stacked, parameters: Parameters) -> Stacked:
        lane = jax.tree.map(lambda x: x[..., None], (parameters, time * parameters.stretch, tuple(y)))
        return jnp.concatenate(problem.field(*lane)) * parameters.stretch

    def one(parameters: Parameters, y: Stacked, elapsed: Scalar, floor: Scalar) -> tuple[Stacked, Bool[Array, ""]]:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(rates),  # type: ignore[arg-type]
            solver.method,
            jnp.zeros(()),
            elapsed,
            elapsed / 100,
            y,
            parameters,
            stepsize_controller=diffrax.PIDController(solver.relative, floor, dtmax=solver.max_step),
            adjoint=solver.adjoint or diffrax.DirectAdjoint(),
            max_steps=solver.max_steps,
            throw=False,
        )
        return solution.ys[0], solution.result == diffrax.RESULTS.successful

    # diffrax takes one absolute tolerance for all states.
    floor = jnp.stack(absolute_tolerances(solver, control.peaks)).min(axis=0)
    new, solved = jax.vmap(one, in_axes=-1)(parameters, jnp.stack(y), jnp.where(idle, 0.0, elapsed), floor)
    status = jnp.where(solved | idle, control.status, float(Status.TOO_MANY_STEPS))
    y = tuple(jnp.where(idle, old, jnp.where(solved, x, np.nan)) for old, x in zip(y, new.T, strict=True))
    return y, control._replace(status=status)
