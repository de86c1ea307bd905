"""Other tools' layouts give the study that the same events give in NONMEM's, or a question."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvpc
from jaxvpc.study.reading.read import study_from
from jaxvpc.study.table import build_table

from ..helpers import KEY, bolus_model, fixed, frame, study_of

IV = fixed(lambda theta, cov: jaxvpc.OneCompartment(cl=1.0, v=10.0))
ORAL = fixed(lambda theta, cov: jaxvpc.OneCompartment(cl=1.0, v=10.0, ka=1.0))
HALVED = fixed(
    lambda theta, cov: jaxvpc.OneCompartment(cl=1.0, v=10.0, dosing={1: jaxvpc.Dosing(bioavailability=theta["f"])}),
    f=0.5,
)


def infused(amount, duration, time):
    """The concentration under CL 1 and V 10."""
    running = np.clip(time, 0, duration)
    return amount / duration * -np.expm1(-0.1 * running) * np.exp(-0.1 * (time - running))


def events(study):
    """What a study means, however it was written."""
    records = study.design.records
    doses = ("time", "amount", "compartment", "rate", "duration", "interval", "additional", "steady", "period")
    return (
        [getattr(records, name)[records.dose].tolist() for name in doses],
        [x[records.observed].tolist() for x in (records.time, records.period, study.records["TAD"].fillna(-1))],
        (np.nan_to_num(study.dv).tolist(), study.censored.tolist(), study.design.endpoint),
    )


@pytest.mark.parametrize(
    ("theirs", "options", "ours"),
    [
        ("TIME,AMOUNT,Y 0,100,. 1,.,9", {}, "TIME,AMT,DV 0,100,. 1,.,9"),
        (
            "TIME,Amount,Infusion_Rate,steady_state,INTERDOSE_INTERVAL,ADDITIONAL_DOSES,OBSERVATION,EVENT_ID,CENSORING "
            "0,100,50,1,12,2,.,1,. 1,.,.,.,.,.,9,0,1",
            {},
            "TIME,AMT,RATE,SS,II,ADDL,DV,CENS 0,100,50,1,12,2,.,. 1,.,.,.,.,.,9,1",
        ),
        ("TIME,AMT,DV,IGNORED_LINE 0,100,.,0 0,100,.,1 1,.,9,. 2,.,7,Y", {}, "TIME,AMT,DV 0,100,. 1,.,9"),
        ("TIME,AMT,DV,YTYPE 0,100,.,1 1,.,9,1 1,.,3,2", {}, "TIME,AMT,DV,DVID 0,100,.,. 1,.,9,1 1,.,3,2"),
        ("TIME,DV,YTYPE,CMT 1,9,1,2 1,3,2,3", {}, "TIME,DV,CMT 1,9,2 1,3,3"),
        ("TIME,AMT,AMOUNT,DV 0,100,5,. 1,.,5,9", {}, "TIME,AMT,DV 0,100,. 1,.,9"),
        ("TIME,AMOUNT,DV 1,5,9", {"columns": {"AMOUNT": None}}, "TIME,DV 1,9"),
        (
            "TIME,AMT,II,SS,EVID,MDV,DV,CENS 0,5,12,Yes,dose,TRUE,.,. 1,0,0,No,obs,FALSE,2,left 2,0,0,No,obs,F,3,none",
            {},
            "TIME,AMT,II,SS,DV,CENS 0,5,12,1,.,. 1,0,0,0,2,1 2,0,0,0,3,0",
        ),
        ("TIME,DV,BQL,ALQ 1,.,BQL,N 2,3,.,N 3,.,no,Y", {"lloq": 1, "uloq": 9}, "TIME,DV 1,<1 2,3 3,>9"),
        ("TIME,DV,CENS,LIMIT 1,1,1,0 2,3,0,0 3,9,-1,Inf", {}, "TIME,DV 1,<1 2,3 3,>9"),
        ("TIME,DV,LIMIT 1,0.2,1 2,3,1", {"lloq": "LIMIT"}, "TIME,DV 1,<1 2,3"),
        # Durations
        ("TIME,AMT,DUR,RATE 0,100,2,0 1,0,.,.", {}, "TIME,AMT,TINF 0,100,2 1,0,2"),
        ("TIME,AMT,DUR 0,100,2 1,0,2", {"columns": {"DUR": "DUR"}}, "TIME,AMT,TINF 0,100,2 1,0,0"),
        ("TIME,AMT,HOURS 0,100,2 1,0,2", {"columns": {"DUR": "hours"}}, "TIME,AMT,TINF 0,100,2 1,0,0"),
        ("TIME,AMT,DUR 0,100,2 1,0,2", {"columns": {"DUR": None}}, "TIME,AMT 0,100 1,0"),
        ("TIME,AMT,TINF,RATE 0,100,0.33,300 1,0,.,.", {}, "TIME,AMT,RATE 0,100,300 1,0,0"),
        ("TIME,AMT,DUR,RATE 0,100,2,-2 1,0,2,.", {}, "TIME,AMT,RATE 0,100,-2 1,0,0"),
        # Routes
        ("TIME,AMT,ADM 0,100,1 1,0,1", {}, "TIME,AMT 0,100 1,0"),
        ("TIME,AMT,ADM 0,5,1 1,5,2 2,0,1 3,0,2", {"routes": {1: 2, 2: 1}}, "TIME,AMT,CMT 0,5,2 1,5,1 2,0,. 3,0,."),
        ("TIME,AMT,ADM,CMT 0,5,1,2 1,5,2,1 2,0,.,2", {}, "TIME,AMT,CMT 0,5,2 1,5,1 2,0,2"),
        ("TIME,AMT,CMT 0,5,(default) 1,0,(obs) 2,0,2", {}, "TIME,AMT 0,5 1,0 2,0"),
        # rxode2's compound codes
        ("TIME,AMT,EVID 0,5,201 1,5,109901 2,0,0", {}, "TIME,AMT,CMT 0,5,2 1,5,199 2,0,."),
        ("TIME,AMT,EVID,II 0,5,110,24 12,9,120,24 13,0,0,0", {}, "TIME,AMT,SS,II 0,5,1,24 12,9,2,24 13,0,0,0"),
        (
            "TIME,AMT,EVID 0,50,10101 1,50,10101 1,0,0 2,-50,10101 5,-50,10101 6,0,0",
            {},
            "TIME,AMT,RATE 0,100,50 1,200,50 1,0,0 6,0,0",
        ),
        ("TIME,AMT,EVID 0,50,20201 1.5,-50,20201 6,0,0", {}, "TIME,AMT,DUR,CMT 0,75,1.5,2 6,0,0,."),
        ("TIME,AMT,EVID 0,50,80101 0,50,60101 1,5,90101 1,5,70101 6,0,0", {}, "TIME,AMT,RATE 0,50,-2 1,5,-1 6,0,0"),
        # Time that goes back
        ("TIME,AMT,OCC 0,5,1 9,0,1 0,7,2 9,0,2", {}, "TIME,AMT,EVID 0,5,1 9,0,0 0,7,4 9,0,0"),
        ("TIME,AMT,OCCASION 0,5,1 9,0,1 -1,0,2 0,7,2", {}, "TIME,AMT,EVID 0,5,1 9,0,0 -1,0,3 -1,0,0 0,7,1"),
        ("TIME,AMT,OCC 0,0,1 9,0,1 0,7,2 9,0,2", {}, "TIME,AMT,EVID 0,0,0 9,0,0 0,7,4 9,0,0"),
        ("TIME,AMT,OCC 0,5,1 9,0,1 9,7,2 10,0,2", {}, "TIME,AMT 0,5 9,0 9,7 10,0"),
        (
            "TIME,AMT,DVID 0,5,. 2,0,1 12,0,1 12,5,. 14,0,1 0,0,2 13,0,2",
            {},
            "TIME,AMT,DVID 0,5,. 0,0,2 2,0,1 12,0,1 12,5,. 13,0,2 14,0,1",
        ),
        (
            "TIME,AMT,DVID 0,5,. 12,5,. 2,0,1 12,0,1 12,0,2",
            {"ties": "sample-first"},
            "TIME,AMT,DVID 0,5,. 2,0,1 12,0,1 12,0,2 12,5,.",
        ),
        (
            "TIME,AMT,DVID 2,0,1 12,0,1 3,0,2 0,5,. 12,5,.",
            {"ties": "dose-first"},
            "TIME,AMT,DVID 0,5,. 2,0,1 3,0,2 12,5,. 12,0,1",
        ),
        (
            "TIME,AMT,DVID,OCC 0,5,.,1 2,0,1,1 0,7,.,2 2,0,1,2 3,0,2,1 3,0,2,2",
            {},
            "TIME,AMT,DVID,EVID 0,5,.,1 2,0,1,0 3,0,2,0 0,7,.,4 2,0,1,0 3,0,2,0",
        ),
    ],
)
def test_a_layout_means_what_its_tool_means(theirs, options, ours):
    study = jaxvpc.read_study(frame(theirs).assign(ID=1), **options)
    assert events(study) == events(jaxvpc.read_study(frame(ours).assign(ID=1)))
    assert events(jaxvpc.read_study(study.records)) == events(study)
    design = jaxvpc.read_study(study.records.drop(columns=["DV", "CENS"], errors="ignore"))
    assert events(design)[:2] == events(study)[:2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TIME,AMT,DUR 0,100,2 1,0,2", r'as a covariate would be.*"DUR": "DUR".*"DUR": None'),
        ("TIME,AMT,DUR,RATE 0,100,120,50 1,0,.,.", "DUR is 120, and AMT / RATE is 2"),
        ("TIME,AMT,DUR,TINF 0,100,120,2 1,0,.,.", "DUR and TINF differ"),
        ("TIME,AMT,DUR 0,100,-2 1,0,.", "set RATE to -1 or -2"),
        ("TIME,AMT,TINF 0,100,0:30 1,0,.", "TINF is '0:30'"),
        ("TIME,AMT,ADM 0,100,2 1,0,.", "ADM is 2.*routes="),
        ("TIME,AMT,ADM,CMT 0,100,1,1 0,100,2,1 1,0,.,1", "row 1 .*ADM is 2.*routes="),
        ("TIME,AMT,YTYPE 0,100,2 1,0,1", "rxode2 reads that as its compartment"),
        ("TIME,AMT,STATE 0,100,gut 1,0,.", "STATE is gut"),
        ("TIME,AMT,II,total 0,100,12,3 1,0,.,.", "further doses in ADDL"),
        ("TIME,AMT,method 0,100,replace 1,0,.", "METHOD is 'replace'"),
        ("TIME,AMT,EVID,CMT 0,0,2,-depot 1,0,0,.", "turns a compartment off"),
        ("TIME,AMOUNT,DV 1,5,9", r'AMT is the column AMOUNT.*"AMOUNT": None'),
        ("TIME,Y,OBSERVATION 1,5,9", "each could be DV"),
        ("TIME,DV,BQL 1,5,maybe", r'BQL is maybe.*"BQL": None'),
        ("TIME,DV,CENS,LIMIT 1,5,1,2", "LIMIT is 2, which bounds"),
        ("TIME,DV,LIMIT 1,5,2", "LIMIT is 2, and no value is marked"),
        ("TIME,AMT,EVID 0,50,10101 1,0,0", "switched on, and no later row"),
        ("TIME,AMT,EVID 0,-50,10101 1,50,10101 2,0,0", "switched off"),
        ("TIME,AMT,EVID 0,50,40101 1,0,0", "EVID is 40101, which is none"),
        ("TIME,AMT,EVID,CMT 0,50,101,2 1,0,0,2", "EVID is 101, and CMT is 2"),
        ("TIME,AMT,OCC 0,5,1 24.2,0,1 24,5,2 25,0,2", "TIME goes back from 24.2 to 24"),
        ("TIME,AMT,OCC 0,5,1 9,0,1 0,0,2", "TIME goes back"),
        ("TIME,AMT,OCC 0,5,1 1,0,1 0,5,2 1,0,2 5,0,1", "OCC 1 returns"),
        ("TIME,AMT,OCC 0,5,1 0,5,2 1,0,2", "OCC changes between two doses"),
        ("TIME,AMT,DVID 0,5,. 12,5,. 14,0,1 12,0,2", 'ties="sample-first"'),
        ("TIME,AMT,DVID,OCC 0,5,.,1 12,5,.,2 14,0,1,2 12,0,2,2", 'ties="sample-first"'),
        ("TIME,AMT,DVID 0,5,. 4,0,1 2,0,1 3,0,2", "TIME goes back from 4 to 2"),
        ("TIME,AMT,DVID 0,5,. 4,0,1 0,5,. 3,0,2", "TIME goes back from 4 to 0"),
        ("TIME,AMT,DVID,EVID 0,5,.,1 4,0,1,0 5,5,.,4 8,0,1,0 6,0,2,0", "TIME goes back from 8 to 6"),
    ],
)
def test_a_doubtful_layout_is_asked_about(text, message):
    with pytest.raises(jaxvpc.StudyError, match=message):
        jaxvpc.read_study(frame(text).assign(ID=1))


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.booleans(), st.booleans())
def test_sorting_by_endpoint_and_restarting_time_change_nothing(seed, whole_table, by_occasion_first):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(
        [
            (subject, occasion, time, amount, endpoint, np.nan if amount else random.uniform())
            for subject in (1, 2, 3)
            for occasion in (1, 2)
            for time, amount, endpoint in sorted(
                [(0.0, 5, 1), (6.0, 5, 1), *((random.uniform(0.1, 12), 0, kind) for kind in (1, 1, 2, 2, 3))]
            )
        ],
        columns=["ID", "OCC", "TIME", "AMT", "YTYPE", "DV"],
    )
    keys = ["YTYPE", "ID"] if whole_table else ["ID", "OCC", "YTYPE"] if by_occasion_first else ["ID", "YTYPE"]
    evid = np.where(rows["TIME"] == 0, 4, rows["AMT"] > 0)
    plain = jaxvpc.read_study(rows.drop(columns="OCC").assign(EVID=evid))
    assert events(jaxvpc.read_study(rows.sort_values(keys, kind="stable"))) == events(plain)


def test_a_duration_is_kept_where_a_rate_would_be():
    times = np.array([0.5, 1.5, 3.0])
    by_duration, by_rate = (
        study_of(f"ID,TIME,AMT,{name} 1,0,100,{value} 1,0.5,0,0 1,1.5,0,0 1,3,0,0")
        for name, value in (("DUR", 2), ("RATE", 50))
    )
    np.testing.assert_allclose(jaxvpc.predict(HALVED, by_duration), infused(50, 2, times))
    np.testing.assert_allclose(jaxvpc.predict(HALVED, by_rate), infused(50, 1, times))
    np.testing.assert_allclose(jaxvpc.predict(IV, by_duration.with_values({"AMT": 30})), infused(30, 2, times))
    with pytest.raises(jaxvpc.StudyError, match="To change DUR, read the changed records"):
        by_duration.with_values({"DUR": 1})
    slope = jax.jacfwd(lambda amount: jaxvpc.predict(IV, by_duration.with_values({"AMT": amount})))(0.0)
    np.testing.assert_allclose(slope, infused(1, 2, times))


@pytest.mark.parametrize("lag", [None, 3.0])
def test_durations_and_rates_mix_at_steady_state_and_in_trains(lag):
    dosing = {1: jaxvpc.Dosing(bioavailability=0.5, lag=lag)}
    model = fixed(lambda theta, cov: jaxvpc.OneCompartment(cl=1.0, v=10.0, dosing=dosing))
    study = study_of(
        "ID,TIME,AMT,DUR,RATE,II,SS,ADDL 1,0,100,16,0,12,1,0 1,5,0,0,0,0,0,0 2,0,100,2,0,12,0,9 2,112,0,0,0,0,0,0 "
        + ("3,0,100,0,10,0,0,0" if lag else "3,0,100,5,0,0,0,0")
        + " 3,7,0,0,0,0,0,0"
    )
    late = lag or 0
    expected = [
        infused(50, 16, 5 - late + 12 * np.arange(99)).sum(),
        infused(50, 2, 112 - late - 12 * np.arange(10)).sum(),
        infused(50, 5, 7 - late),
    ]
    np.testing.assert_allclose(jaxvpc.predict(model, study), expected)


def test_a_reference_dose_keeps_a_stated_duration():
    study = study_of("ID,TIME,AMT,DUR,DV 1,0,100,2,. 1,1.5,0,0,3 2,0,400,2,. 2,1.5,0,0,12")
    result = jaxvpc.vpc(
        jaxvpc.Replicates(HALVED, study, key=KEY, count=40), correction="prediction", reference={"AMT": 200}
    )
    assert result.percentiles["observed"].tolist() == pytest.approx([6] * 3)


def test_an_occasion_that_restarts_begins_empty():
    study = study_of("ID,TIME,AMT,II,ADDL,OCC 1,0,100,1,50,1 1,0.5,0,0,0,1 1,0,0,0,0,2 1,0,30,0,0,2 1,2,0,0,0,2")
    np.testing.assert_allclose(jaxvpc.predict(IV, study), [10 * np.exp(-0.05), 0, 3 * np.exp(-0.2)])


def test_names_and_numbers_of_compartments_mix():
    study = study_of("ID,TIME,AMT,CMT 1,0,100,Central 1,2,0,central 2,0,100,depot 2,2,0,. 3,0,100,2 3,2,0,.")
    intravenous, oral = 10 * np.exp(-0.2), 10 / 0.9 * (np.exp(-0.2) - np.exp(-2))
    np.testing.assert_allclose(jaxvpc.predict(ORAL, study), [intravenous, oral, intravenous])
    with pytest.raises(jaxvpc.StudyError, match=r"row 2 .*goes into 'depot'.*are central"):
        jaxvpc.predict(IV, study)
    renamed = study_of("ID,TIME,AMT,CMT 1,0,100,gut 1,2,0,blood", columns={"ADM": "CMT"}, routes={"gut": "depot"})
    np.testing.assert_allclose(jaxvpc.predict(ORAL, renamed), [oral])


def test_endpoints_keep_their_numbers_beside_named_compartments():
    both = fixed(lambda theta, cov: jaxvpc.OneCompartment(cl=0.0, v=10.0, output=lambda c: {2: c, 3: -c}))
    study = study_of("ID,TIME,AMT,CMT 1,0,100,central 1,1,0,3 1,1,0,2")
    np.testing.assert_allclose(jaxvpc.predict(both, study), [-10, 10])


def test_an_importers_columns_mean_nothing_more_when_read_again():
    raw = frame("ID,TIME,AMT,DV,DUR,ADM,BQL,YTYPE,LIMIT 1,0,5,.,2,2,0,1,3 1,1,0,4,0,0,1,1,3 1,2,0,3,0,0,0,2,3")
    study = study_from(build_table(raw, source="data", unit="row", columns={}, decimal=None), "separate")
    plain = jaxvpc.read_study(raw[["ID", "TIME", "AMT", "DV"]])
    assert events(study) == events(jaxvpc.read_study(study.records)) == events(plain)


def decay(source):
    return lambda theta, cov: jaxvpc.ODE(
        lambda t, a, dose: (source(theta, cov, t, dose) - theta["k"] * a[0] / (1 + jnp.abs(a[0])) ** 2,), initial=(0.0,)
    )


UNDOSED = study_of("ID,TIME,DOSE 1,0,100 1,1,100")


@pytest.mark.parametrize(
    "individual",
    [
        lambda theta, cov: jaxvpc.OneCompartment(cl=theta["k"], v=1.0, output=jnp.log),
        lambda theta, cov: jaxvpc.Linear({"a": {"a": -theta["k"]}}),
        lambda theta, cov: jaxvpc.michaelis_menten(vmax=theta["k"], km=1.0, v=1.0, ka=1.0),
        decay(lambda theta, cov, t, dose: dose.amount * jnp.exp(-dose.elapsed) * cov["DOSE"]),
    ],
)
def test_a_model_that_only_doses_can_fill_needs_them(individual):
    with pytest.raises(jaxvpc.StudyError, match=r'has no dose.*"AMT": "its name".*DOSE'):
        jaxvpc.predict(fixed(individual, k=1.0), UNDOSED)


@pytest.mark.parametrize(
    ("individual", "last"),
    [
        (lambda theta, cov: jaxvpc.Algebraic(cov["DOSE"]), 100),
        (lambda theta, cov: jaxvpc.Linear({"a": {"a": -1.0}}, initial={"a": cov["DOSE"]}), 100 / np.e),
        (lambda theta, cov: jaxvpc.Linear({"a": {}}, inflow={"a": 2.0}), 2),
        (decay(lambda theta, cov, t, dose: jnp.where(cov["DOSE"] == 100, t, 0.0)), 0.5),
    ],
)
def test_a_model_with_a_source_needs_no_dose(individual, last):
    assert jaxvpc.predict(fixed(individual, k=0.0), UNDOSED)[-1] == pytest.approx(last, rel=1e-5)


def test_placebo_is_a_dose():
    assert jaxvpc.predict(bolus_model(), study_of("ID,TIME,AMT,EVID 1,0,0,1 1,1,0,0")).tolist() == [0]


def test_the_name_of_a_date_column_tells_its_order():
    assert study_of("ID,DAT1,TIME,DV 1,01/02/24,08:00,1 1,02/02/24,09:00,1").records["TIME"].tolist() == [0, 25]


def test_plain_hours_beside_dates_are_asked_about():
    text = "ID,DATE,TIME,DV 1,2024-01-01,8,1 1,2024-01-02,9.5,1"
    with pytest.raises(jaxvpc.StudyError, match="could be the hour of that day"):
        study_of(text)
    for answer, times in (("DATE", [0, 25.5]), (None, [8, 9.5])):
        study = study_of(text, columns={"DATE": answer})
        assert study.records["TIME"].tolist() == jaxvpc.read_study(study.records).records["TIME"].tolist() == times


@pytest.mark.parametrize("name", ["DUR", "TINF"])
def test_the_notes_say_which_doses_a_duration_made_infusions(name):
    study = study_of(f"ID,TIME,AMT,{name},DV 1,0,100,2,. 1,1,0,.,4 1,5,100,.,.")
    assert study.notes == (f"Read {name} as the duration of an infusion: row 0",)


def test_a_subject_s_censored_event_is_not_taken_for_censored_samples():
    text = "ID,TIME,AMT,DV,CENSORED 1,0,100,.,0 1,1,0,4,0 2,0,100,.,1 2,1,0,5,1"
    with pytest.raises(jaxvpc.StudyError, match="CENSORED is 1 on all of this subject's rows"):
        study_of(text)
    assert study_of(text, columns={"CENSORED": None}).censored.tolist() == [0, 0]
    assert study_of(text, columns={"CENS": "CENSORED"}).censored.tolist() == [0, -1]
