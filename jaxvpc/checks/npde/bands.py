"""The simulated bands of the npde plots, from the scores that the tests rank."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, UInt

from jaxvpc._numerics.quantiles import column_quantiles
from jaxvpc.grouping.bin_rules import EqualCount
from jaxvpc.grouping.binning import Groups, bin_observations
from jaxvpc.plots.npde import NPDEBands
from jaxvpc.summaries.curves import BinLayout
from jaxvpc.summaries.normality import normal_scores

Scores = Float[np.ndarray, "dataset observation"]
_PERCENTILES = np.array([5, 50, 95])
_HISTOGRAM_EDGES = np.linspace(-3.75, 3.75, 16)
_MOST_POINTS = 200
"""Of the Q–Q plot."""
_MOST_BINS, _LEAST_IN_BIN = 10, 25
"""Along the predicted mean."""


def bands(
    ranks: UInt[np.ndarray, "observation dataset"],
    used: Bool[np.ndarray, " observation"],
    bins: Groups,
    mean: Float[np.ndarray, " observation"],
    level: float,
) -> NPDEBands:
    """The tables behind the four plots of these records. The observed data are the first data set."""
    # A record that has no rank is not used, so whichever score it is clipped to does not matter.
    scores = normal_scores(ranks.shape[1]).astype(np.float32).take(ranks.T, mode="clip")
    size = int(used.sum())
    ordered, expected = np.sort(scores[:, used], axis=1), normal_scores(size)
    evenly = np.linspace(expected[0], expected[-1], _MOST_POINTS)
    points = np.unique(np.searchsorted(expected, evenly).clip(0, size - 1))
    counts = np.diff([np.searchsorted(row, _HISTOGRAM_EDGES) for row in ordered]).astype(float)

    one_stratum, has_mean = Groups(pd.DataFrame(index=[0]), np.zeros(len(used), int)), used & ~np.isnan(mean)
    rule = EqualCount(int(np.clip(size // _LEAST_IN_BIN, 1, _MOST_BINS)))
    return NPDEBands(
        quantiles=_ranges(ordered[:, points], level).assign(x=expected[points]),
        histogram=_ranges(counts, level).assign(left=_HISTOGRAM_EDGES[:-1], right=_HISTOGRAM_EDGES[1:]),
        over_x=_curves(scores, bins, used, level),
        over_mean=_curves(scores, bin_observations(None, mean, one_stratum, has_mean, rule), has_mean, level),
    )


def _ranges(values: Float[np.ndarray, "dataset cell"], level: float) -> pd.DataFrame:
    """A row for each cell, with the observed value and the replicates' median and central range."""
    tail = (1 - level) / 2
    rows = np.r_[values[:1], column_quantiles(values[1:], np.array([tail, 0.5, 1 - tail]))]
    return pd.DataFrame(rows.T, columns=["observed", "lower", "median", "upper"])


def _curves(scores: Scores, bins: Groups, used: Bool[np.ndarray, " observation"], level: float) -> pd.DataFrame:
    """The ranges of the scores' percentiles, in each bin that holds a used record."""
    # Number those bins afresh. The -1 in front keeps the records that are left out at -1.
    kept, index = np.unique(np.r_[-1, np.where(used, bins.index, -1)], return_inverse=True)
    bins = Groups(bins.table.iloc[kept[1:]], index[1:] - 1)
    values = np.asarray(BinLayout(bins.order, bins.bounds, _PERCENTILES / 100).curves(scores, None).percentiles)
    rows = bins.table.iloc[np.repeat(np.arange(len(bins.table)), len(_PERCENTILES))].reset_index(drop=True)
    rows = rows.assign(percentile=np.tile(_PERCENTILES, len(bins.table)))
    return rows.join(_ranges(values.reshape(len(values), -1), level))
