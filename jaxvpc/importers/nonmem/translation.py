"""From a control stream and its data set to a ``Model`` and a ``Study``."""

import dataclasses
import functools
import math
import re
from typing import Any

import numpy as np

from jaxvpc.errors import listing
from jaxvpc.importers.nonmem.advans import Compartments, add_dynamics, read_compartments
from jaxvpc.importers.nonmem.calling import calling, held_inputs
from jaxvpc.importers.nonmem.code import Program
from jaxvpc.importers.nonmem.dataset import Dataset
from jaxvpc.importers.nonmem.endpoints import find_endpoint
from jaxvpc.importers.nonmem.functions import Functions
from jaxvpc.importers.nonmem.graph import Graph, Node, leaves, upstream
from jaxvpc.importers.nonmem.initialisation import keep_empty_while_off, settle_initial_block
from jaxvpc.importers.nonmem.modifiers import ASKED_BY, NAMES, refuse_changing_modifiers, refuse_changing_rates
from jaxvpc.importers.nonmem.observation import (
    Observation,
    OfPrediction,
    find_censoring,
    refuse_shared_residuals,
    split_y,
)
from jaxvpc.importers.nonmem.population import Population
from jaxvpc.importers.nonmem.rows import Rows, column_of
from jaxvpc.importers.nonmem.scope import epsilons, new_program, refuse_changed_data
from jaxvpc.importers.nonmem.study import build_study, study_names
from jaxvpc.model.model import Model
from jaxvpc.pk.solver import Solver

_UNSUPPORTED = re.compile(r"[TX]SCALE|MTDIFF|I_SS|ISSMOD|YLO|YUP|CTLO|CTUP|A_UFLG|SKIP_|RPTON?|NOFIRSTCODE")
_LIKELIHOOD = ("LIKELIHOOD", "-2LOGLIKELIHOOD", "-2LLIKELIHOOD")


@functools.lru_cache(maxsize=16)
def _shared_error(sd: Node) -> Any:
    """One function for each formula, so that equal models share their kernels."""
    return lambda theta: OfPrediction(theta, sd)


