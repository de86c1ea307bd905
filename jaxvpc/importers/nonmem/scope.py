"""What the names in abbreviated code mean before its first statement: data items, parameters and $ABBREVIATED."""

import re
from dataclasses import replace

import numpy as np

from jaxvpc.importers.nonmem.calling import read_calling
from jaxvpc.importers.nonmem.code import Interpreter
from jaxvpc.importers.nonmem.dataset import InputData
from jaxvpc.importers.nonmem.filters import Filter
from jaxvpc.importers.nonmem.graph import Graph, Node
from jaxvpc.importers.nonmem.parameters import RunParameters
from jaxvpc.importers.nonmem.rows import DataRows
from jaxvpc.importers.nonmem.stream import Stream

_IN_ESTIMATION = {
    "ICALL": 2.0,
    "IREP": 0.0,
    "COMACT": 0.0,
    "MIXNUM": 1.0,
    "MIXEST": 1.0,
    "NPDE_MODE": 0.0,
    "PRED_IGNORE_DATA_TEST": 0.0,
}
"""The reserved variables that say what NONMEM is doing, as they are while it estimates."""
_IGNORE = "PRED_IGNORE_DATA"


def new_interpreter(graph: Graph, dataset: InputData, parameters: RunParameters, rows: DataRows) -> Interpreter:
    """An interpreter that knows the data items, THETA and ETA. EPS is left out, since $PK does not know it."""
    stream = dataset.stream
    inputs = {name: graph.constant(value) for name, value in _IN_ESTIMATION.items()}
    supplied = {name: name for name in ("NEWIND", "MDV", "EVID", "A_0FLG") if name in rows.columns}
    inputs |= {name: graph.leaf("data", column) for name, column in (supplied | dataset.synonyms).items()}
    inputs |= {f"THETA({i})": graph.leaf("theta", name) for i, name in enumerate(parameters.thetas, 1)}
    inputs |= {f"ETA({i})": graph.leaf("eta", name) for i, name in enumerate(parameters.etas, 1)}
    replacements = {"A_INITIAL": "A_0", **parameters.labels, **_replacements(stream)}
    return Interpreter(graph, inputs, replacements, _integers(stream))


def epsilons(graph: Graph, parameters: RunParameters) -> dict[str, Node]:
    """The further inputs of $ERROR and $PRED."""
    numbers = range(1, parameters.epsilons + 1)
    return {f"{name}({i})": graph.leaf("eps", i) for name in ("EPS", "ERR") for i in numbers}


def _replacements(stream: Stream) -> dict[str, str]:
    """The text that each REPLACE in $ABBREVIATED stands for. A name for an ETA also names its MU."""
    found = {}
    for line in stream.lines("ABBREVIATED"):
        if re.search(r"\bREP(L|LA|LAC|LACE)?\b", text := line.text.upper()):
            match = re.fullmatch(r"REP\w* +(\w+(?:\(\w+\))?) *= *(\w+(?:\([0-9]+\))?|[0-9.E+-]+)", text)
            if match is None:
                line.refuse("REPLACE is supported for one name at a time, as in REPLACE THETA(CL)=THETA(1).")
            found[match[1]] = match[2]
            if effect := re.fullmatch(r"ETA\((\w+)\)=ETA\(([0-9]+)\)", f"{match[1]}={match[2]}"):
                found[f"MU_{effect[1]}"] = f"MU_{effect[2]}"
    return found


def _integers(stream: Stream) -> frozenset[str]:
    """The variables that $ABBREVIATED declares as integers. There a type holds only for the name that follows it."""
    text = " ".join(line.text for line in stream.lines("ABBREVIATED")).upper()
    return frozenset(re.findall(r"\b(?:INTEGER|DOWHILE)[\s,&]+(\w+)", text))


def without_ignored(dataset: InputData, parameters: RunParameters) -> InputData:
    """Make the pass in which the code may set PRED_IGNORE_DATA to drop a record."""
    stream, graph = dataset.stream, Graph()
    lines = stream.lines("PRED") or read_calling(stream, "PK").lines
    if not any(_IGNORE in line.text.upper() for line in lines):
        return dataset
    rows = DataRows(dataset.table, parameters.theta, predpp=stream.uses_predpp)
    in_this_pass = {"ICALL": graph.constant(-1.0), f"{_IGNORE}_TEST": graph.one, _IGNORE: graph.zero}
    code = new_interpreter(graph, dataset, parameters, rows)
    code = replace(code.copy(epsilons(graph, parameters) | in_this_pass), returns=True).run(lines)
    flag = code.value(_IGNORE)
    if not flag.kinds <= {"data"}:
        code.lines[_IGNORE].refuse(f"{_IGNORE} must follow from the record's own data items.")
    drops = dataset.cells.text.index.isin(dataset.table.frame.index[rows.evaluate([flag])[0] != 0])
    return replace(dataset, ignored=Filter(_IGNORE, np.asarray(drops)))


def refuse_changed_data(code: Interpreter, stream: Stream) -> None:
    """Before it estimates, NONMEM lets the code pass through the data set and rewrite it, in a block skipped here."""
    lines = [line for name in ("PK", "ERROR", "PRED") for line in stream.lines(name)]
    if not any(re.search(r"\bCALL +PASS\b|\bDO *WHILE *\( *DATA *\)", line.text.upper()) for line in lines):
        return
    for line in code.skipped:
        for name in re.findall(r"(\w+) *=(?!=)", line.text):
            if name in code.inputs and code.inputs[name].op == "data":
                line.refuse(f"this changes {name} in the data set, which is not supported. Change the file.")
