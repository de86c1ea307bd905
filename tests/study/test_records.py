import jax
import numpy as np
import pandas as pd
import pytest

import jaxvpc

from ..helpers import frame, study_of


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,TIME,AMT 7,24,1 7,2,0", r"row 1 \(ID 7\): TIME goes back from 24 to 2. Sort"),
        ("ID,TIME,DV 7,1,1 7,.,1", "row 1 .*TIME is missing"),
        ("ID,TIME,DV 7,1,1 7,inf,1", "TIME is 'inf'"),
        ("ID,TIME,DV 7,1,1 .,2,1", "row 1: ID is missing"),
        ("ID,TIME,AMT 7,0,-5 7,1,0", "AMT is -5. A dose cannot be negative"),
        ("ID,TIME,AMT,ADDL 7,0,5,3 7,1,0,0", "ADDL is 3 and II is missing"),
        ("ID,TIME,AMT,ADDL,II 7,0,5,4000000000,12 7,1,0,0,0", "ADDL is 4000000000. Use a whole number"),
        ("ID,TIME,AMT,ADDL,II 7,0,5,1.5,12 7,1,0,0,0", "ADDL is 1.5"),
        ("ID,TIME,AMT,II 7,0,5,-12 7,1,0,0", "II is -12"),
        ("ID,TIME,AMT,SS 7,0,5,1 7,1,0,0", "SS is 1 and II is missing"),
        ("ID,TIME,AMT,SS,II 7,0,5,3,12 7,1,0,0,0", "SS is 3"),
        ("ID,TIME,AMT,RATE 7,0,5,-3 7,1,0,0", "RATE is -3"),
        ("ID,TIME,AMT,RATE,EVID 7,0,0,5,1 7,1,0,0,0", "RATE is 5 and AMT is 0"),
        ("ID,TIME,AMT,CMT 7,0,5,-1 7,1,0,1", "CMT is -1"),
        ("ID,TIME,AMT,EVID 7,0,5,5 7,1,0,0", "EVID is 5, rxode2.s event that replaces"),
        ("ID,TIME,AMT,EVID 7,0,5,0", "AMT is 5 on a row with EVID 0"),
        ("ID,TIME,AMT,EVID 7,0,.,1 7,1,.,0", "AMT is missing"),
        ("ID,TIME,AMT,DV 7,0,5,1.5 7,1,0,1", "DV is 1.5 on a row that is a dose"),
        ("ID,TIME,DV,MDV 7,0,.,0 7,1,1,0", "DV is missing, and MDV is 0"),
        ("ID,TIME,AMT 7,0,5", "no observation rows"),
        ("ID,TIME,DV 1,0,1 2,0,1 1,5,1", r'row 2 \(ID 1\).*"separate".*"merge"'),
        ("ID,TIME,DV 1,0,BLQ 1,1,3", "censored, and no limit is given. Pass lloq="),
        ("ID,TIME,DV,BLQ 1,0,0,1 1,1,3,0", "no limit is given"),
        ("ID,TIME,DV,LLOQ 1,0,<0.5,1 1,1,3,1", "DV is <0.5, and LLOQ is 1"),
        ("ID,TIME,DV,LLOQ,ULOQ 1,0,1,5,2", "lower limit, 5, is not below"),
    ],
)
def test_bad_rows_are_refused_with_place_value_and_remedy(text, message):
    with pytest.raises(jaxvpc.StudyError, match=message):
        study_of(text)


def test_too_many_doses_in_all_are_refused_before_they_are_made():
    rows = " ".join(f"{i},0,5,1,1000000 {i},2000000,0,0,0" for i in range(3000))
    with pytest.raises(jaxvpc.StudyError, match=r"\(ID 20\).*past 20,000,000 doses"):
        study_of("ID,TIME,AMT,II,ADDL " + rows)


def test_dates_are_not_taken_for_numbers():
    table = pd.DataFrame({"ID": 1, "TIME": pd.to_datetime(["2024-01-01", "2024-01-02"]), "DV": 1.0})
    assert jaxvpc.read_study(table).observations["TIME"].tolist() == [0, 24]
    with pytest.raises(jaxvpc.StudyError, match="elapsed time"):
        jaxvpc.read_study(table.assign(TIME=table["TIME"] - table["TIME"][0]))


def test_evid_and_mdv_are_derived():
    study = study_of("ID,TIME,AMT,DV 1,0,100,0 1,1,0,5 1,2,0,. 1,3,.,0")
    assert study.records[["EVID", "MDV"]].values.tolist() == [[1, 1], [0, 0], [0, 1], [0, 0]]
    assert study.notes == ("No observation, as DV is empty: row 2",)


def test_a_design_needs_no_dv():
    for text in ("ID,TIME,AMT a,0,100 a,1,0 a,2,0", "ID,TIME,AMT,DV a,0,100,. a,1,0,. a,2,0,."):
        assert np.isnan(study_of(text).dv).tolist() == [True, True]


