"""An observed curve over its simulated bands."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jaxvpc.plots.style import BLUE, GREY, INK, VERMILION, Style

BAND = 0.22
"""A band's opacity."""
OUTSIDE: Style = {"ls": "", "marker": "o", "ms": 9, "mfc": "none", "mec": "#CC0066", "mew": 1.6}
"""The ring around an observed value that leaves the simultaneous band."""
MANY_POINTS = 2000
"""Beyond this, points are drawn small and faint, and as an image within a vector file."""


def percentile_colour(percentile: object) -> str:
    return VERMILION if percentile == 50 else BLUE


def band_patch(colour: str, label: str) -> Patch:
    """A band's entry in a legend."""
    return Patch(facecolor=(colour, BAND), edgecolor=colour, label=label)


def observed_style(solid: bool, ink: str = INK) -> Style:
    return {"color": ink, "linestyle": "-" if solid else "--", "linewidth": 1.4, "marker": "o", "markersize": 3}


def draw_points(axes: Axes, points: pd.DataFrame) -> None:
    """The observations, from the columns x, y and side. A censored one is a triangle that points past its limit."""
    many = len(points) > MANY_POINTS
    style: Style = {"ms": 1.8 if many else 3.2, "mew": 0, "alpha": 0.25 if many else 0.55, "rasterized": many}
    for side, marker in ((0, "o"), (-1, "v"), (1, "^")):
        chosen = points[points["side"] == side]
        axes.plot(chosen["x"], chosen["y"], marker, color=GREY, zorder=1, **style)


def draw_curve(
    axes: Axes, curve: pd.DataFrame, colour: str, *, solid: bool, floor: float | None = None, ink: str = INK
) -> None:
    """One observed curve and its bands, from a row for each bin. No band is drawn below ``floor``.

    Bands run through the bins' median x, and level out to the outer edges.
    """
    left, right = curve["left"].iloc[0], curve["right"].iloc[-1]
    if left == right:
        # A single bin at a single x still needs some width.
        left, right = left + np.array([-1, 1]) * (0.05 * abs(left) or 0.5)
    x = np.r_[left, curve["x"], right]

    def line(name: str) -> Float[np.ndarray, " vertex"]:
        values = np.pad(curve[name].to_numpy(float), 1, "edge")
        values = np.where(np.isinf(values), np.nan, values)
        return values if floor is None else np.maximum(values, floor)

    axes.fill_between(x, line("lower"), line("upper"), color=colour, alpha=BAND, linewidth=0, zorder=2)
    axes.plot(x, line("median"), color=colour, linewidth=1, zorder=3)
    if "outside" in curve:
        for name in ("simultaneous_lower", "simultaneous_upper"):
            axes.plot(x, line(name), color=colour, linestyle=":", linewidth=0.9, alpha=0.8, zorder=2)
        marked = curve[curve["outside"].to_numpy(bool)]
        # A percentile that is censored when the replicates' is not has no value, so its mark goes on the band.
        axes.plot(marked["x"], marked["observed"].fillna(marked["lower"]), zorder=5, **OUTSIDE)
    axes.plot(curve["x"], curve["observed"], **observed_style(solid, ink), zorder=4)
