"""What counts as a jump, and derivatives across jumps and kinks against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxvpc
from jaxvpc import ODE, Algebraic, Dosing, Linear, OneCompartment
from jaxvpc.checks.drivers.evidence import as_check
from jaxvpc.simulation.replicates import run_of
from jaxvpc.summaries.derivatives.roughness import Roughness, roughness

from ..helpers import KEY, bolus_design

STUDY = jaxvpc.read_study(bolus_design(times=(1,), WT=(60, 80)))
SMOOTH, KINKS, JUMPS = Roughness
MEAN, NOISE = jaxvpc.Mean(), jaxvpc.Additive(sd=0.3)


def model_of(build, theta=0.5, effects=None, error=NOISE):
    effects = effects or jaxvpc.Normal(sd={"a": 0.4})
    return jaxvpc.Model(lambda theta, eta, cov: build(theta, eta["a"], cov), theta=theta, effects=effects, error=error)


def roughness_of(model, statistic=MEAN, target=None):
    check, run = as_check(statistic), run_of(jaxvpc.Replicates(model, STUDY, key=KEY, target=target))
    return roughness(check.differentiable(check.prepare(run), run), run.source.simulator, KEY)


def shifted(theta, eta, cov):
    return Algebraic(theta + eta)


def decay(rate):
    return lambda theta, eta, cov: ODE(lambda t, a: (-rate(t, a[0], theta + eta) * a[0],), initial=(0,))


def chain(output):
    matrix = [[-1.0, 0.0], [1.0, -0.1]]
    return lambda theta, eta, cov: Linear(matrix, output=output, dosing={1: Dosing(lag=jnp.exp(eta))})


MODELS = {
    "probit": (lambda t, e, c: Algebraic(jax.scipy.stats.norm.cdf(t + e)), SMOOTH),
    "covariate": (lambda t, e, c: Algebraic(jnp.where(c["WT"] > 70, t, e)), SMOOTH),
    "fixed lag": (lambda t, e, c: OneCompartment(jnp.exp(e), 30.0, dosing={1: Dosing(lag=t)}), KINKS),
    "oral lag": (lambda t, e, c: OneCompartment(t, 30.0, ka=1.0, dosing={1: Dosing(lag=jnp.exp(e))}), KINKS),
    "lag upstream": (chain(lambda a: a[1]), KINKS),
    "maximum": (lambda t, e, c: Algebraic(jnp.maximum(t, e)), KINKS),
    "switch on time": (decay(lambda t, a, x: jnp.where(t > x, 1.0, 2.0)), KINKS),
    "guarded state": (decay(lambda t, a, x: jnp.where(a > 0, x, 0.0)), SMOOTH),
    "guarded log": (lambda t, e, c: OneCompartment(t, jnp.exp(e), output=lambda x: jnp.where(x > 0, x, 1.0)), SMOOTH),
    "shifted guard": (lambda t, e, c: OneCompartment(t, 30.0, output=lambda x: jnp.where(x + e > 0, x, 1.0)), JUMPS),
    "bolus lag": (lambda t, e, c: OneCompartment(t, 30.0, dosing={1: Dosing(lag=jnp.exp(e))}), JUMPS),
    "lag observed": (chain(lambda a: a[0] + a[1]), JUMPS),
    "effect in a right-hand side": (decay(lambda t, a, x: jnp.where(x > 0, 1.0, 2.0)), JUMPS),
    "cure": (decay(lambda t, a, x: jnp.where(a > 1, x, 0.0)), JUMPS),
    "sinc, then rounding": (lambda t, e, c: Algebraic(jnp.sinc(e) + jnp.round(t + e)), JUMPS),
    "integer": (lambda t, e, c: Algebraic(jnp.arange(3.0)[(t + e).astype(int)]), JUMPS),
    "argmax": (lambda t, e, c: Algebraic(jnp.stack([t, e]).argmax().astype(float)), JUMPS),
    "digitize": (lambda t, e, c: Algebraic(jnp.digitize(t + e, jnp.arange(3.0)).astype(float)), JUMPS),
    "copysign": (lambda t, e, c: Algebraic(jnp.copysign(1.0, t + e)), JUMPS),
    "over its size": (lambda t, e, c: Algebraic((t + e) / jnp.abs(t + e)), JUMPS),
    "size over a constant": (lambda t, e, c: Algebraic(jnp.abs(t + e) / 2), KINKS),
    "clipped equality": (lambda t, e, c: Algebraic(jnp.where(jnp.maximum(e, t) == t, 1.0, 2.0)), JUMPS),
    "in a loop": (lambda t, e, c: Algebraic(jax.lax.fori_loop(0, 2, lambda _, x: jnp.floor(x + e), t)), JUMPS),
    "sample time": (lambda t, e, c: Algebraic(lambda time: jnp.where(time > t + e, 1.0, 2.0)), JUMPS),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_read_for_its_jumps(name):
    build, expected = MODELS[name]
    assert roughness_of(model_of(build)) is expected


def test_the_librarys_own_parts_have_no_jumps():
    def response(theta, eta, cov):
        return jaxvpc.indirect_response(
            1.0, jnp.exp(eta), baseline=1.0, kout=0.1, emax=theta, ec50=jnp.exp(eta), hill=theta, acts_on="loss"
        )

    def saturable(theta, eta, cov):
        return jaxvpc.michaelis_menten(theta, jnp.exp(eta), 30.0)

    heavy = jaxvpc.StudentT(df=5.0, names=["a", "b"], covariance=[[0.1, 0.05], [0.05, 0.1]])
    for build in (response, saturable):
        assert roughness_of(model_of(build, effects=heavy, error=jaxvpc.Power(sd=0.1, power=0.5, df=5.0))) is not JUMPS


class Outliers(jaxvpc.Error):
    share: float

    def sample(self, key, prediction):
        return prediction + jnp.where(jax.random.uniform(key, prediction.shape) < self.share, 5.0, 0.0)

    def log_density(self, y, prediction):
        return jnp.log(jnp.where(y == prediction, 1 - self.share, self.share))


def test_errors_statistics_and_targets_are_read_too():
    def by_group(theta, eta, cov):
        return jaxvpc.Additive(sd=jnp.where(eta["a"] > 0, 1.0, 2.0))

    assert roughness_of(model_of(shifted, error=by_group)) is JUMPS
    assert roughness_of(model_of(shifted, error=Outliers(0.1))) is JUMPS
    given = jaxvpc.Conditional({"a": np.zeros(20)})
    assert roughness_of(model_of(shifted, error=by_group), target=given) is SMOOTH
    assert roughness_of(model_of(shifted), jnp.nanmean) is SMOOTH
    assert roughness_of(model_of(shifted), jnp.median) is KINKS
    assert roughness_of(model_of(shifted), jnp.argmax) is JUMPS


def test_a_share_has_its_derivative_however_small_and_none_at_zero():
    def mixture(share, eta, cov):
        return Algebraic(jnp.where(jax.scipy.stats.norm.cdf(eta / 0.4) < share, 3.0, 1.0))

    def result(share):
        replicates = jaxvpc.Replicates(model_of(mixture, share), STUDY, key=KEY, count=8000)
        return jaxvpc.sensitivity(replicates, MEAN, parameters=["theta"])

    for share in (0.003, 0.3, 0.99):
        row = result(share).to_frame().iloc[0]
        assert abs(row["derivative"] - 2) < 4 * row["derivative_se"] < 1
    assert np.isnan(result(0.0).to_frame()["derivative"][0])
    assert "No derivative in theta: it is on the edge" in str(result(0.0))


def test_the_dose_for_a_target_of_ones_own():
    model, attained = (
        model_of(lambda t, e, c: OneCompartment(0.0, 30 * jnp.exp(0 * e))),
        lambda y: jnp.where(y > 3, 1, 0).mean(),
    )

    def share(dose):
        return jaxvpc.expected(model, STUDY.with_values({"AMT": dose}), statistic=attained, key=KEY, count=8000)

    assert jax.grad(share)(100.0) == pytest.approx(stats.norm.pdf(3, 100 / 30, 0.3) / 30, rel=0.05)


@pytest.mark.parametrize(
    ("build", "error", "exact"),
    [
        (lambda t, e, c: Algebraic(t**2 + 0 * e), jaxvpc.Binary(), 2.0),
        (lambda t, e, c: Algebraic(jnp.maximum(t + e, 0)), NOISE, stats.norm.pdf(0, 0.5, 0.4)),
        (lambda t, e, c: Algebraic(jnp.sign(t + e)), NOISE, -2 * 0.5 / 0.16 * stats.norm.pdf(0, 0.5, 0.4)),
    ],
    ids=["discrete", "kink", "jump"],
)
def test_second_derivatives(build, error, exact):
    study = jaxvpc.read_study(bolus_design(2, times=(1,)))

    def mean(theta):
        return jaxvpc.expected(model_of(build, theta, error=error), study, statistic=jnp.mean, key=KEY, count=100_000)

    assert jax.jit(jax.hessian(mean))(0.5) == pytest.approx(exact, rel=0.1)


def test_a_variance_of_zero_has_no_derivative_and_spoils_no_other():
    def mean(x):
        model = model_of(shifted, x[0], jaxvpc.Normal(variance={"a": x[1]}))
        return jaxvpc.expected(model, STUDY, statistic=MEAN, key=KEY, count=16)

    for differentiate in (jax.jacrev, jax.jacfwd):
        np.testing.assert_allclose(differentiate(mean)(jnp.array([0.5, 0.0])), [1, np.nan])


@pytest.mark.parametrize(
    ("covariance", "undefined"),
    [
        ([[0.0, 0.0], [0.0, 0.1]], ["variance[a]", "covariance[a,b]"]),
        ([[0.1, 0.1], [0.1, 0.1]], ["variance[a]", "covariance[a,b]", "variance[b]"]),
        ([[0.1, 0.05], [0.05, 0.1]], []),
    ],
)
def test_sensitivity_names_the_entries_of_a_singular_matrix(covariance, undefined):
    model = model_of(shifted, effects=jaxvpc.Normal(names=["a", "b"], covariance=covariance))
    result = jaxvpc.sensitivity(jaxvpc.Replicates(model, STUDY, key=KEY, count=16), MEAN)
    frame = result.to_frame()
    assert list(result.undefined) == frame["parameter"][frame["derivative"].isna()].tolist() == undefined
    labels = [label.get_text() for label in result.plot().axes[0].get_yticklabels()]
    assert labels[: len(undefined)] == [f"{name} (no derivative)" for name in undefined]


STEPS = {
    "digitize": lambda y, at: jnp.digitize(y, jnp.stack([at])),
    "clipped": lambda y, at: jnp.maximum(y - at, 0) > 0,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_threshold_far_from_zero_is_stepped_by_the_spread_of_what_crosses_it(name):
    model = model_of(lambda theta, eta, cov: Algebraic(STEPS[name](20 + eta, theta).astype(float)), theta=20.2)
    row = jaxvpc.sensitivity(jaxvpc.Replicates(model, STUDY, key=KEY, count=20_000), MEAN).to_frame().iloc[0]
    assert row["derivative"] == pytest.approx(-stats.norm.pdf(0.2, scale=0.4), rel=0.06)
