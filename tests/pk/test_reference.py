"""Predictions against NONMEM and mrgsolve."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxvpc

from ..helpers import fixed


def sampled_after_every_row(table):
    """The files give a value on dose rows too: the one just after the row has been applied."""
    samples = table.assign(EVID=0, **dict.fromkeys(("AMT", "CMT", "RATE", "II", "ADDL", "SS"), 0))
    return jaxvpc.read_study(pd.concat([table[table["EVID"] != 0], samples]).sort_index(kind="stable"))


@pytest.mark.parametrize(("name", "rtol"), [("nonmem", 1e-4), ("mrgsolve_modelled_rate", 1e-8)])
def test_dosing_scenarios(reference, precision, name, rtol):
    table = pd.read_csv(reference / "dosing" / f"{name}.csv")

    def individual(theta, cov):
        dosing = jaxvpc.Dosing(bioavailability=cov["BIOAV"], lag=cov["LAGT"], rate=cov["RAT2"], duration=cov["DUR2"])
        return jaxvpc.OneCompartment(1.1, 20, ka=1.5, dosing={2: dosing}, output=lambda c: 1000 * c)

    found = jaxvpc.predict(fixed(individual), sampled_after_every_row(table))
    np.testing.assert_allclose(found, table["CP"], rtol=rtol if precision == "float64" else 1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "clearance"),
    [
        ("weight", lambda cov: 1.1 * (cov["WT"] / 70) ** 0.75),
        ("crcl_step", lambda cov: 1.1 * cov["CRCL"] / 100),
    ],
)
def test_changing_covariates(reference, precision, name, clearance):
    table = pd.read_csv(reference / "time_varying" / f"{name}.csv")
    model = fixed(lambda theta, cov: jaxvpc.OneCompartment(clearance(cov), 20, ka=1.5))
    found = 1000 * jaxvpc.predict(model, sampled_after_every_row(table))
    np.testing.assert_allclose(found, table["CP"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "form", "order"),
    [
        ("two_cmt", jaxvpc.TwoCompartment, "CL V1 Q V2"),
        ("three_cmt", jaxvpc.ThreeCompartment, "CL V1 Q2 V2 Q3 V3"),
    ],
)
def test_two_and_three_compartments(reference, name, form, order):
    p = json.loads((reference / "ode" / "models.json").read_text())[name]["parameters"]
    study = jaxvpc.read_study(reference / "ode" / f"{name}.csv")
    model = fixed(lambda theta, cov: form(*(p[key] for key in order.split()), ka=p["KA"]))
    np.testing.assert_allclose(jaxvpc.predict(model, study), study.observations["CP"], rtol=1e-7, atol=1e-9)


def test_phenobarbital(reference, precision):
    study, model = jaxvpc.datasets.phenobarbital(), jaxvpc.datasets.phenobarbital_model()
    expected = pd.read_csv(reference / "pheno" / "predictions.csv").query("EVID == 0")
    eta = pd.read_csv(reference / "pheno" / "etas.csv").rename(columns={"ETA1": "cl", "ETA2": "v"})
    np.testing.assert_array_equal(study.dv, expected["DV"])
    np.testing.assert_allclose(study.observations["TAD"], expected["TAD"], atol=1e-9)
    np.testing.assert_allclose(jaxvpc.predict(model, study), expected["PRED"], rtol=1e-4)
    np.testing.assert_allclose(jaxvpc.predict(model, study, eta[::-1]), expected["IPRED"], rtol=1e-4)
