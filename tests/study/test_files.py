"""A file as people save it gives the clean file's study, or a message that names the cause."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxvpc

CLEAN = """\
ID,TIME,AMT,DV,WT,ARM
1,0,1500,.,70.5,Zürich
1,1.25,.,4.125,70.5,Zürich
1,12,.,2.5,70.5,Zürich
2,0,250,.,61,NA
2,2,.,0.875,61,NA
"""
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "study.csv"

    def read(text, **options):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return jaxvpc.read_study(path, **options)

    return read


def lines(*parts):
    return "\n".join(parts)


def decimal_commas(text):
    return re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";"))


SAVED = {
    "hash header": "#" + CLEAN,
    "lower case": lines(HEADER.lower(), *ROWS),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "stray spaces": CLEAN.replace(",", " , "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Study 12, ID and TIME checked\n\n" + CLEAN,
    "empty rows": lines(HEADER, "", *ROWS[:2], ",,,,,", *ROWS[2:], "", ""),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "quoted": lines(*(",".join(f'"{cell}"' for cell in row.split(",")) for row in [HEADER, *ROWS])),
    "empty cells": CLEAN.replace(",.,", ",,"),
    "NA cells": CLEAN.replace(",.,", ",NA,"),
    "hash comments": lines("# ID,TIME", HEADER, "#1,0,5,.,1,x", *ROWS, '# a "remark'),
    "C comments": lines(HEADER, *ROWS[:2], "C1,3,.,99,70.5,x", "C haemolysed, see log", "C,1,4,.,9,70,x", *ROWS[2:]),
    "table headings": lines("TABLE NO.  1", HEADER, *ROWS[:3], "TABLE NO.  1", HEADER, *ROWS[3:]),
    "decimal commas": decimal_commas(CLEAN),
    "thousands": CLEAN.replace("1500", '"1,500"'),
    "thousands with decimal commas": decimal_commas(CLEAN).replace("1500", "1.500"),
    "a column twice": lines(*(f"{row},{row.split(',')[3]}" for row in [HEADER, *ROWS])),
    "exponents": CLEAN.replace("\n1,", "\n1.0000E+00,").replace("1500", "1.5D+03"),
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_give_the_clean_study(read, form):
    records = read(SAVED[form]).records.reset_index(drop=True)
    pd.testing.assert_frame_equal(records, read(CLEAN).records.reset_index(drop=True))


def test_the_clean_file(read):
    study = read(CLEAN)
    assert study.dv.tolist() == [4.125, 2.5, 0.875]
    assert study.observations["ARM"].tolist() == ["Zürich", "Zürich", "NA"]
    assert study.records["AMT"].dropna().tolist() == [1500, 250]
    assert study.notes == ()


def test_a_comment_column_skips_its_rows_and_says_so(read):
    study = read(lines("C," + HEADER, ".," + ROWS[0], "C," + ROWS[1], *("," + row for row in ROWS[2:])))
    assert study.dv.tolist() == [2.5, 0.875]
    assert "column C skipped: line 3" in repr(study)


def test_labels_that_start_with_c_are_not_comments(read):
    assert list(read(CLEAN.replace("\n1,", "\nC1,").replace("\n2,", "\nP2,")).subjects) == ["C1", "P2"]
    assert list(read(CLEAN.replace("\n1,", "\nC1,").replace("\n2,", "\nC2,")).subjects) == ["C1", "C2"]
    doubtful = CLEAN.replace("\n2,", "\nC1,")
    with pytest.raises(jaxvpc.StudyError, match="line 5: 'C1' could be a label"):
        read(doubtful)
    assert list(read(doubtful, comments="#").subjects) == ["1", "C1"]
    assert list(read(doubtful, comments="#C").subjects) == [1]


@pytest.mark.parametrize("labels", [("007", "7"), ("1.1", "1.10"), ("90071992547409931", "90071992547409932")])
def test_labels_that_numbers_would_confuse_stay_text(read, labels):
    assert tuple(read(CLEAN.replace("\n1,", f"\n{labels[0]},").replace("\n2,", f"\n{labels[1]},")).subjects) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "no records"),
        (CLEAN + "Total,15.25,.,7.5,333,", "line 7 .*summary row"),
        ("Subject,Hour\n1,2", "header with the columns ID and TIME"),
        (CLEAN.replace("WT", "dv"), "more than one column named DV"),
        (CLEAN.replace("1,12,.,", "1,12,"), "line 4: it has 5 cells, and the header has 6"),
        (CLEAN.replace("4.125", "4,125"), "line 3: it has 7 cells"),
        (CLEAN.replace("2.5", '"2.5'), "unclosed quote"),
        (CLEAN.replace("2.5", "2.5 mg"), r"line 4 \(ID 1\): DV is '2.5 mg'"),
        (CLEAN.replace("1.25", "01:15"), r"line 2 \(ID 1\): TIME is '0', among clock times"),
        ('ID,TIME,AMT,DV\n1,0,"1,500",.\n1,1,.,3', "AMT is '1,500'.*decimal="),
        ("ID;TIME;AMT;DV\n1;0;1.500;.\n1;0,5;.;3.25", "AMT is '1.500'.*decimal="),
        (CLEAN.encode("utf-16-le"), "encoding="),
        (
            lines("title", "", HEADER, '1,0,5,.,1,"a', 'b"', "#", "", "1,-1,.,2,1,x"),
            r"study.csv, line 8 \(ID 1\)",
        ),
    ],
)
def test_a_doubtful_file_is_refused_by_cause(read, text, message):
    with pytest.raises(jaxvpc.StudyError, match=message):
        read(text)


def test_options_settle_the_doubt(read):
    text = 'ID,TIME,AMT,DV\n1,0,"1,500",.\n1,1,.,3'
    assert read(text, decimal=",").records["AMT"].iloc[0] == 1.5
    assert read(text, decimal=".").records["AMT"].iloc[0] == 1500
    assert read(CLEAN.encode("cp1252"), encoding="cp1252").observations["ARM"][0] == "Zürich"


def test_other_column_names(read):
    study = read("Subject,Hour,DV,logDV\na,1,10,2.3", columns={"ID": "subject", "TIME": "Hour", "DV": "logDV"})
    assert study.observations[["ID", "TIME", "DV", "DV_ORIGINAL"]].values.tolist() == [["a", 1, 2.3, 10]]


@given(
    st.lists(
        st.tuples(st.integers(0, len(CLEAN) - 1), st.sampled_from([*',;"\n#C<.- \t\0', "", "e999"])),
        max_size=4,
    )
)
def test_any_damage_gives_a_study_or_a_refusal(read, edits):
    characters = list(CLEAN)
    for position, replacement in edits:
        characters[position] = replacement
    try:
        study = read("".join(characters))
    except jaxvpc.StudyError:
        return
    assert np.isfinite(study.dv).all() or "DV" not in study.design.columns
    assert np.isfinite(study.records["TIME"]).all()


@pytest.mark.parametrize(
    ("columns", "rows", "options"),
    [
        ("TIME", ["08:30", "10:00", "23:45:00"], {}),
        ("TIME", ["8:30 AM", "10:00 AM", "11:45 PM"], {}),
        ("TIME", ["2024-02-28 22:30", "2024-02-29T00:00", "2024-02-29 13:45"], {}),
        ("TIME", ["2024-03-30T23:30+01:00", "2024-03-31T01:00+01:00", "2024-03-31T15:45+02:00"], {}),
        ("DATE,TIME", ["31.12.2023,22:30", "01.01.2024,0:00", "01.01.2024,13:45"], {}),
        ("DATE,TIME", ["31-Dec-2023,22:30", "1-Jan-2024,0:00", "1-Jan-2024,13:45"], {}),
        ("DATE,TIME", ["45322,22:30", "45323,0:00", "45323,13:45"], {}),
        ("DAY,TIME", ["1,22:30", "2,0:00", "2,13:45"], {}),
        ("DATE,TIME", ["01/02/2024,22:30", "01/03/2024,0:00", "01/03/2024,13:45"], {"dates": "mdy"}),
    ],
)
def test_clock_times_and_dates_become_hours(tmp_path, columns, rows, options):
    path = tmp_path / "study.csv"
    path.write_text("ID,{},AMT,DV\n1,{},100,.\n1,{},0,3\n1,{},0,1\n".format(columns, *rows))
    assert jaxvpc.read_study(path, **options).observations["TIME"].tolist() == [1.5, 15.25]
    if options:
        with pytest.raises(jaxvpc.StudyError, match="day and the month could be either way round"):
            jaxvpc.read_study(path)


def test_a_clock_that_goes_back_needs_a_date(tmp_path):
    (tmp_path / "study.csv").write_text("ID,TIME,AMT,DV\n1,22:00,100,.\n1,02:00,0,3\n")
    with pytest.raises(jaxvpc.StudyError, match=r"line 3 .* Add a DATE column"):
        jaxvpc.read_study(tmp_path / "study.csv")


@pytest.mark.parametrize("label", ["Total", "Grand Total", "1 Total", "mean:", "Sum of DV"])
def test_a_summary_row_is_no_subject_wherever_it_lies(tmp_path, label):
    (tmp_path / "t.csv").write_text(f"ID,TIME,DV,PRED,IPRED\n1,1,8,7,8\n{label},1,8,7,8\n2,1,3,4,3\n")
    for reader in (jaxvpc.read_study, jaxvpc.compare_predictions):
        with pytest.raises(jaxvpc.StudyError, match=r"line 3 .*summary row"):
            reader(tmp_path / "t.csv")


@pytest.mark.parametrize("label", ["1.0100E+05", "1.01235E+11", "1.0100e+05"])
def test_an_id_without_its_last_digits_is_refused(tmp_path, label):
    (tmp_path / "t").write_text(f"ID TIME DV PRED IPRED\n{label} 1 8 7 8\n{label} 2 3 4 3\n")
    for reader in (jaxvpc.read_study, jaxvpc.compare_predictions):
        with pytest.raises(jaxvpc.StudyError, match=r"line 2 .*without its last digits"):
            reader(tmp_path / "t")
    assert len(jaxvpc.read_study(tmp_path / "t", columns={"ID": "ID"}).subjects) == 1


def test_an_id_with_all_its_digits_may_have_an_exponent(read):
    study = read("ID,TIME,DV\n9.9999E+04,1,1\n1e+05,1,1\n1.00001E+05,1,1\n1.2e+07,1,1\n")
    assert list(study.subjects) == [99_999, 100_000, 100_001, 12_000_000]


def test_where_takes_a_name_in_back_quotes(read):
    study = read("ID,TIME,DV,Dose (mg),Note\n1,1,1,5,`a`\n2,1,3,10,`a`\n3,1,9,10,b\n")
    assert jaxvpc.summarise(study, jaxvpc.Mean(where="`dose (mg)` > 5 and NOTE == '`a`'")) == 3


def test_an_empty_mdv_column_does_not_vouch_for_dose_rows():
    table = pd.DataFrame({"ID": 1, "TIME": [0, 1], "DV": [0, 2], "PRED": [0, 2], "IPRED": [0, 2], "MDV": np.nan})
    with pytest.raises(jaxvpc.StudyError, match="could mark a dose row"):
        jaxvpc.compare_predictions(table)
