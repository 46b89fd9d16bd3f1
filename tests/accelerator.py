"""Runs the tests on an accelerator, if `TEST_PLATFORM` names one, such as `cuda`."""

import os
import re

import jax
import pytest

PLATFORM = os.environ.get("TEST_PLATFORM") or "cpu"
# Ours, JAX's and NumPy's words for a mesh that is larger than the machine.
_TOO_FEW = r"needs \d+ devices but has|Number of devices \d+ must be|reshape array of size 1 into"


def only_on_cpu(reason):
    return pytest.mark.skipif(PLATFORM != "cpu", reason=reason)


def default_to_float32():
    """Has models compute as they do on a CPU, since the tests' tolerances are for float32."""
    from jaxrl4llm.models import spec

    spec.default_dtype = lambda device: "float32"


@pytest.fixture
def exact_products():
    """Keeps a GPU from rounding the float32 products of Optax, or of a user's module."""
    with jax.default_matmul_precision(None if PLATFORM == "cpu" else "highest"):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Skips a test whose mesh has more devices than the machine does."""
    report = yield
    lacking = call.excinfo and re.search(_TOO_FEW, str(call.excinfo.value))
    if PLATFORM != "cpu" and report.failed and lacking:
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "it needs more devices")
    return report
