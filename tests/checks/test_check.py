import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxvpc
from jaxvpc import SD, CountAbove, CountBelow, CountResiduals, Custom, Mean, Quantile, Variance
from jaxvpc._numerics.ranks import extremeness, global_p_value

from ..helpers import KEY, bolus_design, bolus_model, study_of


def troughs(subjects, times):
    """Four boluses, 12 h apart."""
    return jaxvpc.read_study(bolus_design(subjects, times).assign(II=12, ADDL=lambda t: 3 * (t["AMT"] > 0)))


def test_seven_large_residuals_among_24_lie_outside_the_conditional_range():
    study, model = troughs(12, (23.9, 47.9)), bolus_model()
    eta = {"cl": np.linspace(-0.4, 0.4, 12), "v": np.zeros(12)}
    z = np.r_[[2.5] * 4, [-2.2] * 3, np.linspace(-1, 1, 17)]
    study = study.with_observations(jaxvpc.predict(model, study, eta) * (1 + 0.15 * z))
    replicates = jaxvpc.Replicates(model, study, key=KEY, count=5000, target=jaxvpc.Conditional(eta))
    result = jaxvpc.check(replicates, CountResiduals())
    assert (result.observed, result.lower, result.median, result.upper, result.outside) == (7, 0, 1, 3, True)
    np.testing.assert_allclose(result.records["IWRES"], z[:7])
    assert result.p_value is None
    for text in ("7 (29.2%)", "conditional", "Shrinkage"):
        assert text in repr(result)


def test_the_count_of_low_troughs_is_the_binomial_that_quadrature_gives():
    model, study = bolus_model(theta={"cl": 2.42, "v": 30}), troughs(100, (48,))
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    cl, v = 2.42 * np.exp(0.3 * nodes[:, None]), 30 * np.exp(0.2 * nodes)
    f = sum(100 / v * np.exp(-cl / v * t) for t in (12, 24, 36, 48)) + 1e-100
    p = weights @ stats.norm.cdf(1, f, 0.15 * f) @ weights / weights.sum() ** 2
    assert p == pytest.approx(0.11, abs=0.004)

    study = study.with_observations(np.where(np.arange(100) < 18, 0.5, 2.0))
    result = jaxvpc.check(jaxvpc.Replicates(model, study, key=KEY, count=20_000), CountBelow(1.0))
    expected = stats.binom(100, p)
    assert (
        np.abs(
            np.bincount(result.values[:, 0].astype(int), minlength=101).cumsum() / 20_000 - expected.cdf(range(101))
        ).max()
        < 0.012
    )
    assert (result.observed, result.lower, result.median, result.outside) == (18, 6, 11, True)
    assert result.upper in (16, 17)
    assert result.p_value == pytest.approx(2 * expected.sf(17), abs=0.008)
    assert result.records["ID"].tolist() == list(range(1, 19))


STUDY = jaxvpc.read_study(bolus_design(8, (1, 2, 2, 8, 12), ARM=["b", "a"]))
VALUES = np.random.default_rng(0).lognormal(size=(41, 40))
OUTSIDE = jaxvpc.Replicates.from_array(STUDY.with_observations(VALUES[0]), VALUES[1:])


def auc(table):
    means = table.groupby("TIME")["DV"].mean()
    return np.trapezoid(means, means.index)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("statistic", "expected"),
    [
        (Mean(), lambda t: t["DV"].mean()),
        (SD(by="arm"), lambda t: t.groupby("ARM")["DV"].std()),
        (Variance(where="tad > 1 and ARM == 'a'"), lambda t: t.query("TAD > 1 and ARM == 'a'")["DV"].var()),
        (Quantile(0.9, by="TIME", bins=[0, 5, 20]), lambda t: t.groupby(t["TIME"] > 5)["DV"].quantile(0.9)),
        (CountAbove(1, by=["ARM", "TIME"]), lambda t: (t["DV"] > 1).groupby([t["ARM"], t["TIME"]]).sum()),
        (Quantile(0.5, of="cmax"), lambda t: t.groupby("ID")["DV"].max().median()),
        (CountBelow(1, of="trough"), lambda t: (t.groupby("ID")["DV"].last() < 1).sum()),
        (Mean(of="auc", where="TIME < 10"), lambda t: np.mean([auc(s) for _, s in t.query("TIME < 10").groupby("ID")])),
        (lambda y: jnp.array([y.max(), y[3]]), lambda t: [t["DV"].max(), t["DV"][3]]),
        (
            Custom(jnp.ptp, of="cmax", by="ARM"),
            lambda t: t.groupby(["ARM", "ID"])["DV"].max().groupby("ARM").agg(np.ptp),
        ),
    ],
)
def test_statistics_are_what_pandas_computes(backend, statistic, expected):
    with jaxvpc.use_backend(backend):
        result = jaxvpc.check(OUTSIDE, statistic)
    for found, y in ((result.observed, VALUES[0]), (result.values[39], VALUES[40])):
        np.testing.assert_allclose(found, expected(STUDY.observations.assign(DV=y)))


