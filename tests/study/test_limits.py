"""Each endpoint has limits of quantification of its own."""

import jax
import numpy as np
import pytest

import jaxvpc

from ..helpers import frame, study_of

NONE = -np.inf


@pytest.mark.parametrize(
    ("text", "options", "lower"),
    [
        ("DVID,DV 1,<1 1,3 2,7 2,8", {}, [1, 1, NONE, NONE]),
        ("CMT,DV 1,<1 1,3 2,<5 2,8", {}, [1, 1, 5, 5]),
        ("YTYPE,DV,CENS pk,1,1 pk,3,0 pd,0.2,0 pd,8,0", {}, [1, 1, NONE, NONE]),
        ("DVID,DV,LLOQ 1,2,1 1,3,1 2,<5,. 2,8,.", {}, [1, 1, 5, 5]),
        ("DVID,DV,LLOQ,BLQ 1,.,1,1 1,3,.,0 2,7,.,0 2,8,.,0", {}, [1, 1, NONE, NONE]),
        ("DVID,DV 1,0.5 1,3 2,0.5 2,8", {"lloq": {1: 1}}, [1, 1, NONE, NONE]),
        ("DVID,DV 1,0.5 1,3 2,<5 2,8", {"lloq": {"1": 1}}, [1, 1, 5, 5]),
        ("DVID,DV 1,0.5 1,3 2,0.5 2,8", {"lloq": 1}, [1, 1, 1, 1]),
    ],
)
def test_limits_by_endpoint(text, options, lower):
    study = jaxvpc.read_study(frame(text).assign(ID=1, TIME=1), **options)
    assert study.design.known_limits().lower.tolist() == lower
    assert study.with_observations(np.zeros(4)).censored.tolist() == [-(limit > 0) for limit in lower]


@pytest.mark.parametrize(
    ("lloq", "message"), [(1, r"row 1 .*Give each its own limit"), ({3: 1}, "the endpoint 3, and the observations")]
)
def test_a_limit_that_suits_another_endpoint_is_refused(lloq, message):
    with pytest.raises(jaxvpc.StudyError, match=message):
        study_of("ID,TIME,DVID,DV 1,1,1,BLQ 1,1,2,0.2", lloq=lloq)


def test_a_models_own_endpoint_column_does_not_share_a_limit():
    model = jaxvpc.Model(
        lambda theta, eta, cov: jaxvpc.Algebraic({1: 1.0, 2: 2.0}), error=jaxvpc.Additive(sd=1), endpoint="TYPE"
    )
    text = "ID,TIME,TYPE,DV 1,1,1,<1 1,1,2,5"
    with pytest.raises(jaxvpc.StudyError, match=r'TYPE 2 has been given.*"DVID": "TYPE"'):
        jaxvpc.predict(model, study_of(text))
    assert jaxvpc.predict(model, study_of(text, columns={"DVID": "TYPE"})).tolist() == [1, 2]


def test_new_observations_leave_no_old_flag_in_the_records():
    study = study_of("ID,TIME,DV,BQL 1,1,.,Y 1,2,5,N", lloq=1).with_observations([3, 0.5])
    again = jaxvpc.read_study(study.records, lloq=1)
    assert (again.dv.tolist(), again.censored.tolist()) == ([3, 1], [0, -1])


def test_no_flag_may_choose_records():
    study = study_of("ID,TIME,DV,BQL 1,1,.,Y 1,2,5,N", lloq=1)
    for statistic in (jaxvpc.Mean(where="`BQL` == 'N'"), jaxvpc.Mean(by="BQL")):
        with pytest.raises(jaxvpc.StudyError, match="cannot be chosen or grouped by BQL"):
            jaxvpc.summarise(study, statistic)


@pytest.mark.parametrize("placeholder", [0, -99])
def test_a_placeholder_beside_cens_is_not_taken_for_the_limit(placeholder):
    text = f"ID,TIME,DV,CENS 1,1,3,0 1,2,{placeholder},1"
    with pytest.raises(jaxvpc.StudyError, match=f"CENS is 1 and DV is {placeholder}, .*lloq="):
        study_of(text)
    for limit in (0.5, 0):
        assert study_of(text, lloq=limit).dv.tolist() == [3, limit]


@pytest.mark.parametrize("dtype", ["float32", "Float32"])
def test_a_data_frame_in_single_precision_keeps_its_ties(dtype):
    table = frame("ID,TIME,AMT,II,ADDL,DV 1,0,10,0.1,7,. 1,0.7,0,0,0,0.7").astype({"TIME": dtype, "DV": dtype})
    study = jaxvpc.read_study(table, lloq=0.7)
    assert study.censored.tolist() == [0]
    assert study.observations["DOSE_NUMBER"].tolist() == [8]
    assert table["DV"].dtype == dtype


def test_a_censored_row_that_evid_2_leaves_out_is_noted():
    study = study_of("ID,TIME,DV,BLQ,EVID 1,1,3,0,0 1,2,.,1,2", lloq=0.5)
    assert study.notes == ("Censored, and left out by EVID 2: row 1",)


def test_a_study_s_own_values_come_back_censored_and_other_values_at_a_limit_do_not(precision):
    study = study_of("ID,TIME,AMT,DV 1,0,100,. 1,1,0,9 1,2,0,2 1,3,0,0.7 1,4,0,0.1", lloq=0.7, uloq=8)
    sides = jax.jit(lambda y: study.with_observations(y).censored)
    for call in (sides, lambda y: study.with_observations(y).censored):
        assert call(study.dv).tolist() == [1, 0, 0, -1]
        assert call(study.dv * [1, 2, 1, 1]).tolist() == [1, 0, 0, -1]
        assert call(np.array([3, 2, 0.7, 0.7])).tolist() == [0, 0, 0, 0]
