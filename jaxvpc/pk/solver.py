"""The settings of an ODE solve, and the ways in which one ends."""

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxvpc._numerics.arrays import epsilon, float_dtype
from jaxvpc.errors import ModelError, require_count

if TYPE_CHECKING:
    from diffrax import AbstractAdjoint, AbstractSolver

_METHODS = ("auto", "explicit", "stiff")
_TOLERANCES = {"float64": (1e-6, 1e-8), "float32": (1e-5, 1e-7)}
"""The default relative and absolute tolerances."""


class Status(enum.IntEnum):
    """How a prediction ended. Any status but ``OK`` goes with a prediction of NaN.

    Attributes:
        OK: The prediction is finite.
        TOO_MANY_STEPS: ``max_steps`` ran out, or a diffrax solver failed.
        STALLED: The steps shrank to nothing, as at a division by zero.
        NO_STEADY_STATE: None exists, or none that could be found.
        NOT_ADDITIVE: SS 2 would count the model's own production twice.
        OUT_OF_RANGE: A parameter is out of range, or the prediction is not finite for any other reason.
    """

    OK = 0
    TOO_MANY_STEPS = 1
    STALLED = 2
    NO_STEADY_STATE = 3
    NOT_ADDITIVE = 4
    OUT_OF_RANGE = 5


@dataclass(frozen=True, kw_only=True)
class Solver:
    """How an ``ODE`` is solved.

    Args:
        method: ``"auto"`` starts with the explicit stepper, and goes over to the stiff one where that pays.
            ``"explicit"`` and ``"stiff"`` use one alone. Any adaptive diffrax solver serves too.
        rtol: The relative tolerance of a step: by default 1e-6 in float64, and 1e-5 in float32.
        atol: The absolute tolerance. By default a hundredth of that default, and less for a state that has
            never reached 1, so that small units lose no accuracy.
        max_steps: The most steps between two events.
        max_step: The longest step.
        adjoint: With a diffrax solver, its way to differentiate. The default, ``DirectAdjoint``, has both modes.
    """

    method: "str | AbstractSolver" = "auto"
    rtol: float | None = None
    atol: float | None = None
    max_steps: int = 20_000
    max_step: float | None = None
    adjoint: "AbstractAdjoint | None" = None

    def __post_init__(self) -> None:
        # diffrax is optional, so its solvers are known by an attribute.
        known = self.method in _METHODS if self.is_built_in else hasattr(self.method, "term_structure")
        if not known:
            raise ModelError(f'The solver {self.method!r} is not "auto", "explicit", "stiff" or a diffrax solver.')
        require_count("max_steps", self.max_steps, 10**7)
        for name in ("rtol", "atol", "max_step"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < np.inf):
                raise ModelError(f"{name}={value!r} must be a plain positive number.")

    @property
    def is_built_in(self) -> bool:
        """Whether the method is one of the library's, and not diffrax's."""
        return isinstance(self.method, str)

    @property
    def relative(self) -> float:
        """The relative tolerance in use, which is no tighter than the precision can show."""
        return max(self.rtol or _TOLERANCES[float_dtype().name][0], 8 * epsilon())

    @property
    def absolute(self) -> float:
        """The absolute tolerance for a state that has reached 1."""
        return self.atol or _TOLERANCES[float_dtype().name][1]
