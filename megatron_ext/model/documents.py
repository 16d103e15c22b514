"""Causal attention inside each of a micro-batch's packed documents, with no T x T mask."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def documents_in(positions: Tensor, backend: str = "sdpa", device: torch.device | None = None) -> "Documents":
    """From positions [B, T] on the host, so that attending never has to wait for a number from the device."""
    starts = (positions.flatten() == 0).nonzero()[:, 0]
    offsets = F.pad(starts, (0, 1), value=positions.numel())
    lengths = offsets.diff()
    if backend != "sdpa":
        return Packed(offsets.to(device, torch.int32), int(lengths.max()), backend == "flash")
    runs = [(length, len(list(run))) for length, run in groupby(lengths.tolist())]
    by_length = sorted(Counter(lengths.tolist()).items())
    if len(runs) <= 4 * len(by_length):  # sorting copies the tokens, so it has to save many calls
        return Batched(runs)
    order = lengths.repeat_interleave(lengths).argsort(stable=True)
    return Batched(by_length, order.to(device), order.argsort().to(device))


@dataclass(frozen=True)
class Packed:
    """One call of a variable-length kernel: flash-attn's, or PyTorch's own. Both need CUDA and bf16."""

    offsets: Tensor  # [documents + 1]
    longest: int
    flash: bool

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, _: nn.Module) -> Tensor:
        sizes = (self.offsets, self.offsets, self.longest, self.longest)
        if self.flash:
            from flash_attn import flash_attn_varlen_func

            return flash_attn_varlen_func(queries, keys, values, *sizes, causal=True)
        from torch.nn.attention.varlen import varlen_attn

        if _takes_groups(varlen_attn):
            mixed = varlen_attn(queries, keys, values, *sizes, window_size=(-1, 0), enable_gqa=True)
        else:  # torch 2.11
            keys, values = _ungrouped(queries, keys, values)
            mixed = varlen_attn(queries, keys, values, *sizes, window_size=(-1, 0))
        assert isinstance(mixed, Tensor)
        return mixed


@dataclass(frozen=True)
class Batched:
    """For any device and precision: neighbouring documents of one length are a batch for plain causal attention."""

    runs: list[tuple[int, int]]  # a length, and how many documents in a row have it
    order: Tensor | None = None  # [N], which sorts the tokens by their document's length first
    inverse: Tensor | None = None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, _: nn.Module) -> Tensor:
        if queries.is_cuda and queries.dtype == torch.float32:  # grouped, that would fall back to storing all scores
            keys, values = _ungrouped(queries, keys, values)
        inputs = [each if self.order is None else each.index_select(0, self.order) for each in (queries, keys, values)]
        sizes, parts = [length * count for length, count in self.runs], []
        pieces = zip(*(each.split(sizes) for each in inputs), strict=True) if len(sizes) > 1 else [inputs]
        for (length, count), piece in zip(self.runs, pieces, strict=True):
            query, key, value = (each.unflatten(0, (count, length)).transpose(1, 2) for each in piece)
            part = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            parts.append(part.transpose(1, 2).flatten(0, 1))
        mixed = torch.cat(parts) if len(parts) > 1 else parts[0]
        return mixed if self.inverse is None else mixed.index_select(0, self.inverse)


Documents = Packed | Batched


@cache
def _takes_groups(attention: Callable[..., object]) -> bool:
    return "enable_gqa" in inspect.signature(attention).parameters


def _ungrouped(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    copies = queries.shape[1] // keys.shape[1]
    return keys.repeat_interleave(copies, dim=1), values.repeat_interleave(copies, dim=1)
