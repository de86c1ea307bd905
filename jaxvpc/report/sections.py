"""The checks in a report, and what is said of each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from jaxvpc._numerics.capacity import cores
from jaxvpc._numerics.unstable import chosen_device, thread_pool
from jaxvpc.checks.base import Check
from jaxvpc.checks.drivers.check import check
from jaxvpc.checks.drivers.evidence import CheckLike
from jaxvpc.checks.drivers.sensitivity import sensitivity
from jaxvpc.checks.drivers.targets import compare_targets
from jaxvpc.checks.individuals.estimates import EffectEstimates, estimate_effects
from jaxvpc.checks.individuals.predictions import compare_predictions
from jaxvpc.checks.npde.check import npde
from jaxvpc.checks.result import Result
from jaxvpc.checks.statistics.moments import SD
from jaxvpc.checks.vpc.check import vpc
from jaxvpc.checks.vpc.options import Correction
from jaxvpc.checks.vpc.result import VPC
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.importers.nonmem.read import NonmemRun
from jaxvpc.model.model import Model
from jaxvpc.simulation.replicates import Replicates, host_driver, run_of
from jaxvpc.simulation.runtime.tiles import with_own_settings

_FOR_SENSITIVITIES = 256
"""A mean derivative needs fewer replicates than a band's edge does."""
_SHOWN_BY_ANY = "Whether this summary of the data lies where those of simulated studies do."
_HIDDEN_FROM_ANY = "A misfit that leaves this summary unchanged."


@dataclass(frozen=True)
class Topic:
    """A section's heading, and the words that tell its reader what it can and cannot show."""

    title: str
    shows: str
    cannot: str


TOPICS = {
    "vpc": Topic(
        "Visual predictive check",
        "Whether percentiles of the data lie where those of simulated studies do. The outer band holds for all bins at "
        "once, so a true model leaves it in about one study in twenty.",
        "Whether individuals are well described. Differences in dose or covariates within a bin can hide a misfit.",
    ),
    "pcvpc": Topic(
        "Prediction-corrected VPC",
        "The same, with each value moved to its bin's typical prediction, which removes known differences in dose and "
        "covariates.",
        "Real concentrations: do not read a dose or a target from its y axis.",
    ),
    "npde": Topic(
        "npde",
        "Where each observation lies among its own simulations, once a subject's records are decorrelated. Under a "
        "true model they are close to standard normal, with no trend.",
        "Which part of the model is wrong, or whether a misfit is large enough to matter.",
    ),
    "targets": Topic(
        "The two targets",
        "One statistic against new subjects (population) and against these subjects (conditional). A mismatch on the "
        "left alone points to the effects or covariates; on both sides, to the structure or the residual error.",
        "That the model is right: the conditional effects were fitted to these data, so that side has no p-value.",
    ),
    "predictions": Topic(
        "PRED and IPRED",
        "How far each observation is from the typical subject's prediction (PRED) and from its own subject's (IPRED). "
        "A pattern is called a misfit only where it is stronger than in the model's own replicates.",
        "How well new data would be predicted. With few samples a subject, IPRED fits closely under a wrong model too.",
    ),
    "shrinkage": Topic(
        "Shrinkage",
        "How much narrower the individual estimates are than the model's distribution. Above about 30%, plots of "
        "effects or of IPRED say little.",
        "A fault of the model. It mostly measures how little each subject's data say.",
    ),
    "sensitivities": Topic(
        "Sensitivities",
        "Which parameter would move which part of the VPC, and the change in each alone that would best close the gap.",
        "The result of a refit. The changes are linearised, and take no account of the other parameters.",
    ),
}


@dataclass(frozen=True)
class Request:
    """The arguments of ``write_report`` that decide its checks."""

    x: str
    bins: Bins
    stratify: str | Sequence[str] | None
    correction: Correction | None
    statistic: CheckLike | None
    checks: Mapping[str, Check]
    run: NonmemRun | None


def run_checks(replicates: Replicates, request: Request) -> Iterator[tuple[str, Topic, Future[Result]]]:
    """Each section's name, topic and result: those of ``TOPICS``, and then the user's own checks.

    They run side by side, since most of their time goes on compiling.
    """
    x, bins, stratify, imported = request.x, request.bins, request.stratify, request.run
    run, started = run_of(replicates), dict[str, Future[Result]]()

    def corrected() -> Result:
        logarithms = (imported is not None and imported.logarithmic) or bool(np.any(replicates.pred < 0))
        kind: Correction = request.correction or ("log-prediction" if logarithms else "prediction")
        return vpc(replicates, x=x, bins=bins, stratify=stratify, correction=kind)

    def model() -> Model:
        return run.simulated("Individual estimates").model

    def effects() -> EffectEstimates | None:
        return cast(EffectEstimates, started["shrinkage"].result()) if model().effects.names else None

    def slopes() -> Result:
        curves = cast(VPC, started["vpc" if started["pcvpc"].exception() else "pcvpc"].result())
        return sensitivity(replicates[:_FOR_SENSITIVITIES], curves, parameters=imported.free if imported else None)

    # Each waits only for those above it.
    jobs: dict[str, Callable[[], Result]] = {
        "vpc": lambda: vpc(replicates, x=x, bins=bins, stratify=stratify),
        "shrinkage": lambda: estimate_effects(model(), replicates.study),
        "pcvpc": corrected,
        "npde": lambda: npde(replicates, x=x, bins=bins),
        "sensitivities": slopes,
        "targets": lambda: compare_targets(replicates, request.statistic or SD(), eta=effects()),
        "predictions": lambda: compare_predictions(replicates, eta=effects()),
    }
    topics = dict(TOPICS)
    for number, (title, own) in enumerate(request.checks.items(), 1):
        jobs[f"check-{number}"] = partial(check, replicates, own)
        topics[f"check-{number}"] = Topic(title, _SHOWN_BY_ANY, _HIDDEN_FROM_ANY)
    pool = thread_pool(1 if host_driver(run).shared else min(cores(), 4))
    try:
        for name, job in jobs.items():
            started[name] = pool.submit(with_own_settings(job, chosen_device()))
        yield from ((name, topic, started[name]) for name, topic in topics.items())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
