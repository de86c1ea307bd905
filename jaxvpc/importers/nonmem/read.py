"""``read_nonmem``, which takes a run through each step of the import."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from jaxvpc.engine.planning import schedule_for
from jaxvpc.errors import ModelError
from jaxvpc.files import FilePath
from jaxvpc.importers.nonmem.agreement import compare, table_paths
from jaxvpc.importers.nonmem.blq import with_limit
from jaxvpc.importers.nonmem.dataset import read_dataset
from jaxvpc.importers.nonmem.outputs import StepTable, read_estimation
from jaxvpc.importers.nonmem.parameters import RunParameters, read_parameters
from jaxvpc.importers.nonmem.results import data_folders, find_results, no_results
from jaxvpc.importers.nonmem.scope import without_ignored
from jaxvpc.importers.nonmem.stream import Stream, read_stream
from jaxvpc.importers.nonmem.translation import Translation
from jaxvpc.model.model import Model
from jaxvpc.pk.solver import Solver
from jaxvpc.simulation.uncertainty import Covariance
from jaxvpc.study.censoring import Limit
from jaxvpc.study.study import Study

_INITIAL = "initial values, not estimates"
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")


@dataclass(frozen=True, repr=False, eq=False)
class NonmemRun:
    """A NONMEM run as an ordinary model and study: the result of ``read_nonmem``. Print it for its notes.

    Attributes:
        model: The model, at the last estimation step's final values. Its theta also holds Σ, as SIGMA(1,1) and so on.
        study: The run's data, with any samples below the limit of quantification put back.
        eta: The effects from the .phi, with a column ID, for ``eta=`` and ``Conditional``. None without that file.
        covariance: The matrix from the .cov, labelled as in ``parameters(model)``. None without that file.
        estimated: False if the model has the initial values: there is no .ext, or the stream has $SIMULATION.
        logarithmic: Whether the code takes the prediction's logarithm, as for log-transformed data.
        free: The names of the parameters that are not FIX.
        bounds: (lower, upper) for each of those in theta that lies within its bounds, for ``ParameterMap``.
        agreement: For each column that was compared with the run's tables, the largest relative difference.
        notes: What was read, compared, censored and skipped.
        files: All the files that were read, the control stream first.
    """

    model: Model
    study: Study
    eta: pd.DataFrame | None
    covariance: pd.DataFrame | None
    estimated: bool
    logarithmic: bool
    free: tuple[str, ...]
    bounds: dict[str, tuple[float, float]]
    agreement: dict[str, float]
    notes: tuple[str, ...]
    files: tuple[Path, ...]
    _parameters: RunParameters

    @property
    def uncertainty(self) -> Covariance:
        """For ``Replicates(uncertainty=)``: draws from the covariance of the estimates ($COVARIANCE).

        They stay within the bounds of $THETA, and what is FIX stays fixed. Without a .cov this raises a ``ModelError``.
        """
        if self.covariance is None:
            raise ModelError(
                f"{self.files[0].name} has no .cov file for its estimates, so its uncertainty is not known."
            )
        # A THETA without bounds is left to Covariance, which keeps it positive where the model needs that.
        bounds = {
            name: pair
            for name, pair in self._parameters.bounds.items()
            if name in self.covariance and any(map(math.isfinite, pair))
        }
        return Covariance(self.covariance, bounds=bounds, matrices=self._parameters.sigma_blocks)

    def __repr__(self) -> str:
        return "\n  ".join([f"NONMEM run {self.files[0].name}", repr(self.study), *self.notes])


def read_nonmem(
    path: FilePath,
    *,
    data: FilePath | None = None,
    results: FilePath | None = None,
    verify: bool = True,
    lloq: Limit = None,
    restore_blq: bool = True,
    solver: Solver | None = None,
) -> NonmemRun:
    """Translate a control stream, with the .ext, .phi and .cov files of its run.

    Args:
        path: The control stream.
        data: The data file, if it is not where $DATA says.
        results: The folder with those files, if it is not the stream's own, nor one of bbr's or PsN's.
        verify: Compare PRED and IPRED with the run's own tables, and raise if they differ.
        lloq: The lower limit of quantification on the scale of DV: a number, a data item, or numbers by endpoint.
        restore_blq: Put the samples that the run ignored for being below the limit back in, as censored ones,
            and censor those that it gave a stand-in value. Otherwise the study has the run's own observations,
            and so its likelihood.
        solver: For a model with differential equations. By default ``Solver()``, whatever TOL says.

    Returns:
        The run, with its ``model`` and ``study``.

    Raises:
        ModelError: For whatever is not supported, with its line.
    """
    given = Path(path).expanduser()
    stream = read_stream(given)
    # The other files are named after the stream as NONMEM saw it, which is not compressed.
    named = given.with_suffix("") if given.suffix.lower() in _COMPRESSED else given
    if stream.runs("SIMULATION"):  # The results of a run that simulates are those of its simulated data.
        found = no_results(named)
    else:
        found = find_results(named, stream, None if results is None else Path(results).expanduser())
    estimation = read_estimation(found.ext, found.phi, found.cov)
    ext = named.with_suffix(".ext") if found.ext is None else found.ext
    parameters = read_parameters(stream, None if estimation is None else estimation.final, ext.name)
    dataset = read_dataset(stream, data_folders(named), None if data is None else Path(data).expanduser())
    dataset = without_ignored(dataset, parameters)
    translation = Translation(dataset, parameters, solver, _INITIAL if estimation is None else None)
    schedule_for(translation.model(), translation.study)  # Refuses records that the model cannot take.

    eta, are_modes, covariance = None, False, None
    if estimation is None:
        notes = ["INITIAL values: there are no final estimates in a .ext"]
    else:
        notes = [f"Final estimates from {ext.relative_to(named.parent) if ext.is_relative_to(named.parent) else ext}"]
        eta, are_modes = _effects(estimation.phi, translation)
        covariance = _covariance(estimation.cov, parameters)
    if stream.more_problems:
        notes.append("Only the first $PROBLEM was read")
    tables = table_paths(stream, found.folders)
    comparable = verify and (estimation is not None or _stays_at_initial_values(stream))
    agreement, compared = compare(translation, tables if comparable else [], eta if are_modes else None)
    notes += compared
    if not agreement:
        notes.append("NOT compared with a table of the run's own PRED or IPRED")

    limited = with_limit(dataset, translation, lloq, restore=restore_blq)
    if eta is not None and len(eta) != len(limited.study.subjects):
        # A subject whose every record was left out has told the run nothing about its effects.
        eta = eta.set_index("ID").reindex(limited.study.subjects, fill_value=0.0).reset_index()
    theta = parameters.theta
    return NonmemRun(
        model=limited.translation.model(),
        study=limited.study,
        eta=eta,
        covariance=covariance,
        estimated=estimation is not None,
        logarithmic=translation.logarithmic,
        free=tuple(parameters.estimated.values()),
        bounds={name: (low, high) for name, (low, high) in parameters.bounds.items() if low < theta[name] < high},
        agreement=agreement,
        notes=(*notes, *limited.notes, *limited.translation.notes),
        files=(given, dataset.path, *filter(None, (found.ext, found.phi, found.cov)), *tables),
        _parameters=parameters,
    )


def _stays_at_initial_values(stream: Stream) -> bool:
    """Whether the run estimates nothing, so that its tables are for the values that the stream has."""
    only_evaluates = any(x.abbreviates("MAXEVALS") and x.value == "0" for x in stream.options("ESTIMATION"))
    return not stream.runs("ESTIMATION") or (only_evaluates and len(stream.all("ESTIMATION")) == 1)


def _covariance(cov: StepTable | None, parameters: RunParameters) -> pd.DataFrame | None:
    """The covariance of the estimated parameters, under the model's names."""
    if cov is None:
        return None
    table = cov.table
    names = [name for name in parameters.estimated if name in table]
    if "NAME" not in table or not set(names) <= set(table["NAME"]) or table["NAME"].duplicated().any():
        raise ModelError(f"{cov.source} is not a whole covariance matrix.")
    return table.set_index("NAME").loc[names, names].rename(index=parameters.estimated, columns=parameters.estimated)


