"""What each hand-written numerical piece is worth: the cost of a job with that piece replaced by the plain way.

Each variant has a process of its own, in which the library is patched. The processes take turns, and a warm ratio is
the median over the turns of a ratio of processor times, so it holds on a machine that is doing other work too.
"""

import argparse
import dataclasses
import functools
import math
import multiprocessing
import sys
import time

import jax
import jax.numpy as jnp
import make_designs
import numpy as np
import workloads
from jax.scipy import linalg

import jaxvpc
from jaxvpc._numerics import arrays, elementary, matrices, random
from jaxvpc.pk.stepping import one_round, steppers

TURN_SECONDS = 0.03
SLOW_SECONDS = 1
"""A variant whose warm call takes longer is timed only once."""


def threefry(words, counter):
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return jax.random.key_data(jax.vmap(functools.partial(jax.random.fold_in, key))(counter))


def horner(x, coefficients):
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients[::-1])


def batch_first(x, axes):
    return jnp.moveaxis(x, range(axes), range(-axes, 0))


def cholesky(matrix, *, semidefinite=False):
    return jnp.moveaxis(jnp.linalg.cholesky(batch_first(matrix, 2)), (-2, -1), (0, 1))


def solve_lower(factor, b):
    return jnp.moveaxis(
        linalg.solve_triangular(batch_first(factor, 2), batch_first(b, 1)[..., None], lower=True)[..., 0], -1, 0
    )


def factorise(matrix, size):
    zero = jnp.zeros_like(matrix[0, 0])
    rows = [jnp.stack([matrix.get((i, j), zero) for j in range(size)], axis=-1) for i in range(size)]
    return jax.vmap(linalg.lu_factor)(jnp.stack(rows, axis=-2))


def substitute(factors, right):
    return tuple(jax.vmap(linalg.lu_solve)(factors, jnp.stack(right, axis=-1)).T)


def lookup(tables, index):
    def rows(table):
        return table[index[..., 0]] if index.shape[-1] == 1 else table[index, jnp.arange(table.shape[1])]

    return jax.tree.map(lambda table: rows(jnp.asarray(table)), tables)


@dataclasses.dataclass
class Piece:
    """The jobs that it should speed up, and what replaces its functions or its fields of the backend."""

    jobs: str
    functions: dict = dataclasses.field(default_factory=dict)
    backend: dict = dataclasses.field(default_factory=dict)


PIECES = {
    "nothing (the noise)": Piece("trough oral saturable"),
    "exp2 from bits": Piece("oral ragged", {elementary._exp2: lambda x: jnp.exp(x * math.log(2))}),
    "log from bits": Piece("trough oral", {elementary._log: jnp.log}),
    "Estrin's scheme": Piece("oral ragged", {elementary.polynomial: horner}),
    "Threefry written out": Piece("trough oral", {random._threefry: threefry}),
    "sine by its series": Piece("trough oral", {random._times_sine: lambda radius, x: radius * jnp.sin(np.pi * x)}),
    "unchecked lookups": Piece("oral ragged", {arrays.lookup: lookup}),
    "barriers": Piece("oral saturable", backend={"barriers": False}),
    "draws in batches": Piece("trough oral", backend={"batch_values": None}),
    "loop as one kernel": Piece("saturable tmdd", backend={"fused_loops": False}),
    "compiler options": Piece("oral saturable", backend={"cpu_compiler_options": False}),
    "step size from bits": Piece("saturable tmdd", {one_round._inverse_root: lambda x, order: x ** (-1 / order)}),
    "sparse LU": Piece("tmdd", {steppers.factorise: factorise, steppers.substitute: substitute}),
    "small Cholesky": Piece("estimate", {matrices.cholesky: cholesky, matrices.solve_lower: solve_lower}),
    "small products": Piece(
        "transit",
        {
            matrices.product: functools.partial(jnp.einsum, "ij...,jk...->ik..."),
            matrices.times: functools.partial(jnp.einsum, "ij...,j...->i..."),
        },
    ),
    "summaries in NumPy": Piece("vpc", backend={"numpy_summaries": False}),
}


def transit(theta, eta, cov):
    return jaxvpc.transit_absorption(theta["cl"] * jnp.exp(eta["e1"]), theta["v"], ktr=jnp.exp(eta["e3"]), transits=3)


