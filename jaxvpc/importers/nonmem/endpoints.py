"""Which data item tells a run's endpoints apart."""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxvpc.importers.nonmem.graph import Graph, Node, leaves, upstream
from jaxvpc.importers.nonmem.rows import Rows
from jaxvpc.study.table import STANDARD

MISREAD = ("C", "CENS", "BLQ", "LLOQ", "ULOQ")
"""A study gives these a meaning that NONMEM does not."""
_MOST_ENDPOINTS = 12


def find_endpoint(
    graph: Graph, prediction: Node, pk: dict[str, Node] | None, rows: Rows, observed: Bool[np.ndarray, " record"]
) -> str | None:
    """DVID; or a condition or a 0/1 factor outside $PK that changes the typical prediction within subjects; or CMT."""
    frame = pd.DataFrame({name: rows.columns[name][observed] for name in rows.table.frame.columns})
    parameters = {node for node in (pk or {}).values() if "theta" in node.kinds}

    def typical(node: Node, args: list[Node]) -> Node | None:
        if node.op == "eta" or (node.op == "mul" and graph.zero in args):
            return graph.zero
        return graph.leaf("theta", node.index) if node in parameters else None

    formula = graph.rewrite([prediction], typical)
    conditions = leaves(
        (x.args[0] for x in upstream(formula) if x.op == "select" and x.args[0].kinds == {"data"}), "data"
    )
    switches = [
        name
        for name in leaves(formula, "data")
        if name in frame
        and frame.groupby("ID")[name].nunique().max() > 1
        and (frame[name].nunique() <= _MOST_ENDPOINTS if name in conditions else frame[name].isin([0, 1]).all())
    ]
    reserved = {*MISREAD, *STANDARD} - ({"CMT"} if pk is not None else set())
    found = (name for name in ("DVID", *switches, "CMT") if name in frame and name not in reserved)
    return next((name for name in found if frame[name].nunique() > 1), None)
