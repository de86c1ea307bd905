"""A check of the user's own in ``expected``, ``summarise`` and ``sensitivity``, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxvpc

from ..helpers import KEY, bolus_design, bolus_model

ROWS = pd.DataFrame({"ID": np.repeat(np.arange(20), 2), "TIME": [1, 2] * 20, "DV": [2.0, 4.0] * 20})
STUDY, LIMITED = jaxvpc.read_study(ROWS), jaxvpc.read_study(ROWS, lloq=1.5)
AT = np.array([2.0, 0.5])


def line(theta, eta, cov):
    return jaxvpc.Algebraic(cov["TIME"] * theta + eta["a"])


def model_at(x, error=None):
    """DV is normal, with mean θ·TIME and variance 0.3² + sd²."""
    return jaxvpc.Model(line, theta=x[0], effects=jaxvpc.Normal(sd={"a": 0.3}), error=error or jaxvpc.Additive(sd=x[1]))


def differences(function, step=1e-5):
    return np.transpose([(function(AT + h) - function(AT - h)) / (2 * step) for h in step * np.eye(2)])


def mean_of(check, study=STUDY, count=50, error=None):
    return lambda x: jaxvpc.expected(model_at(x, error), study, statistic=check, key=KEY, count=count)


class Ratios(jaxvpc.Check):
    def prepare(self, run):
        return run.pred

    def summarise(self, pred, data):
        return {"mean": (data.values / pred).mean(), "square": ((data.values / pred) ** 2).mean()}


class HighRatios(jaxvpc.Check):
    def prepare(self, run):
        return run.pred, (run.study.observations["TIME"] == 1).to_numpy()

    def summarise(self, plan, data):
        return ((data.values / plan[0])[plan[1]] > 1.2).mean()


class Censored(jaxvpc.Check):
    def summarise(self, plan, data):
        return (data.censored != 0).mean()


class Squares(jaxvpc.Check):
    def summarise(self, plan, data):
        return (data.values**2).mean()


@pytest.mark.parametrize("check", [Ratios(), jaxvpc.VPCCheck(bins=1, correction="prediction")], ids=["own", "VPC"])
def test_the_gradient_follows_a_plan_that_is_made_from_the_model(check):
    mean = mean_of(check)
    np.testing.assert_allclose(jax.jacrev(mean)(AT), differences(mean), rtol=1e-5, atol=1e-8)


def test_sensitivity_holds_the_plan_and_expected_has_the_hosts_value():
    replicates = jaxvpc.Replicates(model_at(AT), STUDY, key=KEY, count=50)
    result = jaxvpc.sensitivity(replicates, Ratios(), parameters=["theta"])
    on_host = jaxvpc.check(replicates, Ratios())
    assert result.cells["name"].tolist() == ["mean", "square"]
    np.testing.assert_allclose(result.cells["observed"], 1)
    np.testing.assert_allclose(result.cells["sd"], on_host.values.std(axis=0, ddof=1))
    np.testing.assert_allclose([result.cells["mean"], mean_of(Ratios())(AT)], [on_host.values.mean(axis=0)] * 2)
    assert result.to_frame()["derivative"][0] == pytest.approx(1 / AT[0])


def test_differences_move_the_plan_too():
    def exact(x):
        return stats.norm.sf(0.2 * x[0] / np.hypot(0.3, x[1]))

    np.testing.assert_allclose(jax.grad(mean_of(HighRatios(), count=20_000))(AT), differences(exact), rtol=0.05)


def test_a_plan_that_counts_replicates_is_not_taken_to_be_smooth():
    class LessTheUsualShare(jaxvpc.Check):
        def prepare(self, run):
            return (run.values()[:, ::2] < 1.5).mean(dtype=float)

        def summarise(self, share, data):
            return data.values[::2].mean() - share

    def exact(x):
        return x[0] - stats.norm.cdf(1.5, x[0], np.hypot(0.3, x[1]))

    slope = jax.grad(lambda theta: mean_of(LessTheUsualShare(), count=4000)([theta, AT[1]]))(AT[0])
    assert slope == pytest.approx(differences(exact)[0], rel=0.03)


def test_other_values_and_an_equal_study_compile_nothing(caplog):
    def run(x):
        model, study = model_at(x), jaxvpc.read_study(ROWS)
        jaxvpc.expected(model, study, statistic=Ratios(), key=KEY, count=50)
        jaxvpc.sensitivity(jaxvpc.Replicates(model, study, key=KEY, count=50), Ratios(), parameters=["theta"])
        jaxvpc.summarise(study, Squares())

    run(AT)
    with jax.log_compiles():
        run(AT + 0.1)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_a_summary_of_which_records_are_censored_jumps():
    def exact(x):
        return stats.norm.cdf(1.5, x[0] * np.array([1, 2]), np.hypot(0.3, x[1])).mean()

    np.testing.assert_allclose(jax.grad(mean_of(Censored(), LIMITED, 20_000))(AT), differences(exact), rtol=0.05)


def test_values_at_their_limit_are_differentiated_through_the_draws():
    mean = mean_of(Squares(), LIMITED)
    np.testing.assert_allclose(jax.grad(mean)(AT), differences(mean, 1e-7), rtol=1e-6)


def test_discrete_outcomes_are_weighted_by_their_likelihood():
    # E[y²] = m + m² + 0.3², and m is θ or 2θ.
    slope = jax.grad(mean_of(Squares(), count=20_000, error=jaxvpc.Poisson()))(AT)[0]
    assert slope == pytest.approx(1.5 + 5 * AT[0], rel=0.05)


def test_a_subclass_with_cells_of_its_own_does_not_inherit_a_form():
    class Doubled(jaxvpc.Mean):
        def cells(self, plan, summaries):
            return 2 * summaries.value

    assert jaxvpc.summarise(STUDY, Doubled()) == 6


def test_summarise_takes_checks_that_need_no_model_and_refuses_the_others():
    slopes = jax.grad(lambda y: jaxvpc.summarise(STUDY.with_observations(y), Squares()))(jnp.asarray(STUDY.dv))
    np.testing.assert_allclose(slopes, 2 * STUDY.dv / 40)
    assert jaxvpc.summarise(STUDY, jaxvpc.VPCCheck(bins=1, percentiles=[50])) == 3
    for check in (Ratios(), jaxvpc.VPCCheck(correction="prediction"), jaxvpc.SD(of="residual")):
        with pytest.raises(TypeError, match="need a model, and summarise has none"):
            jaxvpc.summarise(STUDY, check)


def test_peak_needs_a_model_that_is_not_traced():
    design, model = jaxvpc.read_study(bolus_design()), bolus_model()
    study = design.with_observations(np.ones(len(design.dv)))

    def mean(model, key):
        return jaxvpc.expected(model, study, statistic=jaxvpc.Mean(where="PEAK"), key=key, count=8)

    on_host = jaxvpc.check(jaxvpc.Replicates(model, study, key=KEY, count=8), jaxvpc.Mean(where="PEAK")).values.mean()
    assert jax.jit(lambda key: mean(model, key))(KEY) == pytest.approx(on_host)
    with pytest.raises(jaxvpc.StudyError, match="PEAK needs a model that is not traced"):
        jax.grad(mean)(model, KEY)
