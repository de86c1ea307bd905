"""A run's parameters, from $THETA, $OMEGA and $SIGMA and from .ext, under the names that the model gives them."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd

from jaxvpc.errors import ModelError
from jaxvpc.importers.nonmem.initial import Block, Theta, names_for, read_blocks, read_thetas
from jaxvpc.importers.nonmem.stream import Stream
from jaxvpc.model.effects import Effects, Independent
from jaxvpc.model.normal import Normal

_PRINTED = 1e-3
"""The coarsest rounding that a FORMAT is likely to give the .ext."""


class Same(Independent):
    """Blocks of effects that share their parameters."""

    first: Effects
    others: tuple[tuple[str, ...], ...] = eqx.field(static=True)

    @property
    def parts(self) -> list[tuple[Effects, dict[str, str]]]:
        own = self.first.names
        return [(self.first, dict(zip(own, names, strict=True))) for names in (own, *self.others)]


@dataclass
class Population:
    theta: dict[str, float] = field(default_factory=dict)
    """With the entries of Σ, as SIGMA(i,j)."""
    effects: list[Effects] = field(default_factory=list)
    thetas: list[str] = field(default_factory=list)
    etas: list[str] = field(default_factory=list)
    sigma: dict[tuple[int, int], str] = field(default_factory=dict)
    """The name in ``theta`` of each entry of Σ's lower triangle that is not zero by design."""
    labels: dict[str, str] = field(default_factory=dict)
    """Such as THETA(CL) and MU_CL, each with its numbered form."""
    renamed: dict[str, str] = field(default_factory=dict)
    """From NONMEM's name for each parameter that was estimated to the model's."""
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Of the estimated parameters in ``theta``."""
    sigma_blocks: list[list[str]] = field(default_factory=list)
    """The lower triangle, row by row, of each block of Σ that has correlations."""
    eta_sd: dict[str, float] = field(default_factory=dict)

    @property
    def epsilons(self) -> int:
        return max((i for i, _ in self.sigma), default=0)


def read_population(stream: Stream, final: pd.Series | None, source: str) -> Population:
    thetas = read_thetas(stream.all("THETA"))
    omega, sigma = (read_blocks(stream.all(name)) for name in ("OMEGA", "SIGMA"))
    # In the older form of $PRIOR, the prior's own values follow the model's.
    own = {x.name.upper()[:4]: int(x.value) for x in stream.options("PRIOR") if re.fullmatch("[0-9]{1,4}", x.value)}
    thetas, omega, sigma = thetas[: own.get("NTHE")], _first(omega, own.get("NETA")), _first(sigma, own.get("NEPS"))
    if stream.all("MSFI"):
        if final is None:
            stream.all("MSFI")[0].lines[0].refuse(f"$MSFI holds the parameters, so {source} is needed.")
        thetas = [
            Theta("", "", math.nan, (-math.inf, math.inf), False) for name in final.index if name.startswith("THETA")
        ]
        omega, sigma = (_blocks_like(final, name) for name in ("OMEGA", "SIGMA"))

    if final is None:
        for record in stream.all("CHAIN")[:1]:
            record.lines[0].refuse(f"$CHAIN replaces the values that are written here, so {source} is needed.")
        for option in stream.options("SIMULATION"):
            if option.abbreviates("TRUE") and option.value.upper().startswith("PRI"):
                option.line.refuse("TRUE=PRIOR draws the parameters, which is not supported. Use uncertainty=.")

    def value(name: str, initial: float) -> float:
        if final is not None and name not in final:
            raise ModelError(f"{source} has no {name}, so it is not from this control stream.")
        found = initial if final is None else float(final[name])
        if not math.isfinite(found):
            stream.refuse(f"{name} has no finite value.")
        return found

    population = Population()
    population.thetas = names_for("THETA", [x.label for x in thetas], [x.comment for x in thetas])
    for number, (name, theta) in enumerate(zip(population.thetas, thetas, strict=True), 1):
        population.theta[name] = value(f"THETA{number}", theta.value)
        population.labels |= {f"THETA({theta.label})": f"THETA({number})"} if theta.label else {}
        if not theta.fixed:
            population.renamed[f"THETA{number}"] = name
            population.bounds[name] = theta.bounds
        elif not math.isclose(population.theta[name], theta.value, rel_tol=_PRINTED):
            raise ModelError(
                f"{source} has THETA{number} at {population.theta[name]:g}, and {stream.source} fixes it at "
                f"{theta.value:g}, so it is not from this control stream."
            )
    if final is not None and not stream.all("PRIOR"):
        count = sum(block.effects for block in omega)
        for extra in (f"THETA{len(thetas) + 1}", f"OMEGA({max(count, 1) + 1},1)"):
            if extra in final:
                raise ModelError(f"{source} has {extra}, so it is not from this control stream.")
    _add_effects(population, omega, value)
    _add_sigma(population, sigma, value)
    return population


def _first(blocks: list[Block], effects: int | None) -> list[Block]:
    return blocks if effects is None else blocks[: int((np.cumsum([x.effects for x in blocks]) <= effects).sum())]


def _blocks_like(final: pd.Series, kind: str) -> list[Block]:
    size = sum(bool(re.fullmatch(rf"{kind}\(\d+,1\)", name)) for name in final.index)
    return [Block(np.zeros((size, size)), [""] * size, [""] * size, False)] * bool(size)


def _lower(block: Block) -> list[tuple[int, int]]:
    return [(i, j) for i in range(len(block.matrix)) for j in range(i + 1)]


def _add_effects(population: Population, blocks: list[Block], value: Any) -> None:
    labels = [label for block in blocks for label in (*block.labels, *[""] * (len(block.matrix) * len(block.copies)))]
    comments = [comment for block in blocks for part in (block.comments, *block.copies) for comment in part]
    population.etas = names = names_for("ETA", labels, comments)
    for number, label in enumerate(labels, 1):
        if label:
            population.labels |= {f"ETA({label})": f"ETA({number})", f"MU_{label}": f"MU_{number}"}
    start = 0
    for block in blocks:
        size, matrix = len(block.matrix), block.matrix.copy()
        own, *others = (tuple(names[start + size * k :][:size]) for k in range(1 + len(block.copies)))
        for i, j in _lower(block):
            theirs = f"OMEGA({start + i + 1},{start + j + 1})"
            matrix[i, j] = matrix[j, i] = value(theirs, matrix[i, j])
            if not block.fixed:
                population.renamed[theirs] = f"variance[{own[i]}]" if i == j else f"covariance[{own[j]},{own[i]}]"
        normal = Normal(variance={own[0]: matrix.item()}) if size == 1 else Normal(names=own, covariance=matrix)
        for group in (own, *others):
            population.eta_sd |= dict(zip(group, np.sqrt(np.diag(matrix)).tolist(), strict=True))
        population.effects.append(Same(normal, tuple(others)) if others else normal)
        start += size * (1 + len(others))


def _add_sigma(population: Population, blocks: list[Block], value: Any) -> None:
    start = 1
    for block in blocks:
        size, matrix = len(block.matrix), block.matrix.copy()
        population.labels |= {f"EPS({label})": f"EPS({start + i})" for i, label in enumerate(block.labels) if label}
        for i, j in _lower(block):
            name = f"SIGMA({start + i},{start + j})"
            population.theta[name] = matrix[i, j] = matrix[j, i] = value(name, matrix[i, j])
            for offset in range(start, start + size * (1 + len(block.copies)), size):
                population.sigma[offset + i, offset + j] = name
            if not block.fixed:
                population.renamed[name] = name
                population.bounds |= {name: (0, math.inf)} if i == j and matrix[i, i] > 0 else {}
        if size > 1:
            population.sigma_blocks.append([population.sigma[start + i, start + j] for i, j in _lower(block)])
        Normal(names=[f"EPS({start + i})" for i in range(size)], covariance=matrix)  # Refuses an invalid Σ by name.
        start += size * (1 + len(block.copies))
