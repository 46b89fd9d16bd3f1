"""Builds the data/fsdp/tensor mesh from a text such as `data=2,fsdp=2,tensor=2`."""

import logging
import math

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxrl4llm.base.errors import UsageError, require, unknown
from jaxrl4llm.base.sizes import host_memory

AXES = ("data", "fsdp", "expert", "sequence", "tensor")
_log = logging.getLogger(__name__)


def make_mesh(spec: str | None = None) -> Mesh:
    """The mesh that `spec` names. Without one, weights and rows are split over every device."""
    devices = jax.devices()
    sizes = _parse(spec) if spec else {"fsdp": len(devices)}
    shape = tuple(sizes.get(axis, 1) for axis in AXES)
    needed = math.prod(shape)
    if needed > len(devices):
        raise UsageError(
            f"mesh {spec!r} needs {needed} devices but JAX sees {len(devices)} "
            f"({devices[0].platform}). The nearest that fits is "
            f"{_shrunk(sizes, len(devices))!r}; or leave the mesh out."
        )
    if needed < len(devices):
        _log.warning("mesh %r uses %d of %d devices.", spec, needed, len(devices))
    grid = mesh_utils.create_device_mesh(shape, devices[:needed], allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def describe(mesh: Mesh) -> str:
    return ",".join(f"{axis}={size}" for axis, size in mesh.shape.items())


def row_shards(mesh: Mesh) -> int:
    """How many ways a batch's rows are split."""
    return mesh.shape["data"] * mesh.shape["fsdp"] * mesh.shape["expert"]


def platform(mesh: Mesh) -> str:
    """`cpu`, `gpu` or `tpu`. It is the mesh's, which need not be this machine's."""
    return str(mesh.devices.flat[0].platform)


def on_cpu(mesh: Mesh) -> bool:
    return platform(mesh) == "cpu"


def device_memory(mesh: Mesh) -> int:
    """Bytes per device: the total, not what is free, so that sizes chosen from it repeat."""
    if limit := (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    return host_memory() // mesh.size


def _parse(spec: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in spec.split(","):
        axis, _, size = (piece.strip() for piece in part.partition("="))
        require(
            size.isdecimal() and int(size) > 0 and axis not in sizes,
            f"cannot read {part!r} in mesh {spec!r}; give each axis one positive size, "
            "as in 'data=2,fsdp=2,tensor=2'.",
        )
        if axis not in AXES:
            raise unknown("mesh axis", axis, AXES)
        sizes[axis] = int(size)
    return sizes


def _shrunk(sizes: dict[str, int], devices: int) -> str:
    tensor = math.gcd(sizes.get("tensor", 1), devices)
    data = math.gcd(sizes.get("data", 1), devices // tensor)
    return f"data={data},fsdp={devices // tensor // data},tensor={tensor}"