def test_p_values_count_the_observed_data_and_ties():
    def p_value(y, **options):
        study = study_of(f"ID,TIME,DV 1,1,{y}")
        return jaxvpc.check(jaxvpc.Replicates.from_array(study, np.arange(1, 20)[:, None]), Mean(), **options).p_value

    assert [p_value(y, alternative="greater") for y in (99, 19, 0)] == [1 / 20, 2 / 20, 1]
    assert [p_value(y) for y in (0, 10)] == [2 / 20, 1]


def test_the_global_p_value_is_uniform_over_exchangeable_data_sets():
    values = np.random.default_rng(0).normal(size=(50, 6)).cumsum(axis=1)
    values[::7, 0] = np.nan
    shares = extremeness(values, "two-sided")
    p = np.sort([global_p_value(np.roll(shares, -i, axis=0)) for i in range(50)])
    np.testing.assert_allclose(p, np.arange(1, 51) / 50)


def test_undefined_replicates_are_left_out_and_counted():
    result = jaxvpc.check(OUTSIDE, lambda y: jnp.where(y[0] > 2, jnp.nan, y[1]))
    kept = VALUES[1:][VALUES[1:, 0] <= 2, 1]
    assert result.to_frame()["undefined"][0] == 40 - len(kept) > 0
    assert result.median == pytest.approx(np.median(kept))


def test_troughs_and_peaks_follow_the_design():
    rows = "1,0,0,0,0,0 1,0,9,12,2,0 1,1,0,0,0,1 1,2,0,0,0,5 1,8,0,0,0,3"
    rows += " 1,10,0,0,0,2 1,11.9,0,0,0,1 1,14,0,0,0,4 1,40,0,0,0,1"
    study = study_of("ID,TIME,AMT,II,ADDL,PRED " + rows + " 2,0,9,0,0,0 2,1,0,0,0,3 2,30,0,0,0,1")
    replicates = jaxvpc.Replicates.from_array(study.with_observations(np.zeros(10)), np.zeros((2, 10)))

    def times(where):
        return jaxvpc.check(replicates, CountBelow(1, where=where)).records["TIME"].tolist()

    assert times("trough") == [11.9, 40, 30]
    assert times("PEAK") == [2, 14, 1]
    assert times("TROUGH and DOSE_NUMBER >= 2") == [40]


def test_replicates_are_censored_as_the_data_were():
    study = study_of("ID,TIME,DV 1,1,<1 1,2,1 1,3,4")
    replicates = jaxvpc.Replicates.from_array(study, [[0.2, 1, 4]] * 3)
    for statistic, expected in ((Mean(), 2), (CountBelow(1), 1), (lambda y: y.min(), 1)):
        result = jaxvpc.check(replicates, statistic)
        assert (result.observed, result.median) == (expected, expected)
    with pytest.raises(jaxvpc.StudyError, match="outside the quantifiable range"):
        jaxvpc.check(replicates, CountBelow(0.5))


