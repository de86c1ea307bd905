"""What a model asks of a design, and whether the design has it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int

from jaxvpc.errors import StudyError, listing
from jaxvpc.study.censoring import ABOVE, BELOW
from jaxvpc.study.endpoints import label_index
from jaxvpc.study.records import MODELLED_DURATION, MODELLED_RATE, Records
from jaxvpc.study.study import Design
from jaxvpc.study.table import Table


@dataclass(frozen=True)
class Requirements:
    """What a model asks of a design. Models with equal requirements share a schedule."""

    covariates: tuple[str, ...]
    """The columns that ``individual`` reads."""
    compartments: int
    """How many can be dosed; 0 for a formula that takes no doses."""
    compartment_names: tuple[tuple[str, int], ...]
    """The names that CMT may use, each with its number."""
    needs_doses: bool
    """Without a dose, every compartment stays empty. This is worked out only for a study that has none."""
    modifiers: frozenset[tuple[str, int]]
    """The ``Dosing`` fields that are set, each with its compartment."""
    overlap: tuple[tuple[int, int], ...]
    """Each compartment that sets ``Dosing.overlap``, with that number."""
    closed: bool
    """The model is a closed form."""
    additive: bool
    """The effects of doses add up, as SS 2 assumes. This is worked out only for a study that has SS 2."""
    tolerance: float
    """The relative error of a prediction, beyond rounding."""
    system_size: int
    """How many numbers describe one regime's dynamics."""
    occasions: tuple[tuple[str, tuple[Hashable, ...]], ...]
    """Each column of occasions, with its labels."""
    sample_covariates: tuple[str, ...]
    """The columns that the residual error reads."""
    endpoints: tuple[Hashable, ...]
    """The labels of the model's endpoints; none if it has one for all observations."""
    endpoint_column: str | None
    """The model's ``endpoint=``."""
    levels: tuple[tuple[int, ...] | None, ...]
    """For each error: the values that it takes, none for counts, or None if it is continuous."""
    replaced: tuple[tuple[str, bool], ...] = ()
    """The columns that ``with_values`` replaces, and whether the new values may change from row to row."""

    @property
    def stepped(self) -> bool:
        """Whether the model has compartments and no closed form, so that a solver takes it from step to step."""
        return self.compartments > 0 and not self.closed

    def modifies(self, name: str, compartment: Int[np.ndarray, " dose"]) -> Bool[np.ndarray, " dose"]:
        """Which of these doses go into a compartment for which the model sets this ``Dosing`` field."""
        return np.isin(compartment, [number for field, number in self.modifiers if field == name])


def endpoint_index(design: Design, requirements: Requirements) -> Int[np.ndarray, " observation"] | None:
    """Each observation's place among the model's endpoints; None if it has one for all."""
    samples = design.observations
    if requirements.endpoint_column not in (None, design.endpoint) and design.inferred.any():
        _require_own_limits(design, str(requirements.endpoint_column))
    column = requirements.endpoint_column or (
        "CMT" if "CMT" in samples.frame and "DVID" not in samples.frame else "DVID"
    )
    if requirements.endpoints:
        return label_index(samples, column, requirements.endpoints, "endpoints")
    if design.endpoint is not None and requirements.endpoint_column is None:
        labels = samples.frame[column]
        named = labels.notna() & (labels != 0)
        distinct = labels[named].unique()
        samples.refuse(
            (named & ~labels.isin(distinct[:1])).to_numpy(bool),
            lambda _: (
                f"the observations have {column} {listing(distinct)}, and the model predicts one endpoint. Let its "
                f"output return a dict by {column}, set MDV to 1 on the other endpoints' rows, or pass "
                f'Model(endpoint="{column}") if one output serves all.'
            ),
        )
    return None


def _require_own_limits(design: Design, column: str) -> None:
    """The study was read without knowing that this column tells endpoints apart, so it may have shared out a limit."""
    labels = design.observations.column(column, "for the endpoints")
    for side, limit in zip((BELOW, ABOVE), design.limits, strict=True):
        stated = design.inferred == side
        design.observations.refuse(
            np.isin(limit, limit[stated]) & ~labels.isin(labels[stated]).to_numpy(),
            lambda i: (
                f"{column} {labels.iloc[i]} has been given the limit of quantification of another endpoint. "
                f'Read the study with columns={{"DVID": "{column}"}}, which keeps their limits apart.'
            ),
        )


def suited_records(design: Design, requirements: Requirements) -> Records:
    """The records, with the model's number for each compartment that they name. Raises if it cannot take the doses."""
    if not requirements.compartments:
        return design.records
    if requirements.needs_doses:
        raise StudyError(
            f"{design.table.source} has no dose, and nothing else fills the model's compartments. If a column holds "
            f'the doses, pass columns={{"AMT": "its name"}}; the columns are {listing(design.columns, 40)}. '
            "For placebo, give a row EVID 1 and AMT 0."
        )
    design.require_order()
    records = _with_numbered_compartments(design.table, design.records, requirements)
    _check_doses(design.table, records, requirements)
    return records


def _with_numbered_compartments(table: Table, records: Records, requirements: Requirements) -> Records:
    """A name in CMT is matched exactly, or else in any case if that leaves no doubt."""
    named = records.dose & (records.compartment == 0)
    if not named.any():
        return records
    exact = dict(requirements.compartment_names)
    lower = [name.lower() for name in exact]
    any_case = {name.lower(): number for name, number in exact.items() if lower.count(name.lower()) == 1}
    names = table.text("CMT")
    numbers = names.map(exact).fillna(names.str.lower().map(any_case)).to_numpy(float)
    table.refuse(
        named & np.isnan(numbers),
        lambda i: (
            f"the dose goes into {names[i]!r}, and the model's names for its compartments are {listing(exact, 40)}. "
            f'Use one of those or a number, or pass columns={{"ADM": "CMT"}} with routes={{{names[i]!r}: 1}}.'
        ),
    )
    return replace(records, compartment=np.where(named, numbers, records.compartment).astype(int))


def _check_doses(table: Table, records: Records, requirements: Requirements) -> None:
    """Refuse the doses that this model cannot take."""
    compartment = records.compartment
    numbering = "With ka= compartment 1 is the depot and 2 is central; without it 1 is central."
    table.refuse(
        (records.steady == 2) & (not requirements.additive),
        lambda _: (
            "SS 2 adds one steady state to another, which holds for linear models alone. "
            "Write out the doses with ADDL until they reach steady state."
        ),
    )
    table.refuse(
        compartment > requirements.compartments,
        lambda i: (
            f"the dose goes into compartment {compartment[i]}, and the model has {requirements.compartments}. "
            + (numbering if requirements.closed else "")
        ),
    )
    for code, name in ((MODELLED_RATE, "rate"), (MODELLED_DURATION, "duration")):
        table.refuse(
            (records.rate == code) & ~requirements.modifies(name, compartment),
            lambda i, code=code, name=name: (  # type: ignore[misc]
                f"RATE is {code}, which leaves the {name} to the model, and the model gives none. "
                f"Add dosing={{{compartment[i]}: Dosing({name}=...)}}."
            ),
        )
