"""How often the checks of residuals reject a true model and a wrong one, and how reliable the mode search is."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxvpc

jax.config.update("jax_enable_x64", True)
DESIGNS = {"sparse": (100, [2, 12]), "rich": (60, [0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24])}


def individual(theta, eta, cov):
    return jaxvpc.OneCompartment(**{name: theta[name] * jnp.exp(eta[name]) for name in theta})


def model(residual=0.15, spread=1.0):
    effects = jaxvpc.Normal(sd={"cl": 0.3 * spread, "v": 0.2 * spread, "ka": 0.4 * spread})
    theta = {"cl": 4, "v": 30, "ka": 1.2}
    return jaxvpc.Model(individual, theta=theta, effects=effects, error=jaxvpc.Proportional(sd=residual))


def design(subjects, times):
    rows = pd.DataFrame({"ID": np.repeat(range(subjects), len(times) + 1), "TIME": [0, *times] * subjects})
    return jaxvpc.read_study(rows.assign(AMT=100 * (rows["TIME"] == 0)))


def rejections(study, true, datasets):
    """The share of data sets that each form of the check rejects at 5%, with 39 replicates each."""
    statistic, verdicts = jaxvpc.SD(of="residual"), []
    for seed in range(datasets):
        data, draw, key = jax.random.split(jax.random.key(seed), 3)
        observed = study.with_observations(jaxvpc.simulate(true, study, key=data))
        estimates = jaxvpc.estimate_effects(model(), observed)
        replicates = jaxvpc.Replicates(model(), observed, key=key, count=39, tile=40)
        fixed = jaxvpc.check(replicates.with_target(jaxvpc.Conditional(estimates)), statistic)
        drawn = jaxvpc.check(replicates.with_target(jaxvpc.Conditional(estimates.draw(draw))), statistic)
        beyond = not fixed.values.min() <= fixed.observed <= fixed.values.max()
        verdicts.append([beyond, jaxvpc.check(replicates, statistic).p_value <= 0.05, drawn.p_value <= 0.05])
    return np.mean(verdicts, axis=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=400)
    datasets = parser.parse_args().datasets
    print("| Design | Data from | Data sets | Fixed at the modes | Re-estimated | One posterior draw |")
    print("|---|---|--:|--:|--:|--:|")
    for name, shape in DESIGNS.items():
        study = design(*shape)
        for label, true, count in (
            ("the model", model(), datasets),
            ("residual SD × 1.5", model(0.225), datasets // 4),
        ):
            rates = " | ".join(f"{rate:.1%}" for rate in rejections(study, true, count))
            print(f"| {name} | {label} | {count} | {rates} |", flush=True)

    for name, (_, times) in DESIGNS.items():
        study, wide = design(10_000, times), model(spread=2.5)
        found = jaxvpc.estimate_effects(
            wide, study.with_observations(jaxvpc.simulate(wide, study, key=jax.random.key(0)))
        )
        print(f"{name}, effects 2.5 times as wide: {found.status.value_counts().to_dict()}")

    study, pheno = jaxvpc.datasets.phenobarbital(), jaxvpc.datasets.phenobarbital_model()
    for label in ("first call", "warm"):
        start = time.perf_counter()
        jaxvpc.check(jaxvpc.Replicates(pheno, study, key=jax.random.key(0)), jaxvpc.CountResiduals())
        print(f"Re-estimating in 1,000 replicates of phenobarbital, {label}: {time.perf_counter() - start:.2f} s")
