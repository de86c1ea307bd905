"""Each record's prediction, variability or reference correction. The model that decides it may be traced."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.segments import labels
from jaxvpc.checks.vpc.options import Reference, VPCOptions
from jaxvpc.engine.prediction import predict
from jaxvpc.errors import StudyError
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.traced import at_trace_time
from jaxvpc.study.reading.read import read_study
from jaxvpc.study.study import Design, Study
from jaxvpc.study.table import STANDARD, canonical
from jaxvpc.summaries.correction import log_prediction_correction, prediction_correction, variability_correction
from jaxvpc.summaries.curves import BinLayout

_STAND_INS = (0.0137, 0.731)
"""Two unrelated values for traced parameters. A prediction that is exactly 0 with both is taken to be always 0."""


def correctable(
    run: Run, lower_bound: float, wanted: Bool[np.ndarray, " observation"]
) -> Bool[np.ndarray, " observation"]:
    """The records whose PRED is above the lower bound. The bins are laid out on these.

    A traced PRED cannot shape the bins. Then only the samples that precede any drug are left out here, and
    ``with_correction`` masks the others that it cannot take.
    """
    if (pred := run.known_pred) is not None:
        return pred > lower_bound
    empty = wanted & _before_any_drug(run.study.design) & (lower_bound >= 0)
    for value in _STAND_INS:
        if empty.any():
            empty &= _pred_with_stand_in(run, value) == 0
    run.refuse_if((empty & (run.pred > lower_bound)).any(), "A record that was taken to have a PRED of 0 has another.")
    return ~empty


def _before_any_drug(design: Design) -> Bool[np.ndarray, " observation"]:
    """The samples up to the moment of the first dose since a reset, unless that dose is at steady state."""
    records = design.records
    first_dose = np.full(records.period.max() + 1, np.inf)
    given = records.dose & ((records.amount > 0) | (records.steady > 0))
    times = np.where(records.steady > 0, np.nextafter(records.time, -np.inf), records.time)
    np.minimum.at(first_dose, records.period[given], times[given])
    return (records.time <= first_dose[records.period])[records.observed]


def _pred_with_stand_in(run: Run, value: float) -> Float[np.ndarray, " observation"]:
    model, study = jax.tree.map(
        lambda leaf: leaf if is_concrete(leaf) else np.full(leaf.shape, value, leaf.dtype), (run.model, run.study)
    )
    return at_trace_time(lambda: np.asarray(predict(model, study)))


def with_correction(
    layout: BinLayout, options: VPCOptions, run: Run, reference: Run | None, continuous: Bool[np.ndarray, " used"]
) -> BinLayout:
    """The layout, with the scale and shift that take each record to its bin's median PRED, or to its reference's."""
    order, bound = layout.order, options.lower_bound
    pred = run.pred[order]
    xp, centre = namespace(pred), None if reference is None else reference.pred[order]
    corrected = continuous
    if options.correction == "prediction" and not is_concrete(pred):
        corrected = continuous & (pred > bound) & (True if centre is None else centre > bound)
        layout = replace(layout, kept=corrected | ~continuous)

    def bin_median(values: Float[Either, " used"]) -> Float[Either, " used"]:
        medians = replace(layout, probabilities=np.array([0.5]), method="linear").percentiles(values[None].copy())
        return medians[0, :, 0][labels(layout.bounds)]

    # The other records go from a harmless value to the same one, so they stay as they are.
    centre = bin_median(pred) if centre is None else centre
    pred, centre = (xp.where(corrected, x, bound + 1) for x in (pred, centre))
    if options.correction == "prediction":
        affine = prediction_correction(pred, centre, bound)
    else:
        affine = log_prediction_correction(pred, centre)
    if options.variability:
        spread = run.deviations()[order] * affine.scale
        wanted = bin_median(spread) if reference is None else reference.deviations()[order]
        xp, varies = namespace(spread), corrected & (spread > 0)
        affine = variability_correction(affine, centre, xp.where(varies, wanted / xp.where(varies, spread, 1.0), 1.0))
    return replace(layout, correction=affine)


def reference_run(run: Run, reference: Reference) -> Run:
    """The same replicates in the design that a reference correction leads to."""
    study = run.study
    if isinstance(reference, Mapping):
        records, doses = study.records, study.design.records.amount > 0
        for name, value in reference.items():
            study.design.table.column(name, "for reference=")
            if canonical(name) in STANDARD and canonical(name) != "AMT":
                raise ValueError(f"reference= sets covariates and AMT. To change {name}, pass a Study.")
            records[canonical(name)] = np.where(doses, value, 0) if canonical(name) == "AMT" else value
        # An infusion keeps its duration. One that is stated by its duration does so with no RATE.
        rate = np.where(study.design.records.duration > 0, 0, study.design.records.rate)
        if rate.any():
            ratio = np.where(
                doses, pd.to_numeric(records["AMT"]).fillna(0) / np.where(doses, study.design.records.amount, 1), 1
            )
            records["RATE"] = np.where(rate > 0, rate * ratio, rate)
        kept = {name: x for name, x in study.values.items() if name not in map(canonical, reference)}
        reference = read_study(records.drop(columns=["DV", "CENS", "BLQ"], errors="ignore")).with_values(kept)
    if not isinstance(reference, Study):
        raise TypeError('reference= takes values such as {"WT": 70, "AMT": 100}, or a Study.')
    if not np.array_equal(study.design.observations.frame["ID"], reference.design.observations.frame["ID"]):
        raise StudyError("The reference must have the study's subjects in their order, each with as many observations.")
    run.simulated("Reference corrections")
    return run.with_study(reference)
