"""The command line and the report."""

import html.parser
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxvpc
from jaxvpc.command.app import app
from jaxvpc.files import write_text

from ..helpers import KEY, bolus_design, bolus_model
from ..importers.nonmem import streams

MODEL = f"from {bolus_model.__module__} import bolus_model\nmodel = bolus_model()\n"
LABELS = ("=1+1", "<script>é$x^$")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXVPC_CACHE", "0")
    design = jaxvpc.read_study(bolus_design(ARM=LABELS))
    study = design.with_observations(jaxvpc.simulate(bolus_model(), design, key=jax.random.key(9)))
    study.records.to_csv("study.csv", index=False)
    Path("model.py").write_text(MODEL)


def run(line, status=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_model_and_its_own_simulated_table_give_the_library_s_vpc():
    run("simulate model.py study.csv --count 60 --seed 3")
    run("simulate model.py study.csv --count 60 --seed 3 --part 2/2 -o all.parquet")
    assert "lacks the replicates 0 to 29" in run("vpc study.csv all.parquet", 1)
    run("simulate model.py study.csv --count 60 --seed 3 --part 1/2 -o all.parquet")
    replicates = jaxvpc.Replicates(bolus_model(), jaxvpc.read_study("study.csv"), key=jax.random.key(3), count=60)
    expected = jaxvpc.vpc(replicates, stratify="ARM", bins=[0, 3, 12], correction="prediction").to_frame()
    for sources in ("model.py study.csv --count 60 --seed 3", "study.csv model-simulated.csv", "study.csv all.parquet"):
        run(f"vpc {sources} --stratify ARM --bins 0,3,12 --correction prediction -o vpc.csv")
        found = pd.read_csv("vpc.csv")
        np.testing.assert_allclose(found[["observed", "lower", "upper"]], expected[["observed", "lower", "upper"]])
        assert set(found["ARM"]) == {"'=1+1", LABELS[1]}
    assert set(pd.read_csv("model-simulated.csv")["SEED"]) == {3}


def test_a_control_stream_gives_tables_and_plots_with_the_seed():
    streams.write(Path())
    assert "INITIAL values" in run("npde run.mod --count 50 -o npde.csv -o npde.svg")
    assert pd.read_csv("npde.csv")[["seed", "replicates"]].drop_duplicates().to_numpy().tolist() == [[0, 50]]
    assert "seed 0; run.mod" in Path("npde.svg").read_text("utf-8")
    run("vpc run.mod --count 50 -o vpc.pdf")
    assert Path("vpc.pdf").read_bytes().startswith(b"%PDF")


def test_the_demo_writes_a_whole_report_that_needs_no_other_file():
    assert "Shrinkage: η cl 47%, η v 13%" in run("demo")
    page = Page("jaxvpc-demo.html")
    assert page.tags.count("img") == 7
    assert page.text.count("Cannot show:") == 8
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert all(text in page.text for text in ("Seed0", f"jax {jax.__version__}", "float64", "59 subjects"))
    assert "Left out" not in page.text


def test_a_report_without_a_model_says_what_is_left_out_and_keeps_labels_as_text():
    study = jaxvpc.read_study("study.csv")
    replicates = jaxvpc.Replicates.from_array(
        study, jaxvpc.Replicates(bolus_model(), study, key=KEY, count=40).to_array()
    )
    lines = jaxvpc.write_report(replicates, "report.html", stratify="ARM", title="<b>one</b>")
    assert sum("left out" in line for line in lines) == 5
    page = Page("report.html")
    assert "script" not in page.tags
    assert all(text in page.text for text in (*LABELS, "<b>one</b>", "need a model"))


def test_a_report_has_a_section_for_each_further_check():
    class Spread(jaxvpc.Check):
        def summarise(self, plan, data):
            return data.values.max() - data.values.min()

    study = jaxvpc.read_study("study.csv")
    replicates = jaxvpc.Replicates.from_array(study, np.linspace(0.9, 1.1, 39)[:, None] ** 2 * (1 + study.dv[None]) * 9)
    checks = {"<i>Range</i>": Spread(), "Quartiles": jaxvpc.VPCCheck(percentiles=(25, 75))}
    lines = jaxvpc.write_report(replicates, "report.html", checks=checks)
    assert lines[-2] == "<i>Range</i>: p = 0.05"
    assert lines[-1].startswith("Quartiles: p = ")
    assert "i" not in Page("report.html").tags


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("vpc model.py study.csv -o study.csv", 2, "is an input"),
        ("simulate model.py study.csv -o link.csv", 2, "is an input"),
        ("vpc absent.mod", 2, "does not exist"),
        ("vpc model.py", 2, "needs a second file"),
        ("vpc model.py study.csv -o absent/vpc.png", 2, "does not exist"),
        ("report model.py study.csv -o report.png", 2, "must end in .html"),
        ("vpc model.py study.csv --bins many", 2, "Give auto"),
        ("vpc model.py study.csv --uncertainty", 2, "does not go with"),
        ("report model.py study.csv -x AGE", 1, "no column 'AGE'"),
        ("vpc model.py model.py", 1, "pass --column ID="),
        ("vpc model.py study.csv --encoding none", 1, "unknown encoding"),
        ("vpc broken.py study.csv", 1, "broken.py, line 2: NameError"),
        ("vpc empty.py study.csv", 1, "must define model"),
    ],
)
def test_bad_input_gets_a_message_and_changes_no_file(line, status, message):
    os.link("study.csv", "link.csv")
    Path("broken.py").write_text("import jaxvpc\nmodel = jaxvpc.Model(lambda *_: typo, error=jaxvpc.Additive(sd=1))")
    Path("empty.py").touch()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(line, status)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_write_that_fails_leaves_the_old_file():
    def parts():
        yield "a"
        raise KeyboardInterrupt

    before = sorted(Path().iterdir()), Path("study.csv").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_text(parts(), Path("study.csv"))
    assert (sorted(Path().iterdir()), Path("study.csv").read_bytes()) == before


@pytest.mark.skipif(sys.platform != "linux", reason="the cache's place is set through XDG_CACHE_HOME")
def test_the_command_keeps_compiled_code_in_a_private_folder():
    streams.write(Path())
    environment = os.environ | {"JAXVPC_CACHE": "1", "XDG_CACHE_HOME": str(Path("cache").resolve())}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    subprocess.run([sys.executable, "-m", "jaxvpc", "simulate", "run.mod", "--count", "2"], env=environment, check=True)
    assert Path("cache/jaxvpc").stat().st_mode & 0o777 == 0o700
    assert list(Path("cache/jaxvpc").glob("jaxlib-*/*simulate*"))
