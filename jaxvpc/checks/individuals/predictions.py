"""The record-by-record review of PRED and IPRED."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxvpc._numerics.arrays import as_float
from jaxvpc.checks.individuals.audit import audit_records, audit_summary
from jaxvpc.checks.individuals.biases import ERRORS, by_subject, pool
from jaxvpc.checks.individuals.estimates import given_or_estimated, with_label
from jaxvpc.checks.individuals.misfit import reference_replicates, replicates_like, set_against
from jaxvpc.checks.result import Result
from jaxvpc.engine.planning import endpoint_column
from jaxvpc.engine.prediction import predict, predict_columns, slopes_along
from jaxvpc.errors import StudyError, listing, require_choice
from jaxvpc.inference.posterior import Posterior, posterior_for
from jaxvpc.model.model import Model
from jaxvpc.model.predicted import Predicted
from jaxvpc.model.residual import Error
from jaxvpc.simulation.failures import require_finite
from jaxvpc.simulation.replicates import Replicates, run_of
from jaxvpc.simulation.runtime.kernels import compiled
from jaxvpc.study.censoring import Limit
from jaxvpc.study.reading.pairing import name_keys, pair
from jaxvpc.study.reading.read import TableSource, read_table
from jaxvpc.study.study import Study
from jaxvpc.study.table import ColumnNames, canonical
from jaxvpc.summaries.whitening import conditional_weighted_residuals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CAUTION = "IPRED was fitted to these same data, so its closer fit is no validation."


@dataclass(frozen=True, repr=False, eq=False)
class PredictionComparison(Result):
    """A signed error is positive where the observation is higher than the prediction."""

    records: pd.DataFrame
    pooled: pd.DataFrame
    subjects: pd.DataFrame
    censored: pd.DataFrame
    """The censored records, with the probability of that censoring given IPRED. They have no signed errors."""
    audit: pd.DataFrame | None
    """The records on which given error columns fail; None if there were no such columns."""
    unmatched: pd.DataFrame | None
    findings: tuple[str, ...]
    """Notes, the audit, and patterns in the errors. With a model, only those beyond its own replicates: misfits."""
    endpoint: str | None
    """The column that tells endpoints apart, if there are several."""
    descriptions: tuple[str, ...] = ()
    """With a model, the patterns that are no misfit."""
    patterns: pd.DataFrame | None = None
    """With a model, each pattern's strength in the data and in the replicates."""
    label: str | None = None
    """The model's."""

    def to_frame(self) -> pd.DataFrame:
        """One row for each record."""
        return self.records.copy()

    def plot(self, *, ax: Any = None, log: bool = False, unit: str = "", endpoint: Any = None) -> "Figure":
        """DV against PRED and IPRED, and the signed errors against prediction and time. ``ax`` takes six Axes."""
        from jaxvpc.plots.predictions import plot_agreement

        records = self._of(endpoint)
        title = [with_label("PRED and IPRED on the same records", self.label), CAUTION]
        return plot_agreement(records[records["CENS"] == 0], title, ax, log, unit)

    def plot_subjects(
        self,
        *,
        page: int = 1,
        per_page: int = 12,
        ax: Any = None,
        log: bool = False,
        unit: str = "",
        endpoint: Any = None,
    ) -> "Figure":
        """One page of subjects' DV, PRED and IPRED over time. The title gives the number of pages."""
        from jaxvpc.plots.predictions import plot_traces

        return plot_traces(
            self._of(endpoint), page, per_page, with_label("Subjects", self.label), CAUTION, ax, log, unit
        )

    def _of(self, endpoint: Any) -> pd.DataFrame:
        if self.endpoint is None:
            return self.records
        labels = self.records[self.endpoint]
        if not (labels == endpoint).any():
            raise ValueError(f"Choose one {self.endpoint} with endpoint=: {listing(labels.unique())}.")
        return self.records[labels == endpoint]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        title = with_label("Errors of PRED and IPRED: DV minus the prediction", self.label)
        return [title, *self.findings, *self.descriptions, CAUTION], self.pooled


