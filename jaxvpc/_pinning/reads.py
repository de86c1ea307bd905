"""What a function reads from outside itself, as its bytecode shows."""

import dis
import functools
import itertools
import re
from types import CodeType
from typing import NamedTuple

_HIDDEN_READS = re.compile(
    r"open|load|loadtxt|genfromtxt|fromfile|read|read_\w+|getenv|environ|globals|eval|exec|query|modules|import_module"
)
"""Names through which code reaches files, the environment, or globals that its bytecode does not name."""


class Reads(NamedTuple):
    """What one piece of code takes from outside itself."""

    chains: tuple[tuple[str, ...], ...]
    """Each global, with the attributes that are taken from it at once: ``config.dose`` is ("config", "dose")."""
    imports: tuple[str, ...]
    """The top-level packages that it imports. A relative import is ""."""
    may_read_more: bool
    """It may read something that no snapshot holds."""
    names_class_in_super: bool
    """It calls ``super(Name, self)``."""


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    """What this code reads, with the functions, lambdas and classes that it defines."""
    steps = instructions_of(code)
    chains, imports, in_super = [], [], False
    for place, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            attributes = itertools.takewhile(is_attribute, itertools.islice(steps, place + 1, None))
            chains.append((step.argval, *(attribute.argval for attribute in attributes)))
            in_super |= step.argval == "super" and steps[place + 1].opname == "LOAD_GLOBAL"
        elif step.opname == "IMPORT_NAME":
            # An import is preceded by two constants: its level, and the names that it takes.
            leading_dots = steps[place - 2].argval
            imports.append("" if leading_dots else step.argval.partition(".")[0])
    inner = [reads_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return Reads(
        tuple(dict.fromkeys(itertools.chain(chains, *(reads.chains for reads in inner)))),
        tuple(dict.fromkeys(itertools.chain(imports, *(reads.imports for reads in inner)))),
        any(map(_HIDDEN_READS.fullmatch, code.co_names)) or any(reads.may_read_more for reads in inner),
        in_super or any(reads.names_class_in_super for reads in inner),
    )


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """The bytecode, without the prefixes that only widen the next instruction's argument."""
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")
