import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxvpc
from jaxvpc._numerics.arrays import as_float
from jaxvpc.simulation.signs import AtZero, behaviour_at_zero

from ..helpers import KEY, bolus_design, bolus_model, fixed

STUDY = jaxvpc.read_study(bolus_design(subjects=2, times=(24,), WT=(60, 80), SEX=(0, 1)))
BLOCK = bolus_model(effects=jaxvpc.Normal(names=["cl", "v"], covariance=[[0.09, 0.05], [0.05, 0.04]]))


def independent(errors):
    return pd.DataFrame(np.diag(list(errors.values())) ** 2, list(errors), list(errors))


@jax.jit
def _many(drawn):
    keys, numbers = jax.random.split(KEY, 40_000), jax.numpy.arange(40_000, dtype="uint32")
    return jax.vmap(as_float(drawn).values)(keys, numbers)


def drawn(model, matrix, **options):
    values = _many(jaxvpc.Covariance(matrix, **options).for_model(model, STUDY))
    return pd.DataFrame(np.asarray(values, float), columns=list(jaxvpc.parameters(model)))


def require_stated(model, matrix, draws, tolerance=0.06):
    errors = dict(zip(matrix.index, np.diag(matrix) ** 0.5, strict=True))
    for name, estimate in jaxvpc.parameters(model).items():
        if errors.get(name):
            assert draws[name].std() == pytest.approx(errors[name], rel=tolerance), name
        else:
            np.testing.assert_allclose(draws[name], estimate, rtol=1e-7, err_msg=name)


def smallest_eigenvalue(triangles):
    size = int((2 * triangles.shape[1]) ** 0.5)
    matrices = np.zeros((len(triangles), size, size))
    matrices[:, *np.tril_indices(size)] = triangles
    return np.linalg.eigvalsh(matrices)[:, 0].min()


@pytest.mark.parametrize(
    "errors",
    [
        {"variance[cl]": 0.03},
        {"covariance[cl,v]": 0.005},
        {"variance[cl]": 0.01, "variance[v]": 0.005, "covariance[cl,v]": 0},
        {"variance[cl]": 0.027, "covariance[cl,v]": 0.015},
        {"variance[cl]": 0.027, "covariance[cl,v]": 0.015, "variance[v]": 0.012},
    ],
)
def test_each_entry_of_a_block_has_its_standard_error_or_stays_fixed(errors, precision):
    draws = drawn(BLOCK, independent(errors))
    require_stated(BLOCK, independent(errors), draws)
    assert smallest_eigenvalue(draws.filter(like="variance").to_numpy()) > -1e-8


@pytest.mark.parametrize("seed", [0, 1, 2, 4])
def test_blocks_with_the_covariance_of_a_sample_covariance(seed):
    """That of a Wishart matrix is known. Odd seeds hold some entries fixed."""
    rng, (i, j) = np.random.default_rng(seed), np.tril_indices(4)
    omega = stats.wishart(8, np.eye(4) / 80).rvs(random_state=rng)
    model = bolus_model(effects=jaxvpc.Normal(names=["cl", "v", "a", "b"], covariance=omega))
    names = [name for name in jaxvpc.parameters(model) if "variance" in name]
    matrix = omega[np.ix_(i, i)] * omega[np.ix_(j, j)] + omega[np.ix_(i, j)] * omega[np.ix_(j, i)]
    kept = rng.random(10) < (0.7 if seed % 2 else 1)
    matrix = pd.DataFrame(matrix / (200 if seed % 2 else 25), names, names).loc[kept, kept]
    draws = drawn(model, matrix)
    require_stated(model, matrix, draws)
    assert smallest_eigenvalue(draws[names].to_numpy()) > 0
    if not seed % 2:
        sd = np.diag(matrix) ** 0.5
        np.testing.assert_allclose(draws[names].corr(), matrix / np.outer(sd, sd), atol=0.08)


def test_bounded_parameters_have_their_estimate_as_median_and_their_standard_error():
    theta = {"cl": 4, "v": 30, "f": 0.9, "beta": np.array([-0.2, 5]), "s11": 1, "s21": 0.9, "s22": 1}
    model = bolus_model(theta=theta, error=jaxvpc.Additive(sd=1, df=3))
    matrix = independent({"cl": 3, "f": 0.2, "beta[0]": 0.15, "error.df": 0.7, "variance[v]": 0.03, "s21": 0.1})
    bounds = {"f": (0, 1), "beta[0]": (-np.inf, 0), "variance[v]": (-np.inf, np.inf)}
    draws = drawn(model, matrix, positive=["cl", "error.df"], bounds=bounds, matrices=[["s11", "s21", "s22"]])
    require_stated(model, matrix, draws)
    np.testing.assert_allclose(draws.median(), list(jaxvpc.parameters(model).values()), rtol=0.02)
    assert (draws.min()[["cl", "f", "variance[v]", "error.df"]] > [0, 0, 0, 2]).all()
    assert (draws.max()[["f", "beta[0]", "s21"]] < [1, 0, 1]).all()


def test_cutpoints_stay_in_order_around_a_fixed_one():
    model = bolus_model(error=jaxvpc.Ordinal(cutpoints=[0, 1, 4, 6]))
    matrix = independent({"error.cutpoints.0": 0.6, "error.cutpoints.2": 0.5, "error.cutpoints.3": 0.6})
    draws = drawn(model, matrix)
    require_stated(model, matrix, draws)
    assert (np.diff(draws.filter(like="cutpoints")) > 0).all()


