"""Grouped-query attention with rotary positions, inside documents."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ..config.model import TransformerConfig
from ..parallel.layers import ColumnLinear, RowLinear, project
from ..parallel.tensor import TensorGroup
from .documents import documents_from

# Queries [N, heads, head size], keys and values [N, key-value heads, head size], and the layer that asks -> as queries.
AttentionFn = Callable[[Tensor, Tensor, Tensor, nn.Module], Tensor]


@dataclass(frozen=True)
class AttentionContext:
    """What every layer needs to know of a micro-batch's N = B T positions.

    It is computed afresh in fp32 and held by no module, so no cast to bf16 can merge neighbouring positions.
    """

    cos: Tensor  # [N, 1, head size / 2]
    sin: Tensor
    attention_fn: AttentionFn  # knows which keys a query may read

    @classmethod
    def of(cls, positions: Tensor, config: TransformerConfig, attention_fn: AttentionFn | None = None) -> Self:
        """Build it from positions [B, T] that restart with each document. Without `attention_fn`, it syncs the GPU."""
        angles = positions.reshape(-1, 1, 1).float() * _frequencies(config, positions.device)
        cos, sin = angles.cos(), angles.sin()
        return cls(cos, sin, attention_fn or documents_from(positions.cpu() == 0, "sdpa", positions.device))

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply RoPE to [N, heads, head size]. It pairs the two halves of a head, as Hugging Face's Llama does."""
        first, second = heads.chunk(2, dim=-1)
        rotated = (first * self.cos).addcmul_(second, self.sin, value=-1), (second * self.cos).addcmul_(first, self.sin)
        return torch.cat(rotated, dim=-1).to(heads.dtype)


def _frequencies(config: TransformerConfig, device: torch.device) -> Tensor:
    exponents = torch.arange(0, config.head_size, 2, device=device, dtype=torch.float32) / config.head_size
    frequencies: Tensor = 1 / config.rope_theta**exponents
    if (scaling := config.rope_scaling) is None:
        return frequencies
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)


class Attention(nn.Module):
    """Each tensor rank holds whole heads."""

    def __init__(self, config: TransformerConfig, group: TensorGroup) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.q_proj = ColumnLinear(config.dim, config.heads * self.head_size, group)
        self.k_proj = ColumnLinear(config.dim, config.kv_heads * self.head_size, group)
        self.v_proj = ColumnLinear(config.dim, config.kv_heads * self.head_size, group)
        self.o_proj = RowLinear(config.heads * self.head_size, config.dim, group)

    def forward(self, hidden: Tensor, attention_context: AttentionContext) -> Tensor:
        """Map [..., D] to the same shape."""
        return self.output(attention_context.attention_fn(*self.inputs(hidden, attention_context), self), hidden)

    def inputs(self, hidden: Tensor, attention_context: AttentionContext) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rotated queries and keys, and the values, each [N, its heads, head size]."""
        projected = project(hidden, self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = [each.view(len(attention_context.cos), -1, self.head_size) for each in projected]
        return attention_context.rotate(queries), attention_context.rotate(keys), values

    def output(self, attended: Tensor, hidden: Tensor) -> Tensor:
        """Project [N, heads, head size] back to the shape of `hidden`."""
        return self.o_proj(attended.reshape(-1, self.o_proj.weight.shape[1])).view_as(hidden)
