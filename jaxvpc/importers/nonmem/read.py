"""``read_nonmem``."""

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
from jaxvpc.importers.nonmem.outputs import Step, read_estimation
from jaxvpc.importers.nonmem.population import Population, read_population
from jaxvpc.importers.nonmem.results import Results, data_folders, find_results
from jaxvpc.importers.nonmem.scope import without_ignored
from jaxvpc.importers.nonmem.stream import read_stream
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
    model: Model
    study: Study
    eta: pd.DataFrame | None
    """From .phi: ID and each effect."""
    covariance: pd.DataFrame | None
    """From .cov, labelled as in ``parameters(model)``."""
    estimated: bool
    """False if there is no .ext, and the model has the initial values."""
    logarithmic: bool
    """Whether the code takes the prediction's logarithm, as for log-transformed data."""
    free: tuple[str, ...]
    """The parameters that are not FIX."""
    bounds: dict[str, tuple[float, float]]
    agreement: dict[str, float]
    """For each column that was compared with the run's tables, the largest relative difference."""
    notes: tuple[str, ...]
    files: tuple[Path, ...]
    """All that were read."""
    _population: Population

    @property
    def uncertainty(self) -> Covariance:
        """For ``Replicates``: draws from the covariance of the estimates, within the bounds of $THETA.

        What is FIX stays fixed.
        """
        if self.covariance is None:
            raise ModelError(
                f"{self.files[0].name} has no .cov file for its estimates, so its uncertainty is not known."
            )
        # A THETA without bounds is left to Covariance, which keeps it positive where the model needs that.
        bounds = {
            name: pair
            for name, pair in self._population.bounds.items()
            if name in self.covariance and any(map(math.isfinite, pair))
        }
        return Covariance(self.covariance, bounds=bounds, matrices=self._population.sigma_blocks)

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
        data: The data file, if it is not where $DATA says.
        results: The folder with those files, if it is not the stream's own, nor one of bbr's or PsN's.
        verify: Compare PRED and IPRED with the run's own tables, and raise if they differ.
        lloq: The lower limit of quantification on the scale of DV: a number, a data item, or numbers by endpoint.
        restore_blq: Put the samples that the run ignored for being below the limit back in, as censored ones,
            and censor those that it gave a stand-in value. Otherwise the study has the run's own observations,
            and so its likelihood.
        solver: For a model with differential equations. By default ``Solver()``, whatever TOL says.

    Raises:
        ModelError: For whatever is not supported, with its line.
    """
    given = Path(path).expanduser()
    stream = read_stream(given)
    named = given.with_suffix("") if given.suffix.lower() in _COMPRESSED else given
    found = Results(None, None, None, [named.parent, named.with_suffix("")])
    # The results of a run that simulates are those of its simulated data.
    if not stream.runs("SIMULATION"):
        found = find_results(named, stream, None if results is None else Path(results).expanduser())
    estimation = read_estimation(found.ext, found.phi, found.cov)
    ext = named.with_suffix(".ext") if found.ext is None else found.ext
    population = read_population(stream, None if estimation is None else estimation.final, ext.name)
    dataset = read_dataset(stream, data_folders(named), None if data is None else Path(data).expanduser())
    dataset = without_ignored(dataset, population)
    translation = Translation(dataset, population, solver, _INITIAL if estimation is None else None)
    schedule_for(translation.model(), translation.study)

    eta, modes, covariance = None, False, None
    if estimation is None:
        notes = ["INITIAL values: there are no final estimates in a .ext"]
    else:
        notes = [f"Final estimates from {ext.relative_to(named.parent) if ext.is_relative_to(named.parent) else ext}"]
        eta, modes = _effects(estimation.phi, translation)
        covariance = _covariance(estimation.cov, population)
    if stream.more_problems:
        notes.append("Only the first $PROBLEM was read")
    evaluates = any(x.abbreviates("MAXEVALS") and x.value == "0" for x in stream.options("ESTIMATION"))
    at_initial_values = not stream.runs("ESTIMATION") or (evaluates and len(stream.all("ESTIMATION")) == 1)
    tables = table_paths(stream, found.folders)
    comparable = verify and (estimation is not None or at_initial_values)
    agreement, compared = compare(translation, tables if comparable else [], eta if modes else None)
    notes += compared
    if not agreement:
        notes.append("NOT compared with a table of the run's own PRED or IPRED")

    limited = with_limit(dataset, translation, lloq, restore=restore_blq)
    if eta is not None and len(eta) != len(limited.study.subjects):
        # A subject whose every record was left out has told the run nothing about its effects.
        eta = eta.set_index("ID").reindex(limited.study.subjects, fill_value=0.0).reset_index()
    theta = population.theta
    return NonmemRun(
        model=limited.translation.model(),
        study=limited.study,
        eta=eta,
        covariance=covariance,
        estimated=estimation is not None,
        logarithmic=translation.logarithmic,
        free=tuple(population.renamed.values()),
        bounds={name: (low, high) for name, (low, high) in population.bounds.items() if low < theta[name] < high},
        agreement=agreement,
        notes=(*notes, *limited.notes, *limited.translation.notes),
        files=(given, dataset.path, *filter(None, (found.ext, found.phi, found.cov)), *tables),
        _population=population,
    )


def _covariance(cov: Step | None, population: Population) -> pd.DataFrame | None:
    if cov is None:
        return None
    table = cov.table
    names = [name for name in population.renamed if name in table]
    if "NAME" not in table or not set(names) <= set(table["NAME"]) or table["NAME"].duplicated().any():
        raise ModelError(f"{cov.source} is not a whole covariance matrix.")
    return table.set_index("NAME").loc[names, names].rename(index=population.renamed, columns=population.renamed)


def _effects(phi: Step | None, translation: Translation) -> tuple[pd.DataFrame | None, bool]:
    """Also whether they are the modes that the tables use. The sampling methods write means of MU + ETA."""
    names, ids = translation.population.etas, translation.rows.columns["ID"][translation.first]
    if phi is None or not names:
        return None, False
    table, source = phi.table, phi.source
    modes = "ETA(1)" in table
    columns = [f"{'ETA' if modes else 'PHI'}({i})" for i in range(1, len(names) + 1)]
    if not {"ID", *columns} <= set(table) or len(table) != len(ids) or not np.allclose(table["ID"], ids, rtol=1e-9):
        raise ModelError(
            f"{source} does not have this run's {len(names)} effects for its {len(ids):,} subjects, in order."
        )
    values = table[columns].to_numpy()
    if not modes:
        variables, zero = translation.program.variables, translation.graph.zero
        centres = translation.rows([variables.get(f"MU_{i}", zero) for i in range(1, len(names) + 1)])
        values = values - np.transpose(centres)[translation.first]
    return pd.DataFrame({"ID": translation.study.subjects, **dict(zip(names, values.T, strict=True))}), modes
