"""A model computes what its code meant when it was made, and equal code shares its kernels."""

import copy
import dataclasses
import pickle
import subprocess
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.numpy import exp

import jaxvpc
from jaxvpc._pinning.pinned import Pinned

from ..helpers import KEY, bolus_design, compilations

PRELUDE = """
import abc, collections, dataclasses, functools, threading, types, typing
import equinox as eqx, jax, jax.numpy as jnp, numpy as np, pandas as pd
import jaxvpc
K = 1.0
"""

# Code after which f(x) is x, and code after which it is 3x.
CHANGES = {
    "global": ("f = lambda x: K * x", "K = 3.0"),
    "global of an inner function": ("f = lambda x: sum([(lambda: K * x)() for _ in range(1)])", "K = 3.0"),
    "closure": (
        "def make():\n k = 1.0\n def put(v):\n  nonlocal k; k = v\n return lambda x: k * x, put\nf, put = make()",
        "put(3.0)",
    ),
    "default": ("def f(x, *, k=[1.0]): return k[0] * x", "f.__kwdefaults__['k'][0] = 3.0"),
    "function attribute": ("def f(x): return f.k * x\nf.k = 1.0", "f.k = 3.0"),
    "helper written again": ("g = lambda x: x\nf = lambda x: g(x)", "g = lambda x: 3 * x"),
    "recursive helper": ("g = lambda n: g(n - 1) if n else K\nf = lambda x: g(3) * x", "K = 3.0"),
    "helpers that share a global": ("def g():\n global T; T = K\nT = 0\ndef f(x): g(); return T * x", "K = 3.0"),
    "array": ("A = np.ones(5000)\nf = lambda x: jnp.asarray(A)[2500] * x", "A[2500] = 3"),
    "JAX array": ("A = jnp.ones(3)\nf = lambda x: A[1] * x", "A = A * 3"),
    "nested dictionary": ("D = {'a': [{'k': 1.0}]}\nf = lambda x: D['a'][0]['k'] * x", "D['a'][0]['k'] = 3.0"),
    "method of a dictionary": ("D = {'k': 1.0}\nget = D.get\nf = lambda x: get('k') * x", "D['k'] = 3.0"),
    "table": ("T = pd.DataFrame({'k': [1.0]})\nf = lambda x: T.k[0] * x", "T.loc[0, 'k'] = 3.0"),
    "namespace": ("S = types.SimpleNamespace(k=1.0)\nf = lambda x: S.k * x", "S.k = 3.0"),
    "dataclass": (
        "@dataclasses.dataclass(slots=True)\nclass C: k: float\nc = C(1.0)\nf = lambda x: c.k * x",
        "c.k = 3",
    ),
    "object with a lock": (
        "class C: pass\nc = C(); c.k, c.lock = 1.0, threading.Lock()\nf = lambda x: c.k * x",
        "c.k = 3",
    ),
    "object that forwards": (
        "class C:\n def __getattr__(self, name): return self.inner[name]\n"
        "c = C(); c.inner = {'k': 1.0}\nf = lambda x: c.k * x",
        "c.inner['k'] = 3.0",
    ),
    "class attribute": ("class C: k = 1.0\nf = lambda x: C.k * x", "C.k = 3.0"),
    "callable object": ("class C:\n def __call__(self, x): return K * x\nf = C()", "K = 3.0"),
    "property": ("class C:\n k = property(lambda self: K)\n def f(self, x): return self.k * x\nf = C().f", "K = 3.0"),
    "static method": ("class C:\n g = staticmethod(lambda: K)\nf = lambda x: C.g() * x", "K = 3.0"),
    "base class": (
        "class A(abc.ABC):\n def f(self, x): return K * x / 2\n"
        "class B(A):\n def f(self, x): return 2 * super().f(x)\nf = B().f",
        "K = 3.0",
    ),
    "helper that a method knows by identity": (
        "g = lambda: K\nclass C:\n def f(self, x): return self.g() * x * (self.g is g)\nc = C(); c.g = g; f = c.f",
        "K = 3.0",
    ),
    "library's object known by identity": (
        "import scipy.stats\nlaw = scipy.stats.norm\nf = lambda x: K * x * (law is scipy.stats.norm)",
        "K = 3.0",
    ),
    "named tuple": (
        "class C(typing.NamedTuple):\n a: float\n def f(self, x): return self.a * K * x\nf = lambda x: C(1.0).f(x)",
        "K = 3.0",
    ),
    "Equinox module": (
        "class C(eqx.Module):\n a: float\n def __call__(self, x): return self.a * K * x\nf = C(1.0)",
        "K = 3.0",
    ),
    "module": ("m = types.ModuleType('m'); m.k = 1.0\nf = lambda x: m.k * x", "m.k = 3.0"),
    "module passed on": ("m = types.ModuleType('m'); m.k = 1.0\nf = lambda x: getattr(m, 'k') * x", "m.k = 3.0"),
    "module's function": (
        "m = types.ModuleType('m'); exec('k = 1.0\\ng = lambda: k', vars(m))\nf = lambda x: m.g() * x",
        "m.k = 3.0",
    ),
    "installed module": (
        "m = types.ModuleType('m'); m.__file__, m.k = '/lib/site-packages/m.py', 1.0\nf = lambda x: m.k * x",
        "m.k = 3.0",
    ),
    "partial": ("A = np.ones(1)\nf = functools.partial(lambda a, x: a[0] * x, A)", "A[0] = 3"),
    "cache": ("g = functools.cache(lambda: K)\nf = lambda x: g() * x", "K = 3.0"),
    "jit": (
        "g = jax.jit(lambda x, n: K * x * len(n), static_argnums=1)\ng(2.0, 'a')\nf = lambda x: g(x, 'a')",
        "K = 3.",
    ),
    "filter_jit": ("f = eqx.filter_jit(lambda x: K * x)", "K = 3.0"),
    "grad and vmap": ("g = jax.vmap(jax.grad(lambda x: K * x**2 / 2))\nf = lambda x: g(jnp.array([x]))[0]", "K = 3.0"),
    "checkpoint": ("f = jax.checkpoint(lambda x: K * x)", "K = 3.0"),
    "vectorize": ("f = jnp.vectorize(lambda x: K * x)", "K = 3.0"),
    "branch of cond": ("g = lambda x: K * x\nf = lambda x: jax.lax.cond(x > 0, g, g, x)", "K = 3.0"),
    "custom_jvp": (
        "f = jax.custom_jvp(lambda x: jax.nn.relu(K * x))\nf.defjvp(lambda x, t: (f(*x), K * t[0]))",
        "K = 3.0",
    ),
}


