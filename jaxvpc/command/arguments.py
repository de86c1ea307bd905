"""Between the commands' options and the library's keyword arguments, in both directions."""

import re
from collections.abc import Sequence
from typing import Literal, TypedDict

import typer

from jaxvpc.command.options import Options
from jaxvpc.study.censoring import Limit
from jaxvpc.study.table import canonical

_SAME_NAME = (
    "lloq|uloq|replicate|repeated_ids|ties|dates|decimal|comments|encoding|sheet|simulated_sheet|where|bins|results"
    "|rtol|atol|max_steps|max_step"
)
"""The keyword arguments that have an option of the same name."""
_KEYWORD = re.compile(rf'\b({_SAME_NAME})=("[^"]*")?')
_MAPPING = re.compile(r"\b(\w*column|route|lloq|uloq)s?=\{(.*?)\}")


def flag(name: str) -> str:
    """The option for a field of ``Options``, or for a keyword argument."""
    return f"--{name.replace('_', '-')}"


def _pairs(texts: Sequence[str] | None, name: str, example: str) -> dict[str, str]:
    """Read a repeated option of the form KEY=VALUE. ``name`` and ``example`` are for the message if one is not."""
    if any("=" not in text for text in texts or ()):
        raise typer.BadParameter(f"Write {example}.", param_hint=flag(name))
    return dict(text.split("=", 1) for text in texts or ())


def columns(options: Options, file: Literal["observed", "simulated"]) -> dict[str, str | None]:
    """``columns=`` for one file: those of --column and, overriding them, of the option for that file alone."""
    own = options.observed_column if file == "observed" else options.simulated_column
    found: dict[str, str | None] = {}
    for name, texts in (("column", options.column), (f"{file}_column", own)):
        pairs = _pairs(texts, name, "the usual name and then yours, as in DV=conc")
        found |= {canonical(standard): theirs or None for standard, theirs in pairs.items()}
    return found


def limit(texts: Sequence[str] | None, name: Literal["lloq", "uloq"]) -> Limit:
    """Read --lloq or --uloq: a number, a column, or a number for each endpoint."""
    if not texts:
        return None
    example = "one limit, or one for each endpoint as in 1=0.5"
    try:
        if len(texts) == 1 and "=" not in texts[0]:
            # What starts like a number must be one, so that 0,5 is not taken for a column's name.
            return float(texts[0]) if texts[0].startswith(tuple("0123456789.-")) else texts[0]
        return {endpoint: float(value) for endpoint, value in _pairs(texts, name, example).items()}
    except ValueError:
        raise typer.BadParameter(f"Write {example}, with a decimal point.", param_hint=flag(name)) from None


def routes(options: Options) -> dict[str, str] | None:
    """``routes=``, from --route."""
    return _pairs(options.route, "route", "ADM's value and then the compartment, as in 1=depot") or None


class SolverChanges(TypedDict, total=False):
    """Arguments of ``Solver``."""

    method: str
    rtol: float
    atol: float
    max_steps: int
    max_step: float


def solver_changes(options: Options) -> SolverChanges:
    """The solver's settings that were given on the command line."""
    changes = SolverChanges()
    if options.solver is not None:
        changes["method"] = options.solver
    for name in ("rtol", "atol", "max_steps", "max_step"):
        if getattr(options, name) is not None:
            changes[name] = getattr(options, name)
    return changes


def as_options(message: str) -> str:
    """A message of the library's, with its advice in terms of the command line."""

    def repeated(mapping: re.Match[str]) -> str:
        """columns={"DV": "conc", "DUR": None} becomes --column DV="conc" --column DUR=."""
        pairs = re.findall(r"""["']?([^"':, ][^"':,]*)["']?: ("[^"]*"|[^,]+)""", mapping[2])
        return " ".join(f"{flag(mapping[1])} {key}={'' if value == 'None' else value}" for key, value in pairs)

    text = _MAPPING.sub(repeated, re.sub(r"Solver\((\w+=)\)", r"\1", message))
    text = _KEYWORD.sub(lambda match: f"{flag(match[1])} {match[2] or ''}".strip(), text)
    for keyword, option in (
        ("verify=False", "--no-verify"),
        ("routes=", "--route"),
        ("with data=", "after the control stream"),
    ):
        text = text.replace(keyword, option)
    return text
