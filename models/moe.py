"""A mixture of experts that drops no token, and multiplies each only by the experts it chose.

A token's route is the `k` experts that it goes through in a layer. Rounding can change it, so the
learner may replay the sampler's (arXiv:2510.11370).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models.config import DecoderConfig, MoEConfig
from jaxrl4llm.models.grouped import cpu, mlp
from jaxrl4llm.models.grouped.backend import choose_kernel
from jaxrl4llm.models.matmul import contract
from jaxrl4llm.models.rounding import rounded_weights
from jaxrl4llm.sharding.mesh import on_cpu
from jaxrl4llm.sharding.rules import fitted, param_shardings, token_axes

_MATRICES = ("gate", "up", "down")


def mixture_of_experts(
    experts: MoEConfig,
    mesh: Mesh,
    weights: Params,
    x: jax.Array,
    routes: jax.Array | None = None,
    routed_by: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the layer's float32 output `[B, T, D]`, and its router's choices `[B, T, k]`.

    A token follows `routes`, if given, in place of those. One whose route there is
    `experts.count`, which no expert has, follows the router. That reads `routed_by`, or else `x`.
    Beside its matrices, `weights` may have a bias for each, and `scales` for the experts' shares.
    """
    weights = {
        k: rounded_weights(w, x.dtype) if k in (*_MATRICES, "router") else w
        for k, w in weights.items()
    }
    placed = param_shardings({"experts": weights}, mesh, fsdp=False)["experts"]
    _, hidden, width = placed["up"].shard_shape(weights["up"].shape)
    if on_cpu(mesh):
        apply = partial(cpu.apply_experts, experts.count, activation=experts.activation)
    else:
        kernel = choose_kernel(mesh, (hidden, width), x.dtype)
        apply = partial(mlp.apply_experts, kernel, experts.count, activation=experts.activation)
    tokens = fitted(mesh, x.shape, *token_axes(x.shape)).spec
    split = "expert" in jax.tree.leaves(tuple(tokens))

    def through_experts(matrices: Params, inputs: list[jax.Array]) -> Any:
        if mesh.size == 1:
            return apply(matrices, *inputs)
        # Left to the compiler, this exchange would gather the whole batch to every device.
        x_all, shares, chosen = (
            jax.lax.all_gather(inputs, "expert", tiled=True) if split else inputs
        )
        first = jax.lax.axis_index("expert") * len(matrices["up"])
        out = apply(matrices, x_all, shares, chosen - first)
        out = (partial(jax.lax.psum_scatter, tiled=True) if split else jax.lax.psum)(out, "expert")
        return jax.lax.psum(out, "tensor")

    def on_device(weights: Params, x: jax.Array, routes: Any, routed_by: Any) -> tuple[Any, Any]:
        shares, chosen, own = _route(
            experts, weights, x if routed_by is None else routed_by, routes
        )
        inputs = [array.reshape(-1, array.shape[-1]) for array in (x, shares, chosen)]
        inner = {k: w for k, w in weights.items() if k in (*_MATRICES, "gate_bias", "up_bias")}
        out = through_experts(inner, inputs).reshape(x.shape)
        if "down_bias" in weights:
            out += (shares[..., None] * weights["down_bias"][chosen]).sum(axis=-2)
        return out, own

    if mesh.size == 1:
        return on_device(weights, x, routes, routed_by)
    specs = (jax.tree.map(lambda at: at.spec, placed), tokens, tokens, tokens)
    run = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=tokens, check_vma=False)
    return run(weights, x, routes, routed_by)


def no_routes(config: DecoderConfig, *shape: int) -> np.ndarray:
    """Returns `[*shape, layers, k]` routes that leave every token to the routers."""
    experts = config.experts
    assert experts
    return np.full((*shape, config.layers, experts.active), experts.count, experts.route_dtype)


def _route(
    experts: MoEConfig, weights: Params, x: jax.Array, routes: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the shares of each token's experts, those experts, and the router's own choices.

    The shares always come from the router's scores, so it learns from a replayed route too.
    """
    scores = contract("btd,ed->bte", x, weights["router"], jnp.float32)
    if "router_bias" in weights:
        scores += weights["router_bias"]
    chosen = own = jax.lax.top_k(jax.lax.stop_gradient(scores), experts.active)[1]
    if routes is not None:
        is_given = (routes < experts.count).all(axis=-1, keepdims=True)
        chosen = jnp.where(is_given, routes.astype(own.dtype), own)
    if experts.normalized:  # Of the chosen scores alone, whose shares of all might round to 0.
        shares = jax.nn.softmax(jnp.take_along_axis(scores, chosen, axis=-1))
    else:
        shares = jnp.take_along_axis(jax.nn.softmax(scores), chosen, axis=-1)
    if "scales" in weights:
        shares *= weights["scales"][chosen]
    return shares, chosen, own.astype(experts.route_dtype)
