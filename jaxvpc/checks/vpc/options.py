"""The options of a VPC."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from jaxvpc._numerics.quantiles import Method
from jaxvpc.checks.result import require_level
from jaxvpc.errors import require_choice
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.grouping.selection import Selection
from jaxvpc.study.study import Study

Correction = Literal["prediction", "log-prediction"]
Convention = Literal["tidyvpc", "psn"]
Reference = Mapping[str, float] | Study


@dataclass(frozen=True, kw_only=True, eq=False)
class VPCOptions:
    """``vpc`` says what each means."""

    x: str = "TIME"
    bins: Bins = "auto"
    stratify: str | Sequence[str] | None = None
    where: Selection = None
    percentiles: Sequence[float] = (5, 50, 95)
    level: float = 0.95
    correction: Correction | None = None
    lower_bound: float = 0.0
    variability: bool = False
    reference: Reference | None = None
    categories: object = None
    quantile_method: Method | None = None
    convention: Convention = "tidyvpc"
    pool_endpoints: bool = False

    def __post_init__(self) -> None:
        tidied: dict[str, object] = {
            "percentiles": tuple(np.unique(np.asarray(self.percentiles, float)).tolist()),
            "lower_bound": float(self.lower_bound),
        }
        if self.correction is None and (self.variability or self.reference is not None):
            tidied["correction"] = "prediction"
        for name in ("bins", "stratify", "where", "categories"):  # The caller's arrays and lists may go on to change.
            tidied[name] = copy.deepcopy(getattr(self, name))
        for name, value in tidied.items():
            object.__setattr__(self, name, value)

        require_choice("correction", self.correction, (None, *get_args(Correction)))
        require_choice("quantile_method", self.quantile_method, (None, "linear", "weibull", "psn"))
        require_choice("convention", self.convention, get_args(Convention))
        percentiles = np.array(self.percentiles)
        if not percentiles.size or not ((percentiles >= 0) & (percentiles <= 100)).all() or percentiles.max() < 1:
            raise ValueError(f"percentiles={self.percentiles} must be on a scale of 0 to 100, as in (5, 50, 95).")
        require_level(self.level)
        if self.lower_bound != 0 and (self.correction != "prediction" or not np.isfinite(self.lower_bound)):
            raise ValueError('lower_bound= takes a finite number, and goes with correction="prediction".')

    @property
    def method(self) -> Method:
        """The rule for quantiles, with the convention's own as the default."""
        return self.quantile_method or ("psn" if self.convention == "psn" else "linear")


@dataclass(frozen=True, kw_only=True, eq=False)
class VPCSettings(VPCOptions):
    """The arguments of ``vpc``, and what the replicates were."""

    stratify: tuple[str, ...] = ()
    """With the column of the endpoints in front, unless those are pooled."""
    count: int
    target: str
