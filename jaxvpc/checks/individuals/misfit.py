"""Set the patterns in a study's errors against those that the model's own replicates show.

Any variability between subjects gives DV − PRED runs of one sign, and subject biases that cancel. So a pattern is a
misfit only where it is stronger than the model itself would make it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int, Key

from jaxvpc.checks.individuals.biases import MEASURES, Pattern, strengths, subject_groups
from jaxvpc.checks.individuals.draws import mode_search
from jaxvpc.checks.result import number
from jaxvpc.errors import SimulationError, StudyError
from jaxvpc.inference.modes import usual_starts
from jaxvpc.inference.posterior import posterior_for
from jaxvpc.model.model import Model
from jaxvpc.simulation.replicates import Replicates, in_order, run_of
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.runtime.devices import workers
from jaxvpc.simulation.runtime.tiles import run_tiles
from jaxvpc.study.study import Study, censor

_STAGES = (9, 19, 39, 79)
"""How many replicates have been made each time that the patterns are looked at."""
_RIVALS = 1
"""At most this many replicates may be as extreme as a misfit. That is (1 + 1)/(79 + 1) = 2.5% for PRED, and for IPRED.
Clearing a pattern at an earlier stage spares the further replicates, and can only lower that rate."""
_SEED = 1_414_213
"""Unlike the small seeds from which people simulate the data that they then check."""

Strengths = Float[np.ndarray, "dataset endpoint measure"]
_Predictor = Callable[[Float[np.ndarray, " observation"], Int[np.ndarray, " observation"]], np.ndarray]
"""From one data set's values, and the sides that they are censored on, to its predictions."""


class Verdicts(NamedTuple):
    """The patterns in words, parted into misfits and others, and the table behind that."""

    findings: list[str]
    """The misfits; or why there is no verdict."""
    descriptions: list[str]
    """The other patterns."""
    table: pd.DataFrame


def set_against(
    patterns: Sequence[Pattern], replicates: Replicates, records: pd.DataFrame, endpoint: list[str]
) -> Verdicts:
    """Judge each pattern against the replicates. ``records`` has the study's observations in order, with PRED."""
    tested = [pattern for pattern in patterns if pattern.kind in MEASURES]
    findings = []
    try:
        rows = _judge(tested, replicates, records, endpoint)
    except (SimulationError, StudyError) as error:
        # The errors themselves need no replicates, and are still worth having.
        rows = {}
        findings.append(f"The patterns could not be set against the model's replicates, so have no verdict. {error}")
    descriptions = []
    for pattern in patterns:
        row = rows.get(pattern)
        if row is None:
            descriptions.append(pattern.text)
        elif row.misfit:
            findings.append(
                f"Misfit in {pattern.text} The {MEASURES[pattern.kind]} is {number(row.observed)}, and "
                f"{number(row.median)} in the median of the model's own replicates."
            )
        else:
            descriptions.append(f"{pattern.text} Not beyond the model's own replicates.")
    table = [(*one.endpoint, one.prediction, one.kind, *rows[one]) for one in tested if one in rows]
    return Verdicts(
        findings, descriptions, pd.DataFrame(table, columns=[*endpoint, "prediction", "pattern", *_Strength._fields])
    )


class _Strength(NamedTuple):
    """One pattern's measure in the data, and among the replicates that were looked at."""

    observed: float
    median: float
    highest: float
    replicates: int
    misfit: bool


def reference_replicates(model: Model, study: Study, key: Key[Array, ""] | None) -> Replicates:
    """The replicates to judge by. They have a set key by default, so that the same data always get the same verdict."""
    return Replicates(model, study, key=jax.random.key(_SEED) if key is None else key, count=_STAGES[-1])


def replicates_like(replicates: Replicates) -> Replicates:
    """Enough replicates of new subjects, from the program that these have compiled."""
    source = run_of(replicates).simulated("Individual predictions")
    return Replicates(
        source.model, source.study, key=source.key, count=_STAGES[-1], uncertainty=source.uncertainty, tile=source.size
    )


