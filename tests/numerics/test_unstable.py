"""Unstable interfaces are used in one file, and a JAX that lacks one gives the same results."""

import ast
import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvpc
from jaxvpc._numerics import unstable

from ..helpers import KEY, bolus_design, bolus_model, fixed, study_of

PACKAGE = Path(jaxvpc.__file__).parent
UNSTABLE = re.compile(
    r"""jax\.(_src|core|experimental|extend|interpreters|lib|stages)\b
    | jax\.config\.(?!update\b) | \bjaxlib\.(?!__version__)
    | \b(equinox|eqx)\.internal | \bjax\.__version | \bxla_ | ^compiler_options$ | ^weak_type$
    | \b(make_jaxpr|filter_make_jaxpr|make_user_context|optimization_barrier)\b
    | \.(_jit_info|as_text|aval|constvars|eqns|invars|jaxpr|outvars|primitive|source_info|weak_type)\b""",
    re.VERBOSE,
)


def unstable_uses(source):
    """The imports, attributes, keywords and strings that name an unstable interface. Prose may."""
    tree, names = ast.parse(source), []
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases):
                names += [f"{module}.{alias.name}" for alias in aliases]
            case ast.Attribute():
                names.append(ast.unparse(node))
            case ast.keyword(arg=str(name)):
                names.append(name)
            case ast.Constant(value=str(text)) if node not in prose:
                names.append(text)
    return {name for name in names if UNSTABLE.search(name)}


def test_no_other_file_uses_an_unstable_interface():
    uses = {
        path.relative_to(PACKAGE).as_posix(): unstable_uses(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")
    }
    assert len(uses.pop("_numerics/unstable.py")) > 20
    assert {path: names for path, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from jax import core",
        "import jax.extend.core",
        "jit(f, compiler_options={})",
        "getattr(x, 'weak_type')",
        "e.invars",
    ],
)
def test_such_a_use_would_be_seen(line):
    assert unstable_uses(line)


def test_a_jax_with_no_hints_settings_or_contexts_gives_the_same_values(tmp_path):
    script = Path(__file__).with_name("lesser_jax.py")
    subprocess.run([sys.executable, script, tmp_path / "values.npz"], check=True, timeout=600)
    expected = runpy.run_path(str(script))["results"]()
    with np.load(tmp_path / "values.npz") as found:
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-9, err_msg=name)


def test_an_option_that_xla_rejects_is_left_out_and_the_others_are_kept(monkeypatch):
    known = unstable._cpu_options()
    monkeypatch.setattr(unstable, "_cpu_options", lambda: {"xla_cpu_no_such_option": 1, **known})
    assert unstable.tuned_jit(jnp.multiply, static_argnums=(1,), for_cpu=True)(2.0, 3.0) == 6
    assert all(unstable._accepts(*option) for option in known.items())


def test_tracers_are_known_without_their_class(monkeypatch):
    expected = unstable.Tracer
    monkeypatch.delattr(jax.core, "Tracer")
    assert unstable._tracer_class() is expected


def test_work_stays_in_the_caller_s_thread_if_its_settings_cannot_be_read(monkeypatch):
    with unstable.thread_pool(2) as pool:
        assert pool.submit(threading.get_ident).result() != threading.get_ident()
    monkeypatch.setattr(jax, "config", object())
    with unstable.thread_pool(2) as pool:
        assert pool.submit(threading.get_ident).result() == threading.get_ident()
        assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)


def test_without_traced_programs_closed_forms_work_and_an_ode_is_refused(monkeypatch):
    def unreadable(*_):
        raise AttributeError("eqns")

    monkeypatch.setattr(unstable, "_read_program", unreadable)
    study = jaxvpc.read_study(bolus_design(3, times=(1, 5)))
    replicates = jaxvpc.Replicates(bolus_model(), study, key=KEY, count=4)
    np.testing.assert_allclose(replicates.pred, 100 / 30 * np.exp(-4 / 30 * np.array([1, 5] * 3)))
    assert np.isfinite(replicates.to_array()).all()
    no_doses = study_of("ID,TIME 1,0 1,5")
    np.testing.assert_allclose(jaxvpc.predict(fixed(lambda theta, cov: jaxvpc.Algebraic(2.0)), no_doses), 2)
    with pytest.raises(RuntimeError, match=r"cannot read the traced programs of JAX \d"):
        jaxvpc.predict(fixed(lambda theta, cov: jaxvpc.ODE(lambda t, a: (-a[0],), initial=(1,))), no_doses)
