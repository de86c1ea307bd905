"""Take the formula for Y apart into a prediction and the SD of its residual error."""

from typing import NamedTuple

import numpy as np

from jaxvpc.importers.nonmem.graph import Graph, Node, upstream
from jaxvpc.importers.nonmem.parameters import RunParameters, SigmaNames
from jaxvpc.importers.nonmem.rows import DataRows
from jaxvpc.importers.nonmem.stream import Line
from jaxvpc.study.records import starts

_SLOPE_TRIALS = (-30.0, 1e-3, 0.7, 30.0, 1e6)
"""A slope that depends on more than the data may vanish at one trial value by chance, or in one branch."""


class ObservationFormulas(NamedTuple):
    """Y as prediction + sd·ε or, under the condition ``logarithmic``, as prediction·exp(sd·ε)."""

    prediction: Node
    sd: Node
    logarithmic: Node


class _InEpsilons(NamedTuple):
    """A formula as centre + Σ slopes[i]·EPS(i) or, under the condition ``logarithmic``, as centre·exp(that sum)."""

    centre: Node
    slopes: dict[int, Node]
    logarithmic: Node


def split_y(graph: Graph, y: Node, sigma: SigmaNames, line: Line) -> ObservationFormulas:
    """Join the terms of Y in EPS into one normal error, whose variance is slopesᵀ·Σ·slopes."""
    centre, slopes, logarithmic = _in_epsilons(graph, y, line)
    terms = []
    for (i, j), name in sigma.items():
        if i in slopes and j in slopes:
            both = graph("mul", slopes[i], slopes[j])
            # Only the lower triangle is listed, so a covariance counts twice.
            entry = graph("mul", graph.leaf("theta", name), graph.constant(1.0 if i == j else 2.0))
            terms.append(graph("mul", both, entry))
    sd = graph("sqrt", graph.total("add", terms))
    if len(slopes) == 1:  # One slope need not be squared, which could underflow.
        ((i, slope),) = slopes.items()
        sd = graph("mul", graph("abs", slope), graph("sqrt", graph.leaf("theta", sigma[i, i])))
    return ObservationFormulas(centre, sd, logarithmic)


def refuse_shared_residuals(graph: Graph, y: Node, rows: DataRows, parameters: RunParameters, line: Line) -> None:
    """The records of an L2 group have one draw of each EPS between them, and here every record draws its own."""
    if "L2" not in rows.columns:
        return
    group = np.cumsum(rows.first | starts(rows.columns["L2"]))
    uses = {
        number: rows.observed & np.any([rows.evaluate([slope], trial)[0] != 0 for trial in _SLOPE_TRIALS], axis=0)
        for number, slope in _in_epsilons(graph, y, line).slopes.items()
    }
    for (i, j), name in parameters.sigma.items():
        if i in uses and j in uses and (parameters.theta[name] != 0 or name in parameters.estimated):
            others_in_group = np.bincount(group, uses[j])[group] - uses[j]
            what = f"EPS({i}) is shared with" if i == j else f"EPS({i}) is correlated with EPS({j}) on"
            rows.refuse(
                uses[i] & (others_in_group > 0),
                f"{what} another observation of the same L2 group. Residuals that are correlated between records are "
                "not supported. To check without that correlation, write L2=DROP in $INPUT.",
            )


def _in_epsilons(graph: Graph, y: Node, line: Line) -> _InEpsilons:
    forms: dict[Node, _InEpsilons] = {}
    for node in upstream([y]):
        form = _combine(graph, node, [forms[x] for x in node.args])
        if form is None:
            line.refuse("Y must be a prediction plus terms in EPS, or a prediction times EXP of such terms.")
        forms[node] = form
    return forms[y]


def _combine(graph: Graph, node: Node, args: list[_InEpsilons]) -> _InEpsilons | None:
    """The form of one node, from those of its arguments. None if its operation leads out of the two forms."""
    op, zero = node.op, graph.zero
    if "eps" not in node.kinds:
        return _InEpsilons(node, {}, graph.false)
    if op == "eps":
        return _InEpsilons(zero, {int(node.number): graph.one}, graph.false)
    first, last = args[0], args[-1]
    numbers = sorted({number for form in args for number in form.slopes})
    additive = all(form.logarithmic is graph.false for form in args)
    centre = graph(op, *(x.centre for x in args))
    if op == "guard" and not first.slopes:
        return last
    if op == "select" and not first.slopes:
        condition, choices = first.centre, args[1:]
        slopes = {k: graph(op, condition, *(x.slopes.get(k, zero) for x in choices)) for k in numbers}
        return _InEpsilons(centre, slopes, graph(op, condition, *(x.logarithmic for x in choices)))
    if op in ("add", "sub", "neg") and additive:
        slopes = {k: graph(op, *(x.slopes.get(k, zero) for x in args)) for k in numbers}
        return _InEpsilons(centre, slopes, graph.false)
    if op == "exp" and additive:
        return _InEpsilons(centre, first.slopes, graph.true)
    if (op == "mul" and not (first.slopes and last.slopes)) or (op == "div" and not last.slopes):
        random, factor = (first, last) if first.slopes else (last, first)
        # A factor scales the terms of a sum, and leaves those in an exponent as they are.
        slopes = {
            k: graph("select", random.logarithmic, x, graph(op, x, factor.centre)) for k, x in random.slopes.items()
        }
        return _InEpsilons(zero if random.centre is zero else centre, slopes, random.logarithmic)
    return None
