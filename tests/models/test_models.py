"""Decoders against transformers' stored outputs, and the reading and writing of model folders."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrl4llm
from jaxrl4llm import Group, Request, Sampler, Sampling, UsageError, collate
from jaxrl4llm.algorithms import Algorithm
from jaxrl4llm.models.heads.logprobs import Chunking, logp_and_entropy
from jaxrl4llm.models.hf.config import parse_config
from jaxrl4llm.models.hf.export import export
from jaxrl4llm.models.params import unstack
from tests.reference.unpacked import unpacked_logp
from tests.support import ONE_DEVICE, ROOT, tiny
from tests.support.comparing import assert_trees_close, assert_trees_identical
from tests.support.learners import learner, reply

STORED = json.loads((ROOT / "tests/reference/transformers.json").read_text())
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMMED_LOGP = Algorithm([], lambda batch: batch.mask * 1.0, [lambda batch, outputs: outputs.logp])


def check_against_transformers(policy, stored):
    cases = stored["cases"]
    replies = [reply(c["prompt_tokens"], c["tokens"], c["temperature"]) for c in cases]
    batch = collate([Group.of([r], [0.0]) for r in replies])
    trainer = learner(policy.model, SUMMED_LOGP, row_length=64)
    got = trainer.logp(policy.params, batch)[batch.mask]
    np.testing.assert_allclose(got, np.ravel([case["logp"] for case in cases]), atol=2e-4)
    _, metrics = trainer.update(trainer.init(policy.params), batch)
    assert metrics["entropy"] == pytest.approx(np.mean([c["entropy"] for c in cases]), abs=1e-4)
    assert metrics["grad_norm"] == pytest.approx(stored["gradient_norm_of_summed_logp"], rel=1e-4)
    for case in cases:
        assert list(policy.model.encode(case["prompt"], 1)) == case["prompt_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logp_entropy_and_gradient_match_transformers(tmp_path, variant):
    folder = tiny.write_model(tmp_path, **tiny.VARIANTS[variant])
    check_against_transformers(jaxrl4llm.load(folder, mesh=ONE_DEVICE), STORED[variant])


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_the_config_that_transformers_saves_means_the_same(variant):
    ours = tiny.CONFIG | tiny.VARIANTS[variant]
    assert parse_config(STORED[variant]["config"]) == parse_config(ours)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "mesh"),
    [("gemma3", "fsdp=2,tensor=2"), ("qwen3", ONE_DEVICE), ("qwen3_moe", "expert=2,sequence=2")],
)
def test_windows_hold_in_the_cache_and_in_packed_rows(tmp_path, variant, mesh):
    policy = jaxrl4llm.load(tiny.write_model(tmp_path, **tiny.VARIANTS[variant]), mesh=mesh)
    sampler = Sampler(policy.model, replies=4, prompt_length=70, max_new_tokens=20)
    sampler.set_params(policy.params)
    replies = sampler.complete(Request((n,), tuple(range(70)), Sampling(20)) for n in range(4))
    batch = collate([Group.of(replies, [0] * 4)])
    dense = jax.jit(lambda params: unpacked_logp(policy.model.decoder, params, batch))
    whole = np.asarray(dense(policy.params))[batch.mask]
    packed = np.asarray(learner(policy.model).logp(policy.params, batch))
    assert_trees_close([batch.behavior_logp[batch.mask], packed[batch.mask]], [whole] * 2, 1e-4)


def test_a_token_that_only_the_tokenizer_has_is_refused(tmp_path):
    policy = jaxrl4llm.load(tiny.write_model(tmp_path, vocab_size=tiny.THINK), mesh=ONE_DEVICE)
    assert policy.model.decoder.token_count == tiny.THINK
    with pytest.raises(UsageError, match="no embedding for the token '<think>'"):
        policy.generate("<think>", max_new_tokens=1)


@pytest.mark.parity
def test_the_real_model_matches_transformers():
    check_against_transformers(jaxrl4llm.load(REAL_MODEL, mesh=ONE_DEVICE), STORED[REAL_MODEL])


@pytest.mark.parametrize("variant", ["plain", "untied_with_biases", "qwen2", "qwen3_moe", "gemma3"])
def test_export_returns_every_tensor_and_file(tmp_path, variant):
    source = tiny.write_model(tmp_path / "in", **tiny.VARIANTS[variant])
    folder = jaxrl4llm.load(source, mesh=ONE_DEVICE).export(tmp_path / "out")
    assert_trees_identical(*(load_file(f / "model.safetensors") for f in (folder, source)))
    assert {file.name for file in folder.iterdir()} == {file.name for file in source.iterdir()}
    generation = json.loads((folder / "generation_config.json").read_text())
    assert generation["eos_token_id"] == [tiny.EOS, tiny.END]


def test_sharded_bfloat16_files_load(policy, tmp_path):
    folder = export(policy.model, policy.params, tmp_path, dtype="bfloat16", shard_bytes=20_000)
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 1
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    loaded = jaxrl4llm.load(folder, mesh=ONE_DEVICE).params
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2**-7), loaded, policy.params)
    # The matrices are those that a run in bfloat16 samples with.
    decoder = policy.model.decoder
    sampled, exported = (
        unstack(decoder.config, each, "bfloat16") for each in (policy.params, loaded)
    )
    assert_trees_identical(exported["layers"][1]["qkv"], sampled["layers"][1]["qkv"])


def test_export_never_overwrites(policy, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="not empty"):
        policy.export(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_thetta": 1.0}, "'rope_thetta'. Did you mean 'rope_theta'"),
        ({"model_type": "mamba"}, "model_type 'mamba'.* gpt2, .*families.md"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"quantization_config": {"quant_method": "awq"}}, "the method 'awq'"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 30.0}, "softcapping"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "chooses 8 of 4 experts"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "'yarn'"),
        ({"rope_parameters": {"rope_type": "default", "beta": 1}}, "beta"),
        ({"num_hidden_layers": 1}, "tensor model.layers.1.* has no place"),
        ({"num_hidden_layers": 3}, "tensor model.layers.2.* is missing"),
        ({"intermediate_size": 64}, r"has shape \(32, 48\), not \(32, 64\)"),
        ({"vocab_size": 100}, "has 260 ids"),
    ],
)
def test_what_we_do_not_understand_is_refused(tmp_path, changes, message):
    (tiny.write_model(tmp_path) / "config.json").write_text(json.dumps(tiny.CONFIG | changes))
    with pytest.raises(UsageError, match=message):
        jaxrl4llm.load(tmp_path, mesh=ONE_DEVICE)


def test_a_tied_head_may_be_stored_twice_only_if_it_is_equal(policy, tmp_path):
    file, tensors = tiny.write_model(tmp_path) / "model.safetensors", tiny.tensors(tiny.CONFIG)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, file)
    assert_trees_identical(jaxrl4llm.load(tmp_path, mesh=ONE_DEVICE).params, policy.params)
    save_file(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, file)
    with pytest.raises(UsageError, match="lm_head"):
        jaxrl4llm.load(tmp_path, mesh=ONE_DEVICE)


def test_a_cut_off_download_is_named(tmp_path):
    file = tiny.write_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UsageError, match="download it again"):
        jaxrl4llm.load(tmp_path, mesh=ONE_DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chunking", "shards"),
    [
        (Chunking(272), 1),
        (Chunking(50, keep=True), 1),
        (Chunking(4, blocks=4), 1),
        (Chunking(50, blocks=4, keep=True), 1),
        (Chunking(100), 2),
    ],
)
def test_chunked_logits_equal_whole_ones(model_folder, chunking, shards):
    policy = jaxrl4llm.load(model_folder, mesh=f"tensor={shards}")
    hidden = jax.random.normal(jax.random.key(0), (1, 8, 32))
    targets = np.array([[-1, 0, 49, -1, 50, 136, -1, 259]])
    temperatures, real = np.linspace(0.6, 1.3, 8, dtype=np.float32)[None], targets >= 0

    def chunked(params, hidden):
        inputs = (hidden, targets, temperatures, chunking)
        return tuple(x[real] for x in logp_and_entropy(policy.model.decoder, params, *inputs))

    def whole(params, hidden):
        logits = hidden[real] @ params["embedding"][: tiny.TOKEN_COUNT].T
        logp = jax.nn.log_softmax(logits / temperatures[real][:, None])
        return logp[np.arange(5), targets[real]], -(jax.numpy.exp(logp) * logp).sum(-1)

    def with_gradients(function):
        values, pull = jax.vjp(function, policy.params, hidden)
        return values, pull((temperatures[real], -(temperatures[real] ** 2)))

    got, want = (jax.jit(with_gradients, static_argnums=0)(f) for f in (chunked, whole))
    assert_trees_close(got, want, atol=1e-5)
