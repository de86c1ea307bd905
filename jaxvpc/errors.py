"""The errors that name a user's mistake."""

from collections.abc import Iterable, Sequence
from numbers import Integral


class StudyError(ValueError):
    """The data cannot be read, or do not suit the model or the check."""


class ModelError(ValueError):
    """The model is not well defined."""


class SimulationError(RuntimeError):
    """The model gave no finite value for some subjects."""


def listing(items: Iterable[object], limit: int = 10) -> str:
    """Join the first few items for a message, and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest or "none"


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise a ``ValueError`` that lists the choices, unless the option ``name`` is one of them."""
    # The type is checked first, since an array cannot be compared with a choice.
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name}={value!r} is not one of {listing(map(repr, choices))}.")


def require_count(name: str, value: object, highest: int) -> int:
    """The option ``name`` as an int, or a ``ValueError`` unless it is a whole number from 1 to ``highest``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= highest:
        raise ValueError(f"{name}={value!r} is not a whole number from 1 to {highest:,}.")
    return int(value)
