"""Individual estimates against the distribution that the model assumes."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from jaxvpc.plots.style import BLUE, INK, GivenAxes, annotate, facets, plain


def plot_estimates(
    eta: Mapping[str, Float[np.ndarray, "..."]], sd: Mapping[str, float], title: Sequence[str], ax: GivenAxes
) -> Figure:
    """A histogram of each effect's estimates, under the normal density with the model's ``sd``."""
    figure, panels = facets(len(eta), ax, (3.0,), share=False)
    for axes, (name, values) in zip(panels[:, 0], eta.items(), strict=True):
        axes.hist(values[np.isfinite(values)], "sturges", density=True, color=BLUE, alpha=0.6, label="Estimates")
        if sd[name]:
            z = np.linspace(-3.5, 3.5, 200)
            axes.plot(z * sd[name], np.exp(-(z**2) / 2) / (sd[name] * (2 * np.pi) ** 0.5), color=INK, label="Model")
        axes.set(xlabel=f"η {plain(name)}", ylabel="Density")
    annotate(figure, panels[0, 0], title, panels[0, 0].get_legend_handles_labels()[0], own=ax is None)
    return figure
