"""The FLOP convention, by which stages are split and MFU is stated.

A multiply-add is 2 FLOPs, and only matmuls count. A backward pass costs twice its forward pass. Attention is
causal over a whole row. What is recomputed does not count.
"""

from collections.abc import Mapping

from ..config.model import LlamaConfig, TransformerConfig
from ..model.streams import Encoder, Stream
from ..parallel.stages import FlopCounts, Stack
from .chosen import ObjectiveSpecs, with_ntp


def count_flops(
    model: LlamaConfig, chosen: ObjectiveSpecs, seq_len: int, streams: Mapping[str, Stream], frozen: bool = False
) -> FlopCounts:
    losses = 6 * sum(config.products(model) for _, config in with_ntp(chosen).values())
    encoders = {
        name: Stack(stream.layers, _forward(stream.model, seq_len) * (3 if stream.trained else 1))
        for name, stream in streams.items()
        if isinstance(stream, Encoder)
    }
    return FlopCounts(model.layers, _forward(model, seq_len) * (1 if frozen else 3), losses, encoders)


def _forward(shape: TransformerConfig, seq_len: int) -> float:
    """Return a layer's forward FLOPs for one token, which attends to half a row on average."""
    return 2 * (shape.layer_products + shape.heads * shape.head_size * seq_len)
