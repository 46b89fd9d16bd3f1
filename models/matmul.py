"""Matrix products, with the precision and operand order that each platform needs."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jax.sharding import Mesh

from jaxrl4llm.models.rounding import rounded_weights
from jaxrl4llm.sharding.mesh import on_cpu, platform

# Names the results that a backward pass keeps, unless it recomputes whole layers.
SAVED_FOR_BACKWARD = "costly"
_FEW_ROWS = 64


def contract(spec: str, a: jax.Array, b: jax.Array, result_dtype: Any = None) -> jax.Array:
    """Computes an einsum in which float32 means float32, which accelerators would round."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=result_dtype)


def project(mesh: Mesh, x: jax.Array, kernel: jax.Array, result_dtype: Any = None) -> jax.Array:
    """Returns `x @ kernel.T`, computed in `x`'s type."""
    if x.dtype == jnp.int8 and platform(mesh) == "gpu":
        # Untuned, XLA's int8 product came out doubled on an H100. bfloat16 holds each level.
        x, result_dtype = x.astype(jnp.bfloat16), jnp.float32
    kernel = rounded_weights(kernel, x.dtype)
    if on_cpu(mesh):
        rows = _project_on_cpu(x.reshape(-1, x.shape[-1]), kernel, result_dtype)
        return rows.reshape(*x.shape[:-1], -1)
    if result_dtype == jnp.float32 and x.dtype.itemsize == 2:
        return jnp.asarray(_project_to_float32(x, kernel))
    return contract("...i,oi->...o", x, kernel, result_dtype)


@jax.custom_vjp
def _project_to_float32(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes a 16-bit product whose gradients are 16-bit products too, and not float32 ones."""
    return contract("...i,oi->...o", x, kernel, jnp.float32)


def _narrow_backward(saved: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, kernel), d_y = saved, d_y.astype(saved[0].dtype)
    return contract("...o,oi->...i", d_y, kernel), contract("...o,...i->oi", d_y, x)


_project_to_float32.defvjp(lambda *inputs: (_project_to_float32(*inputs), inputs), _narrow_backward)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _project_on_cpu(x: jax.Array, kernel: jax.Array, result_dtype: Any) -> jax.Array:
    # XLA has no int8 kernel for a transposed operand.
    if len(x) > _FEW_ROWS or x.dtype == jnp.int8:
        return _product("ni,oi->no", x, kernel, result_dtype)
    # With few rows it is faster to have the weights on the left.
    return _product("oi,in->on", kernel, x.T, result_dtype).T


def _forward(x: jax.Array, kernel: jax.Array, result_dtype: Any) -> tuple[jax.Array, Any]:
    return _project_on_cpu(x, kernel, result_dtype), (x, kernel)


def _backward(result_dtype: Any, saved: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    d_y = d_y.astype(x.dtype)
    if x.shape[1] < d_y.shape[1]:  # The left operand must be transposed, so it is the narrower.
        return _product("no,oi->ni", d_y, kernel), _product("in,no->io", x.T, d_y).T
    return _product("no,oi->ni", d_y, kernel), _product("on,ni->oi", d_y.T, x)


def _product(spec: str, a: jax.Array, b: jax.Array, result_dtype: Any = None) -> jax.Array:
    """Contracts behind barriers, which keep the compiler from swapping the operands back."""
    a, b = optimization_barrier((a, b))
    return jnp.asarray(optimization_barrier(contract(spec, a, b, result_dtype)))


_project_on_cpu.defvjp(_forward, _backward)
