"""Formulas as a graph, in which equal expressions are one node. Only what an output needs is ever evaluated.

A node's ``op`` is "constant", one of ``LEAVES``, the name of a NumPy function or of an operator, or one of these:

- "select": its second argument where the first is true, and else its third. Every IF becomes this.
- "guard": its second argument where the first is true, and else 1. It feeds a log, root or division in a branch that
  may not be taken, which would otherwise leave NaN in a gradient.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy import special
from jaxtyping import Array

LEAVES = (
    "theta",  # A parameter, by its name in the model's theta.
    "eta",  # An effect, by name.
    "eps",  # EPS(n), by number.
    "data",  # A column, by name.
    "state",  # A(n), by number. The number 0 stands for a closed form's concentration.
    "time",  # T, in $DES.
    "carried",  # What a variable still holds from the record before, by the variable's name.
    "unset",  # 1 where that carried value is not known, and else 0.
    "prediction",  # The prediction itself, in the formula of an SD.
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)}
_NUMPY_NAMES = {
    "div": "divide",
    "pow": "power",
    "and": "logical_and",
    "or": "logical_or",
    "not": "logical_not",
    "select": "where",
}

Evaluated: TypeAlias = Array | np.ndarray | np.number | float
"""The value of a node. That of a constant stays a Python number, and that of a condition is boolean."""


@dataclass(frozen=True, eq=False)
class Node:
    """One operation of a formula. A ``Graph`` makes each only once, so ``is`` tells whether two formulas are equal.

    Attributes:
        op: What it does.
        args: What it does that to.
        value: A constant's value, or the name or number of a leaf.
        kinds: The kinds of all the leaves that it depends on.
        index: Its place in the order of making, which is after that of its arguments.
    """

    op: str
    args: tuple["Node", ...]
    value: str | float | None
    kinds: frozenset[str]
    index: int

    @property
    def name(self) -> str:
        """The value of a leaf that has a name."""
        assert isinstance(self.value, str)
        return self.value

    @property
    def number(self) -> float:
        """The value of a constant, or of a leaf that has a number."""
        assert isinstance(self.value, int | float)
        return self.value


def _apply(xp: ModuleType, node: Node, args: list[Evaluated]) -> Evaluated:
    """Carry out a node's operation on its arguments' values."""
    if node.op in _OPERATORS:
        return _OPERATORS[node.op](*args)
    if node.op == "guard":
        return xp.where(args[0], args[1], 1.0)
    if node.op == "pow" and node.args[1].op == "constant" and node.args[1].number in range(-8, 9):
        # A whole power is a product, which is faster and has a derivative at a negative base.
        return xp.asarray(args[0], float) ** int(node.args[1].number)
    if node.op in ("ndtr", "gammaln"):
        return getattr(special if xp is jnp else scipy.special, node.op)(args[0])
    function = getattr(xp, _NUMPY_NAMES.get(node.op, node.op))
    if node.op in ("sqrt", "pow") and xp is jnp:
        # The slope at zero is infinite, and would turn a tangent of zero into NaN. It is taken as 0 instead, except
        # that a power of 1 keeps its slope of 1.
        zero = (args[0] == 0) & (node.op == "sqrt" or args[1] > 0)
        value = function(xp.where(zero, 1.0, args[0]), *args[1:])
        return xp.where(zero, args[0] * xp.where(node.op == "pow" and args[1] == 1, 1.0, 0.0), value)
    return function(*args)


def upstream(roots: Iterable[Node]) -> list[Node]:
    """These nodes and all that they depend on, each after its arguments."""
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.args
    return sorted(seen, key=lambda node: node.index)


def leaf_names(roots: Iterable[Node], kind: str) -> list[str]:
    """The names of the leaves of one kind that these formulas read."""
    return [node.name for node in upstream(roots) if node.op == kind]


def states_read(roots: Iterable[Node]) -> set[int]:
    """The numbers of the states that these formulas read."""
    return {int(node.number) for node in upstream(roots) if node.op == "state"}


def evaluate(
    xp: ModuleType, roots: list[Node], leaf: Callable[[Node], Evaluated], known: dict[Node, Evaluated] | None = None
) -> list[Evaluated]:
    """The value of each root.

    Args:
        xp: ``numpy`` or ``jax.numpy``.
        roots: The formulas.
        leaf: Gives the value of a leaf.
        known: Values that need not be worked out again. The new ones are added to it.
    """
    known = {} if known is None else known
    with np.errstate(all="ignore"):
        for node in upstream(roots):
            if node in known:
                continue
            if node.op == "constant":
                known[node] = node.number
            elif node.args:
                known[node] = _apply(xp, node, [known[x] for x in node.args])
            else:
                known[node] = leaf(node)
    return [known[root] for root in roots]


class Graph:
    """Makes nodes: ``graph("add", a, b)`` is a + b. It folds constants, and returns the same node for the same call."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[object, ...], Node] = {}
        self.true, self.false, self.zero, self.one = (self.constant(x) for x in (True, False, 0.0, 1.0))

    def _node(self, op: str, args: tuple[Node, ...], value: str | float | None) -> Node:
        key = op, args, value, type(value)  # True equals 1.0, and must not be the same node.
        if key not in self._nodes:
            kinds = frozenset([op] if op in LEAVES else []).union(*(x.kinds for x in args))
            self._nodes[key] = Node(op, args, value, kinds, len(self._nodes))
        return self._nodes[key]

    def constant(self, value: float | bool) -> Node:
        return self._node("constant", (), value)

    def leaf(self, kind: str, name: str | int | None = None) -> Node:
        return self._node(kind, (), name)

    def __call__(self, op: str, *args: Node) -> Node:
        if (simple := self._simplified(op, args)) is not None:
            return simple
        if all(x.op == "constant" for x in args):
            with np.errstate(all="ignore"):
                value = _apply(np, Node(op, args, None, frozenset(), 0), [x.number for x in args])
            return self.constant(np.asarray(value).item())
        return self._node(op, args, None)

    def _simplified(self, op: str, args: tuple[Node, ...]) -> Node | None:
        """An existing node that equals this operation, if there is an obvious one. x·0 is none, as x may be NaN."""
        first, last = args[0], args[-1]
        if op == "select":
            if first is self.true or args[1] is last:
                return args[1]
            if first is self.false:
                return last
        elif op == "guard":
            if first is self.true or last.op == "constant":
                return last
        elif op == "and" and self.false in args:
            return self.false
        elif op == "or" and self.true in args:
            return self.true
        elif op in ("and", "or", "add", "mul"):
            neutral = {"and": self.true, "or": self.false, "add": self.zero, "mul": self.one}[op]
            if first is neutral:
                return last
            if last is neutral:
                return first
        elif op == "div":
            if last is self.one:
                return first
            # (C·V)/V is C. This is how A(1)/V comes out as a closed form's concentration.
            divisor = last.args[1] if last.op == "guard" else last
            if first.op == "mul" and first.args[1] is divisor:
                return first.args[0]
        return None

    def total(self, op: str, terms: Iterable[Node]) -> Node:
        """Join any number of terms by "add" or by "or"."""
        return functools.reduce(functools.partial(self, op), terms, self.false if op == "or" else self.zero)

    def rewrite(self, roots: list[Node], change: Callable[[Node, list[Node]], Node | None]) -> list[Node]:
        """Rebuild formulas from their leaves up.

        ``change`` gets each node with its rewritten arguments, and returns its replacement, or None to keep its
        operation.
        """
        new: dict[Node, Node] = {}
        for node in upstream(roots):
            args = [new[x] for x in node.args]
            new[node] = change(node, args) or (self(node.op, *args) if args else node)
        return [new[root] for root in roots]

    def substitute(self, roots: list[Node], old: Node, new: Node) -> list[Node]:
        """The formulas with one node in place of another."""
        return self.rewrite(roots, lambda node, _: new if node is old else None)

    def unset(self, root: Node) -> Node:
        """The condition under which a formula uses a value that no statement has given."""
        flags: dict[Node, Node] = {}
        for node in upstream([root]):
            of_args = [flags[x] for x in node.args]
            if node.op == "carried":
                flags[node] = self("ne", self.leaf("unset", node.name), self.zero)
            elif node.op == "select":  # Only the branch that is taken counts.
                flags[node] = self("or", of_args[0], self("select", node.args[0], *of_args[1:]))
            elif node.op == "guard":
                flags[node] = of_args[-1]
            else:
                flags[node] = self.total("or", of_args)
        return flags[root]
