"""Imported models against formulas and matrix exponentials."""

import jax
import numpy as np
import pytest
from scipy import integrate, linalg

import jaxvpc

from ...helpers import KEY
from .streams import DATA, load

ONE_DOSE = "ID,TIME,AMT,DV,WT,OCC\n1,0,100,.,70,1\n1,0.5,0,1,70,1\n1,3,0,1,70,1\n1,20,0,1,70,1\n"
TIMES = np.array([0.5, 3, 20])
K, OUT, BACK, KA = 0.2, (0.3, 0.05), (0.4, 0.02), 1.5


def rate_matrix(depot, peripherals):
    size = depot + 1 + peripherals
    matrix = np.zeros((size, size))
    matrix[depot, 0] = KA * depot
    for i in range(peripherals):
        matrix[depot + 1 + i, depot], matrix[depot, depot + 1 + i] = OUT[i], BACK[i]
    return matrix - np.diag(matrix.sum(axis=0) + K * (np.arange(size) == depot))


def exponents(peripherals):
    rates = np.sort(-np.linalg.eigvals(rate_matrix(0, peripherals)).real)[::-1]
    return dict(zip(("ALPHA", "BETA", "GAMMA"), rates, strict=False))


ALPHA, BETA = exponents(1).values()
FORMS = [
    (1, 1, 0, 0, {"K": K}),
    (2, 2, 1, 0, {"CL": 2, "V": 10}),
    (3, 3, 0, 1, {"CL": 2, "V": 10, "Q": 3, "VSS": 17.5}),
    (3, 5, 0, 1, {"AOB": (ALPHA - 0.4) / (0.4 - BETA), **exponents(1)}),
    (4, 1, 1, 1, {"K": K, "K23": 0.3, "K32": 0.4}),
    (4, 4, 1, 1, {"CL": 2, "V2": 10, "Q": 3, "V3": 7.5}),
    (4, 6, 1, 1, {"K32": 0.4, **exponents(1)}),
    (11, 6, 0, 2, {"K21": 0.4, "K31": 0.02, **exponents(2)}),
    (12, 4, 1, 2, {"CL": 2, "V2": 10, "Q3": 3, "V3": 7.5, "Q4": 0.5, "V4": 25}),
    (5, 1, 1, 1, {"K12": KA, "K20": K, "K2T3": 0.3, "K32": 0.4}),
]


@pytest.mark.parametrize(("advan", "trans", "depot", "peripherals", "values"), FORMS)
def test_each_parameterisation(tmp_path, advan, trans, depot, peripherals, values):
    code = "\n".join(f"{name}={value}" for name, value in {**values, "KA": KA, f"S{depot + 1}": 10}.items())
    model = "COMP=(DEPOT) COMP=(CENTRAL) COMP=(PERIPH)" if advan == 5 else None
    run = load(tmp_path, ONE_DOSE, SUBROUTINES=f"ADVAN{advan} TRANS{trans}", PK=code, MODEL=model)
    expected = [10 * linalg.expm(rate_matrix(depot, peripherals) * time)[depot, 0] for time in TIMES]
    np.testing.assert_allclose(jaxvpc.predict(run.model, run.study), expected, rtol=1e-9)


@pytest.mark.parametrize(("out", "back", "dosed"), [(0, 0.3, 2), (0.1, 0, 1)])
def test_an_exchange_that_runs_one_way(tmp_path, out, back, dosed):
    data = f"1,0,100,.,{dosed}\n1,5,0,1,1"
    run = load(tmp_path, data, INPUT="ID TIME AMT DV CMT", SUBROUTINES="ADVAN3", PK=f"K=0.1\nK12={out}\nK21={back}")
    expected = 100 * linalg.expm(5 * np.array([[-0.1 - out, back], [out, -back]]))[0, dosed - 1]
    assert jaxvpc.predict(run.model, run.study)[0] == pytest.approx(expected)


def test_the_default_dose_passes_over_a_compartment_that_takes_none(tmp_path):
    parts = {"SUBROUTINES": "ADVAN5", "MODEL": "COMP=(MET NODOSE) COMP=(CENTRAL)", "PK": "K21=0.1\nK10=1"}
    run = load(tmp_path, ONE_DOSE, **parts)
    np.testing.assert_allclose(jaxvpc.predict(run.model, run.study), 100 * np.exp(-0.1 * TIMES))


@pytest.mark.parametrize(
    ("code", "addl", "refused"),
    [
        ("F1=1-OCC/4", 1, True),
        ("F1=1-OCC/4\nALAG1=3", 0, True),
        ("F1=EXP(ETA(1))\nIF (OCC==2) F1=EXP(ETA(2))", 1, True),
        ("F1=1-OCC/4\nALAG1=1", 0, False),
        ("F1=1-OCC/4", 0, False),
    ],
)
def test_bioavailability_that_nonmem_would_read_on_a_later_record_is_refused(tmp_path, code, addl, refused):
    parts = {"INPUT": "ID TIME AMT DV OCC ADDL II", "PK": f"CL=4\nV=30\n{code}", "OMEGA": "0.1 0.1"}
    data = f"1,0,100,.,1,{addl},10\n1,2,0,1,1,0,0\n1,15,0,1,2,0,0"
    if refused:
        with pytest.raises(jaxvpc.StudyError, match=r"line 1 \(ID 1\): F1 differs"):
            load(tmp_path, data, **parts)
    else:
        run = load(tmp_path, data, **parts)
        assert jaxvpc.predict(run.model, run.study)[0] == pytest.approx(75 * np.exp(-4 / 30 * (2 - ("LAG" in code))))


