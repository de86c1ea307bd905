"""A prediction-corrected VPC of theophylline, split by body weight, on a log axis."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxvpc

jax.config.update("jax_enable_x64", True)

records = jaxvpc.datasets.theophylline().records
study = jaxvpc.read_study(records.assign(SIZE=np.where(records["WT"] < 70.5, "under 70.5 kg", "70.5 kg or more")))


def individual(theta, eta, cov):
    return jaxvpc.OneCompartment(**{name: theta[name] * jnp.exp(eta[name]) for name in ("cl", "v", "ka")})


model = jaxvpc.Model(
    individual,
    theta={"cl": 2.75, "v": 31.8, "ka": 1.59},
    effects=jaxvpc.Normal(variance={"cl": 0.069, "v": 0.019, "ka": 0.40}),
    error=jaxvpc.Additive(sd=0.694),
)
replicates = jaxvpc.Replicates(model, study, key=jax.random.key(0))
result = jaxvpc.vpc(replicates, x="TAD", stratify="SIZE", percentiles=(10, 50, 90), correction="prediction")
print(result)
figure = result.plot(log_y=True, xlabel="Time after dose (h)", ylabel="Prediction-corrected theophylline (mg/L)")
figure.savefig("theophylline_vpc.png", dpi=150)
