"""A user's own distribution of the effects, in the marginal likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvpc

from ..helpers import KEY, bolus_design, bolus_model


class Logistic(jaxvpc.Effects):
    scale: float
    names = ("cl", "v")

    def sample(self, key, subjects):
        return dict(zip(self.names, self.scale * jax.random.logistic(key, (2, subjects)), strict=True))

    def log_density(self, eta):
        return sum(jax.scipy.stats.logistic.logpdf(eta[name], scale=self.scale) for name in self.names)


def test_the_gradient_of_foce_in_its_scale_is_that_of_the_value():
    design = jaxvpc.read_study(bolus_design(4, times=(1, 6)))
    study = design.with_observations(jaxvpc.simulate(bolus_model(), design, key=KEY))

    @jax.jit
    @jax.value_and_grad
    def foce(scale):
        return jnp.sum(jaxvpc.marginal_log_likelihood(bolus_model(effects=Logistic(scale)), study))

    (below, _), (_, slope), (above, _) = (foce(np.float64(0.15 + step)) for step in (-1e-4, 0, 1e-4))
    assert float(slope) == pytest.approx(float(above - below) / 2e-4, rel=1e-3)
