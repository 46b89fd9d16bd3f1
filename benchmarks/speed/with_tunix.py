"""Runs a job with Tunix's `GRPOLearner` and its built-in sampler. It takes Llama models only."""

import dataclasses
import functools
import importlib.metadata
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
import tunix
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors

from benchmarks.speed import workloads
from benchmarks.speed.job import Job, Record, assigned

_CONFIG_NAMES = {
    "num_layers": "num_hidden_layers",
    "vocab_size": "vocab_size",
    "embed_dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "weight_tying": "tie_word_embeddings",
}


class TargetReached(Exception):
    pass


class Timed(tunix.GRPOLearner):
    """Tunix has no hook around a step, so two private methods are wrapped."""

    job: Job
    record: Record
    held_out: list[str]

    def _generate_and_compute_advantage(self, *arguments: Any, **options: Any) -> Any:
        # It would otherwise draw every step with the same key.
        key = jax.random.fold_in(jax.random.PRNGKey(self.job.seed), len(self.record.steps))
        self.rl_engine.cluster_config.rollout_config.seed = key
        batch = super()._generate_and_compute_advantage(*arguments, **options)
        # It draws a stop token, as the others do, but leaves that out of the reply.
        budget = self.job.workload.max_new_tokens
        self.record.sampled(int(np.minimum(batch.completion_mask.sum(axis=-1) + 1, budget).sum()))
        return batch

    def _run_global_step(self, *arguments: Any, **options: Any) -> None:
        self.record.begin()
        super()._run_global_step(*arguments, **options)
        jax.block_until_ready(nnx.state(self.rl_engine.actor_trainer.model))
        if self.record.end(self.job.workload, self._accuracy):
            raise TargetReached

    def _accuracy(self) -> float:
        training = self.rl_engine.cluster_config.rollout_config
        greedy = dataclasses.replace(training, top_k=1, seed=None)  # Sampling consumed the key.
        texts = self.rl_engine.rollout.generate(self.held_out, greedy).text
        answers = [row["answer"] for row in self.job.held_out]
        return float(np.mean(list(map(workloads.is_right, texts, answers))))


def load(job: Job, mesh: Any) -> Any:
    stored = json.loads((Path(job.model) / "config.json").read_text())
    config = llama.ModelConfig(
        **{name: stored[key] for name, key in _CONFIG_NAMES.items()},
        head_dim=stored["hidden_size"] // stored["num_attention_heads"],
        remat_config=llama.RematConfig.DECODER if job.settings["remat"] else llama.RematConfig.NONE,
    )
    # Its Llama ignores the configured base, and would be another model.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=config.rope_theta)
    return create_model_from_safe_tensors(job.model, config, mesh, jnp.dtype(job.dtype))


def cluster(job: Job, mesh: Any, prompt_length: int) -> Any:
    work = job.workload
    adamw = optax.adamw(work.learning_rate, weight_decay=0)
    return tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys([tunix.Role.ACTOR, tunix.Role.ROLLOUT], mesh),
        rollout_engine="vanilla",
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), adamw),
            max_steps=job.steps,
            eval_every_n_steps=job.steps + 1,
            mini_batch_size=work.prompts,
            rollout_micro_batch_size=work.prompts,
            train_micro_batch_size=job.settings["micro_prompts"],
        ),
        rollout_config=tunix.RolloutConfig(
            max_prompt_length=prompt_length,
            max_tokens_to_generate=work.max_new_tokens,
            kv_cache_size=prompt_length + work.max_new_tokens,
            temperature=1.0,
            top_p=1.0,
            top_k=work.top_k or None,
        ),
    )


def train(job: Job, record: Record) -> None:
    work, tokenizer = job.workload, transformers.AutoTokenizer.from_pretrained(job.model)
    # It masks every padding token, and SmolLM2's also ends each turn of a prompt.
    tokenizer.pad_token = "<|endoftext|>"
    render = functools.partial(
        tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True
    )
    prompts, held_out = ([render(row["prompt"]) for row in r] for r in (job.rows, job.held_out))
    longest = max(len(tokenizer.encode(prompt)) for prompt in prompts + held_out)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("fsdp", "tp"))

    def reward(completions: list[str], answer: Any, **_: Any) -> list[float]:
        return [workloads.reward(work, *pair) for pair in zip(completions, answer, strict=True)]

    learner = Timed(
        tunix.RLCluster(
            actor=load(job, mesh), tokenizer=tokenizer, cluster_config=cluster(job, mesh, longest)
        ),
        tunix.GRPOConfig(num_generations=work.samples, num_iterations=1, beta=0.0),
        reward_fns=[reward],
    )
    learner.job, learner.record, learner.held_out = job, record, held_out
    columns = (np.reshape(c, (job.steps, -1)) for c in (prompts, [r["answer"] for r in job.rows]))
    with suppress(TargetReached):
        learner.train([{"prompts": p, "answer": a} for p, a in zip(*columns, strict=True)])
    record.steps = [step for step in record.steps if "seconds" in step]


if __name__ == "__main__":
    # It keeps compiled programs between runs, as we do.
    jax.config.update("jax_compilation_cache_dir", str(Path.home() / ".cache/jaxrl4llm/tunix"))
    with assigned(importlib.metadata.version("google-tunix")) as given:
        train(*given)
