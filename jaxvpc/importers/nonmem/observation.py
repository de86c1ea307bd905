"""From the formula for Y to a prediction, a residual error, and any censoring."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key

from jaxvpc.importers.nonmem.graph import COMPARISONS, Graph, Node, evaluate, leaves, upstream
from jaxvpc.importers.nonmem.population import Population
from jaxvpc.importers.nonmem.rows import Rows
from jaxvpc.importers.nonmem.stream import Line
from jaxvpc.model.residual import PerRecord, PerRecordLike, Symmetric
from jaxvpc.study.records import starts


class Observation(NamedTuple):
    prediction: Node
    sd: Node
    logarithmic: Node
    """The condition under which Y is the prediction times exp(sd·ε), and not plus sd·ε."""


class AdditiveOrLogNormal(Symmetric):
    """For a $ERROR that has both forms."""

    sd: Any
    logarithmic: Any
    df: Any

    def __init__(self, sd: Any, logarithmic: Any) -> None:
        self.sd, self.logarithmic, self.df = sd, logarithmic, None

    def scale(self, prediction: PerRecord) -> PerRecord:
        return self.sd * jnp.ones_like(prediction)

    def transform(self, y: PerRecordLike) -> PerRecord:
        return jnp.where(self.logarithmic > 0, jnp.log(jnp.where(self.logarithmic > 0, y, 1.0)), y)

    def sample(self, key: Key[Array, ""], prediction: PerRecord) -> PerRecord:
        noise = self.sd * self._noise(key, prediction.shape)
        return jnp.where(self.logarithmic > 0, prediction * jnp.exp(self.logarithmic * noise), prediction + noise)

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        mean = prediction * jnp.exp(self.logarithmic * self.sd**2 / 2)
        return mean, jnp.where(self.logarithmic > 0, mean**2 * jnp.expm1(self.logarithmic * self.sd**2), self.sd**2)

    def log_density(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        return super().log_density(y, prediction) - self.logarithmic * self.transform(y)


class OfPrediction(Symmetric):
    """Additive, with an SD that is a formula of the prediction and the parameters alone."""

    theta: dict[str, Any]
    formula: Node = eqx.field(static=True)
    df: Any

    def __init__(self, theta: dict[str, Any], formula: Node) -> None:
        self.theta, self.formula, self.df = {name: theta[name] for name in leaves([formula], "theta")}, formula, None

    def scale(self, prediction: PerRecord) -> PerRecord:
        (sd,) = evaluate(jnp, [self.formula], lambda node: self.theta[node.value] if node.op == "theta" else prediction)
        return sd * jnp.ones_like(prediction)


class _Form(NamedTuple):
    centre: Node
    slopes: dict[int, Node]
    logarithmic: Node


def _split(graph: Graph, y: Node, line: Line) -> _Form:
    forms: dict[Node, _Form] = {}
    for node in upstream([y]):
        form = _form(graph, node, [forms[x] for x in node.args])
        if form is None:
            line.refuse("Y must be a prediction plus terms in EPS, or a prediction times EXP of such terms.")
        forms[node] = form
    return forms[y]


def refuse_shared_residuals(graph: Graph, y: Node, rows: Rows, population: Population, line: Line) -> None:
    """The records of an L2 group have one draw of each EPS between them, and here every record draws its own."""
    if "L2" not in rows.columns:
        return
    slopes, observed = _split(graph, y, line).slopes, rows.observed
    group = np.cumsum(rows.first | starts(rows.columns["L2"]))
    # A slope that depends on more than the data may vanish at one trial value by chance, or in one branch.
    uses = {
        number: observed & np.any([rows([slope], trial)[0] != 0 for trial in (-30.0, 1e-3, 0.7, 30.0, 1e6)], axis=0)
        for number, slope in slopes.items()
    }
    for (i, j), name in population.sigma.items():
        if i in uses and j in uses and (population.theta[name] != 0 or name in population.renamed):
            others = np.bincount(group, uses[j])[group] - uses[j]
            what = f"EPS({i}) is shared with" if i == j else f"EPS({i}) is correlated with EPS({j}) on"
            message = (
                f"{what} another observation of the same L2 group. Residuals that are correlated between records are "
                "not supported. To check without that correlation, write L2=DROP in $INPUT."
            )
            rows.table.refuse(uses[i] & (others > 0), lambda _, message=message: message)  # type: ignore[misc]


def split_y(graph: Graph, y: Node, sigma: dict[tuple[int, int], str], line: Line) -> Observation:
    centre, slopes, logarithmic = _split(graph, y, line)
    terms = [
        graph(
            "mul",
            graph("mul", slopes[i], slopes[j]),
            graph("mul", graph.leaf("theta", name), graph.constant(1.0 + (i != j))),
        )
        for (i, j), name in sigma.items()
        if i in slopes and j in slopes
    ]
    sd = graph("sqrt", graph.total("add", terms))
    if len(slopes) == 1:
        ((i, slope),) = slopes.items()
        sd = graph("mul", graph("abs", slope), graph("sqrt", graph.leaf("theta", sigma[i, i])))
    return Observation(centre, sd, logarithmic)


def _form(graph: Graph, node: Node, args: list[_Form]) -> _Form | None:
    op, zero = node.op, graph.zero
    if "eps" not in node.kinds:
        return _Form(node, {}, graph.false)
    if op == "eps":
        return _Form(zero, {node.value: graph.one}, graph.false)
    first, last = args[0], args[-1]
    numbers = sorted({number for form in args for number in form.slopes})
    additive, centre = all(form.logarithmic is graph.false for form in args), graph(op, *(x.centre for x in args))
    if op == "guard" and not first.slopes:
        return last
    if op == "select" and not first.slopes:
        slopes = {k: graph(op, first.centre, *(x.slopes.get(k, zero) for x in args[1:])) for k in numbers}
        return _Form(centre, slopes, graph(op, first.centre, *(x.logarithmic for x in args[1:])))
    if op in ("add", "sub", "neg") and additive:
        return _Form(centre, {k: graph(op, *(x.slopes.get(k, zero) for x in args)) for k in numbers}, graph.false)
    if op == "exp" and additive:
        return _Form(centre, first.slopes, graph.true)
    if (op == "mul" and not (first.slopes and last.slopes)) or (op == "div" and not last.slopes):
        random, factor = (first, last) if first.slopes else (last, first)
        scaled = {
            k: graph("select", random.logarithmic, x, graph(op, x, factor.centre)) for k, x in random.slopes.items()
        }
        return _Form(zero if random.centre is zero else centre, scaled, random.logarithmic)
    return None


class LowerLimit(NamedTuple):
    """The lower limit of quantification."""

    censored: Bool[np.ndarray, " record"]
    value: Float[np.ndarray, " record"]
    """NaN where there is none."""


class Censoring(NamedTuple):
    y: Node
    """As it is for a quantifiable record."""
    limit: LowerLimit


def find_censoring(
    graph: Graph, y: Node, flag: Node, rows: Rows, observed: np.ndarray, sigma: dict[tuple[int, int], str], line: Line
) -> Censoring:
    """Recognise the M3 method by what it computes, however it is written.

    The comparisons on one column decide F_FLAG. With them turned one way, Y must be what it is on the quantifiable
    records; turned the other way, it must be the probability of that Y lying below a limit that no parameter moves.
    """
    if flag.kinds <= {"data", "carried"} and not rows([graph.unset(flag)])[0][observed].any():
        censored = (rows([flag])[0] != 0) & observed
        atoms = [node for node in upstream([flag]) if node.op in COMPARISONS]
        for column in sorted(set(leaves([flag], "data")), key=lambda name: (name != "DV", name)):
            own = [atom for atom in atoms if column in leaves([atom], "data")]
            usual = [bool(2 * x[observed & ~censored].sum() > (observed & ~censored).sum()) for x in rows(own)]
            turned = [bool(x[censored].all()) for x in rows(own)] if censored.any() else [not x for x in usual]
            found = _try(graph, y, flag, rows, observed, censored, dict(zip(own, turned, strict=True)), sigma, line)
            if found is not None:
                return found
    return line.refuse(
        "F_FLAG is supported for the M3 method alone: Y = PHI((limit - prediction)/SD) on records that the data mark."
    )


def _try(
    graph: Graph,
    y: Node,
    flag: Node,
    rows: Rows,
    observed: Any,
    censored: Any,
    atoms: dict[Node, bool],
    sigma: Any,
    line: Line,
) -> Censoring | None:
    def forced(censors: bool, phi: Node | None = None) -> list[Node]:
        def change(node: Node, args: list[Node]) -> Node | None:
            if node in atoms:
                return graph.constant(atoms[node] == censors)
            return phi or args[0] if censors and node.op == "ndtr" else None

        return graph.rewrite([y, flag], change)

    (plain, never), (z, limited) = forced(False), forced(True)
    applies, quarter = (rows([limited])[0] != 0) & observed, graph.constant(0.25)
    if rows([never])[0][observed].any() or not np.allclose(
        rows(forced(True, quarter)[:1], 0.7)[0][applies], quarter.value
    ):
        return None
    prediction, sd, logarithmic = split_y(graph, plain, sigma, line)
    trials = [rows([y, prediction, sd, z], trial) for trial in (1e-3, 0.03, 0.7)]
    limits = np.array([centre + spread * distance for _, centre, spread, distance in trials])
    same = all(
        np.allclose(full[observed & ~censored], centre[observed & ~censored], equal_nan=True)
        for full, centre, *_ in trials
    )
    steady = np.allclose(limits[:, applies], limits[0, applies], rtol=1e-6, atol=1e-9)
    if not same or not steady or logarithmic is not graph.false or (censored & ~applies).any():
        return None
    digits = np.array([float(f"{x:.10g}") for x in limits[0]])
    return Censoring(plain, LowerLimit(censored, np.where(applies, digits, np.nan)))
