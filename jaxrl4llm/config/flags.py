"""The flags of `train`, each shorthand for a binding."""

from typing import NamedTuple


class Flag(NamedTuple):
    binding: str
    type: type
    help: str


FLAGS = {
    "model": Flag("Run.model", str, "a Hugging Face id or folder, or a run folder"),
    "data": Flag("Run.data", str, "a JSON Lines file, or task:NAME"),
    "eval_data": Flag("Evaluation.data", str, "held-out data"),
    "reward": Flag("Run.reward", str, "last_number, exact, or file.py:function"),
    "out": Flag("Run.out", str, "the run folder; one that exists is resumed"),
    "steps": Flag("Run.steps", int, "rollout batches to train on"),
    "prompts": Flag("Run.prompts", int, "prompts in a step"),
    "samples": Flag("Run.samples", int, "replies to each prompt"),
    "max_new_tokens": Flag("Sampling.max_new_tokens", int, "the most tokens in a reply"),
    "lr": Flag("learning_rate", float, "the learning rate"),
    "temperature": Flag("Sampling.temperature", float, "the sampling temperature"),
    "seed": Flag("Run.seed", int, "orders the data and drives sampling"),
    "dtype": Flag("Run.dtype", str, "float32 or bfloat16, for computation"),
    "mesh": Flag("Run.mesh", str, "such as data=2,fsdp=2,tensor=2"),
    "critic": Flag("Critics.model", str, "the model that critics start from; by default --model"),
    "save_every": Flag("Run.save_every", int, "steps between checkpoints"),
    "eval_every": Flag("Evaluation.every", int, "steps between evaluations; 0 for none"),
}
