"""Imports run downward only."""

import ast
from pathlib import Path

import jaxvpc

PACKAGE = Path(jaxvpc.__file__).parent
LAYERS = """
    __main__ command __init__ report datasets importers checks summaries simulation inference engine model pk
    grouping study plots _pinning _numerics files errors
""".split()  # noqa: SIM905


def imported_layers(path):
    """Also those that are imported inside a function, or only for the type checker."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{name}" for name in names]
        for package, layer, *_ in (f"{name}.__init__".split(".") for name in names):
            if package == "jaxvpc":
                yield layer if layer in LAYERS else "__init__"


def test_no_module_imports_from_a_higher_layer():
    upward, seen = [], set()
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        seen.add(own)
        higher = LAYERS[: LAYERS.index(own)]
        upward += [f"{path.relative_to(PACKAGE)} imports {layer}" for layer in imported_layers(path) if layer in higher]
    assert seen == set(LAYERS)
    assert not upward
