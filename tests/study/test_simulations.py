"""Tables of simulations from other tools."""

import numpy as np
import pandas as pd
import pytest

import jaxvpc
from jaxvpc import Replicates

from ..helpers import frame

RECORDS = frame("ID,TIME,AMT,DV 1,0,10,. 1,0.333333333,0,1 1,2,0,2 2,0,10,. 2,1,0,3 2,1,0,4")
STUDY = jaxvpc.read_study(RECORDS)
Y = np.arange(12.0).reshape(3, 4) + 0.5
TABLE = pd.concat(
    [RECORDS.assign(REP=i + 1, TIME=RECORDS["TIME"].round(5), DV=np.insert(y, [0, 2], 0)) for i, y in enumerate(Y)],
    ignore_index=True,
)
EXTRA = pd.DataFrame({"ID": [1], "TIME": 1.5, "AMT": 0, "DV": 99, "REP": 2, "MDV": 1})


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.sort_values(["TIME", "ID"], ascending=False, kind="stable"),
        pd.concat([TABLE.assign(MDV=0), EXTRA]),
        TABLE.drop(columns="REP"),
        TABLE.drop(columns=["REP", "AMT"]),
        TABLE.drop(columns="REP").sort_values("ID", kind="stable"),
        TABLE.query("AMT == 0").drop(columns="AMT").astype({"ID": str}).rename(columns={"REP": "sim"}),
    ],
)
def test_tables_are_joined_by_key(table):
    np.testing.assert_array_equal(Replicates.from_table(STUDY, table).to_array(), Y)


@pytest.mark.parametrize("form", ["nonmem", "csv", "semicolons", "gzip"])
def test_files(tmp_path, form):
    path = tmp_path / ("sim.csv.gz" if form == "gzip" else "sim.tab")
    if form == "nonmem":  # Headers repeat within a replicate too.
        rows = TABLE.drop(columns="REP")
        path.write_text("".join(f"TABLE NO.  1\n{rows[i : i + 4].to_string(index=False)}\n" for i in range(0, 18, 4)))
    else:
        TABLE.assign(PRED=7).to_csv(path, index=False, **({"sep": ";", "decimal": ","} if form == "semicolons" else {}))
    replicates = Replicates.from_table(STUDY, path)
    np.testing.assert_array_equal(replicates.to_array(), Y)
    assert form == "nonmem" or replicates.pred.tolist() == [7] * 4


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.replace({"TIME": {2: 2.5}}), r"row 2 \(ID 1\): the study has no record with \(ID 1, TIME 2.5\)"),
        (TABLE.replace({"ID": {2: 3}}), "no record with .ID 3"),
        (TABLE.drop(index=8), r"\(ID 1, TIME 2\) is there 2 times"),
        (TABLE.query("ID == 1"), r"\(ID 2, TIME 1\) is there 0 times"),
        (TABLE.assign(REP=TABLE["REP"].mask(TABLE.index == 8, 1)), "repeated within its replicate"),
        (TABLE.drop(columns="REP").sort_values(["ID", "TIME"]), "do not follow one another"),
        (TABLE.assign(DV=TABLE["DV"].mask(TABLE.index == 8)), "row 8 .*DV is missing"),
        (TABLE.assign(SIM=1), "Name the one"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_by_name(table, message):
    with pytest.raises(jaxvpc.StudyError, match=message):
        Replicates.from_table(STUDY, table)


def test_samples_on_both_sides_of_a_dose_need_their_order():
    records = frame("ID,TIME,AMT,DV 1,0,0,1 1,0,5,. 1,0,0,2 1,1,0,3")
    study, table = jaxvpc.read_study(records), records.assign(REP=1).fillna(0)
    assert Replicates.from_table(study, table.drop(columns="AMT")).to_array().tolist() == [[1, 2, 3]]
    with pytest.raises(jaxvpc.StudyError, match="could be more than one record"):
        Replicates.from_table(study, table[::-1])


def test_a_short_line_in_a_numeric_file_is_refused(tmp_path):
    (tmp_path / "sim.csv").write_text("ID,TIME,DV,WT\n1,2,3,70\n1,2,70\n")
    with pytest.raises(jaxvpc.StudyError, match="line 3: it has 3 cells"):
        Replicates.from_table(STUDY, tmp_path / "sim.csv")


def test_observations_alone_may_be_out_of_order_until_a_profile_is_needed():
    study = jaxvpc.read_study(frame("ID,TIME,DV 1,2,5 1,1,6"))
    replicates = Replicates.from_array(study, [[1, 2]])
    assert jaxvpc.check(replicates, jaxvpc.Mean(where="TIME == 2")).median == 1
    with pytest.raises(jaxvpc.StudyError, match="TIME goes back"):
        jaxvpc.check(replicates, jaxvpc.Mean(of="auc"))


def test_nlmixr2s_table_needs_no_option():
    table = TABLE.query("AMT == 0").drop(columns="AMT").rename(columns={"REP": "sim.id", "DV": "sim"})
    np.testing.assert_array_equal(Replicates.from_table(STUDY, table).to_array(), Y)
    with pytest.raises(jaxvpc.StudyError, match="DV may be a copy of the observed values"):
        Replicates.from_table(STUDY, table.assign(DV=1))
    for other, name in ((table.assign(DV=1), "sim"), (table.assign(DV=table["sim"], sim=0), "DV")):
        np.testing.assert_array_equal(Replicates.from_table(STUDY, other, columns={"DV": name}).to_array(), Y)


def test_a_table_in_monolixs_layout_is_joined_by_occasion_and_endpoint():
    records = frame("ID,TIME,AMOUNT,Y,YTYPE,OCCASION 1,0,5,.,.,1 1,1,.,1,1,1 1,0,5,.,.,2 1,1,.,2,1,2 1,1,.,3,2,1")
    # The last row belongs to the first occasion, and so comes second.
    table = records[::-1].assign(DV=10 * records["Y"])
    assert Replicates.from_table(jaxvpc.read_study(records), table).to_array().tolist() == [[10, 30, 20]]


def test_a_copy_of_the_observed_values_is_no_simulation():
    table = TABLE.assign(Y=TABLE["DV"], DV=np.tile(RECORDS["DV"], 3))
    with pytest.raises(jaxvpc.StudyError, match="DV is a copy of the observed values"):
        Replicates.from_table(STUDY, table)
    np.testing.assert_array_equal(Replicates.from_table(STUDY, table, columns={"DV": "Y"}).to_array(), Y)
