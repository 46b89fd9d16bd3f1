"""A model's own tokenizer, chat template and stop ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from jaxrl4llm.base.errors import UsageError, require
from jaxrl4llm.base.files import read_json, read_text
from jaxrl4llm.base.records import Prompt
from jaxrl4llm.models.template import compile_template


class Tokenizer:
    """Reads a Hugging Face folder.

    Attributes:
        size: One more than the largest id.
        stop_ids: Every end-of-sequence id that any of the model's files names.
    """

    def __init__(self, folder: Path) -> None:
        self._codec, self._encode_options = _load_codec(folder / "tokenizer.json")
        settings = _optional_json(folder / "special_tokens_map.json")
        settings |= _optional_json(folder / "tokenizer_config.json")
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._template = _load_template(folder, settings)
        self.size: int = max(self._codec.get_vocab().values()) + 1
        self.stop_ids = self._find_stop_ids(folder)

    def encode_prompt(self, prompt: Prompt) -> tuple[int, ...]:
        """Tokens that ask for the next reply. Text is a user's message, if there is a template."""
        if self._template is None:
            require(
                isinstance(prompt, str),
                "the prompt is a list of messages but the model has no chat template; "
                "use plain text, or put a chat_template.jinja in the model's folder.",
            )
            return self._encode(str(prompt), add_special_tokens=True)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, **self._special
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"the model's chat template refuses the prompt: {error}") from error
        # The template writes its own special tokens; adding them here would double the first.
        return self._encode(text, add_special_tokens=False)

    def decode_reply(self, tokens: Sequence[int]) -> str:
        """The text without its final stop token. Other special tokens stay, for rewards to read."""
        body = tokens[:-1] if tokens and tokens[-1] in self.stop_ids else tokens
        return str(self._codec.decode(list(body), skip_special_tokens=False))

    def _encode(self, text: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        options = {"add_special_tokens": add_special_tokens, **self._encode_options}
        return tuple(self._codec.encode(text, **options).ids)

    def _find_stop_ids(self, folder: Path) -> tuple[int, ...]:
        found = [self._codec.token_to_id(self._special.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            ids = _optional_json(folder / name).get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return tuple(sorted({token for token in found if token is not None}))


def _load_codec(path: Path) -> tuple[Any, dict[str, None]]:
    """The library's tokenizer, and the arguments that keep it from padding or cutting a prompt."""
    require(
        path.is_file(),
        f"{path.parent} has no tokenizer.json; transformers' "
        "`AutoTokenizer.from_pretrained(...).save_pretrained(...)` writes one.",
    )
    try:
        codec: Any = tokenizers.Tokenizer.from_str(read_text(path))
    except Exception as error:  # The library raises the bare class.
        raise UsageError(f"cannot read {path} ({error}); restore the original file.") from error
    if hasattr(codec, "compile"):  # From tokenizers 1.0, only the compiled form encodes.
        return codec.compile(), {"padding": None, "truncation": None}
    codec.no_padding()
    codec.no_truncation()
    return codec, {}


def _load_template(folder: Path, settings: dict[str, Any]) -> jinja2.Template | None:
    file = folder / "chat_template.jinja"
    source = read_text(file) if file.is_file() else settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    try:
        return compile_template(source) if source else None
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(
            f"the chat template in {folder} is broken ({error}); repair it."
        ) from error


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
