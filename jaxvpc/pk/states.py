"""Structural models whose compartments the user names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxvpc.errors import ModelError, listing
from jaxvpc.pk.structure import (
    Amounts,
    Batched,
    Dosing,
    Label,
    Outputs,
    Parameter,
    Structure,
    UserState,
    in_range,
    scalar,
)

MAX_STATES = 100

PerState: TypeAlias = Mapping[Label, Parameter] | Sequence[Parameter] | Array | np.ndarray
"""One number for each state, as a user writes it: by name, or in the order of the compartments."""


def arguments_of(function: Callable[..., object]) -> int:
    """How many arguments must be given by position. This decides what a user's function is passed."""
    return sum(
        parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        for parameter in inspect.signature(function).parameters.values()
    )


class NamedStates(Structure):
    """What ``ODE`` and ``Linear`` share: the translation between the user's dict or tuple and numbered compartments.

    Attributes:
        names: The states in the order of the compartments. Those of a tuple are named by their positions, from 0.
        keyed: Whether the user wrote the states as a dict.
        output: The user's function of the states. None if there is one state, which is itself the prediction.
        ranged: The parameters that ``with_ranges`` was given.
    """

    names: tuple[Label, ...] = eqx.field(static=True)
    keyed: bool = eqx.field(static=True)
    output: Callable[..., Outputs] | None
    dosing: Mapping[int, Dosing]
    ranged: dict[str, Float[Array, ""]]

    def _set_states(
        self,
        states: Mapping[Label, object] | Sequence[object] | Array | np.ndarray,
        label: str,
        output: Callable[..., Outputs] | None,
        dosing: Mapping[Label, Dosing] | None,
    ) -> None:
        """Set these fields, for a subclass's ``__init__``. ``states`` is its argument ``label``, one entry a state."""
        self.keyed = isinstance(states, Mapping)
        if not isinstance(states, Mapping | Sequence) and not jnp.ndim(states):
            raise ModelError(f"{label} is a dict or a tuple with an entry for each state, not {states!r}.")
        self.names = tuple(states) if self.keyed else tuple(range(len(states)))
        if not 0 < len(self.names) <= MAX_STATES:
            raise ModelError(f"{label} has {len(self.names)} states. A model takes 1 to {MAX_STATES}.")
        if not callable(output) and (output is not None or len(self.names) > 1):
            raise ModelError('output= says what is measured, as in output=lambda state: state["central"] / v.')
        self.output = output
        self.ranged = {}
        if isinstance(dosing, Mapping):
            numbers = {name: i for i, name in enumerate(self.names, 1) if isinstance(name, str)}
            dosing = {numbers.get(key, key): value for key, value in dosing.items()}
        # ``Structure`` refuses an unknown name, and whatever is no dict.
        self.dosing = {} if dosing is None else dosing

    @property
    def compartments(self) -> int:
        return len(self.names)

    def with_ranges(self, **parameters: Parameter) -> Self:
        """Declare parameters that must be finite and not negative, so that a failure can name them.

        Args:
            **parameters: Their values, by name. Those called v, vp, vp2, rate or duration must be positive.

        Returns:
            The same model, which predicts NaN where one of them is out of its range.
        """
        return eqx.tree_at(lambda self: self.ranged, self, {name: scalar(name, x) for name, x in parameters.items()})

    def parameters(self) -> dict[str, Float[Array, ""]]:
        return dict(self.ranged)

    def _valid(self) -> Bool[Array, ""]:
        return jnp.array([in_range(name, value) for name, value in self.ranged.items()], bool).all()

    def state(self, observed: Batched | Amounts) -> UserState:
        return dict(zip(self.names, observed, strict=True)) if self.keyed else tuple(observed)

    def in_order(self, values: PerState, label: str, *, default: float | None = None) -> tuple[Float[Array, ""], ...]:
        """Put one number for each state in the order of the compartments.

        Args:
            values: A dict by the states' names or, if the states are a tuple, a sequence of them all.
            label: What to call ``values`` in a message.
            default: The number for a state that a dict leaves out. Without it, none may be left out.

        Returns:
            One scalar for each compartment.
        """
        if not isinstance(values, Mapping):
            if self.keyed or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
                raise ModelError(f"{label} must be a {'dict' if self.keyed else 'tuple'}, as the states are.")
            values, default = dict(enumerate(values)), None
        if set(values) - set(self.names) or (default is None and len(values) < len(self.names)):
            raise ModelError(f"{label} has {listing(values, 40)}, and the states are {listing(self.names, 40)}.")
        return tuple(scalar(f"{label} for {name!r}", values.get(name, default)) for name in self.names)

    def prediction(self, observed: Batched | Amounts, time: Float[Array, ""]) -> Outputs:
        if self.output is None:
            return observed[0]
        state = self.state(observed)
        return self.output(time, state) if arguments_of(self.output) > 1 else self.output(state)
