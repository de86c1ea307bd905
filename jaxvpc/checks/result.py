"""What the results of all checks have in common."""

import abc
import html

import pandas as pd

_ROWS = 60


class Result(abc.ABC):
    """Prints as a few lines and a short table; as HTML in a notebook."""

    @abc.abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The result as a tidy table."""

    @abc.abstractmethod
    def _summary(self) -> tuple[list[str], pd.DataFrame]:
        """The lines above the printed table, and that table."""

    def __repr__(self) -> str:
        lines, table = self._summary()
        return "\n".join([*lines, table.to_string(index=False, float_format=number, na_rep="-", max_rows=_ROWS)])

    def _repr_html_(self) -> str:
        lines, table = self._summary()
        return f"<p>{'<br>'.join(map(html.escape, lines))}</p>{as_html(table, _ROWS)}"


def as_html(table: pd.DataFrame, rows: int) -> str:
    """With its text escaped."""
    return table.to_html(index=False, float_format=number, na_rep="-", max_rows=rows)


def require_level(level: float) -> None:
    """Refuse a level that is given in per cent, or is otherwise no share."""
    if not 0 < level < 1:
        raise ValueError(f"level={level!r} must lie between 0 and 1, as in 0.95.")


def number(value: float) -> str:
    """For print: four significant digits, but large values in full rather than with an exponent."""
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
