import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxvpc
from jaxvpc import compare_predictions

from ..helpers import bolus_model, frame, study_of

TABLE = frame("ID,TIME,DV,PRED,IPRED A,1,8.4,7.0,8.0 A,4,5.1,4.8,5.0 B,1,3.2,4.0,3.5 B,4,2.0,2.5,2.1")
PARTS = [TABLE[["ID", "TIME", name]] for name in ("DV", "PRED", "IPRED")]


def findings(result):
    return "\n".join(result.findings)


def errors(**subjects):
    rows = [(name, t, 10 + e, 10, 10) for name, values in subjects.items() for t, e in enumerate(values)]
    return compare_predictions(pd.DataFrame(rows, columns=TABLE.columns))


def test_two_subjects_by_hand():
    result = compare_predictions(*PARTS)
    np.testing.assert_allclose(result.pooled[["mean_error", "mean_absolute_error"]], [[0.1, 0.75], [0.025, 0.225]])
    np.testing.assert_allclose(result.subjects.query("prediction == 'PRED'")["mean_error"], [0.85, -0.65])
    np.testing.assert_allclose(result.to_frame()["pred_error"], [1.4, 0.3, -0.8, -0.5])
    assert "no validation" in repr(result)


@pytest.mark.parametrize(("shuffled", "seed"), list(itertools.product(range(3), range(2))))
def test_shuffling_a_table_changes_nothing(shuffled, seed):
    parts = [part.sample(frac=1, random_state=seed) if i == shuffled else part for i, part in enumerate(PARTS)]
    pd.testing.assert_frame_equal(
        compare_predictions(*parts[::-1]).to_frame(), compare_predictions(TABLE).to_frame(), check_like=True
    )


def test_patterns_that_pooling_hides():
    cancelling = errors(A=[1.0, 0.8, 1.2], B=[-0.7, -0.9, -0.8])
    np.testing.assert_allclose(cancelling.subjects["mean_error"][:2], [1, -0.8])
    assert "DV − PRED: opposing subject biases cancel" in findings(cancelling)
    assert errors(A=[1, -1, 1], B=[-1, 1, -1]).findings == ()
    lopsided = errors(A=[2.0] * 8, B=[-1], C=[1])
    assert lopsided.pooled[["mean_error", "mean_of_subject_means"]].iloc[0].tolist() == pytest.approx([1.6, 2 / 3])
    assert "run of one sign over time in ID A (8 of 8)" in findings(lopsided)
    assert "ID A (80%) dominates" in findings(lopsided)


def test_unmatched_keys_are_named():
    parts = [*PARTS[:2], PARTS[2].assign(TIME=[1, 4, 1, 5])]
    with pytest.raises(jaxvpc.StudyError, match=r"table 1 lacks \(ID B, TIME 5\). table 3 lacks \(ID B, TIME 4\)"):
        compare_predictions(*parts)
    result = compare_predictions(*parts, unmatched="report")
    assert (len(result.records), len(result.unmatched)) == (3, 2)


def test_repeated_samples_are_legitimate_and_ambiguous_keys_are_not():
    observed = frame("ID,TIME,DV 1,2,5 1,2,6")
    for rows in ("1,2,4,5", "1,2,4,5 1,2,4,5"):
        assert compare_predictions(observed, frame("ID,TIME,PRED,IPRED " + rows)).records["pred_error"].tolist() == [
            1,
            2,
        ]
    differing = frame("ID,TIME,DV,PRED,IPRED 1,2,6,3,5 1,2,5,4,5")
    assert compare_predictions(observed, differing).records["pred_error"].tolist() == [1, 3]
    for tables in (
        (observed, differing.drop(columns="DV")),
        (observed.assign(OCC=[1, 2]), differing[:1].drop(columns="DV")),
    ):
        with pytest.raises(jaxvpc.StudyError, match=r"TIME 2.*more than one record"):
            compare_predictions(*tables)
    with pytest.raises(jaxvpc.StudyError, match="DV differs"):
        compare_predictions(observed, differing[:1])


def test_occasions_and_endpoints_are_keys_and_endpoints_stay_apart():
    table = frame("ID,TIME,OCC,DVID,DV,PRED,IPRED 1,2,1,a,5,4,5 1,2,2,a,5,2,5 1,2,1,b,90,100,95")
    result = compare_predictions(table.drop(columns=["PRED", "IPRED"]), table.drop(columns="DV")[::-1])
    assert result.pooled.query("prediction == 'PRED'")[["DVID", "mean_error"]].values.tolist() == [["a", 2], ["b", -10]]
    assert len(result.plot(endpoint="a").axes) == 6
    with pytest.raises(ValueError, match="endpoint=: a, b"):
        result.plot()