def compare_predictions(
    source: Model | Replicates | TableSource,
    other: Study | TableSource | None = None,
    *more: TableSource,
    eta: Any = None,
    key: Array | None = None,
    columns: ColumnNames | None = None,
    summary: Mapping[str, float] | None = None,
    error: Error | None = None,
    unmatched: str = "refuse",
    lloq: Limit = None,
    uloq: Limit = None,
    **reading: Any,
) -> PredictionComparison:
    """Review PRED and IPRED against DV, from a model and a study, or from tables that hold the three between them.

    With a model, a pattern in the errors is called a misfit only beyond what the model's own replicates show.
    ``Replicates`` may stand for the model, the study and the key.

    Args:
        eta: With a model: the effects for IPRED. By default they are estimated.
        key: With a model: for the replicates. By default, always the same one.
        columns: With tables: their names for ID, TIME, OCC, DVID, DV, PRED, IPRED, RES and IRES.
        summary: Reported summaries to audit, such as ``{"PRED mean_error": 0.1}``.
        error: With tables: the residual error, for IWRES and the probability of censoring.
        unmatched: With tables: ``"report"`` goes on without the keys that some table lacks, and lists them.
        lloq, uloq, reading: With tables: as for ``read_study``.
    """
    require_choice("unmatched", unmatched, ("refuse", "report"))
    audit, lacking, replicates, label = None, None, None, None
    predicted: Any
    if isinstance(source, Replicates):
        if other is not None or key is not None:
            raise TypeError("Replicates hold their own study and key. Give compare_predictions only eta= and summary=.")
        replicates = replicates_like(source)
        source, other = run_of(replicates).simulated("Individual predictions").model, replicates.study
    if isinstance(source, Model):
        if more or reading or any(option is not None for option in (columns, error, lloq, uloq)):
            raise TypeError("With a model and a study, compare_predictions takes only eta=, key= and summary=.")
        records, predicted, findings = _from_model(source, other, eta)
        endpoint = [name for name in [endpoint_column(source, other)] if name]
        label = source.label
        if replicates is None:
            replicates = reference_replicates(source, cast(Study, other), key)
    else:
        if eta is not None or key is not None:
            raise TypeError("eta= and key= go with a model and a study.")
        given: list[Any] = [table for table in (source, other, *more) if table is not None]
        tables = [
            read_table(table, columns, name=f"table {i}", partial=True, **reading) for i, table in enumerate(given, 1)
        ]
        for standard, own in (columns or {}).items():
            if own is not None and not any(canonical(own) in table.frame for table in tables):
                raise StudyError(f"No table has a column {own!r} to use as {standard}.")
        paired = pair(tables, lloq=lloq, uloq=uloq)
        records, lacking, findings = paired.records, paired.unmatched, list(paired.notes)
        absences = [f"{name} lacks {name_keys(rows)}." for name, rows in lacking.groupby("absent_from")]
        if absences and unmatched == "refuse":
            raise StudyError(
                f'{" ".join(absences)} Correct the keys, or pass unmatched="report" to go on without them.'
            )
        audit, audited = audit_records(records)
        findings += [f"Unmatched and left out: {text}" for text in absences] + audited
        endpoint = [name for name in ("DVID", "CMT") if name in records and records[name].nunique() > 1]
        predicted = None if error is None else Predicted(jnp.asarray(records["IPRED"], float), None, (error,), None)
        if error is not None and "IWRES" not in records:
            residuals = np.asarray(error.standardise(records["DV"].to_numpy(), records["IPRED"].to_numpy()), float)
            records["IWRES"] = np.where(np.isfinite(residuals), residuals, np.nan)

    quantified = records["CENS"] == 0
    if not quantified.any():
        raise StudyError("No record is both paired and uncensored, so there are no errors to compare.")
    records = records.assign(**{name: records["DV"] - records[prediction] for prediction, name in ERRORS.items()})
    signed = records.columns.intersection([*ERRORS.values(), "RES", "IRES", "IWRES", "CWRES"])
    records.loc[~quantified, signed] = np.nan
    probability = np.full(len(records), np.nan)
    if predicted is not None and not quantified.all():
        probability = _censoring_probability(predicted)((records["DV"].to_numpy(), -records["CENS"].to_numpy()))
    censored = records.drop(columns=signed).rename(columns={"DV": "limit"})
    censored = censored.assign(probability=np.asarray(probability, float))[~quantified]
    if len(censored):
        findings.append(f"{len(censored):,} censored records have no signed error, and are listed in .censored.")

    subjects = by_subject(records[quantified], endpoint)
    pooled, patterns = pool(subjects, endpoint)
    if summary:
        findings += audit_summary(summary, pooled, records[quantified])
    if replicates is None:
        found, descriptions, table = [pattern.text for pattern in patterns], list[str](), None
    else:
        found, descriptions, table = set_against(patterns, replicates, records, endpoint)
    return PredictionComparison(
        records,
        pooled,
        subjects,
        censored,
        audit,
        lacking,
        (*findings, *found),
        next(iter(endpoint), None),
        tuple(descriptions),
        table,
        label,
    )


def _from_model(model: Model, study: Any, eta: Any) -> tuple[pd.DataFrame, Predicted, list[str]]:
    pred = np.asarray(predict(model, study), float)
    study.require_observations()
    require_finite(model, study, pred, {}, "PRED")
    eta, predicted, iwres, _, problems = given_or_estimated(model, study, eta)
    cwres = iwres
    if eta:
        effects = np.stack(list(eta.values()))
        scale, slopes, factor = (np.asarray(x, float) for x in _linearised(posterior_for(model, study, 1))(effects))
        cwres = conditional_weighted_residuals(
            iwres * scale, scale**2, slopes.T, effects.T, factor, study.design.subject
        )
    observations, endpoint = study.observations, endpoint_column(model, study)
    names = dict.fromkeys(name for name in ("ID", "OCC", endpoint, "TIME", "TAD", "DV") if name in observations)
    ipred, censored = np.asarray(predicted.value, float), -np.asarray(study.censored, int)
    records = observations[list(names)].assign(CENS=censored, PRED=pred, IPRED=ipred, IWRES=iwres, CWRES=cwres)
    return records, predicted, problems


@compiled
def _censoring_probability(data: tuple[Array, Array], predicted: Predicted) -> Array:
    return jnp.exp(as_float(predicted).log_tail(*data))


@compiled
def _linearised(eta: Float[Array, "effect subject"], posterior: Posterior) -> tuple[Array, Array, Array]:
    """On the scale where the error is symmetric: its SD, and the slopes in the effects. Also Ω's factor."""
    model = as_float(posterior.model)

    def predictions(eta: Array) -> tuple[Array, Any]:
        predicted = predict_columns(model, posterior.plan, eta)
        return predicted.value, predicted.symmetric()

    _, slopes, (stretch, scale) = slopes_along(predictions, eta[..., None], jnp.eye(len(eta)))
    return scale[:, 0], (slopes * stretch[None])[..., 0], model.effects.factor
