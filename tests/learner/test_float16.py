"""float16 and its loss scale, against float32."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxrl4llm
from jaxrl4llm import RunFailed, UsageError, collate
from jaxrl4llm.algorithms import token_mean
from jaxrl4llm.learner.optimization.loss_scale import LossScale
from tests.accelerator import only_on_cpu
from tests.support import ONE_DEVICE, SHORT_ROWS
from tests.support.comparing import assert_trees_identical, without_timing
from tests.support.files import read_lines
from tests.support.learners import GRPO, learner, random_groups

BATCH = collate(random_groups())


def with_weights_times(factor):
    return replace(GRPO, weights=lambda batch: factor * token_mean(batch))


def gradient(trainer, params, factor):
    """Returns the gradient over `factor` as one vector, and the metrics."""
    state, metrics = trainer.update(trainer.init(params), BATCH, rate_factor=1 / factor)
    changes = jax.tree.map(np.subtract, params, state.params)
    return np.concatenate([change.ravel() for change in jax.tree.leaves(changes)]), metrics


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.slow
def test_the_scale_saves_a_small_gradient_and_falls_for_a_large_one(policy, model_folder):
    model = jaxrl4llm.load(model_folder, mesh=ONE_DEVICE, dtype="float16").model
    want, _ = gradient(learner(policy.model, row_length=64), policy.params, 1.0)

    small = learner(model, with_weights_times(2**-16), row_length=64)
    got, metrics = gradient(small, policy.params, 2**-16)
    assert error(got, want) < 0.02 and metrics["loss_scale"] == 2**16
    small.loss_scales()["policy"].value = 1.0
    assert error(gradient(small, policy.params, 2**-16)[0], want) > 0.2

    got, metrics = gradient(
        learner(model, with_weights_times(2**12), row_length=64), policy.params, 2**12
    )
    assert error(got, want) < 0.02
    assert (metrics["updates"], metrics["skipped_updates"]) == (1, 0) and metrics[
        "loss_scale"
    ] < 2**16

    hopeless = learner(model, with_weights_times(2.0**40), row_length=64)
    got, metrics = gradient(hopeless, policy.params, 2.0**40)
    assert not got.any() and (metrics["updates"], metrics["skipped_updates"]) == (0, 1)
    assert hopeless.loss_scales()["policy"].value == 2**16


def test_the_scale_doubles_after_25_finite_updates_in_a_row():
    scale = LossScale(2.0**10, finite_updates=24)
    assert scale.lower() and scale.value == 2**6
    for _ in range(24):
        scale.count_finite_update()
    assert scale.value == 2**6
    scale.count_finite_update()
    assert scale == LossScale(2.0**7, 0)


@pytest.mark.slow
@only_on_cpu("a GPU sums gradients in no fixed order")
def test_a_run_resumes_with_its_scale(flags, tmp_path):
    def train(name, steps):
        changes = {"dtype": "float16", "steps": steps, "eval_every": 0, "out": tmp_path / name}
        return jaxrl4llm.train("grpo", **flags | changes, bindings=SHORT_ROWS)

    whole, _, resumed = train("whole", 3), train("parts", 2), train("parts", 3)
    assert without_timing(resumed.metrics) == without_timing(whole.metrics)
    assert_trees_identical(resumed.params, whole.params)
    saved = json.loads((tmp_path / "parts/checkpoints/3/progress/metadata").read_text())
    scale = {"value": whole.metrics[-1]["loss_scale"], "finite_updates": 3}
    assert saved["loss_scales"] == {"policy": scale}


@pytest.mark.slow
def test_activations_beyond_float16_stop_the_run_with_that_cause(policy, flags, tmp_path):
    layers = policy.params["layers"]
    large = {name: {"kernel": 1e4 * layers[name]["kernel"]} for name in ("gate", "up")}
    folder = jaxrl4llm.Policy(policy.model, policy.params | {"layers": layers | large}).export(
        tmp_path / "model"
    )
    changes = {"model": folder, "dtype": "float16", "eval_every": 0, "out": tmp_path / "run"}
    with pytest.raises(RunFailed, match=r"3 steps in a row.*float16.*--dtype"):
        jaxrl4llm.train("grpo", **flags | changes, bindings=SHORT_ROWS)
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [(line["updates"], line["skipped_updates"]) for line in lines] == [(0, 1)] * 3

    loaded, advice = jaxrl4llm.load(folder, mesh=ONE_DEVICE, dtype="float16"), "--dtype float32"
    with pytest.raises(UsageError, match=advice):
        loaded.generate("hi", max_new_tokens=4)
    with pytest.raises(UsageError, match=advice):
        loaded.evaluate(flags["data"], reward=flags["reward"], max_new_tokens=4, examples=2)
