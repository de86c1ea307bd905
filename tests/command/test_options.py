"""The options that choose how inputs are read and solved, and what the outputs say of the model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxvpc.command.arguments import as_options

from ..importers.nonmem import streams
from .test_commands import Page, folder, run  # noqa: F401

LABEL = "initial values, not estimates"
ODE = """import jaxvpc
import jax.numpy as jnp
def individual(theta, eta, cov):
    return jaxvpc.ODE(lambda t, a: [-a[0] * (1 + jnp.cos(9 * t))], initial=[0.0], output=lambda a: a[0])
model = jaxvpc.Model(individual, error=jaxvpc.Additive(sd=1))
"""


def test_initial_values_are_named_in_every_output():
    streams.write(Path(), SUBROUTINES=None, PK=None, ERROR=None, PRED="Y=THETA(1)+EPS(1)", OMEGA=None)
    run("vpc run.mod --count 40 -o vpc.csv -o vpc.svg")
    run("simulate run.mod --count 40 -o all.csv")
    assert pd.read_csv("vpc.csv")["target"].str.contains(LABEL).all()
    assert LABEL in Path("vpc.svg").read_text("utf-8")
    assert set(pd.read_csv("all.csv")["MODEL_LABEL"]) == {LABEL}
    run("report run.mod --count 40")
    assert f"The model: {LABEL}" in Page("run-report.html").text


def test_a_limit_goes_with_a_control_stream():
    Path("run.txt").write_text(streams.write(Path()).read_text())
    assert "1 observations are censored at 0.5" in run("vpc run.txt --count 40 --lloq 0.5 -o vpc.csv")
    assert "below" in set(pd.read_csv("vpc.csv")["side"])


@pytest.mark.parametrize("sources", ["ode.py data.csv", "run.mod"])
def test_a_solver_s_options(sources):
    Path("ode.py").write_text(ODE)
    streams.write(Path(), SUBROUTINES="ADVAN6", MODEL="COMP=(CENTRAL)", DES="DADT(1)=-A(1)*(1+COS(9*T))")
    assert "--max-steps" in run(f"simulate {sources} --count 1 --solver explicit --max-steps 2", 1)


def test_each_file_has_its_own_columns_and_format():
    observed = pd.DataFrame({"ID": 1, "TIME": [1, 2, 3], "conc": [5.0, 6, 7]})
    simulated = pd.DataFrame(
        {"sim.id": np.repeat(range(1, 42), 3), "id": 1, "time": [1, 2, 3] * 41, "value": np.repeat(range(41), 3)}
    )
    with pd.ExcelWriter("both.xlsx") as book:
        observed.to_excel(book, sheet_name="data", index=False)
        simulated.to_excel(book, sheet_name="sims", index=False)
    observed.to_stata("observed.dta", write_index=False)
    simulated.to_parquet("simulated.parquet")
    simulated.rename(columns={"value": "sim"}).to_csv("nlmixr2.csv.gz", index=False)
    for arguments in (
        "both.xlsx both.xlsx --sheet data --simulated-sheet sims --column DV=conc --simulated-column DV=value",
        "observed.dta simulated.parquet --observed-column DV=conc --simulated-column DV=value",
        "observed.dta nlmixr2.csv.gz --observed-column DV=conc",
    ):
        run(f"vpc {arguments} --bins 1 --percentile 50 -o vpc.csv")
        assert pd.read_csv("vpc.csv")[["observed", "median"]].to_numpy().tolist() == [[6, 20]]
    assert "--simulated-column DV=" in run("vpc observed.dta simulated.parquet --observed-column DV=conc", 1)
    assert "--observed-column" in run("vpc observed.dta nlmixr2.csv.gz --column DV=conc", 1)
    assert "--simulated-sheet" in run("vpc both.xlsx both.xlsx --sheet data --column DV=conc", 1)
    assert "needs a second file" in run("vpc both.xlsx", 2)


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ('pass columns={"DUR": None}.', "pass --column DUR=."),
        ('columns={"ID": "...", "TIME": "..."}', '--column ID="..." --column TIME="..."'),
        ('routes={1: "depot", 2: 2}, or ties="dose-first"', '--route 1="depot" --route 2=2, or --ties "dose-first"'),
        ("raise Solver(max_steps=)", "raise --max-steps"),
    ],
)
def test_advice_names_the_command_s_options(message, advice):
    assert as_options(message) == advice
