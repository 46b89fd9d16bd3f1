"""Plug-ins in whole runs: they act, resume exactly, compile once, can be neutral, and are refused.

Those that go together share a run, which also shows that they compose.
"""

import json
from pathlib import Path

import pytest

import jaxrl4llm
from jaxrl4llm import UsageError
from jaxrl4llm.algorithms import layer
from jaxrl4llm.config.build import build_run
from jaxrl4llm.config.recipes import shipped
from jaxrl4llm.data.examples import load_examples
from jaxrl4llm.plugins.tasks import self_play, sws
from jaxrl4llm.plugins.trees import echo
from jaxrl4llm.training.plugins import apply_plugins
from tests.support import SHORT_ROWS, tiny
from tests.support.comparing import assert_trees_close, assert_trees_identical, without_timing
from tests.support.files import read_lines
from tests.support.plugins import RAGGED, Corridor, enough_letters, rows
from tests.support.steps import compilations_by_step

STEPS = 6
EPISODES = {"env": Corridor, "data": None, "reward": None, "max_turns": 4, "max_context": 192}
EPISODES |= {"max_new_tokens": 4}
CRITIC = ["critic_learning_rate = 0.003", "Critics.warm_up = 1"]
GENERAL = "task:reply_pairs(largest=6)"
TWO_DOMAINS = {"data": {"easy": rows((0, 0, 1)), "hard": rows((1, 2))}}


def train(flags, out, recipes, changes=(), bindings=()):
    usual = {"data": rows(), "eval_data": None, "reward": enough_letters, "eval_every": 0}
    options = flags | usual | {"steps": STEPS, "lr": 0.003, "prompts": 4} | dict(changes)
    bindings = [SHORT_ROWS, RAGGED, "Run.keep_checkpoints = 3", *bindings]
    return jaxrl4llm.train(*recipes.split(), **options, bindings=bindings, out=out)


def values(run, name):
    return [step[name] for step in run.metrics]


def samples(run):
    return [line for file in sorted((run.path / "samples").iterdir()) for line in read_lines(file)]


def varies(name):
    return lambda run: len({json.dumps(value) for value in values(run, name)}) > 1


def positive(name):
    return lambda run: any(value and value > 0 for value in values(run, name))


def logs(name):
    return lambda run: all(name in step for step in run.metrics)


def drops_some(run):
    return len({line["kept"] for line in samples(run)}) == 2


def ties_are_broken(run):
    """Level 0 always earns 1, so only a penalty gives it an advantage."""
    solved = [line for line in samples(run) if line["prompt"].endswith("0?")]
    return any(any(line["advantages"] or ()) for line in solved)


def is_cut(run):
    return any(s["finish"] == "length" and len(s["tokens"]) < 8 for s in samples(run))


def forks(run):
    return any(line.get("forked") for line in samples(run))


def parity(text):
    """Stands for the answer in a random model's reply."""
    return str(len(text) % 2)


def has_that_parity(completion, answer):
    return float(parity(completion) == answer)


def trains_on_made_tasks(run):
    given = {row["prompt"] for row in rows((0, 1, 2, 6)) + rows((6, 1))}
    made = [s for s in samples(run) if s["kept"] and s["prompt"] not in given and "role" not in s]
    return made and positive("invalid_tasks")(run) and values(run, "pool_size")[1] > 0


@pytest.fixture
def readable_noise(monkeypatch):
    """Finds answers and questions in a random model's replies."""

    def answers_of(episodes, form):
        return [parity(episode.turns[0].text) for episode in episodes]

    monkeypatch.setattr(echo, "answers_of", answers_of)
    monkeypatch.setattr(sws, "answers_of", answers_of)
    monkeypatch.setattr(self_play, "read_proposal", lambda turn, _: (ascii(turn.text)[:6], "1"))


def has_a_negative_value(run):
    return any(value < 0 for value in values(run, "value"))


