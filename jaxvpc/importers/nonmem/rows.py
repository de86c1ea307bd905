"""Evaluate formulas on the host, for every record of the data set."""

import functools
import zlib
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Real, Shaped

from jaxvpc.importers.nonmem.filters import RecordMask
from jaxvpc.importers.nonmem.graph import Evaluated, Graph, Node, evaluate, leaf_names, upstream
from jaxvpc.study.records import starts
from jaxvpc.study.table import Table

USUAL_TRIAL = 0.7
"""A value for ``DataRows.evaluate`` at which no formula is likely to vanish or be undefined."""


def column_of(node: Node) -> str:
    """The column that holds a leaf's values: the data item itself, CARRIED_name or UNSET_name."""
    return node.name if node.op == "data" else f"{node.op.upper()}_{node.value}"


def _columns_read(roots: list[Node]) -> list[str]:
    return [column_of(node) for node in upstream(roots) if node.op in ("data", "carried")]


class DataRows:
    """The records as the code sees them. The translation adds columns as it goes.

    Attributes:
        table: The data set.
        theta: The values of the parameters.
        columns: The data items, what NONMEM supplies beside them, and the columns that have been added.
        first: Which records are a subject's first.
        observed: Which records are observations.
    """

    def __init__(self, table: Table, theta: dict[str, float], *, predpp: bool) -> None:
        self.table, self.theta = table, theta
        self.columns: dict[str, Float[np.ndarray, " record"]] = {
            name: table.frame[name].to_numpy(float) for name in table.frame.columns
        }
        self.first: RecordMask = starts(self.columns["ID"])
        self._origins: dict[str, list[str]] = {}  # For each added column, those that it is made from.
        self._add_supplied_items(predpp=predpp)
        self.observed: RecordMask = self.columns["MDV"] == 0
        if predpp:
            self.observed &= self.columns["EVID"] == 0

    def _add_supplied_items(self, *, predpp: bool) -> None:
        """The data items that NM-TRAN adds where $INPUT lacks them, and the flags that NONMEM passes to the code."""
        columns = self.columns
        columns["NEWIND"] = np.r_[0.0, np.where(self.first[1:], 1.0, 2.0)]
        if not predpp:
            columns.setdefault("MDV", np.zeros(len(self.first)))
            return
        dose = np.any([self.item(name) != 0 for name in ("AMT", "RATE", "SS")], axis=0)
        # MDV 100 and 101 are MDV 0 and 1 on a record that the estimation skips.
        columns.setdefault("EVID", np.where(dose, 1.0, np.where(self.item("MDV") % 100 != 0, 2.0, 0.0)))
        columns["A_0FLG"] = (self.first | (columns["EVID"] >= 3)).astype(float)
        columns.setdefault("MDV", (columns["EVID"] != 0).astype(float))

    def item(self, name: str) -> Float[np.ndarray, " record"]:
        """A data item that $INPUT need not have, and that is then 0."""
        return self.columns.get(name, np.zeros(len(self.first)))

    def refuse(self, bad: RecordMask, message: str) -> None:
        """Raise a ``StudyError`` that names the first bad record, if there is one."""
        self.table.refuse(bad, lambda _: message)

    def dosed(self, default: int) -> Real[np.ndarray, " record"]:
        """The compartment of each dose, which is ``default`` for CMT 0; and 0 on other records."""
        given = self.item("CMT")
        return np.where(np.isin(self.columns["EVID"], (1, 4)), np.where(given == 0, default, given), 0)

    def hold(self, column: str, fresh: RecordMask) -> str:
        """Add a column that keeps the value of the latest ``fresh`` record, and return its name.

        That is the column's own name, if holding it changes nothing.
        """
        held = self.columns[column][np.flatnonzero(fresh)[np.cumsum(fresh) - 1]]
        name = column
        while name in self.columns and not np.array_equal(self.columns[name], held):
            name = f"HELD_{name}"
        if name != column:
            self.columns[name], self._origins[name] = held, [column]
        return name

    def items_behind(self, roots: list[Node]) -> set[str]:
        """Every column that these formulas depend on, on their own record or an earlier one."""
        names = _columns_read(roots)
        for name in names:  # The list grows as it is read.
            names += [origin for origin in self._origins.get(name, ()) if origin not in names]
        return set(names)

    def evaluate(
        self, roots: list[Node], trial: float = 0.0, eta: Mapping[str, float] | None = None
    ) -> list[Shaped[np.ndarray, " record"]]:
        """The values of formulas on every record, with EPS at 0. Those of a condition are boolean.

        Args:
            roots: The formulas.
            trial: Stands in for every state and for T, since nothing is solved here.
            eta: The effects. By default each has a share of its own of ``trial``, from a tenth to a fifth, so that
                two effects differ.
        """

        def leaf(node: Node) -> Evaluated:
            # NumPy's floats give inf and NaN where Python's would raise.
            if node.op in ("data", "carried", "unset"):
                return self.columns.get(column_of(node), np.float64(node.op == "unset"))
            if node.op == "theta":
                return np.float64(self.theta[node.name])
            if node.op == "eta" and eta is not None:
                return np.float64(eta[node.name])
            if node.op == "eta":
                return np.float64(trial / 10 * (1 + zlib.crc32(node.name.encode()) / 2**32))
            return np.float64(0.0 if node.op == "eps" else trial)

        return [np.broadcast_to(x, len(self.first)) for x in evaluate(np, roots, leaf)]

    def carry(self, graph: Graph, final: dict[str, Node], roots: list[Node]) -> None:
        """Add columns for what variables hold from the record before, where the data alone decide that.

        Args:
            graph: That of the formulas.
            final: Each variable's formula at the end of a record's code.
            roots: The formulas that will be evaluated, which say what is needed.
        """

        def with_sources(names: list[str]) -> list[str]:
            """These variables, and all the carried ones that feed them."""
            while more := set(leaf_names((final[name] for name in names if name in final), "carried")) - set(names):
                names = [*names, *sorted(more)]
            return names

        def from_data(name: str) -> bool:
            return all(x in final and final[x].kinds <= {"data", "carried"} for x in with_sources([name]))

        decided = list(filter(from_data, with_sources(leaf_names(roots, "carried"))))
        if not decided:
            return
        values = [final[name] for name in decided]
        formulas = [*values, *map(graph.unset, values)]
        carried = [column_of(graph.leaf("carried", name)) for name in decided]
        unset = [column_of(graph.leaf("unset", name)) for name in decided]
        self._origins |= {name: _columns_read([value]) for name, value in zip(carried, values, strict=True)}
        size = len(self.first)
        self.columns |= {name: np.zeros(size) for name in carried} | {name: np.ones(size) for name in unset}

        def on_row(row: int, node: Node) -> Evaluated:
            return self.columns[column_of(node)][row]

        # Each record's values are the next one's input, so this cannot be done for all records at once.
        for row in range(size - 1):
            found = evaluate(np, formulas, functools.partial(on_row, row))
            for name, value in zip([*carried, *unset], found, strict=True):
                self.columns[name][row + 1] = value