def test_a_returning_id_is_read_as_asked():
    text = "ID,TIME,DV 1,0,1 2,0,2 1,5,3"
    assert study_of(text, repeated_ids="separate").observations["ID"].tolist() == ["1", "2", "1 (2)"]
    assert study_of(text, repeated_ids="merge").dv.tolist() == [1, 3, 2]


@pytest.mark.parametrize(
    ("rows", "tad", "number"),
    [
        ("0,1,0,0,0 24,0,0,0,0 24,1,0,0,0 24,0,0,0,0", [24, 0], [1, 2]),  # file order at equal times
        ("0,1,0,0,0 5,0,1,0,0 6,2,1,0,0 7,0,0,0,0", [7], [1]),  # rows that are no observation
        ("0,1,1,12,2 12,0,0,0,0 30,0,0,0,0 50,0,0,0,0", [0, 6, 26], [2, 3, 3]),  # ADDL comes first
        ("0,1,1,0.1,3 0.3,0,0,0,0", [0], [4]),  # 3 × 0.1 is 0.3
        ("0,1,1,12,9 13,4,1,0,0 40,0,0,0,0", [27], [1]),  # a reset cancels ADDL
        ("0,0,0,0,0 2,1,1,0,0 3,0,0,0,0 0,3,1,0,0 1,0,0,0,0", [-2, 1, np.nan], [0, 1, 0]),
    ],
)
def test_time_after_dose_and_dose_number(rows, tad, number):
    table = frame("TIME,EVID,MDV,II,ADDL " + rows)
    observations = jaxvpc.read_study(table.assign(ID=1, AMT=100 * table["EVID"].isin([1, 4]))).observations
    np.testing.assert_array_equal(observations["TAD"], tad)
    np.testing.assert_array_equal(observations["DOSE_NUMBER"], number)


def test_a_tad_column_is_kept():
    assert study_of("ID,TIME,AMT,TAD 1,0,5,0 1,2,0,1.75").observations["TAD"].tolist() == [1.75]


@pytest.mark.parametrize(
    ("text", "options", "dv", "censored"),
    [
        ("ID,TIME,DV 1,0,<0.5 1,1,3 1,2,>9", {}, [0.5, 3, 9], [-1, 0, 1]),
        ("ID,TIME,DV 1,0,BLQ 1,1,3", {"lloq": 0.5}, [0.5, 3], [-1, 0]),
        ("ID,TIME,DV,CENS 1,0,1,1 1,1,1,0 1,2,8,-1", {}, [1, 1, 8], [-1, 0, 1]),
        ("ID,TIME,DV,BLQ,LOQ 1,0,0,1,2 1,1,1.5,0,2", {"lloq": "loq"}, [2, 1.5], [-1, 0]),
        ("ID,TIME,DV 1,0,1 1,1,5 1,2,9", {"lloq": 2, "uloq": 8}, [2, 5, 8], [-1, 0, 1]),
    ],
)
def test_censored_values_sit_at_their_limits(text, options, dv, censored):
    study = study_of(text, **options)
    assert (study.dv.tolist(), study.censored.tolist()) == (dv, censored)
    again = jaxvpc.read_study(study.records, **options)
    assert (again.dv.tolist(), again.censored.tolist()) == (dv, censored)


def test_new_observations_are_censored_alike_and_may_be_traced():
    study = study_of("ID,TIME,DV 1,0,<2 1,1,5")
    for swap in (study.with_observations, jax.jit(lambda y: study.with_observations(y))):
        assert swap(np.array([3.0, 1.0])).observations[["DV", "CENS"]].values.tolist() == [[3, 0], [2, 1]]
    with pytest.raises(jaxvpc.StudyError, match="has 2 observations"):
        study.with_observations([1.0])
    with pytest.raises(jaxvpc.StudyError, match=r"row 2 .*Add an LLOQ"):
        study_of("ID,TIME,DV 1,0,<2 1,1,<1 1,2,5").with_observations([1.0, 2.0, 3.0])


def test_a_study_is_not_changed_through_its_source_or_its_tables():
    table = frame("ID,TIME,AMT,DV,WT 1,0,1.5,.,70.5 1,1.5,.,2.5,70.5")
    study = jaxvpc.read_study(table)
    before = study.records
    for other in (table, study.records, study.observations):
        other.iloc[:, 1:5] = -1.0
    pd.testing.assert_frame_equal(study.records, before)
    for array in (study.dv, study.with_observations([1.0]).censored, study.with_values({"WT": [1.0]}).values["WT"]):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_the_shipped_studies():
    pheno, theophylline = jaxvpc.datasets.phenobarbital(), jaxvpc.datasets.theophylline()
    assert (len(pheno.subjects), len(pheno.dv), pheno.dv[0]) == (59, 155, 17.3)
    assert (len(theophylline.subjects), len(theophylline.dv), theophylline.dv.max()) == (12, 132, 11.4)


def test_dvid_0_is_an_endpoint_and_cmt_0_is_not():
    endpoints = [study_of(f"ID,TIME,DV,{name} 1,1,5,0 1,1,1,1").design.endpoint for name in ("DVID", "CMT")]
    assert endpoints == ["DVID", None]
