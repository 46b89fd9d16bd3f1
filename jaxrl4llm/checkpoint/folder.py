"""The run folder. docs/runs.md describes its format."""

import fcntl
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxrl4llm.base.errors import UsageError, require, unknown
from jaxrl4llm.base.files import read_json, write_json, write_text
from jaxrl4llm.base.protocols import Arrays
from jaxrl4llm.checkpoint.archive import Archive, write_archive
from jaxrl4llm.checkpoint.logs import StepLog, to_lines

FORMAT_VERSION = 1
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.metrics = StepLog(self.path / "metrics.jsonl")
        self.evaluations = StepLog(self.path / "eval.jsonl")
        self.warm_up = StepLog(self.path / "warm_up.jsonl")
        self.config = self.path / "config.gin"
        self.model = self.path / "model"
        self.critic = self.path / "critic"
        self.fitted = self.path / "fitted"
        self.checkpoints = self.path / "checkpoints"
        self.reference = self.path / "reference"
        self.tensorboard = self.path / "tensorboard"
        self._samples = self.path / "samples"
        self._manifest = self.path / "run.json"

    @property
    def exists(self) -> bool:
        return self._manifest.is_file()

    def check_usable(self) -> None:
        """Refuses a place that holds someone's other files."""
        if self.exists or not self.path.exists():
            return
        require(
            self.path.is_dir() and all(entry.name[0] == "." for entry in self.path.iterdir()),
            f"{self.path} exists and is not a run folder; choose a new or empty --out.",
        )

    def read_manifest(self) -> dict[str, Any]:
        manifest = read_json(self._manifest)
        require(
            manifest.get("format_version") == FORMAT_VERSION,
            f"{self.path} has format version {manifest.get('format_version')}, but this release "
            f"reads version {FORMAT_VERSION}; upgrade jaxrl4llm.",
        )
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        write_json(self._manifest, {"format_version": FORMAT_VERSION, **manifest})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other runs out. The lock ends with its process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / _LOCK).open("w")
        except OSError as error:
            reason = f"cannot write to {self.path}: {error.strerror}. Choose another --out."
            raise UsageError(reason) from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                reason = f"another process is training in {self.path}; stop it or change --out."
                raise UsageError(reason) from error
            except OSError:
                pass  # Some mounted file systems have no locks.
            try:
                yield
            finally:
                # Processes that a reward forked share the lock and would keep it.
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_UN)

    def write_samples(self, step: int, episodes: Iterable[Mapping[str, Any]]) -> None:
        self._samples.mkdir(exist_ok=True)
        write_text(self._samples / f"{step:06d}.jsonl", to_lines(episodes))

    def write_fitted(self, name: str, arrays: Arrays) -> None:
        write_archive(self.fitted / f"{name}.npz", arrays)

    def read_fitted(self, name: str) -> Arrays:
        return Archive(self.fitted / f"{name}.npz")

    def rewind(self, step: int) -> None:
        """Forgets whatever happened after `step`."""
        self.metrics.rewind(step)
        self.evaluations.rewind(step)
        if step < 0:
            self.warm_up.path.unlink(missing_ok=True)
        for file in self._samples.glob("*.jsonl"):
            if file.stem.isdecimal() and int(file.stem) > step:
                file.unlink()

    def saved_steps(self) -> list[int]:
        """Orbax gives a checkpoint its plain number only when it is complete."""
        return sorted(int(d.name) for d in self.checkpoints.glob("*") if d.name.isdecimal())

    def best_step(self, among: Iterable[int]) -> int | None:
        """By held-out reward, or by loss where replies are given; the later one if they tie."""
        steps = set(among)
        ranked = [
            (result["reward"] if result.get("loss") is None else -result["loss"], result["step"])
            for result in self.evaluations.read()
            if result["step"] in steps and result.get("loss", result["reward"]) is not None
        ]
        return int(max(ranked)[1]) if ranked else None

    def pick_step(self, choice: str | None) -> int:
        """The checkpoint that `RUN`, `RUN@40` or `RUN@best` means."""
        saved = self.saved_steps()
        require(saved, f"{self.path} has no checkpoint yet; let it train until it saves one.")
        if choice is None:
            return saved[-1]
        steps = {str(step): step for step in saved}
        if (best := self.best_step(saved)) is not None:
            steps["best"] = best
        if choice not in steps:
            advice = "The run has no held-out results." if choice == "best" else ""
            raise unknown("checkpoint", choice, steps, advice)
        return steps[choice]
