"""A command's files and messages."""

import contextlib
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import typer

from jaxvpc.command.arguments import as_options
from jaxvpc.command.inputs import Inputs
from jaxvpc.errors import SimulationError
from jaxvpc.files import as_csv, replacing, write_text
from jaxvpc.simulation.replicates import Replicates, in_order, run_of

PLOTS = (".png", ".pdf", ".svg")
_ROW_END = "\r\n\ud800"


def destinations(given: Sequence[Path] | None, defaults: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    paths = list(given or map(Path, defaults))
    for path in paths:
        if path.suffix.lower() not in suffixes:
            raise typer.BadParameter(f"{path} must end in {' or '.join(suffixes)}.", param_hint="--output")
        if not path.parent.is_dir():
            raise typer.BadParameter(f"The folder {path.parent} does not exist.", param_hint="--output")
    return paths


def protect(inputs: Inputs, paths: Sequence[Path]) -> None:
    for path in paths:
        if path.exists() and any(map(path.samefile, inputs.files)):
            raise typer.BadParameter(f"{path} is an input, and is not replaced. Choose another.", param_hint="--output")


def announce(inputs: Inputs) -> None:
    typer.echo(f"{as_options(repr(inputs.run or inputs.replicates.study))}\nSeed {inputs.seed}")


def save(inputs: Inputs, paths: Sequence[Path], table: pd.DataFrame, figures: Callable[[], dict[str, Any]]) -> None:
    """Each figure's key is added to the file's name."""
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
            protect(inputs, [own])
            with replacing(own) as draft:
                figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)
            typer.echo(f"Wrote {own}")


def simulated_csv(replicates: Replicates, seed: int, label: str | None) -> Iterator[str]:
    """The columns of ``to_frame``, PRED, SEED and any MODEL_LABEL. What all replicates share is formatted once."""
    shared = replicates[:1].to_frame().drop(columns=["REPLICATE", "DV"]).assign(PRED=replicates.pred, SEED=seed)
    if label is not None:
        shared = shared.assign(MODEL_LABEL=label)
    # A cell may hold a line break, so rows are told apart by something that none holds.
    header, *rows, _ = as_csv(shared, _ROW_END).split(_ROW_END)
    yield f"REPLICATE,DV,{header}\n"
    run = run_of(replicates)
    for number, y in enumerate(itertools.chain.from_iterable(in_order(run, 1)), run.source.first):
        yield "".join([f"{number},{value!r},{row}\n" for value, row in zip(y.tolist(), rows, strict=True)])


@contextlib.contextmanager
def messages(source: Path | None = None) -> Iterator[None]:
    """Turn bad input, and mistakes in the user's own Python file, into a message and exit status 1."""
    try:
        yield
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source)]
        if own or isinstance(error, SyntaxError):
            line = own[-1].lineno if own else getattr(error, "lineno", "")
            text = f"{source}, line {line}: {type(error).__name__}: {error}"
        elif isinstance(
            error, ValueError | TypeError | LookupError | OSError | ImportError | MemoryError | SimulationError
        ):
            text = as_options(str(error))
        else:
            raise
        typer.echo(f"Error: {text}", err=True)
        raise typer.Exit(1) from error