def test_saturable_elimination(tmp_path):
    run = load(tmp_path, ONE_DOSE, SUBROUTINES="ADVAN10", PK="VM=8\nKM=30\nS1=10")
    solved = integrate.solve_ivp(lambda t, a: -8 * a / (30 + a), (0, 20), [100], t_eval=TIMES, rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(jaxvpc.predict(run.model, run.study), solved.y[0] / 10, rtol=1e-5)


def algebraic(folder, code, data=DATA, **parts):
    return load(folder, data, SUBROUTINES=None, PK=None, ERROR=None, PRED=code, **parts)


def test_nested_blocks_run_in_order_and_leave_no_nan_in_a_gradient(tmp_path):
    code = """X = TIME - 2
    IF (X.GT.0) THEN
      Z = LOG(THETA(1)*X)
      IF (Z > 3 .AND. .NOT. WT == 90) THEN
        X = -1
        Z = Z + X
      ELSE IF (WT.EQ.90) THEN
        Z = -2**2
      ENDIF
      IF (X < 0) Z = 10*Z
    ELSE
      Z = SQRT(-X*THETA(1)) &
         + 1.D-1
    END IF
    Y = Z + ETA(1) + EPS(1)"""
    run = algebraic(tmp_path, code)
    expected = [8**0.5 + 0.1, 2.1, np.log(16), 10 * np.log(40) - 10, 10 * np.log(72) - 10, 8**0.5 + 0.1, 0.1, -4]
    np.testing.assert_allclose(jaxvpc.predict(run.model, run.study), expected)
    slope = jax.grad(lambda model: jaxvpc.predict(model, run.study).sum())(run.model).theta["CL"]
    assert slope == pytest.approx(2 * 2 / (2 * 8**0.5) + 1 / 4 + 1 / 4 + 10 / 4 + 10 / 4)


def test_a_value_that_the_data_decide_is_carried_between_records(tmp_path):
    run = algebraic(tmp_path, "IF (AMT>0) LAST=TIME\nIF (NEWIND<2) N=0\nN=N+1\nY=100*N+TIME-LAST+EPS(1)")
    np.testing.assert_allclose(jaxvpc.predict(run.model, run.study), [100, 201, 306, 400, 508, 100, 202, 324])


def test_pk_that_runs_once_keeps_the_first_record_s_covariates(tmp_path):
    data = ONE_DOSE.replace("1,70,1", "1,.,1")
    run = load(tmp_path, data, PK="CALLFL=1\nCL=4\nV=30*WT/70\nS1=V", ERROR="(ONLY OBSERVATIONS)\nY=F+WT+EPS(1)")
    np.testing.assert_allclose(jaxvpc.predict(run.model, run.study), 100 / 30 * np.exp(-4 / 30 * TIMES))


def test_mu_referencing_and_occasions_that_share_a_variance(tmp_path):
    code = "MU_1=LOG(THETA(1))\nIOV=ETA(2)\nIF (OCC==2) IOV=ETA(3)\nY=LOG(EXP(MU_1+ETA(1)+IOV))+0*EPS(1)"
    run = algebraic(tmp_path, code, OMEGA="0.09\n$OMEGA BLOCK(1) 0.04\n$OMEGA BLOCK(1) SAME")
    assert [name for name in run.free if "variance" in name] == ["variance[ETA1]", "variance[ETA2]"]
    assert run.model.endpoint is None
    assert set(run.free) == set(jaxvpc.parameters(run.model))
    y = jaxvpc.Replicates(run.model, run.study, key=KEY, count=20_000).to_array()[:, [0, 1, 4]]
    np.testing.assert_allclose(y.mean(), np.log(4), atol=0.01)
    np.testing.assert_allclose(np.cov(y.T), [[0.13, 0.13, 0.09], [0.13, 0.13, 0.09], [0.09, 0.09, 0.13]], atol=0.005)


@pytest.mark.parametrize(
    ("code", "sigma", "moments"),
    [
        ("Y=F+F*EPS(1)+EPS(2)", "BLOCK(2) 0.04 0.01 0.25", lambda f: (f, 0.04 * f**2 + 0.02 * f + 0.25)),
        ("IPRED=0\nIF (F>0) IPRED=LOG(F)\nY=IPRED+THETA(1)*ERR(1)", "1 FIX", lambda f: (np.log(f), 16 + 0 * f)),
        ("Y=F*EXP(EPS(1))", "0.04", lambda f: (f * np.exp(0.02), f**2 * np.exp(0.04) * np.expm1(0.04))),
        (
            "Y=F+EPS(1)\nIF (TIME>1) Y=F*EXP(EPS(1))",
            "0.04",
            lambda f: (f * np.exp(0.02 * (TIMES > 1)), np.where(TIMES > 1, f**2 * np.exp(0.04) * np.expm1(0.04), 0.04)),
        ),
    ],
)
def test_the_forms_of_y(tmp_path, code, sigma, moments):
    run = load(tmp_path, ONE_DOSE, ERROR=code, SIGMA=sigma, OMEGA="0 FIX")
    assert run.logarithmic == ("LOG" in code)
    mean, variance = moments(100 / 30 * np.exp(-4 / 30 * TIMES))
    y = jaxvpc.Replicates(run.model, run.study, key=KEY, count=40_000).to_array()
    np.testing.assert_allclose((y.mean(axis=0) - mean) / variance**0.5, 0, atol=0.02)
    np.testing.assert_allclose(y.var(axis=0), variance, rtol=0.03)


M3 = "W=0.3\nIF (DV>=0.5) THEN\nF_FLAG=0\nY=F+W*EPS(1)\nELSE\nF_FLAG=1\nY={}\nENDIF"


def test_the_m3_method_becomes_censoring(tmp_path):
    run = load(tmp_path, ERROR=M3.format("PHI((0.5-F)/W)"), SIGMA="1 FIX")
    observations = run.study.observations
    assert observations["CENS"].tolist() == [0, 0, 0, 0, 1]
    assert observations["DV"].tolist() == [3.1, 1.7, 1.4, 4.4, 0.5]
    np.testing.assert_array_equal(run.study.design.limits.lower, 0.5)


@pytest.mark.parametrize("code", ["Y=F+EPS(1)\nIF (OCC.EQ.1) Y=100-F", "Y=F\nIF (OCC>0) Y=99", "Y=(1-OCC)*F+OCC*99"])
def test_endpoints_are_found_and_kept_apart(tmp_path, code):
    run = load(tmp_path, DATA.replace(",1\n", ",0\n").replace(",2\n", ",1\n"), ERROR=code)
    assert run.model.endpoint == "OCC"
    assert (np.asarray(jaxvpc.predict(run.model, run.study)) > 90).tolist() == [False, False, True, False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"PK": 'CL=4\nV=30\n" CALL MINE(V)'}, "line 7: verbatim Fortran"),
        ({"MIX": "NSPOP=2"}, "mixture models"),
        ({"PK": "IF (TIME==0) CL=THETA(1)\nV=30"}, r"line 5: CL is not set on data.csv, line 3 \(ID 1\)"),
        ({"PK": "CL=4*AGE\nV=30"}, "line 5: AGE is needed"),
        ({"PK": "CL=THETA(3)\nV=30"}, r"THETA\(3\) is not defined"),
        ({"PK": "CL=4\nV=30\nMTIME(1)=2"}, "line 7: MTIME"),
        ({"PK": "CL=4\nIF (WT>1) THEN\nV=30"}, "line 6: this IF has no ENDIF"),
        ({"PK": "V=30\nCL=" + "(" * 60 + "1" + ")" * 60}, "nested more than 50"),
        ({"PK": "CL=4\nV=__import__('os')"}, "cannot be read"),
        ({"ERROR": "Y=F+EPS(1)**2"}, "Y must be a prediction plus"),
        ({"ERROR": "Y=F+DV*EPS(1)"}, "Y depends on DV"),
        ({"ERROR": M3.format("1-PHI((F-0.5)/W)"), "SIGMA": "1 FIX"}, "M3 method alone"),
        ({"ERROR": M3.format("PHI((0.5-F)/W)"), "SIGMA": "0.5"}, "M3 method alone"),
        ({"ESTIMATION": "METHOD=1 LAPLACE LIKE"}, "Y is a likelihood"),
        ({"SUBROUTINES": "ADVAN1 TRANS4"}, "ADVAN1 has no TRANS4"),
        ({"INPUT": "ID TIME AMT DV OCC SEX WT"}, "reads WT, and no line of data.csv"),
        ({"ERROR": "IF (NEWIND<2) LAST=0\nY=F+LAST/2+EPS(1)\nLAST=DV"}, "Y depends on DV"),
        ({"PK": "CALLFL=1\nCL=4+DV\nV=30"}, "Y depends on DV"),
        ({"ERROR": "Y=F+ETA(1)", "SIGMA": None}, "single-subject"),
        ({"DATA": "data.csv IGNORE=@ IGNORE=(TIME.EQ.1.OR.TIME.EQ.6)"}, "not one data item compared"),
        ({"DATA": "data.csv IGNORE=@ IGNORE=(DV.EQ.'.')"}, "compares text with an empty cell"),
        ({"DATA": "absent.csv"}, "absent.csv cannot be opened"),
        ({"PROBLEM": "x" * 1_000_001}, "the limit for a control stream"),
    ],
)
def test_what_is_not_supported_is_refused_with_its_line(tmp_path, changes, message):
    with pytest.raises(jaxvpc.ModelError, match=message):
        load(tmp_path, **changes)
