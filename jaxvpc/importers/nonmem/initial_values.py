"""Read the initial values in $THETA, $OMEGA and $SIGMA."""

import math
import re
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxvpc.importers.nonmem.stream import ControlRecord, Line

MAX_THETAS, MAX_EFFECTS = 1000, 200
_TOKEN = re.compile(
    r"""
    [+-]? (?: (?:\d+\.?\d*|\.\d+) (?:[ED][+-]?\d+)? | INF(?:INITY)?\b )  # A number.
    | X\d+\b                                                             # A repeat, as in (0, 1)x3.
    | [A-Z]\w* (?:[ ]*=)?                                                # A word, or a label with its sign.
    | \S
    """,
    re.ASCII | re.VERBOSE,
)
_UNBOUNDED = 1e6
"""NONMEM takes a bound of this size for none."""
_FORMS = ("FIXED", "UNINT", "SD", "STANDARD", "VARIANCE", "CORRELATION", "COVARIANCE", "CHOLESKY")
"""The words that say how to take a value."""
_OPTIONS = ("BLOCK", "DIAGONAL", "SAME", "VALUES", "NAMES", "NUMBERPOINTS", "ABORT", "NOABORT")
"""The words that apply to a whole record. Their first three letters tell them apart."""

_Options = dict[str, list[str]]
"""A record's ``_OPTIONS``, and any ``_FORMS`` that come before its first value, each with its arguments."""


class Theta(NamedTuple):
    """One THETA as it is written. Its ``label`` (CL=...) and ``comment`` may name it, and may be empty."""

    label: str
    comment: str
    value: float
    bounds: tuple[float, float]
    fixed: bool


@dataclass
class MatrixBlock:
    """One block on the diagonal of Ω or Σ. Each variance of a diagonal record is a block by itself.

    Attributes:
        matrix: The covariances, whatever form they were written in.
        labels: The label of each effect, or "".
        comments: The comment of each effect, or "".
        fixed: Whether it is FIX.
        copies: For each later block that is the SAME, the comments of its effects.
    """

    matrix: Float[np.ndarray, "effect effect"]
    labels: list[str]
    comments: list[str]
    fixed: bool
    copies: list[list[str]] = field(default_factory=list)

    @property
    def effects(self) -> int:
        """How many effects it and its copies have."""
        return len(self.matrix) * (1 + len(self.copies))


@dataclass
class _Item:
    """A number, or those in one pair of parentheses, with the ``_FORMS`` that go with it."""

    values: list[float]
    line: Line
    label: str
    words: set[str] = field(default_factory=set)
    repeats: int = 1


def _number(token: str) -> float | None:
    return float(token.replace("D", "E")) if re.match(r"[+-]?(\.?[0-9]|INF(INITY)?$)", token) else None


def _form(token: str) -> str | None:
    """The one of ``_FORMS`` that a token abbreviates, if any."""
    return next((word for word in _FORMS if word.startswith(token) and len(token) >= min(3, len(word))), None)


def _items(record: ControlRecord) -> tuple[list[_Item], _Options]:
    """Read a record's values and its options."""
    items: list[_Item] = []
    options: _Options = {}
    tokens = deque((token, line) for line in record.lines for token in _TOKEN.findall(line.text.upper()))
    label, token, inside = "", "", False  # ``inside`` is whether a parenthesis is open.
    while tokens:
        previous = token
        token, line = tokens.popleft()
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
            if inside and previous == ",":  # (0,,10) leaves NONMEM to search for the initial value.
                items[-1].values.append(math.nan)
        elif token.endswith("=") and token[0].isalpha() and not token.startswith("NUM"):
            label = token.rstrip(" =")
        elif re.fullmatch(r"X[0-9]{1,4}", token) and items:
            items[-1].repeats = int(token[1:])
        elif (form := _form(token)) and items:
            items[-1].words.add(form)
        elif form:
            options.setdefault(form, [])
        elif option := next((word for word in _OPTIONS if word[:3] == token[:3]), None):
            arguments = options.setdefault(option, [])
            if token.endswith("=") and tokens:
                tokens.popleft()  # NUMBERPOINTS=n, which only steers NONMEM's search.
            elif tokens and tokens[0][0] == "(" and option not in ("ABORT", "NOABORT"):
                arguments += _take_list(tokens)
        else:
            line.refuse(f"{token!r} cannot be read in ${record.name}.")
    if inside:
        items[-1].line.refuse("a parenthesis is not closed.")
    return items, options


def _take_list(tokens: deque[tuple[str, Line]]) -> list[str]:
    """Remove a list in parentheses from the front of the tokens, and return its entries."""
    tokens.popleft()
    entries = []
    while tokens and (token := tokens.popleft()[0]) != ")":
        if token != ",":
            entries.append(token)
    return entries


def read_thetas(records: list[ControlRecord]) -> list[Theta]:
    """Read all of the $THETA records."""
    thetas: list[Theta] = []
    for record in records:
        items, options = _items(record)
        names = iter(options.get("NAMES", ()))
        for item in items:
            values = item.values
            if not 1 <= len(values) <= 3:
                item.line.refuse("a THETA is a value, (lower, value) or (lower, value, upper).")
            low, value = (-math.inf, values[0]) if len(values) == 1 else values[:2]
            high = values[2] if len(values) == 3 else math.inf
            bounds = -math.inf if low <= -_UNBOUNDED else low, math.inf if high >= _UNBOUNDED else high
            fixed = bool(item.words) or low == high or "FIXED" in options
            # A comment names a THETA only if that has its line to itself.
            alone = item.repeats == 1 and sum(other.line is item.line for other in items) == 1
            comment = item.line.comment if alone else ""
            for _ in range(item.repeats):
                thetas.append(Theta(item.label or next(names, ""), comment, value, bounds, fixed))
            if len(thetas) > MAX_THETAS:
                item.line.refuse(f"there are more than {MAX_THETAS:,} THETAs.")
    return thetas


