"""Every family's decoder: Linen layers behind one pure function for training and decoding."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models.attention.core import Attend, CacheLayer
from jaxrl4llm.models.config import DecoderConfig, DeltaNetConfig, Mixer, RopeConfig
from jaxrl4llm.models.frozen import FrozenForm, dequantized_for, with_frozen
from jaxrl4llm.models.layers.block import Block
from jaxrl4llm.models.layers.mixers import Context, nothing_lent
from jaxrl4llm.models.layers.parts import Norm
from jaxrl4llm.models.layers.scan import scan_layers
from jaxrl4llm.models.matmul import SAVED_FOR_BACKWARD, project
from jaxrl4llm.models.params import depth, parameter_count
from jaxrl4llm.models.quantization import FP8, Quantization, with_rounded_cache
from jaxrl4llm.models.recurrent.cached import StateLayer
from jaxrl4llm.models.recurrent.delta_rule import Recur
from jaxrl4llm.models.recurrent.packed import whole_rows
from jaxrl4llm.models.rope import Rotation, rotation, stored_rotation
from jaxrl4llm.models.rounding import rounded_rows
from jaxrl4llm.models.vision.config import AXES
from jaxrl4llm.models.vision.tower import tower_shapes
from jaxrl4llm.sharding.mesh import on_one_cpu
from jaxrl4llm.sharding.rules import ROWS, constrain, token_axes

_TINY = 10**6


@dataclass(frozen=True)
class Decoder:
    """A decoder-only transformer without its parameters. It is hashable, and holds no arrays.

    `params["layers"]` is either one tree of stacked arrays, which is scanned and so compiles
    quickly, or a list of trees, which is unrolled and so decodes without slicing weights. With
    LoRA the scanned tree holds only adapters, and the rest is in `params["frozen"]`. Where layers
    differ, each module is stacked over those that have it.

    Attributes:
        config: The architecture.
        mesh: Where activations live.
        dtype: What matrix products are computed in.
        token_count: The ids that the tokenizer has. Spare vocabulary rows get no probability.
        quantization: What it rounds. Unrolled layers are stored so, and stacked ones simulate it.
        frozen: The form of its weights, if they are a frozen base. Memory is planned by it, but
            `apply` takes any form.
    """

    config: DecoderConfig
    mesh: Mesh
    dtype: Any
    token_count: int
    quantization: Quantization | None = None
    frozen: FrozenForm | None = None

    @property
    def is_tiny(self) -> bool:
        """Whether compiling programs for more shapes would cost more than padding does."""
        return parameter_count(self.shapes()) < _TINY

    @property
    def width(self) -> int:
        """The width of hidden states, and of a token's embedding."""
        return self.config.width

    @property
    def input_width(self) -> int:
        """The features that `embed` gives a token, which include any that it has for each layer."""
        return self.width + len(self.config.mixers) * self.config.layer_input_width

    @property
    def cache_layers(self) -> list[CacheLayer | StateLayer]:
        """The shape of each layer's cache."""
        c = self.config

        def layer(mixer: Mixer, slides: bool) -> CacheLayer | StateLayer:
            if isinstance(mixer, DeltaNetConfig):
                return StateLayer(mixer)
            heads = mixer.kv_heads, c.heads // mixer.kv_heads, mixer.head_dim
            return CacheLayer(*heads, c.window or 0 if slides else 0, c.score_cap, c.style.sinks)

        return list(map(layer, c.mixers, c.sliding))

    @property
    def attention_layers(self) -> list[CacheLayer]:
        """Those of `cache_layers` that hold keys and values."""
        return [layer for layer in self.cache_layers if isinstance(layer, CacheLayer)]

    @property
    def cache_dtype(self) -> Any:
        return jnp.dtype(FP8 if self.quantization and self.quantization.cache else self.dtype)

    def embed(self, params: Params, tokens: jax.Array, given: jax.Array | None = None) -> jax.Array:
        """Returns the embeddings `[B, T, D]`. The token `-1 - i` stands for `given[:, i]`.

        Qwen's images have more features than `D`, and so then have all tokens: `D` to add after
        each of the first few layers, and last the `AXES` shifts of their rotary positions.
        """
        looked_up = rounded_rows(params["embedding"], tokens, self.dtype)
        if self.config.layer_input_width:
            by_layer = rounded_rows(params["layer_embedding"], tokens, self.dtype)
            looked_up = jnp.dstack([looked_up, by_layer])
        if self.mesh.shape["sequence"] > 1 and min(tokens.shape) > 1:
            # Asked to trade features for rows and tokens at once, the compiler gathers everything.
            looked_up = constrain(looked_up, self.mesh, ROWS, None, "sequence")
        if given is None:
            return looked_up
        spliced = jnp.take_along_axis(given, -1 - tokens[..., None], axis=1, mode="clip")
        width = max(looked_up.shape[-1], given.shape[-1])
        return jnp.where(tokens[..., None] < 0, widened(spliced, width), widened(looked_up, width))

    def embed_each(self, params: Params, tokens: jax.Array, given: jax.Array | None) -> jax.Array:
        """Returns `embed` for rows of one token, which take any shifts from `given` too."""
        inputs = self.embed(params, tokens, given)
        if given is None or given.shape[-1] == self.width:
            return inputs
        return inputs.at[..., -AXES:].set(given[..., -AXES:])

    def first_inputs(self, params: Params, embeddings: jax.Array, positions: Any) -> jax.Array:
        """Returns the first layer's input."""
        if (c := self.config).position_count:
            places = jnp.clip(positions, 0, c.position_count - 1)
            embeddings += rounded_rows(params["positions"], places, self.dtype)
        return embeddings * c.width**0.5 if c.style.scaled_embeddings else embeddings

    def apply(
        self,
        params: Params,
        embeddings: jax.Array,
        positions: jax.Array,
        attend: Attend,
        cache: Any = None,
        *,
        remat: bool = False,
        recur: Recur = whole_rows,
    ) -> tuple[jax.Array, Any]:
        """Returns the final hidden states `[B, T, D]` and the new cache, with an entry per layer.

        `recur` is to recurrent layers what `attend` is to the others. The backward pass keeps the
        results of matrix products, or with `remat` only each layer's input, and computes the rest
        again.
        """
        inputs = params, embeddings, positions, attend, cache
        return self.apply_with_routes(*inputs, remat=remat, recur=recur)[:2]

    def apply_with_routes(
        self,
        params: Params,
        embeddings: jax.Array,
        positions: jax.Array,
        attend: Attend,
        cache: Any = None,
        *,
        remat: bool = False,
        recur: Recur = whole_rows,
        routes: jax.Array | None = None,
    ) -> tuple[jax.Array, Any, Any]:
        """Returns what `apply` does, and the experts that the routers chose, `[B, T, layers, k]`.

        Tokens follow `routes` instead, as in `mixture_of_experts`. A dense model has neither.
        """
        c, layers = self.config, params.get("layers", {})
        unrolled = isinstance(layers, list)
        make_rotation = stored_rotation if unrolled and on_one_cpu(self.mesh) else rotation
        deep, shifts = embeddings[..., :0], None
        if c.layer_input_width:
            embeddings, deep = jnp.split(embeddings, [c.width], axis=-1)
        elif (features := embeddings.shape[-1]) > c.width:
            embeddings, deep, shifts = jnp.split(embeddings, [c.width, features - AXES], axis=-1)
        rotations = {
            rope: make_rotation(positions, rope, shifts) for rope in dict.fromkeys(c.ropes)
        }
        simulated = None if unrolled else self.quantization
        if simulated and simulated.cache:
            attend = with_rounded_cache(attend)

        x = self.first_inputs(params, embeddings, positions)
        by_token = self._layer_inputs(params, x, deep) if c.layer_input_width else None

        def layer(mixer: Mixer, carried: Any, weights: Params, inputs: tuple[Any, ...]) -> Any:
            # Rotations and windows are data, so that layers which differ only in them share a scan.
            (x, lent), (number, rope_index, sliding, cache, given) = carried, inputs
            rope = _chosen([rotations[rope] for rope in _ropes_of(c, mixer)], rope_index)
            window = c.window and jnp.where(sliding, c.window, np.iinfo(np.int32).max)
            x = constrain(x, self.mesh, *token_axes(x.shape))
            x, weights = dequantized_for(self.mesh, x, weights, self.dtype)
            weights = simulated.simulated(weights) if simulated else weights
            block = Block(c, self.mesh, self.dtype, self.quantization)
            own = None if by_token is None else by_token[:, :, number]
            context = Context(attend, recur, rope, window, lent, own)
            out: Any = block.apply({"params": weights}, mixer, x, context, cache, given)
            if shifts is None or not deep.size:
                return out
            (x, lent), results = out
            added = jax.lax.dynamic_slice_in_dim(deep, number * c.width, c.width, axis=-1)
            return (x + jnp.where(number < deep.shape[-1] // c.width, added, 0), lent), results

        # A critic has only the first layers.
        mixers = c.mixers[: len(layers) if unrolled else depth(params)]
        rope_indices = [_ropes_of(c, mixer).index(c.ropes[n]) for n, mixer in enumerate(mixers)]
        by_layer = None if routes is None else jnp.moveaxis(routes, 2, 0)
        carried = x, nothing_lent(c, x, self.dtype)
        if unrolled:
            cache = list(cache or [None] * len(layers))
            traced_once, each = jax.jit(layer, static_argnums=0), [None] * len(layers)
            for n, weights in enumerate(layers):
                given = None if by_layer is None else by_layer[n]
                inputs = n, rope_indices[n], c.sliding[n], cache[n], given
                carried, (cache[n], each[n]) = traced_once(mixers[n], carried, weights, inputs)
            chosen = jax.tree.map(lambda *choices: jnp.stack(choices), *each)
        else:
            policy = (
                None if remat else jax.checkpoint_policies.save_only_these_names(SAVED_FOR_BACKWARD)
            )

            def scanned(mixer: Mixer, carried: Any, inputs: tuple[Params, Any]) -> Any:
                weights, (index, *rest) = inputs
                if "frozen" in params:
                    alike = [params["frozen"][n] for n, own in enumerate(mixers) if own == mixer]
                    weights = with_frozen(alike, index, weights)
                return layer(mixer, carried, weights, tuple(rest))

            body = jax.checkpoint(scanned, prevent_cse=False, policy=policy, static_argnums=(0,))
            among_alike = [mixers[:n].count(mixer) for n, mixer in enumerate(mixers)]
            columns = map(
                np.array, (among_alike, range(len(mixers)), rope_indices, c.sliding[: len(mixers)])
            )
            stacks = layers, (*columns, cache, by_layer)
            carried, (cache, chosen) = scan_layers(body, mixers, carried, stacks)
        hidden = jnp.asarray(
            Norm(c, self.dtype).apply({"params": params["final_norm"]}, carried[0])
        )
        return hidden, cache, None if chosen is None else jnp.moveaxis(chosen, 0, 2)

    def _layer_inputs(self, params: Params, x: jax.Array, looked_up: jax.Array) -> jax.Array:
        """Returns `[B, T, layers, width]`: each token's own embeddings, and a projection of `x`."""
        c, shape = self.config, (*x.shape[:2], -1, self.config.layer_input_width)
        projected = project(self.mesh, x.astype(self.dtype), params["layer_projection"]["matrix"])
        norm = functools.partial(Norm(c, jnp.float32).apply, {"params": params["layer_input_norm"]})
        both = (
            norm(projected.reshape(shape) * c.width**-0.5)
            + looked_up.reshape(shape) * shape[-1] ** 0.5
        )
        return jnp.asarray(both * 0.5**0.5, self.dtype)

    @functools.lru_cache(maxsize=16)  # noqa: B019 - a decoder holds no arrays
    def shapes(self) -> Params:
        """Returns the float32 parameters' shapes, with stacked layers, in a shared tree."""
        c = self.config

        def attend(q: jax.Array, k: jax.Array, *_: Any) -> tuple[jax.Array, None]:
            return q[..., : k.shape[-1]], None

        def modules() -> tuple[Params, Params]:
            key, x, found = jax.random.key(0), jnp.zeros((1, 1, c.width)), dict[str, Any]()
            for mixer, rope in dict(zip(c.mixers[: c.layers], c.ropes, strict=False)).items():
                turn, lent = rotation(jnp.zeros((1, 1)), rope), nothing_lent(c, x, self.dtype)
                context = Context(attend, whole_rows, turn, None, lent, 0)
                found |= Block(c, self.mesh, self.dtype).init(key, mixer, x, context)["params"]
            return found, dict(Norm(c, self.dtype).init(key, x)["params"])

        def stacked(name: str, module: Params) -> Any:
            count = len(c.layers_with(name))
            return jax.tree.map(lambda leaf: table.update(shape=(count, *leaf.shape)), module)

        table = jax.ShapeDtypeStruct((c.vocab_size, c.width), jnp.float32)
        head, (layer, final_norm) = {} if c.tied else {"head": table}, jax.eval_shape(modules)
        positions = table.update(shape=(c.position_count, c.width))
        extra = self.input_width - self.width
        for_each_layer = {
            "layer_embedding": table.update(shape=(c.vocab_size, extra)),
            "layer_projection": {"matrix": table.update(shape=(extra, c.width))},
            "layer_input_norm": {"scale": table.update(shape=(c.layer_input_width,))},
        }
        return {
            "embedding": table,
            **(for_each_layer if extra else {}),
            **({"positions": positions} if c.position_count else {}),
            "layers": {name: stacked(name, module) for name, module in layer.items()},
            "final_norm": final_norm,
            **({"score": table.update(shape=(1, c.width))} if c.classifier else head),
            **({"vision": tower_shapes(c.vision, c.width)} if c.vision else {}),
        }


def widened(embeddings: jax.Array, width: int) -> jax.Array:
    """Returns embeddings with zeros for the features that only images have."""
    return jnp.pad(embeddings, [(0, 0), (0, 0), (0, width - embeddings.shape[-1])])


def _ropes_of(config: DecoderConfig, mixer: Mixer) -> list[RopeConfig]:
    """Returns the distinct rotations of the layers with this mixer."""
    pairs = zip(config.mixers, config.ropes, strict=True)
    return list(dict.fromkeys(rope for own, rope in pairs if own == mixer))


def _chosen(rotations: list[Rotation], index: Any) -> Any:
    if len(rotations) == 1:
        return rotations[0]
    return jax.tree.map(functools.partial(jax.lax.select_n, index), *rotations)
