"""Random effects (η): the interface, and independent groups of them."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, Key

from jaxvpc._numerics.matrices import Vectors, times
from jaxvpc._numerics.random import fold_in
from jaxvpc.errors import ModelError, listing
from jaxvpc.study.study import Design

if TYPE_CHECKING:
    from jaxvpc.model.occasions import Occasions

_SCALING_DRAWS = 20_000
"""The draws that measure the spread of a user's own distribution."""


class Effects(eqx.Module):
    """A distribution of named random effects (NONMEM's ETA and $OMEGA).

    For your own, subclass this with ``names``, ``sample`` and ``log_density``; the other members have defaults.
    Numeric fields are parameters. PRED sets every effect to zero, so centre them there.
    """

    @property
    @abc.abstractmethod
    def names(self) -> tuple[str, ...]:
        """The names of the effects, in the order that every vector and matrix of them follows."""

    @abc.abstractmethod
    def sample(self, key: Key[Array, ""], subjects: int) -> dict[str, Float[Array, " subject"]]:
        """Draw the effects of independent subjects.

        Args:
            key: One JAX key for all the draws.
            subjects: How many subjects to draw.

        Returns:
            For each name, one value for each subject.
        """

    @abc.abstractmethod
    def log_density(self, eta: Mapping[str, Float[Array, "*batch"]]) -> Float[Array, "*batch"]:
        """The joint log-density of the effects.

        Args:
            eta: An array for each name, all of one shape.

        Returns:
            log p(η), elementwise, with all its constants.
        """

    @property
    def factor(self) -> Float[Array, "effect effect"]:
        """A lower triangular L with L·Lᵀ = Ω. By default it is diagonal, with the SDs of a fixed set of draws.

        Inference works on the standardised effects u, where η = L·u. Any L of about the right size serves for that.
        """
        draws = self.sample(jax.random.key(0), _SCALING_DRAWS)
        return jnp.diag(jnp.stack([draws[name].std() for name in self.names]))

    def cost(self, u: Vectors) -> Float[Array, "*batch"]:
        """The prior's term in the objective of the mode search.

        Args:
            u: Standardised effects, one for each of ``names`` on the first axis, such that η = ``factor``·u.

        Returns:
            The negative log-density of u.
        """
        factor = self.factor
        batch_axes = (None,) * (u.ndim - 1)
        eta = times(factor[(..., *batch_axes)], u)
        return -self.log_density(dict(zip(self.names, eta, strict=True))) - jnp.log(jnp.diag(factor)).sum()

    @property
    def information(self) -> Float[Array, " effect"]:
        """The expected curvature of ``cost`` in each effect. By default 1, as for normal effects."""
        return jnp.ones(len(self.names))

    @property
    def occasions(self) -> list["Occasions"]:
        """The parts of this distribution that are drawn anew on each occasion."""
        return []

    def for_design(self, design: Design) -> "Effects":
        """Fit the distribution to a study, whose occasions decide how many effects a subject has.

        Args:
            design: The study's ``design``.

        Returns:
            The distribution with one effect for each occasion; itself, if it has no ``Occasions``.
        """
        return self

    def current(self, eta: Mapping[str, Array], covariates: Mapping[str, Array]) -> dict[str, Array]:
        """Select the effects that apply on one record.

        Args:
            eta: All of one subject's effects, by ``names``.
            covariates: The record's values, which say what occasion it is on.

        Returns:
            The ``eta`` that ``individual`` receives.
        """
        return {name: eta[name] for name in self.names}


class Independent(Effects):
    """Effects that fall into independent groups, so that Ω is block diagonal."""

    @property
    @abc.abstractmethod
    def parts(self) -> list[tuple[Effects, dict[str, str]]]:
        """Each group, with a map from its own names to those that its effects have in the whole.

        One distribution may appear several times under different names, as it does for occasions.
        """

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for _, renamed in self.parts for name in renamed.values())

    @property
    def factor(self) -> Float[Array, "effect effect"]:
        # The empty first block, here and below, serves a model that has no effects.
        return block_diag(jnp.zeros((0, 0)), *(part.factor for part, _ in self.parts))

    @property
    def information(self) -> Float[Array, " effect"]:
        return jnp.concatenate([jnp.zeros(0), *(part.information for part, _ in self.parts)])

    def sample(self, key: Key[Array, ""], subjects: int) -> dict[str, Float[Array, " subject"]]:
        keys = fold_in(key, jnp.arange(len(self.parts), dtype=jnp.uint32))
        eta: dict[str, Array] = {}
        for index, (part, renamed) in enumerate(self.parts):
            drawn = part.sample(keys[index], subjects)
            eta |= {name: drawn[own] for own, name in renamed.items()}
        return eta

    def log_density(self, eta: Mapping[str, Float[Array, "*batch"]]) -> Float[Array, "*batch"]:
        total = jnp.zeros(())
        for part, renamed in self.parts:
            total += part.log_density({own: eta[name] for own, name in renamed.items()})
        return total

    def cost(self, u: Vectors) -> Float[Array, "*batch"]:
        ends = np.cumsum([len(renamed) for _, renamed in self.parts])
        pieces = jnp.split(u, ends[:-1].tolist())
        return sum((part.cost(piece) for (part, _), piece in zip(self.parts, pieces, strict=True)), jnp.zeros(()))


class EffectBlocks(Independent):
    """The list of distributions that ``Model(effects=[...])`` was given, like several $OMEGA records."""

    blocks: tuple[Effects, ...]

    def __check_init__(self) -> None:
        if not all(isinstance(block, Effects) for block in self.blocks):
            raise ModelError("effects= takes Normal(...), a list of them, or None.")
        # ``Occasions`` holds its effects under the plain names that ``individual`` sees, which must not clash either.
        names = [name for block in self.blocks for name in getattr(block, "effects", block).names]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ModelError(f"More than one block of effects has {listing(sorted(twice))}. Name each once.")

    @property
    def parts(self) -> list[tuple[Effects, dict[str, str]]]:
        return [(block, {name: name for name in block.names}) for block in self.blocks]

    @property
    def occasions(self) -> list["Occasions"]:
        return [level for block in self.blocks for level in block.occasions]

    def for_design(self, design: Design) -> "EffectBlocks":
        return EffectBlocks(tuple(block.for_design(design) for block in self.blocks))

    def current(self, eta: Mapping[str, Array], covariates: Mapping[str, Array]) -> dict[str, Array]:
        return {name: x for block in self.blocks for name, x in block.current(eta, covariates).items()}
