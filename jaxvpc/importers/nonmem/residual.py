"""Residual errors that only an imported model needs."""

from collections.abc import Mapping

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Key

from jaxvpc.importers.nonmem.graph import Node, evaluate, leaf_names
from jaxvpc.model.residual import PerRecord, PerRecordLike, Symmetric
from jaxvpc.model.scales import Number


class AdditiveOrLogNormal(Symmetric):
    """For a $ERROR that has both forms: log-normal where ``logarithmic`` is 1, and additive where it is 0."""

    sd: PerRecord
    logarithmic: PerRecord
    df: None

    def __init__(self, sd: PerRecord, logarithmic: PerRecord) -> None:
        self.sd, self.logarithmic, self.df = sd, logarithmic, None

    def scale(self, prediction: PerRecord) -> PerRecord:
        return self.sd * jnp.ones_like(prediction)

    def transform(self, y: PerRecordLike) -> PerRecord:
        return jnp.where(self.logarithmic > 0, jnp.log(jnp.where(self.logarithmic > 0, y, 1.0)), y)

    # Each exponent is multiplied by ``logarithmic``, so that a large additive SD cannot overflow in the unused branch.

    def sample(self, key: Key[Array, ""], prediction: PerRecord) -> PerRecord:
        noise = self.sd * self._noise(key, prediction.shape)
        return jnp.where(self.logarithmic > 0, prediction * jnp.exp(self.logarithmic * noise), prediction + noise)

    def moments(self, prediction: PerRecord) -> tuple[PerRecord, PerRecord]:
        mean = prediction * jnp.exp(self.logarithmic * self.sd**2 / 2)
        return mean, jnp.where(self.logarithmic > 0, mean**2 * jnp.expm1(self.logarithmic * self.sd**2), self.sd**2)

    def log_density(self, y: PerRecordLike, prediction: PerRecordLike) -> PerRecord:
        return super().log_density(y, prediction) - self.logarithmic * self.transform(y)


class AdditiveByFormula(Symmetric):
    """An additive error whose SD is a formula of the prediction and the parameters alone."""

    theta: dict[str, Number]
    formula: Node = eqx.field(static=True)
    df: None

    def __init__(self, theta: Mapping[str, Number], formula: Node) -> None:
        self.theta = {name: theta[name] for name in leaf_names([formula], "theta")}
        self.formula, self.df = formula, None

    def scale(self, prediction: PerRecord) -> PerRecord:
        (sd,) = evaluate(jnp, [self.formula], lambda node: self.theta[node.name] if node.op == "theta" else prediction)
        return jnp.asarray(sd * jnp.ones_like(prediction))
