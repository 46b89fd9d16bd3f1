"""Usage, where TRL is installed: python -m benchmarks.with_trl GSM8K_JSONL STEPS"""

import sys
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks import workload

# Replies in one backward pass. All 32 at once would need several times the memory.
_MICRO_BATCH = 8


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.tokens: list[int] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(-time.perf_counter())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds[-1] += time.perf_counter()

    def reward(self, completions: list[Any], completion_ids: list[Any], **_: Any) -> list[float]:
        self.tokens.append(sum(len(ids) for ids in completion_ids))
        return [workload.digit_share(reply["content"]) for (reply,) in completions]


def main(data: str, steps: int) -> None:
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        settings = trl.GRPOConfig(
            out,
            max_steps=steps,
            num_generations=workload.SAMPLES,
            max_completion_length=workload.MAX_NEW_TOKENS,
            learning_rate=workload.LEARNING_RATE,
            temperature=1.0,
            beta=0.0,
            per_device_train_batch_size=_MICRO_BATCH,
            gradient_accumulation_steps=workload.PROMPTS * workload.SAMPLES // _MICRO_BATCH,
            # TRL's default recomputes layers, which would make it slower.
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            bf16=False,
            use_cpu=True,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
        )
        rows = datasets.Dataset.from_list(workload.rows(data, steps))
        trl.GRPOTrainer(
            workload.MODEL, watch.reward, args=settings, train_dataset=rows, callbacks=[watch]
        ).train()
    workload.report(watch.seconds, watch.tokens, version=trl.__version__)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
