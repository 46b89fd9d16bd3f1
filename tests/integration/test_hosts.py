"""Runs on two hosts, which are real processes joined by `jax.distributed`."""

import inspect
import json
import signal

import numpy as np
import pytest

import jaxrl4llm
from jaxrl4llm.checkpoint.run_folder import RunFolder
from jaxrl4llm.checkpoint.store import read_progress
from jaxrl4llm.models.freezing import merged
from tests.support import ONE_DEVICE, tiny, tiny_vision
from tests.support.arguments import as_arguments
from tests.support.comparing import assert_trees_close
from tests.support.integration.launching import exit_statuses, two_hosts, wait_until
from tests.support.marks import loopback_only
from tests.support.plugins import Corridor

pytestmark = loopback_only
TRAIN = ["-m", "jaxrl4llm", "train"]
# With plain SGD, a weight's change is its gradient.
BINDINGS = [
    "Updates.optimizer = @optax.sgd()",
    "optax.sgd.learning_rate = 0.1",
    "kl_penalty.coef = 0.1",
]
# A reward that logs which host calls it, and blocks once it has had more calls than `allowed` says.
GATED_REWARD = """
import os, pathlib, time

def letters(completion):
    here = pathlib.Path(__file__).parent
    with (here / "calls").open("a") as calls:
        calls.write(os.environ.get("RANK", "-"))
    while (here / "calls").stat().st_size > int((here / "allowed").read_text() or 0):
        time.sleep(0.02)
    return sum(c.islower() for c in completion) / 8
"""
TRAIN_AND_EXPORT = """
import json, sys
import jaxrl4llm

flags, exported = json.loads(sys.argv[1]), sys.argv[2]
run = jaxrl4llm.train("ppo", **flags)
run.export(exported)
print("result", json.dumps([run.generate("hi", max_new_tokens=8), run.evaluations[-1]["reward"]]))
"""
# A TPU slice numbers its hosts itself, so process 0 need not be the one with the coordinator.
RENUMBERED_HOSTS = """
import json, os, signal, sys
from jax._src.lib import xla_client
import jaxrl4llm

make = xla_client.make_cpu_client
xla_client.make_cpu_client = lambda **options: make(**options | {"node_id": 1 - options["node_id"]})
flags, calls = json.loads(sys.argv[1]), []

def letters(completion):
    calls.append(completion)
    if len(calls) == 1:
        os.kill(os.getpid(), signal.SIGINT)
    return sum(c.islower() for c in completion) / 8

try:
    jaxrl4llm.train("dapo", "palette", **flags | {"reward": letters})
except KeyboardInterrupt:
    jaxrl4llm.train("dapo", "palette", **flags | {"reward": letters})
    print("trained again")
"""
# Each host in turn is slow to restore, and host 0 still has work when host 1 has finished.
UNEVEN_HOSTS = """
import json, os, sys, time
import jaxrl4llm
from jaxrl4llm.training import checkpointing
flags, rank, read = json.loads(sys.argv[1]), int(os.environ["RANK"]), checkpointing.read_state
def slowly(checkpoint, *rest):
    if int(checkpoint.name) == rank + 1:
        print("slow restore")
        time.sleep(2)
    return read(checkpoint, *rest)
checkpointing.read_state = slowly
for steps in (1, 2, 3):
    jaxrl4llm.train("grpo", **flags | {"steps": steps})
time.sleep(2 * (rank == 0))
"""


