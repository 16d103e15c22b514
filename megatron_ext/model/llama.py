"""Llama 3, or one pipeline stage's slice of it. Parameters have Hugging Face's names."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel.layers import ColumnLinear, Embedding, RowLinear
from ..parallel.tensor import TensorGroup
from .attention import Attention, Geometry
from .config import LlamaConfig, Shape


def rms_norm(config: Shape, width: int | None = None) -> nn.RMSNorm:
    return nn.RMSNorm(width or config.dim, eps=config.norm_eps)


class FeedForward(nn.Module):
    def __init__(self, config: Shape, group: TensorGroup) -> None:
        super().__init__()
        self.group = group
        self.gate_proj = ColumnLinear(config.dim, config.ffn_dim, group)
        self.up_proj = ColumnLinear(config.dim, config.ffn_dim, group)
        self.down_proj = RowLinear(config.ffn_dim, config.dim, group)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.group.enter(hidden)
        return self.down_proj(F.silu(self.gate_proj.local(hidden)) * self.up_proj.local(hidden))


class Layer(nn.Module):
    def __init__(self, config: Shape, group: TensorGroup) -> None:
        super().__init__()
        self.input_layernorm = rms_norm(config)
        self.self_attn = Attention(config, group)
        self.post_attention_layernorm = rms_norm(config)
        self.mlp = FeedForward(config, group)

    def forward(self, hidden: Tensor, geometry: Geometry) -> Tensor:
        """[B, T, D] -> [B, T, D]."""
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), geometry)
        hidden = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return hidden


class Llama(nn.Module):
    """Everything but the output head. A slice holds the given layers, and the embedding and final norm on request."""

    def __init__(
        self,
        config: LlamaConfig,
        group: TensorGroup,
        layers: range | None = None,
        embedding: bool = True,
        norm: bool = True,
    ) -> None:
        super().__init__()
        self.config = config
        if embedding:
            self.embed_tokens = Embedding(config.vocab_size, config.dim, group)
        numbers = range(config.layers) if layers is None else layers
        self.layers = nn.ModuleDict({str(number): Layer(config, group) for number in numbers})
        if norm:
            self.norm = rms_norm(config)

    def forward(self, hidden: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
        """[B, T, D] -> the residual stream before and after the slice's last layer."""
        before = hidden
        for layer in self.layers.values():
            before, hidden = hidden, layer(hidden, geometry)
        return before, hidden
