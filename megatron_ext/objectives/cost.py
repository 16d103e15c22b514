"""The FLOP convention, by which stages are split and MFU is stated.

A multiply-add is 2 FLOPs, and only matmuls count. A backward pass costs twice its forward pass. Attention is
causal over a whole row. What is recomputed does not count.
"""

from ..config.model import LlamaConfig, TransformerConfig
from ..parallel.stages import FlopCounts
from .combined import ObjectiveSpecs, with_ntp


def count_flops(
    model: LlamaConfig,
    chosen: ObjectiveSpecs,
    seq_len: int,
    teacher: TransformerConfig | None = None,
    teacher_layer: int | None = None,
    frozen: bool = False,
) -> FlopCounts:
    losses = 6 * sum(config.products(model) for _, config in with_ntp(chosen).values())
    layer = _forward(model, seq_len) * (1 if frozen else 3)
    if teacher is None:
        return FlopCounts(model.layers, layer, losses)
    return FlopCounts(model.layers, layer, losses, teacher_layer or teacher.layers, _forward(teacher, seq_len))


def _forward(shape: TransformerConfig, seq_len: int) -> float:
    """Return a layer's forward FLOPs for one token, which attends to half a row on average."""
    return 2 * (shape.layer_products + shape.heads * shape.head_size * seq_len)
