"""A statistic computes what its code meant when it was made, and no result shares an array with its caller."""

import dataclasses
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvpc
from jaxvpc.checks.drivers.evidence import as_check

from ..helpers import KEY, bolus_design, bolus_model, compilations

STUDY = jaxvpc.read_study(bolus_design(4, (1, 4))).with_observations(np.arange(8.0))
LIMIT = 2.5


@jax.jit
def below(y):
    return (y < LIMIT).sum()


def set_limit(monkeypatch, value):
    monkeypatch.setattr(sys.modules[__name__], "LIMIT", value)


def test_a_bare_function_is_read_at_the_call_and_a_custom_statistic_when_it_is_made(monkeypatch):
    made, replicates = jaxvpc.Custom(below), jaxvpc.Replicates.from_array(STUDY, np.arange(16.0).reshape(2, 8))
    for limit, count in [(2.5, 3), (5.5, 6)]:
        set_limit(monkeypatch, limit)
        assert jaxvpc.summarise(STUDY, below) == jaxvpc.check(replicates, below).observed == count
        assert replicates.map(below).tolist() == [count, 0]
        assert jaxvpc.summarise(STUDY, made) == jaxvpc.check(replicates, made).observed == 3


def test_expected_follows_a_changed_global_and_compiles_nothing_for_an_equal_statistic(monkeypatch):
    def mean(model):
        return jaxvpc.expected(model, STUDY, statistic=lambda y: LIMIT * y.mean(), key=KEY, count=16)

    first = mean(bolus_model())
    with compilations() as names:
        mean(bolus_model(theta={"cl": 5, "v": 20}))
    assert not names
    set_limit(monkeypatch, 5.0)
    assert mean(bolus_model()) == pytest.approx(2 * first)


def test_statistics_that_mean_the_same_are_one():
    assert as_check(jaxvpc.CountBelow(1.0, by=["TIME"])) is as_check(jaxvpc.CountBelow(1.0, by=["TIME"]))
    others = jaxvpc.CountBelow(1.0), jaxvpc.CountAbove(1.0), jaxvpc.CountBelow(1.5), jnp.mean, jnp.max
    assert len({id(statistic) for statistic in map(as_check, others)}) == len(others)


def test_a_statistic_keeps_its_own_choice_of_records():
    chosen = np.arange(8) < 2
    early = jaxvpc.Mean(where=chosen)
    chosen[:] = ~chosen
    assert [jaxvpc.summarise(STUDY, one) for one in (early, jaxvpc.Mean(where=chosen))] == [0.5, 4.5]
    assert jaxvpc.summarise(STUDY, dataclasses.replace(early, where=chosen)) == 4.5


def test_replicates_follow_no_change_to_what_they_were_given_or_gave(precision):
    model, eta = bolus_model(), {"cl": np.zeros(4), "v": np.zeros(4)}
    replicates = jaxvpc.Replicates(model, STUDY, key=KEY, count=3, target=jaxvpc.Conditional(eta))
    before, pred = replicates.to_array(), np.array(jaxvpc.predict(model, STUDY))
    eta["cl"] += 1
    model.theta["v"][...] = 60
    model.theta["cl"] = np.array(9.0)
    replicates.pred[:] = replicates.to_array()[:] = 0
    np.testing.assert_array_equal(replicates.to_array(), before)
    np.testing.assert_array_equal(replicates.pred, pred)


def test_power_leaves_the_study_as_it_was():
    study = jaxvpc.read_study(bolus_design(4, (1, 4)))
    jaxvpc.power(bolus_model(), bolus_model(), design=study, checks=jaxvpc.Mean(), key=KEY, datasets=4, count=40)
    assert pickle.loads(pickle.dumps(study)).records.equals(study.records)


@pytest.mark.parametrize("subjects", [None, 6])
def test_power_refuses_replaced_values(subjects):
    model, design = bolus_model(), STUDY.with_values({"AMT": 200.0})
    with pytest.raises(TypeError, match="with_values is for the pure functions"):
        jaxvpc.power(model, model, design=design, checks=jaxvpc.Mean(), key=KEY, subjects=subjects)
