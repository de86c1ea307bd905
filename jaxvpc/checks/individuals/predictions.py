"""The record-by-record review of PRED and IPRED."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack, cast

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import as_float
from jaxvpc._numerics.either import Either
from jaxvpc.checks.individuals.audit import audit_records, audit_summary
from jaxvpc.checks.individuals.biases import ERROR_COLUMNS, by_subject, pool_subjects
from jaxvpc.checks.individuals.comparison import PredictionComparison
from jaxvpc.checks.individuals.estimates import GivenEffects, given_or_estimated
from jaxvpc.checks.individuals.host_only import require_host
from jaxvpc.checks.individuals.misfit import reference_replicates, replicates_like, set_against
from jaxvpc.engine.planning import endpoint_column, for_study
from jaxvpc.engine.prediction import EtaLike, predict, predict_columns, slopes_along
from jaxvpc.errors import StudyError, require_choice
from jaxvpc.inference.posterior import Posterior, posterior_for
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.model.residual import Error
from jaxvpc.simulation.failures import require_finite
from jaxvpc.simulation.replicates import Replicates, run_of
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.study.cells import DecimalMark
from jaxvpc.study.censoring import Limit
from jaxvpc.study.reading.pairing import Paired, name_keys, pair
from jaxvpc.study.reading.read import TableSource, read_table
from jaxvpc.study.study import Study
from jaxvpc.study.table import ColumnNames, Table, canonical
from jaxvpc.summaries.whitening import conditional_weighted_residuals


class _FileOptions(TypedDict, total=False):
    """How the tables' files are read."""

    decimal: DecimalMark | None
    comments: str | None
    encoding: str | None
    sheet: str | None


@dataclass(frozen=True)
class _Evidence:
    """What a model or some tables say of each record, before any error is taken."""

    records: pd.DataFrame
    """The keys, DV, CENS, PRED and IPRED, and any residuals."""
    predicted: Predicted | None
    """IPRED with its residual error, if that is known."""
    endpoint: list[str]
    """The columns that tell endpoints apart. Empty if there is one endpoint."""
    findings: list[str]
    audit: pd.DataFrame | None = None
    unmatched: pd.DataFrame | None = None
    label: str | None = None


def compare_predictions(
    source: Model | Replicates | TableSource,
    other: Study | TableSource | None = None,
    *more: TableSource,
    eta: EtaLike | None = None,
    key: Array | None = None,
    columns: ColumnNames | None = None,
    summary: Mapping[str, float] | None = None,
    error: Error | None = None,
    unmatched: str = "refuse",
    lloq: Limit = None,
    uloq: Limit = None,
    **reading: Unpack[_FileOptions],
) -> PredictionComparison:
    """Review PRED and IPRED against DV, from a model and a study, or from tables that hold the three between them.

    With a model, a pattern in the errors is called a misfit only beyond what the model's own replicates show.

    Args:
        source: A model; or ``Replicates``, which stand for the model, the study and the key; or the first table.
        other: The study, or the second table.
        more: Further tables.
        eta: With a model: the effects for IPRED. By default they are estimated.
        key: With a model: for the replicates. By default, always the same one.
        columns: With tables: their names for ID, TIME, OCC, DVID, DV, PRED, IPRED, RES and IRES.
        summary: Reported summaries to audit, such as ``{"PRED mean_error": 0.1}``.
        error: With tables: the residual error, for IWRES and the probability of censoring.
        unmatched: With tables: ``"report"`` goes on without the keys that some table lacks, and lists them.
        lloq, uloq, reading: With tables: as for ``read_study``.

    Returns:
        The errors by record, by subject and pooled, with what stands out in them.
    """
    pure = "predict(model, study) for PRED, and posterior_modes(model, study).ipred for IPRED"
    require_host("compare_predictions", pure, source, other, eta, key, error)
    require_choice("unmatched", unmatched, ("refuse", "report"))
    replicates = None
    if isinstance(source, Replicates):
        if other is not None or key is not None:
            raise TypeError("Replicates hold their own study and key. Give compare_predictions only eta= and summary=.")
        replicates = replicates_like(source)
        source, other = run_of(replicates).model, replicates.study

    if isinstance(source, Model):
        if more or reading or any(option is not None for option in (columns, error, lloq, uloq)):
            raise TypeError("With a model and a study, compare_predictions takes only eta=, key= and summary=.")
        study = cast(Study, other)  # The first thing that is done with it refuses anything else.
        evidence = _from_model(for_study(source, study), study, eta)
        if replicates is None:
            replicates = reference_replicates(source, study, key)
    else:
        if eta is not None or key is not None:
            raise TypeError("eta= and key= go with a model and a study.")
        sources = [cast(TableSource, table) for table in (source, other, *more) if table is not None]
        paired = pair(_read_tables(sources, columns, reading), lloq=lloq, uloq=uloq)
        evidence = _from_tables(paired, error, refuse_unmatched=unmatched == "refuse")
    return _review(evidence, summary, replicates)


