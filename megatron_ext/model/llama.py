"""Llama 3, or one pipeline stage's slice of it. Parameters have Hugging Face's names."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..parallel.layers import ColumnLinear, Embedding, RowLinear
from ..parallel.tensor import TensorGroup
from .attention import Attention, Geometry
from .config import LlamaConfig, Shape, Speed
from .norm import RmsNorm


def rms_norm(config: Shape, width: int | None = None) -> RmsNorm:
    return RmsNorm(width or config.dim, config.norm_eps)


class FeedForward(nn.Module):
    def __init__(self, config: Shape, group: TensorGroup) -> None:
        super().__init__()
        self.group, self.recompute = group, False
        self.gate_proj = ColumnLinear(config.dim, config.ffn_dim, group)
        self.up_proj = ColumnLinear(config.dim, config.ffn_dim, group)
        self.down_proj = RowLinear(config.ffn_dim, config.dim, group)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.group.enter(hidden)
        inputs = self.gate_proj.local(hidden), self.up_proj.local(hidden), self.down_proj.weight
        if self.recompute:  # it stops once it has the last product's inputs, so no product is done twice
            return self.group.leave(checkpoint(_gated, *inputs, use_reentrant=False, preserve_rng_state=False))
        return self.group.leave(_gated(*inputs))


def _gated(gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(gate) * up, down)


class Layer(nn.Module):
    def __init__(self, config: Shape, group: TensorGroup) -> None:
        super().__init__()
        self.recompute = False
        self.input_layernorm = RmsNorm(config.dim, config.norm_eps, group)
        self.self_attn = Attention(config, group)
        self.post_attention_layernorm = RmsNorm(config.dim, config.norm_eps, group)
        self.mlp = FeedForward(config, group)

    def forward(self, hidden: Tensor, geometry: Geometry) -> Tensor:
        """[..., D] -> the same."""
        if self.recompute:
            return checkpoint(self.compute, hidden, geometry, use_reentrant=False, preserve_rng_state=False)
        return self.compute(hidden, geometry)

    def compute(self, hidden: Tensor, geometry: Geometry) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), geometry)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def tune_layers(root: nn.Module, speed: Speed) -> None:
    for layer in root.modules():
        if isinstance(layer, Layer):
            layer.recompute, layer.mlp.recompute = speed.recompute == "layer", speed.recompute == "selective"
            if speed.compile:
                layer.compute = torch.compile(layer.compute, dynamic=False)  # type: ignore[method-assign]


class Llama(nn.Module):
    """Everything but the output head. A slice holds the given layers, and the embedding and final norm on request."""

    def __init__(
        self,
        config: LlamaConfig,
        group: TensorGroup,
        layers: Sequence[int] | None = None,
        embedding: bool = True,
        norm: bool = True,
        layer_group: TensorGroup | None = None,
    ) -> None:
        super().__init__()
        self.config, self.layer_group = config, layer_group or group
        if embedding:
            self.embed_tokens = Embedding(config.vocab_size, config.dim, group)
        numbers = range(config.layers) if layers is None else layers
        self.layers = nn.ModuleDict({str(number): Layer(config, self.layer_group) for number in numbers})
        if norm:
            self.norm = rms_norm(config)

    def forward(self, hidden: Tensor, geometry: Geometry, layers: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """[..., D] -> the residual stream before and after the last of `layers`, by default all that it holds."""
        before = hidden
        for number in self.layers if layers is None else map(str, layers):
            before, hidden = hidden, self.layers[number](hidden, geometry)
        return before, hidden
