"""The commands."""

import gc
import importlib.metadata
import os
from pathlib import Path
from typing import Annotated, Any, get_args

import jax
import pandas as pd
import typer

import jaxvpc
from jaxvpc.checks.vpc import options as vpc_options
from jaxvpc.command.inputs import Inputs, configure, load
from jaxvpc.command.options import (
    Bins,
    Cache,
    Count,
    Options,
    Seed,
    Stratify,
    Where,
    X,
    choices,
    parse_bins,
    with_options,
)
from jaxvpc.command.outputs import PLOTS, announce, destinations, messages, protect, save, simulated_csv
from jaxvpc.files import write_text
from jaxvpc.simulation.replicates import run_of

Corrections = choices(*get_args(vpc_options.Correction))
Correction = Annotated[Corrections | None, typer.Option(help="log-prediction is for data that are logarithms.")]  # type: ignore[valid-type]
Outputs = Annotated[
    list[Path] | None, typer.Option("--output", "-o", help="A .csv, .png, .pdf or .svg file. Repeat it for several.")
]
Page = Annotated[list[Path] | None, typer.Option("--output", "-o", help="The .html file.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _examples(*lines: str) -> str:
    return "\n  jaxvpc ".join(["\b\nExamples:", *lines])


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"jaxvpc {importlib.metadata.version('jaxvpc')}")
        raise typer.Exit


@app.callback(epilog=_examples("demo", "report run1.mod", "vpc model.py data.csv", "npde observed.csv simulated.csv"))
def main(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Predictive checks for population pharmacokinetic models."""
    os.environ["MPLBACKEND"] = "agg"
    gc.freeze()  # Collecting among all that was imported takes a sixth of a short run.


def _start(options: Options, paths: list[Path]) -> Inputs:
    inputs = load(options)
    protect(inputs, paths)
    announce(inputs)
    return inputs


def _report(replicates: jaxvpc.Replicates, paths: list[Path], **options: Any) -> None:
    for path in paths:
        typer.echo("\n".join([*jaxvpc.write_report(replicates, path, **options), f"Wrote {path}"]))


@app.command(epilog=_examples("report run1.mod", "report model.py data.csv -x TAD --stratify ARM -o checks.html"))
@with_options
def report(
    options: Options,
    output: Page = None,
    x: X = "TIME",
    bins: Bins = "auto",
    stratify: Stratify = None,
    correction: Correction = None,
) -> None:
    """Write every check to one HTML file."""
    paths, edges = destinations(output, [f"{options.source.stem}-report.html"], [".html"]), parse_bins(bins)
    with messages(options.source):
        inputs = _start(options, paths)
        settings = {"Seed": options.seed, "Files": ", ".join(path.name for path in inputs.files)}
        own = {"x": x, "bins": edges, "stratify": stratify, "correction": correction and str(correction)}
        _report(inputs.replicates, paths, run=inputs.run, title=options.source.name, settings=settings, **own)


@app.command(
    epilog=_examples("vpc run1.mod --correction prediction -o vpc.pdf", "vpc observed.csv simulated.csv --lloq 0.5")
)
@with_options
def vpc(
    options: Options,
    output: Outputs = None,
    x: X = "TIME",
    bins: Bins = "auto",
    stratify: Stratify = None,
    where: Where = None,
    correction: Correction = None,
    percentile: Annotated[
        list[float] | None, typer.Option(help="Repeat it for several.", show_default="5, 50, 95")
    ] = None,
    level: Annotated[float, typer.Option(help="That of the bands.")] = 0.95,
    log_y: Annotated[bool, typer.Option("--log-y", help="Use a logarithmic y axis.")] = False,
) -> None:
    """Run a visual predictive check, and write its table and plot."""
    stem, edges = f"{options.source.stem}-vpc", parse_bins(bins)
    paths = destinations(output, [f"{stem}.csv", f"{stem}.png"], [".csv", *PLOTS])
    with messages(options.source):
        inputs = _start(options, paths)
        own: dict[str, Any] = {"correction": correction and str(correction), "percentiles": percentile or (5, 50, 95)}
        result = jaxvpc.vpc(inputs.replicates, x=x, bins=edges, stratify=stratify, where=where, level=level, **own)
        typer.echo(result)
        save(inputs, paths, pd.concat([result.to_frame(), result.censored]), lambda: {"": result.plot(log_y=log_y)})


@app.command(
    epilog=_examples("npde run1.mod --covariate WT", "npde observed.xlsx simulated.csv --observed-column DV=conc")
)
@with_options
def npde(
    options: Options,
    output: Outputs = None,
    x: X = "TIME",
    bins: Bins = "auto",
    where: Where = None,
    covariate: Annotated[
        list[str] | None, typer.Option(help="A column to test against. Repeat it for several.")
    ] = None,
) -> None:
    """Compute npde with their calibrated tests, and write them and their plots."""
    stem, edges = f"{options.source.stem}-npde", parse_bins(bins)
    paths = destinations(output, [f"{stem}.csv", f"{stem}.png"], [".csv", *PLOTS])
    with messages(options.source):
        inputs = _start(options, paths)
        key, name = jax.random.key(options.seed), run_of(inputs.replicates).source.endpoint
        result = jaxvpc.npde(inputs.replicates, x=x, bins=edges, where=where, covariates=covariate, key=key)
        typer.echo(result)
        labels = {"": None} if name is None else {f"-{name}{one}": one for one in result.records[name].unique()}
        save(inputs, paths, result.to_frame(), lambda: {text: result.plot(endpoint=x) for text, x in labels.items()})


@app.command(
    epilog=_examples("simulate run1.mod --count 200", "simulate run1.mod --count 1000000 --part 3/10 -o sims.parquet")
)
@with_options
def simulate(
    options: Options,
    output: Annotated[list[Path] | None, typer.Option("--output", "-o", help="A .csv file or .parquet folder.")] = None,
    part: Annotated[str, typer.Option(help="One job's share of the replicates, as in 3/10.")] = "1/1",
) -> None:
    """Write the simulated values, one row for each observation of each replicate."""
    job, _, jobs = part.partition("/")
    if not (job.isdecimal() and jobs.isdecimal() and 1 <= int(job) <= int(jobs)):
        raise typer.BadParameter("Write the job's number, from 1, and the number of jobs: 3/10.", param_hint="--part")
    share = f"-{int(job)}-of-{int(jobs)}" * (int(jobs) > 1)
    paths = destinations(output, [f"{options.source.stem}-simulated{share}.csv"], [".csv", ".parquet"])
    with messages(options.source):
        inputs = _start(options, paths)
        if (count := inputs.replicates.count) < int(jobs):
            raise typer.BadParameter(f"{count:,} replicates are too few for {jobs} jobs.", param_hint="--part")
        replicates = inputs.replicates[count * (int(job) - 1) // int(jobs) : count * int(job) // int(jobs)]
        for path in paths:
            if path.suffix.lower() == ".parquet":
                replicates.to_parquet(path)
            else:
                write_text(simulated_csv(replicates, options.seed, inputs.label), path)
            typer.echo(f"Wrote {replicates} to {path}")


@app.command(epilog=_examples("demo", "demo -o phenobarbital.html"))
def demo(output: Page = None, count: Count = None, seed: Seed = 0, cache: Cache = True) -> None:
    """Write the report on phenobarbital in newborns (Grasela and Donn, 1985)."""
    paths = destinations(output, ["jaxvpc-demo.html"], [".html"])
    configure(cache=cache)
    with messages():
        model, study = jaxvpc.datasets.phenobarbital_model(), jaxvpc.datasets.phenobarbital()
        typer.echo(study)
        replicates = jaxvpc.Replicates(model, study, key=jax.random.key(seed), count=count or 1000)
        _report(replicates, paths, title="Phenobarbital in newborns", settings={"Seed": seed})
