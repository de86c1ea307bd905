"""The arguments that the commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

from jaxvpc.checks.vpc.options import Correction
from jaxvpc.simulation.run import MAX_COUNT
from jaxvpc.study.cells import DecimalMark
from jaxvpc.study.reading.clock import DateOrder
from jaxvpc.study.records import RepeatedIds
from jaxvpc.study.row_order import Ties

DEFAULT_COUNT = 1000

SeedOption = Annotated[int, typer.Option(help="The seed of the random draws.", min=0, max=2**32 - 1)]
CountOption = Annotated[int | None, typer.Option(help="Replicates.", min=1, max=MAX_COUNT, show_default="1000, or all")]
CacheOption = Annotated[bool, typer.Option(help="Keep compiled code for the next run.", envvar="JAXVPC_CACHE")]
XOption = Annotated[str, typer.Option("--x", "-x", help="The column for the x axis, such as TAD.")]
BinsOption = Annotated[str, typer.Option(help="auto, a number of bins, or edges such as 0,2,8,24.")]
StratifyOption = Annotated[list[str] | None, typer.Option(help="A column to split by. Repeat it for several.")]
WhereOption = Annotated[str | None, typer.Option(help='The records to use, such as "TAD > 10".')]
CorrectionOption = Annotated[Correction | None, typer.Option(help="log-prediction is for data that are logarithms.")]


@dataclasses.dataclass(frozen=True)
class Options:
    """Where the model, the data and the replicates come from. typer makes an argument or option of each field."""

    source: Annotated[
        Path,
        typer.Argument(
            exists=True, dir_okay=False, help="A control stream, a Python file that defines model, or observed data."
        ),
    ]
    second: Annotated[
        Path | None,
        typer.Argument(exists=True, metavar="data", help="The model's data; or, after observed data, the simulated."),
    ] = None
    count: CountOption = None
    seed: SeedOption = 0
    target: Annotated[Literal["population", "conditional"], typer.Option(help="Redraw the effects, or hold them.")] = (
        "population"
    )
    uncertainty: Annotated[bool, typer.Option("--uncertainty", help="Draw the parameters from .cov.")] = False
    float32: Annotated[bool, typer.Option("--float32", help="Use single precision.")] = False
    checkpoint: Annotated[Path | None, typer.Option(help="A folder from which a long run resumes.")] = None
    cache: CacheOption = True
    verify: Annotated[bool, typer.Option(help="Stop unless the run's own PRED and IPRED are reproduced.")] = True
    results: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="The folder with the run's .ext, if it is not found."),
    ] = None
    restore_blq: Annotated[bool, typer.Option(help="Censor the BLQ samples that a run ignored or imputed.")] = True
    solver: Annotated[
        Literal["auto", "explicit", "stiff"] | None, typer.Option(help="The stepper for differential equations.")
    ] = None
    rtol: Annotated[float | None, typer.Option(help="Its relative tolerance.")] = None
    atol: Annotated[float | None, typer.Option(help="Its absolute tolerance.")] = None
    max_steps: Annotated[int | None, typer.Option(help="Its most steps between two events.")] = None
    max_step: Annotated[float | None, typer.Option(help="Its longest step.")] = None
    column: Annotated[
        list[str] | None, typer.Option(help="Another name for a column, as in DV=conc. DUR= makes DUR a covariate.")
    ] = None
    observed_column: Annotated[list[str] | None, typer.Option(help="The same, for the observed data alone.")] = None
    simulated_column: Annotated[list[str] | None, typer.Option(help="The same, for the simulations alone.")] = None
    lloq: Annotated[
        list[str] | None,
        typer.Option(help="The lower limit of quantification, its column, or an endpoint's as in 1=0.5."),
    ] = None
    uloq: Annotated[list[str] | None, typer.Option(help="The upper limit, likewise.")] = None
    route: Annotated[list[str] | None, typer.Option(help="The compartment of an ADM, as in 1=depot.")] = None
    ties: Annotated[Ties | None, typer.Option(help="For rows sorted by endpoint: the order at a dose's time.")] = None
    replicate: Annotated[str | None, typer.Option(help="The column that numbers simulated replicates.")] = None
    repeated_ids: Annotated[RepeatedIds | None, typer.Option(help="What an ID that returns means.")] = None
    dates: Annotated[DateOrder | None, typer.Option(help="The order of day, month and year.")] = None
    decimal: Annotated[DecimalMark | None, typer.Option(help="The decimal mark.")] = None
    comments: Annotated[str | None, typer.Option(help="The characters that comment out a line.")] = None
    encoding: Annotated[str | None, typer.Option(help="The files' encoding, if not Unicode or Western.")] = None
    sheet: Annotated[str | None, typer.Option(help="The sheet of a workbook that has the observed data.")] = None
    simulated_sheet: Annotated[str | None, typer.Option(help="The sheet that has the simulations.")] = None


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of ``Options`` in place of the command's first argument."""
    shared = inspect.signature(Options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def call(**given: object) -> None:
        fields = {name: given.pop(name) for name in shared}
        command(Options(**fields), **given)  # type: ignore[arg-type]  # typer has converted each to its field's type.

    parameters = [*shared.values(), *own]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def parse_bins(text: str) -> Literal["auto"] | int | list[float]:
    """The library's ``bins=`` for the text of --bins."""
    if text == "auto":
        return "auto"
    try:
        return int(text) if text.isdecimal() else [float(x) for x in text.split(",")]
    except ValueError:
        raise typer.BadParameter("Give auto, a number, or edges such as 0,2,8,24.", param_hint="--bins") from None