def prepare(job):
    """A function that does the job once."""
    workload = {"estimate": "oral", "vpc": "oral", "transit": "saturable"}.get(job, job)
    records = getattr(make_designs, workload)
    study = jaxvpc.read_study(make_designs.study(records, make_designs.STUDIES[records], np.random.default_rng(1)))
    model = workloads.model(workload)
    if job == "transit":
        model = jaxvpc.Model(transit, theta=model.theta, effects=model.effects, error=model.error)
    if job in ("estimate", "vpc"):
        study = study.with_observations(np.random.default_rng(1).lognormal(1, 0.3, len(study.dv)))
    count = {"saturable": 256, "tmdd": 64, "transit": 32}.get(job, 1000)

    def run():
        if job == "estimate":
            return np.concatenate(list(jaxvpc.estimate_effects(model, study).eta.values()))
        replicates = jaxvpc.Replicates(model, study, key=jax.random.key(0), count=count)
        if job == "vpc":
            return jaxvpc.vpc(replicates, bins=workloads.EDGES).to_frame()["median"].to_numpy()
        return replicates.to_array()

    return run


def serve(job, name, connection):
    """Send the first call's cost and result, and then the cost of a warm call whenever asked."""
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    piece = PIECES.get(name, Piece(job))
    for module in [module for path, module in sys.modules.items() if path.startswith("jaxvpc")]:
        for attribute, value in list(vars(module).items()):
            for own, plain in piece.functions.items():
                if value is own:
                    setattr(module, attribute, plain)
    run = prepare(job)
    with jaxvpc.use_backend(dataclasses.replace(jaxvpc.Backend.for_platform("cpu"), **piece.backend)):
        connection.recv()
        start = time.process_time()
        result = run()
        connection.send((time.process_time() - start, result.ravel()[:10_000]))
        while connection.recv():
            start, calls = time.process_time(), 0
            while time.process_time() - start < TURN_SECONDS:
                run()
                calls += 1
            connection.send((time.process_time() - start) / calls)


def measure(job, names, context, turns):
    """For each variant, the seconds of its first call and of a warm one in each turn, and its result."""
    pipes, processes, first = {}, [], {}

    def ask(name):
        pipes[name].send(True)
        return pipes[name].recv()

    for name in names:
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(job, name, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        first[name] = ask(name)
    warm = np.tile([ask(name) for name in names], (turns, 1))
    for turn in warm[1:]:
        for i in np.random.default_rng().permutation(np.flatnonzero(turn < SLOW_SECONDS)):
            turn[i] = ask(names[i])
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    return [first[name][0] for name in names], warm, [first[name][1] for name in names]


def main(options):
    # The processes are forked from one that has imported the library, and has not run anything.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxvpc"])
    chosen = [name for name in PIECES if any(word in name for word in options.pieces)]
    print("| Job | Without | Warm (ms) | × | First call (s) | × | Values differ by |\n|---|---|--:|--:|--:|--:|--:|")
    for job in options.jobs or dict.fromkeys(job for name in chosen for job in PIECES[name].jobs.split()):
        names = ["", *(name for name in chosen if options.jobs or job in PIECES[name].jobs.split())]
        rounds = [measure(job, names, context, options.turns) for _ in range(options.rounds)]
        colds, warms, results = zip(*rounds, strict=True)
        cold, turns, usual = np.min(colds, axis=0), np.concatenate(warms), results[0][0]
        warm, ratios = np.median(turns, axis=0), np.median(turns / turns[:, :1], axis=0)
        for i, name in enumerate(names):
            difference = np.abs(results[0][i] - usual).max() / np.abs(usual).max()
            costs = f"{1000 * warm[i]:.1f} | {ratios[i]:.2f} | {cold[i]:.2f} | {cold[i] / cold[0]:.2f}"
            print(f"| {'' if name else job} | {name} | {costs} | {difference:.0e} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pieces", nargs="*", default=[""], help="words from the names of the pieces; by default all")
    parser.add_argument("--jobs", nargs="+", help="these jobs, in place of each piece's own")
    parser.add_argument("--rounds", type=int, default=1, help="processes for each variant")
    parser.add_argument("--turns", type=int, default=12, help="warm timings in each process")
    main(parser.parse_args())
