"""The speed and memory of accelerators, by their data sheets and by measurement."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl4llm.sharding.gpu_pool import pool_share

_TRIALS = 7


class Rates(NamedTuple):
    """A device's limits, per second: FLOPs of dense matrix products, and bytes read from memory."""

    flops: float
    bandwidth: float


class Gpu(NamedTuple):
    """A GPU as its compiler sees it. Sizes are in bytes, and `half` and `float32` in FLOP/s."""

    kind: str
    capability: str
    cores: int
    threads_per_core: int
    shared_memory: int
    shared_memory_per_block: int
    l2_cache: int
    clock_ghz: float
    memory: int
    bandwidth: float
    half: float
    float32: float


# The A100 and H100 are the SXM ones of 80 GB.
# fmt: off
GPUS = {
    "t4": Gpu("Tesla T4", "7.5", 40, 1024, 65_536, 65_536, 4 << 20, 1.59,
              15_828_320_256, 320e9, 65e12, 8.1e12),
    "l4": Gpu("NVIDIA L4", "8.9", 58, 1536, 102_400, 101_376, 48 << 20, 2.04,
              23_580_639_232, 300e9, 121e12, 30.3e12),
    "a100": Gpu("NVIDIA A100", "8.0", 108, 2048, 167_936, 166_912, 40 << 20, 1.41,
                84_942_979_072, 2039e9, 312e12, 19.5e12),
    "h100": Gpu("NVIDIA H100", "9.0", 132, 2048, 233_472, 232_448, 50 << 20, 1.98,
                84_942_979_072, 3352e9, 989e12, 67e12),
}
# fmt: on
# By JAX's name for a chip, in bfloat16. An exact float32 product takes six passes.
_TPUS = {
    "TPU v4": Rates(275e12, 1200e9),
    "TPU v5 lite": Rates(197e12, 819e9),
    "TPU v5": Rates(459e12, 2765e9),
    "TPU v6 lite": Rates(918e12, 1640e9),
}


def gpu_of(device: Any) -> Gpu:
    """Returns the data sheet of a GPU that is only compiled for."""
    return next(gpu for gpu in GPUS.values() if gpu.kind == device.device_kind)


def capability(device: Any) -> float:
    """Returns an NVIDIA GPU's compute capability, and 0 for any other device."""
    version = str(getattr(device, "compute_capability", ""))
    return float(version) if "." in version else 0


def lacks_bfloat16(device: Any) -> bool:
    """Whether it is an NVIDIA GPU from before Ampere, which computes bfloat16 in float32."""
    return 0 < capability(device) < 8


def gpu_memory(device: Any) -> int:
    """Returns the bytes that JAX would take of a GPU that is only compiled for."""
    return int(pool_share() * gpu_of(device).memory)


def data_sheet_rates(device: Any, dtype: Any) -> Rates:
    """Returns the published limits of a device that is only compiled for."""
    is_float32 = jnp.dtype(dtype) == jnp.float32
    if device.platform == "tpu":
        rates = _TPUS[device.device_kind]
        return rates._replace(flops=rates.flops / 6) if is_float32 else rates
    gpu = gpu_of(device)
    is_widened = jnp.dtype(dtype) == jnp.bfloat16 and lacks_bfloat16(device)
    return Rates(gpu.float32 if is_float32 or is_widened else gpu.half, gpu.bandwidth)


def measured_rates(device: Any, dtype: Any) -> Rates:
    """Measures a device's limits: the best of a few large products, and of passes over memory."""
    side, length = (2048, 2**27) if device.platform == "cpu" else (8192, 2**29)
    precision = "highest" if jnp.dtype(dtype) == jnp.float32 else None
    # Waiting for an accelerator takes a tenth as long as one pass does.
    seconds = partial(best_seconds, calls=1 if device.platform == "cpu" else 10)
    with jax.default_device(device):
        # Random numbers draw more power than zeros do, which can lower the clock.
        square = jax.random.normal(jax.random.key(0), (side, side), dtype)
        product = seconds(jax.jit(lambda x: jnp.dot(x, x, precision=precision)), square)
        large = jnp.ones((length // 4096, 4096), jnp.float32)
        reading = seconds(jax.jit(lambda x: x.sum(axis=1)), large)
    return Rates(2 * side**3 / product, large.nbytes / reading)


def best_seconds(function: Callable[..., Any], *inputs: Any, calls: int = 1) -> float:
    """Returns the least time that a call takes, when so many are launched at once."""
    times = []
    for _ in range(_TRIALS):
        began = time.perf_counter()
        jax.block_until_ready([function(*inputs) for _ in range(calls)])
        times.append((time.perf_counter() - began) / calls)
    return min(times)
