"""Sampling and an update in 16 bits, against float32. An accelerator uses its kernels here."""

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from safetensors.numpy import save_file

import jaxrl4llm
from jaxrl4llm import Group, Request, Rollout, Sampler, Sampling, collate
from tests.support import ONE_DEVICE, tiny
from tests.support.learners import learner

pytestmark = pytest.mark.slow
# Heads and matrices that every kernel takes.
SIZES = {"hidden_size": 128, "head_dim": 64, "max_position_embeddings": 4096}
MIXTURE = {"use_sliding_window": False, "moe_intermediate_size": 64, "num_experts_per_tok": 8}
# A long prompt is packed as a tree, and long replies as whole sequences.
TREE, WHOLE = (700, 60), (20, 1100)
CASES = {
    "tree": ("llama3", {}, "bfloat16", TREE),
    "whole": ("llama3", {}, "bfloat16", WHOLE),
    "tree_float16": ("qwen2", {}, "float16", TREE),
    "whole_float16": ("qwen2", {}, "float16", WHOLE),
    "window": ("gemma3", {"sliding_window": 100, "query_pre_attn_scalar": 64}, "bfloat16", WHOLE),
    # Every expert is chosen, or rounding would route the two types apart.
    "experts": ("qwen3_moe", MIXTURE, "bfloat16", TREE),
}


def write_model(folder, family, changes):
    settings = tiny.VARIANTS[family] | SIZES | changes
    tiny.write_model(folder, **settings)
    # At this width, the usual weights would make attention so sharp that rounding decides it.
    tensors = tiny.tensors(tiny.CONFIG | settings)
    smaller = {name: x / 3 if x.ndim == 2 else x for name, x in tensors.items()}
    save_file(smaller, folder / "model.safetensors")
    return folder


def sampled_groups(policy, length, budget):
    """Samples two ragged groups, in a cache so small that pages are used again."""
    prompts = np.random.default_rng(0).integers(256, size=(2, length)).tolist()
    requests = [
        Request((group, n), tuple(prompt[: length - 7 * group]), Sampling(budget // (n + 1)))
        for group, prompt in enumerate(prompts)
        for n in range(4)
    ]
    sizes = {"replies": 8, "prompt_length": length, "max_new_tokens": budget}
    sampler = Sampler(policy.model, **sizes, rollout=Rollout(cache_tokens=length + budget))
    sampler.set_params(policy.params)
    replies = sampler.complete(requests)
    return [Group.of(replies[start : start + 4], [0.0, 1.0, 3.0, 2.0]) for start in (0, 4)]


def gradient(trainer, params, batch):
    state, _ = trainer.update(trainer.init(params), batch)
    return np.asarray(ravel_pytree(optax.tree.sub(params, state.params))[0])


@pytest.mark.parametrize("case", list(CASES)[:1] if jax.default_backend() == "cpu" else CASES)
def test_log_probabilities_and_the_gradient_are_those_of_float32(tmp_path, caplog, case):
    family, changes, dtype, lengths = CASES[case]
    folder = write_model(tmp_path, family, changes)
    narrow, exact = (jaxrl4llm.load(folder, mesh=ONE_DEVICE, dtype=t) for t in (dtype, "float32"))
    batch = collate(sampled_groups(narrow, *lengths))
    tried, reference = learner(narrow.model), learner(exact.model)

    wanted = reference.logp(exact.params, batch)
    for logp in batch.behavior_logp, tried.logp(narrow.params, batch):
        errors = np.abs(logp - wanted)[batch.mask]
        assert errors.mean() < 0.02
        assert errors.max() < 0.1
    got, wanted = gradient(tried, narrow.params, batch), gradient(reference, exact.params, batch)
    assert np.linalg.norm(got - wanted) < 0.05 * np.linalg.norm(wanted)
    assert "failed its check" not in caplog.text
