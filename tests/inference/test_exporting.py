"""One adapter for several runs in a row, and what an export says of rounding."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxrl4llm
from jaxrl4llm import UsageError
from tests.reference.first_release_runs import train, unpack
from tests.support import ONE_DEVICE
from tests.support.comparing import assert_trees_close


@pytest.fixture
def old(tmp_path):
    return unpack(tmp_path)


def load(folder):
    return jaxrl4llm.load(folder, mesh=ONE_DEVICE)


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_adapter_makes_the_run(run, base, scratch):
    """As PEFT would merge it. It returns the adapter's settings."""
    folder, merged = run.export(scratch / "adapter", adapter=True), weights(base)
    settings = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")
    for name in merged:
        if (module := name.removesuffix(".weight")).endswith(tuple(settings["target_modules"])):
            b, a = (tensors.pop(f"base_model.model.{module}.lora_{side}.weight") for side in "BA")
            assert len(a) == settings["r"]
            merged[name] += settings["lora_alpha"] / settings["r"] * b @ a
    assert not tensors
    assert_trees_close(merged, weights(run.export(scratch / "whole")))
    return settings


@pytest.mark.slow
def test_three_stages_give_one_adapter_once_the_first_two_are_deleted(old, caplog):
    train(old, "third", "Updates.lora_alpha = 5.0", lora_rank=2, model=f"{old}/second@2")
    for name in ("first", "second"):
        shutil.rmtree(old / name)
    settings = assert_adapter_makes_the_run(load(old / "third"), old / "model", old)
    assert (settings["base_model_name_or_path"], settings["r"]) == (str(old / "model"), 7)
    assert "no published model" not in caplog.text


@pytest.mark.slow
def test_an_adapter_on_a_full_fine_tune_says_how_to_get_its_base(old, caplog):
    run = train(old, "third", lora_rank=2, model=old / "muon")
    base = load(old / "muon").export(old / "base")
    shutil.rmtree(old / "muon")
    assert_adapter_makes_the_run(run, base, old)
    assert f"jaxrl4llm export {old / 'muon'}@2 BASE" in caplog.text


def test_a_folder_without_the_earlier_adapters_needs_the_very_checkpoint(old):
    second = load(old / "second")
    assert assert_adapter_makes_the_run(second, old / "model", old)["r"] == 5
    shutil.rmtree(old / "first")
    with pytest.raises(UsageError, match=r"first@2, which is gone.*leave out --adapter"):
        second.export(old / "a", adapter=True)
    shutil.copytree(old / "muon", old / "first")
    with pytest.raises(UsageError, match="other weights"):
        second.export(old / "a", adapter=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_export_says_how_much_of_training_its_rounding_loses(old, dtype, caplog):
    run, start = load(old / "muon"), weights(old / "model")
    first, trained = load(old / "model").params, run.params
    run.params = jax.tree.map(lambda a, b: a + (b - a) * 100, first, trained)
    run.export(old / "large", dtype=dtype)
    assert "rounding" not in caplog.text

    run.params = jax.tree.map(lambda a, b: a + (b - a) / 200, first, trained)
    exact, rounded = (weights(run.export(old / kind, dtype=kind)) for kind in ("float32", dtype))
    before = weights(load(old / "model").export(old / "before", dtype=dtype))
    start, before, exact, rounded = (
        np.concatenate([one[name].ravel() for name in start], dtype=np.float32)
        for one in (start, before, exact, rounded)
    )
    change, kept = exact - start, rounded - before
    want = np.mean(kept[change != 0] == 0), np.linalg.norm(kept - change) / np.linalg.norm(change)
    (message,) = [one for one in caplog.messages if "rounding" in one]
    assert list(map(int, re.findall(r"(\d+)%", message))) == pytest.approx(
        100 * np.array(want), abs=0.51
    )
    assert "leave out --dtype" in message

    shutil.rmtree(old / "model")
    run.export(old / "unmeasured", dtype=dtype)
    assert "not measured" in caplog.text
