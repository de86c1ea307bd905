"""Jumps that are written with no comparison or rounding in sight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxvpc
from jaxvpc import ODE

from ..helpers import fixed, study_of


def in_a_loop(function):
    return lambda t, at: lax.map(lambda at: function(t, at), at[None])[0]


# Each is 1 before the time ``at``, and 0 after it.
BEFORE = {
    "signbit": lambda t, at: jnp.signbit(t - at),
    "copysign": lambda t, at: 0.5 - jnp.copysign(0.5, t - at),
    "over its size": lambda t, at: 0.5 - 0.5 * (t - at) / jnp.abs(t - at),
    "size over itself": lambda t, at: 0.5 - jnp.abs(t - at) / (2 * (t - at)),
    "over the root of its square": lambda t, at: 0.5 - (t - at) / 2 / jnp.sqrt((t - at) ** 2),
    "argsort": lambda t, at: jnp.argsort(jnp.stack([at, t]))[0],
    "top_k": lambda t, at: lax.top_k(jnp.stack([t, at]), 1)[1][0],
    "moving table": lambda t, at: jnp.searchsorted(jnp.stack([t, t + 99]), at),
    "signbit in a loop": in_a_loop(lambda t, at: jnp.signbit(t - at)),
    "argmax in a loop": in_a_loop(lambda t, at: jnp.stack([t, at]).argmax()),
}


def test_a_brief_window_is_found_with_the_derivatives_of_its_ends():
    def individual(theta, cov):
        def derivatives(t, a):
            ends = zip(BEFORE.values(), theta["opens"] + np.arange(len(BEFORE), dtype=float), strict=True)
            return tuple(
                jnp.asarray(before(t, at + theta["length"]), float) - jnp.asarray(before(t, at), float)
                for before, at in ends
            )

        # Each sample reads another state.
        def output(t, a):
            return jnp.stack(a)[(t - 24).astype(int)]

        return ODE(derivatives, initial=(0,) * len(BEFORE), output=output, solver="explicit")

    study = study_of("ID,TIME,MDV 1,0,1 " + " ".join(f"1,{24 + i},0" for i in range(len(BEFORE))))
    areas, slopes = jax.jvp(
        lambda length: jaxvpc.predict(fixed(individual, opens=7.1, length=length), study), (0.05,), (1.0,)
    )
    assert dict(zip(BEFORE, areas.tolist(), strict=True)) == pytest.approx(dict.fromkeys(BEFORE, 0.05), rel=1e-5)
    assert dict(zip(BEFORE, slopes.tolist(), strict=True)) == pytest.approx(dict.fromkeys(BEFORE, 1.0), rel=1e-5)


def test_copysign_holds_a_state_on_its_edge(precision):
    """Elimination at the rate 2 outruns the input of 1, so the amount falls from 3 to 1 by time 2, and stays."""

    def individual(theta, cov):
        return ODE(lambda t, a: (1 - (1 + jnp.copysign(1.0, a[0] - 1)),), initial=(3,), solver="explicit")

    found = jaxvpc.predict(fixed(individual), study_of("ID,TIME 1,0 1,1.5 1,9"))
    np.testing.assert_allclose(found, [3, 1.5, 1], rtol=1e-4 if precision == "float32" else 1e-6)


def test_other_quotients_and_linear_solves_in_loops_are_no_switches():
    def derivatives(t, a):
        def turn(_, x):
            return jnp.linalg.solve(jnp.array([[2 + t, 1], [1, 3]]), x)

        size = jnp.abs(a[0])
        return (a[0] / (1 + size) - size / (2 + size) + lax.fori_loop(0, 300, turn, jnp.ones(2))[0],)

    assert ODE(derivatives, initial=(0,)).system().initial().control.mode is None
