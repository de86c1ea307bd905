"""A study that is read again is the same study, and any other is not."""

import gc
import pickle
import weakref

import jax
import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc.engine.planning import schedule_for

from ..helpers import KEY, bolus_design, bolus_model, compilations

RECORDS = bolus_design(4, (1, 6), WT=(60.5, 70), ARM=("a", "b")).assign(
    DV=lambda rows: np.where(rows["AMT"], np.nan, 2)
)
MODEL = bolus_model()


def read(records=RECORDS, **options):
    return jaxvpc.read_study(records.copy(), **{"lloq": 1.0, **options})


@jax.jit
def users_own(study):
    return jaxvpc.predict(MODEL, study) - study.dv


@pytest.mark.parametrize(
    "call",
    [
        lambda study: jaxvpc.predict(MODEL, study),
        lambda study: jaxvpc.simulate(MODEL, study, key=KEY),
        lambda study: jaxvpc.Replicates(MODEL, study, key=KEY, count=8, tile=8).to_array(),
        lambda study: jaxvpc.expected(MODEL, study, statistic=jaxvpc.Mean(by="ARM"), key=KEY, count=8),
        lambda study: jaxvpc.marginal_log_likelihood(MODEL, study),
        users_own,
    ],
    ids=["predict", "simulate", "Replicates", "expected", "marginal_log_likelihood", "jit"],
)
def test_an_equal_study_compiles_nothing(call):
    first = np.array(call(read()))
    gc.collect()
    with compilations() as names:
        again = call(read())
    assert not names
    np.testing.assert_array_equal(again, first)


def test_designs_that_differ_in_anything_are_unequal():
    arms = pd.Categorical(RECORDS["ARM"])
    large = pd.array([2**60, None] * 6, "Int64")
    studies = [
        read(),
        read(lloq=1.5),
        read(uloq=9.0),
        read(RECORDS.assign(WT=np.nextafter(RECORDS["WT"], 100))),
        read(RECORDS.assign(TIME=RECORDS["TIME"] * 2)),
        read(RECORDS.assign(AMT=RECORDS["AMT"] * 2)),
        read(RECORDS.assign(ID=RECORDS["ID"] + 1)),
        read(RECORDS.assign(ARM=RECORDS["ARM"].str.upper())),
        read(RECORDS.assign(ARM=arms)),
        read(RECORDS.assign(ARM=arms.as_ordered())),
        read(RECORDS.assign(ARM=arms.reorder_categories(["b", "a"]))),
        read(RECORDS.assign(ARM=1)),
        read(RECORDS.assign(ARM=True)),
        read(RECORDS.assign(ARM=np.int32(1))),
        read(RECORDS.assign(ARM=large)),
        read(RECORDS.assign(ARM=large + 1)),
        read(RECORDS.rename(columns={"WT": "AGE"})),
        read(RECORDS.set_axis(RECORDS.index + 1)),
    ]
    assert len({study.design for study in studies}) == len(studies)
    copies = pickle.loads(pickle.dumps(studies))
    assert [copy.design for copy in copies] == [study.design for study in studies]
    assert [hash(copy.design) for copy in copies] == [hash(study.design) for study in studies]


def test_a_copy_in_another_file_keeps_its_own_name(tmp_path):
    doubled = jax.jit(lambda study: study.with_observations(2 * study.dv))
    for name in ("first.csv", "second.csv"):
        RECORDS.to_csv(tmp_path / name, index=False)
        study = jaxvpc.read_study(tmp_path / name)
        assert study.design == jaxvpc.read_study(tmp_path / name).design
        assert name in repr(doubled(study))


def test_a_study_that_is_dropped_takes_its_schedule_along():
    study = read(RECORDS.assign(WT=123.0))
    jaxvpc.predict(MODEL, study)
    jax.vmap(lambda key, study=study: jaxvpc.simulate(MODEL, study, key=key))(jax.random.split(KEY, 2))
    assert schedule_for(MODEL, study) is schedule_for(MODEL, read(RECORDS.assign(WT=123.0)))
    kept = weakref.ref(study.design), weakref.ref(schedule_for(MODEL, study))
    del study
    gc.collect()
    assert [reference() for reference in kept] == [None, None]
