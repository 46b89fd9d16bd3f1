"""What `run.json` records, and which changes a resumed run may make."""

import os
import platform
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import PurePath
from typing import Any

from jaxrl4llm import __version__
from jaxrl4llm.base.errors import require
from jaxrl4llm.checkpoint.folder import RunFolder
from jaxrl4llm.data.examples import Examples
from jaxrl4llm.loop.origin import Origin
from jaxrl4llm.loop.settings import Recorded
from jaxrl4llm.sharding.mesh import describe

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")
# These change how long a run lasts or how it is computed, and not what it is. Data is compared by
# its contents, so its path is here too.
_MAY_CHANGE = {
    "Evaluation.data",
    "Evaluation.every",
    "Rollout.slots",
    "Rollout.tokens_per_dispatch",
    "Run.data",
    "Run.dtype",
    "Run.keep_checkpoints",
    "Run.mesh",
    "Run.patience",
    "Run.reward_timeout",
    "Run.save_every",
    "Run.steps",
    "Sampled.refills",
    "Updates.remat",
    "Updates.row_length",
}


def new_manifest(
    recorded: Recorded, origin: Origin, data: Examples, held_out: Examples | None
) -> dict[str, Any]:
    decoder = origin.model.decoder
    device = decoder.mesh.devices.flat[0]
    return {
        "versions": {
            "jaxrl4llm": __version__,
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _PACKAGES},
        },
        "devices": {
            "platform": device.platform,
            "kind": device.device_kind,
            "count": decoder.mesh.size,
            "mesh": describe(decoder.mesh),
            "dtype": decoder.dtype.name,
        },
        "model_revision": origin.revision,
        "data": _identity(data),
        "eval_data": _identity(held_out) if held_out else None,
        "settings": dict(recorded.values),
    }


def continued(old: Mapping[str, Any], new: Mapping[str, Any], folder: RunFolder) -> dict[str, Any]:
    """The manifest of a resumed run. A change that would make it another run is refused."""
    changes = [
        f"{name} was {old['settings'][name]} and is now {value}"
        for name, value in new["settings"].items()
        # A setting that only one side has follows from another change, or from a newer release.
        if name not in _MAY_CHANGE and not _same(old["settings"].get(name, value), value)
    ]
    for key, name in (
        ("data", "Run.data (--data)"),
        ("eval_data", "Evaluation.data (--eval-data)"),
    ):
        if old[key] and new[key] and old[key] != new[key]:
            changes.append(f"{name} holds other rows than it did")
    carry = f" To carry the weights over, add --model {folder.path}." * bool(folder.saved_steps())
    require(
        not changes,
        f"cannot resume {folder.path}: {'; '.join(changes)}. Restore that, or choose a new "
        f"--out.{carry}",
    )
    return {
        **new,
        "model_revision": old["model_revision"],
        "eval_data": old["eval_data"] or new["eval_data"],
    }


def _same(was: str, now: str) -> bool:
    """Compares values as written. A path that is gone equals one with the same name: it moved."""
    old, new = (PurePath(value.strip("'\"")) for value in (was, now))
    moved = old.is_absolute() and new.is_absolute() and old.name == new.name
    return was == now or (moved and not os.path.exists(re.sub(r"[:@]\w+$", "", str(old))))


def _identity(examples: Examples) -> dict[str, Any]:
    return {"rows": len(examples.rows), "fingerprint": examples.fingerprint()}