def closed(theta, cov):
    cl = theta["cl"] * (cov["WT"] / 70) ** theta["power"] * (1 + theta["sex"] * cov["SEX"])
    ec50 = jnp.where(cov["SEX"] == 0, theta["ec50"], theta["other_ec50"])

    def effect(c):
        return theta["base"] + theta["emax"] * c ** theta["hill"] / (c ** theta["hill"] + ec50 ** theta["hill"])

    dosing = {1: jaxvpc.Dosing(lag=theta["lag"])}
    return jaxvpc.OneCompartment(cl=cl, v=30 * jnp.exp(theta["log_v"]), output=effect, dosing=dosing)


def turnover(theta, cov):
    def derivatives(t, y):
        c, exchange = y[0] / (30 + theta["slope"] * cov["WT"]), 0.3 * (1 + theta["sex"] * cov["SEX"]) * (y[0] - y[1])
        return -theta["k"] * y[0] - exchange, exchange, 5 * (1 - theta["imax"] * c / (c + theta["ic50"])) - y[2]

    return jaxvpc.ODE(derivatives, initial=(0, 0, 5), output=lambda y: y[2])


def algebraic(theta, cov):
    shape = jnp.expm1(theta["box_cox"] * jnp.log(cov["WT"])) / theta["box_cox"]
    return jaxvpc.Algebraic(lambda t: 100 + shape + cov["WT"] / (cov["WT"] + theta["ed50"]) + t / (t + theta["t50"]))


@pytest.mark.parametrize(
    ("individual", "breaks", "reverses", "harmless"),
    [
        (closed, "cl ec50 other_ec50 hill lag", "", "power sex base emax log_v"),
        (turnover, "ic50", "k", "slope sex imax"),
        (algebraic, "ed50 t50", "", "box_cox"),
    ],
)
def test_the_formulas_tell_which_parameters_keep_their_sign(individual, breaks, reverses, harmless, precision):
    kinds = {AtZero.BREAKS: breaks, AtZero.REVERSES: reverses, AtZero.HARMLESS: harmless}
    expected = {name: kind for kind, names in kinds.items() for name in names.split()}
    model = fixed(individual, **dict.fromkeys(expected, 0.5))
    names = sorted(expected)
    assert dict(zip(names, behaviour_at_zero(model, STUDY, range(len(names))), strict=True)) == expected


TURNOVER = fixed(turnover, ic50=0.5, k=0.1, slope=0.01, sex=0.1, imax=0.8)


def test_an_ic50_stays_positive_and_a_coefficient_does_not():
    matrix = independent({"ic50": 0.25, "sex": 0.2, "k": 0.03})
    draws = drawn(TURNOVER, matrix)
    require_stated(TURNOVER, matrix, draws)
    assert (draws[["ic50", "k"]] > 0).all(axis=None)
    assert stats.kstest(draws["sex"], stats.norm(0.1, 0.2).cdf).pvalue > 0.001
    assert drawn(TURNOVER, independent({"k": 0.1}), bounds={"k": (-np.inf, np.inf)})["k"].min() < 0


@pytest.mark.parametrize(
    ("model", "uncertainty", "message"),
    [
        (TURNOVER, jaxvpc.Covariance(independent({"k": 0.05})), r"k is 0.1 .* change its sign.*positive=\['k'\]"),
        (TURNOVER, jaxvpc.Covariance(independent({"imax": 0.6}), bounds={"imax": (0, 1)}), "imax .* vary so much"),
        (TURNOVER, jaxvpc.Covariance(independent({"imax": 0.1}), bounds={"imax": (0, 0.8)}), "No draws around it"),
        (TURNOVER, jaxvpc.Covariance(independent({"k": 0.01}), bounds={"k": (0, None)}), "with inf for an open side"),
        (TURNOVER, jaxvpc.Covariance(-independent({"k": 0.01})), r"-0.0001 at \(k, k\)"),
        (TURNOVER, jaxvpc.Covariance(independent({"k": np.nan})), r"nan at \(k, k\)"),
        (BLOCK, jaxvpc.Covariance(independent({"covariance[cl,v]": 0.2})), "keep the model valid give it 0.0"),
        (TURNOVER, jaxvpc.Draws({"ic50": [1, -0.1], "sex": [1, -1]}), "Draw 1 has ic50 at -0.1"),
        (TURNOVER, jaxvpc.Draws({"error.sd": [0, -0.1]}), "Draw 1 has error.sd at -0.1"),
        (
            bolus_model(error=jaxvpc.Ordinal(cutpoints=[0, 1])),
            jaxvpc.Draws({"error.cutpoints.0": [0, 2]}),
            "Draw 1 .* must increase",
        ),
    ],
)
def test_what_cannot_be_drawn_is_refused(model, uncertainty, message):
    with pytest.raises(jaxvpc.ModelError, match=message):
        uncertainty.for_model(model, STUDY)


def test_given_bounds_never_widen_a_parameter_s_range():
    model = bolus_model(error=jaxvpc.Additive(sd=1, df=3))
    mapping = jaxvpc.ParameterMap(model, positive=["error.df"], bounds={"variance[cl]": (-np.inf, 1)})
    lowest = jaxvpc.parameters(mapping.to_model(np.full(len(mapping.names), -20.0)))
    assert (lowest["variance[cl]"] > 0, lowest["error.df"] > 2) == (True, True)
