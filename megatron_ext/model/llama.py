"""Llama 3, or one pipeline stage's slice of it. Parameters have Hugging Face's names."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..config.model import LlamaConfig, PerformanceConfig, TransformerConfig
from ..kernels.fp8 import Float8Matmul
from ..parallel.layers import ColumnLinear, Embedding, RowLinear, Sharded, project
from ..parallel.tensor import TensorGroup
from .attention import Attention, AttentionContext

# Left to itself, the compiler waits for a collective as soon as it has started it.
OVERLAP: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
}
# It would also fuse fp8's transposing casts into the norms' backward kernels, which then take ten times as long.
FAST_CASTS: dict[str, Any] = {"triton.mix_order_reduction": False}


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.is_cuda or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return F.rms_norm(hidden, self.weight.shape, self.weight, self.eps)
        return _KeepingOnlyItsInput.apply(hidden, self.weight, self.eps)


class _KeepingOnlyItsInput(torch.autograd.Function):
    """Saves only its input, as PyTorch's fused CUDA kernel does. Elsewhere PyTorch saves up to five times as much."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        upcast = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        factor = upcast.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        context.save_for_backward(hidden, weight, factor)
        return (upcast * factor).mul_(weight).to(hidden.dtype)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, factor = context.saved_tensors
        normed = hidden * factor
        products = normed * upstream
        along = (products @ weight.to(products.dtype))[..., None] / -len(weight)
        gradient = normed.mul_(along).addcmul_(upstream, weight).mul_(factor)
        return gradient.to(hidden.dtype), products.reshape(-1, len(weight)).sum(0).to(weight.dtype), None


def rms_norm(config: TransformerConfig, width: int | None = None) -> RmsNorm:
    return RmsNorm(width or config.dim, config.norm_eps)


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig, group: TensorGroup) -> None:
        super().__init__()
        self.group, self.recompute = group, False
        self.gate_proj = ColumnLinear(config.dim, config.ffn_dim, group)
        self.up_proj = ColumnLinear(config.dim, config.ffn_dim, group)
        self.down_proj = RowLinear(config.ffn_dim, config.dim, group)

    def forward(self, hidden: Tensor) -> Tensor:
        inputs = project(hidden, self.gate_proj, self.up_proj)
        if self.recompute:  # recomputation stops once it has the last matmul's inputs, so no matmul runs twice
            partial = checkpoint(self._down, *inputs, use_reentrant=False, preserve_rng_state=False)
            return self.group.reduce_from_tp_region(partial)
        return self.group.reduce_from_tp_region(self._down(*inputs))

    def _down(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj.matmul(F.silu(gate) * up, self.down_proj.weight)


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig, group: TensorGroup) -> None:
        super().__init__()
        self.config, self.recompute = config, False
        self.input_layernorm = rms_norm(config)
        self.self_attn = Attention(config, group)
        self.post_attention_layernorm = rms_norm(config)
        self.mlp = FeedForward(config, group)

    def forward(self, hidden: Tensor, attention_context: AttentionContext) -> Tensor:
        """Map [..., D] to the same shape."""
        if self.recompute:
            return checkpoint(self._compute, hidden, attention_context, use_reentrant=False, preserve_rng_state=False)
        return self._compute(hidden, attention_context)

    def _compute(self, hidden: Tensor, attention_context: AttentionContext) -> Tensor:
        # The documents differ in every micro-batch, so their kernel runs between the layer's two compiled graphs.
        attended = attention_context.attention_fn(*self.before_attention(hidden, attention_context), self.self_attn)
        return self.after_attention(hidden, attended)

    def before_attention(self, hidden: Tensor, attention_context: AttentionContext) -> tuple[Tensor, Tensor, Tensor]:
        return self.self_attn.inputs(self.input_layernorm(hidden), attention_context)

    def after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.self_attn.output(attended, hidden)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def tune_layers(root: nn.Module, speed: PerformanceConfig, fp8: bool = False) -> None:
    """Switch on recomputation, fp8 and compilation for every layer under `root`."""
    matmul = Float8Matmul() if fp8 else F.linear
    for layer in (module for module in root.modules() if isinstance(module, Layer)):
        layer.recompute, layer.mlp.recompute = speed.recompute == "layer", speed.recompute == "selective"
        for module in layer.modules():
            if isinstance(module, Sharded):
                module.matmul = matmul
        options = (OVERLAP if layer.mlp.group.size > 1 else {}) | (FAST_CASTS if fp8 else {})
        for half in ("before_attention", "after_attention") if speed.compile else ():
            setattr(layer, half, torch.compile(getattr(layer, half), dynamic=False, options=options))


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

    def forward(
        self, hidden: Tensor, attention_context: AttentionContext, layers: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream [..., D] before and after the last of `layers`, by default all that it holds."""
        before = hidden
        for number in self.layers if layers is None else map(str, layers):
            before, hidden = hidden, self.layers[number](hidden, attention_context)
        return before, hidden
