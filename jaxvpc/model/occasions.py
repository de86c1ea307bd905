"""Effects that are drawn anew on each occasion."""

from collections.abc import Hashable, Mapping

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxvpc._numerics.cache import Cache
from jaxvpc.errors import ModelError, StudyError
from jaxvpc.model.effects import Effects, Independent
from jaxvpc.study.study import Design
from jaxvpc.study.table import canonical

MAX_OCCASIONS = 50
_LABELS: Cache[str, tuple[Hashable, ...]] = Cache(8)
"""For each design, by column."""


class Occasions(Independent):
    """Between-occasion variability. ``individual`` receives the effects of each record's own occasion.

    Elsewhere, as in estimates, the effect ``"cl"`` on the occasion labelled 2 is named ``"cl[2]"``.

    Args:
        column: The column that labels the occasions.
        effects: Their distribution, which is the same on each.
    """

    column: str = eqx.field(static=True)
    effects: Effects
    labels: tuple[Hashable, ...] = eqx.field(static=True)

    def __init__(self, column: str, effects: Effects, *, labels: tuple[Hashable, ...] = ()) -> None:
        if not isinstance(column, str) or not isinstance(effects, Effects) or isinstance(effects, Occasions):
            raise ModelError(
                'Occasions takes a column and effects, as in Occasions("OCC", Normal(sd={"cl_occ": 0.2})).'
            )
        self.column, self.effects, self.labels = canonical(column), effects, labels

    @property
    def parts(self) -> list[tuple[Effects, dict[str, str]]]:
        names = self.effects.names
        suffixes = [f"[{label}]" for label in self.labels] or [""]
        return [(self.effects, {name: name + suffix for name in names}) for suffix in suffixes]

    @property
    def occasions(self) -> list["Occasions"]:
        return [self]

    def for_design(self, design: Design) -> "Occasions":
        """With the labels of the occasions that the design has."""
        labels = _LABELS.get(self.column, lambda: _labels(design, self.column), owner=design)
        return Occasions(self.column, self.effects, labels=labels)

    def current(self, eta: Mapping[str, Array], covariates: Mapping[str, Array]) -> dict[str, Array]:
        place, parts = covariates[occasion_key(self.column)], self.parts
        now = [place == index for index in range(len(parts))]
        return {name: jnp.select(now, [eta[names[name]] for _, names in parts]) for name in self.effects.names}


def _labels(design: Design, column: str) -> tuple[Hashable, ...]:
    """The column's distinct values, in order."""
    labels = design.table.require_filled(column, "for the occasions").drop_duplicates().sort_values()
    if len(labels) > MAX_OCCASIONS:
        raise StudyError(
            f"{column} has {len(labels):,} values, and a model takes {MAX_OCCASIONS} occasions. "
            "Number the occasions within each subject."
        )
    return tuple(labels.tolist())


def occasion_key(column: str) -> str:
    """The covariate that holds each record's place among the occasions. No column has a name in lower case."""
    return f"occasion {column}"
