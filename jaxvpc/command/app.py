"""The commands. Their docstrings are their help."""

import gc
import importlib.metadata
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import jax
import pandas as pd
import typer

import jaxvpc
from jaxvpc.command.inputs import CommandInputs, configure, load
from jaxvpc.command.options import (
    DEFAULT_COUNT,
    BinsOption,
    CacheOption,
    CorrectionOption,
    CountOption,
    Options,
    SeedOption,
    StratifyOption,
    WhereOption,
    XOption,
    parse_bins,
    with_options,
)
from jaxvpc.command.outputs import (
    PLOTS,
    announce,
    destinations,
    errors_as_messages,
    refuse_overwriting,
    save,
    simulated_csv,
)
from jaxvpc.files import write_text
from jaxvpc.simulation.replicates import run_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FilesOption = Annotated[
    list[Path] | None, typer.Option("--output", "-o", help="A .csv, .png, .pdf or .svg file. Repeat it for several.")
]
PageOption = Annotated[list[Path] | None, typer.Option("--output", "-o", help="The .html file.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _examples(*lines: str) -> str:
    """The end of a command's help. The backspace keeps typer from filling the lines."""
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


def _start(options: Options, paths: list[Path]) -> CommandInputs:
    """Load the inputs, make sure that none of them is among the ``paths`` to write, and say what they are."""
    inputs = load(options)
    refuse_overwriting(inputs, paths)
    announce(inputs)
    return inputs


def _parse_part(text: str) -> tuple[int, int]:
    """The job's number and the number of jobs, from the text of --part."""
    job, _, jobs = text.partition("/")
    if not (job.isdecimal() and jobs.isdecimal() and 1 <= int(job) <= int(jobs)):
        raise typer.BadParameter("Write the job's number, from 1, and the number of jobs: 3/10.", param_hint="--part")
    return int(job), int(jobs)


def _announce_report(lines: list[str], path: Path) -> None:
    typer.echo("\n".join([*lines, f"Wrote {path}"]))


@app.command(epilog=_examples("report run1.mod", "report model.py data.csv -x TAD --stratify ARM -o checks.html"))
@with_options
def report(
    options: Options,
    output: PageOption = None,
    x: XOption = "TIME",
    bins: BinsOption = "auto",
    stratify: StratifyOption = None,
    correction: CorrectionOption = None,
) -> None:
    """Write every check to one HTML file."""
    paths, edges = destinations(output, [f"{options.source.stem}-report.html"], [".html"]), parse_bins(bins)
    with errors_as_messages(options.source):
        inputs = _start(options, paths)
        settings = {"Seed": options.seed, "Files": ", ".join(path.name for path in inputs.files)}
        for path in paths:
            lines = jaxvpc.write_report(
                inputs.replicates,
                path,
                x=x,
                bins=edges,
                stratify=stratify,
                correction=correction,
                run=inputs.run,
                title=options.source.name,
                settings=settings,
            )
            _announce_report(lines, path)


@app.command(
    epilog=_examples("vpc run1.mod --correction prediction -o vpc.pdf", "vpc observed.csv simulated.csv --lloq 0.5")
)
@with_options
def vpc(
    options: Options,
    output: FilesOption = None,
    x: XOption = "TIME",
    bins: BinsOption = "auto",
    stratify: StratifyOption = None,
    where: WhereOption = None,
    correction: CorrectionOption = None,
    percentile: Annotated[
        list[float] | None, typer.Option(help="Repeat it for several.", show_default="5, 50, 95")
    ] = None,
    level: Annotated[float, typer.Option(help="That of the bands.")] = 0.95,
    log_y: Annotated[bool, typer.Option("--log-y", help="Use a logarithmic y axis.")] = False,
) -> None:
    """Run a visual predictive check, and write its table and plot."""
    stem, edges = f"{options.source.stem}-vpc", parse_bins(bins)
    paths = destinations(output, [f"{stem}.csv", f"{stem}.png"], [".csv", *PLOTS])
    with errors_as_messages(options.source):
        inputs = _start(options, paths)
        result = jaxvpc.vpc(
            inputs.replicates,
            x=x,
            bins=edges,
            stratify=stratify,
            where=where,
            percentiles=percentile or (5, 50, 95),
            level=level,
            correction=correction,
        )
        typer.echo(result)
        save(inputs, paths, pd.concat([result.to_frame(), result.censored]), lambda: {"": result.plot(log_y=log_y)})


@app.command(
    epilog=_examples("npde run1.mod --covariate WT", "npde observed.xlsx simulated.csv --observed-column DV=conc")
)
@with_options
def npde(
    options: Options,
    output: FilesOption = None,
    x: XOption = "TIME",
    bins: BinsOption = "auto",
    where: WhereOption = None,
    covariate: Annotated[
        list[str] | None, typer.Option(help="A column to test against. Repeat it for several.")
    ] = None,
) -> None:
    """Compute npde with their calibrated tests, and write them and their plots."""
    stem, edges = f"{options.source.stem}-npde", parse_bins(bins)
    paths = destinations(output, [f"{stem}.csv", f"{stem}.png"], [".csv", *PLOTS])
    with errors_as_messages(options.source):
        inputs = _start(options, paths)
        key = jax.random.key(options.seed)
        result = jaxvpc.npde(inputs.replicates, x=x, bins=edges, where=where, covariates=covariate, key=key)
        typer.echo(result)

        def figures() -> dict[str, "Figure"]:
            column = run_of(inputs.replicates).source.endpoint
            if column is None:
                return {"": result.plot()}
            return {f"-{column}{label}": result.plot(endpoint=label) for label in result.records[column].unique()}

        save(inputs, paths, result.to_frame(), figures)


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
    job, jobs = _parse_part(part)
    share = f"-{job}-of-{jobs}" if jobs > 1 else ""
    paths = destinations(output, [f"{options.source.stem}-simulated{share}.csv"], [".csv", ".parquet"])
    with errors_as_messages(options.source):
        inputs = _start(options, paths)
        if (count := inputs.replicates.count) < jobs:
            raise typer.BadParameter(f"{count:,} replicates are too few for {jobs} jobs.", param_hint="--part")
        replicates = inputs.replicates[count * (job - 1) // jobs : count * job // jobs]
        for path in paths:
            if path.suffix.lower() == ".parquet":
                replicates.to_parquet(path)
            else:
                write_text(simulated_csv(replicates, options.seed, inputs.label), path)
            typer.echo(f"Wrote {replicates} to {path}")


@app.command(epilog=_examples("demo", "demo -o phenobarbital.html"))
def demo(output: PageOption = None, count: CountOption = None, seed: SeedOption = 0, cache: CacheOption = True) -> None:
    """Write the report on phenobarbital in newborns (Grasela and Donn, 1985)."""
    paths = destinations(output, ["jaxvpc-demo.html"], [".html"])
    configure(cache=cache)
    with errors_as_messages():
        model, study = jaxvpc.datasets.phenobarbital_model(), jaxvpc.datasets.phenobarbital()
        typer.echo(study)
        replicates = jaxvpc.Replicates(model, study, key=jax.random.key(seed), count=count or DEFAULT_COUNT)
        for path in paths:
            lines = jaxvpc.write_report(replicates, path, title="Phenobarbital in newborns", settings={"Seed": seed})
            _announce_report(lines, path)