class Translation:
    def __init__(self, dataset: Dataset, population: Population, solver: Solver | None, label: str | None) -> None:
        stream = dataset.stream
        self.stream, self.population, self.solver, self.label = stream, population, solver, label
        self.graph, self.rows, self.notes = Graph(), Rows(dataset.table, population.theta), list[str]()
        self.predpp = not stream.all("PRED")
        self.rows.add_supplied_items(predpp=self.predpp)
        self.first, self.observed = self.rows.first, self.rows.observed
        self.program, self.parts = self._run(dataset.synonyms)
        program, graph = self.program, self.graph
        if "Y" not in program.variables:
            stream.refuse("neither $ERROR nor $PRED gives Y.")
        for name in filter(_UNSUPPORTED.fullmatch, program.variables):
            program.lines[name].refuse(f"{name} is not supported.")
        refuse_changed_data(program, (line.text for name in ("PK", "ERROR", "PRED") for line in stream.lines(name)))

        y, line, self.limit = program.variables["Y"], program.lines["Y"], None
        flag = program.variables.get("F_FLAG", graph.zero)
        functions = self._structure(Observation(y, flag, graph.false))
        if calling(stream, "PK").every_record:
            final = program.variables
            if not calling(stream, "ERROR").every_record and self.predpp:
                final = {name: x for name, x in final.items() if self.pk.variables.get(name) is x}
            self.rows.carry(graph, final, [*functions.roots, y, flag, program.exits])
        if "eps" not in y.kinds:
            self._refuse_likelihood("SIMULATION", ("NOPREDICTION",))
        if not population.sigma and "eta" in y.kinds and flag is graph.zero:
            line.refuse("without $SIGMA, NONMEM reads ETA as the residual of single-subject data. Write it as EPS.")
        if flag is not graph.zero:
            y, self.limit = find_censoring(
                graph, y, flag, self.rows, self.observed, population.sigma, program.lines["F_FLAG"]
            )
        if "ID" not in dataset.synonyms and "eta" in y.kinds:
            stream.refuse("the model has effects, and $INPUT has no ID to say which records share them.")
        refuse_shared_residuals(graph, y, self.rows, population, line)
        observation = split_y(graph, y, population.sigma, line)
        items = self.rows.items_behind([*functions.roots, *observation])
        if "DV" in items:
            line.refuse("Y depends on DV, so the model cannot be simulated.")
        if absent := [name for name in dataset.cells.absent if name in items]:
            stream.refuse(f"the model reads {listing(absent)}, and no line of {dataset.path.name} has that many cells.")
        self.endpoint = find_endpoint(
            graph, observation.prediction, self.pk.variables if self.predpp else None, self.rows, self.observed
        )
        self.functions = self._finished(functions, observation)
        self.study = build_study(self.rows, self.functions.columns, self.parts, self.limit)
        refuse_changing_modifiers(self.study, self.functions.dosing, self.rows)
        refuse_changing_rates(self.study, self.functions.dosing, graph, self.rows, population.eta_sd)
        if "TIME" not in self.rows.columns:
            self.notes.append("The data have no TIME, so it counts each subject's records.")
        if self.endpoint is not None:
            self.notes.append(f"{self.endpoint} tells the endpoints apart")
        if skipped := [line.number for line in program.skipped if "PRED_IGNORE_DATA" not in line.text]:
            self.notes.append(f"Not run, as in estimation: line {listing(dict.fromkeys(skipped))}")
        if observation.logarithmic is not graph.false:
            self.notes.append(
                "EXP(EPS) is log-normal here, as NONMEM simulates it. NONMEM estimates it as proportional."
            )

    @property
    def logarithmic(self) -> bool:
        waiting = [self.functions.observation.prediction]
        for node in waiting:
            waiting += [x for x in node.args if node.op in ("select", "add", "sub") and x not in waiting]
        return any(node.op in ("log", "log10") for node in waiting)

    def model(self, functions: Functions | None = None) -> Model:
        functions, population = functions or self.functions, self.population
        parts: dict[str, Any] = {"theta": population.theta, "effects": population.effects, "endpoint": self.endpoint}
        prediction, sd, logarithmic = functions.observation
        (sd,) = self.graph.rewrite([sd], lambda node, _: self.graph.leaf("prediction") if node is prediction else None)
        # An error that is the same for all records need not be worked out, and stored, for each.
        if sd.kinds <= {"theta", "prediction"} and logarithmic is self.graph.false:
            return Model(functions.individual, error=_shared_error(sd), label=self.label, **parts)
        return Model(functions.individual, error=functions.error, label=self.label, **parts)

    def predicting(self, name: str) -> Model | None:
        """A model that predicts one of the code's variables, if that needs nothing more than this one has."""
        node = self.program.variables.get(name)
        if node is None or "eps" in node.kinds:
            return None
        (node,) = self._in_states([node], self.functions.volume)
        if node is self.functions.observation.prediction:
            return self.model()
        read = {column_of(x) for x in upstream([node]) if x.op in ("data", "carried")}
        others = self.functions.volume is not None and set(leaves([node], "state")) - {0}
        if others or not read <= self.functions.columns.keys():
            return None
        return self.model(
            dataclasses.replace(self.functions, observation=Observation(node, self.graph.zero, self.graph.false))
        )

    def _refuse_likelihood(self, record: str, words: tuple[str, ...]) -> None:
        for option in self.stream.options(record):
            if any(map(option.abbreviates, words)):
                option.line.refuse(
                    "Y is a likelihood here, which does not say how to simulate. Write the model in Python."
                )

    def _run(self, synonyms: dict[str, str]) -> tuple[Program, Compartments | None]:
        stream, graph = self.stream, self.graph
        self._refuse_likelihood("ESTIMATION", _LIKELIHOOD)
        program = new_program(graph, stream, self.population, synonyms, self.rows)
        errors = epsilons(graph, self.population)
        if not self.predpp:
            return program.copy(errors).run(stream.lines("PRED")), None
        if not stream.all("SUBROUTINES") or "TIME" not in self.rows.columns:
            stream.refuse("it needs $PRED, or $SUBROUTINES and a TIME in $INPUT.")
        parts = read_compartments(stream)
        pk = calling(stream, "PK")
        self.pk = program.copy(held_inputs(pk, program, self.rows)).run(pk.lines)
        settled = settle_initial_block(self.pk, self.rows)
        add_dynamics(parts, stream, self.pk, program.inputs)
        keep_empty_while_off(parts, self.pk, self.rows)
        states = {f"A({i})": graph.leaf("state", i) for i in range(1, parts.size + 1)}
        error = self.pk.copy({**program.inputs, **errors, **states, "F": self._scaled_amount(parts)})
        error.run(calling(stream, "ERROR").lines)
        for name in settled:
            if error.variables.get(name) is not self.pk.variables.get(name):
                error.lines[name].refuse(f"{name} is set where A_0FLG is 1, and again in $ERROR. Use two names.")
        return error, parts

    def _scale(self, parts: Compartments, number: int) -> Node:
        variables = self.pk.variables
        central = number == parts.observed and (parts.closed or parts.advan == 10)
        return variables.get(f"S{number}") or (variables.get("SC") if central else None) or self.graph.one

    def _scaled_amount(self, parts: Compartments) -> Node:
        """F."""
        graph, given = self.graph, self.rows.columns.get("CMT", np.zeros(len(self.observed)))
        self.rows.table.refuse(
            self.observed & ~np.isin(given, range(parts.size + 1)),
            lambda i: f"CMT is {given[i]:g}. Observations of the output compartment, such as urine, are not supported.",
        )
        numbers = sorted({int(x) or parts.observed for x in given[self.observed]}, key=lambda x: x != parts.observed)
        amounts = [graph("div", graph.leaf("state", x), self._scale(parts, x)) for x in numbers or [parts.observed]]
        value = amounts[0]
        for number, amount in zip(numbers[1:], amounts[1:], strict=True):
            value = graph(
                "select", graph("eq", graph.leaf("data", "CMT"), graph.constant(float(number))), amount, value
            )
        return value

    def _structure(self, observation: Observation) -> Functions:
        parts, graph = self.parts, self.graph
        if parts is None:
            return Functions(None, None, {}, [], observation, {})
        variables, numbers = self.pk.variables, range(1, parts.size + 1)
        dosing = {
            n: {field: variables[f"{key}{n}"] for field, key in NAMES.items() if f"{key}{n}" in variables}
            for n in numbers
        }
        initial = [variables.get(f"A_0({n})", graph.zero) for n in numbers]
        return Functions(parts, None, {n: fields for n, fields in dosing.items() if fields}, initial, observation, {})

    def _in_states(self, nodes: list[Node], volume: Node | None) -> list[Node]:
        """With a closed form's concentration, the state 0, in place of the central amount."""
        if volume is None or self.parts is None:
            return nodes
        graph, central = self.graph, self.graph.leaf("state", self.parts.observed)
        return graph.rewrite(
            nodes, lambda node, _: graph("mul", graph.leaf("state", 0), volume) if node is central else None
        )

    def _finished(self, functions: Functions, observation: Observation) -> Functions:
        graph, parts, volume = self.graph, self.parts, None
        roots = [*functions.roots, *observation, self.program.exits]
        self._refuse_unknown(roots)
        if parts is not None and parts.closed and set(leaves(observation, "state")) <= {parts.observed}:
            central = graph.leaf("state", parts.observed)
            divisors = [x.args[1] for x in upstream(observation) if x.op == "div" and x.args[0] is central]
            usable = [x for x in divisors if x in self.pk.variables.values()]
            # Clearances and volumes cannot express an exchange that runs one way.
            still = {pair: self.rows([rate])[0] == 0 for pair, rate in parts.rates.items()}
            one_way = any((still[a, b] != still[b, a]).any() for a, b in still if (b, a) in still)
            if all(x is graph.zero for x in functions.initial) and not one_way:
                volume = next(iter(usable), graph.one)

        def checked(node: Node, rows: Any, *also: Node) -> Node:
            """NaN where a value has not been set, unless the data show that this never happens."""
            unset = graph.total("or", map(graph.unset, (node, *also)))
            if unset.kinds <= {"data", "carried", "unset"}:
                for row in np.flatnonzero(self.rows([unset])[0] & rows)[:1].tolist():
                    names = [x for x in leaves([unset], "unset") if self.rows([graph.leaf("unset", x)])[0][row]]
                    self.program.lines[names[0]].refuse(
                        f"{listing(names)} is not set on {self.rows.table.place(row)}, and would keep its value from "
                        "the record before. That is supported only for values that the data alone decide. Add an ELSE."
                    )
                return node
            return graph("select", unset, graph.constant(math.nan), node)

        prediction = checked(observation.prediction, self.observed, observation.sd)
        prediction = graph("select", self.program.exits, graph.constant(math.nan), prediction)
        observation = Observation(*self._in_states([prediction, *observation[1:]], volume))
        dosing, initial = functions.dosing, functions.initial
        if parts is not None:
            dosed, rate = self.rows.dosed(parts.dosed), self.rows.columns.get("RATE", 0)
            asked = {field: rate == code for field, code in ASKED_BY.items()}
            dosing = {
                n: {
                    field: checked(x, rows)
                    for field, x in fields.items()
                    if (rows := (dosed == n) & asked.get(field, True)).any()
                }
                for n, fields in dosing.items()
            }
            initial = [checked(x, self.rows.columns["A_0FLG"] == 1) for x in initial]
            rates = {pair: checked(x, True) for pair, x in parts.rates.items()}
            parts = dataclasses.replace(parts, rates=rates, derivatives=[checked(x, True) for x in parts.derivatives])
        functions = Functions(parts, volume, dosing, initial, observation, {}, self.solver)
        read = [
            column_of(x) for x in upstream([*functions.roots, *observation]) if x.op in ("data", "carried", "unset")
        ]
        return dataclasses.replace(functions, columns=study_names(self.rows, read, predpp=self.predpp))

    def _refuse_unknown(self, roots: list[Node]) -> None:
        for name in leaves(roots, "carried"):
            if name not in self.program.variables:
                line = self.program.lines.get(name) or self.program.lines["Y"]
                line.refuse(
                    f"{name} is needed, and is not a data item or a variable that is set before and outside $DES."
                )
