"""A user's own Check, in every driver, with no code but its own."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxvpc
from jaxvpc.simulation.sources import Simulated

from ..helpers import KEY, bolus_design, bolus_model, compilations


class Persistence(jaxvpc.Check):
    """How far a subject's successive values lie on the same side of PRED."""

    alternative = "greater"

    def prepare(self, run):
        subject = run.study.observations["ID"].to_numpy()
        return {"earlier": np.flatnonzero(subject[1:] == subject[:-1]), "pred": run.pred}

    def summarise(self, plan, data):
        error = jnp.log(data.values / plan["pred"])
        return jnp.mean(error[plan["earlier"]] * error[plan["earlier"] + 1])


def model_with(variance):
    """Only V varies, and CL with it, so that log(DV/PRED) is -η plus noise, and the summary's mean is its variance."""

    def individual(theta, eta, cov):
        return jaxvpc.OneCompartment(cl=theta["cl"] * jnp.exp(eta["v"]), v=30 * jnp.exp(eta["v"]))

    effects = jaxvpc.Normal(variance={"v": variance})
    return jaxvpc.Model(individual, theta={"cl": 4.0}, effects=effects, error=jaxvpc.LogNormal(sd=0.1))


@pytest.fixture
def study():
    design = jaxvpc.read_study(bolus_design(40))
    return design.with_observations(jaxvpc.simulate(model_with(0.12), design, key=jax.random.key(1)))


def by_hand(y, pred):
    error = np.log(y / pred).reshape(*y.shape[:-1], 40, 5)
    return (error[..., 1:] * error[..., :-1]).mean(axis=(-2, -1))


def test_its_p_value_on_the_host_and_under_jit(study):
    replicates = jaxvpc.Replicates(model_with(0.09), study, key=KEY, count=199)
    own, others = by_hand(study.dv, replicates.pred), by_hand(replicates.to_array(), replicates.pred)
    wanted = (1 + (others >= own).sum()) / 200
    assert 0.005 < wanted < 1

    result = jaxvpc.check(replicates, Persistence())
    assert (result.p_value, result.observed) == (wanted, pytest.approx(own))
    assert "Persistence" in result.plot().get_suptitle()

    @jax.jit
    def pure(model, y):
        return jaxvpc.p_value(model, study.with_observations(y), check=Persistence(), key=KEY, count=199)

    assert pure(model_with(0.09), study.dv) == wanted


def test_its_gradient(study):
    def mean(variance):
        return jaxvpc.expected(model_with(variance), study, statistic=Persistence(), key=KEY, count=400)

    value, slope = jax.jit(jax.value_and_grad(mean))(0.09)
    assert (value, slope) == (pytest.approx(0.09, rel=0.05), pytest.approx(1, rel=0.05))


def test_its_power(study):
    options = {"design": study, "checks": Persistence(), "key": KEY, "datasets": 100, "count": 199}
    level, power = (jaxvpc.power(model_with(x), model_with(0.09), **options).table["rate"].item() for x in (0.09, 0.27))
    assert level < 0.12
    assert power > 0.9


def test_its_checkpointed_run(study, tmp_path, monkeypatch):
    def run(model):
        return jaxvpc.Replicates(model, study, key=KEY, count=64, tile=8, checkpoint=tmp_path)

    first, starts, tile = jaxvpc.check(run(model_with(0.09)), Persistence()), [], Simulated.tile
    monkeypatch.setattr(Simulated, "tile", lambda self, start: starts.append(start) or tile(self, start))
    with compilations() as names:
        np.testing.assert_array_equal(jaxvpc.check(run(model_with(0.09)), Persistence()).values, first.values)
    assert set(starts) <= {0}
    assert not names
    assert (jaxvpc.check(run(model_with(0.1)), Persistence()).values != first.values).all()


class Parts(jaxvpc.Check):
    def summarise(self, plan, data):
        return {"censored": (data.censored != 0).sum(), "ends": data.values[jnp.array([0, -1])]}

    def compare(self, plan, observed, replicated):
        return jnp.mean(jnp.append(replicated["censored"], observed["censored"]) >= observed["censored"], dtype=float)


@pytest.mark.parametrize("lloq", [None, 0.7])
def test_a_summary_of_several_parts_with_a_comparison_of_its_own(lloq):
    design = jaxvpc.read_study(bolus_design(), lloq=lloq)
    study = design.with_observations(jaxvpc.simulate(bolus_model(), design, key=jax.random.key(1)))
    replicates = jaxvpc.Replicates(bolus_model(), study, key=KEY, count=31)
    result, below = jaxvpc.check(replicates, Parts()), (replicates.to_array() < (lloq or 0)).sum(axis=1)
    assert result.p_value == (1 + (below >= np.count_nonzero(study.censored)).sum()) / 32
    assert "by its own comparison" in repr(result)
    assert result.cells.to_numpy().tolist() == [["censored", 0], ["ends", 0], ["ends", 1]]
    np.testing.assert_array_equal(result.values[:, 0], below)


