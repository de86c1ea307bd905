"""CALLFL and its phrases: the records on which NONMEM runs $PK and $ERROR."""

import re
from typing import NamedTuple

from jaxvpc.importers.nonmem.code import Program
from jaxvpc.importers.nonmem.graph import Node
from jaxvpc.importers.nonmem.rows import Rows
from jaxvpc.importers.nonmem.stream import Line, Stream
from jaxvpc.study.records import starts

_PHRASES = {"EVERY": -1, "NEW": 0, "OBS": 0, "ONCE": 1}


class Calling(NamedTuple):
    flag: int
    lines: list[Line]
    """The code without that statement."""

    @property
    def every_record(self) -> bool:
        return self.flag == -1


def calling(stream: Stream, name: str) -> Calling:
    flag, lines = -1, []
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
        if flag not in (-1, 0, int(name == "PK")):
            line.refuse(f"CALLFL={flag} is not supported in ${name}.")
    return Calling(flag, lines)


def held_inputs(pk: Calling, program: Program, rows: Rows) -> dict[str, Node]:
    """The data items as $PK last saw them, if it runs only for a new subject, or for a new time."""
    if pk.every_record:
        return {}
    columns = rows.columns
    called = rows.first | (starts(columns["TIME"]) & (pk.flag == 0))
    rows.table.refuse(
        (columns.get("CALL", 0) != 0) | ((columns["EVID"] >= 3) & ~called),
        lambda _: "CALL and resets are not supported together with CALLFL in $PK.",
    )
    items = {name: node.value for name, node in program.inputs.items() if node.op == "data"}
    return {name: program.graph.leaf("data", rows.hold(column, called)) for name, column in items.items()}
