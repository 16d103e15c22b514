"""One pipeline stage's slice of the frozen reverse model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel.stages import split_layers
from ..parallel.tensor import TensorGroup
from .attention import Geometry
from .batch import Batch
from .config import LlamaConfig
from .llama import Llama


class Teacher:
    """Not an nn.Module, so that the student's optimizer and checkpoints cannot find it."""

    def __init__(
        self, config: LlamaConfig, group: TensorGroup, layer: int | None = None, stage: int = 0, stages: int = 1
    ) -> None:
        """The states are taken after the final norm, or after the first `layer` layers."""
        self.config, self.layer = config, layer
        self.last = stage == stages - 1
        layers = split_layers(layer or config.layers, stages)[stage]
        self.model = Llama(config, group, layers, embedding=stage == 0, norm=self.last and layer is None)
        self.model.requires_grad_(False)

    @torch.no_grad()
    def advance(self, batch: Batch, hidden: Tensor | None = None) -> Tensor:
        """Take the previous stage's output, if any, through this slice. All are [B, T, teacher's width].

        The last stage returns the states in the rows' own order: at j, having read from the document's end back to j.
        """
        flipped = batch.flipped()
        if hidden is None:
            hidden = self.model.embed_tokens(flipped.tokens)
        output: Tensor = self.model(hidden, Geometry.of(flipped.positions, self.config))[1]
        if not self.last:
            return output
        output = (
            self.model.norm(output)
            if self.layer is None
            else F.rms_norm(output, [self.config.dim], eps=self.config.norm_eps)
        )
        return output.flip(1)