def test_a_study_that_lacks_records_takes_only_a_check_that_heeds_their_absence():
    class Counted(jaxvpc.Check):
        allows_absent_records = True

        def summarise(self, plan, data):
            return data.present.sum()

    whole = jaxvpc.read_study(bolus_design(), lloq=0.7).with_observations(np.full(100, 2.0))
    lacking = replace(whole, design=replace(whole.design, truncated=True))
    replicates = jaxvpc.Replicates(bolus_model(), lacking, key=KEY, count=19)
    with pytest.raises(jaxvpc.StudyError, match="lacks its records below the limit"):
        jaxvpc.check(replicates, Parts())
    result = jaxvpc.check(replicates, Counted())
    assert result.observed == 100
    np.testing.assert_array_equal(result.values[:, 0], (replicates.to_array() >= 0.7).sum(axis=1))


def test_a_plan_cannot_follow_the_observed_values(study):
    class Peeking(Persistence):
        def prepare(self, run):
            return super().prepare(run) | {"pred": run.study.dv}

    assert np.isnan(jaxvpc.check(jaxvpc.Replicates(model_with(0.09), study, key=KEY, count=19), Peeking()).p_value)


def test_mistakes_are_named(study):
    class Wordy(jaxvpc.Check):
        def summarise(self, plan, data):
            return "high"

    class Undecided(Persistence):
        def compare(self, plan, observed, replicated):
            return observed > replicated

    replicates = jaxvpc.Replicates(model_with(0.09), study, key=KEY, count=19)
    mistakes = [
        (Wordy(), "not str"),
        (Undecided(), "one p-value"),
        (Persistence, "not the class"),
        (jaxvpc.vpc, "VPCCheck"),
    ]
    for check, message in mistakes:
        with pytest.raises(TypeError, match=message):
            jaxvpc.check(replicates, check)

    class Counting(Persistence):
        def compare(self, plan, observed, replicated):
            return 2.0 + (replicated > observed).sum(dtype=float)

    with pytest.raises(ValueError, match="lies from 0 to 1"):
        jaxvpc.check(replicates, Counting())
    assert np.isnan(
        jax.jit(lambda key: jaxvpc.p_value(model_with(0.09), study, check=Counting(), key=key, count=19))(KEY)
    )


def test_replicates_show_only_their_documented_members(study):
    shown = {name for name in dir(jaxvpc.Replicates(model_with(0.09), study, key=KEY)) if not name.startswith("_")}
    made, given = {"from_array", "from_table", "from_parquet"}, {"map", "to_array", "to_frame", "to_parquet"}
    assert shown == {"count", "pred", "study", "with_observations", "with_target", *made, *given}


def test_the_result_of_a_subclass_of_the_vpc_stands_for_that_subclass(study):
    class Logarithmic(jaxvpc.VPCCheck):
        def summarise_tile(self, plan, data):
            return super().summarise_tile(plan, data._replace(values=jnp.log(data.values)))

    result = jaxvpc.check(jaxvpc.Replicates(model_with(0.09), study, key=KEY, count=19), Logarithmic(percentiles=[50]))
    medians = np.median(np.log(study.dv).reshape(40, 5), axis=0)
    np.testing.assert_allclose(jaxvpc.summarise(study, result), medians)
    np.testing.assert_allclose(
        jaxvpc.describe(model_with(0.09), study, check=result, key=KEY, count=19).observed, medians
    )


@pytest.mark.parametrize(
    "above",
    [lambda y: jnp.maximum(y - 1.8, 0).astype(bool), lambda y: ~jnp.isnan(jnp.log(y - 1.8))],
    ids=["a cast to bool", "a test for NaN"],
)
def test_a_jump_with_no_comparison_has_its_derivative(above):
    design = jaxvpc.read_study(bolus_design(40).query("AMT == 0").drop(columns="AMT"))

    def share(mean):
        model = jaxvpc.Model(
            lambda theta, eta, cov: jaxvpc.Algebraic(lambda t: theta["mean"] + eta["a"]),
            theta={"mean": mean},
            effects=jaxvpc.Normal(variance={"a": 0.16}),
            error=jaxvpc.Additive(sd=0.3),
        )
        return jaxvpc.expected(model, design, statistic=lambda y: above(y).astype(float).mean(), key=KEY, count=400)

    assert float(jax.grad(share)(2.0)) == pytest.approx(scipy.stats.norm.pdf(1.8, 2.0, 0.5), rel=0.05)


@pytest.mark.parametrize("place", ["self", "class", "outside"])
def test_a_check_that_keeps_something_from_one_run_is_refused_every_time(study, place):
    kept = {}

    class Keeping(jaxvpc.Check):
        def prepare(self, run):
            if place == "outside":
                kept["pred"] = run.pred
            else:
                setattr(self if place == "self" else type(self), "pred", run.pred)  # noqa: B010

        def summarise(self, plan, data):
            return jnp.mean(data.values / (kept["pred"] if place == "outside" else self.pred))

    replicates = jaxvpc.Replicates(model_with(0.09), study, key=KEY, count=19)
    for _ in range(2):
        with pytest.raises(TypeError, match="prepare changes the check"):
            jaxvpc.check(replicates, Keeping())
    with pytest.raises(TypeError, match="prepare changes the check"):
        jaxvpc.expected(model_with(0.09), study, statistic=Keeping(), key=KEY, count=19)
