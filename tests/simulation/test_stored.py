"""Checkpoints and Parquet folders never give the values of another run, or damaged ones."""

import hashlib
import os
import pickle
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxvpc
from jaxvpc import files
from jaxvpc.engine.planning import schedule_for
from jaxvpc.simulation.runtime.checkpoint import resume
from jaxvpc.simulation.runtime.kernels import fingerprint
from jaxvpc.simulation.storage.design_digest import digests_for

from ..helpers import KEY, bolus_design, compilations, frame

pytest.importorskip("pyarrow")

RECORDS = frame("""
    ID,TIME,AMT,RATE,II,ADDL,SS,CMT,EVID,WT,ARM,DV
    1,0,100,0,12,1,0,1,1,70,x,.
    1,1,0,0,0,0,0,2,0,70,x,1
    1,2,0,0,0,0,0,2,2,80,x,.
    1,14,0,0,0,0,0,2,0,80,x,2
    2,0,50,0,12,0,0,1,1,60,y,.
    2,3,0,0,0,0,0,2,0,60,y,3
""")
STUDY = jaxvpc.read_study(RECORDS)
MODEL = jaxvpc.Model(
    lambda theta, eta, cov: jaxvpc.OneCompartment(cl=cov["WT"] / 20, v=30.0, ka=1.0), error=jaxvpc.Additive(sd=0.1)
)
PART = "0000000000-0000000020.parquet"
DAMAGE = st.tuples(st.floats(0, 1, exclude_max=True), st.sampled_from(["bit", "zeros", "cut"]), st.integers(0, 7))


def damage(path, where, kind, bit):
    data = bytearray(path.read_bytes())
    place = int(where * len(data))
    if kind == "bit":
        data[place] ^= 1 << bit
    else:
        data[place : place + 64 if kind == "zeros" else None] = bytes(len(data[place : place + 64]) * (kind == "zeros"))
    path.write_bytes(data)


@pytest.fixture(scope="module")
def run():
    return jaxvpc.Replicates(MODEL, STUDY, key=KEY, count=40, tile=8)


@pytest.fixture(scope="module")
def written(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    for part in (run[:20], run):
        part.to_parquet(folder)
    return folder


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "copy")


def read(folder, study=STUDY):
    return jaxvpc.Replicates.from_parquet(study, folder)


@pytest.mark.parametrize(
    ("row", "column", "value", "named"),
    [
        (0, "AMT", 101, "doses' AMT"),
        (0, "RATE", 50, "doses' RATE"),
        (0, "II", 6, "doses' II"),
        (0, "ADDL", 0, "doses' ADDL"),
        (4, "SS", 1, "doses' SS"),
        (4, "CMT", 2, "doses' CMT"),
        (4, "TIME", 1, "times of doses and resets"),
        (2, "EVID", 3, "times of doses and resets"),
        (2, "WT", 81, "column WT"),
    ],
)
def test_a_folder_is_refused_for_any_other_design(written, row, column, value, named):
    records = RECORDS.copy()
    records.loc[row, column] = value
    with pytest.raises(jaxvpc.StudyError, match=f"differs from this study in its {named}\\."):
        read(written, jaxvpc.read_study(records))


def test_a_folder_serves_its_design_however_that_is_written(run, written):
    records = RECORDS.assign(DV=RECORDS["DV"] + 1, ARM="z", AGE=40, WT=np.nextafter(RECORDS["WT"], 0), LLOQ=0.5)
    for same in (records, records.drop(columns=["RATE", "SS", "WT"]).iloc[:, ::-1]):
        np.testing.assert_array_equal(read(written, jaxvpc.read_study(same)).to_array(), run.to_array())
    with pytest.raises(TypeError, match="with_values"):
        read(written, STUDY.with_values({"AMT": 1.0}))


def test_the_digests_of_a_design_are_those_of_the_format():
    """Folders on users' disks hold these, so they can never change."""

    def digest(*numbers):
        return hashlib.sha256(struct.pack(f"<{len(numbers)}d", *numbers) + b"[]").hexdigest()

    events = [(0, 0, 0, 1, 0), (0, 1, 1, 0, 0), (0, 14, 1, 0, 0), (1, 0, 0, 1, 0), (1, 3, 1, 0, 0)]
    doses = {
        "AMT": (100, 50),
        "RATE": (0, 0),
        "DUR": (0, 0),
        "II": (12, 12),
        "ADDL": (1, 0),
        "SS": (0, 0),
        "CMT": (1, 1),
    }
    assert digests_for(STUDY.design, schedule_for(MODEL, STUDY).requirements) == {
        "times of doses and resets": digest(*np.ravel(events)),
        **{f"doses' {name}": digest(*values) for name, values in doses.items()},
        "column WT": digest(70, 70, 80, 80, 60, 60),
    }


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([PART, "_observations.parquet"]), DAMAGE)
def test_damage_to_a_folder_is_refused_or_changes_nothing(written, folder, name, harm):
    shutil.copytree(written, folder, dirs_exist_ok=True)
    damage(folder / name, *harm)
    try:
        stored = read(folder)
        outcome = stored.to_array().tolist(), stored.pred.tolist(), repr(stored)
    except jaxvpc.StudyError as error:
        outcome = name in str(error)
    sound = read(written)
    assert outcome in (True, (sound.to_array().tolist(), sound.pred.tolist(), repr(sound)))


