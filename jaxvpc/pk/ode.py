"""A user's differential equations."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvpc.errors import ModelError, listing, require_choice
from jaxvpc.pk.solver import Solver, Status
from jaxvpc.pk.states import NamedStates, PerState, arguments_of
from jaxvpc.pk.stepping.field import Field, LatestDose, argument_count
from jaxvpc.pk.stepping.formula import Formula
from jaxvpc.pk.stepping.nonlinear import Nonlinear
from jaxvpc.pk.structure import Dosing, Label, Outputs

if TYPE_CHECKING:
    from diffrax import AbstractSolver

Scalar = Float[Array, ""]
Derivatives = Callable[..., PerState]
"""The user's right-hand side, which takes two arguments or three."""


class Dose:
    """The latest dose to have started, in any compartment. ``dose[name or number]`` is that into one.

    Attributes:
        amount: AMT as written, before bioavailability; 0 before any dose.
        time: When it started, lag included.
        elapsed: The time since then.
    """

    def __init__(self, latest: Sequence[LatestDose], names: tuple[str | int, ...], number: int = 0) -> None:
        self._latest, self._names = latest, names
        self.amount, self.elapsed, self.time = latest[number]

    def __getitem__(self, compartment: int | str) -> "Dose":
        """The latest dose into one compartment.

        Args:
            compartment: Its name, or its number from 1.

        Returns:
            That dose, whose attributes are all 0 before the first.
        """
        names = self._names
        number = names.index(compartment) + 1 if isinstance(compartment, str) and compartment in names else compartment
        if number not in range(1, len(names) + 1):
            raise ModelError(f"dose[{compartment!r}] is none of the compartments: {listing(names, 40)}.")
        return Dose(self._latest, names, int(number))


class ODE(NamedStates):
    """Any system of ordinary differential equations (NONMEM's $DES). Doses and infusions are added for you.

    Args:
        derivatives: ``derivatives(t, state)`` returns each state's rate of change, in the form of ``initial``.
            A third argument receives the latest ``Dose``.
        initial: A dict or tuple of the values at a subject's first record, and after a reset.
            Compartments are numbered from 1 in this order.
        output: ``output(state)`` or ``output(t, state)`` returns the prediction, or a dict of them by endpoint.
        solver: A ``Solver``, or a diffrax solver.
        dosing: Dose modifiers, by the compartment's name or number.
        steady_state: What SS means where ``derivatives`` reads the time. ``"history"`` gives what an endless run of
            earlier doses has left. ``"cycle"`` repeats one interval in which the time runs from 0, as NONMEM does.
    """

    derivatives: Derivatives
    initial: tuple[Array, ...]
    solver: Solver = eqx.field(static=True)
    steady_state: str = eqx.field(static=True)

    def __init__(
        self,
        derivatives: Derivatives,
        *,
        initial: PerState,
        output: Callable[..., Outputs] | None = None,
        solver: "Solver | str | AbstractSolver | None" = None,
        dosing: Mapping[Label, Dosing] | None = None,
        steady_state: Literal["history", "cycle"] = "history",
    ) -> None:
        require_choice("steady_state", steady_state, ("history", "cycle"))
        self.steady_state = steady_state
        if not callable(derivatives) or arguments_of(derivatives) not in (2, 3):
            raise ModelError("ODE takes a function, derivatives(t, state), as its first argument.")
        self._set_states(initial, "initial=", output, dosing)
        self.derivatives, self.initial = derivatives, self.in_order(initial, "initial=")
        self.solver = solver if isinstance(solver, Solver) else Solver(method="auto" if solver is None else solver)

    @property
    def tolerance(self) -> float:
        """The relative error of a step."""
        return self.solver.relative

    @property
    def additive(self) -> bool:
        """Whether the effects of doses add up: no slope or switch depends on a state, and nothing on the doses."""
        size = self.compartments

        def slopes(*arguments: Scalar) -> tuple[Scalar, ...]:
            return jax.jvp(lambda *y: self._rates(*y, *arguments[size:]), arguments[:size], (jnp.ones(()),) * size)[1]

        field = Field.of(Formula(self._rates, argument_count(size)), size)
        curved = any(j < size for reads in Formula(slopes, argument_count(size)).reads for j in reads)
        return not (curved or field.switches.reads_state.any() or field.doses)

    def rates(self, amounts: Sequence[Array], time: Array, latest: LatestDose) -> tuple[Scalar, ...]:
        """Call ``derivatives``, as if the latest dose into each compartment were the same.

        Args:
            amounts: The states, in the compartments' order.
            time: The time.
            latest: The latest dose.

        Returns:
            The rates of change, in the compartments' order and without infusions.
        """
        return self._rates(*amounts, time, *latest * (self.compartments + 1))

    def _rates(self, *arguments: Array) -> tuple[Scalar, ...]:
        """``derivatives`` as a function of plain numbers, in the order of ``argument_count``."""
        size, width = self.compartments, len(LatestDose._fields)
        latest = [LatestDose(*arguments[i : i + width]) for i in range(size + 1, len(arguments), width)]
        given = arguments[size], self.state(arguments[:size]), Dose(latest, self.names)
        rates = self.derivatives(*given[: arguments_of(self.derivatives)])
        ordered = self.in_order(rates, "The result of derivatives")
        # Names in sorted order may be JAX's doing, and then CMT would count the wrong compartments.
        if self.keyed and tuple(rates) != self.names and list(self.names) == sorted(self.names, key=str):
            raise ModelError(
                f"initial= has the order {listing(self.names, 40)}, and derivatives {listing(rates, 40)}. Write both "
                "in the order of the compartments. JAX sorts a dict that passes through theta or jit."
            )
        return ordered

    def system(self) -> Nonlinear:
        """The traced equations with this individual's parameters, for the dosing walk to drive."""
        formula = Formula(self._rates, argument_count(self.compartments))
        status = jnp.where(self._valid(), 0.0, float(Status.OUT_OF_RANGE)).astype(float)
        field, solver = Field.of(formula, self.compartments), self.solver
        if field.switches.count and not solver.is_built_in:
            # Only the built-in steppers stop at switches. They take more steps than another solver may have been given.
            solver = dataclasses.replace(solver, method="auto", max_steps=max(solver.max_steps, Solver().max_steps))
        return Nonlinear(formula.release(), self.initial, status, field, solver, self.steady_state == "cycle")
