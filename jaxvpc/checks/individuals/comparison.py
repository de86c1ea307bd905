"""The result of ``compare_predictions``."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxvpc.checks.individuals.estimates import with_label
from jaxvpc.checks.result import Result
from jaxvpc.errors import listing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CAUTION = "IPRED was fitted to these same data, so its closer fit is no validation."


@dataclass(frozen=True, repr=False, eq=False)
class PredictionComparison(Result):
    """The errors of PRED and IPRED. A signed error is positive where the observation is higher than the prediction.

    Attributes:
        records: Each record's DV, PRED, IPRED, errors and residuals.
        pooled: For each endpoint and prediction, the mean errors over all subjects.
        subjects: Each subject's mean errors, and its longest run of one sign.
        censored: The censored records, with the probability of that censoring given IPRED. They have no errors.
        audit: The records on which given error columns fail; None if there were no such columns.
        unmatched: With tables, the keys that some table lacks.
        findings: Notes, the audit, and patterns in the errors. With a model, only the patterns that are beyond its own
            replicates: misfits.
        endpoint: The column that tells endpoints apart, if there are several.
        descriptions: With a model, the patterns that are no misfit.
        patterns: With a model, each pattern's strength in the data and in the replicates.
        label: The model's label.
    """

    records: pd.DataFrame
    pooled: pd.DataFrame
    subjects: pd.DataFrame
    censored: pd.DataFrame
    audit: pd.DataFrame | None
    unmatched: pd.DataFrame | None
    findings: tuple[str, ...]
    endpoint: str | None
    descriptions: tuple[str, ...] = ()
    patterns: pd.DataFrame | None = None
    label: str | None = None

    def to_frame(self) -> pd.DataFrame:
        """The comparison as a table.

        Returns:
            A copy of ``records``.
        """
        return self.records.copy()

    def plot(
        self,
        *,
        ax: "Sequence[Axes] | np.ndarray | None" = None,
        log: bool = False,
        unit: str = "",
        endpoint: Hashable = None,
    ) -> "Figure":
        """DV against PRED and IPRED, and the signed errors against prediction and time.

        Args:
            ax: Six Axes. By default a new figure is made.
            log: Whether the values go on logarithmic axes.
            unit: That of DV, for the labels.
            endpoint: Which endpoint to show, if there are several.

        Returns:
            The figure.
        """
        from jaxvpc.plots.predictions import plot_agreement

        records = self._records_of(endpoint)
        title = [with_label("PRED and IPRED on the same records", self.label), CAUTION]
        return plot_agreement(records[records["CENS"] == 0], title, ax, log, unit)

    def plot_subjects(
        self,
        *,
        page: int = 1,
        per_page: int = 12,
        ax: "Axes | Sequence[Axes] | np.ndarray | None" = None,
        log: bool = False,
        unit: str = "",
        endpoint: Hashable = None,
    ) -> "Figure":
        """One page of subjects' DV, PRED and IPRED over time. The title gives the number of pages.

        Args:
            page: Which page, counted from 1.
            per_page: The subjects on each.
            ax: One Axes for each subject on the page. By default a new figure is made.
            log, unit, endpoint: As for ``plot``.

        Returns:
            The figure.
        """
        from jaxvpc.plots.predictions import plot_traces

        title = with_label("Subjects", self.label)
        return plot_traces(self._records_of(endpoint), page, per_page, title, CAUTION, ax, log, unit)

    def _records_of(self, endpoint: Hashable) -> pd.DataFrame:
        if self.endpoint is None:
            return self.records
        labels = self.records[self.endpoint]
        if not (labels == endpoint).any():
            raise ValueError(f"Choose one {self.endpoint} with endpoint=: {listing(labels.unique())}.")
        return self.records[labels == endpoint]

    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        title = with_label("Errors of PRED and IPRED: DV minus the prediction", self.label)
        return [title, *self.findings, *self.descriptions, CAUTION], self.pooled
