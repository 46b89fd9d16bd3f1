"""A model's description: everything but its weights."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl4llm.base.errors import UsageError, require, unknown
from jaxrl4llm.base.files import read_json
from jaxrl4llm.base.records import Chat, Prompt
from jaxrl4llm.models.config import DecoderConfig, parse_config
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.tokenizer import Tokenizer
from jaxrl4llm.sharding.mesh import on_cpu

# Gemma 3's text models share a tokenizer that has one more id, for images.
_SPARE_IDS = 1
_COMPUTE_DTYPES = ("float32", "bfloat16")


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    tokenizer: Tokenizer
    folder: Path

    def with_chat(self, chat: Chat) -> "Model":
        return replace(self, tokenizer=self.tokenizer.with_chat(chat))

    def encode(self, prompt: Prompt, max_new_tokens: int, prefix: int = 0) -> tuple[int, ...]:
        """The prompt's tokens. One that leaves no room for the reply is refused, never cut.

        `prefix` counts the embeddings that will be put before it.
        """
        tokens = self._known(self.tokenizer.encode_prompt(prompt))
        limit = self.decoder.config.context_length
        room = limit - len(tokens) - prefix
        lower = f", or lower --max-new-tokens to {room}" if room > 0 else ""
        require(tokens, "the prompt is empty; give it some text.")
        require(
            max_new_tokens <= room,
            f"the prompt has {len(tokens) + prefix:,} tokens and the reply may have "
            f"{max_new_tokens:,}, but the model holds {limit:,}; shorten the prompt{lower}.",
        )
        return tokens

    def encode_exchange(
        self, prompt: Prompt, reply: str
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens of a prompt, and of a given reply with the end of its turn."""
        asked, tokens = self.encode(prompt, 0), self._known(self.tokenizer.encode_reply(reply))
        limit = self.decoder.config.context_length
        require(tokens, "the reply is empty; give it some text.")
        require(
            len(asked) + len(tokens) <= limit,
            f"the prompt has {len(asked):,} tokens and the reply {len(tokens):,}, but the model "
            f"holds {limit:,}; shorten them, or remove the row.",
        )
        return asked, tokens

    def _known(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        if (last := max(tokens, default=0)) >= self.decoder.token_count:
            text = self.tokenizer.decode_each([last])[0]
            raise UsageError(f"the model has no embedding for the token {text!r}; remove it.")
        return tokens


def describe_model(folder: Path, mesh: Mesh, dtype: str | None = None) -> Model:
    """Reads a Hugging Face folder. `dtype` defaults to float32 on a CPU and bfloat16 elsewhere."""
    dtype = dtype or ("float32" if on_cpu(mesh) else "bfloat16")
    if dtype not in _COMPUTE_DTYPES:
        raise unknown("dtype", dtype, _COMPUTE_DTYPES)
    config = parse_config(read_json(folder / "config.json"))
    _check_tensor_axis(config, mesh.shape["tensor"])
    tokenizer = Tokenizer(folder)
    require(
        tokenizer.size <= config.vocab_size + _SPARE_IDS,
        f"the tokenizer in {folder} has {tokenizer.size:,} ids but the model has only "
        f"{config.vocab_size:,}; use the tokenizer that the model was trained with.",
    )
    token_count = min(tokenizer.size, config.vocab_size)
    return Model(Decoder(config, mesh, jnp.dtype(dtype), token_count), tokenizer, folder)


def _check_tensor_axis(config: DecoderConfig, ways: int) -> None:
    nearest = max(size for size in range(1, ways + 1) if config.mlp_width % size == 0)
    require(
        nearest == ways,
        f"mesh axis tensor={ways} does not divide the model's MLP width of {config.mlp_width}; "
        f"the nearest that does is tensor={nearest}.",
    )