def notebook(code):
    """Its globals."""
    scope = {}
    exec(PRELUDE + code, scope)
    return scope


@pytest.mark.parametrize("case", CHANGES)
def test_a_pinned_function_keeps_its_meaning_and_equals_only_those_that_share_it(case):
    before, change = CHANGES[case]
    scope = notebook(before)
    old = Pinned(scope["f"])
    assert old(2.0) == 2
    assert len({old, Pinned(scope["f"])}) == 1
    exec(change, scope)
    new = Pinned(scope["f"])
    assert (old(2.0), new(2.0)) == (2, 6)
    assert old != new


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, 0.0, -0.0, 1, 1.0, True, "1"])), max_size=8))
def test_after_any_changes_each_pin_gives_what_the_function_gave_then(changes):
    scope = notebook("D = {'k': 1}\nclass C: k = 1\nf = lambda: repr((K, D['k'], C.k))")
    pins = []
    for place, value in changes:
        exec(f"{['K', 'D[chr(107)]', 'C.k'][place]} = {value!r}", scope)
        pins.append((Pinned(scope["f"]), scope["f"]()))
    for pin, then in pins:
        assert pin() == then
        assert all((pin == other) == (then == its) for other, its in pins)


def test_what_a_function_does_not_read_or_itself_writes_changes_nothing():
    scope = notebook(
        "m = types.ModuleType('m'); m.k = m.other = k = x = 1.0\ncalls = []\ndef f(x): calls.append(x); return m.k * x"
    )
    old = Pinned(scope["f"])
    old(1.0)
    exec("m.other = k = x = K = 5.0", scope)
    assert Pinned(scope["f"]) == old


OBJECT = "class C:\n def f(self): return {}\n g = lambda self: self.k\n h = property(g)\n __call__ = f\nc = C()\n"


@pytest.mark.parametrize(
    ("code", "reads_other"),
    [
        ("c = {}\nf = lambda: c['k']", False),
        ("c = {}\nf = lambda: sum(c.values())", True),
        ("c = {}\nf = lambda: c['k'] + (lambda: c['other'])()", True),
        ("c = {}\nf = lambda name='other': c['k'] + c[name]", True),
        ("c = {}\nf = (lambda own: lambda: own['k'])(c)", False),
        ("c = types.SimpleNamespace()\nf = lambda: c.k", False),
        ("c = types.SimpleNamespace()\nf = lambda: sum(c.__dict__.values())", True),
        (OBJECT.format("self.k") + "f = c.f", False),
        (OBJECT.format("self.g() + self.h") + "f = c", False),
        (OBJECT.format("(lambda: self.k)()") + "f = lambda: c.f()", False),
        (OBJECT.format("self.k + (lambda: self.other)()") + "f = c.f", True),
        (OBJECT.format("self.k + getattr(self, 'other')") + "f = c", True),
        (OBJECT.format("(lambda a, b: a.k + b.other)(self, self)") + "f = c.f", True),
        (OBJECT.format("self.k + self.other") + "class D(C):\n f = lambda me: super().f()\nc = D()\nf = c.f", True),
    ],
)
def test_only_the_part_that_is_read_tells_two_pins_apart(code, reads_other):
    scope = notebook(code)
    values = scope["c"] if isinstance(scope["c"], dict) else vars(scope["c"])
    pins = []
    for k, other in [(1, 10), (1, 20), (2, 20)]:
        values.update(k=k, other=other)
        pins.append((Pinned(scope["f"]), scope["f"]()))
    assert all(pin() == then for pin, then in pins)
    assert (pins[0][0] != pins[1][0]) == reads_other
    assert pins[1][0] != pins[2][0]