# The recipes, flags and bindings of a run, and a sign that each plug-in took part.
STACKS = {
    "dars siri regrama minpro ulorl xrpo hints": (
        {},
        [
            *("Siri.period = 4", "Regrama.every = 3", "Regrama.threshold = 0.9"),
            *("ulorl.entropy = 9.0", "ulorl.sure = 0.004", "Hints.place = 'reply'"),
        ],
        {
            "dars": lambda run: max(values(run, "group_size")) > 4,
            "siri": lambda run: values(run, "token_cap") == [8, 6, 4, 6, 8, 6],
            "regrama": lambda run: [n > 0 for n in values(run, "reset_neurons")] == [0, 0, 1] * 2,
            "minpro": lambda run: "clip_fraction" not in run.metrics[0],
            "ulorl": positive("mastered_tokens"),
            "xrpo": positive("novelty"),
            "hints": positive("hinted_groups"),
        },
    ),
    "mc_grpo dots ppo_ewma relift grama grpo_lambda": (
        {},
        ["Relift.batch = 2", "Dots.pool = 1", "Grama.threshold = 0.9"],
        {
            "mc_grpo": lambda run: set(values(run, "group_size")) == {5},
            "dots": lambda run: positive("replayed_groups")(run) and positive("staleness")(run),
            "ppo_ewma": lambda run: max(map(abs, values(run, "update_kl"))) > 1e-3,
            "relift": positive("lessons"),
            "grama": varies("inactive_by_layer"),
            "grpo_lambda": ties_are_broken,
        },
    ),
    "rover expand limr rorecomp vcpo dot": (
        {"lora_rank": 4, "data": rows(count=4)},
        ["Expand.every = 2", "Expand.until = 6", "Limr.epochs = 3", "Rorecomp.fade = 6"],
        {
            "rover": lambda run: (
                min(values(run, "loss")) >= 0 and "update_kl" not in run.metrics[0]
            ),
            "expand": lambda run: values(run, "ranks") == [1, 3, 3, 4, 4, 4],
            "limr": varies("prompts_in_use"),
            "rorecomp": lambda run: drops_some(run) and positive("compensating_groups")(run),
            "vcpo": varies("update_scale"),
            "dot": is_cut,
        },
    ),
    "drpo seele curriculum": (
        {},
        ["Seele.rounds = 2", "Curriculum.window = 4", "Curriculum.threshold = 0.1"],
        {
            "drpo": lambda run: (
                "clip_fraction" not in run.metrics[0] and positive("grad_norm")(run)
            ),
            "seele": positive("hint_share"),
            "curriculum": lambda run: values(run, "level")[:3] == [0, 1, 2],
        },
    ),
    "deepsearch curiosity rl_plus": (
        {"data": rows((1, 2, 2, 3), 8)},
        [],
        {
            "deepsearch": lambda run: forks(run) and positive("kept_solutions")(run),
            "curiosity": varies("reply_novelty"),
            "rl_plus": lambda run: set(values(run, "unusable_solutions")) == {0},
        },
    ),
    "scale_rl duet maxrl dppo recap": (
        {"max_new_tokens": 16},
        [f"Recap.data = {GENERAL!r}", "Recap.prompt_tokens = 96", "Duet.abort_at = 0.3"],
        {
            "scale_rl": positive("retired_prompts"),
            "duet": lambda run: positive("discarded_tokens")(run) and varies("group_size")(run),
            "maxrl": positive("grad_norm"),
            "dppo": logs("clip_fraction"),
            "recap": varies("replay_weight"),
        },
    ),
    "ppo arrol self_distill": (
        {},
        [*CRITIC, "Arrol.warm_up = 1", "SelfDistill.label = '#'"],
        {
            "arrol": lambda run: positive("discarded_tokens")(run) and varies("head_error")(run),
            "self_distill": lambda run: (
                positive("taught_replies")(run) and varies("teacher_kl")(run)
            ),
        },
    ),
    "nudge": (
        {},
        ["Nudge.strategies = ['up', 'down']", "Nudge.max_tokens = 20"],
        {"nudge": positive("success_with_hints")},
    ),
    "echo": (
        {"reward": "none"},
        ["Echo.segments = 3", "Echo.prune = 0.0"],
        {"echo": lambda run: forks(run) and positive("grad_norm")(run)},
    ),
    "lenvm": (
        {},
        ["Lenvm.warm_up = 1"],
        {"lenvm": positive("stopped_replies")},
    ),
    "sws": (
        {"data": [row | {"answer": "2"} for row in rows((6, 1))], "reward": has_that_parity},
        ["Sws.write = '{problem}!'", "Sws.max_tokens = 32", "Sws.share = 0.5", "Sws.attempts = 4"],
        {"sws": trains_on_made_tasks},
    ),
    "self_play": (
        {"data": [row | {"answer": "0"} for row in rows()], "reward": has_that_parity},
        [
            *(f"SelfPlay.corpus = {str(Path(__file__).with_name('corpus.txt'))!r}",),
            *("SelfPlay.propose = '{passage}'", "SelfPlay.solve = '{passages}{question}'"),
            "SelfPlay.max_tokens = 32",
        ],
        {"self_play": lambda run: trains_on_made_tasks(run) and positive("proposer_reward")(run)},
    ),
    "apriel dots": (
        TWO_DOMAINS,
        ["Dots.replay = 0.0"],
        {"apriel": varies("trained_mix"), "dots": logs("replayed_groups")},
    ),
    "ppo least roc tti clip_delta": (
        EPISODES,
        [
            *CRITIC,
            "Least.warm_up = 8",
            "Least.quantile = 0.9",
            "Tti.every = 2",
            "Tti.growth = 1.0",
            "clip_delta.threshold = 5.0",
        ],
        {
            "least": positive("stopped_episodes"),
            "roc": lambda run: drops_some(run) and set(values(run, "group_size")) == {8},
            "tti": lambda run: values(run, "turn_cap") == [2, 2, 3, 3, 4, 4],
            "clip_delta": has_a_negative_value,
        },
    ),
}


