"""Users' Linen and NNX models, in the pure functions and in `train`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrl4llm
from jaxrl4llm import Request, Sampler, Sampling, UsageError, collate, losses
from jaxrl4llm import functional as F
from jaxrl4llm.algorithms import Algorithm, dpo, pair_up, seq_mean_token_mean
from tests.functional import flax_models
from tests.functional.flax_models import (
    MODULES,
    SETTINGS,
    SIZE,
    STOP,
    Recurrent,
    Transformer,
    plain_logits,
)
from tests.support import ONE_DEVICE
from tests.support.comparing import assert_trees_close, assert_trees_identical, without_timing
from tests.support.learners import learner, reply

pytestmark = pytest.mark.usefixtures("exact_products")
KINDS = pytest.mark.parametrize("kind", MODULES)
ROWS = [{"prompt": f"{a}{b}=", "answer": (b + 1) % 5} for a in range(5) for b in range(5)]


def plain_logp(kind, params, prompt, tokens):
    logits = plain_logits(kind, params, jnp.array([[*prompt, *tokens[:-1]]]))[0, len(prompt) - 1 :]
    return jax.nn.log_softmax(logits)[np.arange(len(tokens)), np.array(tokens)]


@KINDS
@pytest.mark.slow
def test_sampling_and_scoring_give_the_modules_own_logp(own, kind):
    model, params = own(kind)
    prompts, prompt_mask = F.pad([[1], [2, 3, 4, 0, 1], [3, 3], [0, 1, 2]])
    left = prompts[:, ::-1], prompt_mask[:, ::-1]
    tokens, logp, mask = F.generate(model, params, *left, jax.random.key(1), max_new_tokens=7)
    scored = F.logprobs(model, params, jnp.hstack([left[0], tokens]), jnp.hstack([left[1], mask]))
    np.testing.assert_allclose(scored[:, 5:], logp, atol=1e-5)
    for row, kept in enumerate(mask):
        new = tokens[row, kept].tolist()
        assert STOP not in new[:-1] and (new[-1] == STOP or len(new) == 7)
        want = plain_logp(kind, params, left[0][row, left[1][row]], new)
        np.testing.assert_allclose(logp[row, kept], want, atol=1e-5)


@KINDS
@pytest.mark.slow
def test_replies_that_share_few_slots_are_those_that_each_would_get_alone(own, kind):
    model, params = own(kind)
    requests = [Request((n,), (n % 5,) * (1 + n % 4), Sampling(1 + n % 7)) for n in range(20)]
    found = []
    for rollout in (jaxrl4llm.Rollout(slots=8, tokens_per_dispatch=2), jaxrl4llm.Rollout()):
        sampler = Sampler(model, replies=20, prompt_length=4, max_new_tokens=7, rollout=rollout)
        sampler.set_params(params)
        found.append(sampler.complete(requests))
    assert [each.tokens for each in found[0]] == [each.tokens for each in found[1]]
    for each in found[0][-4:]:
        want = plain_logp(kind, params, each.request.prompt, each.tokens)
        np.testing.assert_allclose(each.logp, want, atol=1e-5)


@pytest.mark.slow
def test_the_learner_has_the_gradient_of_the_plain_loss(own):
    model, params = own("linen")
    # The longest prompt and the longest reply together are more than the model holds.
    pairs = [((1,) * 9, (2, 6), (3,)), ((4,), (0, 1, 2, 3, 4, 0, 1, 6), (2, 2))]
    groups = [
        jaxrl4llm.Group.of([reply(prompt, side, budget=8) for side in sides], [1, 0])
        for prompt, *sides in pairs
    ]
    reference = jax.tree.map(lambda x: 0.8 * x, params)

    def plain(params):
        sums = [
            jnp.stack([plain_logp("linen", weights, pair[0], pair[side]).sum() for pair in pairs])
            for weights in (params, reference)
            for side in (1, 2)
        ]
        return losses.dpo(*sums)

    trainer = learner(model, Algorithm([pair_up], seq_mean_token_mean, [dpo]))
    state, _ = trainer.update(trainer.init(params), collate(groups), reference=reference)
    assert_trees_close(optax.tree.sub(params, state.params), jax.jit(jax.grad(plain))(params), 1e-5)


def names_the_next(completion, answer):
    return float(completion[:1] == str(answer))


def train(pair, out, recipe="grpo", **changes):
    sizes = {"prompts": 8, "samples": 8, "max_new_tokens": 2, "lr": 0.01, "steps": 80}
    given = {"data": ROWS, "reward": names_the_next, "eval_every": 0, "save_every": 0}
    return jaxrl4llm.train(
        recipe, model=pair, out=out, **sizes | given | {"mesh": ONE_DEVICE} | changes
    )


@KINDS
@pytest.mark.learning
def test_it_learns_and_resumes_exactly(own, kind, tmp_path):
    run = train(own(kind), tmp_path / "unbroken")
    rewards = [step["reward"] for step in run.metrics]
    assert np.mean(rewards[:3]) < 0.3 and np.mean(rewards[-5:]) > 0.8
    assert max(step["logp_gap"] for step in run.metrics) < 1e-5
    train(own(kind), tmp_path / "resumed", steps=7)
    again = F.from_flax(MODULES[kind](), **SETTINGS)  # As a new process would.
    resumed = train(again, tmp_path / "resumed")
    assert_trees_identical(resumed.params, run.params)
    assert without_timing(resumed.metrics) == without_timing(run.metrics)
    opened = jaxrl4llm.load(run.path, mesh=ONE_DEVICE, module=again[0])
    assert opened.generate("03=", temperature=0, max_new_tokens=1) == "4"
    with pytest.raises(UsageError, match=r"is not in the run; .* load\(RUN, module=model\)"):
        jaxrl4llm.load(run.path)
    with pytest.raises(UsageError, match="no Hugging Face form"):
        run.export(tmp_path / "export")


@pytest.mark.slow
def test_critics_a_reference_and_a_teacher_work_on_a_mesh(own, tmp_path):
    options = {"steps": 2, "kl": 0.1, "mesh": "data=2,fsdp=2", "bindings": "Critics.warm_up = 1"}
    last = train(own("nnx"), tmp_path / "ppo", "ppo", **options).metrics[-1]
    assert last["critic_loss"] > 0 and last["reward_kl"] != 0 and last["logp_gap"] < 1e-5
    rows = [{"prompt": "1=", "completion": "23"}]
    given = {"teacher": own("linen"), "data": rows, "reward": None, "steps": 1, "prompts": 1}
    (first,) = train(own("nnx"), tmp_path / "distill", "distill", **given).metrics
    student, teacher = (
        jax.nn.log_softmax(plain_logits(kind, own(kind)[1], jnp.array([[1, 5, 2, 3]]))[0, 1:])
        for kind in ("nnx", "linen")
    )
    want = (jnp.exp(teacher) * (teacher - student)).sum(axis=1).mean()
    assert first["divergence"] == pytest.approx(float(want), rel=1e-4)


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("grpo", {"lora_rank": 2}, "LoRA needs to know the model's layers"),
        ("grpo", {"dtype": "bfloat16"}, "--dtype needs"),
        ("regrama", {}, "needs to know the model's layers"),
        ("palette", {}, "a prefix of embeddings needs"),
        (
            "grpo",
            {"data": [{"prompt": "1+x", "answer": 1}]},
            r"row 0: .* no tokens for some of '1\+x'",
        ),
        ("grpo", {"max_new_tokens": 10}, "the model holds 12"),
    ],
)
def test_what_it_cannot_do_is_refused_before_a_file_is_written(
    own, tmp_path, recipe, changes, message
):
    with pytest.raises(UsageError, match=message):
        train(own("linen"), tmp_path / "run", recipe, **changes)
    assert not (tmp_path / "run").exists()


class Applies(nn.Module):
    change: object

    @nn.compact
    def __call__(self, tokens):
        return self.change(nn.Embed(SIZE, SIZE)(tokens))


class NeedsAFlag(nn.Module):
    @nn.compact
    def __call__(self, tokens, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Embed(SIZE, SIZE)(tokens))
        return nn.Dropout(0.5, deterministic=not train)(x)


class Forgetful(Recurrent):
    def step(self, cache, tokens, positions):
        return super().step(cache, tokens, positions)[0], cache


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: Transformer(causal=False), "Transformer is not causal"),
        (lambda: Applies(lambda x: x + 1e-3 * jnp.roll(x, -1, axis=1)), "is not causal"),
        (lambda: Applies(lambda x: x - x.mean(axis=0)), "mixes the rows of a batch"),
        (lambda: Applies(lambda x: x / x.shape[1]), "in a longer row"),
        (lambda: Applies(lambda x: x[:, -1]), r"returns \(1, 7\) as its logits"),
        (NeedsAFlag, "cannot run NeedsAFlag .*'train'.* with `call`"),
        (lambda: Forgetful(nnx.Rngs(0)), "Forgetful.step gives other logits"),
        (lambda: Transformer, "pass an instance"),
    ],
)
def test_a_faulty_module_is_caught(module, message):
    with pytest.raises(UsageError, match=message):
        F.from_flax(module(), context_length=flax_models.CONTEXT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"context_length": 13}, "cannot read 13 tokens .* set context_length"),
        ({"stop_ids": 6}, "stop_ids is 6; make it a list"),
        ({"tokenizer": [*"012"]}, "which are 0 to 2"),
    ],
)
def test_settings_that_the_module_cannot_follow_are_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        F.from_flax(Transformer(), **SETTINGS | changes)


def test_other_arguments_and_variables_and_text_without_a_tokenizer():
    variables = NeedsAFlag().init(jax.random.key(3), jnp.ones((1, 2), int), False)
    variables["batch_stats"]["BatchNorm_0"]["mean"] += 1
    model, params = F.from_flax(NeedsAFlag(), variables, call=lambda m, x: m(x, train=False))
    tokens = model.encode(" 3 1\n6", 1)
    assert (tokens, model.tokenizer.decode_reply(tokens).split()) == ((3, 1, 6), [*"316"])
    want = NeedsAFlag().apply(variables, jnp.array([tokens]), False)
    np.testing.assert_allclose(F.logits(model, params, [tokens]), want, atol=1e-6)


def test_a_models_tokenizer_brings_its_template_and_its_stop_tokens(policy, model_folder):
    model, _ = F.from_flax(nn.Embed(272, 272), tokenizer=model_folder)
    assert model.encode("Hi", 1) == policy.model.encode("Hi", 1)
    assert model.tokenizer.stop_ids == policy.model.tokenizer.stop_ids
    with pytest.raises(UsageError, match="has 260 ids but the model has only 7"):
        F.from_flax(nn.Embed(7, 7), tokenizer=model_folder)
