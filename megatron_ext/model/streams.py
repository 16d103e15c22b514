"""Streams are states that ride the pipeline beside the model's own, for the objectives to read at its end."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.model import LlamaConfig
from ..parallel.tensor import TensorGroup
from .attention import AttentionContext, AttentionFn
from .batch import Batch
from .llama import Llama


@dataclass(frozen=True)
class Encoder:
    """A second transformer on the same rows. Its layers are dealt to the pipeline's stages, and sharded."""

    model: LlamaConfig
    reverse: bool = True  # then at j it has read from the document's end back to j
    trained: bool = True
    shares_embedding: bool = True  # with the backbone, which needs the same width
    layer: int | None = None  # takes its states after that many layers, RMS-normalised, and not after its final norm

    @property
    def layers(self) -> int:
        return self.layer or self.model.layers

    def reading(self, batch: Batch) -> Batch:
        """Return the rows as it reads them."""
        return batch.flipped() if self.reverse else batch


@dataclass(frozen=True)
class LayerState:
    """The backbone's residual stream after `layer` layers. Unless it is `trained`, no gradient flows back."""

    layer: int
    trained: bool = False


@dataclass(frozen=True)
class Stored:
    """States that were computed earlier, and come with the rows."""

    dim: int
    trained = False


Stream = Encoder | LayerState | Stored


def width_of(stream: Stream, backbone: LlamaConfig) -> int:
    return stream.dim if isinstance(stream, Stored) else (stream.model if isinstance(stream, Encoder) else backbone).dim


class EncoderModel(Llama):
    """Runs an encoder, or one pipeline rank's slices of it."""

    def __init__(
        self,
        stream: Encoder,
        group: TensorGroup,
        layers: Sequence[int] | None = None,
        first: bool = True,
        last: bool = True,
        layer_group: TensorGroup | None = None,
    ) -> None:
        layers = range(stream.layers) if layers is None else layers
        embedding, norm = first and not stream.shares_embedding, last and stream.layer is None
        super().__init__(stream.model, group, layers, embedding, norm, layer_group)
        self.stream = stream
        self.requires_grad_(stream.trained)

    def start(self, batch: Batch, embedding: Tensor | None = None) -> Tensor:
        """Return the first layer's input. `embedding` [B, T, D] is the backbone's, for an encoder that shares it."""
        if not self.stream.shares_embedding:
            embedding = self.embed_tokens(batch.tokens)
        assert embedding is not None
        return self.layer_group.scatter_tokens(embedding.flip(1) if self.stream.reverse else embedding)

    def advance(
        self, batch: Batch, hidden: Tensor, documents: AttentionFn | None = None, layers: Sequence[int] | None = None
    ) -> Tensor:
        """Take `hidden` through one stage's layers. `documents` are those of the rows as it reads them."""
        positions = self.stream.reading(batch).positions
        with torch.set_grad_enabled(self.stream.trained and torch.is_grad_enabled()):
            output: Tensor = self(hidden, AttentionContext.of(positions, self.config, documents), layers)[1]
        return output

    def finish(self, batch: Batch, hidden: Tensor) -> Tensor:
        """Return the states [B, T, its width], in the rows' own order."""
        hidden = self.layer_group.gather_tokens(hidden, batch.tokens.shape)
        if self.stream.layer is None:
            with torch.set_grad_enabled(self.stream.trained and torch.is_grad_enabled()):
                hidden = self.norm(hidden)
        else:
            hidden = F.rms_norm(hidden, [self.config.dim], eps=self.config.norm_eps)
        return hidden.flip(1) if self.stream.reverse else hidden

    def states(self, batch: Batch, documents: AttentionFn | None = None, embedding: Tensor | None = None) -> Tensor:
        """Run a whole encoder."""
        return self.finish(batch, self.advance(batch, self.start(batch, embedding), documents))
