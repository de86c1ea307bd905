"""Structural models whose compartments the user names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxvpc.errors import ModelError, listing
from jaxvpc.pk.structure import Dosing, Parameter, Structure, in_range, scalar

MAX_STATES = 100


def arguments_of(function: Callable[..., Any]) -> int:
    """How many arguments must be given by position."""
    return sum(
        parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        for parameter in inspect.signature(function).parameters.values()
    )


class NamedStates(Structure):
    names: tuple[Any, ...] = eqx.field(static=True)
    """In the order of the compartments. The states of a tuple are named by their positions."""
    keyed: bool = eqx.field(static=True)
    output: Callable[..., Any] | None
    dosing: Mapping[int, Dosing]
    ranged: dict[str, Array]

    def _set_states(self, states: Any, label: str, output: Any, dosing: Any) -> None:
        self.keyed = isinstance(states, Mapping)
        if not self.keyed and not isinstance(states, Sequence) and not jnp.ndim(states):
            raise ModelError(f"{label} is a dict or a tuple with an entry for each state, not {states!r}.")
        self.names = tuple(states) if self.keyed else tuple(range(len(states)))
        if not 0 < len(self.names) <= MAX_STATES:
            raise ModelError(f"{label} has {len(self.names)} states. A model takes 1 to {MAX_STATES}.")
        if not callable(output) and (output is not None or len(self.names) > 1):
            raise ModelError('output= says what is measured, as in output=lambda state: state["central"] / v.')
        self.output, self.dosing, self.ranged = output, {} if dosing is None else dosing, {}
        if isinstance(dosing, Mapping):
            numbers: dict[Any, Any] = {name: i for i, name in enumerate(self.names, 1) if isinstance(name, str)}
            self.dosing = {(numbers.get(key) or key): value for key, value in dosing.items()}

    @property
    def compartments(self) -> int:
        return len(self.names)

    def with_ranges(self, **parameters: Parameter) -> Self:
        """The same model, giving NaN where one of these is negative, or is a volume (v, vp) that is zero."""
        return eqx.tree_at(lambda self: self.ranged, self, {name: scalar(name, x) for name, x in parameters.items()})

    def parameters(self) -> dict[str, Array]:
        return dict(self.ranged)

    def _valid(self) -> Array:
        return jnp.array([in_range(name, value) for name, value in self.ranged.items()], bool).all()

    def state(self, amounts: Sequence[Array]) -> Any:
        """In the form in which the user wrote it."""
        return dict(zip(self.names, amounts, strict=True)) if self.keyed else tuple(amounts)

    def in_order(self, values: Any, label: str, *, default: float | None = None) -> tuple[Array, ...]:
        """One number for each state, from a dict or a sequence."""
        if not isinstance(values, Mapping):
            if self.keyed or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
                raise ModelError(f"{label} must be a {'dict' if self.keyed else 'tuple'}, as the states are.")
            values, default = dict(enumerate(values)), None
        if set(values) - set(self.names) or (default is None and len(values) < len(self.names)):
            raise ModelError(f"{label} has {listing(values, 40)}, and the states are {listing(self.names, 40)}.")
        return tuple(scalar(f"{label} for {name!r}", values.get(name, default)) for name in self.names)

    def prediction(self, observed: Any, time: Array) -> Any:
        if self.output is None:
            return observed[0]
        state = self.state(observed)
        return self.output(time, state) if arguments_of(self.output) > 1 else self.output(state)
