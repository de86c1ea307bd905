"""A validated study: its design, and its observations on one record axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Float, Int, Real

from jaxvpc._numerics import unstable
from jaxvpc._numerics.either import Either, namespace
from jaxvpc.errors import StudyError
from jaxvpc.study.censoring import ABOVE, BELOW, FLAG_COLUMNS, Limits
from jaxvpc.study.content import content_hash
from jaxvpc.study.dose_columns import duration_columns
from jaxvpc.study.endpoints import endpoint_name
from jaxvpc.study.events import Events
from jaxvpc.study.records import Records, require_order
from jaxvpc.study.table import ANSWERS_KEY, STANDARD, Table, canonical


@dataclass(frozen=True, eq=False)
class Design:
    """Everything about a study that cannot be traced. It stays on the host, in float64, and never changes.

    Two designs are equal if all their fields are, so a study that is read again shares the first one's compiled code.
    That includes the source's name and the line numbers, since whatever is cached for one may name them in a message.
    """

    table: Table
    records: Records
    events: Events
    limits: Limits
    inferred: Int[np.ndarray, " observation"]
    """The side of each censored value whose limit was taken to hold for its whole endpoint; otherwise 0."""
    truncated: bool = False
    """The records below the lower limit were removed, so their number and times are unknown."""

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        # The outline tells most designs apart, so a design that meets no likeness is never read through.
        return isinstance(other, Design) and self._outline == other._outline and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._outline)

    @cached_property
    def _outline(self) -> tuple[str, tuple[str, ...], int]:
        return self.table.source, self.columns, len(self.table.frame)

    @cached_property
    def _content(self) -> bytes:
        return content_hash(self)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The names of all columns, in upper case."""
        return tuple(self.table.frame.columns)

    @cached_property
    def subjects(self) -> pd.Index:
        """The ID labels, in the order in which they first occur."""
        return pd.Index(self.table.frame["ID"].unique(), name="ID")

    @cached_property
    def observations(self) -> Table:
        """The rows that are observations: the record axis."""
        return self.table.take(np.flatnonzero(self.records.observed))

    @cached_property
    def subject(self) -> Int[np.ndarray, " observation"]:
        """Each observation's position in ``subjects``."""
        return self.records.subject[self.records.observed]

    @cached_property
    def endpoint(self) -> str | None:
        """The column that tells the endpoints apart, if there are several."""
        return endpoint_name(self.observations.frame)

    @cached_property
    def dosed(self) -> bool:
        """Whether any record is a dose, if only of placebo."""
        return bool(self.records.dose.any())

    @cached_property
    def superposes(self) -> bool:
        """Whether any record has SS 2."""
        return bool((self.records.steady == 2).any())

    @cached_property
    def has_limits(self) -> bool:
        """Whether any observation has a limit of quantification, stated or not."""
        return not np.isinf(np.stack(self.limits)).all()

    def require_order(self) -> None:
        """Refuse rows that are not in the order of time, as anything that follows doses must."""
        require_order(self.table, self.records)

    def known_limits(self) -> Limits:
        """The limits, for censoring other data by the rule that censored the observed data."""
        if self.truncated:
            raise StudyError(
                f"{self.table.source} lacks its records below the limit of quantification, and only vpc can drop them "
                "from the replicates too. Put them back with a BLQ column that marks them, or leave out lloq= if "
                "there were none."
            )
        self.observations.refuse(
            np.isnan(self.limits.lower) | np.isnan(self.limits.upper),
            lambda _: (
                "the limit of quantification differs between rows and is not stated on this one, so simulated "
                "values cannot be censored alike. Add an LLOQ or ULOQ column."
            ),
        )
        return self.limits


