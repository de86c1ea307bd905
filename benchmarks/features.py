"""Time every public feature on one study, at its first call and warm, in Python and through the command.

A feature's first call finds what the features above it have compiled.
"""

import argparse
import importlib.util
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import matplotlib
import run
import workloads

import jaxvpc

HERE, KEY = Path(__file__).parent, jax.random.PRNGKey(0)


def features(path, name, folder):
    model, study = workloads.model(name), jaxvpc.read_study(path)
    mean, kept = jaxvpc.Mean(), {}

    def replicates(count=1000):
        return jaxvpc.Replicates(model, study, key=KEY, count=count)

    def keep(label, function):
        return lambda: kept.update({label: function()})

    def plotted(label):
        return lambda: kept[label].plot().savefig(folder / "plot.png")

    gradient = jax.jit(jax.grad(lambda model: jaxvpc.expected(model, study, statistic=mean, key=KEY)))
    objective = jax.jit(jax.value_and_grad(lambda model: jaxvpc.marginal_log_likelihood(model, study).sum()))
    pcvpc = jaxvpc.VPCCheck(correction="prediction")
    pure = jax.jit(lambda model, key: jaxvpc.p_value(model, study, check=pcvpc, key=key))
    pure_npde = jax.jit(lambda model, key: jaxvpc.p_value(model, study, check=jaxvpc.NPDECheck(), key=key, count=199))
    yield "read_study", lambda: jaxvpc.read_study(path)
    yield "prepare", lambda: jaxvpc.Replicates(model, jaxvpc.read_study(path), key=KEY)
    yield "predict", lambda: jaxvpc.predict(model, study)
    yield "to_array", lambda: replicates().to_array()
    yield "vpc", keep("vpc", lambda: jaxvpc.vpc(replicates(), correction="prediction"))
    yield "vpc plot", plotted("vpc")
    yield "npde", keep("npde", lambda: jaxvpc.npde(replicates()))
    yield "npde plot", plotted("npde")
    yield "npc", lambda: jaxvpc.npc(replicates())
    yield "check", lambda: jaxvpc.check(replicates(), jaxvpc.Quantile(0.5, of="auc"))
    yield "variance_components", lambda: jaxvpc.variance_components(replicates())
    yield "estimate_effects", keep("eta", lambda: jaxvpc.estimate_effects(model, study))
    yield "posterior draws, 10", lambda: kept["eta"].draws(KEY, count=10)
    yield "compare_targets", lambda: jaxvpc.compare_targets(replicates(), mean, eta=kept["eta"])
    yield "compare_predictions", keep("review", lambda: jaxvpc.compare_predictions(model, study, eta=kept["eta"]))
    yield "its plot", plotted("review")
    yield "check of residuals, 100", lambda: jaxvpc.check(replicates(100), jaxvpc.CountResiduals())
    yield "sensitivity of the VPC, 256", lambda: jaxvpc.sensitivity(replicates(256), kept["vpc"])
    yield "gradient of expected", lambda: gradient(model)
    yield "p_value of the VPC under jit", lambda: pure(model, KEY)
    yield "p_value of npde under jit, 199", lambda: pure_npde(model, KEY)
    yield "FOCE and its gradient", lambda: objective(model)
    yield (
        "power of the VPC, 100",
        lambda: jaxvpc.power(model, model, design=study, checks=jaxvpc.vpc, key=KEY, datasets=100),
    )
    if importlib.util.find_spec("pyarrow"):
        yield "to_parquet, 100", lambda: replicates(100).to_parquet(tempfile.mkdtemp(dir=folder))

    (folder / "model.py").write_text(f"import workloads\nmodel = workloads.model({name!r})")
    environment = os.environ | {"PYTHONPATH": str(HERE.resolve()), "JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for command in ("vpc", "npde", "simulate --count 100", "report"):
        line = [sys.executable, "-m", "jaxvpc", *command.split(), "model.py", path]
        line += ["--float32"] * (not jax.config.jax_enable_x64)
        options = {"cwd": folder, "env": environment, "check": True, "stdout": subprocess.DEVNULL}
        yield f"jaxvpc {command}", lambda line=line, options=options: subprocess.run(line, **options).returncode
    yield "from_table, 100", lambda: jaxvpc.Replicates.from_table(study, folder / "model-simulated.csv")


def main(folder, options):
    jax.config.update("jax_enable_x64", not options.float32)
    matplotlib.use("agg")
    run.make_designs(folder, options.scale, options.seed)
    path = folder / f"{options.workload}.csv"
    run.with_observations(path, options.workload)
    print("| Feature | First (s) | Warm (s) | Peak so far (MB) |\n|---|--:|--:|--:|")
    for label, function in features(path, options.workload, folder):
        if any(label.startswith(start) for start in options.skip):
            continue
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            jax.block_until_ready(function())
            seconds.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(f"| {label} | {seconds[0]:.2f} | {seconds[1]:.3f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["pheno", *workloads.INDIVIDUALS])
    parser.add_argument("--scale", type=int, default=1, help="multiply the number of subjects")
    parser.add_argument("--seed", type=int, default=1, help="of the design")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--skip", nargs="+", default=[], help="the starts of features' names")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args())