@pytest.mark.parametrize("harm", ["zeros", "labels", "another range", "index", "no index"])
def test_what_is_damaged_is_made_again_whole(run, written, folder, harm, caplog):
    if harm == "another range":
        shutil.copy(folder / "0000000020-0000000040.parquet", folder / PART)
    elif harm == "no index":
        (folder / "_observations.parquet").unlink()
    else:
        damage(
            folder / ("_observations.parquet" if harm == "index" else PART),
            *{"labels": (0.02, "bit", 0)}.get(harm, (0.3, "zeros", 0)),
        )
    run[5:6].to_parquet(folder)
    assert harm == "no index" or "is damaged" in caplog.text
    assert all((folder / path.name).read_bytes() == path.read_bytes() for path in written.iterdir())


def test_a_part_of_another_run_is_named_and_its_folder_is_never_taken_over(run, folder, tmp_path):
    other = tmp_path / "other"
    jaxvpc.Replicates(MODEL, STUDY, key=jax.random.key(1), count=20, tile=8).to_parquet(other)
    shutil.copy(other / PART, folder / PART)
    with pytest.raises(jaxvpc.StudyError, match=f"{PART} is damaged: it holds other replicates") as caught:
        read(folder).to_array()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # Processes exchange their errors.
    (other / "_observations.parquet").unlink()
    with pytest.raises(ValueError, match="holds no part of this run"):
        run.to_parquet(other)


def test_a_folder_that_the_first_release_wrote_opens_whole():
    folder = Path(__file__).with_name("format_1")
    records = {"ID": list("aaabbb"), "TIME": [0, 1, 1, 0, 2, 2], "AMT": [100, 0, 0, 50, 0, 0], "DVID": [0, 1, 2] * 2}
    stored = read(folder, jaxvpc.read_study(pd.DataFrame(records)))
    np.testing.assert_array_equal(stored.to_array(), pd.read_parquet(folder)["DV"].to_numpy().reshape(5, 4))
    np.testing.assert_allclose(stored.pred, np.outer([100 * np.exp(-0.1), 50 * np.exp(-0.2)], [1, 2]).ravel() / 30)


@settings(max_examples=100)
@given(DAMAGE)
def test_a_damaged_checkpoint_is_computed_again(tmp_path_factory, harm):
    folder, asked = tmp_path_factory.mktemp("checkpoint"), []

    def compute(numbers):
        asked.append(numbers)
        return {"a": np.outer(numbers, [1.5, 2.5]), "b": np.array(numbers)}

    resume(folder, range(30), compute, 10)
    damage(min(folder.iterdir()), *harm)
    for _ in range(2):
        asked.clear()
        result = resume(folder, range(30), compute, 10)
        assert (result["a"].tolist(), result["b"].tolist()) == ([[1.5 * i, 2.5 * i] for i in range(30)], [*range(30)])
    assert asked == [range(1)]


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_a_fingerprint_covers_large_constants_wherever_they_are(array):
    def prints(weights):
        functions = (
            lambda x: x * weights,
            lambda x: jax.jit(lambda x: x * weights)(x),
            lambda x: jax.lax.map(lambda x: jax.lax.cond(x > 0, lambda: x * weights, lambda: 0 * weights), x[None]),
            lambda x: (x, weights),
        )
        return [fingerprint(jax.jit(function), 1.0) for function in functions]

    ones, other = prints(array(np.ones(5000))), prints(array(np.r_[np.ones(2500), 2, np.ones(2499)]))
    assert ones == prints(array(np.ones(5000)))
    assert not set(ones) & set(other)


def test_a_large_study_and_large_weights_are_told_from_others(tmp_path):
    model = jaxvpc.Model(lambda t, e, c: jaxvpc.OneCompartment(cl=0.0, v=1.0), error=jaxvpc.Additive(sd=0.0))
    for dose, weight in [(1, 1), (2, 1), (2, 3)]:
        study, weights = jaxvpc.read_study(bolus_design(300, (1,), [1] * 299 + [dose])), np.r_[np.ones(299), weight]
        replicates = jaxvpc.Replicates(model, study, key=KEY, count=2, checkpoint=tmp_path)
        assert replicates.map(lambda y, w=weights: y @ w).tolist() == [299 + dose * weight] * 2


def test_a_hash_is_of_the_program_that_ran_even_if_that_reads_a_file(tmp_path):
    level, study = tmp_path / "level.txt", jaxvpc.read_study(bolus_design(1, (1,)))
    model = jaxvpc.Model(
        lambda theta, eta, cov: jaxvpc.Algebraic(theta * float(level.read_text())),
        theta=1.0,
        error=jaxvpc.Additive(sd=0.0),
    )

    def first(model):
        return jaxvpc.Replicates(model, study, key=KEY, count=1, checkpoint=tmp_path / "kept").map(jnp.sum)[0]

    for value in (1, 3):
        level.write_text(str(value))
        assert first(model) == value
    with compilations() as names:
        assert first(jax.tree.map(lambda x: np.asarray(2 * x), model)) == 6
    assert not names


def test_the_drafts_of_killed_jobs_are_cleared_and_those_being_written_are_not(run, folder):
    code = (
        "import os, pathlib, runpy, sys\n"
        "with runpy.run_path(sys.argv[1])['replacing'](pathlib.Path(sys.argv[2])) as draft:\n"
        "    draft.write_text('half'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, files.__file__, folder / "a"], check=True)
    (killed,) = folder.glob(".*.part")
    recent, idle, users = (folder / name for name in (f".{'a' * 32}.at-0.part", f".{'b' * 32}.at-0.part", ".notes"))
    with files.replacing(folder / ".b") as live:
        for path in (live, recent, idle, users, folder / ".unnamed.part"):
            path.write_text("half")
        os.utime(idle, (0, 0))
        run.to_parquet(folder)
        assert set(folder.glob(".*")) == {live, recent, users}
    assert not killed.exists()
    assert (folder / ".b").read_text() == "half"
