"""Split a control stream into its records."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from jaxvpc.errors import ModelError
from jaxvpc.study.reading.decoding import read_text

MAX_CHARACTERS = 1_000_000
_USED = ("PROBLEM", "INPUT", "DATA", "SUBROUTINES", "MODEL", "ABBREVIATED", "PK", "DES", "ERROR", "PRED")
_ALSO_USED = ("THETA", "OMEGA", "SIGMA", "ESTIMATION", "SIMULATION", "TABLE", "MSFI", "TOL")
# These steer the estimation or its output, and leave the model as it is.
_HARMLESS = ("COVARIANCE", "SCATTERPLOT", "SIZES", "WARNINGS", "ETAS", "PHIS", "PRIOR", "DESIGN", "CHAIN", "ANNEAL")
_PRIORS = ("THETAP", "THETAPV", "OMEGAP", "OMEGAPD", "SIGMAP", "SIGMAPD", "DEFAULT", "RCOV", "RCOVI")
_SPELLINGS = {"INFILE": "DATA", "SUBS": "SUBROUTINES", "ESTIMATE": "ESTIMATION", "ESTM": "ESTIMATION"} | {
    "SIMULATE": "SIMULATION",
    "SIML": "SIMULATION",
    "COVR": "COVARIANCE",
    "THTA": "THETA",
}
_OPTION = re.compile(
    r"""([^\s=(),'"]+|'[^']*'|"[^"]*"|(?=\())\s*(?:=?\s*(\([^()]*\))|=\s*('[^']*'|"[^"]*"|[^\s,]+))?"""
)


class Line(NamedTuple):
    source: str
    number: int
    text: str
    comment: str

    def refuse(self, message: str) -> NoReturn:
        raise ModelError(f"{self.source}, line {self.number}: {message}")


class Option(NamedTuple):
    name: str
    value: str
    line: Line

    def abbreviates(self, word: str, least: int = 3) -> bool:
        return len(self.name) >= least and word.startswith(self.name.upper())

    @property
    def path(self) -> Path | None:
        """The value as a file's name, which may have been written on Windows."""
        return Path(self.value.replace("\\", "/")) if self.value and "\0" not in self.value else None


@dataclass(frozen=True)
class Record:
    name: str
    lines: list[Line]

    @property
    def options(self) -> list[Option]:
        """Each NAME, NAME=value or NAME=(list), without quotes."""
        text, found = "\n".join(line.text for line in self.lines), []
        for match in _OPTION.finditer(text):
            if match[0].strip():
                line = self.lines[text.count("\n", 0, match.start())]
                found.append(Option(match[1].strip("'\""), (match[2] or match[3] or "").strip("'\""), line))
        return found


@dataclass(frozen=True)
class Stream:
    source: str
    records: list[Record]
    more_problems: bool

    def all(self, name: str) -> list[Record]:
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
    """Up to a second $PROBLEM."""
    if len(text) > MAX_CHARACTERS:
        raise ModelError(f"{source} has more than {MAX_CHARACTERS:,} characters, the limit for a control stream.")
    records: list[Record] = []
    for number, written in enumerate(text.split("\n"), 1):
        content, _, comment = written.replace("\t", " ").rstrip("\x1a\x00").partition(";")
        line = Line(source, number, content.strip(), comment.strip())
        if start := re.match(r"\$([A-Za-z]*)", line.text):
            name = _record_name(start[1].upper(), line)
            if name == "PROBLEM" and any(record.name == name for record in records):
                return Stream(source, records, True)
            records.append(Record(name, []))
            line = line._replace(text=line.text[start.end() :].strip())
        if re.match(r"INCLUDE\s", line.text, re.IGNORECASE) and records and records[-1].name != "PROBLEM":
            line.refuse("INCLUDE is not supported. Paste the file's text in its place.")
        if records:
            records[-1].lines.append(line)
    if not records:
        raise ModelError(f"{source} has no $PROBLEM or any other record. Is it a control stream?")
    return Stream(source, records, False)


def _record_name(word: str, line: Line) -> str:
    known = (*_USED, *_ALSO_USED, *_HARMLESS, *_PRIORS)
    word = _SPELLINGS.get(word, word)
    name = word if word in known else next((name for name in known if len(word) > 2 and name.startswith(word)), None)
    if name is None:
        line.refuse(f"${word} is not supported{': mixture models cannot be imported' * word.startswith('MIX')}.")
    return name
