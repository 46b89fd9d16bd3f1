"""Runs a job with the `train` command, as a user would."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.speed import workloads
from benchmarks.speed.job import Job, Record, assigned
from jaxrl4llm import __version__

_POLL_SECONDS = 0.05


def command(job: Job, scratch: Path) -> list[str]:
    work, code = job.workload, workloads.__file__
    flags: dict[str, Any] = {
        "model": job.model,
        "data": _saved(scratch / "rows.jsonl", job.rows),
        "steps": job.steps,
        "prompts": work.prompts,
        "samples": work.samples,
        "max-new-tokens": work.max_new_tokens,
        "lr": work.learning_rate,
        "dtype": job.dtype,
        "seed": job.seed,
        "eval-every": work.every,
        "out": scratch / "run",
    }
    bindings = {"Run.shuffle": False, "Sampling.top_k": work.top_k}
    if work.turns > 1:
        flags |= {"env": f"{code}:FollowUps(turns={work.turns})", "max-turns": work.turns}
        bindings["Interaction.max_context"] = 512
    else:
        flags["reward"] = f"{code}:{'is_right' if work.target else 'digit_share'}"
    if work.target:
        flags["eval-data"] = _saved(scratch / "held_out.jsonl", job.held_out)
        bindings["Evaluation.temperature"] = 0
    return [
        *(sys.executable, "-m", "jaxrl4llm", "train", "grpo", *job.settings.get("recipes", [])),
        *(f"--{name}={value}" for name, value in flags.items()),
        *(f"--bind={name}={value}" for name, value in bindings.items()),
    ]


def train(job: Job, record: Record, scratch: Path) -> None:
    with subprocess.Popen(command(job, scratch)) as process:
        while not record.reached(job.workload):
            time.sleep(_POLL_SECONDS)
            status = process.poll()
            for step in _lines(scratch / "run/metrics.jsonl")[len(record.steps) :]:
                record.steps.append(step | {"began": time.time() - step["seconds"]})
            record.accuracy = [line["reward"] for line in _lines(scratch / "run/eval.jsonl")[1:]]
            if status == 0:
                return
            if status:
                sys.exit(status)
        process.terminate()


def _saved(path: Path, rows: list[workloads.Row]) -> Path:
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def _lines(path: Path) -> list[Any]:
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole]


def main() -> None:
    with assigned(__version__) as (job, record), tempfile.TemporaryDirectory() as scratch:
        train(job, record, Path(scratch))
        if not job.workload.target and any(
            s["trained_tokens"] != s["tokens"] for s in record.steps
        ):
            sys.exit("a group tied and was skipped, so the comparison would be unfair")


if __name__ == "__main__":
    main()
