"""The objectives of a `transformers` model, as one module on top of its states."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..checkpoint.names import ABOUT, HEADS
from ..model.attention import AttentionContext
from ..model.batch import Batch
from ..model.initialize import initialize
from ..model.streams import Encoder, EncoderModel
from ..objectives.accumulator import Key, LossAccumulator
from ..objectives.base import Context, States
from ..objectives.chosen import ObjectiveSpecs
from ..objectives.combined import Objectives, scale_gradient
from ..parallel.layers import Embedding
from ..parallel.tensor import TensorGroup

PREFIX = "objectives."


class Heads(Objectives):
    """Holds the objectives and their encoders, under the names that they have in our checkpoints."""

    def __init__(self, chosen: ObjectiveSpecs, context: Context) -> None:
        super().__init__(chosen, context)
        self.shape, self.settings = context.model, {name: config for name, (_, config) in chosen.items()}
        self.reads_embedding = any("embedding" in kind.reads for kind, _ in chosen.values()) or bool(self.streams)
        for name, stream in self.streams.items():
            if isinstance(stream, Encoder):
                owner, _, key = name.partition(".")
                self.members()[owner].add_module(key, encoder := EncoderModel(stream, TensorGroup()))
                initialize(encoder, context.seed, context.init_std or 0, PREFIX + name)

    def forward(  # type: ignore[override]
        self,
        hidden: Sequence[Tensor],
        embedding: Tensor | None,
        weight: Tensor,
        batch: Batch,
        scales: Mapping[Key, float],
        accumulator: LossAccumulator,
    ) -> Tensor:
        """Return the loss. `hidden` is each layer's input and the final states, and `weight` the output head [V, D]."""
        extras = {} if embedding is None else {"embedding": embedding.to(weight)}
        for name, stream in self.streams.items():
            if isinstance(encoder := isinstance(stream, Encoder) and self.get_submodule(name), EncoderModel):
                factor = self.settings[name.partition(".")[0]].backbone_weight_at(batch.step)
                extras[name] = encoder.states(batch, embedding=scale_gradient(extras["embedding"], factor))
            else:
                values = hidden[stream.layer].to(weight)  # type: ignore[union-attr, index]
                extras[name] = values if stream.trained else values.detach()
        trunk, final = hidden[max(0, len(hidden) - 2)].to(weight), hidden[-1].to(weight)
        states = States(trunk, final, AttentionContext.of(batch.positions, self.shape), extras)
        with torch.device("meta"):
            head = Embedding(len(weight), weight.shape[1], TensorGroup())
        del head.weight
        head.weight = weight  # type: ignore[assignment]
        self.speed = self.speed.model_copy(
            update={"losses": "triton" if weight.is_cuda and find_spec("triton") else "torch"}
        )
        return super().forward(states, batch, head, scales, accumulator)

    def save(self, folder: Path, state: Mapping[str, Tensor], step: int) -> None:
        """Write the heads' part of a model's `state`, as an export has it."""
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: each.detach().contiguous() for name, each in state.items() if name.startswith(PREFIX)}
        save_file(tensors, folder / HEADS, metadata={"format": "pt"})
        objectives = {name: config.model_dump(mode="json") for name, config in self.settings.items()}
        about = {"checkpoint": "", "step": step, "reverse": False, "objectives": objectives}
        (folder / ABOUT).write_text(json.dumps(about, indent=2))

    def load(self, file: Path | str) -> list[str]:
        """Fill each objective whose weights the file holds in the same sizes, and return their names."""
        stored, kept = load_file(file), []
        for name, objective in self.members().items():
            wanted: dict[str, Any] = objective.state_dict(prefix=f"{PREFIX}{name}.")
            if wanted and all(key in stored and stored[key].shape == each.shape for key, each in wanted.items()):
                objective.load_state_dict({key.removeprefix(f"{PREFIX}{name}."): stored[key] for key in wanted})
                kept.append(name)
        return kept