def test_a_module_imported_inside_the_function_is_pinned(monkeypatch):
    settings = types.ModuleType("own_settings")
    settings.k = 1.0
    monkeypatch.setitem(sys.modules, "own_settings", settings)
    function = notebook("def f():\n import jax.numpy as jnp\n from own_settings import k\n return k")["f"]
    old = Pinned(function)
    assert old == Pinned(function)
    settings.k = 3.0
    assert (old(), Pinned(function)()) == (1, 3)


@pytest.mark.parametrize(
    "body", ["np.loadtxt('k.txt')", "np.query('k == @K')", "globals()['K']", "defined_later()", "next(G)"]
)
def test_code_that_may_read_more_than_was_recorded_shares_no_kernel(body):
    function = notebook(f"G = (x for x in range(9))\nf = lambda: {body}")["f"]
    assert Pinned(function) != Pinned(function)


def test_a_class_that_changed_and_cannot_be_copied_is_refused():
    scope = notebook("import enum\nclass Kind(enum.Enum):\n A = 1\n def k(self): return K\nf = lambda: Kind.A.k()")
    old = Pinned(scope["f"])
    assert old() == 1
    scope["K"] = 3.0
    with pytest.raises(jaxvpc.ModelError, match="The class Kind, or something that it reads, has changed"):
        old()


def test_an_object_that_cannot_be_read_back_serves_until_something_changes():
    scope = notebook("class C:\n def __reduce__(self): return int, ('no number',)\nc = C()\nf = lambda: c and K")
    old = Pinned(scope["f"])
    assert old() == 1
    scope["K"] = 3.0
    with pytest.raises(jaxvpc.ModelError, match="The function <lambda>, or something that it reads, has changed"):
        old()


def test_an_object_that_cleans_up_after_itself_is_not_copied():
    scope = notebook("class Holder:\n def __del__(self): pass\nheld = Holder()\nf = lambda: held")
    assert Pinned(scope["f"])() is scope["held"]


def test_an_object_that_pickle_cannot_walk_is_used_as_it_is():
    function = notebook("deep = []\nfor _ in range(50_000): deep = [deep]\nf = lambda: len(deep)")["f"]
    assert Pinned(function)() == 1
    assert Pinned(function) != Pinned(function)


def one_sample(subjects):
    return jaxvpc.read_study(bolus_design(subjects, (10,)))


ERROR = "jaxvpc.Additive(sd=0.0)"
DECAY = "lambda t, e, c: jaxvpc.OneCompartment(cl=3.0, v=30.0, {})"
# Each part of a model in which user's code runs, and a record's value at K.
PARTS = {
    "right-hand side": (
        "rates = lambda t, y: [-0.1 * K * y[0]]\n"
        f"make = lambda: jaxvpc.Model(lambda t, e, c: jaxvpc.ODE(rates, initial=[0.0]), error={ERROR})",
        lambda k: 100 * np.exp(-k),
    ),
    "dosing and output": (
        "output = lambda c: K * c\n"
        f"individual = {DECAY.format('output=output, dosing={1: jaxvpc.Dosing(bioavailability=K)}')}\n"
        f"make = lambda: jaxvpc.Model(individual, error={ERROR})",
        lambda k: k**2 * 100 / 30 * np.exp(-1),
    ),
    "function in theta, and a cached array": (
        "table = functools.cache(lambda: jnp.full(2, K))\ntheta = {'f': lambda: table()[0]}\n"
        f"make = lambda: jaxvpc.Model(lambda t, e, c: jaxvpc.Algebraic(t['f']()), theta=theta, error={ERROR})",
        lambda k: k,
    ),
    "error class and function": (
        "class Shift(jaxvpc.Error):\n sample = lambda self, key, f: f + K\n log_density = None\n"
        "make = lambda: jaxvpc.Model(lambda t, e, c: jaxvpc.Algebraic(0.0), error=lambda theta: Shift())",
        lambda k: k,
    ),
    "error and effects classes": (
        "class Shift(jaxvpc.Additive):\n def sample(self, key, f): return super().sample(key, f) + K\n"
        "class At(jaxvpc.Effects):\n names = ('a',)\n log_density = None\n"
        " def sample(self, key, n): return {'a': jnp.full(n, 10 * K)}\n"
        "individual, effects, error = lambda t, e, c: jaxvpc.Algebraic(e['a']), [At()], Shift(sd=0.0)\n"
        "make = lambda: jaxvpc.Model(individual, effects=effects, error=error)",
        lambda k: 11 * k,
    ),
}


