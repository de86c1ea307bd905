"""The tables that NONMEM writes: .ext, .phi, .cov and those of $TABLE."""

import io
import re
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jaxvpc.errors import StudyError
from jaxvpc.files import FilePath
from jaxvpc.study.reading.decoding import read_text

_FINAL = -1_000_000_000
"""The ITERATION of the row of the .ext that has the final estimates."""


def _sections(path: Path) -> list[tuple[str, str]]:
    """Each TABLE NO. line, and the text under it."""
    first, *rest = re.split(r"^ *(TABLE NO\..*)\n", read_text(path), flags=re.MULTILINE)
    return [(title, body) for title, body in [("", first), *zip(rest[::2], rest[1::2], strict=True)] if body.strip()]


def _parse(text: str, source: str) -> pd.DataFrame:
    """Read a header and its rows. Repeats of the header, and of a column, are dropped."""
    header, _, body = text.strip().partition("\n")
    names = re.findall(r"[^\s,(]+(?:\([^)]*\))?", header)
    if not names or not names[0][0].isalpha():
        raise StudyError(f"{source} does not start with a header of names.")
    body = body.replace(header.strip(), "")
    # Fortran drops the E from an exponent of three digits.
    body = re.sub(r"(?<=\d)(?=[+-]\d{3}\b)", "E", body) if re.search(r"\d[+-]\d{3}\b", body) else body
    # A FORMAT may put commas between the cells. The comma in a name such as OMEGA(2,1) stays.
    body = re.sub(r",(?!\d+\))", " ", body) if "," in body else body
    try:
        table = pd.read_csv(io.StringIO(body), sep=r"\s+", header=None).set_axis(names, axis=1)
        if table.isna().iloc[:, -1].any() and "NAN" not in body.upper():
            raise ValueError("a row is cut short")
        table = table.loc[:, ~table.columns.duplicated()]
        return table.astype({name: float for name in table if name != "NAME"})
    except ValueError as error:
        raise StudyError(f"{source} is not a whole NONMEM table of numbers under its header ({error}).") from error


def read_nonmem_table(path: FilePath) -> pd.DataFrame:
    """Read the file of a $TABLE record.

    ``compare_predictions`` and ``Replicates.from_table`` take the result, or the path itself.

    Args:
        path: The file, which must have a header of names.

    Returns:
        Its columns as floats, with the rows of all its sub-problems one after another.

    Raises:
        StudyError: If it has no header, or is cut short.
    """
    path = Path(path).expanduser()
    return _parse("".join(body for _, body in _sections(path)), path.name)


class StepTable(NamedTuple):
    """One estimation step's table in a .ext, .phi or .cov file.

    Attributes:
        number: Its TABLE NO., or None where the file has no titles.
        resampled: Whether it is from the SIR of $COVARIANCE, which follows the last step and keeps its estimates.
        text: The header and the rows.
        source: The file's name.
    """

    number: int | None
    resampled: bool
    text: str
    source: str

    @property
    def table(self) -> pd.DataFrame:
        return _parse(self.text, self.source)

    @property
    def final(self) -> pd.Series | None:
        """The final estimates, in a table of the .ext."""
        table = self.table
        if "ITERATION" not in table or not (table["ITERATION"] == _FINAL).any():
            return None
        return table[table["ITERATION"] == _FINAL].iloc[-1]


def read_steps(path: Path | None) -> list[StepTable]:
    """The tables of the first problem in a .ext, .phi or .cov file; none if there is no file."""
    if path is None:
        return []
    if not (sections := _sections(path)):
        raise StudyError(f"{path.name} holds no table. Remove it, or finish the run.")
    steps = []
    for title, body in sections:
        if not re.search(r"\bProblem=(?!1\b)", title):
            number = re.match(r"TABLE NO\. *([0-9]{1,9})", title)
            steps.append(StepTable(int(number[1]) if number else None, "(SIR)" in title, body, path.name))
    return steps


class Estimation(NamedTuple):
    """What the last estimation step left: its ``final`` estimates, and its tables in the .phi and the .cov."""

    final: pd.Series
    phi: StepTable | None
    cov: StepTable | None


def read_estimation(ext: Path | None, phi: Path | None, cov: Path | None) -> Estimation | None:
    """Read what the last estimation step left. None if there is no .ext, or it has no such step."""
    steps = [step for step in read_steps(ext) if not step.resampled]
    if not steps:
        return None
    if (final := steps[-1].final) is None:
        raise StudyError(
            f"{steps[-1].source} has no final estimates, so the run did not finish. "
            "Remove it to use the initial values."
        )
    effects = next((step for step in reversed(read_steps(phi)) if not step.resampled), None)
    matrix = next(reversed(read_steps(cov)), None)
    # Where the last step's $COVARIANCE fails, the file ends with an earlier step's matrix, for other estimates.
    for step in steps[:-1]:
        if matrix is not None and not matrix.resampled and step.number == matrix.number != steps[-1].number:
            # The last entry is the objective, which a step that only evaluates gives anew.
            same = step.final is not None and step.final.iloc[:-1].equals(final.iloc[:-1])
            matrix = matrix if same else None
    return Estimation(final, effects, matrix)
