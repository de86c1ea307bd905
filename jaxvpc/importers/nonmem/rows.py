"""Evaluate formulas on the host, for every record of the data set."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxvpc.importers.nonmem.graph import Graph, Node, evaluate, leaves, upstream
from jaxvpc.study.records import starts
from jaxvpc.study.table import Table


def column_of(node: Node) -> str:
    return node.value if node.op == "data" else f"{node.op.upper()}_{node.value}"


def _columns_read(roots: list[Node]) -> list[str]:
    return [column_of(node) for node in upstream(roots) if node.op in ("data", "carried")]


class Rows:
    def __init__(self, table: Table, theta: dict[str, float]) -> None:
        self.table, self.theta = table, theta
        self.columns: dict[str, Any] = {name: table.frame[name].to_numpy(float) for name in table.frame.columns}
        self.origins: dict[str, list[str]] = {}
        """For each column that is made from other records, the columns that it is made from."""
        self.first = starts(self.columns["ID"])
        """Each subject's first record."""

    def add_supplied_items(self, *, predpp: bool) -> None:
        """The data items that NM-TRAN adds where $INPUT lacks them, and the flags that NONMEM passes to the code."""
        columns = self.columns
        zero = np.zeros(len(self.first))
        columns["NEWIND"] = np.r_[0.0, np.where(self.first[1:], 1.0, 2.0)]
        if predpp:
            dose = np.any([columns.get(name, zero) != 0 for name in ("AMT", "RATE", "SS")], axis=0)
            columns.setdefault("EVID", np.where(dose, 1.0, 2.0 * (columns.get("MDV", zero) % 100 != 0)))
            columns["A_0FLG"] = (self.first | (columns["EVID"] >= 3)) * 1.0
        columns.setdefault("MDV", (columns["EVID"] != 0) * 1.0 if predpp else zero)
        self.observed = (columns["MDV"] == 0) & ((columns["EVID"] == 0) if predpp else True)

    def dosed(self, default: int) -> Float[np.ndarray, " record"]:
        """The compartment of each dose, and 0 on other records."""
        given = self.columns.get("CMT", 0)
        return np.where(given == 0, default, given) * np.isin(self.columns["EVID"], (1, 4))

    def hold(self, column: str, fresh: Bool[np.ndarray, " record"]) -> str:
        """The name of a column with the values of the latest ``fresh`` record: its own, if it has those already."""
        held = self.columns[column][np.flatnonzero(fresh)[np.cumsum(fresh) - 1]]
        name = column
        while name in self.columns and not np.array_equal(self.columns[name], held):
            name = f"HELD_{name}"
        if name != column:
            self.columns[name], self.origins[name] = held, [column]
        return name

    def items_behind(self, roots: list[Node]) -> set[str]:
        """Every column that these depend on, on their own record or an earlier one."""
        names = _columns_read(roots)
        for name in names:
            names += [origin for origin in self.origins.get(name, ()) if origin not in names]
        return set(names)

    def __call__(
        self, roots: list[Node], trial: float = 0.0, eta: Mapping[str, float] | None = None
    ) -> list[Float[np.ndarray, " record"]]:
        """``trial`` stands for every state. Without ``eta``, each effect is its own tenth to a fifth of it."""

        def leaf(node: Node) -> Any:
            if node.op in ("data", "carried", "unset"):
                return self.columns.get(column_of(node), np.float64(node.op == "unset"))
            if node.op == "eta" and eta is not None:
                return np.float64(eta[node.value])
            if node.op == "eta":
                return np.float64(trial / 10 * (1 + zlib.crc32(node.value.encode()) / 2**32))
            return np.float64(self.theta[node.value] if node.op == "theta" else trial * (node.op != "eps"))

        return [np.broadcast_to(x, len(self.table.frame)) for x in evaluate(np, roots, leaf)]

    def carry(self, graph: Graph, final: dict[str, Node], roots: list[Node]) -> None:
        """Add a column for what each variable holds from the record before, where the data alone decide that."""

        def sources(names: list[str]) -> list[str]:
            while more := set(leaves((final[name] for name in names if name in final), "carried")) - set(names):
                names = [*names, *sorted(more)]
            return names

        exact = [
            name
            for name in sources(leaves(roots, "carried"))
            if all(other in final and final[other].kinds <= {"data", "carried"} for other in sources([name]))
        ]
        values = [final[name] for name in exact]
        formulas = [*values, *map(graph.unset, values)]
        names = [column_of(graph.leaf(kind, name)) for kind in ("carried", "unset") for name in exact]
        self.origins |= {name: _columns_read([value]) for name, value in zip(names, values, strict=False)}
        size = len(self.table.frame)
        self.columns |= {name: np.full(size, float(index >= len(exact))) for index, name in enumerate(names)}
        for row in range(size - 1 if exact else 0):
            found = evaluate(np, formulas, lambda node, row=row: self.columns[column_of(node)][row])  # type: ignore[misc]
            for name, value in zip(names, found, strict=True):
                self.columns[name][row + 1] = value
