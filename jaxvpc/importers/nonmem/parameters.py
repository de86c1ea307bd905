"""A run's parameters, from $THETA, $OMEGA and $SIGMA and from .ext, under the names that the model gives them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import equinox as eqx
import numpy as np
import pandas as pd

from jaxvpc.errors import ModelError
from jaxvpc.importers.nonmem.initial_values import MatrixBlock, Theta, names_for, read_blocks, read_thetas
from jaxvpc.importers.nonmem.stream import Stream
from jaxvpc.model.effects import Effects, Independent
from jaxvpc.model.normal import Normal

_PRINTED = 1e-3
"""The coarsest rounding that a FORMAT is likely to give the .ext."""

SigmaNames = dict[tuple[int, int], str]
"""For each (i, j) in Σ's lower triangle that is not zero by design, from 1, the name of that entry in theta."""
_ValueOf = Callable[[str, float], float]
"""Gives a parameter's final value, from NONMEM's name for it and its initial value."""


class SameBlocks(Independent):
    """$OMEGA BLOCK SAME: independent copies of the ``first`` block, under the ``others``' names, with its numbers."""

    first: Effects
    others: tuple[tuple[str, ...], ...] = eqx.field(static=True)

    @property
    def parts(self) -> list[tuple[Effects, dict[str, str]]]:
        own = self.first.names
        return [(self.first, dict(zip(own, names, strict=True))) for names in (own, *self.others)]


@dataclass
class RunParameters:
    """THETA, OMEGA and SIGMA, in the model's terms.

    Attributes:
        theta: The model's theta: each THETA by name, and the entries of Σ as SIGMA(i,j).
        effects: The model's effects, one distribution for each block of Ω.
        thetas: The name of THETA(1), THETA(2) and so on.
        etas: The name of ETA(1), ETA(2) and so on.
        sigma: The names of the entries of Σ.
        labels: What the code may write for a numbered form, as THETA(CL) for THETA(1), or MU_CL for MU_1.
        estimated: The parameters that are not FIX: from the name in the .ext to that in ``parameters(model)``.
        bounds: Those of the estimated parameters in ``theta``.
        sigma_blocks: The lower triangle, row by row, of each block of Σ that has correlations.
        eta_sd: The standard deviation of each effect.
    """

    theta: dict[str, float] = field(default_factory=dict)
    effects: list[Effects] = field(default_factory=list)
    thetas: list[str] = field(default_factory=list)
    etas: list[str] = field(default_factory=list)
    sigma: SigmaNames = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    estimated: dict[str, str] = field(default_factory=dict)
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    sigma_blocks: list[list[str]] = field(default_factory=list)
    eta_sd: dict[str, float] = field(default_factory=dict)

    @property
    def epsilons(self) -> int:
        """How many EPS there are."""
        return max((i for i, _ in self.sigma), default=0)


def read_parameters(stream: Stream, final: pd.Series | None, source: str) -> RunParameters:
    """The parameters at their ``final`` estimates, which are from the file ``source``; or else as they are written."""
    thetas, omega, sigma = _as_written(stream, final, source)
    if final is None:
        _require_written_values(stream, source)

    def value(name: str, initial: float) -> float:
        if final is not None and name not in final:
            raise ModelError(f"{source} has no {name}, so it is not from this control stream.")
        found = initial if final is None else float(final[name])
        if not math.isfinite(found):
            stream.refuse(f"{name} has no finite value.")
        return found

    parameters = RunParameters(thetas=names_for("THETA", [x.label for x in thetas], [x.comment for x in thetas]))
    for number, (name, theta) in enumerate(zip(parameters.thetas, thetas, strict=True), 1):
        parameters.theta[name] = value(f"THETA{number}", theta.value)
        if theta.label:
            parameters.labels[f"THETA({theta.label})"] = f"THETA({number})"
        if not theta.fixed:
            parameters.estimated[f"THETA{number}"] = name
            parameters.bounds[name] = theta.bounds
        elif not math.isclose(parameters.theta[name], theta.value, rel_tol=_PRINTED):
            raise ModelError(
                f"{source} has THETA{number} at {parameters.theta[name]:g}, and {stream.source} fixes it at "
                f"{theta.value:g}, so it is not from this control stream."
            )
    if final is not None and not stream.all("PRIOR"):
        # A .ext has an OMEGA(1,1) even where the model has no effects.
        count = max(sum(block.effects for block in omega), 1)
        for extra in (f"THETA{len(thetas) + 1}", f"OMEGA({count + 1},1)"):
            if extra in final:
                raise ModelError(f"{source} has {extra}, so it is not from this control stream.")
    _add_effects(parameters, omega, value)
    _add_sigma(parameters, sigma, value)
    return parameters


