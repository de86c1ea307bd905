"""Compare the imported model's predictions with the run's own tables."""

from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxvpc.engine.prediction import predict
from jaxvpc.errors import ModelError, StudyError
from jaxvpc.importers.nonmem.outputs import read_nonmem_table
from jaxvpc.importers.nonmem.stream import Stream
from jaxvpc.importers.nonmem.translation import Translation
from jaxvpc.model.model import Model

_TOLERANCE = 1e-3
"""The tables have five digits and the estimates six, whose rounding an exponential magnifies."""
_RESERVED_IPRED = ("CIPREDI", "CIPRED")
"""NONMEM's own individual predictions, which are those of Y."""
_USERS_IPRED = ("IPRED", "IPRE")
"""Variables of the code, which may be on another scale than Y."""


def table_paths(stream: Stream, folders: list[Path]) -> list[Path]:
    """The files of $TABLE that should have every record, each from the first folder that has it."""
    paths: list[Path] = []
    # $DESIGN writes its tables for the times that it has chosen.
    for record in [] if stream.all("DESIGN") else stream.all("TABLE"):
        options = {option.name.upper(): option for option in record.options}
        partial = any(name.startswith(("FIRST", "LASTO", "EXCLUDE_BY")) or name == "BY" for name in options)
        if not partial and "FILE" in options and (name := options["FILE"].path) is not None:
            paths += [folder / name for folder in folders if (folder / name).is_file()][:1]
    return paths


def compare(
    translation: Translation, paths: list[Path], eta: pd.DataFrame | None
) -> tuple[dict[str, float], list[str]]:
    """Compute each prediction that the tables have, and raise a ``ModelError`` if one differs.

    Args:
        translation: The run.
        paths: Its tables.
        eta: The subjects' modes. Without them, only PRED is compared.

    Returns:
        For each column that was compared, the largest of its ``_relative_gaps``; and notes that say so.
    """
    study, tolerance = translation.study, _TOLERANCE
    if translation.pk is not None:
        tolerance = max(tolerance, 10 * 10**-translation.pk.compartments.digits)
    quantified = int((np.asarray(study.censored) == 0).sum())
    agreement, notes = dict[str, float](), []
    for path in paths:
        try:
            table = read_nonmem_table(path)
        except StudyError as error:
            notes.append(f"Not compared: {error}")
            continue
        for name in ("PRED",) if eta is None else ("PRED", *_RESERVED_IPRED, *_USERS_IPRED):
            if name not in table or name in agreement or (model := _model_for(translation, name)) is None:
                continue
            theirs = _on_observations(translation, table, name, path)
            ours = np.asarray(predict(model, study, None if name == "PRED" else eta), float)
            gaps = _relative_gaps(translation, ours, theirs)
            worst = int(gaps.argmax())
            if gaps[worst] > tolerance:
                place = study.design.observations.place(worst)
                raise _mismatch(f"{name} is {theirs[worst]:.5g} in {path.name} and {ours[worst]:.5g} here, at {place}")
            agreement[name] = float(gaps[worst])
            notes.append(f"{name} agrees with {path.name} to {gaps[worst]:.0e} on {quantified:,} observations")
    return agreement, notes


def _model_for(translation: Translation, column: str) -> Model | None:
    return translation.predicting(column) if column in _USERS_IPRED else translation.model()


def _on_observations(
    translation: Translation, table: pd.DataFrame, column: str, path: Path
) -> Float[np.ndarray, " observation"]:
    """A column of the table's first sub-problem, on the records that are observations."""
    ids = translation.rows.columns["ID"]
    size = len(ids)
    # A table has five digits, also for ID.
    if len(table) % size or ("ID" in table and not np.allclose(table["ID"][:size], ids, rtol=5e-5)):
        raise _mismatch(f"{path.name} has {len(table):,} rows and its IDs, which are not those of the {size:,} records")
    return table[column].to_numpy()[:size][translation.rows.observed]


def _relative_gaps(
    translation: Translation, ours: Float[np.ndarray, " observation"], theirs: Float[np.ndarray, " observation"]
) -> Float[np.ndarray, " observation"]:
    """Each difference, relative to the value plus a twentieth of its endpoint's mean size. NaN counts as infinite.

    A censored record has 0, since the table holds a probability there.
    """
    study = translation.study
    quantified = np.asarray(study.censored) == 0
    endpoint = study.observations[translation.endpoint] if translation.endpoint else np.zeros(len(theirs))
    mean_size = pd.Series(np.abs(theirs)).where(quantified).groupby(endpoint).transform("mean").to_numpy()
    scale = np.fmax(np.abs(theirs) + mean_size / 20, 1e-300)
    return np.where(quantified & (ours != theirs), np.nan_to_num(np.abs(ours - theirs), nan=np.inf) / scale, 0.0)


def _mismatch(what: str) -> ModelError:
    return ModelError(
        f"The imported model does not reproduce the run: {what}. The files may be from different runs, or the "
        "translation may be wrong. To go on regardless, pass verify=False."
    )
