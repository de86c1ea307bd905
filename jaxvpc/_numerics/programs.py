"""A traced function as a list of operations, and what all who read one need to know about JAX's operations.

``unstable.trace`` makes these from JAX's own form. They are read to find an ODE's switches, its sparsity and its
sources, and the jumps that differentiation misses.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

T = TypeVar("T")

CALLS = frozenset({"jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"})
"""Operations that only run their ``body``."""
CALLS_WITH_OWN_DERIVATIVE = frozenset({"custom_jvp_call", "custom_vjp_call"})
"""Likewise, but to replace one by its body would lose the derivative that someone wrote for it."""
COMPARISONS = {"lt": "lt", "le": "le", "gt": "gt", "ge": "ge", "lt_to": "lt", "le_to": "le"}
"""With the name of each in ``operator``. The last two are JAX's for sorting, and differ only at NaN and −0."""
EQUALITIES = frozenset({"eq", "ne"})
_STAIRCASES = frozenset({"floor", "ceil", "round", "rem", "sign"})


@dataclass(frozen=True, eq=False, slots=True)
class Variable:
    """An array in a program. Two are the same variable only if they are the same object."""

    shape: tuple[int, ...]
    dtype: np.dtype
    constant: ArrayLike | None
    """Its value, if that was known when the function was traced."""

    @property
    def is_real(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))


class Operation(NamedTuple):
    """One step of a program: an equation of a jaxpr."""

    name: str
    """That of JAX's primitive, such as ``mul``."""
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    parameters: Mapping[str, Any]
    """The primitive's static arguments, such as an axis. Each primitive has types of its own."""
    programs: tuple["TracedProgram", ...]
    """All those within it. For ``cond`` they are its branches, in order."""
    body: "TracedProgram | None"
    """What a call or a loop runs."""
    has_side_effects: bool
    apply: Callable[..., list[Array]]
    """From the inputs' values to the outputs'."""
    is_continuous_in_jax: Callable[[], bool]
    """Whether one of JAX's own functions wrote this, to choose among formulas for something continuous."""

    @property
    def jumps(self) -> bool:
        """Whether a result can jump as a real input moves. The programs within it are not looked at."""
        if not self.inputs or not self.inputs[0].is_real:
            return False
        if self.name == "convert_element_type":
            return bool(jnp.issubdtype(self.outputs[0].dtype, jnp.integer))
        if self.name == "sort":
            # Sorted values are continuous. Whatever is put in their order is not.
            return len(self.inputs) > 1
        if self.name in EQUALITIES or self.name == "is_finite" or self.programs:
            return False
        # Whatever makes whole numbers or flags of real ones must jump: a comparison, argmax or signbit.
        return self.name in _STAIRCASES or not all(output.is_real for output in self.outputs)


@dataclass(frozen=True, eq=False)
class TracedProgram:
    """A function of arrays. Each operation reads only constants, arguments and the outputs of those before it."""

    closed_over: tuple[Variable, ...]
    """Stand for the values that the function closed over, and that were being traced themselves."""
    inputs: tuple[Variable, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Variable, ...]

    def interpret(
        self,
        arguments: Sequence[T],
        of_constant: Callable[[Array], T],
        apply: Callable[[Operation, list[T]], Sequence[T]],
    ) -> list[T]:
        """Run the program with anything in place of its arrays, such as what is known about each.

        ``arguments`` are for ``closed_over``, and then for ``inputs``.
        """
        known = dict(zip((*self.closed_over, *self.inputs), arguments, strict=True))

        def read(variable: Variable) -> T:
            return known[variable] if variable.constant is None else of_constant(variable.constant)  # type: ignore[arg-type]

        for operation in self.operations:
            results = apply(operation, [read(variable) for variable in operation.inputs])
            known.update(zip(operation.outputs, results, strict=True))
        return [read(variable) for variable in self.outputs]

    def without_unused(self) -> "TracedProgram":
        """With only those operations on which a result or a side effect depends."""
        needed, kept = set(self.outputs), []
        for operation in reversed(self.operations):
            if operation.has_side_effects or needed.intersection(operation.outputs):
                kept.append(operation)
                needed.update(operation.inputs)
        return dataclasses.replace(self, operations=tuple(reversed(kept)))

    def all_operations(self) -> Iterator[Operation]:
        """Those of the functions, loops and branches that it runs too."""
        for operation in self.operations:
            yield operation
            for program in operation.programs:
                yield from program.all_operations()

    def constant_arrays(self) -> Iterator[ArrayLike]:
        """The constants that it or any program within it reads or returns, other than plain numbers."""
        read = [variable for operation in self.operations for variable in operation.inputs]
        for variable in dict.fromkeys([*read, *self.outputs]):
            if variable.constant is not None and (variable.shape or isinstance(variable.constant, Array)):
                yield variable.constant
        for operation in self.operations:
            for program in operation.programs:
                yield from program.constant_arrays()
