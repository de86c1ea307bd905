"""Occasions, endpoints, other distributions, and errors that vary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxvpc
from jaxvpc import Algebraic, Model, Normal

from ..helpers import KEY, study_of

N = 100_000


def standard_t(df, mean, sd):
    return stats.t(df, mean, sd * np.sqrt((df - 2) / df))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (jaxvpc.Combined(additive=3, proportional=0.4, add="sds"), stats.norm(10, 7)),
        (jaxvpc.Power(sd=2, power=0.5), stats.norm(10, 2 * 10**0.5)),
        (jaxvpc.Proportional(sd=0.2, df=3.5), standard_t(3.5, 10, 2)),
    ],
)
def test_further_errors_match_their_distributions(error, expected):
    y = np.array([-30, 0, 9, 10, 25.0])
    draws, *found = jax.jit(
        lambda: (error.sample(KEY, jnp.full(N, 10.0)), error.log_density(y, 10.0), error.cdf(y, 10.0))
    )()
    assert stats.kstest(draws, expected.cdf).pvalue > 0.001
    np.testing.assert_allclose(found, [expected.logpdf(y), expected.cdf(y)], rtol=1e-9)


@pytest.mark.parametrize(
    ("error", "prediction", "expected"),
    [
        (jaxvpc.Binary(), 0.3, stats.bernoulli(0.3)),
        (jaxvpc.Poisson(), 2.5, stats.poisson(2.5)),
        (jaxvpc.NegativeBinomial(overdispersion=0.5), 3.0, stats.nbinom(2, 0.4)),
        (
            jaxvpc.Ordinal(cutpoints=[-1, 0.5], lowest=1),
            0.2,
            stats.rv_discrete(values=([1, 2, 3], np.diff([0, *special.expit([-1.2, 0.3]), 1]))),
        ),
    ],
)
def test_discrete_outcomes_match_their_distributions(error, prediction, expected):
    y = np.array([-1, 0, 0.5, 1, 2, 3])

    @jax.jit
    def everything(f):
        tails = error.log_tail(y, f, -1.0), error.log_tail(y, f, 1.0)
        return (
            error.sample(KEY, jnp.full(N, f)),
            error.moments(f),
            jnp.exp(jnp.stack([error.log_density(y, f), *tails])),
        )

    draws, moments, shares = everything(prediction)
    np.testing.assert_allclose((np.asarray(draws)[:, None] == y).mean(axis=0), expected.pmf(y), atol=0.006)
    np.testing.assert_allclose(moments, [expected.mean(), expected.var()])
    np.testing.assert_allclose(shares, [expected.pmf(y), expected.cdf(y) - expected.pmf(y), expected.sf(y)], atol=1e-12)


def test_student_effects_have_the_stated_variance():
    omega = np.array([[0.09, 0.03], [0.03, 0.04]])
    effects = jaxvpc.StudentT(df=5, names=["a", "b"], covariance=omega)
    eta, density = jax.jit(lambda: (effects.sample(KEY, N), effects.log_density({"a": 0.5, "b": -0.1})))()
    assert stats.kstest(eta["a"] - eta["b"], standard_t(5, 0, 0.07**0.5).cdf).pvalue > 0.001
    assert density == pytest.approx(stats.multivariate_t([0, 0], omega * 0.6, 5).logpdf([0.5, -0.1]))
    with pytest.raises(jaxvpc.ModelError, match="must exceed 2"):
        jaxvpc.StudentT(df=2, sd={"a": 1})


def test_occasions_are_drawn_apart_and_estimated_apart():
    effects = [Normal(variance={"cl": 0}), jaxvpc.Occasions("visit", Normal(variance={"kappa": 0.09}))]
    model = Model(
        lambda theta, eta, cov: Algebraic(eta["cl"] + eta["kappa"]), effects=effects, error=jaxvpc.Additive(sd=0.1)
    )
    study = study_of("ID,TIME,VISIT,DV 1,0,b,0.5 1,1,b,0.3 1,2,a,-1 2,0,a,1")
    assert jaxvpc.predict(model, study).tolist() == [0, 0, 0, 0]
    y = jaxvpc.Replicates(model, study, key=KEY, count=20_000).to_array()
    assert (y[:, 0] - y[:, 2]).var() == pytest.approx(0.18 + 0.02, rel=0.04)
    assert (y[:, 0] - y[:, 1]).var() == pytest.approx(0.02, rel=0.04)
    found = jaxvpc.estimate_effects(model, study)
    np.testing.assert_allclose(
        [found.eta["kappa[a]"], found.eta["kappa[b]"]], [[-0.9, 0.9], [0.4 * 18 / 19, 0]], atol=1e-7
    )
    np.testing.assert_allclose(jaxvpc.predict(model, study, found), found.ipred)


class Logistic(jaxvpc.Effects):
    scale: float

    @property
    def names(self):
        return ("a",)

    def sample(self, key, subjects):
        return {"a": self.scale * jax.random.logistic(key, (subjects,))}

    def log_density(self, eta):
        return jax.scipy.stats.logistic.logpdf(eta["a"], 0.0, self.scale)


class Gumbel(jaxvpc.Error):
    scale: float

    def sample(self, key, prediction):
        return prediction + self.scale * jax.random.gumbel(key, prediction.shape)

    def log_density(self, y, prediction):
        z = (y - prediction) / self.scale
        return -z - jnp.exp(-z) - jnp.log(self.scale)


def mixed(theta, eta, cov):
    level = 2 + eta["a"]
    return Algebraic({"pk": jnp.exp(level), "pd": level, "event": jax.nn.sigmoid(eta["a"])})


def mixed_error(theta, eta, cov):
    sd = 0.2 * cov["ASSAY"] * jnp.exp(eta["noise"])
    return {"pk": jaxvpc.Proportional(sd=sd, df=4), "pd": Gumbel(0.5), "event": jaxvpc.Binary()}


MIXED = Model(mixed, effects=[Logistic(0.3), jaxvpc.StudentT(df=6, sd={"noise": 0.5})], error=mixed_error)
ENDPOINTS = "ID,TIME,DVID,ASSAY,DV 1,0,pk,1,12 1,0,pd,1,2.9 1,1,event,1,1 1,2,pk,2,4 1,3,pk,1,11"


def test_the_mode_with_endpoints_own_distributions_and_an_effect_on_the_error():
    def cost(x):
        a, noise = x
        f = np.exp(2 + a)
        pk = standard_t(4, f, 0.2 * np.array([1, 2, 1]) * np.exp(noise) * f).logpdf([12, 4, 11]).sum()
        prior = stats.logistic.logpdf(a, 0, 0.3) + standard_t(6, 0, 0.5).logpdf(noise)
        return -(pk + stats.gumbel_r.logpdf(2.9, 2 + a, 0.5) + special.log_expit(a) + prior)

    found = jaxvpc.estimate_effects(MIXED, study_of(ENDPOINTS))
    assert found.converged
    best = optimize.minimize(cost, [0, 0], method="Nelder-Mead", tol=1e-12).x
    np.testing.assert_allclose([found.eta["a"][0], found.eta["noise"][0]], best, atol=1e-6)


def test_each_endpoint_has_its_own_error_and_checks_keep_them_apart():
    given = jaxvpc.Conditional({"a": [0.0], "noise": [np.log(2)]})
    replicates = jaxvpc.Replicates(MIXED, study_of(ENDPOINTS), key=KEY, count=5000, target=given)
    y, f = replicates.to_array(), np.exp(2)
    for column, expected in {
        0: standard_t(4, f, 0.4 * f),
        1: stats.gumbel_r(2, 0.5),
        3: standard_t(4, f, 0.8 * f),
    }.items():
        assert stats.kstest(y[:, column], expected.cdf).pvalue > 0.001
    assert set(y[:, 2]) == {0, 1}
    table = jaxvpc.check(replicates, jaxvpc.Mean()).to_frame()
    assert table[["DVID", "observed"]].values.tolist() == [["event", 1], ["pd", 2.9], ["pk", 9]]
    assert jaxvpc.check(replicates, jaxvpc.Mean(pool_endpoints=True)).observed == pytest.approx(30.9 / 5)


def test_an_unknown_endpoint_is_refused():
    with pytest.raises(
        jaxvpc.StudyError, match=r"row 1 .*DVID is PD, and the model's endpoints are 'event', 'pd', 'pk'"
    ):
        jaxvpc.predict(MIXED, study_of(ENDPOINTS.replace("pd", "PD")))


def test_student_effects_need_their_degrees_of_freedom():
    with pytest.raises(jaxvpc.ModelError, match="StudentT needs df="):
        jaxvpc.StudentT(df=None, sd={"cl": 0.3})


def test_parameters_are_named_inside_a_pytree_of_the_users_own():
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, content):
            self.content = content

        def tree_flatten(self):
            return (self.content,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    model = jaxvpc.Model(
        lambda theta, eta, cov: jaxvpc.Algebraic(theta.content["base"]),
        theta=Box({"base": 2}),
        error=jaxvpc.Additive(sd=0.5),
    )
    assert jaxvpc.parameters(model) == {"theta.0.base": 2, "error.sd": 0.5}
