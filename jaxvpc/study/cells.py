"""What a cell means: a number, a label, or nothing."""

from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

DecimalMark = Literal[".", ","]

_EMPTY = ["", "."]
# These mean "missing" among numbers only: among labels NA may be North America.
_MISSING_NUMBER = [*_EMPTY, "NA", "N/A", "#N/A", "NAN", "NULL"]
# Fortran drops the E from an exponent of three digits: 2.0000-100.
_FORTRAN_EXPONENT = r"^([+-]?\d?\.\d{2,})([+-][1-3]\d\d)$"


def _number_pattern(point: str, group: str) -> str:
    """The pattern of a number with this decimal mark and thousands separator."""
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}' \u00a0\u202f]\d{{3}})+|\d+)"
    return rf"(?:[<>]=?\s*)?[+-]?(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:[eEdD][+-]?\d+)?"


class ColumnTexts:
    """The distinct texts of one column, and how each can be read. Each is parsed once, however often it occurs.

    Attributes:
        codes: For each row, its text's position. All other attributes have one entry for each distinct text.
        text: The cell as it is written, without surrounding space.
        typed: The cell held a float, and not a number's text. It has no decimal mark, and proves none.
        fits_point: It is a number if the decimal mark is a point.
        fits_comma: It is a number if the decimal mark is a comma.
        bounded: It starts with < or >.
        missing: It is empty, or a word for a missing number.
    """

    def __init__(self, column: pd.Series) -> None:
        self.codes, distinct = pd.factorize(column, use_na_sentinel=False)
        self.text = pd.Series(np.asarray(distinct, object)).fillna("").astype(str).astype(object).str.strip()
        self._normalised = self.text.str.replace("\u2212", "-")
        self._normalised = self._normalised.str.replace(_FORTRAN_EXPONENT, r"\1E\2", regex=True)
        self.typed = np.array([isinstance(cell, float) for cell in np.asarray(distinct, object)], bool)
        self.fits_point = self._normalised.str.fullmatch(_number_pattern(".", ",")).to_numpy(bool)
        self.fits_comma = self._normalised.str.fullmatch(_number_pattern(",", ".")).to_numpy(bool) & ~self.typed
        self.bounded = self.text.str.startswith(("<", ">")).to_numpy(bool)
        self.missing = self.text.str.upper().isin(_MISSING_NUMBER).to_numpy()

    def marks(self) -> set[str]:
        """The decimal marks that this column proves: 1,5 does, and 1,500 does not."""
        proofs = {".": self.fits_point & ~self.fits_comma & ~self.typed, ",": self.fits_comma & ~self.fits_point}
        return {mark for mark, proof in proofs.items() if proof.any()}

    def numbers(self, marks: set[str]) -> Float[np.ndarray, " record"]:
        """Each row's number under these proven marks, that of ``<0.5`` too; NaN if it has none or is in doubt."""
        comma = self.fits_comma & (~self.fits_point | (marks == {","}))
        # With no mark proved, 1.500 is taken as it stands and 1,500 is in doubt. With both proved, so is 1.500.
        doubtful = np.zeros(len(self.text), bool)
        if len(marks) != 1:
            has_mark = self.text.str.contains("[.,]" if marks else ",").to_numpy(bool)
            doubtful = self.fits_point & self.fits_comma & has_mark
        plain = self._normalised.mask(comma, self._normalised[comma].str.replace(".", "").str.replace(",", "."))
        plain = plain.str.replace(r"[<>=,'\s]", "", regex=True).str.replace("[dD]", "e", regex=True)
        return plain.where((self.fits_point | self.fits_comma) & ~doubtful, "nan").to_numpy().astype(float)[self.codes]

    def labels(self) -> Shaped[np.ndarray, " record"]:
        """Each cell's text, or NaN where it is empty."""
        return self.text.mask(self.text.isin(_EMPTY)).to_numpy()[self.codes]

    def is_numeric(self) -> bool:
        """Whether every cell is missing or a plain number."""
        return bool((self.missing | ((self.fits_point | self.fits_comma) & ~self.bounded)).all())
