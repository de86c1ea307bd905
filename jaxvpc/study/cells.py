"""What a cell means: a number, a label, or nothing."""

from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float

DecimalMark = Literal[".", ","]

_EMPTY = ["", "."]
# These mean "missing" among numbers only: among labels NA may be North America.
_MISSING_NUMBER = [*_EMPTY, "NA", "N/A", "#N/A", "NAN", "NULL"]
# Fortran drops the E from an exponent of three digits: 2.0000-100.
_FORTRAN_EXPONENT = r"^([+-]?\d?\.\d{2,})([+-][1-3]\d\d)$"


def _spelling(point: str, group: str) -> str:
    """The pattern of a number with this decimal mark and thousands separator."""
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}' \u00a0\u202f]\d{{3}})+|\d+)"
    return rf"(?:[<>]=?\s*)?[+-]?(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:[eEdD][+-]?\d+)?"


class ColumnTexts:
    """The distinct texts of one column, and the decimal marks that each one allows."""

    def __init__(self, column: pd.Series) -> None:
        self.codes, distinct = pd.factorize(column, use_na_sentinel=False)
        self.text = pd.Series(np.asarray(distinct, object)).fillna("").astype(str).astype(object).str.strip()
        self.signed = self.text.str.replace("\u2212", "-")
        self.signed = self.signed.str.replace(_FORTRAN_EXPONENT, r"\1E\2", regex=True)
        # A cell that holds a number, and not a number's text, has no decimal mark and proves none.
        self.typed = np.array([isinstance(cell, float) for cell in np.asarray(distinct, object)], bool)
        self.point = self.signed.str.fullmatch(_spelling(".", ",")).to_numpy(bool)
        self.comma = self.signed.str.fullmatch(_spelling(",", ".")).to_numpy(bool) & ~self.typed
        self.bounded = self.text.str.startswith(("<", ">")).to_numpy(bool)
        self.missing = self.text.str.upper().isin(_MISSING_NUMBER).to_numpy()

    def marks(self) -> set[str]:
        """The decimal marks that this column proves: 1,5 does, and 1,500 does not."""
        proofs = {".": self.point & ~self.comma & ~self.typed, ",": self.comma & ~self.point}
        return {mark for mark, proof in proofs.items() if proof.any()}

    def numbers(self, marks: set[str]) -> Float[np.ndarray, " record"]:
        """Each cell's number, taking that of ``<0.5`` too; NaN where there is none or it is in doubt."""
        comma = self.comma & (~self.point | (marks == {","}))
        # With no mark proved, 1.500 is taken as it stands and 1,500 is in doubt. With both proved, so is 1.500.
        unsettled = {0: ",", 2: "[.,]"}.get(len(marks))
        doubtful = self.point & self.comma & (self.text.str.contains(unsettled).to_numpy(bool) if unsettled else False)
        plain = self.signed.mask(comma, self.signed[comma].str.replace(".", "").str.replace(",", "."))
        plain = plain.str.replace(r"[<>=,'\s]", "", regex=True).str.replace("[dD]", "e", regex=True)
        return plain.where((self.point | self.comma) & ~doubtful, "nan").to_numpy().astype(float)[self.codes]

    def labels(self) -> np.ndarray:
        """Each cell's text, or NaN where it is empty."""
        return self.text.mask(self.text.isin(_EMPTY)).to_numpy()[self.codes]

    def is_numeric(self) -> bool:
        return bool((self.missing | ((self.point | self.comma) & ~self.bounded)).all())
