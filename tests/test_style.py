"""What a reader can rely on throughout the package."""

import ast
import functools
import inspect
from pathlib import Path

import jaxvpc

PACKAGE = Path(jaxvpc.__file__).parent

MAY_USE_ANY = (
    # JAX's internals have no public types, and each primitive has static arguments of its own.
    "_numerics/programs.py",
    "_numerics/unstable.py",
    # These copy whatever objects the user's code reaches.
    "_pinning/",
    # A Mapping's key type must match exactly, and users label strata, endpoints and compartments with text or numbers.
    "grouping/bin_rules.py",
    "pk/structure.py",
    "plots/vpc.py",
    # Keyword arguments for matplotlib.
    "plots/style.py",
)


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "jaxvpc"


def is_documented(thing):
    # A dataclass or a named tuple without a docstring is given its signature as one.
    text = (thing.__doc__ or "").strip()
    return bool(text) and not (inspect.isclass(thing) and text.startswith(f"{thing.__name__}("))


def undocumented_members(cls):
    """The public methods and properties that have a docstring neither here nor on what they override."""
    documented = {}
    for base in filter(is_ours, cls.__mro__):
        for name in vars(base):
            member = inspect.getattr_static(base, name)
            is_method = inspect.isroutine(member) or isinstance(member, property | functools.cached_property)
            if is_method and not name.startswith("_"):
                documented[name] = documented.get(name, False) or is_documented(member)
    return [name for name, found in documented.items() if not found]


def test_every_public_name_and_method_has_a_docstring():
    public = {name: getattr(jaxvpc, name) for name in jaxvpc.__all__}
    for name, function in inspect.getmembers(jaxvpc.datasets, inspect.isfunction):
        if function.__module__ == jaxvpc.datasets.__name__ and not name.startswith("_"):
            public[f"datasets.{name}"] = function
    missing = [name for name, thing in public.items() if not is_documented(thing)]
    for name, thing in public.items():
        if inspect.isclass(thing):
            missing += [f"{name}.{member}" for member in undocumented_members(thing)]
    assert missing == []


def is_any(node):
    return (isinstance(node, ast.Name) and node.id == "Any") or (isinstance(node, ast.Attribute) and node.attr == "Any")


def test_any_is_used_only_where_no_real_type_will_do():
    found = []
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith(MAY_USE_ANY):
            found += [f"{name}:{node.lineno}" for node in ast.walk(ast.parse(path.read_text("utf-8"))) if is_any(node)]
    assert found == []
