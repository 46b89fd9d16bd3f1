"""What `config.json` alone says of a model, and where each role runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp

from jaxrl4llm.base.errors import require, unknown
from jaxrl4llm.base.io.files import read_json
from jaxrl4llm.models.config import DecoderConfig
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.frozen import FrozenForm
from jaxrl4llm.models.hf.config import classifier_settings, parse_config
from jaxrl4llm.models.own.decoder import MODEL_TYPE, FlaxDecoder
from jaxrl4llm.models.params import parameter_count
from jaxrl4llm.models.quantization import Quantization
from jaxrl4llm.sharding.hardware import lacks_bfloat16
from jaxrl4llm.sharding.mesh import ModelDimensions, check_layout, make_mesh
from jaxrl4llm.sharding.placement import Placement

_COMPUTE_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class ModelSpec:
    """A model as its `config.json` describes it, placed on devices, without a tokenizer.

    Attributes:
        decoder: On the mesh of the placement's role, which is where weights are read to.
        placement: The devices of each role.
        quantization: What the sampler rounds.
    """

    decoder: Decoder
    placement: Placement
    quantization: Quantization | None = field(default=None, kw_only=True)

    def decoder_for(self, role: str) -> Decoder:
        """Returns the decoder on the mesh of a role, such as `rollout` or `critic`."""
        mesh = self.placement.mesh(_dimensions(self.decoder), role, beside=self.decoder.mesh)
        rounding = self.quantization if role == "rollout" else self.decoder.quantization
        return replace(self.decoder, mesh=mesh, quantization=rounding)

    def beside(self, other: "ModelSpec") -> Self:
        """Returns it on the other's mesh, so that one program can run both."""
        check_layout(other.decoder.mesh.shape, _dimensions(self.decoder))
        return replace(self, decoder=replace(self.decoder, mesh=other.decoder.mesh))

    def with_context_limit(self, tokens: int) -> Self:
        """Returns it with a context of at most so many tokens."""
        config = self.decoder.config
        config = replace(config, context_length=min(config.context_length, tokens))
        return replace(self, decoder=replace(self.decoder, config=config))

    def as_classifier(self, settings: Mapping[str, Any]) -> Self:
        """Returns it as a sequence classifier. `settings` is its `config.json`."""
        config = parse_config(classifier_settings(settings))
        return replace(self, decoder=replace(self.decoder, config=config))

    def quantized(self, quantization: Quantization | None) -> Self:
        """Returns it with a quantised sampler, and a learner to match if that is asked for."""
        learned = quantization if quantization and quantization.in_learner else None
        decoder = replace(self.decoder, quantization=learned)
        return replace(self, decoder=decoder, quantization=quantization)

    def with_form(self, form: FrozenForm | None) -> Self:
        """Returns it with weights that are a frozen base of this form, or else whole."""
        return replace(self, decoder=replace(self.decoder, frozen=form))

    def for_episodes(self, tokens: int) -> Self:
        """Returns it laid out to train on episodes of this length. Read weights afterwards."""
        placement = replace(self.placement, tokens=tokens)
        return replace(self, decoder=_placed(self.decoder, placement), placement=placement)


def require_language_model(model: ModelSpec) -> None:
    require(
        not model.decoder.config.classifier,
        "this model is a reward model, which scores text and writes none; pass it as --reward, "
        "or try it with `score`.",
    )


def read_model_spec(
    folder: Path, placement: Placement, dtype: str | None, own: Decoder | None = None
) -> ModelSpec:
    """Reads a folder's `config.json`, and places the model.

    A user's own module is not in its folder, so its decoder must be given as `own`.
    """
    settings = read_json(folder / "config.json")
    if settings.get("model_type") != MODEL_TYPE:
        return make_model_spec(parse_config(settings), placement, dtype)
    require(
        isinstance(own, FlaxDecoder),
        f"{folder.parent} trained {settings['module']}, a module whose code is not in the run; in "
        "Python, open it with load(RUN, module=model), where the model is from from_flax.",
    )
    assert own
    return ModelSpec(_placed(own, placement), placement)


def make_model_spec(config: DecoderConfig, placement: Placement, dtype: str | None) -> ModelSpec:
    """Places a model, which computes in `dtype` or else in its devices' default."""
    single = make_mesh({}, placement.devices[:1])
    dtype = dtype or default_dtype(placement.devices[0])
    if dtype not in _COMPUTE_DTYPES:
        raise unknown("dtype", dtype, _COMPUTE_DTYPES)
    unplaced = Decoder(config, single, jnp.dtype(dtype), config.vocab_size)
    return ModelSpec(_placed(unplaced, placement), placement)


def default_dtype(device: Any) -> str:
    """Returns float32 for a CPU, and for an accelerator the 16 bits that it has."""
    if device.platform == "cpu":
        return "float32"
    return "float16" if lacks_bfloat16(device) else "bfloat16"


def _placed(decoder: Decoder, placement: Placement) -> Decoder:
    return replace(decoder, mesh=placement.mesh(_dimensions(decoder), placement.role))


def _dimensions(decoder: Decoder) -> ModelDimensions:
    c, shapes, size = decoder.config, decoder.shapes(), decoder.dtype.itemsize
    sparse = parameter_count(shapes.get("layers", {}).get("experts", {})) * size
    dense, count = parameter_count(shapes) * size - sparse, c.experts.count if c.experts else None
    return ModelDimensions(c.width, c.mlp_width, c.layers, c.kv_heads, count, dense, sparse)
