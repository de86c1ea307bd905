"""A function of numbers, traced once and taken apart into a formula and the values that it closes over."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxvpc._numerics import unstable
from jaxvpc._numerics.programs import Operation

_ARITHMETIC = frozenset(
    "abs add and convert_element_type cos custom_jvp_call div eq exp expm1 floor ge gt integer_pow jit le lgamma log "  # noqa: SIM905
    "log1p logistic lt max min mul ne neg not or pow rem select_n sign sin sqrt square sub tanh".split()
)


class Formula:
    """A traced function. The traced values that it closed over become the formula's first argument.

    So one formula serves all individuals: it is static, and their parameters are arrays that can be batched.
    ``arguments`` is the number of scalars that the function takes, or else an example of each of its arguments.
    """

    def __init__(
        self, function: Callable[..., Sequence[ArrayLike]], arguments: int | Sequence[jax.ShapeDtypeStruct]
    ) -> None:
        examples = [jnp.zeros(())] * arguments if isinstance(arguments, int) else arguments
        program, self._closed_over, _ = unstable.trace(function, *examples)
        self.program = program = program.without_unused()
        self.closed_over_types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.closed_over]
        nothing: frozenset[int] = frozenset()
        own = [nothing] * len(program.closed_over) + [frozenset([i]) for i in range(len(program.inputs))]
        self.reads = tuple(program.interpret(own, lambda _: nothing, _read_by_outputs))
        """For each result, the positions of the arguments that it may depend on."""
        self.plain = all(
            operation.name in _ARITHMETIC and not any(output.shape for output in operation.outputs)
            for operation in program.all_operations()
        )
        """It is arithmetic on single numbers, with no loop, table or matrix."""

    def release(self) -> tuple[Array, ...]:
        """Hand over the values that were closed over, which must not outlive their trace."""
        values, self._closed_over = self._closed_over, ()
        return values

    def __call__(self, closed_over: Sequence[Array], *arguments: Array) -> list[Array]:
        return self.program.interpret([*closed_over, *arguments], lambda x: x, lambda step, x: step.apply(*x))


def _read_by_outputs(operation: Operation, read_by_inputs: list[frozenset[int]]) -> list[frozenset[int]]:
    return [frozenset().union(*read_by_inputs)] * len(operation.outputs)
