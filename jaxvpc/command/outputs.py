"""A command's files and messages."""

import contextlib
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import typer

from jaxvpc.command.arguments import as_options
from jaxvpc.command.inputs import CommandInputs
from jaxvpc.errors import SimulationError
from jaxvpc.files import as_csv, replacing, write_text
from jaxvpc.simulation.replicates import Replicates, in_order, run_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTS = (".png", ".pdf", ".svg")
_BAD_INPUT = (ValueError, TypeError, LookupError, OSError, ImportError, MemoryError, SimulationError)
_ROW_END = "\r\n\ud800"
"""A cell may hold a line break, so rows are told apart by a lone surrogate, which no decoded text holds."""


def destinations(given: Sequence[Path] | None, defaults: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    """The files to write: those of --output, or else the defaults. They are checked before any work is done."""
    paths = list(given or map(Path, defaults))
    for path in paths:
        if path.suffix.lower() not in suffixes:
            raise typer.BadParameter(f"{path} must end in {' or '.join(suffixes)}.", param_hint="--output")
        if not path.parent.is_dir():
            raise typer.BadParameter(f"The folder {path.parent} does not exist.", param_hint="--output")
    return paths


def refuse_overwriting(inputs: CommandInputs, paths: Sequence[Path]) -> None:
    """Refuse to write over a file that was read."""
    for path in paths:
        if path.exists() and any(map(path.samefile, inputs.files)):
            raise typer.BadParameter(f"{path} is an input, and is not replaced. Choose another.", param_hint="--output")


def announce(inputs: CommandInputs) -> None:
    """Print what was read, and the seed."""
    typer.echo(f"{as_options(repr(inputs.run or inputs.replicates.study))}\nSeed {inputs.seed}")


def save(
    inputs: CommandInputs, paths: Sequence[Path], table: pd.DataFrame, figures: Callable[[], dict[str, "Figure"]]
) -> None:
    """Write the table to each .csv and the figures to each other path, all marked with the seed.

    ``figures`` is called only if a plot is wanted. Each figure's key is added to the file's name.
    """
    stamp = f"seed {inputs.seed}; {inputs.files[0].name}"
    table = table.assign(
        seed=inputs.seed, replicates=inputs.replicates.count, target=run_of(inputs.replicates).source.label
    )
    drawn = figures() if any(path.suffix.lower() in PLOTS for path in paths) else {}
    for figure in drawn.values():
        figure.text(0.995, 0.003, stamp, ha="right", va="bottom", size="xx-small", color="grey", parse_math=False)
    for path in paths:
        if path.suffix.lower() == ".csv":
            write_text([as_csv(table)], path)
            typer.echo(f"Wrote {path}")
            continue
        for label, figure in drawn.items():
            own = path.with_stem(path.stem + re.sub(r"[^\w-]", "_", label))
            refuse_overwriting(inputs, [own])
            with replacing(own) as draft:
                figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)
            typer.echo(f"Wrote {own}")


def simulated_csv(replicates: Replicates, seed: int, label: str | None) -> Iterator[str]:
    """The text of the simulations, one replicate at a time: the columns of ``to_frame``, PRED, SEED and MODEL_LABEL.

    The last is there only for a model with a label. What all replicates share is formatted once.
    """
    shared = replicates[:1].to_frame().drop(columns=["REPLICATE", "DV"]).assign(PRED=replicates.pred, SEED=seed)
    if label is not None:
        shared = shared.assign(MODEL_LABEL=label)
    header, *rows, _ = as_csv(shared, _ROW_END).split(_ROW_END)
    yield f"REPLICATE,DV,{header}\n"
    run = run_of(replicates)
    for number, y in enumerate(itertools.chain.from_iterable(in_order(run, 1)), run.source.first):
        yield "".join([f"{number},{value!r},{row}\n" for value, row in zip(y.tolist(), rows, strict=True)])


@contextlib.contextmanager
def errors_as_messages(source: Path | None = None) -> Iterator[None]:
    """Turn bad input, and mistakes in the user's own Python file, into a message and exit status 1."""
    try:
        yield
    except Exception as error:
        in_source = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source)]
        if in_source or isinstance(error, SyntaxError):
            line = in_source[-1].lineno if in_source else getattr(error, "lineno", "")
            text = f"{source}, line {line}: {type(error).__name__}: {error}"
        elif isinstance(error, _BAD_INPUT):
            text = as_options(str(error))
        else:
            raise
        typer.echo(f"Error: {text}", err=True)
        raise typer.Exit(1) from error
