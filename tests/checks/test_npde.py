import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxvpc
from jaxvpc import Replicates
from jaxvpc.checks.npde import pool

from ..helpers import KEY, bolus_design, bolus_model


def correlated(subjects=30, samples=4, count=200, seed=0, **options):
    """Normal values with a subject effect. The first data set is the observed one."""
    rng = np.random.default_rng(seed)
    y = (rng.normal(size=(count + 1, subjects, 1)) + rng.normal(size=(count + 1, subjects, samples))).reshape(
        count + 1, -1
    )
    rows = pd.DataFrame({"ID": np.repeat(np.arange(subjects), samples), "TIME": np.tile(np.arange(samples), subjects)})
    rows = rows.assign(DV=y[0], AGE=rows["ID"], SITE=np.array(["a", "b", "c"])[rows["ID"] % 3])
    return jaxvpc.read_study(rows, **options), y[1:]


@pytest.mark.parametrize(
    ("study", "case"),
    [("theophylline", name) for name in ("cholesky", "inverse", "polar")]
    + [("viral_load", name) for name in ("omit", "loq", "ipred", "ppred")],
)
def test_the_values_and_classic_tests_of_the_npde_package(reference, study, case):
    folder = reference / "npde"
    observed = jaxvpc.read_study(folder / f"{study}_observed.csv")
    options = (
        {"censoring": case}
        if study == "viral_load"
        else {"decorrelation": "cholesky" if case == "cholesky" else "symmetric"}
    )
    result = jaxvpc.npde(Replicates.from_table(observed, folder / f"{study}_simulated.csv.gz"), **options)
    expected = pd.read_csv(folder / f"{study}_{case}.csv").dropna(subset="npde")
    found = result.records.dropna(subset="npde")[["completed", "mean", "pd", "npd", "npde"]]
    np.testing.assert_allclose(found, expected[["ycomp", "ypred", "pd", "npd", "npde"]], atol=1e-9, rtol=0)
    stated = json.loads((folder / f"{study}_tests.json").read_text())[case]
    for row in result.classic().to_dict("records"):
        theirs = stated[row.pop("of")]
        assert row.pop("p_wilcoxon") == pytest.approx(theirs["p_wilcoxon"], rel=0.1)
        assert row == pytest.approx({name: theirs[name] for name in row}, rel=1e-5)


def test_the_values_and_the_test_follow_their_definitions():
    study, y = correlated(subjects=5, count=60)
    result = jaxvpc.npde(Replicates.from_array(study, y))
    every = np.r_[study.dv[None], y].reshape(61, 5, 4).swapaxes(0, 1)

    def whitened(values, basis):
        return np.linalg.solve(np.linalg.cholesky(np.cov(basis.T)), values.T)

    white = np.concatenate([whitened(values, values[1:]) for values in every])
    shares = np.clip((white[:, 1:] < white[:, :1]).mean(axis=1), 1 / 120, 119 / 120)
    np.testing.assert_allclose(result.records["npde"], stats.norm.ppf(shares))
    scores = stats.norm.ppf((stats.rankdata(np.concatenate([whitened(x, x) for x in every]), axis=1) - 0.5) / 61)
    blom = stats.norm.ppf((np.arange(1, 21) - 0.375) / 20.25)
    expected = [scores[:, 0].mean(), scores[:, 0].var(ddof=1), 1 - np.corrcoef(np.sort(scores[:, 0]), blom)[0, 1] ** 2]
    np.testing.assert_allclose(result.tests["observed"], expected, atol=1e-11)
    assert len(result.plot().axes) == 4


def test_many_replicates_are_passed_over_twice_with_the_same_values(monkeypatch):
    study = jaxvpc.read_study(bolus_design())
    study = study.with_observations(Replicates(bolus_model(), study, key=KEY, count=301).to_array()[-1])
    replicates = Replicates(bolus_model(), study, key=KEY, count=300)
    whole = jaxvpc.npde(replicates)
    monkeypatch.setattr(pool, "_MOST_POOL", 199)
    streamed = jaxvpc.npde(replicates)
    pd.testing.assert_frame_equal(streamed.records, whole.records)
    assert "first 199 replicates" in repr(streamed)


def test_a_record_with_no_variance_spoils_only_its_subject():
    study, y = correlated(subjects=3)
    whole = jaxvpc.npde(Replicates.from_array(study, y)).records["npde"]
    y[:, 4] = 0
    result = jaxvpc.npde(Replicates.from_array(study, y))
    pd.testing.assert_series_equal(result.records["npde"], whole.mask(study.observations["ID"] == 1))
    assert result.failures["ID"].tolist() == [1]
    assert "No npde for ID 1: singular covariance" in repr(result)
    assert jaxvpc.npde(Replicates.from_array(study, y), where="TIME > 0").failures.empty


def test_too_few_replicates_are_refused_with_the_least_number():
    with pytest.raises(ValueError, match=r"11 samples.*at least 12 replicates"):
        jaxvpc.npde(Replicates.from_array(*correlated(samples=11, count=10)))


def test_more_than_five_thousand_observations():
    result = jaxvpc.npde(Replicates.from_array(*correlated(subjects=1500, count=39)))
    assert result.p_value > 0.05
    assert result.classic()["n"].tolist() == [6000, 6000]


def test_a_missed_covariate_and_a_drift_are_found_by_their_own_tests():
    study, y = correlated(subjects=90)
    rows = study.observations
    leaning = jaxvpc.npde(
        Replicates.from_array(study.with_observations(study.dv + (rows["AGE"] - 45) / 40), y),
        covariates=["AGE", "SITE"],
    )
    assert leaning.p_value_by_covariate < 0.02
    assert (leaning.by_covariate["p_value"] < 0.02).tolist() == [True, False]
    drifting = jaxvpc.npde(Replicates.from_array(study.with_observations(study.dv + (rows["TIME"] == 3)), y))
    assert drifting.by_time.query("p_value <= 0.05")[["x", "statistic"]].values.tolist() == [[3, "mean"]]


def test_censored_values_are_drawn_from_beyond_their_limits():
    study, y = correlated(subjects=1000, samples=1, lloq=-0.5, uloq=1.5)
    records = jaxvpc.npde(Replicates.from_array(study, y)).records
    assert (records.query("CENS == 1")["completed"] < -0.5).all()
    assert (records.query("CENS == -1")["completed"] > 1.5).all()
    assert stats.kstest(records["completed"], stats.norm(0, 2**0.5).cdf).pvalue > 0.01


def test_a_binary_outcome_has_normal_npde():
    y = (np.random.default_rng(0).random((201, 500)) < 0.2).astype(float)
    study = jaxvpc.read_study(pd.DataFrame({"ID": np.arange(500), "TIME": 0, "DV": y[0]}))
    assert stats.kstest(jaxvpc.npde(Replicates.from_array(study, y[1:])).records["npde"], "norm").pvalue > 0.01


def test_npc_counts_records_beyond_their_own_intervals():
    study, y = correlated(count=199)
    result = jaxvpc.npc(Replicates.from_array(study, y), intervals=[90])
    ordered = np.sort(y, axis=0)
    table = result.to_frame()
    assert table["observed"].tolist() == [(study.dv < ordered[9]).sum(), (study.dv > ordered[-10]).sum()]
    assert table["expected"].tolist() == [6, 6]
    assert table["upper"][0] > stats.binom.ppf(0.975, 120, 0.05)  # A subject's records go together.
    assert len(result.plot().axes) == 2
    with pytest.raises(ValueError, match="95% needs at least 39 replicates"):
        jaxvpc.npc(Replicates.from_array(study, y[:20]))