def test_every_shipped_plug_in_is_in_a_run_here_or_has_its_own():
    plugins = {name for name, path in shipped().items() if path.parent.name == "plugins"}
    stacked = {name for *_, signs in STACKS.values() for name in signs}
    assert plugins - stacked == {"brorl", "saturn", "swe_rl"}


@pytest.mark.slow
@pytest.mark.usefixtures("readable_noise")
@pytest.mark.parametrize("recipes", STACKS)
def test_each_acts_resumes_exactly_and_compiles_nothing_after_step_one(flags, tmp_path, recipes):
    changes, bindings, signs = STACKS[recipes]
    with compilations_by_step() as (on_log, compiled):
        unbroken = train(flags, tmp_path, recipes, changes | {"on_log": on_log}, bindings)
    assert len(compiled) == STEPS and compiled[-1] == compiled[0]
    assert [name for name, sign in signs.items() if not sign(unbroken)] == []
    assert all(values(unbroken, "updates")) and not any(values(unbroken, "skipped_updates"))

    for step in ("4", "6"):
        (tmp_path / "checkpoints" / step).rename(tmp_path / f"aside-{step}")
    resumed = train(flags, tmp_path, recipes, changes, bindings)
    assert_trees_identical(resumed.params, unbroken.params)
    assert learned(resumed) == learned(unbroken)


def learned(run):
    """Returns the metrics, without those that depend on which episodes meet in the sampler."""
    by_chance = ["logp_gap", "decode_steps", "occupancy", "prefill_tokens"]
    by_chance = by_chance if "turns" in run.metrics[0] else []
    return without_timing([step | dict.fromkeys(by_chance) for step in run.metrics])


