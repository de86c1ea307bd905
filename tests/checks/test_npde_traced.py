"""npde and the NPC as checks: under JAX's transformations, against the host's results for the same key."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxvpc
from jaxvpc import NPCCheck, NPDECheck, Replicates
from jaxvpc.checks.npde import pool
from jaxvpc.checks.npde.completion import Completion, Donors
from jaxvpc.study.censoring import Limits
from jaxvpc.summaries.whitening import cross_products, rough_basis, whitening_matrices

from ..engine.test_accelerators import lowered_for_accelerators
from ..helpers import KEY

OTHER = jax.random.key(1)
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
"""These programs run once, so their time goes on compiling."""


def decay(theta, eta, cov):
    return jaxvpc.Algebraic(lambda t: theta["level"] * cov["ON"] * jnp.exp(eta["a"] - 0.3 * t))


def model_of(error=None, level=5.0):
    effects = jaxvpc.Normal(variance={"a": 0.1})
    return jaxvpc.Model(decay, theta={"level": level}, effects=effects, error=error or jaxvpc.Proportional(sd=0.2))


def rows_of(subjects=12, lengths=(3, 4)):
    sizes = np.resize(lengths, subjects)
    rows = pd.DataFrame({"ID": np.repeat(range(subjects), sizes), "TIME": np.concatenate([range(n) for n in sizes])})
    return rows.assign(AGE=rows["ID"] % 5, SITE=np.array(["a", "b"])[rows["ID"] // 2 % 2], ON=1.0)


def describer(design, check, count):
    return lambda model, y, key: jaxvpc.describe(model, design.with_observations(y), check=check, key=key, count=count)


def assert_same(values, result):
    """Ranks are whole numbers, so that even float32 gives the host's, in studies too small for a near tie."""
    close = {"rtol": 1e-9, "atol": 1e-9} if jax.config.jax_enable_x64 else {"rtol": 1e-4, "atol": 1e-5}
    for name in ("completed", "mean", "pd", "npd", "npde"):
        np.testing.assert_allclose(getattr(values, name), result.records[name], err_msg=name, **close)
    for name in ("p_value", "p_value_by_time", "p_value_by_covariate"):
        np.testing.assert_allclose(getattr(values, name), getattr(result, name) or np.nan, err_msg=name, **close)
    for name in ("tests", "by_time"):
        ranges = getattr(values, name)
        np.testing.assert_allclose(np.transpose(ranges), getattr(result, name)[list(ranges._fields)], **close)
    np.testing.assert_allclose(values.by_covariate, result.by_covariate["p_value"], **close)
    np.testing.assert_allclose(values.by_covariate_unadjusted, result.by_covariate["unadjusted"], **close)


def assert_host_s(model, design, count=39, **options):
    y = jaxvpc.simulate(model, design, key=OTHER)
    result = jaxvpc.npde(Replicates(model, design.with_observations(y), key=KEY, count=count), **options)
    assert_same(quick_jit(describer(design, NPDECheck(**options), count))(model, y, KEY), result)
    return result


def test_censored_and_discrete_endpoints_with_a_singular_subject_beyond_the_pool(precision, monkeypatch):
    monkeypatch.setattr(pool, "_MOST_POOL", 39)
    rows = pd.concat([rows_of().assign(DVID=1, LLOQ=2.1, ULOQ=6.3), rows_of().assign(DVID=2, LLOQ=1)])
    rows = rows.sort_values(["ID", "TIME"], kind="stable").reset_index(drop=True)
    rows.loc[0, ["ON", "LLOQ"]] = 0, np.nan
    model = model_of({1: jaxvpc.Proportional(sd=0.2), 2: jaxvpc.Ordinal(cutpoints=[2, 3, 4])})
    options = {"covariates": ["AGE", "SITE"], "where": "ID != 3", "key": jax.random.key(5)}
    result = assert_host_s(model, jaxvpc.read_study(rows), count=300, **options)
    assert result.tested == 39
    assert result.failures[["ID", "DVID"]].values.tolist() == [[0, 1]]
    assert set(result.records["CENS"]) == {-1, 0, 1}


