"""Schedules across processes: two hosts, and pools that live and die on their own."""

import signal
from contextlib import ExitStack, closing, contextmanager

import jax
import pytest

import jaxrl4llm
from jaxrl4llm import Request, RunFailed, Sampling, UsageError
from jaxrl4llm.cli.main import main
from jaxrl4llm.rollout.pools.client import RemotePool
from tests.support import ONE_DEVICE, tiny
from tests.support.arguments import as_arguments
from tests.support.comparing import assert_trees_close
from tests.support.files import read_lines
from tests.support.integration.launching import exit_statuses, two_hosts, wait_until
from tests.support.integration.preloaded import Process
from tests.support.marks import loopback_only

pytestmark = loopback_only
RAGGED = [f"Sampling.stop_ids = {list(range(14))}", "Rollout.tokens_per_dispatch = 2"]
AHEAD = "Schedule.warm_up = 0"
SGD = ["Updates.optimizer = @optax.sgd()", "optax.sgd.learning_rate = 0.1"]


@pytest.fixture(autouse=True)
def pool_key(monkeypatch):
    monkeypatch.setenv("JAXRL4LLM_POOL_KEY", "a long secret")


@contextmanager
def pool(model):
    """Yields a running pool's process, with its address as `url`."""
    with Process(["-m", "jaxrl4llm", "pool", model, "--port", 0]) as process:
        wait_until(lambda: "\n" in process.stdout, [process])
        process.url = process.stdout.splitlines()[0].split()[-1]
        assert process.url.startswith("http://127.0.0.1:")
        yield process


@pytest.mark.parametrize("recipe", ["flash", "rollpacker"])
def test_a_schedule_runs_on_two_hosts(flags, tmp_path, recipe):
    flags = flags | {"prompts": 4, "steps": 6, "lr": None, "eval_every": 3, "max_new_tokens": 24}
    bindings = [word for binding in [*RAGGED, *SGD, AHEAD] for word in ("-b", binding)]
    arguments = as_arguments(flags | {"mesh": "rollout: devices=1", "out": tmp_path / "two"})
    with two_hosts(["-m", "jaxrl4llm", "train", recipe, *arguments, *bindings]) as hosts:
        alone = jaxrl4llm.train(recipe, **flags, bindings=[*RAGGED, *SGD], out=tmp_path / "one")
        assert exit_statuses(hosts) == [0, 0]
    steps = read_lines(tmp_path / "two/metrics.jsonl")
    assert steps[-1]["prompts"]["trained"] == 24 and steps[0]["logp_gap"] < 1e-4
    if recipe == "flash":
        assert 0 < max(step["staleness"] for step in steps) <= 4
    else:
        assert any(step["streamed_groups"] for step in steps)
        assert_trees_close(jaxrl4llm.load(tmp_path / "two", mesh=ONE_DEVICE).params, alone.params)


def test_a_pool_takes_new_weights_and_its_requests_outlive_it(
    flags, finished, tmp_path, monkeypatch, caplog
):
    calls, submit = [], RemotePool.submit

    def sabotaged(self, request, so_far=None):
        """Submits a request, but kills the first pool in step 2 and stops the second in step 3."""
        calls.append(self._url)
        for process, step, number in ((first, 2, signal.SIGKILL), (second, 3, signal.SIGSTOP)):
            if request.id[0] // 3 + 1 == step and self._url == process.url:
                process.send_signal(number)
        submit(self, request)

    monkeypatch.setattr(RemotePool, "submit", sabotaged)
    with pool(flags["model"]) as first, pool(flags["model"]) as second:
        pools = {"here": "slots=4", "first": first.url, "second": second.url}
        options = flags | {"pools": pools, "eval_every": 0, "out": tmp_path}
        run = jaxrl4llm.train("grpo", **options, bindings="Rollout.pool_seconds = 8.0")
    assert [step["retried_requests"] > 0 for step in run.metrics] == [False, True, True, False]
    assert {first.url, second.url} == set(calls) and "the pool second has failed" in caplog.text
    assert max(step["logp_gap"] for step in run.metrics) < 1e-4
    assert_trees_close(run.params, finished.params)


