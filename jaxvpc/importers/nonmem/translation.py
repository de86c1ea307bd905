"""From a control stream and its data set to a ``Model`` and a ``Study``."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping

from jaxtyping import Array

from jaxvpc.errors import listing
from jaxvpc.importers.nonmem.calling import read_calling
from jaxvpc.importers.nonmem.code import Interpreter
from jaxvpc.importers.nonmem.dataset import InputData
from jaxvpc.importers.nonmem.endpoints import find_endpoint
from jaxvpc.importers.nonmem.formulas import ModelFormulas
from jaxvpc.importers.nonmem.graph import Graph, Node, states_read, upstream
from jaxvpc.importers.nonmem.m3 import LowerLimit, find_censoring
from jaxvpc.importers.nonmem.modifiers import refuse_changing_modifiers, refuse_changing_rates
from jaxvpc.importers.nonmem.observation import ObservationFormulas, refuse_shared_residuals, split_y
from jaxvpc.importers.nonmem.parameters import RunParameters
from jaxvpc.importers.nonmem.predpp import PKModel, run_predpp
from jaxvpc.importers.nonmem.residual import AdditiveByFormula
from jaxvpc.importers.nonmem.rows import DataRows, column_of
from jaxvpc.importers.nonmem.scope import epsilons, new_interpreter, refuse_changed_data
from jaxvpc.importers.nonmem.stream import Stream
from jaxvpc.importers.nonmem.study import build_study, study_names
from jaxvpc.importers.nonmem.unset import refuse_never_set, require_set, require_structure_set
from jaxvpc.model.model import Model
from jaxvpc.model.residual import Error
from jaxvpc.pk.solver import Solver

_UNSUPPORTED = re.compile(r"[TX]SCALE|MTDIFF|I_SS|ISSMOD|YLO|YUP|CTLO|CTUP|A_UFLG|SKIP_|RPTON?|NOFIRSTCODE")
"""Reserved variables that change what NONMEM computes."""
_LIKELIHOOD = ("LIKELIHOOD", "-2LOGLIKELIHOOD", "-2LLIKELIHOOD")


class Translation:
    """A run's code and data, translated. Making one refuses whatever would not be reproduced.

    Attributes:
        parameters: THETA, OMEGA and SIGMA.
        solver: The user's choice, for differential equations.
        label: The model's.
        graph: That of all the formulas.
        rows: The data set, as the code sees it.
        pk: What $PK and $DES define. None for $PRED.
        code: The interpreter, after all of the code.
        limit: The limit of quantification, if the code has the M3 method.
        endpoint: The column that tells the endpoints apart, if there are several.
        formulas: What ``model()`` evaluates.
        study: The run's own records.
        notes: What the user should know of the translation.
    """

    def __init__(self, dataset: InputData, parameters: RunParameters, solver: Solver | None, label: str | None) -> None:
        stream = dataset.stream
        self.parameters, self.solver, self.label = parameters, solver, label
        self.graph = Graph()
        self.rows = DataRows(dataset.table, parameters.theta, predpp=stream.uses_predpp)
        self.pk, self.code = self._run_code(dataset)
        self._carry_between_records(stream)

        y, self.limit = self._quantified_y(dataset)
        line = self.code.lines["Y"]
        refuse_shared_residuals(self.graph, y, self.rows, parameters, line)
        draft = self._draft(split_y(self.graph, y, parameters.sigma, line))
        items = self.rows.items_behind([*draft.roots, *draft.observation])
        if "DV" in items:
            line.refuse("Y depends on DV, so the model cannot be simulated.")
        if absent := [name for name in dataset.cells.absent if name in items]:
            stream.refuse(f"the model reads {listing(absent)}, and no line of {dataset.path.name} has that many cells.")

        pk_variables = None if self.pk is None else self.pk.variables
        self.endpoint = find_endpoint(self.graph, draft.observation.prediction, pk_variables, self.rows)
        self.formulas = self._finished(draft)
        self.study = build_study(self.rows, self.formulas, self.limit)
        refuse_changing_modifiers(self.study, self.formulas.dosing, self.rows)
        refuse_changing_rates(self.study, self.formulas.dosing, self.graph, self.rows, parameters.eta_sd)
        self.notes = self._notes(draft.observation)

    @property
    def logarithmic(self) -> bool:
        """Whether the prediction is a logarithm, or is made from one by sums and IFs."""
        found = [self.formulas.observation.prediction]
        for node in found:  # The list grows as it is read.
            if node.op in ("select", "add", "sub"):
                found += [x for x in node.args if x not in found]
        return any(node.op in ("log", "log10") for node in found)

    def model(self) -> Model:
        """The model that predicts and simulates Y."""
        return self._model_of(self.formulas)

    def predicting(self, name: str) -> Model | None:
        """A model that predicts one of the code's variables, if that needs nothing more than this one has."""
        graph, formulas = self.graph, self.formulas
        node = self.code.variables.get(name)
        if node is None or "eps" in node.kinds:
            return None
        (node,) = self._in_concentration([node], formulas.volume)
        if node is formulas.observation.prediction:
            return self.model()
        columns = {column_of(x) for x in upstream([node]) if x.op in ("data", "carried")}
        reads_other_amounts = formulas.volume is not None and bool(states_read([node]) - {0})
        if reads_other_amounts or not columns <= formulas.columns.keys():
            return None
        observation = ObservationFormulas(node, graph.zero, graph.false)
        return self._model_of(dataclasses.replace(formulas, observation=observation))

    def _model_of(self, formulas: ModelFormulas) -> Model:
        prediction, sd, logarithmic = formulas.observation
        (sd,) = self.graph.substitute([sd], prediction, self.graph.leaf("prediction"))
        # An error that is the same for all records need not be worked out, and kept, for each.
        shared = sd.kinds <= {"theta", "prediction"} and logarithmic is self.graph.false
        return Model(
            formulas.individual,
            theta=self.parameters.theta,
            effects=self.parameters.effects,
            error=_shared_error(sd) if shared else formulas.error,
            endpoint=self.endpoint,
            label=self.label,
        )

    def _run_code(self, dataset: InputData) -> tuple[PKModel | None, Interpreter]:
        stream = dataset.stream
        _refuse_likelihood(stream, "ESTIMATION", _LIKELIHOOD)
        start = new_interpreter(self.graph, dataset, self.parameters, self.rows)
        residuals = epsilons(self.graph, self.parameters)
        if stream.uses_predpp:
            pk, code = run_predpp(stream, start, residuals, self.rows)
        else:
            pk, code = None, start.copy(residuals).run(stream.lines("PRED"))
        if "Y" not in code.variables:
            stream.refuse("neither $ERROR nor $PRED gives Y.")
        for name in filter(_UNSUPPORTED.fullmatch, code.variables):
            code.lines[name].refuse(f"{name} is not supported.")
        refuse_changed_data(code, stream)
        return pk, code

    def _draft(self, observation: ObservationFormulas) -> ModelFormulas:
        """The formulas as the code has them, before ``_finished``."""
        if self.pk is None:
            return ModelFormulas(None, None, {}, [], observation, {}, self.solver)
        return ModelFormulas(self.pk.compartments, None, self.pk.dosing, self.pk.initial, observation, {}, self.solver)

    def _carry_between_records(self, stream: Stream) -> None:
        """Add the columns of carried values. They are right only for code that NONMEM runs on every record."""
        if not read_calling(stream, "PK").every_record:
            return
        final = self.code.variables
        if not read_calling(stream, "ERROR").every_record and self.pk is not None:
            final = {name: node for name, node in final.items() if self.pk.variables.get(name) is node}
        y, flag = self.code.variables["Y"], self.code.variables.get("F_FLAG", self.graph.zero)
        structure = self._draft(ObservationFormulas(y, self.graph.zero, self.graph.false)).roots
        self.rows.carry(self.graph, final, [*structure, y, flag, self.code.exits])

    def _quantified_y(self, dataset: InputData) -> tuple[Node, LowerLimit | None]:
        """Y as it is for a quantifiable observation, and any limit below which the code makes it a probability."""
        graph, code, sigma = self.graph, self.code, self.parameters.sigma
        y, flag = code.variables["Y"], code.variables.get("F_FLAG", graph.zero)
        if "eps" not in y.kinds:
            _refuse_likelihood(dataset.stream, "SIMULATION", ("NOPREDICTION",))
        limit = None
        if flag is not graph.zero:
            y, limit = find_censoring(graph, y, flag, self.rows, sigma, code.lines["F_FLAG"])
        elif not sigma and "eta" in y.kinds:
            code.lines["Y"].refuse(
                "without $SIGMA, NONMEM reads ETA as the residual of single-subject data. Write it as EPS."
            )
        if "ID" not in dataset.synonyms and "eta" in y.kinds:
            dataset.stream.refuse("the model has effects, and $INPUT has no ID to say which records share them.")
        return y, limit

    def _finished(self, draft: ModelFormulas) -> ModelFormulas:
        """The formulas as the model evaluates them: in a closed form if they can be, and NaN where NONMEM has none."""
        graph, code, rows = self.graph, self.code, self.rows
        refuse_never_set([*draft.roots, *draft.observation, code.exits], code)
        volume = self._closed_form_volume(draft.observation)
        prediction, sd, logarithmic = draft.observation
        prediction = require_set(prediction, rows.observed, code, rows, sd)
        prediction = graph("select", code.exits, graph.constant(math.nan), prediction)
        observation = ObservationFormulas(*self._in_concentration([prediction, sd, logarithmic], volume))
        formulas = dataclasses.replace(draft, volume=volume, observation=observation)
        formulas = require_structure_set(formulas, code, rows)
        nodes = upstream([*formulas.roots, *observation])
        read = [column_of(x) for x in nodes if x.op in ("data", "carried", "unset")]
        return dataclasses.replace(formulas, columns=study_names(rows, read, predpp=self.pk is not None))

    def _closed_form_volume(self, observation: ObservationFormulas) -> Node | None:
        """The volume with which the model can be a closed form, or None if it has to be a ``Linear``.

        A closed form starts empty, and shows only its central amount divided by a volume. Any volume gives the same
        predictions, so this takes the one that the code divides by, which then cancels.
        """
        graph, pk = self.graph, self.pk
        if pk is None or not pk.compartments.closed or not states_read(observation) <= {pk.compartments.observed}:
            return None
        if any(node is not graph.zero for node in pk.initial):
            return None
        # Clearances and volumes cannot express an exchange that runs one way.
        is_zero = {pair: self.rows.evaluate([rate])[0] == 0 for pair, rate in pk.compartments.rates.items()}
        if any((is_zero[a, b] != is_zero[b, a]).any() for a, b in is_zero if (b, a) in is_zero):
            return None
        central = graph.leaf("state", pk.compartments.observed)
        divisors = [x.args[1] for x in upstream(observation) if x.op == "div" and x.args[0] is central]
        return next((x for x in divisors if x in pk.variables.values()), graph.one)

    def _in_concentration(self, nodes: list[Node], volume: Node | None) -> list[Node]:
        """For a closed form, put its concentration (the state 0) times the volume in place of the central amount."""
        if volume is None or self.pk is None:
            return nodes
        graph, central = self.graph, self.graph.leaf("state", self.pk.compartments.observed)
        return graph.rewrite(
            nodes, lambda node, _: graph("mul", graph.leaf("state", 0), volume) if node is central else None
        )

    def _notes(self, observation: ObservationFormulas) -> list[str]:
        notes = []
        if "TIME" not in self.rows.columns:
            notes.append("The data have no TIME, so it counts each subject's records.")
        if self.endpoint is not None:
            notes.append(f"{self.endpoint} tells the endpoints apart")
        if skipped := [line.number for line in self.code.skipped if "PRED_IGNORE_DATA" not in line.text]:
            notes.append(f"Not run, as in estimation: line {listing(dict.fromkeys(skipped))}")
        if observation.logarithmic is not self.graph.false:
            notes.append("EXP(EPS) is log-normal here, as NONMEM simulates it. NONMEM estimates it as proportional.")
        return notes


@functools.lru_cache(maxsize=16)
def _shared_error(sd: Node) -> Callable[[Mapping[str, Array]], Error]:
    """One function for each formula, so that equal models share their kernels."""
    return lambda theta: AdditiveByFormula(theta, sd)


def _refuse_likelihood(stream: Stream, record: str, words: tuple[str, ...]) -> None:
    """Refuse the options of a record which say that Y is a likelihood."""
    for option in stream.options(record):
        if any(map(option.abbreviates, words)):
            option.line.refuse("Y is a likelihood here, which does not say how to simulate. Write the model in Python.")