def test_a_run_outlives_preemption_and_a_dead_host_and_equals_one_devices(flags, tmp_path):
    calls, allowed, folder = tmp_path / "calls", tmp_path / "allowed", RunFolder(tmp_path / "run")
    (tmp_path / "reward.py").write_text(GATED_REWARD)
    calls.touch()
    flags = flags | {"reward": f"{tmp_path}/reward.py:letters", "steps": 5, "eval_every": 0}
    flags |= {"lr": None, "save_every": 1}

    def start(mesh, steps, **changes):
        """Starts both hosts, which take `steps` steps and then block in the reward."""
        calls.write_text("")
        allowed.write_text(str(12 * steps))
        options = as_arguments(flags | {"mesh": mesh, "out": folder.path} | changes)
        return two_hosts([*TRAIN, "grpo", *options, *(f"-b{b}" for b in BINDINGS)], timeout=20)

    with start("fsdp=2,tensor=2", 2, save_every=0) as hosts:
        wait_until(lambda: calls.stat().st_size > 24, hosts)
        hosts[1].send_signal(signal.SIGTERM)
        assert exit_statuses(hosts) == [128 + signal.SIGTERM] * 2
    assert "in 2 hosts" in hosts[0].output and "Saved step 2" in hosts[0].output
    assert "step" not in hosts[1].output
    assert folder.saved_steps() == [2] and set(calls.read_text()) == {"0"}

    with start("sequence=2; rollout: devices=1, tensor=2; reference: devices=1", 1) as hosts:
        wait_until(lambda: calls.stat().st_size > 12 and 3 in folder.saved_steps(), hosts)
        hosts[1].kill()
        allowed.write_text("999")
        assert exit_statuses(hosts)[0] != 0
    assert folder.saved_steps()[-1] == 3

    got = jaxrl4llm.train("grpo", **flags, out=folder.path, bindings=BINDINGS)
    want = jaxrl4llm.train("grpo", **flags, out=tmp_path / "one", bindings=BINDINGS)
    assert_trees_close(got.params, want.params)
    for name in ("step", "reward", "grad_norm", "kl"):
        assert_trees_close(*([step[name] for step in run.metrics] for run in (got, want)))
    assert min(step["grad_norm"] for step in got.metrics) > 0.01


def test_two_hosts_encode_images_in_step(flags, tmp_path):
    changes = {"data": "task:shapes(size=4)", "steps": 2, "eval_every": 0, "image_size": 24}
    flags = flags | changes | {"eval_data": None, "lr": None}
    flags["model"] = tiny_vision.write_model(tmp_path / "model", "idefics3")
    options = as_arguments(flags | {"mesh": "fsdp=4", "out": tmp_path / "two"})
    with two_hosts([*TRAIN, "grpo", *options, *(f"-b{b}" for b in BINDINGS)]) as hosts:
        want = jaxrl4llm.train("grpo", **flags, out=tmp_path / "one", bindings=BINDINGS)
        assert exit_statuses(hosts) == [0, 0]
    assert_trees_close(jaxrl4llm.load(tmp_path / "two", mesh=ONE_DEVICE).params, want.params)


def test_experts_critics_a_judge_and_export_work_from_python_under_slurm(flags, tmp_path):
    model = tiny.write_model(tmp_path / "moe", **tiny.VARIANTS["qwen3_moe"])
    judge = tiny.write_model(tmp_path / "judge", max_position_embeddings=2048)
    flags = flags | {"model": str(model), "steps": 1, "lora_rank": 2, "judge": str(judge)}
    flags |= {"reward": f"{flags['reward']} + judge", "prompts": 2, "bindings": BINDINGS[:2]}
    flags |= {"lr": None}
    shared = json.dumps(flags | {"mesh": None, "out": str(tmp_path / "run")})
    with two_hosts(["-c", TRAIN_AND_EXPORT, shared, tmp_path / "export"], slurm=True) as hosts:
        want = jaxrl4llm.train("ppo", **flags, out=tmp_path / "one")
        assert exit_statuses(hosts) == [0, 0]
    for host in hosts:
        text, reward = json.loads(host.output.partition("result ")[2].splitlines()[0])
        assert text == want.generate("hi", max_new_tokens=8)
        assert reward == pytest.approx(want.evaluations[-1]["reward"], abs=1e-5)
    exported = jaxrl4llm.load(tmp_path / "export", mesh=ONE_DEVICE).params
    assert_trees_close(exported, merged(want.params))
    start = jaxrl4llm.load(model, mesh=ONE_DEVICE).params
    assert (
        np.abs(exported["layers"]["out"]["kernel"] - start["layers"]["out"]["kernel"]).max() > 1e-4
    )


