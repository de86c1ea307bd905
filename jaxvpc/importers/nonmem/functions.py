"""The ``individual`` and ``error`` functions of an imported model."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxvpc.importers.nonmem.advans import Compartments
from jaxvpc.importers.nonmem.graph import Node, evaluate, upstream
from jaxvpc.importers.nonmem.observation import AdditiveOrLogNormal, Observation
from jaxvpc.importers.nonmem.rows import column_of
from jaxvpc.model.continuous import Additive, LogNormal
from jaxvpc.model.residual import Error
from jaxvpc.pk.algebraic import Algebraic
from jaxvpc.pk.closed_forms import OneCompartment, ThreeCompartment, TwoCompartment
from jaxvpc.pk.linear import Linear
from jaxvpc.pk.ode import ODE
from jaxvpc.pk.solver import Solver
from jaxvpc.pk.structure import Dosing, Structure


@dataclass(frozen=True, eq=False)
class Functions:
    compartments: Compartments | None
    volume: Node | None
    """For a closed form: the state is the central amount divided by this."""
    dosing: dict[int, dict[str, Node]]
    initial: list[Node]
    observation: Observation
    columns: dict[str, str]
    """The study's name for each column that the formulas read."""
    solver: Solver | None = None

    @property
    def roots(self) -> list[Node]:
        parts = self.compartments
        dynamics = [] if parts is None else [*parts.rates.values(), *parts.derivatives]
        modifiers = [node for fields in self.dosing.values() for node in fields.values()]
        return [*dynamics, *modifiers, *self.initial, *filter(None, [self.volume])]

    def _values(
        self, nodes: Any, theta: Any, eta: Any, cov: Any, known: Any, state: Any = None, time: Any = None
    ) -> list[Any]:
        def leaf(node: Node) -> Any:
            if node.op == "state":
                return state if self.volume is not None else state[node.value - 1]
            if node.op in ("theta", "eta", "time"):
                return time if node.op == "time" else (theta if node.op == "theta" else eta)[node.value]
            name = self.columns.get(column_of(node))
            return float(node.op == "unset") if name is None else cov[name]

        return evaluate(jnp, list(nodes), leaf, known)

    def individual(self, theta: Any, eta: Any, cov: Any) -> Structure:
        known: dict[Node, Any] = {}

        def values(nodes: Any, *moment: Any) -> list[Any]:
            return self._values(nodes, theta, eta, cov, dict(known) if moment else known, *moment)

        def output(state: Any) -> Any:
            return values([self.observation.prediction], state)[0]

        parts = self.compartments
        if parts is None:
            return Algebraic(output(None))
        dosing = {
            number: Dosing(**dict(zip(fields, values(fields.values()), strict=True)))
            for number, fields in self.dosing.items()
        }
        if parts.derivatives:
            values(node for node in upstream(parts.derivatives) if not node.kinds & {"state", "time"})
            return ODE(
                lambda t, a: values(parts.derivatives, a, t),
                initial=values(self.initial),
                output=output,
                solver=self.solver,
                steady_state="cycle",
                dosing=dosing,
            )
        rates = dict(zip(parts.rates, values(parts.rates.values()), strict=True))
        if self.volume is None:
            matrix: list[list[Any]] = [[0.0] * parts.size for _ in range(parts.size)]
            for (source, sink), rate in rates.items():
                matrix[source - 1][source - 1] -= rate
                if sink:
                    matrix[sink - 1][source - 1] += rate
            linear = Linear(matrix, output=output, initial=values(self.initial), dosing=dosing)
            return linear.with_ranges(**{f"K{source}T{sink}": rate for (source, sink), rate in rates.items()})
        (volume,), centre, exchanges = values([self.volume]), parts.observed, []
        for other in range(centre + 1, parts.size + 1):
            q = rates[centre, other] * volume
            exchanges += [q, jnp.where(q == 0, 1.0, q / jnp.where(q == 0, 1.0, rates[other, centre]))]
        form: Any = (OneCompartment, TwoCompartment, ThreeCompartment)[len(exchanges) // 2]
        ka = rates[1, 2] if centre == 2 else None
        return form(rates[centre, 0] * volume, volume, *exchanges, ka=ka, dosing=dosing, output=output)

    def error(self, theta: Any, eta: Any, cov: Any, state: Any) -> Error:
        _, sd, logarithmic = self.observation
        value, flag = self._values([sd, logarithmic], theta, eta, cov, {}, state)
        if logarithmic.op != "constant":
            return AdditiveOrLogNormal(sd=jnp.asarray(value, float), logarithmic=jnp.where(flag, 1.0, 0.0))
        return (LogNormal if flag else Additive)(sd=value)
