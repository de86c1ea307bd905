"""A data file whose columns are not where $INPUT says."""

import io

import pandas as pd
import pytest

import jaxvpc

from .streams import DATA, write

TABLE = pd.read_csv(io.StringIO(DATA), na_values=".")


@pytest.mark.parametrize(("name", "writer"), [("moved.csv", TABLE.to_csv), ("moved.xlsx", TABLE.to_excel)])
def test_row_numbers_in_front_are_refused_unless_dropped(tmp_path, name, writer):
    writer(tmp_path / name, index_label="X")
    with pytest.raises(jaxvpc.StudyError, match=r"has ID in column 2, and \$INPUT in column 1"):
        jaxvpc.read_nonmem(write(tmp_path), data=tmp_path / name)
    run = jaxvpc.read_nonmem(write(tmp_path, INPUT="DROP ID TIME AMT DV WT OCC"), data=tmp_path / name)
    assert run.study.dv.tolist() == TABLE["DV"].dropna().tolist()


def test_input_may_give_a_name_to_another_column_than_the_header_does(tmp_path):
    run = jaxvpc.read_nonmem(write(tmp_path, INPUT="ID TIME AMT ODV WT DV"))
    assert run.study.dv.tolist() == [1, 1, 2, 1, 2]
