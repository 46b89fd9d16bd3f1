"""Compiling with XLA: its options, the cache on disk, and several programs at once."""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jaxrl4llm.sharding.mesh import on_cpu, platform

# By default XLA also hands YNNPACK the operations around a product. For products of many rows that
# is a tenth slower than XLA's own code; decoding is faster for it.
_PRODUCTS_ALONE: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
# What JAX 0.11 puts into CUDA graphs, and loops too, so that no token waits for the host.
_LOOPS_IN_GRAPHS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": (
        "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
    )
}
# XLA otherwise tunes Triton kernels for each product. On an H100 that made an update no faster, and
# one float32 product took two minutes to compile. Only decoding in 16 bits gains.
_CUBLAS_ALONE: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}


def learner_options(mesh: Mesh) -> dict[str, Any]:
    """Returns the `compiler_options` for programs over whole sequences."""
    if platform(mesh) == "gpu":
        return _unless_set(_CUBLAS_ALONE)
    return _PRODUCTS_ALONE if on_cpu(mesh) and _is_understood() else {}


def sampler_options(mesh: Mesh, dtype: Any, *, loops: bool = False) -> dict[str, Any]:
    """Returns the `compiler_options` for an engine's programs, which may have `loops` of steps.

    Those become CUDA graphs only on one GPU and with JAX 0.11, since nothing else has been tried.
    """
    if platform(mesh) != "gpu":
        return {}
    is_tried = mesh.size == 1 and jax.__version_info__[:2] == (0, 11)
    options = _LOOPS_IN_GRAPHS if loops and is_tried else {}
    return _unless_set(options | _CUBLAS_ALONE if dtype == np.float32 else options)


def _unless_set(options: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options that the user has set."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in flags}


@functools.cache
def _is_understood() -> bool:
    """Whether XLA takes the option. It is experimental, so another JAX may refuse it."""
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.jit(lambda: 0).lower().compile(_PRODUCTS_ALONE)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def compile_together(*lowerings: Callable[[], Any]) -> list[Any]:
    """Compiles each program while the next is traced. That launches nothing on a device."""
    with ThreadPoolExecutor() as compilers:
        jobs = [compilers.submit(lower().compile) for lower in lowerings]
    return [job.result() for job in jobs]


def enable_compilation_cache() -> None:
    """Keeps compiled programs on disk, so that a second run starts quickly.

    It leaves alone a cache that the user has set up, as with `JAX_COMPILATION_CACHE_DIR`.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl4llm" / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home costs only time.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()  # JAX looks for a cache only once, and may already have.


@contextmanager
def compiling() -> Iterator[list[float]]:
    """Collects the seconds that each program takes to compile, or to load from the cache."""
    spent: list[float] = []

    def listen(event: str, duration_secs: float, **details: object) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            spent.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield spent
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
