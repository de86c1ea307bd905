"""Parse abbreviated code, and run it on symbols: each variable ends as a formula of the record's inputs."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import lark

from jaxvpc.importers.nonmem.graph import Graph, Node
from jaxvpc.importers.nonmem.stream import Line

MAX_NESTING = 50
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
RELATIONS = {"==": "eq", "/=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_OPERATIONS = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_FUNCTIONS = {name: name.lower() for name in ("EXP", "LOG", "LOG10", "SQRT", "ABS", "SIN", "COS", "TAN", "TANH")} | {
    "ASIN": "arcsin",
    "ACOS": "arccos",
    "ATAN": "arctan",
    "INT": "trunc",
    "PHI": "ndtr",
    "GAMLN": "gammaln",
    "MIN": "minimum",
    "MAX": "maximum",
    "MOD": "fmod",
}
_PARTIAL = ("log", "log10", "sqrt", "arcsin", "arccos", "gammaln", "exp", "pow")
_OTHER_STATEMENT = re.compile(r"(?:IF *\((.*?)\) *)?(EXIT|RETURN|CALL|WRITE|PRINT|OPEN|CLOSE|REWIND)\b(?! *=)")
_INDEXED = {"THETA": "theta", "ETA": "eta", "EPS": "eps", "ERR": "eps", "A": "state"}


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr")


@dataclass
class _Block:
    before: dict[str, Node]
    active: Node
    condition: Node
    line: Line
    taken: dict[str, Node] | None = None
    chained: bool = False
    """It was opened by ELSE IF, and closes with the block around it."""


@dataclass
class Program:
    """The state after the statements so far."""

    graph: Graph
    inputs: Mapping[str, Node]
    """What a name means until it is assigned. Indexed names are written as THETA(1)."""
    replacements: Mapping[str, str]
    integers: frozenset[str] = frozenset()
    """The variables that are declared to be."""
    variables: dict[str, Node] = field(default_factory=dict)
    lines: dict[str, Line] = field(default_factory=dict)
    """Where each variable was first assigned or, failing that, used."""
    skipped: list[Line] = field(default_factory=list)
    """Statements that NONMEM runs only when it simulates, or not at all."""
    returns: bool = False
    """Whether RETURN and EXIT just end the record's run, as in the pass for PRED_IGNORE_DATA."""

    def __post_init__(self) -> None:
        self._active, self._blocks = self.graph.true, list[_Block]()

    def copy(self, inputs: Mapping[str, Node] | None = None) -> "Program":
        every = {**self.inputs, **(inputs or {})}
        return replace(self, inputs=every, variables=dict(self.variables), lines=dict(self.lines))

    @property
    def exits(self) -> Node:
        """The condition under which an EXIT is reached."""
        return self.variables.get("EXIT ", self.graph.false)

    def value(self, name: str) -> Node:
        return self.variables.get(name) or self.inputs.get(name) or self.graph.leaf("carried", name)

    def run(self, lines: list[Line]) -> "Program":
        for line in self._statements(lines):
            try:
                self._execute(line)
            except RecursionError:
                line.refuse(f"the statement is nested too deeply. The limit is {MAX_NESTING} levels.")
        if self._blocks:
            self._blocks[-1].line.refuse("this IF has no ENDIF.")
        return self

    def _statements(self, lines: list[Line]) -> Iterator[Line]:
        pending: list[Line] = []
        for line in (line for line in lines if line.text):
            pending.append(line)
            if not line.text.endswith("&") or line is lines[-1]:
                text = " ".join(part.text.strip("&") for part in pending).upper()
                for old, new in self.replacements.items():
                    text = re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", new.replace("\\", ""), text)
                yield pending[0]._replace(text=re.sub(r"^(ELSE|END) +(IF|DO)\b", r"\1\2", text))
                pending = []
        if pending:
            pending[-1].refuse("& continues this line, and nothing follows.")

    def _parse(self, line: Line, text: str) -> Any:
        if max(itertools.accumulate((c == "(") - (c == ")") for c in text), default=0) > MAX_NESTING:
            line.refuse(f"the parentheses are nested more than {MAX_NESTING} deep.")
        try:
            return _parser().parse(text)
        except lark.UnexpectedInput as error:
            line.refuse(f"{text[:80]!r} cannot be read, from {text[max(error.column - 1, 0) :][:20]!r} on.")

    def _execute(self, line: Line) -> None:
        text, graph, dead = line.text, self.graph, self._active is self.graph.false
        if text.startswith('"'):
            line.refuse("verbatim Fortran is not supported.")
        if other := _OTHER_STATEMENT.match(text):
            reached = self._active
            if other[1] is not None:
                reached = graph(
                    "and", reached, self._condition(self._parse(line, f"IF ({other[1]}) THEN").children[0], line)
                )
            if other[2] == "EXIT" or (other[2] == "RETURN" and self.returns):
                self.variables["EXIT "] = graph("or", self.exits, graph.true if other[1] is None else reached)
            elif other[2] in ("CALL", "RETURN") and reached is not graph.false:
                line.refuse(f"{other[2]} is not supported outside a block for ICALL 4.")
        elif re.match(r"DO *WHILE *\(|ENDDO$", text):
            if not dead:
                line.refuse("DO WHILE is not supported outside a block for ICALL 4.")
        elif text in ("ELSE", "ENDIF"):
            self._otherwise(line) if text == "ELSE" else self._close(line)
        else:
            tree = self._parse(line, text)
            if tree.data == "otherwise_if":
                self._otherwise(line)
            if tree.data != "assignment":
                self._open(self._condition(tree.children[0], line), line, chained=tree.data == "otherwise_if")
            if tree.data in ("assignment", "conditional"):
                self._assign(tree if tree.data == "assignment" else tree.children[1], line)
            if tree.data == "conditional":
                self._close(line)

    def _assign(self, assignment: Any, line: Line) -> None:
        target, expression = assignment.children
        if self._active is self.graph.false:
            self.skipped.append(line)
            return
        name = self._name(target, line)
        is_input = self.inputs.get(name, self.graph.zero).op != "constant"
        if is_input or name.partition("(")[0] not in (name, "DADT", "A_0"):
            line.refuse(f"{name} cannot be assigned here.")
        if name not in self.variables:
            self.lines[name] = line
        value = self._number(expression, line)
        if name in self.integers:
            value = self.graph("trunc", value)
        self.variables[name] = self.graph("select", self.exits, self.value(name), value) if self.returns else value

    def _open(self, condition: Node, line: Line, *, chained: bool) -> None:
        if sum(not block.chained for block in self._blocks) >= MAX_NESTING:
            line.refuse(f"the IF blocks are nested more than {MAX_NESTING} deep.")
        self._blocks.append(_Block(dict(self.variables), self._active, condition, line, chained=chained))
        self._active = self.graph("and", self._active, condition)

    def _otherwise(self, line: Line) -> None:
        if not self._blocks or self._blocks[-1].taken is not None:
            line.refuse("this ELSE has no IF.")
        block = self._blocks[-1]
        block.taken, self.variables = self.variables, dict(block.before)
        self._active = self.graph("and", block.active, self.graph("not", block.condition))

    def _close(self, line: Line) -> None:
        if not self._blocks:
            line.refuse("this ENDIF has no IF.")
        while True:
            block = self._blocks.pop()
            first, second = (self.variables, block.before) if block.taken is None else (block.taken, self.variables)
            self.variables = {}
            merged = first | second
            for name in (name for name in merged if first.get(name) is not second.get(name)):
                absent = self.graph.false if name == "EXIT " else self.value(name)
                merged[name] = self.graph("select", block.condition, first.get(name, absent), second.get(name, absent))
            self.variables, self._active = merged, block.active
            if not block.chained:
                return

    def _name(self, tree: Any, line: Line) -> str:
        name, *indices = tree.children
        if not indices:
            return str(name)
        index = self._number(indices[0], line)
        if len(indices) > 1 or index.op != "constant" or not float(index.value).is_integer():
            line.refuse(f"{name}(...) is not a supported function, or its index is not a plain whole number.")
        return f"{name}({int(index.value)})"

    def _condition(self, tree: Any, line: Line) -> Node:
        graph, parts = self.graph, tree.children
        if self._active is graph.false:
            return graph.false
        if tree.data in ("either", "both"):
            join = functools.partial(graph, "or" if tree.data == "either" else "and")
            return functools.reduce(join, (self._condition(part, line) for part in parts))
        if tree.data == "negated":
            return graph("not", self._condition(parts[0], line))
        if tree.data != "comparison":
            line.refuse("a condition must compare two values.")
        return graph(RELATIONS.get(parts[1], parts[1][1:3].lower()), *(self._number(part, line) for part in parts[::2]))

    def _call(self, op: str, *args: Node) -> Node:
        """A branch that is not taken works on harmless values, and so leaves no NaN in a gradient."""
        if op in _PARTIAL:
            args = (self.graph("guard", self._active, args[0]), *args[1:])
        elif op in ("div", "fmod"):
            args = (args[0], self.graph("guard", self._active, args[1]))
        return self.graph(op, *args)

    def _is_integer(self, tree: lark.Tree[lark.Token]) -> bool:
        """Whether Fortran does this in whole numbers. NM-TRAN makes every constant a real one."""
        if not self.integers:
            return False
        operands = tree.scan_values(lambda token: isinstance(token, lark.Token) and token.type in ("NAME", "NUMBER"))
        return all(token in self.integers for token in operands)

    def _number(self, tree: Any, line: Line) -> Node:
        graph, parts = self.graph, tree.children
        if tree.data == "number":
            return graph.constant(float(parts[0].replace("D", "E")))
        if tree.data in ("sum", "product"):
            value, whole = self._number(parts[0], line), self._is_integer(parts[0])
            for sign, part in zip(parts[1::2], parts[2::2], strict=True):
                value = self._call(_OPERATIONS[sign], value, self._number(part, line))
                whole = whole and self._is_integer(part)
                if whole and sign == "/":
                    value = graph("trunc", value)
            return value
        if tree.data == "signed":
            return graph("neg", self._number(parts[1], line)) if parts[0] == "-" else self._number(parts[1], line)
        if tree.data == "power":
            return self._call("pow", *(self._number(part, line) for part in parts))
        if tree.data != "variable":
            line.refuse("a condition stands where a number is needed.")
        function = parts[0] if parts[0] in _FUNCTIONS else parts[0].removeprefix("D")
        if len(parts) > 1 and function in _FUNCTIONS:
            op, args = _FUNCTIONS[function], [self._number(part, line) for part in parts[1:]]
            if op in ("minimum", "maximum") and len(args) > 1:
                return functools.reduce(functools.partial(graph, op), args)
            if len(args) != 1 + (op in ("minimum", "maximum", "fmod")):
                line.refuse(f"{parts[0]} has the wrong number of arguments.")
            return self._call(op, *args)
        name = self._name(tree, line)
        if len(parts) > 1 and name not in self.inputs and name not in self.variables:
            line.refuse(
                f"{name} is not defined here." if parts[0] in _INDEXED else f"{parts[0]}(...) is not supported."
            )
        self.lines.setdefault(name, line)
        return self.value(name)
