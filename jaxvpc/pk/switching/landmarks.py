"""Places where nothing jumps, and the solver stops all the same: corners, and the middles of smooth pulses.

A step that sees nothing of a brief input has no error to show, so error control alone would pass over it.
"""

from collections.abc import Sequence

import numpy as np

from jaxvpc._numerics.arrays import is_concrete
from jaxvpc.pk.switching.holding import Holder
from jaxvpc.pk.switching.terms import Term, constant

CORNERS = ("abs", "max", "min", "relu", "softplus")
_POWERS = ("integer_pow", "pow", "square")
_STEEP = ("atan", "erf", "erfc", "exp", "logistic", "tanh")
_NEGLIGIBLE = 1e-6


def mark_landmarks(name: str, terms: Sequence[Term], holder: Holder) -> None:
    """Mark those of the operation, or of JAX's function, that has this name and these operands."""
    x = terms[0]
    if name in CORNERS:
        level = terms[1] if len(terms) > 1 else constant(0.0)
        if not _guards_against_negatives(x, terms[1:]) and not _guards_against_negatives(level, [x]):
            holder.mark_zero(x - level if len(terms) > 1 else x)
    elif name == "clamp":
        holder.mark_zero(terms[1] - terms[0])
        holder.mark_zero(terms[1] - terms[2])
    elif x.reads_time and not x.reads_state and name in (*_POWERS, *_STEEP):
        holder.mark_waves(x, stops=2)
        # exp(-k·t) and t² have their feature at 0, where a step starts anyway. exp(-((t - peak) / width)²) has not.
        if x.shifted or (name in _POWERS and not x.linear and not x.phases):
            holder.mark_zero(x)


def _guards_against_negatives(x: Term, levels: Sequence[Term]) -> bool:
    """As ``maximum(amount, 0)`` does. Nothing happens there that a step could miss."""
    return x.scaled_state and all(is_concrete(y.base) and np.all(np.abs(y.base) <= _NEGLIGIBLE) for y in levels)
