"""Imported runs against NONMEM's own results."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import jaxvpc

from ...helpers import KEY
from ...pk.test_reference import with_samples
from .streams import PHENO, load


@pytest.fixture
def pheno(reference, tmp_path):
    shutil.copy(reference / "pheno" / "data.csv", tmp_path)
    for suffix in ("ext", "phi", "cov", "tab"):
        shutil.copy(reference / "pheno" / f"pheno_real.{suffix}", tmp_path / f"run.{suffix}")
    (tmp_path / "run.mod").write_text(PHENO)
    return tmp_path / "run.mod"


def test_phenobarbital_has_nonmem_s_predictions_residuals_and_covariance(pheno, reference):
    run = jaxvpc.read_nonmem(pheno)
    assert run.estimated
    assert set(run.agreement) == {"PRED", "IPRED"}
    theirs = jaxvpc.read_nonmem_table(pheno.with_suffix(".tab")).query("AMT == 0")
    ours = jaxvpc.compare_predictions(run.model, run.study, eta=run.eta).to_frame()
    np.testing.assert_allclose(ours[["PRED", "IPRED"]], theirs[["PRED", "IPRED"]], rtol=1e-4)
    np.testing.assert_allclose(ours["CWRES"], theirs["CWRES"], atol=2e-4)
    assert run.free == ("cl", "v", "apgar", "variance[ETA1]", "variance[ETA2]", "SIGMA(1,1)")
    errors = pd.read_csv(pheno.with_suffix(".ext"), sep=r"\s+", skiprows=1, index_col=0).loc[-1_000_000_001]
    names = ["THETA1", "THETA2", "THETA3", "OMEGA(1,1)", "OMEGA(2,2)", "SIGMA(1,1)"]
    np.testing.assert_allclose(np.diag(run.covariance) ** 0.5, errors[names], rtol=1e-5)
    assert "covariance" in repr(jaxvpc.Replicates(run.model, run.study, key=KEY, uncertainty=run.uncertainty))
    objective = -2 * jaxvpc.marginal_log_likelihood(run.model, run.study).sum() - 155 * np.log(2 * np.pi)
    assert objective == pytest.approx(json.loads((reference / "pheno" / "estimates.json").read_text())["ofv"], abs=1e-3)


def test_a_stream_that_is_not_the_run_s_is_stopped(pheno):
    pheno.write_text(PHENO.replace("APGR.LT.5", "APGR.LE.5"))
    with pytest.raises(jaxvpc.ModelError, match=r"does not reproduce the run: PRED is .* line \d+ \(ID \d+\)"):
        jaxvpc.read_nonmem(pheno)
    assert "NOT compared" in repr(jaxvpc.read_nonmem(pheno, verify=False))


def imported(folder, table, **parts):
    table = with_samples(table).fillna(0).assign(DV=1, MDV=lambda x: (x["EVID"] != 0) * 1)
    run = load(folder, table.to_csv(index=False), INPUT=" ".join(table.columns), **parts)
    return jaxvpc.predict(run.model, run.study)


@pytest.mark.parametrize("name", ["nonmem", "mrgsolve_modelled_rate"])
def test_dosing_scenarios(reference, tmp_path, name):
    table = pd.read_csv(reference / "dosing" / f"{name}.csv")
    code = "CL=1.1\nV=20\nKA=1.5\nS2=V/1000\nF2=BIOAV\nALAG2=LAGT\nIF (MODE==1) R2=RAT2\nIF (MODE==2) D2=DUR2"
    found = imported(tmp_path, table, SUBROUTINES="ADVAN2 TRANS2", PK=code)
    np.testing.assert_allclose(found, table["CP"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("name", "clearance"), [("weight", "1.1*(WT/70)**0.75"), ("crcl_step", "1.1*CRCL/100")])
def test_changing_covariates(reference, tmp_path, name, clearance):
    table = pd.read_csv(reference / "time_varying" / f"{name}.csv").drop(columns="CL")
    found = imported(tmp_path, table, SUBROUTINES="ADVAN2 TRANS2", PK=f"CL={clearance}\nV=20\nKA=1.5\nS2=V/1000")
    np.testing.assert_allclose(found, table["CP"], rtol=1e-4, atol=1e-6)


def test_explicit_time_and_an_initial_amount(reference, tmp_path):
    table = pd.read_csv(reference / "time_varying" / "claret.csv").rename(columns={"Y": "SIZE"})
    parts = {"MODEL": "COMP=(TUMOUR)", "PK": "A_0(1)=70", "DES": "DADT(1)=(0.6-0.4*EXP(-0.8*T)*LOG(DOSE))*A(1)"}
    found = imported(tmp_path, table, SUBROUTINES="ADVAN13 TOL=8", **parts)
    np.testing.assert_allclose(found, table["SIZE"], rtol=1e-4)
