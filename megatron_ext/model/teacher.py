"""One pipeline rank's slices of the frozen reverse model."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.model import LlamaConfig
from ..parallel.tensor import TensorGroup
from .attention import AttentionContext, AttentionFn
from .batch import Batch
from .llama import Llama


class Teacher:
    """Runs the reverse model. It is not an nn.Module, so the student's optimizer and checkpoints cannot find it."""

    def __init__(
        self,
        config: LlamaConfig,
        group: TensorGroup,
        layer: int | None = None,
        layers: Sequence[int] | None = None,
        first: bool = True,
        last: bool = True,
        layer_group: TensorGroup | None = None,
    ) -> None:
        """Take the states after the final norm, or after the first `layer` layers. By default it holds all layers."""
        self.config, self.layer = config, layer
        layers = range(layer or config.layers) if layers is None else layers
        self.model = Llama(config, group, layers, first, last and layer is None, layer_group)
        self.model.requires_grad_(False)

    @torch.no_grad()
    def advance(
        self,
        batch: Batch,
        hidden: Tensor | None = None,
        documents: AttentionFn | None = None,
        layers: Sequence[int] | None = None,
        last: bool = True,
    ) -> Tensor:
        """Take the previous stage's output, if any, through one stage's layers. `documents` are the flipped rows'.

        The last stage returns the states [B, T, teacher's width] in the rows' own order: at j, having read from the
        document's end back to j.
        """
        flipped, tokens = batch.flipped(), self.model.layer_group
        if hidden is None:
            hidden = tokens.scatter_tokens(self.model.embed_tokens(flipped.tokens))
        output: Tensor = self.model(hidden, AttentionContext.of(flipped.positions, self.config, documents), layers)[1]
        if not last:
            return output
        output = tokens.gather_tokens(output, batch.tokens.shape)
        if self.layer is None:
            return self.model.norm(output).flip(1)
        return F.rms_norm(output, [self.config.dim], eps=self.config.norm_eps).flip(1)
