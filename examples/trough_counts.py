"""Two counts of troughs: low ones in new patients, and surprising ones in these patients."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxvpc

jax.config.update("jax_enable_x64", True)


def individual(theta, eta, cov):
    return jaxvpc.OneCompartment(cl=theta["cl"] * jnp.exp(eta["cl"]), v=theta["v"] * jnp.exp(eta["v"]))


model = jaxvpc.Model(
    individual,
    theta={"cl": 2.42, "v": 30},
    effects=jaxvpc.Normal(sd={"cl": 0.3, "v": 0.2}),
    error=jaxvpc.Proportional(sd=0.15),
)


def design(subjects, times):
    """100 mg every 12 h, four times."""
    rows = [(0, 100, 12, 3), *((time, 0, 0, 0) for time in times)]
    table = pd.DataFrame(rows * subjects, columns=["TIME", "AMT", "II", "ADDL"])
    return jaxvpc.read_study(table.assign(ID=np.repeat(range(1, subjects + 1), len(rows))))


# Made-up data in which 18 of 100 troughs are below 1 mg/L. The model expects about 11.
study = design(100, [48]).with_observations(np.r_[np.linspace(0.5, 0.95, 18), np.linspace(1.05, 4, 82)])
replicates = jaxvpc.Replicates(model, study, key=jax.random.key(0))
low = jaxvpc.CountBelow(1.0, where="TROUGH and DOSE_NUMBER == 4")
print(jaxvpc.check(replicates, low), end="\n\n")
comparison = jaxvpc.compare_targets(replicates, low)
print(comparison, end="\n\n")
comparison.plot(xlabel="Troughs below 1 mg/L").savefig("low_troughs.png", dpi=150)
print(jaxvpc.variance_components(replicates, by="TIME"), end="\n\n")

# Made-up data for 12 patients with known effects: 7 of their 24 troughs are far from the individual prediction.
study, eta = design(12, [23.9, 47.9]), {"cl": np.linspace(-0.4, 0.4, 12), "v": np.zeros(12)}
residuals = np.r_[2.4, -2.2, 2.1, -2.6, 2.9, -2.0, 2.3, np.linspace(-1.2, 1.2, 17)]
study = study.with_observations(jaxvpc.predict(model, study, eta) * (1 + 0.15 * residuals))
replicates = jaxvpc.Replicates(model, study, key=jax.random.key(0), target=jaxvpc.Conditional(eta))
surprising = jaxvpc.check(replicates, jaxvpc.CountResiduals())
print(surprising, surprising.records[["ID", "TIME", "DV", "IWRES"]], sep="\n")
