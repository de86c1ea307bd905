"""How a subject starts, and starts again at a reset: the A_0FLG block, and compartments that are INITIALOFF."""

import numpy as np
import pandas as pd

from jaxvpc.importers.nonmem.advans import Compartments
from jaxvpc.importers.nonmem.code import Program
from jaxvpc.importers.nonmem.graph import Graph, Node, upstream
from jaxvpc.importers.nonmem.rows import Rows


def settle_initial_block(pk: Program, rows: Rows) -> list[str]:
    """Give what $PK sets only where A_0FLG is 1 a formula that holds on every record. Returns those names.

    Such a variable keeps its value until the next reset, so it is its formula at the data of the period's first record.
    """
    graph, flag = pk.graph, pk.inputs["A_0FLG"]

    def with_flag(value: Node, nodes: list[Node]) -> list[Node]:
        return graph.rewrite(nodes, lambda node, _: value if node is flag else None)

    def held(node: Node, _: list[Node]) -> Node | None:
        return graph.leaf("data", rows.hold(node.value, rows.columns["A_0FLG"] == 1)) if node.op == "data" else None

    names, formulas = list(pk.variables), list(pk.variables.values())
    if flag not in upstream(formulas):
        return []
    settled, initial = dict[Node, Node](), dict[str, Node]()
    for name, first, later in zip(names, with_flag(graph.one, formulas), with_flag(graph.zero, formulas), strict=True):
        if name.startswith("A_0("):
            initial[name] = first
        elif later is graph.leaf("carried", name) and "carried" not in first.kinds:
            settled[later] = settled[pk.variables[name]] = graph.rewrite([first], held)[0]
    formulas = graph.rewrite(list((pk.variables | initial).values()), lambda node, _: settled.get(node))
    pk.variables = dict(zip(names, formulas, strict=True))
    return [node.value for node in settled if node.op == "carried"]


def keep_empty_while_off(parts: Compartments, pk: Program, rows: Rows) -> None:
    """A compartment that starts off holds nothing until a dose or a record with EVID 2 turns it on.

    What flows towards it before then is lost.
    """
    graph, columns = pk.graph, rows.columns
    for number, line in parts.off.items():
        if pk.variables.get(f"A_0({number})", graph.zero) is not graph.zero:
            line.refuse(f"compartment {number} is INITIALOFF, and so cannot have an A_0.")
        if not _has_inflow(parts, number, graph):
            continue
        if f"ALAG{number}" in pk.variables:
            line.refuse(
                f"compartment {number} is INITIALOFF, has a lag, and is fed by more than doses. What reaches it before "
                "a lagged dose turns it on is lost, which is not supported. Remove INITIALOFF if that is not meant."
            )
        dosed, start = rows.dosed(parts.dosed) == number, columns["A_0FLG"] == 1
        turns_on = dosed | ((columns["EVID"] == 2) & (columns.get("CMT", 0) == number))
        so_far = pd.Series(turns_on).groupby(np.cumsum(start)).cumsum().to_numpy()
        # A record's values govern the interval that ends at it, and its own steady state. None ends at a start.
        on = (so_far > turns_on) | (turns_on & (start | (columns.get("SS", 0) == 1)))
        rows.table.refuse(
            dosed & ~on & (columns.get("SS", 0) == 2),
            lambda _: "SS 2 into a compartment that is still off is not supported. Turn it on first, with EVID 2.",
        )
        if on.all():
            continue
        name = f"COMPARTMENT {number} ON"
        columns[name] = on * 1.0
        is_on = graph("ne", graph.leaf("data", name), graph.zero)
        if parts.derivatives:
            parts.derivatives[number - 1] = graph("select", is_on, parts.derivatives[number - 1], graph.zero)
        for source in [source for source, sink in parts.rates if sink == number]:
            rate, lost = parts.rates[source, number], parts.rates.get((source, 0), graph.zero)
            parts.rates[source, number] = graph("select", is_on, rate, graph.zero)
            parts.rates[source, 0] = graph("select", is_on, lost, graph("add", lost, rate))


def _has_inflow(parts: Compartments, number: int, graph: Graph) -> bool:
    """Whether anything but a dose can fill it while it is empty."""
    if not parts.derivatives:
        return any(sink == number for _, sink in parts.rates)
    own = graph.leaf("state", number)

    def when_empty(node: Node, args: list[Node]) -> Node | None:
        vanishes = (node.op == "mul" and graph.zero in args) or (node.op in ("div", "neg") and args[0] is graph.zero)
        return graph.zero if node is own or vanishes else None

    return graph.rewrite([parts.derivatives[number - 1]], when_empty)[0] is not graph.zero