@pytest.mark.parametrize("part", PARTS)
def test_each_model_keeps_its_own_meaning_whatever_was_compiled_before(part):
    code, value_at = PARTS[part]
    scope, study = notebook(code), one_sample(2)
    old = scope["make"]()
    scope["K"] = 3.0
    new = scope["make"]()
    scope["K"] = 7.0
    for model, k in [(old, 1), (new, 3)]:
        np.testing.assert_allclose(jaxvpc.simulate(model, study, key=KEY), value_at(k), rtol=1e-5)
    scope["K"] = 1.0
    with compilations() as names:
        np.testing.assert_allclose(jaxvpc.simulate(scope["make"](), study, key=KEY), value_at(1), rtol=1e-5)
    assert not names


FACTOR = 1.0


def scaled(theta, eta, cov):
    return jaxvpc.Algebraic(FACTOR * theta["level"])


class Shifted(jaxvpc.Additive):
    def sample(self, key, prediction):
        return prediction + 10 * FACTOR


def scaled_model(level=2.0, individual=scaled):
    return jaxvpc.Model(individual, theta={"level": level}, error=Shifted(sd=0.1))


def test_a_model_made_from_anothers_parts_is_made_anew_and_a_copy_is_not(monkeypatch):
    old, study = scaled_model(), one_sample(1)
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 3.0)
    for same in (copy.deepcopy(old), pickle.loads(pickle.dumps(old)), jax.tree.map(lambda x: x, old)):
        assert jaxvpc.simulate(same, study, key=KEY) == 12
    for new in (jaxvpc.Model(old.individual, theta=old.theta, error=old.error), dataclasses.replace(old)):
        assert jaxvpc.simulate(new, study, key=KEY) == 36
    assert isinstance(old.error, Shifted)


LOCK = threading.Lock()


def locked():
    with LOCK:
        return FACTOR


class Level:
    def at(self):
        return float(exp(0.0)) * FACTOR


@pytest.mark.parametrize("function", [locked, Level().at])
def test_what_pickle_takes_by_name_is_still_taken_when_pinned(function):
    assert pickle.loads(pickle.dumps(Pinned(function)))() == 1


def test_a_pickled_model_means_the_same_in_another_process(monkeypatch, checkout):
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 3.0)
    code = (
        "import pickle, sys, jax, jaxvpc; print(jaxvpc.simulate(*pickle.load(sys.stdin.buffer), key=jax.random.key(0)))"
    )
    data = pickle.dumps((scaled_model(individual=lambda *given: scaled(*given)), one_sample(1)))
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, check=True, cwd=checkout)
    assert done.stdout.split() == [b"[36.]"]


def test_a_model_made_under_a_transformation_may_close_over_its_tracers():
    study = one_sample(1)

    def level(x):
        return jaxvpc.predict(scaled_model(x, lambda theta, eta, cov: jaxvpc.Algebraic(x * theta["level"])), study)[0]

    assert jax.jit(jax.vmap(jax.grad(level)))(jnp.array([1.0, 4.0])).tolist() == [2, 8]
    assert [jax.grad(level)(x) for x in (2.0, 3.0)] == [4, 6]


def test_a_model_shares_no_array_with_its_caller():
    levels, sd = np.array([2.0]), np.array(0.0)
    model = jaxvpc.Model(lambda t, e, c: jaxvpc.Algebraic(t[0]), theta=levels, error=jaxvpc.Additive(sd=sd))
    levels[0] = sd[...] = 5
    assert jaxvpc.simulate(model, one_sample(1), key=KEY) == 2


def test_code_in_theta_reaches_a_new_model_and_is_refused_in_an_old_one():
    scope = notebook("class Theta(eqx.Module):\n a: float\n def level(self): return K * self.a")

    def make():
        return jaxvpc.Model(
            lambda theta, eta, cov: jaxvpc.Algebraic(theta.level()), theta=scope["Theta"](2.0), error=Shifted(sd=0.1)
        )

    old = make()
    assert jaxvpc.predict(old, one_sample(1)) == 2
    scope["K"] = 3.0
    assert jaxvpc.predict(make(), one_sample(1)) == 6
    with pytest.raises(jaxvpc.ModelError, match="in theta=, effects= or error=, or something that it reads, has"):
        jaxvpc.predict(old, one_sample(3))
