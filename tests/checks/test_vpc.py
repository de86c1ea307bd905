import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxvpc

from ..helpers import KEY, bolus_design, bolus_model, study_of


def outside(text, *, pred=None, **options):
    """A study whose two replicates repeat its observed values."""
    study = study_of(text, **options)
    return jaxvpc.Replicates.from_array(study, [study.dv] * 2, pred=pred)


def simulated(design, count=200, **options):
    study = jaxvpc.read_study(design, **options)
    study = study.with_observations(jaxvpc.Replicates(bolus_model(), study, key=KEY, count=count + 1).to_array()[-1])
    return jaxvpc.Replicates(bolus_model(), study, key=KEY, count=count)


def test_the_table_is_what_pandas_computes():
    replicates = simulated(bolus_design(doses=(50, 100, 200), ARM=["b", "a"]))
    result = jaxvpc.vpc(
        replicates, bins=[0, 3, 12], stratify="ARM", percentiles=[10, 50], level=0.9, correction="prediction"
    )
    table = pd.concat([replicates.study.observations.assign(REPLICATE=-1), replicates.to_frame()], ignore_index=True)
    table = table.assign(PRED=np.tile(replicates.pred, 201), late=table["TIME"] >= 3)
    groups = [table["ARM"], table["late"], table["REPLICATE"]]
    corrected = table["DV"] * table["PRED"].groupby(groups).transform("median") / table["PRED"]
    curves = corrected.groupby(groups).quantile([0.1, 0.5]).unstack("REPLICATE").to_numpy()
    expected = np.c_[curves[:, 0], np.quantile(curves[:, 1:], [0.05, 0.5, 0.95], axis=1).T]
    np.testing.assert_allclose(result.to_frame()[["observed", "lower", "median", "upper"]], expected, rtol=1e-12)
    assert result.bins[["ARM", "x", "n"]].values.tolist() == [
        ["a", 1.5, 20],
        ["a", 8, 30],
        ["b", 1.5, 20],
        ["b", 8, 30],
    ]


def test_correction_with_a_lower_bound():
    replicates = outside("ID,TIME,DV 1,1,12 2,1,15 3,1,15", pred=[11, 14, 20])
    assert jaxvpc.vpc(replicates, correction="prediction", lower_bound=10).points["y"][0] == pytest.approx(18)
    assert jaxvpc.vpc(replicates, correction="log-prediction").points["y"].tolist() == [15, 15, 9]


def test_a_record_with_pred_zero_is_left_out_on_both_sides_and_counted():
    result = jaxvpc.vpc(outside("ID,TIME,DV,PRED 1,0,9,0 1,1,2,2 1,2,4,2"), bins=1, correction="prediction")
    assert result.left_out == 1
    assert result.to_frame().query("percentile == 50")[["n", "observed", "median"]].values.tolist() == [[2, 3, 3]]
    assert "Left out on both sides: 1" in repr(result)


def test_each_arm_has_its_own_bins():
    result = jaxvpc.vpc(outside("ID,TIME,DV,ARM 1,1,1,A 1,2,1,A 2,24,1,B 2,48,1,B 3,5,1,C"), stratify="arm", bins=2)
    assert result.bins[["arm", "x"]].values.tolist() == [["A", 1], ["A", 2], ["B", 24], ["B", 48], ["C", 5]]
    assert [axes.get_title() for axes in result.plot().axes] == ["arm: A", "arm: B", "arm: C"]


def test_a_third_censored_at_each_end():
    result = jaxvpc.vpc(outside("ID,TIME,DV 1,1,1 2,1,5 3,1,9", lloq=2, uloq=8))
    assert result.censored["observed"].tolist() == pytest.approx([1 / 3, 1 / 3])
    np.testing.assert_array_equal(result.to_frame()["observed"], [np.nan, 5, np.nan])


def test_a_true_model_stays_in_its_band_under_censoring_and_correction():
    replicates = simulated(bolus_design(subjects=2000, times=(4,), doses=(40, 400)), lloq=1)
    result = jaxvpc.vpc(replicates, correction="prediction", level=0.99)
    for table in (result.to_frame(), result.censored):
        assert table["observed"].between(table["lower"], table["upper"]).all()
    assert result.censored["observed"][0] > 0.3
    assert "quantifiable" in repr(result)


