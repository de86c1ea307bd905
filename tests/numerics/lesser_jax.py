"""Save some results, as computed by a JAX from which every optional interface has been taken."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd


@jax.jit
def clearance(typical, eta):
    return typical * jnp.exp(eta)


def results():
    import jaxvpc

    def closed(theta, eta, cov):
        return jaxvpc.OneCompartment(clearance(theta, eta["cl"]), 30.0, ka=1.0)

    def stepped(theta, eta, cov):
        def derivatives(t, a):
            return (-jnp.where(t > 3, 2.0, 1.0) * clearance(theta, eta["cl"]) * a[0] / (20 + a[0]),)

        return jaxvpc.ODE(derivatives, initial=(0,), solver="explicit")

    study = jaxvpc.read_study(pd.DataFrame({"ID": 1, "TIME": [0, 2, 8], "AMT": [100, 0, 0]}))
    found = {}
    # The precision is set for this thread alone, and the count takes several tiles.
    with jax.enable_x64(True), jaxvpc.use_backend("cpu"):
        for individual in (closed, stepped):
            effects, error = jaxvpc.Normal(sd={"cl": 0.3}), jaxvpc.Proportional(sd=0.1)
            model = jaxvpc.Model(individual, theta=4.0, effects=effects, error=error)
            found[individual.__name__] = jaxvpc.Replicates(model, study, key=jax.random.key(0), count=600).to_array()
    return found


def take_away():
    """JAX's own code does not go through these names."""
    import equinox  # noqa: F401

    real_jit = jax.jit

    def jit(*arguments, compiler_options=None, **keywords):
        options = {f"{name}_gone": value for name, value in (compiler_options or {}).items()}
        return real_jit(*arguments, compiler_options=options or None, **keywords)

    class Config:
        update = staticmethod(jax.config.update)

    jax.jit, jax.config = jit, Config()
    sys.modules["jax.experimental.xla_metadata"] = None
    del jax.lax.optimization_barrier, jax.make_user_context

    from jaxvpc._numerics import unstable

    # A jitted function's own attributes cannot be deleted.
    unstable.static_arguments = lambda _: None


if __name__ == "__main__":
    take_away()
    np.savez(sys.argv[1], **results())
