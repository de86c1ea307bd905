"""The models that go with the designs of make_designs.py."""

import jax.numpy as jnp

import jaxvpc

EDGES = [0, 0.75, 1.5, 3, 6, 10, 50, 100, 156.5, 157.5, 159, 162, 166, 174, 200]
THETA = {"cl": 4.0, "v": 30.0, "ka": 1.2, "q": 6.0, "vp": 60.0}
VARIANCES = {"e1": 0.09, "e2": 0.04, "e3": 0.16}


def trough(theta, eta, cov):
    return jaxvpc.OneCompartment(theta["cl"] * jnp.exp(eta["e1"]), theta["v"] * jnp.exp(eta["e2"]))


def _central(theta, eta, cov):
    size = cov["WT"] / 70
    return theta["cl"] * size**0.75 * jnp.exp(eta["e1"]), theta["v"] * size * jnp.exp(eta["e2"])


def oral(theta, eta, cov, **dosing):
    ka = theta["ka"] * jnp.exp(eta["e3"])
    return jaxvpc.TwoCompartment(*_central(theta, eta, cov), theta["q"], theta["vp"], ka=ka, **dosing)


def lagged(theta, eta, cov):
    """The oral design, with a lag that differs between subjects, so that doses are ordered on the device."""
    return oral(theta, eta, cov, dosing={1: jaxvpc.Dosing(lag=0.4 * jnp.exp(eta["e3"]))})


def ragged(theta, eta, cov):
    return jaxvpc.TwoCompartment(*_central(theta, eta, cov), theta["q"] * jnp.exp(eta["e3"]), theta["vp"])


def model(name):
    return jaxvpc.Model(
        {"trough": trough, "oral": oral, "ragged": ragged, "lagged": lagged}[name],
        theta=THETA,
        effects=jaxvpc.Normal(variance=VARIANCES),
        error=jaxvpc.Combined(additive=0.1, proportional=0.2),
    )