def test_a_design_without_dv_gives_the_bands_alone():
    result = jaxvpc.vpc(jaxvpc.Replicates(bolus_model(), jaxvpc.read_study(bolus_design()), key=KEY, count=20), x="TAD")
    assert result.to_frame()["observed"].isna().all()
    assert result.to_frame()["median"].notna().all()
    assert not any("Observed" in text.get_text() for text in result.plot().legends[0].get_texts())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "HOUR"}, "no column 'HOUR'"),
        ({"x": "AGE"}, r"row 1 \(ID 2\): AGE is missing"),
        ({"stratify": "AGE"}, r"row 1 \(ID 2\): AGE is missing"),
        ({"percentiles": [0.05, 0.5, 0.95]}, "0 to 100"),
        ({"level": 95}, "between 0 and 1"),
        ({"correction": True}, "'prediction', 'log-prediction'"),
        ({"correction": "prediction"}, "no column 'PRED'"),
        ({"lower_bound": 1}, "goes with"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxvpc.vpc(outside("ID,TIME,DV,AGE 1,1,1,30 2,1,1,."), **options)


def test_the_plot_shows_the_table():
    result = jaxvpc.vpc(simulated(bolus_design()), percentiles=[50])
    _, axes = plt.subplots()
    assert result.plot(ax=axes, log_y=True, xlabel="Time (h)") is axes.figure
    assert (axes.get_yscale(), axes.get_xlabel()) == ("log", "Time (h)")
    assert "population" in axes.get_title()
    np.testing.assert_array_equal(axes.lines[-1].get_xydata(), result.to_frame()[["x", "observed"]])
    assert len(axes.lines[0].get_xdata()) == 100


def test_labels_stay_text():
    result = jaxvpc.vpc(outside(r"ID,TIME,DV,ARM 1,1,1,<b>$\oops{$", lloq=0.1), stratify="ARM")
    assert "&lt;b&gt;" in result._repr_html_()
    figure = result.plot()
    figure.canvas.draw()
    assert len(figure.axes) == 2


def test_variability_correction_follows_the_formula():
    replicates = simulated(bolus_design(doses=(50, 100)), count=50)
    result = jaxvpc.vpc(replicates, bins=1, variability=True)
    middle = np.median(replicates.pred)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, np.arange(2**31, 2**31 + 1000, dtype=np.uint32))
    further = np.asarray(jax.vmap(lambda key: jaxvpc.simulate(bolus_model(), replicates.study, key=key))(keys))
    spread = (further * middle / replicates.pred).std(axis=0, ddof=1)
    expected = middle + (replicates.study.dv * middle / replicates.pred - middle) * np.median(spread) / spread
    np.testing.assert_allclose(result.points["y"], expected)


def test_reference_correction_to_a_dose_or_to_another_design():
    replicates = simulated(bolus_design(doses=(50, 100)), count=50)
    dv, dose = replicates.study.dv, replicates.study.observations["DOSE"]
    result = jaxvpc.vpc(replicates, reference={"amt": 200}, variability=True)
    np.testing.assert_allclose(result.points["y"], dv * 200 / dose)
    later = jaxvpc.read_study(bolus_design(times=(4, 5, 7, 11, 15), doses=(50, 100)))
    result = jaxvpc.vpc(replicates, reference=later)
    np.testing.assert_allclose(result.points["y"], dv * np.exp(-3 * 4 / 30))
    assert result.bins["x"].tolist() == [4, 5, 7, 11, 15]
    with pytest.raises(jaxvpc.StudyError, match="as many observations"):
        jaxvpc.vpc(replicates, reference=jaxvpc.read_study(bolus_design(times=(1,))))


def test_the_conventions_of_psn():
    study = study_of("ID,TIME,DV 0,0,0 " + " ".join(f"{i},{1 if i == 1 else 2},{i}" for i in range(1, 12)))
    replicates = jaxvpc.Replicates.from_array(study, [study.dv, study.dv, study.dv + 100])
    options = {"where": "ID > 0", "percentiles": [5, 50]}
    assert jaxvpc.vpc(replicates, bins=1, **options).to_frame()["observed"].tolist() == [1.5, 6]
    table = jaxvpc.vpc(replicates, bins=1, convention="psn", **options).to_frame()
    assert table[["observed", "median"]].values.tolist() == [[2, 2], [6, 9]]
    assert jaxvpc.vpc(replicates, bins=[0, 1, 2], convention="psn").bins["n"].tolist() == [2, 10]


def test_a_flag_censors_a_value_at_its_limit_and_limits_may_differ_by_record():
    text = "ID,TIME,DV,CENS,LLOQ,ULOQ 1,1,2,1,2,9 2,1,1.5,0,1,9 3,1,7,-1,1,7 4,1,8,0,1,9"
    assert jaxvpc.vpc(outside(text)).censored["observed"].tolist() == [0.25, 0.25]


