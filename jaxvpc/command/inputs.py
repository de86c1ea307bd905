"""From a command's arguments to replicates."""

import contextlib
import copy
import dataclasses
import re
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import typer
from jaxtyping import Array, PyTree

from jaxvpc.checks.individuals.estimates import estimate_effects
from jaxvpc.command import arguments
from jaxvpc.command.cache import use_cache
from jaxvpc.command.options import DEFAULT_COUNT, Options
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
from jaxvpc.study.study import Study

_STREAMS = (".mod", ".ctl", ".con", ".nmctl")
# The fields of ``Options`` that go with one kind of input only.
_FOR_ODES = ("solver", "rtol", "atol", "max_steps", "max_step")
_FOR_STREAMS = ("uncertainty", "results")
_FOR_SIMULATIONS = ("replicate", "simulated_column", "simulated_sheet")
_FOR_TABLES = (
    *("column", "observed_column", "uloq", "route", "ties", "repeated_ids"),
    *("dates", "decimal", "comments", "encoding", "sheet"),
)


class CommandInputs(NamedTuple):
    """What a command works on.

    Attributes:
        replicates: The replicates, with the study.
        files: All that were read, which no output may replace.
        run: The NONMEM run, if they are from one.
        seed: That of the random draws.
        label: The model's, such as "initial values, not estimates".
    """

    replicates: Replicates
    files: tuple[Path, ...]
    run: NonmemRun | None
    seed: int
    label: str | None = None


def configure(*, cache: bool, float32: bool = False) -> None:
    """Set JAX up for a command. The library itself never changes these settings."""
    jax.config.update("jax_enable_x64", not float32)
    if cache:
        use_cache()


def load(options: Options) -> CommandInputs:
    """Read a control stream, a Python file with its data, or observed data with their simulations."""
    configure(cache=options.cache, float32=options.float32)
    source, second = options.source, options.second
    suffix = source.suffix.lower()
    if suffix in _STREAMS or (second is None and suffix != ".py" and _has_records(source)):
        run = _read_run(options)
        replicates = _simulated(options, run.model, run.study, run)
        return CommandInputs(replicates, run.files, run, options.seed, run.model.label)
    if second is None:
        missing = "its data" if suffix == ".py" else "the simulations"
        raise typer.BadParameter(f"{source} needs a second file: {missing}.")
    if suffix == ".py":
        _refuse(options, (*_FOR_STREAMS, *_FOR_SIMULATIONS), "a Python file")
        model = _with_solver(_model_in(source), arguments.solver_changes(options))
        replicates = _simulated(options, model, _read_observed(options, second), None)
        return CommandInputs(replicates, (source, second), None, options.seed, model.label)
    _refuse(options, (*_FOR_STREAMS, *_FOR_ODES, "checkpoint"), "simulated tables")
    return CommandInputs(_from_tables(options, second), (source, second), None, options.seed)


def _read_run(options: Options) -> NonmemRun:
    if options.second is not None and options.second.is_dir():
        raise typer.BadParameter("Simulations go with a table of observed data, and not with a control stream.")
    _refuse(options, (*_FOR_TABLES, *_FOR_SIMULATIONS), "a control stream, which says how to read its data")
    return read_nonmem(
        options.source,
        data=options.second,
        results=options.results,
        verify=options.verify,
        lloq=arguments.limit(options.lloq, "lloq"),
        restore_blq=options.restore_blq,
        solver=Solver(**arguments.solver_changes(options)),
    )


def _read_observed(options: Options, path: Path) -> Study:
    return read_study(
        path,
        columns=arguments.columns(options, "observed"),
        lloq=arguments.limit(options.lloq, "lloq"),
        uloq=arguments.limit(options.uloq, "uloq"),
        routes=arguments.routes(options),
        repeated_ids=options.repeated_ids or "refuse",
        ties=options.ties,
        dates=options.dates,
        decimal=options.decimal,
        comments=options.comments,
        encoding=options.encoding,
        sheet=options.sheet,
    )


def _simulated(options: Options, model: Model, study: Study, run: NonmemRun | None) -> Replicates:
    """The model's replicates. A conditional target takes the run's own effects, where it has them."""
    target = None
    if options.target == "conditional":
        target = Conditional(estimate_effects(model, study) if run is None or run.eta is None else run.eta)
    return Replicates(
        model,
        study,
        key=jax.random.key(options.seed),
        count=options.count or DEFAULT_COUNT,
        target=target,
        uncertainty=run.uncertainty if run and options.uncertainty else None,
        checkpoint=options.checkpoint,
    )


def _from_tables(options: Options, simulated: Path) -> Replicates:
    """Replicates that were simulated before, in a table or a Parquet folder."""
    if options.target != "population":
        raise typer.BadParameter("--target needs a model.")
    with _advising("columns=", "observed_columns="):
        study = _read_observed(options, options.source)
    if simulated.is_dir():
        _refuse(options, _FOR_SIMULATIONS, "a Parquet folder")
        return Replicates.from_parquet(study, simulated, count=options.count)
    # Only in the observed data can a column's name have a meaning to decline.
    columns = {name: own for name, own in arguments.columns(options, "simulated").items() if own is not None}
    hint = " --column is for both files, and --observed-column for the observed data alone." if options.column else ""
    with _advising("columns=", "simulated_columns=", hint), _advising("sheet=", "simulated_sheet="):
        replicates = Replicates.from_table(
            study,
            simulated,
            columns=columns,
            replicate=options.replicate,
            decimal=options.decimal,
            comments=options.comments,
            encoding=options.encoding,
            sheet=options.simulated_sheet,
        )
    if (options.count or 0) > replicates.count:
        raise typer.BadParameter(f"{simulated} has {replicates.count:,} replicates.", param_hint="--count")
    return replicates[: options.count]


@contextlib.contextmanager
def _advising(keyword: str, own: str, hint: str = "") -> Iterator[None]:
    """Make a message advise ``own`` in place of ``keyword``, so that it names the option for the file at fault.

    ``hint`` is added to a message about a missing column.
    """
    try:
        yield
    except StudyError as error:
        raise StudyError(str(error).replace(keyword, own) + (hint if "no column" in str(error) else "")) from error


def _has_records(path: Path) -> bool:
    """Whether a file of any name is a control stream."""
    return bool(re.search(r"^[ \t]*\$(PRO|INP)", read_text(path), re.IGNORECASE | re.MULTILINE))


def _refuse(options: Options, names: tuple[str, ...], what: str) -> None:
    """Refuse any of these options that was given, as it would have no effect on ``what`` is being read."""
    for name in names:
        if getattr(options, name):
            raise typer.BadParameter(f"{arguments.flag(name)} does not go with {what}.")


def _with_solver(model: Model, changes: arguments.SolverChanges) -> Model:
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

    return Model(
        individual,
        theta=model.theta,
        effects=model.effects,
        error=model.error,
        endpoint=model.endpoint,
        label=model.label,
    )


def _model_in(path: Path) -> Model:
    """Run the user's file, which may import its neighbours, and take the model that it defines."""
    sys.path.insert(0, str(path.resolve().parent))
    model = runpy.run_path(str(path)).get("model")
    if not isinstance(model, Model):
        raise ModelError(f"{path} must define model = jaxvpc.Model(...).")
    return model