def test_data_from_a_file_keep_their_draws_in_float32_with_records_omitted_under_the_symmetric_root():
    rows, options = rows_of(), {"censoring": "omit", "decorrelation": "symmetric"}
    study = jaxvpc.read_study(rows.assign(DV=np.random.default_rng(0).uniform(1, 5, len(rows)).round(2)), lloq=2.1)
    with jax.enable_x64(False):
        values = quick_jit(
            lambda key: jaxvpc.describe(model_of(), study, check=NPDECheck(**options), key=key, count=39)
        )
        result = jaxvpc.npde(Replicates(model_of(), study, key=KEY, count=39), **options)
        assert_same(values(KEY), result)
    assert result.records["npde"].isna().equals(result.records["CENS"] == 1)


def test_censored_values_replaced_by_ipred_at_the_estimated_effects():
    assert_host_s(model_of(), jaxvpc.read_study(rows_of(6, [4]), lloq=2.1), censoring="ipred")


def test_the_host_ranks_in_float64_on_an_accelerator_too(monkeypatch):
    monkeypatch.setattr(pool, "_MOST_POOL", 39)
    rows = rows_of()
    y = np.random.default_rng(0).uniform(1, 5, (60, len(rows)))
    replicates = Replicates.from_array(jaxvpc.read_study(rows.assign(DV=y[0]), lloq=2.1), y[1:])
    with jax.enable_x64(False), jaxvpc.use_backend("cuda"):
        found = jaxvpc.npde(replicates)
    pd.testing.assert_frame_equal(found.records, jaxvpc.npde(replicates).records, rtol=1e-12)


def test_p_values_under_vmap_within_scan():
    design, keys, levels = jaxvpc.read_study(rows_of()), jax.random.split(KEY, 2), jnp.array([4.5, 5.0, jnp.nan])

    def p_values(level, key):
        study = design.with_observations(jaxvpc.simulate(model_of(), design, key=jax.random.fold_in(key, 99)))
        model = jax.tree.map(lambda x: jnp.where(x == 5.0, level, x), model_of())
        return [jaxvpc.p_value(model, study, check=one, key=key, count=39) for one in (NPDECheck(), NPCCheck())]

    def step(_, key):
        return None, jax.vmap(p_values, (0, None))(levels, key)

    _, found = quick_jit(lambda keys: jax.lax.scan(step, None, keys))(keys)
    expected = np.array([[p_values(level, key) for level in levels[:2]] for key in keys])
    np.testing.assert_array_equal(np.stack(found, axis=-1)[:, :2], expected)
    assert np.isnan(np.stack(found)[:, :, 2]).all()


def test_the_npc_s_counts_are_the_host_s():
    model, design = model_of(), jaxvpc.read_study(rows_of(), lloq=2.1)
    options = {"intervals": (0, 50, 90), "stratify": "SITE", "where": "TIME > 0"}
    y = jaxvpc.simulate(model, design, key=OTHER)
    counts = quick_jit(describer(design, NPCCheck(**options), 59))(model, y, KEY)
    table = jaxvpc.npc(Replicates(model, design.with_observations(y), key=KEY, count=59), **options).to_frame()
    for name in set(counts._fields) - {"p_value"}:
        np.testing.assert_allclose(getattr(counts, name), table[name], rtol=1e-7, err_msg=name)


def test_the_npc_s_test_holds_its_level_and_finds_too_narrow_intervals():
    def p_values(true, lloq=None):
        design = jaxvpc.read_study(rows_of(30), lloq=lloq)
        rates = jaxvpc.power(true, model_of(), design=design, checks=jaxvpc.npc, key=KEY, datasets=100, count=99)
        return rates.p_values["npc"]

    assert stats.kstest(p_values(model_of(), lloq=2.1), "uniform").pvalue > 0.01
    assert (p_values(model_of(jaxvpc.Proportional(sd=0.5))) <= 0.05).mean() > 0.8


