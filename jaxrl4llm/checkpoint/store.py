"""Orbax checkpoints: asynchronous, atomic and pruned."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from jaxrl4llm.base.errors import UsageError
from jaxrl4llm.checkpoint.folder import RunFolder

_TRASH = "pruned"


@dataclass
class _KeepNewestAndBest:
    folder: RunFolder
    newest: int

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = {*sorted(steps)[-self.newest :], self.folder.best_step(steps)}
        return [step in kept for step in steps]


class Checkpoints:
    """Writes a run's checkpoints. Each holds named trees of arrays, and `progress` as JSON."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(
            preservation_policy=_KeepNewestAndBest(folder, keep),
            cleanup_tmp_directories=True,
            # Pruning renames first, so a crash cannot leave half a checkpoint under its number.
            todelete_subdir=_TRASH,
        )
        self._folder = folder
        self._manager = ocp.CheckpointManager(folder.checkpoints, options=options)
        self._newest = max(folder.saved_steps(), default=None)
        self._pending = False

    def save(self, step: int, trees: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        """Returns once the arrays may be donated. An earlier save's failure is raised here."""
        if step == self._newest:
            return
        self.wait()
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        args = ocp.args.Composite(**items, progress=ocp.args.JsonSave(dict(progress)))
        with self._reporting():
            self._manager.save(step, args=args, force=True)
        self._newest, self._pending = step, True

    def check(self) -> None:
        """Raises a background save's failure, if there has been one."""
        if self._pending and not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        self._pending = False
        with self._reporting():
            self._manager.wait_until_finished()
        shutil.rmtree(self._folder.checkpoints / _TRASH, ignore_errors=True)

    def close(self) -> None:
        self.wait()
        self._manager.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise OSError(
                f"cannot save a checkpoint in {self._folder.checkpoints}: {error!s:.300}\n"
                "Earlier checkpoints are intact. Make room or repair the disk, then resume."
            ) from error


def read_tree(path: Path, shapes: Any) -> Any:
    """Restores arrays to the shardings in `shapes`, whatever devices wrote them."""
    args = ocp.args.PyTreeRestore(shapes, ocp.checkpoint_utils.construct_restore_args(shapes))
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.restore(path, args=args)
    except Exception as error:  # Orbax raises the bare class for a damaged array.
        raise UsageError(
            f"cannot restore {path}: {error!s:.300}\nIf the checkpoint is damaged, move it out "
            "of the folder, and the one before it will be used."
        ) from error


def read_progress(checkpoint: Path) -> dict[str, Any]:
    with ocp.Checkpointer(ocp.JsonCheckpointHandler()) as checkpointer:
        return dict(checkpointer.restore(checkpoint / "progress"))


def write_tree(path: Path, tree: Any) -> None:
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path, tree, force=True)
