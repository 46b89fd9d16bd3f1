"""The devices of a TPU slice that is not here. Programs compile for them, and cannot run."""

import importlib.util
import math
import os
import re
from typing import Any

from jaxrl4llm.base.errors import UsageError, require, unknown

_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# These are named by their cores, of which a chip has two.
_CUBES = {
    8: "2x2x1",
    16: "2x2x2",
    32: "2x2x4",
    64: "2x4x4",
    128: "4x4x4",
    256: "4x4x8",
    512: "4x8x8",
    1024: "8x8x8",
}
_SHAPES = {"v4": _CUBES, "v5e": _FLAT, "v5p": _CUBES, "v6e": _FLAT}


def slice_devices(name: str) -> list[Any]:
    """`name` is Cloud TPU's, as in `v5e-8`. Call it before anything else uses JAX."""
    generation, shape = _parse(name)
    require(
        importlib.util.find_spec("libtpu"),
        "--topology needs the TPU compiler, which runs on Linux without a TPU; run `pip install "
        "'jax[tpu]'`, or install jaxrl4llm with its extra `tpu`.",
    )
    # Without these, libtpu asks the cloud's metadata server what machine this is.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_WORKER_ID", "0")
    # Its lock keeps two processes off the same chips, and none are used here.
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")

    import jax
    from jax.experimental import topologies

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # It could never be read back.
    options: dict[str, Any] = {"chip_config_name": "megacore"} if generation == "v4" else {}
    if math.prod(map(int, shape.split("x"))) == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    try:
        return list(topologies.get_topology_desc(f"{generation}:{shape}", "tpu", **options).devices)
    except RuntimeError as error:
        raise UsageError(
            f"libtpu cannot describe a {name} ({error!s:.300}); install the version that this "
            "JAX asks for, with `pip install 'jax[tpu]'`."
        ) from error


def _parse(name: str) -> tuple[str, str]:
    found = re.fullmatch(r"(\w+)-([0-9]{1,5})", name.strip().lower().replace("v5litepod", "v5e"))
    if not found or found[1] not in _SHAPES:
        raise unknown("topology", name, [f"{generation}-8" for generation in _SHAPES])
    if int(found[2]) not in (shapes := _SHAPES[found[1]]):
        raise unknown("topology", name, [f"{found[1]}-{size}" for size in shapes])
    return found[1], shapes[int(found[2])]