def test_bins_may_differ_by_stratum():
    replicates = outside("ID,TIME,DV,ARM 1,1,1,A 1,2,1,A 2,1,1,B 2,2,1,B")
    assert jaxvpc.vpc(replicates, stratify="ARM", bins={"A": 1, "B": [0, 1.5, 3]}).bins["n"].tolist() == [2, 1, 1]
    with pytest.raises(ValueError, match="nothing for the stratum 'B'"):
        jaxvpc.vpc(replicates, stratify="ARM", bins={"A": 1})


def test_endpoints_are_kept_apart_and_discrete_ones_get_categories():
    def individual(theta, eta, cov):
        return jaxvpc.Algebraic({1: 10.0, 2: 0.25, 3: 4.0})

    errors = {1: jaxvpc.Additive(sd=1), 2: jaxvpc.Binary(), 3: jaxvpc.Poisson()}
    rows = pd.DataFrame({"ID": np.arange(300), "TIME": 1, "DVID": [1, 2, 3] * 100, "DV": [10, 1, 0] * 100})
    replicates = jaxvpc.Replicates(jaxvpc.Model(individual, error=errors), jaxvpc.read_study(rows), key=KEY, count=99)
    result = jaxvpc.vpc(replicates, correction="prediction", categories={3: [(0, 3), (4, np.inf)]})
    assert result.percentiles["DVID"].tolist() == [1, 1, 1]
    assert result.proportions[["category", "observed"]].values.tolist() == [
        ["0", 0],
        ["1", 1],
        ["0 to 3", 1],
        ["4 or more", 0],
    ]
    np.testing.assert_allclose(result.proportions["median"], [0.75, 0.25, 0.4335, 0.5665], atol=0.02)
    assert result.p_value == 0.01
    assert [axes.get_ylabel() for axes in result.plot(ylabel={1: "mg/L"}).axes] == ["mg/L", "Proportion", "Proportion"]
    assert jaxvpc.vpc(replicates).proportions.query("DVID == 3")["median"].sum() == pytest.approx(1, abs=0.05)
    with pytest.raises(jaxvpc.StudyError, match="DV is 0, which is in none of the categories"):
        jaxvpc.vpc(replicates, categories={3: [1, 2]})


def test_the_edges_monte_carlo_error_is_their_spread_between_runs():
    study, rng = study_of("ID,TIME,DV 1,1,0"), np.random.default_rng(0)
    runs = [jaxvpc.Replicates.from_array(study, rng.normal(size=(1000, 1))) for _ in range(60)]
    table = pd.concat([jaxvpc.vpc(run, percentiles=[50]).to_frame() for run in runs])
    assert table["upper_se"].mean() == pytest.approx(table["upper"].std(), rel=0.25)


def test_fitted_effects_give_no_p_value():
    replicates = simulated(bolus_design())
    given = jaxvpc.Conditional({"cl": np.zeros(20), "v": np.zeros(20)})
    assert jaxvpc.vpc(replicates.with_target(given)).p_value is None


@pytest.mark.parametrize(
    ("categories", "cuts"),
    [
        ([(-np.inf, 0.99), (1, 2), (2 + 1e-9, np.inf)], [1, 2]),
        ([(0, 0.5), (0.5 + 1e-9, 1.5), (1.5 + 1e-9, 3.2), (3.2 + 1e-9, 9)], [-np.inf, 1.5, np.inf]),
    ],
)
def test_a_censored_value_has_one_category_in_the_data_and_the_replicates(categories, cuts):
    design, model = jaxvpc.read_study(bolus_design(), lloq=1.0, uloq=3.0), bolus_model()
    y = np.asarray(jaxvpc.simulate(model, design, key=jax.random.key(1)))
    study = design.with_observations(y)
    result = jaxvpc.vpc(jaxvpc.Replicates.from_array(study, [y] * 3), categories=categories, bins=1)
    wanted = np.bincount(np.searchsorted(cuts, y), minlength=len(categories)) / len(y)
    np.testing.assert_allclose(result.proportions[["observed", "lower", "upper"]].T, [wanted] * 3)

    mean = jaxvpc.expected(model, study, statistic=result, key=KEY, count=400)[: len(categories)]
    drawn = jaxvpc.Replicates(model, study, key=KEY, count=400).to_array().ravel()
    np.testing.assert_allclose(mean, np.bincount(np.searchsorted(cuts, drawn), minlength=len(mean)) / 40000, atol=0.005)
