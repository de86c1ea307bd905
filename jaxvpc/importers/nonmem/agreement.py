"""Compare the imported model's predictions with the run's own tables."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxvpc.engine.prediction import predict
from jaxvpc.errors import ModelError, StudyError
from jaxvpc.importers.nonmem.outputs import read_nonmem_table
from jaxvpc.importers.nonmem.stream import Stream
from jaxvpc.importers.nonmem.translation import Translation

_TOLERANCE = 1e-3
"""The tables have five digits and the estimates six, whose rounding an exponential magnifies."""
_OWN = ("CIPREDI", "CIPRED")


def table_paths(stream: Stream, folders: list[Path]) -> list[Path]:
    """The files that should have every record, each from the first folder that has it."""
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
    """For PRED and IPRED, the largest difference relative to the value plus a twentieth of the mean size."""
    study, columns = translation.study, translation.rows.columns
    agreement, notes = dict[str, float](), []
    tolerance = max(_TOLERANCE, 0 if translation.parts is None else 10 * 10**-translation.parts.digits)
    usable = np.asarray(study.censored) == 0
    endpoint = study.observations[translation.endpoint] if translation.endpoint else np.zeros(len(usable))
    for path in paths:
        try:
            table = read_nonmem_table(path)
        except StudyError as error:
            notes.append(f"Not compared: {error}")
            continue
        individual = [name for name in (*_OWN, "IPRED", "IPRE") if name in table and eta is not None]
        models: dict[str, Any] = {name: translation.model() for name in ("PRED", *_OWN) if name in table}
        models |= {name: translation.predicting(name) for name in individual if name not in _OWN}
        for name in [name for name in ("PRED", *individual) if models.get(name) and name not in agreement]:
            size = len(columns["ID"])
            if len(table) % size or ("ID" in table and not np.allclose(table["ID"][:size], columns["ID"], rtol=5e-5)):
                raise _mismatch(
                    f"{path.name} has {len(table):,} rows and its IDs, which are not those of the {size:,} records"
                )
            theirs = table[name].to_numpy()[:size][translation.observed]
            ours = np.asarray(predict(models[name], study, None if name == "PRED" else eta), float)
            scale = (
                np.abs(theirs)
                + pd.Series(np.abs(theirs)).where(usable).groupby(endpoint).transform("mean").to_numpy() / 20
            )
            gaps = np.where(
                usable & (ours != theirs), np.nan_to_num(np.abs(ours - theirs), nan=np.inf) / np.fmax(scale, 1e-300), 0
            )
            worst = int(gaps.argmax())
            if gaps[worst] > tolerance:
                place = study.design.observations.place(worst)
                raise _mismatch(f"{name} is {theirs[worst]:.5g} in {path.name} and {ours[worst]:.5g} here, at {place}")
            agreement[name] = float(gaps[worst])
            notes.append(f"{name} agrees with {path.name} to {gaps[worst]:.0e} on {usable.sum():,} observations")
    return agreement, notes


def _mismatch(what: str) -> ModelError:
    return ModelError(
        f"The imported model does not reproduce the run: {what}. The files may be from different runs, or the "
        "translation may be wrong. To go on regardless, pass verify=False."
    )
