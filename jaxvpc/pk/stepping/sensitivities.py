"""Derivatives of an adaptive solve, in both modes and to any order.

A loop of unknown length cannot be run backwards. But a lane has few inputs, so its whole Jacobian is carried
forwards beside its state, under error control, and contracting that with the tangents is linear.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxvpc.errors import ModelError
from jaxvpc.pk.stepping.adaptive import integrate
from jaxvpc.pk.stepping.control import Control, with_peaks
from jaxvpc.pk.stepping.field import Lanes, Parameters
from jaxvpc.pk.stepping.problem import Carried, Jets, Problem, Seeded
from jaxvpc.pk.stepping.tolerances import magnitudes

T = TypeVar("T")
MAX_DIRECTIONS = 2000


@dataclass(frozen=True, eq=False)
class _Augmented(Problem):
    """Each state has a new leading axis: its value, and then its derivative in each direction."""

    inner: Problem
    varied: tuple[int, ...]
    """The parameters' leaves that have directions."""

    @property
    def order(self) -> int:
        return self.inner.order + 1

    def carry(self, function: Callable[[Parameters, Carried], T], parameters: Seeded, carried: Carried) -> T:
        values, seeds = parameters
        leaves, tree = jax.tree.flatten(values)

        def of_varied(chosen: list[Array], carried: Carried) -> T:
            given = dict(zip(self.varied, chosen, strict=True))
            values = jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
            return self.inner.carry(function, values, carried)

        primals = [leaves[i] for i in self.varied], jax.tree.map(lambda x: x[0], carried)
        along = jax.vmap(lambda *tangents: jax.jvp(of_varied, primals, tangents), out_axes=(None, 0))
        return jax.tree.map(
            lambda x, slopes: jnp.concatenate([x[None], slopes]), *along(seeds, jax.tree.map(lambda x: x[1:], carried))
        )

    def original(self, parameters: Seeded) -> Parameters:
        return self.inner.original(parameters[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(problem: Problem, parameters: Seeded, y: Jets, elapsed: Lanes, control: Control) -> tuple[Jets, Control]:
    return integrate(problem, parameters, y, elapsed, control)


def solve(problem: Problem, parameters: Seeded, y: Jets, elapsed: Lanes, control: Control) -> tuple[Jets, Control]:
    """``integrate``, differentiable in the parameters and the states."""
    call: Callable[..., tuple[Jets, Control]] = functools.partial(_solve, problem)
    if control.mode is not None:
        # JAX 0.10 drops a custom rule when it hoists the constants out of a scan, but not within a checkpoint.
        # Without the rule, a derivative of a gradient would miss the switches.
        call = jax.checkpoint(call, prevent_cse=False, policy=jax.checkpoint_policies.everything_saveable)
    y, control = call(parameters, y, *lax.stop_gradient((elapsed, control)))
    return y, lax.stop_gradient(control)


@functools.partial(_solve.defjvp, symbolic_zeros=True)
def _solve_jvp(
    problem: Problem, primals: tuple[Seeded, Jets, Lanes, Control], tangents: tuple[object, ...]
) -> tuple[tuple[Jets, Control], tuple[Jets, Control]]:
    """Solve a larger problem that has the Jacobian among its states. It calls ``solve``, so any order follows."""
    parameters, y, elapsed, control = primals
    leaves, lanes = jax.tree.leaves(parameters), len(elapsed)
    # The inputs are numbered: the parameters' leaves, and then the states. Each number in one is a direction.
    changes = jax.tree.leaves(tangents[:2], is_leaf=lambda x: isinstance(x, SymbolicZero))
    varied = [i for i, change in enumerate(changes) if not isinstance(change, SymbolicZero)]
    counts = [math.prod(changes[i].shape[:-1]) for i in varied]
    if sum(counts) > MAX_DIRECTIONS:
        raise ModelError(
            f"This derivative has {sum(counts):,} directions for each subject, and the built-in steppers take "
            f"{MAX_DIRECTIONS:,}. A diffrax solver, such as solver=diffrax.Tsit5(), takes more if derivatives has no "
            "switch."
        )

    # Each direction is as long as its input is large, so that one tolerance suits them all.
    sizes = {i: jnp.where(leaf == 0, 1, jnp.abs(leaf)) for i, leaf in enumerate(leaves) if i in varied}
    sizes = lax.stop_gradient(sizes | dict(enumerate(magnitudes(with_peaks(control, y).peaks), len(leaves))))
    seeds = {len(leaves) + i: jnp.zeros((sum(counts), *x.shape), x.dtype) for i, x in enumerate(y)}
    steps = []
    for i, unit in zip(varied, np.split(np.eye(sum(counts)), np.cumsum(counts)[:-1], axis=1), strict=False):
        size = jnp.broadcast_to(sizes[i], changes[i].shape)
        seeds[i] = jnp.asarray(unit.reshape(-1, *size.shape[:-1], 1), size.dtype) * size[None]
        steps.append((changes[i] * (1 / size)).reshape(-1, lanes))

    of_parameters = tuple(i for i in varied if i < len(leaves))
    solved, control = solve(
        _Augmented(problem.field, problem.solver, problem, of_parameters),
        (parameters, [seeds[i] for i in of_parameters]),
        tuple(jnp.concatenate([x[None], seeds[len(leaves) + i]]) for i, x in enumerate(y)),
        elapsed,
        control,
    )
    # The tangent is the slopes in each direction, times how far the input's tangent goes in it.
    step = jnp.concatenate([jnp.zeros((0, lanes)), *steps])
    moved = tuple((x[1:] * step.reshape(len(step), *[1] * (x.ndim - 2), lanes)).sum(axis=0) for x in solved)
    return (tuple(x[0] for x in solved), control), (moved, jax.tree.map(jnp.zeros_like, control))
