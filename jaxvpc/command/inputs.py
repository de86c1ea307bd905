"""From a command's arguments to replicates."""

import contextlib
import copy
import dataclasses
import re
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import typer
from jaxtyping import Array, PyTree

from jaxvpc.checks.individuals.estimates import estimate_effects
from jaxvpc.command import arguments
from jaxvpc.command.cache import use_cache
from jaxvpc.command.options import Options
from jaxvpc.errors import ModelError, StudyError
from jaxvpc.importers.nonmem.read import NonmemRun, read_nonmem
from jaxvpc.model.model import Covariates, Model
from jaxvpc.pk.ode import ODE
from jaxvpc.pk.solver import Solver
from jaxvpc.pk.structure import Structure
from jaxvpc.simulation.replicates import Replicates
from jaxvpc.simulation.targets import Conditional
from jaxvpc.study.reading.decoding import read_text
from jaxvpc.study.reading.read import read_study

_STREAMS = (".mod", ".ctl", ".con", ".nmctl")
_FOR_STREAMS = ("uncertainty", "results")
_FOR_SIMULATIONS = ("replicate", "simulated_column", "simulated_sheet")
_FOR_TABLES = (
    *("column", "observed_column", "uloq", "route", "ties", "repeated_ids"),
    *("dates", "decimal", "comments", "encoding", "sheet"),
)


class Inputs(NamedTuple):
    replicates: Replicates
    files: tuple[Path, ...]
    run: NonmemRun | None
    seed: int
    label: str | None = None
    """The model's, such as "initial values, not estimates"."""


def configure(*, cache: bool, float32: bool = False) -> None:
    jax.config.update("jax_enable_x64", not float32)
    if cache:
        use_cache()


def load(options: Options) -> Inputs:
    configure(cache=options.cache, float32=options.float32)
    source, second, run = options.source, options.second, None
    suffix = source.suffix.lower()
    if second is None and suffix not in _STREAMS and (suffix == ".py" or not _has_records(source)):
        raise typer.BadParameter(
            f"{source} needs a second file: {'its data' if suffix == '.py' else 'the simulations'}."
        )
    if second is None or suffix in _STREAMS:
        if second is not None and second.is_dir():
            raise typer.BadParameter("Simulations go with a table of observed data, and not with a control stream.")
        _refuse(options, (*_FOR_TABLES, *_FOR_SIMULATIONS), "a control stream, which says how to read its data")
        run = read_nonmem(
            source,
            data=second,
            results=options.results,
            verify=options.verify,
            lloq=arguments.limit(options, "lloq"),
            restore_blq=options.restore_blq,
            solver=Solver(**arguments.for_solver(options)),
        )
        model, study = run.model, run.study
    elif suffix == ".py":
        _refuse(options, (*_FOR_STREAMS, *_FOR_SIMULATIONS), "a Python file")
        model = _with_solver(_model_in(source), arguments.for_solver(options))
        study = read_study(second, **arguments.for_study(options))
    else:
        _refuse(options, (*_FOR_STREAMS, *arguments.SOLVER, "checkpoint"), "simulated tables")
        return Inputs(_from_tables(options, second), (source, second), None, options.seed)
    target = None
    if options.target == "conditional":
        target = Conditional(estimate_effects(model, study) if run is None or run.eta is None else run.eta)
    replicates = Replicates(
        model,
        study,
        key=jax.random.key(options.seed),
        count=options.count or 1000,
        target=target,
        uncertainty=run.uncertainty if run and options.uncertainty else None,
        checkpoint=options.checkpoint,
    )
    return Inputs(replicates, run.files if run else (source, Path(str(second))), run, options.seed, model.label)


def _from_tables(options: Options, simulated: Path) -> Replicates:
    if options.target != "population":
        raise typer.BadParameter("--target needs a model.")
    with _advising("columns=", "observed_columns="):
        study = read_study(options.source, **arguments.for_study(options))
    if simulated.is_dir():
        _refuse(options, _FOR_SIMULATIONS, "a Parquet folder")
        return Replicates.from_parquet(study, simulated, count=options.count)
    # Only in the observed data can a column's name have a meaning to decline.
    columns = {name: own for name, own in arguments.columns(options, "simulated_column").items() if own is not None}
    reading = arguments.given(options, "decimal", "comments", "encoding", "replicate")
    hint = " --column is for both files, and --observed-column for the observed data alone." if options.column else ""
    with _advising("columns=", "simulated_columns=", hint), _advising("sheet=", "simulated_sheet="):
        replicates = Replicates.from_table(study, simulated, columns=columns, sheet=options.simulated_sheet, **reading)
    if (options.count or 0) > replicates.count:
        raise typer.BadParameter(f"{simulated} has {replicates.count:,} replicates.", param_hint="--count")
    return replicates[: options.count]


@contextlib.contextmanager
def _advising(keyword: str, own: str, hint: str = "") -> Iterator[None]:
    """Where there are two files, a message names the option for the one at fault."""
    try:
        yield
    except StudyError as error:
        raise StudyError(str(error).replace(keyword, own) + (hint if "no column" in str(error) else "")) from error


def _has_records(path: Path) -> bool:
    """Whether a file of any name is a control stream."""
    return bool(re.search(r"^[ \t]*\$(PRO|INP)", read_text(path), re.IGNORECASE | re.MULTILINE))


def _refuse(options: Options, names: tuple[str, ...], what: str) -> None:
    for name in (name for name in names if getattr(options, name)):
        raise typer.BadParameter(f"{arguments.flag(name)} does not go with {what}.")


def _with_solver(model: Model, changes: dict[str, Any]) -> Model:
    """The model with these settings of its ODE's solver changed, and its others kept."""
    if not changes:
        return model

    def individual(theta: PyTree, eta: dict[str, Array], cov: Covariates) -> Structure:
        structure = model.individual(theta, eta, cov)
        if isinstance(structure, ODE):
            # The solver is a static field, which eqx.tree_at does not reach.
            structure = copy.copy(structure)
            object.__setattr__(structure, "solver", dataclasses.replace(structure.solver, **changes))
        return structure

    parts = {name: getattr(model, name) for name in ("theta", "effects", "error", "endpoint", "label")}
    return Model(individual, **parts)


def _model_in(path: Path) -> Model:
    sys.path.insert(0, str(path.resolve().parent))
    model = runpy.run_path(str(path)).get("model")
    if not isinstance(model, Model):
        raise ModelError(f"{path} must define model = jaxvpc.Model(...).")
    return model
