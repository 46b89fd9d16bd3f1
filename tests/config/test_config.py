"""Recipes, flags and bindings: how they layer, what is recorded, and how mistakes are named."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl4llm
from jaxrl4llm import UsageError, algorithms
from jaxrl4llm.config.build import build_run
from jaxrl4llm.config.recipes import shipped, summary
from jaxrl4llm.learner.analysis.needs import find_needs
from jaxrl4llm.training.plugins import apply_plugins


def first_change(run):
    """What the run's optimiser does with a gradient of 1."""
    optimizer, one = run.updates.optimizer, jnp.ones(1)
    return float(optimizer.update(one, optimizer.init(one), one)[0][0])


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped())
def test_every_recipe_builds_and_its_record_repeats_it(name, tmp_path):
    run, recorded = build_run([name], {})
    needs = find_needs(run.algorithm)
    with_other_terms = ("asyppo", "dpo", "ipo", "sft", "simpo", "distill", "reward_model")
    assert needs.skips_ties == (name not in with_other_terms and "think_j" not in name)
    assert needs.reference == (name in ("dpo", "ipo", "think_j_offline", "think_j_online"))
    assert summary(shipped()[name]).endswith(".")
    (tmp_path / "config.gin").write_text(recorded.text)
    assert build_run([str(tmp_path / "config.gin")], {})[1].text == recorded.text


def test_layers_then_flags_then_bindings():
    flags = {"steps": np.int64(7), "seed": 1}
    run, recorded = build_run(["quickstart", "grpo"], flags, ["Run.seed=2"])
    assert (run.steps, run.seed, run.samples) == (7, 2, 8)
    assert [stage.func for stage in run.algorithm.credit] == [algorithms.normalized]
    assert first_change(run) == pytest.approx(-2.2e-5, rel=1e-4)
    assert "Run.steps = 7\n" in recorded.text and "ppo_clip.clip_high = 0.2\n" in recorded.text


def test_built_functions_keep_their_settings_when_gin_moves_on():
    first, _ = build_run(["grpo"], {}, ["ppo_clip.clip_high = 0.28"])
    second, _ = build_run(["grpo"], {})
    assert first.algorithm.terms[0].keywords == {"clip_high": 0.28}
    assert second.algorithm.terms[0].keywords == {}


@pytest.mark.parametrize(
    ("bindings", "change"),
    [
        (["Updates.optimizer = @optax.sgd()"], -0.5),
        (["Updates.optimizer = @lion()", "optax.lion.weight_decay = 1.0"], -1.0),
        (
            [
                "Updates.optimizer = @chain()",
                "chain.transforms = [@clip(), @sgd()]",
                "clip.max_delta = 0.1",
            ],
            -0.05,
        ),
        (
            [
                "adamw.learning_rate = @optax.linear_schedule()",
                "linear_schedule.init_value = %learning_rate",
                "linear_schedule.end_value = 0.0",
                "linear_schedule.transition_steps = 9",
            ],
            -0.5,
        ),
    ],
)
def test_any_optax_optimiser_or_schedule_takes_the_lr_flag(bindings, change, tmp_path):
    run, recorded = build_run(["grpo"], {"lr": 0.5}, bindings)
    assert first_change(run) == pytest.approx(change, rel=1e-4)
    (tmp_path / "config.gin").write_text(recorded.text)
    assert first_change(build_run([str(tmp_path / "config.gin")], {})[0]) == first_change(run)


def test_a_users_recipe_imports_and_includes_what_lies_beside_it(tmp_path):
    (tmp_path / "my_paper.py").write_text(
        "import jaxrl4llm\n"
        "@jaxrl4llm.register\n"
        "def scaled(batch, outputs, *, by: float = 1.0): return by * outputs.logp\n"
    )
    (tmp_path / "base.gin").write_text("include 'grpo'\nimport my_paper\n")
    text = "include 'base.gin'\r\nAlgorithm.terms = [@scaled()]\r\nscaled.by = 3\r\n"
    (tmp_path / "mine.gin").write_bytes(text.encode("utf-8-sig"))
    run, recorded = build_run([str(tmp_path / "mine.gin")], {})
    assert run.algorithm.terms[0].keywords == {"by": 3}
    (elsewhere := tmp_path / "run" / "config.gin").parent.mkdir()
    elsewhere.write_text(recorded.text)
    sys.path.remove(str(tmp_path))
    del sys.modules["my_paper"]
    assert build_run([str(elsewhere)], {})[1].text == recorded.text
    assert "import my_paper" in build_run(["grpo"], {}, ["Algorithm.terms = [@scaled()]"])[1].text
    assert build_run([str(tmp_path / "mine.gin"), "grpo"], {})[0].algorithm.terms[0].keywords == {}


