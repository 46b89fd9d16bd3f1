"""Writes a complete Hugging Face folder, or a PEFT adapter."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxrl4llm.base.errors import UsageError, require, unknown
from jaxrl4llm.base.io.files import read_json, write_json
from jaxrl4llm.base.io.gcs import uploading
from jaxrl4llm.base.io.paths import as_path, in_bucket, is_file, list_folder, resolved
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models.families import FAMILIES
from jaxrl4llm.models.freezing import folded, merged_part
from jaxrl4llm.models.hf.hub import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    PROCESSING,
    copy_description,
)
from jaxrl4llm.models.hf.stored import as_stored
from jaxrl4llm.models.hf.unread import take_unread
from jaxrl4llm.models.hf.weight_map import Piece, pieces
from jaxrl4llm.models.lora import Adapter
from jaxrl4llm.models.model import Model, write_description
from jaxrl4llm.models.rounding import rounded_weights
from jaxrl4llm.sharding import hosts
from jaxrl4llm.sharding.transfer import to_host

_DTYPES = ("bfloat16", "float16", "float32")
_SHARD_BYTES = 4 * 10**9


def export(
    model: Model,
    params: Params,
    folder: str | Path,
    *,
    dtype: str | None = None,
    shard_bytes: int = _SHARD_BYTES,
) -> Path:
    """Writes weights, config, tokenizer, chat template and stop ids. The folder appears whole.

    Args:
        model: The description.
        params: The weights.
        folder: A new or empty folder.
        dtype: The weights' type. The default is float32, because RL's updates are often smaller
            than the gaps between 16-bit numbers. Rounding here keeps them on average, which a
            library that loads float32 weights in 16 bits does not.
        shard_bytes: Weights beyond this size are split over several files.
    """
    dtype = checked_dtype(dtype)
    weights = _WeightFetcher(folded(params))

    def write() -> None:
        with _atomic_folder(target) as partial:
            write_description(model, partial)
            _write_settings(model, partial, dtype)
            tensors = chain(_tensors(model, weights, dtype), take_unread(partial))
            _write_shards(tensors, partial, shard_bytes)

    target = resolved(as_path(folder))
    hosts.on_leader(write)
    return target


def export_adapter(
    model: Model, adapter: Adapter, folder: str | Path, *, dtype: str | None = None
) -> Path:
    """Writes a LoRA adapter's folder, which `peft.PeftModel.from_pretrained` reads."""
    kind, config = jnp.dtype(checked_dtype(dtype)), model.decoder.config
    tensors = {name: array.astype(kind) for name, array in adapter.tensors.items()}
    whole = {name: array.astype(kind) for name, array in adapter.whole.items()}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": sorted({name.split(".")[-3] for name in tensors}),
        **(
            {"exclude_modules": ".*(vision|visual|audio).*"}
            if config.vision or config.wrapper
            else {}
        ),
        **({"fan_in_fan_out": True} if FAMILIES[config.family].transposed else {}),
        **adapter.whole_settings,
    }

    def write() -> None:
        with _atomic_folder(target) as partial:
            copy_description(model.folder, partial, PROCESSING if adapter.has_processing else ())
            write_json(partial / ADAPTER_CONFIG, settings)
            save_file(tensors | whole, partial / ADAPTER_WEIGHTS, {"format": "pt"})
            shutil.copymode(partial / ADAPTER_CONFIG, partial / ADAPTER_WEIGHTS)

    target = resolved(as_path(folder))
    hosts.on_leader(write)
    return target


def require_unused(target: Path) -> None:
    require(
        not is_file(target) and not list_folder(target),
        f"{target} already exists and is not empty; export to a new folder.",
    )


class _WeightFetcher:
    """A reader of sharded weights, which merges one matrix at a time, with all hosts' help."""

    def __init__(self, params: Params) -> None:
        self._params, self.registry_id = params, hosts.register(self)

    @hosts.replicated_call
    def fetch(self, path: tuple[str, ...], layer: tuple[int, ...]) -> np.ndarray:
        return to_host(merged_part(self._params, path, layer))


def checked_dtype(dtype: str | None) -> str:
    if (dtype := dtype or "float32") not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    return dtype


@contextmanager
def _atomic_folder(target: Path) -> Iterator[Path]:
    """Yields a place to write in, which becomes `target` once it is complete."""
    require_unused(target)
    if in_bucket(target):
        # Nothing loads a folder without its config, so that goes last.
        with uploading(target, last=("config.json", ADAPTER_CONFIG)) as partial:
            yield partial
        return
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        _remove_leftovers(target)
        yield partial
        partial.replace(target)
    except (OSError, SafetensorError) as error:
        fix = "Make room, or choose another place."
        raise UsageError(f"cannot write {target}: {error}. {fix}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove_leftovers(target: Path) -> None:
    """Deletes what killed exports to this place left. In a container, each may have our pid."""
    for entry in list_folder(target.parent):
        found = re.fullmatch(rf"\.{re.escape(target.name)}\.([0-9]{{1,8}})\.partial", entry.name)
        if found and (int(found[1]) == os.getpid() or not _is_running(int(found[1]))):
            shutil.rmtree(entry, ignore_errors=True)


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _write_settings(model: Model, folder: Path, dtype: str) -> None:
    config = read_json(folder / "config.json")
    config.pop("quantization_config", None)
    if "dtype" in (config.get("text_config") or ()):
        config["text_config"]["dtype"] = dtype
    spellings = [name for name in ("dtype", "torch_dtype") if name in config] or ["dtype"]
    write_json(folder / "config.json", config | dict.fromkeys(spellings, dtype))
    # Other runtimes look for stop ids in this file alone.
    path = folder / "generation_config.json"
    generation = read_json(path) if path.is_file() else {}
    generation.pop("_from_model_config", None)
    write_json(path, generation | {"eos_token_id": list(model.tokenizer.stop_ids) or None})


def _tensors(model: Model, weights: _WeightFetcher, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields every tensor. A layer's experts are fetched together, since they may be stored so."""
    config = model.decoder.config
    together = defaultdict[Any, dict[Any, list[Piece]]](dict)
    for path, leaf in flatten_dict(model.decoder.shapes()).items():
        for piece in pieces(path, leaf.shape, config):
            together[path[:2], piece.index[:1]].setdefault(path, []).append(piece)
    for (_, layer), parameters in together.items():
        plain: dict[str, np.ndarray] = {}
        for path, parts in parameters.items():
            array = rounded_weights(weights.fetch(path, layer), dtype)
            for piece in parts:
                plain |= piece.split(array[piece.index[1:]])
        yield from as_stored(FAMILIES[config.family], plain).items()


def _write_shards(tensors: Iterator[tuple[str, np.ndarray]], folder: Path, limit: int) -> None:
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.shard", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(part.nbytes for part in held.values()) + tensor.nbytes > limit:
            flush()
        held[name] = tensor
        total += tensor.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        numbering = f"-{index + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file = (folder / f"{index}.shard").rename(folder / f"model{numbering}.safetensors")
        shutil.copymode(folder / "config.json", file)  # safetensors writes for the owner alone.
        weight_map |= dict.fromkeys(names, file.name)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
