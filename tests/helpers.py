import contextlib
import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxvpc

KEY = jax.random.key(0)


def frame(text):
    """A table from rows of comma-separated cells, themselves separated by white space."""
    return pd.read_csv(io.StringIO("\n".join(text.split())), na_values=".")


def study_of(text, **options):
    return jaxvpc.read_study(frame(text), **options)


def fixed(individual, **theta):
    """A model with no random effects, from a function of theta and the covariates."""
    return jaxvpc.Model(lambda theta, eta, cov: individual(theta, cov), theta=theta, error=jaxvpc.Additive(sd=0.1))


def bolus(theta, eta, cov):
    return jaxvpc.OneCompartment(cl=theta["cl"] * jnp.exp(eta["cl"]), v=theta["v"] * jnp.exp(eta["v"]))


def bolus_model(**changes):
    settings = {
        "theta": {"cl": 4, "v": 30},
        "effects": jaxvpc.Normal(variance={"cl": 0.09, "v": 0.04}),
        "error": jaxvpc.Proportional(sd=0.15),
    }
    return jaxvpc.Model(bolus, **(settings | changes))


def bolus_design(subjects=20, times=(1, 2, 4, 8, 12), doses=(100,), **columns):
    """One bolus at time 0. Doses and further columns cycle over the subjects."""
    rows = pd.DataFrame({"ID": np.repeat(np.arange(subjects) + 1, len(times) + 1), "TIME": [0, *times] * subjects})
    for name, values in {"DOSE": doses, **columns}.items():
        rows[name] = np.array(values)[(rows["ID"] - 1) % len(values)]
    return rows.assign(AMT=np.where(rows.index % (len(times) + 1) == 0, rows["DOSE"], 0))


@contextlib.contextmanager
def compilations():
    """The names of the functions that XLA compiles meanwhile."""
    names = []

    def listen(event, _duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
