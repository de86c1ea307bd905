"""How the search for a subject's mode, or the chains for its draws, ended."""

import enum


class PosteriorStatus(enum.IntEnum):
    """The meaning of each subject's ``status`` in ``posterior_modes`` and ``posterior_draws``.

    Attributes:
        CONVERGED: The search reached a mode, or the chains mixed.
        NOT_CONVERGED: A mode is the best point that was found. Draws are NaN, since their chains did not mix.
        NO_FINITE_PREDICTION: A parameter is out of range or a solve failed, and the effects are NaN.
        IMPOSSIBLE_RECORDS_IGNORED: The error model gives some records no probability. The others are used.
        MISSING_OBSERVATION: A traced observation is NaN, and so are the effects.
    """

    CONVERGED = 0
    NOT_CONVERGED = 1
    NO_FINITE_PREDICTION = 2
    IMPOSSIBLE_RECORDS_IGNORED = 3
    MISSING_OBSERVATION = 4

    @property
    def text(self) -> str:
        """As the tables of ``estimate_effects`` print it, such as "not converged"."""
        return self.name.lower().replace("_", " ")
