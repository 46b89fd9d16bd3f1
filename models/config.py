"""Reads a decoder's shape from `config.json`. A setting that we do not understand is an error."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxrl4llm.base.errors import UsageError, require, unknown

_FAMILIES = ("llama",)
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_OPTIONAL = (
    "attention_bias",
    "head_dim",
    "max_position_embeddings",
    "mlp_bias",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "tie_word_embeddings",
)
# Settings that change the forward pass, with the values that we compute.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1.0, None),
    "quantization_config": (None,),
    "rope_interleaved": (False, None),
    "sliding_window": (None,),
}
# Settings that do not. Dropout stays off, since the learner must see what the sampler saw.
_INERT = (
    "_attn_implementation_autoset",
    "_name_or_path",
    "architectures",
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "gradient_checkpointing",
    "initializer_range",
    "is_llama_config",
    "max_sequence_length",
    "model_type",
    "pad_token_id",
    "pretraining_tp",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
)
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Rope:
    """Rotary positions, under the names that `config.json` uses."""

    rope_type: str = "default"
    rope_theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    rope: Rope
    tied: bool
    attention_bias: bool
    mlp_bias: bool


def parse_config(raw: Mapping[str, Any]) -> DecoderConfig:
    """Accepts older and current spellings; absent settings take transformers' defaults."""
    _check_settings(raw)
    heads = raw["num_attention_heads"]
    kv_heads = raw.get("num_key_value_heads") or heads
    require(
        heads % kv_heads == 0,
        f"config.json has {heads} attention heads, which its {kv_heads} key-value heads "
        "do not divide; restore the model's original file.",
    )
    return DecoderConfig(
        vocab_size=raw["vocab_size"],
        width=raw["hidden_size"],
        mlp_width=raw["intermediate_size"],
        layers=raw["num_hidden_layers"],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
        context_length=raw.get("max_position_embeddings", 2048),
        norm_eps=raw.get("rms_norm_eps", 1e-6),
        rope=_parse_rope(raw),
        tied=bool(raw.get("tie_word_embeddings")),
        attention_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
    )


def _check_settings(raw: Mapping[str, Any]) -> None:
    require(
        raw.get("model_type") in _FAMILIES,
        f"config.json has model_type {raw.get('model_type')!r}, which is not supported; "
        f"use a model of type {', '.join(_FAMILIES)}.",
    )
    known = (*_SIZES, *_OPTIONAL, *_FIXED, *_INERT)
    for name, value in raw.items():
        if name not in known:
            advice = (
                "If it does not change the model's output, remove it from a copy of the folder."
            )
            raise unknown("config.json setting", name, known, advice)
        if name in _FIXED and value not in _FIXED[name]:
            raise UsageError(
                f"config.json sets {name} to {value!r}, which is not supported; "
                f"use a model in which it is {_FIXED[name][0]!r}."
            )
    for name in _SIZES:
        require(
            isinstance(raw.get(name), int) and raw[name] > 0,
            f"config.json needs a positive whole {name}; restore the model's original file.",
        )


def _parse_rope(raw: Mapping[str, Any]) -> Rope:
    given = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    older_spelling = given.pop("type", "default")
    kind = given.pop("rope_type", older_spelling)
    theta = given.pop("rope_theta", raw.get("rope_theta", Rope.rope_theta))
    if kind not in _ROPE_SETTINGS:
        raise unknown("rope_type in config.json", str(kind), _ROPE_SETTINGS)
    require(
        set(given) == set(_ROPE_SETTINGS[kind]),
        f"rope_type {kind!r} takes the settings {list(_ROPE_SETTINGS[kind])}, but config.json "
        f"gives {sorted(given)}; restore the model's original file.",
    )
    return Rope(kind, float(theta), **given)
