"""p_value and describe under JAX's transformations, against the host's results for the same key."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc import VPCCheck

from ..engine.test_accelerators import assert_same_on_accelerators
from ..helpers import KEY, bolus_design, bolus_model, compilations

OTHER = jax.random.key(1)


def observed(design, model=None):
    return design.with_observations(jaxvpc.simulate(model or bolus_model(), design, key=OTHER))


def all_traced(function, model, study, check, **options):
    """With the parameters, the observations and the key as arguments of jit."""

    def call(model, y, key):
        return function(model, study.with_observations(y), check=check, key=key, **options)

    drawn = jaxvpc.simulate(model, study, key=OTHER)
    return jax.jit(call)(model, drawn, KEY), study.with_observations(drawn)


def assert_host_s_vpc(model, design, count=49, **options):
    bands, study = all_traced(jaxvpc.describe, model, design, VPCCheck(**options), count=count)
    result = jaxvpc.vpc(jaxvpc.Replicates(model, study, key=KEY, count=count), **options)
    table = pd.concat([result.to_frame(), result.censored]).rename(columns={"p_value": "p_values"})
    assert bands.p_value == result.p_value
    for name in set(bands._fields) - {"p_value"}:
        np.testing.assert_allclose(getattr(bands, name), table[name], rtol=1e-9, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("lloq", "options"),
    [
        (0.7, {"stratify": "DOSE"}),
        (0.7, {"correction": "prediction", "convention": "psn"}),
        (None, {"reference": {"AMT": 100}, "variability": True}),
    ],
)
def test_the_bands_are_the_host_s(lloq, options):
    assert_host_s_vpc(bolus_model(), jaxvpc.read_study(bolus_design(doses=(50, 100)), lloq=lloq), **options)


def test_samples_before_any_drug_do_not_shape_the_bins_of_a_traced_model():
    def individual(theta, eta, cov):
        return jaxvpc.OneCompartment(cl=theta["cl"] * jnp.exp(eta["cl"]), v=theta["v"], ka=1.5)

    effects, study = jaxvpc.Normal(variance={"cl": 0.09}), jaxvpc.datasets.theophylline()
    model = jaxvpc.Model(individual, theta={"cl": 2.8, "v": 32.0}, effects=effects, error=jaxvpc.Additive(sd=0.7))
    assert jaxvpc.vpc(jaxvpc.Replicates(model, study, key=KEY, count=19), correction="prediction").left_out
    assert_host_s_vpc(model, study, correction="prediction")


def test_records_within_a_traced_lag_are_left_out_as_on_the_host():
    def individual(theta, eta, cov):
        dosing = jaxvpc.Dosing(lag=theta["lag"])
        return jaxvpc.OneCompartment(cl=4 * jnp.exp(eta["cl"]), v=30.0, dosing={1: dosing})

    effects = jaxvpc.Normal(variance={"cl": 0.09})
    model = jaxvpc.Model(individual, theta={"lag": 1.5}, effects=effects, error=jaxvpc.Additive(sd=0.1))
    assert_host_s_vpc(model, jaxvpc.read_study(bolus_design()), correction="prediction", bins=[0, 5, 13])


@pytest.mark.parametrize("rate", [0.2, 6.0])
def test_the_categories_of_counts_are_found_in_traced_replicates(rate):
    def individual(theta, eta, cov):
        return jaxvpc.Algebraic(lambda t: theta["rate"] * jnp.exp(eta["a"]))

    effects = jaxvpc.Normal(variance={"a": 0.01})
    model = jaxvpc.Model(individual, theta={"rate": rate}, effects=effects, error=jaxvpc.Poisson())
    design = jaxvpc.read_study(bolus_design(8).query("AMT == 0").drop(columns="AMT"))
    p, study = all_traced(jaxvpc.p_value, model, design, VPCCheck(), count=49)
    assert p == jaxvpc.vpc(jaxvpc.Replicates(model, study, key=KEY, count=49)).p_value


@pytest.mark.parametrize(
    "statistic",
    [
        jaxvpc.CountBelow(1.0, by="DOSE", alternative="greater"),
        jaxvpc.Mean(by="TIME"),
        jaxvpc.Quantile(0.5, of="auc"),
        jaxvpc.SD(of="residual"),
        jaxvpc.Custom(jnp.mean, by="TIME"),
    ],
    ids=str,
)
def test_a_statistic_s_range_is_the_host_s(statistic):
    # Nearly all late values stand at the limit, so their means must tie exactly.
    design = jaxvpc.read_study(bolus_design(7, times=(1, 4, 30), doses=(50, 100)), lloq=0.7)
    found, study = all_traced(jaxvpc.describe, bolus_model(), design, statistic, count=39)
    result = jaxvpc.check(jaxvpc.Replicates(bolus_model(), study, key=KEY, count=39), statistic)
    assert found.p_value == result.p_value
    np.testing.assert_array_equal(found.p_values, result.table["p_value"])
    for name in ("observed", "lower", "median", "upper"):
        np.testing.assert_allclose(getattr(found, name), result.table[name], rtol=1e-7)


def test_vmap_scan_and_plain_calls_agree_with_the_host(precision):
    design, model, keys = jaxvpc.read_study(bolus_design()), bolus_model(), jax.random.split(KEY, 3)
    check = VPCCheck(correction="prediction")

    def p(key):
        study = design.with_observations(jaxvpc.simulate(model, design, key=jax.random.fold_in(key, 2**20)))
        return jaxvpc.p_value(model, study, check=check, key=key, count=300), study.dv

    plain = [p(key) for key in keys]
    host = [
        jaxvpc.check(jaxvpc.Replicates(model, design.with_observations(y), key=key, count=300), check).p_value
        for key, (_, y) in zip(keys, plain, strict=True)
    ]
    assert len(set(host)) == 3
    for found in ([x for x, _ in plain], jax.vmap(p)(keys)[0], jax.lax.map(p, keys)[0]):
        np.testing.assert_array_equal(found, np.array(host, precision))


def test_a_plain_call_compiles_nothing_for_new_values():
    study = observed(jaxvpc.read_study(bolus_design()))

    def p(cl):
        model = bolus_model(theta={"cl": cl, "v": 30})
        return jaxvpc.p_value(model, study, check=lambda y: jnp.log(y).mean(), key=KEY, count=99)

    p(4.0)
    with compilations() as names:
        assert p(8.0) == 0.02
    assert not names


def test_a_failed_replicate_or_a_missing_value_gives_nan_and_no_number():
    study = observed(jaxvpc.read_study(bolus_design()))

    def found(cl, y):
        model = bolus_model(theta={"cl": cl, "v": 30.0})
        return jaxvpc.describe(model, study.with_observations(y), check=jaxvpc.CountBelow(1.0), key=KEY, count=19)

    for call in (found, jax.jit(found)):
        assert np.isfinite(np.hstack(call(4.0, study.dv))).all()
        assert np.isnan(np.hstack(call(-4.0, study.dv))).all()
        lacking = call(4.0, np.where(np.arange(100) == 3, np.nan, study.dv))
        assert np.isnan([lacking.p_value, *lacking.observed]).all()
        assert np.isfinite(lacking.median).all()


def test_fitted_effects_give_ranges_and_no_p_value():
    study = observed(jaxvpc.read_study(bolus_design()))
    target = jaxvpc.Conditional({"cl": np.zeros(20), "v": np.zeros(20)})
    options = {"check": jaxvpc.SD(), "key": KEY, "count": 19, "target": target}
    with pytest.raises(ValueError, match="there is no p-value"):
        jaxvpc.p_value(bolus_model(), study, **options)
    found = jax.jit(lambda model: jaxvpc.describe(model, study, **options))(bolus_model())
    assert np.isnan([found.p_value, *found.p_values]).all()
    assert found.lower < found.upper


@pytest.mark.parametrize(
    "call",
    [
        lambda replicates, y: jaxvpc.vpc(replicates),
        lambda replicates, y: jaxvpc.npde(replicates),
        lambda replicates, y: jaxvpc.check(replicates, jaxvpc.SD()),
        lambda replicates, y: replicates.with_observations(y),
        lambda replicates, y: jaxvpc.Replicates(bolus_model(), replicates.study.with_observations(y), key=KEY),
    ],
)
def test_a_host_call_under_jit_names_the_pure_ones(call):
    replicates = jaxvpc.Replicates(bolus_model(), observed(jaxvpc.read_study(bolus_design())), key=KEY, count=19)
    with pytest.raises(TypeError, match="use p_value, describe"):
        jax.jit(lambda y: call(replicates, y))(np.ones(100))


def test_the_accelerator_s_program_gives_the_same_p_value_and_bands(precision):
    study = observed(jaxvpc.read_study(bolus_design(doses=(50, 100))))

    def bands(model):
        return jaxvpc.describe(model, study, check=VPCCheck(correction="prediction"), key=KEY, count=49)

    assert "callback" not in assert_same_on_accelerators(bands, bolus_model())


def test_a_reference_keeps_the_replaced_values_that_it_does_not_set():
    def individual(theta, eta, cov):
        return jaxvpc.OneCompartment(cl=4 * jnp.exp(eta["cl"]), v=cov["WT"] / 2)

    model = jaxvpc.Model(
        individual, theta={}, effects=jaxvpc.Normal(variance={"cl": 0.09}), error=jaxvpc.Additive(sd=0.1)
    )
    light, heavy = (observed(jaxvpc.read_study(bolus_design(doses=(50, 100), WT=(x,)))) for x in (40, 90))
    options = {"check": VPCCheck(reference={"AMT": 100}), "key": KEY, "count": 19}
    found = jax.jit(lambda weight: jaxvpc.describe(model, light.with_values({"WT": weight}), **options))(90.0)
    np.testing.assert_allclose(found.median, jaxvpc.describe(model, heavy, **options).median, rtol=1e-10)


def test_uncertain_parameters_give_the_host_s_p_value():
    study, model = observed(jaxvpc.read_study(bolus_design())), jax.tree.map(jnp.asarray, bolus_model())
    uncertainty = jaxvpc.Covariance(pd.DataFrame([[4.0]], ["cl"], ["cl"]))
    options = {"count": 99, "uncertainty": uncertainty}
    found = jax.jit(lambda key: jaxvpc.p_value(model, study, check=jaxvpc.Mean(), key=key, **options))(KEY)
    assert found == jaxvpc.check(jaxvpc.Replicates(model, study, key=KEY, **options), jaxvpc.Mean()).p_value


def test_a_model_whose_pred_fails_gives_nan_where_it_is_not_traced_too():
    study, model = observed(jaxvpc.read_study(bolus_design())), bolus_model(theta={"cl": -4, "v": 30})

    def p(key):
        return jaxvpc.p_value(model, study, check=VPCCheck(correction="prediction"), key=key, count=19)

    assert np.isnan([p(KEY), jax.jit(p)(KEY)]).all()
