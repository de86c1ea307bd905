"""The categories of a VPC of levels or counts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxvpc.errors import listing
from jaxvpc.simulation.replicates import Replicates

MAX_CATEGORIES = 20
_EXAMINED = 100
Ranges = list[tuple[float, float]]


class Categories(NamedTuple):
    labels: Shaped[np.ndarray, "observation category"]
    """Empty where a record has fewer categories, or none."""
    limits: Float[np.ndarray, "observation category 2"]

    def ranges(self, order: Int[np.ndarray, " used"]) -> Float[np.ndarray, "category 2 used"] | None:
        return None if np.isnan(self.limits).all() else self.limits[order].transpose(1, 2, 0)


def find_categories(replicates: Replicates, given: Any, *, pooled: bool) -> Categories:
    observations, column = replicates.study.design.observations, replicates.source.endpoint
    size = len(observations.frame)
    endpoint = np.zeros(size) if column is None else observations.frame[column].to_numpy()
    groups: dict[Any, np.ndarray] = (
        {label: endpoint == label for label in dict.fromkeys(endpoint.tolist())} if column else {None: endpoint == 0}
    )
    if isinstance(given, Mapping) and (unknown := set(given) - set(groups)):
        raise ValueError(
            f"categories= has {listing(map(repr, unknown))}; the endpoints are {listing(map(repr, groups))}."
        )
    found = {}
    for label, rows in groups.items():
        own = given.get(label) if isinstance(given, Mapping) else given
        levels = replicates.source.levels(int(rows.argmax()))
        if own is True or (own is None and levels is not None):
            found[label] = [(level, level) for level in levels] if levels else _from_replicates(replicates, rows)
        else:
            found[label] = [] if own is None or own is False else _as_ranges(own)
    if pooled and len({tuple(ranges) for ranges in found.values()}) > 1:
        raise ValueError("Endpoints with different categories cannot be pooled.")

    width = max(1, *map(len, found.values()))
    labels, limits = np.full((size, width), "", object), np.full((size, width, 2), np.nan)
    dv = np.asarray(replicates.study.dv)
    for label, ranges in found.items():
        for index, (low, high) in enumerate(ranges):
            name = f"{low:g}" if low == high else f"{low:g} or more" if high == np.inf else f"{low:g} to {high:g}"
            labels[groups[label], index], limits[groups[label], index] = name, (low, high)
    within = ((dv[:, None] >= limits[..., 0]) & (dv[:, None] <= limits[..., 1])).any(axis=1)
    observations.refuse(
        (labels[:, 0] != "") & ~within & ~np.isnan(dv),
        lambda i: f"DV is {dv[i]:g}, which is in none of the categories: {listing(filter(None, labels[i]), 20)}.",
    )
    return Categories(labels, limits)


def _as_ranges(given: Any) -> Ranges:
    try:
        table = np.array([np.broadcast_to(np.asarray(entry, float), 2) for entry in given])
    except (TypeError, ValueError):
        table = np.zeros((0, 2))
    if (
        not 0 < len(table) <= MAX_CATEGORIES
        or not (table[:, 0] <= table[:, 1]).all()
        or (table[1:, 0] <= table[:-1, 1]).any()
    ):
        raise ValueError(
            f"categories={given!r} must be up to {MAX_CATEGORIES} increasing values or (least, greatest) pairs that "
            'do not overlap, as in [0, 1, (2, 4), (5, float("inf"))].'
        )
    return [(low, high) for low, high in table.tolist()]


def _from_replicates(replicates: Replicates, rows: np.ndarray) -> Ranges:
    """Each value if there are few, and otherwise ranges of counts that hold about a fifth each."""
    values = replicates.head(_EXAMINED)[:, rows]
    if (values != np.round(values)).any():
        raise ValueError("The simulated values are not whole numbers, so give the categories themselves.")
    starts = np.unique(values)
    if len(starts) > 6:
        starts = np.union1d(starts[:1], np.quantile(values, [0.2, 0.4, 0.6, 0.8], method="inverted_cdf") + 1)
    counted = len(np.unique(values)) > 6 or replicates.source.levels(int(rows.argmax())) is not None
    if not counted:
        return [(value, value) for value in starts.tolist()]
    return list(zip([min(starts[0], 0.0), *starts[1:].tolist()], [*(starts[1:] - 1).tolist(), np.inf], strict=True))
