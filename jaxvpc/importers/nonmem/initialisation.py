"""How a subject starts, and starts again at a reset: the A_0FLG block, and compartments that are INITIALOFF."""

import numpy as np
import pandas as pd

from jaxvpc.importers.nonmem.advans import Compartments
from jaxvpc.importers.nonmem.code import Interpreter
from jaxvpc.importers.nonmem.graph import Graph, Node, upstream
from jaxvpc.importers.nonmem.rows import DataRows


def hold_initial_block(pk: Interpreter, rows: DataRows) -> list[str]:
    """Give what $PK sets only where A_0FLG is 1 a formula that holds on every record, and return those names.

    Such a variable keeps its value until the next reset, so it is its formula at the data of the period's first record.
    Each A_0 becomes its formula where A_0FLG is 1.
    """
    graph, flag = pk.graph, pk.inputs["A_0FLG"]

    def from_first_record(node: Node, _: list[Node]) -> Node | None:
        return graph.leaf("data", rows.hold(node.name, rows.columns["A_0FLG"] == 1)) if node.op == "data" else None

    names, formulas = list(pk.variables), list(pk.variables.values())
    if flag not in upstream(formulas):
        return []
    at_start = graph.substitute(formulas, flag, graph.one)
    afterwards = graph.substitute(formulas, flag, graph.zero)
    replacements: dict[Node, Node] = {}
    initial: dict[str, Node] = {}
    for name, first, later in zip(names, at_start, afterwards, strict=True):
        if name.startswith("A_0("):
            initial[name] = first
        elif later is graph.leaf("carried", name) and "carried" not in first.kinds:
            (held,) = graph.rewrite([first], from_first_record)
            replacements[later] = replacements[pk.variables[name]] = held
    formulas = graph.rewrite(list((pk.variables | initial).values()), lambda node, _: replacements.get(node))
    pk.variables = dict(zip(names, formulas, strict=True))
    return [node.name for node in replacements if node.op == "carried"]


def keep_empty_while_off(compartments: Compartments, pk: Interpreter, rows: DataRows) -> None:
    """Change the dynamics so that an INITIALOFF compartment holds nothing until a dose or EVID 2 turns it on.

    What flows towards it before then is lost.
    """
    graph, columns = pk.graph, rows.columns
    for number, line in compartments.off.items():
        if pk.variables.get(f"A_0({number})", graph.zero) is not graph.zero:
            line.refuse(f"compartment {number} is INITIALOFF, and so cannot have an A_0.")
        if not _has_inflow(compartments, number, graph):
            continue
        if f"ALAG{number}" in pk.variables:
            line.refuse(
                f"compartment {number} is INITIALOFF, has a lag, and is fed by more than doses. What reaches it before "
                "a lagged dose turns it on is lost, which is not supported. Remove INITIALOFF if that is not meant."
            )
        dosed, start = rows.dosed(compartments.dosed) == number, columns["A_0FLG"] == 1
        turns_on = dosed | ((columns["EVID"] == 2) & (rows.item("CMT") == number))
        times_turned_on = pd.Series(turns_on).groupby(np.cumsum(start)).cumsum().to_numpy()
        # A record's values govern the interval that ends at it, and its own steady state. None ends at a start.
        on = (times_turned_on > turns_on) | (turns_on & (start | (rows.item("SS") == 1)))
        rows.refuse(
            dosed & ~on & (rows.item("SS") == 2),
            "SS 2 into a compartment that is still off is not supported. Turn it on first, with EVID 2.",
        )
        if on.all():
            continue
        name = f"COMPARTMENT {number} ON"
        columns[name] = on.astype(float)
        is_on = graph("ne", graph.leaf("data", name), graph.zero)
        rates, derivatives = compartments.rates, compartments.derivatives
        if derivatives:
            derivatives[number - 1] = graph("select", is_on, derivatives[number - 1], graph.zero)
        for source in [source for source, sink in rates if sink == number]:
            rate, lost = rates[source, number], rates.get((source, 0), graph.zero)
            rates[source, number] = graph("select", is_on, rate, graph.zero)
            rates[source, 0] = graph("select", is_on, lost, graph("add", lost, rate))


def _has_inflow(compartments: Compartments, number: int, graph: Graph) -> bool:
    """Whether anything but a dose can fill it while it is empty."""
    if not compartments.derivatives:
        return any(sink == number for _, sink in compartments.rates)
    own = graph.leaf("state", number)

    def when_empty(node: Node, args: list[Node]) -> Node | None:
        vanishes = (node.op == "mul" and graph.zero in args) or (node.op in ("div", "neg") and args[0] is graph.zero)
        return graph.zero if node is own or vanishes else None

    return graph.rewrite([compartments.derivatives[number - 1]], when_empty)[0] is not graph.zero
