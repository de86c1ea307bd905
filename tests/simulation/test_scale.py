"""Several devices and processes, ranges, checkpoints and Parquet: each gives the result of one plain run."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxvpc
from jaxvpc._numerics import capacity
from jaxvpc.simulation.runtime.checkpoint import cover
from jaxvpc.simulation.sources import Simulated

from ..helpers import KEY, bolus, bolus_design, bolus_model, compilations
from . import job

STUDY = jaxvpc.read_study(bolus_design()).with_observations(np.linspace(0.5, 3, 100))


def replicates(model=None, study=STUDY, **options):
    return jaxvpc.Replicates(model or bolus_model(), study, **({"key": KEY, "count": 101, "tile": 8} | options))


@pytest.mark.parametrize("processes", [1, 2])
def test_devices_and_processes_give_the_results_of_one_device(tmp_path, processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    root, outputs = Path(job.__file__).parents[2], [tmp_path / f"{i}.npz" for i in range(processes)]
    children = [
        subprocess.Popen([sys.executable, "-m", job.__name__, out, *[address, str(i)] * (processes > 1)], cwd=root)
        for i, out in enumerate(outputs)
    ]
    try:
        expected, _ = job.results()
        assert [child.wait(240) for child in children] == [0] * processes
    finally:
        for child in children:
            child.kill()
    used = []
    for out in outputs:
        with np.load(out) as found:
            used += found["used"].tolist()
            for name, values in expected.items():
                np.testing.assert_allclose(found[name], values, rtol=1e-11, err_msg=name)
    assert len(used) == len(set(used)) == 3


def test_a_range_keeps_its_replicates_numbers_and_values():
    whole = replicates().to_array()
    for source in (replicates(), jaxvpc.Replicates.from_array(STUDY, whole)):
        np.testing.assert_array_equal(source[10:][3:50].to_array(), whole[13:60])
        assert source[-2:].to_frame()["REPLICATE"].unique().tolist() == [99, 100]
    with pytest.raises(ValueError, match="none of the 101"):
        replicates()[101:]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 10))), st.integers(0, 30), st.integers(1, 20))
def test_a_cover_has_each_number_once_and_computes_only_what_is_absent(pieces, start, size):
    kept, numbers = [range(a, a + b) for a, b in sorted(pieces)], range(start, start + size)
    stretches = list(cover(numbers, kept))
    assert [i for stretch, _ in stretches for i in stretch] == list(numbers)
    for stretch, holder in stretches:
        assert all(i in holder if holder else not any(i in piece for piece in kept) for i in stretch)


@pytest.fixture
def drawn(monkeypatch):
    """The replicates at which tiles start."""
    starts, tile = [], Simulated.tile
    monkeypatch.setattr(Simulated, "tile", lambda self, start: starts.append(self.first + start) or tile(self, start))
    return starts


def test_a_job_array_and_an_interrupted_job_lose_nothing(tmp_path, drawn):
    def table(source):
        return jaxvpc.vpc(source, correction="prediction", variability=True).to_frame()

    expected = table(replicates())
    for part in (slice(0, 37), slice(30, 50), slice(70, None)):
        table(replicates(checkpoint=tmp_path)[part])
    drawn.clear()
    pd.testing.assert_frame_equal(table(replicates(checkpoint=tmp_path)), expected, rtol=1e-12)
    assert sorted(start for start in drawn if 0 < start < 101) == [50, 58, 66]
    next(tmp_path.glob("*/*.npz")).write_bytes(b"PK")
    pd.testing.assert_frame_equal(table(replicates(checkpoint=tmp_path)), expected, rtol=1e-12)


def test_a_checkpoint_never_serves_another_run(tmp_path):
    weights, late = np.ones(100), np.r_[np.ones(99), 2]
    other = jaxvpc.read_study(bolus_design(doses=(100,) * 19 + (101,))).with_observations(STUDY.dv)
    halved = jaxvpc.Model(
        lambda theta, eta, cov: bolus(theta, {**eta, "v": jnp.minimum(eta["v"], 0.5)}, cov),
        theta=bolus_model().theta,
        effects=bolus_model().effects,
        error=bolus_model().error,
    )
    cases = [
        ({}, jaxvpc.Mean()),
        ({}, jaxvpc.Mean(where="TIME > 1")),
        ({}, jaxvpc.CountAbove(2.0)),
        ({}, jaxvpc.CountAbove(2.1)),
        ({}, lambda y: (y * weights).sum()),
        ({}, lambda y: (y * late).sum()),
        ({"key": jax.random.key(1)}, jaxvpc.Mean()),
        ({"model": bolus_model(theta={"cl": 4 + 1e-9, "v": 30})}, jaxvpc.Mean()),
        ({"model": halved}, jaxvpc.Mean()),
        ({"study": other}, jaxvpc.Mean()),
    ]
    for options, statistic in cases:
        found = jaxvpc.check(replicates(checkpoint=tmp_path, **options), statistic).values
        np.testing.assert_array_equal(found, jaxvpc.check(replicates(**options), statistic).values)
    assert len(list(tmp_path.iterdir())) == len(cases)


def test_parquet_resumes_and_streams_back(tmp_path, drawn, monkeypatch):
    files = pytest.importorskip("jaxvpc.simulation.storage.parquet_files", exc_type=ImportError)
    monkeypatch.setattr(files, "_GROUP_VALUES", 700)
    source, whole = replicates(), replicates().to_array()
    source[40:].to_parquet(tmp_path)
    drawn.clear()
    source.to_parquet(tmp_path)
    assert sorted(drawn) == [0, 8, 16, 24, 32]
    columns = ["REPLICATE", "ID", "TIME", "DV"]
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path)[columns], source.to_frame()[columns], check_dtype=False)
    stored = jaxvpc.Replicates.from_parquet(STUDY, tmp_path)
    np.testing.assert_array_equal(stored[9:55].to_array(), whole[9:55])
    np.testing.assert_array_equal(stored.pred, source.pred)
    with pytest.raises(ValueError, match="holds another run"):
        replicates(key=jax.random.key(1)).to_parquet(tmp_path)
    with pytest.raises(jaxvpc.StudyError, match="lacks the replicates 101 to 199"):
        jaxvpc.Replicates.from_parquet(STUDY, tmp_path, count=200)
    with pytest.raises(jaxvpc.StudyError, match="other observations"):
        jaxvpc.Replicates.from_parquet(jaxvpc.read_study(bolus_design(times=(1, 2, 4, 8, 13))), tmp_path)


def test_a_folder_of_format_1_opens(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    about = {"format": 1, "run": "0", "target": "a target", "fitted": False, "endpoint": None}
    index = pa.table({"ID": [1, 1], "TIME": [1, 2], "PRED": [0.5, 0.25]}, metadata={"jaxvpc": json.dumps(about)})
    parquet.write_table(index, tmp_path / "_observations.parquet")
    rows = {
        "REPLICATE": [0, 0, 1, 1],
        "OBSERVATION": [0, 1] * 2,
        "ID": [1] * 4,
        "TIME": [1, 2] * 2,
        "DV": [1.0, 2, 3, 4],
    }
    parquet.write_table(pa.table(rows), tmp_path / "0000000000-0000000002.parquet")
    stored = jaxvpc.Replicates.from_parquet(jaxvpc.read_study(bolus_design(1, (1, 2))), tmp_path)
    assert (stored.to_array().tolist(), stored.pred.tolist()) == ([[1, 2], [3, 4]], [0.5, 0.25])


@pytest.fixture
def as_accelerator():
    with jaxvpc.use_backend("cuda"):
        yield


@pytest.mark.usefixtures("as_accelerator")
def test_an_accelerator_s_tile_follows_its_memory_and_a_second_vpc_compiles_nothing(monkeypatch):
    jaxvpc.vpc(replicates(key=jax.random.key(0)))
    with compilations() as names:
        jaxvpc.vpc(replicates(key=jax.random.key(1)))
    assert not names
    sizes = []
    for memory in (2**30, 2**33):
        monkeypatch.setattr(capacity, "device_memory", lambda memory=memory: memory)
        sizes.append((capacity.default_tile(2**13), capacity.default_tile(2**21)))
    assert sizes == [(256, 1), (2048, 8)]
