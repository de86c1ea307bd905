"""How much rounding a printed number may hide."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

_MOST_DIGITS = 7
"""Numbers with more digits than this may have passed through float32."""


def half_unit(printed: ArrayLike, *like: ArrayLike) -> Float[np.ndarray, " record"]:
    """Half a unit in each value's last printed place, if ``like`` (by default, the values) shows the format.

    A format has fixed decimals or fixed significant digits, so the coarser of the two that fit is taken.
    """
    values = np.atleast_1d(np.asarray(printed, float))
    shown = np.abs(np.concatenate([np.atleast_1d(np.asarray(x, float)) for x in like or (values,)]))
    shown = shown[shown > 0]
    exponent = np.floor(np.log10(shown))
    # The fewest significant digits that spell each number exactly.
    digits = np.full(len(shown), _MOST_DIGITS)
    for count in range(_MOST_DIGITS - 1, 0, -1):
        scaled = shown * 10.0 ** (count - 1 - exponent)
        digits[np.abs(scaled - np.round(scaled)) <= 1e-12 * scaled] = count
    decimals = (digits - 1 - exponent).max(initial=0)
    by_digits = np.abs(values) * 0  # NaN stays NaN.
    nonzero = np.abs(values) > 0
    by_digits[nonzero] = 10.0 ** (np.floor(np.log10(np.abs(values[nonzero]))) + 1 - digits.max(initial=1))
    return np.maximum(10.0**-decimals, by_digits) * (0.5 + 1e-9)
