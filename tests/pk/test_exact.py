"""The closed forms against an independent high-precision solution."""

import functools

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc.engine.planning import plan_for

from ..helpers import frame
from . import histories, oracle

TOLERANCE = {"float64": 1e-10, "float32": 1e-4}


def error(found, expected, subject):
    """Relative to the value plus a thousandth of the subject's peak."""
    peak = pd.Series(expected).groupby(np.asarray(subject)).transform("max").to_numpy()
    return (np.abs(np.asarray(found) - expected) / (expected + 1e-3 * peak + 1e-12)).max()


@functools.cache
def solved(seed, depot, peripherals, modified, changing, infusions):
    shape = {"depot": depot, "peripherals": peripherals}
    table = histories.history(seed, **shape, modified=modified, changing=changing, infusions=infusions)
    return (
        jaxvpc.read_study(table),
        histories.model(**shape, modified=modified),
        oracle.concentrations(table, **shape),
    )


@pytest.mark.parametrize(
    ("depot", "peripherals", "modified", "changing", "infusions"),
    [
        (False, 0, False, True, True),
        (True, 0, True, False, True),
        (False, 1, True, True, True),
        (True, 1, False, False, False),
        (True, 1, True, True, False),
        (False, 2, False, False, True),
        (True, 2, True, True, True),
    ],
)
def test_random_dosing_histories(precision, depot, peripherals, modified, changing, infusions):
    study, model, expected = solved(peripherals, depot, peripherals, modified, changing, infusions)
    found = jaxvpc.predict(model, study)
    assert found.dtype == precision
    assert error(found, expected, study.observations["ID"]) < TOLERANCE[precision]


def with_parameters(table, **values):
    typical = {"CL": 1.0, "V": 20.0, "Q": 3.0, "VP": 400.0, "Q2": 0.5, "VP2": 900.0, "KA": 3.0}
    defaults = histories.NO_DOSE | histories.UNMODIFIED | typical | values
    return table.assign(**{name: value for name, value in defaults.items() if name not in table}).fillna(0)


@pytest.mark.parametrize("modified", [False, True])
def test_a_year_of_dosing(precision, modified):
    table = frame("""ID,TIME,EVID,AMT,CMT,RATE,II,ADDL
        1,0,1,100,1,0,12,729  1,4380.05,0,.,.,.,.,.  1,8748.31,0,.,.,.,.,.  1,8748.4,0,.,.,.,.,.  1,8800,0,.,.,.,.,.
        2,0,1,100,2,1000,24,364  2,8736.05,0,.,.,.,.,.  2,8736.35,0,.,.,.,.,.  2,8759.9,0,.,.,.,.,.""")
    table = with_parameters(table, **({"LAG": 0.3, "F": 0.8} if modified else {}))
    shape = {"depot": True, "peripherals": 1}
    found = jaxvpc.predict(histories.model(**shape, modified=modified), jaxvpc.read_study(table))
    np.testing.assert_allclose(found, oracle.concentrations(table, **shape), rtol=TOLERANCE[precision])


@pytest.mark.parametrize(("peripherals", "modified"), [(0, True), (1, False), (2, False)])
def test_gradients_are_exact_where_rate_constants_coincide(precision, peripherals, modified):
    """Against differences of the oracle, whose digits allow a tiny step."""
    shape = {"depot": True, "peripherals": peripherals}
    table = histories.history(7, **shape, modified=modified, changing=False, subjects=12)
    if modified:  # A dose that arrives exactly at a sample has no derivative.
        table = table.assign(LAG=table["LAG"] + 0.013, SPAN=table["SPAN"] + 0.004)
    model, study = histories.model(**shape, modified=modified), jaxvpc.read_study(table)
    values = oracle.concentrations(table, **shape)
    weights = 1 / (values + 1e-2 * values.mean())

    def loss(model):
        return (jaxvpc.predict(model, study) * weights.astype(precision)).sum()

    gradient = eqx.filter_grad(loss)(model).theta
    for name in gradient:
        up, down = (
            (
                oracle.concentrations(table.assign(**{name.upper(): table[name.upper()] * factor}), **shape) @ weights
                for factor in (1 + 1e-6, 1 - 1e-6)
            )
            if modified or name.islower()
            else (0, 0)
        )
        tolerance = 1e-6 if precision == "float64" else 2e-3
        assert gradient[name] == pytest.approx((up - down) / 2e-6, rel=tolerance, abs=tolerance), name


def test_the_gradient_at_no_exchange_is_the_one_sided_derivative(precision):
    table = frame("ID,TIME,EVID,AMT,CMT,II,SS 1,0,1,100,1,12,1 1,5,0,.,.,.,. 2,0,1,100,1,0,0 2,30,0,.,.,.,.")
    table = with_parameters(table, Q=0.0, Q2=0.0, KA=0.05, VP2=400.0)
    study = jaxvpc.read_study(table)

    def individual(theta, eta, cov):
        return jaxvpc.ThreeCompartment(1.0, 20.0, theta, 400.0, 0.0, 400.0, ka=0.05)

    found = jax.jacfwd(lambda q: jaxvpc.predict(jaxvpc.Model(individual, theta=q, error=jaxvpc.Additive(sd=1)), study))(
        0.0
    )
    at = [oracle.concentrations(table.assign(Q=q), depot=True, peripherals=2) for q in (1e-7, 2e-7)]
    np.testing.assert_allclose(found, (at[1] - at[0]) / 1e-7, rtol=1e-5 if precision == "float64" else 1e-2)


def test_one_regimen_to_a_subject_needs_no_walk(precision):
    rng, rows = np.random.default_rng(0), []
    for subject in range(40):
        p, interval = histories.parameters(rng, 1), rng.choice([0.1, 8, 24])
        dose = {
            "AMT": 100,
            "CMT": rng.choice([1, 2]),
            "II": interval,
            "ADDL": rng.choice([0, 30]),
            "SS": rng.integers(3),
        }
        times = np.round(interval * np.sort(rng.choice([0, 0.3, 1, 7.9, 8, 30, 33], 3)), 6)
        events = [{"TIME": 0, "EVID": 0}] * rng.integers(2) + [{"TIME": 0, "EVID": 1, **dose}]
        rows += [{"ID": subject, **p, **row} for row in events + [{"TIME": t, "EVID": 0} for t in times]]
    table, shape = with_parameters(pd.DataFrame(rows)), {"depot": True, "peripherals": 1}
    model, study = histories.model(**shape, modified=False), jaxvpc.read_study(table)
    assert not plan_for(model, study, 1).features.chained
    found = jaxvpc.predict(model, study)
    assert error(found, oracle.concentrations(table, **shape), study.observations["ID"]) < TOLERANCE[precision]
