"""``write_report``."""

import base64
import importlib.metadata
import inspect
import io
import platform
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd

from jaxvpc._numerics.arrays import float_dtype
from jaxvpc.checks.base import Check
from jaxvpc.checks.drivers.evidence import CheckLike, as_check
from jaxvpc.checks.individuals.estimates import EffectEstimates
from jaxvpc.checks.result import Result, as_html, number
from jaxvpc.checks.vpc.options import Correction
from jaxvpc.files import FilePath, write_text
from jaxvpc.grouping.bin_rules import Bins
from jaxvpc.importers.nonmem.read import NonmemRun
from jaxvpc.model.parameters import parameters
from jaxvpc.report.sections import Request, Topic, run_checks
from jaxvpc.simulation.replicates import Replicates, run_of
from jaxvpc.simulation.sources import Simulated
from jaxvpc.study.table import STANDARD

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS = 500


@dataclass
class _Section:
    """What the template shows of one check."""

    name: str
    topic: Topic
    verdict: str = ""
    lines: Sequence[str] = ()
    table: str = ""
    images: list[str] = field(default_factory=list)
    problem: str = ""


def write_report(
    replicates: Replicates,
    path: FilePath,
    *,
    x: str = "TIME",
    bins: Bins = "auto",
    stratify: str | Sequence[str] | None = None,
    correction: Correction | None = None,
    statistic: CheckLike | None = None,
    checks: Sequence[CheckLike] | Mapping[str, CheckLike] = (),
    run: NonmemRun | None = None,
    title: str = "Predictive checks",
    settings: Mapping[str, object] | None = None,
) -> list[str]:
    """Write every check to one self-contained HTML file.

    A check that does not apply is left out, and the page says why.

    Args:
        replicates: With the observed data in their study.
        path: The file to write.
        x, bins, stratify: As for ``vpc``.
        correction: By default ``"prediction"``, or ``"log-prediction"`` where PRED is seen to be a logarithm.
        statistic: For the two targets. By default ``SD()``.
        checks: Further checks, each of which gets a section: a list, or a dict by title.
        run: The run that the model came from, for its notes and its list of free parameters.
        title: The page's heading.
        settings: Further lines for the table of settings.

    Returns:
        A line on each check.
    """
    import jinja2

    source, study = run_of(replicates).source, replicates.study
    study.require_observations()
    labels = [None] if source.endpoint is None else list(study.observations[source.endpoint].unique())
    results = run_checks(replicates, Request(x, bins, stratify, correction, statistic, _by_title(checks), run))
    model_label = source.model.label if isinstance(source, Simulated) else None
    sections = [_section(name, topic, result, labels, model_label) for name, topic, result in results]
    asked = {
        "x": x,
        "Bins": bins,
        "Strata": stratify or "none",
        "Replicates": f"{replicates.count:,}",
        "Target": source.label,
    }
    values = parameters(source.model) if isinstance(source, Simulated) else {}
    if isinstance(source, Simulated):
        asked["JAX key"] = np.asarray(jax.random.key_data(source.key)).tolist()
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = environment.get_template("page.html").render(
        title=title,
        model_label=model_label,
        study=repr(study).split("\n  "),
        notes=run.notes if run else (),
        columns=as_html(_columns(study.observations), _ROWS),
        censored=int(np.count_nonzero(study.censored)),
        sections=sections,
        parameters={name: f"{value:.6g}" for name, value in values.items()},
        settings={**(settings or {}), **asked, **_software()},
    )
    write_text([page], Path(path).expanduser())
    return [f"{one.topic.title}: {one.verdict}" for one in sections if one.verdict]


def _by_title(checks: Sequence[CheckLike] | Mapping[str, CheckLike]) -> dict[str, Check]:
    if isinstance(checks, Mapping):
        return {str(title): as_check(one) for title, one in checks.items()}
    listed = list(map(as_check, checks if isinstance(checks, Sequence) else [checks]))
    titles = {str(one): one for one in listed}
    if len(titles) < len(listed):
        raise ValueError("Two checks have one name. Pass a dict of them.")
    return titles


def _section(
    name: str, topic: Topic, future: Future[Result], endpoints: Sequence[Hashable], model_label: str | None
) -> _Section:
    section = _Section(name, topic)
    try:
        result = future.result()
        section.lines, table = result._summary()
        section.table, section.verdict = as_html(table, _ROWS), _verdict(result)
        plot: Callable[..., Figure] = result.plot  # type: ignore[attr-defined]
        # A check that cannot be drawn in one figure for all endpoints takes each in turn.
        by_endpoint = "endpoint" in inspect.signature(plot).parameters
        for options in [{"endpoint": label} for label in endpoints] if by_endpoint else [{}]:
            section.images.append(_image(plot(**options), model_label))
    except (ValueError, TypeError) as error:
        # The plain VPC always applies, so its failure is one of the data or the settings.
        if name == "vpc" and not section.table:
            raise
        section.problem, section.verdict = str(error), section.verdict or f"left out. {error}"
    return section


def _verdict(result: Result) -> str:
    """The few words beside a section's link, at the top of the page."""
    if isinstance(result, EffectEstimates):
        return str(result.shrinkage).removeprefix("Shrinkage: ")
    p_value = getattr(result, "p_value", None)
    return "" if p_value is None else f"p = {number(p_value)}"


def _image(figure: "Figure", model_label: str | None) -> str:
    """The figure as a PNG in base 64."""
    import matplotlib.pyplot as plt

    # A picture that is copied out of the page must still say what was checked.
    if model_label is not None and model_label not in figure.get_suptitle():
        figure.text(0.995, 0.003, model_label, ha="right", va="bottom", size="small", parse_math=False)
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=120)
    plt.close(figure)
    return base64.b64encode(data.getvalue()).decode()


def _columns(observations: pd.DataFrame) -> pd.DataFrame:
    """A row for TIME, DV and each covariate, so that a reader can see a wrong unit or a stray code."""
    shown = observations.drop(columns=[name for name in STANDARD if name not in ("TIME", "DV")], errors="ignore")
    spread = shown.select_dtypes("number").astype(float).quantile([0, 0.5, 1]).set_axis(["least", "median", "greatest"])
    return shown.nunique().to_frame("distinct values").join(spread.T).reset_index(names="column")


def _software() -> dict[str, str]:
    devices = jax.local_devices()
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jaxvpc", "jax", "jaxlib", "numpy", "pandas"))
    return {
        "Precision": float_dtype().name,
        "Device": f"{len(devices)} × {devices[0].device_kind} ({platform.machine()})",
        "Versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
    }
