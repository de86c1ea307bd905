"""$THETA, $OMEGA and $SIGMA."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxvpc.importers.nonmem.stream import Line, Record

MAX_THETAS, MAX_EFFECTS = 1000, 200
_TOKEN = re.compile(
    r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[ED][+-]?\d+)?|INF(?:INITY)?\b)|X\d+\b|[A-Z]\w*(?: *=)?|\S", re.ASCII
)
_UNBOUNDED = 1e6
_FORMS = ("FIXED", "UNINT", "SD", "STANDARD", "VARIANCE", "CORRELATION", "COVARIANCE", "CHOLESKY")


class Theta(NamedTuple):
    label: str
    comment: str
    value: float
    bounds: tuple[float, float]
    fixed: bool


@dataclass
class Block:
    matrix: Float[np.ndarray, "effect effect"]
    labels: list[str]
    comments: list[str]
    fixed: bool
    copies: list[list[str]] = field(default_factory=list)
    """The comments of each block that is the SAME."""

    @property
    def effects(self) -> int:
        return len(self.matrix) * (1 + len(self.copies))


@dataclass
class _Item:
    """A number, or those in one pair of parentheses, with the words that go with it."""

    values: list[float]
    line: Line
    label: str
    words: set[str] = field(default_factory=set)
    repeats: int = 1


def _tokens(record: Record) -> Iterator[tuple[str, Line]]:
    return ((token, line) for line in record.lines for token in _TOKEN.findall(line.text.upper()))


def _number(token: str) -> float | None:
    return float(token.replace("D", "E")) if re.match(r"[+-]?(\.?[0-9]|INF(INITY)?$)", token) else None


def _form(token: str) -> str | None:
    return next((word for word in _FORMS if word.startswith(token) and len(token) >= min(3, len(word))), None)


def _items(record: Record) -> tuple[list[_Item], dict[str, list[str]]]:
    """The items, and the options that stand before or apart from them, with their arguments."""
    items: list[_Item] = []
    options: dict[str, list[str]] = {}
    tokens, label, inside, place = list(_tokens(record)), "", False, 0
    while place < len(tokens):
        (token, line), place = tokens[place], place + 1
        if token == "(" and not inside:
            items.append(_Item([], line, label))
            label, inside = "", True
        elif token == ")" and inside:
            inside = False
        elif (value := _number(token)) is not None:
            if not inside:
                items.append(_Item([], line, label))
            items[-1].values.append(value)
            label = ""
        elif token == ",":
            if inside and place > 1 and tokens[place - 2][0] == ",":
                items[-1].values.append(math.nan)
        elif token.endswith("=") and token[0].isalpha() and not token.startswith("NUM"):
            label = token.rstrip(" =")
        elif re.fullmatch(r"X[0-9]{1,4}", token) and items:
            items[-1].repeats = int(token[1:])
        elif form := _form(token):
            items[-1].words.add(form) if items else options.setdefault(form, [])
        elif token[:3] in ("BLO", "DIA", "SAM", "VAL", "NAM", "NUM", "ABO", "NOA"):
            arguments = options.setdefault(token[:3], [])
            if token.endswith("="):
                place += 1
            elif place < len(tokens) and tokens[place][0] == "(" and token[:3] not in ("ABO", "NOA"):
                while (place := place + 1) < len(tokens) and tokens[place][0] != ")":
                    arguments += [tokens[place][0]] * (tokens[place][0] != ",")
                place += 1
        else:
            line.refuse(f"{token!r} cannot be read in ${record.name}.")
    if inside:
        items[-1].line.refuse("a parenthesis is not closed.")
    return items, options


def read_thetas(records: list[Record]) -> list[Theta]:
    thetas: list[Theta] = []
    for record in records:
        items, options = _items(record)
        names = iter(options.get("NAM", ()))
        for item in items:
            values = item.values
            if not 1 <= len(values) <= 3:
                item.line.refuse("a THETA is a value, (lower, value) or (lower, value, upper).")
            low, value, high = (-math.inf, values[0], math.inf) if len(values) == 1 else (*values, math.inf)[:3]
            bounds = -math.inf if low <= -_UNBOUNDED else low, math.inf if high >= _UNBOUNDED else high
            last = not any(other.line is item.line and other is not item for other in items) and item.repeats == 1
            for _ in range(item.repeats):
                fixed = bool(item.words) or low == high or "FIXED" in options
                thetas.append(Theta(item.label or next(names, ""), item.line.comment * last, value, bounds, fixed))
            if len(thetas) > MAX_THETAS:
                item.line.refuse(f"there are more than {MAX_THETAS:,} THETAs.")
    return thetas


def _count(arguments: list[str], line: Line) -> int:
    if len(arguments) != 1 or not re.fullmatch("[0-9]{1,3}", arguments[0]) or not 0 < int(arguments[0]) <= MAX_EFFECTS:
        line.refuse(f"the size must be one whole number from 1 to {MAX_EFFECTS}.")
    return int(arguments[0])


def read_blocks(records: list[Record]) -> list[Block]:
    blocks: list[Block] = []
    for record in records:
        (items, options), line = _items(record), record.lines[0]
        if sum(len(item.values) * item.repeats for item in items) > MAX_EFFECTS**2:
            line.refuse(f"there are more than {MAX_EFFECTS} effects.")
        entries = [(value, item) for item in items for _ in range(item.repeats) for value in item.values]
        if "SAM" in options:
            if not blocks or entries or (options.get("BLO") and _count(options["BLO"], line) != len(blocks[-1].matrix)):
                line.refuse("SAME needs a block of the same size before it, and takes no values.")
            size, repeats = len(blocks[-1].matrix), _count(options["SAM"], line) if options["SAM"] else 1
            blocks[-1].copies += [[line.comment * (size == repeats == 1)] * size] * repeats
        elif "BLO" in options:
            blocks.append(_full_block(entries, options, line))
        else:
            if options.get("DIA") and _count(options["DIA"], line) != len(entries):
                line.refuse(f"DIAGONAL({options['DIA'][0]}) has {len(entries)} values.")
            names = iter(options.get("NAM", ()))
            for value, item in entries:
                words = item.words | options.keys()
                alone = sum(other.line is item.line for _, other in entries) == 1
                matrix = np.array([[value * value if words & {"SD", "STANDARD", "CHOLESKY"} else value]])
                blocks.append(
                    Block(matrix, [item.label or next(names, "")], [item.line.comment * alone], "FIXED" in words)
                )
        if sum(block.effects for block in blocks) > MAX_EFFECTS:
            line.refuse(f"there are more than {MAX_EFFECTS} effects.")
    return blocks


def _full_block(entries: list[tuple[float, _Item]], options: dict[str, list[str]], line: Line) -> Block:
    size, words = _count(options["BLO"], line), set(options).union(*(item.words for _, item in entries))
    lower, places = np.zeros((size, size)), np.tril_indices(size)
    given = [_number(token) for token in options.get("VAL", ())]
    if len(given) == 2 and None not in given and not entries:
        lower[places] = np.where(places[0] == places[1], *np.array(given, float))
    elif len(entries) == len(places[0]):
        lower[places] = [value for value, _ in entries]
    else:
        line.refuse(f"BLOCK({size}) needs {len(places[0])} values, and has {len(entries)}.")
    with np.errstate(all="ignore"):
        sd = np.diag(lower) if words & {"SD", "STANDARD"} else np.sqrt(np.diag(lower))
        matrix = np.tril(lower, -1) * (np.outer(sd, sd) if "CORRELATION" in words else 1)
        matrix = matrix + matrix.T + np.diag(np.diag(lower) ** (2 if words & {"SD", "STANDARD"} else 1))
        matrix = lower @ lower.T if "CHOLESKY" in words else matrix
    rows = [[item for _, item in entries[i * (i + 1) // 2 : (i + 1) * (i + 2) // 2]] for i in range(size)]
    labels = [*options.get("NAM", ()), *[""] * size][:size]
    labels = [
        name or next((item.label for item in row if item.label), "") for name, row in zip(labels, rows, strict=True)
    ]
    # A comment names an effect only if the variance has its line to itself.
    comments = [
        row[-1].line.comment if row and sum(x.line is row[-1].line for _, x in entries) == 1 else "" for row in rows
    ]
    return Block(matrix, labels, comments, "FIXED" in words)


def names_for(kind: str, labels: list[str], comments: list[str]) -> list[str]:
    """Each label, or the first word of its comment; but the numbered name where that would not be unique."""
    words = [re.search(r"(?<![\w.])[^\W\d][\w/]*", comment) for comment in comments]
    names = [label or (word[0] if word else "") for label, word in zip(labels, words, strict=True)]
    taken = re.compile(r"(THETA|ETA|SIGMA|ID|STATUS)\d*", re.IGNORECASE)
    return [
        name if name and names.count(name) == 1 and not taken.fullmatch(name) else f"{kind}{i}"
        for i, name in enumerate(names, 1)
    ]
