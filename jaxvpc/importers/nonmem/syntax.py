"""The syntax of abbreviated code: from lines to statements, and from a statement to a tree."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping

import lark

from jaxvpc.importers.nonmem.stream import Line

MAX_NESTING = 50
RELATIONS = {"==": "eq", "/=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}

# A rule that starts with ? leaves no node of its own where it has one child. NUMBER leaves the dot of 1.EQ.2 alone.
_GRAMMAR = r"""
?start: assignment | "IF" "(" either ")" assignment -> conditional
    | "IF" "(" either ")" "THEN" -> opening | "ELSEIF" "(" either ")" "THEN" -> otherwise_if
assignment: variable "=" sum
?either: both (".OR." both)*
?both: negation (".AND." negation)*
?negation: comparison | ".NOT." negation -> negated
?comparison: sum (RELATION sum)?
?sum: product (SIGN product)*
?product: signed (FACTOR signed)*
?signed: power | SIGN signed
?power: atom ("**" signed)?
?atom: NUMBER -> number | variable | "(" either ")"
variable: NAME ("(" sum ("," sum)* ")")?
RELATION: /\.(EQ|NE|LT|LE|GT|GE)N?\.|==|\/=|<=|>=|<|>/
SIGN: /[+-]/
FACTOR: /\*(?!\*)|\/(?!=)/
NUMBER: /([0-9]+(\.(?![A-Z]+\.)[0-9]*)?|\.[0-9]+)([ED][+-]?[0-9]+)?/
NAME: /[A-Z][A-Z0-9_]*/
%ignore " "
"""

SyntaxTree = lark.Tree[lark.Token]


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr")


def statements(lines: list[Line], replacements: Mapping[str, str]) -> Iterator[Line]:
    """Each statement as one line, in upper case, with the replacements made and ELSE IF and END IF as one word."""
    pending: list[Line] = []
    for line in (line for line in lines if line.text):
        pending.append(line)
        if not line.text.endswith("&") or line is lines[-1]:
            text = " ".join(part.text.strip("&") for part in pending).upper()
            for old, new in replacements.items():
                text = re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", new.replace("\\", ""), text)
            yield pending[0]._replace(text=re.sub(r"^(ELSE|END) +(IF|DO)\b", r"\1\2", text))
            pending = []
    if pending:
        pending[-1].refuse("& continues this line, and nothing follows.")


def parse(text: str, line: Line) -> SyntaxTree:
    """Parse an assignment, or a statement that starts with IF or ELSEIF. ``line`` is named if that fails."""
    depths = itertools.accumulate((character == "(") - (character == ")") for character in text)
    if max(depths, default=0) > MAX_NESTING:
        line.refuse(f"the parentheses are nested more than {MAX_NESTING} deep.")
    try:
        return _parser().parse(text)
    except lark.UnexpectedInput as error:
        line.refuse(f"{text[:80]!r} cannot be read, from {text[max(error.column - 1, 0) :][:20]!r} on.")


def branches(tree: SyntaxTree) -> list[SyntaxTree]:
    """The children that are trees: operands, arguments or indices."""
    return [child for child in tree.children if isinstance(child, lark.Tree)]


def words(tree: SyntaxTree) -> list[str]:
    """The children that are text: operators, a name or a number."""
    return [str(child) for child in tree.children if not isinstance(child, lark.Tree)]


def operands(tree: SyntaxTree) -> list[str]:
    """Every name and number in a tree, at any depth."""
    return list(tree.scan_values(lambda token: isinstance(token, lark.Token) and token.type in ("NAME", "NUMBER")))