NEUTRAL = {
    "dars siri regrama ulorl xrpo grpo_lambda dots rorecomp dot hints apriel ppo_ewma vcpo": (
        "grpo",
        {},
        "Dars.most=4 Siri.least=1.0 Regrama.most=0.0 ulorl.entropy=0.0 xrpo.coef=0.0 "
        "grpo_lambda.coef=0.0 Dots.pool=1 Dots.replay=0.0 Rorecomp.share=1.0 Dot.margin=1.0 "
        "Hints.shares=[] Apriel.most=1.0 easy_length_penalty.coef=0.0 PpoEwma.age=0.0",
    ),
    # On fresh samples MinPRO is REINFORCE, and ReLIFT never has a batch of 99 unsolved prompts.
    "minpro grama expand limr seele relift": (
        "grpo",
        {"lora_rank": 4},
        "Expand.start=1.0 Expand.reviewed=0 Limr.epochs=1 Limr.threshold=-1e9 Seele.rounds=1 "
        "Relift.batch=99",
    ),
    "least roc tti clip_delta": (
        "ppo",
        EPISODES,
        "Least.most=0.0 Least.warm_up=1 Roc.factor=1 Tti.first=4 clip_delta.threshold=None "
        "clip_delta.delta=False",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipes", NEUTRAL)
def test_neutral_settings_give_the_base_run(flags, tmp_path, recipes):
    base, changes, settings = NEUTRAL[recipes]
    # Adam would blow up the rounding in gradients that are all but 0.
    shared = ["Updates.optimizer = @optax.sgd()", *(CRITIC if base == "ppo" else ())]
    changes = {"data": rows((1, 0, 1, 6))} | changes | {"lr": 0.05, "steps": 4}
    plain = train(flags, tmp_path / "plain", base, changes, shared)
    run = train(flags, tmp_path / "run", f"{base} {recipes}", changes, shared + settings.split())
    assert values(run, "reward") == values(plain, "reward")
    assert values(run, "tokens") == values(plain, "tokens")
    assert_trees_close(values(run, "grad_norm"), values(plain, "grad_norm"))
    assert_trees_close(run.params, plain.params)
    assert sum(norm > 0 for norm in values(plain, "grad_norm")) >= 3


@pytest.mark.slow
def test_a_group_far_larger_than_the_slots_gives_the_same_update(flags, tmp_path):
    changes = {"samples": None, "prompts": 1, "steps": 1, "data": rows((1,)), "lr": 1.0}
    few, many = (
        train(
            flags,
            tmp_path / str(slots),
            "brorl",
            changes,
            [f"Rollout.slots = {slots}", "Updates.optimizer = @optax.sgd()"],
        )
        for slots in (16, 256)
    )
    assert values(few, "group_size") == [256] and values(few, "grad_norm")[0] > 0
    assert values(few, "decode_steps")[0] > 8 * values(many, "decode_steps")[0]
    assert_trees_close(few.params, many.params)


@pytest.mark.slow
def test_saturn_begins_with_its_easiest_problems(flags, tmp_path):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=2048)
    changes = {"model": model, "data": "task:sat(levels=2, size=20)", "reward": None, "steps": 1}
    run = train(flags, tmp_path / "run", "saturn", changes)
    easiest = {row["prompt"] for row in load_examples(changes["data"]).rows if not row["level"]}
    assert {line["prompt"] for line in samples(run)} < easiest and values(run, "level") == [0]


@pytest.mark.slow
def test_a_schedule_keeps_a_plug_ins_extra_samples_with_their_group(flags, tmp_path):
    bindings = ["Hints.train_on = 'plain'", "Schedule.warm_up = 0"]
    run = train(flags, tmp_path, "flash dars hints", bindings=bindings)
    assert set(values(run, "kept_groups")) == {4} and max(values(run, "group_size")) > 4
    for step in run.metrics:
        ids = [tuple(s["id"]) for s in read_lines(tmp_path / f"samples/{step['step']:06d}.jsonl")]
        assert len(ids) == len(set(ids))


@pytest.mark.slow
def test_a_cut_changes_what_is_trained_on_and_not_what_is_reported(flags, tmp_path):
    changes = {"reward": lambda completion: 1.0, "steps": 1, "max_new_tokens": 24}
    plain, cut = (train(flags, tmp_path / name, name, changes) for name in ("grpo", "dot"))
    assert values(cut, "tokens") == values(plain, "tokens") and values(cut, "cut_replies")[0] > 0
    assert sum(len(line["tokens"]) for line in samples(cut)) < values(plain, "tokens")[0]


@pytest.mark.slow
def test_old_groups_do_not_hide_that_a_reward_is_still_down(flags, tmp_path):
    is_down = []

    def reward(completion):
        return 1 / 0 if is_down else len(completion) % 2

    train(flags, tmp_path, "dots", {"reward": reward, "steps": 1})
    is_down.append(True)
    train(flags, tmp_path, "dots", {"reward": reward, "steps": 2})
    with pytest.raises(jaxrl4llm.RunFailed, match="failed on every sample"):
        train(flags, tmp_path, "dots", {"reward": reward, "steps": 3})


@pytest.mark.slow
def test_evaluation_meets_no_plug_in(flags, tmp_path):
    changes = {"eval_data": rows((6,), 2), "eval_every": 1, "steps": 1, "data": rows((6,), 4)}
    run = train(
        flags, tmp_path, "hints dars", changes, ["Hints.place = 'reply'", "Hints.shares=[1]"]
    )
    assert values(run, "hinted_groups") == [4] and values(run, "reward") == [0]
    assert [(result["reward"], result["examples"]) for result in run.evaluations] == [(0, 2)] * 2


def test_recipes_add_up_their_plug_ins_once_each_and_an_empty_list_clears_them():
    def names(recipes, *bindings):
        return build_run(recipes.split(), {}, bindings)[1].values["Run.plugins"]

    assert names("dars lite_ppo siri dars") == "[@Dars(), @Siri()]"
    assert names("dars", "Run.plugins = [@xrpo()]") == "[@Dars(), @xrpo()]"
    assert names("dars siri", "Run.plugins = []", "Run.plugins = [@Dot()]") == "[@Dot()]"


@pytest.mark.slow
def test_a_stage_goes_where_its_role_says_whatever_the_order_of_recipes():
    def stages(recipes):
        algorithm = apply_plugins(build_run(recipes.split(), {})[0]).algorithm
        return [getattr(s, "func", s).__name__ for s in (*algorithm.credit, *algorithm.terms)]

    credit = ["grpo_lambda", "overlong_penalty", "median_centered", "xrpo"]
    for recipes in ("dapo xrpo minpro mc_grpo grpo_lambda", "grpo_lambda mc_grpo minpro xrpo dapo"):
        assert stages(recipes) == [*credit, "minpro", "kl_penalty", "entropy_bonus"]


@pytest.mark.slow
def test_a_users_function_layers_too(flags, tmp_path):
    @jaxrl4llm.register
    @layer("after advantages")
    def freeze(batch, *, size: float = 0.0):
        return batch.with_metrics(update_scale=size)

    run = train(
        flags, tmp_path, "rloo", {"steps": 1, "data": rows((1,))}, ["Run.plugins = [@freeze()]"]
    )
    assert values(run, "grad_norm")[0] > 0
    assert_trees_identical(run.params, jaxrl4llm.load(flags["model"], mesh=flags["mesh"]).params)
    with pytest.raises(UsageError, match="unknown role 'before'"):
        layer("before")


NO_COLUMNS = {"data": [{"prompt": "a", "solution": " "}], "reward": lambda: 0.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipes", "changes", "bindings", "message"),
    [
        ("least", EPISODES, [], "least needs a critic; layer it over ppo"),
        ("ppo least", {}, [], "least needs episodes; add --env"),
        ("ppo least flash", EPISODES, [], "least asks the critic while episodes run"),
        ("tti", {}, [], "tti needs episodes"),
        ("roc", {}, [], "roc needs episodes"),
        ("clip_delta", {}, [], "clip_delta needs episodes"),
        ("hints", EPISODES, [], "hints needs single turns"),
        ("drpo", EPISODES, [], "drpo needs single turns"),
        ("expand", {}, [], "expand needs adapters; set --lora-rank"),
        ("regrama", {"lora_rank": 2}, [], "regrama needs all weights"),
        ("hints", NO_COLUMNS, [], "hints reads it, but .* has none. Add it, or set Hints.column"),
        ("relift", {}, ["Relift.column = 'solutions'"], "'solutions'.*'solution'"),
        ("seele", NO_COLUMNS, [], "seele reads it"),
        ("curriculum", {}, ["Curriculum.column = 'solution'"], "needs a number in the column"),
        ("dars mc_grpo", {}, [], "dars and mc_grpo both decide the size of a group"),
        ("hints seele", {}, [], "hints and seele both decide which hint"),
        ("deepsearch sws", {}, [], "deepsearch and sws both decide how a task's group is sampled"),
        ("duet disaggregated", {}, [], "duet needs one sampler; choose a schedule without pools"),
        ("ppo deepsearch", {}, [], "deepsearch replaces the advantages"),
        ("nudge", {}, [], "'strategies'.*nudge reads it"),
        ("rl_plus", NO_COLUMNS, [], "'solution'.*rl_plus reads it"),
        ("sws", {}, [], "'answer'.*sws reads it"),
        ("self_play", {}, ["SelfPlay.max_tokens = 9"], "set SelfPlay.corpus"),
        ("echo", {"samples": 2}, [], "echo takes a vote; set --samples to 3"),
        ("recap", {}, [], "set Recap.data"),
        ("recap", {}, [f"Recap.data = {GENERAL!r}"], "too long for this run's batches"),
        ("relift recap", {}, [], "both decide how given replies are learned"),
        ("dots limr", {}, [], "dots and limr both decide which prompt"),
        ("minpro rover", {}, [], "minpro and rover both decide the loss"),
        ("grama regrama", {}, [], "grama and regrama both decide"),
        ("drpo xrpo", {}, [], "xrpo works through the advantages, but drpo does not"),
        ("ppo mc_grpo", {}, [], "mc_grpo replaces the advantages"),
        ("mc_grpo", {"samples": 3}, [], "set --samples to 4"),
        ("seele", {"samples": 6}, [], "cannot share 6 samples among 4 rounds"),
        ("dars", {}, ["Dars.most = 2"], "Dars.most is 2"),
        ("tis ppo_ewma", {}, [], "ppo_ewma changes the policy that a loss is clipped against"),
        ("sft dars", {}, [], "dars works on what the policy samples"),
        *((f"{base} drpo", {}, [], "drpo compares successes") for base in ("raft", "ppo")),
        ("on_policy_distill drpo", {}, [], "drpo compares successes"),
        *((f"{base} vcpo", {}, [], "so does another part") for base in ("tis", "flash minpro")),
        ("decoupled_ppo minpro", {}, [], "minpro weighs samples by the sampler's"),
        ("sft minpro", {}, [], "minpro replaces a loss that reads advantages"),
        ("dpo grpo_lambda", {}, [], "grpo_lambda needs advantages"),
        ("ipa expand", EPISODES | {"lora_rank": 2}, [], "expand and Resampling.demonstrate"),
        ("grpo", {}, ["Run.plugins = [@whiten()]"], "whiten is in Run.plugins, but does not say"),
        ("hints", {}, ["Hints.place = 'reply'", "Hints.train_on = 'plain'"], "makes no sense"),
        ("hints", {}, ["Hints.max_tokens = 250"], "holds 256; lower Hints.max_tokens"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, tmp_path, recipes, changes, bindings, message):
    with pytest.raises(UsageError, match=message):
        train(flags, tmp_path / "run", recipes, changes, bindings)
    assert not (tmp_path / "run").exists()
