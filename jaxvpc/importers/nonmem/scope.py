"""What the names in abbreviated code mean before its first statement: data items, parameters and $ABBREVIATED."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxvpc.importers.nonmem.calling import calling
from jaxvpc.importers.nonmem.code import Program
from jaxvpc.importers.nonmem.dataset import Dataset
from jaxvpc.importers.nonmem.filters import Filter
from jaxvpc.importers.nonmem.graph import Graph, Node
from jaxvpc.importers.nonmem.population import Population
from jaxvpc.importers.nonmem.rows import Rows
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
_IGNORE = "PRED_IGNORE_DATA"


def new_program(graph: Graph, stream: Stream, population: Population, synonyms: dict[str, str], rows: Rows) -> Program:
    """Without EPS, which $PK does not know."""
    inputs = {name: graph.constant(value) for name, value in _IN_ESTIMATION.items()}
    supplied = {name: name for name in ("NEWIND", "MDV", "EVID", "A_0FLG") if name in rows.columns}
    inputs |= {name: graph.leaf("data", column) for name, column in (supplied | synonyms).items()}
    inputs |= {f"THETA({i})": graph.leaf("theta", name) for i, name in enumerate(population.thetas, 1)}
    inputs |= {f"ETA({i})": graph.leaf("eta", name) for i, name in enumerate(population.etas, 1)}
    replacements = {"A_INITIAL": "A_0", **population.labels, **_replacements(stream)}
    return Program(graph, inputs, replacements, _integers(stream))


def epsilons(graph: Graph, population: Population) -> dict[str, Node]:
    numbers = range(1, population.epsilons + 1)
    return {f"{name}({i})": graph.leaf("eps", i) for name in ("EPS", "ERR") for i in numbers}


def _replacements(stream: Stream) -> dict[str, str]:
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
    """In a DECLARE, a type holds only for the name that follows it."""
    text = " ".join(line.text for line in stream.lines("ABBREVIATED")).upper()
    return frozenset(re.findall(r"\b(?:INTEGER|DOWHILE)[\s,&]+(\w+)", text))


def without_ignored(dataset: Dataset, population: Population) -> Dataset:
    """Make the pass in which the code may set PRED_IGNORE_DATA to drop a record."""
    stream, graph = dataset.stream, Graph()
    lines = stream.lines("PRED") or calling(stream, "PK").lines
    if not any(_IGNORE in line.text.upper() for line in lines):
        return dataset
    rows = Rows(dataset.table, population.theta)
    rows.add_supplied_items(predpp=not stream.all("PRED"))
    in_this_pass = {"ICALL": graph.constant(-1.0), f"{_IGNORE}_TEST": graph.one, _IGNORE: graph.zero}
    program = new_program(graph, stream, population, dataset.synonyms, rows)
    program = replace(program.copy(epsilons(graph, population) | in_this_pass), returns=True).run(lines)
    flag = program.value(_IGNORE)
    if not flag.kinds <= {"data"}:
        program.lines[_IGNORE].refuse(f"{_IGNORE} must follow from the record's own data items.")
    drops = dataset.cells.text.index.isin(dataset.table.frame.index[rows([flag])[0] != 0])
    return replace(dataset, ignored=Filter(_IGNORE, np.asarray(drops)))


def refuse_changed_data(program: Program, statements: Iterable[str]) -> None:
    """Before it estimates, NONMEM lets the code pass through the data set and rewrite it."""
    if any(re.search(r"\bCALL +PASS\b|\bDO *WHILE *\( *DATA *\)", text.upper()) for text in statements):
        for line in program.skipped:
            for name in re.findall(r"(\w+) *=(?!=)", line.text):
                if program.inputs.get(name, program.graph.zero).op == "data":
                    line.refuse(f"this changes {name} in the data set, which is not supported. Change the file.")
