"""Exports a policy whole or as an adapter, to a folder or the hub, and says what is lost."""

import logging
import os
import shlex
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from jaxrl4llm.base.errors import UsageError, require
from jaxrl4llm.base.io.paths import as_path, resolved
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.checkpoint.adapters import adapter_of
from jaxrl4llm.checkpoint.model_source import AdaptedModel, ModelSource, began_with, initial_model
from jaxrl4llm.checkpoint.run_folder import RunFolder
from jaxrl4llm.models.freezing import folded, merged_part, weight_shapes
from jaxrl4llm.models.hf.download import is_commit
from jaxrl4llm.models.hf.export import checked_dtype, export, export_adapter, require_unused
from jaxrl4llm.models.hf.push import Destination
from jaxrl4llm.models.lora import Adapter
from jaxrl4llm.models.model import Model
from jaxrl4llm.models.rounding import rounded_weights
from jaxrl4llm.sharding import hosts
from jaxrl4llm.sharding.memory import bytes_per_device

_log = logging.getLogger(__name__)
# Rounding is reported if it undoes this share of the changed weights, or errs by this share.
_NOTABLE = 0.1


def check_export(
    folder: str | os.PathLike[str] | None,
    dtype: str | None,
    push: str | None,
    public: bool,
    as_adapter: bool,
) -> Destination | None:
    """Refuses all that can be without the model, and returns the repository to push to."""
    require(
        folder is not None or push, "say where to export to: a new folder, --push REPO, or both."
    )
    require(push or not public, "--public is for --push; add --push REPO, or leave it out.")
    checked_dtype(dtype)
    if folder is not None:
        hosts.on_leader(partial(require_unused, resolved(as_path(folder))))
    if push is None:
        return None
    return hosts.on_leader(partial(Destination.checked, push, public, as_adapter))


def export_policy(
    model: Model,
    params: Params,
    model_source: ModelSource | None,
    folder: str | os.PathLike[str] | None,
    destination: Destination | None,
    *,
    dtype: str | None,
    as_adapter: bool,
) -> Path | str:
    """Writes an export and pushes it. Returns the folder, or without one the repository's URL."""
    adapter = _checked_adapter(model_source) if as_adapter else None

    def write(place: Path) -> Path:
        if adapter:
            return _export_adapter(model, adapter, place, dtype)
        return _export_whole(model, params, model_source, place, dtype)

    if not destination:
        return write(as_path(folder or ""))
    base = (adapter.revision and adapter.base) if adapter else _hub_base(model_source)
    hosts.on_leader(destination.create)
    with tempfile.TemporaryDirectory(prefix="jaxrl4llm-") as scratch:
        written = write(Path(scratch, "export") if folder is None else as_path(folder))
        url = hosts.on_leader(partial(destination.upload, written, base))
    return url if folder is None else written


def _hub_base(source: ModelSource | None) -> str | None:
    """Returns the id of the model on the hub that this one began as, where that is known."""
    if isinstance(source, AdaptedModel):
        return source.base_name if is_commit(source.base.revision) else None
    if source and source.run and is_commit(source.run.read_manifest()["model_revision"]):
        with suppress(UsageError):  # Only the card wants the name.
            return began_with(source.run)[0].partition("@")[0]
    return None


def _export_whole(
    model: Model, params: Params, model_source: ModelSource | None, folder: Path, dtype: str | None
) -> Path:
    """Writes a Hugging Face folder, and warns if `dtype` rounds away much of the training."""
    written = export(model, params, folder, dtype=dtype)
    if dtype and dtype != "float32" and model_source and model_source.run:
        loss = _describe_rounding(
            model, folded(params), _read_start(model, model_source.run), dtype
        )
        has_adapter = model_source.lora and not model.decoder.config.classifier
        other = ", or export with --adapter" if has_adapter else ""
        if loss and hosts.is_leader():
            _log.warning(
                "%s To keep it exactly, leave out --dtype and load in float32%s.", loss, other
            )
    return written


def _checked_adapter(model_source: ModelSource | None) -> Adapter:
    require(
        model_source and (model_source.lora or isinstance(model_source, AdaptedModel)),
        "only a run that was trained with --lora-rank has adapters; leave out --adapter.",
    )
    assert model_source
    require(
        not model_source.model.decoder.config.classifier,
        "a reward model's adapters come with a new head; leave out --adapter.",
    )
    return adapter_of(model_source)


def _export_adapter(model: Model, adapter: Adapter, folder: Path, dtype: str | None) -> Path:
    """Writes adapters as PEFT does, and warns if they fit no published model."""
    written = export_adapter(model, adapter, folder, dtype=dtype)
    if adapter.base_is_run and hosts.is_leader():
        _log.warning(
            "this adapter fits no published model: it was trained on top of %s, whose changes it "
            "does not hold. Write that with `jaxrl4llm export %s BASE` and load the adapter onto "
            "BASE, or leave out --adapter to export the whole model.",
            adapter.base,
            shlex.quote(adapter.base),
        )
    return written


def _read_start(model: Model, run: RunFolder) -> Params | None:
    """Reads the weights that the run began with, unless they are gone or do not fit in memory."""
    start, mesh = None, model.decoder.mesh
    try:
        source = initial_model(
            run, model.placement, model.decoder.dtype.name, "--model", download=False
        )
        size = bytes_per_device(weight_shapes(source.model.decoder))
        if size <= model.placement.memory.spare(mesh):
            start = source.read_params()
    except UsageError as error:
        _log.info("%s", error)
    return start if all(hosts.gather(start is not None)) else None


def _describe_rounding(
    model: Model, params: Params, start: Params | None, dtype: str
) -> str | None:
    """Says how much of training's change is lost in `dtype`, or returns `None` if little is."""
    if start is None:
        return (
            f"rounding to {dtype} keeps small changes only on average. The error was not measured, "
            "since the run's first weights are gone or do not fit beside these."
        )
    sums = np.zeros(4)
    for path, like in flatten_dict(model.decoder.shapes()).items():
        layers = np.ndindex(like.shape[:1] if path[0] == "layers" else ())
        for layer in layers if path[0] in (*start, "layers") else ():  # A new head has no start.
            pair = (merged_part(weights, path, layer) for weights in (params, start))
            sums += np.asarray(_rounding(*pair, dtype))
    changed, undone, change, error = sums
    if not change or max(undone / changed, np.sqrt(error / change)) < _NOTABLE:
        return None
    return (
        f"{dtype} keeps training's change only on average: {undone / changed:.0%} of the weights "
        f"that it changed are as before, and the rounding error is {np.sqrt(error / change):.0%} "
        "of the change's size."
    )


@partial(jax.jit, static_argnums=2)
def _rounding(trained: jax.Array, start: jax.Array, dtype: str) -> jax.Array:
    """Sums the weights changed, those that rounding undoes, the squared change and its error."""

    def rounded(weights: jax.Array) -> jax.Array:
        # Without the barrier, the compiler may skip a conversion that is undone at once.
        narrow = jax.lax.optimization_barrier(rounded_weights(weights, dtype))
        return jnp.asarray(narrow, jnp.float32)

    change, kept = trained - start, rounded(trained) - rounded(start)
    terms = (change != 0, (change != 0) & (kept == 0), change**2, (kept - change) ** 2)
    return jnp.stack([term.sum(dtype=jnp.float32) for term in terms])
