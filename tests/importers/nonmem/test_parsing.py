"""Parameters, data sets and results in their many spellings."""

import contextlib
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvpc
from jaxvpc.importers.nonmem.code import Interpreter
from jaxvpc.importers.nonmem.graph import Graph
from jaxvpc.importers.nonmem.stream import Line

from .streams import DATA, load, text, write


@pytest.mark.parametrize(
    "theta", ["4 FIX (0,30)", "(4 FIXED) (0 30 INF)", "(0, 4, 10) FIX 3.D1", "(FIX 4) (-INF,30,1000000)", "(4,4,4) 30"]
)
def test_thetas(tmp_path, theta):
    run = load(tmp_path, THETA=theta)
    assert [run.model.theta[name] for name in ("THETA1", "THETA2")] == [4, 30]
    assert run.free[0] == "THETA2"
    assert not run.estimated
    assert "INITIAL values" in repr(run)


@pytest.mark.parametrize(
    "omega",
    [
        "BLOCK(2) 0.09 0.03 0.04",
        "BLOCK(2) FIX\n0.09\n0.03, 0.04",
        "BLOCK(2) SD CORRELATION 0.3 0.5 0.2",
        "BLOCK(2) 0.09 0.5 0.04 CORR",
        "BLOCK(2) STANDARD COVARIANCE 0.3 0.03 0.2",
        f"BLOCK(2) CHOLESKY 0.3 0.1 {0.03**0.5}",
    ],
)
def test_omegas(tmp_path, omega):
    values = jaxvpc.parameters(load(tmp_path, OMEGA=omega).model)
    names = "variance[ETA1]", "covariance[ETA1,ETA2]", "variance[ETA2]"
    np.testing.assert_allclose([values[name] for name in names], [0.09, 0.03, 0.04])


def test_names_come_from_comments_where_those_are_unique(tmp_path):
    run = load(tmp_path, THETA="4 ; 1. CL (L/h)\n30 ; größe\n1 ; WT on CL\n2 ; WT on V", OMEGA="(0.3 SD) ; IIV_CL")
    expected = {"CL": 4, "größe": 30, "THETA3": 1, "THETA4": 2, "SIGMA(1,1)": 0.04, "variance[IIV_CL]": 0.09}
    assert jaxvpc.parameters(run.model) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "times"),
    [
        ({"DATA": "data.csv IGNORE=@ IGNORE=(WT.GT.70, TIME.EQ.6)"}, [1, 20]),
        ({"DATA": "data.csv IGN=I ACCEPT=(OCC.EQN.1.0)"}, [1, 6, 2]),
        ({"DATA": "'data.csv' IGNORE='@' IGNORE=(WT.EQ.60.0)"}, [1, 6, 20, 2, 24]),
        ({"INPUT": "ID HOUR=TIME DOSE=AMT DV=CONC WT OCC=DROP", "DATA": "data.csv IGNORE=@ IGNORE(OCC=2)"}, [1, 6, 2]),
    ],
)
def test_filters_and_synonyms(tmp_path, changes, times):
    assert load(tmp_path, **changes).study.observations["TIME"].tolist() == times


def test_files_as_windows_saves_them(tmp_path):
    clean = load(tmp_path)
    (tmp_path / "data.csv").write_text(DATA.replace(",", " , ") + "\n\n", "utf-8-sig", newline="\r\n")
    (tmp_path / "run.mod").write_text(text(PROBLEM="Étude").lower().replace(" ", "\t"), "cp1252", newline="\r\n")
    pd.testing.assert_frame_equal(jaxvpc.read_nonmem(tmp_path / "run.mod").study.records, clean.study.records)
    european = DATA.replace(",", ";").replace(".", ",").replace(";,;", ";;")
    for data in (european, european.replace(";", "\t"), DATA + ",,,,,\n", re.sub(r"([^,\n]+)", r'"\1"', DATA)):
        pd.testing.assert_frame_equal(load(tmp_path, data).study.records, clean.study.records)
    with pytest.raises(jaxvpc.StudyError, match="line 3: DV is '3,1'"):
        load(tmp_path, european.replace("200", "1.200"))


def test_dates_and_clock_times(tmp_path):
    data = "1,12/31/2023,22:30,100,.,70\n1,1/1/2024,0:00,0,2,70\n1,1/2/2024,8:15,0,1,70"
    assert load(tmp_path, data, INPUT="ID DATE=DROP TIME AMT DV WT").study.observations["TIME"].tolist() == [1.5, 33.75]


