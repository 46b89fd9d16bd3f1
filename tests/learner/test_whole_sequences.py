"""The choice between prefix trees and rows of whole sequences, and the update on the latter."""

from functools import partial

import optax
import pytest

from jaxrl4llm import BatchShape, Group, Learner, Updates, collate, load
from jaxrl4llm.algorithms import (
    Algorithm,
    distill,
    normalized,
    ppo_clip,
    teacher_divergence,
    token_mean,
)
from jaxrl4llm.learner.packing import layouts
from jaxrl4llm.learner.packing.sharing import RowShape, Workload, tree_flops, whole_flops
from jaxrl4llm.models.attention.fused import causal_cudnn
from jaxrl4llm.models.attention.packed import FUSED_KERNELS
from jaxrl4llm.models.spec import read_model_spec
from jaxrl4llm.sharding.placement import place
from tests.reference.packed_cudnn import stand_in_for_cudnn
from tests.support import ONE_DEVICE, ROOT, tiny
from tests.support.comparing import assert_trees_close
from tests.support.learners import random_groups, reply


@pytest.mark.parametrize(
    ("prompt", "budget", "kind", "whole"),
    [
        (512, 8192, "gpu", True),
        (512, 8192, "tpu", True),
        (32, 1024, "gpu", True),
        (32, 1024, "tpu", False),  # Splash would visit mostly blocks between sequences.
        (4096, 256, "gpu", False),
        (4096, 256, "tpu", False),
        (8, 32, "gpu", False),  # A row could not be filled with so few sequences.
    ],
)
def test_whole_sequences_cost_less_where_replies_dwarf_prompts(prompt, budget, kind, whole):
    decoder = read_model_spec(
        ROOT / "benchmarks/shapes/qwen3-1.7b", place(ONE_DEVICE), None
    ).decoder
    work, length = Workload(prompt, budget, 8), max(prompt + budget, 8192)
    tree = tree_flops(decoder, work, RowShape(length, length // 16), 512)
    assert (whole_flops(decoder, work, RowShape(length, length // 256), kind) < tree) == whole


@pytest.mark.parametrize(("whole", "length"), [(True, 2 * (512 + 4096)), (False, 512 + 2 * 4096)])
def test_an_accelerators_row_is_filled_by_replies_that_use_their_budget(
    policy, monkeypatch, whole, length
):
    monkeypatch.setattr(layouts, "on_cpu", lambda mesh: False)
    monkeypatch.setattr(layouts, "prefers_whole_sequences", lambda *_: whole)
    batch = collate([Group.of([reply([1] * 512, [2] * 4096, budget=4096)] * 8, [0.0] * 8)])
    first = layouts.layout_options(policy.model.decoder, Updates(optax.sgd(1.0)), batch)[0]
    assert first.length == length


@pytest.mark.slow
@pytest.mark.parametrize("has_teacher", [False, True])
def test_rows_of_whole_sequences_give_the_update_of_trees(
    policy, monkeypatch, tmp_path, has_teacher
):
    algorithm, teacher = Algorithm([normalized], token_mean, [ppo_clip]), None
    if has_teacher:  # Its sliding window does not suit the fused kernel.
        algorithm = Algorithm([], token_mean, [distill], divergence=teacher_divergence)
        teacher = load(tiny.write_model(tmp_path, **tiny.VARIANTS["mistral"]), mesh=ONE_DEVICE)
    stand_in_for_cudnn(monkeypatch)
    monkeypatch.setitem(FUSED_KERNELS, "cpu", causal_cudnn)
    monkeypatch.setattr("jaxrl4llm.learner.packing.layouts._TOKENS_PER_SEGMENT", 48)
    shape = BatchShape(groups=4, rows=16, prompt_length=24, reply_length=40)
    batch, found = collate(random_groups(), shape), []
    updates = Updates(optax.sgd(1.0), row_length=192)
    for whole in (False, True):
        choice = partial(lambda whole, *_: whole, whole)
        monkeypatch.setattr("jaxrl4llm.learner.packing.layouts.prefers_whole_sequences", choice)
        trainer = Learner(policy.model, algorithm, updates, teacher=teacher)
        assert trainer.prepare(shape).segments == (5 if whole else 0)
        state, metrics = trainer.update(trainer.init(policy.params), batch)
        found.append((state.params, metrics))
    assert_trees_close(*found)
