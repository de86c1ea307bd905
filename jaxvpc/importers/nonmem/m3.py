"""Recognise the M3 method, in which Y is a probability on the censored records, by what it computes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxvpc.importers.nonmem.filters import RecordMask
from jaxvpc.importers.nonmem.graph import COMPARISONS, Graph, Node, leaf_names, upstream
from jaxvpc.importers.nonmem.observation import split_y
from jaxvpc.importers.nonmem.parameters import SigmaNames
from jaxvpc.importers.nonmem.rows import USUAL_TRIAL, DataRows
from jaxvpc.importers.nonmem.stream import Line

_LIMIT_TRIALS = (1e-3, 0.03, 0.7)
"""Trial values of the states and effects, none of which may move the limit."""
_ANY_PROBABILITY = 0.25


class LowerLimit(NamedTuple):
    """The lower limit of quantification on each record: whether it is below it, and its value or NaN."""

    censored: RecordMask
    value: Float[np.ndarray, " record"]


def find_censoring(
    graph: Graph, y: Node, flag: Node, rows: DataRows, sigma: SigmaNames, line: Line
) -> tuple[Node, LowerLimit]:
    """Return Y as it is for a quantifiable record, and the limit; or refuse a ``flag`` (F_FLAG) that is not for M3.

    The comparisons on one column decide F_FLAG. With them turned one way, Y must be what it is on the quantifiable
    records; turned the other way, it must be the probability of that Y lying below a limit that no parameter moves.
    """
    observed = rows.observed
    if flag.kinds <= {"data", "carried"} and not rows.evaluate([graph.unset(flag)])[0][observed].any():
        censored = (rows.evaluate([flag])[0] != 0) & observed
        comparisons = [node for node in upstream([flag]) if node.op in COMPARISONS]
        for column in sorted(set(leaf_names([flag], "data")), key=lambda name: (name != "DV", name)):
            deciding = [node for node in comparisons if column in leaf_names([node], "data")]
            found = _as_m3(graph, y, flag, rows, censored, _when_censored(deciding, rows, censored), sigma, line)
            if found is not None:
                return found
    return line.refuse(
        "F_FLAG is supported for the M3 method alone: Y = PHI((limit - prediction)/SD) on records that the data mark."
    )


def _when_censored(comparisons: list[Node], rows: DataRows, censored: RecordMask) -> dict[Node, bool]:
    """How each comparison comes out on the censored records. If there are none, the opposite of how it mostly does."""
    outcomes = zip(comparisons, rows.evaluate(comparisons), strict=True)
    if censored.any():
        return {node: bool(outcome[censored].all()) for node, outcome in outcomes}
    return {node: bool(2 * outcome[rows.observed].sum() <= rows.observed.sum()) for node, outcome in outcomes}


def _as_m3(
    graph: Graph,
    y: Node,
    flag: Node,
    rows: DataRows,
    censored: RecordMask,
    when_censored: dict[Node, bool],
    sigma: SigmaNames,
    line: Line,
) -> tuple[Node, LowerLimit] | None:
    """The result of ``find_censoring`` if these comparisons decide the censoring, and otherwise None."""
    observed = rows.observed

    def forced(censors: bool, phi: Node | None = None) -> list[Node]:
        """Y and F_FLAG with the comparisons turned one way. When censored, PHI(z) becomes ``phi``, or else z."""

        def change(node: Node, args: list[Node]) -> Node | None:
            if node in when_censored:
                return graph.constant(when_censored[node] == censors)
            if censors and node.op == "ndtr":
                return phi or args[0]
            return None

        return graph.rewrite([y, flag], change)

    quantified_y, quantified_flag = forced(False)
    z, censored_flag = forced(True)
    has_limit = (rows.evaluate([censored_flag])[0] != 0) & observed
    if rows.evaluate([quantified_flag])[0][observed].any():
        return None
    # Y must be PHI itself, and no function of it.
    stand_in, _ = forced(True, graph.constant(_ANY_PROBABILITY))
    if not np.allclose(rows.evaluate([stand_in], USUAL_TRIAL)[0][has_limit], _ANY_PROBABILITY):
        return None
    prediction, sd, logarithmic = split_y(graph, quantified_y, sigma, line)
    if logarithmic is not graph.false or (censored & ~has_limit).any():
        return None
    quantified, limits = observed & ~censored, []
    for trial in _LIMIT_TRIALS:
        written, centre, spread, distance = rows.evaluate([y, prediction, sd, z], trial)
        if not np.allclose(written[quantified], centre[quantified], equal_nan=True):
            return None
        limits.append(centre + spread * distance)
        if not np.allclose(limits[-1][has_limit], limits[0][has_limit], rtol=1e-6, atol=1e-9):
            return None
    # Ten digits give back the limit as it was written, without the rounding of the way here.
    rounded = np.array([float(f"{x:.10g}") for x in limits[0]])
    return quantified_y, LowerLimit(censored, np.where(has_limit, rounded, np.nan))
