"""A task with a chain of steps, and a small model that has learned it from a flawed teacher.

The prompt `3,1,4=` asks for the running sums modulo 5, `3,4,3`. A reply is right only if every step
is, so a method gains by finding which tokens were to blame.
"""

import json
from pathlib import Path

import jax
import numpy as np

import jaxrl4llm
from jaxrl4llm.models.model import describe_model
from jaxrl4llm.sharding.placement import place

BASE, DIGITS = 5, 8
REPLY_TOKENS = 2 * DIGITS
# The teacher slips now and then, and more often than not subtracts a 4 that it should add. Making
# the model surer of itself removes the first fault, and entrenches the second.
SLIP, HABIT = 0.08, 0.6
SPLITS = {"demonstrations": 40_000, "train": 4_000, "test": 512}
_SYMBOLS = [*map(str, range(BASE)), ",", "=", "</s>"]
_CONFIG = {
    "model_type": "llama",
    "vocab_size": len(_SYMBOLS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "rope_theta": 100.0,
    "eos_token_id": len(_SYMBOLS) - 1,
}


def write_data(folder: Path) -> None:
    """A file for each split. No prompt is in two of them."""
    random = np.random.RandomState(0)
    numbers = iter(random.permutation(BASE**DIGITS))
    for split, count in SPLITS.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for _ in range(count):
                digits = next(numbers) // BASE ** np.arange(DIGITS) % BASE
                added = _as_taught(digits, random) if split == "demonstrations" else digits
                row = {"prompt": _listed(digits) + "=", "answer": _listed(added.cumsum() % BASE)}
                print(json.dumps(row), file=file)


def pretrain(folder: Path, steps: int) -> Path:
    """Returns the run folder of the model that every method starts from."""
    if not (folder / "untrained").exists():
        write_untrained(folder)
    run = jaxrl4llm.train(
        Path(__file__).with_name("pretraining.gin"),
        model=folder / "untrained",
        data=folder / "demonstrations.jsonl",
        steps=steps,
        bindings=f"optax.warmup_cosine_decay_schedule.decay_steps = {steps + 21}",
        out=folder / "pretrained",
    )
    return run.path


def _as_taught(digits: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    habit = (digits == BASE - 1) & (random.rand(DIGITS) < HABIT)
    slips = (random.rand(DIGITS) < SLIP) * random.randint(1, BASE, DIGITS)
    return np.where(habit, -digits, digits) + slips


def _listed(digits: np.ndarray) -> str:
    return ",".join(map(str, digits))


def write_untrained(folder: Path) -> None:
    description = folder / "description"
    description.mkdir(exist_ok=True)
    vocabulary = {symbol: n for n, symbol in enumerate(_SYMBOLS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (description / "tokenizer.json").write_text(json.dumps(tokenizer))
    (description / "config.json").write_text(json.dumps(_CONFIG))
    model, random = describe_model(description, place()), np.random.RandomState(0)

    def initial(path: tuple[object, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        is_norm = "norm" in jax.tree_util.keystr(path)
        return np.ones(leaf.shape) if is_norm else random.normal(0, 0.06, leaf.shape)

    params = jax.tree.map_with_path(initial, model.decoder.shapes())
    jaxrl4llm.Policy(model, params).export(folder / "untrained")
