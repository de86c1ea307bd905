"""Time jaxvpc beside a plain-vmap baseline and each R tool that is installed, and print a table.

Every contender runs in a process of its own, in float64, with all cores. Run nothing else meanwhile.
"""

import argparse
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import workloads

import jaxvpc
from jaxvpc._numerics.capacity import cores

HERE = Path(__file__).parent
JOBS = {name: name for name in workloads.INDIVIDUALS} | {
    "vpc": "oral",
    "npde": "oral",
    "estimate": "oral",
    "pheno": "pheno",
}
SOLVED = ("saturable", "tmdd")
IN_JAX = {"jaxvpc": "jaxvpc", "plain vmap": "plain"}


# A child starts with its parent's peak memory, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def execute(command):
    """Wall time, and the peak memory in MB of the largest process."""
    done = subprocess.run([sys.executable, "-c", LAUNCHER, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, memory = map(float, done.stdout.split())
    return seconds, memory / (2**20 if sys.platform == "darwin" else 2**10)


def installed_peers(out):
    if not shutil.which("Rscript"):
        return {}
    execute(["Rscript", HERE / "peers.R", "installed", out])
    return json.loads(out.read_text()) or {}


def contenders(job, peers):
    """Pairs of simulator and summariser. Each summariser is paired with the fastest simulator."""
    simulators = [name for name in ("mrgsolve", "rxode2") if name in peers]
    if job == "estimate":
        return [("jaxvpc", "estimate"), *[("nlmixr2est", "none")] * ("nlmixr2est" in peers)]
    if job == "npde":
        return [("jaxvpc", "npde"), *[("mrgsolve", "tidyvpc_npde")] * ({"mrgsolve", "tidyvpc"} <= set(peers))]
    if job == "lagged":
        return [("jaxvpc", "none"), *[("mrgsolve", "none")] * ("mrgsolve" in peers)]
    if job in SOLVED:
        return [(name, "none") for name in ("jaxvpc", *simulators)]
    if job not in ("vpc", "pheno"):
        return [(name, "none") for name in (*IN_JAX, *simulators)]
    summarisers = [name for name in ("tidyvpc", "vpc") if name in peers]
    return [("jaxvpc", "jaxvpc"), *((name, other) for name in simulators[:1] for other in summarisers)]


def confirm(name, ours, theirs):
    """Stop unless the two computed the same thing: exactly where no draws enter, and closely elsewhere."""
    noise = 5 / np.sqrt(ours.get("size", 10**6) / 20)
    tolerances = {"pred": 1e-6, "size": 0, "observed": 1e-6, "mean": noise, "sd": 2 * noise, "median": 0.05}
    if ours["error"] is not None:
        del tolerances["pred"]
        assert theirs["error"] < 1e-3, f"{name}: PRED is off by {theirs['error']:.2g}"
    if "npde" in ours:
        assert np.corrcoef(theirs["npde"], ours["npde"])[0, 1] > 0.98, f"{name}: npde"
    if "eta" in ours:
        np.testing.assert_allclose(np.median(np.abs(np.subtract(theirs["eta"], ours["eta"]))), 0, atol=2e-3)
    for field in tolerances.keys() & ours.keys():
        scale = np.mean(ours[field]) if field == "median" else 0
        rtol = tolerances[field]
        np.testing.assert_allclose(
            theirs[field], ours[field], rtol=rtol, atol=rtol * scale / 5, err_msg=f"{name}: {field}"
        )


@functools.cache
def tight_model(name):
    return workloads.model(name, solver=jaxvpc.Solver(rtol=1e-12, atol=1e-14))


def achieved_error(pred, name, study, eta=None):
    """The largest error against a tight solution, relative to the value plus a thousandth of the peak."""
    with jax.enable_x64(True):
        exact = pd.Series(np.asarray(jaxvpc.predict(tight_model(name), study, eta)))
    peak = exact.groupby(study.observations["ID"]).transform("max")
    return ((exact - pred).abs() / (exact + peak / 1000)).max()


def with_observations(path, name):
    records = pd.read_csv(path, na_values=".")
    y = jaxvpc.simulate(workloads.model(name), jaxvpc.read_study(records), key=jax.random.key(2**31 - 1))
    records.loc[records["EVID"] == 0, "DV"] = np.asarray(y, float)
    records.to_csv(path, index=False, na_rep=".")


def make_designs(folder, scale=1, seed=1):
    execute([sys.executable, HERE / "make_designs.py", folder, "--scale", scale, "--seed", seed])
    shutil.copy(folder / "oral.csv", folder / "lagged.csv")
    jaxvpc.datasets.phenobarbital().records.fillna({"AMT": 0}).assign(CMT=1).to_csv(folder / "pheno.csv", index=False)


def main(folder, options):
    out, threads = folder / "result.json", cores()
    make_designs(folder, options.scale, options.seed)
    peers = {name: version for name, version in installed_peers(out).items() if name not in options.skip}
    versions = "".join(f", {name} {version}" for name, version in peers.items())
    print(f"{options.count:,} replicates, {threads} cores, {jax.default_backend()}: JAX {jax.__version__}{versions}\n")
    print("| Job | Contender | Warm (s) | × jaxvpc | First call (s) | New process (s) | × jaxvpc | Peak (MB) | Error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for job in options.jobs:
        data = folder / f"{JOBS[job]}.csv"
        with_observations(data, JOBS[job])
        ours = None
        for simulator, summariser in contenders(job, peers):
            if simulator in options.skip:
                continue
            program = [sys.executable, HERE / "contender.py"] if simulator in IN_JAX else ["Rscript", HERE / "peers.R"]
            command = [
                *program,
                IN_JAX.get(simulator, simulator),
                summariser,
                JOBS[job],
                data,
                options.count,
                threads,
            ]
            edges = ",".join(map(str, workloads.PHENO_EDGES if job == "pheno" else workloads.EDGES))
            process, memory = execute([*command, 0, edges, out])
            execute(
                [
                    *command,
                    {"jaxvpc": 5 if job in SOLVED else 21, "rxode2": 1}.get(simulator, 1 if summariser == "vpc" else 3),
                    edges,
                    out,
                ]
            )
            result = json.loads(out.read_text()) | {"process": process}
            result["error"] = achieved_error(result["pred"], job, jaxvpc.read_study(data)) if job in SOLVED else None
            ours = ours or result
            name = simulator if summariser in ("none", "estimate", "npde", simulator) else f"{simulator} + {summariser}"
            name = name.replace("mrgsolve + tidyvpc_npde", "tidyvpc")
            confirm(name, ours, result)
            first = f"{result['first']:.2f}" if "first" in result else ""
            error = f"{result['error']:.1e}" if job in SOLVED else ""
            print(
                f"| {job} | {name} | {result['seconds']:.3g} | {result['seconds'] / ours['seconds']:.1f} | {first} "
                f"| {process:.1f} | {process / ours['process']:.1f} | {memory:.0f} | {error} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--count", type=int, default=1000, help="replicates")
    parser.add_argument("--scale", type=int, default=1, help="multiply the number of subjects")
    parser.add_argument("--seed", type=int, default=1, help="of the designs")
    parser.add_argument("--skip", nargs="+", default=[], help="contenders to leave out")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args())
