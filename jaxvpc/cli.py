"""The ``jaxvpc`` command."""

from pathlib import Path
from typing import Annotated

import jax
import typer

from jaxvpc import Replicates, datasets, vpc
from jaxvpc.simulation.replicates import MAX_COUNT

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Predictive checks for population pharmacokinetic models."""
    jax.config.update("jax_enable_x64", True)


@app.command()
def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="The plot: a .png, .pdf or .svg file.")
    ] = Path("jaxvpc-demo.png"),
    count: Annotated[int, typer.Option(min=1, max=MAX_COUNT, help="The number of replicates.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of the random draws.")] = 0,
) -> None:
    """Run a prediction-corrected VPC of phenobarbital in newborns (Grasela and Donn, 1985)."""
    if output.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise typer.BadParameter(f"{output} must end in .png, .pdf or .svg.", param_hint="--output")
    if not output.parent.is_dir():
        raise typer.BadParameter(f"The folder {output.parent} does not exist.", param_hint="--output")
    study = datasets.phenobarbital()
    replicates = Replicates(datasets.phenobarbital_model(), study, key=jax.random.key(seed), count=count)
    result = vpc(replicates, correction="prediction")
    typer.echo(f"{study}\n{result}")

    import matplotlib

    matplotlib.use("agg")
    figure = result.plot(xlabel="Time (h)", ylabel="Prediction-corrected phenobarbital (mg/L)")
    try:
        figure.savefig(output, dpi=150)
    except OSError as error:
        typer.echo(f"Cannot write {output}: {error.strerror}.", err=True)
        raise typer.Exit(1) from error
    typer.echo(f"Saved the plot to {output}")
