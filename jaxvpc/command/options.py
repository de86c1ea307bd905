"""The arguments that the commands share."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from jaxvpc.simulation.run import MAX_COUNT
from jaxvpc.study.cells import DecimalMark
from jaxvpc.study.reading.clock import DateOrder
from jaxvpc.study.records import RepeatedIds
from jaxvpc.study.row_order import Ties


def choices(*names: str) -> Any:
    return enum.StrEnum("Choice", {name: name for name in names})  # type: ignore[misc]


Targets, Dates, Decimals = (
    choices("population", "conditional"),
    choices(*get_args(DateOrder)),
    choices(*get_args(DecimalMark)),
)
Repeats, Orders, Steppers = (
    choices(*get_args(RepeatedIds)),
    choices(*get_args(Ties)),
    choices("auto", "explicit", "stiff"),
)
Seed = Annotated[int, typer.Option(help="The seed of the random draws.", min=0, max=2**32 - 1)]
Count = Annotated[int | None, typer.Option(help="Replicates.", min=1, max=MAX_COUNT, show_default="1000, or all")]
Cache = Annotated[bool, typer.Option(help="Keep compiled code for the next run.", envvar="JAXVPC_CACHE")]
X = Annotated[str, typer.Option("--x", "-x", help="The column for the x axis, such as TAD.")]
Bins = Annotated[str, typer.Option(help="auto, a number of bins, or edges such as 0,2,8,24.")]
Stratify = Annotated[list[str] | None, typer.Option(help="A column to split by. Repeat it for several.")]
Where = Annotated[str | None, typer.Option(help='The records to use, such as "TAD > 10".')]


@dataclasses.dataclass(frozen=True)
class Options:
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
    count: Count = None
    seed: Seed = 0
    target: Annotated[Targets, typer.Option(help="Redraw the effects, or hold them.")] = Targets.population  # type: ignore[valid-type]
    uncertainty: Annotated[bool, typer.Option("--uncertainty", help="Draw the parameters from .cov.")] = False
    float32: Annotated[bool, typer.Option("--float32", help="Use single precision.")] = False
    checkpoint: Annotated[Path | None, typer.Option(help="A folder from which a long run resumes.")] = None
    cache: Cache = True
    verify: Annotated[bool, typer.Option(help="Stop unless the run's own PRED and IPRED are reproduced.")] = True
    results: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="The folder with the run's .ext, if it is not found."),
    ] = None
    restore_blq: Annotated[bool, typer.Option(help="Censor the BLQ samples that a run ignored or imputed.")] = True
    solver: Annotated[Steppers | None, typer.Option(help="The stepper for differential equations.")] = None  # type: ignore[valid-type]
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
    ties: Annotated[Orders | None, typer.Option(help="For rows sorted by endpoint: the order at a dose's time.")] = None  # type: ignore[valid-type]
    replicate: Annotated[str | None, typer.Option(help="The column that numbers simulated replicates.")] = None
    repeated_ids: Annotated[Repeats | None, typer.Option(help="What an ID that returns means.")] = None  # type: ignore[valid-type]
    dates: Annotated[Dates | None, typer.Option(help="The order of day, month and year.")] = None  # type: ignore[valid-type]
    decimal: Annotated[Decimals | None, typer.Option(help="The decimal mark.")] = None  # type: ignore[valid-type]
    comments: Annotated[str | None, typer.Option(help="The characters that comment out a line.")] = None
    encoding: Annotated[str | None, typer.Option(help="The files' encoding, if not Unicode or Western.")] = None
    sheet: Annotated[str | None, typer.Option(help="The sheet of a workbook that has the observed data.")] = None
    simulated_sheet: Annotated[str | None, typer.Option(help="The sheet that has the simulations.")] = None


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of ``Options`` in place of the command's first argument."""
    shared, own = inspect.signature(Options).parameters, list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def call(**given: Any) -> None:
        command(Options(**{name: given.pop(name) for name in shared}), **given)

    parameters = [*shared.values(), *own]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def parse_bins(text: str) -> Any:
    try:
        return text if text == "auto" else int(text) if text.isdecimal() else [float(x) for x in text.split(",")]
    except ValueError:
        raise typer.BadParameter("Give auto, a number, or edges such as 0,2,8,24.", param_hint="--bins") from None
