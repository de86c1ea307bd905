"""Formulas as a graph, in which equal expressions are one node. Only what an output needs is ever evaluated."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy import special

LEAVES = ("theta", "eta", "eps", "data", "state", "time", "carried", "unset", "prediction")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)}
_NAMED = {
    "div": "divide",
    "pow": "power",
    "and": "logical_and",
    "or": "logical_or",
    "not": "logical_not",
    "select": "where",
}


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    args: tuple["Node", ...]
    value: Any
    """A constant, or the name or number of a leaf."""
    kinds: frozenset[str]
    """Those of the leaves that it depends on."""
    index: int


def _apply(xp: Any, node: Node, args: list[Any]) -> Any:
    if node.op in _OPERATORS:
        return _OPERATORS[node.op](*args)
    if node.op == "guard":
        return xp.where(args[0], args[1], 1.0)
    if node.op == "pow" and node.args[1].op == "constant" and args[1] in range(-8, 9):
        return xp.asarray(args[0], float) ** int(args[1])
    if node.op in ("ndtr", "gammaln"):
        return getattr(special if xp is jnp else scipy.special, node.op)(args[0])
    if node.op in ("sqrt", "pow") and xp is jnp:
        # The slope at zero is infinite, and would turn a tangent of zero into NaN.
        zero = (args[0] == 0) & (node.op == "sqrt" or args[1] > 0)
        value = getattr(xp, _NAMED.get(node.op, node.op))(xp.where(zero, 1.0, args[0]), *args[1:])
        return xp.where(zero, args[0] * xp.where(node.op == "pow" and args[1] == 1, 1.0, 0.0), value)
    return getattr(xp, _NAMED.get(node.op, node.op))(*args)


def upstream(roots: Iterable[Node]) -> list[Node]:
    """All that these depend on, each after its arguments."""
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.args
    return sorted(seen, key=lambda node: node.index)


def leaves(roots: Iterable[Node], kind: str) -> list[Any]:
    return [node.value for node in upstream(roots) if node.op == kind]


def evaluate(
    xp: Any, roots: list[Node], leaf: Callable[[Node], Any], known: dict[Node, Any] | None = None
) -> list[Any]:
    """With NumPy or ``jax.numpy``. New values are added to ``known``."""
    known = {} if known is None else known
    with np.errstate(all="ignore"):
        for node in upstream(roots):
            if node not in known:
                arguments = [known[x] for x in node.args]
                known[node] = (
                    node.value if node.op == "constant" else _apply(xp, node, arguments) if arguments else leaf(node)
                )
    return [known[root] for root in roots]


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self.true, self.false, self.zero, self.one = (self.constant(x) for x in (True, False, 0.0, 1.0))

    def _node(self, op: str, args: tuple[Node, ...], value: Any) -> Node:
        key = op, args, value, type(value)
        if key not in self._nodes:
            kinds = frozenset([op] if op in LEAVES else []).union(*(x.kinds for x in args))
            self._nodes[key] = Node(op, args, value, kinds, len(self._nodes))
        return self._nodes[key]

    def constant(self, value: float | bool) -> Node:
        return self._node("constant", (), value)

    def leaf(self, kind: str, name: Any = None) -> Node:
        return self._node(kind, (), name)

    def __call__(self, op: str, *args: Node) -> Node:
        if (simple := self._simplified(op, *args)) is not None:
            return simple
        if all(x.op == "constant" for x in args):
            with np.errstate(all="ignore"):
                value = _apply(np, Node(op, args, None, frozenset(), 0), [x.value for x in args])
            return self.constant(np.asarray(value).item())
        return self._node(op, args, None)

    def _simplified(self, op: str, first: Node, *rest: Node) -> Node | None:
        last = rest[-1] if rest else first
        if op == "select":
            return rest[0] if first is self.true or rest[0] is last else last if first is self.false else None
        if op == "guard":
            return last if first is self.true or last.op == "constant" else None
        if op in ("and", "or", "add", "mul"):
            neutral, absorbing = {"and": (self.true, self.false), "or": (self.false, self.true)}.get(
                op, (self.zero, None) if op == "add" else (self.one, None)
            )
            if absorbing in (first, last):
                return absorbing
            return last if first is neutral else first if last is neutral else None
        if op == "div":
            divisor = last.args[1] if last.op == "guard" else last
            return (
                first if last is self.one else first.args[0] if first.op == "mul" and first.args[1] is divisor else None
            )
        return None

    def total(self, op: str, terms: Iterable[Node]) -> Node:
        return functools.reduce(functools.partial(self, op), terms, self.false if op == "or" else self.zero)

    def rewrite(self, roots: list[Node], change: Callable[[Node, list[Node]], Node | None]) -> list[Node]:
        """``change`` gets each node with its rewritten arguments, and returns None to keep its operation."""
        new: dict[Node, Node] = {}
        for node in upstream(roots):
            args = [new[x] for x in node.args]
            new[node] = change(node, args) or (self(node.op, *args) if args else node)
        return [new[root] for root in roots]

    def unset(self, root: Node) -> Node:
        """The condition under which this takes a value that no statement has given."""
        flags: dict[Node, Node] = {}
        for node in upstream([root]):
            own = [flags[x] for x in node.args]
            if node.op == "carried":
                flags[node] = self("ne", self.leaf("unset", node.value), self.zero)
            elif node.op == "select":
                flags[node] = self("or", own[0], self("select", node.args[0], *own[1:]))
            else:
                flags[node] = own[-1] if node.op == "guard" else self.total("or", own)
        return flags[root]
