import json
import re

import huggingface_hub
import pytest
from safetensors.numpy import load_file

from jaxrl4llm.cli.main import main
from tests import tiny
from tests.support import ONE_DEVICE, as_arguments


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def test_recipes_lists_names_first(cli):
    status, out, _ = cli("recipes")
    assert status == 0
    names = """quickstart grpo dr_grpo dapo rloo reinforce_pp lite_ppo gspo cispo tis topr raft ppo
        decoupled_ppo asyppo attention_local attention_global attention_coupled palette sft dpo ipo
        simpo"""
    assert {line.split()[0] for line in out.splitlines()} == set(names.split())


def test_train_prints_results_and_progress_apart(cli, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli("train", "grpo", *as_arguments(flags), "lite_ppo")
    assert status == 0 and (tmp_path / "runs/lite_ppo-1/checkpoints/4").is_dir()
    assert re.match(r"Held-out reward: .* at step 0, .* at step 4\nRun folder: ", out)
    assert re.search(r"step 4/4  reward .* tokens/s  0:00:00 left", err)


def test_generate_and_export_agree(cli, finished, tmp_path):
    assert cli("export", finished.path, tmp_path, "--dtype", "float32")[0] == 0
    assert load_file(tmp_path / "model.safetensors").keys() == tiny.tensors(tiny.CONFIG).keys()
    options = ["--prompt", "hi", "--temperature", 0, "--max-new-tokens", 8, "--mesh", ONE_DEVICE]
    replies = [cli("generate", m, *options, "--json")[1] for m in (finished.path, tmp_path)]
    assert replies[0] == replies[1] != cli("generate", f"{finished.path}@2", *options, "--json")[1]
    reply = json.loads(replies[0])
    assert list(reply) == ["prompt_tokens", "tokens", "logp", "text", "finish"]
    assert reply["prompt_tokens"] == [tiny.BOS, *b"u:hi", tiny.END, *b"a:"]
    assert cli("generate", tmp_path, *options)[1] == reply["text"] + "\n"


def test_eval_scores_each_example_once(cli, flags, tmp_path):
    (tmp_path / "r.py").write_text("def f(answer):\n    print('noise')\n    return answer == '11'")
    options = ["--reward", f"{tmp_path}/r.py:f", "--samples", 3, "--max-new-tokens", 8, "--json"]
    _, out, _ = cli("eval", flags["model"], "--data", flags["eval_data"], *options)
    result = json.loads(out)
    assert (result["examples"], result["reward"]) == (5, 0.2)
    assert result["pass_at"] == {"1": 0.2, "2": 0.2, "3": 0.2}
    assert result["interval"][0] < 0.2 < result["interval"][1]


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("gpro", {}, "unknown recipe 'gpro'. Did you mean 'grpo'"),
        ("grpo", {"stepz": 3}, "Did you mean '--steps'"),
        ("grpo", {"steps": "many"}, "invalid int value"),
        ("grpo", {"model": None}, "pass --model"),
        ("grpo", {"model": "./no/such"}, "unknown model folder"),
        ("grpo", {"data": "task:word_problem"}, "Did you mean 'word_problems'"),
        ("grpo", {"data": "missing.jsonl"}, "unknown data file 'missing.jsonl'"),
        ("grpo", {"reward": "last_numbr"}, "Did you mean 'last_number'"),
        ("grpo", {"samples": 1}, "set --samples to 2 or more"),
        ("grpo", {"lr": "nan"}, "learning rate is nan"),
        ("grpo", {"dtype": "bf16"}, "bfloat16"),
        ("grpo", {"max_new_tokens": 243}, "line 3: the prompt has 14 tokens.*tokens to 242"),
        ("grpo", {"mesh": "data=4,tensor=4"}, "16 devices.*'data=2,fsdp=1,tensor=4'"),
        ("grpo", {"mesh": "tensr=2"}, "Did you mean 'tensor'"),
        ("grpo", {"mesh": "data=0"}, "positive size"),
        ("grpo", {"mesh": "tensor=5"}, "nearest that does is tensor=4"),
    ],
)
def test_a_mistake_exits_with_2_and_writes_nothing(cli, flags, tmp_path, recipe, changes, message):
    status, out, err = cli("train", recipe, *as_arguments(flags | changes), "--out", tmp_path / "r")
    assert (status, out) == (2, "") and re.search(message, err)
    assert not (tmp_path / "r").exists()


def test_a_row_without_the_rewards_column_is_refused(cli, flags, tmp_path):
    (tmp_path / "d.jsonl").write_text('{"prompt": "a", "answer": 1}\n{"prompt": "b", "anser": 1}')
    changes = {"data": tmp_path / "d.jsonl", "reward": "exact", "out": tmp_path / "r"}
    status, _, err = cli("train", "grpo", *as_arguments(flags | changes))
    assert status == 2 and "Did you mean 'anser'" in err and "line 2" in err


def test_a_mistyped_hub_model_gets_a_suggestion(cli, monkeypatch):
    def not_found(*args, **kwargs):
        raise huggingface_hub.errors.LocalEntryNotFoundError("404")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", not_found)
    status, _, err = cli("generate", "HuggingFaceTB/SmolLM2-135M-Instrct", "--prompt", "hi")
    assert status == 2 and "Did you mean 'HuggingFaceTB/SmolLM2-135M-Instruct'" in err


def test_a_failed_run_exits_with_1_and_a_rewards_text_stays_text(cli, flags, tmp_path):
    (tmp_path / "r.py").write_text("def f(): raise ValueError('[/bold] \\x1b[2J')")
    changes = {"reward": f"{tmp_path}/r.py:f", "out": tmp_path / "r"}
    status, _, err = cli("train", "grpo", *as_arguments(flags | changes))
    assert status == 1 and r"[/bold] \x1b[2J" in err and "\x1b" not in err
