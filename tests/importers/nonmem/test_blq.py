"""Runs that left out their samples below the limit of quantification."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxvpc

from ...helpers import KEY
from .streams import write

ROWS = pd.DataFrame(
    [
        (1, 0, 0, 0, 1), (1, 0, 100, 0, 0), (1, 1, 0, 3.1, 0), (1, 6, 0, 0.8, 0), (1, 24, 0, 0.25, 1),
        (2, 0, 100, 0, 0), (2, 2, 0, 2.4, 0), (2, 30, 0, 0.25, 1),
    ],
    columns=["ID", "TIME", "AMT", "DV", "BLQ"],
).assign(WT=70)  # fmt: skip
BELOW = ROWS["BLQ"] == 1


def read(folder, rows, filters="", *, columns=None, parts=None, **options):
    given = {"INPUT": columns or " ".join(rows), "DATA": f"data.csv IGNORE=@ {filters}"} | (parts or {})
    return jaxvpc.read_nonmem(write(folder, rows.to_csv(index=False, na_rep="."), **given), **options)


@pytest.mark.parametrize(
    ("rows", "filters", "options", "limit"),
    [
        (ROWS, "IGNORE=(BLQ.EQ.1)", {"lloq": 0.5}, 0.5),
        (ROWS, "IGNORE=(BLQ.GT.0)", {}, 0.8),
        (ROWS.assign(LLOQ=0.4), "ACCEPT=(BQL.EQ.0)", {"columns": "ID TIME AMT DV BQL=DROP WT LLOQ=DROP"}, 0.4),
        (ROWS.assign(LLOQ=400), "IGNORE=(BLQ=1)", {}, 0.8),
        (ROWS.assign(ASSAY=0.3), "IGNORE=(BLQ=1)", {"lloq": "assay"}, 0.3),
        (ROWS.assign(MDV=(BELOW | (ROWS["AMT"] > 0)) * 1, DV=ROWS["DV"].mask(BELOW)), "", {}, 0.8),
        (ROWS.assign(OUT=ROWS["BLQ"]), "IGNORE=(OUT.EQ.1)", {}, 0.8),
        (ROWS.drop(columns="BLQ").assign(DV=ROWS["DV"] + ROWS["AMT"]), "IGNORE=(DV.LT.0.5)", {}, 0.5),
        (ROWS.drop(columns="BLQ").assign(DV=ROWS["DV"].astype(str).mask(BELOW, "BLQ")), "IGNORE=(DV=BLQ)", {}, 0.8),
        (ROWS, "", {"parts": {"PK": "IF (BLQ==1) PRED_IGNORE_DATA=1\nCL=4\nV=30"}}, 0.8),
        (ROWS, "IGNORE=(BLQ=1)", {"parts": {"ERROR": "Y=F+EPS(1)\nIF (BLQ==1) Y=0"}}, 0.8),
        (ROWS[1:].drop(columns="BLQ"), "", {"lloq": 0.5}, 0.5),
    ],
)
def test_samples_below_the_limit_are_censored_observations(tmp_path, rows, filters, options, limit):
    run = read(tmp_path, rows, filters, **options)
    observations = run.study.observations
    assert observations["TIME"].tolist() == [1, 6, 24, 2, 30]
    assert observations["DV"].tolist() == [3.1, 0.8, limit, 2.4, limit]
    assert observations["CENS"].tolist() == [0, 0, 1, 0, 1]
    np.testing.assert_array_equal(run.study.design.known_limits().lower, limit)
    assert (np.asarray(jaxvpc.predict(run.model, run.study)) > 0).all()
    assert "censored" in repr(run)


@pytest.mark.parametrize(
    ("filters", "times"),
    [("IGNORE=(BLQ=1,ID=2)", [1, 6, 24]), ("IGNORE=(BLQ=1,TIME.GT.5)", [1, 2]), ("IGNORE=(TIME.GT.5)", [0, 1, 2])],
)
def test_samples_that_are_dropped_for_another_reason_stay_out(tmp_path, filters, times):
    assert read(tmp_path, ROWS, filters).study.observations["TIME"].tolist() == times


def test_a_sample_at_the_dose_s_hour_on_a_later_day_goes_back_in(tmp_path):
    rows = ROWS[1:5].assign(DATE=[1, 1, 1, 2], TIME=["8:00", "8:00", "14:00", "8:00"], BLQ=[0, 1, 0, 1])
    assert read(tmp_path, rows, "IGNORE=(BLQ=1)").study.observations["TIME"].tolist() == [6, 24]


def test_m3_code_beside_the_filter_gives_the_limit(tmp_path):
    code = "IF (BLQ==0) THEN\nF_FLAG=0\nY=F+EPS(1)\nELSE\nF_FLAG=1\nY=PHI((0.6-F)/0.2)\nENDIF"
    study = read(tmp_path, ROWS, "IGNORE=(BLQ=1)", parts={"ERROR": code}).study
    assert study.observations["DV"].tolist() == [3.1, 0.8, 0.6, 2.4, 0.6]
    with pytest.raises(jaxvpc.ModelError, match="lloq= contradicts"):
        read(tmp_path, ROWS, "IGNORE=(BLQ=1)", parts={"ERROR": code}, lloq=0.5)


def test_a_code_for_a_missing_value_is_no_limit(tmp_path):
    study = read(tmp_path, ROWS.drop(columns="BLQ").assign(DV=ROWS["DV"].mask(BELOW, -99)), "IGNORE=(DV.LT.0)").study
    assert not study.design.has_limits


def test_a_limit_belongs_to_the_endpoint_that_has_blq_samples(tmp_path):
    rows = pd.concat([ROWS.assign(DVID=1), ROWS[ROWS["AMT"] == 0].assign(DVID=2, DV=0.1, BLQ=0)])
    rows = rows.sort_index(kind="stable")
    for lloq in (0.5, {1: 0.5}):
        study = read(tmp_path, rows, "IGNORE=(BLQ=1)", lloq=lloq).study
        expected = np.where(study.observations["DVID"] == 1, 0.5, -np.inf)
        np.testing.assert_array_equal(study.design.known_limits().lower, expected)


def test_the_run_is_verified_on_its_own_records_and_can_be_had_as_it_was(tmp_path):
    time = ROWS["TIME"][~BELOW]
    pd.DataFrame({"PRED": 100 / 30 * np.exp(-4 / 30 * time)}).to_csv(tmp_path / "sdtab", index=False)
    run = read(tmp_path, ROWS, "IGNORE=(BLQ=1)", parts={"TABLE": "FILE=sdtab"})
    assert run.agreement["PRED"] < 1e-9
    assert len(run.study.dv) == 5
    own = read(tmp_path, ROWS, "IGNORE=(BLQ=1)", restore_blq=False)
    assert len(own.study.dv) == 3
    assert "2 BLQ samples are left out" in repr(own)


@pytest.mark.parametrize(
    ("rows", "filters", "reason"),
    [(ROWS[~BELOW], "", "No sample"), (ROWS.assign(WT=ROWS["WT"].mask(BELOW)), "IGNORE=(BLQ=1)", "line 6 would be")],
)
def test_without_the_samples_the_vpc_truncates_the_replicates_and_other_checks_refuse(tmp_path, rows, filters, reason):
    run = read(tmp_path, rows, filters, lloq=0.75)
    assert reason in repr(run)
    replicates = jaxvpc.Replicates(run.model, run.study, key=KEY, count=200)
    result, y = jaxvpc.vpc(replicates, bins=1, percentiles=[50]), replicates.to_array()
    assert result.censored is None
    assert "quantifiable" in repr(result)
    assert result.percentiles["median"][0] == pytest.approx(np.median([np.median(x[x >= 0.75]) for x in y]))
    with pytest.raises(jaxvpc.StudyError, match="lacks its records below the limit"):
        jaxvpc.npde(replicates)


@pytest.mark.parametrize("lloq", [float("nan"), [1], "NONE", {3: 0.5}])
def test_a_limit_that_cannot_be_used_is_refused(tmp_path, lloq):
    with pytest.raises(jaxvpc.StudyError, match="lloq="):
        read(tmp_path, ROWS, "IGNORE=(BLQ=1)", lloq=lloq)


def test_the_true_model_gives_uniform_p_values(tmp_path):
    """The data are drawn here, by formula. A third of them lie below the limit."""
    random, times, subjects = np.random.default_rng(0), np.array([1, 4, 8, 12, 16, 24]), 30
    design = pd.DataFrame({"ID": np.repeat(range(subjects), 6), "TIME": np.tile(times, subjects)})
    code = {"SUBROUTINES": None, "PK": None, "ERROR": None, "PRED": "Y=3*EXP(-TIME*EXP(ETA(1))/7)*(1+EPS(1))"}

    def draw(count):
        rate = np.exp(0.3 * random.normal(size=(count, subjects, 1))) / 7
        return (3 * np.exp(-rate * times) * (1 + 0.2 * random.normal(size=(count, subjects, 6)))).reshape(count, -1)

    p_values = []
    for dv in draw(20):
        run = read(tmp_path, design.assign(DV=dv * (dv >= 0.5), BLQ=(dv < 0.5) * 1), "IGNORE=(BLQ.EQ.1)", parts=code)
        p_values.append(jaxvpc.vpc(jaxvpc.Replicates.from_array(run.study, draw(199))).p_value)
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize("column", ["DVID", "CMT"])
@pytest.mark.parametrize(("filters", "mdv"), [("IGNORE=(BLQ=1)", 1), ("IGNORE=(BLQ=1,{}=2)", 0)])
def test_an_endpoint_that_the_run_does_not_fit_stays_out(tmp_path, column, filters, mdv):
    drug = ROWS.assign(MDV=(ROWS["AMT"] > 0) * 1, **{column: 1})
    other = drug[drug["TIME"] == 6].assign(DV=0, BLQ=1, MDV=mdv, **{column: 2})
    study = read(tmp_path, pd.concat([drug, other]).sort_index(kind="stable"), filters.format(column)).study
    assert study.observations["TIME"].tolist() == [1, 6, 24, 2, 30]
    assert study.observations["CENS"].tolist() == [0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("rows", "limit"),
    [
        (ROWS[1:], 0.8),
        (ROWS[1:].assign(LLOQ=0.5), 0.5),
        (ROWS[1:].assign(LLOQ=0.5, DV=ROWS["DV"].mask(BELOW, 0)), 0.5),
    ],
)
def test_stand_in_values_are_censored_and_simulated_as_any_other_sample(tmp_path, rows, limit):
    parts = {"ERROR": "W=1\nIF (BLQ==1) W=50\nY=F+W*EPS(1)", "OMEGA": "0 FIX"}
    run = read(tmp_path, rows, parts=parts)
    assert run.study.observations["DV"].tolist() == [3.1, 0.8, limit, 2.4, limit]
    assert run.study.observations["CENS"].tolist() == [0, 0, 1, 0, 1]
    y = jaxvpc.Replicates(run.model, run.study, key=KEY, count=1000).to_array()
    np.testing.assert_allclose(np.std(y, axis=0), 0.2, rtol=0.1)
    own = read(tmp_path, rows, parts=parts, restore_blq=False)
    assert own.study.dv.tolist() == rows["DV"][rows["AMT"] == 0].tolist()
    assert "2 BLQ samples keep the run's stand-in value" in repr(own)


@pytest.mark.parametrize(
    "rows", [ROWS[1:].assign(DV=[0, 3.1, 0.8, 0.3, 0, 2.4, 0.1]), ROWS[1:].assign(BLQ=[0, 1, 0, 0, 0, 0, 0])]
)
def test_flagged_values_that_were_measured_stay_as_they_are(tmp_path, rows):
    assert not read(tmp_path, rows).study.design.has_limits


def test_one_stand_in_and_a_later_sample_marked_out_are_both_censored(tmp_path):
    rows = ROWS[1:5].assign(DV=[0, 3.1, 0.25, 0.25], BLQ=[0, 0, 1, 1], LLOQ=0.5, OUT=[".", ".", ".", "X"])
    run = read(tmp_path, rows, "IGNORE=(OUT.EQ.X)", parts={"ERROR": "Y=F+EPS(1)\nIF (BLQ==1) Y=0.25+EPS(1)"})
    assert run.study.censored.tolist() == [0, -1, -1]
    expected = 100 / 30 * np.exp(-4 / 30 * np.array([1, 6, 24]))
    np.testing.assert_allclose(jaxvpc.predict(run.model, run.study), expected, rtol=1e-5)


def test_samples_dropped_by_a_flag_above_one_are_pointed_out(tmp_path):
    run = read(tmp_path, ROWS[1:].assign(BLQ=ROWS["BLQ"] * 2), "IGNORE=(BLQ.GT.0)")
    assert len(run.study.dv) == 3
    assert "2 samples whose BLQ is above 1 stay out" in repr(run)
