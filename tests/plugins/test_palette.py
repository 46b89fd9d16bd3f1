"""Embeddings in prompts, through the sampler and the learner, and the method that uses them."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl4llm
from jaxrl4llm import BatchShape, Group, Request, Sampler, Sampling, UsageError, collate
from jaxrl4llm.checkpoint.run_folder import RunFolder
from jaxrl4llm.cli.main import main
from jaxrl4llm.plugins.prompts import vae
from jaxrl4llm.plugins.prompts.palette import Palette
from tests.reference.unpacked import unpacked_logp
from tests.support import ONE_DEVICE, SHORT_ROWS
from tests.support.comparing import assert_trees_close
from tests.support.files import read_lines, write_rows
from tests.support.learners import learner, reply
from tests.support.plugins import run_context, step_context

PROMPT = tuple(range(40, 70))
DOMAINS = [[{"prompt": f"{letter * 12}{n}", "answer": letter} for n in range(8)] for letter in "aZ"]


def sample(policy, requests):
    sampler = Sampler(policy.model, replies=4, prompt_length=70, max_new_tokens=24)
    sampler.set_params(policy.params)
    return sampler.complete(requests)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [ONE_DEVICE, "data=2,fsdp=2,tensor=2"])
def test_sampler_and_learner_see_the_same_embeddings(model_folder, policy, mesh):
    vectors = np.random.default_rng(0).normal(0, 0.2, (3, 35, 32))
    plain = [Request((n,), PROMPT, Sampling(12)) for n in range(7)]
    requests = [
        plain[0],
        *(
            plain[n].with_prefix(vectors[k, :size])
            for n, k, size in [(1, 0, 3), (2, 0, 3), (3, 1, 3), (4, 2, 35)]
        ),
        replace(plain[5], prompt=(5, -1, 6, -1), embeddings=vectors[0, :2]),
        plain[6],
    ]
    sharded = jaxrl4llm.load(model_folder, mesh=mesh)
    batch = collate([Group.of(sample(sharded, requests), [0.0] * 7)], BatchShape(prompt_length=65))
    want = unpacked_logp(policy.model.decoder, policy.params, batch) * batch.mask
    np.testing.assert_allclose(batch.behavior_logp, want, atol=3e-5)
    rescored = learner(sharded.model, row_length=192).logp(sharded.params, batch)
    np.testing.assert_allclose(rescored, want, atol=3e-5)


def test_a_prefix_of_token_embeddings_equals_those_tokens_and_others_change_greedy_replies(policy):
    table, whole = np.asarray(policy.params["embedding"]), Request((0,), PROMPT, Sampling(12, 0.0))
    prefixed = [
        replace(whole, prompt=PROMPT[8:]).with_prefix(table[n : n + 8]) for n in (40, 90, 140)
    ]
    plain, same, *others = (reply.tokens for reply in sample(policy, [whole, *prefixed]))
    assert plain == same and len({plain, *others}) == 3


def test_embeddings_that_do_not_fit_are_refused(policy):
    with pytest.raises(UsageError, match="one embedding for each"):
        Request((0,), (-1, -1, 5), embeddings=np.zeros((1, 32)))
    with pytest.raises(UsageError, match=r"takes \[E, 32\]"):
        sample(policy, [Request((0,), (5,), Sampling(1)).with_prefix(np.zeros((1, 31)))])


@pytest.mark.slow
def test_the_vae_does_not_collapse_on_vectors_that_barely_vary():
    random = np.random.default_rng(0)
    vectors = (5 + 1e-3 * random.normal(size=(256, 2)) @ random.normal(size=(2, 64))).astype("f")
    fitted = vae.fit_vae(vectors, latent=4, hidden=32, beta=1.0, steps=800, seed=0)
    rebuilt = vae.decode(fitted, vae.encode(fitted, vectors)[0])
    sampled = vae.decode(fitted, random.normal(size=(999, 4)))
    spread = vectors.std(axis=0).mean()
    assert abs(rebuilt - vectors).mean() < 0.2 * spread
    assert sampled.std(axis=0).mean() == pytest.approx(spread, rel=0.25)


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("palette")
    data = write_rows(folder / "pairs.jsonl", DOMAINS[0] + DOMAINS[1])
    bindings = [
        SHORT_ROWS,
        "Palette.centered = False",
        f"Palette.data = '{data}'",
        "Palette.length = 2",
        "Palette.warm_up = 4",
    ]
    changes = {"eval_every": 0, "out": folder / "run"}
    return jaxrl4llm.train("rloo", "palette", **flags | changes, bindings=bindings)


@pytest.mark.slow
def test_the_warm_up_imitates_its_data_and_is_no_step(run):
    losses = [line["loss"] for line in read_lines(run.path / "warm_up.jsonl")]
    assert len(losses) == 4 and losses[-1] < 0.8 * losses[0]
    assert len(run.metrics) == 4 and "leave_one_out" in (run.path / "config.gin").read_text()


@pytest.mark.slow
@given(st.integers(0, 15), st.sampled_from(["linear", "two_phase"]), st.sampled_from([0.25, 1.0]))
def test_the_schedules_give_a_share_of_each_group_its_own_prefix(
    run, policy, step, schedule, share
):
    palette, fitted = Palette(8, schedule, share=share), RunFolder(run.path).read_fitted("palette")
    requests = [Request((step, n, 0), PROMPT) for n in range(16)]
    ctx = step_context(run_context(policy.model, steps=16, samples_in_flight=16), step)
    edited = [palette.edit_request(replace(ctx, fitted=fitted), request) for request in requests]
    count = int(share * (16 - step if schedule == "linear" else 16 * (step < 8)) + 0.5)
    assert [request.prompt for request in edited] == [(-1,) * 8 + PROMPT] * count + [PROMPT] * (
        16 - count
    )
    assert len({request.embeddings.tobytes() for request in edited[:count]}) == count


def compared(prefixed, plain):
    """Returns a group with these rewards, whose first replies have a prefix."""
    bare = reply(PROMPT, [1])
    other = replace(bare, request=bare.request.with_prefix(np.zeros((1, 4))))
    return Group.of([other] * len(prefixed) + [bare] * len(plain), [*prefixed, *plain])


@pytest.mark.parametrize(("min_wins", "ends"), [(0.0, False), (0.2, False), (0.3, True)])
def test_prefixes_are_trained_on_once_they_have_won_enough_and_otherwise_end(
    policy, min_wins, ends
):
    # Of four untied pairs, the prefix wins one. The second group tells nothing.
    groups = [compared([0.5, None], [0.0, 0.5, 1.0, 1.0, 2.0]), compared([1.0], [1.0])] * 10
    palette, ctx = Palette(share=1.0, min_wins=min_wins), step_context(run_context(policy.model))
    # From 37 groups on, a quarter is three standard errors below a half.
    for is_trained, has_ended in (not min_wins, False), *[(not ends, False)] * 2, (not ends, ends):
        result = palette.after_rollout(ctx, groups)
        ctx = replace(ctx, state=result.state)
        assert result.metrics == {"prefix_wins": 0.25, "prefixes_ended": has_ended}
        assert [e.kept for e in result.groups[0].trajectories] == [is_trained] * 2 + [True] * 5
    if ends:  # For good, though replies that were in flight now win.
        assert palette.after_rollout(ctx, [compared([1], [0])] * 99).metrics["prefixes_ended"]
        assert palette.edit_request(ctx, request := Request((0, 0), PROMPT)) is request


def test_a_group_with_only_prefixes_is_trained_on(policy):
    result = Palette().after_rollout(
        step_context(run_context(policy.model)), [compared([0, 1], [])]
    )
    assert all(episode.kept for episode in result.groups[0].trajectories)
    assert result.metrics["prefix_wins"] is None


@pytest.mark.slow
def test_centered_prefixes_have_mean_zero_and_the_size_of_a_token(policy):
    context = run_context(policy.model, {"": DOMAINS[0] + DOMAINS[1]})
    palette, size = Palette(length=999, share=1.0), np.std(policy.params["embedding"])
    ctx = replace(step_context(context), fitted=palette.fit(context, policy.params))
    prefix = palette.edit_request(ctx, Request((0, 0), PROMPT)).embeddings
    assert abs(prefix.mean(axis=0)).mean() < 0.2 * size
    assert prefix.std() == pytest.approx(size, rel=0.25)


@pytest.mark.slow
def test_a_palette_that_gives_no_prefix_is_the_baseline(flags, finished, tmp_path, monkeypatch):
    def as_at_the_end(self, ctx, request, edit=Palette.edit_request):
        return edit(self, replace(ctx, step=ctx.run.sizes.steps), request)

    monkeypatch.setattr(Palette, "edit_request", as_at_the_end)
    bindings = [SHORT_ROWS, "Palette.length = 2", "Palette.warm_up = 0", "Palette.vae_steps = 50"]
    run = jaxrl4llm.train("palette", **flags, bindings=bindings, out=tmp_path)
    assert_trees_close(jax.device_get(run.params), finished.params, atol=1e-4)


@pytest.mark.slow
def test_the_samples_that_a_warm_up_imitates_do_not_drift_with_it(flags, tmp_path):
    def warm_up_replies(lr):
        seen = []
        changes = {"lr": lr, "steps": 1, "eval_every": 0, "out": tmp_path / str(lr)}
        changes["reward"] = lambda completion: seen.append(completion) or 0
        bindings = [
            SHORT_ROWS,
            "Palette.length = 2",
            "Palette.warm_up = 2",
            "Palette.vae_steps = 50",
        ]
        jaxrl4llm.train("palette", **flags | changes, bindings=bindings)
        return sorted(seen[:24]), sorted(seen[24:])

    (still, after_still), (moved, after_moved) = map(warm_up_replies, (0.0, 0.1))
    assert still == moved and after_still != after_moved


@pytest.mark.slow
def test_steering_samples_prefixes_that_resemble_the_domain(run, policy):
    table = np.asarray(policy.params["embedding"])
    for rows, near, far in zip(DOMAINS, b"aZ", b"Za", strict=True):
        for seed in range(3):
            prefix = run.complete("hi", steer=rows, seed=seed, max_new_tokens=2).request.embeddings
            distances = [np.linalg.norm(prefix - table[token], axis=1) for token in (near, far)]
            assert (2 * distances[0] < distances[1]).all()


@pytest.mark.slow
def test_the_commands_steer_a_palette_run_and_no_other(run, finished, flags, capsys):
    common = ["--steer", "prior", "--max-new-tokens", "2", "--mesh", ONE_DEVICE, "--json"]
    assert main(["generate", str(run.path), "--prompt", "hi", *common]) == 0
    assert json.loads(capsys.readouterr().out)["prompt_tokens"][:3] == [-1, -1, 256]
    assert main(["eval", str(run.path), "--data", flags["eval_data"], *common]) == 0
    assert main(["generate", str(finished.path), "--prompt", "hi", *common]) == 2
    assert "palette recipe" in capsys.readouterr().err