class Study(eqx.Module):
    """Doses, sampling times, covariates and observations, as ``read_study`` returns them.

    Every array of predictions or simulated values has one entry for each row of ``observations``. A study is a pytree,
    whose leaves are ``dv``, ``censored`` and ``values``.

    Attributes:
        design: All the rest, which is static under ``jit``.
        dv: The observed values: the limit where censored, and all NaN in a design without DV.
        censored: -1 below the lower limit, 1 above the upper, and otherwise 0.
        values: The doses and covariates that ``with_values`` has replaced, by column.
    """

    design: Design = eqx.field(static=True)
    dv: Float[Either, " observation"]
    censored: Int[Either, " observation"]
    values: dict[str, Real[Either, "..."]] = eqx.field(default_factory=dict)

    def __check_init__(self) -> None:
        # Studies and results share these arrays.
        for array in (self.dv, self.censored, *self.values.values()):
            if isinstance(array, np.ndarray):
                array.setflags(write=False)

    @property
    def subjects(self) -> pd.Index:
        """The ID labels, in the order of every per-subject array."""
        return self.design.subjects

    @property
    def observations(self) -> pd.DataFrame:
        """The table that names each entry of the record axis."""
        frame = self.design.observations.frame.reset_index(drop=True).assign(DV=np.array(self.dv))
        return frame.assign(CENS=-np.asarray(self.censored, int)) if self.design.has_limits else frame

    @property
    def records(self) -> pd.DataFrame:
        """All rows, doses included, indexed by line number or as the DataFrame was."""
        table, observed = self.design.table, self.design.records.observed
        columns = {"DV": np.asarray(self.dv)}
        if self.design.has_limits:
            censored = np.asarray(self.censored)
            columns["CENS"] = -censored
            columns |= {name: censored == side for name, side in FLAG_COLUMNS.items() if table.means(name)}
        frame = table.frame.copy()
        for name, values in columns.items():
            column = table.numbers(name, rows=False, default=np.nan if name == "DV" else 0)
            column[observed] = values
            frame[name] = column
        if table.answers:
            frame.attrs[ANSWERS_KEY] = dict(table.answers)
        return frame

    @property
    def notes(self) -> tuple[str, ...]:
        """What the source held that was not used, with its lines."""
        return self.design.table.notes

    def require_observations(self) -> None:
        """Refuse a study that has no observed values.

        Raises:
            StudyError: If it was read without DV.
        """
        if np.isnan(np.asarray(self.dv)).any():
            raise StudyError(f"{self.design.table.source} has no DV. Add observed values, or use with_observations.")

    def with_observations(self, y: ArrayLike | Sequence[float]) -> "Study":
        """Put other observed values into the same design.

        Args:
            y: One value for each row of ``observations``. It may be traced.

        Returns:
            A study with these values, censored where they lie beyond a limit, but not where they equal one. If all
            of this study's censored values come back as they stand, as in ``study.dv``, they stay censored.
        """
        values = jnp.asarray(y) if isinstance(y, unstable.Tracer) else np.array(y, float)
        if values.shape != self.dv.shape:
            raise StudyError(
                f"The study has {len(self.dv):,} observations, and the new values have shape {values.shape}."
            )
        values, side = censor(values, self.design.known_limits())
        if self.design.has_limits:
            # The tolerance lets through values that have been rounded to float32.
            xp = namespace(values, self.dv, self.censored)
            was, own = self.censored != 0, xp.asarray(self.dv, dtype=values.dtype)
            returned = was & (~was | xp.isclose(values, own, rtol=2.0**-23, atol=0)).all()
            values, side = xp.where(returned, own, values), xp.where(returned, self.censored.astype(side.dtype), side)
        return Study(self.design, values, side, self.values)

    def with_values(self, values: Mapping[str, ArrayLike]) -> "Study":
        """Change dose amounts or covariates, for the pure functions.

        Args:
            values: By column, AMT or a covariate: one number, one for each subject, or one for each row of ``records``.
                They may be traced. Only rows that are doses take an amount, and an infusion keeps the rate or the
                duration that its row states.

        Returns:
            A study in which the model sees these values. Its tables, and so ``where=`` and ``by=``, keep the old ones.
        """
        given, sizes = {}, ((), (len(self.subjects),), self.design.records.time.shape)
        fixed = set(STANDARD) - {"AMT"}
        if self.design.records.duration.any():
            fixed.update(duration_columns(self.design.table))
        for name, value in values.items():
            self.design.table.column(name, "for with_values")
            if canonical(name) in fixed:
                raise StudyError(f"with_values takes AMT and covariates. To change {name}, read the changed records.")
            value = value if isinstance(value, jax.Array) else np.array(value, float)
            if value.shape not in sizes:
                raise StudyError(
                    f"{name} has shape {value.shape}. Give one number, {sizes[1][0]:,} or {sizes[2][0]:,}."
                )
            given[canonical(name)] = value
        return Study(self.design, self.dv, self.censored, self.values | given)

    def values_by_row(self) -> dict[str, Real[Either, " record"]]:
        """Spread ``values`` over the rows.

        Returns:
            For each column that was replaced, a value for each row of ``records``.
        """
        subject, by_row = self.design.records.subject, {}
        for name, x in self.values.items():
            if x.ndim == 0:
                by_row[name] = x.reshape(1)[np.zeros_like(subject)]
            else:
                by_row[name] = x if len(x) == len(subject) else x[subject]
        return by_row

    def __repr__(self) -> str:
        design = self.design
        doses = int(design.records.dose.sum() + design.records.additional.sum())
        sizes = f"{len(design.subjects):,} subjects, {len(design.subject):,} observations, {doses:,} doses"
        return "\n  ".join([f"Study from {design.table.source}: {sizes}", *self.notes])


def censor(y: Float[Either, "*shape"], limits: Limits) -> tuple[Float[Either, "*shape"], Int[Either, "*shape"]]:
    """Values held to their limits, and the side that each is censored on. Observations lie on the last axis."""
    xp = namespace(y)
    lower, upper = (xp.broadcast_to(xp.asarray(limit, dtype=y.dtype), y.shape) for limit in limits)
    below, above = y < lower, y > upper
    side = xp.where(below, np.int8(BELOW), xp.where(above, np.int8(ABOVE), np.int8(0)))
    return xp.where(below, lower, xp.where(above, upper, y)), side
