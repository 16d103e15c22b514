"""One way to call each attention kernel."""

from collections.abc import Callable
from contextlib import nullcontext
from importlib.metadata import distributions
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# By distribution, since the module `flash_attn` belongs to both 2 and 4.
FLASH_PACKAGES = {"flash2": "flash-attn", "flash3": "flash-attn-3", "flash4": "flash-attn-4"}
# cuDNN plans again for each new shape, and documents and decoding bring a new one at almost every call.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def installed_flash_versions() -> list[str]:
    return [name for name, package in FLASH_PACKAGES.items() if any(distributions(name=package))]


def sdpa(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    """Attend with PyTorch's own kernels, from queries [B, heads, W, head size] to grouped keys and values."""
    with sdpa_kernel(WITHOUT_CUDNN) if queries.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, enable_gqa=True)


def varlen_attention(
    backend: str, queries: Tensor, keys: Tensor, values: Tensor, offsets: Tensor, longest: int
) -> Tensor:
    """Attend causally within each of the sequences that `offsets` cut [N, heads, head size] into."""
    if backend == "varlen":
        # What torch.nn.attention.varlen calls, which in torch 2.11 would not take grouped keys.
        sizes = offsets, offsets, longest, longest
        return torch.ops.aten._flash_attention_forward(queries, keys, values, *sizes, 0.0, True, False)[0]
    return _flash(backend, queries, keys, values, offsets, offsets, longest, longest)


def cached_attention(backend: str, queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
    """Attend causally from each row's last W positions, [B, W, heads, head size], to its first `lengths` [B] keys.

    The keys and values are [B, capacity, key-value heads, head size].
    """
    rows, width, capacity = *queries.shape[:2], keys.shape[1]
    numbers = torch.arange(rows + 1, dtype=torch.int32, device=queries.device)
    inputs = *(each.flatten(0, 1) for each in (queries, keys, values)), numbers * width, numbers * capacity
    if backend in ("varlen", "flash2"):  # PyTorch's kernel is FlashAttention 2, whose own package takes no lengths
        return torch.ops.aten._flash_attention_forward(*inputs, width, capacity, 0.0, True, False, seqused_k=lengths)[0]
    return _flash(backend, *inputs, width, capacity, seqused_k=lengths)


def ungrouped(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the keys and values, whose heads are axis 1, for each query head."""
    copies = queries.shape[1] // keys.shape[1]
    return keys.repeat_interleave(copies, dim=1), values.repeat_interleave(copies, dim=1)


def _flash(backend: str, *inputs: Any, **more: Tensor) -> Tensor:
    names = "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    result = _flash_function(backend)(**dict(zip(names, inputs, strict=True)), causal=True, **more)
    return result[0] if isinstance(result, tuple) else result  # some releases add the log-sum-exp


def _flash_function(backend: str) -> Callable[..., Any]:
    if backend == "flash4":
        from flash_attn.cute import flash_attn_varlen_func
    elif backend == "flash3":
        from flash_attn_interface import flash_attn_varlen_func
    else:
        from flash_attn import flash_attn_varlen_func
    return flash_attn_varlen_func
