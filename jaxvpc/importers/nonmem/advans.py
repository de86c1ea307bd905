"""$SUBROUTINES and $MODEL: the compartments, and the rates between them as formulas."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxvpc.importers.nonmem.code import Interpreter
from jaxvpc.importers.nonmem.graph import Node
from jaxvpc.importers.nonmem.stream import Line, Stream
from jaxvpc.pk.states import MAX_STATES

# Code that gives the rate constants, by the number of peripheral compartments and of the TRANS. $1, $2 and $3 stand for
# the numbers of the central and peripheral compartments, which a depot raises by one.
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
"""For each ADVAN with a closed form, its numbers of depots and of peripheral compartments."""
_LINEAR, _SOLVED, SATURABLE = (5, 7), (6, 8, 9, 13, 14, 15), 10


@dataclass
class Compartments:
    """The compartments of a run, numbered from 1. ``add_dynamics`` fills in either the rates or the derivatives.

    Attributes:
        advan: The number of its ADVAN.
        trans: That of its TRANS.
        line: Where $SUBROUTINES is.
        digits: TOL: how many digits of a solution the run asked for.
        size: How many compartments there are, without the output compartment.
        dosed: The default compartment for doses.
        observed: The default compartment for observations. In a closed form it is the central one.
        rates: The first-order rate for each (source, sink). The sink 0 is the outside.
        derivatives: DADT of each compartment.
        off: The compartments that are INITIALOFF, each with the line that says so.
    """

    advan: int
    trans: int
    line: Line
    digits: float
    size: int = 1
    dosed: int = 1
    observed: int = 1
    rates: dict[tuple[int, int], Node] = field(default_factory=dict)
    derivatives: list[Node] = field(default_factory=list)
    off: dict[int, Line] = field(default_factory=dict)

    @property
    def closed(self) -> bool:
        """Whether the ADVAN is one of those with a closed form."""
        return self.advan in _CLOSED


def read_compartments(stream: Stream) -> Compartments:
    """Read $SUBROUTINES and any $MODEL."""
    numbers, line = {"TRANS": 1.0, "TOL": 12.0}, stream.all("SUBROUTINES")[0].lines[0]
    for option in stream.options("SUBROUTINES"):
        # ADVAN6, ADVAN=6 and ADVAN=ADVAN6 are the same.
        match = re.fullmatch(
            r"(?:ADVAN|TRANS)?(ADVAN|TRANS|A?TOL|SSA?TOL|SS)([0-9]{1,2})", (option.name + option.value).upper()
        )
        if match is None:
            option.line.refuse(f"{option.name} is not supported: a model cannot use Fortran of its own.")
        numbers[match[1]] = int(match[2])
    compartments = Compartments(int(numbers.get("ADVAN", 0)), int(numbers["TRANS"]), line, numbers["TOL"])
    if compartments.advan not in (*_CLOSED, *_LINEAR, *_SOLVED, SATURABLE):
        line.refuse("it needs one of ADVAN1 to ADVAN15.")
    depots, peripherals = _CLOSED.get(compartments.advan, (0, -1))  # The other ADVANs have TRANS1 alone.
    if compartments.trans != 1 and (peripherals, compartments.trans) not in _TRANSLATIONS:
        line.refuse(f"ADVAN{compartments.advan} has no TRANS{compartments.trans}.")
    if compartments.closed:
        compartments.size, compartments.observed = depots + 1 + peripherals, depots + 1
    elif compartments.advan != SATURABLE:
        _read_model(stream, compartments)
    return compartments


def _read_model(stream: Stream, compartments: Compartments) -> None:
    """Set the size, the default compartments and those that are off, from $MODEL."""
    attributes: list[list[str]] = []
    size = 0
    for option in stream.options("MODEL"):
        name = option.name.upper()
        if option.abbreviates("COMPARTMENT", 4):
            words = re.findall(r"[^\s,()'\"]+", option.value.upper())
            attributes.append(words)
            has_name = words[:1] not in (["INITIALOFF"], ["EQUILIBRIUM"])
            for word in words[1:] if has_name else words:
                if word.startswith("INI"):
                    compartments.off[len(attributes)] = option.line
                elif not word.startswith(("DEF", "NOO", "NOD")):
                    option.line.refuse(f"the compartment attribute {word} is not supported.")
        elif name.startswith("NC") and option.value.isdecimal():
            size = int(option.value[:4])
        elif not name.startswith("NPA"):
            option.line.refuse(f"the $MODEL option {option.name} is not supported.")
    compartments.size = max(size, len(attributes))
    if not 0 < compartments.size <= MAX_STATES:
        compartments.line.refuse(f"ADVAN{compartments.advan} needs a $MODEL with 1 to {MAX_STATES} compartments.")

    def default(attribute: str, name: str, otherwise: int) -> int:
        """The first compartment that has the attribute, or else the first that has the name."""
        marked = [i for i, words in enumerate(attributes, 1) if any(word.startswith(attribute) for word in words)]
        return next(iter(marked or [i for i, words in enumerate(attributes, 1) if words[:1] == [name]]), otherwise)

    dosable = (i for i, words in enumerate([*attributes, []], 1) if not any(x.startswith("NOD") for x in words[1:]))
    compartments.dosed, compartments.observed = default("DEFD", "DEPOT", next(dosable)), default("DEFO", "CENTRAL", 1)


def add_dynamics(compartments: Compartments, stream: Stream, pk: Interpreter, inputs: Mapping[str, Node]) -> None:
    """Fill in the rates or the derivatives, once $PK has been run.

    $DES reads the ``inputs`` of the current record, also where CALLFL keeps $PK from seeing it.
    """
    states = {f"A({i})": pk.graph.leaf("state", i) for i in range(1, compartments.size + 1)}
    if compartments.closed:
        compartments.rates = _closed_form_rates(compartments, pk)
    elif compartments.advan in _LINEAR:
        for name, node in pk.variables.items():
            if link := _link(name, compartments.size, pk.lines.get(name, compartments.line)):
                compartments.rates[link] = node
    else:
        compartments.derivatives = _derivatives(compartments, stream, pk, {**inputs, **states})


def _closed_form_rates(compartments: Compartments, pk: Interpreter) -> dict[tuple[int, int], Node]:
    """Run the code of the TRANS after that of $PK, and collect the rate constants."""
    line, central = compartments.line, compartments.observed
    depots, peripherals = _CLOSED[compartments.advan]
    template = _TRANSLATIONS.get((peripherals, compartments.trans), "")
    code = re.sub(r"\$(\d)", lambda number: str(int(number[1]) + depots), template)
    translated = Interpreter(pk.graph, pk.inputs, {}, variables=dict(pk.variables), lines=pk.lines)
    translated.run([line._replace(text=statement) for statement in code.split()])
    names = {(1, 2): "KA"} if depots else {}
    names[central, 0] = "K"
    for other in range(central + 1, compartments.size + 1):
        names[central, other] = f"K{central}{other}"
        names[other, central] = f"K{other}{central}"
    for name in names.values():
        pk.lines.setdefault(name, line)  # The line to name if $PK never sets it.
    return {pair: translated.value(name) for pair, name in names.items()}


def _derivatives(compartments: Compartments, stream: Stream, pk: Interpreter, inputs: Mapping[str, Node]) -> list[Node]:
    """Run $DES, or the one equation of ADVAN10. The variables that it assigns are taken out of ``pk``."""
    graph, line = pk.graph, compartments.line
    lines = stream.lines("DES") if compartments.advan in _SOLVED else [line._replace(text="DADT(1)=-VM*A(1)/(KM+A(1))")]
    des = pk.copy({**inputs, "T": graph.leaf("time")}).run(lines)
    pk.lines |= des.lines
    if not any(name.startswith("DADT") for name in des.variables) or des.exits is not pk.exits:
        line.refuse(f"ADVAN{compartments.advan} needs a $DES that gives DADT, and has no EXIT.")
    # After a solve, these hold whatever the solver's last trial left in them.
    for name, node in des.variables.items():
        if node is not pk.variables.get(name):
            pk.variables.pop(name, None)
    return [des.variables.get(f"DADT({i})", graph.zero) for i in range(1, compartments.size + 1)]


def _link(name: str, size: int, line: Line) -> tuple[int, int] | None:
    """The (source, sink) of a rate such as K12 or K1T2, or None for any other name.

    K112 could be 1 to 12 or 11 to 2. The output compartment is written as 0 or as size + 1.
    """
    if match := re.fullmatch(r"K([0-9]+)T([0-9]+)", name):
        readings = [(match[1], match[2])]
    elif re.fullmatch(r"K[0-9]{2,4}", name):
        readings = [(name[1:cut], name[cut:]) for cut in range(2, len(name)) if name[cut:] == "0" or name[cut] != "0"]
    else:
        return None
    numbered = [(int(source), int(sink)) for source, sink in readings]
    pairs = [(a, b % (size + 1)) for a, b in numbered if 1 <= a <= size and b <= size + 1 and a != b]
    if len(set(pairs)) > 1:
        line.refuse(f"{name} could link more than one pair of compartments. Write it as KiTj.")
    return next(iter(pairs), None)