def test_renumbered_hosts_warm_up_refill_train_again_and_save_their_place(flags, tmp_path):
    bindings = [
        "Palette.length = 2",
        "Palette.warm_up = 1",
        "Palette.vae_steps = 5",
        "Palette.share = 1.0",
    ]
    flags = flags | {"mesh": None, "steps": 2, "eval_every": 0, "bindings": bindings}
    folder = RunFolder(tmp_path / "run")
    with two_hosts(
        ["-c", RENUMBERED_HOSTS, json.dumps(flags | {"out": str(folder.path)})]
    ) as hosts:
        assert exit_statuses(hosts) == [0, 0]
    assert all("trained again" in host.output for host in hosts) and "step 2/2" in hosts[1].output
    taken = sum(step["sampled_groups"] for step in folder.metrics.read())
    place = read_progress(folder.checkpoints / "2")["source"]
    compared, wins = place.pop("plugins")["palette"]
    assert place == {"seats": 6, "drawn": {"": taken}}
    assert wins / compared == folder.metrics.read()[-1]["prefix_wins"]


def test_a_slow_restore_or_an_early_finish_on_one_host_only_makes_the_other_wait(flags, tmp_path):
    flags = flags | {"steps": 3, "eval_every": 0, "lr": None, "bindings": BINDINGS}
    shared = json.dumps(flags | {"mesh": "fsdp=2,tensor=2", "out": str(tmp_path / "two")})
    with two_hosts(["-c", UNEVEN_HOSTS, shared]) as hosts:
        want = jaxrl4llm.train("grpo", **flags, out=tmp_path / "one")
        assert exit_statuses(hosts) == [0, 0]
    assert [host.output.count("slow restore") for host in hosts] == [1, 1]
    assert_trees_close(jaxrl4llm.load(tmp_path / "two", mesh=ONE_DEVICE).params, want.params)


def test_plug_ins_that_ask_the_critic_replay_and_reset_equal_one_devices(flags, tmp_path):
    (tmp_path / "corridor.py").write_text(inspect.getsource(Corridor))
    flags = flags | {"env": f"{tmp_path}/corridor.py:Corridor", "max_turns": 3, "max_context": 192}
    flags |= dict.fromkeys(("data", "eval_data", "reward", "lr")) | {"steps": 3, "eval_every": 0}
    recipes = "ppo", "least", "rorecomp", "regrama", "ppo_ewma"
    bindings = [*BINDINGS[:2], "Critics.warm_up=0", "Least.warm_up=4", "Least.quantile=0.9"]
    bindings += ["Regrama.every=2", "Regrama.threshold=1"]
    options = as_arguments(flags | {"mesh": "fsdp=2,tensor=2", "out": tmp_path / "two"})
    with two_hosts([*TRAIN, *recipes, *options, *(f"-b{b}" for b in bindings)]) as hosts:
        want = jaxrl4llm.train(*recipes, **flags, out=tmp_path / "one", bindings=bindings)
        assert exit_statuses(hosts) == [0, 0]
    for name in ("stopped_episodes", "compensating_groups", "reset_neurons"):
        assert any(step[name] for step in want.metrics)
    assert_trees_close(jaxrl4llm.load(tmp_path / "two", mesh=ONE_DEVICE).params, want.params)


def test_hosts_that_were_given_different_runs_both_say_so(flags, tmp_path):
    arguments = [*TRAIN, "grpo", *as_arguments(flags | {"mesh": None, "out": tmp_path / "run"})]
    with two_hosts(arguments, host_1_arguments=["--seed", 1], fresh=True) as hosts:
        assert exit_statuses(hosts) == [2, 2]
    for host in hosts:
        assert "hosts differ in Run.seed: host 0 has 0 and host 1 has 1" in host.output
    assert not (tmp_path / "run").exists()


# Host 0's logger takes longer to close, as an upload may, than a host may be silent.
SLOW_LOGGER = """
import json, sys, time
import jaxrl4llm
class Uploading:
    def __call__(self, step, values): pass
    def close(self):
        time.sleep(12)
        print("uploaded", flush=True)
jaxrl4llm.train("grpo", **json.loads(sys.argv[1]), on_log=Uploading())
"""


def test_a_host_that_finishes_first_waits_for_the_others_loggers(flags, tmp_path):
    flags = flags | {"steps": 1, "eval_every": 0, "lr": None, "bindings": BINDINGS}
    shared = json.dumps(flags | {"mesh": "fsdp=2,tensor=2", "out": str(tmp_path / "run")})
    with two_hosts(["-c", SLOW_LOGGER, shared], timeout=8) as hosts:
        assert exit_statuses(hosts) == [0, 0]
    assert "uploaded" in hosts[0].output