EXT = """TABLE NO.     1: First
 ITERATION THETA1 THETA2 SIGMA(1,1) OMEGA(1,1) OBJ
 -1000000000 1.0E+00 1.0E+00 1.0E+00 1.0E+00 9
TABLE NO.     2: Second
 ITERATION THETA1 THETA2 SIGMA(1,1) OMEGA(1,1) OBJ
 0 4.0E+00 3.0E+01 4.0E-02 9.0E-02 9
 -1000000000 5.0E+00 3.5E+01 1.0E-02 1.0-100 8
"""


def test_results_are_those_of_the_last_step_and_are_compared_with_the_table(tmp_path):
    path = write(tmp_path, PK="MU_1=LOG(THETA(1))\nCL=EXP(MU_1+ETA(1))\nV=THETA(2)\nS1=V", TABLE="ID FILE=sdtab")
    path.with_suffix(".ext").write_text(EXT)
    path.with_suffix(".phi").write_text("TABLE NO. 1: SAEM\n SUBJECT_NO ID PHI(1)\n 1 1 1.7\n 2 2 1.5\n")
    amounts = (
        100
        * np.r_[np.exp(-np.array([0, 1, 6]) / 7), 0, np.exp(-20 / 7) + np.exp(-8 / 7), 0, 2 * np.exp([-2 / 7, -24 / 7])]
    )
    table = pd.DataFrame({"ID": [1] * 5 + [2] * 3, "PRED": amounts / 35})
    table.to_csv(tmp_path / "sdtab", sep=" ", index=False, float_format="%.4E")
    run = jaxvpc.read_nonmem(path)
    assert jaxvpc.parameters(run.model) == {"CL": 5, "V": 35, "SIGMA(1,1)": 0.01, "variance[IIV_CL]": 1e-100}
    np.testing.assert_allclose(run.eta["IIV_CL"], np.array([1.7, 1.5]) - np.log(5))
    assert run.agreement["PRED"] < 1e-4
    for ext, message in [
        (EXT.replace("3.5E+01", "3.6E+01"), "does not reproduce the run"),
        (EXT.rpartition(" -1000")[0], "did not finish"),
        (EXT[:-12], "not a whole NONMEM table"),
        (EXT.replace("THETA2", "THETA3"), "not from this control stream"),
    ]:
        path.with_suffix(".ext").write_text(ext)
        with pytest.raises(ValueError, match=message):
            jaxvpc.read_nonmem(path)


FORMULAS = st.recursive(
    st.sampled_from(["2.", "0.5", "3.0", "1.5E0"]),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["+", "-", "*", "/", " - -"]), inner).map("".join),
        inner.map("({})".format),
        inner.map("(-ABS({})**2.**.5)".format),
    ),
)


@given(FORMULAS)
def test_arithmetic_has_the_precedence_that_fortran_and_python_share(formula):
    with contextlib.suppress(ZeroDivisionError):
        expected = eval(formula, {"ABS": abs})
        found = Interpreter(Graph(), {}, {}).run([Line("test", 1, f"X = {formula}", "")]).variables["X"]
        assert found.value == pytest.approx(expected, nan_ok=True)


WORDS = "$PK $ERROR $THETA $OMEGA $DES $MODEL $TABLE $ ( ) , = ; & ** - .EQ. .AND. IF THEN ELSE ENDIF EXIT FIX SAME"
MORE = " SD X3 0 1 1E999 .5 ETA(1) EPS(1) A(1) THETA(9) LOG F_FLAG=1 Y F ID DV TIME DROP ADVAN6 IGNORE=( RECORDS=0"
EDITS = st.tuples(
    st.integers(0, len(text())),
    st.integers(0, 12),
    st.one_of(
        st.text(max_size=4), st.lists(st.sampled_from([*(WORDS + MORE).split(), "\n"]), max_size=5).map(" ".join)
    ),
)


@settings(max_examples=300)
@given(st.lists(EDITS, min_size=1, max_size=3), st.sampled_from(["run.mod", "run.mod", "data.csv", "run.ext"]))
def test_any_text_gives_a_model_or_a_refusal_that_names_the_file(tmp_path_factory, edits, name):
    path = write(tmp_path_factory.mktemp("run"))
    changed = {"run.mod": text(), "data.csv": DATA, "run.ext": EXT}[name]
    for place, length, new in edits:
        place %= len(changed) + 1
        changed = changed[:place] + new + changed[place + length :]
    path.with_name(name).write_text(changed, "utf-8")
    try:
        outcome = repr(jaxvpc.read_nonmem(path))
    except (jaxvpc.ModelError, jaxvpc.StudyError) as error:
        outcome = str(error)
    assert any(one in outcome for one in ("run.mod", "data.csv", "run.ext"))
