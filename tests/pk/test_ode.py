"""ODE models against exact solutions, SciPy and diffrax."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, stats

import jaxvpc
from jaxvpc import ODE, Dosing, Solver, Status
from jaxvpc.pk.stepping import steppers
from jaxvpc.pk.stepping.field import Field, Parameters, argument_count
from jaxvpc.pk.stepping.formula import Formula

from ..helpers import KEY, bolus_design, bolus_model, fixed, study_of
from . import histories, oracle
from .test_exact import error

TIMES = np.array([0.01, 0.3, 1, 4, 20, 45])
SINGLE = "ID,TIME,AMT 1,0,300 " + " ".join(f"1,{t},0" for t in TIMES)


def scipy_solution(rates, start, times=TIMES):
    return integrate.solve_ivp(rates, (0, times[-1]), start, "LSODA", times, rtol=1e-12, atol=1e-14).y


@pytest.mark.parametrize(("stepper", "order"), [(steppers.verner, 7), (steppers.rodas, 5)])
def test_the_steppers_converge_at_their_order(stepper, order):
    def rates(x, y, t, *_):
        return y * jnp.cos(t) - x**2, jnp.sin(x) - y * t

    field, steps = Field.of(Formula(rates, argument_count(2)), 2), 0.3 / 2.0 ** np.arange(3)
    parameters = Parameters((), {}, jnp.full(3, 0.4), jnp.ones(3), {})
    start = jnp.ones(3), jnp.full(3, 0.5)
    found, estimate = jax.jit(lambda steps: stepper(field, parameters, 0 * steps, start, steps))(steps)
    exact = integrate.solve_ivp(
        lambda t, s: [s[1] * np.cos(t) - s[0] ** 2, np.sin(s[0]) - s[1] * t],
        (0.4, 0.7),
        [1, 0.5],
        "DOP853",
        0.4 + steps[::-1],
        rtol=2.3e-14,
        atol=1e-16,
        max_step=0.01,
    ).y[:, ::-1]
    # One step's error has one more power of the step than the whole solution's.
    assert np.log2(np.divide(*np.abs(found - exact).max(axis=0)[1:])) > order + 0.5
    assert np.log2(np.divide(*np.abs(np.array(estimate)).max(axis=0)[1:])) == pytest.approx(order, abs=0.6)


@functools.cache
def random_histories():
    """Without exchanges so slow that their steady state takes more cycles than the stated limit."""
    table = histories.history(1, depot=False, peripherals=1, modified=True, changing=True)
    table["Q"] = table["Q"].where(table["Q"] == 0, np.maximum(table["Q"], table["VP"] / 1000))
    return jaxvpc.read_study(table), oracle.concentrations(table, depot=False, peripherals=1)


@pytest.mark.parametrize(("kind", "bits"), [("ode", 64), ("linear", 64), ("linear", 32)])
def test_random_dosing_histories(kind, bits):
    """Every dosing rule, with changing parameters, against the 60-digit oracle."""
    study, expected = random_histories()
    with jax.enable_x64(bits == 64):
        found = jaxvpc.predict(histories.general_model(kind), study)
    tolerance = {("ode", 64): 1e-5, ("linear", 64): 1e-10, ("linear", 32): 1e-4}[kind, bits]
    assert error(found, expected, study.observations["ID"]) < tolerance


def binding(theta, cov, **options):
    return jaxvpc.target_mediated(theta["cl"], 3, kon=theta["kon"], koff=5, kint=0.5, kdeg=2, baseline=10, **options)


def binding_rates(t, a, cl=0.2, kon=50):
    bound = kon * a[0] / 3 * a[1] - 5 * a[2]
    return -cl * a[0] / 3 - 3 * bound, 2 * (10 - a[1]) - bound, bound - 0.5 * a[2]


def test_a_stiff_model_needs_no_setting(precision):
    study = study_of(SINGLE)
    for kon in (50.0, 5e4):
        expected = scipy_solution(lambda t, a, kon=kon: binding_rates(t, a, kon=kon), [300, 10, 0])[0] / 3
        found = jaxvpc.predict(jaxvpc.Model(_binding, theta={"cl": 0.2, "kon": kon}, error=_ERROR), study)
        assert error(found, expected, np.zeros(6)) < {"float64": 1e-5, "float32": 1e-3}[precision]


_ERROR = jaxvpc.Additive(sd=1)


def _binding(theta, eta, cov):
    return binding(theta, cov)


def test_gradients_of_a_stiff_model_agree_with_differences_of_scipy():
    weights = np.exp(TIMES / 10)
    model = fixed(lambda theta, cov: binding(theta, cov, solver="stiff"), cl=0.2, kon=50.0)
    found = jax.jit(jax.grad(lambda model: jaxvpc.predict(model, study_of(SINGLE)) @ weights))(model).theta
    for name, value in model.theta.items():
        up, down = (
            scipy_solution(lambda t, a, x={name: value * f}: binding_rates(t, a, **x), [300, 10, 0])[0] @ weights / 3
            for f in (1 + 1e-4, 1 - 1e-4)
        )
        assert found[name] == pytest.approx((up - down) / (2e-4 * value), rel=1e-4)


@pytest.mark.parametrize("kind", ["ode", "linear"])
def test_gradients_reach_lag_duration_and_steady_state(kind):
    """The closed form's gradients are checked against differences of the oracle."""
    study = study_of("ID,TIME,AMT,RATE,II,SS,ADDL 1,0,100,-2,12,1,1 1,0.2,0,0,0,0,0 1,2,0,0,0,0,0 1,17,0,0,0,0,0")

    def individual(theta, cov, kind):
        dosing, k = {1: Dosing(theta["f"], theta["lag"], duration=theta["duration"])}, theta["k"]
        if kind == "ode":
            return ODE(lambda t, a: (-k * a[0],), initial=(0,), dosing=dosing, solver="explicit")
        return jaxvpc.Linear([[-k]], dosing=dosing) if kind else jaxvpc.OneCompartment(k, 1, dosing=dosing)

    def gradient(kind):
        model = fixed(lambda theta, cov: individual(theta, cov, kind), f=0.8, lag=0.5, duration=3.0, k=0.1)
        return [*jax.jit(jax.grad(lambda model: (jaxvpc.predict(model, study) ** 2).sum()))(model).theta.values()]

    np.testing.assert_allclose(gradient(kind), gradient(None), rtol=1e-5)


