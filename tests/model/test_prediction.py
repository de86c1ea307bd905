import math

import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc import Dosing, OneCompartment

from ..helpers import KEY, bolus_model, fixed, study_of

STUDY = study_of("ID,TIME,AMT b,0,30 b,1,0 a,0,30 a,1,0 c,0,30")
ETA = {"cl": [0.1, -0.2, 0.0], "v": [0.3, 0.0, 0.0]}


def test_pred_and_ipred():
    np.testing.assert_allclose(jaxvpc.predict(bolus_model(), STUDY), np.exp([-4 / 30] * 2))
    expected = np.exp([-0.3 - 4 / 30 * np.exp(-0.2), -4 / 30 * np.exp(-0.2)])
    table = pd.DataFrame(ETA).assign(ID=["b", "a", "c"]).sort_values("ID")
    for eta in (ETA, table, table.set_index("ID"), dict(table.set_index("ID"))):
        np.testing.assert_allclose(jaxvpc.predict(bolus_model(), STUDY, eta), expected)


@pytest.mark.parametrize(
    ("eta", "message"),
    [
        ({"cl": [0, 0, 0]}, "lacks v"),
        (ETA | {"ka": [0, 0, 0]}, "eta has ka"),
        (ETA | {"v": [0, 0]}, "the study has 3 subjects"),
        (ETA | {"v": [0, np.nan, 0]}, "not finite for ID a"),
        (pd.DataFrame(ETA), "which subject is which"),
        (pd.DataFrame(ETA).assign(ID=["a", "b", "d"]), "no value for ID c"),
        (pd.DataFrame(ETA).assign(ID=["a", "b", "b"]), "ID b more than once"),
    ],
)
def test_effects_that_do_not_fit_are_refused(eta, message):
    with pytest.raises(jaxvpc.ModelError, match=message):
        jaxvpc.predict(bolus_model(), STUDY, eta)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,TIME,AMT,WT 7,0,5,70 7,1,0,.", r"row 1 \(ID 7\): WT is missing, and is needed by the model"),
        ("ID,TIME,AMT,WT 7,0,5,70 7,1,0,heavy", "row 1 .*WT is 'heavy'"),
        ("ID,TIME,AMT,WGT 7,0,5,70 7,1,0,70", "no column 'WT'.*WGT"),
        ("ID,TIME,AMT,WT,CMT 7,0,5,70,2 7,1,0,70,1", r"row 0 \(ID 7\): the dose goes into compartment 2"),
        ("ID,TIME,AMT,WT,RATE 7,0,5,70,-2 7,1,0,70,0", r"RATE is -2.*Dosing\(duration="),
        ("ID,TIME,AMT,WT,RATE 7,0,5,70,-1 7,1,0,70,0", r"RATE is -1.*Dosing\(rate="),
        ("ID,TIME,AMT,WT,DVID 7,0,5,70,0 7,1,0,70,1 7,1,0,70,2", "row 2 .*DVID 1, 2"),
    ],
)
def test_a_study_that_does_not_suit_the_model_is_refused_at_once(text, message):
    with pytest.raises(jaxvpc.StudyError, match=message):
        jaxvpc.Replicates(fixed(lambda theta, cov: OneCompartment(1, cov["wt"])), study_of(text), key=KEY)


def test_columns_that_the_model_does_not_read_may_have_gaps():
    model = fixed(lambda theta, cov: OneCompartment(0, cov["WT"] * cov.get("SCALE", 1)))
    assert jaxvpc.predict(model, study_of("ID,TIME,AMT,WT,AGE 1,0,10,5,. 1,1,0,5,old")) == pytest.approx(2)


@pytest.mark.parametrize(
    ("individual", "message"),
    [
        (lambda theta, cov: {"cl": 1}, "returned dict"),
        (lambda theta, cov: OneCompartment(theta["CL"], 1), "asks for 'CL'. theta has cl"),
        (lambda theta, cov: OneCompartment(1 if cov["TIME"] > 1 else 2, 1), "jnp.where"),
        (lambda theta, cov: OneCompartment(math.exp(theta["cl"]), 1), "jnp.exp"),
        (lambda theta, cov: OneCompartment(np.ones(2), 1), "cl is an array"),
        (lambda theta, cov: OneCompartment(1, 1, dosing={2: Dosing(lag=1)}), "compartment 2"),
        (lambda theta, cov: OneCompartment(1, 1, dosing=Dosing(lag=1)), "maps compartment numbers"),
    ],
)
def test_mistakes_in_a_model_are_named(individual, message):
    with pytest.raises(jaxvpc.ModelError, match=message):
        jaxvpc.predict(fixed(individual, cl=1), STUDY)
