"""CALLFL and its phrases: the records on which NONMEM runs $PK and $ERROR."""

import re
from typing import NamedTuple

from jaxvpc.importers.nonmem.code import Interpreter
from jaxvpc.importers.nonmem.graph import Node
from jaxvpc.importers.nonmem.rows import DataRows
from jaxvpc.importers.nonmem.stream import Line, Stream
from jaxvpc.study.records import starts

_EVERY_RECORD, _SOME_RECORDS, _ONCE = -1, 0, 1
_PHRASES = {"EVERY": _EVERY_RECORD, "NEW": _SOME_RECORDS, "OBS": _SOME_RECORDS, "ONCE": _ONCE}


class Calling(NamedTuple):
    """When a block of code is run.

    Attributes:
        flag: CALLFL. 0 runs $PK at each new time and $ERROR on observations, and 1 runs $PK once for a subject.
        lines: The code, without the statement that sets the flag.
    """

    flag: int
    lines: list[Line]

    @property
    def every_record(self) -> bool:
        return self.flag == _EVERY_RECORD


def read_calling(stream: Stream, name: str) -> Calling:
    """That of the record "PK" or "ERROR"."""
    supported = (_EVERY_RECORD, _SOME_RECORDS, _ONCE) if name == "PK" else (_EVERY_RECORD, _SOME_RECORDS)
    flag, lines = _EVERY_RECORD, []
    for line in stream.lines(name):
        text = line.text.upper()
        if match := re.fullmatch(r"\(? *CALLFL *= *(-?[0-9]) *\)?", text):
            flag = int(match[1])
        elif match := re.fullmatch(r"\( *(?:ONLY +)?(EVERY|NEW|OBS|ONCE)[A-Z ]*\)", text):
            flag = _PHRASES[match[1]]
        elif re.match(r"\(|.*\bCALLFL\b", text):
            line.refuse("this pseudo-statement is not supported.")
        else:
            lines.append(line)
        if flag not in supported:
            line.refuse(f"CALLFL={flag} is not supported in ${name}.")
    return Calling(flag, lines)


def held_inputs(pk: Calling, code: Interpreter, rows: DataRows) -> dict[str, Node]:
    """The data items as $PK last saw them, if it runs only for a new subject, or for a new time."""
    if pk.every_record:
        return {}
    columns = rows.columns
    called = rows.first | (starts(columns["TIME"]) & (pk.flag == _SOME_RECORDS))
    rows.refuse(
        (rows.item("CALL") != 0) | ((columns["EVID"] >= 3) & ~called),
        "CALL and resets are not supported together with CALLFL in $PK.",
    )
    items = {name: node.name for name, node in code.inputs.items() if node.op == "data"}
    return {name: code.graph.leaf("data", rows.hold(column, called)) for name, column in items.items()}