def _review(
    evidence: _Evidence, summary: Mapping[str, float] | None, replicates: Replicates | None
) -> PredictionComparison:
    """Take the errors, summarise them, and judge their patterns against the replicates if there are any."""
    records, endpoint, findings = evidence.records, evidence.endpoint, list(evidence.findings)
    quantified = records["CENS"] == 0
    if not quantified.any():
        raise StudyError("No record is both paired and uncensored, so there are no errors to compare.")
    errors = {name: records["DV"] - records[prediction] for prediction, name in ERROR_COLUMNS.items()}
    records = records.assign(**errors)
    signed = records.columns.intersection([*errors, "RES", "IRES", "IWRES", "CWRES"])
    records.loc[~quantified, signed] = np.nan
    censored = _censored_records(records.drop(columns=signed), evidence.predicted)
    if len(censored):
        findings.append(f"{len(censored):,} censored records have no signed error, and are listed in .censored.")

    subjects = by_subject(records[quantified], endpoint)
    pooled, patterns = pool_subjects(subjects, endpoint)
    if summary:
        findings += audit_summary(summary, pooled, records[quantified])
    verdicts = None if replicates is None else set_against(patterns, replicates, records, endpoint)
    findings += [pattern.text for pattern in patterns] if verdicts is None else verdicts.findings
    return PredictionComparison(
        records=records,
        pooled=pooled,
        subjects=subjects,
        censored=censored,
        audit=evidence.audit,
        unmatched=evidence.unmatched,
        findings=tuple(findings),
        endpoint=endpoint[0] if endpoint else None,
        descriptions=() if verdicts is None else tuple(verdicts.descriptions),
        patterns=None if verdicts is None else verdicts.table,
        label=evidence.label,
    )


def _censored_records(records: pd.DataFrame, predicted: Predicted | None) -> pd.DataFrame:
    """Their limits, and the probability of that censoring given IPRED. It is NaN without a residual error."""
    side = -records["CENS"].to_numpy()  # CENS is 1 below the limit, where a study has -1.
    probability = np.full(len(records), np.nan)
    if predicted is not None and side.any():
        probability = np.asarray(_censoring_probability(predicted)((records["DV"].to_numpy(), side)), float)
    return records.rename(columns={"DV": "limit"}).assign(probability=probability)[side != 0]


@compiled
def _censoring_probability(limit_and_side: tuple[Array, Array], predicted: Predicted) -> Float[Array, " observation"]:
    return jnp.exp(as_float(predicted).log_tail(*limit_and_side))


def _read_tables(sources: Sequence[TableSource], columns: ColumnNames | None, options: _FileOptions) -> list[Table]:
    """The tables share ``columns``, so each name in it must be in at least one of them."""
    tables = [read_table(one, columns, name=f"table {i}", partial=True, **options) for i, one in enumerate(sources, 1)]
    for standard, own in (columns or {}).items():
        if own is not None and not any(canonical(own) in table.frame for table in tables):
            raise StudyError(f"No table has a column {own!r} to use as {standard}.")
    return tables


def _from_tables(paired: Paired, error: Error | None, *, refuse_unmatched: bool) -> _Evidence:
    records = paired.records
    absences = [f"{name} lacks {name_keys(rows)}." for name, rows in paired.unmatched.groupby("absent_from")]
    if absences and refuse_unmatched:
        raise StudyError(f'{" ".join(absences)} Correct the keys, or pass unmatched="report" to go on without them.')
    audit, audited = audit_records(records)
    findings = [*paired.notes, *(f"Unmatched and left out: {text}" for text in absences), *audited]
    endpoint = [name for name in ("DVID", "CMT") if name in records and records[name].nunique() > 1]
    predicted = None if error is None else Predicted(jnp.asarray(records["IPRED"], float), None, (error,), None)
    if error is not None and "IWRES" not in records:
        residuals = np.asarray(error.standardise(records["DV"].to_numpy(), records["IPRED"].to_numpy()), float)
        records["IWRES"] = np.where(np.isfinite(residuals), residuals, np.nan)
    return _Evidence(records, predicted, endpoint, findings, audit=audit, unmatched=paired.unmatched)


def _from_model(model: Model, study: Study, eta: EtaLike | None) -> _Evidence:
    pred = np.asarray(predict(model, study), float)
    study.require_observations()
    require_finite(model, study, pred, {}, "PRED")
    given = given_or_estimated(model, study, eta)
    observations, endpoint = study.observations, endpoint_column(model, study)
    names = dict.fromkeys(name for name in ("ID", "OCC", endpoint, "TIME", "TAD", "DV") if name in observations)
    records = observations[list(names)].assign(
        CENS=-np.asarray(study.censored, int),
        PRED=pred,
        IPRED=np.asarray(given.predicted.value, float),
        IWRES=given.iwres,
        CWRES=_cwres(model, study, given) if given.eta else given.iwres,
    )
    return _Evidence(records, given.predicted, [endpoint] if endpoint else [], given.problems, label=model.label)


def _cwres(model: Model, study: Study, given: GivenEffects) -> Float[np.ndarray, " observation"]:
    """NONMEM's CWRES, from the model linearised at the given effects."""
    eta = np.stack(list(given.eta.values()))
    sd, slopes, factor = (np.asarray(x, float) for x in _linearised(posterior_for(model, study, 1))(eta))
    return conditional_weighted_residuals(given.iwres * sd, sd**2, slopes.T, eta.T, factor, study.design.subject)


@compiled
def _linearised(
    eta: Float[Either, "effect subject"], posterior: Posterior
) -> tuple[Float[Array, " observation"], Float[Array, "effect observation"], Float[Array, "effect effect"]]:
    """On the scale where the error is symmetric: its SD, and the slopes in the effects. Also Ω's factor."""
    model = as_float(posterior.model)

    def predictions(eta: Array) -> tuple[Array, tuple[Array, Array]]:
        predicted = predict_columns(model, posterior.plan, eta)
        return predicted.value, predicted.symmetric()

    _, slopes, symmetric = slopes_along(predictions, jnp.asarray(eta)[..., None], jnp.eye(len(eta)))
    stretch, scale = symmetric
    return scale[:, 0], (slopes * stretch[None])[..., 0], model.effects.factor
