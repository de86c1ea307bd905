"""Where a run's results lie, and which of them are the final ones."""

import numpy as np
import pytest

import jaxvpc

from ...helpers import KEY
from .streams import DATA, text, write


def ext(clearance, number=1, method="First Order"):
    header = f"TABLE NO. {number}: {method}: Problem=1\n ITERATION THETA1 THETA2 SIGMA(1,1) OMEGA(1,1) OBJ\n"
    return f"{header} -1000000000 {clearance} 30 0.04 0.09 {number}\n"


def cov(number=1):
    return f"TABLE NO. {number}: First Order: Problem=1\n NAME THETA1 THETA2\n THETA1 0.6 0\n THETA2 0 1\n"


def read(folder, files, *, results=None, **changes):
    path = write(folder, **changes)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return jaxvpc.read_nonmem(path, results=results and folder / results)


def by_psn(folder, clearance, stream="run.mod"):
    return {
        f"{folder}/model_NMrun_translation.txt": f"{stream:40}NM_run1\n",
        f"{folder}/NM_run1/psn.ext": ext(clearance),
        f"{folder}/NM_run1/psn.lst": f"listing {clearance}",
    }


@pytest.mark.parametrize(
    ("files", "changes"),
    [
        ({"run/run.ext": ext(7), "run/run.mod": text(DATA="../data.csv IGNORE=@")}, {}),
        (by_psn("modelfit_dir1", 7) | by_psn("modelfit_dir2", 8, "rerun.mod"), {}),
        (by_psn("run/any name", 7), {}),
        (by_psn("a", 6) | by_psn("b", 7) | by_psn("c", 8) | {"run.lst": "listing 7", "run.ext": ext(6)}, {}),
        (by_psn("a", 6) | {"run.ext": ext(7)}, {}),
        ({"run.dir1/NM_run1/psn.ext": ext(7), "modelfit_dir1/NM_run1/psn.ext": ext(8)}, {}),
        ({"fit/NM_run1/psn.ext": ext(7), "fit/NM_run1/psn.mod": text(DATA="../../data.csv IGNORE=@")}, {}),
        (by_psn("a", 6) | by_psn("b", 7), {"results": "b"}),
        ({"run.ext": ext(2), "last.ext": ext(7)}, {"ESTIMATION": "METHOD=ITS\n$EST FILE=last.ext\n$EST METHOD=1"}),
        ({"run.ext": ext(7), "start.chn": ext(2)}, {"ESTIMATION": "METHOD=CHAIN FILE=start.chn\n$EST METHOD=1"}),
        ({"run.ext": ext(7)}, {"ESTIMATION": "METHOD=1 FILE=psn.ext", "SIMULATION": "(1) OMITTED"}),
        ({"run.ext": ext(7) + ext(8, 2, "Importance Sampling of Variance-Covariance (SIR)")}, {}),
    ],
)
def test_the_final_estimates_are_found(tmp_path, files, changes):
    run = read(tmp_path, files, **changes)
    assert run.model.theta["CL"] == 7
    assert run.model.label is None


@pytest.mark.parametrize(
    ("files", "changes", "message"),
    [
        (by_psn("a", 6) | by_psn("b", 7), {}, "Choose the folder with results="),
        ({"run.ext": ext(6), "run/run.ext": ext(7)}, {}, "different results"),
        ({"run/run.ext": ext(7), "run/run.mod": text(ERROR="Y=F+EPS(1)")}, {}, "code has changed"),
        ({"run.ext": ext(2)}, {"ESTIMATION": "METHOD=ITS\n$EST FILE=last.ext"}, "last.ext, which is not in"),
        ({"run.ext": ext(7)}, {"THETA": "4 35 FIX"}, "fixes it at 35"),
        ({"run.ext": ext(7)}, {"results": "elsewhere"}, "has no run.ext"),
    ],
)
def test_results_in_doubt_are_refused(tmp_path, files, changes, message):
    with pytest.raises(jaxvpc.ModelError, match=message):
        read(tmp_path, files, **changes)


def test_bbr_s_ctl_names_its_data_and_tables_from_the_run_s_folder(tmp_path):
    (tmp_path / "model" / "1").mkdir(parents=True)
    (tmp_path / "data.csv").write_text(DATA)
    path = tmp_path / "model" / "1.ctl"
    path.write_text(text(DATA="../../data.csv IGNORE=@", TABLE="ID FILE=1.tab"))
    (path.with_suffix("") / "1.ext").write_text(ext(7))
    assert jaxvpc.read_nonmem(path).estimated
    (path.with_suffix("") / "1.tab").write_text("PRED\n" + "1\n" * 8)
    with pytest.raises(jaxvpc.ModelError, match="does not reproduce"):
        jaxvpc.read_nonmem(path)


def test_the_covariance_is_that_of_the_final_estimates(tmp_path):
    assert read(tmp_path, {"run.ext": ext(2) + ext(7, 2), "run.cov": cov(1)}).covariance is None
    assert read(tmp_path, {"run.ext": ext(7) + ext(7, 2), "run.cov": cov(1)}).covariance is not None
    (tmp_path / "run.cov").unlink()
    files = by_psn("fit", 7) | {"run.ext": ext(7), "fit/NM_run1/psn.cov": cov()}
    run = read(tmp_path, files, THETA="(5,6,8) 30 FIX", ERROR="Y=THETA(1)+100*(THETA(2)-30)+0*EPS(1)")
    y = jaxvpc.Replicates(run.model, run.study, key=KEY, count=200, uncertainty=run.uncertainty).to_array()
    assert 5 < y.min() < 6
    assert 7.5 < y.max() < 8


@pytest.mark.parametrize("names", [{"OMEGA": "ECL=0.09"}, {"ABBREVIATED": "REPLACE ETA(ECL)=ETA(1)"}])
def test_mu_may_carry_its_effect_s_label(tmp_path, names):
    phi = "TABLE NO. 1: SAEM\n SUBJECT_NO ID PHI(1)\n 1 1 2.1\n 2 2 1.9\n"
    code = "MU_ECL=THETA(1)\nCL=EXP(MU_ECL+ETA(ECL))\nV=THETA(2)"
    run = read(tmp_path, {"run.ext": ext(2), "run.phi": phi}, PK=code, **names)
    np.testing.assert_allclose(run.eta.iloc[:, 1], [0.1, -0.1])
