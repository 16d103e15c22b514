"""What is trained, apart from its data and its layout."""

from dataclasses import dataclass
from functools import cached_property

import torch

from ..config.model import LlamaConfig, Precision
from ..objectives.combined import ObjectiveSpecs
from ..objectives.cost import count_flops
from ..parallel.stages import FlopCounts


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
    teacher: LlamaConfig | None = None
    teacher_layer: int | None = None  # after which its states are taken
    stored_states: bool = False  # then the teacher's states come with the rows, and no stage holds it
    z_loss: float = 0

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.precision)

    @property
    def online_teacher(self) -> LlamaConfig | None:
        return None if self.stored_states else self.teacher

    @property
    def teacher_dim(self) -> int:
        return self.teacher.dim if self.teacher else 0

    @cached_property
    def cost(self) -> FlopCounts:
        teacher = self.online_teacher
        return count_flops(self.model, self.objectives, self.seq_len, teacher, self.teacher_layer, self.frozen)
