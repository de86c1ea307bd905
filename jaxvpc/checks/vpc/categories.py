"""The categories of a VPC of levels or counts."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc._numerics.either import Either, namespace
from jaxvpc._numerics.quantiles import column_quantiles
from jaxvpc.errors import listing
from jaxvpc.simulation.run import Run
from jaxvpc.study.censoring import Limits

MAX_CATEGORIES = 20
_EXAMINED, _MOST_FOUND = 100, 6
"""Categories that are not given are found in this many replicates, and number at most this many."""
Spans = Float[Either, "_category 2"]
"""The least and the greatest value in each category of one endpoint."""
CategoryEnds = Float[Either, "observation category"]
_MARGIN = 1e-6
"""A relative step that float32 can tell from none."""


class Categories(NamedTuple):
    labels: Shaped[np.ndarray, "observation category"]
    """Empty where a record has fewer categories, or none."""
    limits: Float[Either, "observation category 2"]
    """NaN where the label is empty."""

    def censored_at(self, limits: Limits) -> "Categories":
        """The same categories, for values that are -∞ or ∞ where they are censored.

        All that is known of a value below its limit is that it lies there. So the last category that starts below the
        limit, or else at it, takes all such values, and no other takes any. Likewise above.
        """
        xp, low, high = namespace(self.limits), self.limits[..., 0], self.limits[..., 1]
        low, high = _open_below(low, high, limits.lower[:, None])
        high, low = (-x for x in _open_below(-high, -low, -limits.upper[:, None]))
        return self._replace(limits=xp.stack([low, high], axis=-1))

    def ranges(self, order: Int[np.ndarray, " used"]) -> Float[Either, "category 2 used"] | None:
        """As ``BinLayout`` takes them."""
        return self.limits[order].transpose(1, 2, 0) if (self.labels != "").any() else None


def _open_below(
    low: CategoryEnds, high: CategoryEnds, limit: Float[np.ndarray, "observation 1"]
) -> tuple[CategoryEnds, CategoryEnds]:
    xp, limited = namespace(low, high), np.isfinite(limit)
    last_start = xp.where(low < limit, low, -np.inf).max(axis=1, keepdims=True)
    takes_all = xp.where((low < limit).any(axis=1, keepdims=True), low == last_start, low == limit)
    just_below = np.where(limited, limit - _MARGIN * np.maximum(np.abs(limit), _MARGIN), -np.inf)
    return xp.where(takes_all & limited, -np.inf, xp.maximum(low, limit)), xp.maximum(high, just_below)


def find_categories(run: Run, given: object, *, pooled: bool) -> Categories:
    """Each record's categories: those ``given``, the model's levels, or ranges that suit the replicates' counts."""
    observations, column = run.study.design.observations, run.source.endpoint
    size = len(observations.frame)
    endpoints: dict[Hashable, Bool[np.ndarray, " observation"]] = {None: np.ones(size, bool)}
    if column is not None:
        values = observations.frame[column].to_numpy()
        endpoints = {label: values == label for label in dict.fromkeys(values.tolist())}
    if isinstance(given, Mapping) and (unknown := set(given) - set(endpoints)):
        raise ValueError(
            f"categories= has {listing(map(repr, unknown))}; the endpoints are {listing(map(repr, endpoints))}."
        )
    found = [
        _spans(run, given.get(label) if isinstance(given, Mapping) else given, rows)
        for label, rows in endpoints.items()
    ]
    if pooled:
        for spans in found[1:]:
            differ = len(spans) != len(found[0]) or ((spans != found[0]) & (spans == spans)).any()
            run.refuse_if(differ, "Endpoints with different categories cannot be pooled.")

    xp, width = namespace(*found), max(1, *map(len, found))
    labels, limits = np.full((size, width), "", object), np.full((size, width, 2), np.nan)
    for rows, spans in zip(endpoints.values(), found, strict=True):
        labels[rows, : len(spans)] = _names(spans)
        filled = xp.concatenate([spans, np.full((width - len(spans), 2), np.nan)])
        limits = xp.where(rows[:, None, None], filled[None], limits)
    categories = Categories(labels, limits)
    if (labels != "").any():
        _require_within(run, categories)
    return categories