def test_a_state_at_rest_has_its_derivatives_in_both_modes_and_orders():
    """y′ = kin − 3·y from y = 2 is at rest for kin = 6, so the value alone would allow any step."""
    study = study_of("ID,TIME 1,0 1,30")

    def at(kin):
        ode = fixed(
            lambda theta, cov: ODE(lambda t, a: (theta["x"] ** 2 - 3 * a[0],), initial=(2,), solver="explicit"), x=kin
        )
        return jaxvpc.predict(ode, study)[1]

    assert jax.jit(lambda x: jax.jvp(jax.grad(at), (x,), (1.0,)))(6**0.5) == pytest.approx(
        (2 * 6**0.5 / 3, 2 / 3), rel=1e-4
    )


def test_steady_state_near_and_past_capacity(precision):
    """Each subject is dosed at a share of the capacity, 240 in 12 h."""
    doses = [120, {"float64": 237.6, "float32": 228}[precision], 240, 250]
    study = study_of("ID,TIME,AMT,II,SS " + " ".join(f"{d},0,{d},12,1 {d},12,0,0,0" for d in doses))
    model = fixed(lambda theta, cov: jaxvpc.michaelis_menten(20, 4, 45, solver="explicit"))
    # Over one interval, KM·V·log((A + dose)/A) + dose = VMAX·II.
    expected = [optimize.brentq(lambda a, d=d: 180 * np.log1p(d / a) + d - 240, 1, 1e6) / 45 for d in doses[:2]]
    tolerance = {"float64": 1e-5, "float32": 1e-3}[precision]
    np.testing.assert_allclose(jaxvpc.predict(model, study), [*expected, np.nan, np.nan], rtol=tolerance)
    if precision == "float64":
        with pytest.raises(jaxvpc.SimulationError, match=r"ID 240.0, 250.0, in 3 of the first 3 .*no steady state"):
            jaxvpc.Replicates(model, study, key=KEY, count=3).to_array()


