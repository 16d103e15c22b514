"""RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel.tensor import TensorGroup


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float, group: TensorGroup | None = None) -> None:
        """`group` is needed only where each of its ranks norms other tokens."""
        super().__init__()
        self.weight, self.eps, self.group = nn.Parameter(torch.ones(width)), eps, group or TensorGroup()

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.group.on_our_tokens(self.weight)
        if hidden.is_cuda or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return F.rms_norm(hidden, weight.shape, weight, self.eps)
        return _KeepingOnlyItsInput.apply(hidden, weight, self.eps)


class _KeepingOnlyItsInput(torch.autograd.Function):
    """As PyTorch's fused kernel does on CUDA. Elsewhere it would keep up to five times as much."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        factor = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        context.save_for_backward(hidden, weight, factor)
        return (wide * factor).mul_(weight).to(hidden.dtype)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, factor = context.saved_tensors
        normed = hidden * factor
        products = normed * upstream
        along = (products @ weight.to(products.dtype))[..., None] / -len(weight)
        gradient = normed.mul_(along).addcmul_(upstream, weight).mul_(factor)
        return gradient.to(hidden.dtype), products.reshape(-1, len(weight)).sum(0).to(weight.dtype), None
