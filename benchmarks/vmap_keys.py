"""The processor time of ``jit(vmap(simulate))`` beside that of ``Replicates``, for the same values in float64."""

import time

import jax
import make_designs
import numpy as np
import workloads

import jaxvpc

COUNTS = {"trough": 10_000, "oral": 1000, "ragged": 1000, "saturable": 200}


def processor_time(call):
    start = time.process_time()
    jax.block_until_ready(call())
    return time.process_time() - start


def compare(name, count):
    records = getattr(make_designs, name)
    study = jaxvpc.read_study(make_designs.study(records, make_designs.STUDIES[records], np.random.default_rng(1)))
    model, key = workloads.model(name), jax.random.key(0)
    keys = jax.random.split(key, count)
    mapped = jax.jit(jax.vmap(lambda model, key: jaxvpc.simulate(model, study, key=key), (None, 0)))
    calls = jaxvpc.Replicates(model, study, key=key, count=count, threads=1).to_array, lambda: mapped(model, keys)
    np.testing.assert_allclose(calls[1](), calls[0](), rtol=1e-8, atol=1e-8)
    return np.min([list(map(processor_time, calls)) for _ in range(9)], axis=0)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print("| Workload | Replicates | `Replicates`, s | `jit(vmap(simulate))`, s | Ratio |\n|---|--:|--:|--:|--:|")
    for name, count in COUNTS.items():
        tiled, mapped = compare(name, count)
        print(f"| {name} | {count:,} | {tiled:.3f} | {mapped:.3f} | {mapped / tiled:.2f} |", flush=True)