def test_a_state_that_grows_away_from_its_fixed_point_has_no_steady_state():
    model = fixed(lambda theta, cov: ODE(lambda t, a: (0.1 * a[0] - 10,), initial=(50,), solver="explicit"))
    study = study_of("ID,TIME,AMT,II,SS 1,0,5,1,1 1,1,0,0,0")
    assert jaxvpc.predict_status(model, study).tolist() == [Status.NO_STEADY_STATE]


def test_time_initial_values_jumps_and_failures():
    """Subjects 1 and 2 are solvable; 3 blows up at t = 1, 4 has no derivative, and 5 turns too often."""

    def individual(theta, cov):
        def derivatives(t, a):
            cases = [
                jnp.cos(t) * a["y"],
                jnp.where(t > 2.3, 1e-9, 0.0),
                a["y"] ** 2,
                jnp.sqrt(-a["y"]),
                jnp.cos(1e4 * t),
            ]
            return {"y": jnp.select([cov["ID"] == i for i in range(1, 6)], cases)}

        return ODE(derivatives, initial={"y": cov["START"]}, solver=Solver(max_steps=3000))

    study = study_of("ID,TIME,START 1,1,2 1,5,3 2,0,0 2,5,0 3,0,1 3,5,1 4,0,1 4,5,1 5,0,1 5,5,1")
    model = fixed(individual)
    expected = [2 * np.exp(np.sin(5) - np.sin(1)), 2.7e-9, np.nan, np.nan, np.nan]
    np.testing.assert_allclose(jaxvpc.predict(model, study)[1::2], expected, rtol=1e-5)
    statuses = [Status.OK, Status.OK, Status.STALLED, Status.STALLED, Status.TOO_MANY_STEPS]
    assert jaxvpc.predict_status(model, study)[1::2].tolist() == statuses


def test_the_latest_dose_drives_analytical_transit_in_any_unit():
    """Savic et al. (2007). The intravenous dose must not cut the oral input short."""

    def individual(theta, cov):
        def derivatives(t, a, dose):
            oral = dose["gut"]
            since = jnp.maximum(t - oral.time, 1e-30)
            return {"gut": 0.0, "blood": oral.amount * jax.scipy.stats.gamma.pdf(since, 12.5, scale=0.1)}

        dosing = {"gut": Dosing(bioavailability=0, lag=0.5)}
        return ODE(
            derivatives, initial={"gut": 0, "blood": 0}, output=lambda a: a["blood"], dosing=dosing, solver="explicit"
        )

    text = "ID,TIME,AMT,CMT 1,0,0,0 1,3,2e-12,1 1,4,1e-12,2 1,4.6,0,0 1,30,3e-12,1 1,90,0,0"
    expected = [0, 1e-12 + 2e-12 * stats.gamma.cdf(1.1, 12.5, scale=0.1), 6e-12]
    np.testing.assert_allclose(jaxvpc.predict(fixed(individual), study_of(text)), expected, rtol=1e-5)


def test_a_diffrax_solver_takes_a_neural_right_hand_side():
    rng = np.random.default_rng(0)
    theta = {"inner": rng.normal(size=(8, 2)), "outer": rng.normal(size=(2, 8)) / 8}
    study = study_of("ID,TIME,AMT 1,0,1 1,1,1 1,3,0")

    def value_and_gradient(solver):
        def individual(theta, cov):
            def derivatives(t, a):
                return theta["outer"] @ jnp.tanh(theta["inner"] @ jnp.array(a)) - jnp.array(a)

            return ODE(derivatives, initial=(0, 0), output=lambda a: a[1], solver=solver)

        value, gradient = jax.jit(jax.value_and_grad(lambda m: jaxvpc.predict(m, study)[0]))(fixed(individual, **theta))
        return np.r_[value, gradient.theta["inner"].ravel(), gradient.theta["outer"].ravel()]

    theirs = Solver(method=diffrax.Tsit5(), rtol=1e-9, max_steps=256, adjoint=diffrax.RecursiveCheckpointAdjoint())
    np.testing.assert_allclose(value_and_gradient("explicit"), value_and_gradient(theirs), rtol=1e-4, atol=1e-6)


