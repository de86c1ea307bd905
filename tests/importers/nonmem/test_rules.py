"""Rules of NM-TRAN and PREDPP that change the numbers, against values worked out from NONMEM's help."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate

import jaxvpc

from ...helpers import KEY
from .streams import DATA, load, write

BOLUS = {"SUBROUTINES": "ADVAN1", "THETA": "0.1 10", "OMEGA": "0.09", "ERROR": "Y=F+EPS(1)"}
SOLVED = BOLUS | {"SUBROUTINES": "ADVAN6 TOL=6", "MODEL": "COMP=(CENTRAL)", "PK": "K=THETA(1)*EXP(ETA(1))"}
ALGEBRAIC = {"SUBROUTINES": None, "PK": None, "ERROR": None}


def pred(folder, columns, rows, **parts):
    run = load(folder, rows.replace(" ", "\n"), INPUT=columns, **parts)
    return np.asarray(jaxvpc.predict(run.model, run.study)).tolist()


def close(*values):
    return pytest.approx(values, rel=2e-5)


@pytest.mark.parametrize("base", ["WT", "WT*THETA(2)*EXP(ETA(1))/10"])
def test_the_initial_block_runs_on_the_first_record_and_at_each_reset(tmp_path, base):
    code = f"IF (A_0FLG.EQ.1) THEN\nBASE={base}\nA_INITIAL(1)=BASE\nENDIF\nK=THETA(1)*WT/BASE"
    rows = "1,0,2,0,70 1,5,0,1,70 1,10,0,1,140 1,0,3,0,50 1,5,0,1,150 2,0,2,0,20 2,5,0,1,10"
    found = pred(tmp_path, "ID TIME EVID DV WT", rows, **BOLUS | {"PK": code})
    assert found == close(70 * np.exp(-0.5), 70 * np.exp(-1.5), 50 * np.exp(-1.5), 20 * np.exp(-0.25))


def test_the_initial_block_may_count_resets(tmp_path):
    code = "IF (NEWIND<2) N=0\nIF (A_0FLG==1) N=N+1\nK=THETA(1)*N"
    found = pred(tmp_path, "ID TIME EVID AMT DV", "1,0,1,100,0 1,5,0,0,1 1,0,4,100,0 1,5,0,0,1", **BOLUS | {"PK": code})
    assert found == close(100 * np.exp(-0.5), 100 * np.exp(-1))


@pytest.mark.parametrize(
    ("rows", "code", "refused"),
    [
        ("1,0,100,-1,0,1,0,0 1,2,0,0,1,1,0,0 1,4,0,0,1,2,0,0", "R1=10*X", True),
        ("1,0,100,-1,0,1,0,0 1,40,0,0,1,2,0,0", "R1=10*X", True),
        ("1,0,100,-1,0,1,0,0 1,11,0,0,1,1,0,0 1,40,0,0,1,2,0,0", "R1=10*X", False),
        ("1,0,100,-1,0,1,0,0 1,11,0,0,1,1,0,0 1,40,0,0,1,2,0,0", "R1=10*X*EXP(ETA(1))", True),
        ("1,0,100,-1,0,1,0,0 1,11,0,0,1,1,0,0 1,40,0,0,1,2,0,0", "R1=10*X\nF1=1.2", True),
        ("1,0,50,-1,0,1,1,12 1,13,0,0,1,1,0,0 1,40,0,0,1,2,0,0", "R1=10*X", True),
        ("1,0,100,-1,0,1,0,0 1,40,0,0,1,2,0,0", "IF (AMT>0) R1=THETA(2)*X", False),
    ],
)
def test_a_modelled_rate_that_changes_while_it_runs_is_refused(tmp_path, rows, code, refused):
    given = tmp_path, "ID TIME AMT RATE DV X ADDL II", rows
    if refused:
        with pytest.raises(jaxvpc.StudyError, match=r"line 1 \(ID 1\): R1 (has another value|differs)"):
            pred(*given, **BOLUS | {"PK": f"K=0.1\n{code}"})
    else:
        assert pred(*given, **BOLUS | {"PK": f"K=0.1\n{code}"})[-1:] == close(100 * (1 - np.exp(-1)) * np.exp(-3))


@pytest.mark.parametrize(
    ("option", "times", "interval"),
    [("", [0.17, 2, 0.33], 0.33), ("TRANSLATE=(TIME/1/4,II/1.000)", [0.1667, 2, 0.3333], 0.333)],
)
def test_clock_times_are_rounded_and_start_again_at_a_reset(tmp_path, option, times, interval):
    rows = "1,1,8:00,1,9,0,0:20,1\n1,1,8:10,0,0,1,0,0\n1,8,9:00,4,9,0,0,0\n1,8,11:00,0,0,1,0,0\n1,9,7:00,3,0,0,0,0\n"
    parts = {"INPUT": "ID DATE=DROP TIME EVID AMT DV II ADDL", "DATA": f"data.csv {option}", "PK": "K=1"}
    study = load(tmp_path, rows + "1,9,7:20,0,0,1,0,0", **BOLUS | parts).study
    assert study.observations["TIME"].tolist() == times
    assert study.records["II"].iloc[0] == interval


def test_ss_without_a_dose_is_the_model_s_own_steady_state(tmp_path):
    parts = SOLVED | {"DES": "DADT(1)=THETA(2)-K*A(1)", "ERROR": "Y=F+EPS(1)\nIF (RATE>0) Y=0"}
    rows = "1,0,0,0,1,0 1,1,0,0,0,1 1,2,50,0,0,0 1,7,0,0,0,1 1,8,0,0,1,0 1,9,0,0,0,1"
    assert pred(tmp_path, "ID TIME AMT RATE SS DV", rows, **parts) == close(100, 100 + 50 * np.exp(-0.5), 100)


def test_a_steady_state_repeats_the_cycle_from_time_0(tmp_path):
    def exposure(start, end):
        return integrate.quad(lambda t: 0.1 * (1 + 0.8 * np.cos(t / 4)), start, end)[0]

    parts = SOLVED | {"DES": "DADT(1)=-K*(1+0.8*COS(T/4))*A(1)"}
    found = pred(tmp_path, "ID TIME AMT SS II DV", "1,6,100,1,12,0 1,8,0,0,0,1", **parts)
    assert found == close(100 / (1 - np.exp(-exposure(0, 12))) * np.exp(-exposure(6, 8)))


def test_des_reads_the_current_record_whatever_callfl_says(tmp_path):
    parts = SOLVED | {"PK": "CALLFL=1\nK=THETA(1)*X", "DES": "DADT(1)=-K*X*A(1)"}
    assert pred(tmp_path, "ID TIME AMT DV X", "1,0,100,0,1 1,5,0,1,2", **parts) == close(100 * np.exp(-1))


def test_declared_integers_are_truncated_and_divide_as_integers(tmp_path):
    code = "I=TIME/24\nJ=2\nX=TIME/24\nY=100*I+10*(I/J)+I/2+X/100+EPS(1)"
    parts = ALGEBRAIC | {"ABBREVIATED": "DECLARE INTEGER I X,\n DOWHILE J", "PRED": code}
    assert pred(tmp_path, "ID TIME DV", "1,12,1 1,84,1", **parts) == close(0.005, 311.535)


def test_the_code_may_drop_records(tmp_path):
    block = """IF (PRED_IGNORE_DATA_TEST==1) THEN
      IF (OCC==1) RETURN
      IF (WT>70.OR.TIME>15) PRED_IGNORE_DATA=1
      RETURN
    ENDIF"""
    run = load(tmp_path, PK=f"{block}\nCL=THETA(1)\nV=30")
    assert run.study.observations["TIME"].tolist() == [1, 6, 2]
    assert "Not run" not in repr(run)


@pytest.mark.parametrize(
    "parts",
    [
        {"SUBROUTINES": "ADVAN5", "PK": "K20=0.1\nK21=0.1\nK12=2"},
        {"SUBROUTINES": "ADVAN13", "PK": "K=0.1", "DES": "DADT(1)=K*A(2)-2*A(1)\nDADT(2)=2*A(1)-2*K*A(2)"},
    ],
)
def test_flow_towards_a_compartment_that_is_off_is_lost(tmp_path, parts):
    rows = "1,0,1,100,2,0 1,5,0,0,2,1 1,5,2,0,1,0 1,8,0,0,2,1 1,0,4,100,2,0 1,5,0,0,2,1"
    parts = BOLUS | parts | {"MODEL": "COMP=(DEPOT INITIALOFF) COMP=(CENTRAL)"}
    solved = integrate.solve_ivp(lambda t, a: [[-2, 0.1], [2, -0.2]] @ a, (5, 8), [0, 100 / np.e], rtol=1e-10)
    assert pred(tmp_path, "ID TIME EVID AMT CMT DV", rows, **parts) == close(100 / np.e, solved.y[1, -1], 100 / np.e)


@pytest.mark.parametrize(
    ("y", "sigma", "groups", "message"),
    [
        ("EPS(1)", "1", (1, 1), r"EPS\(1\) is shared"),
        ("(2-COPY)*EPS(1)+(COPY-1)*EPS(2)", "BLOCK(2) 1 0.5 1", (1, 1), r"EPS\(2\) is correlated with EPS\(1\)"),
        ("(2-COPY)*EPS(1)+(COPY-1)*EPS(2)", "1 1", (1, 1), None),
        ("EPS(1)+EPS(2)", "BLOCK(2) 1 0.5 1", (1, 2), None),
    ],
)
def test_residuals_that_an_l2_group_shares_are_refused(tmp_path, y, sigma, groups, message):
    given = tmp_path, "ID TIME DV L2 COPY", "1,1,1,{},1 1,1,1,{},2 2,1,1,2,2".format(*groups)
    parts = ALGEBRAIC | {"PRED": f"Y=THETA(1)+{y}", "SIGMA": sigma}
    if message is None:
        assert pred(*given, **parts) == [4, 4, 4]
    else:
        with pytest.raises(jaxvpc.StudyError, match=message):
            pred(*given, **parts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"INPUT": "ID TIME AMT DV WT REPL_"}, "line 5 .*REPL_ repeats a subject"),
        ({"INPUT": "ID TIME AMT DV WT CONT"}, "CONT continues"),
        ({"INPUT": "ID TIME AMT DV WT XVID1"}, "XVID1 runs"),
        ({"INPUT": "ID TIME AMT DV EVID WT"}, "EVID is 60"),
        ({"INPUT": "DROP TIME AMT DV WT", "PRED": "Y=ETA(1)+EPS(1)"} | ALGEBRAIC, "no ID"),
        ({"CHAIN": "FILE=other.ext ISAMPLE=1"}, "CHAIN replaces"),
        ({"SIMULATION": "(1) TRUE=PRIOR"}, "TRUE=PRIOR"),
        ({"SIMULATION": "(1) NOPREDICTION", "ERROR": "Y=EXP(-F)"}, "Y is a likelihood"),
        ({"ESTIMATION": "-2LLIKELIHOOD"}, "Y is a likelihood"),
        ({"PK": "CL=4\nV=30\nISSMOD=1"}, "ISSMOD is not supported"),
        ({"PK": "IF (A_0FLG==1) B=WT\nCL=B\nV=30", "ERROR": "B=2\nY=F+EPS(1)"}, "again in .ERROR"),
        ({"PK": "IF (THETA(1)>WT) PRED_IGNORE_DATA=1\nCL=4\nV=30"}, "own data items"),
        ({"PRED": "IF (ICALL==1) THEN\nDOWHILE(DATA)\nDV=LOG(DV)\nENDDO\nENDIF\nY=EPS(1)"} | ALGEBRAIC, "changes DV"),
        ({"SUBROUTINES": "ADVAN5", "MODEL": "COMP=(A INITIALOFF) COMP=(B)", "PK": "K21=1\nALAG1=1"}, "has a lag"),
        ({"SUBROUTINES": "ADVAN5", "MODEL": "COMP=(A INITIALOFF)", "PK": "K10=1\nA_0(1)=1"}, "cannot have an A_0"),
        ({"data": DATA.replace("\n2,0", "\n\n2,0"), "DATA": "data.csv IGNORE=@ BLANKOK"}, "record of zeros"),
    ],
)
def test_what_would_change_the_numbers_is_refused(tmp_path, changes, message):
    with pytest.raises((jaxvpc.ModelError, jaxvpc.StudyError), match=message):
        load(tmp_path, **changes)


def test_other_tools_names_mean_nothing(tmp_path):
    names = ["DUR", "TINF", "LIMIT", "YTYPE", "ADM", "AMOUNT"]
    data = DATA.replace("\n", ",2" * len(names) + "\n")
    plain, run = load(tmp_path), load(tmp_path, data, INPUT=f"ID TIME AMT DV WT OCC {' '.join(names)}")
    np.testing.assert_array_equal(jaxvpc.predict(run.model, run.study), jaxvpc.predict(plain.model, plain.study))
    assert set(names) <= set(run.study.records)
    replicates = jaxvpc.Replicates(run.model, run.study, key=KEY, count=20)
    assert jaxvpc.vpc(replicates, reference={"WT": 60}).points["y"][0] == pytest.approx(3.1)


def test_a_solver_s_options_reach_the_equations(tmp_path):
    path = write(tmp_path, **SOLVED | {"DES": "DADT(1)=-K*A(1)*(1+COS(9*T))"})
    run = jaxvpc.read_nonmem(path, solver=jaxvpc.Solver(max_steps=2))
    assert jaxvpc.Status.TOO_MANY_STEPS in np.asarray(jaxvpc.predict_status(run.model, run.study))


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet", "data.dta", "data.csv.gz", "wide.txt", "text.dta"])
def test_the_data_may_be_in_any_format(tmp_path, name):
    path = write(tmp_path, DATA="data.csv IGNORE=@ IGNORE=(WT.EQ.90)")
    frame, other = pd.read_csv(tmp_path / "data.csv", na_values=".").astype(float), tmp_path / name
    if name in ("wide.txt", "text.dta"):
        other.write_text(DATA, "utf-16")
    elif name.endswith(".gz"):
        pd.read_csv(tmp_path / "data.csv").to_csv(other, index=False)
    else:
        writers = {".xlsx": frame.to_excel, ".parquet": frame.to_parquet, ".dta": frame.to_stata}
        writers[other.suffix](other, **{"write_index" if other.suffix == ".dta" else "index": False})
    found, expected = (jaxvpc.read_nonmem(path, data=one).study.observations for one in (other, None))
    pd.testing.assert_frame_equal(found, expected)
