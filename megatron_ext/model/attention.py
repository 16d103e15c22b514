"""Grouped-query attention with rotary positions, inside documents."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel.layers import ColumnLinear, RowLinear
from ..parallel.tensor import TensorGroup
from .config import Shape


@dataclass(frozen=True)
class Geometry:
    """What every layer needs to know of a micro-batch's positions.

    It is computed afresh in fp32 and held by no module, so no cast to bf16 can merge neighbouring positions.
    """

    cos: Tensor  # [B, 1, T, head size / 2]
    sin: Tensor
    visible: Tensor  # [B, 1, T, T]: whether a query may read a key

    @classmethod
    def of(cls, positions: Tensor, config: Shape) -> "Geometry":
        """From positions [B, T] that restart with each document."""
        angles = positions[:, None, :, None].float() * _frequencies(config, positions.device)
        columns = torch.arange(positions.shape[1], device=positions.device)
        starts = (columns - positions)[:, None, :, None]
        return cls(angles.cos(), angles.sin(), (starts <= columns) & (columns <= columns[:, None]))

    def rotate(self, heads: Tensor) -> Tensor:
        """[B, heads, T, head size]. It pairs the two halves of a head, as Hugging Face's Llama does."""
        first, second = heads.chunk(2, dim=-1)
        rotated = (first * self.cos - second * self.sin, second * self.cos + first * self.sin)
        return torch.cat(rotated, dim=-1).to(heads.dtype)


def _frequencies(config: Shape, device: torch.device) -> Tensor:
    exponents = torch.arange(0, config.head_size, 2, device=device, dtype=torch.float32) / config.head_size
    frequencies: Tensor = 1 / config.rope_theta**exponents
    if (scaling := config.rope_scaling) is None:
        return frequencies
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)


class Attention(nn.Module):
    """Each tensor rank holds whole heads."""

    def __init__(self, config: Shape, group: TensorGroup) -> None:
        super().__init__()
        self.group = group
        self.head_size = config.head_size
        self.queries_per_key = config.heads // config.kv_heads
        self.q_proj = ColumnLinear(config.dim, config.heads * self.head_size, group)
        self.k_proj = ColumnLinear(config.dim, config.kv_heads * self.head_size, group)
        self.v_proj = ColumnLinear(config.dim, config.kv_heads * self.head_size, group)
        self.o_proj = RowLinear(config.heads * self.head_size, config.dim, group)

    def forward(self, hidden: Tensor, geometry: Geometry) -> Tensor:
        """[B, T, D] -> [B, T, D]."""
        hidden = self.group.enter(hidden)
        queries, keys, values = (
            projection.local(hidden).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = geometry.rotate(queries), geometry.rotate(keys)
        # With a mask, `enable_gqa` would fall back on CUDA to the kernel that stores all the scores.
        keys, values = (heads.repeat_interleave(self.queries_per_key, dim=1) for heads in (keys, values))
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=geometry.visible)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))