@pytest.mark.parametrize("eval_every", [0, 2], ids=["in a step", "in an evaluation"])
def test_a_run_saves_when_its_last_pool_dies_and_resumes_on_a_new_one(
    flags, tmp_path, monkeypatch, eval_every
):
    options = flags | {
        "eval_every": eval_every,
        "save_every": 0,
        "steps": 12,
        "bindings": AHEAD,
        "out": tmp_path / "run",
    }
    publish = RemotePool.set_params

    def dying(self, params, version):
        if version == 2:
            doomed.kill()
        publish(self, params, version)
        self.failure = None  # It is noticed only once requests are lost.

    with pool(flags["model"]) as doomed, monkeypatch.context() as patch:
        patch.setattr(RemotePool, "set_params", dying)
        with pytest.raises(RunFailed, match="every pool has failed"):
            jaxrl4llm.train("disaggregated", **options, pools={"far": doomed.url})
    assert any((tmp_path / "run/checkpoints").iterdir())
    with pool(flags["model"]) as new:
        run = jaxrl4llm.train("disaggregated", **options, pools={"far": new.url})
    assert [step["step"] for step in run.metrics] == list(range(1, 13))
    last = run.metrics[-1]["prompts"]
    assert last["trained"] == 36 == last["drawn"] - last["pending"]
    assert 0 < max(step["staleness"] for step in run.metrics) <= 4


def test_a_busy_pool_goes_to_the_run_that_opens_it_and_makes_room_for_long_prompts(policy):
    sizes = {"replies": 2, "prompt_length": 9, "max_new_tokens": 24}

    def opened(url, lengths):
        remote = stack.enter_context(closing(RemotePool(url, policy.model, sizes, True, 60)))
        remote.open()
        remote.set_params(policy.params)
        for number, length in enumerate(lengths):
            remote.submit(Request((number, 0, 0), (1,) * length, Sampling(24)))
        wait_until(lambda: remote.is_ready)
        return remote

    with pool(policy.model.folder) as server, ExitStack() as stack:
        first = opened(server.url, [9] * 5000)
        second, ended = opened(server.url, [200, 100]), []
        wait_until(lambda: ended.extend(second.collect()) or len(ended) == 2 or second.failure)
        assert not second.failure and "another run has opened" in first.failure


def test_a_pool_needs_the_key_and_the_same_model(flags, tmp_path, monkeypatch):
    def refused(message, url):
        with pytest.raises(UsageError, match=message):
            jaxrl4llm.train("flash", **flags, pools={"far": url}, out=tmp_path / "run")

    with ExitStack() as stack:
        url = stack.enter_context(pool(tiny.write_model(tmp_path / "other", rope_theta=9.0))).url
        refused("it has another model", url)
        monkeypatch.setenv("JAXRL4LLM_POOL_KEY", "a guess")
        refused("the key is wrong", url)
    refused("cannot use the pool", url)
    monkeypatch.delenv("JAXRL4LLM_POOL_KEY")
    refused("needs its key", url)
    assert main(["pool", flags["model"]]) == 2


def test_a_pool_gets_a_frozen_base_once_and_then_only_adapters(flags, tmp_path, monkeypatch):
    paths, post = [], RemotePool._post

    def noted(self, path, *inputs, **body):
        paths.append(path.partition("/")[0])
        return post(self, path, *inputs, **body)

    monkeypatch.setattr(RemotePool, "_post", noted)
    with pool(flags["model"]) as far:
        changes = {"pools": {"far": far.url}, "steps": 2, "eval_every": 0, "out": tmp_path}
        run = jaxrl4llm.train("grpo", **flags | changes, lora_rank=2, base_dtype="int4")
    assert max(step["logp_gap"] for step in run.metrics) < 1e-4
    first, second, *_ = (part.count("weights") for part in " ".join(paths).split("publish"))
    assert (first, second) == (
        len(jax.tree.leaves(run.params)),
        2 * 5 * 2,
    )  # Layers, modules, factors.