def _judge(
    patterns: Sequence[Pattern], replicates: Replicates, records: pd.DataFrame, endpoint: list[str]
) -> dict[Pattern, _Strength]:
    """Each pattern's measure in the data and in the replicates, and whether it is a misfit."""
    if not patterns:
        return {}
    run = run_of(replicates)
    group, subjects = subject_groups(records, endpoint)
    labels = [tuple(row) for row in subjects[endpoint].to_numpy()]
    endpoints = list(dict.fromkeys(labels))
    endpoint_of_group = np.array([endpoints.index(label) for label in labels])
    pred = records["PRED"].to_numpy()

    def measure(predict: _Predictor, y: np.ndarray, side: np.ndarray) -> Strengths:
        errors = np.where(side == 0, y - predict(y, side), np.nan)
        return strengths(errors[None], group, endpoint_of_group)

    rows = {}
    for prediction in dict.fromkeys(pattern.prediction for pattern in patterns):
        own = [pattern for pattern in patterns if pattern.prediction == prediction]
        cells = [endpoints.index(one.endpoint) for one in own], [list(MEASURES).index(one.kind) for one in own]
        refits = prediction == "IPRED" and bool(run.model.effects.names)
        predict = _refitted(run.model, run.study) if refits else lambda y, side: pred
        # Each refit is a search of its own, and a thread lets a CPU's core take one. PRED is not worth a thread.
        devices = workers() if refits else workers(threads=1)
        standing = np.ones(len(own), bool)
        for found in _in_stages(functools.partial(measure, predict), run, devices):
            # A few replicates do not clear a pattern that is stronger than in any of them.
            undecided = ~(found[1:] >= found[:1]).any(axis=0) & (len(found) <= _STAGES[-1])
            standing &= (_beyond(found) | undecided)[cells]
            if not standing.any():
                break
        for pattern, values, misfit in zip(own, found[:, *cells].T, standing, strict=True):
            others = pd.Series(values[1:])
            rows[pattern] = _Strength(values[0], others.median(), others.max(), len(others), bool(misfit))
    return rows


def _in_stages(
    measure: Callable[[np.ndarray, np.ndarray], Strengths], run: Run, devices: Sequence[jax.Device | None]
) -> Iterator[Strengths]:
    """The strengths in the observed data, followed by those in the replicates that each of the ``_STAGES`` has."""
    study, limits = run.study, run.study.design.known_limits()
    datasets = itertools.chain(
        [(np.asarray(study.dv, float), np.asarray(study.censored))],
        (censor(y, limits) for tile in in_order(run, run.source.size) for y in tile),
    )

    def measure_next(count: int) -> Strengths:
        stage = [(np.asarray(y), np.asarray(side)) for y, side in itertools.islice(datasets, count)]
        return run_tiles(lambda i: measure(*stage[i]), count=count, tile=1, devices=devices, progress=False)

    found = measure_next(1 + _STAGES[0])
    yield found
    for count in _STAGES[1:]:
        found = np.concatenate([found, measure_next(1 + count - len(found))])
        yield found


def _beyond(found: Strengths) -> Bool[np.ndarray, "endpoint measure"]:
    """Whether each of the observed strengths, in SDs, has few rivals among the replicates' own highest.

    Taking each replicate's highest allows for the number of patterns and endpoints. The observed data count in the
    mean and the SD, so that under the model all data sets are exchangeable.
    """
    values = np.ma.masked_invalid(found)
    z = ((values - values.mean(axis=0)) / values.std(axis=0)).filled(-np.inf)
    return (z[1:].max(axis=(1, 2))[:, None, None] >= z[:1]).sum(axis=0) <= _RIVALS


def _refitted(model: Model, study: Study) -> _Predictor:
    """IPRED in any data set, by the program that ``estimate_effects`` has compiled.

    The observed data go through it too, so the comparison is fair wherever the caller's effects came from.
    """
    starts = usual_starts(len(model.effects.names))
    observed = posterior_for(model, study, starts.shape[1])

    def ipred(y: np.ndarray, side: np.ndarray) -> Float[np.ndarray, " observation"]:
        posterior = dataclasses.replace(
            observed, y=y[:, None], censored=side[:, None] if study.design.has_limits else None
        )
        return np.asarray(mode_search(posterior)(starts).at_mode.ipred, float)

    return ipred
