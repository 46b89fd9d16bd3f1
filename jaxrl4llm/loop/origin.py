"""Resolves MODEL: a hub id, a Hugging Face folder, or a run (`RUN`, `RUN@40`, `RUN@best`)."""

from dataclasses import dataclass
from pathlib import Path

from jax.sharding import Mesh

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.checkpoint.folder import RunFolder
from jaxrl4llm.models.hub import locate
from jaxrl4llm.models.lora import Lora, merged_on
from jaxrl4llm.models.model import Model, describe_model
from jaxrl4llm.models.weights import read_weights
from jaxrl4llm.sharding.rules import placed_shapes


@dataclass(frozen=True)
class Origin:
    """A model whose weights have not been read yet.

    Attributes:
        model: Its description.
        revision: The hub's commit, or the run's step.
        checkpoint: The Orbax tree that holds the weights, if they are not safetensors.
        run: The run that it is from.
        lora: Set if the checkpoint holds adapters, for the weights in the run's `reference`.
    """

    model: Model
    revision: str | None
    checkpoint: Path | None = None
    run: RunFolder | None = None
    lora: Lora | None = None

    def read_params(self) -> Params:
        decoder = self.model.decoder
        if self.checkpoint is None or self.run is None:
            return read_weights(self.model.folder, decoder)
        if self.lora is None:
            return self._read(self.checkpoint, decoder.shapes())
        base = self._read(self.run.reference, decoder.shapes())
        return merged_on(decoder.mesh, self.lora.attach(base, self.read_adapters()))

    def read_adapters(self) -> Params:
        assert self.lora and self.checkpoint
        return self._read(self.checkpoint, self.lora.shapes())

    def _read(self, path: Path, shapes: Params) -> Params:
        from jaxrl4llm.checkpoint.store import read_tree  # Orbax is slow to import.

        return dict(read_tree(path, placed_shapes(shapes, self.model.decoder.mesh)))


def find_origin(name: str, mesh: Mesh, dtype: str | None) -> Origin:
    path, at, choice = name.rpartition("@")
    if RunFolder(name).exists:
        return run_origin(RunFolder(name), None, mesh, dtype)
    if at and RunFolder(path).exists:
        return run_origin(RunFolder(path), choice, mesh, dtype)
    folder, revision = locate(name)
    return Origin(describe_model(folder, mesh, dtype), revision)


def run_origin(run: RunFolder, choice: str | None, mesh: Mesh, dtype: str | None) -> Origin:
    adapted = run.read_manifest()["lora"]
    step = run.pick_step(choice)
    model = describe_model(run.model, mesh, dtype)
    lora = Lora(model.decoder, adapted["rank"], adapted["alpha"]) if adapted else None
    return Origin(model, f"step {step}", run.checkpoints / str(step) / "params", run, lora)
