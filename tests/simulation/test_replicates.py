import _thread
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxvpc
from jaxvpc.simulation.runtime.tiles import run_tiles

from ..helpers import KEY, bolus_design, bolus_model, compilations, study_of

STUDY = jaxvpc.read_study(bolus_design())


def replicates(model=None, study=STUDY, key=KEY, **options):
    return jaxvpc.Replicates(model or bolus_model(), study, key=key, **options)


def test_a_replicate_depends_on_its_key_alone(precision):
    expected = replicates(count=300).to_array()
    assert expected.dtype == precision
    np.testing.assert_array_equal(replicates(count=7).to_array(), expected[:7])
    np.testing.assert_array_equal(replicates(count=300, threads=1).to_array(), expected)
    np.testing.assert_array_equal(replicates(count=7, key=jax.random.PRNGKey(0)).to_array(), expected[:7])
    rtol = 1e-13 if precision == "float64" else 1e-5
    np.testing.assert_allclose(replicates(count=300, tile=7, threads=3).to_array(), expected, rtol=rtol)
    batched = jax.jit(jax.vmap(lambda key: jaxvpc.simulate(bolus_model(), STUDY, key=key)))
    np.testing.assert_allclose(batched(jax.random.split(KEY, 300)), expected, rtol=rtol)


def test_new_values_keys_and_counts_compile_nothing():
    jaxvpc.vpc(replicates(count=10), correction="prediction")
    changed = bolus_model(theta={"cl": jnp.asarray(5.0), "v": 31}, error=jaxvpc.Proportional(sd=np.float64(0.3)))
    key = jax.random.key(1)
    with compilations() as names:
        replicates(changed, key=key, count=700).to_array()
        jaxvpc.vpc(replicates(bolus_model(theta={"cl": 3, "v": 20}), key=key, count=20), correction="prediction")
        jax.jit(lambda x: x + 1)(1)
    assert [name for name in names if "convert_element_type" not in name] == ["jit(<lambda>)"]


def test_population_replicates_have_the_model_s_distribution():
    study = jaxvpc.read_study(bolus_design(subjects=3, times=(0, 0)))
    y = np.log(replicates(bolus_model(error=jaxvpc.LogNormal(sd=0.1)), study, count=40_000).to_array())
    assert stats.kstest(y[:, 0], stats.norm(np.log(100 / 30), 0.05**0.5).cdf).pvalue > 0.001
    expected = np.kron(np.eye(3), np.full((2, 2), 0.04)) + 0.01 * np.eye(6)
    np.testing.assert_allclose(np.cov(y.T), expected, atol=0.0015)


def test_conditional_replicates_scatter_around_ipred():
    eta = {"cl": np.linspace(-1, 1, 20), "v": np.zeros(20)}
    y = replicates(count=2000, target=jaxvpc.Conditional(eta)).to_array()
    z = (y / np.asarray(jaxvpc.predict(bolus_model(), STUDY, eta)) - 1) / 0.15
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.001


def test_gradients_reach_every_parameter():
    def total(x, study):
        effects = jaxvpc.Normal(names=["cl", "v"], covariance=[[x[2], x[3]], [x[3], 0.04]])
        model = bolus_model(theta={"cl": x[0], "v": x[1]}, effects=effects, error=jaxvpc.Proportional(sd=x[4]))
        return jaxvpc.simulate(model, study, key=KEY).sum()

    x = np.array([4, 30, 0.09, 0.02, 0.15])
    steps = 1e-6 * np.diag(x)
    values = jax.jit(jax.vmap(total, (0, None)))(np.r_[x + steps, x - steps], STUDY)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(x, STUDY), (values[:5] - values[5:]) / (2e-6 * x), rtol=1e-6)


def test_a_model_is_a_pytree_of_its_numbers():
    model = bolus_model(effects=jaxvpc.Normal(variance={"cl": 0.09, "v": 0}))
    gradient = jax.grad(lambda model: jaxvpc.simulate(model, STUDY, key=KEY).sum())(model)
    assert gradient.theta["cl"] < 0
    assert np.isfinite(jax.tree.leaves(gradient)).all()
    assert len(jax.tree.leaves(gradient)) == 5


def test_map_and_frame_agree_with_the_array():
    source = replicates(count=260)
    y, summary = source.to_array(), source.map(lambda y: {"peak": y.max(), "first": y[:2]})
    np.testing.assert_array_equal(summary["peak"], y.max(axis=1))
    np.testing.assert_array_equal(summary["first"], y[:, :2])
    table = source.to_frame().set_index(["REPLICATE", "ID", "TIME"])
    assert table.loc[(259, 2, 4), "DV"] == y[259, 7]


def test_a_failure_names_subjects_count_and_cause():
    def individual(theta, eta, cov):
        return jaxvpc.OneCompartment(cl=cov["CL"] + eta["cl"], v=30)

    study = study_of("ID,TIME,AMT,CL a,0,1,9 a,1,0,9 b,0,1,0.5 b,1,0,0.5")
    model = jaxvpc.Model(individual, effects=jaxvpc.Normal(sd={"cl": 0.3}), error=jaxvpc.Additive(sd=1))
    failed = np.isnan(jax.vmap(lambda key: jaxvpc.simulate(model, study, key=key))(jax.random.split(KEY, 300))).sum()
    with pytest.raises(jaxvpc.SimulationError, match=rf"ID b, in {failed} of the first 300 .*row 2 \(ID b\), cl is -0"):
        jaxvpc.vpc(replicates(model, study, count=300))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"count": 0}, ValueError, "count=0"),
        ({"count": 2.5}, ValueError, "count=2.5"),
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"target": jaxvpc.Population}, TypeError, r"Population\(\)"),
        ({"study": bolus_design()}, TypeError, "read_study"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        replicates(**options)


def test_outside_simulations_must_fit():
    with pytest.raises(jaxvpc.StudyError, match="100 observations"):
        jaxvpc.Replicates.from_array(STUDY, np.ones((100, 5)))
    with pytest.raises(jaxvpc.StudyError, match=r"\(ID 1\): the value in replicate 1 is not finite"):
        jaxvpc.Replicates.from_array(STUDY, np.array([[1.0], [np.nan]]) * np.ones(100))


def test_ctrl_c_stops_every_thread():
    def work(start):
        started.append(start)
        if start == 5:
            _thread.interrupt_main()
        return np.zeros(1)

    started, threads = [], threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        run_tiles(work, count=10**7, tile=1, devices=[None] * 3, progress=False)
    assert len(started) < 10**6
    assert threading.active_count() <= threads + 1  # tqdm keeps a monitor


def test_progress_is_shown_when_asked_for_and_not_off_a_terminal(capsys):
    replicates(count=10).to_array()
    assert capsys.readouterr().err == ""
    replicates(count=10, progress=True).to_array()
    assert "/10 " in capsys.readouterr().err
