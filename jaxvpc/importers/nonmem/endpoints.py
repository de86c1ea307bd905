"""Which data item tells a run's endpoints apart."""

import pandas as pd

from jaxvpc.importers.nonmem.graph import Graph, Node, leaf_names, upstream
from jaxvpc.importers.nonmem.rows import DataRows
from jaxvpc.study.table import STANDARD

MISREAD = ("C", "CENS", "BLQ", "LLOQ", "ULOQ")
"""A study gives these a meaning that NONMEM does not."""
_MOST_ENDPOINTS = 12


def find_endpoint(graph: Graph, prediction: Node, pk_variables: dict[str, Node] | None, rows: DataRows) -> str | None:
    """The first of these that varies among the observations: DVID, an item that switches the prediction, and CMT.

    ``pk_variables`` is None for $PRED, in which CMT has no meaning of its own.
    """
    frame = pd.DataFrame({name: rows.columns[name][rows.observed] for name in rows.table.frame.columns})
    reserved = {*MISREAD, *STANDARD}
    if pk_variables is not None:
        reserved.remove("CMT")
    for name in ("DVID", *_switches(graph, prediction, pk_variables or {}, frame), "CMT"):
        if name in frame and name not in reserved and frame[name].nunique() > 1:
            return name
    return None


def _switches(graph: Graph, prediction: Node, pk_variables: dict[str, Node], observations: pd.DataFrame) -> list[str]:
    """The items that change the typical prediction within a subject, outside $PK, in a condition or as 0 or 1."""
    pk_parameters = {node for node in pk_variables.values() if "theta" in node.kinds}

    def typical(node: Node, args: list[Node]) -> Node | None:
        if node.op == "eta" or (node.op == "mul" and graph.zero in args):
            return graph.zero
        # A parameter of $PK becomes a leaf, which hides the covariates that act on it.
        return graph.leaf("theta", node.index) if node in pk_parameters else None

    formula = graph.rewrite([prediction], typical)
    conditions = [x.args[0] for x in upstream(formula) if x.op == "select" and x.args[0].kinds == {"data"}]
    in_conditions = leaf_names(conditions, "data")

    def is_switch(name: str) -> bool:
        if name not in observations or not observations.groupby("ID")[name].nunique().max() > 1:
            return False
        if name in in_conditions:
            return observations[name].nunique() <= _MOST_ENDPOINTS
        return bool(observations[name].isin([0, 1]).all())

    return list(filter(is_switch, leaf_names(formula, "data")))
