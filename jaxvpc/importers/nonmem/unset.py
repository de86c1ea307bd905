"""Variables that a record's code reads without setting them, and that NONMEM would carry over from the record before.

That is reproduced where the data alone decide the value (``DataRows.carry``). Otherwise it must never happen.
"""

import dataclasses
import math

import numpy as np

from jaxvpc.errors import listing
from jaxvpc.importers.nonmem.code import Interpreter
from jaxvpc.importers.nonmem.filters import RecordMask
from jaxvpc.importers.nonmem.formulas import DosingFormulas, ModelFormulas
from jaxvpc.importers.nonmem.graph import Node, leaf_names
from jaxvpc.importers.nonmem.modifiers import ASKED_BY
from jaxvpc.importers.nonmem.rows import DataRows


def refuse_never_set(roots: list[Node], code: Interpreter) -> None:
    """Refuse a variable that these formulas read, and that no statement sets."""
    for name in leaf_names(roots, "carried"):
        if name not in code.variables:
            line = code.lines.get(name) or code.lines["Y"]
            line.refuse(f"{name} is needed, and is not a data item or a variable that is set before and outside $DES.")


def require_set(node: Node, used: RecordMask, code: Interpreter, rows: DataRows, *also: Node) -> Node:
    """Make sure that a formula, and ``also`` these others, read no unknown value on the records where it is ``used``.

    If the data alone show whether they do, the formula is refused or returned as it is. If that depends on the
    parameters, it is returned such that it gives NaN there.
    """
    graph = code.graph
    unset = graph.total("or", map(graph.unset, (node, *also)))
    if not unset.kinds <= {"data", "carried", "unset"}:
        return graph("select", unset, graph.constant(math.nan), node)
    bad = rows.evaluate([unset])[0] & used
    if bad.any():
        row = int(bad.argmax())
        names = [name for name in leaf_names([unset], "unset") if rows.evaluate([graph.leaf("unset", name)])[0][row]]
        code.lines[names[0]].refuse(
            f"{listing(names)} is not set on {rows.table.place(row)}, and would keep its value from "
            "the record before. That is supported only for values that the data alone decide. Add an ELSE."
        )
    return node


def require_structure_set(formulas: ModelFormulas, code: Interpreter, rows: DataRows) -> ModelFormulas:
    """Apply ``require_set`` to each formula of the structure. Dose modifiers that no dose uses are dropped."""
    compartments = formulas.compartments
    if compartments is None:
        return formulas
    dosed = rows.dosed(compartments.dosed)
    dosing: DosingFormulas = {}
    for number, fields in formulas.dosing.items():
        dosing[number] = {}
        for field, node in fields.items():
            used = dosed == number
            if field in ASKED_BY:
                used &= rows.item("RATE") == ASKED_BY[field]
            if used.any():
                dosing[number][field] = require_set(node, used, code, rows)
    everywhere = np.ones(len(dosed), bool)
    initial = [require_set(node, rows.columns["A_0FLG"] == 1, code, rows) for node in formulas.initial]
    compartments = dataclasses.replace(
        compartments,
        rates={pair: require_set(node, everywhere, code, rows) for pair, node in compartments.rates.items()},
        derivatives=[require_set(node, everywhere, code, rows) for node in compartments.derivatives],
    )
    return dataclasses.replace(formulas, compartments=compartments, dosing=dosing, initial=initial)
