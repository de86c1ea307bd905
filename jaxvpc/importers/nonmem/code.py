"""Run abbreviated code on symbols: each variable ends as a formula of the record's inputs."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jaxvpc.importers.nonmem.graph import Graph, Node
from jaxvpc.importers.nonmem.stream import Line
from jaxvpc.importers.nonmem.syntax import (
    MAX_NESTING,
    RELATIONS,
    SyntaxTree,
    branches,
    operands,
    parse,
    statements,
    words,
)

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
_NOT_ALWAYS_FINITE = ("log", "log10", "sqrt", "arcsin", "arccos", "gammaln", "exp", "pow")
_KEYWORD_STATEMENT = re.compile(
    r"(?:IF *\((?P<condition>.*?)\) *)?(?P<keyword>EXIT|RETURN|CALL|WRITE|PRINT|OPEN|CLOSE|REWIND)\b(?! *=)"
)
_INDEXED = ("THETA", "ETA", "EPS", "ERR", "A")
_EXITED = "EXIT "
"""The variable that says whether an EXIT has been reached. With its space, it is no name that code can use."""


@dataclass
class _OpenIf:
    """An IF block whose ENDIF is still to come.

    Attributes:
        before: The variables as they were at the IF.
        active: The condition under which the IF itself is reached.
        condition: Its own condition.
        line: Where it is.
        after_then: The variables at the end of the first branch, once an ELSE has begun the second.
        chained: Whether ELSE IF opened it, so that one ENDIF closes both it and the block around it.
    """

    before: dict[str, Node]
    active: Node
    condition: Node
    line: Line
    after_then: dict[str, Node] | None = None
    chained: bool = False


@dataclass
class Interpreter:
    """Runs statements, and holds the variables that those so far have left.

    Both branches of an IF are run, and their variables are merged by "select". A branch whose condition is known to
    be false, such as one for ICALL 4, is only parsed.

    Attributes:
        graph: Makes the formulas.
        inputs: What a name means until it is assigned. Indexed names are written as THETA(1).
        replacements: Text to replace before parsing, from $ABBREVIATED and the parameters' labels.
        integers: The variables that are declared to be integers.
        variables: The formula of each variable that has been assigned.
        lines: Where each variable was first assigned or, failing that, used.
        skipped: Assignments that NONMEM runs only when it simulates, or not at all.
        returns: Whether RETURN and EXIT just end the record's run, as in the pass for PRED_IGNORE_DATA.
    """

    graph: Graph
    inputs: Mapping[str, Node]
    replacements: Mapping[str, str]
    integers: frozenset[str] = frozenset()
    variables: dict[str, Node] = field(default_factory=dict)
    lines: dict[str, Line] = field(default_factory=dict)
    skipped: list[Line] = field(default_factory=list)
    returns: bool = False

    def __post_init__(self) -> None:
        self._active = self.graph.true  # The condition under which the current statement is reached.
        self._open_ifs: list[_OpenIf] = []

    def copy(self, inputs: Mapping[str, Node] | None = None) -> "Interpreter":
        """An interpreter that goes on from here with these further inputs. The two share ``skipped``."""
        every = {**self.inputs, **(inputs or {})}
        return replace(self, inputs=every, variables=dict(self.variables), lines=dict(self.lines))

    @property
    def exits(self) -> Node:
        """The condition under which an EXIT is reached."""
        return self.variables.get(_EXITED, self.graph.false)

    def value(self, name: str) -> Node:
        """What a name means now. In NONMEM, a variable that is not yet set has its value from the record before."""
        return self.variables.get(name) or self.inputs.get(name) or self.graph.leaf("carried", name)

    def run(self, lines: list[Line]) -> "Interpreter":
        """Run a block of code, and return this interpreter."""
        for line in statements(lines, self.replacements):
            try:
                self._execute(line)
            except RecursionError:
                line.refuse(f"the statement is nested too deeply. The limit is {MAX_NESTING} levels.")
        if self._open_ifs:
            self._open_ifs[-1].line.refuse("this IF has no ENDIF.")
        return self

    def _execute(self, line: Line) -> None:
        text = line.text
        if text.startswith('"'):
            line.refuse("verbatim Fortran is not supported.")
        if match := _KEYWORD_STATEMENT.match(text):
            self._keyword_statement(match["keyword"], match["condition"], line)
        elif re.match(r"DO *WHILE *\(|ENDDO$", text):
            if self._active is not self.graph.false:
                line.refuse("DO WHILE is not supported outside a block for ICALL 4.")
        elif text == "ELSE":
            self._else(line)
        elif text == "ENDIF":
            self._end_if(line)
        elif (tree := parse(text, line)).data == "assignment":
            self._assign(tree, line)
        elif tree.data == "conditional":
            condition, assignment = branches(tree)
            self._if(self._condition(condition, line), line, chained=False)
            self._assign(assignment, line)
            self._end_if(line)
        else:
            chained = tree.data == "otherwise_if"
            if chained:
                self._else(line)
            self._if(self._condition(branches(tree)[0], line), line, chained=chained)

    def _keyword_statement(self, keyword: str, condition: str | None, line: Line) -> None:
        """EXIT, RETURN or CALL, alone or after an IF on the same line. Input and output change nothing."""
        graph, reached = self.graph, self._active
        if condition is not None:
            (tree,) = branches(parse(f"IF ({condition}) THEN", line))
            reached = graph("and", reached, self._condition(tree, line))
        if keyword == "EXIT" or (keyword == "RETURN" and self.returns):
            # Without a condition of its own it is plain true here, and each ENDIF then narrows that to its branch.
            self.variables[_EXITED] = graph("or", self.exits, graph.true if condition is None else reached)
        elif keyword in ("CALL", "RETURN") and reached is not graph.false:
            line.refuse(f"{keyword} is not supported outside a block for ICALL 4.")

    def _assign(self, assignment: SyntaxTree, line: Line) -> None:
        target, expression = branches(assignment)
        if self._active is self.graph.false:
            self.skipped.append(line)
            return
        name = self._name(target, line)
        # The inputs that are constants are flags such as NPDE_MODE, which the code may set.
        is_input = name in self.inputs and self.inputs[name].op != "constant"
        if is_input or ("(" in name and not name.startswith(("DADT(", "A_0("))):
            line.refuse(f"{name} cannot be assigned here.")
        if name not in self.variables:
            self.lines[name] = line
        value = self._number(expression, line)
        if name in self.integers:
            value = self.graph("trunc", value)
        self.variables[name] = self.graph("select", self.exits, self.value(name), value) if self.returns else value

    def _if(self, condition: Node, line: Line, *, chained: bool) -> None:
        if sum(not block.chained for block in self._open_ifs) >= MAX_NESTING:
            line.refuse(f"the IF blocks are nested more than {MAX_NESTING} deep.")
        self._open_ifs.append(_OpenIf(dict(self.variables), self._active, condition, line, chained=chained))
        self._active = self.graph("and", self._active, condition)

    def _else(self, line: Line) -> None:
        if not self._open_ifs or self._open_ifs[-1].after_then is not None:
            line.refuse("this ELSE has no IF.")
        block = self._open_ifs[-1]
        block.after_then, self.variables = self.variables, dict(block.before)
        self._active = self.graph("and", block.active, self.graph("not", block.condition))

    def _end_if(self, line: Line) -> None:
        if not self._open_ifs:
            line.refuse("this ENDIF has no IF.")
        while True:
            block = self._open_ifs.pop()
            if block.after_then is None:
                self.variables = self._merged(block.condition, self.variables, block.before)
            else:
                self.variables = self._merged(block.condition, block.after_then, self.variables)
            self._active = block.active
            if not block.chained:
                return

    def _merged(self, condition: Node, if_true: dict[str, Node], if_false: dict[str, Node]) -> dict[str, Node]:
        """The variables after an IF, from those at the end of each branch."""
        graph, merged = self.graph, if_true | if_false
        for name in merged:
            if if_true.get(name) is not if_false.get(name):
                unassigned = graph.false if name == _EXITED else self.inputs.get(name) or graph.leaf("carried", name)
                merged[name] = graph("select", condition, if_true.get(name, unassigned), if_false.get(name, unassigned))
        return merged

    def _name(self, variable: SyntaxTree, line: Line) -> str:
        """A variable's name, with any index worked out, as in THETA(1)."""
        (name,), indices = words(variable), branches(variable)
        if not indices:
            return name
        index = self._number(indices[0], line)
        if len(indices) > 1 or index.op != "constant" or not float(index.number).is_integer():
            line.refuse(f"{name}(...) is not a supported function, or its index is not a plain whole number.")
        return f"{name}({int(index.number)})"

    def _condition(self, tree: SyntaxTree, line: Line) -> Node:
        graph, children = self.graph, branches(tree)
        if self._active is graph.false:
            return graph.false
        if tree.data in ("either", "both"):
            join = functools.partial(graph, "or" if tree.data == "either" else "and")
            return functools.reduce(join, (self._condition(child, line) for child in children))
        if tree.data == "negated":
            return graph("not", self._condition(children[0], line))
        if tree.data != "comparison":
            line.refuse("a condition must compare two values.")
        (relation,) = words(tree)
        op = RELATIONS.get(relation, relation[1:3].lower())  # .GT. is "gt".
        return graph(op, *(self._number(child, line) for child in children))

    def _number(self, tree: SyntaxTree, line: Line) -> Node:
        """The formula of an arithmetic expression."""
        if tree.data == "number":
            return self.graph.constant(float(words(tree)[0].replace("D", "E")))
        if tree.data in ("sum", "product"):
            return self._left_to_right(tree, line)
        if tree.data == "signed":
            value = self._number(branches(tree)[0], line)
            return self.graph("neg", value) if words(tree) == ["-"] else value
        if tree.data == "power":
            return self._guarded("pow", *(self._number(child, line) for child in branches(tree)))
        if tree.data != "variable":
            line.refuse("a condition stands where a number is needed.")
        return self._variable_or_call(tree, line)

    def _left_to_right(self, tree: SyntaxTree, line: Line) -> Node:
        """A sum or a product. Fortran truncates a quotient for as long as all the operands are integers."""
        first, *rest = branches(tree)
        value, whole = self._number(first, line), self._is_integer(first)
        for sign, operand in zip(words(tree), rest, strict=True):
            value = self._guarded(_OPERATIONS[sign], value, self._number(operand, line))
            whole = whole and self._is_integer(operand)
            if whole and sign == "/":
                value = self.graph("trunc", value)
        return value

    def _variable_or_call(self, tree: SyntaxTree, line: Line) -> Node:
        (word,), arguments = words(tree), branches(tree)
        function = word if word in _FUNCTIONS else word.removeprefix("D")  # DEXP is EXP in double precision.
        if arguments and function in _FUNCTIONS:
            op, args = _FUNCTIONS[function], [self._number(argument, line) for argument in arguments]
            if op in ("minimum", "maximum") and len(args) > 1:
                return functools.reduce(functools.partial(self.graph, op), args)
            if len(args) != (2 if op in ("minimum", "maximum", "fmod") else 1):
                line.refuse(f"{word} has the wrong number of arguments.")
            return self._guarded(op, *args)
        name = self._name(tree, line)
        if arguments and name not in self.inputs and name not in self.variables:
            line.refuse(f"{name} is not defined here." if word in _INDEXED else f"{word}(...) is not supported.")
        self.lines.setdefault(name, line)
        return self.value(name)

    def _guarded(self, op: str, *args: Node) -> Node:
        """An operation that works on harmless values where its branch is not taken, to leave no NaN in a gradient."""
        if op in _NOT_ALWAYS_FINITE:
            args = (self.graph("guard", self._active, args[0]), *args[1:])
        elif op in ("div", "fmod"):
            args = (args[0], self.graph("guard", self._active, args[1]))
        return self.graph(op, *args)

    def _is_integer(self, tree: SyntaxTree) -> bool:
        """Whether Fortran does this in whole numbers. NM-TRAN makes every constant a real one."""
        return bool(self.integers) and self.integers.issuperset(operands(tree))
