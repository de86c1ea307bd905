"""Between the commands' options and the library's keyword arguments, in both directions."""

import re
from collections.abc import Sequence
from typing import Any

import typer

from jaxvpc.command.options import Options
from jaxvpc.study.censoring import Limit
from jaxvpc.study.table import canonical

SOLVER = ("solver", "rtol", "atol", "max_steps", "max_step")
_SAME_NAME = (
    "lloq|uloq|replicate|repeated_ids|ties|dates|decimal|comments|encoding|sheet|simulated_sheet|where|bins|results"
    "|rtol|atol|max_steps|max_step"
)
_KEYWORD = re.compile(rf'\b({_SAME_NAME})=("[^"]*")?')
_MAPPING = re.compile(r"\b(\w*column|route|lloq|uloq)s?=\{(.*?)\}")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given(options: Options, *names: str) -> dict[str, str]:
    return {name: str(getattr(options, name)) for name in names if getattr(options, name) is not None}


def _pairs(texts: Sequence[str] | None, name: str, example: str) -> dict[str, str]:
    if any("=" not in text for text in texts or ()):
        raise typer.BadParameter(f"Write {example}.", param_hint=flag(name))
    return dict(text.split("=", 1) for text in texts or ())


def columns(options: Options, own: str) -> dict[str, str | None]:
    """Those of --column and, above them, of the option for one file alone."""
    found: dict[str, str | None] = {}
    for name in ("column", own):
        pairs = _pairs(getattr(options, name), name, "the usual name and then yours, as in DV=conc")
        found |= {canonical(standard): theirs or None for standard, theirs in pairs.items()}
    return found


def limit(options: Options, name: str) -> Limit:
    """A number, a column, or a number for each endpoint."""
    texts = getattr(options, name)
    if not texts:
        return None
    example = "one limit, or one for each endpoint as in 1=0.5"
    try:
        if len(texts) == 1 and "=" not in texts[0]:
            return float(texts[0]) if texts[0][:1] in tuple("0123456789.-") else texts[0]
        return {endpoint: float(value) for endpoint, value in _pairs(texts, name, example).items()}
    except ValueError:
        raise typer.BadParameter(f"Write {example}, with a decimal point.", param_hint=flag(name)) from None


def for_study(options: Options) -> dict[str, Any]:
    """The arguments of ``read_study``."""
    return {
        **given(options, "decimal", "comments", "encoding", "sheet", "repeated_ids", "ties", "dates"),
        "columns": columns(options, "observed_column"),
        "lloq": limit(options, "lloq"),
        "uloq": limit(options, "uloq"),
        "routes": _pairs(options.route, "route", "ADM's value and then the compartment, as in 1=depot") or None,
    }


def for_solver(options: Options) -> dict[str, Any]:
    """The arguments of ``Solver`` that were given."""
    found = {name: getattr(options, name) for name in SOLVER[1:] if getattr(options, name) is not None}
    return found if options.solver is None else found | {"method": str(options.solver)}


def as_options(message: str) -> str:
    """A message of the library's, with its advice in terms of the command line."""

    def repeated(mapping: re.Match[str]) -> str:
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
