"""A function of numbers, traced once and taken apart into a formula and the values that it closes over."""

import re
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jaxtyping import Array, ArrayLike

from jaxvpc._numerics.arrays import is_concrete

_ARITHMETIC = re.compile(
    "abs|add|and|convert_element_type|cos|custom_jvp_call|div|eq|exp|expm1|floor|ge|gt|integer_pow|jit|le|lgamma|log|"
    "log1p|logistic|lt|max|min|mul|ne|neg|not|or|pow|rem|select_n|sign|sin|sqrt|square|sub|tanh"
)


def equations_within(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Those of the functions and loops that it calls too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_within(inner)


def _variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _without_unused(jaxpr: Jaxpr) -> Jaxpr:
    needed, kept = set(_variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            kept.append(equation)
            needed.update(_variables(equation.invars))
    return jaxpr.replace(eqns=kept[::-1])


class Formula:
    """The traced values that the function closed over become the formula's first argument.

    ``arguments`` is the number of scalars that the function takes, or else an example of each of its arguments.
    """

    def __init__(
        self, function: Callable[..., Sequence[ArrayLike]], arguments: int | Sequence[jax.ShapeDtypeStruct]
    ) -> None:
        traced = jax.make_jaxpr(function)(*[jnp.zeros(())] * arguments if isinstance(arguments, int) else arguments)
        self.jaxpr = _without_unused(traced.jaxpr)
        self._fixed = [value if is_concrete(value) else None for value in traced.consts]
        self.closed_over = tuple(value for value in traced.consts if not is_concrete(value))
        self.closed_over_types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in self.closed_over]
        sources = {variable: frozenset([i]) for i, variable in enumerate(self.jaxpr.invars)}

        def reads(atoms: Sequence[Var | Literal]) -> frozenset[int]:
            return frozenset().union(*(sources.get(variable, ()) for variable in _variables(atoms)))

        for equation in self.jaxpr.eqns:
            sources |= dict.fromkeys(equation.outvars, reads(equation.invars))
        self.reads = tuple(reads([variable]) for variable in self.jaxpr.outvars)
        """For each result, the arguments that it may depend on."""
        self.plain = all(
            _ARITHMETIC.fullmatch(equation.primitive.name) and not any(x.aval.shape for x in equation.outvars)  # type: ignore[attr-defined]
            for equation in equations_within(self.jaxpr)
        )
        """It is arithmetic on single numbers, with no loop, table or matrix."""

    def release(self) -> tuple[Array, ...]:
        """Hand over the values that were closed over, which must not outlive their trace."""
        values, self.closed_over = self.closed_over, ()
        return values

    def constants(self, closed_over: Sequence[Array]) -> list[Array]:
        """The values of the jaxpr's constants."""
        given = iter(closed_over)
        return [next(given) if value is None else value for value in self._fixed]

    def __call__(self, closed_over: Sequence[Array], *arguments: ArrayLike) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr, self.constants(closed_over), *arguments)
