"""What all tests share: the tiers, JAX's settings, a tiny model and one finished run."""

import gc
import os
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

import jaxrl4llm
from jaxrl4llm.cli.main import main
from tests.accelerator import (
    PLATFORM,
    default_to_float32,
    exact_products,  # noqa: F401
    pytest_runtest_makereport,  # noqa: F401
)
from tests.support import ONE_DEVICE, tiny
from tests.support.files import write_data
from tests.support.shared_programs import shared_programs  # noqa: F401

# Every test is in one tier, which has a marker and a target in the Makefile.
TIERS = {
    "quick": "any test without another tier's marker (`make test`)",
    "slow": "takes a second or more, as whole runs and meshes do (`make test-slow`)",
    "learning": "a run that must learn (`make test-learning`)",
    "integration": "any test in tests/integration/ (`make test-integration`)",
    "parity": "downloads a real model, so it runs only with `-m parity` (`make parity`)",
}
_TESTS = Path(__file__).parent
_CACHE = _TESTS.parent / ".pytest_cache" / "xla"
_PLATFORMS = "cpu" if PLATFORM == "cpu" else f"{PLATFORM},cpu"

# In the environment too, so that the processes which tests start share the compilations.
os.environ.update(JAX_PLATFORMS=_PLATFORMS, HF_HUB_DISABLE_TELEMETRY="1")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_CACHE)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Idle BLAS threads spin, and every core already has a worker.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Tiny programs take far longer to optimise than to run. `make parity` runs optimised ones.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer has.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    # Splitting a program among threads adds a fifth to the work of compiling it.
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
if PLATFORM != "cpu":  # The workers share one device.
    os.environ.update(XLA_FLAGS="--xla_gpu_autotune_level=0", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    default_to_float32()
jax.config.update("jax_platforms", _PLATFORMS)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_compilation_cache_dir", str(_CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# Tracing makes many small objects, and each collection walks all that JAX has cached.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=20)
settings.load_profile("seeded")


def pytest_configure(config):
    for name, description in TIERS.items():
        config.addinivalue_line("markers", f"{name}: {description}")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the tests' bytecode even under `PYTHONDONTWRITEBYTECODE`, for the next tier to read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Puts each test in exactly one tier, before `-m` chooses among them."""
    for item in items:
        if in_folder := item.path.is_relative_to(_TESTS / "integration"):
            item.add_marker("integration")
        tiers = {mark.name for mark in item.iter_markers()} & TIERS.keys()
        if len(tiers) > 1:
            raise pytest.UsageError(f"{item.nodeid} is in the tiers {sorted(tiers)}; keep one.")
        if "integration" in tiers and not in_folder:
            raise pytest.UsageError(f"no target would run {item.nodeid}; move it to integration/.")
        if not tiers:
            item.add_marker("quick")
        if "parity" in tiers and config.option.markexpr != "parity":
            item.add_marker(pytest.mark.skip(reason="it downloads a model; run `make parity`"))


def pytest_sessionfinish():
    """Spares pytest's last collections, and Python's, from walking gigabytes of JAX's caches."""
    gc.freeze()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def policy(model_folder):
    return jaxrl4llm.load(model_folder, mesh=ONE_DEVICE)


@pytest.fixture(scope="session")
def mixture_folder(tmp_path_factory):
    settings = tiny.VARIANTS["qwen3_moe"] | {"use_sliding_window": False}
    return tiny.write_model(tmp_path_factory.mktemp("mixture"), **settings)


@pytest.fixture(scope="session")
def mixture(mixture_folder):
    return jaxrl4llm.load(mixture_folder, mesh=ONE_DEVICE)


@pytest.fixture(scope="session")
def flags(model_folder, tmp_path_factory):
    """The keywords of a small run. Another run of these shapes finds its programs cached."""
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "reward.py").write_text(
        "def letters(completion):\n    return sum(c.islower() for c in completion) / 8\n"
    )
    return {
        "model": str(model_folder),
        "data": str(write_data(folder / "train.jsonl", range(10))),
        "eval_data": str(write_data(folder / "test.jsonl", range(10, 15))),
        "reward": f"{folder / 'reward.py'}:letters",
        "mesh": ONE_DEVICE,
        "prompts": 3,
        "samples": 4,
        "max_new_tokens": 8,
        "lr": 0.01,
        "steps": 4,
        "eval_every": 2,
        "save_every": 2,
    }


@pytest.fixture(scope="session")
def finished(flags, tmp_path_factory):
    """An unbroken run. Tests copy its folder before they change it."""
    return jaxrl4llm.train("grpo", **flags, out=tmp_path_factory.mktemp("finished"))


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, its output and its errors."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
