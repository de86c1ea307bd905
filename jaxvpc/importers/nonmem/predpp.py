"""Run $PK, $DES and $ERROR in turn, as NONMEM's PREDPP does."""

from typing import NamedTuple

import numpy as np

from jaxvpc.importers.nonmem.advans import SATURABLE, Compartments, add_dynamics, read_compartments
from jaxvpc.importers.nonmem.calling import held_inputs, read_calling
from jaxvpc.importers.nonmem.code import Interpreter
from jaxvpc.importers.nonmem.formulas import DosingFormulas
from jaxvpc.importers.nonmem.graph import Node
from jaxvpc.importers.nonmem.initialisation import hold_initial_block, keep_empty_while_off
from jaxvpc.importers.nonmem.modifiers import PREFIXES
from jaxvpc.importers.nonmem.rows import DataRows
from jaxvpc.importers.nonmem.stream import Stream


class PKModel(NamedTuple):
    """What $PK and $DES define.

    Attributes:
        compartments: The compartments, with their rates or derivatives.
        variables: The formula of each variable of $PK.
        dosing: Fn, ALAGn, Rn and Dn.
        initial: A_0 of each compartment.
    """

    compartments: Compartments
    variables: dict[str, Node]
    dosing: DosingFormulas
    initial: list[Node]


def run_predpp(
    stream: Stream, start: Interpreter, epsilons: dict[str, Node], rows: DataRows
) -> tuple[PKModel, Interpreter]:
    """Return the PK model, and the interpreter as $ERROR leaves it. ``start`` is one that has run nothing yet."""
    if not stream.all("SUBROUTINES") or "TIME" not in rows.columns:
        stream.refuse("it needs $PRED, or $SUBROUTINES and a TIME in $INPUT.")
    graph, compartments = start.graph, read_compartments(stream)
    calling = read_calling(stream, "PK")
    pk = start.copy(held_inputs(calling, start, rows)).run(calling.lines)
    held = hold_initial_block(pk, rows)
    add_dynamics(compartments, stream, pk, start.inputs)
    keep_empty_while_off(compartments, pk, rows)

    numbers = range(1, compartments.size + 1)
    states = {f"A({n})": graph.leaf("state", n) for n in numbers}
    # $ERROR reads the record's own data items, also where $PK has held ones.
    error = pk.copy({**start.inputs, **epsilons, **states, "F": _scaled_amount(compartments, pk, rows)})
    error.run(read_calling(stream, "ERROR").lines)
    for name in held:
        if error.variables.get(name) is not pk.variables.get(name):
            error.lines[name].refuse(f"{name} is set where A_0FLG is 1, and again in $ERROR. Use two names.")

    dosing: DosingFormulas = {}
    for number in numbers:
        for field, prefix in PREFIXES.items():
            if f"{prefix}{number}" in pk.variables:
                dosing.setdefault(number, {})[field] = pk.variables[f"{prefix}{number}"]
    initial = [pk.variables.get(f"A_0({n})", graph.zero) for n in numbers]
    return PKModel(compartments, pk.variables, dosing, initial), error


def _scaled_amount(compartments: Compartments, pk: Interpreter, rows: DataRows) -> Node:
    """The formula of F: the amount in the compartment that a record observes, divided by its scale Sn."""
    graph, given, default = pk.graph, rows.item("CMT"), compartments.observed
    rows.table.refuse(
        rows.observed & ~np.isin(given, range(compartments.size + 1)),
        lambda i: f"CMT is {given[i]:g}. Observations of the output compartment, such as urine, are not supported.",
    )

    def scale(number: int) -> Node:
        if f"S{number}" in pk.variables:
            return pk.variables[f"S{number}"]
        # SC is that of the central compartment, in the ADVANs that have one.
        central = number == default and (compartments.closed or compartments.advan == SATURABLE)
        return pk.variables.get("SC", graph.one) if central else graph.one

    # The default compartment comes first, and serves every CMT that no later one claims, 0 included.
    numbers = sorted({int(x) or default for x in given[rows.observed]}, key=lambda x: x != default) or [default]
    value, *others = (graph("div", graph.leaf("state", number), scale(number)) for number in numbers)
    for number, amount in zip(numbers[1:], others, strict=True):
        observes_it = graph("eq", graph.leaf("data", "CMT"), graph.constant(float(number)))
        value = graph("select", observes_it, amount, value)
    return value
