"""Builders and comparisons that several test files share."""

import json
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import optax

from jaxrl4llm import (
    Completion,
    Group,
    Learner,
    Request,
    Sampling,
    Updates,
)
from jaxrl4llm.algorithms import Algorithm, group_normalized, ppo_clip, token_mean

ROOT = Path(__file__).parent.parent
ONE_DEVICE = "data=1"
GRPO = Algorithm([group_normalized], token_mean, [ppo_clip])


def write_data(path, numbers):
    rows = [{"prompt": f"{n} + {'1' * (n % 4 + 1)}?", "answer": str(n)} for n in numbers]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_arguments(flags):
    pairs = [(f"--{k.replace('_', '-')}", str(v)) for k, v in flags.items() if v is not None]
    return [word for pair in pairs for word in pair]


def learner(model, algorithm=GRPO, **updates):
    """With plain SGD at rate 1 by default, so that a step's change is minus its gradient."""
    defaults = {"optimizer": optax.sgd(1.0), "max_grad_norm": None}
    return Learner(model, algorithm, Updates(**defaults | updates))


def reply(prompt, tokens, temperature=1.0, budget=40):
    request = Request((0,), tuple(prompt), Sampling(budget, temperature))
    return Completion(request, tuple(tokens), (0.0,) * len(tokens), (0,) * len(tokens), "length")


def random_groups(seed=0, sizes=(4, 3, 5, 4), prompt_lengths=(1, 9, 24, 17)):
    """Ragged groups of made-up replies, each group at a temperature of its own."""
    random = np.random.default_rng(seed)

    def tokens(count):
        return random.integers(0, 260, count).tolist()

    groups = []
    for size, length in zip(sizes, prompt_lengths, strict=True):
        prompt, temperature = tokens(length), random.uniform(0.6, 1.3)
        replies = [reply(prompt, tokens(random.integers(1, 41)), temperature) for _ in range(size)]
        groups.append(Group.of(replies, random.normal(size=size).tolist()))
    return groups


def assert_trees_close(got, want, atol=2e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=1e-4), got, want)


def assert_trees_identical(got, want):
    jax.tree.map(np.testing.assert_array_equal, got, want)


def without_timing(metrics):
    return [{k: v for k, v in step.items() if "seconds" not in k} for step in metrics]


@contextmanager
def compilations():
    """Collects the name of each program that is lowered, even if a cache then supplies it."""
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
