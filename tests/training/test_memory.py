"""Memory that takes turns, `--memory-gib`, and what a refusal suggests."""

import os
import re

import jax
import optax
import pytest

import jaxrl4llm
from jaxrl4llm import UsageError, collate
from jaxrl4llm.api import check
from jaxrl4llm.learner import learner as learner_module
from jaxrl4llm.learner.optimization.offload import HOST
from jaxrl4llm.sharding import gpu_pool
from jaxrl4llm.sharding.memory import GIB
from tests.accelerator import only_on_cpu
from tests.support import ONE_DEVICE, SHORT_ROWS, tiny
from tests.support.comparing import assert_trees_close
from tests.support.learners import learner, random_groups

BATCH = collate(random_groups())
OPTIMIZERS = {
    "adamw": optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.01, 0, 4))
    ),
    "muon": optax.contrib.muon(0.01),
}


def bytes_by_place(tree):
    leaves = jax.tree.leaves(tree)
    on_host = sum(leaf.nbytes for leaf in leaves if leaf.sharding.memory_kind == HOST)
    return on_host, sum(leaf.nbytes for leaf in leaves) - on_host


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), [("adamw", "fsdp=2,tensor=2"), ("muon", ONE_DEVICE)])
@pytest.mark.usefixtures("exact_products")
def test_an_offloaded_optimiser_makes_the_same_updates(model_folder, name, mesh):
    loaded, states = jaxrl4llm.load(model_folder, mesh=mesh), []
    for offload in (False, True):
        trainer = learner(loaded.model, optimizer=OPTIMIZERS[name], offload=offload, row_length=64)
        state = trainer.init(loaded.params)
        for _ in range(2):
            state, _ = trainer.update(state, BATCH)
        states.append(state)
    assert_trees_close(*jax.device_get([state[:2] for state in states]), atol=1e-5)
    on_host, on_device = bytes_by_place(states[1].opt_state)
    assert on_host >= bytes_by_place(loaded.params)[1] and on_device < 1000


def test_an_optimiser_that_cannot_be_split_is_not_offloaded(policy):
    with pytest.raises(UsageError, match="cannot be split by weight"):
        learner(policy.model, optimizer=optax.apply_if_finite(optax.adam(0.1), 3), offload=True)


@pytest.mark.slow
def test_a_run_resumes_with_its_optimiser_on_the_host_and_off_it(flags, finished, tmp_path):
    for steps, offload in ((1, False), (2, True), (4, False)):
        changes = {"steps": steps, "out": tmp_path, "bindings": f"Updates.offload = {offload}"}
        run = jaxrl4llm.train("grpo", **flags | changes)
    assert_trees_close(run.params, finished.params, atol=1e-5)


@pytest.mark.slow
def test_the_samplers_weights_are_gone_during_an_update_and_counted_so(
    flags, tmp_path, monkeypatch
):
    seen, update = [], learner_module.Learner.update

    def copies():
        return sum(
            array.shape == (tiny.CONFIG["vocab_size"], tiny.CONFIG["hidden_size"])
            for array in jax.live_arrays()
        )

    def counting(*inputs, **options):
        seen.append(copies())
        return update(*inputs, **options)

    monkeypatch.setattr(learner_module.Learner, "update", counting)
    changes = {"steps": 1, "eval_every": 0, "on_log": lambda *_: seen.append(copies())}
    budget = jaxrl4llm.train("grpo", **flags | changes, out=tmp_path).model.placement.memory
    assert seen[1] == seen[0] + 1
    assert "sampler's weights" not in budget.held
    assert budget.phases["publishing"].size >= budget.held["weights"].size


@pytest.mark.slow
@only_on_cpu("a GPU's limit must leave room for CUDA")
def test_a_refusal_comes_before_the_weights_and_names_the_least_change_that_fits(
    flags, tmp_path, monkeypatch
):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6}
    options = flags | {
        "model": tiny.write_model(tmp_path / "model", **sizes),
        "out": tmp_path / "run",
    }
    options |= {"bindings": [SHORT_ROWS, "Updates.remat = True"]}
    lines = check("grpo", **options, lora_rank=16, base_dtype="int8")
    peak = next(
        float(found[1]) for line in lines if (found := re.match(r"Predicted peak.*?: (\S+)", line))
    )
    monkeypatch.setattr("jaxrl4llm.checkpoint.model_source.read_weights", None)
    with pytest.raises(
        UsageError, match=r"weights 0.0\d, optimiser.*--memory-gib leaves"
    ) as refusal:
        jaxrl4llm.train("grpo", **options, memory_gib=(peak + 0.006) / 0.97)
    assert str(refusal.value).endswith("It would fit with --lora-rank 16 --base-dtype int8.")


@pytest.mark.parametrize(
    ("limit", "theirs", "share"), [(None, None, 0.9), (4.5, None, 0.25), (4.5, "0.1", 0.1)]
)
@only_on_cpu("a real GPU's share is set already")
def test_jax_is_told_to_take_no_more_of_a_gpu_than_the_limit(
    tmp_path, monkeypatch, limit, theirs, share
):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 8192\necho 16384\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variable = "XLA_PYTHON_CLIENT_MEM_FRACTION" if theirs else "XLA_CLIENT_MEM_FRACTION"
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(variable, theirs or "")
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "1")
    gpu_pool.size_pool(limit and limit * GIB)
    assert {k: float(v) for k, v in os.environ.items() if "FRACTION" in k} == {variable: share}
