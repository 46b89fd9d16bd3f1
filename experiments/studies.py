"""What each comparison trains, and what it measures besides held-out accuracy."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from experiments import assisted, delayed, graded, guessing, lookup, rambling, running_sums
from jaxrl4llm import TrainedRun

Measure = Callable[[TrainedRun], float]


class Study(NamedTuple):
    """A comparison of methods on one task.

    `methods` maps each name, which is its recipes and perhaps a remark in brackets, to its
    bindings, in which `FOLDER` stands for the study's folder.
    """

    pretrain: Callable[[Path, int], Path]
    flags: Callable[[Path], dict[str, Any]]
    methods: dict[str, list[str]]
    steps: int = 40
    examples: int = 512
    pretraining_steps: int = 600
    evaluations: int = 1
    lr: float = 3e-4
    measures: Mapping[str, Measure] = {}


def recipes_of(method: str) -> list[str]:
    return method.partition(" (")[0].split()


def mean(*names: str, last: int = 0) -> Measure:
    """Averages the first of these metrics that a run logs, over all or the `last` steps."""

    def measure(run: TrainedRun) -> float:
        if (name := next((name for name in names if name in run.metrics[0]), None)) is None:
            return math.nan
        return fmean(step[name] for step in run.metrics[-last:] if step[name] is not None)

    return measure


def decoded(step: Mapping[str, Any]) -> float:
    """Returns all the tokens that a step generated, whether or not it trained on them."""
    return float(step["tokens"] + step["discarded_tokens"])


def _game(env: type, out: Path) -> dict[str, Any]:
    return {"env": env, "max_new_tokens": 2, "max_turns": guessing.TURNS}


_CRITIC = "critic_learning_rate = 1e-3"
_TUNED_CRITIC = ["critic_learning_rate = 2e-3", "Critics.head_rate = 0.05"]
_SMALL_CRITICS = [*_TUNED_CRITIC, "Critics.layers = 2"]
_TOKENS = {"Tokens sampled a step": mean("tokens")}
_DECODED = {"Tokens decoded a step": lambda run: fmean(map(decoded, run.metrics))}
_TIES = {"Tied groups trained on": mean("tied_trained_groups", "tied_groups")}
# With a slot for every reply in flight, none waits for newer weights.
_LOCKSTEP = ["Schedule.lockstep = True", "Rollout.slots = 1600"]
_NEVER_ENDED = ["Palette.min_wins = 0.0"]
_FAST = "learning_rate = 1e-3"
_STALE = ["Schedule.max_age = 24", "Schedule.warm_up = 0", *_LOCKSTEP]
_NO_CLIP = "importance_weights.clip = None"
STUDIES = {
    "methods": Study(
        running_sums.pretrain,
        running_sums.flags,
        {
            "grpo": [],
            "lite_ppo": [],
            "ppo": [_CRITIC],
            "asyppo": [_CRITIC, "Critics.layers = 2"],
            "attention_coupled": ["attention_scores.nearest = 2"],
            "palette": [],
        },
        evaluations=5,
    ),
    "critics": Study(
        delayed.pretrain,
        delayed.flags,
        {
            "grpo": [],
            "ppo": _TUNED_CRITIC,
            "asyppo": _SMALL_CRITICS,
            "asyppo (both masks)": [*_SMALL_CRITICS, "mask_by_agreement.agreed = 0.2"],
        },
        steps=80,
        pretraining_steps=200,
        lr=1e-3,
        measures={
            "Explained variance, last 10 steps": mean("explained_variance", last=10),
            "Keys without advantage": delayed.masked_keys,
        },
    ),
    "schedules": Study(
        running_sums.pretrain,
        running_sums.flags,
        {name: [] for name in ("grpo", "flash", "areal", "april", "rollpacker", "disaggregated")},
        evaluations=5,
    ),
    "asynchrony": Study(
        running_sums.pretrain,
        running_sums.flags,
        {
            "grpo": [],
            "grpo flash": _LOCKSTEP,
            "grpo (twice the rate)": [_FAST],
            "grpo flash (twice the rate)": [*_LOCKSTEP, _FAST],
        },
        steps=80,
        lr=5e-4,
    ),
    "agents": Study(
        guessing.pretrain,
        partial(_game, guessing.Guessing),
        {"starpo": [], "rebn": [], "gigpo": [], "ipa": [], "ppo": [_CRITIC]},
        steps=80,
        evaluations=5,
        pretraining_steps=2000,
    ),
    "prefixes": Study(
        running_sums.pretrain,
        running_sums.flags,
        {
            "grpo": [],
            "palette": [],
            "palette (never ended)": _NEVER_ENDED,
            "palette (never ended, warmed up)": [*_NEVER_ENDED, "Palette.warm_up = 10"],
            "palette (as in the paper)": [
                *(*_NEVER_ENDED, "Palette.warm_up = 10"),
                *("Palette.share = 1.0", "Palette.length = 8"),
            ],
        },
    ),
    "plasticity": Study(
        partial(running_sums.pretrain, decay=1.5),
        running_sums.flags,
        {"grpo grama": [], "grpo regrama": ["Regrama.every = 10"]},
        pretraining_steps=1200,
        measures={"Inactive neurons, last 10 steps": mean("inactive_neurons", last=10)},
    ),
    "adapters": Study(
        running_sums.pretrain,
        lambda out: running_sums.flags(out) | {"lora_rank": 8},
        {
            "grpo": [],
            "grpo expand": ["Expand.until = 30"],
            "grpo expand (no review)": ["Expand.until = 30", "Expand.reviewed = 0"],
        },
    ),
    "losses": Study(
        running_sums.pretrain,
        running_sums.flags,
        {
            "grpo": [],
            "grpo (2 updates)": ["Updates.minibatches = 2"],
            "grpo rover": [],
            "grpo ulorl": ["ulorl.entropy = 0.3"],
            "grpo xrpo": [],
            "grpo (2 samples)": ["Run.samples = 2"],
            "grpo mc_grpo (2 samples)": ["Run.samples = 2"],
        },
        measures={"Entropy, last 10 steps": mean("entropy", last=10)},
    ),
    "brevity": Study(
        rambling.pretrain,
        rambling.flags,
        {
            **{f"grpo {name}".strip(): [] for name in ("", "grpo_lambda", "dot", "apriel", "drpo")},
            "grpo siri": ["Siri.period = 20"],
            "grpo rorecomp": [],
        },
        pretraining_steps=1000,
        measures={"Tokens in a held-out reply": lambda run: run.evaluations[-1]["lengths"]["mean"]},
    ),
    "ties": Study(
        graded.pretrain,
        running_sums.flags,
        {
            "grpo": [],
            "grpo dots": [],
            "grpo dars": [],
            "grpo limr": ["Limr.epochs = 1"],
            "grpo curriculum": ["Curriculum.window = 16"],
        },
        lr=1e-4,
        measures=_TIES | _TOKENS,
    ),
    "unsolved": Study(
        partial(running_sums.pretrain, habit=1.0, fours=3),
        running_sums.flags,
        {
            "grpo": [],
            "grpo hints": ["Hints.column = 'answer'", "Hints.place = 'reply'"],
            "grpo seele": ["Seele.column = 'answer'"],
            "grpo relift": ["Relift.column = 'answer'"],
        },
        steps=80,
        lr=1e-3,
        measures=_TIES | _TOKENS,
    ),
    "staleness": Study(
        running_sums.pretrain,
        running_sums.flags,
        {
            "grpo flash": _STALE,
            "grpo flash (no clip)": [*_STALE, _NO_CLIP],
            **{f"grpo flash {name}": _STALE for name in ("minpro", "vcpo", "ppo_ewma")},
            "grpo": [],
        },
        steps=60,
        lr=1e-3,
        measures={"Mean age": mean("mean_staleness")},
    ),
    "turns": Study(
        guessing.pretrain,
        partial(_game, guessing.Guessing),
        {f"ppo {name}".strip(): [_CRITIC] for name in ("", "least", "tti", "roc")},
        pretraining_steps=2000,
        measures=_TOKENS,
    ),
    "rollouts": Study(
        running_sums.pretrain,
        running_sums.flags,
        {
            **{f"grpo {name}".strip(): [] for name in ("", "deepsearch", "arrol", "duet")},
            "grpo (4 samples)": ["Run.samples = 4"],
            "grpo echo": ["Echo.answers = 'exact'"],
            "grpo rl_plus": ["RlPlus.column = 'answer'"],
            **{f"grpo {name}": [] for name in ("maxrl", "curiosity", "scale_rl")},
            "grpo (4 updates)": ["Updates.minibatches = 4"],
            "grpo dppo (4 updates)": ["Updates.minibatches = 4"],
        },
        measures=_DECODED,
    ),
    "votes": Study(
        partial(running_sums.pretrain, habit=0.0),
        running_sums.flags,
        {"grpo": [], "grpo echo": ["Echo.answers = 'exact'"]},
        measures=_DECODED,
    ),
    "overflow": Study(
        rambling.pretrain,
        lambda out: rambling.flags(out) | {"max_new_tokens": 2 * (rambling.DIGITS + 1)},
        {"grpo": [], "grpo lenvm": []},
        measures=_DECODED,
    ),
    "assisted": Study(
        assisted.pretrain,
        assisted.flags,
        {
            "grpo": [],
            "grpo nudge": [
                "Nudge.strategies = ['+', '-']",
                "Nudge.label = '#'",
                "Nudge.max_tokens = 2",
            ],
            "grpo self_distill": ["SelfDistill.label = '#'", "SelfDistill.max_tokens = 16"],
            "grpo sws": ["Sws.write = '{problem}?'", "Sws.answers = 'exact'", "Sws.max_tokens = 1"],
            "grpo recap": ["Recap.data = 'FOLDER/general.jsonl'", "Recap.prompt_tokens = 1"],
        },
        pretraining_steps=1000,
        measures={"Another skill": assisted.other_skill},
    ),
    "self_play": Study(
        lookup.pretrain,
        lookup.flags,
        {
            "grpo": [],
            "grpo self_play": ["SelfPlay.corpus = 'FOLDER/corpus.jsonl'", *lookup.BINDINGS],
        },
        pretraining_steps=1000,
    ),
    "process": Study(
        guessing.pretrain,
        partial(_game, guessing.Flattering),
        {"rebn": [], "rebn clip_delta": []},
        pretraining_steps=2000,
        measures={"Turns in a held-out episode": lambda run: run.evaluations[-1]["turns"]},
    ),
}