def test_both_lower_for_accelerators_in_a_program_that_does_not_grow_with_the_subjects():
    def operations(subjects, lengths):
        design = jaxvpc.read_study(rows_of(subjects, lengths), lloq=2.1)
        checks = NPDECheck(covariates="AGE", decorrelation="symmetric", bins=[0, 2, 9]), NPCCheck(stratify="ID")

        def both(*arguments):
            return [describer(design, one, 39)(*arguments) for one in checks]

        text = lowered_for_accelerators(both, model_of(), jnp.ones(len(design.dv)), KEY)
        return text.count("stablehlo.")

    with jax.enable_x64(False):  # The longer program, and the one that a TPU runs.
        assert operations(900, [5, 6, 7, 8]) < 1.05 * operations(10, [5, 8])


@pytest.mark.parametrize("method", ["cholesky", "symmetric"])
def test_float32_whitens_closely_correlated_records_and_knows_dependent_ones(method):
    rng = np.random.default_rng(0)
    block = (rng.normal(size=(3, 1, 500)) + 3e-4 * rng.normal(size=(3, 4, 500))).astype(np.float32)
    block[1, 3], block[2, 1] = 2 * block[1, 0], 0
    with jax.enable_x64(False):

        @jax.jit
        def whiten(block):
            basis = rough_basis(block)
            return whitening_matrices(cross_products(block, basis) / 500, jnp.zeros((3, 4)), method, basis=basis)

        matrices, regular = whiten(block)
    assert regular.tolist() == [True, False, False]
    white = np.asarray(matrices[0], float) @ block[0].astype(float)
    np.testing.assert_allclose(white @ white.T / 500, np.eye(4), atol=2e-3)


@pytest.mark.parametrize("check", [NPDECheck, NPCCheck])
def test_a_traced_key_of_the_check_is_refused_by_name(check):
    with pytest.raises(TypeError, match="own key= cannot be traced"):
        jax.jit(lambda key: check(key=key).level)(KEY)


@pytest.mark.parametrize("check", [NPDECheck, NPCCheck])
def test_the_cells_are_the_chosen_records_values(check):
    design = jaxvpc.read_study(rows_of())
    found = jaxvpc.expected(model_of(), design, statistic=check(where="TIME == 1"), key=KEY, count=8)
    values = Replicates(model_of(), design, key=KEY, count=8).to_array()
    np.testing.assert_allclose(found, values[:, design.observations["TIME"] == 1].mean(axis=0))


def test_a_replicate_is_not_its_own_donor_when_its_last_bits_differ_from_the_pool_s():
    values = np.random.default_rng(0).normal(size=(20, 30))
    limits = Limits(np.full(30, 0.5), np.full(30, np.inf))
    completion = Completion(np.arange(3, dtype=np.uint32), np.zeros(30, bool), Donors.of(values, limits), ())
    completed = completion.replicates(values, np.arange(20))
    assert (completed != values)[values < 0.5].all()
    for direction in (-np.inf, np.inf):
        np.testing.assert_allclose(completion.replicates(np.nextafter(values, direction), np.arange(20)), completed)


def test_scores_that_are_all_alike_have_no_variance_and_are_not_normal():
    rows = rows_of(7, [1])
    y = np.random.default_rng(0).normal(size=(39, len(rows)))
    result = jaxvpc.npde(Replicates.from_array(jaxvpc.read_study(rows.assign(DV=100.5)), y))
    assert result.tests["observed"].tolist() == pytest.approx([stats.norm.ppf(39.5 / 40), 0, 1])


def test_observed_values_that_are_not_finite_give_no_numbers():
    design = jaxvpc.read_study(rows_of())
    y = np.ones(len(design.dv))
    y[3] = np.nan
    assert np.isnan(describer(design, NPCCheck(), 39)(model_of(), y, KEY).observed).all()
    assert np.isnan(describer(design, NPDECheck(), 39)(model_of(), y, KEY).npde).all()
    y[3] = np.inf
    with pytest.raises(ValueError, match="An observed value is infinite"):
        jaxvpc.npde(Replicates(model_of(), design.with_observations(y), key=KEY, count=39))