@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        (Mean(where="DV > 1"), "select on the observed values"),
        (Mean(by="DV"), "select on the observed values"),
        (Mean(where="HOUR > 1"), "cannot be evaluated.*HOUR"),
        (Mean(where="TIME"), "True or False"),
        (Mean(where="TIME > 99"), "No observation meets"),
        (Mean(where=pd.Series(True, range(1, 41))), "not indexed"),
        (Mean(of="auc", by="TIME"), "two times"),
        (CountResiduals(), "need a model"),
        (Mean, r"Mean\(\)"),
        (lambda y: {"a": y}, "number or a vector"),
    ],
)
def test_bad_statistics_are_refused(statistic, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxvpc.check(OUTSIDE, statistic)


def test_plots_name_the_target_and_mark_the_observed_value():
    result = jaxvpc.check(OUTSIDE, Mean(by="ARM"))
    figure = result.plot()
    assert "Target" in figure.get_suptitle()
    assert [axes.lines[-1].get_xdata()[0] for axes in figure.axes] == result.observed.tolist()
    assert len(jaxvpc.check(OUTSIDE, lambda y: y).plot().axes) == 1


RICH = jaxvpc.read_study(bolus_design(60, np.arange(1, 13)), lloq=0.3)


def assumed(true, count=199):
    study = RICH.with_observations(jaxvpc.simulate(true, RICH, key=jax.random.key(1)))
    return jaxvpc.Replicates(bolus_model(), study, key=KEY, count=count, tile=32)


def test_the_calibrated_p_value_ranks_the_data_among_replicates_treated_alike():
    """Replicate 7 as the observed data must give replicate 7's statistic."""
    replicates = assumed(bolus_model(), count=30)
    study = RICH.with_observations(replicates.to_array()[7])
    result = jaxvpc.check(jaxvpc.Replicates(bolus_model(), study, key=KEY, count=30, tile=32), SD(of="residual"))
    assert result.observed == pytest.approx(result.values[7, 0], rel=1e-7)
    assert result.observed == pytest.approx(
        jaxvpc.compare_predictions(bolus_model(), study).records["IWRES"].std(), rel=1e-6
    )


@pytest.mark.parametrize(
    ("true", "statistic", "reading"),
    [
        (
            bolus_model(theta={"cl": 5.5, "v": 30}, effects=jaxvpc.Normal(sd={"cl": 0.3, "v": 0.2})),
            Mean(),
            "distribution of the effects",
        ),
        (bolus_model(error=jaxvpc.Proportional(sd=0.2)), CountResiduals(), "or the residual model"),
        (bolus_model(), Mean(), "no mismatch"),
    ],
)
def test_the_two_targets_point_toward_the_cause(true, statistic, reading):
    result = jaxvpc.compare_targets(assumed(true), statistic)
    assert reading in result.reading
    assert (result.p_value <= 0.01) == ("unique diagnosis" in repr(result))
    assert result.to_frame()["target"].tolist() == ["population", "conditional"]
    left, right = result.plot().axes
    assert left.get_xlim() == pytest.approx(right.get_xlim(), rel=0.05)


def test_sparse_data_do_not_blame_the_residual_model():
    study = jaxvpc.read_study(bolus_design(200, (8,)))
    wide = bolus_model(effects=jaxvpc.Normal(sd={"cl": 0.7, "v": 0.5}))
    study = study.with_observations(jaxvpc.simulate(wide, study, key=jax.random.key(1)))
    result = jaxvpc.compare_targets(
        jaxvpc.Replicates(bolus_model(), study, key=KEY, count=99, tile=32), SD(of="residual")
    )
    assert result.p_value == 0.02
    assert "cannot separate" in result.reading


def test_a_posterior_draw_gives_a_conditional_p_value():
    replicates = assumed(bolus_model(error=jaxvpc.Proportional(sd=0.2)))
    draw = jaxvpc.estimate_effects(bolus_model(), replicates.study).draw(KEY)
    result = jaxvpc.check(replicates.with_target(jaxvpc.Conditional(draw)), SD(of="residual"))
    assert result.p_value == 0.01
    assert "posterior draw" in repr(result)


def test_values_at_a_limit_tie_in_either_precision(precision):
    study = jaxvpc.read_study(bolus_design(times=(1, 90)), lloq=0.1)
    study = study.with_observations(jaxvpc.predict(bolus_model(), study))
    result = jaxvpc.check(jaxvpc.Replicates(bolus_model(), study, key=KEY, count=50), Quantile(0.1))
    assert (result.observed, result.lower, result.p_value) == (0.1, 0.1, 1)
