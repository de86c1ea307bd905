"""Every format gives every reader what the clean table does."""

import datetime
import gzip
import sys
import unicodedata
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

import jaxvpc

TABLE = pd.DataFrame(
    {
        "ID": [1, 1, 1, 2, 2],
        "TIME": [0, 0.7, 12.125, 0, 2],
        "AMT": [1500, 0, 0, 250, 0],
        "DV": [None, 4.125, 0.7, None, 3],
        "PRED": [0, 4, 1, 0, 2.5],
        "IPRED": [0, 4.25, 0.5, 0, 2.75],
        "SITE": ["Liège"] * 3 + ["Malmö"] * 2,
    }
)


def text(**options):
    return lambda path: TABLE.to_csv(path, index=False, **options)


def zipped_workbook(path):
    TABLE.to_excel(path.with_name("inner.xlsx"), index=False)
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(path.with_name("inner.xlsx"), "data/inner.xlsx")
        archive.writestr("__MACOSX/data/._inner.xlsx", "attributes")


WRITERS = {
    "a.xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2),
    "a.parquet": lambda path: TABLE.set_index("ID").to_parquet(path),
    "a.feather": TABLE.to_feather,
    "a.dta": lambda path: TABLE.astype({"TIME": "float32", "DV": "float32"}).to_stata(path, write_index=False),
    "a.xpt": lambda path: pyreadstat.write_xport(TABLE.assign(SITE="x"), str(path), file_format_version=5),
    "a.CSV.GZ": text(compression="gzip"),
    "a.csv.bz2": text(),
    "a.csv.xz": text(),
    "a.csv.tar.gz": text(),
    "a.zip": zipped_workbook,
    "unicode.txt": text(sep="\t", encoding="utf-16"),
    "windows.csv": text(sep=";", decimal=",", encoding="cp1252", lineterminator="\r\n"),
    "nonmem.dta": text(),
    "export.xls": text(sep="\t"),
    "decomposed.csv": lambda path: path.write_bytes(unicodedata.normalize("NFD", TABLE.to_csv(index=False)).encode()),
    "mac.csv": text(lineterminator="\r"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_reader_takes_every_format(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    study = jaxvpc.read_study(path, lloq=0.7)
    assert study.observations[["TIME", "DV", "CENS"]].values.tolist() == [[0.7, 4.125, 0], [12.125, 0.7, 0], [2, 3, 0]]
    assert study.records["AMT"].tolist() == [1500, 0, 0, 250, 0]
    assert name == "a.xpt" or study.observations["SITE"].tolist() == ["Liège", "Liège", "Malmö"]
    assert jaxvpc.Replicates.from_table(study, path).to_array().tolist() == [[4.125, 0.7, 3]]
    assert jaxvpc.compare_predictions(path).records["IPRED"].tolist() == [4.25, 0.5, 2.75]


@pytest.mark.parametrize("name", [name for name in WRITERS if name.startswith("a.")])
def test_a_damaged_file_is_refused_by_name(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(jaxvpc.StudyError, match=name):
        jaxvpc.read_study(path)


@pytest.mark.parametrize("encoding", ["cp1250", "cp1251", "shift_jis", "gbk", "mac_roman", "utf-8"])
def test_an_encoding_changes_no_number_and_merges_no_subjects(tmp_path, encoding):
    labels = [x for x in "ŁŹŤťЖЃѓ山田Åé€≤" if x.encode(encoding, "ignore")]
    table = pd.DataFrame({"ID": labels, "TIME": 1.5, "DV": np.arange(len(labels)) - 0.25})
    table.to_csv(tmp_path / "a.csv", index=False, encoding=encoding)
    study = jaxvpc.read_study(tmp_path / "a.csv")
    assert (len(study.subjects), study.dv.tolist()) == (len(labels), table["DV"].tolist())
    assert list(jaxvpc.read_study(tmp_path / "a.csv", encoding=encoding).subjects) == labels


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbooks_cells_keep_their_types(tmp_path):
    rows = [
        ["Study 12"],
        [],
        ["ID", "TIME", "DV"],
        ["007", datetime.time(8, 30), 1.125],
        ["# haemolysed"],
        ["007", datetime.timedelta(hours=30), "<0,5"],
    ]
    study = jaxvpc.read_study(workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=rows))
    assert study.observations[["ID", "TIME", "DV"]].values.tolist() == [["007", 0, 1.125], ["007", 21.5, 0.5]]
    assert study.records.index.tolist() == [4, 6]


@pytest.mark.parametrize(
    ("cell", "message"), [("#DIV/0!", "not a finite number"), ("1,500", "decimal="), ("=2*50", "saved value")]
)
def test_a_doubtful_cell_of_a_workbook_is_refused(tmp_path, cell, message):
    path = workbook(tmp_path / "a.xlsx", pk=[["ID", "TIME", "AMT", "DV"], [1, 0, cell], [1, 1.5, None, 2.5]])
    with pytest.raises(jaxvpc.StudyError, match=f"sheet pk, row 2.*{message}"):
        jaxvpc.read_study(path)


def test_several_tables_in_one_file_are_not_chosen_between(tmp_path):
    path = workbook(tmp_path / "a.xlsx", old=[["ID", "TIME", "DV"], [1, 1, 2]], new=[["ID", "TIME", "DV"], [1, 1, 3]])
    with pytest.raises(jaxvpc.StudyError, match=r"sheets old, new\. Choose one with sheet="):
        jaxvpc.read_study(path)
    assert jaxvpc.read_study(path, sheet="new").dv.tolist() == [3]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("old.csv", "new.csv"):
            archive.writestr(name, TABLE.to_csv())
    with pytest.raises(jaxvpc.StudyError, match=r"holds 2 files \(old.csv, new.csv\)"):
        jaxvpc.read_study(tmp_path / "a.zip")


def test_a_file_under_the_wrong_name_is_not_read_as_text(tmp_path):
    (tmp_path / "a.csv").write_bytes(gzip.compress(TABLE.to_csv().encode(), mtime=0))
    with pytest.raises(jaxvpc.StudyError, match="is not text"):
        jaxvpc.read_study(tmp_path / "a.csv")


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    TABLE.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(jaxvpc.StudyError, match=r"jaxvpc\[parquet\]"):
        jaxvpc.read_study(tmp_path / "a.parquet")


def test_fortran_drops_the_e_from_a_long_exponent(tmp_path):
    (tmp_path / "tab").write_text("ID TIME DV\n1.01-101 1.0E+00 -2.5000-100\n1.01-102 1.0E+00 1.0000+101\n")
    study = jaxvpc.read_study(tmp_path / "tab")
    assert (list(study.subjects), study.dv.tolist()) == (["1.01-101", "1.01-102"], [-2.5e-100, 1e101])
