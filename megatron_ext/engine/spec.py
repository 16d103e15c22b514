"""What is trained, apart from its data and its layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..config.model import LlamaConfig, Precision
from ..model.streams import Encoder, Stored, Stream
from ..objectives.chosen import ObjectiveSpecs, declared_streams
from ..objectives.cost import count_flops
from ..parallel.stages import FlopCounts
from ..runs.lineage import Joined


def dtype_of(precision: Precision) -> torch.dtype:
    """Return the type of the weights and activations. In fp8 only the layers' matmuls round their inputs further."""
    return torch.float32 if precision == "fp32" else torch.bfloat16


@dataclass(frozen=True)
class ModelSpec:
    model: LlamaConfig
    objectives: ObjectiveSpecs
    seq_len: int
    precision: Precision = "fp32"
    seed: int = 0
    frozen: bool = False  # the backbone
    given: Mapping[str, Stream] = field(default_factory=dict)  # the streams that the job supplies, such as a teacher
    z_loss: float = 0
    joined: Mapping[str, Joined] = field(default_factory=dict)  # the objectives that a branch has added

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.precision)

    @cached_property
    def streams(self) -> dict[str, Stream]:
        return {**self.given, **declared_streams(self.objectives, self.model)}

    @cached_property
    def encoders(self) -> dict[str, Encoder]:
        return {name: stream for name, stream in self.streams.items() if isinstance(stream, Encoder)}

    @property
    def stored_dim(self) -> int:
        """Return the width of the states that come with the rows, or 0 if none do."""
        return sum(stream.dim for stream in self.streams.values() if isinstance(stream, Stored))

    @cached_property
    def cost(self) -> FlopCounts:
        return count_flops(self.model, self.objectives, self.seq_len, self.streams, self.frozen)
