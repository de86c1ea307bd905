import os
from pathlib import Path

import hypothesis
import jax
import jaxtyping
import matplotlib
import pytest

from . import shapes

# Shape annotations are checked at run time here, and only here.
jaxtyping.jaxtyped = shapes.only_where_shaped(jaxtyping.jaxtyped)
with jaxtyping.install_import_hook("jaxvpc", f"{shapes.__name__}.check_shapes"):
    import jaxvpc  # noqa: F401

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
matplotlib.use("agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With the reference folder at hand, a test of it that skips would pass unnoticed, so it fails instead."""
    report = yield
    if report.skipped and "reference" in item.fixturenames and os.environ.get("JAXVPC_REFERENCE"):
        report.outcome, report.longrepr = "failed", f"JAXVPC_REFERENCE is set, and this test skipped: {report.longrepr}"
    return report


@pytest.fixture(params=["float64", "float32"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(scope="session")
def reference():
    folder = os.environ.get("JAXVPC_REFERENCE")
    if not folder:
        pytest.skip("JAXVPC_REFERENCE does not name a folder of answers from other software")
    return Path(folder)


@pytest.fixture(scope="session")
def checkout(pytestconfig):
    for root in (Path(__file__).parents[1], pytestconfig.rootpath):
        if (root / "jaxvpc" / "py.typed").exists() and (root / "docs").exists():
            return root
    return pytest.skip("the documents and examples are in the source tree only")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
