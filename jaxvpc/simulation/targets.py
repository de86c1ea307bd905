"""What varies between replicates."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import Array, Float, Key

from jaxvpc.arrays import in_batches
from jaxvpc.data.study import Study
from jaxvpc.model.model import Model
from jaxvpc.model.prediction import EtaLike, align_effects


class Target(eqx.Module):
    """Every target keeps the study's design, and draws new residual errors."""

    label: ClassVar[str]

    def aligned(self, model: Model, study: Study) -> "Target":
        """This target as a pytree of arrays in the study's order."""
        return self

    @abc.abstractmethod
    def effects(
        self, model: Model, keys: Key[Array, " replicate"], subjects: int
    ) -> dict[str, Float[Array, "subject #replicate"]]:
        """The effects of each replicate."""


class Population(Target):
    """Redraw each subject's effects: the check asks about new individuals."""

    label = "population (new effects and residuals)"

    def effects(
        self, model: Model, keys: Key[Array, " replicate"], subjects: int
    ) -> dict[str, Float[Array, "subject #replicate"]]:
        eta = in_batches(jax.vmap(lambda key: model.effects.sample(key, subjects)), keys, values=subjects)
        return {name: values.T for name, values in eta.items()}


class Conditional(Target):
    """Hold each subject's effects at ``eta``, given as for ``predict``: the check asks about these individuals."""

    eta: Any
    label = "conditional (given effects, new residuals)"

    def __init__(self, eta: EtaLike) -> None:
        self.eta = eta

    def aligned(self, model: Model, study: Study) -> "Conditional":
        return Conditional(align_effects(self.eta, model, study))

    def effects(
        self, model: Model, keys: Key[Array, " replicate"], subjects: int
    ) -> dict[str, Float[Array, "subject #replicate"]]:
        return {name: values[:, None] for name, values in self.eta.items()}


def resolve(target: Target | None, model: Model, study: Study) -> Target:
    if not isinstance(target, Target | None):
        raise TypeError(f"target= takes Population() or Conditional(eta), not {target!r}.")
    return Population() if target is None else target.aligned(model, study)