def _effects(phi: StepTable | None, translation: Translation) -> tuple[pd.DataFrame | None, bool]:
    """Each subject's effects, and whether they are the modes that the run's tables use.

    The sampling methods write no modes, but the means of PHI, which is MU + ETA.
    """
    names, ids = translation.parameters.etas, translation.rows.columns["ID"][translation.rows.first]
    if phi is None or not names:
        return None, False
    table, source = phi.table, phi.source
    are_modes = "ETA(1)" in table
    columns = [f"{'ETA' if are_modes else 'PHI'}({i})" for i in range(1, len(names) + 1)]
    if not {"ID", *columns} <= set(table) or len(table) != len(ids) or not np.allclose(table["ID"], ids, rtol=1e-9):
        raise ModelError(
            f"{source} does not have this run's {len(names)} effects for its {len(ids):,} subjects, in order."
        )
    values = table[columns].to_numpy()
    if not are_modes:
        variables, zero = translation.code.variables, translation.graph.zero
        centres = translation.rows.evaluate([variables.get(f"MU_{i}", zero) for i in range(1, len(names) + 1)])
        values = values - np.transpose(centres)[translation.rows.first]
    return pd.DataFrame({"ID": translation.study.subjects, **dict(zip(names, values.T, strict=True))}), are_modes
