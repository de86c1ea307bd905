"""What varies between replicates."""

import abc

import equinox as eqx
import jax
from jaxtyping import Array, Float, Key, PyTree

from jaxvpc._numerics.arrays import in_batches
from jaxvpc._numerics.either import Either
from jaxvpc.engine.prediction import EtaLike, align_effects
from jaxvpc.inference.posterior_draws import PosteriorDraw
from jaxvpc.model.model import Model
from jaxvpc.study.study import Study


class Target(eqx.Module):
    """What a check holds fixed. Every target keeps the study's design, and draws new residual errors."""

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """The target in words, as results print it."""

    def aligned(self, model: Model, study: Study) -> "Target":
        """This target as a pytree of arrays in the study's order."""
        return self

    @abc.abstractmethod
    def effects(
        self, model: Model, keys: Key[Array, " replicate"], subjects: int
    ) -> dict[str, Float[Either, "subject #replicate"]]:
        """The effects of each replicate."""


class Population(Target):
    """Redraw each subject's effects: the check asks about new individuals."""

    @property
    def label(self) -> str:
        return "population (new effects and residuals)"

    def effects(
        self, model: Model, keys: Key[Array, " replicate"], subjects: int
    ) -> dict[str, Float[Either, "subject #replicate"]]:
        eta = in_batches(jax.vmap(lambda key: model.effects.sample(key, subjects)), keys, values=subjects)
        return {name: values.T for name, values in eta.items()}


class Conditional(Target):
    """Hold each subject's effects at ``eta``: the check asks about these individuals.

    Args:
        eta: The effects, given as for ``predict``. They may be traced. With the ``draw`` of ``estimate_effects`` or
            of ``posterior_draws``, p-values are valid. Any others count as fitted to the observed data.
    """

    eta: PyTree
    """As given; after ``aligned``, a dict of arrays in the study's order."""
    drawn: bool = eqx.field(static=True)
    """Whether ``eta`` is a posterior draw."""

    def __init__(self, eta: EtaLike) -> None:
        self.drawn = isinstance(eta, PosteriorDraw)
        self.eta = dict(eta) if isinstance(eta, PosteriorDraw) else eta

    @property
    def label(self) -> str:
        return f"conditional ({'one posterior draw of the' if self.drawn else 'given'} effects, new residuals)"

    def aligned(self, model: Model, study: Study) -> "Conditional":
        eta = align_effects(self.eta, model, study)
        return Conditional(PosteriorDraw(eta) if self.drawn else eta)

    def effects(
        self, model: Model, keys: Key[Array, " replicate"], subjects: int
    ) -> dict[str, Float[Either, "subject #replicate"]]:
        return {name: values[:, None] for name, values in self.eta.items()}


def resolve(target: Target | None, model: Model, study: Study) -> Target:
    """A ``target=`` argument as a pytree of arrays in the study's order. None is the population."""
    if not isinstance(target, Target | None):
        raise TypeError(f"target= takes Population() or Conditional(eta), not {target!r}.")
    return Population() if target is None else target.aligned(model, study)
