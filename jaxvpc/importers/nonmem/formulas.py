"""The formulas of an imported model, evaluated in JAX as its ``individual`` and ``error`` functions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from jaxvpc.importers.nonmem.advans import Compartments
from jaxvpc.importers.nonmem.graph import Evaluated, Node, evaluate, upstream
from jaxvpc.importers.nonmem.observation import ObservationFormulas
from jaxvpc.importers.nonmem.residual import AdditiveOrLogNormal
from jaxvpc.importers.nonmem.rows import column_of
from jaxvpc.model.continuous import Additive, LogNormal
from jaxvpc.model.model import Covariates
from jaxvpc.model.residual import Error
from jaxvpc.pk.algebraic import Algebraic
from jaxvpc.pk.closed_forms import OneCompartment, ThreeCompartment, TwoCompartment
from jaxvpc.pk.linear import Linear
from jaxvpc.pk.ode import ODE
from jaxvpc.pk.solver import Solver
from jaxvpc.pk.structure import Dosing, Structure, UserState

DosingFormulas = dict[int, dict[str, Node]]
"""For each compartment's number, the formula of each argument of ``Dosing`` that the code sets."""


@dataclass(frozen=True, eq=False)
class ModelFormulas:
    """All that the model takes from the code.

    Attributes:
        compartments: The compartments with their rates or derivatives. None for $PRED.
        volume: For a closed form, what the central amount is divided by to give its concentration. Otherwise None.
        dosing: Fn, ALAGn, Rn and Dn.
        initial: A_0 of each compartment.
        observation: Y, taken apart.
        columns: The study's name for each column that the formulas read.
        solver: The user's choice, for differential equations.
    """

    compartments: Compartments | None
    volume: Node | None
    dosing: DosingFormulas
    initial: list[Node]
    observation: ObservationFormulas
    columns: dict[str, str]
    solver: Solver | None = None

    @property
    def roots(self) -> list[Node]:
        """The formulas of the structure: all but ``observation``."""
        roots: list[Node] = []
        if self.compartments is not None:
            roots += [*self.compartments.rates.values(), *self.compartments.derivatives]
        roots += [node for fields in self.dosing.values() for node in fields.values()]
        roots += self.initial
        return roots if self.volume is None else [*roots, self.volume]

    def individual(self, theta: Mapping[str, Array], eta: Mapping[str, Array], cov: Covariates) -> Structure:
        """The first argument of ``Model``."""
        record, compartments = _OneRecord(self, theta, eta, cov), self.compartments

        def output(state: UserState) -> Evaluated:
            return record.values_at([self.observation.prediction], state)[0]

        if compartments is None:
            return Algebraic(output(None))
        dosing = {number: _dosing(record, fields) for number, fields in self.dosing.items()}
        if compartments.derivatives:
            # What depends on neither the state nor the time is worked out here, once, and not in each step of a solve.
            record.values(node for node in upstream(compartments.derivatives) if not node.kinds & {"state", "time"})
            return ODE(
                lambda t, amounts: record.values_at(compartments.derivatives, amounts, t),
                initial=record.values(self.initial),
                output=output,
                solver=self.solver,
                steady_state="cycle",
                dosing=dosing,
            )
        rates = dict(zip(compartments.rates, record.values(compartments.rates.values()), strict=True))
        if self.volume is None:
            matrix = _rate_matrix(rates, compartments.size)
            linear = Linear(matrix, output=output, initial=record.values(self.initial), dosing=dosing)
            return linear.with_ranges(**{f"K{source}T{sink}": rate for (source, sink), rate in rates.items()})

        # The closed forms take clearances and volumes, whatever TRANS the run has.
        (volume,) = record.values([self.volume])
        central = compartments.observed
        peripherals: list[Evaluated] = []
        for other in range(central + 1, compartments.size + 1):
            q = rates[central, other] * volume
            # Where nothing is exchanged, any valid volume will do.
            peripherals += [q, jnp.where(q == 0, 1.0, q / jnp.where(q == 0, 1.0, rates[other, central]))]
        form = (OneCompartment, TwoCompartment, ThreeCompartment)[compartments.size - central]
        ka = rates[1, 2] if central == 2 else None
        return form(rates[central, 0] * volume, volume, *peripherals, ka=ka, dosing=dosing, output=output)

    def error(self, theta: Mapping[str, Array], eta: Mapping[str, Array], cov: Covariates, state: UserState) -> Error:
        """The argument ``error`` of ``Model``."""
        _, sd, logarithmic = self.observation
        size, is_logarithmic = _OneRecord(self, theta, eta, cov).values_at([sd, logarithmic], state)
        if logarithmic.op != "constant":
            return AdditiveOrLogNormal(sd=jnp.asarray(size, float), logarithmic=jnp.where(is_logarithmic, 1.0, 0.0))
        return LogNormal(sd=size) if is_logarithmic else Additive(sd=size)


class _OneRecord:
    """Evaluates formulas at one subject's parameters and one record's covariates."""

    def __init__(
        self, formulas: ModelFormulas, theta: Mapping[str, Array], eta: Mapping[str, Array], cov: Covariates
    ) -> None:
        self._formulas, self._theta, self._eta, self._cov = formulas, theta, eta, cov
        self._known: dict[Node, Evaluated] = {}

    def values(self, nodes: Iterable[Node]) -> list[Evaluated]:
        """For formulas that read neither the state nor the time. What they work out is kept for later calls."""
        return evaluate(jnp, list(nodes), self._input, self._known)

    def values_at(self, nodes: list[Node], state: UserState, time: Array | None = None) -> list[Evaluated]:
        """For formulas that may read the state and the time. Nothing is kept, as each call has a trace of its own."""

        def leaf(node: Node) -> Evaluated:
            if node.op == "state":
                return state if self._formulas.volume is not None else state[int(node.number) - 1]
            if node.op == "time":
                assert time is not None, "Only $DES knows T."
                return time
            return self._input(node)

        return evaluate(jnp, nodes, leaf, dict(self._known))

    def _input(self, node: Node) -> Evaluated:
        if node.op == "theta":
            return self._theta[node.name]
        if node.op == "eta":
            return self._eta[node.name]
        column = self._formulas.columns.get(column_of(node))
        if column is None:  # A carried value that the data do not decide counts as 0, and as not set.
            return float(node.op == "unset")
        return self._cov[column]


def _dosing(record: _OneRecord, fields: dict[str, Node]) -> Dosing:
    values = dict(zip(fields, record.values(fields.values()), strict=True))
    return Dosing(
        bioavailability=values.get("bioavailability"),
        lag=values.get("lag"),
        rate=values.get("rate"),
        duration=values.get("duration"),
    )


def _rate_matrix(rates: dict[tuple[int, int], Evaluated], size: int) -> list[list[Evaluated]]:
    """The matrix of ``Linear``, from the rates between numbered compartments. The sink 0 is the outside."""
    matrix: list[list[Evaluated]] = [[0.0] * size for _ in range(size)]
    for (source, sink), rate in rates.items():
        matrix[source - 1][source - 1] -= rate
        if sink:
            matrix[sink - 1][source - 1] += rate
    return matrix