def _require_within(run: Run, categories: Categories) -> None:
    labels, limits = categories
    dv = namespace(run.dv, limits).asarray(run.dv, dtype=float)
    within = ((dv[:, None] >= limits[..., 0]) & (dv[:, None] <= limits[..., 1])).any(axis=1)
    outside = (labels[:, 0] != "") & ~within & ~namespace(dv).isnan(dv)
    if not is_concrete(outside):
        run.refuse_if(outside.any(), "An observed value is in none of the categories.")
        return
    run.study.design.observations.refuse(
        np.asarray(outside),
        lambda i: f"DV is {dv[i]:g}, which is in none of the categories: {listing(filter(None, labels[i]), 20)}.",
    )


def _spans(run: Run, given: object, rows: Bool[np.ndarray, " observation"]) -> Spans:
    levels = run.source.levels(int(rows.argmax()))
    if given is True or (given is None and levels is not None):
        return _as_spans(levels, most=None) if levels else _from_replicates(run, rows, are_counts=levels is not None)
    return np.zeros((0, 2)) if given is None or given is False else _as_spans(given, most=MAX_CATEGORIES)


def _names(spans: Spans) -> list[str]:
    if not is_concrete(spans):
        return [f"category {place + 1}" for place in range(len(spans))]
    return [
        f"{low:g}" if low == high else f"{low:g} or more" if high == np.inf else f"{low:g} to {high:g}"
        for low, high in spans.tolist()
    ]


def _as_spans(given: object, most: int | None) -> Spans:
    try:
        entries = given if isinstance(given, Iterable) else ()
        table = np.array([np.broadcast_to(np.asarray(entry, float), 2) for entry in entries]).reshape(-1, 2)
    except (TypeError, ValueError):
        table = np.zeros((0, 2))
    in_order = (table[:, 0] <= table[:, 1]).all() and (table[1:, 0] > table[:-1, 1]).all()
    if most is not None and not (0 < len(table) <= most and in_order):
        raise ValueError(
            f"categories={given!r} must be up to {MAX_CATEGORIES} increasing values or (least, greatest) pairs that "
            'do not overlap, as in [0, 1, (2, 4), (5, float("inf"))].'
        )
    return table


def _from_replicates(run: Run, rows: Bool[np.ndarray, " observation"], *, are_counts: bool) -> Spans:
    """Each value if there are few, and otherwise ranges of counts that hold about a fifth each.

    Traced replicates give ``_MOST_FOUND`` rows whatever they hold. The spare ones are NaN, and no value falls in them.
    """
    values = run.head(_EXAMINED).values()[:, np.flatnonzero(rows)].reshape(-1)
    xp = namespace(values)
    values = xp.asarray(values, dtype=float)
    run.refuse_if(
        (values != xp.round(values)).any(),
        "The simulated values are not whole numbers, so give the categories themselves.",
    )
    distinct = _least_distinct(values, _MOST_FOUND + 1)
    many = ~xp.isnan(distinct[-1])
    fifths = column_quantiles(values, np.array([0.2, 0.4, 0.6, 0.8]), "inverted_cdf") + 1
    starts = xp.where(many, _least_distinct(xp.concatenate([distinct[:1], fifths]), _MOST_FOUND), distinct[:-1])
    # Ranges leave no gaps: the first reaches down to 0, and the last has no end.
    lows = xp.concatenate([xp.minimum(starts[:1], 0.0), starts[1:]])
    following = xp.concatenate([starts[1:], np.array([np.nan])])
    highs = xp.where(xp.isnan(following), np.inf, following - 1)
    spans = xp.where(many | are_counts, xp.stack([lows, highs], axis=1), starts[:, None])
    spans = xp.where(xp.isnan(starts)[:, None], np.nan, spans)
    return np.asarray(spans)[~np.isnan(starts)] if is_concrete(spans) else spans


def _least_distinct(values: Float[Either, " value"], size: int) -> Float[Either, " distinct"]:
    """The ``size`` smallest distinct values, followed by NaN if there are fewer."""
    xp = namespace(values)
    ordered = xp.sort(xp.concatenate([values, np.full(size, np.nan)]))
    return xp.sort(xp.where(ordered == xp.roll(ordered, 1), np.nan, ordered))[:size]
