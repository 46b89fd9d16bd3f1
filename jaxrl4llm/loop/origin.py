"""Resolves MODEL: a hub id, a Hugging Face folder, or a run (`RUN`, `RUN@40`, `RUN@best`)."""

from dataclasses import dataclass, replace
from pathlib import Path

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.checkpoint.folder import RunFolder
from jaxrl4llm.models.hub import locate
from jaxrl4llm.models.lora import Lora, merged_on
from jaxrl4llm.models.model import Model, describe_model
from jaxrl4llm.models.weights import read_weights
from jaxrl4llm.sharding.placement import Placement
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

    def for_episodes(self, tokens: int) -> "Origin":
        model = self.model.for_episodes(tokens)
        return replace(
            self, model=model, lora=self.lora and replace(self.lora, decoder=model.decoder)
        )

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


def find_origin(name: str, placement: Placement, dtype: str | None) -> Origin:
    if run := _as_run(name):
        return run_origin(*run, placement, dtype)
    folder, revision = locate(name, weights=placement.runs)
    return Origin(describe_model(folder, placement, dtype), revision)


def description_of(name: str) -> Path:
    """The folder with the model's `config.json`."""
    return run[0].model if (run := _as_run(name)) else locate(name, weights=False)[0]


def _as_run(name: str) -> tuple[RunFolder, str | None] | None:
    path, at, choice = name.rpartition("@")
    if RunFolder(name).exists:
        return RunFolder(name), None
    return (RunFolder(path), choice) if at and RunFolder(path).exists else None


def run_origin(
    run: RunFolder, choice: str | None, placement: Placement, dtype: str | None
) -> Origin:
    adapted = run.read_manifest()["lora"]
    step = run.pick_step(choice)
    model = describe_model(run.model, placement, dtype)
    lora = Lora(model.decoder, adapted["rank"], adapted["alpha"]) if adapted else None
    return Origin(model, f"step {step}", run.checkpoints / str(step) / "params", run, lora)
