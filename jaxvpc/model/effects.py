"""Random effects (η): the interface, and independent groups of them."""

import abc
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, Key

from jaxvpc._numerics.matrices import Vectors, times
from jaxvpc._numerics.random import fold_in
from jaxvpc.errors import ModelError, listing
from jaxvpc.study.study import Design

_SCALING_DRAWS = 20_000


class Effects(eqx.Module):
    """A distribution of named effects. For your own, subclass this with ``names``, ``sample`` and ``log_density``.

    PRED sets every effect to zero, so centre them there.
    """

    @property
    @abc.abstractmethod
    def names(self) -> tuple[str, ...]:
        """The effects, in the order in which they were given."""

    @abc.abstractmethod
    def sample(self, key: Key[Array, ""], subjects: int) -> dict[str, Float[Array, " subject"]]:
        """Draw each effect for each subject."""

    @abc.abstractmethod
    def log_density(self, eta: Mapping[str, Float[Array, "*batch"]]) -> Float[Array, "*batch"]:
        """log p(η), elementwise over arrays of one shape."""

    @property
    def factor(self) -> Float[Array, "effect effect"]:
        """A lower triangular L with L·Lᵀ = Ω. By default, the SDs of a fixed set of draws."""
        draws = self.sample(jax.random.key(0), _SCALING_DRAWS)
        return lax.stop_gradient(jnp.diag(jnp.stack([draws[name].std() for name in self.names])))

    def cost(self, u: Vectors) -> Float[Array, "*batch"]:
        """The negative log-density of u, where η = L·u."""
        factor = self.factor
        eta = times(factor[(..., *[None] * (u.ndim - 1))], u)
        return -self.log_density(dict(zip(self.names, eta, strict=True))) - jnp.log(jnp.diag(factor)).sum()

    @property
    def information(self) -> Float[Array, " effect"]:
        """The expected curvature of ``cost``. By default, that of normal effects."""
        return jnp.ones(len(self.names))

    @property
    def occasions(self) -> list[Any]:
        return []

    def for_design(self, design: Design) -> "Effects":
        """With the design's occasions."""
        return self

    def current(self, eta: Mapping[str, Array], covariates: Mapping[str, Array]) -> dict[str, Array]:
        """What ``individual`` receives on one record."""
        return {name: eta[name] for name in self.names}


class Independent(Effects):
    @property
    @abc.abstractmethod
    def parts(self) -> list[tuple[Effects, dict[str, str]]]:
        """Each group, and what its effects are called here."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for _, names in self.parts for name in names.values())

    @property
    def factor(self) -> Float[Array, "effect effect"]:
        return block_diag(jnp.zeros((0, 0)), *(part.factor for part, _ in self.parts))

    @property
    def information(self) -> Float[Array, " effect"]:
        return jnp.concatenate([jnp.zeros(0), *(part.information for part, _ in self.parts)])

    def sample(self, key: Key[Array, ""], subjects: int) -> dict[str, Float[Array, " subject"]]:
        keys = fold_in(key, jnp.arange(len(self.parts), dtype=jnp.uint32))
        drawn = ((part.sample(keys[i], subjects), names) for i, (part, names) in enumerate(self.parts))
        return {here: eta[name] for eta, names in drawn for name, here in names.items()}

    def log_density(self, eta: Mapping[str, Float[Array, "*batch"]]) -> Float[Array, "*batch"]:
        terms = (part.log_density({name: eta[here] for name, here in names.items()}) for part, names in self.parts)
        return sum(terms, jnp.zeros(()))

    def cost(self, u: Vectors) -> Float[Array, "*batch"]:
        pieces = jnp.split(u, np.cumsum([len(names) for _, names in self.parts])[:-1].tolist())
        return sum((part.cost(piece) for (part, _), piece in zip(self.parts, pieces, strict=True)), jnp.zeros(()))


class EffectBlocks(Independent):
    """Groups of effects that are independent of one another."""

    blocks: tuple[Effects, ...]

    def __check_init__(self) -> None:
        if not all(isinstance(block, Effects) for block in self.blocks):
            raise ModelError("effects= takes Normal(...), a list of them, or None.")
        names = [name for block in self.blocks for name in getattr(block, "effects", block).names]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ModelError(f"More than one block of effects has {listing(sorted(twice))}. Name each once.")

    @property
    def parts(self) -> list[tuple[Effects, dict[str, str]]]:
        return [(block, {name: name for name in block.names}) for block in self.blocks]

    @property
    def occasions(self) -> list[Any]:
        return [level for block in self.blocks for level in block.occasions]

    def for_design(self, design: Design) -> "EffectBlocks":
        return EffectBlocks(tuple(block.for_design(design) for block in self.blocks))

    def current(self, eta: Mapping[str, Array], covariates: Mapping[str, Array]) -> dict[str, Array]:
        return {name: x for block in self.blocks for name, x in block.current(eta, covariates).items()}
