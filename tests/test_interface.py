"""The command line, the documents and the examples."""

import re
import runpy
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from jaxvpc.cli import app


def test_the_demo_prints_a_table_and_saves_the_plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0, result.output
    assert "59 subjects, 155 observations" in result.output
    assert "Prediction-corrected VPC, 1,000 replicates" in result.output
    assert (tmp_path / "jaxvpc-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("arguments", [["-o", "plot.csv"], ["-o", "absent/plot.png"], ["--count", "0"]])
def test_the_demo_refuses_bad_options(arguments):
    assert CliRunner().invoke(app, ["demo", *arguments]).exit_code == 2


def test_importing_changes_no_setting_and_loads_no_plotting():
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxvpc
assert all(jax.config.values[name] == value for name, value in before.items())
assert "matplotlib" not in sys.modules and "scipy.stats" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_code_in_the_documents_runs(checkout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = 0
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        scope = {}
        for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            exec(compile(code, page.name, "exec"), scope)
            blocks += 1
    assert blocks


def test_the_examples_run(checkout, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples = sorted(checkout.glob("examples/*.py"))
    assert examples
    for example in examples:
        runpy.run_path(str(example))
        assert capsys.readouterr().out, example.name
