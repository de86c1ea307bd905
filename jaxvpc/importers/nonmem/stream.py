"""Split a control stream into its records."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from jaxvpc.errors import ModelError
from jaxvpc.study.reading.decoding import read_text

MAX_CHARACTERS = 1_000_000
_USED = (
    *("PROBLEM", "INPUT", "DATA", "SUBROUTINES", "MODEL", "ABBREVIATED", "PK", "DES", "ERROR", "PRED"),
    *("THETA", "OMEGA", "SIGMA", "ESTIMATION", "SIMULATION", "TABLE", "MSFI", "TOL"),
)
# These steer the estimation or its output, and leave the model as it is.
_HARMLESS = (
    *("COVARIANCE", "SCATTERPLOT", "SIZES", "WARNINGS", "ETAS", "PHIS", "PRIOR", "DESIGN", "CHAIN", "ANNEAL"),
    *("THETAP", "THETAPV", "OMEGAP", "OMEGAPD", "SIGMAP", "SIGMAPD", "DEFAULT", "RCOV", "RCOVI"),
)
_SPELLINGS = {
    "INFILE": "DATA",
    "SUBS": "SUBROUTINES",
    "ESTIMATE": "ESTIMATION",
    "ESTM": "ESTIMATION",
    "SIMULATE": "SIMULATION",
    "SIML": "SIMULATION",
    "COVR": "COVARIANCE",
    "THTA": "THETA",
}
_OPTION = re.compile(
    r"""
    (?P<name> [^\s=(),'"]+ | '[^']*' | "[^"]*" | (?=\() )  # A word, quoted text, or nothing before a list.
    \s*
    (?: =? \s* (?P<list> \( [^()]* \) )
      | =  \s* (?P<value> '[^']*' | "[^"]*" | [^\s,]+ )
    )?
    """,
    re.VERBOSE,
)


class Line(NamedTuple):
    """One line of the file ``source``, split at its semicolon into ``text`` and ``comment``."""

    source: str
    number: int
    text: str
    comment: str

    def refuse(self, message: str) -> NoReturn:
        """Raise a ``ModelError`` that names this line."""
        raise ModelError(f"{self.source}, line {self.number}: {message}")


class Option(NamedTuple):
    """NAME, NAME=value or NAME=(list) in a record. A list keeps its parentheses."""

    name: str
    value: str
    line: Line

    def abbreviates(self, word: str, least: int = 3) -> bool:
        """Whether the name is this word, or ``least`` or more of its first letters."""
        return len(self.name) >= least and word.startswith(self.name.upper())

    @property
    def path(self) -> Path | None:
        """The value as a file's name, which may have been written on Windows."""
        return Path(self.value.replace("\\", "/")) if self.value and "\0" not in self.value else None


@dataclass(frozen=True)
class ControlRecord:
    """One $RECORD under its full name, with its lines up to the next one."""

    name: str
    lines: list[Line]

    @property
    def options(self) -> list[Option]:
        """Each NAME, NAME=value or NAME=(list), without quotes."""
        text, found = "\n".join(line.text for line in self.lines), []
        for match in _OPTION.finditer(text):
            if match[0].strip():
                line = self.lines[text.count("\n", 0, match.start())]
                value = match["list"] or match["value"] or ""
                found.append(Option(match["name"].strip("'\""), value.strip("'\""), line))
        return found


@dataclass(frozen=True)
class Stream:
    """The records of the first $PROBLEM in the file ``source``. Records of one name are read as one."""

    source: str
    records: list[ControlRecord]
    more_problems: bool

    @property
    def uses_predpp(self) -> bool:
        """Whether it has compartments and doses (NONMEM's PREDPP), and no $PRED of its own."""
        return not self.all("PRED")

    def all(self, name: str) -> list[ControlRecord]:
        return [record for record in self.records if record.name == name]

    def lines(self, name: str) -> list[Line]:
        return [line for record in self.all(name) for line in record.lines]

    def options(self, name: str) -> list[Option]:
        return [option for record in self.all(name) for option in record.options]

    def runs(self, name: str) -> bool:
        """Whether it has this step, and does not say that it is OMITTED."""
        return any(not any(x.abbreviates("OMITTED") for x in record.options) for record in self.all(name))

    def refuse(self, message: str) -> NoReturn:
        raise ModelError(f"{self.source}: {message}")


def read_stream(path: Path) -> Stream:
    return split_records(read_text(path), path.name)


def split_records(text: str, source: str) -> Stream:
    """Split the text of a control stream, up to any second $PROBLEM."""
    if len(text) > MAX_CHARACTERS:
        raise ModelError(f"{source} has more than {MAX_CHARACTERS:,} characters, the limit for a control stream.")
    records: list[ControlRecord] = []
    for number, written in enumerate(text.split("\n"), 1):
        content, _, comment = written.replace("\t", " ").rstrip("\x1a\x00").partition(";")
        line = Line(source, number, content.strip(), comment.strip())
        if start := re.match(r"\$([A-Za-z]*)", line.text):
            name = _record_name(start[1].upper(), line)
            if name == "PROBLEM" and any(record.name == name for record in records):
                return Stream(source, records, more_problems=True)
            records.append(ControlRecord(name, []))
            line = line._replace(text=line.text[start.end() :].strip())
        if re.match(r"INCLUDE\s", line.text, re.IGNORECASE) and records and records[-1].name != "PROBLEM":
            line.refuse("INCLUDE is not supported. Paste the file's text in its place.")
        if records:
            records[-1].lines.append(line)
    if not records:
        raise ModelError(f"{source} has no $PROBLEM or any other record. Is it a control stream?")
    return Stream(source, records, more_problems=False)


def _record_name(word: str, line: Line) -> str:
    """The full name of a record, which may be written with as few as three letters."""
    known = (*_USED, *_HARMLESS)
    word = _SPELLINGS.get(word, word)
    if word in known:
        return word
    for name in known:
        if len(word) > 2 and name.startswith(word):
            return name
    reason = ": mixture models cannot be imported" if word.startswith("MIX") else ""
    return line.refuse(f"${word} is not supported{reason}.")
