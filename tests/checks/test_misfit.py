import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxvpc
from jaxvpc.checks.individuals.biases import strengths
from jaxvpc.simulation.replicates import run_of

from ..helpers import KEY, bolus_design, bolus_model, compilations

DESIGN = jaxvpc.read_study(bolus_design(12, (0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24)), lloq=0.1)


def data_from(model, seed=0, design=DESIGN):
    return design.with_observations(jaxvpc.simulate(model, design, key=jax.random.key(seed)))


def two_compartments(theta, eta, cov):
    return jaxvpc.TwoCompartment(cl=4 * jnp.exp(eta["cl"]), v=20 * jnp.exp(eta["v"]), q=8.0, vp=30.0)


def test_a_true_model_s_patterns_are_described_and_rarely_called_misfit():
    reviews = [jaxvpc.compare_predictions(bolus_model(), data_from(bolus_model(), seed)) for seed in range(40)]
    assert sum("a long run" in "".join(review.descriptions) for review in reviews) >= 36
    # At 5%, more than 5 of 40 has a chance of 1.4%.
    assert sum("Misfit" in "".join(review.findings) for review in reviews) <= 5
    assert all(line in repr(reviews[0]) for line in reviews[0].descriptions)


def test_a_missed_compartment_is_a_misfit_of_ipred_with_no_more_to_compile():
    study = data_from(jaxvpc.Model(two_compartments, effects=bolus_model().effects, error=bolus_model().error))
    replicates = jaxvpc.Replicates(bolus_model(label="initial values"), study, key=KEY, count=5)
    replicates.to_array()
    estimates = jaxvpc.estimate_effects(run_of(replicates).model, study)
    with compilations() as compiled:
        review = jaxvpc.compare_predictions(replicates, eta=estimates)
    assert not [name for name in compiled if "search" in name or "simulate" in name]
    assert "Misfit in DV − IPRED: a long run" in "".join(review.findings)
    runs = review.patterns.query("prediction == 'IPRED' and pattern == 'runs'").iloc[0]
    assert (runs["observed"] > runs["highest"], runs["replicates"]) == (True, 79)
    texts = [repr(review), review.plot().get_suptitle(), repr(estimates), estimates.plot().get_suptitle()]
    assert all("(initial values)" in text for text in texts)


def test_the_misfit_is_laid_at_its_own_endpoint():
    def model(sd):
        return jaxvpc.Model(
            lambda theta, eta, cov: jaxvpc.Algebraic({1: 10 + eta["a"], 2: 10 + eta["b"]}),
            effects=jaxvpc.Normal(sd={"a": 1.0, "b": sd}),
            error=jaxvpc.Additive(sd=0.5),
        )

    rows = bolus_design(60, (1, 1, 2, 2, 3, 3)).query("TIME > 0")
    design = jaxvpc.read_study(rows.assign(DVID=[2, 1] * 180))
    patterns = jaxvpc.compare_predictions(model(1.0), data_from(model(3.0), design=design)).patterns
    cancelling = patterns.query("prediction == 'PRED' and pattern == 'cancelling'").set_index("DVID")
    assert cancelling["misfit"].to_dict() == {1: False, 2: True}
    # A subject's mean error is normal, with the variance 1 + 0.5²/3.
    np.testing.assert_allclose(cancelling["median"], np.sqrt((1 + 0.25 / 3) * 2 / np.pi), rtol=0.1)


def test_the_review_stands_where_replicates_fail():
    def individual(theta, eta, cov):
        return jaxvpc.OneCompartment(cl=4 + 9 * eta["cl"], v=30 * jnp.exp(eta["v"]))

    model = jaxvpc.Model(individual, effects=bolus_model().effects, error=bolus_model().error)
    review = jaxvpc.compare_predictions(model, data_from(bolus_model()), eta=dict.fromkeys(["cl", "v"], np.zeros(12)))
    assert "have no verdict. The model gave no finite value" in "".join(review.findings)
    assert review.descriptions
    assert review.patterns.empty


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([-2, -1, 0, 1, 3, np.nan])), min_size=1, max_size=30))
def test_strengths_equal_those_of_a_plain_loop(records):
    group, errors = map(np.array, zip(*records, strict=True))
    subjects = [own for index in range(3) if (own := [e for g, e in records if g == index and not np.isnan(e)])]
    if not np.nansum(np.abs(errors)):
        return
    runs = [max(len(list(run)) * abs(sign) for sign, run in itertools.groupby(np.sign(own))) for own in subjects]
    expected = [
        np.mean([abs(np.mean(own)) for own in subjects]),
        sum(max(-np.log((len(own) - run + 2) / 2**run), 0) for own, run in zip(subjects, runs, strict=True)),
        max(np.abs(own).sum() for own in subjects) / np.nansum(np.abs(errors)),
    ]
    found = strengths(np.array([errors, -errors], float), group, np.zeros(group.max() + 1, int))
    assert found.ravel().tolist() == pytest.approx(2 * expected)