def test_equal_rates_in_a_chain_give_the_gamma_density(precision):
    model = fixed(lambda theta, cov: jaxvpc.transit_absorption(20, 10, ktr=2, transits=4))
    expected = 300 * stats.gamma.pdf(TIMES, 6, scale=0.5) / 20
    np.testing.assert_allclose(
        jaxvpc.predict(model, study_of(SINGLE)), expected, rtol=1e-10 if precision == "float64" else 2e-3
    )


def test_a_linear_system_keeps_its_own_production_at_steady_state():
    study = study_of("ID,TIME,AMT,II,SS 1,0,0,0,0 1,2,0,0,0 1,2,10,6,1 1,2,5,6,2 1,3,0,0,0")
    model = fixed(lambda theta, cov: jaxvpc.Linear({"a": {"a": -0.5}}, inflow={"a": 2}, initial={"a": 1}))
    expected = [1, 4 - 3 * np.exp(-1), 4 + 15 * np.exp(-0.5) / -np.expm1(-3)]
    np.testing.assert_allclose(jaxvpc.predict(model, study), expected, rtol=1e-12)
    assert np.isnan(jaxvpc.predict(fixed(lambda theta, cov: jaxvpc.Linear([[0.0]])), study)[-1])


def test_an_algebraic_model_ignores_doses():
    study = study_of("ID,TIME,AMT,CMT,X 1,0,5,3,1 1,2,0,0,3 2,1,0,0,4")
    assert jaxvpc.predict(fixed(lambda theta, cov: jaxvpc.Algebraic(lambda t: cov["X"] * t)), study).tolist() == [6, 4]


@pytest.mark.parametrize(
    ("individual", "message"),
    [
        (lambda: ODE(lambda t, a: {"x": 0}, initial={"x": 0, "y": 0}, output=sum), "has x, and the states are x, y"),
        (lambda: ODE(lambda t, a: {"y": 0, "x": 0}, initial={"x": 0, "y": 0}, output=sum), "Write both in the order"),
        (lambda: ODE(lambda t, a: a, initial=(0, 0)), "output= says what is measured"),
        (lambda: ODE(lambda a: a, initial=(0,)), r"derivatives\(t, state\)"),
        (lambda: ODE(lambda t, a: -a[0], initial=(0,)), "must be a tuple"),
        (lambda: ODE(lambda t, a: (1 if t > 1 else 0,), initial=(0,)), "jnp.where"),
        (lambda: ODE(lambda t, a: a, initial=(0,), solver="lsoda"), "'lsoda' is not"),
        (lambda: jaxvpc.Linear({"x": {"z": 1}}), "has z, and the states are x"),
        (lambda: jaxvpc.Linear([[1, 2]]), "the states are 0"),
        (lambda: jaxvpc.michaelis_menten(1, 1, 1), "SS 2 adds one steady state to another"),
    ],
)
def test_mistakes_are_named(individual, message):
    with pytest.raises((jaxvpc.ModelError, jaxvpc.StudyError), match=message):
        jaxvpc.predict(fixed(lambda theta, cov: individual()), study_of("ID,TIME,AMT,II,SS 1,0,1,12,2 1,1,0,0,0"))


def test_an_ode_gives_a_closed_form_s_estimates_and_checks():
    def individual(theta, eta, cov):
        cl, v = theta["cl"] * jnp.exp(eta["cl"]), theta["v"] * jnp.exp(eta["v"])
        return jaxvpc.ODE(lambda t, a: (-cl / v * a[0],), initial=(0,), output=lambda a: a[0] / v)

    exact, design = bolus_model(), jaxvpc.read_study(bolus_design(8))
    study = design.with_observations(jaxvpc.simulate(exact, design, key=jax.random.key(5)))

    def numbers(model):
        estimates = jaxvpc.estimate_effects(model, study)
        assert estimates.converged
        replicates = jaxvpc.Replicates(model, study, key=KEY, count=40, target=jaxvpc.Conditional(estimates))
        return np.r_[estimates.eta["cl"], estimates.eta["v"], jaxvpc.vpc(replicates).to_frame()["upper"]]

    solved = jaxvpc.Model(individual, theta=exact.theta, effects=exact.effects, error=exact.error)
    np.testing.assert_allclose(numbers(solved), numbers(exact), atol=1e-4)
