"""$SUBROUTINES and $MODEL: the compartments, and the rates between them as formulas."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxvpc.importers.nonmem.code import Program
from jaxvpc.importers.nonmem.graph import Node
from jaxvpc.importers.nonmem.stream import Line, Stream
from jaxvpc.pk.states import MAX_STATES

# Each translation is written for a model without a depot. $1, $2 and $3 are the central and peripheral compartments.
_TRANSLATIONS = {
    (0, 2): "K=CL/V",
    (1, 3): "K=CL/V K$1$2=Q/V K$2$1=Q/(VSS-V)",
    (1, 4): "K=CL/V$1 K$1$2=Q/V$1 K$2$1=Q/V$2",
    (1, 5): "K$2$1=(AOB*BETA+ALPHA)/(AOB+1) K=ALPHA*BETA/K$2$1 K$1$2=ALPHA+BETA-K$2$1-K",
    (1, 6): "K=ALPHA*BETA/K$2$1 K$1$2=ALPHA+BETA-K$2$1-K",
    (2, 4): "K=CL/V$1 K$1$2=Q$2/V$1 K$2$1=Q$2/V$2 K$1$3=Q$3/V$1 K$3$1=Q$3/V$3",
    (2, 6): "K=ALPHA*BETA*GAMMA/(K$2$1*K$3$1) "
    "K$1$3=(ALPHA*BETA+ALPHA*GAMMA+BETA*GAMMA+K$3$1*(K$3$1-ALPHA-BETA-GAMMA)-K*K$2$1)/(K$2$1-K$3$1) "
    "K$1$2=ALPHA+BETA+GAMMA-K-K$1$3-K$2$1-K$3$1",
}
_CLOSED = {1: (0, 0), 2: (1, 0), 3: (0, 1), 4: (1, 1), 11: (0, 2), 12: (1, 2)}
"""The numbers of depots and of peripheral compartments."""
_LINEAR, _SOLVED, _SATURABLE = (5, 7), (6, 8, 9, 13, 14, 15), 10


@dataclass
class Compartments:
    advan: int
    trans: int
    line: Line
    digits: float
    """TOL."""
    size: int = 1
    dosed: int = 1
    observed: int = 1
    """The default compartments."""
    rates: dict[tuple[int, int], Node] = field(default_factory=dict)
    """From one compartment to another, or out to 0."""
    derivatives: list[Node] = field(default_factory=list)
    off: dict[int, Line] = field(default_factory=dict)
    """The compartments that are INITIALOFF, each with the line that says so."""

    @property
    def closed(self) -> bool:
        return self.advan in _CLOSED


def read_compartments(stream: Stream) -> Compartments:
    numbers, line = {"TRANS": 1.0, "TOL": 12.0}, stream.all("SUBROUTINES")[0].lines[0]
    for option in stream.options("SUBROUTINES"):
        match = re.fullmatch(
            r"(?:ADVAN|TRANS)?(ADVAN|TRANS|A?TOL|SSA?TOL|SS)([0-9]{1,2})", (option.name + option.value).upper()
        )
        if match is None:
            option.line.refuse(f"{option.name} is not supported: a model cannot use Fortran of its own.")
        numbers[match[1]] = int(match[2])
    found = Compartments(int(numbers.get("ADVAN", 0)), int(numbers["TRANS"]), line, numbers["TOL"])
    if found.advan not in (*_CLOSED, *_LINEAR, *_SOLVED, _SATURABLE):
        line.refuse("it needs one of ADVAN1 to ADVAN15.")
    depots, peripherals = _CLOSED.get(found.advan, (0, -1))
    if found.trans != 1 and (peripherals, found.trans) not in _TRANSLATIONS:
        line.refuse(f"ADVAN{found.advan} has no TRANS{found.trans}.")
    if found.closed:
        found.size, found.observed = depots + 1 + peripherals, depots + 1
    elif found.advan != _SATURABLE:
        _read_model(stream, found)
    return found


def _read_model(stream: Stream, found: Compartments) -> None:
    attributes: list[list[str]] = []
    size = 0
    for option in stream.options("MODEL"):
        name = option.name.upper()
        if option.abbreviates("COMPARTMENT", 4):
            words = re.findall(r"[^\s,()'\"]+", option.value.upper())
            attributes.append(words)
            for word in words if words[:1] in (["INITIALOFF"], ["EQUILIBRIUM"]) else words[1:]:
                if word.startswith("INI"):
                    found.off[len(attributes)] = option.line
                elif not word.startswith(("DEF", "NOO", "NOD")):
                    option.line.refuse(f"the compartment attribute {word} is not supported.")
        elif name.startswith("NC") and option.value.isdecimal():
            size = int(option.value[:4])
        elif not name.startswith("NPA"):
            option.line.refuse(f"the $MODEL option {option.name} is not supported.")
    found.size = max(size, len(attributes))
    if not 0 < found.size <= MAX_STATES:
        found.line.refuse(f"ADVAN{found.advan} needs a $MODEL with 1 to {MAX_STATES} compartments.")

    def default(attribute: str, name: str, otherwise: int) -> int:
        marked = [i for i, words in enumerate(attributes, 1) if any(word.startswith(attribute) for word in words)]
        return next(iter(marked or [i for i, words in enumerate(attributes, 1) if words[:1] == [name]]), otherwise)

    dosable = (i for i, words in enumerate([*attributes, []], 1) if not any(x.startswith("NOD") for x in words[1:]))
    found.dosed, found.observed = default("DEFD", "DEPOT", next(dosable)), default("DEFO", "CENTRAL", 1)


def add_dynamics(found: Compartments, stream: Stream, pk: Program, inputs: Mapping[str, Node]) -> None:
    """$DES reads the ``inputs`` of the current record, also where CALLFL keeps $PK from seeing it."""
    graph, line = pk.graph, found.line
    states = {f"A({i})": graph.leaf("state", i) for i in range(1, found.size + 1)}
    if found.closed:
        depots, peripherals = _CLOSED[found.advan]
        code = re.sub(r"\$(\d)", lambda x: str(int(x[1]) + depots), _TRANSLATIONS.get((peripherals, found.trans), ""))
        done = Program(graph, pk.inputs, {}, variables=dict(pk.variables), lines=pk.lines).run(
            [line._replace(text=x) for x in code.split()]
        )
        centre = found.observed
        pairs = [(1, 2)] * depots + [(centre, 0)]
        pairs += [pair for other in range(centre + 1, found.size + 1) for pair in ((centre, other), (other, centre))]
        names = ["KA"] * depots + ["K", *(f"K{a}{b}" for a, b in pairs[depots + 1 :])]
        for name, pair in zip(names, pairs, strict=True):
            pk.lines.setdefault(name, line)
            found.rates[pair] = done.value(name)
    elif found.advan in _LINEAR:
        for name, node in pk.variables.items():
            if link := _link(name, found.size, pk.lines.get(name, line)):
                found.rates[link] = node
    else:
        lines = stream.lines("DES") if found.advan in _SOLVED else [line._replace(text="DADT(1)=-VM*A(1)/(KM+A(1))")]
        done = pk.copy({**inputs, **states, "T": graph.leaf("time")}).run(lines)
        pk.lines |= done.lines
        if not any(name.startswith("DADT") for name in done.variables) or done.exits is not pk.exits:
            line.refuse(f"ADVAN{found.advan} needs a $DES that gives DADT, and has no EXIT.")
        found.derivatives = [done.variables.get(f"DADT({i})", graph.zero) for i in range(1, found.size + 1)]
        # After a solve, these hold whatever the solver's last trial left in them.
        for name in (name for name, node in done.variables.items() if node is not pk.variables.get(name)):
            pk.variables.pop(name, None)


def _link(name: str, size: int, line: Line) -> tuple[int, int] | None:
    if match := re.fullmatch(r"K([0-9]+)T([0-9]+)", name):
        readings = [(match[1], match[2])]
    elif re.fullmatch(r"K[0-9]{2,4}", name):
        readings = [(name[1:cut], name[cut:]) for cut in range(2, len(name)) if name[cut:] == "0" or name[cut] != "0"]
    else:
        return None
    pairs = [(int(a), int(b) % (size + 1)) for a, b in readings if 1 <= int(a) <= size and int(a) != int(b) <= size + 1]
    if len(set(pairs)) > 1:
        line.refuse(f"{name} could link more than one pair of compartments. Write it as KiTj.")
    return next(iter(pairs), None)