def test_files_with_other_names_dose_rows_and_rounded_times(tmp_path):
    (tmp_path / "data.csv").write_text("id;time;amt;conc\n1;0;100;.\n1;112,533;0;5,5\n")
    (tmp_path / "sdtab").write_text(
        "TABLE NO.  1\n ID TIME MDV PRED IPRE\n 1.0E+00 0 1 9 9\n 1.0E+00 1.1253E+02 0 4 5\n"
    )
    result = compare_predictions(tmp_path / "sdtab", tmp_path / "data.csv", columns={"DV": "conc", "IPRED": "IPRE"})
    assert result.records[["TIME", "pred_error", "ipred_error"]].values.tolist() == [[112.533, 1.5, 0.5]]


RES, IRES = np.array([1.4, 0.3, -0.8, -0.5]), np.array([0.4, 0.1, -0.3, -0.1])


@pytest.mark.parametrize(
    ("res", "ires", "message"),
    [
        (RES, IRES, "agree with DV, PRED and IPRED"),
        (RES, [0.4, 0.1, 0.3, -0.1], "RES − IRES = IPRED − PRED fails on 1 of 4 records: (ID B, TIME 1)."),
        (-RES, -IRES, "The sign is reversed"),
        (1000 * RES, 1000 * IRES, "factor of 1000"),
        (np.round(5.55 * RES, 2), np.round(5.55 * IRES, 2), "factor of 5.55"),
    ],
)
def test_given_errors_are_audited(res, ires, message):
    assert message in findings(compare_predictions(TABLE.assign(RES=res, IRES=ires)))


@pytest.mark.parametrize("layout", ["%.4e", "%.2f", "%.3g"])
def test_rounding_alone_passes_the_audit(layout):
    rng = np.random.default_rng(0)
    dv, pred, ipred = rng.lognormal(1, 2, 500) * rng.lognormal(0, 0.3, (3, 500))
    table = pd.DataFrame({"DV": dv, "PRED": pred, "IPRED": ipred, "RES": dv - pred, "IRES": dv - ipred})
    table = table.map(lambda x: float(layout % x)).assign(ID=1, TIME=range(500))
    assert compare_predictions(table).audit.empty
    table.loc[table["RES"].abs().idxmax(), "RES"] *= -1
    assert compare_predictions(table).audit["TIME"].nunique() == 1


def test_given_summaries_are_audited():
    def audited(**summary):
        return findings(compare_predictions(TABLE, summary={f"PRED {name}": x for name, x in summary.items()}))

    assert "summaries agree" in audited(mean_error=0.1, mean_absolute_error=0.75, n=4)
    assert "sign is reversed" in audited(mean_error=-0.1)
    assert "given as 0.85, and the records give 0.75" in audited(mean_absolute_error=0.85)


def test_a_censored_record_has_a_probability_and_no_error():
    study = study_of("ID,TIME,AMT,DV 1,0,30,. 1,0,0,1.2 1,6,0,<0.5")
    eta, ipred = {"cl": [0.0], "v": [0.0]}, np.exp(-0.8)
    table = frame(f"ID,TIME,DV,PRED,IPRED 1,0,1.2,1,1 1,6,<0.5,{ipred},{ipred}")
    for result in (
        compare_predictions(bolus_model(), study, eta=eta),
        compare_predictions(table, error=bolus_model().error),
    ):
        assert result.records[["pred_error", "ipred_error", "IWRES"]].isna().values.tolist() == [
            [False] * 3,
            [True] * 3,
        ]
        assert result.pooled["n"].tolist() == [1, 1]
        assert result.censored["probability"].tolist() == pytest.approx([stats.norm.cdf(0.5, ipred, 0.15 * ipred)])


def test_plots_share_records_and_limits():
    result = compare_predictions(TABLE)
    axes = result.plot(log=True).axes
    assert axes[0].get_xlim() == axes[0].get_ylim() == axes[3].get_xlim() == axes[3].get_ylim()
    assert len({axes[i].get_ylim() for i in (1, 2, 4, 5)}) == 1
    page = result.plot_subjects(page=2, per_page=1)
    assert (page.axes[0].get_title(), "page 2 of 2" in page.get_suptitle()) == ("ID B", True)
    with pytest.raises(ValueError, match="from 1 to 2"):
        result.plot_subjects(page=3, per_page=1)


def test_dose_rows_without_a_flag_are_not_taken_for_observations():
    table = frame("ID,TIME,DV,PRED,IPRED,RES 1,0,0,9,9,0 1,2,5,4,5,1")
    assert compare_predictions(table).pooled["mean_error"].tolist() == [1, 0]
    with pytest.raises(jaxvpc.StudyError, match="could mark a dose row"):
        compare_predictions(table.drop(columns="RES"))


def test_nonmem_s_own_table_gives_the_model_s_review(reference):
    found = compare_predictions(reference / "pheno" / "data.csv", reference / "pheno" / "pheno_real.tab")
    expected = compare_predictions(jaxvpc.datasets.phenobarbital_model(), jaxvpc.datasets.phenobarbital())
    pd.testing.assert_frame_equal(found.pooled, expected.pooled, atol=1e-4)