def _count(arguments: list[str], line: Line) -> int:
    """The n of BLOCK(n), DIAGONAL(n) or SAME(n)."""
    if len(arguments) != 1 or not re.fullmatch("[0-9]{1,3}", arguments[0]) or not 0 < int(arguments[0]) <= MAX_EFFECTS:
        line.refuse(f"the size must be one whole number from 1 to {MAX_EFFECTS}.")
    return int(arguments[0])


def read_blocks(records: list[ControlRecord]) -> list[MatrixBlock]:
    """Read all of the $OMEGA records, or all of the $SIGMA ones."""
    blocks: list[MatrixBlock] = []
    for record in records:
        (items, options), line = _items(record), record.lines[0]
        if sum(len(item.values) * item.repeats for item in items) > MAX_EFFECTS**2:
            line.refuse(f"there are more than {MAX_EFFECTS} effects.")
        entries = [(value, item) for item in items for _ in range(item.repeats) for value in item.values]
        if "SAME" in options:
            size = len(blocks[-1].matrix) if blocks else 0
            if not blocks or entries or (options.get("BLOCK") and _count(options["BLOCK"], line) != size):
                line.refuse("SAME needs a block of the same size before it, and takes no values.")
            repeats = _count(options["SAME"], line) if options["SAME"] else 1
            comment = line.comment if size == repeats == 1 else ""
            blocks[-1].copies += [[comment] * size] * repeats
        elif "BLOCK" in options:
            blocks.append(_full_block(entries, options, line))
        else:
            blocks += _diagonal_blocks(entries, options, line)
        if sum(block.effects for block in blocks) > MAX_EFFECTS:
            line.refuse(f"there are more than {MAX_EFFECTS} effects.")
    return blocks


def _own_comment(item: _Item, entries: list[tuple[float, _Item]]) -> str:
    """A comment names an effect only if the variance has its line to itself."""
    return item.line.comment if sum(other.line is item.line for _, other in entries) == 1 else ""


def _diagonal_blocks(entries: list[tuple[float, _Item]], options: _Options, line: Line) -> list[MatrixBlock]:
    if options.get("DIAGONAL") and _count(options["DIAGONAL"], line) != len(entries):
        line.refuse(f"DIAGONAL({options['DIAGONAL'][0]}) has {len(entries)} values.")
    names, blocks = iter(options.get("NAMES", ())), []
    for value, item in entries:
        words = item.words | options.keys()
        variance = value * value if words & {"SD", "STANDARD", "CHOLESKY"} else value
        label = item.label or next(names, "")
        blocks.append(MatrixBlock(np.array([[variance]]), [label], [_own_comment(item, entries)], "FIXED" in words))
    return blocks


def _as_covariances(lower: Float[np.ndarray, "effect effect"], words: set[str]) -> Float[np.ndarray, "effect effect"]:
    """The covariance matrix that a lower triangle stands for, in the form that the words name."""
    with np.errstate(all="ignore"):  # ``Normal`` refuses what is not valid, by name.
        if "CHOLESKY" in words:
            return lower @ lower.T
        diagonal, below = np.diag(lower), np.tril(lower, -1)
        sd, variance = (diagonal, diagonal**2) if words & {"SD", "STANDARD"} else (np.sqrt(diagonal), diagonal)
        if "CORRELATION" in words:
            below = below * np.outer(sd, sd)
        return below + below.T + np.diag(variance)


def _full_block(entries: list[tuple[float, _Item]], options: _Options, line: Line) -> MatrixBlock:
    """A BLOCK(n): its lower triangle row by row, or VALUES(diagonal, off-diagonal)."""
    size = _count(options["BLOCK"], line)
    words = set(options).union(*(item.words for _, item in entries))
    lower, places = np.zeros((size, size)), np.tril_indices(size)
    given = [_number(token) for token in options.get("VALUES", ())]
    if len(given) == 2 and None not in given and not entries:
        lower[places] = np.where(places[0] == places[1], *np.array(given, float))
    elif len(entries) == len(places[0]):
        lower[places] = [value for value, _ in entries]
    else:
        line.refuse(f"BLOCK({size}) needs {len(places[0])} values, and has {len(entries)}.")
    rows = [[item for _, item in entries[i * (i + 1) // 2 : (i + 1) * (i + 2) // 2]] for i in range(size)]
    names = iter(options.get("NAMES", ()))
    labels = [next(names, "") or next((item.label for item in row if item.label), "") for row in rows]
    comments = [_own_comment(row[-1], entries) if row else "" for row in rows]
    return MatrixBlock(_as_covariances(lower, words), labels, comments, "FIXED" in words)


def names_for(kind: str, labels: list[str], comments: list[str]) -> list[str]:
    """Name each THETA or ETA by its label, or the first word of its comment; or by its number, if that is no use."""
    words = [re.search(r"(?<![\w.])[^\W\d][\w/]*", comment) for comment in comments]
    names = [label or (word[0] if word else "") for label, word in zip(labels, words, strict=True)]
    # These could clash with a numbered name, or with a column of a table of effects.
    taken = re.compile(r"(THETA|ETA|SIGMA|ID|STATUS)\d*", re.IGNORECASE)
    return [
        name if name and names.count(name) == 1 and not taken.fullmatch(name) else f"{kind}{i}"
        for i, name in enumerate(names, 1)
    ]
