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
        labels: The occasions, in order. The library takes them from the study, so leave this out.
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
        """The distribution once for each occasion, with the name that each of its effects has there."""
        names = self.effects.names
        suffixes = [f"[{label}]" for label in self.labels] or [""]
        return [(self.effects, {name: name + suffix for name in names}) for suffix in suffixes]

    @property
    def occasions(self) -> list["Occasions"]:
        """The levels of occasions among these effects: this one."""
        return [self]

    def for_design(self, design: Design) -> "Occasions":
        """Take the occasions from a design.

        Args:
            design: That of the study to be simulated.

        Returns:
            The same distribution, with a label for each value of the column.
        """
        labels = _LABELS.get(self.column, lambda: _labels(design, self.column), owner=design)
        return Occasions(self.column, self.effects, labels=labels)

    def current(self, eta: Mapping[str, Array], covariates: Mapping[str, Array]) -> dict[str, Array]:
        """Pick the effects of one record's own occasion.

        Args:
            eta: One subject's effects on all occasions.
            covariates: The record's, which hold its place among the occasions.

        Returns:
            That occasion's effects, under their plain names.
        """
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