def _as_written(
    stream: Stream, final: pd.Series | None, source: str
) -> tuple[list[Theta], list[MatrixBlock], list[MatrixBlock]]:
    """The model's own THETA, OMEGA and SIGMA. With $MSFI the stream has none, and the .ext says what there is."""
    thetas = read_thetas(stream.all("THETA"))
    omega, sigma = (read_blocks(stream.all(name)) for name in ("OMEGA", "SIGMA"))
    if stream.all("MSFI"):
        if final is None:
            stream.all("MSFI")[0].lines[0].refuse(f"$MSFI holds the parameters, so {source} is needed.")
        unknown = Theta("", "", math.nan, (-math.inf, math.inf), fixed=False)
        thetas = [unknown for name in final.index if name.startswith("THETA")]
        return thetas, _blocks_like(final, "OMEGA"), _blocks_like(final, "SIGMA")
    # In the older form of $PRIOR, the prior's own values follow the model's.
    own = {x.name.upper()[:4]: int(x.value) for x in stream.options("PRIOR") if re.fullmatch("[0-9]{1,4}", x.value)}
    return thetas[: own.get("NTHE")], _first(omega, own.get("NETA")), _first(sigma, own.get("NEPS"))


def _require_written_values(stream: Stream, source: str) -> None:
    """Without a .ext, refuse a stream that NONMEM would not run at the values that it has."""
    if chains := stream.all("CHAIN"):
        chains[0].lines[0].refuse(f"$CHAIN replaces the values that are written here, so {source} is needed.")
    for option in stream.options("SIMULATION"):
        if option.abbreviates("TRUE") and option.value.upper().startswith("PRI"):
            option.line.refuse("TRUE=PRIOR draws the parameters, which is not supported. Use uncertainty=.")


def _first(blocks: list[MatrixBlock], effects: int | None) -> list[MatrixBlock]:
    """The blocks that hold the first so many effects; all of them for None."""
    return blocks if effects is None else blocks[: int((np.cumsum([x.effects for x in blocks]) <= effects).sum())]


def _blocks_like(final: pd.Series, kind: str) -> list[MatrixBlock]:
    """One full block, as large as the OMEGA or SIGMA of the .ext."""
    size = sum(bool(re.fullmatch(rf"{kind}\(\d+,1\)", name)) for name in final.index)
    return [MatrixBlock(np.zeros((size, size)), [""] * size, [""] * size, fixed=False)] if size else []


def _lower(block: MatrixBlock) -> list[tuple[int, int]]:
    """The indices of the lower triangle, row by row."""
    return [(i, j) for i in range(len(block.matrix)) for j in range(i + 1)]


def _add_effects(parameters: RunParameters, blocks: list[MatrixBlock], value: _ValueOf) -> None:
    """Name the effects, and make a distribution of each block of Ω."""
    labels: list[str] = []
    comments: list[str] = []
    for block in blocks:
        labels += block.labels
        comments += block.comments
        for copy in block.copies:
            labels += [""] * len(copy)
            comments += copy
    parameters.etas = names = names_for("ETA", labels, comments)
    for number, label in enumerate(labels, 1):
        if label:
            parameters.labels |= {f"ETA({label})": f"ETA({number})", f"MU_{label}": f"MU_{number}"}
    start = 0
    for block in blocks:
        size, matrix = len(block.matrix), block.matrix.copy()
        own, *others = (tuple(names[start + size * k :][:size]) for k in range(1 + len(block.copies)))
        for i, j in _lower(block):
            theirs = f"OMEGA({start + i + 1},{start + j + 1})"
            matrix[i, j] = matrix[j, i] = value(theirs, matrix[i, j])
            if not block.fixed:
                parameters.estimated[theirs] = f"variance[{own[i]}]" if i == j else f"covariance[{own[j]},{own[i]}]"
        normal = Normal(variance={own[0]: matrix.item()}) if size == 1 else Normal(names=own, covariance=matrix)
        for group in (own, *others):
            parameters.eta_sd |= dict(zip(group, np.sqrt(np.diag(matrix)).tolist(), strict=True))
        parameters.effects.append(SameBlocks(normal, tuple(others)) if others else normal)
        start += size * (1 + len(others))


def _add_sigma(parameters: RunParameters, blocks: list[MatrixBlock], value: _ValueOf) -> None:
    """Put the entries of Σ in theta, where the formula of the SD reads them. A SAME block reads the same ones."""
    start = 1
    for block in blocks:
        size, matrix = len(block.matrix), block.matrix.copy()
        parameters.labels |= {f"EPS({label})": f"EPS({start + i})" for i, label in enumerate(block.labels) if label}
        for i, j in _lower(block):
            name = f"SIGMA({start + i},{start + j})"
            parameters.theta[name] = matrix[i, j] = matrix[j, i] = value(name, matrix[i, j])
            for offset in range(start, start + size * (1 + len(block.copies)), size):
                parameters.sigma[offset + i, offset + j] = name
            if not block.fixed:
                parameters.estimated[name] = name
                if i == j and matrix[i, i] > 0:
                    parameters.bounds[name] = (0, math.inf)
        if size > 1:
            parameters.sigma_blocks.append([parameters.sigma[start + i, start + j] for i, j in _lower(block)])
        Normal(names=[f"EPS({start + i})" for i in range(size)], covariance=matrix)  # Refuses an invalid Σ by name.
        start += size * (1 + len(block.copies))
