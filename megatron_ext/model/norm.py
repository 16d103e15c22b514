"""RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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
