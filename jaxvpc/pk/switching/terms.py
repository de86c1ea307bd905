"""The intermediate values of a right-hand side, each with what is known of how it moves within an interval."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jaxtyping import Array


@dataclass(frozen=True, eq=False)
class Term:
    """A value that is linear in time is kept in parts, so that ``t - 168`` keeps its digits late in a study."""

    base: Array
    """The value at the start of the interval if there is a ``drift``, and otherwise all of it."""
    drift: tuple[Array, Array] | None = None
    """What time has added up to the start of the step, and since."""
    reads_time: bool = False
    reads_state: bool = False
    shifted: bool = False
    """It is linear in time, and has had something added, so that it passes through 0 at a time of its own."""
    scaled_state: bool = False
    """It is a state times a constant."""
    phases: tuple["Term", ...] = ()
    """Of the sines and cosines of time that it reads, each counted from a peak."""
    unheld: Array | None = None
    """For a truth value or an index that comes from a switch, what it would be if that were not held."""

    @property
    def array(self) -> Array:
        """The value itself."""
        return self.base if self.drift is None else (self.base + self.drift[0]) + self.drift[1]

    @property
    def moves(self) -> bool:
        """Whether it may change within an interval."""
        return self.reads_time or self.reads_state

    @property
    def linear(self) -> bool:
        """Whether it is linear in time, as a constant is."""
        return self.drift is not None or not self.moves

    def __add__(self, other: "Term") -> "Term":
        return _summed(operator.add, self, other)

    def __sub__(self, other: "Term") -> "Term":
        return _summed(operator.sub, self, other)

    def __neg__(self) -> "Term":
        return self.mapped(operator.neg)

    def __mul__(self, other: "Term") -> "Term":
        if self.moves and other.moves:
            return derived(self.array * other.array, [self, other])
        varying, factor = (other, self) if other.moves else (self, other)
        return varying.mapped(lambda x: x * factor.base)

    def __truediv__(self, other: "Term") -> "Term":
        if other.moves:
            return derived(self.array / other.array, [self, other])
        return self.mapped(lambda x: x / other.base)

    def mapped(self, function: Callable[[Array], Array]) -> "Term":
        """The result of a linear function, which can be applied to each part."""
        drift = None if self.drift is None else (function(self.drift[0]), function(self.drift[1]))
        return replace(self, base=function(self.base), drift=drift, unheld=None)


def constant(value: float | Array) -> Term:
    """A real number that stays as it is throughout the interval."""
    return Term(jnp.asarray(value, float))


def derived(array: Array, sources: Sequence[Term], unheld: Array | None = None) -> Term:
    """The result of any function of ``sources``. All that is known of it is what it reads."""
    reads_state = any(term.reads_state for term in sources)
    phases = tuple(dict.fromkeys(phase for term in sources for phase in term.phases))
    reads_time = any(term.reads_time for term in sources)
    return Term(array, reads_time=reads_time, reads_state=reads_state, phases=phases, unheld=unheld)


def jointly_mapped(function: Callable[..., Array], terms: Sequence[Term]) -> Term:
    """The result of a function that is linear in all these terms together, as a sum or a selection is."""
    if not all(term.linear for term in terms) or not any(term.moves for term in terms):
        return derived(function(*(term.array for term in terms)), terms)
    earlier, later = zip(*(term.drift or (jnp.zeros_like(term.base),) * 2 for term in terms), strict=True)
    base, shifted = function(*(term.base for term in terms)), any(term.shifted for term in terms)
    return Term(base, (function(*earlier), function(*later)), reads_time=True, shifted=shifted)


def _summed(function: Callable[[Array, Array], Array], first: Term, second: Term) -> Term:
    """A sum or a difference."""
    total = jointly_mapped(function, [first, second])
    return replace(total, shifted=total.drift is not None)
