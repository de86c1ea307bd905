"""The simulated bands of the npde plots, from the scores of the calibrated test."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxvpc._numerics.quantiles import column_quantiles
from jaxvpc.checks.npde.tests import Ranks
from jaxvpc.grouping.bin_rules import EqualCount
from jaxvpc.grouping.binning import Groups, bin_observations
from jaxvpc.summaries.curves import BinLayout
from jaxvpc.summaries.normality import normal_scores

_PERCENTILES = np.array([5, 50, 95])
_QUANTILES, _MOST_BINS = 200, 10


def bands(
    ranks: Ranks,
    used: Bool[np.ndarray, " observation"],
    bins: Groups,
    mean: Float[np.ndarray, " observation"],
    level: float,
) -> dict[str, pd.DataFrame]:
    scores = normal_scores(ranks.shape[1]).astype(np.float32)[ranks.T]
    tail, size = (1 - level) / 2, int(used.sum())

    def summary(values: np.ndarray) -> pd.DataFrame:
        values = values.reshape(len(values), -1)
        rows = np.r_[values[:1], column_quantiles(values[1:], np.array([tail, 0.5, 1 - tail]))]
        return pd.DataFrame(rows.T, columns=["observed", "lower", "median", "upper"])

    def curves(groups: Groups, used: np.ndarray) -> pd.DataFrame:
        kept, index = np.unique(np.r_[-1, np.where(used, groups.index, -1)], return_inverse=True)
        groups = Groups(groups.table.iloc[kept[1:]], index[1:] - 1)
        values = BinLayout(groups.order, groups.bounds, _PERCENTILES / 100).curves(scores, None).percentiles
        rows = groups.table.iloc[np.repeat(np.arange(len(groups.table)), len(_PERCENTILES))].reset_index(drop=True)
        return rows.assign(percentile=np.tile(_PERCENTILES, len(groups.table))).join(summary(np.asarray(values)))

    ordered, expected = np.sort(scores[:, used], axis=1), normal_scores(size)
    places = np.unique(np.searchsorted(expected, np.linspace(expected[0], expected[-1], _QUANTILES)).clip(0, size - 1))
    edges = np.linspace(-3.75, 3.75, 16)
    counts = np.diff([np.searchsorted(row, edges) for row in ordered]).astype(float)
    whole, known = Groups(pd.DataFrame(index=[0]), np.zeros(len(used), int)), used & ~np.isnan(mean)
    by_mean = bin_observations(None, mean, whole, known, EqualCount(int(np.clip(size // 25, 1, _MOST_BINS))))
    return {
        "quantiles": summary(ordered[:, places]).assign(x=expected[places]),
        "histogram": summary(counts).assign(left=edges[:-1], right=edges[1:]),
        "x": curves(bins, used),
        "mean": curves(by_mean, known),
    }
