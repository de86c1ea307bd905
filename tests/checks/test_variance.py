import jax
import numpy as np
import pytest

import jaxvpc

from ..helpers import KEY, bolus_design, bolus_model


def test_variances_of_49_and_9_give_58(precision):
    def individual(theta, eta, cov):
        return jaxvpc.OneCompartment(0, 1, output=lambda c: c + eta["level"])

    model = jaxvpc.Model(individual, effects=jaxvpc.Normal(variance={"level": 49}), error=jaxvpc.Additive(sd=3))
    study = jaxvpc.read_study(bolus_design(100, (1,), doses=(50, 5000)))
    deviations = np.random.default_rng(0).normal(0, 7.62, 100)
    study = study.with_observations(np.asarray(jaxvpc.predict(model, study)) + deviations)
    conditional = jaxvpc.Conditional({"level": np.zeros(100)})
    result = jaxvpc.variance_components(
        jaxvpc.Replicates(model, study, key=KEY, count=20_000, target=conditional), by="TIME"
    )
    row = result.to_frame().iloc[0]
    assert row[["between", "residual", "total"]].tolist() == pytest.approx([49, 9, 58], rel=0.003)
    assert row[["population_sd", "conditional_sd"]].tolist() == pytest.approx([7.62, 3.00], abs=0.015)
    assert row["observed_sd"] == pytest.approx(deviations.std(ddof=1), rel=0.003)
    assert "population" in result.plot().get_suptitle()


def test_log_normal_components_by_record():
    model, study = bolus_model(error=jaxvpc.LogNormal(sd=0.5)), jaxvpc.read_study(bolus_design(2, (0, 5), doses=(30,)))

    def components(threads):
        replicates = jaxvpc.Replicates(model, study, key=KEY, count=50_000, threads=threads)
        return jaxvpc.variance_components(replicates, where="TIME == 0")

    table = components(1).to_frame()
    assert table.index.tolist() == [0, 2]
    np.testing.assert_allclose(table["between"], np.exp(0.29) * np.expm1(0.04), rtol=0.03)
    np.testing.assert_allclose(table["total"], np.exp(0.29) * np.expm1(0.29), rtol=0.01)
    assert table.equals(components(3).to_frame())
    assert len(components(2).plot().axes[0].lines) == 3


@pytest.mark.parametrize("by", [None, "TIME"])
def test_describe_under_jit_has_the_hosts_table(by):
    model, design = bolus_model(), jaxvpc.read_study(bolus_design(6, (1, 4, 8)), lloq=0.5)
    y = np.random.default_rng(0).uniform(1, 3, 18)
    y[2] = 0.1
    options, study = {"where": "TIME > 1", "by": by}, design.with_observations(y)
    result = jaxvpc.variance_components(jaxvpc.Replicates(model, study, key=KEY, count=70), **options)

    @jax.jit
    def describe(model, y):
        check = jaxvpc.VarianceCheck(**options)
        return jaxvpc.describe(model, design.with_observations(y), check=check, key=KEY, count=70)

    found, table = describe(model, y).to_frame(), result.to_frame()
    np.testing.assert_allclose(found, table[found.columns])
    if by:
        at_four = y[1::3] - result.records.query("TIME == 4")["mean"]
        np.testing.assert_allclose(table["observed_sd"], [at_four.std(), np.nan])


def test_it_has_no_p_value_and_no_mean():
    model, study, check = bolus_model(), jaxvpc.read_study(bolus_design()), jaxvpc.VarianceCheck()
    with pytest.raises(TypeError, match="has no p-value"):
        jaxvpc.p_value(model, study, check=check, key=KEY)
    with pytest.raises(TypeError, match="Use expected_variances"):
        jaxvpc.expected(model, study, statistic=check, key=KEY)
    with pytest.raises(TypeError, match="Use expected_variances"):
        jaxvpc.sensitivity(jaxvpc.Replicates(model, study, key=KEY), check)