def test_a_notebook_may_register_a_name_again():
    for value in (1, 2):

        @jaxrl4llm.register
        def cell(completion, *, points=value):
            return points

        assert build_run(["grpo"], {}, ["Run.reward = @cell()"])[0].reward("") == value


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Run.stepz = 3", "Did you mean 'Run.steps'"),
        ("Runn.steps = 3", "Did you mean 'Run'"),
        ("Run.temperature = 3", "Choices: Evaluation.temperature, Sampling.temperature"),
        ("Run.steps = '3'", "Run.steps is '3'; it must be a whole number"),
        ("Run.steps = True", "must be a whole number"),
        ("Run.steps = 0", "Run.steps is 0; set it to 1 or more"),
        ("Run.model = gpt", "text in quotes"),
        ("Run.steps = [", "cannot read"),
        ("Run.steps", "cannot read"),
        ("Sampling.top_p = 0", "top_p is 0"),
        ("Sampling.temperature = 0", "would all be the same"),
        ("Updates.minibatches = 99", "whole groups and a step has 8; lower it"),
        ("kl_penalty.estimator = 'k4'", "one of 'k1'"),
        ("learning_rat = 0.1", "unused setting 'learning_rat'. Did you mean 'learning_rate'"),
        ("learning_rate = -1", "the learning rate is -1"),
        ("evall/Sampling.temperature = 0.5", "unused setting 'evall/Sampling.temperature'"),
        ("gae.lam = 0.1", "Nothing in this run reads it"),
        ("Run.steps = %step", "unknown macro '%step'"),
        ("Algorithm.weights = @token_mean", r"write @token_mean\(\)"),
        ("Algorithm.weights = @tokn_mean()", "Did you mean 'token_mean'"),
        ("Algorithm.terms = @ppo_clip()", "must be a list"),
        ("Updates.optimizer = @optax.adamww()", "Did you mean 'optax.adamw'"),
        ("adamw.b1 = 'high'", "cannot make an update"),
        ("adamw.learning_rate = @linear_schedule()", "linear_schedule.init_value is not set"),
    ],
)
def test_a_mistaken_binding_is_named(binding, message):
    with pytest.raises(UsageError, match=message):
        build_run(["grpo"], {}, [binding])


def test_a_mistake_in_a_file_has_its_line(tmp_path):
    (tmp_path / "my.gin").write_text("Run.steps = 2\n\nRun.sample = 4\n")
    with pytest.raises(UsageError, match=r"my.gin, line 3: unknown setting 'Run.sample'"):
        build_run(["grpo", str(tmp_path / "my.gin")], {})


@pytest.mark.parametrize(
    "flags, binding, command",
    [
        ({}, r"Chat.system = 'Use \boxed{}.'", "boxed"),
        ({}, r"Reading.template = '{prompt} as a \frac'", "frac"),
        ({}, r"Sampling.stop_strings = ['a \times']", "times"),
        ({"template": "{prompt} \boxed{}"}, "", "boxed"),
        ({"reward": r"format(pattern='\bdone')"}, "", "b"),
    ],
)
def test_a_backslash_that_became_a_control_character_is_refused(flags, binding, command):
    with pytest.raises(UsageError, match=rf"write \\\\{command}, or put an r"):
        build_run(["grpo"], flags, [binding])


def test_raw_text_and_real_newlines_are_kept():
    lines = [r"Chat.system = r'\boxed{}'", r"Reading.template = '{prompt}\nthen\tthe end'"]
    run = build_run(["grpo"], {}, lines)[0]
    assert (run.chat.system, run.reading.template) == ("\\boxed{}", "{prompt}\nthen\tthe end")


def test_a_resumed_run_keeps_a_default_that_has_changed_since(monkeypatch):
    def recorded(*bindings):
        return build_run(["attention_coupled", "palette"], {}, bindings)[1].values

    names = "Palette.length", "attention_credit.signs", "attention_scores.farthest"
    assert list(map(recorded().get, names)) == ["1", "'both'", "100"]
    old = {"Palette.length": "8", "attention_scores.farthest": "50"}
    monkeypatch.setattr("jaxrl4llm.config.build._resumed_settings", lambda: old)
    assert list(map(recorded().get, names)) == ["8", "'positive'", "50"]
    assert list(map(recorded().get, ("Palette.warm_up", "Palette.min_wins"))) == ["10", "0.0"]
    assert build_run(["flash"], {}, [])[0].schedule.warm_up == 0
    assert recorded("Palette.length = 2")["Palette.length"] == "2"


def test_a_resumed_run_does_not_take_up_what_a_shipped_recipe_has_gained_since(monkeypatch):
    def recorded():
        names = "importance_weights.clip", "mask_by_agreement.agreed", "Critics.head_rate"
        return list(map(build_run(["asyppo", "flash"], {}, [])[1].values.get, names))

    assert recorded() == ["0.2", "0.0", "0.3"]
    monkeypatch.setattr("jaxrl4llm.config.build._resumed_settings", lambda: {"Run.seed": "0"})
    assert recorded() == ["None", "0.2", "None"]


@pytest.mark.parametrize("recipes", [["flash", "ppo_ewma"], ["ppo_ewma", "flash"]])
def test_ppo_ewma_turns_off_a_schedules_clip_and_keeps_its_cap(recipes):
    run = apply_plugins(build_run(recipes, {}, ["importance_weights.cap = 3.0"])[0])
    assert run.algorithm.correction.keywords == {"cap": 3.0, "clip": None}
