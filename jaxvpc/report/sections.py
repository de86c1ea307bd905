"""The checks in a report, and what is said of each."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxvpc._numerics.capacity import cores
from jaxvpc._numerics.unstable import chosen_device, thread_pool
from jaxvpc.checks.drivers.sensitivity import sensitivity
from jaxvpc.checks.drivers.targets import compare_targets
from jaxvpc.checks.individuals.estimates import estimate_effects
from jaxvpc.checks.individuals.predictions import compare_predictions
from jaxvpc.checks.npde.result import npde
from jaxvpc.checks.statistics.moments import SD
from jaxvpc.checks.vpc.check import vpc
from jaxvpc.importers.nonmem.read import NonmemRun
from jaxvpc.simulation.replicates import Replicates, host_driver, run_of
from jaxvpc.simulation.runtime.tiles import with_own_settings

_FOR_SENSITIVITIES = 256
"""A mean derivative needs fewer replicates than a band's edge does."""


@dataclass(frozen=True)
class Topic:
    title: str
    shows: str
    cannot: str
    by_endpoint: bool = False
    """It has a plot for each endpoint."""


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
        by_endpoint=True,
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
        by_endpoint=True,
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


def run_checks(
    replicates: Replicates, run: NonmemRun | None, statistic: Any, correction: Any, stratify: Any, **axis: Any
) -> Iterator[tuple[str, Future[Any]]]:
    """In the order of ``TOPICS``. They run side by side, since most of their time goes on compiling."""

    def corrected() -> Any:
        logs = (run is not None and run.logarithmic) or bool(np.any(replicates.pred < 0))
        kind: Any = correction or ("log-prediction" if logs else "prediction")
        return vpc(replicates, stratify=stratify, correction=kind, **axis)

    def effects() -> Any:
        return started["shrinkage"].result() if model().effects.names else None

    def model() -> Any:
        return run_of(replicates).simulated("Individual estimates").model

    def slopes() -> Any:
        curves = started["vpc" if started["pcvpc"].exception() else "pcvpc"].result()
        return sensitivity(replicates[:_FOR_SENSITIVITIES], curves, parameters=run.free if run else None)

    # Each waits only for those above it.
    jobs: dict[str, Callable[[], Any]] = {
        "vpc": lambda: vpc(replicates, stratify=stratify, **axis),
        "shrinkage": lambda: estimate_effects(model(), replicates.study),
        "pcvpc": corrected,
        "npde": lambda: npde(replicates, **axis),
        "sensitivities": slopes,
        "targets": lambda: compare_targets(replicates, statistic or SD(), eta=effects()),
        "predictions": lambda: compare_predictions(replicates, eta=effects()),
    }
    started: dict[str, Future[Any]] = {}
    pool = thread_pool(1 if host_driver(run_of(replicates)).shared else min(cores(), 4))
    try:
        for name, job in jobs.items():
            started[name] = pool.submit(with_own_settings(job, chosen_device()))
        yield from ((name, started[name]) for name in TOPICS)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
