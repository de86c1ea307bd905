"""One interval by a diffrax solver."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvpc.pk.solver import Status
from jaxvpc.pk.stepping.adaptive import Control, with_peaks
from jaxvpc.pk.stepping.field import Lanes, Parameters, States
from jaxvpc.pk.stepping.problem import Problem
from jaxvpc.pk.stepping.tolerances import absolute_tolerances


def solve(
    problem: Problem, parameters: Parameters, y: States, elapsed: Lanes, control: Control
) -> tuple[States, Control]:
    solver = problem.solver
    control = lax.stop_gradient(with_peaks(control, y))
    elapsed = lax.stop_gradient(elapsed)
    idle = ~(elapsed > 0) | ~jnp.isfinite(sum(y))

    def rates(time: Any, y: Any, parameters: Parameters) -> Any:
        lane = jax.tree.map(lambda x: x[..., None], (parameters, time * parameters.stretch, tuple(y)))
        return jnp.concatenate(problem.field(*lane)) * parameters.stretch

    def one(parameters: Parameters, y: Any, elapsed: Any, floor: Any) -> tuple[Any, Any]:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(rates),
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

    floor = jnp.stack(absolute_tolerances(solver, control.peaks)).min(axis=0)
    new, solved = jax.vmap(one, in_axes=-1)(parameters, jnp.stack(y), jnp.where(idle, 0.0, elapsed), floor)
    status = jnp.where(solved | idle, control.status, float(Status.TOO_MANY_STEPS))
    y = tuple(jnp.where(idle, old, jnp.where(solved, x, np.nan)) for old, x in zip(y, new.T, strict=True))
    return y, control._replace(status=status)
