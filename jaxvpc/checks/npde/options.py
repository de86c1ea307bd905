"""The options of npde, and the plan that follows from them and the design."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from jaxvpc.checks.npde.records import RecordPlan, endpoints_of, identifiers_of, seed_of
from jaxvpc.checks.result import require_level
from jaxvpc.errors import require_choice
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.binning import Groups, bin_observations
from jaxvpc.grouping.selection import Selection, as_names, select
from jaxvpc.simulation.run import Run
from jaxvpc.summaries.whitening import Decorrelation

Replacement = Literal["cdf", "omit", "loq", "ipred", "ppred"]
"""What stands for a censored value."""
_MOST_LABELS = 20


@dataclass(frozen=True, kw_only=True, eq=False)
class NPDEOptions:
    """``npde`` says what each means."""

    x: str = "TIME"
    bins: Bins = "auto"
    covariates: str | Sequence[str] | None = None
    where: Selection = None
    decorrelation: Decorrelation = "cholesky"
    censoring: Replacement = "cdf"
    level: float = 0.95
    key: Array | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "covariates", self.covariate_names)
        for name in ("bins", "where"):  # The caller's arrays and lists may go on to change.
            object.__setattr__(self, name, copy.deepcopy(getattr(self, name)))
        require_choice("decorrelation", self.decorrelation, get_args(Decorrelation))
        require_choice("censoring", self.censoring, get_args(Replacement))
        require_level(self.level)
        seed_of(self.key)  # Refuses a wrong one now.

    @property
    def covariate_names(self) -> tuple[str, ...]:
        """The covariates, each once."""
        return as_names(self.covariates, ())


@dataclass(frozen=True, kw_only=True, eq=False)
class NPDESettings(NPDEOptions):
    """The arguments of ``npde``, and what the replicates were."""

    covariates: tuple[str, ...] = ()
    count: int
    target: str


class NPDEPlan(RecordPlan):
    """How the records are grouped for whitening and for the tests."""

    profile: Int[np.ndarray, " observation"]
    """A number for each subject's records of one endpoint, which are whitened together."""
    x: Float[np.ndarray, " observation"]
    bins: Groups
    contrasts: tuple[Float[np.ndarray, "_contrast observation"], ...]
    """For each covariate: the ranks of a number, or an indicator for each label."""


def plan_npde(options: NPDEOptions, run: Run) -> NPDEPlan:
    """Choose, group and bin the records."""
    columns, design = run.columns, run.study.design
    table, used, endpoints = design.observations, select(columns, options.where), endpoints_of(columns)
    x = table.complete(options.x, "for the bins", rows=used)
    for name in options.covariate_names:
        columns.require_design(name)
    return NPDEPlan(
        chosen=np.flatnonzero(used),
        identifiers=identifiers_of(columns),
        endpoints=endpoints,
        profile=design.subject * len(endpoints.table) + endpoints.index,
        x=x,
        contrasts=tuple(_contrasts(table.require_filled(name, "for its test")) for name in options.covariate_names),
        bins=bin_observations(table, x, endpoints, used, options.bins),
    )


def _contrasts(column: pd.Series) -> Float[np.ndarray, "contrast observation"]:
    if pd.api.types.is_numeric_dtype(column):
        return column.rank().to_numpy(float)[None]
    codes, labels = pd.factorize(column)
    if len(labels) > _MOST_LABELS:
        raise ValueError(f"The covariate {column.name} has {len(labels):,} labels, and a test takes {_MOST_LABELS}.")
    return (codes == np.arange(len(labels))[:, None]).astype(float)
