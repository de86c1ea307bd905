"""The IGNORE and ACCEPT lists of $DATA."""

import operator
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxvpc.importers.nonmem.cells import DataCells, as_numbers, is_filter
from jaxvpc.importers.nonmem.stream import Option
from jaxvpc.importers.nonmem.syntax import RELATIONS

_CONDITION = re.compile(
    r"\s*([A-Za-z]\w*?)\s*(\.(?:EQ|NE|LT|LE|GT|GE)N?\.|==|/=|<=|>=|<|>|=|\s)\s*(\S+)\s*", re.IGNORECASE
)

RecordMask = Bool[np.ndarray, " record"]


class Filter(NamedTuple):
    """One reason to leave records out.

    Attributes:
        written: The condition, as the stream has it.
        drops: The records that it drops, among all of the file's, whether or not another filter drops them too.
        column: The column that it looks at, if that is only one.
        floor: The number below which it drops a record, if that is what it does.
    """

    written: str
    drops: RecordMask
    column: str | None = None
    floor: float | None = None


def read_filters(cells: DataCells, options: list[Option], synonyms: dict[str, str]) -> list[Filter]:
    """One filter for each condition of IGNORE, and one for all of ACCEPT, which keeps a record that meets any."""
    filters, accepting = list[Filter](), list[Filter]()
    left = np.ones(len(cells.text), bool)
    for option in filter(is_filter, options):
        for written in option.value[1:-1].split(","):
            if option.abbreviates("ACCEPT"):
                accepting.append(_read_condition(written.strip(), option, cells, synonyms, left))
            else:
                filters.append(_read_condition(written.strip(), option, cells, synonyms, left))
                left = left & ~filters[-1].drops
    if len(accepting) > 1:
        column = accepting[0].column if len({one.column for one in accepting}) == 1 else None
        accepting = [Filter("ACCEPT", np.all([one.drops for one in accepting], axis=0), column)]
    return filters + accepting


def _read_condition(
    written: str, option: Option, cells: DataCells, synonyms: dict[str, str], left: RecordMask
) -> Filter:
    """Apply one condition. As in NONMEM, .EQ. and .NE. compare text, and all other operators compare numbers.

    Only the cells of the records that are ``left`` by the earlier conditions must suit it.
    """
    match = _CONDITION.fullmatch(written)
    if match is None or match[1].upper() not in synonyms or re.search(r"\.(OR|AND)\.", match[3].upper()):
        option.line.refuse(f"the condition {written!r} is not one data item compared with one value.")
    name, relation, value = synonyms[match[1].upper()], match[2].upper().strip(), match[3].strip("'\"")
    column = cells.text[name]
    comparison = RELATIONS.get(relation) or relation[1:3].lower() or "eq"  # An = or a space stands for .EQ.
    accepts, floor = option.abbreviates("ACCEPT"), None
    if comparison in ("eq", "ne") and not relation.endswith("N."):
        if (left & cells.empty[name] & ((column == value) | (value == "."))).any():
            option.line.refuse(f"{written!r} compares text with an empty cell. Use .EQN. or .NEN.")
        met = getattr(operator, comparison)(column, value).to_numpy(bool)
    else:
        numbers, level = as_numbers(column), float(as_numbers(pd.Series([value]))[0])
        if np.isnan(level) or np.isnan(numbers[left]).any():
            option.line.refuse(f"{written!r} compares numbers, and its value or a cell of {cells.source} is text.")
        met = getattr(operator, comparison)(numbers, level)
        floor = level if comparison in (("gt", "ge") if accepts else ("lt", "le")) else None
    return Filter(f"{'ACCEPT' if accepts else 'IGNORE'}=({written})", met != accepts, name, floor)
